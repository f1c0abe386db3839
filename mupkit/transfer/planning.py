"""Plan the target on the meta device, with the proxy as its base."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.proxy.config import RunConfig
from mupkit.scaling.model.parametrize import parametrize
from mupkit.scaling.model.patch import plan_of
from mupkit.transfer.hyperparameters import CONSTANTS
from mupkit.transfer.mismatches import Proxy
from mupkit.transfer.model_description import ModelDescription
from mupkit.transfer.target import Target, agreed
from mupkit.tuning.batch_rules import Values
from mupkit.tuning.tuned import Tuned

_BYTES_PER_WEIGHT = 4


@dataclass(frozen=True)
class ProxyBase:
    """The model at which the settings were tuned."""

    width: int
    depth: int
    heads: int
    init: dict[str, Any]
    config: RunConfig
    """The source of the choices that are not tuned, such as `mup_depth_alpha`."""


def proxy_base(
    tuned: Tuned, proxy: Proxy, target: Target, depth: int | None, heads: int | None
) -> tuple[ProxyBase, list[str]]:
    """Return the base, and a warning for each size that is assumed.

    `depth` and `heads` are the flags, for a sweep that does not record them.
    """
    width, model = tuned.width, target.model
    messages = []
    depth = agreed("--base-depth", depth, tuned.base_depth, "the sweep")
    if proxy.model and not (heads and proxy.warnings):  # a proxy in doubt yields to the flag
        heads = agreed("--base-heads", heads, proxy.model.heads_at(width), "the sweep")
    if not depth:
        depth = model.depth
        messages.append(
            f"The sweep does not record its depth, which is taken to be the target's, "
            f"{depth}. If it was not, give --base-depth."
        )
    if not heads:
        heads = model.heads_at(width) or model.heads
        messages.append(
            f"The sweep does not record its heads, which set the attention scale. It is taken to "
            f"have {heads} at width {width}. If it did not, give --base-heads."
        )
    if width < 1 or width % heads:
        raise MupkitError(
            f"The base width, {width}, does not divide into {heads} heads. Give --base-heads, the "
            "proxy's own count."
        )
    init = proxy.model.init if proxy.model and proxy.model.family == model.family else {}
    return ProxyBase(width, depth, heads, init, proxy.config or target.config), messages


def _require_memory(narrow: Any, width: int, depth: int) -> None:
    """Raise if the planner's builds, at this width and twice that, would not fit in memory."""
    with torch.device("meta"):
        weights = sum(p.numel() for w in (width, 2 * width) for p in narrow(w, depth).parameters())
    needed = weights * _BYTES_PER_WEIGHT
    free = psutil.virtual_memory().available
    if needed > free:
        raise MupkitError(
            f"Planning builds widths {width} and {2 * width} with {depth} layers, which takes "
            f"about {needed / 2**30:,.1f} GiB of memory; {free / 2**30:.1f} GiB is free."
        )


def plan_target(
    target: ModelDescription, base: ProxyBase, values: Values, branches: Sequence[str]
) -> tuple[nn.Module, list[str]]:
    """Return the target with a folded plan and no weights, and the planner's warnings."""
    config = base.config
    narrow = target.narrow(base.width, base.heads, base.init)
    _require_memory(narrow, base.width, target.depth)

    def build(width: int, depth: int = target.depth) -> nn.Module:
        """Build the target on meta, or else a narrow model. Their heads need not be in line."""
        is_target = torch.get_default_device().type == "meta"
        return target.build(base.init) if is_target else narrow(width, depth)

    options: dict[str, Any] = {name: values[name] for name in CONSTANTS}
    if base.depth != target.depth:
        options |= {"depth": target.depth, "base_depth": base.depth}
    with warnings.catch_warnings(record=True) as caught, torch.device("meta"):
        warnings.simplefilter("always", MupkitWarning)
        model = parametrize(
            build,
            target.width,
            base.width,
            depth_alpha=config.mup_depth_alpha,
            zero_readout=config.mup_zero_readout,
            zero_query=config.mup_zero_query,
            multipliers=target.spec.multipliers(config),
            embedding_lr_exponent=config.mup_embedding_lr_exponent,
            branches=branches,
            guard=False,
            **options,
        )
    if hooked := plan_of(model).in_forward:
        raise MupkitError(
            f"No weight can absorb the {hooked[0].reason} multiplier of {hooked[0].module}, and "
            "mup_setup.py has no hooks. Use mupkit.parametrize in the trainer."
        )
    messages = [str(warning.message) for warning in caught]
    return model, [note for note in plan_of(model).notes if note in messages]
