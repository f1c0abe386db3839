"""The flags that only `mupkit sweep` has."""

import argparse

from mupkit.cli import flag_values as values
from mupkit.util import limits

_ON_A_COMMAND = (
    "mupkit sweep --widths 64 128 --set 'lr=2^-12..2^-4' --metric 'val loss (\\S+)' -- python "
    "train.py --dim={width} --lr={lr} --dir={out} runs the command for each trial. It takes the "
    "check's placeholders, and one for each --set."
)


def _add_command_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own command", _ON_A_COMMAND).add_argument
    add(
        "--set",
        **values.ASSIGNMENTS,
        metavar="NAME=VALUES",
        help="a list, as a,b,c, or a range, as LOW..HIGH",
    )
    add(
        "--start",
        **values.ASSIGNMENTS,
        metavar="NAME=X",
        help="a searched range's value on the grid",
    )
    add(
        "--metric",
        metavar="PATTERN",
        help="its group, in the output's last match, is the loss; with a file, the key or column",
    )
    add(
        "--metric-file", metavar="FILE", help="JSON, JSON lines or CSV that a trial leaves in {out}"
    )
    add("--fix", metavar="DIR", help="run under its mup_setup.py, whose constants --set can vary")
    add("--template", **values.TEMPLATES)
    add("--timeout", type=values.seconds, metavar="SECONDS", help="for each trial (default: none)")


def _add_running_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--jobs",
        type=values.count,
        metavar="N",
        help="trials at once (default: one for each GPU or core, or 1,000 in Slurm's queue)",
    )
    add(
        "--retries",
        type=values.whole_to(100),
        default=limits.RETRIES,
        metavar="N",
        help=f"of a trial that crashes, times out or is pre-empted (default: {limits.RETRIES})",
    )
    add(
        "--resume",
        action="store_true",
        help="keep the stored trials and queued jobs of your own code, which is unchanged",
    )
    add("--dry-run", action="store_true", help="print the trials, and run none")


def _add_stage_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stages").add_argument
    add(
        "--budget",
        type=values.count_to(limits.GRID_TRIALS),
        metavar="N",
        help="the most trials to spend on ranges (default: as many as their full grid has)",
    )
    add(
        "--search",
        type=values.count_to(limits.SEARCH_TRIALS),
        default=0,
        metavar="N",
        help="N Optuna trials over all of --set, or over lr, weight decay, init and multipliers",
    )
    add(
        "--confirm",
        type=values.whole_to(limits.SEEDS),
        metavar="N",
        help="train the best settings again on N fresh seeds (default: 2 after a search, or 0)",
    )
    add(
        "--vary-batch",
        nargs="+",
        action=values.list_of(values.count),
        default=[],
        metavar="N",
        help="other batch sizes, for as many tokens, from which to fit exponents",
    )
    add(
        "--vary-steps",
        nargs="+",
        action=values.list_of(values.count_to(limits.STEPS)),
        default=[],
        metavar="N",
        help="other lengths, from which to fit exponents",
    )


def _add_trainer_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mupkit's trainer").add_argument
    add(
        "--lrs",
        nargs="+",
        action=values.RatesOrRange,
        metavar="LR",
        help="a list, or a range as LOW..HIGH (default: 8 powers of 2)",
    )
    add("--precision", choices=("fp32", "bf16", "fp16"), type=str.lower, default="fp32")
    add("--target-width", type=values.count, metavar="W", help="the width to write target.yml for")
    add("--target-depth", type=values.depth, metavar="L", help="its depth (default: the config's)")


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    _add_running_flags(parser)
    _add_command_flags(parser)
    _add_stage_flags(parser)
    _add_trainer_flags(parser)
