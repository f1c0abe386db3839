"""Refuse a DeepSpeed set-up that would not take the steps that the optimizer means."""

from typing import Any

from torch.optim import Optimizer

from mupkit.engines.deepspeed_config import precision_of, zero_stage
from mupkit.errors import MupkitError

_WAY_OUT = (
    "so the per-group learning rates would be lost. Turn off the option of zero_optimization that "
    "brings its own optimizer."
)


def refuse_unsafe(config: dict[str, Any], optimizer: Optimizer | None, pipeline: bool) -> None:
    """Raise if the config would lose the scaling, before DeepSpeed allocates or compiles."""
    stage = zero_stage(config)
    zero = config.get("zero_optimization", {})
    offload = zero.get("offload_optimizer") or {}
    groups = optimizer.param_groups if optimizer else []
    reads_shapes = any(group.get("use_muon") or "step_rule" in group for group in groups)
    named = str(config.get("optimizer", {}).get("type", "adam")).lower()
    partial_offload = float(offload.get("ratio", 1)) < 1
    if reads_shapes and (stage > 0 or precision_of(config) != "fp32"):
        raise MupkitError(
            "Muon needs whole matrices, as do SOAP, LAMB and Adafactor, and ZeRO and DeepSpeed's "
            "half precision step on flat shards. Use ZeRO stage 0 in fp32, or DDP."
        )
    if named not in ("adam", "adamw", "sgd"):
        raise MupkitError(
            f"The config's optimizer, {named}, has no muP rule or regroups parameters. Use Adam, "
            "AdamW or SGD there, or pass mupkit.make_optimizer's."
        )
    if partial_offload or offload.get("super_offload") or zero.get("zenflow"):
        raise MupkitError(
            "Partial offload, ZenFlow and SuperOffload step a second optimizer, which lacks the "
            "per-group learning rates. Offload all of the optimizer, or none."
        )
    if zero.get("reflow") is not None:
        raise MupkitError(
            "zero_optimization.reflow builds the optimizer again, with one learning rate for all "
            "groups. Leave it out."
        )
    if pipeline and stage > 1:
        raise MupkitError("A pipeline runs with ZeRO stage 0 or 1 only.")
    if pipeline and stage == 0 and config.get("gradient_clipping", 1):
        raise MupkitError(
            "A pipeline at ZeRO stage 0 clips by another norm than one process does. Use stage 1, "
            "or set gradient_clipping to 0."
        )


def lacks_loss_scaling(config: dict[str, Any]) -> bool:
    """Whether `engine.backward` may leave out a loss scale that the step then divides by."""
    return precision_of(config) == "fp16" and not zero_stage(config)


def refuse_unscaled_loss(config: dict[str, Any]) -> None:
    """Raise if the loss needs a scale that mupkit cannot give it in the user's own loop."""
    if lacks_loss_scaling(config):
        raise MupkitError(
            "In fp16 without ZeRO, DeepSpeed divides gradients by a loss scale that it never "
            "applied. Use ZeRO stage 1 or higher, or bf16."
        )


def require_own_optimizer(engine: Any, optimizer: Optimizer) -> None:
    """Raise unless the engine holds this optimizer alone, and its first update calls `step`."""
    held = [engine.basic_optimizer]
    if engine.optimizer is not optimizer:
        held += [value for value in vars(engine.optimizer).values() if isinstance(value, Optimizer)]
    for other in held:
        if other is not optimizer:
            name = type(other).__name__
            raise MupkitError(f"DeepSpeed has made an optimizer of its own, {name}, {_WAY_OUT}")

    has_stepped = False

    def after_step(*_: Any) -> None:
        nonlocal has_stepped
        has_stepped = True

    def before_forward(engine: Any, _: Any) -> None:
        if has_stepped:
            for handle in handles:
                handle.remove()
        elif engine.was_step_applied():
            raise MupkitError(f"DeepSpeed made an update without the optimizer's step, {_WAY_OUT}")

    handles = [
        optimizer.register_step_post_hook(after_step),
        engine.register_forward_pre_hook(before_forward),
    ]
