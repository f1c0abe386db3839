"""What the user asks of `parametrize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mupkit.errors import MupkitError
from mupkit.scaling.plan.rules import Role


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `parametrize`, which documents them."""

    width: int
    base_width: int
    depth: int | None
    base_depth: int | None
    depth_alpha: float
    init_scale: float
    embedding_mult: float
    attention_mult: float
    output_mult: float
    zero_readout: bool
    zero_query: bool
    multipliers: Mapping[str, float]
    roles: Mapping[str, Role]
    branches: Sequence[str]
    keep_attention: Sequence[str]
    example: Any = field(compare=False)
    fold: bool
    embedding_lr_exponent: float

    def __post_init__(self) -> None:
        if (self.depth is None) != (self.base_depth is None):
            raise MupkitError("Give depth and base_depth together.")
        sizes = {"width": self.width, "base_width": self.base_width}
        if self.depth is not None:
            sizes |= {"depth": self.depth, "base_depth": self.base_depth or 0}
        for key, size in sizes.items():
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise MupkitError(f"{key} must be a positive integer, not {size!r}.")
        keys = ("init_scale", "embedding_mult", "attention_mult", "output_mult")
        constants = {key: getattr(self, key) for key in keys} | {**self.multipliers}
        for key, value in constants.items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise MupkitError(f"{key} must be a positive number, not {value!r}.")
        exponent = self.embedding_lr_exponent
        if not (isinstance(exponent, int | float) and -1 <= exponent <= 0):
            raise MupkitError(f"embedding_lr_exponent must lie in [-1, 0], not {exponent!r}.")
        if not 0.5 <= self.depth_alpha <= 1:
            raise MupkitError(f"depth_alpha must lie in [0.5, 1], not {self.depth_alpha!r}.")

    @property
    def key(self) -> str:
        """All but the example, as text: the caller may later change a dict that it passed."""
        return repr(replace(self, example=None))

    @property
    def m_depth(self) -> float:
        return self.depth / self.base_depth if self.depth and self.base_depth else 1.0

    def width_rule_alone(self) -> Self:
        """Return the same request without tuned constants, zeros, the depth rule or folding."""
        return replace(
            self,
            base_depth=self.depth,
            init_scale=1.0,
            embedding_mult=1.0,
            attention_mult=1.0,
            output_mult=1.0,
            zero_readout=False,
            zero_query=False,
            multipliers={},
            fold=False,
        )
