"""Decide what each tensor is, from how its shape grows and how the model uses it."""

import fnmatch
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from torch import nn

from mupkit.errors import MupkitError
from mupkit.scaling.plan.model_trace import ModelTrace, fixed_outputs
from mupkit.scaling.plan.rules import NARROWING, Role
from mupkit.trace.attention import SOFTMAXES, multiplies_activations
from mupkit.trace.flow import downstream, upstream
from mupkit.trace.graph import MATMULS, Op
from mupkit.trace.identity import Pairing, Shapes
from mupkit.trace.uses import Use, later_labels
from mupkit.util import names

_INPUT_LAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)
_COPIES = ("expand", "repeat")
_INPUT_FIRST = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Classified:
    """A tensor's role, and which of its growing axes the layer sums over."""

    role: Role
    width_axes: tuple[int, ...]
    in_axes: tuple[int, ...] = ()
    tied_readout: bool = False
    stacked: bool = False


class _Classifier:
    def __init__(self, narrow: ModelTrace, wide: ModelTrace, target: Shapes) -> None:
        self.narrow, self.wide = narrow, wide
        in_target = Pairing(wide.shapes, target).counterparts
        self.target = {name: target[other] for name, other in in_target.items()}
        self.narrow_name = Pairing(wide.shapes, narrow.shapes).counterparts
        for name, shape in wide.shapes.items():
            if name not in self.narrow_name or len(shape) != len(
                narrow.shapes[self.narrow_name[name]]
            ):
                raise MupkitError(
                    f"{name} exists at width {wide.width} but has no match at {narrow.width}. "
                    "build must give the same architecture at every width."
                )
        self.axes = {name: self._growing_axes(name) for name in wide.shapes}
        growing = {name for name, axes in self.axes.items() if axes}
        if not growing:
            raise MupkitError(
                f"No parameter differs between build({narrow.width}) and build({wide.width}). "
                "build must use the width that it is given."
            )
        self.growing_layers = {
            use.op: 1 for use in wide.uses if use.kind == "matmul" and use.parameter in growing
        }
        self.later_layers = later_labels(wide.tape, self.growing_layers) if wide.tape else {}

    def _unknown(self, name: str, why: str) -> MupkitError:
        shapes = self.wide.shapes
        pattern = names.abbreviate(name)
        if any(shapes[other] != shapes[name] for other in fnmatch.filter(shapes, pattern)):
            pattern = name
        return MupkitError(
            f"Cannot tell the role of {name}, whose shape goes "
            f"{self.narrow.shapes[self.narrow_name[name]]} -> {shapes[name]}: {why}. Name it with "
            f"roles={{{pattern!r}: ...}}, one of {', '.join(get_args(Role))}."
        )

    def _growing_axes(self, name: str) -> tuple[int, ...]:
        """Return the axes whose size differs between the builds.

        A size that is rounded up, such as one key/value head, may grow in the target alone.
        """
        base, wide = self.narrow.shapes[self.narrow_name[name]], self.wide.shapes[name]
        sizes = zip(base, wide, self.target.get(name, wide), strict=True)
        return tuple(axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1)

    def _uses(self, name: str) -> list[Use]:
        return self.wide.uses_of(self.wide.stand_ins.get(name, [name])[0])

    def _summed_axes(self, name: str) -> tuple[int, ...] | None:
        """Return the growing axes that a tensor's layer sums over; None if it has no layer."""
        module = self.wide.model.get_submodule(names.owner(name))
        axes, shape = self.axes[name], self.wide.shapes[name]
        for use in self._uses(name):
            if use.kind == "matmul" and use.in_axis is not None:
                return tuple(axis for axis in axes if axis == use.in_axis)
            if use.kind == "matmul" and (axis := self._matrix_side(name, use)) is not None:
                return (axis,) if axis in axes else ()
            if use.kind == "matmul":
                narrow_uses = self.narrow.uses_of(self.narrow_name[use.parameter], "matmul")
                if narrow_uses:
                    return axes[:1] if narrow_uses[0].fan_in != use.fan_in else ()
        if len(shape) > 1 and isinstance(module, _INPUT_LAST + _INPUT_FIRST):
            return tuple(a for a in axes if a == (0 if isinstance(module, _INPUT_FIRST) else 1))
        return None

    def _routes(self, use: Use) -> bool:
        reached = downstream(use.op.outputs[0], lambda op: op.name in MATMULS or op.name == "add")
        scores = {site.op for site in self.wide.attention.values()}
        choices = {"topk", "argmax", "sort", *SOFTMAXES}
        return not reached & scores and any(op.name in choices for op in reached)

    @cached_property
    def _inner_narrowing(self) -> set[Op]:
        narrowing = {name for name, axes in self.axes.items() if axes == self._summed_axes(name)}
        layers = (op for op in self.growing_layers if self.wide.layers[op].parameter in narrowing)
        return {op for op in layers if self.later_layers[op]}

    def _carries_signal(self, use: Use) -> bool:
        """Whether a layer's result is an output too, or all that is passed on of its input.

        The layers before it then learn in line with its weights, as they do before a readout.
        """
        assert self.wide.tape and use.operand
        result = use.op.outputs[0]
        if any(map(multiplies_activations, self.wide.until_layers(result))):
            return False  # keys and values
        fixed = {value.producer for value in fixed_outputs(self.narrow, self.wide)}
        reached = downstream(result, self.growing_layers.__contains__) - self.growing_layers.keys()
        if fixed & {use.op, *reached}:
            return True
        ends = {value.producer for value in self.wide.tape.outputs} - self._inner_narrowing
        return not any(
            ends & downstream(source.op.outputs[0], self._inner_narrowing.__contains__)
            for source in self.wide.layers_before(use.operand)
        )

    def _narrowing_role(self, name: str) -> Role:
        """Return the role of a layer from the width to a fixed size."""
        matmuls = [use for use in self._uses(name) if use.kind == "matmul"]
        if matmuls:
            if not any(self.later_layers[use.op] for use in matmuls):
                return "readout"
            if any(map(self._routes, matmuls)):
                return "router"
            return "latent" if any(map(self._carries_signal, matmuls)) else "hidden"
        matrices = [n for n, axes in self.axes.items() if axes and len(self.wide.shapes[n]) > 1]
        if self.wide.tape is None and name == matrices[-1]:
            return "readout"
        raise self._unknown(name, "no forward pass reached it (example= may), to see its use")

    def _matrix_side(self, name: str, use: Use) -> int | None:
        """Return which of its last two axes a layer sums over, in a tensor that has more.

        einsum copies such a weight, and then only the length that is summed over tells.
        """
        shape = self.wide.shapes[name]
        if len(shape) < 3 or use.kind != "matmul" or use.op.name == "convolution":
            return None
        sides = len(shape) - 2, len(shape) - 1
        if use.in_axis is not None:
            return use.in_axis if use.in_axis in sides else None
        in_narrow = self.narrow_name[use.parameter]
        lengths = [like.fan_in for like in self.narrow.uses_of(in_narrow, "matmul")]
        fitting = (
            axis
            for axis in sides
            if shape[axis] == use.fan_in and self.narrow.shapes[in_narrow][axis] in lengths
        )
        return next(fitting, None)

    def _is_stack(self, name: str) -> bool:
        """Whether its leading axes number matrices, as those of fused experts do."""
        return any(self._matrix_side(name, use) is not None for use in self._uses(name))

    def _is_one_of_each(self, name: str) -> bool:
        """Whether its first axis numbers experts, as that of a stack beside it does."""
        shapes = self.wide.shapes
        owner = names.owner(name)
        stacks = (n for n in shapes if names.owner(n) == owner and self._is_stack(n))
        return any(shapes[stack][0] == shapes[name][0] for stack in stacks)

    def _is_state(self, name: str) -> bool:
        """Whether a tensor is a recurrent layer's first state.

        A recurrent kernel takes its first state as a copy for each sequence.
        """
        return any(
            use.kind == "opaque" and any(op.name in _COPIES for op in upstream(use.weight))
            for use in self._uses(name)
        )

    def classify(self, name: str, given: Role | None) -> Classified:
        return replace(self._classify(name, given), stacked=self._is_stack(name))

    def _classify(self, name: str, given: Role | None) -> Classified:
        axes, shape = self.axes[name], self.wide.shapes[name]
        summed = self._summed_axes(name)
        if given:
            guess = axes[-1:] if summed is None else summed
            by_role = {"hidden": guess} | dict.fromkeys(NARROWING, axes)
            return Classified(given, axes, by_role.get(given, ()))
        kinds = {use.kind for use in self._uses(name)}
        module = self.wide.model.get_submodule(names.owner(name))
        if not axes:
            return Classified("fixed", axes)
        if len(axes) > 2 and not (self._is_stack(name) and len(axes) == 3):
            raise self._unknown(name, "more than two dimensions grow")
        if len(axes) >= 2:
            if summed:
                return Classified("hidden", axes, summed)
            if self._is_stack(name):
                return Classified("input", axes)
            if kinds and kinds <= {"bias", "gain"} and self._is_one_of_each(name):
                return Classified("vector", axes)
            base = self.narrow.shapes[self.narrow_name[name]]
            alike = math.isclose(*(shape[axis] / base[axis] for axis in axes))
            if alike and len(shape) == 2 and kinds <= {"opaque"}:
                return Classified("hidden", axes, axes[-1:])
            raise self._unknown(name, "two dimensions grow, and no layer sums over either")
        if "lookup" in kinds or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return Classified("embedding", axes, tied_readout="matmul" in kinds)
        if summed:
            return Classified(self._narrowing_role(name), axes, summed)
        if summed is not None:
            return Classified("input", axes)
        is_elementwise = bool(kinds) and kinds <= {"bias", "gain"}
        if sum(size > 1 for size in shape) == 1 or is_elementwise or self._is_state(name):
            return Classified("vector", axes)
        raise self._unknown(name, "it is in no known layer, and no forward pass shows its use")


def classify(
    narrow: ModelTrace, wide: ModelTrace, target: Shapes, given: Mapping[str, Role]
) -> dict[str, Classified]:
    """Return the role of every tensor of `wide`. `given` maps name patterns to roles."""
    chosen: dict[str, Role] = {}
    for pattern, role in given.items():
        if role not in get_args(Role):
            raise MupkitError(f"roles: {role!r} is not one of {', '.join(get_args(Role))}.")
        chosen |= dict.fromkeys(names.select(pattern, wide.shapes, "roles"), role)
    classifier = _Classifier(narrow, wide, target)
    return {name: classifier.classify(name, chosen.get(name)) for name in wide.shapes}
