"""How a setting's optimum goes with the batch size and with the length of training."""

from collections.abc import Sequence

import numpy as np

from mupkit.tuning.batch_rules import Exponent, Ratio
from mupkit.tuning.curves import Curve, Measure, follow
from mupkit.tuning.design import Design
from mupkit.tuning.fitting.trends import fit_trend
from mupkit.tuning.trials import Settings, Size

LR_FACTOR = 2.0
_DECAY_FACTOR = 4.0  # its optimum is much flatter


def varied_sizes(design: Design) -> dict[Ratio, dict[Size, float]]:
    """Return the sizes to try, each with its ratio to the proxy.

    The batch varies at fixed tokens, and the tokens at a fixed batch.
    """
    grid = design.grid
    batch, steps = design.batch_size, design.steps
    base = grid.sizes[0]
    sizes: dict[Ratio, dict[Size, float]] = {"batch": {}, "tokens": {}}
    for other in sorted({*grid.vary_batch} - {batch}):
        assert batch and steps and other
        changes = {"batch_size": other, "steps": max(1, round(steps * batch / other))}
        sizes["batch"][base.model_copy(update=changes)] = other / batch
    for other in sorted({*grid.vary_steps} - {steps}):
        assert steps and other
        sizes["tokens"][base.model_copy(update={"steps": other})] = other / steps
    return {ratio: {base: 1.0} | others for ratio, others in sizes.items() if others}


def follow_sizes(design: Design, winner: Settings, measure: Measure) -> list[Curve]:
    """Return the learning rate's curves, and then the decay's at each size's best lr."""
    starts = {size: winner for sizes in varied_sizes(design).values() for size in sizes}
    lr, seeds = design.lr_name, design.grid.fresh_seeds
    if not (starts and lr):
        return []
    curves = follow(lr, LR_FACTOR, starts, seeds, measure)
    is_tuned = "weight_decay" in design.ranges or len(design.grid.space.get("weight_decay", ())) > 1
    if is_tuned and winner["weight_decay"]:
        starts = {c.size: winner | {lr: c.optimum.value} for c in curves if c.optimum}
        curves += follow("weight_decay", _DECAY_FACTOR, starts, seeds, measure)
    return curves


def _fit_exponent(ratios: Sequence[float], curves: Sequence[Curve]) -> Exponent | None:
    """Fit a power law to the optima of bracketed curves. None if their sizes are too close."""
    optima = [curve.valley.optima[curve.name] for curve in curves if curve.valley]
    trend = fit_trend(np.log2(ratios)[:, None], optima)
    if trend is None:
        return None
    measured = min(ratios), max(ratios)
    return Exponent(value=trend.exponents[0], error=trend.errors[0], measured=measured)


def fit_exponents(
    design: Design, curves: Sequence[Curve]
) -> tuple[dict[str, dict[Ratio, Exponent]], list[str]]:
    """Return the exponents by setting, and warnings."""
    exponents: dict[str, dict[Ratio, Exponent]] = {}
    warnings = []
    for name in dict.fromkeys(curve.name for curve in curves):
        for ratio, sizes in varied_sizes(design).items():
            tried = [curve for curve in curves if curve.name == name and curve.size in sizes]
            usable = [curve for curve in tried if curve.is_bracketed]
            if len(usable) > 1:
                ratios = [sizes[curve.size] for curve in usable]
                if exponent := _fit_exponent(ratios, usable):
                    exponents.setdefault(name, {})[ratio] = exponent
                else:
                    warnings.append(f"{name} has no exponent in {ratio}: the sizes are too close.")
            if len(usable) < len(tried):
                lost = ", ".join(f"{sizes[c.size]:g}" for c in tried if not c.is_bracketed)
                outcome = "leaves that out" if len(usable) > 1 else "is not fitted"
                warnings.append(
                    f"{name} has no clear optimum at {lost} times the {ratio}, so its "
                    f"exponent {outcome}."
                )
    return exponents, warnings
