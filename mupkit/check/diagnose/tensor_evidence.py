"""All that the runs show of one tensor, from size to size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean

from mupkit.check.records import Behaviour, GroupReading, TensorReading, Update
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import TensorId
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
    rates: dict[int, float] = field(default_factory=dict)
    decays: dict[int, float] = field(default_factory=dict)
    """Its group's lr, and lr times decay, as they were inside a step."""
    inferred_lr: PowerLaw | None = None
    """From `rates`, where its own updates cannot be read."""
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
    is_faint: bool = False
    """Its first gradient is so small that it may be only rounding, or unlike later ones."""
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
    def is_hidden_in_kernel(self) -> bool:
        """Whether it is a matrix that grows on both sides, and only an opaque kernel uses it."""
        if self.use_kinds != {("opaque",)} or len(self.largest.shape) != 2:
            return False
        rows = self.exponent(lambda r: r.shape[0]) or 0.0
        columns = self.exponent(lambda r: r.shape[1]) or 0.0
        return min(rows, columns) > THRESHOLDS.min_missed_constant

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

    @property
    def has_readable_use(self) -> bool:
        """Whether the trace shows what a step on it does, so that its constants can be judged."""
        uses = self.largest.uses
        if self.is_vector and len(uses) == 1:
            return True
        return any(use.kind != "opaque" and (use.direct or self.is_vector) for use in uses)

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
    def is_starting(self) -> bool:
        """Whether its gradient grew fast after its first update, as behind a small gain."""
        return any(update.growth > THRESHOLDS.starting_growth for _, update in self.updates)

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
    def measured_lr(self) -> PowerLaw | None:
        return fit((size, update.lr) for size, update in self.usual_updates)

    @property
    def lr_fit(self) -> PowerLaw | None:
        return self.inferred_lr or self.measured_lr

    @cached_property
    def decay_fit(self) -> PowerLaw | None:
        """The fit of the fraction that decay takes in a step."""
        shown = [(size, update.decay) for size, update in self.updates if update.decay]
        if {size for size, _ in shown} == self.readings.keys():
            return fit(shown)
        # The optimizer may scale its group's lr again, and Muon's step has a shape factor that its
        # decay may lack. The one makes the first of these too high, and the other the second.
        stated = fit(self.decays.items())
        setting = fit((size, group.weight_decay) for size, group in self.groups.items())
        if setting is None or self.lr is None:
            return stated
        by_step = setting.model_copy(update={"exponent": setting.exponent + self.lr})
        if stated and self.behaviour.model.spectral and not self.behaviour.shaped_decay:
            return min(stated, by_step, key=lambda line: line.exponent)
        return by_step

    def decay_at(self, size: int) -> float:
        """Return the fraction that decay takes in a step: as measured, or else as stated."""
        return self.mean_at(size, lambda update: update.decay or 0.0) or self.decays.get(size, 0.0)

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
