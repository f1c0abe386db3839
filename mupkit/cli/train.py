"""`mupkit train`."""

from argparse import Namespace

from mupkit.cli import options, terminal
from mupkit.proxy.train import open_training
from mupkit.util.fields import not_used


def run(args: Namespace) -> int:
    config = options.run_config(args)
    notes = []
    if args.steps:
        if config.lr_decay_iters not in (None, args.steps):
            notes += not_used(["lr_decay_iters"], "--steps sets the schedule's length too")
        config = config.updated(train_iters=args.steps, lr_decay_iters=None)
    mup = args.parametrization == "mup" if args.parametrization else config.use_mup is not False
    if config.from_neox and config.use_mup is None and not args.parametrization:
        notes.append("use_mup is unset, and is true here; GPT-NeoX has false.")
    with open_training(config, args.width, mup, options.engine_options(args), args.out) as training:
        folder = training.folder
        terminal.notes(notes + training.notes)
        terminal.say(f"{training.trainer.describe()}; in {folder.path}")
        if folder.checkpoint:
            terminal.say(f"Resuming after step {folder.step}.")
        result = training.run(terminal.progress)
    if result.val_loss is None:
        kept = f"The checkpoint of step {folder.step} is kept." if folder.step else ""
        finding = f"Diverged at step {result.step}: the loss or the weights are not finite."
        terminal.say(f"{finding} Nothing is exported. {kept}".strip(), style="bold red")
        return 1
    terminal.say(f"Validation loss: {result.val_loss:.4f}", *result.exported)
    return 0
