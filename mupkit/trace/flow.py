"""Walks over a tape: through reshapes and constant factors, upstream and downstream."""

from collections.abc import Callable, Iterable, Iterator

from mupkit.trace.graph import Op, Value

# Operators that rearrange, select or average entries, and so keep their scale.
_MOVES = {
    "view", "_unsafe_view", "reshape", "t", "transpose", "permute", "expand", "clone", "alias",
    "detach", "_to_copy", "slice", "select", "split", "split_with_sizes", "unbind", "squeeze",
    "unsqueeze", "index", "index_select", "repeat", "as_strided", "mean", "native_dropout",
    "_adaptive_avg_pool2d", "unsafe_split",
}  # fmt: skip


def scalar(op: Op, position: int) -> float | None:
    """Return the argument at a position, if it is one constant or a vector filled with one."""
    argument, value = op.args[position], op.arg(position)
    if value is None:
        return float(argument) if isinstance(argument, int | float) else None
    if value.active or value.weight or (argument.ndim > 1 and argument.numel() > 1):
        return None
    numbers = set(argument.flatten().tolist())
    return float(numbers.pop()) if len(numbers) == 1 and not argument.is_complex() else None


def passage(op: Op | None) -> tuple[Value, float] | None:
    """Return the tensor and the factor, if an operator only moves or rescales one tensor."""
    if op is None or not op.inputs:
        return None
    first = op.arg(0)
    if op.name in _MOVES and first:
        return first, 1.0
    if op.name in ("mul", "div"):
        if first and (factor := scalar(op, 1)):
            return first, factor if op.name == "mul" else 1 / factor
        if op.name == "mul" and (second := op.arg(1)) and (factor := scalar(op, 0)):
            return second, factor
    return None


def lineage(value: Value) -> Iterator[Value]:
    """Yield the value, then each one that it is merely a moved or rescaled copy of."""
    yield value
    while step := passage(value.producer):
        value = step[0]
        yield value


def origin(value: Value) -> Value:
    """Return the first value of which this one is merely a moved or rescaled copy."""
    return list(lineage(value))[-1]


def factor_of(ops: Iterable[Op | None]) -> float:
    """Return the product of the constant factors among some operators."""
    factor = 1.0
    for op in ops:
        if step := passage(op):
            factor *= step[1]
    return factor


def upstream(value: Value, since: int = 0, stop: Callable[[Op], bool] | None = None) -> set[Op]:
    """Return the operators from index `since` on that a value depends on; `stop` ends a path."""
    reached: set[Op] = set()
    pending = [value]
    while pending:
        op = pending.pop().producer
        if op is not None and op.index >= since and op not in reached:
            reached.add(op)
            if not (stop and stop(op)):
                pending += op.inputs
    return reached


def downstream(value: Value, stop: Callable[[Op], bool]) -> set[Op]:
    """Return the operators that depend on a value; `stop` ends a path."""
    reached: set[Op] = set()
    pending = [value]
    while pending:
        for op in pending.pop().consumers:
            if op not in reached:
                reached.add(op)
                if not stop(op):
                    pending += op.outputs
    return reached
