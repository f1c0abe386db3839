"""`mupkit sweep`."""

import math
import shlex
from argparse import Namespace
from pathlib import Path

from mupkit.cli import options, terminal
from mupkit.experiment.summary import Outcome, label
from mupkit.experiment.sweep import open_sweep


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _show(outcome: Outcome, title: str, axis: str) -> None:
    if math.isnan(outcome.drift):
        terminal.say(f"warning: {title}: every trial diverged; lower --lrs.", style="yellow")
        return
    rows = [
        [str(size), f"2^{best.octave:.2f}", f"{best.loss:.3f}", f"{outcome.carried[size]:.3f}"]
        for size, best in outcome.optima.items()
    ]
    terminal.table([axis, "best lr", "best loss", "loss at the carried lr"], rows, title)
    bigger = "Wider" if axis == "width" else "Deeper"
    terminal.say(
        f"{title}: the optimum drifts {outcome.drift:.2f} octaves. {bigger} is "
        f"{'' if outcome.bigger_is_better else 'not always '}better at the carried lr."
    )
    terminal.say(*(f"warning: {title}: {text}" for text in outcome.warnings), style="yellow")


def run(args: Namespace) -> int:
    keys = ("widths", "depths", "lrs", "seeds", "steps", "search", "target_width", "out")
    with open_sweep(options.run_config(args), **{key: getattr(args, key) for key in keys}) as sweep:
        terminal.notes(sweep.notes)
        terminal.say(f"Trials go to {sweep.folder.path}")
        sweep.run(terminal.progress)
        if sweep.rank:
            return 0
        outcomes, target = sweep.conclude()
    for name, outcome in outcomes.items():
        _show(outcome, label(name, sweep.axis), sweep.axis)
    if target:
        command = shlex.join(["mupkit", "train", "--config", _as_argument(target)])
        terminal.say(f"Train width {sweep.target_width} with: {command}")
    else:
        terminal.say("There is no target.yml: under muP, every trial of the least size diverged.")
    return 0
