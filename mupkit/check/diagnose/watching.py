"""What a verdict on the user's own loop must add: how the runs went, and what that leaves open."""

from collections.abc import Iterator

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.health import progress
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names

_ENDINGS = {"checkpoint": "was stopped as it was about to save", "exit": "ended"}


def _unrisen_boost(evidence: Evidence) -> float:
    """The factor that a learning rate was raised by, though it was not seen to warm up."""
    return max((run.first_boost for run in evidence.watched if not run.warming_up), default=1.0)


def doubts(evidence: Evidence) -> Iterator[str]:
    if not evidence.watched:
        return
    if any(run.resumed for run in evidence.watched):
        yield "The optimizer had stepped before, so these are later steps. Start from scratch."
    if unjudged := max(run.unjudged for run in evidence.watched):
        yield (
            f"The loop also trains {unjudged} matrices that its first pass did not use, and they "
            "were not judged. Check one model at a time."
        )
    untraced = [
        name
        for name, tensor in evidence.tensors.items()
        if tensor.updates and len(tensor.largest.shape) > 1
        if not any(reading.uses for reading in tensor.readings.values())
    ]
    if untraced:
        yield (
            f"{names.summarize(untraced)} is used before any module is called, where constants "
            "cannot be read. Call model(...), not its forward."
        )
    boost, tensors = _unrisen_boost(evidence), list(evidence.tensors.values())
    if boost > 1 and progress(evidence, tensors) < THRESHOLDS.min_progress * boost:
        yield (
            "At the learning rate that the loop writes, the weights barely move. If that is a "
            "warm-up, check without it."
        )


def notes(evidence: Evidence) -> Iterator[str]:
    boost = max((run.first_boost for run in evidence.watched), default=1.0)
    if boost > 1:
        yield f"To skip the warm-up, all learning rates were raised alike, by up to {boost:.3g}x."
    for run in evidence.runs:
        if run.watched and run.watched.ending:
            yield f"The loop {_ENDINGS[run.watched.ending]}, after step {len(run.losses)}."
            return
