"""Compare the steps that tensors took with those that their plan asks for."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

_TOLERANCE = 1.25  # of a step over the planned one: above what decay and rounding add


class TensorStep(NamedTuple):
    lr: float
    """Its group's, as the optimizer takes it."""
    gain: float | None
    """The measured learning rate over the group's, if one was measured."""
    factor: float
    """The plan's."""
    base_lr: float | None
    """The base model's, if mupkit made the group."""
    family: str


def _is_near_one(ratio: float) -> bool:
    return 1 / _TOLERANCE < ratio < _TOLERANCE


def _gains(steps: Mapping[str, TensorStep]) -> dict[str, float]:
    """A tensor that could not be measured is taken to step as those most like it do."""
    measured: dict[tuple[str, float | None], list[float]] = defaultdict(list)
    for step in steps.values():
        if step.gain is not None:
            measured[step.family, step.factor].append(step.gain)
            measured[step.family, None].append(step.gain)
    gains = {}
    for name, step in steps.items():
        peers = measured[step.family, step.factor] or measured[step.family, None] or [1.0]
        gains[name] = median(peers) if step.gain is None else step.gain
    return gains


def departures(steps: Mapping[str, TensorStep]) -> dict[str, float]:
    """The tensors that are off, the furthest first, each with its step over the planned one.

    lr * gain / (factor * base_lr) must be one number for all: the schedule's factor. It is taken
    from the tensors that the plan scales least.
    """
    gains = _gains(steps)
    pools: dict[str | None, dict[str, float]] = defaultdict(dict)
    for name, step in steps.items():
        if step.base_lr != 0:
            # Unless the groups say, Muon and Adam may have base rates of their own.
            pool = pools[None if step.base_lr else step.family]
            pool[name] = step.lr * gains[name] / (step.factor * (step.base_lr or 1.0))
    ratios: dict[str, float] = {}
    for pool in pools.values():
        scaling = {name: abs(math.log(steps[name].factor)) for name in pool}
        least = min(scaling.values())
        usual = median(pool[name] for name in pool if scaling[name] == least) or max(pool.values())
        ratios |= {name: value / usual for name, value in pool.items() if usual}
    off = [name for name, ratio in ratios.items() if not _is_near_one(ratio)]
    off.sort(key=lambda name: min(ratios[name], 1 / (ratios[name] or math.inf)))
    return {name: ratios[name] for name in off}


def advice(name: str, steps: Mapping[str, TensorStep]) -> str:
    """The likely cause of one tensor's departure."""
    if not all(map(_is_near_one, _gains(steps).values())):
        return "The optimizer scales its steps in a way that its muP rule does not expect."
    if steps[name].base_lr:
        return (
            "Its group is mupkit's, so a scheduler has written over its lr, or a framework has "
            "built the optimizer again. Multiply each group's own lr, and give mupkit.param_groups "
            "to a framework that builds its own optimizer."
        )
    return (
        "Its group is not mupkit's: the optimizer is an ordinary one, or a framework has built it "
        "again. Use mupkit.make_optimizer, or mupkit.param_groups."
    )
