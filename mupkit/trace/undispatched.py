"""Keep a tape's graph whole across kernels that bypass the dispatcher, as Triton's do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from mupkit.trace.graph import ALLOCATIONS, Op, Value
from mupkit.util.compat import is_in_place


@dataclass(frozen=True)
class Kernel:
    """Stands on a tape where the operator would."""

    rerun: Callable[..., Any] | None = None
    """None unless an `autograd.Function` showed how the kernel is called."""
    namespace = "unseen"

    def name(self) -> str:
        return "unseen_kernel"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self.rerun
        return self.rerun(*args, **kwargs)


def is_unseen(op: Op) -> bool:
    return isinstance(op.function, Kernel)


def cannot_rerun(op: Op) -> bool:
    return is_unseen(op) and op.function.rerun is None


def _ancestry(values: Iterable[Value], since: int) -> set[Value]:
    """Return the values, and those that operators from index `since` on have made them from."""
    reached, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            op = value.producer
            # Sharding assembles a parameter in memory that looks unwritten.
            if op and op.index >= since and not isinstance(value.tensor, nn.Parameter):
                pending += op.inputs
    return reached


def cut_off(results: list[Value], arguments: list[Value], since: int) -> list[int]:
    """Return the positions of the results that no seen operator has made from any argument."""
    return [
        position
        for position, value in enumerate(results)
        if value.tensor.is_floating_point()
        and value.tensor.numel()
        and _ancestry([value], since).isdisjoint(arguments)
    ]


def is_allocation(op: Op) -> bool:
    return op.name in ALLOCATIONS


def _is_view(op: Op) -> bool:
    return bool(getattr(op.function, "is_view", False))


def _results(op: Op) -> list[Value]:
    """Return the outputs, less the statistics that a norm or attention keeps for its backward."""
    return op.outputs if _is_view(op) or op.function.namespace != "aten" else op.outputs[:1]


def _is_read_unwritten(blank: Value, needed: set[Value]) -> bool:
    """Whether a new tensor's content is used, though nothing wrote to it or to a view of it."""
    pending, is_read = [blank], False
    while pending:
        value = pending.pop()
        is_read |= value in needed and not value.consumers  # the module returns it
        for op in value.consumers:
            if is_in_place(op.function) and op.arg(0) is value:
                return False
            if any(value.tensor is result.tensor for result in op.outputs):  # `out=`
                return False
            if _is_view(op) or op.name == "_to_copy":  # autocast casts a scratch tensor too
                pending += op.outputs
            elif op.kwargs.get("beta") != 0 or op.arg(0) is not value:
                is_read |= not needed.isdisjoint(op.outputs)
    return is_read


def join(ops: list[Op], given: list[Value], returned: list[Value]) -> bool:
    """Turn the allocations among one module's operators into the kernels that filled them.

    A kernel is taken to have read the loose ends before it: what the module was given or has
    computed, and leads to none of its results. Returns whether there was any such kernel.
    """
    start = ops[0].index
    found = False
    needed = _ancestry(returned, start)
    for position, op in enumerate(ops):
        if not is_allocation(op) or (blank := op.outputs[0]) not in needed:
            continue
        has_content = blank.tensor.is_floating_point() and blank.tensor.numel()
        if not (has_content and _is_read_unwritten(blank, needed)):
            continue
        earlier = [*given, *(value for before in ops[:position] for value in _results(before))]
        loose = [
            value
            for value in dict.fromkeys(earlier)
            if value not in needed
            and not any(start <= reader.index < op.index for reader in value.consumers)
        ]
        if loose:
            op.function = Kernel()
            op.args, op.kwargs = (), {}
            op.inputs = loose
            for value in loose:
                value.consumers.append(op)
            needed = _ancestry(returned, start)
            found = True
    return found


def may_attend(op: Op) -> bool:
    """Whether a kernel's tensors leave room for attention, going by their shapes.

    A norm, a rotation or a gated activation returns the shapes of its one or two inputs, or half
    of a packed one. A linear layer takes a matrix of weights, and a loss returns no matrix.
    """
    inputs = [v.tensor for v in op.inputs if v.active and v.tensor.is_floating_point()]
    results = [value.tensor for value in op.outputs if value.tensor.ndim > 1]
    if not (inputs and results):
        return False
    if len(inputs) > 2:
        return True
    if any(value.weight and value.tensor.ndim > 1 for value in op.inputs):
        return False
    if len(inputs) == 1:
        return not any(inputs[0].numel() in (r.numel(), 2 * r.numel()) for r in results)
    return not {tensor.shape for tensor in inputs} <= {result.shape for result in results}
