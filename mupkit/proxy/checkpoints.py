"""A run's folder: its checkpoints and metrics, safe against a kill at any moment."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from mupkit.engines import world
from mupkit.engines.local import Session
from mupkit.errors import MupkitError, MupkitWarning, describe, diagnosing
from mupkit.proxy.export import MODEL_FILES
from mupkit.scaling.model.patch import is_patched, plan_of
from mupkit.scaling.plan import Plan
from mupkit.util import files, migrations
from mupkit.util.folders import RUNS, Name, OutputFolder, checksums, names_in
from mupkit.util.plain_data import Measured
from mupkit.util.runs import Identity, differences, digest, newest_first
from mupkit.util.stored import Data, Versioned

_CHECKPOINT, _METRICS = "checkpoint.json", "metrics.jsonl"


class Checkpoint(Versioned):
    FORMAT = "checkpoint"
    VERSION = 2

    step: int
    settings: dict[str, Any]
    plan: dict[str, Any] | None
    """The plan in its stored form, with a version of its own."""
    checksums: dict[Name, str] = {}
    metrics_checksum: str | None = None


class Metrics(Data):
    step: int
    lr: float
    loss: Measured
    val_loss: float | None = None


def default_folder(identity: Identity) -> Path:
    """Return the folder that holds this run already, or else one named by its settings."""
    for file in newest_first(RUNS.glob(f"train-*/{_CHECKPOINT}")):
        with suppress(MupkitError):
            if not differences(Checkpoint.load(file).settings, identity):
                return file.parent
    return RUNS / f"train-{digest(identity)}"


def _scaling(plan: Plan) -> Any:
    """Return the parts of a plan that must stay the same for a run to go on."""
    tensors = {name: (t.role, t.m_in, t.m_out, t.m_depth) for name, t in plan.tensors.items()}
    return tensors, {(m.reason, round(m.factor, 9)) for m in plan.multipliers}, plan.folded


class RunFolder:
    """A run's files. `checkpoint.json` names the one complete state, and is replaced last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.output = OutputFolder(path)
        file = path / _CHECKPOINT
        self.checkpoint = Checkpoint.load(file) if file.exists() else None
        self.step = self.checkpoint.step if self.checkpoint else 0

    def _metrics(self) -> list[bytes]:
        """Return the log's whole lines."""
        log = self.path / _METRICS
        with files.reading(log):
            lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        return [line.rstrip() + b"\n" for line in lines if line.endswith(b"\n")]

    def _adopt(self, checkpoint: Checkpoint, identity: Identity) -> None:
        """Put a run on record that has none, such as a copy, and give its state checksums."""
        saved = names_in(self.path, *migrations.unrecorded_state_files(checkpoint.step))
        # The log ends at the step whose save a kill may have cut short.
        others = migrations.unrecorded_state_files(len(self._metrics()))
        if checkpoint.step == checkpoint.settings["train_iters"]:
            others += MODEL_FILES
        self.output.adopt(saved + names_in(self.path, *others))
        recorded = {name: self.output.record[name][0] for name in saved}
        changes = {"settings": identity | checkpoint.settings, "checksums": recorded}
        checkpoint.model_copy(update=changes).save(self.path / _CHECKPOINT)
        self.output.claim([_CHECKPOINT, _METRICS])

    def _verify(self, checkpoint: Checkpoint) -> None:
        present = [name for name in checkpoint.checksums if (self.path / name).is_file()]
        now = checksums(self.path, present)
        for name, recorded in checkpoint.checksums.items():
            if now.get(name) != recorded:
                fault = "does not match its checksum" if name in now else "is missing"
                raise MupkitError(f"The checkpoint in {self.path} is damaged: {name} {fault}.")

    def prepare(self, identity: Identity, will_save: Callable[[int], bool]) -> None:
        """Refuse damage, and whatever is in the run's way, on one rank and before any work."""
        output, checkpoint = self.output, self.checkpoint
        if checkpoint:
            self._verify(checkpoint)
            if _METRICS not in output.record:
                self._adopt(checkpoint, identity)
        elif _CHECKPOINT in output.record and names_in(self.path, "step-*/**/*", *MODEL_FILES):
            raise MupkitError(
                f"{self.path} holds a run's weights, but its {_CHECKPOINT} is gone. Put that "
                "back, or choose another --out."
            )
        steps = (path.name.removeprefix("step-") for path in self.path.glob("step-*"))
        states = [f"step-{step}" for step in steps if step.isdecimal() and will_save(int(step))]
        patterns = [*states, *(f"{state}/**/*" for state in states), *MODEL_FILES]
        output.require_ours([_METRICS, *names_in(self.path, *patterns)])
        output.claim([_METRICS])
        # A step has one line, and a kill leaves lines from after the checkpoint.
        kept = b"".join(self._metrics()[: self.step])
        if checkpoint and checkpoint.metrics_checksum not in (None, files.checksum(kept)):
            message = f"{self.path / _METRICS} is cut off or damaged. The weights are whole."
            warnings.warn(message, MupkitWarning, stacklevel=1)
        files.write_files(self.path, {_METRICS: kept})

    def resume(self, session: Session) -> None:
        """Load the checkpoint, if there is one."""
        if not self.checkpoint:
            return
        plan = self.checkpoint.plan
        if plan and _scaling(Plan.from_dict(plan)) != _scaling(plan_of(session.model)):
            raise MupkitError(f"The model is no longer scaled as in {self.path}.")
        try:
            with diagnosing():  # the plans agree, so the weights' sizes need not show their form
                session.load(self.path / f"step-{self.step}")
        except Exception as error:
            raise MupkitError(
                f"The checkpoint in {self.path} is damaged ({describe(error)})."
            ) from error

    def log(self, metrics: Metrics) -> None:
        with files.writing(self.path), open(self.path / _METRICS, "ab") as log:
            log.write(files.to_json(metrics.model_dump(exclude_none=True), indent=None))

    def _commit(self, session: Session, step: int, identity: Identity) -> None:
        output = self.output
        written = output.publish()
        files.flush(self.path / _METRICS)
        Checkpoint(
            step=step,
            settings=identity,
            plan=plan_of(session.model).to_dict() if is_patched(session.model) else None,
            checksums=written,
            metrics_checksum=files.checksum(self.path / _METRICS),
        ).save(self.path / _CHECKPOINT)
        output.claim([_CHECKPOINT])
        output.remove([n for n in output.record if n.startswith("step-") and n not in written])

    def save(self, session: Session, step: int, identity: Identity) -> None:
        engine = session.engine
        with self.output.drafting() if engine.rank == 0 else nullcontext():
            engine.gather(None)
            state = files.prepare_folder(self.output.draft / f"step-{step}")
            with files.writing(self.path):
                session.save(state)
            engine.gather(None)
            with world.working_apart():
                if engine.rank == 0:
                    self._commit(session, step, identity)
        engine.gather(None)
        self.step = step
