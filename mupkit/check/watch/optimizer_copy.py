"""Experiment on a copy of someone else's optimizer, and leave the real one as it is."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.observe.optimizer_behaviour import probe_optimizer
from mupkit.check.records import Behaviour
from mupkit.check.watch.steps import OptimizerStep
from mupkit.util import compat, sharding_compat

_SIDE = 32  # of a stand-in for a parameter: enough to tell one kind of step from another


def _stand_in(parameter: Tensor) -> nn.Parameter:
    real = sharding_compat.full_shape(parameter)
    shape = [min(size, _SIDE) for size in real]
    if len(real) == 2 and real[0] > real[1] >= _SIDE:
        shape[0] += _SIDE // 2  # Muon's usual shape factor is 1 in a square
    is_trained = parameter.requires_grad or parameter.grad is not None  # a master needs no flag
    return nn.Parameter(torch.zeros(shape, device=parameter.device), is_trained)


def _starting_state(state: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """Return a parameter's state as it was before any step, in the shape of its stand-in.

    Some optimizers fill their state as they are built, and cannot step without it.
    """
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if any(tensor.ndim and tensor.shape != parameter.shape for tensor in tensors.values()):
        return {}
    zeros = {k: torch.zeros_like(stand_in if t.ndim else t) for k, t in tensors.items()}
    fresh = state | zeros
    if isinstance(state.get("step"), int):
        fresh["step"] = 0
    return fresh


def copy_attributes(attributes: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
    """Return deep copies. What cannot be copied, such as a kernel or process group, is shared."""
    copies = {}
    for key, value in attributes.items():
        try:
            copies[key] = copy.deepcopy(value, memo)
        except (TypeError, RuntimeError):
            copies[key] = value
    return copies


def copy_optimizer(
    step: OptimizerStep, stand_ins: Mapping[Tensor, Tensor]
) -> tuple[Optimizer, dict[int, Any]]:
    """Return a copy that holds the stand-ins, and the memo by which other copies come to it."""
    optimizer = step.optimizer
    # DeepSpeed's CPUAdam would free the real optimizer's kernel along with the copy.
    kind = type(type(optimizer).__name__, (type(optimizer),), {"__del__": lambda self: None})
    duplicate: Optimizer = object.__new__(kind)
    states: dict[Tensor, Any] = defaultdict(dict)
    for parameter in stand_ins.keys() & optimizer.state.keys():
        stand_in = stand_ins[parameter]
        states[stand_in] = _starting_state(optimizer.state[parameter], parameter, stand_in)
    memo: dict[int, Any] = {id(optimizer): duplicate, id(optimizer.state): states}
    memo |= {id(parameter): stand_in for parameter, stand_in in stand_ins.items()}
    for group, tensors in zip(step.groups, step.tensors, strict=True):
        memo[id(group["params"])] = [stand_ins[p] for p in tensors if p in stand_ins]
    vars(duplicate).update(copy_attributes(compat.without_hooks(optimizer), memo))
    return duplicate, memo


def probe_copy(step: OptimizerStep, names: Mapping[Tensor, str]) -> dict[str, Behaviour]:
    """Return what the optimizer does to each of the named parameters that it holds."""
    stand_ins: dict[Tensor, Tensor] = {p: _stand_in(p) for group in step.tensors for p in group}
    parameters = {names[p]: stand_in for p, stand_in in stand_ins.items() if p in names}
    # DeepSpeed steps master weights in their place.
    in_bf16 = step.engine is None and any(p.dtype == torch.bfloat16 for p in names)
    return probe_optimizer(parameters, lambda: copy_optimizer(step, stand_ins)[0], in_bf16=in_bf16)
