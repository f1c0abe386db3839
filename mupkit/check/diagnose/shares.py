"""Weigh the shares, which are noisy, against the constants, which are not."""

import math
from collections.abc import Collection, Iterator
from statistics import median

from mupkit.check.diagnose.backward import wrong_backward
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.wording import about, correction, power
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import stand_ins
from mupkit.util import names


class Weighing:
    """`settled` names the tensors whose multiplier, init and learning rate were read, and right."""

    def __init__(self, evidence: Evidence, shares: list[Share], settled: Collection[str]) -> None:
        self.evidence, self.shares = evidence, {share.tensor: share for share in shares}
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
        """Among like tensors, as one expert is among the others."""
        others = self.shares.keys() - {share.tensor}
        shapes = self.evidence.runs[-1].structure.shapes
        peers = stand_ins(shapes, others).get(share.tensor, [])
        return len(peers) > 1 and median(self.shares[peer].excess for peer in peers) < 0

    def _counts(self, share: Share) -> bool:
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
        """Shares that are off beyond doubt, though no constant, init or lr was seen to be."""
        off = sorted(self._beyond(THRESHOLDS.errors_to_fail), key=lambda share: -share.excess)
        if not off or self._may_be_rescaled:
            return None
        unread = [share for share in off if share.tensor not in self.settled]
        # A factor inside the model shows in every layer before it, so the last one is nearest.
        if len(unread) < len(off):
            unread, off = [], [s for s in reversed(self.shares.values()) if s in off]
        axis, lead = self.evidence.axis, off[0]
        tensors = [tensor for share in off for tensor in self.members[share.tensor]]
        symptom = (
            f"the effect of updates to {{}} on the loss goes as {power(axis, lead.exponent, 0.1)} "
            f"and should go as {power(axis, lead.expected, 0.1)}."
        )
        exponents, excess = (lead.exponent, lead.expected), lead.exponent - lead.expected
        # A gradient that points elsewhere has no exact factor, so only its share can show one.
        nearest, same_way = tensors[0], tensors[0].backward * math.copysign(1, excess)
        if nearest.behaviour.model.power == 2 and same_way > THRESHOLDS.min_missed_constant:
            return wrong_backward(self.evidence, tensors)
        if unread:
            fix = f"Take their learning rate and {correction(axis, excess, 0.25)}."
            return about("learning-rate", tensors, symptom, fix, *exponents)
        fix = (
            f"Their learning rates are right. Look between {nearest.module} and the loss, and "
            f"in the backward pass, for a sum or a factor that depends on the {axis}."
        )
        return about("multiplier", tensors, symptom, fix, *exponents)

    def too_noisy(self) -> list[str]:
        """The shares that more seeds must settle."""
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
        if self._may_be_rescaled and self._beyond(THRESHOLDS.errors_to_doubt):
            yield (
                "Every constant and learning rate is right, but most gradients scale wrongly. A "
                "backward pass may do that on purpose, as unit scaling does, and it was not "
                "examined. coord_check examines it, if the model runs in float64."
            )

    def notes(self) -> Iterator[str]:
        if clear := [s.tensor for s in self.overruled if s.excess > s.error]:
            yield (
                f"The share of the loss change due to {names.summarize(clear, self.shares)} lies "
                "outside its band, but not clearly enough to outweigh multipliers, inits and "
                "learning rates that are right."
            )
