"""The coordinate check of a command."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from mupkit.check.judge import judge_watched
from mupkit.check.records import Axis, RunRecord
from mupkit.check.report import Report
from mupkit.check.script.command import fill, placeholders
from mupkit.check.script.process import failure, run_watched
from mupkit.check.script.protocol import Request
from mupkit.check.script.store import Store
from mupkit.errors import MupkitError


class ScriptCheck:
    """Making one refuses bad input; `run` does the work."""

    def __init__(
        self,
        command: Sequence[str],
        widths: Sequence[int],
        depths: Sequence[int],
        seeds: int,
        steps: int,
        timeout: float,
    ) -> None:
        self.command, self.seeds, self.steps, self.timeout = command, seeds, steps, timeout
        self.axis: Axis = "depth" if depths else "width"
        self.sizes, used = depths or widths, placeholders(command)
        # A check across depths need not know the width.
        self.width = widths[0] if widths else 0
        self.takes_seed = "seed" in used
        if not command:
            raise MupkitError("Give the training command after --.")
        if len(self.sizes) < 2:
            raise MupkitError(f"Give two or more different --{self.axis}s.")
        if depths and len(widths) > 1:
            raise MupkitError("--depths takes one width; check the widths in a run of their own.")
        if self.axis not in used:
            raise MupkitError(
                f"The command has no {{{self.axis}}}, so every run would be the same. Put it where "
                f"the script takes its {self.axis}, as in --size={{{self.axis}}}."
            )
        for name, given in (("width", widths), ("depth", depths)):
            if name in used and not given:
                raise MupkitError(f"The command has {{{name}}}, so give --{name}s.")
        fill(command, {"width": 1, "depth": 1, "seed": 0})

    def _record(self, size: int, seed: int, earlier: list[RunRecord], store: Store) -> RunRecord:
        first = earlier[0] if earlier else None
        request = Request(
            width=size if self.axis == "width" else self.width,
            depth=size if self.axis == "depth" else None,
            seed=seed,
            steps=self.steps,
            shift_seeds=not self.takes_seed,
            audit=seed == 0,
            lr_boosts=first.watched.lr_boosts if first and first.watched else (),
            parent=os.getpid(),
        )
        command = fill(self.command, {"width": request.width, "depth": size, "seed": seed})
        if record := store.find(command, request):
            return record
        outcome = run_watched(command, request, self.timeout)
        first_size = first.size(self.axis) if first else size
        if (
            first
            and first_size != size
            and first.structure.shapes == outcome.record.structure.shapes
        ):
            problem = (
                f"The script ignores {{{self.axis}}}: the first model that it trains has the same "
                f"shapes at {first_size} and at {size}."
            )
            raise failure(command, problem, outcome.output)
        store.add(command, request, outcome)
        return outcome.record

    def _seed_note(self, varied: bool) -> list[str]:
        if self.seeds == 1:
            return ["Seeds were not varied: there was one run at each size."]
        if not varied:
            how = "{seed}" if self.takes_seed else "shifting torch.manual_seed, for want of {seed},"
            return [f"Seeds were not varied: {how} changed nothing, so each size counts once."]
        if not self.takes_seed:
            return [
                "The command has no {seed}, so seeds were varied by seeding torch at the start, "
                "and by adding to any seed that the script gives torch.manual_seed."
            ]
        return []

    def run(self, folder: Path, progress: Callable[[str], None]) -> Report:
        store, varied, interrupted = Store(folder), True, False
        records: list[RunRecord] = []
        finished = 0
        try:
            for size in self.sizes:
                for seed in range(self.seeds):
                    if varied or seed == 0:
                        record = self._record(size, seed, records, store)
                        if any(map(record.repeats, records)):
                            varied = False
                        else:
                            records.append(record)
                    progress(f"{self.axis} {size}, seed {seed}")
                finished = len(records)
            store.finish()
        except KeyboardInterrupt:
            if not finished:
                raise
            interrupted = True
        report = judge_watched(records[:finished], self.axis, interrupted)
        report.notes[:0] = [*store.notes(), *self._seed_note(varied)]
        report.settings["command"] = list(self.command)
        return report
