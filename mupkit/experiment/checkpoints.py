"""A run's folder: its checkpoints and metrics, safe against a kill at any moment."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from mupkit import files
from mupkit.engines.local import Session
from mupkit.errors import MupkitError, describe
from mupkit.scaling.patch import is_patched, plan_of
from mupkit.scaling.plan import Plan
from mupkit.stored import Data, Measured, Versioned


class Checkpoint(Versioned):
    FORMAT = "checkpoint"

    step: int
    settings: dict[str, Any]
    plan: dict[str, Any] | None
    """In its stored form, with a version of its own."""


class Metrics(Data):
    step: int
    lr: float
    loss: Measured
    val_loss: float | None = None


def output_folder(out: str | None, command: str, settings: Any = None) -> Path:
    """By default, a run that can resume gets a folder of its own, named by its settings."""
    digest = f"-{hashlib.sha256(files.to_json(settings)).hexdigest()[:8]}" if settings else ""
    return files.prepare_folder(out or Path("plots", "runs", command + digest))


def require_same(stored: dict[str, Any], settings: dict[str, Any], folder: Path) -> None:
    now = json.loads(files.to_json(settings))
    # Only stored keys count, so that a setting added in a later release does not bar a resume.
    changed = [f"{k} was {v!r} and is {now.get(k)!r}" for k, v in stored.items() if now.get(k) != v]
    if changed:
        raise MupkitError(
            f"{folder} holds a run with other settings ({'; '.join(changed[:4])}). Use those to "
            "resume it, or choose another --out."
        )


def _scaling(plan: Plan) -> Any:
    tensors = {name: (t.role, t.m_in, t.m_out, t.m_depth) for name, t in plan.tensors.items()}
    return tensors, {(m.reason, round(m.factor, 9)) for m in plan.multipliers}


class RunFolder:
    """`checkpoint.json` names the one complete state folder, and is replaced last."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings, self.file = path, settings, path / "checkpoint.json"
        self.checkpoint = Checkpoint.load(self.file) if self.file.exists() else None
        if self.checkpoint:
            require_same(self.checkpoint.settings, settings, path)

    def resume(self, session: Session) -> int:
        """Load the checkpoint, if there is one, and return its step."""
        step = self.checkpoint.step if self.checkpoint else 0
        if self.checkpoint:
            plan = self.checkpoint.plan
            if plan and _scaling(Plan.from_dict(plan)) != _scaling(plan_of(session.model)):
                raise MupkitError(f"The model is no longer scaled as in {self.path}.")
            try:
                session.load(self.path / f"step-{step}")
            except Exception as error:
                raise MupkitError(
                    f"The checkpoint in {self.path} is damaged ({describe(error)})."
                ) from error
        session.engine.gather(None)
        log = self.path / "metrics.jsonl"
        if session.engine.rank == 0:
            # A step has one line, and a kill leaves lines from after the checkpoint.
            kept = log.read_bytes().splitlines(keepends=True)[:step] if log.exists() else []
            files.write_files(self.path, {log.name: b"".join(kept)})
        return step

    def log(self, metrics: Metrics) -> None:
        with files.writing(self.path), open(self.path / "metrics.jsonl", "ab") as log:
            log.write(files.to_json(metrics.model_dump(exclude_none=True), indent=None))

    def save(self, session: Session, step: int) -> None:
        state = files.prepare_folder(self.path / f"step-{step}")
        with files.writing(state):
            session.save(state)
        session.engine.gather(None)
        if session.engine.rank == 0:
            files.flush(state)
            plan = plan_of(session.model).to_dict() if is_patched(session.model) else None
            Checkpoint(step=step, settings=self.settings, plan=plan).save(self.file)
            for old in self.path.glob("step-*"):
                if old != state and old.name.removeprefix("step-").isdigit():
                    shutil.rmtree(old)
        session.engine.gather(None)
