"""The graph that a tape holds: values, the operators between them, and module calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from mupkit.util.compat import operator_name

# Operator -> positions of the two factors.
MATMULS = {
    "mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "dot": (0, 1), "_grouped_mm": (0, 1),
    "grouped_mm_fallback": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addmv": (1, 2),
    "convolution": (0, 1),
}  # fmt: skip
LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_POINTWISE = {"mul", "div", "add", "sub", "masked_fill", "where"}
INDEXING = {"index", "index_select"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(eq=False)
class Value:
    """One state of one tensor: an in-place operator makes a new value."""

    tensor: Tensor
    producer: Op | None = None
    weight: str | None = None
    """The parameter that this is, or is computed from without any data."""
    active: bool = False
    """Whether this is an activation: data has met a parameter upstream."""
    consumers: list[Op] = field(default_factory=list)
    returned_by: list[Call] = field(default_factory=list)
    """Module calls that returned it, innermost first."""


@dataclass(eq=False)
class Call:
    """One call of one module."""

    name: str
    module: nn.Module
    parent: Call | None
    first_input: Value | None
    start: int
    end: int = -1
    returned: dict[str, Value] = field(default_factory=dict)
    """By path in its output, as its own hooks leave that."""


@dataclass(eq=False)
class Op:
    """One operator, with the values of its tensor arguments."""

    index: int
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    call: Call
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return operator_name(self.function)

    def arg(self, position: int) -> Value | None:
        """Return the value at an argument position, if that is a tensor."""
        wanted = self.args[position] if position < len(self.args) else None
        return next((value for value in self.inputs if value.tensor is wanted), None)


def _weight_computed_by(op: Op, result: list[Tensor]) -> str | None:
    """Return the parameter that an operator merely reshapes, casts or rescales."""
    weights = [value for value in op.inputs if value.weight]
    if not (weights and result) or op.name in LOOKUPS:
        return None
    main = max(weights, key=lambda value: value.tensor.numel())
    if op.name in INDEXING:
        # Indexing a stack of experts picks weights; indexing a table looks rows up.
        picks = main is op.arg(0) and (main.tensor.ndim > 2 or main.tensor.ndim == 1)
        return main.weight if picks else None
    others = [value for value in op.inputs if not value.weight]
    if others and op.name not in _POINTWISE:
        return None
    # Data would give the result a batch dimension, or be an activation already.
    same_size = not others or result[0].numel() <= main.tensor.numel()
    return main.weight if same_size and not any(value.active for value in others) else None


def mark_outputs(op: Op) -> None:
    """Mark an operator's outputs as weights or activations, going by its inputs."""
    weight = _weight_computed_by(op, [value.tensor for value in op.outputs])
    active = weight is None and any(value.active or value.weight for value in op.inputs)
    for value in op.outputs:
        value.weight, value.active = weight, active


def connect(op: Op) -> None:
    """Tell an operator's inputs of it, and mark its outputs as weights or activations."""
    mark_outputs(op)
    for value in op.inputs:
        value.consumers.append(op)
