"""Make a plan, or reuse one from the same check or sweep if the model has not changed.

A build is any function, so nothing is known of it but what it returns. The narrow models are
therefore built and run again on every call, and only the work of reading them is saved.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mupkit.scaling.fingerprint import Fingerprint, fingerprint
from mupkit.scaling.model_trace import can_run
from mupkit.scaling.planner import Planned, Planner, build_narrow, narrow_sizes
from mupkit.scaling.request import Request
from mupkit.trace.cache import current_cache
from mupkit.trace.device import leave_cpu, planning_device

# An entry holds its narrow models. Larger ones cost memory, and take longer to build than to read.
_MOST_WEIGHTS = 1 << 25


@dataclass
class _Entry:
    planner: Planner
    example: Any
    narrow: list[Fingerprint | None]
    plans: dict[str, tuple[Fingerprint, Planned]] = field(default_factory=dict)
    """By request, with the target that each was made for."""


def _try_fingerprint(model: nn.Module, passes: Any, *, values: bool) -> Fingerprint | None:
    try:
        return fingerprint(model, passes, values=values)
    except Exception:  # the planner will say what is wrong with this model
        return None


def _plan_cached(
    entry: _Entry, build: Callable[..., nn.Module], target: nn.Module, request: Request
) -> Planned:
    planner = entry.planner
    # A training pass may write to the target's weights, so only evaluation is run.
    is_new = can_run(target) and request.width not in (planner.base.width, planner.second.width)
    now = _try_fingerprint(target, planner.base.passes[:1] if is_new else (), values=False)
    earlier, planned = entry.plans.get(request.key, (None, None))
    if planned and now == earlier:
        return planned
    planned = planner.make(build, target, request)
    if now:
        entry.plans[request.key] = now, planned
    return planned


def _plan(build: Callable[..., nn.Module], target: nn.Module, request: Request) -> Planned:
    cache, device, sizes = current_cache(), planning_device(target), narrow_sizes(request)
    models = [build_narrow(build, device, *size) for size in sizes]
    weights = sum(math.prod(p.shape) for model in models for p in model.parameters())
    if cache is None or weights > _MOST_WEIGHTS:
        planner = Planner(models, request)
        planned = planner.make(build, target, request)
        planner.release()
        return planned

    def fingerprints(planner: Planner) -> list[Fingerprint | None]:
        return [_try_fingerprint(model, planner.base.passes, values=True) for model in models]

    entry = cache.get(sizes)
    if not (
        entry
        and entry.example is request.example
        and all(entry.narrow)
        and entry.narrow == fingerprints(entry.planner)
    ):
        planner = Planner(models, request)
        entry = cache[sizes] = _Entry(planner, request.example, fingerprints(planner))
    return _plan_cached(entry, build, target, request)


@torch.inference_mode(False)
def make_plan(build: Callable[..., nn.Module], target: nn.Module, request: Request) -> Planned:
    """Plan `target`, a fresh `build(request.width)` that is left as it is."""
    device = planning_device(target)
    moved = can_run(target) and leave_cpu(target, device)
    # The narrow builds have real weights, and so must the masks and caches that they make.
    on_meta = torch.get_default_device().type == "meta"
    with device if on_meta else nullcontext():
        planned = _plan(build, target, request)
    if moved:
        target.cpu()
    return planned
