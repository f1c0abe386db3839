"""Follow a setting that drifted in the sweep to the target's size."""

from typing import NamedTuple

from mupkit.tuning.fitting.runs import as_text
from mupkit.tuning.tuned import Tuned


class Followed(NamedTuple):
    tuned: Tuned
    """With the forecast in place of each setting that drifts."""
    warnings: list[str]


def follow_drifts(
    tuned: Tuned, width: int, depth: int | None, *, as_tuned: bool = False
) -> Followed:
    """Return the settings for a target's size, with a warning on each that may not hold there."""
    settings, warnings = dict(tuned.settings), []
    for name, trend in tuned.trends.items():
        value, verdict = tuned.settings[name], tuned.verdicts[name]
        found = trend.carry(value, width, depth)
        if found is None or verdict == "transfers":
            continue
        where, best, (low, high) = found
        forecast = f"{as_text(best)} ({as_text(low)} to {as_text(high)})"
        kept = f"The tuned {as_text(value)} is kept"
        if verdict == "inconclusive":
            warnings.append(
                f"{name} is not shown to transfer. {kept}; the forecast for {where} is {forecast}."
            )
        elif trend.is_like_sp and not tuned.proxy:
            warnings.append(
                f"{name} drifts as under SP, so the trials were probably not in muP. {kept}, since "
                "the target's muP removes that drift. Check the trials' code, and sweep again."
            )
        elif as_tuned:
            warnings.append(
                f"{name} drifts. {kept}, as asked; the forecast for {where} is {forecast}."
            )
        else:
            settings[name] = best
            warnings.append(
                f"{name} drifts, so it is the forecast for {where}, {forecast}, and not the tuned "
                f"{as_text(value)}."
            )
    unknown = [
        name for name, v in tuned.verdicts.items() if v != "transfers" and name not in tuned.trends
    ]
    if unknown:
        warnings.append(
            f"The sweep does not show that {' and '.join(unknown)} would transfer, and allows no "
            "forecast. What was tuned is kept."
        )
    return Followed(tuned.model_copy(update={"settings": settings}), warnings)
