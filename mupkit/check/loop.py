"""mupkit's own loop: train a few steps at each size and seed, and keep a record of each run."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from mupkit.check.arguments import new_model, trainable_model
from mupkit.check.observe.gradients import check_gradients
from mupkit.check.observe.observer import Observer
from mupkit.check.observe.optimizer import probe_optimizer, read_groups
from mupkit.check.observe.schedule import MakeScheduler, Stepper, end_of_warmup, read_schedule
from mupkit.check.observe.stale import GraphWatch, StaleGraphError
from mupkit.check.observe.structure import read_structure
from mupkit.check.records import Axis, Behaviour, GradientCheck, RunRecord
from mupkit.compat import is_partitioned, outside_zero_init
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer, Session
from mupkit.errors import MupkitError
from mupkit.trace.identity import Pairing, Shapes
from mupkit.trace.state import forked_rng

_MAX_SKIPS = 40  # fp16's loss scale halves on each, from at most 2^32


@dataclass(kw_only=True)
class Loop:
    """`build` takes a size along `axis`. Across depths, every run is at `width`."""

    build: Callable[[int], nn.Module]
    axis: Axis
    width: int
    sizes: list[int]
    seeds: list[int]
    batches: list[Any]
    loss: Loss
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None
    schedule_steps: int | None
    engine: Engine
    progress: Callable[[int, int], None]

    _gradients: dict[int, GradientCheck] = field(default_factory=dict)
    _behaviours: dict[str, Behaviour] = field(default_factory=dict)
    _probed_shapes: Shapes = field(default_factory=dict)
    _starts: dict[int, RunRecord] = field(default_factory=dict)

    def _probe(self) -> None:
        """The measurements that spoil a model get copies of their own."""
        # A multiplier that the backward pass misses may be 1 at the base size, so try two.
        for size in self.sizes[:2]:
            try:
                with forked_rng(self.seeds[0]), outside_zero_init():
                    model = new_model(self.build, size)
            except (RuntimeError, MemoryError):
                continue  # the run at this size will meet it again
            if any(map(is_partitioned, model.parameters())):
                raise MupkitError("Check a build without zero.Init: ZeRO 3 shards it anyway.")
            if not any(check.wrong for check in self._gradients.values()):
                self._gradients[size] = check_gradients(model, self.batches[0], self.loss)
            if not self._behaviours:
                parameters = dict(model.float().named_parameters())
                self._behaviours = probe_optimizer(parameters, partial(self.optimizer, model))
                self._probed_shapes = {name: tuple(p.shape) for name, p in parameters.items()}

    def _inspect(self, model: nn.Module, size: int) -> RunRecord:
        """What every seed at a size shares."""
        # The optimizer comes first, since building it may freeze layers.
        groups = read_groups(model, self.optimizer(model))
        structure = read_structure(model, self.batches[0], self.loss, by_depth=self.axis == "depth")
        schedule, first_step = None, 0
        if self.scheduler and size in (self.sizes[0], self.sizes[-1]):
            schedule = read_schedule(model, self.optimizer, self.scheduler, self.schedule_steps)
            first_step = end_of_warmup(schedule)
        shapes = {name: structure.tensors[name].shape for name, _ in model.named_parameters()}
        probed = Pairing(shapes, self._probed_shapes).counterparts
        return RunRecord(
            width=size if self.axis == "width" else self.width,
            depth=size if self.axis == "depth" else None,
            structure=structure,
            groups=groups,
            behaviours={n: self._behaviours[p] for n, p in probed.items() if p in self._behaviours},
            gradients=self._gradients.get(size),
            schedule=schedule,
            first_step=next((start.first_step for start in self._starts.values()), first_step),
        )

    def _train(self, session: Session, observer: Observer) -> list[float]:
        """The last batch is only evaluated: nothing would measure the effect of its update."""
        stepper = Stepper(self.scheduler(session.optimizer)) if self.scheduler else None
        last_step = next((s.schedule.steps for s in self._starts.values() if s.schedule), 0)
        if stepper:
            stepper.advance(observer.start.first_step)
        watch, losses = GraphWatch(session.model), []
        session.before_forward, session.before_backward = observer.recorder.new_pass, watch.check
        train = partial(session.train, before_update=observer.before_update)
        for t, batch in enumerate(self.batches, 1):
            last = t == len(self.batches)
            for _ in range(_MAX_SKIPS + 1):
                observer.recorder.collect()  # drops a step that the loss scaling threw away
                with watch.step():
                    loss = session.evaluate(batch) if last else train(batch)
                if last or not session.skipped:
                    break
            losses.append(loss)
            observer.end_step()
            if not all(map(math.isfinite, [loss, *observer.activations[-1].values()])):
                break
            if stepper and not last and stepper.position < last_step:
                stepper.advance()
        return losses

    def _run(self, size: int, seed: int) -> RunRecord:
        with forked_rng(seed), torch.compiler.set_stance("force_eager"):
            model = trainable_model(self.build(size))
            if size not in self._starts:
                self._starts[size] = self._inspect(model, size)
            start = self._starts[size].model_copy(update={"seed": seed})
            with closing(self.engine.start(model, self.optimizer, self.loss)) as session:
                observer = Observer(session, start, self.engine.gather)
                try:
                    with observer.attached():
                        losses = self._train(session, observer)
                except StaleGraphError as error:
                    return start.model_copy(update={"stale_graphs": error.holders})
        model.zero_grad()
        return observer.record(losses).model_copy(update={"upcast_matmuls": session.upcast_matmuls})

    def run(self) -> tuple[list[RunRecord], list[int], bool]:
        """Return the records, the sizes that ran out of memory, and whether Ctrl-C was pressed."""
        records: list[RunRecord] = []
        too_big: list[int] = []
        # Other ranks would be waiting in a collective, so only a lone process can skip a size.
        alone = len(self.engine.gather(None)) == 1
        try:
            self._probe()
            for size in self.sizes:
                finished = []
                try:
                    for seed in self.seeds:
                        finished.append(self._run(size, seed))
                        if finished[-1].stale_graphs:
                            return [*records, finished[-1]], too_big, False
                        self.progress(size, seed)
                    records += finished
                except (RuntimeError, MemoryError) as error:
                    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
                    rerun = partial(self._run, size, seed)
                    if not (alone and (typed or (records and _allocation_fails(rerun)))):
                        raise
                    too_big.append(size)
        except KeyboardInterrupt:
            if not records:
                raise
            return records, too_big, True
        return records, too_big, False


def _allocation_fails(run: Callable[[], Any]) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`, but it tells a profiler what happened."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile, suppress(Exception):
        run()
    return any(event.name == "[OutOfMemory]" for event in profile.function_events)
