"""The guard: raise if a model's first updates are not muP's, and then leave."""

from __future__ import annotations

import math
from typing import Any, Iterable

from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.clipping import ClippingTest
from mupkit.scaling.runtime.group_step import frozen_members
from mupkit.scaling.runtime.later_steps import watch_clipping, watch_schedule
from mupkit.scaling.runtime.rates import LrFactors, Stepper, cause, judge, read_rate, steppers_of
from mupkit.scaling.runtime.samples import sample
from mupkit.scaling.runtime.updates import Update, UpdateWatch, log, members_of

_MOST_IDLE_PASSES = 4096  # that move no weight, as in a warm-up or under gradient accumulation
_CLIP_RIGHTLY = "Clip with mupkit.clip_grad_norm_(model, max_norm), or pass fold=False."


class Guard(UpdateWatch):
    """Holds one model's first `steps` updates to a plan, which a subclass knows.

    A guard that `is_strict` stays for all of them, and wants every tensor to be stepped.
    """

    def __init__(self, model: nn.Module, steps: int, is_strict: bool) -> None:
        super().__init__(model)
        self.steps, self.is_strict = steps, is_strict
        self.is_resumed = self.has_optimizer_state = self._has_verified = False
        self.updates = self._idle_passes = 0
        self.gaps: list[str] = []
        """What could not be verified of the weights."""
        self._former: dict[int, tuple[str, Any]] = {}
        """By id, the name and the shape of each tensor that is or was the model's."""
        self._optimizers: set[int] = set()
        self._unfrozen: set[str] = set()
        self._is_measured: dict[str, bool] = {}
        self._clipping = ClippingTest(_CLIP_RIGHTLY)

    def verify(self, weights: dict[str, Tensor]) -> None:
        """Raise unless the model's tensors, of which these are samples, are the plan's."""
        raise NotImplementedError

    def factors(self) -> dict[str, LrFactors]:
        """Return the plan's, by the names that the model's parameters have now."""
        raise NotImplementedError

    def absorbed(self) -> dict[Tensor, float]:
        """Return the multiplier that is folded into each parameter."""
        raise NotImplementedError

    def listed(self, tensors: Iterable[str]) -> str:
        return ", ".join(tensors)

    def arm(self, parameters: dict[str, nn.Parameter]) -> None:
        self._former.update({id(p): (name, p.shape) for name, p in parameters.items()})
        super().arm(parameters)

    def note_load(self) -> None:
        """Note that the weights are a checkpoint's from here on, and did not move by an update."""
        self.is_resumed, self.before = True, None

    def on_any_step(self, optimizer: Any, held: dict[str, nn.Parameter]) -> None:
        self._require_current_tensors(optimizer)
        if id(optimizer) not in self._optimizers and (held or self.has_gradient):
            self._optimizers.add(id(optimizer))
            watch_schedule(optimizer)
            state = next(iter(optimizer.state.values()), None)
            # DeepSpeed may have taken one step as it started.
            if isinstance(state, dict) and float(state.get("step", 0)) > 1:
                self.is_resumed = self.has_optimizer_state = True

    def _require_current_tensors(self, optimizer: Any) -> None:
        members = members_of(optimizer)
        parameters = self.parameters()
        stale = []
        for key in members.keys() & self._former.keys() - set(map(id, parameters.values())):
            (name, shape), tensor = self._former[key], members[key]
            current = parameters.get(name)
            is_left_out = current is not None and id(current) not in members
            # A later tensor may have a freed one's id, but hardly its shape and no gradient too.
            is_former = tensor.shape == shape and tensor.grad is None
            if is_former and is_left_out and parameters[name].grad is not None:
                stale.append(name)
        if stale:
            raise MupkitError(
                f"The optimizer holds a former {self.listed(n for n in parameters if n in stale)}, "
                "which was replaced, resized or sharded after the optimizer was made. Make the "
                "optimizer after that change."
            )

    def on_own_step(self, optimizer: Any, *, has_gradients: bool) -> None:
        # A step at a rate of zero may only make the state that a checkpoint then fills.
        if any(group.get("lr", 0) != 0 for group in optimizer.param_groups):
            self._verify()
        if has_gradients:
            self._read_clipping(optimizer)

    def on_moved(self, optimizer: Any, held: dict[str, nn.Parameter]) -> None:
        self._read_clipping(optimizer)
        carried = {id(p) for group in optimizer.param_groups for p, _ in frozen_members(group)}
        self._unfrozen.update(name for name, p in held.items() if id(p) in carried)
        # Freezing is also how a model is divided between two optimizers.
        shared = (name for name in held if self.stepped_by.get(name) not in (None, id(optimizer)))
        if twice := [name for name in shared if name in self._unfrozen]:
            raise MupkitError(
                f"Two optimizers step {self.listed(twice)}: that of make_optimizer takes up a "
                "frozen tensor once it is unfrozen. Leave it out of groups=, and pass partial=True."
            )

    def _read_clipping(self, optimizer: Any) -> None:
        if any(stepper.is_proportional for stepper in steppers_of(optimizer)):
            was_needed, absorbed = self._clipping.is_needed, self.absorbed()
            self._clipping.read(absorbed)
            if self._clipping.is_needed and not (was_needed or self._clipping.is_blind):
                watch_clipping(optimizer, absorbed, _CLIP_RIGHTLY)

    def _verify(self) -> None:
        if not self._has_verified:
            self.verify(self.before or {})
            self._has_verified = True

    def on_update(self, update: Update) -> None:
        self._clipping.end_update(has_moved=bool(update.moved))
        if not update.moved:
            self._idle_passes += 1
            if self._idle_passes > _MOST_IDLE_PASSES:
                self._finish(update)
            return
        self.updates += 1
        steppers = update.steppers or self._master_steppers(update.others)
        self._judge(update, steppers)
        if self.updates >= self.steps or self._is_settled(steppers):
            self._finish(update)

    def _master_steppers(self, others: list[Stepper]) -> dict[str, Stepper]:
        """Return what stepped master copies, if it does not matter which group held which."""
        if any(other.is_proportional for other in others):
            self._clipping.is_blind |= any(factor != 1 for factor in self.absorbed().values())
        scaled = [other for other in others if other.is_scaled]
        if scaled or len({(other.class_name, other.lr) for other in others}) == 1:
            return dict.fromkeys(self.has_gradient, (scaled or others)[0])
        return {}

    def _judge(self, update: Update, steppers: dict[str, Stepper]) -> None:
        if update.steppers or update.others:
            self._verify()
        parameters = self.parameters()
        factors = self.factors()
        rates = {}
        for name in factors.keys() & {*update.moved, *steppers}:
            stepper = steppers.get(name)
            is_elsewhere = name not in update.samples  # another rank holds all of it
            is_scaled_copy = not update.steppers and stepper is not None and stepper.is_scaled
            self._is_measured.setdefault(name, is_elsewhere or is_scaled_copy)
            if not (is_elsewhere or is_scaled_copy):
                gradient = sample(parameters[name].grad)
                if rate := read_rate(*update.samples[name], gradient, stepper, factors[name]):
                    rates[name] = rate
        if rates:
            self._verify()
        excesses = judge(rates)
        self._is_measured.update(dict.fromkeys(excesses, True))
        if off := [name for name in parameters if excesses.get(name, 1) != 1]:
            worst = max(off, key=lambda name: abs(math.log(excesses[name])))
            raise MupkitError(
                f"The step of {self.listed(off)} departs from the plan: in update {self.updates}, "
                f"{worst} has {excesses[worst]:.3g} times its planned learning rate, next to the "
                f"other tensors. {cause(rates[worst].stepper)}"
            )

    def _is_settled(self, steppers: dict[str, Stepper]) -> bool:
        """Whether the guard may leave early.

        No scheduler can undo a scaled step, so one update of it shows all that there is.
        """
        is_scaled = bool(steppers) and all(stepper.is_scaled for stepper in steppers.values())
        needs_more = self.is_strict or self._clipping.is_needed or self._unfrozen
        return is_scaled and self.has_gradient <= steppers.keys() and not needs_more

    def _finish(self, update: Update) -> None:
        self.leave()
        names = [n for n in self.parameters() if n in self.has_gradient or n in self._is_measured]
        left_out = [name for name in names if name not in self._is_measured]
        if left_out and self.is_strict and update.steppers:
            raise MupkitError(
                f"No optimizer steps {self.listed(left_out)}. Add it to one, or set "
                "requires_grad=False."
            )
        gaps = [*self.gaps] if self._has_verified else ["the init"]
        if unmeasured := [name for name in names if not self._is_measured.get(name)]:
            gaps.append(f"the step of {self.listed(unmeasured)}")
        if self._clipping.is_blind:
            gaps.append("the clipping, which under SGD must be by mupkit.clip_grad_norm_")
        if gaps:
            log.warning("mupkit's guard saw no fault, but could not verify %s.", "; ".join(gaps))
        else:
            what = "ties and steps" if self.is_resumed else "ties, init and steps"
            log.info("muP verified: the %s of %d tensors.", what, len(names))
