"""What a sweep hands to a bigger run: the settings, and the size at which they were found."""

from typing import Any, Literal

from mupkit.util.stored import Data, Measured, Versioned

Ratio = Literal["batch", "tokens"]
"""Tokens in a step, and tokens in the run, each over the proxy's."""


class Exponent(Data):
    """A setting's optimum goes as a ratio to this power, with the other ratio held."""

    value: float
    error: Measured
    """The standard error."""
    measured: tuple[float, float]
    """The least and the greatest ratio that was tried."""


class Tuned(Versioned):
    FORMAT = "tuned"

    settings: dict[str, Any]
    """The values at the base size. The command names them as `parametrize` and optimizers do."""
    intervals: dict[str, tuple[float, float]] = {}
    """The interval of each number that was tuned."""
    base_width: int
    base_depth: int | None = None
    """The proxy's depth, if it is known."""
    batch_size: int | None = None
    seq_length: int | None = None
    steps: int | None = None
    exponents: dict[str, dict[Ratio, Exponent]] = {}
    """By setting, for the ratios that the sweep varied."""
    proxy: dict[str, Any] = {}
    """The command's trials, under a config's keys. Empty for a sweep of the user's function."""
    warnings: list[str] = []
