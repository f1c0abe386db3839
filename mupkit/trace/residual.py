"""Find the branches that are added to a residual stream."""

from mupkit.trace.flow import lineage, origin, upstream
from mupkit.trace.tape import Op, Tape, Value
from mupkit.trace.uses import Use


def _is_partial_sum(value: Value) -> bool:
    """A sum that nothing reads but the next addition, unlike the stream itself."""
    op = origin(value).producer
    unshared = all(len(link.consumers) == 1 for link in lineage(value))
    return bool(op and op.name == "add" and unshared and all(v.active for v in op.inputs))


def _terms(op: Op) -> list[Value]:
    """The terms of `a + b + c`, however it is bracketed."""
    terms: list[Value] = []
    for value in op.inputs:
        inner = origin(value).producer
        terms += _terms(inner) if inner and _is_partial_sum(value) else [value]
    return terms


def find_branches(tape: Tape, uses: list[Use]) -> list[Value]:
    """Each term of a sum that was computed, through some layer, from another of its terms."""
    layers = {use.op for use in uses if use.kind == "matmul"}
    branches: dict[Value, None] = {}
    for op in tape.ops:
        terms = [term for term in _terms(op) if term.active] if op.name == "add" else []
        for stream in terms if len(terms) > 1 else ():
            start = origin(stream).producer
            for term in terms:
                path = upstream(term, start.index) if start and term is not stream else set()
                if start in path and (path - {start}) & layers:
                    branches[term] = None
    return list(branches)
