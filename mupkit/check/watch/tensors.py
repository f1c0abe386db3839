"""Read the weights that modules run with, and the gradients that reach them.

A weight is read while its module runs, when every kind of sharding has made it whole. Sharding may
put another tensor in its place each time, so a weight is known by its *original*: the copy, on the
CPU, that was made when it was first seen.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mupkit.trace.tensor_utils import widened
from mupkit.util import compat, sharding_compat

Values = dict[nn.Parameter, Tensor]
"""By a weight's original, some tensor of its shape."""


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Return a dense copy of a whole tensor. Every rank must ask for one that is sharded."""
    return sharding_compat.full_tensor(tensor.detach()).to_dense().to("cpu", copy=True).contiguous()


class TensorWatch:
    """Follows the weights of every module that it is shown."""

    def __init__(self) -> None:
        self.hooks = ExitStack()
        self.device = torch.device("cpu")
        """Where the weights were last seen."""
        self._originals = WeakIdKeyDictionary()
        self._hooked = WeakIdKeyDictionary()
        self._places: dict[nn.Module, dict[str, nn.Parameter]] = {}
        self._looked_at: set[nn.Module] = set()
        self._values: Values = {}
        self._gradients: Values | None = None
        self._loss_scale = 1.0
        self._left_gradients = False
        """Whether the last backward pass left any in `.grad`."""

    def original_of(self, tensor: Tensor) -> nn.Parameter | None:
        """Return the original of the weight that a tensor is, or is a shard of."""
        original: nn.Parameter | None = self._originals.get(tensor)
        return original

    def held_by(self, module: nn.Module) -> dict[str, nn.Parameter]:
        """Return the originals of a module's own weights, by attribute."""
        if module in self._places:
            return self._places[module]
        weights = sharding_compat.own_weights(module).items()
        return {key: self._originals[t] for key, t in weights if t in self._originals}

    def held_under(self, module: nn.Module) -> set[nn.Parameter]:
        return {weight for inner in module.modules() for weight in self.held_by(inner).values()}

    def _identify(self, tensor: Tensor, in_place_of: nn.Parameter | None) -> nn.Parameter | None:
        """Return a tensor's original, which is made now if the weight is new and can be read."""
        original = self._originals.get(tensor, in_place_of)
        if original is None and sharding_compat.has_whole_value(tensor):
            original = nn.Parameter(copy_to_cpu(tensor), tensor.requires_grad)
            self._values[original] = original.detach()
        if original is not None:
            self._originals[tensor] = original
        return original

    def _read_own(self, module: nn.Module) -> dict[Tensor, nn.Parameter]:
        """Read those of a module's weights that this pass has not shown. Return them all."""
        places, weights = self._places.setdefault(module, {}), {}
        for key, tensor in sharding_compat.own_weights(module).items():
            if (original := self._identify(tensor, places.get(key))) is None:
                continue
            places[key] = weights[tensor] = original
            is_whole = sharding_compat.has_whole_value(tensor) and tensor.shape == original.shape
            if is_whole and original.requires_grad:
                self.device = tensor.device
                if original not in self._values:
                    self._values[original] = copy_to_cpu(tensor)
        return weights

    def look_at(self, module: nn.Module) -> None:
        """Read and hook a module's weights, and those of the children that it has not called."""
        self._looked_at.add(module)
        for tensor, original in self._read_own(module).items():
            if tensor.requires_grad and tensor not in self._hooked:
                hook = tensor.register_hook(partial(self._add, original))
                self._hooked[tensor] = self.hooks.enter_context(hook)
        for child in module.children():
            if child not in self._looked_at:
                self.look_at(child)

    def adopt(self, parameter: nn.Parameter) -> None:
        """Follow a parameter that no module which was called holds."""
        if parameter not in self._originals:
            self.look_at(nn.ParameterList([parameter]))

    def forget(self) -> None:
        """Free the copies."""
        self._originals, self._places = WeakIdKeyDictionary(), {}
        self.new_pass()

    def new_pass(self) -> None:
        self._values, self._looked_at = {}, set()

    def values(self) -> Values:
        """Return the weights of this pass. Those of modules that did not run are read now."""
        for module in self._places:
            self._read_own(module)
        return dict(self._values)

    def _add(self, original: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is None or self._gradients is None:
            return
        with compat.outside_modes():
            arrived = widened(copy_to_cpu(gradient)).div_(self._loss_scale)
            if original in self._gradients:
                self._gradients[original] += arrived
            elif arrived.shape == original.shape:
                self._gradients[original] = arrived

    def _has_gradients(self) -> bool:
        with compat.outside_modes():
            gradients = (t.grad for t in self._hooked if t.is_leaf and t.grad is not None)
            # A sharded one is not looked into, since every rank would have to.
            return any(type(g) is not Tensor or g.is_sparse or g.any() for g in gradients)

    @property
    def were_gradients_cleared(self) -> bool:
        """Whether the loop has emptied every `.grad` since the last backward pass."""
        return self._left_gradients and not self._has_gradients()

    @contextmanager
    def adding_gradients(self, sums: Values, loss_scale: float) -> Iterator[None]:
        """Add the gradients that arrive in the block to `sums`, without their loss scale."""
        self._gradients, self._loss_scale = sums, loss_scale
        try:
            yield
            self._left_gradients = self._has_gradients()
        finally:
            self._gradients = None
