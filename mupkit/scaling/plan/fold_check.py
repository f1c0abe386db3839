"""Try a plan's folds on a narrow build: with them, the plain model must compute the same."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mupkit.scaling.plan import hooks
from mupkit.scaling.plan.entries import Multiplier
from mupkit.scaling.plan.folding import fold_tensor, folds_of
from mupkit.scaling.plan.model_trace import ModelTrace, fixed_outputs
from mupkit.trace import comparison
from mupkit.trace.device import float32_if


class FoldCheck(NamedTuple):
    wrong: set[str]
    """The reasons of the multipliers whose folds change the logits."""
    scaling_states: set[str]
    """Those whose folds change an output with a width dimension, such as a tied readout's input."""


def _telling_weights(model: nn.Module) -> dict[nn.Parameter, Tensor]:
    """Return the weights with noise: zero biases and small scores would hide a wrong fold."""
    noise = torch.Generator().manual_seed(0)
    weights = {}
    for parameter in model.parameters():
        weight = parameter.detach()
        if weight.is_floating_point() and weight.numel():
            std = math.prod(weight.shape[1:]) ** -0.5 / 2 if weight.ndim > 1 else 0.1
            pattern = torch.randn(min(weight.numel(), 65521), generator=noise, device="cpu") * std
            pattern = pattern.repeat(weight.numel() // len(pattern) + 1)[: weight.numel()]
            weight = weight + pattern.view(weight.shape).to(weight)
        weights[parameter] = weight
    return weights


def check_folds(
    base: ModelTrace,
    second: ModelTrace,
    multipliers: Sequence[Multiplier],
    hooked: Sequence[Multiplier],
) -> FoldCheck:
    """Find the folds that change what the model returns.

    `multipliers` are those of `second`, and `hooked` the same ones in the hooked form.
    """
    model = second.model
    multipliers = [m for m in multipliers if m.folds]
    if not (multipliers and second.passes):
        return FoldCheck(set(), set())
    weights = _telling_weights(model)
    fixed = {value.tensor.shape for value in fixed_outputs(base, second)}

    def differing(tried: Sequence[Multiplier]) -> list[torch.Size]:
        folds = folds_of(tried)
        places = {(m.reason, m.module) for m in tried}
        with comparison.borrowed(model, weights):
            hooks.apply_multipliers(model, [m for m in hooked if (m.reason, m.module) in places])
            expected = comparison.outputs_of(model, second.passes)
        folded = {p: fold_tensor(weights[p], folds.get(n, ())) for n, p in model.named_parameters()}
        with comparison.borrowed(model, folded):
            results = comparison.outputs_of(model, second.passes)
        pairs = zip(results, expected, strict=True)
        limit = comparison.tolerance(weights)
        return [b.shape for a, b in pairs if comparison.relative_error(a, b) > limit]

    def changes_logits(shapes: list[torch.Size]) -> bool:
        return any(shape in fixed or not fixed for shape in shapes)

    reasons = {multiplier.reason for multiplier in multipliers}
    with float32_if(lambda: comparison.runs_with(model, weights, second.passes)):
        if not (shapes := differing(multipliers)):
            return FoldCheck(set(), set())
        by_reason = {r: differing([m for m in multipliers if m.reason == r]) for r in reasons}
    if not changes_logits(shapes):
        return FoldCheck(set(), {reason for reason in reasons if by_reason[reason]})
    wrong = {reason for reason in reasons if changes_logits(by_reason[reason])}
    return FoldCheck({*(wrong or reasons)}, set())
