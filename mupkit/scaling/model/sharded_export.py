"""Export a sharded model one tensor at a time, into safetensors files that one rank writes."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch import distributed as dist

from mupkit.errors import MupkitWarning
from mupkit.scaling.model import stamps
from mupkit.scaling.model.export import Weights, folds_to_export, verify
from mupkit.scaling.model.patch import is_patched, patched_root
from mupkit.scaling.plan import folding
from mupkit.util import compat, files, sharding_compat

INDEX = "model.safetensors.index.json"
FILES = "model*.safetensors*"
SHARD_BYTES = 2**30
Finish = Callable[[], dict[str, Tensor]]


def is_sharded(model: nn.Module) -> bool:
    return any(map(sharding_compat.is_sharded, model.parameters()))


def _size(tensor: Tensor) -> int:
    return torch.Size(sharding_compat.full_shape(tensor)).numel() * tensor.element_size()


def _files(tensors: dict[str, Tensor], shard_bytes: int) -> dict[str, list[str]]:
    """Return, by file, the names in it, as Hugging Face lays them out."""
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or _size(tensor) > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= _size(tensor)
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": names
        for number, names in enumerate(shards, 1)
    }


def _on_host(tensor: Tensor, keep: bool) -> Tensor | None:
    """Gather a tensor, on every rank, and return a copy on the CPU if this one is to `keep` it."""
    with sharding_compat.gathered([tensor]):
        whole = sharding_compat.full_tensor(tensor.detach())
        return whole.to("cpu", copy=True).contiguous() if keep else None


@torch.no_grad()
def stream(model: nn.Module, folder: Path, shard_bytes: int = SHARD_BYTES) -> Finish | None:
    """Write the plain weights, from rank 0. Every rank must call this.

    Rank 0 gets a function that needs no other rank: it verifies the files, writes their index,
    and returns a `state_dict` that is mapped from them.
    """
    root = patched_root(model) if is_patched(model) else model
    own = root.state_dict()  # first, since FSDP2 swaps its parameters back for it
    folds = folds_to_export(model) if is_patched(model) else {}
    parameters = {compat.unwrap(n): p for n, p in root.named_parameters(remove_duplicate=False)}
    state = {compat.unwrap(k): parameters.get(compat.unwrap(k), value) for k, value in own.items()}
    # The format stores a tied tensor once.
    first = {id(v): name for name, v in reversed(state.items()) if isinstance(v, Tensor)}
    tensors = {name: value for name, value in state.items() if first.get(id(value)) == name}
    layout = _files(tensors, shard_bytes)
    writes = not dist.is_initialized() or not dist.get_rank()
    unfolded: Weights = {}
    for file, names in layout.items():
        shard = {}
        for name in names:
            tensor = tensors[name]
            if (whole := _on_host(tensor, writes)) is None:
                continue
            if isinstance(tensor, nn.Parameter) and tensor in folds:
                unfolded[tensor] = whole
            shard[name] = folding.fold_tensor(whole, folds.get(tensor, ()))
        if writes:
            with files.writing(folder):
                save_file(shard, files.prepare_folder(folder) / file, {"format": "pt"})

    def finish() -> dict[str, Tensor]:
        mapped = {k: v for file in layout for k, v in load_file(folder / file).items()}
        if folds:
            plain = {p: mapped[first[id(p)]] for p in parameters.values() if id(p) in first}
            verify(model, plain | unfolded, plain)
        index = {
            "metadata": {"total_size": sum(map(_size, tensors.values()))},
            "weight_map": {name: file for file, names in layout.items() for name in names},
        }
        files.write_files(folder, {INDEX: files.to_json(index)})
        weights = {k: mapped[first[id(v)]] if id(v) in first else v for k, v in state.items()}
        return stamps.as_plain(weights, own)

    if others := [name for name, value in state.items() if id(value) not in first]:
        message = f"safetensors holds tensors only, so it lacks {', '.join(others[:4])}."
        warnings.warn(message, MupkitWarning, stacklevel=2)
    return finish if writes else None
