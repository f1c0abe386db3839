"""Line records up, so that each tensor can be followed from size to size."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import median

from mupkit.check.diagnose.stated_rates import infer_rates
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.records import Axis, RunRecord, Schedule
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import Pairing
from mupkit.util.power_law import slope


class Evidence:
    """The records of a check. Runs that overflowed or broke off are left out of every fit."""

    def __init__(
        self,
        records: Sequence[RunRecord],
        axis: Axis,
        embedding_lr_exponent: float = 0.0,
        as_if_up_to: int | None = None,
        target_width: int | None = None,
    ) -> None:
        self.axis = axis
        self.embedding_lr_exponent = embedding_lr_exponent
        records = sorted(records, key=lambda record: record.size(axis))
        self.runs = [r for r in records if r.activations and not r.first_non_finite]
        self.structures = {r.size(axis): r.structure for r in self.runs}
        self.schedules: dict[int, Schedule] = {}
        self.boosts: dict[int, float] = {}
        """By size, the factor by which its schedule is above the loop's own rates."""
        for record in records:
            known = self.schedules.get(record.size(axis))
            if record.schedule and not (known and known.audited):
                self.schedules[record.size(axis)] = record.schedule
                watched = None if record.schedule.audited else record.watched
                boosts = watched.lr_boosts if watched else ()
                self.boosts[record.size(axis)] = max(boosts, default=1.0)
        self.watched = [run.watched for run in self.runs if run.watched]
        self.sizes = list(self.structures)
        self.target_width = target_width if axis == "width" else None
        self.reach = max([*self.sizes, as_if_up_to or 0, self.target_width or 0])
        """The largest size that the verdict answers for."""
        self.tensors: dict[str, TensorEvidence] = {}
        self.stretch = 1.0
        """The span of sizes whose tolerances apply, over the span that was run."""
        if len(self.sizes) > 1:
            if as_if_up_to:
                smallest = self.sizes[0]
                self.stretch = math.log(as_if_up_to / smallest, self.sizes[-1] / smallest)
            self.tensors = self._follow(records)
            self._mark_faint()
            infer_rates(self.tensors.values())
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
        return woken and any(not tensor.updates for tensor in used)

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
                if counterpart in record.rates:
                    tensor.rates[size] = record.rates[counterpart]
                if counterpart in record.decays:
                    tensor.decays[size] = record.decays[counterpart]
                # Each kind of step has its own measure of the learning rate.
                is_alike = record.behaviour(counterpart).model is tensor.behaviour.model
                if usable and is_alike and counterpart in record.updates:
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

    def _mark_faint(self) -> None:
        """Mark the gradients that are far below the others, or at first too small to step on."""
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
            tensor.is_faint |= update.gradient < floor * typical[update.step]
        for tensor in self.tensors.values():
            is_proportional = tensor.behaviour.model.power == 2
            for _, update in tensor.updates:
                by_gradient = is_proportional or update.damping < THRESHOLDS.min_undamped_step
                is_starting = update.step > 1 or tensor.is_starting
                tensor.is_faint |= by_gradient and is_starting and not update.resolved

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
            # The share of a gradient that is only rounding means nothing.
            if not (tensor.is_faint and (tensor.is_vector or tensor.has_readable_use)):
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
