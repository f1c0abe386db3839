"""A sweep's folder: one file a trial, so that ranks never write to the same one."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from mupkit.errors import MupkitError
from mupkit.jobs.cluster import JOBS, submitted
from mupkit.tuning.design import Grid
from mupkit.tuning.trials import TrialResult
from mupkit.util import files, migrations, runs
from mupkit.util.folders import RUNS, OutputFolder
from mupkit.util.stored import Versioned

PAGE = "sweep.html"
TABLE = "trials.csv"
FAILURES = "failures.csv"
_RESULTS = (
    TABLE, FAILURES, PAGE, "sweep.png", "summary.json", "target.yml", "followups.csv", "tuned.json",
)  # fmt: skip
_FLAT = ("lr", "mup_init_scale", "mup_embedding_mult", "mup_attn_temp", "mup_output_temp")
"""The settings that have a key of their own in a trial's file."""
_GRID_KEYS = (*Grid.model_fields, "lrs")


def _stored_grid(grid: Grid) -> dict[str, Any]:
    """Return the grid as `sweep.json` has it, where the space of mupkit's trainer is `lrs`."""
    content = grid.to_dict()
    if grid.control and grid.space:
        content["lrs"] = content.pop("space")["lr"]
    return content


def shell_command(*words: str, path: Path) -> str:
    """Return a mupkit command that ends in a path, which a leading dash would make a flag."""
    return shlex.join(["mupkit", *words, f"./{path}" if str(path).startswith("-") else str(path)])


def _subject(identity: runs.Identity) -> str:
    if "function" in identity:
        return "a function"
    return "a command" if "command" in identity else "mupkit's trainer"


class _SweepFile(Versioned):
    FORMAT = "sweep"
    VERSION = 4

    settings: dict[str, Any]
    """The trials' identity, and the fields of their `Grid`."""
    mark: str
    """Each trial carries it, since a trial's file has the same name in any sweep."""
    unmarked: list[str] = []
    """The keys of this sweep's trials whose files have no mark."""

    @property
    def grid(self) -> Grid:
        content = {key: self.settings[key] for key in _GRID_KEYS if key in self.settings}
        if "lrs" in content:
            content["space"] = {"lr": content.pop("lrs")}
        return Grid.from_dict(content, "A sweep")

    @property
    def identity(self) -> runs.Identity:
        return {key: value for key, value in self.settings.items() if key not in _GRID_KEYS}

    def differences(self, identity: runs.Identity) -> list[str]:
        if (stored := _subject(self.settings)) != (given := _subject(identity)):
            return [f"it is a sweep of {stored}, and this is one of {given}"]
        return runs.differences(self.identity, identity)


class _TrialFile(TrialResult):
    mark: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_settings(cls, content: Any) -> Any:
        if not (isinstance(content, dict) and isinstance(content.get("settings", {}), dict)):
            return content
        flat = {key: content[key] for key in _FLAT if key in content}
        rest = {key: value for key, value in content.items() if key not in _FLAT}
        return rest | {"settings": flat | content.get("settings", {})}

    def to_dict(self) -> dict[str, Any]:
        content = super().to_dict()
        for key in _FLAT:
            if key in self.settings:
                content[key] = content["settings"].pop(key)
        return content


class SweepFolder:
    """Holds `sweep.json`, a file for each finished trial, and the results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / "sweep.json"
        self.stored = _SweepFile.load(self.file) if self.file.exists() else None

    @property
    def base_width(self) -> int | None:
        return self.stored.settings.get("base_width") if self.stored and self.has_work else None

    @property
    def has_trials(self) -> bool:
        return any(self.path.glob("trials/*.json"))

    @property
    def has_work(self) -> bool:
        """Whether there are trials, or jobs that may give some. If not, any sweep may take over."""
        return self.has_trials or bool(submitted(self.path / JOBS))

    def _trial(self, key: str) -> Path:
        return self.path / "trials" / f"{key}.json"

    def has(self, key: str) -> bool:
        return self._trial(key).exists()

    def add(self, result: TrialResult) -> None:
        assert self.stored
        _TrialFile(**dict(result), mark=self.stored.mark).save(self._trial(result.key))

    def results(self, keys: Iterable[str]) -> list[TrialResult]:
        """Return the results of those trials that have finished. No other file is read."""
        stored, results = self.stored, []
        for key in filter(self.has, keys):
            if stored is None:
                raise MupkitError(
                    f"{self.path} holds trials but no sweep.json, so their settings are unknown. "
                    "Put that back, or choose another --out."
                )
            trial = _TrialFile.load(self._trial(key))
            if trial.key != key or trial.mark != (None if key in stored.unmarked else stored.mark):
                raise MupkitError(f"{self._trial(key)} is not a trial of this sweep. Move it away.")
            results.append(TrialResult(**trial.model_dump(exclude={"mark"})))
        return results

    def claim(
        self, identity: runs.Identity, grid: Grid, ranks: runs.Ranks, *, resume: bool, borrow: bool
    ) -> list[str]:
        """Refuse another sweep, store this one's settings, and return notes. All ranks call it."""
        self._require_same_sweep(identity, grid, resume=resume)
        ranks.gather(None)  # all have read the stored settings before they are replaced
        notes = []
        if ranks.rank == 0:
            notes += self.prepare(identity, grid)
            if borrow:
                notes += self._borrow(identity, grid, resume=resume)
        ranks.gather(None)
        self.stored = _SweepFile.load(self.file)
        return notes

    def _require_same_sweep(self, identity: runs.Identity, grid: Grid, *, resume: bool) -> None:
        """Refuse trials with other settings, and those of the user's code unless told to resume."""
        if not (self.stored and self.has_work):
            return
        changes = self.stored.differences(identity) + grid.departures(self.stored.grid)
        runs.refuse_changes(self.path, changes)
        specs = runs.own_functions(identity)
        if specs and not resume:
            is_call = "function" in identity
            flag, out = ("resume=True", "`out`") if is_call else ("--resume", "--out")
            raise MupkitError(
                f"{self.path} already holds trials, and mupkit cannot know whether "
                f"{' or '.join(specs)} has changed since. Give {flag} to keep them all and run the "
                f"missing ones, or choose another {out} to start afresh."
            )

    def prepare(self, identity: runs.Identity, grid: Grid) -> list[str]:
        """Refuse files that are in the way, store the settings, and return notes, on one rank."""
        stored, output = self.stored, OutputFolder(self.path)
        mark, unmarked, notes = runs.digest(identity), [], []
        if stored and self.has_work:
            notes += runs.unverified(stored.settings, identity)
            mark = stored.mark
            unmarked = [key for key in stored.unmarked if self.has(key)]
            content = files.read_json(self.file)
            if unrecorded := migrations.unrecorded_sweep_files(content, self.path):
                output.adopt(unrecorded)
        self.results(grid.all_keys())
        output.require_ours(_RESULTS)
        settings = identity | _stored_grid(grid)
        self.stored = _SweepFile(settings=settings, mark=mark, unmarked=unmarked)
        self.stored.save(self.file)
        return notes

    def _borrow(self, identity: runs.Identity, grid: Grid, *, resume: bool) -> list[str]:
        """Copy in the trials of smaller grids, since without `--out` each has its own folder."""
        notes = []
        for other, stored in _default_folders(identity):
            is_trusted = resume or not runs.unverified(stored.settings, identity)
            if grid.departures(stored.grid) or not is_trusted:
                continue
            # These may differ in a sweep that goes on, but its trials are then of another model.
            kept = (runs.ROUNDED, "mup_fold")
            if any(stored.settings.get(key) != identity[key] for key in kept):
                continue
            results = other.results(key for key in grid.all_keys() if not self.has(key))
            for result in results:
                self.add(result)
            if results:
                notes.append(f"{len(results)} trials are taken from {other.path}.")
        return notes

    def write_results(self, contents: Mapping[str, bytes]) -> None:
        """Write these results, and remove any others, which would pass for this sweep's."""
        output = OutputFolder(self.path)
        output.require_ours(_RESULTS)
        output.write(contents)
        output.remove({*_RESULTS} - contents.keys())


def _default_folders(identity: runs.Identity) -> Iterator[tuple[SweepFolder, _SweepFile]]:
    """Yield the default folders whose trials have these settings, the newest first."""
    for path in runs.newest_first(RUNS.glob("sweep-*")):
        with suppress(MupkitError):
            folder = SweepFolder(path)
            if folder.stored and not folder.stored.differences(identity):
                yield folder, folder.stored


def default_folder(identity: runs.Identity, grid: Grid) -> Path:
    """Return the folder that holds this sweep already, or else one named by its settings."""
    for folder, stored in _default_folders(identity):
        # These add trials and change none.
        if stored.grid.model_copy(update={"confirm": grid.confirm, "budget": grid.budget}) == grid:
            return folder.path
    return RUNS / f"sweep-{runs.digest(identity | _stored_grid(grid))}"
