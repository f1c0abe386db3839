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
    "non-finite",
]
Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    """One fault. `measured` and `expected` are exponents of the width, or of the depth."""

    cause: Cause
    modules: tuple[str, ...]
    symptom: str
    mend: str
    tensors: tuple[str, ...] = ()
    measured: float | None = None
    expected: float | None = None

    @property
    def message(self) -> str:
        return f"{self.cause}: {self.symptom} {self.mend}"

    def __str__(self) -> str:
        return self.message
