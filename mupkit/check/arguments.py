"""Vet the check's arguments, and what the user's functions return."""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.engines.local import MakeOptimizer
from mupkit.errors import MupkitError
from mupkit.limits import SEEDS, at_most
from mupkit.trace.state import forked_rng, require_module


def is_array(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


def positive(value: Any, what: str) -> int:
    if is_array(value) or not hasattr(value, "__index__") or value < 1:
        raise MupkitError(f"{what} must be a positive integer, not {value!r}.")
    return int(value)


def distinct(values: Any, what: str, least: int) -> list[int]:
    """The different integers in a list or an array, in order."""
    with suppress(TypeError):
        if len(integers := list(dict.fromkeys(map(operator.index, values)))) >= least:
            return integers
    wanted = "one or more" if least == 1 else "two or more different"
    raise MupkitError(f"{what} must list {wanted} integers, not {values!r}.")


def seed_list(seeds: Any) -> list[int]:
    """From a number of seeds, or the seeds themselves."""
    if not is_array(seeds):
        return list(range(at_most(SEEDS, positive(seeds, "seeds"), "The number of seeds")))
    if isinstance(seeds, Sized):
        at_most(SEEDS, len(seeds), "The number of seeds")
    return distinct(seeds, "seeds", 1)


def take_batches(data: Iterable[Any], count: int) -> list[Any]:
    """Drawn once, so that every width sees the same. A short source is repeated."""
    if isinstance(data, Tensor | dict) or not isinstance(data, Iterable):
        raise MupkitError("data must be an iterable of batches; put a single batch in a list.")
    with forked_rng(0):
        batches = list(islice(cycle(data), count))
    if not batches:
        raise MupkitError("data holds no batch.")
    return batches


class _Together(Optimizer):
    """Several optimizers as one, as in Muon beside AdamW. It shares their groups."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def one_optimizer(make: Callable[[nn.Module], Any]) -> MakeOptimizer:
    def vetted(model: nn.Module) -> Optimizer:
        made = make(model)
        parts = list(made) if made and isinstance(made, list | tuple) else [made]
        for part in parts:
            name = type(part).__name__
            if not hasattr(part, "param_groups"):
                raise MupkitError(f"optimizer must return an optimizer or a list, not {name}.")
            closure = inspect.signature(part.step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                raise MupkitError(f"{name} needs a closure, and has no muP rule to be checked by.")
        optimizer: Optimizer = parts[0] if len(parts) == 1 else _Together(parts)
        return optimizer

    return vetted


def trainable_model(built: Any) -> nn.Module:
    model = require_module(built)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MupkitError("The model has no trainable parameter.")
    return model


def new_model(build: Callable[[int], Any], size: int) -> nn.Module:
    """A model that may be spoiled: one that the user keeps would be overwritten."""
    first, second = (trainable_model(build(size)) for _ in range(2))
    if {id(p) for p in first.parameters() if p.requires_grad} & {*map(id, second.parameters())}:
        raise MupkitError("build must make a new model on each call, with no shared parameter.")
    return first
