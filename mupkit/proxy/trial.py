"""Train one trial of the command's sweep."""

import math
from dataclasses import replace

from mupkit.engines.local import Engine
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.train import Trainer
from mupkit.proxy.train_inputs import TrainingData
from mupkit.proxy.trial_settings import with_settings
from mupkit.tuning.sweep_runner import Measurement, Report
from mupkit.tuning.trials import Trial

_REPORTS = 10


def as_trained(recipe: Recipe, engine: Engine, trial: Trial) -> Trial:
    """Where muP changes nothing, the control's trial is muP's own."""
    if trial.parametrization != "mup":
        with engine.planning():
            if with_settings(recipe, trial.settings).is_plain_at(trial.width, trial.depth):
                return trial.model_copy(update={"parametrization": "mup"})
    return trial


def train_trial(
    recipe: Recipe, data: TrainingData, engine: Engine, trial: Trial, report: Report
) -> Measurement:
    """It reports the mean training loss of each tenth. Validation is the same at any batch size."""
    total = trial.steps or recipe.config.train_iters
    recipe = replace(recipe, config=recipe.config.updated(train_iters=total))
    batches = replace(data.batches, rows=trial.batch_size or data.batches.rows)
    trainer = Trainer(
        with_settings(recipe, trial.settings),
        replace(data, batches=batches),
        engine,
        trial.width,
        trial.depth,
        trial.parametrization == "mup",
        trial.seed,
    )
    interval, steps, going = max(1, total // _REPORTS), 0, True
    with trainer.started() as session:
        losses = []
        while going and steps < total:
            losses.append(trainer.step(session, steps).loss)
            steps += 1
            going = math.isfinite(losses[-1]) or session.skipped
            if going and steps % interval == 0 and steps < total:
                going = report(steps, sum(losses[-interval:]) / interval)
        finished = going and trainer.weights_are_finite(session)
        loss = trainer.validate(session) if finished else math.nan
        weights = sum(parameter.numel() for parameter in session.model.parameters())
    return Measurement(loss, flops=6.0 * weights * batches.rows * batches.length * steps)
