"""mupkit's own loop: train a few steps at each size and seed, and keep a record of each run."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.arguments import Batches, trainable_model
from mupkit.check.observe.groups import Place, places_in, read_groups
from mupkit.check.observe.observer import Observer
from mupkit.check.observe.schedule_audit import (
    MakeScheduler,
    SchedulerStepper,
    end_of_warmup,
    read_schedule,
)
from mupkit.check.observe.stale_graphs import GraphWatch, StaleGraphError
from mupkit.check.observe.structure import read_structure
from mupkit.check.records import RunRecord
from mupkit.check.scratch_models import Probes, run_probes
from mupkit.check.sizes import Grid, Size
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer, Session
from mupkit.trace.state import forked_rng

_MAX_SKIPS = 40  # fp16's loss scale halves on each, from at most 2^32


class Runs(NamedTuple):
    records: list[RunRecord]
    too_big: list[Size]
    """The sizes that ran out of memory."""
    interrupted: bool


@dataclass(kw_only=True)
class Loop:
    """A run that is asked for again is not repeated."""

    build: Callable[[Size], nn.Module]
    batches: Batches
    loss: Loss
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None
    schedule_steps: int | None
    engine: Engine
    progress: Callable[[Size, int], None]

    _probes: Probes = field(default_factory=Probes)
    _corners: set[Size] = field(default_factory=set)
    _starts: dict[Size, RunRecord] = field(default_factory=dict)
    _finished: dict[tuple[Size, int, int], RunRecord] = field(default_factory=dict)

    def _inspect(self, model: nn.Module, size: Size) -> RunRecord:
        """What every seed at a size shares."""
        # The optimizer comes first, since building it may freeze layers.
        groups = read_groups(model, self.optimizer(model))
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
            behaviours=self._probes.behaviours_of(shapes),
            probe_error=self._probes.error,
            gradients=self._probes.gradients.get(size),
            schedule=schedule,
            first_step=next((start.first_step for start in self._starts.values()), first_step),
        )

    def _train(self, session: Session, observer: Observer, batches: list[Any]) -> list[float]:
        """The last batch is only evaluated: nothing would measure the effect of its update."""
        stepper = SchedulerStepper(self.scheduler(session.optimizer)) if self.scheduler else None
        last_step = next((s.schedule.steps for s in self._starts.values() if s.schedule), 0)
        if stepper:
            stepper.advance(observer.start.first_step)
        watch, losses = GraphWatch(session.model), []
        session.before_forward, session.before_backward = observer.recorder.new_pass, watch.check
        train = partial(session.train, before_update=observer.before_update)
        for t, batch in enumerate(batches, 1):
            last = t == len(batches)
            for _ in range(_MAX_SKIPS + 1):
                observer.recorder.collect()  # drops a step that the loss scaling threw away
                with watch.step():
                    loss = _evaluate(session, batch, observer) if last else train(batch)
                if last or not session.skipped:
                    break
            losses.append(loss)
            observer.end_step()
            if not all(map(math.isfinite, [loss, *observer.activations[-1].values()])):
                break
            if stepper and not last and stepper.position < last_step:
                stepper.advance()
        return losses

    def _make_optimizer(self, places: list[Place], model: nn.Module) -> Optimizer:
        """Note each tensor's group, before an engine flattens the groups."""
        optimizer = self.optimizer(model)
        names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        groups = optimizer.param_groups
        places += places_in(groups, [group["params"] for group in groups], names)
        return optimizer

    def _run(self, size: Size, seed: int, steps: int) -> RunRecord:
        with forked_rng(seed), torch.compiler.set_stance("force_eager"):
            model = trainable_model(self.build(size))
            if size not in self._starts:
                self._starts[size] = self._inspect(self.engine.place(model), size)
            start = self._starts[size].model_copy(update={"seed": seed})
            places: list[Place] = []
            make = partial(self._make_optimizer, places)
            with closing(self.engine.start(model, make, self.loss)) as session:
                observer = Observer(session, start, self.engine, places)
                try:
                    with observer.attached(), observer.stepped.attached(session.optimizer):
                        losses = self._train(session, observer, self.batches.first(steps))
                except StaleGraphError as error:
                    return start.model_copy(update={"stale_graphs": error.holders})
        model.zero_grad()
        return observer.record(losses).model_copy(update={"upcast_matmuls": session.upcast_matmuls})

    def _record(self, size: Size, seed: int, steps: int) -> RunRecord:
        if (size, seed, steps) not in self._finished:
            self._finished[size, seed, steps] = self._run(size, seed, steps)
            self.progress(size, seed)
        return self._finished[size, seed, steps]

    def run(self, grid: Grid, seeds: Sequence[int], steps: int) -> Runs:
        records: list[RunRecord] = []
        too_big: list[Size] = []
        # Other ranks would be waiting in a collective, so only a lone process can skip a size.
        alone = len(self.engine.gather(None)) == 1
        self._corners = set(filter(grid.is_corner, grid.sizes))
        try:
            trial = self.batches.first(1)[0], self.loss, self.optimizer, self.engine
            run_probes(self._probes, self.build, grid, seeds[0], *trial)
            for size in grid.sizes:
                finished = []
                try:
                    for seed in seeds:
                        finished.append(self._record(size, seed, steps))
                        if finished[-1].stale_graphs:
                            return Runs([*records, finished[-1]], too_big, False)
                    records += finished
                except (RuntimeError, MemoryError) as error:
                    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
                    rerun = partial(self._run, size, seed, steps)
                    if not (alone and (typed or (records and _allocation_fails(rerun)))):
                        raise
                    too_big.append(size)
        except KeyboardInterrupt:
            if not records:
                raise
            return Runs(records, too_big, True)
        return Runs(records, too_big, False)


def _evaluate(session: Session, batch: Any, observer: Observer) -> float:
    try:
        return session.evaluate(batch)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:  # a loss may take gradients itself; any other error will recur
        observer.recorder.collect()
        return session.train(batch)


def _allocation_fails(run: Callable[[], Any]) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`, but it tells a profiler what happened."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile, suppress(Exception):
        run()
    return any(event.name == "[OutOfMemory]" for event in profile.function_events)
