"""`mupkit doctor`."""

from argparse import Namespace

from mupkit.check.doctor import doctor
from mupkit.cli import terminal
from mupkit.cli.main import STATUS
from mupkit.cli.probe import load_probe
from mupkit.cli.settings import load_settings
from mupkit.job.recipe import Recipe, require_memory


def run(args: Namespace) -> int:
    config = load_settings(args, keep_rate=False)
    notes = list(config.notes)
    args.batch_size = args.batch_size or 4
    probe = load_probe(args, config, [args.width] if args.width else [], 1, notes)
    width = probe.widths[0]
    require_memory(probe.subject, width, None)
    recipe = Recipe(probe.subject, config.training, args.base_width or width)
    patched = bool(args.base_width) and not probe.as_is
    report = doctor(
        lambda width: recipe.model(width, None, mup=patched),
        width,
        data=probe.data,
        loss=probe.loss,
        optimizer=probe.optimizer
        or (recipe.optimizer if args.optimizer or args.lr or patched else None),
        steps=args.steps or 400,
    )
    report.notes[:0] = notes
    terminal.show_verdict(report)
    if args.out:
        report.save(args.out)
    return STATUS[report.verdict]
