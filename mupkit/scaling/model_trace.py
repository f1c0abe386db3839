"""Measure one build of a model: shapes, init, and what its forward pass does with each tensor."""

from dataclasses import dataclass, field

from torch import nn

from mupkit.compat import full_shape, gathered, is_partitioned
from mupkit.errors import MupkitError, describe
from mupkit.scaling import init
from mupkit.scaling.example import Example, may_attend, trace_with_a_guess
from mupkit.trace.attention import Attention, find_attention, other_matmuls
from mupkit.trace.identity import stand_ins
from mupkit.trace.state import require_module
from mupkit.trace.tape import Tape, record
from mupkit.trace.uses import Use, find_uses


@dataclass
class ModelTrace:
    """A model at one width. Without a tape, only shapes and layer kinds are known."""

    model: nn.Module
    width: int
    shapes: dict[str, tuple[int, ...]]
    stds: dict[str, float] = field(default_factory=dict)
    example: Example | None = None
    tape: Tape | None = None
    uses: list[Use] = field(default_factory=list)
    attention: dict[str, Attention] = field(default_factory=dict)
    matmuls: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_name: dict[str, list[Use]] = {}
        if self.tape:
            self.uses = find_uses(self.tape)
            self.attention = find_attention(self.tape, self.uses)
            self.matmuls = other_matmuls(self.tape, self.attention)
        for use in self.uses:
            self._by_name.setdefault(use.parameter, []).append(use)
        self.stand_ins = stand_ins(self.shapes, self._by_name)

    def uses_of(self, name: str, kind: str | None = None) -> list[Use]:
        return [use for use in self._by_name.get(name, ()) if kind in (None, use.kind)]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    require_module(model)
    if any(isinstance(p, nn.UninitializedParameter) for p in model.parameters()):
        raise MupkitError("The model has lazy parameters: run it once inside build.")
    return {name: full_shape(parameter) for name, parameter in model.named_parameters()}


def can_run(model: nn.Module) -> bool:
    return not any(p.is_meta or is_partitioned(p) for p in model.parameters())


def _trace(model: nn.Module, example: Example, width: int) -> Tape:
    try:
        return record(model, lambda: example(model))
    except Exception as error:
        raise MupkitError(
            f"The model of width {width} fails on its example input ({describe(error)}). If the "
            "input depends on the width, pass example= a function that runs the model."
        ) from error


def trace_model(
    model: nn.Module, width: int, example: Example | None, *, guess: bool = False
) -> ModelTrace:
    """Measure a model. With no example and `guess`, look for an input that it runs on."""
    shapes, tape = shapes_of(model), None
    with gathered(model.parameters()):
        stds = {name: init.std_of(p) for name, p in model.named_parameters()}
        if example:
            tape = _trace(model, example, width)
        elif guess:
            try:
                example, tape = trace_with_a_guess(model)
            except MupkitError:
                if may_attend(model):
                    raise
    return ModelTrace(model, width, shapes, stds, example, tape)
