"""Tell whether a user's code is still the one that made stored results."""

import ast
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from mupkit import files
from mupkit.adapters.huggingface import config_file
from mupkit.experiment.models import ModelSpec, import_source
from mupkit.trace.state import forked_rng


def _layers(model: ModelSpec, width: int) -> list[Any]:
    """What a build made, whichever file, variable or library told it to."""
    with forked_rng(0):
        built = model.on_meta(width)
        if built is None:
            built = model.at(width)
    kinds = [[name, type(module).__name__] for name, module in built.named_modules()]
    return kinds + [[name, *p.shape, p.requires_grad] for name, p in built.named_parameters()]


def _imports(source: str, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that this module cannot make
                parent = resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _is_users(module: ModuleType) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(vars(module).get("__file__") or "")
    installed = any(path.is_relative_to(folder) for folder in libraries)
    return path.suffix == ".py" and not installed and module.__name__.split(".")[0] != "mupkit"


def _sources(root: ModuleType) -> dict[str, str]:
    """The module's text, and that of the user's modules that it imports, directly or not."""
    sources, pending = {}, [root]
    while pending:
        module = pending.pop()
        if module.__name__ in sources or not str(module.__file__).endswith(".py"):
            continue
        source = sources[module.__name__] = decode_source(Path(str(module.__file__)).read_bytes())
        imported = (sys.modules.get(name) for name in _imports(source, module))
        pending += [other for other in imported if other and _is_users(other)]
    return sources


def code_checksum(specs: Iterable[str | None]) -> str | None:
    """Of the modules that hold the user's functions, if there are any."""
    sources = [_sources(import_source(spec)) for spec in specs if spec]
    return files.checksum(json.dumps(sources, sort_keys=True).encode())[:16] if sources else None


def model_checksum(model: ModelSpec, spec: str | None, width: int) -> str | None:
    """None for the built-in model, which its settings describe."""
    if spec is None:
        return None
    layers = _layers(model, width)  # first, since a build may import more
    if spec.startswith("hf:"):
        file = config_file(spec.removeprefix("hf:"))
        definition = file and files.read_json(file)
    else:
        definition = _sources(import_source(spec))
    return files.checksum(json.dumps([layers, definition], sort_keys=True).encode())[:16]
