"""Read the settings in an optimizer's groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.records import GroupReading

Place = tuple[str, Tensor, Mapping[str, Any]]
"""A parameter's name, the parameter, and its group."""


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | Tensor) else 0.0


def read_group(index: int, group: Mapping[str, Any]) -> GroupReading:
    settings = {key: number(group.get(key)) for key in ("lr", "eps", "weight_decay")}
    return GroupReading(index=index, **settings)


def read_groups(model: nn.Module, optimizer: Optimizer) -> dict[str, GroupReading]:
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        name_of[id(parameter)]: read_group(index, group)
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in name_of
    }


class SteppedSettings:
    """Reads the groups inside each step, after the optimizer's own hooks, which may scale them."""

    def __init__(self) -> None:
        self._readings: dict[int, GroupReading] = {}
        """By the id of a group, and of each tensor in it. ZeRO's groups hold other tensors."""

    def _read(self, optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            keys = map(id, (group, *group["params"]))
            self._readings |= dict.fromkeys(keys, read_group(0, group))

    @contextmanager
    def attached(self, optimizer: Optimizer) -> Iterator[None]:
        with ExitStack() as hooks:
            for part in getattr(optimizer, "parts", [optimizer]):
                if isinstance(part, Optimizer):
                    hooks.enter_context(part.register_step_pre_hook(self._read))
            yield

    def fill(
        self, places: Iterable[Place], groups: dict[str, GroupReading], decays: dict[str, float]
    ) -> None:
        """Give each tensor the eps and decay of its last step, and its first lr times decay."""
        for name, parameter, group in places:
            stepped = self._readings.get(id(parameter)) or self._readings.get(id(group))
            if stepped and name in groups:
                settings = stepped.model_dump(include={"eps", "weight_decay"})
                groups[name] = groups[name].model_copy(update=settings)
                if decay := stepped.lr * stepped.weight_decay:
                    decays.setdefault(name, decay)


def places_in(
    groups: Sequence[Mapping[str, Any]],
    members: Iterable[list[Tensor]],
    names: Mapping[Tensor, str],
) -> list[Place]:
    pairs = zip(groups, members, strict=True)
    return [(names[p], p, group) for group, tensors in pairs for p in tensors if p in names]
