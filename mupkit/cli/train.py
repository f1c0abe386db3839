"""`mupkit train`."""

from argparse import Namespace

from mupkit.cli import options, terminal
from mupkit.experiment.train import Training


def run(args: Namespace) -> int:
    config = options.run_config(args)
    if args.steps:
        config = config.updated(train_iters=args.steps, lr_decay_iters=None)
    mup = args.parametrization == "mup" if args.parametrization else config.use_mup is not False
    training = Training(config, args.width, mup, options.engine_options(args), args.out)
    terminal.notes(training.notes)
    terminal.say(f"{training.trainer.describe()}; in {training.folder.path}")
    if training.folder.checkpoint:
        terminal.say(f"Resuming after step {training.folder.checkpoint.step}.")
    result = training.run(terminal.progress)
    if result.val_loss is None:
        terminal.say(
            f"Diverged at step {result.step}; the last checkpoint is kept.", style="bold red"
        )
        return 1
    terminal.say(f"Validation loss: {result.val_loss:.4f}", *result.exported)
    return 0
