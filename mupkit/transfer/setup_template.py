"""muP for one model, in the folded form. Written by `mupkit transfer`; needs only torch.

    model = ...                                  # your own, freshly initialized
    mup_setup.scale_init(model)                  # before an engine or a checkpoint gets it
    optimizer = mup_setup.make_optimizer(model)  # or (model, FusedAdam, lr=..., betas=...)

The model may be one pipeline stage or one tensor-parallel shard. It gets no hook: every multiplier
lives in the init and in the optimizer's groups.
"""

from __future__ import annotations

import math
import re
import warnings
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

import torch

from mupkit.scaling.runtime.step import ScaledStep, carry_frozen


class Rule(NamedTuple):
    names: list[str]  # how a parameter's name ends; * stands for a number
    shape: tuple[int, ...]
    lr: float  # factors on SETTINGS
    decay: float
    eps: float
    std: float = 0.0  # what a random tensor starts with
    init: float = 1.0  # the factor that takes the config's own init there; 0 clears it
    fold: float = 1.0  # the multiplier that the tensor absorbs; std and init include it
    start: float = 0.0  # a constant's magnitude in the plain model
    offset: float = 0.0  # the tensor acts as offset + w
    zeros: tuple[int, int, int, int] | None = None  # zero queries: axis, period, first, count


# The plan begins.
OPTIMIZER = "AdamW"
SETTINGS: dict[str, Any] = {}
RULES: list[Rule] = []
# The plan ends.

_BY_NAME = {name: rule for rule in RULES for name in rule.names}
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STAND_IN = "mup_stand_in_"
_init_was_scaled = False


def rule_for(name: str) -> Rule:
    """Return the rule with the longest name that ends this one."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    for first in range(len(parts)):
        ending = ".".join(parts[first:])
        for key in (ending, re.sub(r"(?<![^.])\d+(?![^.])", "*", ending)):
            if key in _BY_NAME:
                return _BY_NAME[key]
    raise ValueError(
        f"mup_setup has no rule for {name!r}. If that is another name for a tensor in RULES, add "
        "it there. Otherwise run mupkit transfer on this model's config."
    )


def _with_rules(model: Any) -> list[tuple[str, Any, Rule]]:
    """Take a module, or (name, parameter) pairs."""
    named = model.named_parameters() if hasattr(model, "named_parameters") else model
    found = [(name, p, rule_for(name)) for name, p in named if _STAND_IN not in name]
    for name, parameter, rule in found:
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
        # A shard, or a padded vocabulary, differs along one axis only.
        if len(shape) == len(rule.shape) and sum(a != b for a, b in zip(shape, rule.shape)) > 1:
            raise ValueError(f"{name} is {shape}, but mup_setup was written for {rule.shape}.")
    return found


@contextmanager
def _values(parameter: Any) -> Iterator[torch.Tensor]:
    """Yield what this rank's parameter stands for, which ZeRO 3 and FSDP2 hold in pieces."""
    if hasattr(parameter, "ds_shape"):
        parameter.all_gather()
    yield parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    if hasattr(parameter, "ds_shape"):
        parameter.partition(has_been_updated=True)


def _factor_and_shift(name: str, values: torch.Tensor, rule: Rule) -> tuple[float, float]:
    sample = values.flatten()[:: values.numel() // 2**18 | 1].cpu().double()
    mean, std = float(sample.mean()), float(sample.std(unbiased=False))
    shift = rule.offset * (rule.fold - 1)
    if not rule.init:
        return 0.0, -rule.offset
    if not rule.std:
        is_fresh = rule.fold == 1 or math.isclose(abs(mean), rule.start, rel_tol=0.01)
        if is_fresh and std <= 1e-6 * abs(mean):
            return rule.fold, shift
    elif 0 < std < math.inf:
        # A gain that is drawn around 1 keeps its center.
        center = mean if len(sample) >= 16 and abs(mean) > 3 * std else 0.0
        factor = rule.std / math.hypot(std, mean - center)
        # The measured factor serves only if the trainer's init is not the planned one.
        if abs(math.log(factor / rule.init)) < max(0.02, 5 / math.sqrt(len(sample))):
            factor = rule.init
        return factor, shift + center * (rule.fold - factor)
    raise ValueError(f"{name} is not freshly initialized. Call scale_init once, on a new model.")


@torch.no_grad()
def scale_init(model: Any) -> None:
    """Turn the model's own fresh init into muP's, in place."""
    global _init_was_scaled
    # Constants go first, since they show a trained model before any matrix is changed.
    for name, parameter, rule in sorted(_with_rules(model), key=lambda item: item[2].std):
        if parameter.device.type == "meta":
            raise ValueError(f"{name} is on the meta device. Initialize the model first.")
        with _values(parameter) as values:
            factor, shift = _factor_and_shift(name, values, rule)
            parameter.mul_(factor).add_(shift)
            if rule.zeros:
                axis, period, first, count = rule.zeros
                if values is not parameter or values.shape[axis] % period:
                    raise ValueError(f"This shard of {name} does not show where its queries are.")
                for run in parameter.split(period, axis):
                    run.narrow(axis, first, count).zero_()
    _init_was_scaled = True


def _groups(model: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the groups of the trainable tensors, and those of the frozen ones."""
    members: dict[Any, list[Any]] = {(rule.lr, rule.decay, rule.eps): [] for rule in RULES}
    for _, parameter, rule in _with_rules(model):
        members[rule.lr, rule.decay, rule.eps].append(parameter)
    trainable: list[dict[str, Any]] = []
    frozen: list[dict[str, Any]] = []
    for index, ((lr, decay, eps), tensors) in enumerate(members.items()):
        params = [parameter for parameter in tensors if parameter.requires_grad]
        if not params and getattr(model, "num_stages", 1) > 1:
            # DeepSpeed's stages hang unless all have as many groups, and it drops empty ones.
            params.append(torch.nn.Parameter(next(model.parameters()).new_zeros(64, 64)))
            model.register_parameter(f"{_STAND_IN}{index}", params[0])
        factors = {"weight_decay": decay, **({"eps": eps} if OPTIMIZER == "AdamW" else {})}
        others = [parameter for parameter in tensors if not parameter.requires_grad]
        for groups, part in ((trainable, params), (frozen, others)):
            if part and lr:
                groups.append({"params": part, "width_mult": 1 / lr, "mup": {"factors": factors}})
    return trainable, frozen


def make_optimizer(
    model: Any, optimizer_class: Any = None, scheduler_divides: bool | None = None, **options: Any
) -> Any:
    """Make the optimizer. `options` go over SETTINGS, and are the base model's values too.

    Every group holds the base `lr`, `weight_decay` and `eps`. They take their factors only while
    `step()` runs, so a scheduler may write one value into all groups.
    """
    if not _init_was_scaled:
        warnings.warn("scale_init has not run, which is right only for a resume.", stacklevel=2)
    options = {**SETTINGS, **options}
    is_l2 = optimizer_class is torch.optim.Adam or options.get("adam_w_mode") is False
    if is_l2 and options["weight_decay"]:
        raise ValueError("This Adam adds its decay to the gradient. Use AdamW.")
    trainable, frozen = _groups(model)
    optimizer = (optimizer_class or getattr(torch.optim, OPTIMIZER))(trainable, **options)
    if ("betas" in optimizer.defaults) != ("betas" in SETTINGS):
        raise ValueError(f"mup_setup was written for an optimizer that steps as {OPTIMIZER} does.")
    carry_frozen(optimizer.param_groups, [{**optimizer.defaults, **group} for group in frozen])
    return ScaledStep(scheduler_divides).install(optimizer)
