"""Read the settings in an optimizer's groups."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.records import GroupReading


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


@contextmanager
def reading_decays(
    optimizer: Optimizer, names: Mapping[Tensor, str], decays: dict[str, float]
) -> Iterator[None]:
    """Fill `decays` inside a step, after the optimizer's own hooks, which may scale `lr`."""

    def read(stepping: Optimizer, *_: Any) -> None:
        for group in stepping.param_groups:
            if decay := number(group.get("lr")) * number(group.get("weight_decay")):
                for name in filter(None, map(names.get, group["params"])):
                    decays.setdefault(name, decay)

    with ExitStack() as hooks:
        for part in getattr(optimizer, "parts", [optimizer]):
            if isinstance(part, Optimizer):
                hooks.enter_context(part.register_step_pre_hook(read))
        yield
