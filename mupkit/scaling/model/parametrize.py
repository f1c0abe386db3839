"""Build a model in muP."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, TypeVar

from torch import nn

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.model import fresh_init, guarding, hook_repair, patch
from mupkit.scaling.model.export import remember_passes
from mupkit.scaling.model.save_pretrained import guard_save_pretrained
from mupkit.scaling.model.stamps import UNGUARDED, guard_state_dict
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.cache import make_plan
from mupkit.scaling.plan.model_trace import shapes_of
from mupkit.scaling.plan.planner import call_build
from mupkit.scaling.plan.request import Request
from mupkit.scaling.plan.rules import Role
from mupkit.trace.state import preserve_environment, require_module
from mupkit.util import names
from mupkit.util.files import PathLike

Model = TypeVar("Model", bound=nn.Module)


def _followed_by(
    build: Callable[..., nn.Module], init: Callable[[Any], object] | None
) -> Callable[..., nn.Module]:
    def initialized(*size: int) -> nn.Module:
        model = require_module(build(*size))
        if init:
            init(model)
        if patch.is_in_mup(model):
            raise MupkitError(
                "build returns a model that is already in muP; give it the plain one."
            )
        return model

    if init is not None and not callable(init):
        raise MupkitError(f"init must be a function of the model, not {type(init).__name__}.")
    return initialized


def _has_init_weights(model: nn.Module) -> bool:
    """Whether it has that method, as torchtitan's and OLMo-core's do, and it needs no argument."""
    try:
        inspect.signature(model.init_weights).bind()  # type: ignore[arg-type]
    except (AttributeError, TypeError):
        return False
    return True


def parametrize(
    build: Callable[..., nn.Module],
    width: int,
    base_width: int,
    *,
    depth: int | None = None,
    base_depth: int | None = None,
    depth_alpha: float = 1.0,
    init_scale: float = 1.0,
    embedding_mult: float = 1.0,
    attention_mult: float = 1.0,
    output_mult: float = 1.0,
    zero_readout: bool = False,
    zero_query: bool = False,
    multipliers: Mapping[str, float] | None = None,
    roles: Mapping[str, Role] | None = None,
    branches: Sequence[str] = (),
    keep_attention: Sequence[str] = (),
    example: Any = None,
    fold: bool = True,
    embedding_lr_exponent: float = 0.0,
    init: Callable[[Any], object] | None = None,
    guard: bool = True,
) -> nn.Module:
    """Build a model with muP's init, multipliers and 1/d attention.

    Args:
        build: width -> model, or (width, depth) -> model when a depth is given.
        width: The width to build.
        base_width: The width at which settings are tuned.
        depth: The number of blocks, to scale across depth as well.
        base_depth: The depth at which settings are tuned.
        depth_alpha: 1 for CompleteP, 0.5 for Depth-muP.
        init_scale: Multiplies every random initial weight.
        embedding_mult: Multiplies the embeddings, or an MLP's or convnet's first layer.
        attention_mult: Multiplies the attention logits.
        output_mult: Multiplies the output logits.
        zero_readout: Start an untied readout's weight at zero.
        zero_query: Start the queries at zero.
        multipliers: Module name pattern -> a further constant on that module's output.
        roles: Parameter name pattern -> role, for what mupkit cannot classify.
        branches: Patterns of the residual branches' modules, if mupkit cannot find them.
        keep_attention: Patterns of attention modules to leave as they are.
        example: An input, if the model takes neither token ids, vectors nor images: a tensor,
            a tuple of arguments, a dict of keywords, or a function that runs the model.
        fold: Put each multiplier into a weight's init and optimizer settings, where a weight can
            absorb it. False makes them all forward hooks.
        embedding_lr_exponent: The embeddings' learning rate goes as the width to this power. muP
            has 0, and u-muP and nanochat choose -0.5.
        init: model -> None: the trainer's own init, if `build` does not run it. It runs after each
            build. For a model on the meta device, the default is its `init_weights` method.
        guard: Verify the tensors, their init and their steps as training begins, and raise from the
            loop if they are not the plan's.

    Returns:
        `build(width)`, patched. At `base_width`, with the default constants, it is the plain model
        bit for bit. The random streams advance as for that one build.

    Raises:
        MupkitError: If a layer cannot be scaled. The message names it, and the override to pass.
            A layer that has no sound rule gets a `MupkitWarning`.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> [(m.module, m.factor) for m in mupkit.plan_of(model).multipliers]
        [('2', 0.25)]
    """
    request = Request(
        width=width,
        base_width=base_width,
        depth=depth,
        base_depth=base_depth,
        depth_alpha=depth_alpha,
        init_scale=init_scale,
        embedding_mult=embedding_mult,
        attention_mult=attention_mult,
        output_mult=output_mult,
        zero_readout=zero_readout,
        zero_query=zero_query,
        multipliers=multipliers or {},
        roles=roles or {},
        branches=branches,
        keep_attention=keep_attention,
        example=example,
        fold=fold,
        embedding_lr_exponent=embedding_lr_exponent,
    )
    with preserve_environment():
        model = call_build(_followed_by(build, init), width, depth)
        is_meta = any(parameter.is_meta for parameter in model.parameters())
        if init is None and is_meta and _has_init_weights(model):
            init = methodcaller("init_weights")
        planned = make_plan(_followed_by(build, init), model, request)
    for message in planned.warnings:
        warnings.warn(message, MupkitWarning, stacklevel=2)
    apply_plan(model, planned.plan, guard=guard)
    remember_passes(model, planned.passes)
    if is_meta:
        fresh_init.mark_pending(model)
    else:
        fresh_init.rescale(model, is_new=True)
    return model


def apply_plan(model: Model, plan: Plan | PathLike, *, guard: bool = True) -> Model:
    """Patch a plain model with a saved plan, and leave its weights for a checkpoint to fill.

    Args:
        model: The plain model, at the plan's size.
        plan: A plan, or the path of a saved one.
        guard: As for `parametrize`.

    Returns:
        The same model.

    Raises:
        MupkitError: If the plan does not fit the model, or the model has one already.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> trained = mupkit.parametrize(build, width=128, base_width=32)
        >>> resumed = mupkit.apply_plan(build(128), mupkit.plan_of(trained))
        >>> resumed.load_state_dict(trained.state_dict())
        <All keys matched successfully>
    """
    plan = plan if isinstance(plan, Plan) else Plan.load(plan)
    if patch.is_patched(model):
        raise MupkitError("This model is already in muP; a second plan would scale it twice.")
    shapes = shapes_of(model)
    planned = {name: tensor.shape for name, tensor in plan.tensors.items()}
    if odd := [name for name in planned | shapes if planned.get(name) != shapes.get(name)]:
        raise MupkitError(
            f"The plan, made for width {plan.width}, does not fit {names.summarize(odd)}: it "
            f"expects {planned.get(odd[0])} and the model has {shapes.get(odd[0])}."
        )
    patch.patch(model, plan)
    if plan.in_forward:
        hook_repair.install(model)
    guard_state_dict(model)
    guard_save_pretrained(model)
    if guard:
        guarding.start(model)
    else:
        vars(model)[UNGUARDED] = True
    return model


def rescale_init(model: nn.Module) -> None:
    """Rescale a patched model after its init has run late, as after a build on the meta device.

    That must be the init that `parametrize` saw, in `build` or as `init=`. Only tensors that have
    it change, so a second call does nothing.

    Args:
        model: From `parametrize` or `apply_plan`, after its own init has run.

    Returns:
        Nothing: the weights change in place.

    Raises:
        MupkitError: If the model has no plan or is still on the meta device, or if its weights are
            trained or have another init. They are then left as they are.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> with torch.device("meta"):
        ...     model = mupkit.parametrize(build, width=128, base_width=32)
        >>> for layer in model.to_empty(device="cpu"):
        ...     layer.reset_parameters()
        >>> mupkit.rescale_init(model)
    """
    fresh_init.rescale(model, is_new=False)
