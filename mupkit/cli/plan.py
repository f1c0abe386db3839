"""`mupkit plan`."""

import math
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.adapters.base_shapes import base_shapes_text
from mupkit.cli import options, terminal
from mupkit.proxy.engine import planning_engine
from mupkit.proxy.recipe import Recipe, plan_on_meta
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.table import label, local_multipliers
from mupkit.scaling.runtime.group_step import stepped_settings
from mupkit.util import names
from mupkit.util.folders import replace_outputs
from mupkit.view.tables import counted

_BASE_SHAPES = "base_shapes.bsh"


def _multiplier(plan: Plan, name: str, local: float) -> str:
    """Return the factor at a tensor's module. A tied table shows its readout's too."""
    if not plan.tensors[name].tied_readout:
        return f"{local:.3g}"
    readout = math.prod(
        m.factor for m in plan.in_forward if m.reason == "readout" and m.site != "parameters"
    )
    return f"{local:.3g}, {readout:.3g}"


def _training_cells(group: dict[str, Any]) -> list[str]:
    """Return the lr, the decay and the eps with which a group steps."""
    if "base_lr" in group:
        group = group | stepped_settings(group)
    has_eps = isinstance(group.get("eps"), float) and not group.get("use_muon")
    eps = f"{group['eps']:.3g}" if has_eps else "-"
    return [f"{group['lr']:.3g}", f"{group.get('weight_decay', 0):.3g}", eps]


def _rows(model: nn.Module, recipe: Recipe) -> list[list[str]]:
    """Return the table's rows, one for each set of tensors that are alike."""
    plan = plan_of(model)
    groups = {
        id(p): group for group in recipe.optimizer(model).param_groups for p in group["params"]
    }
    zeroed = {part.parameter for part in plan.zeroed if part.columns is None}
    multipliers = local_multipliers(plan.tensors, plan.in_forward)
    stds: dict[tuple[str, tuple[int, ...]], float] = {}
    rows: Counter[tuple[str, ...]] = Counter()
    for name, parameter in model.named_parameters():
        tensor, group = plan.tensors[name], groups.get(id(parameter))
        training = _training_cells(group) if group else ["frozen", "-", "-"]
        # Stds are measured, so like layers differ in the third digit.
        usual = stds.setdefault((names.abbreviate(name), tensor.shape), tensor.std)
        value = usual if math.isclose(usual, tensor.std, rel_tol=0.1) else tensor.std
        value *= plan.init_scale * tensor.absorbed
        if name in zeroed:
            std = "0"
        elif value:
            std = f"{value:.2g}"
        else:
            std = "constant" if tensor.absorbed == 1 else f"constant x {tensor.absorbed:.3g}"
        role = tensor.role + ("+readout" if tensor.tied_readout else "")
        shape = "x".join(map(str, tensor.shape))
        multiplier = _multiplier(plan, name, multipliers[name])
        rows[names.abbreviate(name), role, shape, std, multiplier, *training] += 1
    return [[counted(row[0], n), *row[1:]] for row, n in rows.items()]


def run(args: Namespace) -> int:
    given = options.run_config(args)
    with planning_engine(given).planning():
        recipe, model, notes = plan_on_meta(given, args.width)
    plan, config = plan_of(model), recipe.config
    title = f"{recipe.model.name}: width {plan.width} from base width {plan.base_width}, "
    title += f"{config.mupkit_optimizer or config.optimizer_name} at {config.lr:g}"
    header = ["tensor", "role", "shape", "std", "multiplier", "lr", "decay", "eps"]
    terminal.table(header, _rows(model, recipe), title)
    factors = {
        (label(m), names.abbreviate(m.module), f"{m.factor:.4g}"): None for m in plan.multipliers
    }
    if factors:
        kind = "folded" if plan.folded else "forward"
        terminal.table([f"{kind} multiplier", "module", "factor"], factors)
    terminal.notes([*notes, *plan.notes])
    if args.out:
        contents = {"plan.json": plan.to_json(), _BASE_SHAPES: base_shapes_text(plan)}
        replace_outputs(Path(args.out), contents, marker=_BASE_SHAPES)
    return 0
