"""What keeps a check without findings from passing, one function a reason."""

from collections.abc import Iterator

from mupkit import names
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.health import is_hidden
from mupkit.check.diagnose.layers import Layer
from mupkit.check.fit import Evidence
from mupkit.check.record import ROOT

_NOISY = 0.25  # the standard error of an exponent, beyond which it cannot tell 0 from 1/2


def too_few_sizes(evidence: Evidence) -> Iterator[str]:
    axis, sizes = evidence.found.axis, evidence.sizes
    if len(sizes) < 2:
        yield f"Fewer than two {axis}s finished, so nothing could be fitted."
    elif sizes[-1] < 2 * sizes[0]:
        yield f"The {axis}s span less than a factor of 2. Raise the largest {axis}."


def untested(evidence: Evidence) -> Iterator[str]:
    axis, tensors = evidence.found.axis, evidence.tensors.values()
    if axis == "width" and all(len({r.size for r in t.readings.values()}) == 1 for t in tensors):
        yield "No parameter grows: build must use the width that it is given."
    if axis == "depth" and all(len(set(t.copies.values())) == 1 for t in tensors):
        yield "No layer is added: build must use the depth that it is given."
    elif axis == "depth" and not evidence.found.structures[evidence.sizes[-1]].branches:
        yield "No residual branch was found, and the depth rules need some."
    hidden = [t for t in tensors if is_hidden(t)]
    if hidden and not any(t.largest.trainable for t in hidden):
        yield "Every hidden matrix is frozen, so muP's main rule is not tested."
    if len(evidence.runs[0].losses) < 2:
        yield "With steps=1 nothing is trained. Raise steps."
    if any(schedule.cut_short for schedule in evidence.found.schedules.values()):
        yield "The schedule may outlast its audit. Give its length as schedule_steps."


def unread_attention(evidence: Evidence) -> Iterator[str]:
    first, last = (evidence.found.structures[evidence.sizes[at]] for at in (0, -1))
    if unread := [site.module for site in last.attention.values() if not site.scale]:
        yield f"The attention scale of {names.summarize(unread)} could not be read."
    growing = [
        module or ROOT
        for module, lengths in last.products.items()
        if set(lengths) != set(first.products.get(module, lengths))
    ]
    if growing:
        yield (
            f"{names.summarize(growing)} sums products of activations over a size that grows, in "
            "a form whose scale cannot be read. Check it with a fixed head size."
        )


def noisy(evidence: Evidence, shares: list[Share], layers: list[Layer]) -> Iterator[str]:
    # A layer whose constants and rate were read exactly does not rest on its share alone.
    read = {layer.tensor.name for layer in layers if layer.rate_error is not None}
    unsure = [
        s.tensor
        for s in shares
        if (s.tensor not in read and (s.excess > 0 or s.error > 2 * _NOISY)) or s.excess > s.error
    ]
    fits = filter(None, (tensor.share for tensor in evidence.tensors.values()))
    errors = sorted(fit.scatter * fit.leverage for fit in fits)
    if errors and errors[len(errors) // 2] > _NOISY:
        unsure = [share.tensor for share in shares]
    if unsure:
        yield (
            f"The evidence on {names.summarize(unsure)} is too noisy. Raise seeds, the batch size, "
            f"or the largest {evidence.found.axis}."
        )


def unmeasured(evidence: Evidence, shares: list[Share]) -> Iterator[str]:
    judged = {names.fold(share.tensor) for share in shares}
    needed = [t for t in evidence.tensors.values() if is_hidden(t) and not t.largest.scores_only]
    missing = [t.name for t in needed if t.largest.trainable and names.fold(t.name) not in judged]
    if missing:
        yield (
            f"No update of {names.summarize(missing)} could be measured. Raise steps, the learning "
            "rate or the weights' precision."
        )
