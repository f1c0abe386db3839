"""Tell which of a process's modules are the model in training, and name them."""

import gc
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from mupkit.check.observe.activations import OutputMeter, Totals, logits_taken
from mupkit.check.observe.structure import describe_tape
from mupkit.check.records import LOGITS, ROOT, Structure, module_of
from mupkit.check.watch.passes import key_of
from mupkit.engines.deepspeed import full_gradient, master_weight
from mupkit.engines.local import Weights
from mupkit.errors import MupkitError
from mupkit.trace.graph import Op
from mupkit.trace.training_tape import TrainingTape
from mupkit.util import compat

Item = TypeVar("Item")


class FirstPass(NamedTuple):
    """What the tape of the first training pass shows."""

    structure: Structure
    attention: dict[nn.Module, str]
    """The operator that takes each attention's logits."""
    logits: Totals
    """Of that pass, in which it was not yet known where to look for them."""


class TrainedModel(Weights):
    """The model that a loop trains. Its weights are read through DeepSpeed's engine, if any."""

    def __init__(
        self,
        root: nn.Module,
        parameters: dict[str, nn.Parameter],
        labels: dict[nn.Module, str],
        engine: Any,
    ) -> None:
        self.model, self.parameters, self.engine = root, parameters, engine
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._labels = labels
        """The model's modules, as a record names their outputs."""

    def weight(self, name: str) -> Tensor:
        if self.engine is None:
            return super().weight(name)
        return master_weight(self.engine, self.parameters[name])

    def gradient(self, name: str) -> Tensor | None:
        if self.engine is None:
            return super().gradient(name)
        return full_gradient(self.parameters[name])

    def _whole(self, name: str) -> nn.Parameter:
        """Return the parameter itself, or a copy of all its shards."""
        parameter = self.parameters[name]
        if not compat.is_sharded(parameter):
            return parameter
        return nn.Parameter(self.weight(name), parameter.requires_grad)

    def labelled(self, items: Mapping[str, Item]) -> dict[str, Item]:
        """Replace each `key_of` by its label. A teacher's, a wrapper's or a loss's is dropped."""
        labels = {key_of(module): label for module, label in self._labels.items()}
        labelled = {}
        for key, item in items.items():
            if (module := module_of(key)) in labels:
                labelled[labels[module] + key.removeprefix(module)] = item
        return labelled

    def read_tape(self, tape: TrainingTape, loss: Tensor, *, by_depth: bool) -> FirstPass:
        """Read and release the tape of the first pass, while the weights are still the init."""
        names = {module: "" if label == ROOT else label for module, label in self._labels.items()}
        tape.name_model(names, self.names, {name: self._whole(name) for name in self.parameters})
        structure = describe_tape(tape, loss, by_depth=by_depth)
        modules = {name: module for module, name in names.items()}
        normalizers = {name: op for name, op in structure.normalizers.items() if name in modules}
        meter = OutputMeter()
        for op in tape.ops:
            if normalizer := normalizers.get(op.call.name):
                logits = logits_taken(op.function, op.args, op.kwargs, normalizer)
                if logits is not None:
                    meter.add_logits((op.call.name or ROOT) + LOGITS, logits)
        tape.release()
        attention = {modules[name]: normalizer for name, normalizer in normalizers.items()}
        return FirstPass(structure, attention, meter.collect())

    def describe(self) -> str:
        """Return the engine, the ranks and the device, in a few words."""
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        parts = ["one process" if ranks == 1 else f"{ranks} ranks"]
        if self.engine:
            parts.insert(0, f"DeepSpeed ZeRO {self.engine.zero_optimization_stage()}")
        return ", ".join([*parts, next(iter(self.parameters.values())).device.type])


def _instances(kind: type, beside: object) -> list[Any]:
    """Return the process's objects of one class, such as optimizers that nobody was told of.

    `beside` is about as old as they are: if `gc.freeze` has hidden it, it has hidden them.
    """
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(beside) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return [item for item in objects if issubclass(type(item), kind)]


def _optimized(optimizers: list[Optimizer], engines: list[Any]) -> set[Tensor]:
    """Return the trainable parameters that any of the optimizers or DeepSpeed engines holds."""
    groups = [g["params"] for o in optimizers for g in vars(o).get("param_groups", ())]
    for engine in engines:
        groups += compat.engine_groups(engine)[1]
    return {parameter for group in groups for parameter in group if parameter.requires_grad}


def _connected(ops: list[Op], seeds: set[Op]) -> set[Op]:
    """Return the operators that feed any of `seeds`, or that any of them feeds."""
    before, after = set(seeds), set(seeds)
    for op in reversed(ops):
        if op in before:
            before.update(value.producer for value in op.inputs if value.producer)
    for op in ops:
        if any(value.producer in after for value in op.inputs):
            after.add(op)
    return before | after


def _with_frozen_layers(tape: TrainingTape, trained: set[Tensor]) -> set[Tensor]:
    """Return the trained parameters, and those of the layers before and after them.

    A teacher is neither before nor after: it meets the model only in the loss.
    """
    held = {call: set(call.module.parameters(recurse=False)) for call in tape.calls}
    seeds = {op for op in tape.ops if held.get(op.call, set()) & trained}
    calls = {op.call for op in _connected(tape.ops, seeds)}
    return trained.union(*(held.get(call, ()) for call in calls))


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return a module without DDP, DeepSpeed and `torch.compile` around it."""
    module = compat.unwrapped(module)
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel, compat.engine_class() or ()
    return _unwrapped(module.module) if isinstance(module, wrappers) else module


def _holding(modules: list[nn.Module], parameters: set[Tensor]) -> list[nn.Module]:
    return [m for m in modules if compat.is_built(m) and parameters <= set(m.parameters())]


def _root(called: list[nn.Module], used: set[Tensor], beside: object) -> nn.Module:
    """Return the module that was called, or the smallest around those that were, or a new one."""
    if holders := _holding(called, used) or _holding(_instances(nn.Module, beside), used):
        return _unwrapped(min(holders, key=lambda module: len(list(module.modules()))))
    root, count = nn.Module(), Counter[str]()
    for module in map(_unwrapped, called):
        if used.intersection(module.parameters()):
            kind = type(module).__name__
            count[kind] += 1
            root.add_module(f"{kind}_{count[kind]}", module)
    return root


def _labels(
    module: nn.Module, name: str, kept: Collection[Tensor]
) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module with its label, but for those whose parameters are all left out."""
    parameters = list(module.parameters())
    if not parameters or any(parameter in kept for parameter in parameters):
        if compat.unwrapped(module) is module:
            yield module, compat.unwrap(name) or ROOT
        for key, child in module.named_children():
            yield from _labels(child, f"{name}.{key}".lstrip("."), kept)


def find_trained_model(tape: TrainingTape) -> TrainedModel | None:
    """Return the model of a pass, or None if no optimizer holds any of its parameters."""
    behind = (tape.parameter_behind(value.tensor) for op in tape.ops for value in op.inputs)
    run = list(dict.fromkeys(parameter for parameter in behind if parameter is not None))
    if not run:
        return None
    # A loop tells nobody of its optimizers, and a model's root may never be called.
    kind = compat.engine_class()
    engines = [e for e in _instances(kind, run[0]) if vars(e).get("optimizer")] if kind else []
    optimized = _optimized(_instances(Optimizer, run[0]), engines)
    trained = [parameter for parameter in run if parameter in optimized]
    if not trained:
        return None
    if any(compat.flattens_parameters(call.module) for call in tape.calls):
        raise MupkitError("FSDP's flat parameters cannot be read. Check under FSDP2, ZeRO or DDP.")
    used = _with_frozen_layers(tape, set(trained))
    outermost = (call.module for call in tape.calls if call.parent and not call.parent.parent)
    root = _root(list(dict.fromkeys(outermost)), used, run[0])
    # An expert that got no token is the model's. An EMA copy, which no optimizer holds, is not.
    kept = used | optimized
    parameters = {compat.unwrap(name): p for name, p in root.named_parameters() if p in kept}
    held = set(parameters.values())
    outside = [parameter for parameter in trained if parameter not in held]
    parameters |= {f"parameter_{index}": p for index, p in enumerate(outside, 1)}
    engine = next((e for e in engines if set(e.parameters()) & set(trained)), None)
    if getattr(engine, "num_stages", 1) > 1:
        raise MupkitError("No rank of a pipeline sees the whole model. Check with one stage.")
    labels = dict(reversed(list(_labels(root, "", kept))))  # a shared module keeps its first name
    return TrainedModel(root, parameters, labels, engine)
