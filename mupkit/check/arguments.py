"""Vet the check's arguments, and what the user's functions return."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from itertools import cycle, islice
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.engines.local import MakeOptimizer
from mupkit.errors import MupkitError
from mupkit.trace.state import forked_rng, require_module
from mupkit.util.compat import set_optimizer_mode
from mupkit.util.limits import SEEDS, at_most, is_array, positive


def distinct(values: Any, what: str, least: int) -> list[int]:
    """Return the different integers in a list or an array, in order. Raise if they are too few."""
    with suppress(TypeError):
        if len(integers := list(dict.fromkeys(map(operator.index, values)))) >= least:
            return integers
    wanted = "one or more" if least == 1 else "two or more different"
    raise MupkitError(f"{what} must list {wanted} integers, not {values!r}.")


def seed_list(seeds: Any) -> list[int]:
    """Return the seeds, given their number or themselves."""
    if not is_array(seeds):
        return list(range(at_most(SEEDS, positive(seeds, "seeds"), "The number of seeds")))
    if isinstance(seeds, Sized):
        at_most(SEEDS, len(seeds), "The number of seeds")
    return distinct(seeds, "seeds", 1)


class Batches:
    """Draws each batch once, so that every width sees the same. A short source is repeated."""

    def __init__(self, data: Iterable[Any]) -> None:
        if isinstance(data, Tensor | dict) or not isinstance(data, Iterable):
            raise MupkitError("data must be an iterable of batches; put a single batch in a list.")
        self._data = data
        self._drawn: list[Any] = []
        self._source: Iterator[Any] | None = None

    def first(self, count: int) -> list[Any]:
        if count > len(self._drawn):
            with forked_rng(len(self._drawn)):
                self._source = self._source or cycle(self._data)
                self._drawn += islice(self._source, count - len(self._drawn))
        if not self._drawn:
            raise MupkitError("data holds no batch.")
        return self._drawn[:count]


def exponent(value: Any, what: str) -> float:
    if not isinstance(value, Real) or not -1 <= float(value) <= 0:
        raise MupkitError(f"{what} must be a number from -1 to 0, not {value!r}.")
    return float(value)


class _Together(Optimizer):
    """Several optimizers as one, as in Muon beside AdamW. It shares their groups."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            self.state.update(part.state)
            part.state = self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load, and share the new groups and state with the parts again."""
        super().load_state_dict(state_dict)
        groups = iter(self.param_groups)
        for part in self.parts:
            part.param_groups = list(islice(groups, len(part.param_groups)))
            part.state = self.state

    def train(self) -> None:
        for part in self.parts:
            set_optimizer_mode(part, training=True)

    def eval(self) -> None:
        for part in self.parts:
            set_optimizer_mode(part, training=False)

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def one_optimizer(make: Callable[[nn.Module], Any]) -> MakeOptimizer:
    """Wrap a function that may return several optimizers, so that it returns a vetted one."""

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
        set_optimizer_mode(optimizer, training=True)
        return optimizer

    return vetted


def trainable_model(built: Any) -> nn.Module:
    model = require_module(built)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MupkitError("The model has no trainable parameter.")
    return model


def new_model(build: Callable[[], Any]) -> nn.Module:
    """Build a model that may be spoiled. Raise if `build` reuses parameters that the user keeps."""
    first, second = (trainable_model(build()) for _ in range(2))
    if {id(p) for p in first.parameters() if p.requires_grad} & {*map(id, second.parameters())}:
        raise MupkitError("build must make a new model on each call, and reuse no parameter.")
    return first
