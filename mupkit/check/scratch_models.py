"""The measurements that spoil a model, and so get builds of their own: gradients and optimizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from mupkit.check.arguments import new_model, trainable_model
from mupkit.check.observe.finite_differences import check_gradients
from mupkit.check.observe.optimizer_behaviour import probe_optimizer
from mupkit.check.records import Behaviour, GradientCheck
from mupkit.check.sizes import Grid, Size
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer
from mupkit.errors import MupkitError, describe
from mupkit.trace.device import device_of, leave_cpu
from mupkit.trace.identity import Pairing, Shapes
from mupkit.trace.state import forked_rng
from mupkit.util.sharding_compat import is_partitioned, outside_zero_init


@dataclass
class ScratchModels:
    """Builds models to throw away, and keeps what they showed."""

    build: Callable[[Size], nn.Module]
    loss: Loss
    optimizer: MakeOptimizer
    engine: Engine

    gradients: dict[Size, GradientCheck] = field(default_factory=dict)
    probe_error: str | None = None
    """What kept the optimizer from stepping on made-up gradients."""
    _behaviours: dict[str, Behaviour] = field(default_factory=dict)
    _shapes: Shapes = field(default_factory=dict)
    """Of the model whose optimizer was probed."""

    def behaviours_of(self, shapes: Shapes) -> dict[str, Behaviour]:
        """Return what the optimizer does to each tensor of a model of any size."""
        probed = Pairing(shapes, self._shapes).counterparts
        return {n: self._behaviours[p] for n, p in probed.items() if p in self._behaviours}

    def _build(self, size: Size, seed: int) -> nn.Module | None:
        """Return a model to spoil, or None if it fails to build: the run at its size will too."""
        build = partial(self.build, size)
        try:
            with forked_rng(seed), outside_zero_init():
                # It is enough to test once that `build` makes new parameters.
                model = trainable_model(build()) if self.gradients else new_model(build)
                model = self.engine.place(model)
        except (RuntimeError, MemoryError):
            return None
        if any(map(is_partitioned, model.parameters())):
            raise MupkitError("Check a build without zero.Init: ZeRO 3 shards it anyway.")
        return model

    def _probe_optimizer(self, model: nn.Module, *, in_bf16: bool) -> None:
        parameters = dict(model.named_parameters())
        self._shapes = {name: tuple(p.shape) for name, p in parameters.items()}
        make = partial(self.optimizer, model)
        try:
            self._behaviours = probe_optimizer(parameters, make, in_bf16=in_bf16)
        except MupkitError:
            raise
        except Exception as error:  # it may need real gradients, or hooks of its own
            self.probe_error = describe(error)

    def measure(self, grid: Grid, seed: int, batch: Any) -> None:
        """Add what is missing. Two sizes along each axis tell how a backward factor scales."""
        for size in sorted(grid.sizes, key=grid.is_among_smallest, reverse=True):
            # The corners are compared with each other too, and would lack that factor.
            departs = any(check.wrong for check in self.gradients.values())
            in_corner = departs and len(grid.axes) > 1 and grid.is_corner(size)
            wanted = grid.is_among_smallest(size) or in_corner
            if not wanted or size in self.gradients:
                continue
            model = self._build(size, seed)
            if model is None:
                continue
            device = device_of(model)
            in_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
            self.gradients[size] = check_gradients(model, batch, self.loss)
            if not self._shapes:
                leave_cpu(model.float(), device)  # the gradient test may have taken it there
                self._probe_optimizer(model, in_bf16=in_bf16)
