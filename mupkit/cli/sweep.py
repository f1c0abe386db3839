"""`mupkit sweep`."""

import io
import math
from argparse import Namespace
from dataclasses import asdict
from itertools import product
from typing import Any

from mupkit import files
from mupkit.cli import terminal
from mupkit.cli.settings import load_settings, output_folder, with_values
from mupkit.cli.training import Material, load_material
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.job.recipe import Recipe, configured_base_width, require_memory
from mupkit.neox.config import Config
from mupkit.transfer import search, summary
from mupkit.transfer.sweep import VERSION, SweepFolder, Trial, run_grid, run_trial, tuned
from mupkit.transfer.target import target_config, winner
from mupkit.transfer.train import TrainingRun

_LOWEST_OCTAVE = {"adamw": -12, "adam": -12, "muon": -8, "sgd": -5}


def _show(outcomes: dict[str, summary.Outcome], axis: str) -> None:
    for name, outcome in outcomes.items():
        title, bigger = summary.label(name, axis), "Wider" if axis == "width" else "Deeper"
        rows = [
            [str(size), f"2^{best.octave:.2f}", f"{best.loss:.3f}", f"{outcome.carried[size]:.3f}"]
            for size, best in outcome.optima.items()
        ]
        terminal.table([axis, "best rate", "best loss", "loss at the carried rate"], rows, title)
        terminal.say(
            f"{title}: the optimum drifts {outcome.drift:.2f} octaves. {bigger} is "
            f"{'' if outcome.bigger_is_better else 'not always '}better at the carried rate."
        )
        terminal.say(*(f"warning: {title}: {text}" for text in outcome.warnings), style="yellow")


def _material(args: Namespace) -> Material:
    config = load_settings(args)
    if args.depths and len(args.widths) > 1:
        raise MupkitError("--depths takes one width; sweep the widths in a run of their own.")
    # A config's own length, batch and sequences are for the big run.
    short = {
        "train_iters": args.steps or 150,
        "lr_decay_iters": None,
        "warmup": 0.1,
        "train_batch_size": args.batch_size or 8,
        "gradient_accumulation_steps": 1,
        "seq_length": args.seq_length or 64,
    }
    if args.depths:
        short["num_layers"] = args.depths[0]
    return load_material(
        with_values(config, **short), min(args.widths, default=None), share_batch=False
    )


def _conclude(
    folder: SweepFolder, grid: list[Trial], config: Config, recipe: Recipe, target: int
) -> None:
    """Write and show the results."""
    axis = "depth" if recipe.base_depth else "width"
    trials = folder.results()
    on_grid = trials[trials["search"].isna()]
    if len(on_grid) < len(grid):
        raise MupkitError(
            f"Trials are missing from {folder.path}: every rank must see that folder."
        )
    outcomes = {
        name: summary.summarize(on_grid[on_grid["parametrization"] == name], axis)
        for name in ("sp", "mup")
    }
    summary.draw(on_grid, outcomes, axis).savefig(picture := io.BytesIO(), format="png")
    stamped = files.stamp("sweep-summary", VERSION) | {
        name: asdict(o) for name, o in outcomes.items()
    }
    contents = {
        "trials.csv": files.to_csv(trials),
        "sweep.png": picture.getvalue(),
        "summary.json": files.to_json(stamped),
    }
    best = next(iter(outcomes["mup"].optima.values()))
    if math.isfinite(best.loss):
        chosen = tuned(recipe, *winner(trials, grid[0], best.lr))
        contents["target.yml"] = target_config(config, chosen, target, grid[-1].depth)
    files.write_files(folder.path, contents)
    _show(outcomes, axis)
    if "target.yml" in contents:
        terminal.say(
            f"Train width {target} with: mupkit train --config {folder.path / 'target.yml'}"
        )


def run(args: Namespace) -> int:
    if args.search:
        require("optuna", "search")
    material = _material(args)
    subject, settings, axis = (
        material.subject,
        material.config.training,
        "depth" if args.depths else "width",
    )
    widths = args.widths or (
        subject.suitable_widths()[:1] if args.depths else subject.suitable_widths(32)
    )
    base = configured_base_width(settings, None) or widths[0]
    target = args.target_width or max(
        widths[-1], subject.width if args.config and subject.width else 0
    )
    subject.require([*widths, base, target])
    require_memory(subject, widths[-1], max(args.depths, default=None))
    recipe = Recipe(subject, settings, base, min(args.depths, default=None))
    rates = args.lrs or [2.0 ** (_LOWEST_OCTAVE[recipe.optimizer_name] + i) for i in range(8)]

    rank, ranks = 0, 1
    if world.launched():
        rank, ranks = world.join()
    identity = material.identity() | {"widths": widths, "depths": args.depths, "lrs": rates}
    identity |= {"seeds": args.seeds, "base_width": base, "search": args.search}
    folder = SweepFolder(output_folder(args, identity), identity, create=rank == 0)
    sizes = product(widths, args.depths or [None], range(args.seeds), ("mup", "sp"), rates)
    grid = [Trial(name, width, depth, lr, seed) for width, depth, seed, name, lr in sizes]
    pending = world.gather([trial for trial in grid if not folder.has(trial.key)])[0][rank::ranks]
    numbers = [n for n in range(args.search)[rank::ranks] if not folder.has(f"search-{n}")]
    template = TrainingRun(
        recipe=recipe,
        width=base,
        depth=None,
        mup=True,
        seed=0,
        batches=material.batches,
        validation=material.validation,
        engine=Engine(device=world.local_device(), clip=settings.gradient_clipping),
    )
    terminal.say(
        *(f"note: {note}" for note in [*material.config.notes, *subject.notes]),
        f"Trials go to {folder.path}",
    )
    with terminal.progress(len(pending) + len(numbers)) as advance:

        def train(trial: Trial) -> dict[str, Any]:
            result = run_trial(template, trial, material.batches.rows * material.batches.length)
            advance(
                f"{trial.parametrization}, {axis} {getattr(trial, axis)}, loss {result['loss']:.3f}"
            )
            return result | {"rank": rank}

        run_grid(folder, pending, train)
        for number in numbers:
            run_grid(folder, [search.propose(grid[0], number, folder.results(), rates)], train)
    world.gather(None)
    if rank == 0:
        _conclude(folder, grid, material.config, recipe, target)
    return 0
