"""An optimizer's rule for one tensor, from the size of its step at the base shape and the real one.

Under muP a step's part along its gradient has entries of the size that Adam's rule gives them. This
is the spectral condition of arXiv 2310.17813. What the optimizer itself does to that size is
divided out.
"""

import math
from collections.abc import Callable
from itertools import product

from mupkit.scaling.optim.probe import NoRuleError, Probe, Stimulus, exponent
from mupkit.scaling.plan import Plan, TensorPlan
from mupkit.scaling.plan.rules import OPTIMIZERS, Scale, Shape, TensorRule, init_std, matrix_shape

_SHORT_SIDE = 128  # of the largest matrix that is tried; its long side is four times that
_THIN = 8
_SNAP = 0.1  # Newton-Schulz in bf16, and a cautious decay's mask, stay within this


def _side_axes(tensor: TensorPlan) -> tuple[int, ...]:
    axes = tuple(range(len(tensor.shape)))
    return axes[-2:] if tensor.is_stack else axes[:2]


def layout_of(tensor: TensorPlan) -> Shape:
    """Return a small shape like the tensor's, with 0 for the sides of its matrices."""
    sides = _side_axes(tensor)
    return tuple(0 if axis in sides else min(size, 3) for axis, size in enumerate(tensor.shape))


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _affordable(shape: Shape, tensor: TensorPlan) -> Shape:
    """Return a shape like this one that is cheap to step on.

    The long side stays the long one, since shape factors take max(rows, columns).
    """
    sides = _side_axes(tensor)
    if len(sides) < 2:
        return shape
    count, rows, columns = matrix_shape(shape, tensor.is_stack)
    kernel = columns // shape[sides[1]]
    short = max(_SHORT_SIDE, 4 * kernel)
    limits = (4 * short, short // kernel) if rows >= columns else (short, 4 * short // kernel)
    for axis, limit in zip(sides, limits, strict=True):
        shape = _resized(shape, axis, min(shape[axis], limit))
    return _resized(shape, 0, min(shape[0], 4)) if count > 1 else shape


def _extrapolated(measure: Callable[[Shape], float], shape: Shape, tensor: TensorPlan) -> float:
    """Return the measure at a shape of any size.

    Beyond an affordable shape, each axis goes on with the power that halving it shows.
    """
    tried = _affordable(shape, tensor)
    value = measure(tried)
    for axis, (size, cut) in enumerate(zip(shape, tried, strict=True)):
        if cut < size:
            ratio = measure(tried) / measure(_resized(tried, axis, cut // 2))
            value *= (size / cut) ** exponent(ratio, cut / (cut // 2))
    return value


def _snapped(ratio: float, tensor: TensorPlan) -> float:
    """Return the nearest product of half powers of the axes' growth.

    Across a kink there is none.
    """
    growth = {now / then for now, then in zip(tensor.shape, tensor.base_shape, strict=True)} - {1}
    candidates = (
        math.prod(m ** (half / 2) for m, half in zip(sorted(growth), halves, strict=True))
        for halves in product(range(-4, 5), repeat=len(growth))
    )
    nearest = min(candidates, key=lambda candidate: abs(math.log(candidate / ratio)))
    return float(nearest if abs(math.log(nearest / ratio)) < _SNAP else f"{ratio:.3g}")


def _by_shape(measure: Callable[[Shape], float], tensor: TensorPlan) -> float:
    """Return the measure at the base shape over that at the real one."""
    if tensor.shape == tensor.base_shape:
        return 1.0
    at_base, at_target = (
        _extrapolated(measure, s, tensor) for s in (tensor.base_shape, tensor.shape)
    )
    return _snapped(at_base / at_target, tensor)


def _by_input_side(probe: Probe, tensor: TensorPlan) -> float:
    """Return a rotated step's size at the base shape over that at the real one.

    Rotating the input side spreads the step over directions that a layer's input lacks.

    Rotating the output side leaves the size of the output's change as it is. SOAP rotates a side
    only up to a length of its own, so that side is tried at its full length.
    """
    in_axes = tensor.in_axes
    if in_axes is None:
        in_axes = _side_axes(tensor)[-1:] if tensor.m_in != 1 else ()
    thin = tuple(min(size, _THIN) for size in tensor.base_shape)
    ratio = 1.0
    for axis in in_axes:
        sizes = tensor.base_shape[axis], tensor.shape[axis]
        at_base, at_target = (probe.respond(Stimulus(_resized(thin, axis, n))) for n in sizes)
        ratio *= at_base.size / at_target.size
    return _snapped(ratio, tensor)


def _relative_size(probe: Probe, tensor: TensorPlan, shape: Shape, rms: float) -> float:
    """Return the size of a step that is relative to a weight of this shape and RMS.

    A relative step may have a cap on the weight's norm, or a floor under its RMS.
    """
    usual = Stimulus(probe.shape(), noise=0.0, steps=1)
    tried = _affordable(shape, tensor)
    proportional = probe.respond(usual).size / usual.weight * rms
    larger = math.sqrt(math.prod(shape) / math.prod(tried))
    capped = probe.respond(usual._replace(shape=tried, weight=rms * larger)).size / larger
    if capped < proportional * (1 - _SNAP / 10):
        return capped
    floored = probe.respond(usual._replace(shape=tried, weight=rms)).size
    return floored if floored > proportional * (1 + _SNAP / 10) else proportional


def _relative(probe: Probe, plan: Plan, name: str) -> tuple[float, str | None]:
    """Return the step at the base over the real one, and why that may not last."""
    tensor = plan.tensors[name]
    if not tensor.width_axes and (tensor.m_in, tensor.m_out) != (1, 1):
        raise NoRuleError(
            "its step is relative to the weight, and an adapter's init is not planned"
        )
    rms = tensor.std * plan.init_scale or tensor.constant
    if any(part.parameter == name and not part.columns for part in plan.zeroed):
        rms = 0.0
    growth = init_std(tensor.role, Scale(tensor.m_in, tensor.m_out))
    real = abs((rms + tensor.offset) * tensor.absorbed - tensor.offset)
    at_base = _relative_size(probe, tensor, tensor.base_shape, rms / growth if tensor.std else rms)
    at_target = _relative_size(probe, tensor, tensor.shape, real)
    usual = 1 / (growth * tensor.absorbed)
    ratio = at_base / at_target if at_base and at_target else usual
    if math.isclose(ratio, usual, rel_tol=_SNAP / 10):
        return usual, None
    return float(f"{ratio:.3g}"), (
        "the step is relative to the weight only between a floor and a cap, and {} starts outside "
        "them. Its learning rate is right while it stays near its initial size."
    )


def measured_rule(probe: Probe, plan: Plan, name: str, *, decays: bool) -> TensorRule:
    """Return a tensor's rule. Raise `NoRuleError`, or whatever the optimizer does."""
    tensor, kind = plan.tensors[name], probe.kind
    rule = OPTIMIZERS["sgd" if kind == "proportional" else "adamw"]
    decay = probe.decay
    plain = plan.tensor_rule(name, rule, {})._replace(coupled_decay=decay.coupled)
    ratio, decay_ratio, eps, caveat = 1.0, 1.0, plain.eps, None
    if kind == "relative":
        ratio, caveat = _relative(probe, plan, name)
        plain = plain._replace(absorbed_power=0)
        decay_ratio = ratio if decay.follows_step else 1.0
    elif kind == "rotated":
        ratio = _by_input_side(probe, tensor)
        if plan.zeroed and tensor.role == "hidden" and ratio != 1:
            caveat = (
                "a zero init leaves {} with no gradient to take its first basis from, and its "
                "steps are too large until that is renewed. Leave out zero_readout and zero_query."
            )
    elif kind in ("orthogonalized", "normalized"):
        ratio = _by_shape(lambda shape: probe.respond(Stimulus(shape)).size, tensor)
        eps = None
        if kind == "orthogonalized" and tensor.m_in == 1:
            # Inputs of a fixed size fill every direction of the step, not just the leading one.
            shapes = tensor.base_shape, tensor.shape
            base_rank, rank = (min(matrix_shape(shape, tensor.is_stack)[1:]) for shape in shapes)
            ratio *= math.sqrt(base_rank / rank)
        if kind == "orthogonalized" and ratio != 1 and probe.is_grafted:
            caveat = (
                "the step of {} keeps Adam's size whatever the gradient's rank. Its learning rate "
                "is right for a batch of full rank; the published rule for grafting is Adam's."
            )
        if decays and not decay.coupled and probe.decay_rate(Stimulus(probe.shape())) > 0:
            decay_ratio = _by_shape(lambda shape: probe.decay_rate(Stimulus(shape)), tensor)
    lr = plain.lr * ratio
    return plain._replace(
        lr=lr,
        eps=eps,
        decay=decay_ratio * (1.0 if decay.follows_lr else lr),
        keys={} if kind in ("sign-like", "proportional") else {"step_rule": kind},
        caveat=caveat,
    )
