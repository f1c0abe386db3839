"""Rules that carry an optimizer's settings to another batch size and length. Imports no torch.

The literature disagrees on them, so none is a default. docs/reference/rules.md has them as a table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from mupkit.scaling.plan.rules import Scale
from mupkit.util.plain_data import Measured
from mupkit.util.stored import Data

Ratio = Literal["batch", "tokens"]
"""Tokens in a step, and tokens in the run, each over the proxy's."""


class Exponent(Data):
    """A setting's optimum goes as a ratio to this power, with the other ratio held."""

    value: float
    error: Measured
    """The standard error."""
    measured: tuple[float, float]
    """The least and the greatest ratio that was tried."""


Values = dict[str, float]
"""By name: lr, weight_decay, eps, beta1, beta2, and any other tuned setting."""
Exponents = Mapping[str, Mapping[Ratio, Exponent]]
RATIOS: tuple[Ratio, ...] = ("batch", "tokens")


@dataclass(frozen=True)
class BatchRule:
    title: str
    formula: str
    apply: Callable[[Values, Scale, Exponents], Values]
    """Returns the settings that the rule covers, at the target's batch and length."""
    needs_adam: bool = False


def _merged_steps(values: Values, q: float) -> Values:
    """Let one AdamW step stand for q steps of the proxy.

    The papers have 1 - beta times q, which leaves [0, 1) at a large q. beta^q is the same to first
    order, and keeps the number of the proxy's steps that each average remembers.
    """
    powers = {"lr": 0.5, "weight_decay": 0.5, "eps": -0.5}
    scaled = {name: values[name] * q**power for name, power in powers.items() if name in values}
    return scaled | {name: values[name] ** q for name in ("beta1", "beta2") if name in values}


def _fitted(values: Values, scale: Scale, exponents: Exponents) -> Values:
    scaled = {name: values[name] for name in exponents if name in values}
    for name in scaled:
        for ratio, exponent in exponents[name].items():
            scaled[name] *= getattr(scale, ratio) ** exponent.value
    return scaled


BATCH_RULES = {
    "none": BatchRule("no rule", "as tuned", lambda values, scale, exponents: {}),
    "sqrt": BatchRule(
        "the square-root rule",
        "q = batch: lr and decay x q^1/2, eps x q^-1/2, beta^q",
        lambda values, scale, exponents: _merged_steps(values, scale.batch),
        needs_adam=True,
    ),
    "completedp": BatchRule(
        "Complete(d)P",
        "the same with q = batch / tokens",
        lambda values, scale, exponents: _merged_steps(values, scale.batch / scale.tokens),
        needs_adam=True,
    ),
    "fitted": BatchRule("the fitted exponents", "batch^a x tokens^b, from the sweep", _fitted),
}
