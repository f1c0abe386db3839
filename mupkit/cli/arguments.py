"""Every command's flags. Nothing here imports torch, so help and errors come at once."""

import argparse
from typing import Any

from mupkit.check.defaults import MOST_SEEDS, SEEDS
from mupkit.cli import flag_values as values
from mupkit.cli.sweep_flags import add_sweep_flags
from mupkit.scaling.plan.rules import OPTIMIZERS
from mupkit.tuning.batch_rules import BATCH_RULES
from mupkit.util import limits
from mupkit.version import __version__

_MORE_SEEDS = f", up to {MOST_SEEDS} if the evidence is thin, and for a script 1 if it is clear"
_CHECK_STEPS = "forward passes to record (default: 4)"


def _optimizer(text: str) -> str:
    if ":" not in text and text.lower() not in OPTIMIZERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(OPTIMIZERS)}")
    return text if ":" in text else text.lower()


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--config",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="GPT-NeoX configs, merged; they build mupkit's own copy of that architecture",
    )
    add("--model", metavar="SPEC", help="hf:NAME, or module:function that takes a width")
    add(
        "--base-width", type=values.count, metavar="W", help="the width at which settings are tuned"
    )
    add("--layers", type=values.depth, metavar="L", help="the number of layers")
    add("--grow", choices=("heads", "head-size"), type=str.lower, help="what grows with width")
    add("--vocab-size", type=values.count, metavar="N", help="default: the tokenizer's")
    add(
        "--optimizer",
        type=_optimizer,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}, or module:function (model -> optimizer)",
    )
    add("--lr", type=values.lr, help="the base model's learning rate, as 0.004 or 2^-8")
    parser.add_argument(
        "--encoding",
        type=values.encoding,
        metavar="NAME",
        help="of the corpus, and of non-Unicode configs",
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def _add_data_flags(
    parser: argparse.ArgumentParser, steps: str, most_steps: int = limits.STEPS
) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        metavar="PATH",
        help="a file, folder or glob of text, JSON, Parquet or tokens (default: built-in text)",
    )
    add("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer (default: bytes)")
    add("--batch-size", type=values.count, metavar="N", help="sequences a step, over all ranks")
    add("--seq-length", type=values.count, metavar="N")
    add("--steps", type=values.count_to(most_steps), metavar="N", help=steps)


def _add_own_code_flags(parser: argparse.ArgumentParser) -> None:
    about = "Each is module:function. With an --optimizer of that form, the model is taken as is."
    add = parser.add_argument_group("your own implementation", about).add_argument
    add("--as-is", action="store_true", help="do not patch the model")
    add("--loss", metavar="SPEC", help="(model, batch) -> scalar")
    add("--batches", metavar="SPEC", help="() -> iterable of batches")


def _add_own_script_flags(parser: argparse.ArgumentParser, command: str) -> None:
    about = (
        f"mupkit {command} --widths 64 128 256 -- python train.py --dim={{width}} "
        "--heads {width/64} --seed={seed} runs the command at each size, watches its first "
        "updates, and stops it. Its Python can change no file that exists, except by appending. "
        "{out} is an empty folder for each run."
    )
    if command == "check":
        about += " {depth} goes with --depths."
    add = parser.add_argument_group("your own script", about).add_argument
    add("--template", **values.TEMPLATES)
    add("--timeout", type=values.seconds, metavar="SECONDS", help="for each run (default: 300)")
    add("--resume", action="store_true", help="reuse the runs in --out; nothing has changed since")


def _add_slurm_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slurm",
        nargs="*",
        action="extend",
        metavar="OPTION=VALUE",
        help="run on Slurm, with these options of sbatch, as partition=gpu gpus_per_node=1",
    )


def _add_verdict_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target-width",
        type=values.count_to(limits.TARGET_WIDTH),
        metavar="W",
        help="the width you will run: fail if eps, decay, logits, bf16 or clipping bites there",
    )
    parser.add_argument(
        "--embedding-lr-exponent",
        type=values.exponent,
        default=0.0,
        metavar="X",
        help="accept width^X on embeddings' lr, beside muP's 0; u-muP and nanochat choose -0.5",
    )
    parser.add_argument(
        "--schedule-steps",
        type=values.count_to(limits.STEPS),
        metavar="N",
        help="the length to audit; a script that writes its own rates is run that far, twice",
    )


def _add_fix_command(commands: Any) -> None:
    text = "put muP into a training command without editing it, by one file for every width"
    parser = commands.add_parser("fix", help=text, description=text, allow_abbrev=False)
    _add_sizes_flags(parser, None, SEEDS, _MORE_SEEDS)
    add = parser.add_argument
    add(
        "--base-width",
        type=values.count,
        metavar="W",
        help="the width at which you tune, where nothing changes (default: the narrowest)",
    )
    add("--out", metavar="DIR", help="for mup_setup.py, and the reports before and after")
    add("--steps", type=values.count_to(limits.CHECK_STEPS), metavar="N", help=_CHECK_STEPS)
    add(
        "--encoding", type=values.encoding, metavar="NAME", help="of templates that are not Unicode"
    )
    _add_verdict_flags(parser)
    _add_own_script_flags(parser, "fix")
    _add_slurm_flag(parser)
    parser.set_defaults(depths=[], quick=False)


def _add_transfer_command(commands: Any) -> None:
    text = "carry a sweep's settings into your own config and trainer"
    parser = commands.add_parser("transfer", help=text, description=text, allow_abbrev=False)
    add = parser.add_argument
    add("--tuned", required=True, metavar="DIR", help="the folder of a sweep or a fit")
    add(
        "--config",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="the target: GPT-NeoX configs, or a Hugging Face config.json, folder or hf:NAME",
    )
    add("--out", required=True, metavar="DIR", help="for the config, mup_setup.py and plan.json")
    add(
        "--batch-rule",
        choices=tuple(BATCH_RULES),
        type=lambda text: "".join(filter(str.isalnum, text.lower())),
        help="for another batch size or length (default: none, with a warning)",
    )
    add(
        "--as-tuned", action="store_true", help="keep a setting that drifts, and do not forecast it"
    )
    add("--encoding", type=values.encoding, metavar="NAME", help="of configs that are not Unicode")
    add = parser.add_argument_group("the target, where its config does not say").add_argument
    add("--batch-size", type=values.count, metavar="N", help="sequences a step, over all ranks")
    add("--data-parallel", type=values.count, metavar="N", help="the number of data-parallel ranks")
    add("--seq-length", type=values.count, metavar="N")
    add("--steps", type=values.count, metavar="N")
    add(
        "--vocab-size",
        type=values.count,
        metavar="N",
        help="padded; only plan.json's shapes need it",
    )
    add(
        "--optimizer", choices=("adamw", "sgd", "muon"), type=str.lower, help="default: the sweep's"
    )
    add(
        "--branches",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="the modules of its residual branches, if the depth rule cannot find them",
    )
    add = parser.add_argument_group("the proxy, where the sweep does not say").add_argument
    add("--base-depth", type=values.depth, metavar="L", help="its number of layers")
    add(
        "--base-heads", type=values.count, metavar="N", help="its number of heads at the base width"
    )


def _add_fit_command(commands: Any) -> None:
    text = "judge transfer from a table of runs, and forecast a larger run"
    parser = commands.add_parser("fit", help=text, description=text, allow_abbrev=False)
    add = parser.add_argument
    columns: dict[str, Any] = {
        "nargs": "+",
        "action": "extend",
        "required": True,
        "metavar": "COLUMN",
    }
    add("table", help="CSV, TSV, Parquet or JSON lines, with a row for each run")
    add("--sizes", **columns, help="how large a run is: width, depth, parameters, tokens")
    add("--settings", **columns, help="what was tuned")
    add("--metric", default="loss", metavar="COLUMN", help="what to minimize (default: loss)")
    add(
        "--at",
        **values.ASSIGNMENTS,
        metavar="SIZE=N",
        help="forecast this size (default: 4 times the largest)",
    )
    add("--where", **values.ASSIGNMENTS, metavar="COLUMN=VALUE", help="count only these runs")
    add("--scales", **values.ASSIGNMENTS, metavar="SETTING=KIND", help="log, 1-x, linear or choice")
    add("--encoding", type=values.encoding, metavar="NAME", help="of a table that is not Unicode")
    add("--out", metavar="DIR", help="the folder for results")


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--zero-stage", type=int, choices=range(4), help="run on DeepSpeed with this ZeRO stage")
    add("--deepspeed-config", "--deepspeed_config", metavar="FILE", help="DeepSpeed's JSON")
    add("--deepspeed", nargs="?", const=True, help=argparse.SUPPRESS)
    add("--pipe-stages", type=values.count, metavar="N", help="pipeline stages, on DeepSpeed")
    add(
        "--engine",
        choices=("deepspeed", "ddp", "fsdp2"),
        type=str.lower,
        help="default: as launched",
    )
    add("--precision", choices=("fp32", "bf16", "fp16"), type=str.lower)


def _add_sizes_flags(
    parser: argparse.ArgumentParser, depths: str | None, seeds: int, more: str = ""
) -> None:
    add = parser.add_argument
    counts = values.list_of(values.count)
    add("--widths", nargs="*", action=counts, default=[], metavar="W", help="by spaces or commas")
    if depths:
        layers = values.list_of(values.depth)
        add("--depths", nargs="+", action=layers, default=[], metavar="L", help=depths)
    add(
        "--seeds",
        type=values.count_to(limits.SEEDS),
        default=seeds,
        metavar="N",
        help=f"default: {seeds}{more}",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mupkit",
        description="Apply muP, check it, and carry tuned settings to a wide model.",
        epilog="Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"mupkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "check": "check the muP of your own script, or of a model that mupkit patches",
        "plan": "print what each tensor gets",
        "doctor": "find faults that spoil training at any width",
        "train": "train one model, resuming if --out holds a checkpoint",
        "sweep": "tune your own command or mupkit's trainer at several widths, and judge transfer",
    }
    check, plan, doctor, train, sweep = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in summaries.items()
    )
    _add_fix_command(commands)
    _add_fit_command(commands)
    _add_transfer_command(commands)
    _add_sizes_flags(check, "vary depth: at one width, or as well as several", SEEDS, _MORE_SEEDS)
    _add_sizes_flags(sweep, "vary depth, at one width", seeds=1)
    check.add_argument(
        "--quick",
        action="store_true",
        help="stop adding widths, seeds and steps once the verdict is clear",
    )
    _add_verdict_flags(check)
    for command in (plan, doctor, train):
        command.add_argument(
            "--width", type=values.count, metavar="W", help="default: the config's"
        )
    for command in (check, plan, doctor, train, sweep):
        _add_model_flags(command)
        command.add_argument("--out", metavar="DIR", help="the folder for results")
    for command in (check, plan, train, sweep):
        command.add_argument(
            "--fold",
            action=argparse.BooleanOptionalAction,
            help="fold the multipliers into the weights (the default), or make them forward hooks",
        )
    for command in (plan, train):
        command.add_argument(
            "--base-depth", type=values.depth, metavar="L", help="scale across depth too"
        )
    _add_data_flags(check, _CHECK_STEPS, limits.CHECK_STEPS)
    _add_data_flags(doctor, "steps allowed for learning one batch (default: 400)")
    _add_data_flags(train, "default: the config's train_iters, or 150")
    _add_data_flags(sweep, "steps a trial (default: 150)")
    for command in (check, doctor):
        _add_own_code_flags(command)
    for command in (train, sweep):
        command.add_argument(
            "--loss", metavar="SPEC", help="module:function, (model, batch) -> scalar"
        )
        command.add_argument(
            "--lr-decay-style",
            choices=("constant", "linear", "cosine", "exponential", "wsd"),
            type=str.lower,
            help="wsd is warmup-stable-decay (default: the config's, or linear)",
        )
    for command in (plan, train, sweep):
        command.add_argument(
            "--embedding-lr-exponent",
            dest="scale_embedding_lr",
            type=values.exponent,
            metavar="X",
            help="embeddings' lr goes as width^X; muP has 0, and u-muP and nanochat choose -0.5",
        )
    for command in (check, train):
        _add_engine_flags(command)
    check.add_argument(
        "--scheduler", metavar="SPEC", help="module:function, optimizer -> scheduler"
    )
    _add_own_script_flags(check, "check")
    check.add_argument(
        "--records", metavar="DIR", help="judge the records of mupkit.observe or mupkit.record"
    )
    train.add_argument(
        "--parametrization", choices=("mup", "sp"), type=str.lower, help="default: mup"
    )
    train.add_argument("--seed", type=values.seed)
    train.add_argument(
        "--save-every", type=values.count, metavar="N", help="steps between checkpoints"
    )
    _add_slurm_flag(check)
    add_sweep_flags(sweep)
    _add_slurm_flag(sweep)
    return parser
