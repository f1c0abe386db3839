"""Find the faults that spoil training at any width."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from mupkit import names
from mupkit.check.api import take_batches
from mupkit.check.findings import Finding
from mupkit.check.given import new_model, one_optimizer
from mupkit.check.gradients import check_gradients
from mupkit.check.record import ROOT
from mupkit.check.report import Report
from mupkit.check.stale import GraphWatch, StaleGraphError
from mupkit.engines.batches import Loss, default_loss, place
from mupkit.engines.local import Engine, MakeOptimizer
from mupkit.errors import MupkitError, describe
from mupkit.trace.attention import SOFTMAXES
from mupkit.trace.flow import origin
from mupkit.trace.state import forked_rng
from mupkit.trace.tape import record

_LEARNED = 0.25  # of the loss of guessing; softmax before cross-entropy stops at 0.45 or more
_STALLED = 0.02  # of the same, gained in the last quarter of the steps


def _guessing(model: nn.Module, batch: Any, loss: Loss) -> tuple[float | None, str | None]:
    """For cross-entropy: the loss of a uniform guess, and any module that applies softmax first."""
    tape = record(model, lambda: loss(model, place(batch, next(model.parameters()).device)))
    for op in reversed(tape.ops):
        if op.name == "_log_softmax":
            before = origin(op.inputs[0]).producer
            twice = (before.call.name or ROOT) if before and before.name in SOFTMAXES else None
            return math.log(op.args[0].shape[op.args[1]]), twice
    return None, None


def _memorize(
    model: nn.Module, batch: Any, loss: Loss, optimizer: MakeOptimizer, steps: int, report: Report
) -> None:
    guess, softmax = _guessing(model, batch, loss)
    session, watch = Engine().start(model, optimizer, loss), GraphWatch(model)
    session.before_backward = watch.check
    losses: list[float] = []
    for _ in range(steps):
        with watch.step():
            losses.append(session.train(batch))
        guess = guess or abs(losses[0])
        if not math.isfinite(losses[-1]):
            symptom = f"the loss is {losses[-1]} at step {len(losses)} on one repeated batch."
            report.findings.append(Finding("non-finite", (ROOT,), symptom, "Lower the rate."))
            return
        if len(losses) > 2 and losses[-1] < _LEARNED * guess:
            report.notes.append(f"One batch was learned in {len(losses)} steps.")
            return
    assert guess is not None
    outcome = f"the loss reached {min(losses):.3f} after {steps} steps on one repeated batch"
    if not softmax and min(losses[: 1 + 3 * steps // 4]) - min(losses) > _STALLED * guess:
        report.doubts.append(f"Still falling: {outcome}. Raise steps or the learning rate.")
        return
    mend = "Look for a softmax before cross-entropy, misplaced labels, or too low a rate."
    if softmax:
        mend = f"{names.summarize([softmax])} applies softmax before cross-entropy: pass logits."
    symptom = f"{outcome}, and stalls; guessing gives {guess:.3f}."
    report.findings.append(Finding("not-learning", (softmax or ROOT,), symptom, mend))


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

    Arguments are as for `coord_check`. The default optimizer is Adam at a rate of 3e-3.
    """
    if steps < 4:
        raise MupkitError(f"steps must be at least 4, not {steps}.")
    (batch,), loss = take_batches(data, 1), loss or default_loss
    optimizer = one_optimizer(optimizer or (lambda m: torch.optim.Adam(m.parameters(), lr=3e-3)))
    report = Report([], settings={"width": width, "steps": steps})
    with forked_rng(0), torch.enable_grad():
        try:
            _memorize(new_model(build, width), batch, loss, optimizer, steps, report)
        except StaleGraphError as error:
            report.findings.append(error.finding)
        try:
            if wrong := check_gradients(build(width), batch, loss, each=True):
                report.findings.insert(0, wrong)
        except (RuntimeError, TypeError) as error:
            report.doubts.append(f"Gradients could not be checked in float64 ({describe(error)}).")
    return report
