"""Fold the forward multipliers into the weights."""

import torch
from torch import Tensor, nn

from mupkit import compat
from mupkit.compat import full_tensor, gathered
from mupkit.errors import MupkitError
from mupkit.scaling.parts import scale_part
from mupkit.scaling.patch import patched_root, plan_of
from mupkit.scaling.plan import Part


@torch.no_grad()
def export_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Fold the multipliers into a copy of the weights. Under ZeRO 3 or FSDP2, call on every rank.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.

    Returns:
        A `state_dict` with which the plain, unpatched model gives this model's logits.

    Raises:
        MupkitError: If no weight can absorb one of the multipliers.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model, plain, x = mupkit.parametrize(build, 128, 32), build(128), torch.randn(4, 8)
        >>> _ = plain.load_state_dict(mupkit.export_state_dict(model))
        >>> torch.allclose(plain(x), model(x), atol=1e-6)
        True
    """
    root, plan = patched_root(model), plan_of(model)
    folds: dict[str, list[tuple[Part, float]]] = {}
    for multiplier in plan.multipliers:
        if not multiplier.folds:
            raise MupkitError(
                f"No weight can absorb the {multiplier.reason} multiplier of {multiplier.module}, "
                "so no plain model has these logits. Keep the plan, and load with apply_plan."
            )
        for part in multiplier.folds:
            folds.setdefault(part.parameter, []).append((part, multiplier.factor**part.power))

    parameters = {compat.unwrap(n): p for n, p in root.named_parameters(remove_duplicate=False)}
    folded: dict[int, Tensor] = {}
    for name, parameter in parameters.items():
        if id(parameter) not in folded:
            with gathered([parameter]):
                tensor = full_tensor(parameter.detach()).clone()
            for part, factor in folds.get(name, ()):
                precise = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
                tensor = scale_part(precise, part, factor).to(tensor.dtype)
            folded[id(parameter)] = tensor
    state = {compat.unwrap(key): value for key, value in root.state_dict().items()}
    # Tied names share one tensor, as in the model.
    return {k: folded[id(parameters[k])] if k in parameters else v for k, v in state.items()}
