"""Observe a model's own initialization, and rescale it to what the plan asks for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.scaling.plan.columns import scale_part
from mupkit.scaling.plan.entries import TensorPlan
from mupkit.scaling.plan.plan import Plan
from mupkit.scaling.runtime.samples import size_noise
from mupkit.trace.device import in_float64
from mupkit.trace.graph import ALLOCATIONS
from mupkit.trace.state import forked_rng
from mupkit.trace.tape import is_constant
from mupkit.util import names
from mupkit.util.compat import OperatorMode, is_in_place, operator_name
from mupkit.util.sharding_compat import full_tensor, gathered, outside_zero_init

_SMALL = 1 << 14
_ENOUGH = 1 << 18
_UNSET = 1e-30  # no init is this small, and unlike NaN it is harmless in a cache that starts empty


class _ExactDraws(OperatorMode):
    """Give small random tensors their nominal std, and build meta tensors on the CPU.

    Ten random numbers cannot tell 1 from 1/sqrt(2), and a readout's bias may have no more. An empty
    matrix is marked as such, since recycled memory can pass for an init.
    """

    was_meta = False

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": torch.device("cpu")}
            self.was_meta = True
        result = operator(*args, **kwargs)
        name = operator_name(operator)
        if name in ALLOCATIONS and result.is_floating_point() and result.ndim > 1:
            return result.fill_(_UNSET)
        if name not in ("uniform", "rand", "normal", "randn") or not 0 < result.numel() <= _SMALL:
            return result
        in_place = is_in_place(operator)
        # The bounds, or the mean and the std.
        first = args[1] if in_place and len(args) > 1 else 0.0
        second = args[2] if in_place and len(args) > 2 else 1.0
        count = result.numel()
        if name in ("uniform", "rand"):
            quantiles = (torch.randperm(count) + 0.5) / count if count > 1 else torch.tensor(0.79)
            result.copy_((first + (second - first) * quantiles).view_as(result))
        elif second > 0 and (in_place or name == "randn"):
            centered = in_float64(result) - first
            result.copy_(first + centered * second / centered.square().mean().sqrt())
        return result


def build_to_measure(build: Callable[[], nn.Module], seed: int = 0) -> nn.Module:
    """Build a narrow model to be measured, without touching the caller's random stream."""
    with forked_rng(seed), outside_zero_init(), torch.device("cpu"), _ExactDraws() as draws:
        model = build()
        # Hugging Face and torchtitan put their init off when they are built on meta.
        if draws.was_meta and callable(initialize := getattr(model, "init_weights", None)):
            initialize()
    return model


def require_initialized(model: nn.Module) -> None:
    """Raise if a narrow build's weights are still what `torch.empty` left in them."""
    matrices = {n: p.detach() for n, p in model.named_parameters() if p.is_floating_point()}
    sizes = {n: float(p.abs().max()) for n, p in matrices.items() if p.ndim > 1 and p.numel()}
    unset = [name for name, size in sizes.items() if size and not 1e-20 < size < 1e10]
    if not any(sizes.values()):
        unset = list(sizes)
    if unset:
        raise MupkitError(
            f"build leaves {names.summarize(unset)} without an init. Give parametrize the function "
            "that initializes the model as init=, and call it outside any context that skips inits."
        )


def _center_and_std(parameter: Tensor, *, centered: bool = True) -> tuple[float, float]:
    flat = full_tensor(parameter.detach()).flatten()
    sample = in_float64(flat[:: flat.numel() // _ENOUGH | 1], copy=True)
    if sample.numel() == 0:
        return 0.0, 0.0
    # Several times as fast as std_mean. The shift keeps a constant tensor's std at exactly 0.
    first = float(sample[0])
    offset = float(sample.sub_(first).mean())
    mean = first + offset
    std = math.sqrt(sample.sub_(offset).square_().mean())
    # A gain drawn around 1 keeps its center; everything else is drawn around 0.
    off_zero = std == 0 or (sample.numel() >= 16 and abs(mean) > 3 * std)
    if centered and sample.numel() > 1 and off_zero:
        return mean, std
    return 0.0, math.hypot(mean, std)


def std_of(parameter: Tensor, *, centered: bool = True) -> float:
    """Return a tensor's std, or else its root mean square; 0 for a constant."""
    return 0.0 if is_constant(parameter) else _center_and_std(parameter, centered=centered)[1]


def snapped_exponent(ratio: float, base: float) -> float:
    """Return the half-integer e for which base^e is nearest to ratio."""
    if base == 1 or ratio <= 0:
        return 0.0
    return round(2 * math.log(ratio) / math.log(base)) / 2


def _correction(tensor: TensorPlan, measured_std: float) -> float:
    """Return the plan's factor, unless the tensor shows that its init follows another law."""
    needed = tensor.std / measured_std
    count = min(math.prod(tensor.base_shape), math.prod(tensor.shape))
    noise = size_noise(count)
    # An MLP rounded up to a multiple of 256 scales by its own fan-in, and Xavier by a sum.
    laws = [m ** snapped_exponent(needed, m) for m in (tensor.m_in, tensor.m_out)]
    for factor in (tensor.init_factor, *laws):
        if count < 16 or abs(math.log(needed / factor)) < noise:
            return float(factor)
    return needed


def size_of(parameter: Tensor, tensor: TensorPlan) -> float:
    """Return a random tensor's std, or the value that a constant one acts with."""
    if tensor.std:
        return std_of(parameter, centered=not tensor.magnitude)
    return std_of(parameter.detach().double() + tensor.offset, centered=False)


def planned_size(plan: Plan, tensor: TensorPlan) -> float:
    """Return what `size_of` should be at the start, apart from zeroing and any absorbed factor."""
    return tensor.std * plan.init_scale or tensor.constant + tensor.offset


def factor_needed(plan: Plan, tensor: TensorPlan, std: float) -> float:
    """Return what takes a random tensor from its own init to the plan's, before `absorbed`."""
    return plan.init_scale * (1.0 if plan.is_at_base else _correction(tensor, std))


def _rescale_fresh(parameter: Tensor, tensor: TensorPlan, plan: Plan) -> None:
    center, std = _center_and_std(parameter, centered=not tensor.magnitude)
    factor = factor_needed(plan, tensor, std) if tensor.std and std else 1.0
    if not tensor.std:
        parameter.mul_(tensor.init_factor)
    elif factor != 1 and center:
        parameter.sub_(center).mul_(factor).add_(center)
    elif factor != 1:
        parameter.mul_(factor)
    if tensor.absorbed != 1:
        parameter.mul_(tensor.absorbed).add_(tensor.decay_center)


@torch.no_grad()
def rescale(parameters: dict[str, nn.Parameter], plan: Plan) -> None:
    """Turn freshly initialized weights into the plan's."""
    for name, parameter in parameters.items():
        tensor = plan.tensors[name]
        zeroed = [part for part in plan.zeroed if part.parameter == name]
        if tensor.std or zeroed or tensor.absorbed != 1:
            with gathered([parameter], write=True):
                _rescale_fresh(parameter, tensor, plan)
                for part in zeroed:
                    parameter.copy_(scale_part(parameter, part, 0.0))
