"""Tell which of a process's modules are the model in training, and name them."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from mupkit.check.observe.activations import OutputMeter, Totals, logits_taken
from mupkit.check.observe.structure import describe_tape
from mupkit.check.records import LOGITS, ROOT, Structure, module_of
from mupkit.check.watch.backward import Loss
from mupkit.check.watch.passes import key_of
from mupkit.check.watch.tensors import TensorWatch, Values
from mupkit.trace.graph import Op
from mupkit.trace.training_tape import TrainingTape
from mupkit.util import compat
from mupkit.util.names import owner

Item = TypeVar("Item")
WeightSet = set[nn.Parameter]


class FirstPass(NamedTuple):
    """What the tape of the first training pass shows."""

    structure: Structure
    attention: dict[nn.Module, str]
    """The operator that takes each attention's logits."""
    logits: Totals
    """Of that pass, in which it was not yet known where to look for them."""


def _head_attributes(name: str, modules: Mapping[str, nn.Module]) -> dict[str, int]:
    """Return the numbers about heads in a module and its config, or else in the one around it."""
    own = getattr(modules.get(name), "__dict__", {})
    in_config = getattr(own.get("config"), "__dict__", {})
    attributes = own | {f"config.{key}": value for key, value in in_config.items()}
    found = {
        f"{name}.{key}".lstrip("."): value
        for key, value in attributes.items()
        if "head" in key and type(value) is int
    }
    return found if found or not name else _head_attributes(owner(name), modules)


class TrainedModel:
    """The model that a loop trains. Its `parameters` are the originals of a `TensorWatch`."""

    def __init__(
        self,
        root: nn.Module,
        parameters: dict[str, nn.Parameter],
        labels: dict[nn.Module, str],
        tensors: TensorWatch,
    ) -> None:
        self.root, self.parameters, self.device = root, parameters, tensors.device
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._labels = labels
        """The model's modules, as a record names their outputs."""
        self._tensors = tensors

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of the weight that one of the loop's tensors is, or is a shard of."""
        original = self._tensors.original_of(tensor)
        return None if original is None else self.names.get(original)

    def named(self, values: Values) -> dict[str, Tensor]:
        return {
            name: values[weight] for name, weight in self.parameters.items() if weight in values
        }

    def labelled(self, items: Mapping[str, Item]) -> dict[str, Item]:
        """Replace each `key_of` by its label. A teacher's, a wrapper's or a loss's is dropped."""
        labels = {key_of(module): label for module, label in self._labels.items()}
        labelled = {}
        for key, item in items.items():
            if (module := module_of(key)) in labels:
                labelled[labels[module] + key.removeprefix(module)] = item
        return labelled

    def read_tape(self, tape: TrainingTape, loss: Tensor, *, by_depth: bool) -> FirstPass:
        """Read and release the tape of the first pass."""
        names = {module: "" if label == ROOT else label for module, label in self._labels.items()}
        whole = {
            name: nn.Parameter(weight.to(self.device), weight.requires_grad)
            for name, weight in self.parameters.items()
        }
        tape.name_model(names, self.names, whole, lambda m: self._tensors.held_by(m).values())
        structure = describe_tape(tape, loss, by_depth=by_depth)
        modules = {name: module for module, name in names.items()}
        sites = {
            key: replace(site, head_attributes=_head_attributes(site.module, modules))
            for key, site in structure.attention.items()
        }
        structure = replace(structure, attention=sites)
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


def _all_modules(beside: nn.Module) -> list[nn.Module]:
    """Return the process's modules, since a loop may never call its model's root.

    `beside` is about as old as they are: if `gc.freeze` has hidden it, it has hidden them.
    """
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(beside) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return [item for item in objects if issubclass(type(item), nn.Module) and compat.is_built(item)]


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


def _with_frozen_layers(tape: TrainingTape, trained: WeightSet, tensors: TensorWatch) -> WeightSet:
    """Return the trained weights, and those of the layers before and after them.

    A teacher is neither before nor after: it meets the model only in the loss.
    """
    held = {call: set(tensors.held_by(call.module).values()) for call in tape.calls}
    seeds = {op for op in tape.ops if held.get(op.call, set()) & trained}
    calls = {op.call for op in _connected(tape.ops, seeds)}
    return trained.union(*(held.get(call, ()) for call in calls))


def _unwrapped(module: nn.Module, tensors: TensorWatch) -> nn.Module:
    """Return a module without `torch.compile` around it, and whatever holds it as its `module`."""
    module = compat.unwrapped(module)
    children = dict(module.named_children())
    if children.keys() == {"module"} and not tensors.held_by(module):
        return _unwrapped(children["module"], tensors)
    return module


def _root(called: list[nn.Module], used: WeightSet, tensors: TensorWatch) -> nn.Module:
    """Return the module that was called, or the smallest around those that were, or a new one."""

    def holding(modules: list[nn.Module]) -> list[nn.Module]:
        return [module for module in modules if used <= tensors.held_under(module)]

    if holders := holding(called) or holding(_all_modules(called[0])):
        return _unwrapped(min(holders, key=lambda module: len(list(module.modules()))), tensors)
    root, count = nn.Module(), Counter[str]()
    for module in (_unwrapped(module, tensors) for module in called):
        if used & tensors.held_under(module):
            kind = type(module).__name__
            count[kind] += 1
            root.add_module(f"{kind}_{count[kind]}", module)
    return root


def _labels(
    module: nn.Module, name: str, kept: WeightSet, tensors: TensorWatch
) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module with its label, but for those whose weights are all left out."""
    weights = tensors.held_under(module)
    if not weights or weights & kept:
        if compat.unwrapped(module) is module:
            yield module, compat.unwrap(name) or ROOT
        for key, child in module.named_children():
            yield from _labels(child, f"{name}.{key}".lstrip("."), kept, tensors)


def _named(root: nn.Module, kept: WeightSet, tensors: TensorWatch) -> dict[str, nn.Parameter]:
    """Return the kept weights under a module. A shared one has its first name."""
    names: dict[nn.Parameter, str] = {}
    for path, module in root.named_modules():
        for key, weight in tensors.held_by(module).items():
            if weight in kept:
                names.setdefault(weight, compat.unwrap(f"{path}.{key}".lstrip(".")))
    return {name: weight for weight, name in names.items()}


def _originals(some: Iterable[Tensor], tensors: TensorWatch) -> list[nn.Parameter]:
    """Return the originals of those that are trainable weights."""
    originals = dict.fromkeys(map(tensors.original_of, some))
    return [weight for weight in originals if weight is not None and weight.requires_grad]


def find_trained_model(
    tape: TrainingTape, loss: Loss, tensors: TensorWatch, optimized: list[Tensor]
) -> TrainedModel | None:
    """Close the tape of a pass, and return its model, or None if it trains no weight.

    `optimized` is what optimizers are known to hold. It tells a teacher that gets gradients.
    """
    for tensor in (value.tensor for op in tape.ops for value in op.inputs):
        if isinstance(tensor, nn.Parameter):
            tensors.adopt(tensor)
    tape.close(loss.terms[0])
    tensors.values()  # sharding has by now put back the tensors that optimizers hold
    run = [value.tensor for op in tape.ops for value in op.inputs]
    held = set(_originals(optimized, tensors))
    trained = [weight for weight in _originals(run, tensors) if weight in held]
    is_held = bool(trained)
    if not (trained := trained or _originals(loss.reaches(run), tensors)):
        return None
    used = _with_frozen_layers(tape, set(trained), tensors)
    outermost = (call.module for call in tape.calls if call.parent and not call.parent.parent)
    root = _root(list(dict.fromkeys(outermost)), used, tensors)
    tensors.look_at(root)
    # An expert that got no token is the model's. An EMA copy, which no optimizer holds, is not.
    if is_held:
        kept = used | set(_originals(optimized, tensors))
    else:
        called = {w for call in tape.calls for w in tensors.held_by(call.module).values()}
        kept = used | {w for w in tensors.held_under(root) - called if w.requires_grad}
    parameters = _named(root, kept, tensors)
    named = set(parameters.values())
    outside = [weight for weight in trained if weight not in named]
    parameters |= {f"parameter_{index}": weight for index, weight in enumerate(outside, 1)}
    labels = _labels(root, "", kept, tensors)  # a shared module keeps its first name
    return TrainedModel(root, parameters, dict(reversed(list(labels))), tensors)
