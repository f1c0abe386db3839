"""Compare the backward pass with finite differences, in float64."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.check.records import GradientCheck
from mupkit.check.thresholds import THRESHOLDS
from mupkit.engines.batches import Loss, place
from mupkit.errors import describe
from mupkit.trace.device import device_of, float64_device
from mupkit.trace.state import forked_rng, preserve_model_state
from mupkit.trace.tape import record
from mupkit.trace.tensor_utils import rms
from mupkit.util.compat import OperatorMode, is_in_place, operator_name

_LOW = (torch.float32, torch.float16, torch.bfloat16)
_STEPS = (1e-6, 1e-7, 1e-5)  # the second and third dodge a kink that the first has crossed

Move = tuple[Tensor, Tensor, Tensor]
"""A parameter, its computed gradient, and a direction to move it in."""


def _grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """Compute what the kernel of fused experts does, which has no float64 form."""
    spans = [slice(a, b) for a, b in pairwise([0, *ends.tolist()])]
    if right.ndim == 2:  # the experts' own gradients
        return torch.stack([left[:, span] @ right[span] for span in spans])
    result = left.new_zeros(len(left), right.shape[-1])
    for span, expert in zip(spans, right, strict=True):
        result[span] = left[span] @ expert
    return result


class _StayInDouble(OperatorMode):
    """Keeps each operator in float64.

    Hugging Face's norms and softmax drop to float32, whose rounding would drown the signal.
    """

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator_name(operator)
        in_place = is_in_place(operator)

        def widen(item: Any) -> Any:
            if type(item) is int:  # as most arguments are
                return item
            if isinstance(item, list):
                return [widen(inner) for inner in item]
            if isinstance(item, Tensor) and item.dtype in _LOW and not in_place:
                return item.double()
            return torch.float64 if isinstance(item, torch.dtype) and item in _LOW else item

        if name == "_grouped_mm":
            return _grouped_matmul(*map(widen, args))
        if name == "embedding_dense_backward":
            args = (*args[:3], -1, False)  # a padding row is denied its gradient on purpose
        result = operator(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
        fresh = isinstance(result, Tensor) and not in_place
        return widen(result) if fresh else result


def _direction(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Return a random direction at the tensor's scale, leaning uphill so the slope is not tiny."""
    scale = rms(parameter) or 1e-2
    noise = torch.randn_like(parameter, dtype=torch.float32)  # far quicker to draw
    return gradient.sign().mul_(noise.abs()).add_(noise).mul_(scale)


def _shift(moves: list[Move], distance: float) -> None:
    for parameter, _, direction in moves:
        parameter.add_(direction, alpha=distance)


def _mismatch(run: Callable[[], Tensor], moves: list[Move], tolerance: float) -> float | None:
    """Return the backward pass's slope over the true one, if they differ at every step size."""
    claimed = sum(float((gradient * direction).sum()) for _, gradient, direction in moves)
    for step in _STEPS:
        _shift(moves, step)
        above = float(run())
        _shift(moves, -2 * step)
        below = float(run())
        _shift(moves, step)
        true = (above - below) / (2 * step)
        rounding = 1e-14 * max(1.0, abs(above)) / step
        if not abs(claimed - true) > tolerance * max(abs(claimed), abs(true)) + rounding:
            return None
    return claimed / true if true else float("inf")


def _is_rescaled(run: Callable[[], Tensor], move: Move, ratio: float) -> bool:
    """Whether the same ratio holds along a direction that has nothing to do with the gradient."""
    parameter, gradient, direction = move
    if not 0 < abs(ratio) < math.inf:
        return False
    across = parameter, gradient / ratio, torch.randn_like(direction) * direction.abs().mean()
    return _mismatch(run, [across], THRESHOLDS.gradient_error) is None


def _rounding_kernel(model: nn.Module, run: Callable[[], Tensor]) -> str | None:
    """Name a kernel that computes in less than float64, and so spoils finite differences."""
    try:
        tape = record(model, run)
    except Exception:  # a loss that takes gradients itself, for one
        return None
    for op in (op for op in tape.ops if op.function.namespace != "aten"):
        for result in (value.tensor for value in op.outputs if value.active):
            if result.is_floating_point() and result.any() and (result.float() == result).all():
                return f"a kernel in {op.call.name or 'the model'}"
    return None


def _compare(model: nn.Module, batch: Any, loss: Loss, each: bool) -> GradientCheck:
    device = float64_device(device_of(model))
    if device != device_of(model):
        model.to(device)
    model.double()
    batch = place(place(batch, device), device, torch.float64)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    training = model.training
    for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
        table.sparse = False  # the sparse backward pass drops a padding row out of sight

    def run() -> Tensor:
        # The same dropout every time, and no cache carried over.
        with preserve_model_state(model), _StayInDouble():
            return loss(model.train(training), batch)

    with forked_rng(0), torch.no_grad():
        for parameter in parameters.values():
            if not parameter.any():  # a zero readout would hide every gradient before it
                parameter.normal_(std=0.02)
    model.zero_grad()
    if (start := run()).requires_grad:
        with _StayInDouble():
            start.backward()
    with forked_rng(0), torch.no_grad():
        moves = {}
        for name, parameter in parameters.items():
            if parameter.grad is not None or each:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradient = gradient.to_dense()
                moves[name] = parameter.data, gradient, _direction(parameter, gradient)
        if (
            not each
            and _mismatch(run, list(moves.values()), THRESHOLDS.joint_gradient_error) is None
        ):
            return GradientCheck()
        ratios = {
            name: _mismatch(run, [move], THRESHOLDS.gradient_error) for name, move in moves.items()
        }
        wrong = {name: ratio for name, ratio in ratios.items() if ratio is not None}
        if wrong and (kernel := _rounding_kernel(model, run)):
            return GradientCheck(error=f"{kernel} rounds its result to float32 or less")
        rescaled = [name for name, ratio in wrong.items() if _is_rescaled(run, moves[name], ratio)]
    return GradientCheck(wrong=wrong, rescaled=tuple(rescaled))


def check_gradients(model: nn.Module, batch: Any, loss: Loss, each: bool = False) -> GradientCheck:
    """Compare a model's gradients with finite differences.

    The model is left in float64, on the CPU if its device has none. Without `each`, all tensors are
    first tried together.
    """
    try:
        return _compare(model, batch, loss, each)
    except Exception as error:  # a model may refuse float64 in any way
        return GradientCheck(error=describe(error))
