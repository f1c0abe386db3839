"""What has been measured of a model in someone else's loop, on the way to a record."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from mupkit.check.observe.activations import Recorder, Totals, add_up, logits_taken, means
from mupkit.check.observe.groups import read_group
from mupkit.check.observe.structure import describe_tape
from mupkit.check.observe.updates import UpdateMeter
from mupkit.check.records import LOGITS, ROOT, Behaviour, GroupReading, Structure, module_of
from mupkit.check.watch.gradients import clipping
from mupkit.check.watch.optimizer_copy import ProbeError, probe_copy
from mupkit.check.watch.passes import key_of
from mupkit.check.watch.steps import OptimizerStep
from mupkit.check.watch.trained_model import Trainee
from mupkit.trace.training_tape import TrainingTape

Item = TypeVar("Item")


class Recording:
    """Begins with the tape of the first training pass, and the loss that it ended in."""

    def __init__(self, trainee: Trainee, tape: TrainingTape, loss: Tensor, by_depth: bool) -> None:
        self.weights, self.labels = trainee
        self.structure: Structure | None = None
        self.groups: dict[str, GroupReading] = {}
        self.behaviours: dict[str, Behaviour] = {}
        self.probe_error: str | None = None
        self.meter = UpdateMeter(self.weights, self.groups, self.behaviours)
        self.decays: dict[str, float] = {}
        self.optimizers: dict[Optimizer, list[str]] = {}
        """Those that have stepped, each with its tensors."""
        self.unjudged: set[Tensor] = set()
        """Matrices that are trained too, and were not in the first pass."""
        self.activations: list[dict[str, float]] = []
        self.losses: list[float] = []
        self.pass_losses: list[float] = []
        """Of the passes whose gradients the next step will take."""
        self._trace: tuple[TrainingTape, Tensor] | None = tape, loss
        self._by_depth, self._group_count = by_depth, 0
        self._totals: Totals = {}
        self._has_stepped = False

    def _named(self, items: Mapping[str, Item]) -> dict[str, Item]:
        """Under the modules' names. What belongs to a teacher, a wrapper or a loss is dropped."""
        labels = {key_of(module): label for module, label in self.labels.items()}
        keys = {key: module_of(key) for key in items}
        return {
            labels[keys[key]] + key.removeprefix(keys[key]): item
            for key, item in items.items()
            if keys[key] in labels
        }

    def add_pass(self, totals: Totals, loss: float) -> None:
        if self._has_stepped:
            self.meter.end_step()
            self._has_stepped = False
        self._totals = add_up([*self._totals.items(), *totals.items()])
        self.pass_losses.append(loss)

    def read_structure(self) -> dict[nn.Module, str]:
        """Read the tape, while the weights are still the init. Returns `PassWatch.attention`."""
        assert self._trace
        (tape, loss), self._trace = self._trace, None
        names = {module: "" if label == ROOT else label for module, label in self.labels.items()}
        whole = {name: self.weights.whole(name) for name in self.weights.parameters}
        tape.name_model(names, self.weights.names, whole)
        self.structure = describe_tape(tape, loss, by_depth=self._by_depth)
        modules = {name: module for module, name in names.items()}
        sites = {s.module: s.normalizer for s in self.structure.attention.values()}
        sites = {name: normalizer for name, normalizer in sites.items() if name in modules}
        recorder = Recorder()
        for op in tape.ops:
            if normalizer := sites.get(op.call.name):
                logits = logits_taken(op.function, op.args, op.kwargs, normalizer)
                if logits is not None:
                    recorder.add_logits(key_of(modules[op.call.name]) + LOGITS, logits)
        self._totals |= recorder.collect()
        tape.release()
        return {modules[name]: normalizer for name, normalizer in sites.items()}

    def add_optimizer(self, step: OptimizerStep, built_lrs: Sequence[float]) -> None:
        members = self.weights.names_in(step.members)
        others = (p for group in step.members for p in group if p not in self.weights.names)
        self.unjudged |= {p for p in others if p.ndim > 1 and p.grad is not None}
        if not any(members):
            return
        self.optimizers[step.optimizer] = [name for group in members for name in group]
        try:
            self.behaviours.update(probe_copy(step, self.weights.names))
        except ProbeError as error:
            self.probe_error = str(error).removesuffix(".")
        for group, names, lr in zip(step.groups, members, built_lrs, strict=True):
            reading = read_group(self._group_count, group | {"lr": lr})
            self.groups.update(dict.fromkeys(names, reading))
            self._group_count += 1

    def before_update(self, step: OptimizerStep, loss_scale: float) -> None:
        if step.engine is not None:
            self.meter.read_gradients(loss_scale)
        names = self.optimizers[step.optimizer]
        # A tensor that no optimizer holds is measured too, to show that it stands still.
        unheld = self.weights.parameters.keys() - self.groups.keys()
        self.meter.before({*names, *unheld}, clipping(self.meter, step, names, loss_scale))

    @property
    def has_overflowed(self) -> bool:
        """Whether an output since the last step was not finite."""
        return not all(math.isfinite(total) for total, _ in self._named(self._totals).values())

    def end_step(self) -> None:
        """Close the passes since the last step. The first optimizer to step on them does."""
        if self.pass_losses:
            self.activations.append(means(self._named(self._totals)))
            self.losses.append(sum(self.pass_losses))
            self._totals, self.pass_losses, self._has_stepped = {}, [], True

    def describe(self) -> str:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        parts = ["one process" if ranks == 1 else f"{ranks} ranks"]
        if engine := self.weights.engine:
            parts.insert(0, f"DeepSpeed ZeRO {engine.zero_optimization_stage()}")
        return ", ".join([*parts, next(iter(self.weights.parameters.values())).device.type])

    def fields(self, skipped: Mapping[str, str]) -> dict[str, Any]:
        """The measured fields of a `RunRecord`."""
        return {
            "structure": self.structure,
            "groups": self.groups,
            "behaviours": self.behaviours,
            "probe_error": self.probe_error,
            "losses": self.losses,
            "activations": self.activations,
            "skipped": self._named(skipped),
            "updates": self.meter.updates,
            "decays": self.decays,
        }
