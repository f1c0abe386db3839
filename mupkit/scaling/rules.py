"""The scaling rules, as exponents: Table 8 of Tensor Programs V, CompleteP, and Muon."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Role = Literal["embedding", "input", "vector", "hidden", "readout", "router", "fixed"]
Family = Literal["adam", "sgd", "muon"]


class Power(NamedTuple):
    """The factor m_in^fan_in * m_out^fan_out, where m is a dimension over its base size."""

    fan_in: float = 0.0
    fan_out: float = 0.0

    def at(self, m_in: float, m_out: float) -> float:
        return float(m_in**self.fan_in * m_out**self.fan_out)


_ONE = Power()


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Factors on the base model's own values. Weight decay takes the rate's inverse."""

    std: Power = _ONE
    forward: Power = _ONE
    adam: Power = _ONE
    eps: Power = _ONE
    sgd: Power = _ONE
    muon: Power = _ONE
    """Before the optimizer's own shape adjustment is divided out."""


_VECTOR = Rule(eps=Power(0, -1), sgd=Power(0, 1))
_HIDDEN = Rule(
    std=Power(-0.5, 0),
    adam=Power(-1, 0),
    eps=Power(0, -1),
    sgd=Power(-1, 1),
    muon=Power(-0.5, 0.5),
)
_READOUT = Rule(forward=Power(-1, 0), eps=Power(-1, 0), sgd=Power(1, 0))

RULES: dict[Role, Rule] = {
    "embedding": _VECTOR,
    "input": _VECTOR,
    "vector": _VECTOR,
    "hidden": _HIDDEN,
    "readout": _READOUT,
    "router": _READOUT,
    "fixed": Rule(),
}

# Exponents of depth / base depth, as (constant, multiple of alpha). "branch" multiplies each
# residual branch; the others apply to tensors inside blocks.
DEPTH_RULES: dict[str, tuple[float, float]] = {
    "branch": (0, -1),
    "adam": (-1, 1),
    "eps": (0, -1),
    "sgd": (-1, 2),
    "muon": (-1, 1),
}


def depth_factor(quantity: str, m_depth: float, alpha: float) -> float:
    constant, slope = DEPTH_RULES[quantity]
    return float(m_depth ** (constant + slope * alpha))


def attention_scale(base_scale: float, base_head_size: int, head_size: int) -> float:
    """1/d attention, anchored at the base model's own scale."""
    return base_scale * base_head_size / head_size


def decay_factor(rate_factor: float, exponent: float) -> float:
    """With exponent 1, rate times decay is the same at every width."""
    return float(rate_factor**-exponent)


def muon_adjustment(name: str | None, shape: tuple[int, ...]) -> float:
    """What `torch.optim.Muon` multiplies its rate by, for its `adjust_lr_fn` of this name."""
    rows, columns = shape
    if name == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
