"""Frozen tensors in an optimizer, which step at their planned rate once they are unfrozen.

Schedulers and stored states count the groups, so a frozen tensor gets none of its own. It is listed
at the end of a trainable group, its host, and is taken into a group apart for the length of a step.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from mupkit.errors import MupkitWarning
from mupkit.scaling.construct import Group
from mupkit.trace.heap import instances

FROZEN = "frozen"
"""A host's key: for each frozen tensor at its end, the settings in which that one differs."""


def _differences(group: Group, host: Group) -> Group:
    differing = {}
    for key, value in group.items():
        other = host.get(key)
        if key != "params" and value is not other and (isinstance(value, Tensor) or value != other):
            differing[key] = value
    # None stands for a key of the host's that does not apply.
    centers = {key: None for key in host if key.endswith("_center") and key not in group}
    return differing | centers


def host_frozen(hosts: Sequence[Group], groups: Sequence[Group]) -> None:
    """Each of `groups` goes to the host that is most like it."""
    for group in groups:
        host = min(hosts, key=lambda host: len(_differences(group, host)))
        settings = _differences(group, host)
        settings.pop("lr", None)
        if settings.get("weight_decay") and host.get("weight_decay"):
            settings["decay_ratio"] = settings.pop("weight_decay") / host["weight_decay"]
        host["params"] += group["params"]
        host[FROZEN] = [*host.get(FROZEN, ()), *[settings] * len(group["params"])]
        host.setdefault("trainable", len(host["params"]) - len(host[FROZEN]))


def guests(host: Group) -> list[tuple[Tensor, Group]]:
    """None, if ZeRO has flattened the group."""
    if FROZEN not in host or len(host["params"]) != host["trainable"] + len(host[FROZEN]):
        return []
    return list(zip(host["params"][host["trainable"] :], host[FROZEN], strict=True))


def release(optimizer: Optimizer, tensors: Collection[Tensor]) -> None:
    """Take these out of their hosts."""
    for host in filter(guests, optimizer.param_groups):
        kept = [(tensor, settings) for tensor, settings in guests(host) if tensor not in tensors]
        host["params"] = host["params"][: host["trainable"]] + [tensor for tensor, _ in kept]
        host[FROZEN] = [settings for _, settings in kept]


def own_groups(host: Group, *, without: Collection[Tensor] = ()) -> Iterator[Group]:
    """For the tensors that were unfrozen. They follow the schedule of their host."""
    members: dict[int, Group] = {}
    for tensor, settings in guests(host):
        if tensor.requires_grad and tensor not in without:
            members.setdefault(id(settings), host | settings | {"params": []})["params"].append(
                tensor
            )
    for group in members.values():
        if host["base_lr"]:
            group["lr"] = host["lr"] * (group["base_lr"] / host["base_lr"])
        if "decay_ratio" in group:
            group["weight_decay"] = host["weight_decay"] * group.pop("decay_ratio")
        absent = {
            FROZEN,
            "trainable",
            *(k for k in group if k.endswith("_center") and not group[k]),
        }
        yield {key: value for key, value in group.items() if key not in absent}


def held_elsewhere(optimizer: Optimizer, tensors: Collection[Tensor]) -> set[Tensor]:
    """Freezing is also how a model is divided between two optimizers."""
    own, held = set(map(id, optimizer.param_groups)), set()
    for other in instances(Optimizer, beside=optimizer):
        for group in vars(other).get("param_groups", ()):
            if id(group) not in own:
                members = group["params"][: group.get("trainable")]
                held |= {tensor for tensor in members if tensor in tensors}
    if held:
        message = (
            f"{len(held)} tensors were frozen when this optimizer was made, and another optimizer "
            "holds them, so this one leaves them alone. If it should step them, call "
            "add_param_group."
        )
        warnings.warn(message, MupkitWarning, stacklevel=6)
    return held
