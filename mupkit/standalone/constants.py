"""Keep a run's multipliers in its optimizer's groups, so that a resume can be held to them."""

from __future__ import annotations

from typing import Any, Iterable

from mupkit.errors import MupkitError

_STAMP = "mup_constants"


def multipliers_text(constants: dict[str, float]) -> str:
    """Return the constants that steps depend on, as flags. It is empty if all are 1."""
    chosen = sorted((n, value) for n, value in constants.items() if value != 1 and "mult" in n)
    return " ".join(f"--{name.replace('_', '-')}={value:g}" for name, value in chosen)


def stamp_groups(groups: Iterable[dict[str, Any]], multipliers: str) -> bool:
    """Write the multipliers into the groups, and return whether these had them already.

    Raise if a checkpoint has left others there. With none set, the groups stay the script's own.
    """
    was_stamped = False
    for group in groups:
        stored = group.get(_STAMP, multipliers)
        if stored != multipliers:
            raise MupkitError(
                f"This checkpoint was trained with {stored}, and this run has "
                f"{multipliers or 'none of these'}. They are folded into its weights, so give the "
                "same ones."
            )
        was_stamped |= _STAMP in group
        if multipliers:
            group[_STAMP] = multipliers
    return was_stamped
