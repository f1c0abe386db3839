"""Checksums that tell a stored run from another. They cannot cover all that user code reads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.adapters.huggingface import config_file
from mupkit.proxy.models import ModelSpec
from mupkit.proxy.own_code import import_source
from mupkit.trace.state import forked_rng
from mupkit.util import files


def _built(model: ModelSpec, width: int) -> nn.Module:
    with forked_rng(0):
        built = model.on_meta(width)
        return model.at(width) if built is None else built


def _checksum(built: nn.Module, settings: Any) -> str:
    kinds: list[Any] = [[name, type(module).__name__] for name, module in built.named_modules()]
    shapes = [[name, *p.shape, p.requires_grad] for name, p in built.named_parameters()]
    return files.checksum(json.dumps([kinds + shapes, settings], sort_keys=True).encode())[:16]


def config_checksum(model: ModelSpec, spec: str | None, width: int) -> str | None:
    """Of a Hugging Face model's layers and config. None for any other model."""
    if not (spec and spec.startswith("hf:")):
        return None
    file = config_file(spec.removeprefix("hf:"))
    return _checksum(_built(model, width), file and files.read_json(file))


def layers_checksum(model: ModelSpec, width: int) -> str:
    """Of the layers' kinds and shapes, and of torch's own layers' settings, such as dropout."""
    built = _built(model, width)
    stock = (m for m in built.modules() if type(m).__module__.startswith("torch.nn."))
    return _checksum(built, [module.extra_repr() for module in stock])


def source_checksum(specs: Iterable[str]) -> str:
    """Of the files that hold these functions, whatever their line endings."""
    paths = (Path(str(import_source(spec).__file__)) for spec in specs)
    lines = [line for path in paths for line in path.read_bytes().splitlines()]
    return files.checksum(b"\n".join(lines))[:16]
