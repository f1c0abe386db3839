"""The private names by which FSDP and ZeRO 3 cut parameters into shards."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_shape")


def is_sharded(parameter: Tensor) -> bool:
    return is_partitioned(parameter) or hasattr(parameter, "full_tensor")


def flattens_parameters(module: nn.Module) -> bool:
    """Whether a module is FSDP1's, which hands the optimizer slices of one flat tensor."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_flattened(parameter: Tensor) -> bool:
    """Whether the first FSDP has made it such a slice, as it does with `use_orig_params`."""
    return getattr(parameter, "_fsdp_flattened", False)


def _is_flat_parameter(tensor: Tensor | None) -> bool:
    return getattr(tensor, "_is_flat_param", False)


def _is_flat_view(item: Any) -> bool:
    return isinstance(item, Tensor) and _is_flat_parameter(item._base)


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return what stands in the places of a module's own parameters, which FSDP1 may not list."""
    views = {key: item for key, item in vars(module).items() if _is_flat_view(item)}
    return {
        key: item
        for key, item in [*module._parameters.items(), *views.items()]
        if not isinstance(item, nn.UninitializedParameter | None) and not _is_flat_parameter(item)
    }


def has_whole_value(tensor: Tensor) -> bool:
    """Whether all of a weight can be read now, without asking ZeRO or FSDP1 to gather it."""
    if tensor.is_meta or tuple(tensor.shape) != full_shape(tensor):
        return False
    if _is_flat_view(tensor):  # FSDP1 leaves them behind, and frees their memory
        return tensor.untyped_storage().size() > 0
    return not is_flattened(tensor)


def unflattened(model: nn.Module) -> AbstractContextManager[Any]:
    """Make the first FSDP's parameters whole for the block. Every rank must enter."""
    wrapper: Any = next(filter(flattens_parameters, model.modules()), None)
    return nullcontext() if wrapper is None else wrapper.summon_full_params(wrapper)


def is_sharding_hook(hook: Any) -> bool:
    """Whether a forward hook is one that gathers or frees shards."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(("deepspeed.runtime.zero", "torch.distributed"))


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return a parameter's whole shape. Under ZeRO 3 it looks empty."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the full value of a `DTensor`; any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextmanager
def gathered(parameters: Iterable[Tensor], *, write: bool = False) -> Iterator[None]:
    """Make partitioned parameters whole for the block. Every rank must enter."""
    shards = [parameter for parameter in parameters if is_partitioned(parameter)]
    if not shards:
        yield
        return
    zero = sys.modules["deepspeed"].zero
    with zero.GatheredParameters(shards, modifier_rank=0 if write else None):
        yield


@contextmanager
def outside_zero_init() -> Iterator[None]:
    """Suspend an enclosing `deepspeed.zero.Init`, so that a narrow model is built whole."""
    with ExitStack() as stack:
        if partition := sys.modules.get("deepspeed.runtime.zero.partition_parameters"):
            partition.shutdown_init_context()
            stack.callback(partition.restore_init_context)
        # While a `TrainingArguments` holds a ZeRO 3 config, transformers enters one for each model.
        if integration := sys.modules.get("transformers.integrations.deepspeed"):
            key = "_hf_deepspeed_config_weak_ref"
            stack.callback(setattr, integration, key, getattr(integration, key, None))
            setattr(integration, key, None)
        yield


def release_groups(mesh: Any) -> None:
    """Make a device mesh let go of its process groups. DTensor's caches keep the mesh for good."""
    getattr(mesh, "_pg_registry", {}).clear()
