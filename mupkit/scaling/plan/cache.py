"""Make a plan, or reuse one from the same check or sweep if the model has not changed.

A build is any function, so nothing is known of it but what it returns. The narrow models are
therefore built and run again on every call, and only the work of reading them is saved. The one
exception is a check's next seed at a size that it has built before.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mupkit.scaling.plan.model_trace import can_run
from mupkit.scaling.plan.planner import Planned, Planner, build_narrow, narrow_sizes
from mupkit.scaling.plan.request import Request
from mupkit.trace.comparison import outputs_of
from mupkit.trace.device import device_of, in_precision, leave_cpu, planning_device
from mupkit.trace.example import Example
from mupkit.trace.speedups import current_cache, next_memo
from mupkit.trace.state import preserve_model_state
from mupkit.util.compat import OperatorMode, own_attributes
from mupkit.util.sharding_compat import full_shape

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class Fingerprint(NamedTuple):
    """Tells whether two builds made the same model, at a fraction of the cost of tracing them."""

    modules: list[Any]
    """Each one's name, class and plain attributes."""
    parameters: list[Any]
    """Each one's name, shape and type, and the first name of a tied one."""
    operators: list[Any]
    """What the forward pass ran, with the shapes and the constants."""
    values: list[Any]
    """The sum and the norm of each weight, buffer and output, if they were asked for."""


def _outline(item: Any) -> Any:
    if isinstance(item, _PLAIN):
        return item
    if isinstance(item, list | tuple):
        return [_outline(inner) for inner in item]
    return (item.shape, item.dtype) if isinstance(item, Tensor) else type(item)


class _OperatorLog(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.operators.append((operator, _outline([*args, *kwargs.items()])))
        return operator(*args, **kwargs)


def _modules(model: nn.Module) -> list[Any]:
    modules = []
    for name, module in model.named_modules():
        attributes = {k: v for k, v in own_attributes(module).items() if isinstance(v, _PLAIN)}
        modules.append((name, type(module).__module__, type(module).__qualname__, attributes))
    return modules


def _parameters(model: nn.Module) -> list[Any]:
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        (name, first_names[id(p)], full_shape(p), p.dtype, p.requires_grad, p.device)
        for name, p in model.named_parameters(remove_duplicate=False)
    ]


def fingerprint(model: nn.Module, passes: Sequence[Example], *, values: bool) -> Fingerprint:
    """Run the passes, and leave the model as it was. `values` is for builds from one seed."""
    with preserve_model_state(model), torch.no_grad(), in_precision(device_of(model)):
        with _OperatorLog() as log:
            outputs = outputs_of(model, passes)
        tensors = [*model.parameters(), *model.buffers(), *outputs] if values else []
        sums = [(float(t.sum()), float(t.float().norm())) for t in tensors]
    return Fingerprint(_modules(model), _parameters(model), log.operators, sums)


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
    cache = current_cache()
    device = planning_device(target)
    sizes = narrow_sizes(request)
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
    memo, outline = next_memo(), (request.key, _modules(target), _parameters(target))
    if memo.get("outline") != outline:
        with device if on_meta else nullcontext():
            memo.update(planned=_plan(build, target, request), outline=outline)
    planned: Planned = memo["planned"]
    if moved:
        target.cpu()
    return planned
