"""The libraries that open a file in compiled code, where no function of Python's is on the way."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial, wraps

from .copy_on_write import LARGEST_COPY
from .router import Router

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    Function = Callable[..., Any]

_READ = os.O_RDONLY
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_UPDATE = os.O_RDWR | os.O_CREAT
_MODES = {"r": _READ, "rb": _READ, "w": _WRITE, "wb": _WRITE}


def _given(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword)


def _replaced(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, keyword: value}


def _by_mode(position: int) -> Callable[..., int]:
    """Return a function that gives the flags of a call with its mode at this position."""
    return lambda *args, **kw: _MODES.get(_given(args, kw, position, "mode") or "r", _UPDATE)


def _mapping_flags(*args: Any, **kwargs: Any) -> int:
    return _UPDATE if _given(args, kwargs, 1, "shared") else _READ


# By module: the function, the position and the keyword of its path, and how it opens that.
_OPENERS: dict[str, list[tuple[str, int, str, int | Callable[..., int]]]] = {
    "torch.serialization": [("save", 1, "f", _WRITE)],
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "file_name", _WRITE),
        ("_C.PyTorchFileReader.__init__", 1, "file_name", _READ),
        ("_C.ScriptModule.save", 1, "filename", _WRITE),
        ("_C.ScriptFunction.save", 1, "filename", _WRITE),
        ("_C.import_ir_module", 1, "filename", _READ),
        ("UntypedStorage.from_file", 0, "filename", _mapping_flags),
    ],
    "safetensors": [("serialize_file", 1, "filename", _WRITE), ("safe_open", 0, "filename", _READ)],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", _WRITE),
        ("Tokenizer.from_file", 0, "path", _READ),
    ],
    "h5py": [("File.__init__", 1, "name", _by_mode(2))],
    "pyarrow": [("OSFile", 0, "path", _by_mode(1)), ("memory_map", 0, "path", _by_mode(1))],
    "pyarrow.feather": [("write_feather", 1, "dest", _WRITE), ("read_table", 0, "source", _READ)],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", _WRITE),
        ("read_table", 0, "source", _READ),
    ],
    "sqlite3.dbapi2": [("connect", 0, "database", _UPDATE)],
}


def _routed(router: Router, function: Function, position: int, keyword: str, how: Any) -> Function:
    @wraps(function, updated=())
    def routed(*args: Any, **kwargs: Any) -> Any:
        path = _given(args, kwargs, position, keyword)
        actual = router.to_open(path, how(*args, **kwargs) if callable(how) else how)
        if actual is not path:
            args, kwargs = _replaced(args, kwargs, position, keyword, actual)
        return function(*args, **kwargs)

    return routed


def _as_class(routed: Function, original: type) -> type:
    """Return a stand-in that serves in `isinstance`, for a compiled class that cannot change."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return routed(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    return StandIn(original.__name__, (), {})


def _route_openers(router: Router, module: ModuleType) -> None:
    for dotted, position, keyword, how in _OPENERS[module.__name__]:
        *owners, name = dotted.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        original = getattr(owner, name, None)
        if original is None:  # another version of the library may lack it
            continue
        routed: Any = _routed(router, original, position, keyword, how)
        if isinstance(original, type):
            routed = _as_class(routed, original)
        elif isinstance(owner, type) and position == 0:
            routed = staticmethod(routed)
        setattr(owner, name, routed)


def _route_memmap(router: Router, numpy: ModuleType) -> None:
    """Map an old file that is too large to copy in mode c. A corpus often has the default, r+."""
    new = numpy.memmap.__new__

    @wraps(new)
    def new_memmap(*args: Any, **kwargs: Any) -> Any:
        path = _given(args, kwargs, 1, "filename")
        updates = _given(args, kwargs, 3, "mode") in (None, "r+", "readwrite")
        if updates and router.is_old(path) and os.path.getsize(path) > LARGEST_COPY:
            args, kwargs = _replaced(args, kwargs, 3, "mode", "c")
        return new(*args, **kwargs)

    numpy.memmap.__new__ = staticmethod(new_memmap)


def after_imports(router: Router) -> dict[str, list[Function]]:
    """Return, by module, what to do once it is imported."""
    routes = {**dict.fromkeys(_OPENERS, _route_openers), "numpy": _route_memmap}
    return {name: [partial(route, router)] for name, route in routes.items()}
