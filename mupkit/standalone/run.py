"""One model under the plan: its init is rescaled once, and its first updates are verified."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.clipping import LaterClipping
from mupkit.scaling.runtime.samples import sample
from mupkit.standalone.constants import multipliers_text, stamp_groups
from mupkit.standalone.first_updates import (
    CLIP_BY_TORCH,
    FirstUpdates,
    require_decoupled_decay,
    require_planned_step,
)
from mupkit.standalone.matching import (
    RULES,
    named_tensors,
    no_rule,
    read_width,
    require_match,
    rule_index,
    shapes_of,
)
from mupkit.standalone.plan import BASE_WIDTH, CONSTANTS, ONE_RATE, UNSEEN, WIDTH, plan
from mupkit.standalone.registry import loaded_tensors, whole_modules
from mupkit.standalone.rule import Rule
from mupkit.standalone.split_step import SplitStep, members_of
from mupkit.standalone.start import Change, Reading, changes_of, read, rescale, state_of

_OUTCOMES = {
    "fresh": "Rescaled the fresh init",
    "rescaled": "Found the init rescaled already",
    "trained": "Left the trained weights as they are",
    "unknown": "Left the resumed weights as they are",
    "loaded": "Left the loaded weights as they are",
}


class Run:
    """`model` is a module, which is held weakly, or a list of (name, tensor) pairs."""

    def __init__(self, model: Any, options: dict[str, float], *, speaks: bool) -> None:
        self._model = (lambda: model) if isinstance(model, list) else weakref.ref(model)
        self._constants = {name: value for name, value in options.items() if name != "width"}
        told = options.get("width")
        if WIDTH and told not in (None, WIDTH):
            raise MupkitError(f"This file is for width {WIDTH} alone, and not {told:g}.")
        self.width = WIDTH or told or read_width(model, shapes_of(model, whole_modules()))
        self._rules = RULES if WIDTH else plan(self.width, **self._constants)
        self.multipliers = multipliers_text(self._constants)
        self.is_stamped: bool | None = None
        """Whether a checkpoint has shown that it was trained with these multipliers."""
        self._speaks = speaks
        self.updates = FirstUpdates(self._announce)
        self.state = "loaded"
        self._left: dict[str, float] = {}
        """The size at which each tensor was left, once it had muP's init."""
        self.require_match()

    @property
    def model(self) -> Any:
        return self._model()

    def tensors(self) -> dict[Tensor, tuple[str, Rule]]:
        """Return the model's tensors that have rules, each with its name."""
        found: dict[Tensor, tuple[str, Rule]] = {}
        for name, tensor in named_tensors([] if self.model is None else self.model):
            if (index := rule_index(name)) is not None:
                found.setdefault(tensor, (name, self._rules[index]))
        return found

    def require_match(self) -> None:
        require_match(self.model, shapes_of(self.model, whole_modules()), self._rules, self.width)

    def require_rules(self, trained: Iterable[Tensor]) -> None:
        """Raise if one of these tensors is the model's, and has no rule."""
        unknown = {tensor for tensor in trained if tensor.requires_grad} - self.tensors().keys()
        for name, tensor in named_tensors(self.model):
            if tensor in unknown:
                raise no_rule(name)

    def readings(self) -> list[Reading]:
        readings = (read(name, tensor, rule) for tensor, (name, rule) in self.tensors().items())
        return list(filter(None, readings))

    def pending_changes(self, *, is_fresh: bool = False) -> list[Change]:
        """Return what would take the freshly drawn tensors to muP's init.

        `is_fresh` is the script's word that none is trained.
        """
        readings = self.readings()
        from_checkpoint = set() if is_fresh else loaded_tensors()
        own = [reading for reading in readings if reading.tensor not in from_checkpoint]
        others = [reading for reading in readings if reading.tensor in from_checkpoint]
        if others and state_of(others) == "fresh" and changes_of(others):
            warnings.warn(
                "mup_setup leaves loaded weights alone, but these look like the script's own "
                "init. To give them muP's, call mup_setup.scale_init(model) after the load.",
                stacklevel=1,
            )
        state = state_of(own) if own else "loaded"
        new = [r for r in own if not (r.name in self._left and r.has_kept(self._left[r.name]))]
        if state == "unknown" and (is_fresh or not new):
            state = "fresh"
        if (self.state, state) != ("fresh", "rescaled"):
            self.state = state
        if state == "rescaled":
            new = [r for r in new if r.name in self._left and not r.rule.drawn]
        return changes_of(new) if state in ("fresh", "rescaled") else []

    def _copies(self) -> list[dict[str, Tensor]]:
        """Return the tensors of any copies of the model as it is now, such as a moving average."""
        ours = dict(named_tensors(self.model))

        def is_same(name: str, tensor: Tensor) -> bool:
            first, second = sample(tensor), sample(ours[name])
            if first is None or second is None or tensor is ours[name]:
                return False
            return torch.equal(first.double(), second.double())

        like = (dict(named_tensors(m)) for m in whole_modules() if type(m) is type(self.model))
        return [t for t in like if t.keys() == ours.keys() and all(map(is_same, t, t.values()))]

    def apply(self, changes: list[Change]) -> None:
        copies = self._copies() if changes else []
        for (name, tensor, rule, _), factor, shift in changes:
            for target in (tensor, *(copy[name] for copy in copies)):
                rescale(name, target, rule, factor, shift)
        if changes:
            self._left = {reading.name: reading.rms for reading in self.readings()}
        self.updates.follow(self.tensors())

    def require_settled(self, *, is_resumed: bool) -> None:
        """Raise unless the weights that are about to be stepped have muP's init, or are trained."""
        changes = self.pending_changes()
        if changes and not is_resumed:
            raise MupkitError(
                f"{changes[0].reading.name} was initialized again, too late to be rescaled. "
                "Initialize the model before its optimizer is made."
            )
        if self.state == "unknown" and not is_resumed:
            raise MupkitError(
                "The weights do not show whether they are fresh or trained, so they were not "
                "rescaled. Load trained ones with load_state_dict, or "
                "call mup_setup.scale_init(model) on fresh ones."
            )

    def _unverified(self) -> Iterator[str]:
        """Yield what this run must have to be muP, and does not show."""
        rules = [rule for _, rule in self.updates.rules.values()]
        if self.width != BASE_WIDTH:
            yield from UNSEEN
        is_new = self.state in ("fresh", "rescaled")
        if not (is_new or self.is_stamped) and any("mult" in name for name in CONSTANTS):
            yield f"the weights were trained with {self.multipliers or 'all multipliers at 1'}"
        if self.state == "fresh" and self._left and all(r.constant is None for r in rules):
            yield "the rescaled weights were untrained, since no gain or bias would show training"
        if self.updates.clipping.is_blind:
            yield "SGD's gradients are clipped by torch's clip_grad_norm_, or not at all"

    def _announce(self) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        if self._speaks:
            constants = "".join(f", {name} {value:g}" for name, value in self._constants.items())
            print(
                f"mup_setup: width {self.width:g} from {BASE_WIDTH}{constants}. "
                f"{_OUTCOMES[self.state]}, and verified the first update.",
                file=sys.stderr,
            )
        for text in self._unverified():
            print(f"mup_setup: could not verify that {text}.", file=sys.stderr)


def _has_stepped(optimizer: Any) -> bool:
    """Whether an optimizer has a state from earlier steps. DeepSpeed may take one as it starts."""
    state = next(iter(optimizer.state.values()), None)
    return isinstance(state, dict) and bool(state) and float(state.get("step", 2)) > 1


def _require_no_engine_clipping() -> None:
    for module in whole_modules():
        if hasattr(type(module), "gradient_clipping") and module.gradient_clipping():
            raise MupkitError(
                "DeepSpeed clips by the plain norm, which would shrink SGD's steps as the model "
                f"widens. Set its gradient_clipping to 0. {CLIP_BY_TORCH}"
            )


def _require_one_rate(groups: list[dict[str, Any]] | None) -> None:
    """Raise if the groups' own rates come back, as they may once a warm-up is over."""
    lrs = {group["lr"] for group in groups or () if isinstance(group.get("lr"), float)}
    if len(lrs) > 1 and max(lrs) > 1.001 * min(lrs):
        raise MupkitError(
            "The schedule wrote one rate into all groups when this file was made, and no longer "
            "does, so their factors would be applied twice. Make it multiply each group's own "
            "rate at every step, and make the file again."
        )


class RunStep(SplitStep):
    """The split step of one optimizer, which shows its first updates to its models' runs."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: list[Run] = []
        self._later_clipping = LaterClipping(CLIP_BY_TORCH)

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitStep, (), {"rules": self.rules, "built": self.built}

    def attach(self, optimizer: Any) -> Any:
        # A compiled step must not trace these, which read values and change the groups.
        for name in ("before_step", "after_step", "restore") if hasattr(torch, "compiler") else ():
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        return super().attach(optimizer)

    def take_rules(self) -> None:
        for run in self.runs:
            if run.updates.is_scaled:
                self.rules.update({tensor: rule for tensor, (_, rule) in run.tensors().items()})

    def has_masters(self, optimizer: Any) -> bool:
        return not set(members_of(optimizer)) & {t for run in self.runs for t in run.tensors()}

    def scale(self, optimizer: Any) -> None:
        self.lrs = None if all(run.updates.is_done for run in self.runs) else {}
        if self.lrs is not None:
            self.take_rules()  # sharding may have replaced the tensors
        super().scale(optimizer)

    def _look_at_clipping(self) -> None:
        trained = {t: rule for t, rule in self.rules.items() if t.requires_grad}
        if all(rule.step != "sgd" for rule in trained.values()):
            return
        if fault := self._later_clipping.look({t: rule.clip for t, rule in trained.items()}):
            print(f"mup_setup: {fault}", file=sys.stderr)

    def before_update(self, optimizer: Any) -> None:
        if ONE_RATE:
            _require_one_rate(self.own_groups)
        if self._later_clipping.is_due():
            self._look_at_clipping()
        lrs = {tensor: pair for tensor, pair in (self.lrs or {}).items() if pair[0]}
        for run in self.runs if lrs else ():
            updates = run.updates
            if updates.rules.keys() != {t for t in run.tensors() if t.requires_grad}:
                updates.follow(run.tensors())
            updates.look(lrs)
            was_stamped = stamp_groups(self.own_groups or (), run.multipliers)
            if run.is_stamped is None:
                run.is_stamped = was_stamped
            if not updates.moves:
                run.require_settled(is_resumed=_has_stepped(optimizer))
                require_decoupled_decay(optimizer, run.updates.rules)
                for name, rule in (updates.rules[t] for t in lrs if t in updates.rules):
                    require_planned_step(optimizer, name, rule)
                if any(rule.step == "sgd" and rule.clip != 1 for _, rule in updates.rules.values()):
                    _require_no_engine_clipping()
            updates.before_update(lrs)

    def after_step(self, optimizer: Any, *_: Any) -> None:
        super().after_step(optimizer)
        for run in self.runs if self.lrs else ():
            run.updates.look(self.lrs or ())
