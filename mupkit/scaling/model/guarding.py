"""Hold a patched model's first updates to its plan."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.errors import MupkitError, is_diagnosing
from mupkit.scaling.model import forms, fresh_init, patch, skipped_readout
from mupkit.scaling.model.matching import Matched, match_plan
from mupkit.scaling.runtime.guard import Guard
from mupkit.scaling.runtime.rates import LrFactors
from mupkit.util import compat, names

_GUARD = "_mupkit_guard"
UPDATES = 3


class PlanGuard(Guard):
    """Lives on its model until it leaves. A copy of the model has a guard of its own."""

    def __init__(self, root: nn.Module, steps: int, is_strict: bool, witnesses: list[Any]) -> None:
        super().__init__(root, steps, is_strict)
        self._witnesses = witnesses

    def __getstate__(self) -> tuple[Any, ...]:
        arguments = self.model, self.steps, self.is_strict, self._witnesses
        return arguments, self.is_resumed or self.updates > 0, self.parameters()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Arm the copy's guard. Its model is not whole yet, so the parameters are given apart."""
        arguments, is_resumed, parameters = state
        PlanGuard.__init__(self, *arguments)
        self.is_resumed = is_resumed
        self.arm(parameters)

    def leave(self) -> None:
        super().leave()
        while self._witnesses:
            self._witnesses.pop().remove()
        if self.model is not None and self.updates:
            fresh_init.mark_trained(self.model)
        if self.model is not None and not self.is_armed and guard_of(self.model) is self:
            del vars(self.model)[_GUARD]

    def is_muted(self) -> bool:
        return is_diagnosing()

    def listed(self, tensors: Iterable[str]) -> str:
        among = [*map(compat.unwrap, self.parameters())]
        return names.summarize(map(compat.unwrap, tensors), among)

    def _planned_names(self, matched: Matched) -> dict[str, str]:
        """Return the plan's name for each parameter, by the name that it has now."""
        planned = {id(parameter): name for name, parameter in matched.parameters.items()}
        return {now: planned[id(p)] for now, p in self.parameters().items() if id(p) in planned}

    def factors(self) -> dict[str, LrFactors]:
        matched = match_plan(self.model)
        return {
            now: LrFactors(matched.plan.factor(name, "adamw"), matched.plan.factor(name, "sgd"))
            for now, name in self._planned_names(matched).items()
        }

    def absorbed(self) -> dict[Tensor, float]:
        return absorbed_factors(self.model) if patch.plan_of(self.model).folded else {}

    def verify(self, weights: dict[str, Tensor]) -> None:
        root = self.model
        plan = patch.plan_of(root)
        matched = match_plan(root)
        if not plan.is_at_base:
            matched.require_rules(only_wide=True)
        skipped_readout.require_called(root)
        planned = self._planned_names(matched)
        samples = {planned[n]: values for n, values in weights.items() if n in planned}
        samples = {name: values for name, values in samples.items() if name in plan.tensors}
        if not all(values.isfinite().all() for values in samples.values()):
            return  # the loss will show it
        if not self.has_optimizer_state:
            fresh_init.require_planned_rows(matched)
        if not self.is_resumed and not fresh_init.require_planned_init(root, matched, samples):
            self.is_resumed = True
            self.gaps = forms.require_own_form(plan, samples, {})  # no load was seen


def absorbed_factors(model: nn.Module) -> dict[Tensor, float]:
    """Return the multiplier that is in each of the model's parameters."""
    matched = match_plan(model)
    factors = {id(p): matched.plan.tensors[name].absorbed for name, p in matched.parameters.items()}
    return {parameter: factors.get(id(parameter), 1.0) for parameter in model.parameters()}


def guard_of(root: nn.Module) -> PlanGuard | None:
    return vars(root).get(_GUARD)


def start(root: nn.Module, steps: int = UPDATES, *, is_strict: bool = False) -> None:
    if earlier := guard_of(root):
        earlier.leave()
    started = vars(root)[_GUARD] = PlanGuard(
        root, steps, is_strict, skipped_readout.watch_readouts(root)
    )
    started.is_resumed = fresh_init.is_trained(root)
    started.arm(started.parameters())


def follow(root: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Tell the guard, if it is still there, of tensors that are new and of their optimizer."""
    if (active := guard_of(root)) and not active.is_done:
        active.arm(active.parameters())
        if optimizer is not None:
            active.note_scaled_step(optimizer)


def guard(model: nn.Module, steps: int = UPDATES) -> None:
    """Guard a patched model's next updates. `parametrize` does that for the first ones.

    This guard stays for all its steps, and also raises if no optimizer steps a trainable tensor.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped, compiled or sharded.
        steps: How many updates to watch. Those that move no weight do not count.

    Returns:
        Nothing.

    Raises:
        MupkitError: At once, if the model has no plan. From the loop, if a tensor, its init or its
            step is not the planned one; the message names it.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> mupkit.guard(model, steps=10)
        >>> ordinary = torch.optim.AdamW(model.parameters())
        >>> model(torch.randn(16, 8)).square().mean().backward()
        >>> ordinary.step()
        Traceback (most recent call last):
        mupkit.errors.MupkitError: The step of 1.weight, 2.weight departs from the plan: ...
    """
    if not isinstance(model, nn.Module):
        raise MupkitError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 1:
        raise MupkitError(f"steps must be a positive integer, not {steps!r}.")
    start(patch.patched_root(model), steps, is_strict=True)
