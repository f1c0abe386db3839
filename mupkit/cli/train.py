"""`mupkit train`."""

import math
from argparse import Namespace

from mupkit.cli import terminal
from mupkit.cli.engine import choose_engine
from mupkit.cli.settings import deepspeed_file, load_settings, output_folder, with_values
from mupkit.cli.training import load_material
from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.job.recipe import Recipe, configured_base_width, default_base_width, require_memory
from mupkit.transfer.checkpoints import RunFolder
from mupkit.transfer.finish import export_run
from mupkit.transfer.train import TrainingRun


def run(args: Namespace) -> int:
    config = load_settings(args)
    if args.steps:
        config = with_values(config, train_iters=args.steps, lr_decay_iters=None)
    if "scheduler" in deepspeed_file(args):
        raise MupkitError("train takes its scheduler from --config, not from DeepSpeed's file.")
    material = load_material(config, args.width, share_batch=True)
    settings, subject, notes = (
        material.config.training,
        material.subject,
        [*config.notes, *material.subject.notes],
    )
    width = args.width or subject.width
    if width is None:
        raise MupkitError(f"Give {subject.name} a width with --width.")
    mup = args.parametrization == "mup" if args.parametrization else settings.use_mup is not False
    base = (mup and configured_base_width(settings, None)) or default_base_width(subject, width)
    subject.require([width, base])
    require_memory(subject, width, None, shards=world.size())
    recipe = Recipe(subject, settings, base, settings.mup_base_depth if mup else None)
    engine = choose_engine(args, settings, notes, training=True)
    identity = material.identity() | {
        "width": width,
        "depth": subject.depth,
        "base_width": base,
        "mup": mup,
        "engine": engine.describe(),
    }
    folder = RunFolder(output_folder(args, identity), identity)
    folder.manifest()
    job = TrainingRun(
        recipe=recipe,
        width=width,
        depth=None,
        mup=mup,
        seed=settings.seed,
        batches=material.batches,
        validation=material.validation,
        engine=engine,
    )
    kind = f"muP from base width {base}" if mup else "SP"
    terminal.say(*(f"note: {note}" for note in notes), style="dim")
    terminal.say(f"{subject.name}, width {width}, {kind}; {engine.describe()}; in {folder.path}")

    total = settings.train_iters
    with job.started() as session:
        first, metrics = folder.resume(session), None
        terminal.say(*[f"Resuming after step {first}."] * bool(first))
        with terminal.progress(total, first) as advance:
            for step in range(first + 1, total + 1):
                metrics = job.step(session, step - 1)
                if step % settings.eval_interval == 0 or step == total:
                    metrics["val_loss"] = job.validate(session)
                if engine.rank == 0:
                    folder.log(metrics)
                if not (math.isfinite(metrics["loss"]) or session.skipped):
                    terminal.say(
                        f"Diverged at step {step}; the last checkpoint is kept.", style="bold red"
                    )
                    return 1
                if step % settings.checkpoint_factor == 0 or step == total:
                    folder.save(session, step)
                advance(f"loss {metrics['loss']:.3f}")
        loss = metrics["val_loss"] if metrics else job.validate(session)
        terminal.say(f"Validation loss: {loss:.4f}")
        terminal.say(*export_run(session, folder.path))
    engine.gather(None)
    return 0
