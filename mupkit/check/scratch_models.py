"""The measurements that spoil a model, and so get copies of their own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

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
from mupkit.util.compat import is_partitioned, outside_zero_init


@dataclass
class Probes:
    gradients: dict[Size, GradientCheck] = field(default_factory=dict)
    behaviours: dict[str, Behaviour] = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)
    """Of the model whose optimizer was probed."""
    error: str | None = None
    """What kept that optimizer from stepping."""

    def behaviours_of(self, shapes: Shapes) -> dict[str, Behaviour]:
        probed = Pairing(shapes, self.shapes).counterparts
        return {n: self.behaviours[p] for n, p in probed.items() if p in self.behaviours}


def _copy(
    build: Callable[[], nn.Module], seed: int, engine: Engine, *, is_first: bool
) -> nn.Module | None:
    try:
        with forked_rng(seed), outside_zero_init():
            model = engine.place(new_model(build) if is_first else trainable_model(build()))
    except (RuntimeError, MemoryError):
        return None  # the run at this size will meet it again
    if any(map(is_partitioned, model.parameters())):
        raise MupkitError("Check a build without zero.Init: ZeRO 3 shards it anyway.")
    return model


def _probe_optimizer(model: nn.Module, optimizer: MakeOptimizer, probes: Probes) -> None:
    try:
        parameters = dict(model.named_parameters())
        probes.shapes = {name: tuple(p.shape) for name, p in parameters.items()}
        probes.behaviours = probe_optimizer(parameters, partial(optimizer, model))
    except MupkitError:
        raise
    except Exception as error:  # it may need real gradients, or hooks of its own
        probes.error = describe(error)


def run_probes(
    probes: Probes,
    build: Callable[[Size], nn.Module],
    grid: Grid,
    seed: int,
    batch: Any,
    loss: Loss,
    optimizer: MakeOptimizer,
    engine: Engine,
) -> None:
    """Add what `probes` lacks. Two sizes along each axis tell how a backward factor scales."""
    for size in sorted(grid.sizes, key=grid.is_among_smallest, reverse=True):
        # The corners are compared with each other too, and would lack that factor.
        departs = any(check.wrong for check in probes.gradients.values())
        in_corner = departs and len(grid.axes) > 1 and grid.is_corner(size)
        wanted = grid.is_among_smallest(size) or in_corner
        if not wanted or size in probes.gradients:
            continue
        model = _copy(partial(build, size), seed, engine, is_first=not probes.gradients)
        if model is not None:
            device = device_of(model)
            probes.gradients[size] = check_gradients(model, batch, loss)
            if not probes.shapes:
                leave_cpu(model.float(), device)  # the gradient test may have taken it there
                _probe_optimizer(model, optimizer, probes)
