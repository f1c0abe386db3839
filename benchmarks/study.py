"""Tune at width 16, and set the carried settings against SP at 16 times that width.

`python -m benchmarks.study --out DIR --jobs 2` runs all parts. Each resumes, and can be named.
"""

import argparse
import multiprocessing
import os
import sysconfig
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks.study_report import report
from mupkit.cli.main import main as run_command
from mupkit.engines import Engine, world
from mupkit.proxy.config import OptimizerParams, OptimizerSection, read_config
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.sweep_files import SweepSummary, read_tuned
from mupkit.proxy.sweep_trials import train_trial
from mupkit.proxy.training_data import load_training_data
from mupkit.scaling.plan.rules import Scale
from mupkit.tuning.batch_rules import BATCH_RULES
from mupkit.tuning.trials import Trial
from mupkit.util import files

Run = dict[str, Any]
SEEDS = (1, 2, 3)  # the search has seed 0
WIDTHS = (16, 32, 64, 128, 256)
WIDE = {"target": "wide", "width": 256, "depth": 2, "batch_size": 8, "steps": 600}
BIG = {"target": "big", "width": 64, "depth": 4, "batch_size": 16, "steps": 1200}
UNTUNED = {"weight_decay": 0.1, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999}
TUNE = (
    "sweep --config proxy.yml --widths 16 32 --steps 600 --lrs 2^-7 2^-5.5 2^-4 --search 48 "
    "--vary-batch 16 --vary-steps 1200 --target-width 256 --out tuned"
)


def write_corpus(out: Path) -> None:
    """The standard library's source, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    sources = sorted(p for p in root.rglob("*.py") if not skipped & {*p.relative_to(root).parts})
    corpus = "".join(path.read_text("utf-8", "replace") for path in sources).encode()
    config = b"data_path: corpus.txt\neval_iters: 40\nmup_fold: false\n"
    files.write_files(out, {"corpus.txt": corpus, "proxy.yml": config})


def sp_runs() -> list[Run]:
    return [WIDE | UNTUNED | {"kind": "SP", "lr": 2.0**octave} for octave in range(-11, -6)]


def mup_runs() -> list[Run]:
    tuned = read_tuned(Path("tuned"))
    carried = UNTUNED | {key: tuned.settings[key] for key in ("lr", "weight_decay")}
    runs = [WIDE | carried | {"kind": "muP, carried", "width": width} for width in WIDTHS]
    on_grid = SweepSummary.load("tuned/summary.json").mup.optima[WIDTHS[0]]
    runs.append(WIDE | UNTUNED | {"kind": "muP, only lr tuned", "lr": 2**on_grid.octave})
    batch, steps = BIG["batch_size"] / WIDE["batch_size"], BIG["steps"] / WIDE["steps"]
    scale = Scale(batch=batch, tokens=batch * steps)
    for rule in BATCH_RULES.values():
        changes = rule.apply(carried, scale, tuned.exponents)
        runs.append(BIG | carried | changes | {"kind": f"muP, {rule.title}"})
    for octaves in (-1, 1):
        runs.append(BIG | carried | {"kind": "muP, lr retuned", "lr": carried["lr"] * 2**octaves})
    return runs


def train(run: Run) -> Run:
    torch.set_num_threads(1)
    is_tuned = run["kind"] not in ("SP", "muP, only lr tuned")
    config = read_config(["tuned/target.yml" if is_tuned else "proxy.yml"])
    params = OptimizerParams(betas=(run["beta1"], run["beta2"]), eps=run["eps"])
    config = config.updated(optimizer=OptimizerSection(params=params), warmup=0.1)
    data = load_training_data(config, None, WIDE["batch_size"])
    is_deeper = is_tuned and run["depth"] != WIDE["depth"]
    recipe = Recipe(data.model, data.config, WIDTHS[0], WIDE["depth"] if is_deeper else None)
    trial = Trial(
        **{key: run[key] for key in ("width", "depth", "batch_size", "steps", "seed")},
        settings={key: run[key] for key in ("lr", "weight_decay")},
        parametrization="sp" if run["kind"] == "SP" else "mup",
    )
    engine = Engine(device=world.local_device(), clip=1.0)
    return run | train_trial(recipe, data, engine, trial, lambda step, loss: True)._asdict()


def train_all(runs: list[Run], jobs: int) -> None:
    """Each result has a file, so that a rerun skips it."""
    pending = {}
    for run in (run | {"seed": seed} for seed in SEEDS for run in runs):
        path = Path("runs", f"{files.checksum(files.to_json(run))[:16]}.json")
        if not path.exists():
            pending[path] = run
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        paths = {pool.submit(train, run): path for path, run in pending.items()}
        for done in as_completed(paths):
            files.write_files("runs", {paths[done].name: files.to_json(done.result())})
            print(done.result(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tune", "sp", "mup", "report"])
    parser.add_argument("--out", type=Path, default=Path("plots/runs/study"))
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if not (args.out / "proxy.yml").exists():
        write_corpus(args.out)
    os.chdir(args.out)
    if "tune" in args.parts:
        assert run_command(TUNE.split()) == 0
    if "sp" in args.parts:
        train_all(sp_runs(), args.jobs)
    if "mup" in args.parts:
        train_all(mup_runs(), args.jobs)
    if "report" in args.parts:
        report(pd.DataFrame(files.read_json(path) for path in sorted(Path("runs").glob("*.json"))))


if __name__ == "__main__":
    main()
