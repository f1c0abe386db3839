"""The private names of torch that mupkit uses. Look here first after an upgrade.

`sharding_compat` has those of FSDP and ZeRO 3, and `deepspeed_compat` those of DeepSpeed's engine.
"""

import functools
import importlib
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

P = ParamSpec("P")

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_GLOBAL_STEP_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_BACKWARD_ARGUMENTS = (
    "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable",
    "accumulate_grad",
)  # fmt: skip
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


@contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of `owner.name` to `wrapper` for the block, with the original in front."""
    original = getattr(owner, name)
    was_own = name in vars(owner)
    active = True

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        active = False
        # Someone else may have wrapped it since, and must not be cut out.
        if vars(owner).get(name) is wrapped and was_own:
            setattr(owner, name, original)
        elif vars(owner).get(name) is wrapped:
            delattr(owner, name)


class OperatorMode(TorchDispatchMode):
    """While it is entered, every ATen operator goes through `call`."""

    supports_higher_order_operators = True  # FlexAttention is one

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def innermost_mode() -> TorchDispatchMode | None:
    return _get_current_dispatch_mode()


@contextmanager
def _without_modes(above: TorchDispatchMode | None = None) -> Iterator[None]:
    """Set aside for the block all dispatch modes, or those that were entered after one."""
    aside = []
    while innermost_mode() not in (above, None):
        aside.append(_pop_mode())
    try:
        yield
    finally:
        for mode in reversed(aside):
            _push_mode(mode)


@contextmanager
def outside_modes() -> Iterator[None]:
    """Hide the block from autograd and from dispatch modes.

    Selective checkpointing is a mode that counts operators, and expects as many in the recompute.
    """
    with _without_modes(), torch.no_grad():
        yield


@contextmanager
def beneath_other_modes(mode: TorchDispatchMode) -> Iterator[None]:
    """Enter a mode as if before all others, which then neither see it nor need to outlast it."""
    with _without_modes():
        _push_mode(mode)
    try:
        yield
    finally:
        if is_entered(mode):
            with _without_modes(above=mode):
                _pop_mode()


def innermost_function_mode() -> Any:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


@functools.cache
def _bare_name(operator: OpOverload) -> str:
    return operator._schema.name.rpartition(":")[2].rstrip("_")


def operator_name(operator: Any) -> str:
    """Return an operator's bare name: `mul` for `aten.mul_.Tensor`."""
    return _bare_name(operator) if isinstance(operator, OpOverload) else operator.name()


def is_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def argument_names(operator: Any) -> list[str]:
    """Empty for a higher-order operator, which has no schema."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return [argument.name for argument in arguments]


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an in-place operator declares that it writes to."""
    given = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    declared = operator._schema.arguments
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


@contextmanager
def wrapping_functions(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send each `autograd.Function.apply` to `wrapper`, with the original in front.

    A model may hold `apply` already bound, so the method that it passes on to is replaced.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    earlier = vars(base).get("apply")

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        original = earlier.__get__(None, kind) if earlier else super(base, kind).apply
        return wrapper(original, *args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        if earlier:
            base.apply = earlier
        else:
            del base.apply


def is_entered(mode: TorchDispatchMode) -> bool:
    """Whether this thread's operators reach the mode now."""
    return mode in _get_current_dispatch_mode_stack()


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that a view looks into, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Engine:
    """Stands in for autograd's engine, whose methods cannot be replaced."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)


@contextmanager
def wrapping_backward(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send each run of autograd's engine to `wrapper`, with the original in front."""
    variable: Any = torch.autograd.Variable
    stand_in = variable._execution_engine = _Engine(variable._execution_engine)
    try:
        with wrapping(stand_in, "run_backward", wrapper):
            yield
    finally:
        if variable._execution_engine is stand_in:
            variable._execution_engine = stand_in.engine


def backward_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a run of the engine, by name."""
    return dict(zip(_BACKWARD_ARGUMENTS, args, strict=False)) | kwargs


def running_eagerly() -> AbstractContextManager[Any]:
    """Return a context in which compiled code runs as plain Python, where hooks can see it."""
    if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        return torch.compiler.set_stance("force_eager")
    config: Any = importlib.import_module("torch._dynamo.config")
    patch: AbstractContextManager[Any] = config.patch(disable=True)
    return patch


def accelerator_module() -> Any:
    """Return `torch.cuda`, `torch.mps` or the like, if torch was built for one."""
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return torch.cuda
    device = torch.accelerator.current_accelerator()
    return None if device is None else torch.get_device_module(device)


def unwrap(name: str) -> str:
    """Return a name without the parts that `torch.compile`, checkpointing and FSDP1 insert."""
    return _WRAPPER.sub("", name).rstrip(".")


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of `torch.compile`, checkpointing and FSDP1."""
    inner = next((child for key, child in module._modules.items() if _WRAPPER.match(key)), None)
    return module if inner is None else unwrapped(inner)


def is_built(module: nn.Module) -> bool:
    """False for a module that is still being made or copied, or whose making failed."""
    return "_modules" in vars(module)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's plain attributes, and the dict of its buffers under the empty name."""
    attributes = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
    return {"": module._buffers} | attributes


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def replace_forward_hooks(module: nn.Module, keep: Callable[[Any], bool]) -> None:
    """Give a module new tables of forward hooks. The earlier tables are left as they were."""
    for key in _FORWARD_HOOKS:
        table = vars(module)[key]
        vars(module)[key] = type(table)((at, hook) for at, hook in table.items() if keep(hook))


def replace_parameters(module: nn.Module, values: dict[int, Tensor]) -> None:
    """Give a module a new table of parameters, in which `values` stand in by each one's id."""
    table = module._parameters
    vars(module)["_parameters"] = {key: values.get(id(p), p) for key, p in table.items()}


def move_buffers(module: nn.Module, device: torch.device) -> None:
    """Give a module a new table of buffers, which are on the device unless they hold no values."""
    table = module._buffers
    moved = {key: b if b is None or b.is_meta else b.to(device) for key, b in table.items()}
    vars(module)["_buffers"] = moved


def state_metadata(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return what travels beside an ordered `state_dict`'s tensors, by module name."""
    return vars(state).setdefault("_metadata", OrderedDict())


def at_compile_time(function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function as `torch.compiler.assume_constant_result` does, less its slow import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compile_apart(module: nn.Module) -> None:
    """Keep `torch.compile` from reusing, for this module, code that it made for a plain one.

    Its guards overlook hooks that the first module lacked, and do see the types of these tables.
    """
    for key in ("_parameters", "_modules"):
        if type(table := vars(module)[key]) is dict:
            vars(module)[key] = OrderedDict(table)


@contextmanager
def without_global_step_hooks() -> Iterator[None]:
    """Keep steps on made-up tensors from whatever watches the process's optimizers."""
    home = sys.modules[Optimizer.__module__]
    tables = {key: vars(home)[key] for key in _GLOBAL_STEP_HOOKS}
    vars(home).update({key: OrderedDict() for key in tables})
    try:
        yield
    finally:
        vars(home).update(tables)


def set_optimizer_mode(optimizer: Optimizer, *, training: bool) -> None:
    """Switch an optimizer that has modes.

    A schedule-free optimizer steps in training mode only, and evaluates other weights.
    """
    if callable(switch := getattr(optimizer, "train" if training else "eval", None)):
        switch()


def without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Return an optimizer's attributes, less its hooks and what was put in place of its methods."""
    methods = ("step", "add_param_group", "__reduce_ex__", "mup_step", "mup_keep_alive")
    attributes = {key: value for key, value in vars(optimizer).items() if key not in methods}
    hooks = [key for key in attributes if key.startswith("_optimizer_") and key.endswith("_hooks")]
    return attributes | {key: OrderedDict() for key in hooks}


def chained_schedulers(scheduler: Any) -> tuple[list[Any], list[int]]:
    """Return the parts of a `SequentialLR` or `ChainedScheduler`, and where they switch."""
    return getattr(scheduler, "_schedulers", []), getattr(scheduler, "_milestones", [])


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> set[Any]:
    return set(dist.distributed_c10d._world.pg_map)
