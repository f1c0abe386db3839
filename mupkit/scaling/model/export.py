"""Write a patched model's weights as the plain model's, and verify them against it."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError, MupkitWarning, describe
from mupkit.scaling.model import hook_repair, stamps
from mupkit.scaling.model.matching import match_plan
from mupkit.scaling.model.patch import patched_root
from mupkit.scaling.plan import Part, Plan, folding
from mupkit.trace import comparison
from mupkit.trace.device import float32_if
from mupkit.trace.example import Example, guesses
from mupkit.util import compat, sharding_compat

Weights = dict[nn.Parameter, Tensor]
_PASSES = "_mupkit_passes"


class _Passes:
    """How the model was run for its plan. A pickle leaves the user's data and functions out."""

    def __init__(self, passes: Sequence[Example] = ()) -> None:
        self.passes = passes

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passes, ()

    def __deepcopy__(self, memo: Any) -> "_Passes":
        return self


def remember_passes(root: nn.Module, passes: Sequence[Example]) -> None:
    # A training pass may write to the weights.
    vars(root)[_PASSES] = _Passes(passes[:1])


def _examples(root: nn.Module, weights: Weights) -> list[Example]:
    with comparison.borrowed(root, weights):
        return [*vars(root).get(_PASSES, _Passes()).passes, *guesses(root)]


def _runs(root: nn.Module, weights: Weights) -> bool:
    return any(comparison.runs_with(root, weights, [run]) for run in _examples(root, weights))


def _live_outputs(root: nn.Module, weights: Weights) -> tuple[Example, list[Tensor]] | None:
    """Return the first input that runs, and what the model returns for it."""
    failures = []
    for example in _examples(root, weights):
        try:
            with comparison.borrowed(root, weights):
                if outputs := comparison.outputs_of(root, [example]):
                    return example, outputs
        except Exception as error:  # a wrong guess can fail in any way
            failures.append(describe(error))
    why = failures[0] if failures else "it returned no tensor"
    message = f"The export is not verified: the model ran on no known input ({why})."
    warnings.warn(message, MupkitWarning, stacklevel=6)
    return None


def _is_hidden_state(output: Tensor, plan: Plan) -> bool:
    widths, fixed = set(), set()
    for tensor in plan.tensors.values():
        widths |= {tensor.shape[axis] for axis in tensor.width_axes}
        if tensor.role == "readout" or tensor.tied_readout:
            fixed |= {n for axis, n in enumerate(tensor.shape) if axis not in tensor.width_axes}
    return output.ndim > 1 and output.shape[-1] in widths - fixed


def _compare(root: nn.Module, plan: Plan, weights: Weights, plain: Weights) -> None:
    if not (live := _live_outputs(root, weights)):
        return
    example, expected = live
    with comparison.borrowed(root, plain):
        hook_repair.remove_multipliers(root)
        results = comparison.outputs_of(root, [example])
    pairs = list(zip(results, expected, strict=True))
    # Beside logits, a hidden state may rightly carry a factor: a tied readout's input does.
    logits = [(a, b) for a, b in pairs if not _is_hidden_state(b, plan)] or pairs
    error = max(comparison.relative_error(*pair) for pair in logits)
    if error > comparison.tolerance(weights):
        raise MupkitError(
            f"The exported weights give other outputs than the model, by {error:.1%}. Its forward "
            "pass or its hooks have changed since the patch. Keep state_dict() with the plan, and "
            "load them with apply_plan."
        )


def _whole(parameter: nn.Parameter) -> Tensor:
    if not sharding_compat.is_sharded(parameter):
        return parameter.detach()
    with sharding_compat.gathered([parameter]):
        return sharding_compat.full_tensor(parameter.detach()).clone()


def folds_to_export(model: nn.Module) -> dict[Tensor, Sequence[tuple[Part, float]]]:
    """Return, by parameter, the factors that the plain model needs in it."""
    hook_repair.repair(model)
    plan, parameters, _ = match_plan(model)
    if why := folding.obstacle(plan):
        raise MupkitError(
            f"No plain model has these logits. {why} Keep the plan, and load with apply_plan."
        )
    by_name = folding.folds_of(plan.in_forward)
    return {parameters[name]: by_name[name] for name in by_name if name in parameters}


def verify(model: nn.Module, weights: Weights, plain: Weights) -> None:
    """Raise unless the model with `weights` gives what it gives with `plain` and no multiplier."""
    root, (plan, _, _) = patched_root(model), match_plan(model)
    if plan.in_forward and not any(weight.is_meta for weight in weights.values()):
        with torch.no_grad(), float32_if(partial(_runs, root, weights)):
            _compare(root, plan, weights, plain)


def plain_weights(model: nn.Module) -> Weights:
    """Return, by parameter, a copy of its value with the multipliers folded in."""
    folds = folds_to_export(model)
    with torch.no_grad():
        weights = {p: _whole(p) for p in patched_root(model).parameters()}
        plain = {p: folding.fold_tensor(weight, folds.get(p, ())) for p, weight in weights.items()}
        verify(model, weights, plain)
        return {
            p: w if p in folds or sharding_compat.is_sharded(p) else w.clone()
            for p, w in plain.items()
        }


def export_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Fold the multipliers into a copy of the weights. Under ZeRO 3 or FSDP2, call on every rank.

    Each rank then gets every weight; `export_safetensors` avoids that.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.

    Returns:
        A `state_dict` with which the plain, unpatched model gives this model's logits. Both are
        run once to verify that.

    Raises:
        MupkitError: If no weight can absorb one of the multipliers, or the logits differ.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model, plain, x = mupkit.parametrize(build, 128, 32), build(128), torch.randn(4, 8)
        >>> _ = plain.load_state_dict(mupkit.export_state_dict(model))
        >>> torch.allclose(plain(x), model(x), atol=1e-6)
        True
    """
    root = patched_root(model)
    plain = plain_weights(model)
    parameters = {compat.unwrap(n): p for n, p in root.named_parameters(remove_duplicate=False)}
    own = root.state_dict()
    state = {compat.unwrap(key): value for key, value in own.items()}
    # Tied names share one tensor, as in the model.
    weights = {k: plain[parameters[k]] if k in parameters else v for k, v in state.items()}
    return stamps.as_plain(weights, own)
