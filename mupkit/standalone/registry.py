"""The process's modules, and which of their tensors came from a checkpoint."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch import Tensor, nn

known_modules: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
"""All that `install` has seen, in the order of their making."""
_loaded: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
"""By module, those of its own tensors that `load_state_dict` has filled from a checkpoint."""


def whole_modules() -> list[Any]:
    """Return the known modules, without any that are still being built or copied."""
    return [module for module in known_modules if "_modules" in vars(module)]


def loaded_tensors() -> set[Tensor]:
    own = ((module.named_parameters(recurse=False), keys) for module, keys in _loaded.items())
    return {tensor for tensors, keys in own for key, tensor in tensors if key in keys}


def note_module(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Build or unpickle a module, and remember it."""
    original(module, *args, **kwargs)
    with contextlib.suppress(TypeError, AttributeError):  # a dataclass's hash needs its fields
        known_modules[module] = None


def note_load(original: Any, root: nn.Module, state_dict: Any, *args: Any, **kw: Any) -> Any:
    """Load, and note what was. A fresh init that another module hands over is still fresh."""
    own = {t for module in whole_modules() for t in module.parameters(recurse=False)}
    fresh = {t.data_ptr() for t in own - loaded_tensors() if type(t) is nn.Parameter} - {0}
    result = original(root, state_dict, *args, **kw)
    missing = set(result.missing_keys)
    for path, module in root.named_modules(remove_duplicate=False):
        for key, _ in module.named_parameters(recurse=False):
            name = f"{path}.{key}".lstrip(".")
            source = state_dict.get(name)
            is_handed_over = type(source) is Tensor and source.data_ptr() in fresh
            if name not in missing and not is_handed_over:
                _loaded.setdefault(module, set()).add(key)
    return result
