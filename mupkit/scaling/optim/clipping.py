"""Clip a folded model's gradients as those of the hooked form would be."""

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.scaling.model.guarding import absorbed_factors
from mupkit.scaling.model.patch import plan_of
from mupkit.util import sharding_compat


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip the gradients by a norm that does not grow with the width. SGD needs this.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped, or under DDP or FSDP2.
        max_norm: The limit, as tuned at the base width.

    Returns:
        The norm before clipping, with each gradient weighed by the multiplier in its tensor.

    Raises:
        MupkitError: If the model has no plan, or is under ZeRO 3 or FSDP1.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> model(torch.randn(16, 8)).square().mean().backward()
        >>> _ = mupkit.clip_grad_norm_(model, 0.01)
        >>> round(float(mupkit.clip_grad_norm_(model, 1.0)), 4)
        0.01
    """
    if not isinstance(model, nn.Module):
        raise MupkitError("clip_grad_norm_ takes the model itself, and not its parameters.")
    absorbed = absorbed_factors(model)
    if any(sharding_compat.is_partitioned(p) or sharding_compat.is_flattened(p) for p in absorbed):
        raise MupkitError("ZeRO 3 and FSDP1 clip by their own norm. Under SGD, pass fold=False.")
    norms = [
        sharding_compat.full_tensor(torch.linalg.vector_norm(parameter.grad)).float() * factor
        for parameter, factor in absorbed.items()
        if parameter.grad is not None
    ]
    if not norms:
        return torch.zeros(())
    total: Tensor = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    nn.utils.clip_grads_with_norm_(list(absorbed), max_norm, total)
    return total


def refuse_own_clipping(model: nn.Module, who: str, way_out: str) -> None:
    """Raise if the plain norm, by which `who` clips for SGD, depends on the model's width."""
    if plan_of(model).in_weights:
        raise MupkitError(
            f"{who} clips by the plain norm, which folding makes grow with the width, and so SGD's "
            f"steps would shrink with it. Pass fold=False to parametrize, or {way_out}."
        )
