"""Run a model with other weights or multipliers, and compare what it returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mupkit.trace.device import in_precision, is_autocast
from mupkit.trace.example import Example
from mupkit.trace.state import hookable_modules, preserve_model_state
from mupkit.trace.tensor_utils import leaves
from mupkit.util import compat, sharding_compat

# Relative errors. Rounding stays below a third of these, and a missed multiplier is 0.3 or more.
_TOLERANCE = 3e-3
_HALF_TOLERANCE = 0.1


@contextmanager
def borrowed(model: nn.Module, weights: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
    """Give the model these whole weights for the block, and then undo any change to it."""
    values: dict[int, Tensor] = {
        id(parameter): nn.Parameter(weight, parameter.requires_grad)
        for parameter, weight in weights.items()
    }
    # The caller may be building on the meta device, where a forward pass would make its masks.
    device = next(iter(weights.values())).device
    with preserve_model_state(model), torch.no_grad(), torch.device(device), in_precision(device):
        for _, module in hookable_modules(model):
            compat.replace_parameters(module, values)
            compat.move_buffers(module, device)
            compat.replace_forward_hooks(
                module, lambda hook: not sharding_compat.is_sharding_hook(hook)
            )
        yield


def outputs_of(model: nn.Module, passes: Sequence[Example]) -> list[Tensor]:
    returned = [leaf for run in passes for _, leaf in leaves(run(model))]
    return [leaf for leaf in returned if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def runs_with(
    model: nn.Module, weights: Mapping[nn.Parameter, Tensor], passes: Sequence[Example]
) -> bool:
    try:
        with borrowed(model, weights):
            return bool(outputs_of(model, passes))
    except Exception:  # a kernel may refuse a precision in any way
        return False


def tolerance(weights: Mapping[nn.Parameter, Tensor]) -> float:
    half = any(w.element_size() < 4 or is_autocast(w.device) for w in weights.values())
    return _HALF_TOLERANCE if half else _TOLERANCE


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Return the median row's error, since rounding may send a token to another expert."""
    if result.shape != expected.shape:
        return float("inf")
    if not expected.numel():
        return 0.0
    # Masked logits are infinite, or nearly so.
    same = result == expected
    usable = expected.abs() < 1e4
    difference = (result.float() - expected.float()).masked_fill(same | expected.isnan(), 0)
    size = expected.float().masked_fill(~usable, 0)
    errors = difference.norm(dim=-1) / size.norm(dim=-1).clamp_min(1e-30)
    return float(errors.nan_to_num(float("inf")).median())
