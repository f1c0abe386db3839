"""A plan as rows: one for each tensor, and for a notebook one for like tensors of all blocks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from mupkit.scaling.plan.rules import OPTIMIZERS, OptimizerRule, Shape
from mupkit.util import names
from mupkit.view.tables import FEW_ROWS, Table, common_name, counted, group_repeats, span

if TYPE_CHECKING:
    from mupkit.scaling.plan.entries import Multiplier
    from mupkit.scaling.plan.plan import Plan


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


def local_multipliers(plan: "Plan") -> dict[str, float]:
    """By tensor, the forward factors at its module. One on the input leaves a bias alone."""
    by_module, factors = defaultdict(list), {}
    for multiplier in plan.in_forward:
        by_module[multiplier.module].append(multiplier)
    for name, tensor in plan.tensors.items():
        local = (m for m in by_module[names.layer(name)] if m.site != "input" or tensor.shape[1:])
        factors[name] = math.prod((m.factor for m in local), start=1.0)
    return factors


def tensor_rows(plan: "Plan", rule: OptimizerRule) -> list[TensorRow]:
    zeroed = {part.parameter for part in plan.zeroed if part.columns is None}
    multipliers, rows = local_multipliers(plan), []
    for name, tensor in plan.tensors.items():
        factors, absorbed = plan.tensor_rule(name, rule, {}), tensor.absorbed
        decay = 1 / factors.lr
        if rule.coupled_decay:
            decay *= absorbed ** (rule.absorbed_power - 2)
        std = tensor.std * plan.init_scale * absorbed or math.nan
        rows.append(
            TensorRow(
                tensor=name,
                role=tensor.role,
                shape=tensor.shape,
                base_shape=tensor.base_shape,
                std=0.0 if name in zeroed else std,
                multiplier=multipliers[name],
                lr_factor=factors.lr,
                decay_factor=decay,
                eps_factor=math.nan if factors.eps is None else factors.eps / absorbed,
            )
        )
    return rows


def _tensors(plan: "Plan") -> Table:
    def facts(row: TensorRow) -> tuple[str, ...]:
        role = row.role + ("+readout" if plan.tensors[row.tensor].tied_readout else "")
        shapes = ("x".join(map(str, shape)) or "scalar" for shape in (row.shape, row.base_shape))
        factors = row.multiplier, row.lr_factor, row.decay_factor, row.eps_factor
        return role, *shapes, *(f"{factor:.4g}" for factor in factors)

    def stds(group: Sequence[TensorRow]) -> str:
        """They are measured, so like layers differ a little."""
        drawn = [row.std for row in group if not math.isnan(row.std)]
        return span(drawn, lambda std: f"{std:.2g}") or "constant"

    rows = tensor_rows(plan, OPTIMIZERS["adamw"])
    groups = [[row] for row in rows]
    if len(rows) > FEW_ROWS:
        groups = group_repeats(rows, lambda r: r.tensor, lambda r: (facts(r), math.isnan(r.std)))
    cells = []
    for group in groups:
        name, shared = common_name([row.tensor for row in group]), facts(group[0])
        cells.append((counted(name, len(group)), *shared[:3], stds(group), *shared[3:]))
    header = "tensor", "role", "shape", "base shape", "std", "multiplier", "lr", "decay", "eps"
    return Table("lr, decay and eps are factors on the base model's, under AdamW", header, cells)


def label(multiplier: "Multiplier") -> str:
    return f"{multiplier.reason}, as a hook" if multiplier.hooked else multiplier.reason


def _multipliers(plan: "Plan") -> Table:
    groups = group_repeats(plan.multipliers, lambda m: m.module, lambda m: (label(m), m.factor))
    rows = []
    for group in groups:
        module = common_name([multiplier.module for multiplier in group]) or "the model"
        rows.append((label(group[0]), counted(module, len(group)), f"{group[0].factor:.4g}"))
    kind = "folded" if plan.folded else "forward"
    return Table("", (f"{kind} multiplier", "module", "factor"), rows)


def as_cell(plan: "Plan") -> str:
    from mupkit.view import html  # training never needs the template library

    title = f"Plan: width {plan.width} from base width {plan.base_width}"
    if plan.depth and plan.base_depth:
        title += f", depth {plan.depth} from base depth {plan.base_depth}"
    return html.cell(title, [], [_tensors(plan), _multipliers(plan)], plan.notes)
