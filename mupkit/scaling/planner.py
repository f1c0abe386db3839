"""Compare a model with narrow builds of itself, and work out its plan."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mupkit import names
from mupkit.errors import MupkitError, describe
from mupkit.scaling import init, roles
from mupkit.scaling.attention import AttentionPlanner
from mupkit.scaling.example import runner
from mupkit.scaling.forward import ForwardPlanner
from mupkit.scaling.patch import is_patched
from mupkit.scaling.plan import Part, Plan, TensorPlan
from mupkit.scaling.rules import RULES, Role, depth_factor
from mupkit.scaling.survey import Survey, can_run, shapes_of, survey


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `parametrize`, which documents them."""

    width: int
    base_width: int
    depth: int | None = None
    base_depth: int | None = None
    depth_alpha: float = 1.0
    init_scale: float = 1.0
    embedding_mult: float = 1.0
    attention_mult: float = 1.0
    output_mult: float = 1.0
    zero_readout: bool = False
    zero_query: bool = False
    multipliers: Mapping[str, float] = field(default_factory=dict)
    roles: Mapping[str, Role] = field(default_factory=dict)
    branches: Sequence[str] = ()
    keep_attention: Sequence[str] = ()
    example: Any = None

    def __post_init__(self) -> None:
        if (self.depth is None) != (self.base_depth is None):
            raise MupkitError("Give depth and base_depth together.")
        for key in (
            "width",
            "base_width",
            *(("depth", "base_depth") if self.depth is not None else ()),
        ):
            value = getattr(self, key)
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
                raise MupkitError(f"{key} must be a positive integer, not {value!r}.")
        keys = ("init_scale", "embedding_mult", "attention_mult", "output_mult")
        for key, value in (
            {key: getattr(self, key) for key in keys} | {**self.multipliers}
        ).items():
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


def _probe(build: Callable[..., nn.Module], width: int, depth: int | None) -> nn.Module:
    try:
        return init.build_probe(lambda: call_build(build, width, depth))
    except MupkitError:
        raise
    except Exception as error:
        raise MupkitError(
            f"build({width}) failed ({describe(error)}). mupkit builds the base width, and twice "
            "that, to see how the model grows."
        ) from error


def _plan_tensors(
    shapes: dict[str, tuple[int, ...]],
    base: Survey,
    other: Survey,
    origin: Survey,
    request: Request,
) -> dict[str, TensorPlan]:
    """`origin` is the model that was tuned; `base` has its width, but the target's depth."""
    classified = roles.classify(base, other, request.roles)
    in_other, in_base, in_origin = (
        names.counterparts(shapes, s.shapes) for s in (other, base, origin)
    )
    deep, shallow = (Counter(map(names.fold, s.shapes)) for s in (base, origin))
    if request.m_depth != 1 and deep == shallow:
        raise MupkitError("build(width, depth) must use the depth that it is given.")
    plans = {}
    for name, shape in shapes.items():
        if not (name in in_other and name in in_origin):
            raise MupkitError(f"{name} has no match in the base model.")
        found, base_shape = classified[in_other[name]], base.shapes[in_base[name]]
        growth = [now / then if then else 1.0 for now, then in zip(shape, base_shape, strict=True)]
        if any(m != 1 and axis not in found.width_axes for axis, m in enumerate(growth)):
            raise MupkitError(f"{name} goes {base_shape} -> {shape}, unlike in narrower builds.")
        m_in = math.prod(growth[axis] for axis in found.in_axes)
        m_out = math.prod(m for axis, m in enumerate(growth) if axis not in found.in_axes)
        in_block = deep[names.fold(name)] != shallow[names.fold(name)]
        m_depth = request.m_depth if in_block else 1.0

        tuned, std = origin.spreads[in_origin[name]], base.spreads[in_base[name]]
        moved = other.spreads[in_other[name]]
        constant = not (tuned and std) or (math.prod(shape) == 1 and std == moved)
        own = rule = 1.0
        if not constant:
            exponent = init.snapped_exponent(moved / std, other.width / base.width)
            own = (request.width / base.width) ** exponent
            own *= m_depth ** init.snapped_exponent(std / tuned, m_depth)
            rule = RULES[found.role].std.at(m_in, m_out)
        plans[name] = TensorPlan(
            role=found.role,
            shape=shape,
            base_shape=base_shape,
            width_axes=found.width_axes,
            m_in=m_in,
            m_out=m_out,
            m_depth=m_depth,
            std=0.0 if constant else tuned * rule,
            init_factor=1.0 if math.isclose(rule, own) else rule / own,
            tied_readout=found.tied_readout,
        )
    return plans


def _notes(tensors: dict[str, TensorPlan], seen: Survey) -> list[str]:
    notes = []
    if seen.tape is None:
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
    base = survey(_probe(build, base_width, depth), base_width, example, guess=True)
    second = width if 2 * width <= base_width else 2 * base_width
    other = survey(_probe(build, second, depth), second, base.example, guess=False)
    origin = base
    if request.m_depth != 1:
        origin = survey(
            _probe(build, base_width, request.base_depth), base_width, None, guess=False
        )
    tensors = _plan_tensors(shapes_of(target), base, other, origin, request)

    seen = other
    if can_run(target) and width not in (base_width, second):
        seen = survey(target, width, base.example, guess=False)
    elif other.shapes.keys() != tensors.keys():
        raise MupkitError("The model's layers change with width; pass depth and base_depth.")
    forward = ForwardPlanner(base, seen, tensors, width)
    attention, zeroed = AttentionPlanner(base, seen, target, width).plan(
        request.attention_mult, request.zero_query, request.keep_attention
    )
    multipliers = forward.embeddings(request.embedding_mult) + attention
    multipliers += forward.readouts(request.output_mult)
    multipliers += forward.on_modules(request.multipliers, "custom")
    if request.m_depth != 1:
        factor = depth_factor("branch", request.m_depth, request.depth_alpha)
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
        notes=tuple(_notes(tensors, seen)),
    )
    for tape in {base.tape, other.tape, seen.tape}:
        if tape:
            tape.release()
    return plan
