"""`mupkit plan`."""

import math
from argparse import Namespace
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from mupkit import names
from mupkit.adapters.base_shapes import write_base_shapes
from mupkit.cli import terminal
from mupkit.cli.settings import load_settings, vocabulary
from mupkit.data.text import load_tokenizer
from mupkit.job.recipe import Recipe, configured_base_width, default_base_width
from mupkit.job.subject import load_subject
from mupkit.scaling.patch import plan_of
from mupkit.scaling.plan import Plan


def _multiplier(plan: Plan, name: str) -> str:
    """The factors at this tensor's module; a tied table shows its readout's too."""
    tied = plan.tensors[name].tied_readout
    own = [m for m in plan.multipliers if m.module == names.owner(name)]
    own = [m for m in own if m.site != "input" or len(plan.tensors[name].shape) > 1]
    text = f"{math.prod(m.factor for m in own):.3g}"
    readout = math.prod(
        m.factor for m in plan.multipliers if m.reason == "readout" and m.site != "parameters"
    )
    return f"{text}, {readout:.3g}" if tied else text


def _rows(model: nn.Module, recipe: Recipe) -> list[list[str]]:
    plan = plan_of(model)
    groups = {
        id(p): group for group in recipe.optimizer(model).param_groups for p in group["params"]
    }
    zeroed = {part.parameter for part in plan.zeroed if part.columns is None}
    stds: dict[str, float] = {}
    rows: Counter[tuple[str, ...]] = Counter()
    for name, parameter in model.named_parameters():
        tensor, group = plan.tensors[name], groups.get(id(parameter))
        training = ["frozen", "-", "-"]
        if group:
            eps = f"{group['eps']:.3g}" if "eps" in group and not group.get("use_muon") else "-"
            training = [
                f"{group['lr'] / group['width_mult']:.3g}",
                f"{group['weight_decay']:.3g}",
                eps,
            ]
        # Stds are measured, so like layers differ in the third digit.
        value = stds.setdefault(names.fold(name), tensor.std)
        value = (
            value if math.isclose(value, tensor.std, rel_tol=0.1) else tensor.std
        ) * plan.init_scale
        std = "0" if name in zeroed else f"{value:.2g}" if value else "constant"
        role = tensor.role + ("+readout" if tensor.tied_readout else "")
        shape = "x".join(map(str, tensor.shape))
        rows[names.fold(name), role, shape, std, _multiplier(plan, name), *training] += 1
    return [[row[0] + (f" (x{n})" if n > 1 else ""), *row[1:]] for row, n in rows.items()]


def run(args: Namespace) -> int:
    config = load_settings(args)
    settings, notes = config.training, list(config.notes)
    vocab_size = config.values.get("padded_vocab_size")
    if not vocab_size and (settings.mupkit_tokenizer or not settings.mupkit_model):
        named = settings.mupkit_tokenizer
        vocab_size = load_tokenizer(named).vocab_size if named else vocabulary(config, None)
        notes.append(f"The vocabulary is taken as {vocab_size}; no factor depends on it.")
    subject = load_subject(config, vocab_size)
    notes += subject.notes
    width = args.width or subject.width or subject.suitable_widths()[-1]
    base = configured_base_width(settings, notes) or default_base_width(subject, width)
    subject.require([width, base])
    recipe = Recipe(subject, settings, base, settings.mup_base_depth)
    with torch.device("meta"):
        model = recipe.parametrized(width, None)
    plan = plan_of(model)

    title = f"{subject.name}: width {width} from base width {base}, "
    title += f"{recipe.optimizer_name} at {recipe.lr:g}"
    header = ["tensor", "role", "shape", "std", "multiplier", "rate", "decay", "eps"]
    terminal.table(header, _rows(model, recipe), title)
    factors = {(m.reason, names.fold(m.module), f"{m.factor:.4g}"): None for m in plan.multipliers}
    if factors:
        terminal.table(["forward multiplier", "module", "factor"], factors)
    terminal.say(*(f"note: {note}" for note in [*notes, *plan.notes]), style="dim")
    if args.out:
        plan.save(Path(args.out) / "plan.json")
        write_base_shapes(plan, Path(args.out) / "base_shapes.bsh")
    return 0
