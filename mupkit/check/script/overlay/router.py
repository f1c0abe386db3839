"""Route Python's own file functions through the view. An audit hook stops what goes around them."""

from __future__ import annotations

import builtins
import fcntl
import importlib.machinery
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper

from .copy_on_write import FileView, Place, is_exempt
from .journal import SHELL, Journal
from .programs import is_shell
from .scandir import Entries, Entry

TYPE_CHECKING = False  # `typing` would slow down every helper that a script starts
if TYPE_CHECKING:
    from typing import Any

    Function = Callable[..., Any]

_AUDITED = {"open", "os.remove", "os.rename", "os.rmdir", "os.truncate"}


class _Thread(threading.local):
    is_inside = False
    """While it is, the file functions are the system's own."""


_thread = _Thread()


@contextmanager
def _inside(state: bool = True) -> Iterator[None]:
    """Give this thread the system's own file functions for the block, or the routed ones."""
    before, _thread.is_inside = _thread.is_inside, state
    try:
        yield
    finally:
        _thread.is_inside = before


class _Routed:
    """A routed function. Like the built-in, it binds to no class and is pickled by its name."""

    def __init__(self, original: Function, route: Function, module: str) -> None:
        update_wrapper(self, original)
        self.original, self.route, self.__module__ = original, route, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            return self.original(*args, **kwargs)
        with _inside():
            return self.route(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.original.__name__


def _is_path(path: Any) -> bool:
    """Whether it is a path: no descriptor, no buffer, and nothing that the system will refuse."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return False
    return os.fsdecode(path) != "" and "\0" not in os.fsdecode(path)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _like(path: Any, text: str) -> Any:
    """Return `text` as bytes if `path` is given so."""
    is_bytes = _is_path(path) and isinstance(os.fspath(path), bytes)
    return os.fsencode(text) if is_bytes else text


def _argument(path: Any, place: Place) -> Any:
    """Return what to give the system: the script's own path, if that leads to the right place."""
    return _like(path, place.actual) if place.is_detour else path


class Router:
    """Routes the file functions. A route takes the system's function, and then its arguments."""

    def __init__(self, folder: str) -> None:
        self.begin_run(folder)

    def begin_run(self, folder: str) -> None:
        self.journal = Journal(folder)
        self.view = FileView(self.journal)

    def _find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        if isinstance(path, int):
            return self.view.find("", _path_of(path), follow)
        text = os.fsdecode(path)
        start = "/"
        if not text.startswith("/"):
            start = os.getcwd() if dir_fd is None else _path_of(dir_fd)
        return self.view.find(text, start, follow)

    def to_open(self, path: Any, flags: int, dir_fd: int | None = None) -> Any:
        """Return the path to open in place of this one, with these flags of `os.open`."""
        if not _is_path(path):
            return path
        with _inside(), self.journal.locked():
            place = self._find(path, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
            return _argument(path, self.view.open(place, flags))

    def _to_look_at(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Return where a path leads, with nothing put on record. Quick while none is diverted."""
        if not _is_path(path):
            return path
        with _inside(), self.journal.locked():
            if not self.journal.diverted:
                return path
            return _argument(path, self._find(path, dir_fd, follow))

    def is_old(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> bool:
        if not (_is_path(path) or isinstance(path, int)):
            return False
        with _inside(), self.journal.locked():
            return self.view.is_old(self._find(path, dir_fd, follow).actual)

    def _open(self, call: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return call(self.to_open(path, flags, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _open_file(
        self, call: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        own_opener = kwargs.pop("opener", None)

        def opener(path: Any, flags: int) -> Any:
            if own_opener is None:
                return os.open(self.to_open(path, flags), flags, 0o666)
            with _inside(False):
                return own_opener(path, flags)

        stream = call(file, mode, *args, **kwargs, opener=opener)
        if "a" in mode or isinstance(file, int):  # it may be an old file itself
            buffer: Any = getattr(stream, "buffer", stream)
            getattr(buffer, "raw", buffer).truncate = partial(_truncate_stream, stream.fileno())
        return stream

    def _truncate(self, call: Function, path: Any, length: int) -> None:
        flags = os.O_WRONLY if length else os.O_WRONLY | os.O_TRUNC
        if isinstance(path, int) and os.path.isfile(path):
            self._reopen(path, flags)
        call(self.to_open(path, flags), length)

    def _reopen(self, descriptor: int, flags: int) -> None:
        """Make a descriptor that appends to an old file lead to its stand-in."""
        with self.journal.locked():
            if not self.view.is_old(_path_of(descriptor)):
                return
            stand_in = self.view.open(self._find(descriptor), flags)
        copy = os.open(stand_in.actual, fcntl.fcntl(descriptor, fcntl.F_GETFL))
        os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(copy, descriptor, os.get_inheritable(descriptor))
        os.close(copy)

    def _look(self, call: Function, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", call.__name__ not in ("lstat", "readlink"))
        return call(self._to_look_at(path, kwargs.get("dir_fd"), follow), *args, **kwargs)

    def _set_attribute(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        """Set a mode, an owner or a time, unless the file is an old one."""
        if not self.is_old(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True)):
            self._look(call, path, *args, **kwargs)

    def _list(self, call: Function, path: Any = None) -> Any:
        folder = "." if path is None else path
        names = None
        with self.journal.locked():
            if self.journal.diverted and (_is_path(folder) or isinstance(folder, int)):
                place = self._find(folder)
                names = self.view.names_in(place)
        if names is None:
            return call(path)
        if call.__name__ == "listdir":
            return [_like(folder, name) for name in names]
        start = "" if isinstance(folder, int) else os.fsdecode(folder)
        return Entries(
            Entry(_like(folder, n), _like(folder, os.path.join(start, n)), f"{place.seen}/{n}")
            for n in names
        )

    def _to_create(self, path: Any, dir_fd: int | None, is_folder: bool) -> Any:
        """Return the path to make in place of this one. The caller holds the journal's lock."""
        if not _is_path(path):
            return path
        place = self._find(path, dir_fd, follow=False)
        return _argument(path, self.view.create(place, is_folder=is_folder))

    def _mkdir(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        with self.journal.locked():
            call(self._to_create(path, kwargs.get("dir_fd"), is_folder=True), *args, **kwargs)

    def _symlink(self, call: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        with self.journal.locked():
            call(src, self._to_create(dst, kwargs.get("dir_fd"), is_folder=False), *args, **kwargs)

    def _remove(self, call: Function, path: Any, *, dir_fd: int | None = None) -> None:
        if not _is_path(path):
            return call(path, dir_fd=dir_fd)
        with self.journal.locked():
            self.view.remove(self._find(path, dir_fd, follow=False), call.__name__ == "rmdir")

    def _move(self, call: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if not (_is_path(src) and _is_path(dst)):
            return call(src, dst, **kwargs)
        is_link = call.__name__ == "link"
        with self.journal.locked():
            source = self._find(src, kwargs.get("src_dir_fd"), follow=is_link)
            target = self._find(dst, kwargs.get("dst_dir_fd"), follow=False)
            (self.view.link if is_link else self.view.rename)(source, target)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuse a call that went around the routes and needed one: a hook cannot divert it."""
        if event not in _AUDITED or _thread.is_inside:
            return
        path = args[0]
        if _is_path(path) and is_exempt(os.fsdecode(path)):
            return
        if event == "open":
            is_refused = self.to_open(path, args[2]) is not path
        elif event == "os.truncate":
            is_refused = self.is_old(path)
        else:
            half = len(args) // 2  # the paths, and then a folder's descriptor or -1 for each
            is_refused = any(
                self.is_old(name, None if descriptor < 0 else descriptor, follow=False)
                for name, descriptor in zip(args[:half], args[half:])
            )
        if is_refused:
            raise PermissionError(
                f"mupkit check leaves existing files as they are, and cannot divert this {event} "
                f"of {path!r}. Have the script write under {{out}}."
            )

    def _note_shell(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.system" or (event == "subprocess.Popen" and is_shell(os.fsdecode(args[0]))):
            with _inside(), self.journal.locked():
                self.journal.add(SHELL)

    def _route_imports(self) -> None:
        """Keep Python from importing the old text or bytecode of a module that was rewritten."""
        loader: Any = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def get_diverted_code(source: Any, name: str) -> Any:
            path = source.path
            if _thread.is_inside or self._to_look_at(path) is path:
                return get_code(source, name)
            with open(path, "rb") as file:
                return source.source_to_code(file.read(), path)

        loader.get_code = get_diverted_code

    def install(self) -> None:
        routes: dict[str, Function] = {
            "open": self._open,
            "truncate ftruncate": self._truncate,
            "stat lstat access readlink chdir getxattr listxattr statvfs": self._look,
            "chmod chown utime setxattr removexattr": self._set_attribute,
            "listdir scandir": self._list,
            "mkdir": self._mkdir,
            "symlink": self._symlink,
            "remove unlink rmdir": self._remove,
            "rename replace link": self._move,
        }
        abilities = [value for name, value in vars(os).items() if name.startswith("supports_")]
        for names, route in routes.items():
            for name in vars(os).keys() & names.split():
                routed = _Routed(getattr(os, name), route, "os")
                setattr(os, name, routed)
                for functions in abilities:
                    if isinstance(functions, set) and routed.original in functions:
                        functions.add(routed)
        vars(builtins)["open"] = vars(io)["open"] = _Routed(io.open, self._open_file, "io")
        vars(io)["open_code"] = _Routed(io.open_code, self._look, "io")
        self._route_imports()
        sys.addaudithook(self._audit)
        sys.addaudithook(self._note_shell)


def _truncate_stream(descriptor: int, size: int | None = None) -> int:
    """Do what `FileIO.truncate` does, which no hook sees, by way of `os`."""
    size = os.lseek(descriptor, 0, os.SEEK_CUR) if size is None else size
    os.ftruncate(descriptor, size)
    return size
