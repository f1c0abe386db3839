"""The coordinate check of a command."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mupkit.check.budget import Effort, until_clear
from mupkit.check.defaults import Default
from mupkit.check.judge import Judgement, judge_watched
from mupkit.check.records import RunRecord
from mupkit.check.report import Report
from mupkit.check.script.leftovers import short_path
from mupkit.check.script.process import Runner, WatchedRun, failure
from mupkit.check.script.protocol import WatchRequest
from mupkit.check.script.store import Store
from mupkit.check.sizes import Grid, Size, require_widths
from mupkit.errors import MupkitError
from mupkit.jobs.masking import path_scrubber, shown_command
from mupkit.jobs.placeholders import placeholders
from mupkit.jobs.templates import Invocation
from mupkit.util import names

_UNUSED_SEED = 86_028_121
_START_AFRESH = (
    "A check judges the init and the first steps, so the script must start from scratch. Turn "
    "resuming off, or put {out} where it takes the folder of its checkpoints."
)


class ScriptCheck:
    """The check of one command. Making one refuses bad input; `run` does the work."""

    def __init__(
        self,
        command: Sequence[str],
        widths: Sequence[int],
        depths: Sequence[int],
        seeds: int,
        steps: int,
        timeout: float,
        schedule_steps: int | None = None,
        target_width: int | None = None,
        templates: Sequence[str] = (),
        encoding: str | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.command = Invocation.read(command, templates, encoding)
        self.seeds, self.steps = seeds, steps
        self.schedule_steps, self.target_width = schedule_steps, target_width
        # A check across depths need not know the width.
        self.grid = Grid(widths or [0], depths)
        used = placeholders(self.command.texts)
        self.takes_seed = "seed" in used
        if len(depths or widths) < 2:
            raise MupkitError(f"Give two or more different --{self.grid.axes[-1]}s.")
        require_widths(self.grid.axes, target_width)
        for axis in self.grid.axes:
            if axis not in used:
                raise MupkitError(
                    f"The command has no {{{axis}}}, so every run would be the same. Put it where "
                    f"the script takes its {axis}, as in --size={{{axis}}}, or into a config "
                    "that you give as --template."
                )
        for name, given in (("width", widths), ("depth", depths)):
            if name in used and not given:
                raise MupkitError(f"The command has {{{name}}}, so give --{name}s.")
        self.command.filled({"width": 1, "depth": 1, "seed": 0, "out": ""})
        self._runner = Runner(timeout, wrapper)
        self._loaded: dict[str, str] = {}
        """By matrix, the file from which some run took it."""

    def _read_loaded(self, command: Invocation, request: WatchRequest, run: WatchedRun) -> None:
        """Note the matrices that a run took from a file.

        A file may only have come from the same seed, so a run under another must match it too.
        """
        sources = {name: path for name, path in run.sources.items() if path}
        if sources.keys() - self._loaded.keys():
            other = replace(
                request, seed=_UNUSED_SEED, shift_seeds=True, audit=False, schedule_steps=None
            )
            again = self._runner.run(command, other).sources
            self._loaded |= {name: path for name, path in sources.items() if again.get(name)}

    def _require_fresh(
        self, command: Invocation, request: WatchRequest, run: WatchedRun, earlier: list[RunRecord]
    ) -> None:
        """Refuse a run that resumed. A pretrained part whose size never changes may be loaded."""
        if run.record.watched and run.record.watched.resumed:
            problem = "The script resumed a run: its optimizer had stepped before."
            raise failure(command, f"{problem} {_START_AFRESH}", run.output)
        self._read_loaded(command, request, run)
        shapes = [record.structure.shapes for record in (*earlier, run.record)]
        is_whole = run.sources.keys() <= self._loaded.keys()
        for name, path in self._loaded.items():
            if is_whole or len({shape.get(name) for shape in shapes}) > 1:
                problem = f"The script resumed a run: {name} starts as it is in {short_path(path)}."
                raise failure(command, f"{problem} {_START_AFRESH}", run.output)

    def _record(
        self, size: Size, seed: int, steps: int, earlier: list[RunRecord], store: Store
    ) -> RunRecord:
        """Return the record of one run, from the store or else by running the command."""
        first = earlier[0] if earlier else None
        request = WatchRequest(
            width=size.width,
            depth=size.depth,
            seed=seed,
            steps=steps,
            shift_seeds=not self.takes_seed,
            audit=seed == 0,
            schedule_steps=self.schedule_steps if seed == 0 and self.grid.is_corner(size) else None,
            lr_boosts=first.watched.lr_boosts if first and first.watched else (),
            parent=os.getpid(),
        )
        command = self.command.filled({"width": size.width, "depth": size.depth or 0, "seed": seed})
        if record := store.find(command.texts, request):
            return record
        run = self._runner.run(command, request)
        self._require_fresh(command, request, run, earlier)
        if first and first.structure.shapes == run.record.structure.shapes:
            for axis in self.grid.axes:
                if (smallest := first.size(axis)) != getattr(size, axis):
                    problem = (
                        f"The script ignores {{{axis}}}: the first model that it trains has the "
                        f"same shapes at {smallest} and at {getattr(size, axis)}."
                    )
                    raise failure(command, problem, run.output)
        store.add(command.texts, request, run.record)
        return run.record

    def _seed_note(self, seeds: int, varied: bool) -> list[str]:
        if seeds == 1 and isinstance(self.seeds, Default):
            return []  # the budget's note says why
        if seeds == 1:
            return ["Seeds were not varied: there was one run at each size."]
        if not varied:
            how = "{seed}" if self.takes_seed else "shifting torch.manual_seed, in place of {seed},"
            return [f"Seeds were not varied: {how} changed nothing, so each size counts once."]
        if not self.takes_seed:
            return [
                "The command has no {seed}, so seeds were varied by seeding torch at the start, "
                "and by adding to any seed that the script gives torch.manual_seed."
            ]
        return []

    def _file_notes(self) -> list[str]:
        leftovers = self._runner.leftovers
        notes = [*leftovers.notes(path_scrubber(self.command.texts, leftovers.paths))]
        if self._loaded:
            notes.append(f"Loaded from a file, not initialized: {names.summarize(self._loaded)}.")
        return notes

    def run(
        self,
        folder: Path,
        progress: Callable[[str], None],
        embedding_lr_exponent: float = 0.0,
        *,
        quick: bool = False,
        resume: bool = False,
    ) -> Report:
        store = Store(folder, resume=resume)
        seeds = self.seeds
        varied = True  # until two seeds give the same run
        finished: dict[tuple[Size, int, int], RunRecord] = {}

        def check(effort: Effort) -> Judgement:
            nonlocal varied, seeds
            grid, seeds, steps = effort
            records: list[RunRecord] = []
            whole = 0  # the number of records at sizes that are finished
            interrupted = False
            try:
                for size in grid.sizes:
                    for seed in range(seeds):
                        if (run := (size, seed, steps)) not in finished:
                            if varied or seed == 0:
                                finished[run] = self._record(*run, records, store)
                            progress(f"{size.describe(self.grid.axes)}, seed {seed}")
                        if run in finished and any(map(finished[run].repeats, records)):
                            varied = False
                        elif run in finished:
                            records.append(finished[run])
                    whole = len(records)
            except KeyboardInterrupt:
                if not whole:
                    raise
                interrupted = True
            judged = judge_watched(
                records[:whole], grid.axes, embedding_lr_exponent, interrupted, self.target_width
            )
            return judged if varied else judged._replace(remedies=judged.remedies - {"seeds"})

        full = Effort(self.grid, self.seeds, self.steps)
        with closing(self._runner):
            report = until_clear(check, full, quick=quick, one_seed_first=True)
        if not report.settings["interrupted"]:
            store.finish()
        report.notes[:0] = [*store.notes(), *self._seed_note(seeds, varied)]
        report.notes += self._file_notes()
        report.settings |= {
            "command": shown_command(self.command.words),
            "templates": len(self.command.templates),
            "schedule_steps": self.schedule_steps,
        }
        return report
