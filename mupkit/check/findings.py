"""What a check can find."""

from dataclasses import dataclass
from typing import Literal

# Root causes come first: each can produce the symptoms of those after it.
Cause = Literal[
    "stale-graph",
    "gradient",
    "not-learning",
    "multiplier",
    "init",
    "scheduler",
    "attention-scale",
    "weight-decay",
    "epsilon",
    "learning-rate",
    "clipping",
    "precision",
    "non-finite",
]
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """One fault, as listed in `Report.findings`.

    Args:
        cause: The kind of fault; docs/reference/reports.md lists them.
        modules: Where it is.
        symptom: What was measured.
        mend: How to fix it.
        tensors: The parameters concerned.
        measured: The exponent of the width or the depth that was found, if there is one.
        expected: The exponent that muP asks for.
        corrections: Where the fix is a power of the size over the base size: each parameter or
            module, with the exponent of the factor to multiply its setting by.

    Example:
        >>> finding = Finding("init", ("head",), "its std grows.", "Keep it fixed.")
        >>> finding.message
        'init: its std grows. Keep it fixed.'
    """

    cause: Cause
    modules: tuple[str, ...]
    symptom: str
    mend: str
    tensors: tuple[str, ...] = ()
    measured: float | None = None
    expected: float | None = None
    corrections: tuple[tuple[str, float], ...] = ()

    @property
    def message(self) -> str:
        """The cause, the symptom and the fix, on one line."""
        return f"{self.cause}: {self.symptom} {self.mend}"

    def __str__(self) -> str:
        return self.message
