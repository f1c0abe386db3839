"""A sweep's trials as the runs that a fit takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.analysis import Analysis, analyse
from mupkit.tuning.fitting.runs import Runs
from mupkit.tuning.fitting.scales import Scale, is_continuous, natural_scale
from mupkit.tuning.trials import Settings, TrialResult, Value


def _scale(name: str, values: Sequence[Value]) -> Scale:
    """Return a setting's scale. Only floats may lie between the values: a count must be listed."""
    if not values:  # every trial failed
        return Scale(kind="log")
    if is_continuous(values):
        return natural_scale(name, values)
    return natural_scale(name, values, is_whole=True).model_copy(update={"listed": tuple(values)})


def fit_trials(
    results: Sequence[TrialResult],
    axis: str,
    space: Mapping[str, Sequence[Value]],
    defaults: Settings | None = None,
    argument: Callable[[str], str] = str,
) -> Analysis:
    """Fit the settings of `space` against the trials' width or depth."""
    held: dict[str, Any] = {k: v for k, v in (defaults or {}).items() if k not in space}
    held |= {name: values[0] for name, values in space.items() if len(values) == 1}
    decays = [v for name, v in held.items() if vocabulary.is_decay(name) and type(v) is float]
    runs = Runs(
        sizes={axis: [getattr(result, axis) for result in results]},
        settings={name: [result.settings[name] for result in results] for name in space},
        scales={name: _scale(name, values) for name, values in space.items()},
        losses=np.array([result.score for result in results]),
        seeds=[result.seed for result in results],
        held_decay=max(decays, default=None),
        argument=argument,
    )
    return analyse(runs)
