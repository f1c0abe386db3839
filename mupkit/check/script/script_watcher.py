"""The watcher inside a checked script. The run is thrown away, so it may be stopped and hurried."""

import atexit
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from mupkit.check.record_writer import record_json
from mupkit.check.records import RunRecord
from mupkit.check.script import protocol
from mupkit.check.script.overlay.journal import WEIGHTS, Journal
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.watch.schedule_watch import ScheduleWatch
from mupkit.check.watch.steps import OptimizerStep
from mupkit.check.watch.trained_model import TrainedModel
from mupkit.check.watch.watcher import Watcher
from mupkit.errors import MupkitError, diagnosing
from mupkit.util import compat, files, ranks

_SEED_STRIDE = 1_000_003  # so that one run's rank 1 does not get the next run's rank 0's seed


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def _skip(*_: Any, **__: Any) -> None:
    """Take the place of a function that is not to run."""


class ScriptWatcher(Watcher):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.request = request = protocol.WatchRequest(
            **json.loads((folder / protocol.REQUEST).read_bytes())
        )
        super().__init__(
            width=request.width,
            depth=request.depth,
            seed=request.seed,
            steps=request.steps,
            audit=request.audit,
            schedule_steps=request.schedule_steps,
        )
        self._lasting = ExitStack()
        """What stays in place once the measuring is over."""
        self._schedule_watch: ScheduleWatch | None = None
        self._unboosted: list[tuple[dict[str, Any], Any]] = []
        """The groups of the step in progress, each with the `lr` that the loop gave it."""
        self._was_fresh = False
        self._has_weights = False
        self._is_first_rank = True

    def attach(self) -> None:
        super().attach()
        self._lasting.enter_context(diagnosing())
        self.hooks.enter_context(register_module_parameter_registration_hook(self._note_weights))
        self._lasting.enter_context(compat.wrapping(torch, "compile", self._compile_eagerly))
        graphs = {"capture_begin": _skip, "capture_end": _skip, "replay": self._replay_graph}
        for method, stand_in in graphs.items():
            self._lasting.enter_context(compat.wrapping(torch.cuda.CUDAGraph, method, stand_in))
        # Frozen objects would hide from the search for schedulers.
        self.hooks.enter_context(compat.wrapping(gc, "freeze", _skip))
        atexit.register(self._at_exit)
        if self.request.shift_seeds:
            for owner in (torch, torch.random):
                self.hooks.enter_context(compat.wrapping(owner, "manual_seed", self._seed))
        torch.default_generator.manual_seed(self.request.seed)  # for a script that sets none

    def _note_weights(self, *registration: Any) -> None:
        """Tell the overlay that a file written from now on may be a checkpoint."""
        if not self._has_weights:
            self._has_weights = True
            (self.folder / WEIGHTS).touch()

    def _compile_eagerly(self, compile_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Compile to a wrapper that runs eagerly: hooks need that, and scripts reach through it."""
        self._lasting.enter_context(compat.running_eagerly())
        return compile_(*args, **kwargs)

    def _replay_graph(self, *_: Any) -> None:
        """End the run. The block that was to be captured has run eagerly, and cannot again."""
        if record := self.record_so_far("graph"):
            self._hand_over(record)
        self.fail(MupkitError("It trains in a CUDA graph from the start. Turn its graphs off."))

    def on_first_pass(self, model: TrainedModel) -> None:
        """Store the weights' signs, by which their source file is found."""
        self._is_first_rank = ranks.is_first()  # the script may leave its group before it exits
        trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
        if self._is_first_rank:
            signs = {name: protocol.signs_of(weight) for name, weight in trained.items()}
            files.write_files(self.folder, {protocol.SIGNS: files.to_json(signs)})

    def _seed(self, manual_seed: Callable[[int], Any], seed: int) -> Any:
        return manual_seed((int(seed) + self.request.seed * _SEED_STRIDE) % 2**64)

    def _boost(self, step: OptimizerStep) -> float:
        """Return the factor that takes this step's learning rates out of their warm-up."""
        if len(self.lr_boosts) < len(self.request.lr_boosts):
            return self.request.lr_boosts[len(self.lr_boosts)]
        peak = min(max(self.optimizers.built_lrs(step)), THRESHOLDS.max_boosted_peak)
        return max(1.0, THRESHOLDS.warmup_start * peak / (max(step.lrs) or 1.0))

    def begin_step(self, step: OptimizerStep) -> None:
        super().begin_step(step)
        self._unboosted = []
        self._was_fresh = not step.optimizer.state
        if (self.training or step.has_closure) and not step.is_idle:
            self.lr_boosts.append(self._boost(step))
            for group in step.optimizer.param_groups:
                if group.get("lr") is not None:
                    self._unboosted.append((group, group["lr"]))
                    group["lr"] = group["lr"] * self.lr_boosts[-1]

    def _unboost(self) -> None:
        for group, lr in self._unboosted:
            group["lr"] = lr
        self._unboosted = []

    def after_update(self, step: OptimizerStep) -> None:
        self._unboost()
        if step.is_idle and self._was_fresh:
            step.optimizer.state.clear()  # so that the first update is that of one gradient
        if step.skipped and not step.is_idle and self.lr_boosts:
            self.lr_boosts.pop()
        super().after_update(step)

    def _halt(self, name: str, content: bytes | None) -> NoReturn:
        """Write a file for mupkit, and wait to be killed. On an exit, the script might save."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        if content is not None:
            with suppress(MupkitError):  # another rank's error may have ended the run
                files.write_files(self.folder, {name: content})
        while _is_alive(self.request.parent) and self.folder.exists():
            time.sleep(0.2)
        with suppress(OSError):  # mupkit was killed, and cannot do this
            Journal.load(str(self.folder)).remove_outputs()
        os._exit(1)

    def _hand_over(self, record: RunRecord) -> NoReturn:
        self._halt(protocol.RECORD, record_json(record) if ranks.is_first() else None)

    def finish(self, record: RunRecord) -> None:
        is_audited = record.schedule is not None and record.schedule.audited
        rates, steps = self.learning_rates, self.request.schedule_steps
        if is_audited or record.first_non_finite or not (rates and steps):
            self._hand_over(record)
        self._unboost()  # with a closure, a pass ends inside a step
        self.detach()
        self._schedule_watch = ScheduleWatch(record, rates, steps, self._hand_over)
        self._schedule_watch.attach()

    def fail(self, error: MupkitError) -> NoReturn:
        self._halt(protocol.ERROR, str(error).encode(errors="replace"))

    def _at_exit(self) -> None:
        if self._is_first_rank:
            watch = self._schedule_watch
            if record := watch.record() if watch else self.record_so_far("exit"):
                files.write_files(self.folder, {protocol.LAST_RECORD: record_json(record)})


def start(folder: str) -> None:
    ScriptWatcher(Path(folder)).attach()
