"""Compare a model with narrow builds of itself, and work out its plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from mupkit import names
from mupkit.errors import MupkitError, describe
from mupkit.scaling import init, roles
from mupkit.scaling.attention import AttentionPlanner
from mupkit.scaling.example import runner
from mupkit.scaling.forward import ForwardPlanner
from mupkit.scaling.model_trace import ModelTrace, can_run, shapes_of, trace_model
from mupkit.scaling.patch import is_patched
from mupkit.scaling.plan import Part, Plan, TensorPlan
from mupkit.scaling.rules import Role, Scale, branch_multiplier, init_std
from mupkit.trace.identity import Pairing


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `parametrize`, which documents them."""

    width: int
    base_width: int
    depth: int | None
    base_depth: int | None
    depth_alpha: float
    init_scale: float
    embedding_mult: float
    attention_mult: float
    output_mult: float
    zero_readout: bool
    zero_query: bool
    multipliers: Mapping[str, float]
    roles: Mapping[str, Role]
    branches: Sequence[str]
    keep_attention: Sequence[str]
    example: Any

    def __post_init__(self) -> None:
        if (self.depth is None) != (self.base_depth is None):
            raise MupkitError("Give depth and base_depth together.")
        sizes = {"width": self.width, "base_width": self.base_width}
        if self.depth is not None:
            sizes |= {"depth": self.depth, "base_depth": self.base_depth or 0}
        for key, size in sizes.items():
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise MupkitError(f"{key} must be a positive integer, not {size!r}.")
        keys = ("init_scale", "embedding_mult", "attention_mult", "output_mult")
        constants = {key: getattr(self, key) for key in keys} | {**self.multipliers}
        for key, value in constants.items():
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise MupkitError(f"{key} must be a positive number, not {value!r}.")
        if not 0.5 <= self.depth_alpha <= 1:
            raise MupkitError(f"depth_alpha must lie in [0.5, 1], not {self.depth_alpha!r}.")

    @property
    def m_depth(self) -> float:
        return self.depth / self.base_depth if self.depth and self.base_depth else 1.0


def call_build(build: Callable[..., nn.Module], width: int, depth: int | None) -> nn.Module:
    model = build(width) if depth is None else build(width, depth)
    shapes_of(model)
    if is_patched(model) or any(hasattr(p, "infshape") for p in model.parameters()):
        raise MupkitError("build returns a model that is already in muP; give it the plain one.")
    return model


def _build_narrow(build: Callable[..., nn.Module], width: int, depth: int | None) -> nn.Module:
    try:
        return init.build_to_measure(lambda: call_build(build, width, depth))
    except MupkitError:
        raise
    except Exception as error:
        raise MupkitError(
            f"build({width}) failed ({describe(error)}). mupkit builds the base width, and twice "
            "that, to see how the model grows."
        ) from error


def _plan_tensors(
    shapes: dict[str, tuple[int, ...]],
    base: ModelTrace,
    second: ModelTrace,
    tuned: ModelTrace,
    request: Request,
) -> dict[str, TensorPlan]:
    """`base` and `second` are narrow builds at the target's depth; `tuned` has the base depth."""
    classified = roles.classify(base, second, request.roles)
    in_second, in_base = (Pairing(shapes, traced.shapes).counterparts for traced in (second, base))
    by_depth = Pairing(base.shapes, tuned.shapes, (request.depth or 0) - (request.base_depth or 0))
    if request.m_depth != 1 and not by_depth.ids:
        raise MupkitError("build(width, depth) must use the depth that it is given.")
    plans = {}
    for name, shape in shapes.items():
        base_name = in_base.get(name, "")
        if name not in in_second or base_name not in by_depth.counterparts:
            raise MupkitError(f"{name} has no match in the base model.")
        kind, base_shape = classified[in_second[name]], base.shapes[base_name]
        growth = [now / then if then else 1.0 for now, then in zip(shape, base_shape, strict=True)]
        if any(m != 1 and axis not in kind.width_axes for axis, m in enumerate(growth)):
            raise MupkitError(f"{name} goes {base_shape} -> {shape}, unlike in narrower builds.")
        scale = Scale(
            fan_in=math.prod(growth[axis] for axis in kind.in_axes),
            fan_out=math.prod(m for axis, m in enumerate(growth) if axis not in kind.in_axes),
            depth=request.m_depth if base_name in by_depth.ids else 1.0,
        )

        tuned_std, std = tuned.stds[by_depth.counterparts[base_name]], base.stds[base_name]
        second_std = second.stds[in_second[name]]
        constant = not (tuned_std and std) or (math.prod(shape) == 1 and std == second_std)
        native_factor = wanted = 1.0
        if not constant:
            exponent = init.snapped_exponent(second_std / std, second.width / base.width)
            native_factor = (request.width / base.width) ** exponent
            native_factor *= scale.depth ** init.snapped_exponent(std / tuned_std, scale.depth)
            wanted = init_std(kind.role, scale)
        plans[name] = TensorPlan(
            role=kind.role,
            shape=shape,
            base_shape=base_shape,
            width_axes=kind.width_axes,
            m_in=scale.fan_in,
            m_out=scale.fan_out,
            m_depth=scale.depth,
            std=0.0 if constant else tuned_std * wanted,
            init_factor=1.0 if math.isclose(wanted, native_factor) else wanted / native_factor,
            tied_readout=kind.tied_readout,
        )
    return plans


def _notes(tensors: dict[str, TensorPlan], wide: ModelTrace) -> list[str]:
    notes = []
    if wide.tape is None:
        notes.append("The model ran on no guessed input, so roles rest on layer kinds alone.")
    for role, side in (("hidden", "output"), ("input", "input")):
        stuck = [n for n, t in tensors.items() if t.role == role and len(t.width_axes) == 1]
        if stuck:
            notes.append(f"The {side} dimension of {names.summarize(stuck)} stays fixed.")
    return notes


def _zeroed_readout(tensors: dict[str, TensorPlan]) -> list[Part]:
    heads = [Part(parameter=name) for name, tensor in tensors.items() if tensor.role == "readout"]
    if not heads:
        raise MupkitError("zero_readout needs an untied readout; a tied one is also the embedding.")
    return heads


def make_plan(build: Callable[..., nn.Module], target: nn.Module, request: Request) -> Plan:
    """Plan `target`, a fresh `build(request.width)` that is left as it is."""
    width, base_width, depth = request.width, request.base_width, request.depth
    example = None if request.example is None else runner(request.example)
    base = trace_model(_build_narrow(build, base_width, depth), base_width, example, guess=True)
    second_width = width if 2 * width <= base_width else 2 * base_width
    second = trace_model(_build_narrow(build, second_width, depth), second_width, base.example)
    tuned = base
    if request.m_depth != 1:
        tuned = trace_model(_build_narrow(build, base_width, request.base_depth), base_width, None)
    tensors = _plan_tensors(shapes_of(target), base, second, tuned, request)

    wide = second
    if can_run(target) and width not in (base_width, second_width):
        wide = trace_model(target, width, base.example)
    elif second.shapes.keys() != tensors.keys():
        raise MupkitError("The model's layers change with width; pass depth and base_depth.")
    forward = ForwardPlanner(base, wide, tensors, width)
    attention, zeroed = AttentionPlanner(base, wide, target, width).plan(
        request.attention_mult, request.zero_query, request.keep_attention
    )
    multipliers = forward.embeddings(request.embedding_mult) + attention
    multipliers += forward.readouts(request.output_mult)
    multipliers += forward.on_modules(request.multipliers, "custom")
    if request.m_depth != 1:
        factor = branch_multiplier(Scale(depth=request.m_depth, depth_alpha=request.depth_alpha))
        multipliers += forward.branches(factor, request.branches)
    if request.zero_readout:
        zeroed += _zeroed_readout(tensors)

    plan = Plan(
        width=width,
        base_width=base_width,
        depth=depth,
        base_depth=request.base_depth,
        depth_alpha=request.depth_alpha,
        init_scale=request.init_scale,
        tensors=tensors,
        # A module that is called twice is found twice.
        multipliers=tuple(dict.fromkeys(multipliers)),
        zeroed=tuple(dict.fromkeys(zeroed)),
        notes=tuple(_notes(tensors, wide)),
    )
    for tape in {base.tape, second.tape, wide.tape}:
        if tape:
            tape.release()
    return plan
