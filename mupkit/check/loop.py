"""mupkit's own loop: train a few steps at each size and seed, and keep a record of each run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.arguments import Batches, trainable_model
from mupkit.check.observe.activations import OutputMeter
from mupkit.check.observe.groups import (
    Member,
    SteppedSettings,
    find_members,
    read_groups,
)
from mupkit.check.observe.model_trace import read_structure
from mupkit.check.observe.recording import Recording
from mupkit.check.observe.schedule_audit import (
    MakeScheduler,
    SchedulerStepper,
    end_of_warmup,
    read_schedule,
)
from mupkit.check.observe.stale_graphs import GraphWatch, StaleGraphError
from mupkit.check.records import RunRecord
from mupkit.check.scratch_models import ScratchModels
from mupkit.check.sizes import Grid, Size
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer, Session
from mupkit.trace.state import forked_rng
from mupkit.util.compat import running_eagerly

_MAX_SKIPS = 40  # fp16's loss scale halves on each, from at most 2^32


class Runs(NamedTuple):
    records: list[RunRecord]
    too_big: list[Size]
    """The sizes that ran out of memory."""
    interrupted: bool


def _members(model: nn.Module, optimizer: Optimizer) -> list[Member]:
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    groups = optimizer.param_groups
    return find_members(groups, [group["params"] for group in groups], names)


class _Run:
    """Takes the steps of one session, and reports each to a `Recording`."""

    def __init__(self, session: Session, start: RunRecord, members: list[Member]) -> None:
        self.session, self.start, self.members = session, start, members
        self.recording = Recording(
            session, start.groups, start.behaviours or {}, session.engine.gather
        )
        self.outputs = OutputMeter()
        self.settings = SteppedSettings()
        self.graphs = GraphWatch(session.model)
        session.before_forward = self.outputs.new_pass
        session.before_backward = self.graphs.check

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            self.outputs.attached(self.session.model, self.start.structure.normalizers),
            self.settings.attached(self.session.optimizer),
        ):
            yield

    def _before_update(self) -> None:
        meter, limit = self.recording.meter, self.session.engine.clip
        meter.read_gradients()
        meter.before(meter.gradients, meter.clipping_to(limit) if limit else 1.0)

    def _evaluate(self, batch: Any) -> float:
        try:
            return self.session.evaluate(batch)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # a loss may take gradients itself; any other error will recur
            self.outputs.collect()
            return self.session.train(batch)

    def step(self, batch: Any, *, evaluate: bool) -> None:
        """Evaluate a batch, or train on it until loss scaling lets the update through."""
        for _ in range(_MAX_SKIPS + 1):
            self.outputs.collect()  # drops a step that the loss scaling threw away
            with self.graphs.step():
                if evaluate:
                    loss = self._evaluate(batch)
                else:
                    loss = self.session.train(batch, self._before_update)
            if evaluate or not self.session.skipped:
                break
        self.recording.add_pass(self.outputs.collect(), loss)
        self.recording.after_update(self.settings.of(self.members))

    @property
    def is_finite(self) -> bool:
        """Whether the last step's loss and outputs were."""
        values = [self.recording.losses[-1], *self.recording.activations[-1].values()]
        return all(map(math.isfinite, values))

    def record(self) -> RunRecord:
        start = replace(self.start, upcast_matmuls=self.session.upcast_matmuls)
        return self.recording.record(start, self.outputs.skipped)


@dataclass(kw_only=True)
class Loop:
    """Trains and records the runs of one check. A run that is asked for again is not repeated."""

    build: Callable[[Size], nn.Module]
    batches: Batches
    loss: Loss
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None
    schedule_steps: int | None
    engine: Engine
    progress: Callable[[Size, int], None]

    model_name: str | None = None
    """The class of the models that were built."""

    _corners: set[Size] = field(default_factory=set)
    _starts: dict[Size, RunRecord] = field(default_factory=dict)
    _finished: dict[tuple[Size, int, int], RunRecord] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scratch = ScratchModels(self.build, self.loss, self.optimizer, self.engine)

    def _inspect(self, model: nn.Module, size: Size) -> RunRecord:
        """Return the record of a model before its first step, which every seed at a size shares."""
        # The optimizer comes first, since building it may freeze layers.
        groups = read_groups(_members(model, self.optimizer(model)))
        (batch,) = self.batches.first(1)
        structure = read_structure(model, batch, self.loss, by_depth=size.depth is not None)
        schedule, first_step = None, 0
        if self.scheduler and size in self._corners:
            schedule = read_schedule(model, self.optimizer, self.scheduler, self.schedule_steps)
            first_step = end_of_warmup(schedule)
        shapes = {name: structure.tensors[name].shape for name, _ in model.named_parameters()}
        return RunRecord(
            width=size.width,
            depth=size.depth,
            structure=structure,
            groups=groups,
            behaviours=self._scratch.behaviours_of(shapes),
            probe_error=self._scratch.probe_error,
            gradients=self._scratch.gradients.get(size),
            schedule=schedule,
            first_step=next((start.first_step for start in self._starts.values()), first_step),
        )

    def _train(self, run: _Run, batches: list[Any]) -> None:
        """Step on each batch. The last is only evaluated: nothing would measure its update."""
        stepper = None
        if self.scheduler:
            stepper = SchedulerStepper(self.scheduler(run.session.optimizer))
            stepper.advance(run.start.first_step)
        last_step = next((s.schedule.steps for s in self._starts.values() if s.schedule), 0)
        for t, batch in enumerate(batches, 1):
            is_last = t == len(batches)
            run.step(batch, evaluate=is_last)
            if not run.is_finite:
                break
            if stepper and not is_last and stepper.position < last_step:
                stepper.advance()

    def _run(self, size: Size, seed: int, steps: int) -> RunRecord:
        members: list[Member] = []

        def make_optimizer(model: nn.Module) -> Optimizer:
            optimizer = self.optimizer(model)
            members.extend(_members(model, optimizer))  # before an engine flattens the groups
            return optimizer

        with forked_rng(seed), running_eagerly():
            model = trainable_model(self.build(size))
            self.model_name = type(model).__name__
            if size not in self._starts:
                self._starts[size] = self._inspect(self.engine.place(model), size)
            start = replace(self._starts[size], seed=seed)
            with closing(self.engine.start(model, make_optimizer, self.loss)) as session:
                run = _Run(session, start, members)
                try:
                    with run.attached():
                        self._train(run, self.batches.first(steps))
                except StaleGraphError as error:
                    return replace(start, stale_graphs=error.holders)
        model.zero_grad()
        return run.record()

    def _record(self, size: Size, seed: int, steps: int) -> RunRecord:
        if (size, seed, steps) not in self._finished:
            self._finished[size, seed, steps] = self._run(size, seed, steps)
            self.progress(size, seed)
        return self._finished[size, seed, steps]

    def run(self, grid: Grid, seeds: Sequence[int], steps: int) -> Runs:
        """Record each size and seed. A size that runs out of memory is left out."""
        records: list[RunRecord] = []
        too_big: list[Size] = []
        # Other ranks would be waiting in a collective, so only a lone process can skip a size.
        alone = len(self.engine.gather(None)) == 1
        self._corners = set(filter(grid.is_corner, grid.sizes))
        try:
            self._scratch.measure(grid, seeds[0], self.batches.first(1)[0])
            for size in grid.sizes:
                finished = []
                try:
                    for seed in seeds:
                        finished.append(self._record(size, seed, steps))
                        if finished[-1].stale_graphs:
                            return Runs([*records, finished[-1]], too_big, interrupted=False)
                    records += finished
                except (RuntimeError, MemoryError) as error:
                    says_so = isinstance(error, MemoryError | torch.OutOfMemoryError)
                    rerun = partial(self._run, size, seed, steps)
                    if not (alone and (says_so or (records and _allocation_fails(rerun)))):
                        raise
                    too_big.append(size)
        except KeyboardInterrupt:
            if not records:
                raise
            return Runs(records, too_big, interrupted=True)
        return Runs(records, too_big, interrupted=False)


def _allocation_fails(run: Callable[[], Any]) -> bool:
    """Whether a run that raised is short of memory on the CPU, when it is tried again.

    The CPU's allocator raises a plain `RuntimeError`, but it tells a profiler what happened.
    """
    with torch.autograd.profiler.profile(profile_memory=True) as profile, suppress(Exception):
        run()
    return any(event.name == "[OutOfMemory]" for event in profile.function_events)
