"""`mupkit plan`."""

import math
from argparse import Namespace
from collections import Counter
from pathlib import Path

from torch import nn

from mupkit.adapters.base_shapes import base_shapes_text
from mupkit.cli import options, terminal
from mupkit.errors import MupkitError
from mupkit.proxy.engine import planning_engine
from mupkit.proxy.recipe import Recipe, plan_on_meta
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.table import label, local_multipliers
from mupkit.scaling.runtime.step import stepped_settings
from mupkit.util import files, names
from mupkit.util.folders import OutputFolder, locked, names_in
from mupkit.view.tables import counted


def _multiplier(plan: Plan, name: str, local: float) -> str:
    """The factor at this tensor's module; a tied table shows its readout's too."""
    if not plan.tensors[name].tied_readout:
        return f"{local:.3g}"
    readout = math.prod(
        m.factor for m in plan.in_forward if m.reason == "readout" and m.site != "parameters"
    )
    return f"{local:.3g}, {readout:.3g}"


def _rows(model: nn.Module, recipe: Recipe) -> list[list[str]]:
    plan = plan_of(model)
    groups = {
        id(p): group for group in recipe.optimizer(model).param_groups for p in group["params"]
    }
    zeroed = {part.parameter for part in plan.zeroed if part.columns is None}
    multipliers = local_multipliers(plan)
    stds: dict[tuple[str, tuple[int, ...]], float] = {}
    rows: Counter[tuple[str, ...]] = Counter()
    for name, parameter in model.named_parameters():
        tensor, group = plan.tensors[name], groups.get(id(parameter))
        training = ["frozen", "-", "-"]
        if group:
            group = group | stepped_settings(group) if "base_lr" in group else group
            has_eps = isinstance(group.get("eps"), float) and not group.get("use_muon")
            eps = f"{group['eps']:.3g}" if has_eps else "-"
            training = [f"{group['lr']:.3g}", f"{group.get('weight_decay', 0):.3g}", eps]
        # Stds are measured, so like layers differ in the third digit.
        usual = stds.setdefault((names.abbreviate(name), tensor.shape), tensor.std)
        value = usual if math.isclose(usual, tensor.std, rel_tol=0.1) else tensor.std
        value *= plan.init_scale * tensor.absorbed
        constant = "constant" if tensor.absorbed == 1 else f"constant x {tensor.absorbed:.3g}"
        std = "0" if name in zeroed else f"{value:.2g}" if value else constant
        role = tensor.role + ("+readout" if tensor.tied_readout else "")
        shape = "x".join(map(str, tensor.shape))
        multiplier = _multiplier(plan, name, multipliers[name])
        rows[names.abbreviate(name), role, shape, std, multiplier, *training] += 1
    return [[counted(row[0], n), *row[1:]] for row, n in rows.items()]


def _save(plan: Plan, folder: Path) -> None:
    """Replace only what this command wrote: a run may need another plan.json to resume."""
    contents = {"plan.json": plan.to_json(), "base_shapes.bsh": base_shapes_text(plan)}
    with locked(files.prepare_folder(folder)), files.reading(folder):
        output = OutputFolder(folder)
        if "plan.json" in output.record and "base_shapes.bsh" not in output.record:
            raise MupkitError(
                f"{folder} holds the plan.json of another command. Choose another --out."
            )
        present = {name: (folder / name).read_bytes() for name in names_in(folder, *contents)}
        if present != contents:
            output.write(contents)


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
        _save(plan, Path(args.out))
    return 0
