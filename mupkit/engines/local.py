"""Training in this process. The distributed engines override parts of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.engines.batches import Loss, micro_batch, place
from mupkit.errors import MupkitError
from mupkit.trace.device import running_on
from mupkit.trace.half import fp32_matmul_on_cpu
from mupkit.util.ranks import gather
from mupkit.util.sharding_compat import full_tensor

MakeOptimizer = Callable[[nn.Module], Optimizer]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _nothing() -> None:
    """Do nothing: the default for a session's callbacks."""


class Engine:
    """Run `coord_check`'s steps in this process.

    Args:
        device: Where to train. By default a model stays where it was built.
        precision: "fp32", or "bf16" or "fp16" under autocast.
        accumulation: The number of micro-batches that a batch is cut into.
        clip: The gradient norm to clip to; 0 for none.

    Raises:
        MupkitError: If the precision is unknown, or `accumulation` is not a positive integer.

    Example:
        >>> Engine(precision="bf16").describe()
        'one process, own device, bf16'
    """

    rank, ranks = 0, 1

    def __init__(
        self,
        *,
        device: torch.device | None = None,
        precision: str = "fp32",
        accumulation: int = 1,
        clip: float = 0.0,
    ) -> None:
        if precision not in DTYPES:
            raise MupkitError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
        if not hasattr(accumulation, "__index__") or accumulation < 1:
            raise MupkitError(f"accumulation must be a positive integer, not {accumulation!r}.")
        self.device = torch.device(device) if device else None
        self.precision = precision
        self.accumulation, self.clip = accumulation, clip

    def describe(self) -> str:
        """Return the set-up in a few words, as reports and checkpoints store it."""
        return f"one process, {self.device or 'own device'}, {self.precision}"

    def planning(self) -> AbstractContextManager[None]:
        """Return a context in which `parametrize` runs models on this device, in this precision."""
        half = None if self.precision == "fp32" else DTYPES[self.precision]
        return running_on(self.device, half, sharded=self._shards_weights())

    def _shards_weights(self) -> bool:
        return False

    def place(self, model: nn.Module) -> nn.Module:
        """Return the model, on this engine's device."""
        return model.to(self.device) if self.device else model

    def start(self, model: nn.Module, optimizer: MakeOptimizer, loss: Loss) -> "Session":
        """Return a session that trains the model with `optimizer(model)`."""
        model = self.place(model)
        return Session(self, model, optimizer(model), loss)

    def gather(self, item: Any) -> list[Any]:
        """Return every rank's item, on every rank."""
        return gather(item) if self.ranks > 1 else [item]


def _fuse(optimizer: Optimizer) -> None:
    """Take Adam's fused kernel, which is three times as fast, unless the user chose a kernel."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or optimizer.state:
        return
    for group in optimizer.param_groups:
        plain = all(
            type(p) is nn.Parameter and p.dtype == torch.float32 and p.is_contiguous()
            for p in group["params"]
        )
        unset = group["fused"] is None and group["foreach"] is None
        if plain and unset and not (group["differentiable"] or group["capturable"]):
            group["fused"] = True


class Session:
    """One model in training. `parameters` holds those that this rank can read."""

    def __init__(self, engine: Engine, model: nn.Module, optimizer: Optimizer, loss: Loss) -> None:
        self.model = model
        self.parameters = dict(model.named_parameters())
        self.engine, self.optimizer, self.loss = engine, optimizer, loss
        self.runner: Any = model
        self.device = next(model.parameters()).device
        self.before_forward: Callable[[], None] = _nothing
        self.before_backward: Callable[[Tensor], None] = lambda loss: None
        self.skipped = False
        """Whether fp16's loss scaling threw the last step away."""
        self.upcast_matmuls = False
        """Whether any half-precision matmul went through float32."""
        self._prepare()

    def _prepare(self) -> None:
        self.scaler = torch.GradScaler(self.device.type, enabled=self.engine.precision == "fp16")
        _fuse(self.optimizer)

    def weight(self, name: str) -> Tensor:
        """Return the whole tensor that the optimizer updates."""
        return full_tensor(self.parameters[name].detach())

    def gradient(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return None if gradient is None else full_tensor(gradient)

    def _micro_batches(self, batch: Any, rank: int, ranks: int) -> list[Any]:
        count = self.engine.accumulation
        parts = (micro_batch(batch, rank * count + index, ranks * count) for index in range(count))
        return [place(part, self.device) for part in parts]

    def _parts(self, batch: Any) -> list[Any]:
        return self._micro_batches(batch, self.engine.rank, self.engine.ranks)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.engine.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, DTYPES[self.engine.precision])

    def _forward(self, batch: Any) -> Tensor:
        self.before_forward()
        with self._autocast():
            loss = self.loss(self.runner, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise MupkitError("The loss must be a tensor that holds one number.")
        return loss

    def _mean(self, losses: list[Tensor]) -> float:
        everyone = self.engine.gather(sum(float(loss.detach()) for loss in losses) / len(losses))
        return float(sum(everyone) / len(everyone))

    @torch.no_grad()
    def evaluate(self, batch: Any) -> float:
        return self._mean([self._forward(part) for part in self._parts(batch)])

    def train(self, batch: Any, before_update: Callable[[], None] = _nothing) -> float:
        """Take one step. `before_update` runs once the gradients are complete."""
        with fp32_matmul_on_cpu(self.optimizer, self.engine.precision) as upcast:
            loss = self._train(batch, before_update)
        self.upcast_matmuls |= upcast is not None and upcast.used
        return loss

    def _train(self, batch: Any, before_update: Callable[[], None]) -> float:
        self.model.zero_grad()
        parts = self._parts(batch)
        losses = []
        for part in parts:
            losses.append(self._forward(part))
            self.before_backward(losses[-1])
            if losses[-1].requires_grad:
                self.scaler.scale(losses[-1] / len(parts)).backward()
        self.scaler.unscale_(self.optimizer)
        before_update()
        if self.engine.clip:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.engine.clip)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.skipped = self.scaler.get_scale() < scale
        return self._mean(losses)

    def gather_stages(self) -> None:
        """Bring `model` up to date with the layers that other ranks have trained."""

    def save(self, folder: Path) -> None:
        parts = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        with open(folder / "state.pt", "wb") as file:
            torch.save({key: part.state_dict() for key, part in parts.items()}, file)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        """Free what the engine holds beyond ordinary tensors."""
