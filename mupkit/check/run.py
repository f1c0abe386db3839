"""Train a few steps at each size and seed, and keep what was measured."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import nn

from mupkit import names
from mupkit.check import schedule
from mupkit.check.findings import Finding
from mupkit.check.given import new_model, trainable_model
from mupkit.check.gradients import check_gradients
from mupkit.check.optimizer import Behaviour, GroupReading, probe_optimizer, read_groups
from mupkit.check.record import Recorder, Totals, add_up
from mupkit.check.stale import GraphWatch, StaleGraphError
from mupkit.check.structure import Structure, read_structure
from mupkit.check.updates import Update, UpdateMeter
from mupkit.compat import is_partitioned, outside_zero_init
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer, Session
from mupkit.errors import MupkitError, describe
from mupkit.trace.state import forked_rng

_MOST_SKIPS = 40  # fp16's loss scale halves on each, from at most 2^32


@dataclass(frozen=True, kw_only=True)
class Setup:
    """`build` takes a size: the width, or the depth when `axis` says so."""

    build: Callable[[int], nn.Module]
    axis: str
    sizes: list[int]
    seeds: list[int]
    batches: list[Any]
    loss: Loss
    optimizer: MakeOptimizer
    scheduler: schedule.MakeScheduler | None
    schedule_steps: int | None
    engine: Engine
    progress: Callable[[int, int], None]


@dataclass
class Run:
    size: int
    seed: int
    losses: list[float] = field(default_factory=list)
    l1: list[dict[str, float]] = field(default_factory=list)
    updates: dict[str, Update] = field(default_factory=dict)

    @property
    def first_non_finite(self) -> tuple[int, str] | None:
        for t, (loss, values) in enumerate(zip(self.losses, self.l1, strict=True), 1):
            for label, value in (values | {"the loss": loss}).items():
                if not math.isfinite(value):
                    return t, label
        return None


@dataclass
class Measurements:
    axis: str
    runs: list[Run] = field(default_factory=list)
    structures: dict[int, Structure] = field(default_factory=dict)
    groups: dict[int, dict[str, GroupReading]] = field(default_factory=dict)
    behaviours: dict[str, Behaviour] = field(default_factory=dict)
    schedules: dict[int, schedule.Schedule] = field(default_factory=dict)
    start: int = 0
    """The scheduler's step at which training began."""
    skipped: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    interrupted: bool = False


def _merged(parts: list[Totals]) -> dict[str, float]:
    totals = add_up(row for part in parts for row in part.items())
    return {label: total / max(entries, 1) for label, (total, entries) in totals.items()}


def _inspect(setup: Setup, found: Measurements, model: nn.Module, size: int) -> None:
    # The optimizer comes first, since building it may freeze layers.
    optimizer = setup.optimizer(model)
    smallest = next(iter(found.structures.values()), None)
    found.structures[size] = read_structure(
        model, setup.batches[0], setup.loss, smallest, by_depth=setup.axis == "depth"
    )
    found.groups[size] = read_groups(model, optimizer)
    if setup.scheduler and size in (setup.sizes[0], setup.sizes[-1]):
        audit = schedule.read_schedule(
            model, setup.optimizer, setup.scheduler, setup.schedule_steps
        )
        if not found.schedules:
            found.start = audit.first_useful_step
        found.schedules[size] = audit


def _probe(setup: Setup, found: Measurements) -> None:
    """The tests that spoil a model get copies of their own."""
    # A multiplier that the backward pass misses may be 1 at the base size, so try two.
    for size in setup.sizes[:2]:
        try:
            with forked_rng(setup.seeds[0]), outside_zero_init():
                model = new_model(setup.build, size)
        except (RuntimeError, MemoryError) as error:
            if _is_out_of_memory(error):
                continue  # the run at this size will report it
            raise
        if any(map(is_partitioned, model.parameters())):
            raise MupkitError("Check a build without zero.Init: ZeRO 3 shards the model anyway.")
        try:
            if not found.findings:
                wrong = check_gradients(model, setup.batches[0], setup.loss, each=False)
                found.findings += [wrong] if wrong else []
        except (RuntimeError, TypeError) as error:
            found.notes.append(f"Gradients were not checked in float64 ({describe(error)}).")
        if not found.behaviours:
            found.behaviours = probe_optimizer(model.float(), setup.optimizer)


def _steps(
    setup: Setup, found: Measurements, session: Session, recorder: Recorder, run: Run
) -> None:
    scheduler = schedule.Stepper(setup.scheduler(session.optimizer)) if setup.scheduler else None
    if scheduler:
        scheduler.advance(found.start)
    twins = names.counterparts(session.parameters, found.behaviours)
    behaviours = {name: found.behaviours[twin] for name, twin in twins.items()}
    meter = UpdateMeter(session, behaviours, found.groups[run.size])
    watch = GraphWatch(session.model)
    session.before_forward, session.before_backward = recorder.new_pass, watch.check
    for t, batch in enumerate(setup.batches, 1):
        last = t == len(setup.batches)
        for attempt in count():
            with watch.step():
                loss = session.evaluate(batch) if last else session.train(batch, meter.before)
            totals = recorder.collect()
            if last or not session.skipped or attempt == _MOST_SKIPS:
                break
        run.losses.append(loss)
        run.l1.append(_merged(setup.engine.gather(totals)))
        if last or run.first_non_finite:
            break
        meter.after(t)
        if scheduler and found.start + t < len(next(iter(found.schedules.values())).rates):
            scheduler.advance()
    for updates in setup.engine.gather(meter.updates):
        run.updates |= updates


def _run(setup: Setup, found: Measurements, size: int, seed: int) -> Run:
    run, recorder = Run(size, seed), Recorder()
    with forked_rng(seed), torch.compiler.set_stance("force_eager"):
        model = trainable_model(setup.build(size))
        if size not in found.structures:
            _inspect(setup, found, model, size)
        attention = {s.module: s.normalizer for s in found.structures[size].attention.values()}
        session = setup.engine.start(model, setup.optimizer, setup.loss)
        with closing(session), recorder.attached(model, attention):
            _steps(setup, found, session, recorder, run)
    model.zero_grad()
    for skipped in setup.engine.gather(recorder.skipped):
        found.skipped |= skipped
    return run


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    named = "out of memory" in text or "can't allocate memory" in text
    return named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def measure(setup: Setup) -> Measurements:
    """Sizes that finish are kept, whatever happens to the others."""
    found = Measurements(setup.axis)
    alone = len(setup.engine.gather(None)) == 1
    try:
        _probe(setup, found)
        for size in setup.sizes:
            runs = []
            try:
                for seed in setup.seeds:
                    runs.append(_run(setup, found, size, seed))
                    setup.progress(size, seed)
            except (RuntimeError, MemoryError) as error:
                # The other ranks are waiting in a collective, so only a lone process can go on.
                if not (alone and _is_out_of_memory(error)):
                    raise
                found.doubts.append(f"{setup.axis.title()} {size} ran out of memory. Leave it out.")
                continue
            found.runs += runs
    except StaleGraphError as error:
        found.findings.append(error.finding)
    except KeyboardInterrupt:
        if not found.runs:
            raise
        found.interrupted = True
        found.doubts.append(f"Interrupted: only the {setup.axis}s that finished are shown.")
    return found
