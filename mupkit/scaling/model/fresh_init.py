"""Tell a fresh init from muP's and from trained weights, and rescale only the first."""

import math
import warnings
from collections.abc import Mapping

from torch import Tensor, nn

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.model import patch
from mupkit.scaling.model.matching import Matched, match_plan
from mupkit.scaling.plan import Plan, TensorPlan, init
from mupkit.scaling.runtime.samples import has_structure, sample, size_noise
from mupkit.util import names, sharding_compat

Samples = Mapping[str, Tensor]

_SIZES = "_mupkit_rescaled_stds"
"""By tensor, the size of its sample once it was rescaled."""
_TRAINED = "_mupkit_trained"
_PENDING = "_mupkit_init_pending"
_LEAST_ENTRIES = 16
_SHARD_NOISE = math.log(1.3)  # a shard may hold only some blocks of a fused tensor
_GIVE_INIT = (
    "Give parametrize that init as init=, and call mupkit.rescale_init(model) if the trainer runs "
    "it again."
)


def mark_trained(root: nn.Module) -> None:
    vars(root).pop(_PENDING, None)
    vars(root)[_TRAINED] = True


def is_trained(root: nn.Module) -> bool:
    """Whether an update or a checkpoint is known to have changed the weights."""
    return _TRAINED in vars(root)


def mark_pending(root: nn.Module) -> None:
    vars(root)[_PENDING] = True


def warn_if_pending(root: nn.Module) -> None:
    if _PENDING in vars(root) and not any(p.is_meta for p in root.parameters()):
        message = "This model was built on meta: load a checkpoint, or call mupkit.rescale_init."
        warnings.warn(message, MupkitWarning, stacklevel=4)


def _is_scaled(plan: Plan, name: str) -> bool:
    """Whether this run's init of the tensor matters to muP."""
    tensor = plan.tensors[name]
    is_drawn = tensor.std and not (plan.is_at_base and plan.init_scale == 1)
    is_zeroed = any(part.parameter == name for part in plan.zeroed)
    return bool(is_drawn) or tensor.absorbed != 1 or is_zeroed


def _noise(tensor: TensorPlan, values: Tensor) -> float:
    """Return how far the logarithm of a tensor's size may be off, by chance or by rounding."""
    if not tensor.std:
        return 0.02 + tensor.offset * 2**-8 / tensor.absorbed  # bf16 is coarse where 1 + w is small
    return max(0.1, size_noise(min(values.numel(), math.prod(tensor.base_shape))))


def _distance(size: float, other: float) -> float:
    if size and other:
        return abs(math.log(size / other))
    return 0.0 if size == other else math.inf


def _rescaled_size(plan: Plan, name: str) -> float:
    tensor = plan.tensors[name]
    if any(part.parameter == name and not part.columns for part in plan.zeroed):
        return 0.0
    return init.planned_size(plan, tensor) * tensor.absorbed


def _shows_training(values: Tensor, tensor: TensorPlan) -> bool:
    """Whether a matrix's rows have come to be alike, or a gain's entries to differ."""
    if tensor.std or values.numel() < _LEAST_ENTRIES:
        return has_structure(values)
    gains = values.double() + tensor.offset
    is_gain = tensor.constant + tensor.offset != 0
    return is_gain and 0 < float(gains.std()) < 2 * abs(float(gains.mean()))


def _departures(root: nn.Module, matched: Matched, samples: Samples) -> list[str]:
    """Return the tensors that lack the size that muP gave them. One set to zero was meant to be."""
    sizes = vars(root).get(_SIZES, {})
    departed = []
    for name, values in samples.items():
        tensor, parameter = matched.plan.tensors[name], matched.parameters[name]
        if not _is_scaled(matched.plan, name) or (tensor.std and values.numel() < _LEAST_ENTRIES):
            continue
        planned = sizes.get(name, _rescaled_size(matched.plan, name))
        noise = _noise(tensor, values)
        if (
            parameter.shape != tensor.shape
            or sharding_compat.is_sharded(parameter)
            or name not in sizes
        ):
            noise = max(noise, _SHARD_NOISE)
        # Padding and zeroed queries may be any part of a shard.
        found = (init.size_of(part, tensor) for part in (values, values[values != 0]))
        if init.size_of(values, tensor) and all(_distance(size, planned) > noise for size in found):
            departed.append(name)
    return departed


def _look_trained(matched: Matched, samples: Samples, departed: list[str]) -> bool:
    tensors = matched.plan.tensors
    telling = [*departed, *(name for name in samples if not tensors[name].std)]
    return any(_shows_training(samples[name], tensors[name]) for name in telling)


def require_planned_init(root: nn.Module, matched: Matched, samples: Samples) -> bool:
    """Raise if an init has overwritten muP's. Return False if the weights are trained ones."""
    departed = _departures(root, matched, samples)
    if not departed:
        return True
    if _look_trained(matched, samples, departed):
        return False
    where = names.summarize(departed, matched.parameters)
    if _SIZES not in vars(root):
        raise MupkitError(
            f"The init of {where} departs from the plan: it has never been rescaled. Call "
            "mupkit.rescale_init(model) once the model is initialized, or load a checkpoint."
        )
    raise MupkitError(
        f"The init of {where} departs from the plan: it was initialized again or replaced after "
        f"parametrize, and has lost muP's scale. {_GIVE_INIT} Make a replacement inside build."
    )


def require_planned_rows(matched: Matched) -> None:
    """Raise if rows were added to a folded tensor, at the size of the plain model's."""
    for name, parameter in matched.parameters.items():
        tensor = matched.plan.tensors[name]
        if tensor.absorbed >= 1 or sharding_compat.is_sharded(parameter) or parameter.ndim != 2:
            continue
        old, new = (sample(rows) for rows in parameter.tensor_split(tensor.shape[:1]))
        if old is None or new is None or not old.any():
            continue
        ratio = init.std_of(new, centered=False) / init.std_of(old, centered=False)
        if ratio > max(1.3, tensor.absorbed**-0.25):
            raise MupkitError(
                f"{name} was resized after parametrize, and its new rows are {ratio:.1f} times as "
                "large as the others, which have a multiplier folded in. Resize it inside build, "
                "or start the new rows at the mean of the old."
            )


def _has_own_init(plan: Plan, name: str, values: Tensor) -> bool:
    """Whether a tensor has the size that `build` gives it."""
    tensor = plan.tensors[name]
    size = init.size_of(values, tensor)
    if not tensor.std:
        own_start = tensor.constant / tensor.init_factor + tensor.offset
        return _distance(size, own_start) < _noise(tensor, values)
    own = [tensor.std / tensor.init_factor]
    if tensor.m_in != tensor.m_out:
        # Xavier's init follows no power of the width, and lies between two.
        at_base = tensor.std * math.sqrt(tensor.m_in if tensor.role == "hidden" else 1)
        own += [at_base / math.sqrt(m) for m in (tensor.m_in, tensor.m_out)]
    nearest = min(max(size, min(own)), max(own))
    noise = max(_noise(tensor, values), _SHARD_NOISE)
    return not size or values.numel() < _LEAST_ENTRIES or _distance(size, nearest) < noise


def _samples(matched: Matched, plan: Plan) -> dict[str, Tensor]:
    """Sample whole tensors, so that all ranks decide alike."""
    samples = {}
    for name, parameter in matched.parameters.items():
        with sharding_compat.gathered([parameter]):
            whole = sharding_compat.full_tensor(parameter.detach())
            if name in plan.tensors and (values := sample(whole)) is not None:
                samples[name] = values
    return samples


def _is_new_draw(plan: Plan, name: str, values: Tensor, rescaled: float) -> bool:
    """Whether a tensor has left its rescaled size by more than chance or a few steps explain."""
    tensor = plan.tensors[name]
    size = init.size_of(values, tensor)
    own = tensor.std / tensor.init_factor
    moved = _distance(size, rescaled)
    has_factor = plan.init_scale * tensor.init_factor * tensor.absorbed != 1
    is_back = has_factor and _distance(size, own) < moved and moved > 3 / math.sqrt(values.numel())
    return is_back or moved > _noise(tensor, values)


def _drawn_again(root: nn.Module, matched: Matched, samples: Samples) -> list[str]:
    """Return the tensors that have `build`'s init and not muP's, or raise if any has another."""
    plan = matched.plan
    sizes = vars(root).get(_SIZES, {})
    changed = [name for name in samples if _is_scaled(plan, name)]
    if sizes:
        if not any(_is_new_draw(plan, name, samples[name], sizes.get(name, 0)) for name in changed):
            return []
        found = {name: init.size_of(samples[name], plan.tensors[name]) for name in changed}
        # The tolerance allows for a cast to half precision.
        changed = [name for name in changed if _distance(found[name], sizes.get(name, 0)) > 0.01]
    if changed and (is_trained(root) or (sizes and _look_trained(matched, samples, changed))):
        raise MupkitError(
            "These weights have been trained or loaded, and rescale_init is for a fresh init. "
            "Nothing was changed."
        )
    if odd := [name for name in changed if not _has_own_init(plan, name, samples[name])]:
        raise MupkitError(
            f"{names.summarize(odd, samples)} has another init than build gives it, so its size at "
            f"the base width is unknown. Nothing was changed. {_GIVE_INIT}"
        )
    return changed


def rescale(model: nn.Module, *, is_new: bool) -> None:
    """Turn `build`'s init into the plan's. A model that `is_new` has come straight from `build`."""
    root = patch.patched_root(model)
    plan = patch.plan_of(model)
    with sharding_compat.unflattened(model):
        matched = match_plan(model)
        matched.require_rules()
        if any(parameter.is_meta for parameter in matched.parameters.values()):
            raise MupkitError(
                "The model is still on the meta device. Initialize its weights first."
            )
        fresh = (
            list(plan.tensors) if is_new else _drawn_again(root, matched, _samples(matched, plan))
        )
        init.rescale({name: matched.parameters[name] for name in fresh}, plan)
        samples = _samples(matched, plan)
    vars(root)[_SIZES] = {n: init.size_of(values, plan.tensors[n]) for n, values in samples.items()}
    vars(root).pop(_PENDING, None)
