"""Run trials and keep each one's result, so that a killed sweep resumes."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from mupkit import files
from mupkit.job.recipe import Recipe
from mupkit.transfer.checkpoints import require_same
from mupkit.transfer.train import TrainingRun

VERSION = 1
CONSTANTS = ("mup_init_scale", "mup_embedding_mult", "mup_attn_temp", "mup_output_temp")


@dataclass(frozen=True)
class Trial:
    parametrization: str
    width: int
    depth: int | None
    lr: float
    seed: int
    constants: tuple[tuple[str, float], ...] = ()
    search: int | None = None
    """The trial's number in a search; None on the grid."""

    @property
    def key(self) -> str:
        if self.search is not None:
            return f"search-{self.search}"
        facts = f"{self.parametrization} {self.width} {self.depth} {self.lr!r} {self.seed}"
        return hashlib.sha256(facts.encode()).hexdigest()[:16]


def tuned(recipe: Recipe, lr: float, constants: Sequence[tuple[str, float]] = ()) -> Recipe:
    """The recipe at another rate. The schedule's floor keeps its ratio to the peak."""
    settings = recipe.settings
    params = settings.optimizer.params.model_copy(update={"lr": lr})
    changes = dict(constants) | {
        "optimizer": settings.optimizer.model_copy(update={"params": params}),
        "min_lr": settings.min_lr * lr / recipe.lr,
    }
    return replace(recipe, settings=settings.model_copy(update=changes))


def run_trial(template: TrainingRun, trial: Trial, tokens: int) -> dict[str, Any]:
    """A trial that diverges is a result: its loss is infinite."""
    run = replace(
        template,
        recipe=tuned(template.recipe, trial.lr, trial.constants),
        width=trial.width,
        depth=trial.depth,
        mup=trial.parametrization == "mup",
        seed=trial.seed,
    )
    began, steps = time.perf_counter(), 0
    with run.started() as session:
        for steps in range(1, run.recipe.settings.train_iters + 1):
            if not math.isfinite(run.step(session, steps - 1)["loss"]):
                break
        loss = run.validate(session)
        weights = sum(parameter.numel() for parameter in session.model.parameters())
    return {key: value for key, value in asdict(trial).items() if key != "constants"} | {
        **dict(trial.constants),
        "loss": loss,
        "diverged": not math.isfinite(loss),
        "flops": 6.0 * weights * tokens * steps,
        "seconds": round(time.perf_counter() - began, 2),
    }


class SweepFolder:
    """One file a trial, so that ranks never write to the same one."""

    def __init__(self, path: Path, settings: dict[str, Any], *, create: bool) -> None:
        self.path, file = path, path / "sweep.json"
        if file.exists():
            stored = files.unstamp(files.read_json(file), "sweep", VERSION, file)
            require_same(stored["settings"], settings, path)
        elif create:
            content = files.stamp("sweep", VERSION) | {"settings": settings}
            files.write_files(path, {file.name: files.to_json(content)})

    def has(self, key: str) -> bool:
        return (self.path / "trials" / f"{key}.json").exists()

    def add(self, trial: Trial, result: dict[str, Any]) -> None:
        files.write_files(self.path / "trials", {f"{trial.key}.json": files.to_json(result)})

    def results(self) -> pd.DataFrame:
        rows = [files.read_json(file) for file in (self.path / "trials").glob("[!.]*.json")]
        if not rows:
            return pd.DataFrame(columns=["loss", "search"])
        frame = pd.DataFrame(rows).astype({"loss": float, "search": "Int64", "depth": "Int64"})
        order = ["parametrization", "width", "depth", "lr", "seed"]
        return frame.fillna({"loss": math.inf}).sort_values(order, ignore_index=True)


def run_grid(
    folder: SweepFolder, trials: Sequence[Trial], run: Callable[[Trial], dict[str, Any]]
) -> None:
    for trial in trials:
        if not folder.has(trial.key):
            folder.add(trial, run(trial))
