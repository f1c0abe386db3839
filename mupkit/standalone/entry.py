"""What a script may call."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.standalone.first_updates import require_decoupled_decay
from mupkit.standalone.launcher import read_options
from mupkit.standalone.matching import RULES, named_tensors, no_rule, rule_index
from mupkit.standalone.plan import OPTIMIZER, SETTINGS, WIDTH, plan
from mupkit.standalone.process import Process
from mupkit.standalone.rule import Rule
from mupkit.standalone.run import Run
from mupkit.standalone.start import trained_tensor

_process = Process()


def install(**options: float | None) -> None:
    """Put muP into the models and optimizers that this process makes from now on.

    The options are `width`, `init_scale`, `embedding_mult`, `attention_mult` and `output_mult`.
    One that is left out is read from a variable such as MUP_OUTPUT_MULT.
    """
    outside = read_options({})
    for name, value in read_options(options).items():
        if outside.get(name, value) != value:
            raise MupkitError(f"install() sets {name} to {value:g}, and the command to another.")
    _process.options.update(options)
    _process.install()


def _whole_run(model: Any) -> Run:
    """Return the run of a module, or of (name, tensor) pairs, all of which must have rules."""
    model = model if hasattr(model, "named_modules") else list(model)
    named = named_tensors(model)
    known = {tensor for name, tensor in named if rule_index(name) is not None}
    for name, tensor in named:
        if tensor.requires_grad and tensor not in known:
            raise no_rule(name)
    return _process.run_for(model)


def scale_init(model: Any) -> None:
    """Turn a model's fresh init into muP's, in place. A second call changes nothing."""
    run = _whole_run(model)
    for tensor, (name, _) in run.tensors().items():
        if tensor.device.type == "meta":
            raise MupkitError(f"{name} is on the meta device. Initialize the model first.")
    if trained := trained_tensor(run.readings()):
        raise MupkitError(f"{trained} is not freshly initialized. Call scale_init on a new model.")
    run.apply(run.pending_changes(is_fresh=True))


def make_optimizer(
    model: Any, optimizer_class: Any = None, groups: Any = None, **options: Any
) -> Any:
    """Make an optimizer of the model, or of these `groups`. `options` go over SETTINGS.

    Its groups hold the base model's settings, so a scheduler may write one value into all.
    """
    if not (optimizer_class or OPTIMIZER):
        raise MupkitError("This file has no tuned optimizer. Give make_optimizer its class.")
    options = {**SETTINGS, **options}
    run = _whole_run(model)
    run.updates.is_scaled = True
    if groups is None:
        # Megatron tells groups apart by these keys, and logs the default one's learning rate.
        keys = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False}
        keys.update(is_decoupled_lr=False, default_config=True)
        kinds: dict[tuple[bool, bool], list[Tensor]] = {}
        for tensor, (_, rule) in run.tensors().items():
            is_muon = rule.step == "muon"
            kinds.setdefault((is_muon, is_muon and len(rule.shape) == 3), []).append(tensor)
        groups = [
            {"params": tensors, **keys, **({"use_muon": True, "stacked": stacked} if muon else {})}
            for (muon, stacked), tensors in kinds.items()
        ]
    name = OPTIMIZER or ""
    kind = optimizer_class or globals().get(name) or getattr(torch.optim, name)
    optimizer = kind(groups, **options)
    require_decoupled_decay(optimizer, run.tensors())
    _process.keep_in_copies(optimizer)
    return optimizer


def rule_for(name: str) -> Rule:
    """Return a tensor's factors, for a trainer that makes its own groups."""
    if (index := rule_index(name)) is None:
        raise no_rule(name)
    if WIDTH:
        return RULES[index]
    options = read_options(_process.options)
    if "width" not in options:
        raise MupkitError("A tensor's factors depend on the width. Set MUP_WIDTH.")
    return plan(**options)[index]


if os.environ.get("MUP_INSTALL"):
    install()
