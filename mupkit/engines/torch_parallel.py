"""PyTorch's own data parallelism: DDP and FSDP2."""

import atexit
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from torch import distributed as dist
from torch import nn

from mupkit.engines import world
from mupkit.engines.batches import Loss
from mupkit.engines.local import Engine, MakeOptimizer, Session
from mupkit.errors import MupkitError
from mupkit.util.sharding_compat import release_groups


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers of the outermost stacks. A rank that skipped an inner one would stall."""
    children = list(module.children())
    kinds = Counter(map(type, children))
    for child in children:
        is_repeated = kinds[type(child)] > 1 and any(child.children())
        is_layer = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and is_repeated
        )
        if not is_layer:
            yield from _blocks(child)
        elif type(child).forward is not nn.Module.forward:
            yield child


def _shard(model: nn.Module, device_type: str) -> None:
    """Shard the model block by block, so that it never lies on the device whole."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device_type, (dist.get_world_size(),))
    atexit.register(release_groups, mesh)
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for block in _blocks(model):
        own = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        if all(count == uses[key] for key, count in own.items()):  # none is tied to the outside
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


class TorchEngine(Engine):
    """Run `coord_check`'s steps under `torchrun`. Every rank passes the same, whole batch.

    Args:
        strategy: "ddp" or "fsdp2".
        **options: `Engine`'s `precision`, `accumulation` and `clip`.

    Raises:
        MupkitError: If the strategy is unknown, or is FSDP2 in fp16.

    Example:
        >>> TorchEngine("fsdp2", precision="bf16").describe()
        'fsdp2, 1 ranks, ..., bf16'
    """

    def __init__(self, strategy: Literal["ddp", "fsdp2"] = "ddp", **options: Any) -> None:
        if strategy not in ("ddp", "fsdp2"):
            raise MupkitError(f"strategy must be ddp or fsdp2, not {strategy!r}.")
        super().__init__(device=world.rank_device(), **options)
        if strategy == "fsdp2" and self.precision == "fp16":
            raise MupkitError("mupkit runs FSDP2 in fp32 or bf16, not fp16.")
        self.strategy = strategy
        self.rank, self.ranks = world.join()

    def _shards_weights(self) -> bool:
        return self.strategy == "fsdp2"

    def describe(self) -> str:
        assert self.device
        return f"{self.strategy}, {self.ranks} ranks, {self.device.type}, {self.precision}"

    def start(self, model: nn.Module, optimizer: MakeOptimizer, loss: Loss) -> Session:
        assert self.device
        if self.strategy == "fsdp2":
            _shard(model, self.device.type)
        else:
            model.to(self.device)
        session = _TorchSession(self, model, optimizer(model), loss)
        if self.strategy == "ddp":
            session.runner = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        return session


class _TorchSession(Session):
    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": optimizer, "scaler": self.scaler.state_dict()}

    def save(self, folder: Path) -> None:
        from torch.distributed import checkpoint

        checkpoint.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        state = self._state()
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.scaler.load_state_dict(state["scaler"])
