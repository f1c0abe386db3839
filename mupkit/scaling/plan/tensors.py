"""Plan each tensor: its ratios to the base model's, and the init that they ask for."""

import math

from mupkit.errors import MupkitError
from mupkit.scaling.plan import init
from mupkit.scaling.plan.entries import TensorPlan
from mupkit.scaling.plan.model_trace import ModelTrace
from mupkit.scaling.plan.request import Request
from mupkit.scaling.plan.roles import Classified
from mupkit.scaling.plan.rules import Scale, init_std
from mupkit.trace.identity import Pairing, Shapes


def _as_magnitude(lengths: TensorPlan, direction: TensorPlan) -> TensorPlan:
    """Return the plan of a weight norm's magnitudes.

    A weight-normed layer has the planned std if its magnitudes grow as |direction| does.
    """
    entries, base_entries = (
        math.prod(whole) / math.prod(part)
        for whole, part in (
            (direction.shape, lengths.shape),
            (direction.base_shape, lengths.base_shape),
        )
    )
    std = init_std(direction.role, Scale(direction.m_in, direction.m_out))
    growth = round(std * math.sqrt(entries / base_entries), 12)
    return lengths.model_copy(update={"magnitude": True, "absorbed": growth})


def _sibling(name: str, in_narrow: str, sibling_in_narrow: str) -> str:
    """Return the target's name for a tensor in the same module as `name`."""
    return name.removesuffix(in_narrow.rpartition(".")[2]) + sibling_in_narrow.rpartition(".")[2]


def plan_tensors(
    shapes: Shapes,
    classified: dict[str, Classified],
    base: ModelTrace,
    second: ModelTrace,
    tuned: ModelTrace,
    request: Request,
) -> dict[str, TensorPlan]:
    """Plan each of the target's tensors.

    `base` and `second` are narrow builds at the target's depth; `tuned` has the base depth.
    """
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
            in_axes=kind.in_axes,
            stacked=kind.stacked,
            constant=tuned.rms_of(by_depth.counterparts[base_name]) if constant else 1.0,
        )
    for name, in_narrow in in_second.items():
        if direction := second.magnitudes.get(in_narrow):
            plans[name] = _as_magnitude(plans[name], plans[_sibling(name, in_narrow, direction)])
    return plans
