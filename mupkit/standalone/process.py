"""The hooks by which a script need call nothing: on optimizers, modules, loading and clipping."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.standalone.launcher import read_options
from mupkit.standalone.matching import RULES, best_fit, named_tensors, rule_index
from mupkit.standalone.plan import WIDTH
from mupkit.standalone.registry import known_modules, note_load, note_module, whole_modules
from mupkit.standalone.run import Run, RunStep
from mupkit.standalone.shards import Span, is_copy, spans_by_value
from mupkit.standalone.split_step import SplitStep, members_of

_NO_MODEL = (
    "An optimizer steps, and no model has the plan's tensors, such as {}. They must all be in one "
    "nn.Module, and FSDP needs use_orig_params=True. For another model, make the file again."
)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper(original, ...)` in a function's place."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


class Process:
    """The models and optimizers of this process."""

    def __init__(self) -> None:
        self.options: dict[str, float | None] = {}
        self.is_installed = self._follows_optimizers = False
        self._runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()
        self._holders: list[nn.Module] = []
        """Stand in for the models that were given as pairs, and keep their runs alive."""
        self._steps: weakref.WeakKeyDictionary[Any, RunStep] = weakref.WeakKeyDictionary()
        self._strays: weakref.WeakSet[Any] = weakref.WeakSet()
        """Optimizers that hold no tensor of a known model."""
        self._called: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forward_hook: Any = None

    def runs_of(self, tensors: Iterable[Tensor]) -> list[Run]:
        wanted = set(tensors)
        return [run for run in self._runs.values() if not wanted.isdisjoint(run.tensors())]

    def run_for(self, model: Any) -> Run:
        """Return the run that has all of a model's tensors, which may be a new one."""
        self._follow_optimizers()
        tensors = {tensor for name, tensor in named_tensors(model) if rule_index(name) is not None}
        for run in self.runs_of(tensors):
            if tensors <= run.tensors().keys():
                return run
        run = Run(model, read_options(self.options), speaks=self.is_installed)
        run.updates.is_scaled = self.is_installed
        if isinstance(model, list):
            self._holders.append(model := nn.Module())
        self._runs[model] = run
        return run

    def _find_models(self, tensors: Iterable[Tensor]) -> None:
        """Start a run for each model that has some of these tensors. A rank may have several."""
        rest = set(tensors).difference(*(run.tensors() for run in self._runs.values()))
        while rest:
            model = best_fit(m for m in whole_modules() if not rest.isdisjoint(m.parameters()))
            if model is None:
                return
            self.run_for(model)
            rest -= set(model.parameters())

    def _masters(self, tensors: list[Tensor]) -> dict[Tensor, list[Span]]:
        """Return what each tensor that no module holds is a copy of, if it is a master weight."""
        modules = whole_modules()
        loose = set(tensors).difference(*(m.parameters(recurse=False) for m in modules))
        if loose and not self._runs and (model := best_fit(modules)) is not None:
            self.run_for(model)
        trained = [t for run in self._runs.values() for t in run.tensors() if t.requires_grad]
        held = set(tensors)
        unclaimed = [tensor for tensor in trained if tensor not in held]
        masters = {
            t: spans for t in tensors if t in loose and (spans := spans_by_value(t, unclaimed))
        }
        # A vector of zeros looks like any bias.
        is_clear = any(span.tensor.ndim > 1 for spans in masters.values() for span in spans)
        return masters if is_clear else {}

    def take(self, optimizer: Any) -> None:
        """Scale an optimizer's steps if it holds a model's tensors, whose init is then complete."""
        masters = {}
        if self.is_installed:
            self._find_models(members_of(optimizer))
            masters = self._masters(members_of(optimizer))
        originals = {master: [span.tensor for span in spans] for master, spans in masters.items()}
        groups = [
            [tensor for held in group["params"] for tensor in originals.get(held, [held])]
            for group in optimizer.param_groups
        ]
        tensors = [tensor for group in groups for tensor in group]
        runs = self.runs_of(tensors)
        if not runs:
            if optimizer not in self._strays and self.is_installed:
                optimizer.register_step_pre_hook(self._require_a_model)
            self._strays.add(optimizer)
            return
        if optimizer not in self._steps:
            self._steps[optimizer] = RunStep()
            self._steps[optimizer].attach(optimizer)
        step = self._steps[optimizer]
        step.runs, step.built = runs, groups
        step.take_rules()
        for run in runs:
            run.require_rules(tensors)
            run.updates.strays_allowed = 1
            if run.updates.is_scaled and not run.updates.moves:
                run.apply(run.pending_changes())
        for master, spans in masters.items():
            for start, end, tensor in spans:
                if not is_copy(entries := master.detach().view(-1)[start:end], tensor):
                    entries.copy_(tensor.detach().flatten())
        if self.is_installed and not all(run.updates.moves for run in runs):
            self._await_forward()

    def keep_in_copies(self, optimizer: Any) -> None:
        if optimizer in self._steps and not self.is_installed:
            self._steps[optimizer].keep_in_copies(optimizer)

    def _require_a_model(self, optimizer: Any, *_: Any) -> None:
        held = set(members_of(optimizer))
        if not self._runs and any(not held.isdisjoint(m.parameters()) for m in whole_modules()):
            raise MupkitError(_NO_MODEL.format(RULES[0].names[0]))

    def _await_forward(self) -> None:
        """Look at the model again as it is first called, since a trainer may initialize late."""
        self._called.clear()
        if self._forward_hook is None:
            hook = nn.modules.module.register_module_forward_pre_hook(self._before_forward)
            hook.hooks_dict_ref().move_to_end(hook.id, last=False)  # type: ignore[union-attr]
            self._forward_hook = hook

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or module in self._called:
            return
        if not (self._runs or torch.is_grad_enabled()):
            return
        self._called.update(module.modules())
        known_modules.update(dict.fromkeys(module.modules()))
        trained = [t for t in module.parameters() if t.requires_grad and not t.is_meta]
        if not self._runs:
            with contextlib.suppress(MupkitError):  # it may be no model that is trained
                self._find_models(trained)
            for optimizer in list(self._strays):
                self.take(optimizer)
        runs = self.runs_of(trained)
        for run in (run for run in runs if not run.updates.moves):
            run.require_match()
            if any(run in s.runs and s.has_masters(o) for o, s in self._steps.items()):
                run.require_settled(is_resumed=run.state == "unknown")
            run.apply(run.pending_changes())
        if runs:
            self._forward_hook.remove()
            self._forward_hook = None

    def _on_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not SplitStep.stepping:  # one that is made inside a step gets the scaled settings
            self.take(optimizer)

    def _on_group(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if optimizer in self._steps or optimizer in self._strays:  # or it is still being built
            self.take(optimizer)

    def _on_optimizer_copy(self, original: Any, optimizer: Any, state: Any) -> None:
        is_new = "param_groups" not in vars(optimizer)  # `load_state_dict` comes here too
        original(optimizer, state)
        if is_new:
            self.take(optimizer)

    @torch.no_grad()
    def _on_clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Clip by the norm that the gradients would have if no multiplier were in a weight."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        rules = {
            t: rule for run in self._runs.values() for t, (_, rule) in run.updates.rules.items()
        }
        weights = [(p.grad, rules[p].clip) for p in parameters if p in rules and rules[p].clip != 1]
        weights = [(gradient, weight) for gradient, weight in weights if gradient is not None]
        for gradient, weight in weights:
            gradient.mul_(weight)
        try:
            return original(parameters, *args, **kwargs)
        finally:
            for gradient, weight in weights:
                gradient.div_(weight)

    def _follow_optimizers(self) -> None:
        if not self._follows_optimizers:
            self._follows_optimizers = True
            _wrap(torch.optim.Optimizer, "__init__", self._on_optimizer)
            _wrap(torch.optim.Optimizer, "add_param_group", self._on_group)
            if any(rule.clip != 1 for rule in RULES) or not WIDTH:
                for owner in (nn.utils, nn.utils.clip_grad):
                    _wrap(owner, "clip_grad_norm_", self._on_clip)

    def install(self) -> None:
        if vars(torch).setdefault("mup_setup_process", self) is not self:
            raise MupkitError("Another mup_setup.py is installed already. Use one of the two.")
        if not self.is_installed:
            self.is_installed = True
            self._follow_optimizers()
            _wrap(torch.optim.Optimizer, "__setstate__", self._on_optimizer_copy)
            _wrap(nn.Module, "__init__", note_module)
            _wrap(nn.Module, "__setstate__", note_module)
            _wrap(nn.Module, "load_state_dict", note_load)
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            for run in self._runs.values():
                run.updates.is_scaled = True
            self._await_forward()
