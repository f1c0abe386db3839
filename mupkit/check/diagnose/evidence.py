"""Line records up, so that each tensor can be followed from size to size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean, median

from mupkit import names
from mupkit.check.diagnose.fit import Fit, fit, slope
from mupkit.check.records import (
    Axis,
    Behaviour,
    GroupReading,
    RunRecord,
    Schedule,
    TensorReading,
    Update,
)
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import Pairing, TensorId


@dataclass(eq=False)
class TensorEvidence:
    """One tensor of the largest model, and its counterpart at each size."""

    name: str
    behaviour: Behaviour
    last: list[bool]
    """For each use: no matmul with a growing weight comes after it."""
    id: TensorId | None
    """Its place in a block, in a check across depths."""
    names: dict[int, str] = field(default_factory=dict)
    readings: dict[int, TensorReading] = field(default_factory=dict)
    groups: dict[int, GroupReading] = field(default_factory=dict)
    updates: list[tuple[int, Update]] = field(default_factory=list)
    share: Fit | None = None

    @property
    def label(self) -> str:
        """The name of its share, which across depths is that of all blocks together."""
        return f"{self.id.stack}.*.{self.id.path}".strip(".") if self.id else self.name

    @property
    def largest(self) -> TensorReading:
        return self.readings[max(self.readings)]

    @property
    def module(self) -> str:
        return names.owner(self.name) or self.name

    @property
    def grows(self) -> bool:
        return len({reading.size for reading in self.readings.values()}) > 1

    @property
    def is_hidden(self) -> bool:
        uses = zip(self.largest.uses, self.last, strict=True)
        inner = any(use.kind == "matmul" and not last for use, last in uses)
        fan_ins = {u.fan_in for r in self.readings.values() for u in r.uses if u.kind == "matmul"}
        return inner and (len(fan_ins) > 1 or not self.grows)

    @property
    def moved(self) -> list[tuple[int, Update]]:
        return [(size, u) for size, u in self.updates if u.resolved and u.lr > 0]

    @property
    def late(self) -> bool:
        """A zero readout or query held its first gradient back."""
        return any(update.step > 1 for _, update in self.moved)

    def exponent(self, quantity: Callable[[TensorReading], float]) -> float | None:
        return slope((size, quantity(reading)) for size, reading in self.readings.items())

    @cached_property
    def lr_fit(self) -> Fit | None:
        # A later step carries momentum from other batches, so only like steps are compared.
        steps = [update.step for _, update in self.moved]
        usual = max(set(steps), key=steps.count, default=0)
        return fit((size, u.lr) for size, u in self.moved if u.step == usual)

    @property
    def lr(self) -> float | None:
        return self.lr_fit.exponent if self.lr_fit else None

    def mean_at(self, size: int, quantity: Callable[[Update], float]) -> float:
        values = [quantity(update) for at, update in self.updates if at == size]
        return geometric_mean(values) if values and min(values) > 0 else 0.0


class Evidence:
    """The records of a check. Runs that overflowed or broke off are left out of every fit."""

    def __init__(self, records: Sequence[RunRecord], axis: Axis) -> None:
        self.axis = axis
        records = sorted(records, key=lambda record: record.size(axis))
        self.runs = [r for r in records if r.activations and not r.first_non_finite]
        self.structures = {r.size(axis): r.structure for r in self.runs}
        self.schedules: dict[int, Schedule] = {}
        for record in records:
            known = self.schedules.get(record.size(axis))
            if record.schedule and not (known and known.audited):
                self.schedules[record.size(axis)] = record.schedule
        self.watched = [run.watched for run in self.runs if run.watched]
        self.sizes = list(self.structures)
        self.tensors: dict[str, TensorEvidence] = {}
        if len(self.sizes) > 1:
            self.tensors = self._follow(records)
            self._drop_rounding_noise()
            self._fit_shares()

    @property
    def in_warmup(self) -> bool:
        """Whether the updates were measured at the tiny learning rates of a warm-up's start."""
        return any(run.warming_up and run.first_boost == 1 for run in self.watched)

    def _pairing(self, record: RunRecord) -> Pairing:
        """From the largest model to a record's."""
        added_depth = self.sizes[-1] - record.size("depth") if self.axis == "depth" else 0
        return Pairing(self.runs[-1].structure.shapes, record.structure.shapes, added_depth)

    def _follow(self, records: Sequence[RunRecord]) -> dict[str, TensorEvidence]:
        smallest, largest, by_depth = self.runs[0], self.runs[-1], self.axis == "depth"
        ids = self._pairing(smallest).ids if by_depth else {}
        narrower = None if by_depth else smallest.structure
        tensors = {}
        for name, reading in largest.structure.tensors.items():
            last = [use.is_last(name, narrower) for use in reading.uses]
            tensors[name] = TensorEvidence(name, largest.behaviour(name), last, ids.get(name))
        for record in records:
            size, claimed = record.size(self.axis), set()
            usable = any(record is run for run in self.runs)
            for name, counterpart in self._pairing(record).counterparts.items():
                if counterpart in claimed and not by_depth:
                    continue  # a layer that only wider models have is not judged by another's
                claimed.add(counterpart)
                tensor = tensors[name]
                if counterpart in record.groups:
                    tensor.groups[size] = record.groups[counterpart]
                if usable:
                    tensor.names[size] = counterpart
                    tensor.readings[size] = record.structure.tensors[counterpart]
                if usable and counterpart in record.updates:
                    tensor.updates.append((size, record.updates[counterpart]))
        return {name: tensor for name, tensor in tensors.items() if len(tensor.readings) > 1}

    def _drop_rounding_noise(self) -> None:
        tensors, smallest = self.tensors.values(), self.sizes[0]
        gradients = {tensor: tensor.mean_at(smallest, lambda u: u.gradient) for tensor in tensors}
        typical = median([value for value in gradients.values() if value] or [0.0])
        for tensor, gradient in gradients.items():
            floor = THRESHOLDS.bias_gradient_floor
            if tensor.largest.scores_only:
                floor = THRESHOLDS.key_bias_gradient_floor
            is_bias = all(use.kind == "bias" for use in tensor.largest.uses)
            if is_bias and gradient < floor * typical:
                tensor.updates = []

    def _fit_shares(self) -> None:
        """share = |gradient . update|, times the number of blocks that have the tensor."""
        by_label = defaultdict(list)
        for tensor in self.tensors.values():
            by_label[tensor.label].append(tensor)
        for members in by_label.values():
            points = []
            for size in self.sizes:
                copies = {t.names[size]: t for t in members if size in t.names}.values()
                shares = [abs(u.share) for t in copies for at, u in t.moved if at == size]
                points += [(size, share * len(copies)) for share in shares]
            line = fit(points)
            for tensor in members:
                tensor.share = line
