"""Hold each tensor's share of the loss change to a band, and weigh it against the constants.

Shares are noisy and constants are not, but shares catch faults that the trace cannot see.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import median

from mupkit.check.diagnose.attention_faults import growing_products
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.diagnose.training_faults import wrong_backward
from mupkit.check.diagnose.wording import about, correction, misscaled
from mupkit.check.findings import Finding
from mupkit.check.records import Axis
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import stand_ins
from mupkit.util import names
from mupkit.util.power_law import slope


@dataclass(frozen=True)
class Share:
    """One row of a report's table of tensors."""

    tensor: str
    exponent: float
    error: float
    expected: float
    low: float
    high: float
    axis: Axis | None = None
    """None in a report of version 1."""

    @property
    def excess(self) -> float:
        """How far outside the band the exponent lies; negative inside it."""
        return max(self.exponent - self.high, self.low - self.exponent)

    def bears_out(self, error: float) -> bool:
        """Whether it is nearer to where an error of this size would put it than to muP's."""
        return (self.exponent - self.expected) / error > 0.5


def _bottleneck(tensor: TensorEvidence) -> bool:
    """Whether it is an inner tensor whose outputs grow slower than the width, such as a router."""
    outputs = tensor.exponent(
        lambda r: r.size / next((use.fan_in for use in r.uses if use.kind == "matmul"), 1)
    )
    return (outputs or 0.0) < THRESHOLDS.bottleneck_exponent and not any(tensor.last)


def _follows_readout(tensor: TensorEvidence) -> bool:
    """Whether it is a gain or matrix of fixed size on the logits, which start as width^-0.5."""
    uses = zip(tensor.largest.uses, tensor.last, strict=True)
    return not tensor.grows and any(last and use.kind in ("gain", "matmul") for use, last in uses)


def _is_latent(tensor: TensorEvidence) -> bool:
    """Whether it is an inner layer that starts as a readout does, and feeds one of fixed fan-in."""
    if tensor.use_kinds != {("matmul",)} or not (tensor.is_hidden and _bottleneck(tensor)):
        return False
    fixed = set.intersection(*({*r.uses[0].next_fan_ins} for r in tensor.readings.values()))
    fan_in = tensor.exponent(lambda r: r.uses[0].fan_in) or 0.0
    size = tensor.exponent(lambda r: r.uses[0].multiplier * r.rms) or 0.0
    return bool(fixed) and size < -fan_in / 2 - THRESHOLDS.exponent_tolerance


def _band(
    tensor: TensorEvidence, axis: Axis, head_growth: float, latents: int
) -> tuple[float, float, float]:
    """Return the expected exponent of a share, the lowest that is accepted, and the highest.

    Where the step is proportional to the gradient, a share goes as its square: `power` is 2.
    """
    power = tensor.behaviour.model.power
    slack = THRESHOLDS.attention_share_slack
    margin = THRESHOLDS.wider_share_margins.get(
        tensor.behaviour.update_model, THRESHOLDS.share_margin
    )
    if axis == "depth":
        # While the branches outweigh the embedding, the early stream shrinks with them, at most as
        # 1/depth, and the norms that read it magnify gradients by as much.
        return 0.0, -0.5 * power - margin, float(power)
    # At initialization a gradient is a sum of random terms, not aligned ones, wherever it is
    # summed over the width into something of fixed size, and in 1/d attention.
    expected = -0.5 * power * head_growth if tensor.largest.scores_only else 0.0
    low = expected
    if _bottleneck(tensor) or _follows_readout(tensor):
        low -= 0.5 * power
    # A latent starts small for the layers after it, and gives such a sum to those before it.
    low -= 0.5 * power * latents
    if tensor.largest.scores_only:
        low -= power * (slack + (0.5 if tensor.late else 0.0))
    if tensor.late:
        margin *= THRESHOLDS.late_margin_factor
        return expected, low - margin, margin
    high = expected + margin
    if expected < 0:
        high += slack * power
    return expected, low - margin, high


def _widening(tensor: TensorEvidence, evidence: Evidence, damped: dict[int, float]) -> list[float]:
    """Return the exponents by which a share may move for reasons that are no fault of its own."""
    # The gradient behind a zero init is proportional to steps that eps may have damped.
    moves = [sum(exponent for delay, exponent in damped.items() if delay < tensor.delay)]
    if not tensor.rescaled and tensor.behaviour.model.power == 1:
        moves.append(tensor.backward)
    if tensor.experts > 0:
        # Experts divide the effect among them. Under SGD, a batch that is small for their count
        # leaves each one a few tokens, whose gradients do not average out.
        power = tensor.behaviour.model.power
        fall = power - 1 if tensor.is_fused else power
        moves += [-tensor.experts * fall, tensor.experts * (power - 1)]
    if any(use.kind == "lookup" for use in tensor.largest.uses):
        moves.append(evidence.embedding_lr_exponent)
    return moves


def judge_shares(evidence: Evidence) -> list[Share]:
    """Return each measured share with its band."""
    structures = evidence.structures.items()
    heads = [(size, site.head_size) for size, s in structures for site in s.attention.values()]
    head_growth = slope(heads) or 0.0
    latents = sum(map(_is_latent, evidence.tensors.values()))
    if growing_products(evidence):
        latents += 1  # a mean of random products starts small, as a latent does
    latents = min(latents, THRESHOLDS.max_latents)
    damped: dict[int, float] = {}
    for tensor in evidence.tensors.values():
        exponent = slope((size, update.damping) for size, update in tensor.usual_updates) or 0.0
        damped[tensor.delay] = min(exponent, damped.get(tensor.delay, 0.0))
    shares: dict[str, Share] = {}
    for tensor in evidence.tensors.values():
        if (line := tensor.share) and tensor.label not in shares:
            scatter = max(line.scatter, THRESHOLDS.min_scatter * tensor.behaviour.model.power)
            expected, low, high = _band(tensor, evidence.axis, head_growth, latents)
            for move in _widening(tensor, evidence, damped):
                low += min(move, 0.0)
                high += max(move, 0.0)
            error = line.leverage * scatter
            shares[tensor.label] = Share(
                tensor.label, line.exponent, error, expected, low, high, evidence.axis
            )
    return list(shares.values())


class ShareWeighing:
    """Decides which shares outside their bands are faults, and which are noise.

    `settled` names the tensors whose multiplier, init and learning rate were read, and are right.
    """

    def __init__(self, evidence: Evidence, shares: list[Share], settled: Collection[str]) -> None:
        self.evidence = evidence
        self.shares = {share.tensor: share for share in shares}
        self.members: dict[str, list[TensorEvidence]] = {label: [] for label in self.shares}
        for tensor in evidence.tensors.values():
            if tensor.label in self.shares:
                self.members[tensor.label].append(tensor)
        self.settled = {
            label
            for label, members in self.members.items()
            if all(tensor.name in settled for tensor in members)
        }
        outside = [share for share in shares if share.excess > 0]
        self.outside = [share for share in outside if self._counts(share)]
        """The shares outside their bands that have a say."""
        self.overruled = [share for share in outside if share not in self.outside]

    def _is_odd_one_out(self, share: Share) -> bool:
        """Whether most like tensors are inside their bands, as the other experts may be."""
        others = self.shares.keys() - {share.tensor}
        shapes = self.evidence.runs[-1].structure.shapes
        peers = stand_ins(shapes, others).get(share.tensor, [])
        return len(peers) > 1 and median(self.shares[peer].excess for peer in peers) < 0

    def _counts(self, share: Share) -> bool:
        """Whether a share that is outside its band has a say in the verdict."""
        tensor = self.members[share.tensor][0]
        if self.evidence.runs[-1].structure.error:
            # With no trace, nothing tells which shares are rightly low.
            return share.exponent > share.high and not tensor.is_tiny
        if share.tensor not in self.settled:
            return True
        if tensor.is_tiny or self._is_odd_one_out(share):
            return False
        assert tensor.share
        scale = tensor.behaviour.model.power
        steady = tensor.share.scatter < THRESHOLDS.max_scatter * scale
        # Terms that fade with width, such as the logits at initialization, pull a share down.
        if steady and share.exponent > share.high and not tensor.is_vector:
            return True
        beyond_chance = share.excess - THRESHOLDS.errors_to_fail * share.error
        return beyond_chance > THRESHOLDS.overruling_excess * scale

    def _beyond(self, errors: float) -> list[Share]:
        """Return the shares that have a say, and are off by more than so many standard errors."""
        return [share for share in self.outside if share.excess > errors * share.error]

    @property
    def is_thin(self) -> bool:
        """Whether more seeds could still clear every share."""
        return not self._beyond(2 * THRESHOLDS.errors_to_fail)

    @property
    def _may_be_rescaled(self) -> bool:
        """Whether all that is off may come from a backward pass that rescales, unexamined."""
        if any(run.gradients and not run.gradients.error for run in self.evidence.runs):
            return False
        off = [share for share in self.shares.values() if share.excess > 0]
        settled = all(share.tensor in self.settled for share in self.outside)
        # Under SGD the steps would be off with the gradients.
        ignored = all(t.behaviour.model.power == 1 for t in self.evidence.tensors.values())
        return settled and ignored and 2 * len(off) > len(self.shares)

    def unexplained(self) -> Finding | None:
        """Return a finding on shares that are clearly off, though no constant was seen to be."""
        off = sorted(self._beyond(THRESHOLDS.errors_to_fail), key=lambda share: -share.excess)
        if not off or self._may_be_rescaled:
            return None
        all_unread = all(share.tensor not in self.settled for share in off)
        if not all_unread:
            # A factor inside the model shows in every layer before it, so the last is nearest.
            off = [share for share in reversed(self.shares.values()) if share in off]
        axis, lead = self.evidence.axis, off[0]
        tensors = [tensor for share in off for tensor in self.members[share.tensor]]
        fault_text = misscaled(self.evidence, lead.exponent, lead.expected, 0.1)
        symptom = f"the effect of updates to {{}} on the loss {fault_text}."
        excess = lead.exponent - lead.expected
        nearest = tensors[0]
        # A gradient that points elsewhere has no exact factor, so only its share can show one.
        same_way = nearest.backward * math.copysign(1, excess)
        if nearest.behaviour.model.power == 2 and same_way > THRESHOLDS.min_missed_constant:
            return wrong_backward(self.evidence, tensors)
        if all_unread:
            fix = f"Take their learning rate and {correction(axis, excess, 0.25)}."
            return about(
                self.evidence, "learning-rate", tensors, symptom, fix, lead.exponent, lead.expected
            )
        fix = (
            f"Their learning rates are right. Look between {nearest.module} and the loss, and "
            f"in the backward pass, for a sum or a factor that depends on the {axis}."
        )
        return about(
            self.evidence, "multiplier", tensors, symptom, fix, lead.exponent, lead.expected
        )

    def too_noisy(self) -> list[str]:
        """Return the shares that more seeds must settle."""
        limit = THRESHOLDS.max_standard_error
        unread = [share for share in self.shares.values() if share.tensor not in self.settled]
        fits = [self.members[share.tensor][0].share for share in unread]
        errors = [line.error for line in fits if line]
        if 2 * len(unread) > len(self.shares) and median(errors) > limit:
            return [share.tensor for share in unread]
        unsure = [s for s in unread if s in self.outside or s.error > 2 * limit]
        if not self._may_be_rescaled:
            unsure += self._beyond(THRESHOLDS.errors_to_doubt)
        return [share.tensor for share in unsure]

    def doubts(self) -> Iterator[str]:
        """Yield a doubt if a backward pass that was not examined may explain the shares."""
        if self._may_be_rescaled and self._beyond(THRESHOLDS.errors_to_doubt):
            yield (
                "Every constant and learning rate is right, but most gradients scale wrongly. A "
                "backward pass may do that on purpose, as unit scaling does, and it was not "
                "examined. coord_check examines it, if the model runs in float64."
            )

    def notes(self) -> Iterator[str]:
        """Yield a note on the shares that right constants overruled."""
        if clear := [s.tensor for s in self.overruled if s.excess > s.error]:
            yield (
                f"The share of the loss change due to {names.summarize(clear, self.shares)} lies "
                "outside its band, but not clearly enough to outweigh multipliers, inits and "
                "learning rates that are right."
            )
