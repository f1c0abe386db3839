"""Find the faults that spoil training at any width."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mupkit.check.arguments import Batches, new_model, one_optimizer
from mupkit.check.diagnose.coverage import coverage
from mupkit.check.diagnose.training_faults import stale_graph, wrong_gradients
from mupkit.check.findings import Finding
from mupkit.check.observe.finite_differences import check_gradients
from mupkit.check.observe.stale_graphs import GraphWatch, StaleGraphError
from mupkit.check.records import ROOT
from mupkit.check.report import Report, provenance
from mupkit.check.thresholds import THRESHOLDS
from mupkit.engines.batches import Loss, default_loss, place
from mupkit.engines.local import Engine, MakeOptimizer
from mupkit.errors import MupkitError, diagnosing
from mupkit.trace.attention import SOFTMAXES
from mupkit.trace.flow import origin
from mupkit.trace.state import forked_rng, preserve_environment
from mupkit.trace.tape import record
from mupkit.util import limits, names


def _guessing(model: nn.Module, batch: Any, loss: Loss) -> tuple[float | None, str | None]:
    """Return the cross-entropy of a uniform guess, and any module that applies softmax first.

    Both are None for another loss.
    """
    try:
        tape = record(model, lambda: loss(model, place(batch, next(model.parameters()).device)))
    except Exception:  # the first loss then stands for guessing; a real fault will recur
        return None, None
    for op in reversed(tape.ops):
        if op.name == "_log_softmax":
            before = origin(op.inputs[0]).producer
            twice = (before.call.name or ROOT) if before and before.name in SOFTMAXES else None
            return math.log(op.args[0].shape[op.args[1]]), twice
    return None, None


def _memorize(
    model: nn.Module, batch: Any, loss: Loss, optimizer: MakeOptimizer, steps: int
) -> Report:
    """Train on one batch until it is learned."""
    guess, softmax = _guessing(model, batch, loss)
    session = Engine().start(model, optimizer, loss)
    watch = GraphWatch(model)
    session.before_backward = watch.check
    losses: list[float] = []
    for _ in range(steps):
        try:
            with watch.step():
                losses.append(session.train(batch))
        except StaleGraphError as error:
            return Report([stale_graph(error.holders)])
        guess = guess or abs(losses[0])
        if not math.isfinite(losses[-1]):
            symptom = f"the loss is {losses[-1]} at step {len(losses)} on one repeated batch."
            return Report([Finding("non-finite", (ROOT,), symptom, "Lower the learning rate.")])
        if len(losses) > 2 and losses[-1] < THRESHOLDS.learned_loss * guess:
            return Report([], notes=[f"One batch was learned in {len(losses)} steps."])
    assert guess is not None
    outcome = f"the loss reached {min(losses):.3f} after {steps} steps on one repeated batch"
    last_gain = min(losses[: 1 + 3 * steps // 4]) - min(losses)
    if not softmax and last_gain > THRESHOLDS.stalled_gain * guess:
        return Report([], [f"Still falling: {outcome}. Raise steps or the learning rate."])
    fix = "Look for a softmax before cross-entropy, misplaced labels, or too low a learning rate."
    if softmax:
        fix = f"{names.summarize([softmax])} applies softmax before cross-entropy: pass logits."
    symptom = f"{outcome}, and stalls; guessing gives {guess:.3f}."
    return Report([Finding("not-learning", (softmax or ROOT,), symptom, fix)])


def doctor(
    build: Callable[[int], nn.Module],
    width: int,
    *,
    data: Iterable[Any],
    loss: Loss | None = None,
    optimizer: MakeOptimizer | None = None,
    steps: int = 400,
) -> Report:
    """Check gradients, look for a stale graph, and see that one batch can be learned.

    Args:
        build, data, loss: As for `coord_check`.
        width: The one width to build.
        optimizer: model -> optimizer. The default is Adam at a learning rate of 3e-3.
        steps: The most steps to take on the batch.

    Returns:
        A report without curves.

    Raises:
        MupkitError: If an argument is wrong.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> batches = [(torch.randn(4, 8), torch.randint(4, (4,)))]
        >>> mupkit.doctor(build, 64, data=batches).verdict
        'pass'
    """
    if steps < 4:
        raise MupkitError(f"steps must be at least 4, not {steps}.")
    limits.at_most(limits.STEPS, steps, "steps")
    optimizer = one_optimizer(optimizer or (lambda m: torch.optim.Adam(m.parameters(), lr=3e-3)))
    loss = loss or default_loss
    with preserve_environment(), diagnosing(), forked_rng(0), torch.enable_grad():
        (batch,) = Batches(data).first(1)
        report = _memorize(new_model(lambda: build(width)), batch, loss, optimizer, steps)
        model = build(width)
        gradients = check_gradients(model, batch, loss, each=True)
    if gradients.wrong:
        report.findings.insert(0, wrong_gradients(gradients, dict(model.named_parameters())))
    examined = ["a stale graph", "whether one batch can be learned"]
    lacking = ["scaling with width or depth", "the learning-rate schedule"]
    if gradients.error:
        report.doubts.append(f"Gradients could not be checked in float64 ({gradients.error}).")
        lacking.append("the backward pass")
    else:
        examined.append("the backward pass")
    report.notes += coverage(examined, lacking)
    settings = {"model": type(model).__name__, "width": int(width), "steps": int(steps)}
    return replace(report, settings=settings, **provenance())
