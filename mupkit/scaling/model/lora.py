"""The rule for a low-rank adapter, B A, that is added to a planned layer."""

from collections.abc import Sequence

from torch import Tensor

from mupkit.scaling.plan import TensorPlan
from mupkit.scaling.plan.rules import NARROWING, Role, Shape
from mupkit.util.sharding_compat import full_shape


def _outer_sizes(first: Shape, second: Shape, base: Shape) -> tuple[int, int] | None:
    """Return the sizes of two matrices beside the rank that they share, if those are the base's."""
    for outer, rank in (first[:2], first[1::-1]):
        for other, other_rank in (second[:2], second[1::-1]):
            if rank == other_rank and sorted((outer, other)) == sorted(base[:2]):
                return outer, other
    return None


def find_pairs(added: Sequence[Tensor], base: Shape) -> list[tuple[Tensor, Tensor]]:
    """Return each adapter's A and B among a layer's added matrices, if all of them pair up.

    Every A is registered before every B, as data passes them.
    """
    matrices = [tensor for tensor in added if len(full_shape(tensor)) > 1]
    half = len(matrices) // 2
    pairs = list(zip(matrices[:half], matrices[half:], strict=False))
    fit = all(_outer_sizes(full_shape(a), full_shape(b), base) for a, b in pairs)
    return pairs if fit and len(matrices) == 2 * half else []


def _plan(
    role: Role, tensor: Tensor, outer: int, base: TensorPlan, m_in: float, m_out: float
) -> TensorPlan:
    shape = full_shape(tensor)
    axis = shape.index(outer)
    return TensorPlan(
        role=role,
        shape=shape,
        base_shape=(*shape[:axis], max(1, round(outer / m_in / m_out)), *shape[axis + 1 :]),
        width_axes=(),
        m_in=m_in,
        m_out=m_out,
        m_depth=base.m_depth,
        std=0.0,
        init_factor=1.0,
    )


def plan_pair(
    a: Tensor, b: Tensor, base: TensorPlan, base_shape: Shape
) -> tuple[TensorPlan, TensorPlan]:
    """Return the plans of an adapter's A and B.

    The rank is a fixed size, so A narrows from the layer's input and B widens to its output.
    """
    sizes = _outer_sizes(full_shape(a), full_shape(b), base_shape)
    assert sizes
    m_in, m_out = base.m_in, base.m_out
    as_readout = base.role == "embedding" and sizes[0] == base_shape[1] != sizes[1]
    if as_readout:
        m_in, m_out = m_out, m_in
    narrowing: Role = "readout" if as_readout or base.role in NARROWING else "hidden"
    return (
        _plan("fixed" if m_in == 1 else narrowing, a, sizes[0], base, m_in, 1.0),
        _plan("fixed" if m_out == 1 else "input", b, sizes[1], base, 1.0, m_out),
    )
