"""`mupkit check`."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from mupkit.check.api import coord_check
from mupkit.check.fit import slope
from mupkit.check.report import Report
from mupkit.check.schedule import MakeScheduler
from mupkit.cli import terminal
from mupkit.cli.engine import choose_engine
from mupkit.cli.main import INTERRUPTED, STATUS
from mupkit.cli.probe import load_probe
from mupkit.cli.settings import deepspeed_file, load_settings, output_folder, with_values
from mupkit.errors import MupkitError, require
from mupkit.job.recipe import Recipe, configured_base_width, require_memory
from mupkit.job.subject import import_function


def _scheduler(args: Namespace) -> MakeScheduler | None:
    if args.scheduler:
        return import_function(args.scheduler)
    if section := deepspeed_file(args).get("scheduler"):
        kind = getattr(
            require("deepspeed.runtime.lr_schedules", "deepspeed"), section.get("type", ""), None
        )
        if kind is None:
            raise MupkitError(f"DeepSpeed has no scheduler {section.get('type')!r}.")
        return partial(kind, **section.get("params", {}))
    return None


def _steepest(report: Report, kind: str, t: int) -> str:
    axis = report.settings["axis"]
    rows = report.frame[(report.frame["kind"] == kind) & (report.frame["t"] == t)]
    slopes = [slope(zip(g[axis], g["l1"], strict=True)) for _, g in rows.groupby("module")]
    known = [value for value in slopes if value is not None]
    return f"{max(known, key=abs):+.2f}" if known else "-"


def _show(report: Report) -> None:
    axis, steps = report.settings["axis"], report.settings["steps"]
    reports = {"muP": report, "control": report.control} if report.control else {"model": report}
    columns = [(name, shown, t) for name, shown in reports.items() for t in sorted({1, steps})]
    terminal.table(
        ["layers", *(f"{name}, t={t}" for name, _, t in columns)],
        (
            [kind, *(_steepest(r, kind, t) for _, r, t in columns)]
            for kind in report.frame["kind"].unique()
        ),
        f"Steepest slope of mean |activation| against {axis}",
    )
    if report.skipped:
        reasons = ", ".join(sorted(set(report.skipped.values())))
        terminal.say(
            f"note: Skipped {len(report.skipped)} outputs ({reasons}); see report.json.",
            style="dim",
        )
    if report.control:
        causes = ", ".join(finding.cause for finding in report.control.findings)
        terminal.say(f"Control: {report.control.verdict}" + (f" ({causes})" if causes else ""))
    terminal.show_verdict(report)


def run(args: Namespace) -> int:
    axis = "depth" if args.depths else "width"
    if len(args.depths or args.widths) == 1:
        raise MupkitError(f"A check needs two or more different {axis}s.")
    if args.depths and len(args.widths) > 1:
        raise MupkitError("--depths takes one width; check the widths in a run of their own.")
    config = load_settings(args, keep_rate=False)
    if args.depths and args.model:
        config = with_values(config, num_layers=args.depths[0])
    notes, steps = list(config.notes), args.steps or 4
    probe = load_probe(args, config, args.widths, steps, notes)
    widths = probe.widths[:1] if args.depths else probe.widths
    base = configured_base_width(config.training, notes) or widths[0]
    if not args.base_width and (base > widths[-1] or probe.subject.problem(base)):
        notes.append(f"The base width is shrunk from {base} to {widths[0]}.")
        base = widths[0]
    probe.subject.require([base])
    recipe = Recipe(probe.subject, config.training, base, min(args.depths, default=None))
    require_memory(probe.subject, widths[-1], max(args.depths, default=None))
    folder = output_folder(args)
    engine = choose_engine(args, config.training, notes, training=False)
    scheduler = _scheduler(args)

    def check(name: str, build: Callable[..., Any], advance: Callable[[str], None]) -> Report:
        return coord_check(
            build,
            widths,
            depths=args.depths or None,
            data=probe.data,
            loss=probe.loss,
            optimizer=probe.optimizer or recipe.optimizer,
            scheduler=scheduler,
            schedule_steps=args.schedule_steps,
            steps=steps,
            seeds=args.seeds,
            engine=engine,
            progress=lambda size, seed: advance(f"{name}, {axis} {size}, seed {seed}"),
        )

    def builder(*, mup: bool) -> Callable[..., Any]:
        return lambda width, depth=None: recipe.model(width, depth, mup=mup)

    runs = len(args.depths or widths) * args.seeds * (1 if probe.as_is else 2)
    with terminal.progress(runs) as advance:
        report = check("muP", probe.subject.at if probe.as_is else builder(mup=True), advance)
        stopped = report.settings["interrupted"]
        if not (probe.as_is or stopped):
            try:
                report.control = check("control", builder(mup=False), advance)
                stopped = report.control.settings["interrupted"]
            except KeyboardInterrupt:
                stopped = True
    if report.control and report.control.verdict == "pass":
        report.doubts.append(
            f"The control passed too, so this check tells nothing. Raise the largest {axis}."
        )
    report.notes[:0] = notes
    report.settings["model"] = probe.subject.name
    if not probe.as_is:
        report.settings |= {"base_width": base, "optimizer": recipe.optimizer_name, "lr": recipe.lr}
    if engine.rank == 0:
        _show(report)
        report.save(folder)
        terminal.say(f"Results: {folder}")
    # A launcher kills the other ranks as soon as one exits with a failure.
    status: int = engine.gather(INTERRUPTED if stopped else STATUS[report.verdict])[0]
    return status
