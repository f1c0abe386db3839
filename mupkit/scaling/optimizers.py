"""Optimizers whose tensors keep muP's factors when a scheduler writes one lr into all groups.

A group's `lr` holds the base model's, which is what schedulers read and write. It is divided by the
group's `width_mult` only while `step()` runs.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mupkit.compat import step_pre_hooks
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling import frozen, optimizer_state
from mupkit.scaling.choice import OptimizerKind
from mupkit.scaling.construct import OWN_KEYS, Group
from mupkit.scaling.fresh_init import examine_at_first_step
from mupkit.scaling.groups import TUNED_LR, Grouper, Listed, group_model, listed
from mupkit.scaling.live import read_live
from mupkit.scaling.patch import patched_root
from mupkit.scaling.stepping import ScaledSteps


class _Source:
    """Where an optimizer's groups came from. A pickle leaves it out, or it would hold the model."""

    def __init__(self, model: nn.Module | None = None, grouper: Grouper | None = None) -> None:
        self._model, self.grouper = None if model is None else weakref.ref(model), grouper

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Source":
        return _Source(memo.get(id(self.model)), self.grouper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Source, ()

    def split(self, given: Listed) -> list[Group]:
        """Groups that hold the base model's `lr`."""
        if "width_mult" in given.settings:  # from param_groups
            lr = given.settings.get(TUNED_LR, given.settings["lr"] * given.settings["width_mult"])
            return [given.settings | {"params": given.parameters, "lr": lr}]
        if self.model is None or self.grouper is None:
            raise MupkitError(
                "This optimizer was copied or loaded apart from its model, so it cannot scale a "
                "new group. Add those of mupkit.param_groups(model, groups=..., partial=True)."
            )
        live = read_live(self.model)
        known = set(live.parameters.values())
        planned = [parameter for parameter in given.parameters if parameter in known]
        groups = self.grouper.split(live, [Listed(planned, given.settings)])
        if others := [parameter for parameter in given.parameters if parameter not in known]:
            message = f"The plan lacks {len(others)} of the added tensors, which are not scaled."
            warnings.warn(message, MupkitWarning, stacklevel=3)
            groups.append(given.settings | {"params": others, "width_mult": 1.0})
        return groups


class _Method:
    """Stands in for a bound method, and holds the optimizer weakly so that it is freed at once."""

    def __init__(self, optimizer: Optimizer, function: Callable[..., Any]) -> None:
        self._optimizer, self.__func__ = weakref.ref(optimizer), function
        self.__signature__ = inspect.signature(partial(function, None))
        self.__name__ = function.__name__

    @property
    def __self__(self) -> Optimizer | None:
        return self._optimizer()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)


def _stand_in_methods(optimizer: Optimizer, steps: ScaledSteps, source: _Source) -> None:
    """Its class stays, since ZeRO checks it."""

    @wraps(type(optimizer).step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(self).step(self, *args, **kwargs)
        finally:  # a step that raises never reaches its post-hook
            steps.restore(self)

    def add_param_group(self: Optimizer, param_group: Group) -> None:
        given, is_divided = listed(param_group), steps.scheduler_divides()
        groups, new = source.split(given), set(given.parameters)
        held = (p for group in self.param_groups for p in group["params"][: group.get("trainable")])
        if not new.isdisjoint(held):
            raise MupkitError("add_param_group lists a tensor that this optimizer steps already.")
        frozen.release(self, new)
        steps.scale_written_decay()
        for group in groups:
            type(self).add_param_group(self, {k: group[k] for k in group if k not in OWN_KEYS})
            added = self.param_groups[-1]
            added |= {key: group[key] for key in OWN_KEYS if key in group}
            added["base_lr"] = float(added["lr"])
            if is_divided:
                added["lr"] = added["lr"] / added["width_mult"]
        steps.watch(self)

    def reduce(self: Optimizer, protocol: int) -> tuple[Any, ...]:
        """A copied or pickled optimizer would otherwise lose its hooks, and the scaling."""
        return _rebuild, (type(self), self.__getstate__(), steps.stated, source)

    methods: dict[str, Any] = {
        "step": step,
        "add_param_group": add_param_group,
        "__reduce_ex__": reduce,
    }
    vars(optimizer).update({name: _Method(optimizer, method) for name, method in methods.items()})


def _hook(optimizer: Optimizer, scheduler_divides: bool | None, source: _Source) -> Optimizer:
    steps = ScaledSteps(optimizer, scheduler_divides)
    optimizer.register_step_pre_hook(steps.before_step)
    optimizer.register_step_post_hook(steps.after_step)
    optimizer.register_state_dict_pre_hook(steps.before_saving)
    optimizer.register_state_dict_post_hook(partial(optimizer_state.on_save, steps))
    optimizer.register_load_state_dict_pre_hook(partial(optimizer_state.on_load, steps))
    optimizer.register_load_state_dict_post_hook(steps.start)
    _stand_in_methods(optimizer, steps, source)
    return optimizer


def _rebuild(
    kind: type[Optimizer],
    state: dict[str, Any],
    scheduler_divides: bool | None = None,
    source: _Source | None = None,
) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    _hook(optimizer, scheduler_divides, source or _Source())
    if steps := _scaled_steps(optimizer):
        steps.doubt_learning_rates()
    return optimizer


def divide_during_step(
    optimizer: Optimizer, model: nn.Module, grouper: Grouper, scheduler_divides: bool | None = None
) -> Optimizer:
    """Hook an optimizer whose groups hold base rates."""
    for group in optimizer.param_groups:
        group.setdefault("base_lr", float(group["lr"]))
        if scheduler_divides:
            group["lr"] = group["lr"] / group["width_mult"]
    return _hook(optimizer, scheduler_divides, _Source(patched_root(model), grouper))


def _scaled_steps(optimizer: Optimizer) -> ScaledSteps | None:
    owners = (getattr(hook, "__self__", None) for hook in step_pre_hooks(optimizer))
    return next((owner for owner in owners if isinstance(owner, ScaledSteps)), None)


def divides_during_step(optimizer: Optimizer) -> bool:
    return _scaled_steps(optimizer) is not None


def lr_divisors(optimizer: Optimizer) -> list[float]:
    """What each group's `lr` will be divided by, in the step that is about to begin."""
    steps = _scaled_steps(optimizer)
    divides = steps is not None and not steps.scheduler_divides()
    return [group.get("width_mult", 1.0) if divides else 1.0 for group in optimizer.param_groups]


def regroup_frozen(optimizer: Optimizer) -> None:
    """Before ZeRO flattens the groups: drop what is frozen, and give the rest groups of its own."""
    hosts = [host for host in optimizer.param_groups if frozen.guests(host)]
    unfrozen = [group for host in hosts for group in frozen.own_groups(host)]
    frozen.release(optimizer, {tensor for host in hosts for tensor, _ in frozen.guests(host)})
    optimizer.param_groups += unfrozen
    if steps := _scaled_steps(optimizer):
        steps.watch(optimizer)


def make_optimizer(
    model: nn.Module,
    optimizer: OptimizerKind = "adamw",
    lr: float = 1e-3,
    *,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    adamw: Mapping[str, Any] | None = None,
    partial: bool = False,
    scheduler_divides: bool | None = None,
    **options: Any,
) -> Optimizer:
    """Make an optimizer for a patched model, given the settings tuned at the base width.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.
        optimizer: "adamw", "adam", "sgd", "muon", or any optimizer class. A class takes a few steps
            on made-up tensors, and its rule follows from them. A Muon that steps matrices only
            gets the hidden ones, and AdamW the rest.
        lr: The base model's learning rate.
        family: "adam" or "sgd": the rule for a class that cannot be tried in that way.
        groups: Your own parameter groups. Each is split further and keeps its settings.
        no_decay: Name patterns of parameters that take no weight decay.
        decay_exponent: Decay is multiplied by `width_mult` to this power.
        scale_eps: Shrink Adam's eps along with the gradients. `mup` does not.
        adamw: `lr`, `weight_decay`, `betas` or `eps` for the tensors that Muon leaves to AdamW.
        partial: Let `groups` leave tensors out, for another optimizer to step.
        scheduler_divides: Whether your scheduler writes lr / width_mult, as GPT-NeoX's does. By
            default the groups' learning rates show it, and there is a warning if they do not.
        **options: Passed to the optimizer, as `weight_decay`, `betas` or `momentum`.

    Returns:
        The optimizer. Each group's `lr` holds the base value, and is divided by the group's
        `width_mult` only while `step()` runs, so a scheduler may write one value into all groups.

    Raises:
        MupkitError: If the model has no plan, the optimizer or a tensor has no rule, `groups`
            leaves out a trainable tensor, or a layer was initialized again after the patch.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> optimizer = mupkit.make_optimizer(model, "adamw", lr=0.004, weight_decay=0.1)
        >>> sorted({(group["lr"], group["width_mult"]) for group in optimizer.param_groups})
        [(0.004, 1.0), (0.004, 4.0)]
    """
    rules = no_decay, decay_exponent, scale_eps, adamw, partial
    grouped = group_model(model, optimizer, family, groups, *rules, lr=lr, **options)
    made, waiting = grouped.grouper.choice.build(grouped.groups), grouped.frozen()
    for group in (*made.param_groups, *waiting):
        group["base_lr"] = float(group["lr"])
    frozen.host_frozen(made.param_groups, waiting)
    examine_at_first_step(model, made)
    return divide_during_step(made, model, grouped.grouper, scheduler_divides)
