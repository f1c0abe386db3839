"""The user's command, as a source of trials."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mupkit.errors import MupkitError
from mupkit.jobs.masking import output_scrubber, program_of, shown_command
from mupkit.jobs.placeholders import NAMES, placeholders
from mupkit.jobs.templates import Invocation
from mupkit.tuning.arguments import Objects
from mupkit.tuning.command.attempt import (
    PER_ATTEMPT,
    CommandRun,
    Inputs,
    Setup,
    clear_scratch,
    log_file,
    shown_words,
)
from mupkit.tuning.command.metric import FileEntry, Metric
from mupkit.tuning.design import Design
from mupkit.tuning.own_code import OwnCode
from mupkit.tuning.source import Train
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import TABLE, default_folder, shell_command
from mupkit.tuning.table import own_code_columns
from mupkit.tuning.trials import Settings, Trial
from mupkit.util import files
from mupkit.util.redaction import without_credentials

_RESERVED = (*NAMES, *PER_ATTEMPT)


def placeholder_names(design: Design) -> list[str]:
    """Return all that a sweep's command may have in braces."""
    lengths = [name for name in ("batch_size", "steps") if getattr(design, name)]
    return [*_RESERVED, *lengths, *design.setting_names]


class UserCommand(OwnCode):
    """Making one refuses a command that would ignore what the sweep varies."""

    def __init__(
        self,
        command: Invocation,
        design: Design,
        texts: Objects,
        metric: Metric,
        *,
        setup: Setup | None,
        base_width: int | None,
        timeout: float | None,
        out: str | None,
    ) -> None:
        names = placeholder_names(design)
        self._used = placeholders(command.texts, names)
        design = replace(design, takes_seed="seed" in self._used)
        if setup:
            if base_width not in (None, setup.base_width):
                raise MupkitError(f"{setup.path} has the base width {setup.base_width}.")
            base_width = setup.base_width
        super().__init__(design, texts, base_width, own_code_columns(design, "trial"), _RESERVED)
        self._command, self._setup = command, setup
        self._require_placeholders(setup.constants if setup else ())
        if isinstance(metric, FileEntry) and "out" not in self._used:
            raise MupkitError("--metric-file is read from {out}. Put that into the command.")
        self._require_fillable()
        self.identity |= {
            "command": shown_command(command.words, names),
            "command_checksum": files.checksum(files.to_json(command.texts))[:8],
            "metric": vars(metric) if isinstance(metric, FileEntry) else metric.regex.pattern,
            "fix_checksum": files.checksum(setup.content)[:16] if setup else None,
        }
        self.folder = Path(out) if out else default_folder(self.identity, self.grid)
        self._run = CommandRun(
            command=command,
            metric=metric,
            setup=setup,
            scrub=output_scrubber(command, names),
            timeout=timeout,
            folder=self.folder,
        )

    def _require_placeholders(self, constants: Collection[str]) -> None:
        design, grid = self._design, self.grid
        for name in {*design.setting_names} & {*constants}:
            values = (grid.space | grid.spans | design.ranges)[name]
            if not all(isinstance(value, float) and value > 0 for value in values):
                raise MupkitError(f"{name} takes numbers above zero.")
            if name in self._used:
                raise MupkitError(
                    f"{name} is a constant of --fix, so {{{name}}} would apply it twice. Take that "
                    "out of the command, or give the script's own setting another name."
                )
        varied = [*design.size_keywords(grid.sizes[0]), *design.setting_names]
        if len(grid.widths) == 1:
            varied.remove("width")
        for name in varied:
            if name not in self._used and name not in constants:
                raise MupkitError(
                    f"The command has no {{{name}}}, so {name} would change nothing. Put it where "
                    "the script takes that, or into a config that you give as --template."
                )
        if self.varies_seed and "seed" not in self._used:
            flags = "--seeds 1" if grid.seeds > 1 else "--confirm 0"
            raise MupkitError(f"The command has no {{seed}}. Put it in, or give {flags}.")
        if "depth" in self._used and not grid.depths:
            raise MupkitError("The command has {depth}, so give --depths.")
        for name, flag in (("steps", "--steps"), ("batch_size", "--batch-size")):
            if name not in self._used and placeholders(self._command.texts, [name]):
                raise MupkitError(f"The command has {{{name}}}, so give {flag}.")

    def _require_fillable(self) -> None:
        """Raise if a placeholder cannot be worked out, or a shell would read a value as code."""
        first = self.inputs(self.grid.trials()[0]).values | {"out": ""}
        self._command.filled(first)
        for name, texts in self._objects.items():
            for text in texts.values():
                self._command.filled(first | {name: text})
            is_plain = all(shlex.quote(text) == text for text in texts.values())
            if not is_plain and placeholders(self._command.shell_code, [name]):
                raise MupkitError(
                    f"Your shell would read a value of {name} as code. Give it as an argument, as "
                    f"""in sh -c 'train --flag="$1"' sh {{{name}}}."""
                )

    @property
    def subject(self) -> str:
        return program_of(self.identity["command"])

    @property
    def notes(self) -> list[str]:
        if "out" in self._used:
            return []
        return [
            "The command has no {out}, so the trials share any files that it writes. If it saves "
            "checkpoints, put {out} where it takes their folder."
        ]

    @property
    def train(self) -> Train:
        return self._run

    @contextmanager
    def training(self) -> Iterator[None]:
        yield
        clear_scratch(self.folder)

    def inputs(self, trial: Trial) -> Inputs:
        lengths = {"batch_size": self._design.batch_size, "steps": self._design.steps}
        values = {name: value for name, value in lengths.items() if value} | self.keywords(trial)
        return Inputs(trial.key, {name: str(value) for name, value in values.items()})

    def shown(self, trial: Trial) -> str:
        """Return what runs for a trial, with all that could be a secret masked."""
        values = self.inputs(trial).values
        return self._under_fix(values, shown_words(self._command, values))

    def _under_fix(self, values: dict[str, str], command: str) -> str:
        if not self._setup:
            return command
        prefix = ["python", str(self._setup.path), *self._setup.options(values), "--"]
        return f"{shlex.join(prefix)} {command}"

    def log(self, trial: Trial) -> Path:
        return log_file(self.folder, trial.key)

    def next_commands(self, found: Findings, folder: Path) -> dict[str, str]:
        fit = shell_command("fit", path=folder / TABLE)
        columns = shlex.join(["--sizes", self.grid.axis, "--settings", *found.design.grid.space])
        commands = {}
        if found.design.grid.space:
            commands["Forecast a larger run"] = f"{fit} {columns} --at {self.grid.axis}=N"
        if self._setup and found.conclusion.verdict == "transfers":
            commands |= self._big_run(found.settings)
        return commands

    def _big_run(self, best: Settings) -> dict[str, str]:
        """Return the user's command with the best settings in it, by its purpose."""
        values = {}
        for name, value in best.items():
            text = self._objects.get(name, {}).get(value, value)
            values[name] = f"{text:.4g}" if isinstance(text, float) else str(text)
        command = shown_words(self._command, values, placeholder_names(self._design))
        purpose = "Train any width with the best settings, once you fill in the braces"
        if in_files := placeholders([*self._command.templates.values()], values):
            listed = ", ".join(f"{name}={values[name]}" for name in sorted(in_files))
            purpose += f" and put {without_credentials(listed)} into your config"
        return {purpose: self._under_fix(values, command)}
