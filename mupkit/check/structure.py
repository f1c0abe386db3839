"""Read one built model: its tensors, the constants around them, and its attention."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.compat import gathered
from mupkit.engines.batches import Loss, first_rows, place
from mupkit.trace.attention import Attention, find_attention, is_fused_attention, other_matmuls
from mupkit.trace.flow import factor_of, lineage
from mupkit.trace.residual import find_branches
from mupkit.trace.tape import Op, Tape, record
from mupkit.trace.uses import Kind, Use, find_uses, last_layers

_SAMPLE = 1 << 18
_TRACED_ENTRIES = 64


@dataclass(frozen=True)
class UseReading:
    kind: Kind
    module: str
    fan_in: int
    multiplier: float
    direct: bool
    last: bool
    """No product with a growing weight comes after it."""


@dataclass(frozen=True)
class TensorReading:
    size: int
    dimensions: int
    rms: float
    trainable: bool
    uses: tuple[UseReading, ...]
    scores_only: bool
    """It reaches the loss through attention's queries and keys alone."""


@dataclass(frozen=True)
class AttentionReading:
    module: str
    head_size: int
    scale: float
    """0 if it could not be read."""
    projections: tuple[str, ...]
    """The weights that the logits are proportional to."""
    normalizer: str


@dataclass
class Structure:
    """Tensors are in the order of their first use."""

    tensors: dict[str, TensorReading]
    attention: dict[str, AttentionReading]
    products: dict[str, list[int]]
    """By module, the lengths that other products of activations sum over."""
    branches: dict[str, float]
    """By module, the constant on a residual branch."""


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced entries. An odd stride walks through every column."""
    flat = tensor.detach().reshape(-1)
    stride = flat.numel() // _SAMPLE | 1
    while stride > 1 and any(size % stride == 0 for size in tensor.shape):
        stride += 2
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def _beside_scores(tape: Tape, attention: dict[str, Attention], loss: Any) -> set[Op]:
    """The operators that reach the loss other than through attention scores."""
    products = {site.op for site in attention.values()}
    found = {op for op in tape.ops if any(value.tensor is loss for value in op.outputs)}
    for op in reversed(tape.ops):
        if op in found:
            inputs = op.inputs
            if op in products:
                values = op.arg(2) if is_fused_attention(op.function) else None
                inputs = [values] if values else []
            found.update(value.producer for value in inputs if value.producer)
    return found


def _read_attention(site: Attention) -> AttentionReading:
    try:
        sides, scale = [s for s in (site.query, site.key) if s.proportional], site.scale
    except RuntimeError:  # an operator on the way cannot be rerun
        sides, scale = [], 0.0
    projections = tuple(side.source.parameter for side in sides if side.source)
    return AttentionReading(site.module, site.head_size, abs(scale), projections, site.normalizer)


def _read_branches(tape: Tape, uses: list[Use]) -> dict[str, float]:
    branches = {}
    for value in find_branches(tape, uses):
        links = list(lineage(value))
        call = next((call for link in links for call in link.returned_by), None)
        branches[call.name if call else ""] = factor_of(link.producer for link in links)
    return branches


def _trace(model: nn.Module, batch: Any, loss: Loss) -> tuple[Tape, list[Use], Any]:
    """A tape holds every activation, so try a few rows of the batch before all of it."""
    result: list[Any] = []
    if (rows := first_rows(batch, _TRACED_ENTRIES)) is not None:
        with suppress(Exception):  # the loss may need the whole batch; a real fault will recur
            tape = record(model, lambda: result.append(loss(model, rows)))
            uses = find_uses(tape)
            # More rows may reach more experts.
            if {use.parameter for use in uses} >= tape.parameters.keys():
                return tape, uses, result[-1]
            tape.release()
    try:
        tape = record(model, lambda: result.append(loss(model, batch)))
    except Exception:  # some losses exist in training mode only
        tape = record(model, lambda: result.append(loss(model.train(), batch)))
    return tape, find_uses(tape), result[-1]


def read_structure(
    model: nn.Module, batch: Any, loss: Loss, smallest: Structure | None, *, by_depth: bool
) -> Structure:
    """`smallest` is the first model's reading, which tells what grows."""
    with gathered(model.parameters()):
        tape, uses, result = _trace(model, place(batch, next(model.parameters()).device), loss)
        attention = find_attention(tape, uses)
        sizes = {name: tensor.size for name, tensor in smallest.tensors.items()} if smallest else {}
        growing = {n for n, p in tape.parameters.items() if p.numel() != sizes.get(n)}
        last = last_layers(tape, uses, growing)
        beside = _beside_scores(tape, attention, result)
        by_name: dict[str, list[Use]] = {use.parameter: [] for use in uses}
        for use in uses:
            by_name[use.parameter].append(use)

        tensors = {}
        for name in by_name | tape.parameters:
            parameter, own = tape.parameters[name], by_name.get(name, [])
            readings = [
                UseReading(
                    use.kind,
                    # A tied readout is its own module, though its weight is the embedding's.
                    use.op.call.name
                    if any(p is parameter for p in use.op.call.module.parameters(False))
                    else names.owner(name),
                    use.fan_in,
                    abs(use.multiplier),
                    use.direct,
                    use.op in last,
                )
                for use in own
            ]
            tensors[name] = TensorReading(
                size=parameter.numel(),
                dimensions=parameter.ndim,
                rms=float(torch.square(sample(parameter)).mean().sqrt()),
                trainable=parameter.requires_grad,
                uses=tuple({reading.kind: reading for reading in reversed(readings)}.values())[
                    ::-1
                ],
                scores_only=bool(own) and not any(use.op in beside for use in own),
            )
        structure = Structure(
            tensors,
            {key: _read_attention(site) for key, site in attention.items()},
            other_matmuls(tape, attention),
            _read_branches(tape, uses) if by_depth else {},
        )
    tape.release()
    return structure
