"""What a sweep's trials were, and where they differ from the target in ways that muP ignores."""

import math
from dataclasses import dataclass
from typing import Any

from mupkit.errors import MupkitError
from mupkit.neox.config import NeoXConfig
from mupkit.proxy.config import RunConfig
from mupkit.proxy.models import load_model
from mupkit.proxy.run_identity import config_checksum
from mupkit.transfer import hyperparameters
from mupkit.transfer.model_description import ModelDescription
from mupkit.transfer.target import Target
from mupkit.tuning.tuned import Tuned

_KINDS = {
    "adam": "adamw", "adamw": "adamw", "cpu_adam": "adamw", "sgd": "sgd",
    "adam_l2": "adam_l2", "cpu_torch_adam": "adam_l2",
}  # fmt: skip
"""By a config's optimizer type. NeoX's Adam decays as AdamW does."""
_RATIO_TOLERANCE = 0.1
_SHOWN = 6


@dataclass(frozen=True)
class Proxy:
    """The model and the config of a sweep's trials, as far as the sweep records them."""

    config: RunConfig | None
    """None for a sweep of the user's function."""
    model: ModelDescription | None
    warnings: list[str]


def read_proxy(tuned: Tuned) -> Proxy:
    """Return the sweep's proxy, with a warning for what cannot be known of it."""
    unchecked = "so nothing shows that the proxy had the target's architecture and init"
    if not tuned.proxy:
        warning = (
            f"The trials ran code of your own, {unchecked}, or the same optimizer. They are "
            f"taken to have used muP with base_width={tuned.width}."
        )
        return Proxy(None, None, [warning])
    neox = NeoXConfig(tuned.proxy, dict.fromkeys(tuned.proxy, "The sweep"))
    config = neox.validate(RunConfig, tuned.proxy | {"neox": neox})
    if config.mupkit_optimizer:
        raise MupkitError(
            f"The sweep's optimizer came from {config.mupkit_optimizer}, which mup_setup.py "
            "cannot repeat. Use that function with mupkit.parametrize."
        )
    name = config.mupkit_model
    if name and not name.startswith("hf:"):
        return Proxy(config, None, [f"The sweep's model came from {name}, {unchecked}."])
    try:
        sized = config.updated(num_layers=config.num_layers or tuned.base_depth)
        spec = load_model(sized, config.vocabulary(None))
        stored = tuned.proxy.get("model_checksum")
        warnings = []
        if stored and stored != config_checksum(spec, name, tuned.width):
            warnings.append(
                f"{name} has changed since the sweep, or that had another vocabulary. The proxy is "
                "read from it as it is now; if its heads were others, give --base-heads."
            )
        return Proxy(config, ModelDescription.of(spec), warnings)
    except MupkitError as error:
        return Proxy(config, None, [f"The sweep's model cannot be read, {unchecked}. {error}"])


def choose_optimizer(proxy: Proxy, target: Target, flag: str | None, decays: bool) -> str:
    """Return the optimizer that the proxy and the target share.

    Raise if they have different ones, since no learning rate carries over to another.
    """
    sources = {
        "the sweep": proxy.config and proxy.config.optimizer.type,
        "the config": target.optimizer,
        "--optimizer": flag,
    }
    kinds = {source: _KINDS.get(name, name) for source, name in sources.items() if name}
    if not decays:
        kinds = {source: kind.replace("adam_l2", "adamw") for source, kind in kinds.items()}
    if len(set(kinds.values())) > 1:
        listed = ", and ".join(f"{source} has {kind}" for source, kind in kinds.items())
        raise MupkitError(f"Settings do not carry over to another optimizer: {listed}.")
    kind = next(iter(kinds.values()), "adamw")
    if kind not in hyperparameters.DEFAULTS:
        raise MupkitError(
            f"mup_setup.py is written for AdamW, SGD or Muon, not {kind}. In Python, "
            "mupkit.make_optimizer takes others."
        )
    return kind


def _differences(proxy: dict[str, Any], target: dict[str, Any]) -> str:
    """Return the first few keys that both have and that differ, as text for a message."""
    keys = [key for key in proxy if key in target and proxy[key] != target[key]]
    shown = [f"{key} {proxy[key]!r:.40} against {target[key]!r:.40}" for key in keys[:_SHOWN]]
    if len(keys) > _SHOWN:
        shown.append(f"and {len(keys) - _SHOWN} more")
    return "; ".join(shown)


def _model_warnings(
    proxy: ModelDescription, target: ModelDescription, base_width: int
) -> list[str]:
    advice = "muP does not carry settings across that; sweep the target's own config."
    if proxy.family != target.family:
        return [f"The proxy is {proxy.family}, and the target is {target.family}. {advice}"]
    warnings = []
    if differences := _differences(proxy.layers, target.layers):
        warnings.append(f"The proxy's layers are not the target's: {differences}. {advice}")
    if differences := _differences(proxy.init, target.init):
        warnings.append(
            f"The proxy's init is not the config's: {differences}. The settings were tuned for "
            "the proxy's, so scale_init gives the target its stds."
        )
    ratios = proxy.spec.ratios(base_width)
    for key, stated in target.spec.stated_ratios.items():
        if not math.isclose(ratios.get(key, stated), stated, rel_tol=_RATIO_TOLERANCE):
            warnings.append(
                f"{key} is {ratios[key]:.3g} in the proxy, and {stated:.3g} in the target, which "
                "may move the best settings."
            )
    return warnings


def _training(config: RunConfig, optimizer: str) -> dict[str, Any]:
    """Return the settings of training on which the best learning rate depends."""
    stated = hyperparameters.stated_in(config)
    defaults = hyperparameters.DEFAULTS[optimizer]
    values = {key: stated.get(key, default) for key, default in defaults.items()}
    return values | config.model_dump(include={"lr_decay_style", "gradient_clipping"})


def mismatches(proxy: Proxy, target: Target, tuned: Tuned, optimizer: str) -> list[str]:
    """Return a warning for each difference. What the sweep tuned is none: the target gets it."""
    warnings = list(proxy.warnings)
    if proxy.model:
        warnings += _model_warnings(proxy.model, target.model, tuned.width)
    if proxy.config and target.optimizer:
        held = _training(proxy.config, optimizer)
        swept = hyperparameters.tuned_values(tuned, optimizer)
        held = {key: value for key, value in held.items() if key not in swept}
        if differences := _differences(held, _training(target.config, optimizer)):
            warnings.append(
                f"The proxy did not train as the config does: {differences}. The config's values "
                "stay, but the best learning rate depends on them."
            )
    return warnings
