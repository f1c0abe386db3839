"""A plan as rows: one for each tensor, and for a notebook one for like tensors of all blocks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mupkit.scaling.plan.entries import Multiplier, TensorPlan
from mupkit.scaling.plan.rules import Shape
from mupkit.util import names
from mupkit.view.tables import FEW_ROWS, Table, common_name, counted, group_repeats, span


class TensorRow(NamedTuple):
    tensor: str
    role: str
    shape: Shape
    base_shape: Shape
    std: float
    multiplier: float
    lr_factor: float
    decay_factor: float
    eps_factor: float


def local_multipliers(
    tensors: Mapping[str, TensorPlan], in_forward: Sequence[Multiplier]
) -> dict[str, float]:
    """Return, by tensor, the forward factors at its module.

    One on the input leaves a bias alone.
    """
    by_module = defaultdict(list)
    factors = {}
    for multiplier in in_forward:
        by_module[multiplier.module].append(multiplier)
    for name, tensor in tensors.items():
        local = (m for m in by_module[names.layer(name)] if m.site != "input" or tensor.shape[1:])
        factors[name] = math.prod((m.factor for m in local), start=1.0)
    return factors


def of_tensors(rows: Sequence[TensorRow], tensors: Mapping[str, TensorPlan]) -> Table:
    def facts(row: TensorRow) -> tuple[str, ...]:
        role = row.role + ("+readout" if tensors[row.tensor].tied_readout else "")
        shapes = ("x".join(map(str, shape)) or "scalar" for shape in (row.shape, row.base_shape))
        factors = row.multiplier, row.lr_factor, row.decay_factor, row.eps_factor
        return role, *shapes, *(f"{factor:.4g}" for factor in factors)

    def stds(group: Sequence[TensorRow]) -> str:
        """Return the range of a group's stds. They are measured, so like layers differ a little."""
        drawn = [row.std for row in group if not math.isnan(row.std)]
        return span(drawn, lambda std: f"{std:.2g}") or "constant"

    groups = [[row] for row in rows]
    if len(rows) > FEW_ROWS:
        groups = group_repeats(rows, lambda r: r.tensor, lambda r: (facts(r), math.isnan(r.std)))
    cells = []
    for group in groups:
        name = common_name([row.tensor for row in group])
        shared = facts(group[0])
        cells.append((counted(name, len(group)), *shared[:3], stds(group), *shared[3:]))
    header = "tensor", "role", "shape", "base shape", "std", "multiplier", "lr", "decay", "eps"
    return Table("lr, decay and eps are factors on the base model's, under AdamW", header, cells)


def label(multiplier: Multiplier) -> str:
    return f"{multiplier.reason}, as a hook" if multiplier.hooked else multiplier.reason


def of_multipliers(multipliers: Sequence[Multiplier], *, folded: bool) -> Table:
    groups = group_repeats(multipliers, lambda m: m.module, lambda m: (label(m), m.factor))
    rows = []
    for group in groups:
        module = common_name([multiplier.module for multiplier in group]) or "the model"
        rows.append((label(group[0]), counted(module, len(group)), f"{group[0].factor:.4g}"))
    kind = "folded" if folded else "forward"
    return Table("", (f"{kind} multiplier", "module", "factor"), rows)
