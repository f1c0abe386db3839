"""`mupkit transfer`."""

import shlex
from argparse import Namespace
from pathlib import Path

from mupkit.cli import terminal
from mupkit.errors import MupkitError
from mupkit.proxy.sweep_files import read_tuned
from mupkit.standalone.writer import SETUP
from mupkit.transfer.handoff import Handoff, hand_off, save
from mupkit.transfer.hyperparameters import CONSTANTS
from mupkit.transfer.read_target import read_target
from mupkit.transfer.run_size import RunSize
from mupkit.transfer.target import Target, TargetFlags
from mupkit.tuning.batch_rules import BATCH_RULES


def _shown(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _show_sizes(handoff: Handoff, target: Target, batch_rule: str | None) -> None:
    base, model, sizes = handoff.base, target.model, handoff.sizes
    rule = BATCH_RULES[batch_rule or "none"].title
    depth_rule = f"branches x (depth ratio)^-{base.config.mup_depth_alpha:g}"
    rows = [
        ("width", base.width, model.width, "muP"),
        ("layers", base.depth, model.depth, depth_rule),
        ("width / heads", base.width // base.heads, model.width // model.heads, "1/d attention"),
        *((*row, rule) for row in zip(RunSize._fields, sizes.proxy, sizes.target, strict=True)),
    ]
    terminal.table(
        ["size", "proxy", "target", "ratio", "rule"],
        (
            [name, _shown(old), _shown(new), _shown(new / old if old and new else None), why]
            for name, old, new, why in rows
        ),
        f"{model.family}, with {handoff.optimizer}",
    )


def _show_settings(handoff: Handoff) -> None:
    rows = []
    for name, (stated, before, after, rule) in handoff.settings.items():
        if name in CONSTANTS:
            rule += f"; folded in {SETUP}"
        rows.append([name, _shown(stated), _shown(before), _shown(after), rule])
    rows += [[key, old, "-", new, why] for key, old, new, why in handoff.other_changes]
    terminal.table(["setting", "before", "carried", "after", "rule"], rows, "Settings")


def _show_tensors(handoff: Handoff) -> None:
    after = {name: carried.after for name, carried in handoff.settings.items()}
    rows = []
    for rule in handoff.rules:
        std = f"{rule.drawn * rule.init:.3g}" if rule.drawn else "constant"
        factors = {"lr": rule.lr, "weight_decay": rule.decay, "eps": rule.eps}
        values = [
            f"{after[k] * factor:.3g}" if k in after else "-" for k, factor in factors.items()
        ]
        rows.append([rule.names[0], std if rule.init else "0", f"{rule.fold:.3g}", *values])
    header = ["tensor", "std", "folded multiplier", "lr", "decay", "eps"]
    terminal.table(header, rows, f"What {SETUP} gives each tensor")


def _show_batch_rules(handoff: Handoff, chosen: str | None) -> None:
    before = {name: carried.before for name, carried in handoff.settings.items()}
    names = [name for name in before if name not in CONSTANTS or name in handoff.sizes.exponents]
    rows = []
    for name, rule in BATCH_RULES.items():
        label = f"{name} (applied)" if name == (chosen or "none") else name
        try:
            values = before | handoff.sizes.apply(name, before, handoff.optimizer)
            rows.append([label, *(_shown(values[key]) for key in names), rule.formula])
        except MupkitError as error:
            rows.append([label, *["-"] * len(names), str(error)])
    ratios = ", ".join(f"{name} x {value:.4g}" for name, value in handoff.sizes.ratios.items())
    title = f"What each rule gives at {ratios}" if ratios else "Rules for batch and length"
    terminal.table(["--batch-rule", *names, "how"], rows, title)
    terminal.notes(
        f"{name} goes as {ratio}^{e.value:.2f} +/- {e.error:.2f}, measured from "
        f"{e.measured[0]:.4g} to {e.measured[1]:.4g}."
        for name, by_ratio in handoff.sizes.exponents.items()
        for ratio, e in by_ratio.items()
    )


def run(args: Namespace) -> int:
    tuned = read_tuned(Path(args.tuned))
    size = RunSize(args.batch_size, args.seq_length, args.steps)
    target = read_target(
        args.config, TargetFlags(size, args.data_parallel, args.vocab_size), args.encoding
    )
    handoff = hand_off(
        tuned,
        target,
        as_tuned=args.as_tuned,
        batch_rule=args.batch_rule,
        optimizer=args.optimizer,
        base_depth=args.base_depth,
        base_heads=args.base_heads,
        branches=args.branches,
    )
    save(handoff, Path(args.out))
    _show_sizes(handoff, target, args.batch_rule)
    _show_settings(handoff)
    _show_tensors(handoff)
    _show_batch_rules(handoff, args.batch_rule)
    terminal.notes(handoff.notes)
    terminal.say(*(f"warning: {text}" for text in handoff.warnings), style="yellow")
    terminal.say(
        f"Wrote {', '.join(handoff.files)} to {args.out}. The config alone is not muP, so start "
        f"your trainer as: python {shlex.quote(str(Path(args.out, SETUP)))} -- COMMAND"
    )
    return 0
