"""A sweep's folder: one file a trial, so that ranks never write to the same one."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.tuning.design import Grid
from mupkit.tuning.trials import TrialResult
from mupkit.util import runs
from mupkit.util.folders import RUNS, OutputFolder, names_in
from mupkit.util.stored import Versioned

_FIRST_SUMMARY = ("trials.csv", "sweep.png", "summary.json", "target.yml")
PAGE = "sweep.html"
_SUMMARY = (*_FIRST_SUMMARY, "followups.csv", "tuned.json", PAGE)
_FLAT = ("lr", "mup_init_scale", "mup_embedding_mult", "mup_attn_temp", "mup_output_temp")
"""The settings that have a key of their own in a trial's file."""
_GRID_KEYS = (*Grid.model_fields, "lrs")


def _stored_grid(grid: Grid) -> dict[str, Any]:
    """The command's grid is over `lrs`."""
    content = grid.to_dict()
    if grid.control:
        content["lrs"] = content.pop("space")["lr"]
    return content


def _command(*words: str, path: Path) -> str:
    """For a shell. A path that starts with a dash would pass for a flag."""
    return shlex.join(["mupkit", *words, f"./{path}" if str(path).startswith("-") else str(path)])


class _SweepFile(Versioned):
    FORMAT = "sweep"
    VERSION = 3

    settings: dict[str, Any]
    """The trials' identity, and the fields of their `Grid`."""
    mark: str | None = None
    """Each trial carries it, since a trial's file has the same name in any sweep."""
    unmarked: list[str] = []
    """The trials that version 1 left, which has no mark."""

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
        if ("function" in self.settings) != ("function" in identity):
            return ["one is a sweep by the command, and the other of a function"]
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
        return content | {
            key: content["settings"].pop(key) for key in _FLAT if key in self.settings
        }


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path / "sweep.json"
        self.stored = _SweepFile.load(self.file) if self.file.exists() else None

    @property
    def base_width(self) -> int | None:
        return self.stored.settings.get("base_width") if self.stored else None

    def next_commands(self, target_width: int | None = None) -> dict[str, str]:
        """By purpose, the commands that use the best settings. `target.yml` has that width."""
        commands = {}
        if target_width:
            train = _command("train", "--config", path=self.path / "target.yml")
            commands[f"Train width {target_width} with"] = train
        transfer = _command("transfer", "--tuned", path=self.path)
        return commands | {"For your own trainer": f"{transfer} --config YOUR.yml --out DIR"}

    def _trial(self, key: str) -> Path:
        return self.path / "trials" / f"{key}.json"

    def has(self, key: str) -> bool:
        return self._trial(key).exists()

    def add(self, result: TrialResult) -> None:
        assert self.stored
        _TrialFile(**dict(result), mark=self.stored.mark).save(self._trial(result.key))

    def results(self, keys: Iterable[str]) -> list[TrialResult]:
        """Of those trials that have finished. No other file is read."""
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
        self, identity: runs.Identity, grid: Grid, rank: int, *, resume: bool, borrow: bool = False
    ) -> list[str]:
        """On every rank: refuse another sweep, and store this one's settings. Returns notes."""
        self._require_same_sweep(identity, grid, resume=resume)
        world.gather(None)  # all have read the stored settings before they are replaced
        notes = []
        if rank == 0:
            notes += self.prepare(identity, grid)
            if borrow:
                notes += self._borrow(identity, grid, resume=resume)
        world.gather(None)
        self.stored = _SweepFile.load(self.file)
        return notes

    def _require_same_sweep(self, identity: runs.Identity, grid: Grid, *, resume: bool) -> None:
        """Refuse trials with other settings, and those of the user's code unless told to resume."""
        if not self.stored:
            return
        changes = self.stored.differences(identity) + grid.departures(self.stored.grid)
        runs.refuse_changes(self.path, changes)
        specs = runs.own_code(identity)
        if specs and not resume and names_in(self.path, "trials/*.json"):
            is_call = "function" in identity
            flag, out = ("resume=True", "`out`") if is_call else ("--resume", "--out")
            raise MupkitError(
                f"{self.path} already holds trials, and mupkit cannot know whether "
                f"{' or '.join(specs)} has changed since. Give {flag} to keep them all and run the "
                f"missing ones, or choose another {out} to start afresh."
            )

    def prepare(self, identity: runs.Identity, grid: Grid) -> list[str]:
        """On one rank: refuse files that are in the way, and store the settings. Returns notes."""
        stored, output = self.stored, OutputFolder(self.path)
        mark, unmarked, notes = runs.digest(identity), [], []
        if stored:
            notes += runs.unverified(stored.settings, identity)
            earlier = stored.grid.all_keys()
            mark = stored.mark or mark
            unmarked = list(filter(self.has, stored.unmarked if stored.mark else earlier))
            if not stored.mark and unmarked == earlier:  # version 1 had finished
                output.adopt(names_in(self.path, *_FIRST_SUMMARY))
        self.results(grid.all_keys())
        output.require_ours(_SUMMARY)
        settings = identity | _stored_grid(grid)
        self.stored = _SweepFile(settings=settings, mark=mark, unmarked=unmarked)
        self.stored.save(self.file)
        return notes

    def _borrow(self, identity: runs.Identity, grid: Grid, *, resume: bool) -> list[str]:
        """Without `--out`, a larger grid gets a new folder, and the trials of smaller ones."""
        notes = []
        for other, stored in _default_folders(identity):
            is_trusted = resume or not runs.unverified(stored.settings, identity)
            if grid.departures(stored.grid) or not is_trusted:
                continue
            if any(
                stored.settings.get(k, False) != identity[k] for k in (runs.ROUNDED, "mup_fold")
            ):
                continue
            results = other.results(key for key in grid.all_keys() if not self.has(key))
            for result in results:
                self.add(result)
            if results:
                notes.append(f"{len(results)} trials are taken from {other.path}.")
        return notes

    def write_summary(self, contents: Mapping[str, bytes]) -> None:
        """An earlier summary's other files would pass for this one's, and are removed."""
        output = OutputFolder(self.path)
        output.require_ours(_SUMMARY)
        output.write(contents)
        output.remove({*_SUMMARY} - contents.keys())


def _default_folders(identity: runs.Identity) -> Iterator[tuple[SweepFolder, _SweepFile]]:
    """Those whose trials have these settings."""
    for path in runs.newest_first(RUNS.glob("sweep-*")):
        with suppress(MupkitError):
            folder = SweepFolder(path)
            if folder.stored and not folder.stored.differences(identity):
                yield folder, folder.stored


def default_folder(identity: runs.Identity, grid: Grid) -> Path:
    """The one that holds this sweep already, or else one named by its settings."""
    for folder, stored in _default_folders(identity):
        # Confirmation adds trials and changes none, and earlier versions had none.
        if stored.grid.model_copy(update={"confirm": grid.confirm}) == grid:
            return folder.path
    return RUNS / f"sweep-{runs.digest(identity | _stored_grid(grid))}"
