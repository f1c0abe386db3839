"""Measure one build of a model: shapes, init, and what its forward pass does with each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import nn

from mupkit.errors import MupkitError, describe
from mupkit.scaling.plan import init
from mupkit.trace.attention import AttentionSite, Product, find_attention, other_matmuls
from mupkit.trace.device import waits_for_sharding
from mupkit.trace.example import Example, may_attend, trace_with_a_guess, training_passes
from mupkit.trace.flow import downstream, upstream
from mupkit.trace.graph import Op, Value
from mupkit.trace.identity import stand_ins
from mupkit.trace.state import require_module
from mupkit.trace.tape import Tape, UntraceableError, record
from mupkit.trace.uses import Use, find_uses
from mupkit.util.sharding_compat import full_shape, is_partitioned


def _place(use: Use) -> tuple[str, str, str]:
    return use.parameter, use.kind, use.op.call.name


@dataclass
class ModelTrace:
    """A model at one width. Without a tape, only shapes and layer kinds are known.

    `passes` are those on the tape: evaluation, and training if that takes another path.
    """

    model: nn.Module
    width: int
    shapes: dict[str, tuple[int, ...]]
    passes: tuple[Example, ...] = ()
    tape: Tape | None = None
    uses: list[Use] = field(default_factory=list)
    attention: dict[str, AttentionSite] = field(default_factory=dict)
    matmuls: dict[str, list[Product]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_name: dict[str, list[Use]] = {}
        if tape := self.tape:
            self.uses = find_uses(tape)
            sites = find_attention(tape, self.uses)
            self.matmuls = other_matmuls(tape, sites)
            # Of the training pass, only what evaluation did not show counts.
            modules = {site.module for site in sites.values() if tape.in_first_pass(site.op)}
            for key, site in sites.items():
                if tape.in_first_pass(site.op) or site.module not in modules:
                    self.attention[key] = site
            places = {_place(use) for use in self.uses if tape.in_first_pass(use.op)}
            for use in self.uses:
                if tape.in_first_pass(use.op) or _place(use) not in places:
                    self._by_name.setdefault(use.parameter, []).append(use)
        self.layers = {use.op: use for use in self.uses if use.is_layer}
        self.stand_ins = stand_ins(self.shapes, self._by_name)

    @cached_property
    def magnitudes(self) -> dict[str, str]:
        """The name of each weight-normed layer's direction, by that of its magnitude."""
        return {use.magnitude: use.parameter for use in self.layers.values() if use.magnitude}

    @cached_property
    def stds(self) -> dict[str, float]:
        return {
            name: init.std_of(parameter, centered=name not in self.magnitudes)
            for name, parameter in self.model.named_parameters()
        }

    def rms_of(self, name: str) -> float:
        return init.std_of(self.model.get_parameter(name), centered=False)

    def uses_of(self, name: str, kind: str | None = None) -> list[Use]:
        return [use for use in self._by_name.get(name, ()) if kind in (None, use.kind)]

    def until_layers(self, value: Value) -> set[Op]:
        """Return the operators that depend on a value, up to and including the next layers."""
        return downstream(value, self.layers.__contains__)

    def layers_after(self, value: Value) -> list[Use]:
        reached = self.until_layers(value)
        return [use for op, use in self.layers.items() if op in reached]

    def layers_before(self, value: Value) -> list[Use]:
        reached = upstream(value, stop=self.layers.__contains__)
        return [use for op, use in self.layers.items() if op in reached]

    def release(self) -> None:
        if self.tape:
            self.tape.release()
            self.tape = None


def fixed_outputs(narrow: ModelTrace, wide: ModelTrace) -> list[Value]:
    """Return the outputs of `wide` that have no width dimension: logits, and not hidden states."""
    if not (narrow.tape and wide.tape):
        return []
    pairs = zip(narrow.tape.outputs, wide.tape.outputs, strict=False)
    return [value for before, value in pairs if value.tensor.shape == before.tensor.shape]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    require_module(model)
    if any(isinstance(p, nn.UninitializedParameter) for p in model.parameters()):
        raise MupkitError("The model has lazy parameters: run it once inside build.")
    return {name: full_shape(parameter) for name, parameter in model.named_parameters()}


def can_run(model: nn.Module) -> bool:
    if waits_for_sharding(model):
        return False
    return not any(p.is_meta or is_partitioned(p) or p.is_inference() for p in model.parameters())


def _record(model: nn.Module, passes: Sequence[Example]) -> Tape:
    return record(model, *(partial(run, model) for run in passes))


def trace_model(model: nn.Module, width: int, passes: tuple[Example, ...]) -> ModelTrace:
    shapes = shapes_of(model)
    try:
        tape = _record(model, passes) if passes else None
    except UntraceableError:
        raise
    except Exception as error:
        raise MupkitError(
            f"The model of width {width} fails on its example input ({describe(error)}). If the "
            "input depends on the width, pass example= a function that runs the model."
        ) from error
    return ModelTrace(model, width, shapes, passes, tape)


def _with_training(traced: ModelTrace) -> ModelTrace:
    """Add the training pass, if it uses a weight in a way that evaluation does not."""
    assert traced.tape
    model, (example,) = traced.model, traced.passes
    output = next((value.tensor for value in traced.tape.outputs), None)
    for training in training_passes(model, example, output):
        try:
            tape = _record(model, [training])
        except Exception:  # labels of the wrong form can fail in any way
            continue
        differs = set(map(_place, find_uses(tape))) - set(map(_place, traced.uses))
        tape.release()
        if differs:
            traced.release()
            return trace_model(model, traced.width, (example, training))
        break
    return traced


def explore(model: nn.Module, width: int, example: Example | None) -> ModelTrace:
    """Trace a first build, and find the passes that show all of its paths."""
    if example:
        return _with_training(trace_model(model, width, (example,)))
    try:
        example, tape = trace_with_a_guess(model)
    except MupkitError:
        if may_attend(model):
            raise
        return trace_model(model, width, ())
    return _with_training(ModelTrace(model, width, shapes_of(model), (example,), tape))
