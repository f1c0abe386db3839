"""Verify a model's first updates, and then leave."""

from __future__ import annotations

import statistics
import weakref
from collections import Counter, defaultdict
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.clipping import ClippingTest
from mupkit.scaling.runtime.ratios import TELLING, near, times_applied
from mupkit.scaling.runtime.samples import gradient_step, is_capturing, sample, sign_step
from mupkit.standalone.plan import SETTINGS
from mupkit.standalone.rule import Rule

_UPDATES = 3  # clipping shows only from one to the next
_ROUNDED_RATE = 1.05  # a rate that is measured on weights in bf16 may be off by this
CLIP_BY_TORCH = (
    "Clip with torch.nn.utils.clip_grad_norm_, which mup_setup replaces as it is installed, or not "
    "at all."
)
_ANY_OPTIMIZER = (
    "Call mup_setup.install() before the optimizer is made, or use mup_setup.make_optimizer."
)
_STEPS = {
    "torch.Adam": "adam",
    "torch.AdamW": "adam",
    "torch.Muon": "muon",
    "torch.SGD": "sgd",
    "apex.FusedAdam": "adam",
    "deepspeed.DeepSpeedCPUAdam": "adam",
    "deepspeed.FusedAdam": "adam",
}


def require_planned_step(optimizer: Any, name: str, rule: Rule) -> None:
    """Raise if a well-known optimizer steps a tensor otherwise than its factors assume."""
    kind = type(optimizer)
    step = _STEPS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}", rule.step)
    if step != rule.step:
        raise MupkitError(
            f"{kind.__name__} steps {name}, whose factors are for a step of the kind "
            f"{rule.step!r}. Make the file again, with this optimizer."
        )


def require_decoupled_decay(optimizer: Any, rules: dict[Tensor, tuple[str, Rule]]) -> None:
    """Raise if Adam adds its decay to the gradient, where no factor can keep its effect."""
    for group in optimizer.param_groups:
        is_torchs = type(optimizer) is torch.optim.Adam and not group.get("decoupled_weight_decay")
        is_l2 = is_torchs or not getattr(optimizer, "adam_w_mode", True)
        if is_l2 and group.get("weight_decay") and any(r.decay != 1 for _, r in rules.values()):
            raise MupkitError("This Adam adds its decay to the gradient. Use AdamW.")


def _all_applied(times: int, rates: list[tuple[float, float]]) -> bool | None:
    """Return whether (factor, rate) pairs hold each factor so many times. None if none tells."""
    top_factor, top_rate = max(rates, default=(1.0, 1.0))
    ratios = [(rate / top_rate, factor / top_factor) for factor, rate in rates if factor]
    if all(near(planned, 1, TELLING) for _, planned in ratios):
        return None
    return all(
        near(found, 1, TELLING)
        if near(planned, 1, TELLING)
        else times_applied(found, planned, _ROUNDED_RATE) == times
        for found, planned in ratios
    )


def _usual_rates(rates: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return each factor once, with the rate of most of its tensors."""
    by_factor = defaultdict(list)
    for factor, rate in rates:
        by_factor[float(f"{factor:.6g}")].append(rate)
    return [(factor, statistics.median_high(found)) for factor, found in by_factor.items()]


class _Witness:
    """Says that a backward pass has begun, after which any update of the last one is over."""

    __torch_unserializable__ = True  # or pickling its tensor would warn

    def __init__(self, updates: FirstUpdates) -> None:
        self._updates = weakref.ref(updates)

    def __call__(self, gradient: Tensor) -> None:
        updates = self._updates()
        if updates and not is_capturing():
            updates.look(updates.rules)


class FirstUpdates:
    """Raises if the tensors move without their factors.

    `on_first` is called once they have moved with them.
    """

    def __init__(self, on_first: Callable[[], None]) -> None:
        self.rules: dict[Tensor, tuple[str, Rule]] = {}
        self.is_scaled = False
        """Whether this file applies the factors, and not the trainer."""
        self.strays_allowed = 0
        self.moves: Counter[Tensor] = Counter()
        self._on_first: Callable[[], None] | None = on_first
        self._before: dict[Tensor, Tensor | None] = {}
        self._lrs: dict[Tensor, tuple[float, float]] = {}
        """Of each tensor's last step: the script's learning rate, and the one that was used."""
        self._measured: dict[Tensor, float] = {}
        self._stated: dict[Tensor, float] = {}
        """Both are the rate of a tensor's first update, over the script's if that is scaled."""
        self._given: dict[Tensor, float] = {}
        """The script's first learning rate for each tensor that this rank steps."""
        self.clipping = ClippingTest(CLIP_BY_TORCH)
        self._handle: Any = None

    @property
    def is_done(self) -> bool:
        return max(self.moves.values(), default=0) >= _UPDATES

    def follow(self, rules: dict[Tensor, tuple[str, Rule]]) -> None:
        """Take the model's tensors as they are now."""
        self.rules = {tensor: named for tensor, named in rules.items() if tensor.requires_grad}
        self._before = {}
        if self._handle:
            self._handle.remove()
        if self.rules and not self.is_done:
            # The last gets the first gradient, and a matrix is hardly ever left unused.
            last = max(reversed(self.rules), key=lambda t: len(self.rules[t][1].shape) > 1)
            self._handle = last.register_hook(_Witness(self))

    def before_update(self, lrs: dict[Tensor, tuple[float, float]]) -> None:
        self._lrs.update({tensor: pair for tensor, pair in lrs.items() if pair[0]})
        self._given = {
            **{tensor: own for tensor, (own, used) in lrs.items() if used},
            **self._given,
        }
        if self.is_scaled:
            self._require_factors_once()
        if any(self.rules[tensor][1].step == "sgd" for tensor in lrs if tensor in self.rules):
            self.clipping.read({tensor: rule.clip for tensor, (_, rule) in self.rules.items()})

    def look(self, tensors: Iterable[Tensor]) -> None:
        """Judge how these tensors have moved since the last look at them."""
        moved = {}
        for tensor in [tensor for tensor in tensors if tensor in self.rules and not self.is_done]:
            before, after = self._before.get(tensor), sample(tensor)
            self._before[tensor] = after
            if before is None or after is None or before.shape != after.shape:
                continue
            if not torch.equal(before.to(after), after):
                moved[tensor] = before, after
        self.clipping.end_update(has_moved=bool(moved))
        if self.is_scaled:
            self._require_stepped([tensor for tensor in moved if tensor not in self._lrs])
            moved = {tensor: pair for tensor, pair in moved.items() if tensor in self._lrs}
        for tensor, (before, after) in moved.items():
            if not self.moves[tensor]:
                self._read_rate(tensor, before, after)
        self.moves.update(list(moved))
        self._require_factors()
        if moved and self._on_first:
            self._on_first()
            self._on_first = None
        if self.is_done:
            self._before = {}
            self._handle.remove()

    def _require_stepped(self, strays: list[Tensor]) -> None:
        """Raise if tensors move outside the scaled step. A load, or SAM's trial step, may once."""
        names = [name for name, rule in map(self.rules.__getitem__, strays) if rule.lr != 1]
        self.strays_allowed -= bool(names)
        if names and self.strays_allowed < 0:
            raise MupkitError(
                f"{names[0]} has moved, and its factors were lost: it is updated by hand, or by an "
                "optimizer in which mup_setup cannot find it. Step the model's own tensors, or "
                f"plain copies of them, with a torch optimizer. {_ANY_OPTIMIZER}"
            )

    def _read_rate(self, tensor: Tensor, before: Tensor, after: Tensor) -> None:
        own, used = self._lrs.get(tensor, (1.0, 0.0))
        unit = own if self.is_scaled else 1.0
        gradient = sample(tensor.grad)
        if rate := gradient_step(before, after, gradient) or sign_step(before, after):
            self._measured[tensor] = rate / unit
        if used:
            self._stated[tensor] = used / unit

    def _require_factors_once(self) -> None:
        """Raise if tensors that had one rate when this file was made now come with muP's."""
        by_group = defaultdict(list)
        for tensor, (_, rule) in self.rules.items():
            if tensor in self._given and rule.group is not None:
                by_group[rule.group, rule.step].append((rule, self._given[tensor]))
        for members in by_group.values():
            # muP by hand has its multipliers elsewhere, and forms differ in the readout's rate.
            by_hand = _usual_rates((rule.unfolded_lr, rate) for rule, rate in members)
            by_rule = [(rule.lr, rate) for rule, rate in members]
            if _all_applied(1, by_hand) or (SETTINGS and _all_applied(1, by_rule)):
                raise MupkitError(
                    "The optimizer's groups hold muP's factors, and this file applies them again. "
                    "Give all groups the base learning rate. If the script has been given muP, "
                    "run it without this file, or make the file again."
                )

    def _require_factors(self) -> None:
        """Raise if tensors with different factors have all taken the same step."""
        for rates in (self._measured, self._stated):
            factors = {t: rule.lr for t, (_, rule) in self.rules.items() if t in rates and rule.lr}
            is_lost = _all_applied(0, [(factor, rates[t]) for t, factor in factors.items()])
            if is_lost is None:
                continue
            if not is_lost:
                return
            low, high = (pick(factors, key=factors.__getitem__) for pick in (min, max))
            cause = "The optimizer does not step by its groups' lr." if self.is_scaled else ""
            raise MupkitError(
                f"The factors were lost: {self.rules[low][0]} has stepped at the rate of "
                f"{self.rules[high][0]}, and should at {factors[low] / factors[high]:.3g} times "
                f"that. {cause or _ANY_OPTIMIZER}"
            )
