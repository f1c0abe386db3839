"""Line records up, so that each tensor can be followed from size to size."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean, median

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
from mupkit.util import names
from mupkit.util.power_law import Points, PowerLaw, fit_power_law, slope


def fit(points: Points) -> PowerLaw | None:
    """Fit a power law to measurements by size."""
    return fit_power_law(points, THRESHOLDS.two_point_scatter)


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
    decays: dict[int, float] = field(default_factory=dict)
    share: PowerLaw | None = None
    experts: float = 0.0
    """The exponent of the count of experts that it is one of, or that it holds."""
    is_fused: bool = False
    """It holds them all."""
    leverage: float = 1.0
    """The span of all sizes over that of those that have it, which multiplies its noise."""
    stretch: float = 1.0
    """That of its `Evidence`."""
    is_probed: bool = True
    """False if `behaviour` is only assumed."""
    only_rounding: bool = False
    """Its first gradient is no more than rounding, so its updates were dropped."""
    backward: float = 0.0
    """The exponent of its computed gradient over the true one."""
    rescaled: bool = True
    """Whether that gradient has the true one's direction, which makes `backward` exact."""

    @property
    def label(self) -> str:
        """The name of its share, which across depths is that of all blocks together."""
        return f"{self.id.stack}.*.{self.id.path}".strip(".") if self.id else self.name

    @property
    def largest(self) -> TensorReading:
        return self.readings[max(self.readings)]

    @property
    def module(self) -> str:
        return names.layer(self.name) or self.name

    @property
    def grows(self) -> bool:
        return len({reading.size for reading in self.readings.values()}) > 1

    @property
    def is_hidden(self) -> bool:
        """Whether it is an inner matmul's weight, and its fan-in grows or its size is fixed."""
        uses = zip(self.largest.uses, self.last, strict=True)
        inner = any(use.kind == "matmul" and not last for use, last in uses)
        fan_ins = {u.fan_in for r in self.readings.values() for u in r.uses if u.kind == "matmul"}
        return inner and (len(fan_ins) > 1 or not self.grows)

    @property
    def is_tiny(self) -> bool:
        return min(r.size for r in self.readings.values()) < THRESHOLDS.tiny_tensor_entries

    @property
    def is_vector(self) -> bool:
        layer = any(use.kind in ("matmul", "lookup") for use in self.largest.uses)
        return not layer and sum(length > 1 for length in self.largest.shape) < 2

    @property
    def is_stack(self) -> bool:
        """Whether its first axis numbers matrices, as that of fused experts does."""
        shape, uses = self.largest.shape, self.largest.uses
        multiplies = any(use.kind == "matmul" and use.fan_in in shape[1:] for use in uses)
        return len(shape) == 3 and min(shape) > 1 and multiplies

    @property
    def is_gain_or_bias(self) -> bool:
        return all(use.kind in ("gain", "bias") for use in self.largest.uses)

    def is_beside(self, stack: "TensorEvidence") -> bool:
        """Whether it has a row for each matrix of a stack in the same module."""
        shape = self.largest.shape
        same_module = names.owner(self.name) == names.owner(stack.name)
        return same_module and len(shape) > 1 and shape[0] == stack.largest.shape[0]

    @property
    def span(self) -> float:
        """The logarithm of the largest size that has it over the smallest."""
        return self.stretch * math.log(max(self.readings) / min(self.readings))

    @property
    def moved(self) -> list[tuple[int, Update]]:
        """The updates that stand clear of rounding, each with its size."""
        return [(size, u) for size, u in self.updates if u.resolved and u.lr * u.damping > 0]

    @property
    def late(self) -> bool:
        """Whether a zero readout or query held its first gradient back."""
        return any(update.step > 1 for _, update in self.moved)

    @property
    def use_kinds(self) -> set[tuple[str, ...]]:
        """The kinds of its uses, in order: one entry if they are the same at every size."""
        return {tuple(use.kind for use in reading.uses) for reading in self.readings.values()}

    def fit(self, quantity: Callable[[TensorReading], float]) -> PowerLaw | None:
        return fit((size, quantity(reading)) for size, reading in self.readings.items())

    def exponent(self, quantity: Callable[[TensorReading], float]) -> float | None:
        return slope((size, quantity(reading)) for size, reading in self.readings.items())

    @property
    def usual_updates(self) -> list[tuple[int, Update]]:
        """The updates of the commonest step. Later ones carry momentum from other batches."""
        steps = [update.step for _, update in self.moved]
        usual = max(set(steps), key=steps.count, default=0)
        return [(size, update) for size, update in self.moved if update.step == usual]

    @cached_property
    def lr_fit(self) -> PowerLaw | None:
        return fit((size, update.lr) for size, update in self.usual_updates)

    @property
    def delay(self) -> int:
        """The number of steps for which its gradient was zero."""
        return next((update.step - 1 for _, update in self.usual_updates), 0)

    @property
    def lr(self) -> float | None:
        return self.lr_fit.exponent if self.lr_fit else None

    def mean_at(self, size: int, quantity: Callable[[Update], float]) -> float:
        """Return a quantity's geometric mean over the updates at one size, or 0 if it has none."""
        values = [quantity(update) for at, update in self.updates if at == size]
        return geometric_mean(values) if values and min(values) > 0 else 0.0


class Evidence:
    """The records of a check. Runs that overflowed or broke off are left out of every fit."""

    def __init__(
        self,
        records: Sequence[RunRecord],
        axis: Axis,
        embedding_lr_exponent: float = 0.0,
        as_if_up_to: int | None = None,
    ) -> None:
        self.axis = axis
        self.embedding_lr_exponent = embedding_lr_exponent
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
        self.stretch = 1.0
        """The span of sizes whose tolerances apply, over the span that was run."""
        if len(self.sizes) > 1:
            if as_if_up_to:
                smallest = self.sizes[0]
                self.stretch = math.log(as_if_up_to / smallest, self.sizes[-1] / smallest)
            self.tensors = self._follow(records)
            self._drop_rounding_noise()
            self._compare_backward()
            if axis == "width":
                self._count_experts()
            self._fit_shares()

    @property
    def in_warmup(self) -> bool:
        """Whether the updates were measured at the tiny learning rates of a warm-up's start."""
        return any(run.warming_up and run.first_boost == 1 for run in self.watched)

    @cached_property
    def is_waking(self) -> bool:
        """Whether the last update woke a tensor, and others that are in use still wait."""
        used = [t for t in self.tensors.values() if t.largest.trainable and t.largest.uses]
        last = len(self.runs[0].activations) - 1
        woken = any(tensor.delay + 1 >= last for tensor in used)
        return woken and any(not (tensor.updates or tensor.only_rounding) for tensor in used)

    def _pairing(self, record: RunRecord) -> Pairing:
        """Pair the largest model's tensors with a record's."""
        added_depth = self.sizes[-1] - record.size("depth") if self.axis == "depth" else 0
        return Pairing(self.runs[-1].structure.shapes, record.structure.shapes, added_depth)

    def _follow(self, records: Sequence[RunRecord]) -> dict[str, TensorEvidence]:
        """Return the evidence on each tensor of the largest model that some other size has too."""
        smallest, largest = self.runs[0], self.runs[-1]
        by_depth = self.axis == "depth"
        ids = self._pairing(smallest).ids if by_depth else {}
        narrower = None if by_depth else smallest.structure
        tensors = {}
        for name, reading in largest.structure.tensors.items():
            last = [use.is_last(name, narrower) for use in reading.uses]
            tensors[name] = TensorEvidence(name, largest.behaviour(name), last, ids.get(name))
            tensors[name].is_probed = name in (largest.behaviours or {})
        for record in records:
            size = record.size(self.axis)
            claimed = set()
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
                if counterpart in record.decays:
                    tensor.decays[size] = record.decays[counterpart]
                if usable and counterpart in record.updates:
                    tensor.updates.append((size, record.updates[counterpart]))
        followed = {name: tensor for name, tensor in tensors.items() if len(tensor.readings) > 1}
        for tensor in followed.values():
            tensor.leverage = math.log(self.sizes[-1] / self.sizes[0]) / tensor.span
            tensor.stretch = self.stretch
        return followed

    def _count_experts(self) -> None:
        """Set each tensor's `experts` and `is_fused`."""
        smallest, largest = self.runs[0].structure.shapes, self.runs[-1].structure.shapes
        ids = Pairing(largest, smallest).ids
        stacks = [tensor for tensor in self.tensors.values() if tensor.is_stack]
        for name, tensor in self.tensors.items():
            if name in ids:
                prefix = f"{ids[name].stack}."
                fewest = sum(other.startswith(prefix) for other in smallest)
                most = sum(other.startswith(prefix) for other in largest)
                tensor.experts = slope([(self.sizes[0], fewest), (self.sizes[-1], most)]) or 0.0
            elif tensor.is_stack or (tensor.is_gain_or_bias and any(map(tensor.is_beside, stacks))):
                tensor.experts = tensor.exponent(lambda r: r.shape[0]) or 0.0
                tensor.is_fused = True

    def _drop_rounding_noise(self) -> None:
        """Drop the updates of tensors whose gradient at the smallest size is only rounding."""
        # Behind a zero init all gradients are small, so only those of one step are compared.
        first = [
            (t, u) for t in self.tensors.values() for at, u in t.updates if at == self.sizes[0]
        ]
        steps = {update.step for _, update in first}
        typical = {step: median(u.gradient for _, u in first if u.step == step) for step in steps}
        for tensor, update in first:
            floor = THRESHOLDS.gradient_floor
            if tensor.is_vector:
                floor = THRESHOLDS.vector_gradient_floor
            if update.gradient < floor * typical[update.step]:
                tensor.updates = []
                tensor.only_rounding = True

    def _compare_backward(self) -> None:
        """Set each tensor's `backward` and `rescaled` from the checks of its gradient."""
        checks = {r.size(self.axis): r.gradients for r in self.runs if r.gradients}
        for tensor in self.tensors.values():
            ratios = {}
            for size, check in checks.items():
                if (name := tensor.names.get(size)) and not check.error:
                    ratios[size] = abs(check.wrong.get(name, 1.0))
                    tensor.rescaled &= name not in check.wrong or name in check.rescaled
            # It rests on two sizes, and a gradient that is nearly the true one passes as rescaled.
            exponent = slope(ratios.items()) or 0.0
            tensor.backward = exponent if abs(exponent) > THRESHOLDS.exponent_tolerance else 0.0

    def _fit_shares(self) -> None:
        """Fit each share: |true gradient . undamped update|, times the blocks that have it."""
        by_label = defaultdict(list)
        for tensor in self.tensors.values():
            by_label[tensor.label].append(tensor)
        for members in by_label.values():
            points = []
            for size in self.sizes:
                copies = {t.names[size]: t for t in members if size in t.names}.values()
                for tensor in copies:
                    true = size**-tensor.backward if tensor.rescaled else 1.0
                    shares = [abs(u.share) / u.damping for at, u in tensor.moved if at == size]
                    points += [(size, share * true * len(copies)) for share in shares]
            line = fit(points)
            for tensor in members:
                tensor.share = line
