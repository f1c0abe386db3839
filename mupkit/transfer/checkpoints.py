"""Checkpoints and metrics of a training run, safe against a kill at any moment."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mupkit import files
from mupkit.engines.local import Session
from mupkit.errors import MupkitError, describe
from mupkit.scaling.patch import is_patched, plan_of
from mupkit.scaling.plan import Plan

VERSION = 1


def require_same(stored: dict[str, Any], settings: dict[str, Any], folder: Path) -> None:
    now = json.loads(files.to_json(settings))
    # Only stored keys count, so that a setting added in a later release does not bar a resume.
    changed = [f"{k} was {v!r} and is {now.get(k)!r}" for k, v in stored.items() if now.get(k) != v]
    if changed:
        raise MupkitError(
            f"{folder} holds a run with other settings ({'; '.join(changed[:4])}). Use those to "
            "resume it, or choose another --out."
        )


@dataclass(frozen=True)
class RunFolder:
    """`checkpoint.json` names the one complete state folder, and is replaced last."""

    path: Path
    settings: dict[str, Any]

    def manifest(self) -> dict[str, Any] | None:
        file = self.path / "checkpoint.json"
        if not file.exists():
            return None
        content = files.unstamp(files.read_json(file), "checkpoint", VERSION, file)
        require_same(content["settings"], self.settings, self.path)
        return content

    def resume(self, session: Session) -> int:
        """Load the checkpoint, if there is one, and return its step."""
        content = self.manifest()
        step: int = content["step"] if content else 0
        if content:
            if content["plan"] and not _same_scaling(Plan.from_dict(content["plan"]), session):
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

    def log(self, metrics: dict[str, Any]) -> None:
        with files.writing(self.path), open(self.path / "metrics.jsonl", "ab") as log:
            log.write(files.to_json(metrics, indent=None))

    def save(self, session: Session, step: int) -> None:
        state = files.prepare_folder(self.path / f"step-{step}")
        with files.writing(state):
            session.save(state)
        session.engine.gather(None)
        if session.engine.rank == 0:
            files.flush(state)
            plan = plan_of(session.model).to_dict() if is_patched(session.model) else None
            content = {"step": step, "settings": self.settings, "plan": plan}
            manifest = files.to_json(files.stamp("checkpoint", VERSION) | content)
            files.write_files(self.path, {"checkpoint.json": manifest})
            for old in self.path.glob("step-*"):
                if old != state and old.name.removeprefix("step-").isdigit():
                    shutil.rmtree(old)
        session.engine.gather(None)


def _same_scaling(stored: Plan, session: Session) -> bool:
    def facts(plan: Plan) -> Any:
        tensors = {name: (t.role, t.m_in, t.m_out, t.m_depth) for name, t in plan.tensors.items()}
        return tensors, {(m.reason, round(m.factor, 9)) for m in plan.multipliers}

    return bool(facts(stored) == facts(plan_of(session.model)))
