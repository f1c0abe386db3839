"""Attach a plan to a model, and find it again."""

from torch import nn

from mupkit.errors import MupkitError
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.hooks import apply_multipliers
from mupkit.trace.base_shapes import PLAN_ATTRIBUTE, mup_base_shapes
from mupkit.util.sharding_compat import full_shape


def patch(model: nn.Module, plan: Plan) -> None:
    """Apply the forward multipliers and attach the plan. No weight changes."""
    apply_multipliers(model, plan.in_forward)
    vars(model)[PLAN_ATTRIBUTE] = plan


def is_patched(model: nn.Module) -> bool:
    return any(PLAN_ATTRIBUTE in vars(module) for module in model.modules())


def is_in_mup(model: nn.Module) -> bool:
    """Whether mupkit has patched the model, or the `mup` package scales it from other shapes."""
    bases = mup_base_shapes(model).items()
    return is_patched(model) or any(full_shape(model.get_parameter(n)) != s for n, s in bases)


def patched_root(model: nn.Module) -> nn.Module:
    """Return the patched model, inside wrappers such as DDP, DeepSpeed and `torch.compile`."""
    for module in model.modules():
        if PLAN_ATTRIBUTE in vars(module):
            return module
    raise MupkitError("This model has no muP plan. Build it with mupkit.parametrize.")


def plan_of(model: nn.Module) -> Plan:
    """Look up the plan that a model was patched with.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.

    Returns:
        The plan.

    Raises:
        MupkitError: If the model has none.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> mupkit.plan_of(mupkit.parametrize(build, 128, 32)).tensors["1.weight"].role
        'hidden'
    """
    plan: Plan = vars(patched_root(model))[PLAN_ATTRIBUTE]
    return plan
