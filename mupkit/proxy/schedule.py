"""GPT-NeoX's schedules and warmup-stable-decay, and when a stored run can follow a longer one."""

import math

from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.util.runs import Identity

LENGTHS = ("train_iters", "lr_decay_iters")
WARMUP_STEPS = "warmup_steps"
"""In the identity of a run that was made longer, and kept its first warm-up."""


def _length(config: RunConfig) -> int:
    return config.lr_decay_iters or config.train_iters


def warmup_steps(config: RunConfig) -> int:
    return round(config.warmup * _length(config))


def learning_rate(config: RunConfig, step: int) -> float:
    """Return the learning rate of the update that `step` updates precede."""
    total, peak = _length(config), config.lr
    warmup, floor = warmup_steps(config), min(config.min_lr, peak)
    if step < warmup:
        return peak * (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total - warmup))
    decay_steps = max(1, min(round(config.wsd_decay * total), total - warmup))
    by_style = {
        "constant": peak,
        "linear": peak * (1 - done),
        "cosine": floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2,
        "exponential": peak * 0.5**done,
        "wsd": floor + (peak - floor) * min(1.0, max(0, total - step) / decay_steps),
    }
    return max(by_style[config.lr_decay_style], floor)


def continued(config: RunConfig, stored: Identity, done: int) -> tuple[RunConfig, list[str]]:
    """Return the config with which a run goes on after `done` steps, and notes."""
    before = config.updated(**{key: stored[key] for key in LENGTHS})
    if config.lr_decay_style == "wsd":
        steps = stored.get(WARMUP_STEPS, warmup_steps(before))
        before, config = (c.updated(warmup=min(1.0, steps / _length(c))) for c in (before, config))
    change = f"train_iters was {before.train_iters} and is {config.train_iters}"
    if config.train_iters < done:
        raise MupkitError(
            f"The stored run has taken {done} steps ({change}). Choose another --out."
        )
    same_so_far = (learning_rate(config, s) == learning_rate(before, s) for s in range(done))
    if _length(config) == _length(before) or all(same_so_far):
        return config, []
    if config.lr_decay_style == "constant":
        note = f"The warm-up stays that of the stored run of {_length(before)} steps."
        return config.updated(lr_decay_iters=_length(before)), [note]
    raise MupkitError(
        f"The stored run ({change}) took its steps on a {config.lr_decay_style} schedule of "
        f"{_length(before)} steps, and this one has {_length(config)}. To go on at min_lr, set "
        f"lr_decay_iters to {_length(before)} and raise train_iters in the config. Otherwise "
        "choose another --out."
    )
