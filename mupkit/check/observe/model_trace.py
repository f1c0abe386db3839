"""Trace a model that mupkit runs itself, and read its structure."""

from contextlib import suppress
from typing import Any

from torch import OutOfMemoryError, nn

from mupkit.check.observe.structure import describe_tape, untraced
from mupkit.check.records import Structure
from mupkit.engines.batches import Loss, first_rows, place
from mupkit.trace.tape import Tape, UntraceableError, record
from mupkit.util.sharding_compat import gathered

_TRACED_ENTRIES = 64


def _trace(model: nn.Module, batch: Any, loss: Loss) -> tuple[Tape, Any]:
    """Return a tape and its loss. A tape holds every activation, so a few rows are tried first."""
    result: list[Any] = []
    if (rows := first_rows(batch, _TRACED_ENTRIES)) is not None:
        with suppress(Exception):  # the loss may need the whole batch; a real fault will recur
            tape = record(model, lambda: result.append(loss(model, rows)))
            # More rows may reach more experts.
            if {v.weight for op in tape.ops for v in op.inputs} >= tape.parameters.keys():
                return tape, result[-1]
            tape.release()
    try:
        tape = record(model, lambda: result.append(loss(model, batch)))
    except Exception:  # some losses exist in training mode only, or take gradients themselves
        tape = record(model, lambda: result.append(loss(model.train(), batch)), grad=True)
    return tape, result[-1]


def read_structure(model: nn.Module, batch: Any, loss: Loss, *, by_depth: bool) -> Structure:
    """Trace a model on a batch, and read it from the tape."""
    with gathered(model.parameters()):
        try:
            tape, result = _trace(model, place(batch, next(model.parameters()).device), loss)
        except (MemoryError, OutOfMemoryError, UntraceableError):
            raise
        except Exception as error:  # if training meets it too, it is raised there
            return untraced(dict(model.named_parameters()), error)
        structure = describe_tape(tape, result, by_depth=by_depth)
    tape.release()
    return structure
