"""Read the settings in an optimizer's groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from mupkit.check.records import GroupReading

Group = Mapping[str, Any]


class Member(NamedTuple):
    """One of the model's parameters, in the group that holds it."""

    name: str
    parameter: Tensor
    group: Group
    group_index: int


def find_members(
    groups: Sequence[Group], tensors: Iterable[list[Tensor]], names: Mapping[Tensor, str]
) -> list[Member]:
    """Return the named ones among each group's `tensors`. ZeRO's groups do not list their own."""
    return [
        Member(names[parameter], parameter, group, index)
        for index, (group, parameters) in enumerate(zip(groups, tensors, strict=True))
        for parameter in parameters
        if parameter in names
    ]


def number(value: Any) -> float:
    """Return a group's setting as a float, or 0 if it is no number."""
    return float(value) if isinstance(value, int | float | Tensor) else 0.0


def _read_group(index: int, group: Group) -> GroupReading:
    settings = {key: number(group.get(key)) for key in ("lr", "eps", "weight_decay")}
    return GroupReading(index=index, **settings)


def read_groups(members: Iterable[Member], first_index: int = 0) -> dict[str, GroupReading]:
    """Return each tensor's group, by name. The groups are numbered from `first_index`."""
    return {m.name: _read_group(first_index + m.group_index, m.group) for m in members}


class SteppedSettings:
    """Reads the groups inside each step, after the optimizer's own hooks, which may scale them."""

    def __init__(self) -> None:
        self._readings: dict[int, GroupReading] = {}
        """By the id of a group, and of each tensor in it. ZeRO's groups hold other tensors."""

    def _read(self, optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            # A group that is made for one step may name the tensors that its shards stand for.
            keys = map(id, (group, *group["params"], *group.get("model_params", ())))
            self._readings |= dict.fromkeys(keys, _read_group(0, group))

    @contextmanager
    def attached(self, optimizer: Optimizer) -> Iterator[None]:
        with ExitStack() as hooks:
            for part in getattr(optimizer, "parts", [optimizer]):
                if isinstance(part, Optimizer):
                    hooks.enter_context(part.register_step_pre_hook(self._read))
            yield

    def of(self, members: Iterable[Member]) -> dict[str, GroupReading]:
        """Return the settings of each tensor's last step, if it has taken one."""
        settings = {}
        for name, parameter, group, _ in members:
            if reading := self._readings.get(id(parameter)) or self._readings.get(id(group)):
                settings[name] = reading
        return settings
