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
from mupkit.transfer.architecture import Described
from mupkit.transfer.settings import CONSTANTS
from mupkit.tuning.batch_rules import Values

_BYTES_PER_WEIGHT = 4


@dataclass(frozen=True)
class Base:
    """The model at which the settings were tuned."""

    width: int
    depth: int
    heads: int
    init: dict[str, Any]
    config: RunConfig
    """For the choices that are not tuned, such as `mup_depth_alpha`."""


def _require_memory(narrow: Any, width: int, depth: int) -> None:
    """The planner runs the base width and twice that, at the target's depth."""
    with torch.device("meta"):
        weights = sum(p.numel() for w in (width, 2 * width) for p in narrow(w, depth).parameters())
    needed, free = weights * _BYTES_PER_WEIGHT, psutil.virtual_memory().available
    if needed > free:
        raise MupkitError(
            f"Planning builds widths {width} and {2 * width} with {depth} layers, which takes "
            f"about {needed / 2**30:,.1f} GiB of memory; {free / 2**30:.1f} GiB is free."
        )


def plan_target(
    target: Described, base: Base, values: Values, branches: Sequence[str]
) -> tuple[nn.Module, list[str]]:
    """Return the target with a folded plan and no weights, and the planner's warnings."""
    config, narrow = base.config, target.narrow(base.width, base.heads, base.init)
    _require_memory(narrow, base.width, target.depth)

    def build(width: int, depth: int = target.depth) -> nn.Module:
        """Only the target is built on meta. Its heads need not continue the narrow builds'."""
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
