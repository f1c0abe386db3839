"""What the shape of a drift points to."""

from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.runs import as_text
from mupkit.tuning.fitting.verdicts import Judgement

_SP = -1.3, -0.7
"""The exponents in width that count as near -1."""


def is_like_sp(name: str, size: str, exponent: float) -> bool:
    is_rate_in_width = vocabulary.is_learning_rate(name) and vocabulary.is_width(size)
    return is_rate_in_width and _SP[0] < exponent < _SP[1]


def _along(analysis: Analysis, judged: Judgement, axis: int) -> list[str]:
    """Return what a drift along one size points to."""
    assert judged.trend
    runs, name, size = analysis.runs, judged.name, analysis.axes.free[axis]
    exponent, is_rate = judged.trend.exponents[axis], vocabulary.is_learning_rate(name)
    if vocabulary.is_length(size):
        return [
            f"muP does not hold {name} in place as the batch or the length of training changes, "
            f"so its drift with {size} is no sign of a fault."
        ]
    if judged.levels_off_at:
        where = runs.describe(judged.levels_off_at.size)
        small = "narrow" if vocabulary.is_width(size) else "small"
        return [
            f"The drift of {name} levels off, which points to a base that is too {small}. Tune "
            f"at {where} or above."
        ]
    if is_like_sp(name, size, exponent):
        return [
            f"An exponent near -1 is SP's: the hidden weights' {name} is probably not divided by "
            "the width. Run `mupkit check` on the training command."
        ]
    if vocabulary.is_decay(name) and exponent > 0:
        return [
            f"If the hidden weights' rate falls with {size} and their decay does not rise to "
            f"match, the best {name} grows. `mupkit check` shows whether rate x decay is held."
        ]
    if is_rate and runs.held_decay:
        return [
            f"Weight decay was {as_text(runs.held_decay)} in every run, and its best value can "
            f"move with {size} and take {name} along. These runs cannot show that; sweep the two "
            "together."
        ]
    return []


def find_causes(analysis: Analysis) -> list[str]:
    causes = []
    for judged in analysis.judgements.values():
        for axis, verdict in enumerate(judged.by_size):
            if verdict == "drifts":
                causes += _along(analysis, judged, axis)
    if analysis.verdict == "drifts" and analysis.is_unrepeated:
        causes.append(
            "Each point has a single seed. The intervals allow for the noise between points, but "
            "not for a seed that favours one side of a valley. A second seed would show that."
        )
    return causes
