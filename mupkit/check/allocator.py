"""Spare a check most of its page faults, which slow a wide one on a CPU."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# Where glibc's own adaptive settings end up in a process that allocates tensors.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MOST_RESERVED = 4 << 30


def _room_to_reserve() -> int:
    """0 unless the kernel gives huge pages on request, and address space is free."""
    try:
        on_request = "[madvise]" in _HUGE_PAGES.read_text()
    except OSError:
        return 0
    limits = (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    if not on_request or any(limit != psutil.RLIM_INFINITY for limit in limits):
        return 0
    return int(min(_MOST_RESERVED, psutil.virtual_memory().available // 4))


@contextmanager
def _huge_pages(libc: ctypes.CDLL) -> Iterator[None]:
    """Grow the heap by an untouched block and mark it, so that later tensors land in it."""
    libc.malloc.restype, size = ctypes.c_void_p, _room_to_reserve()
    block = libc.malloc(ctypes.c_size_t(size)) if size else None
    if not block:
        yield
        return
    span = ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size)
    libc.madvise(*span, mmap.MADV_HUGEPAGE)
    libc.free(ctypes.c_void_p(block))
    try:
        yield
    finally:
        libc.madvise(*span, mmap.MADV_NOHUGEPAGE)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands each big tensor back to the kernel, and faults its pages in again next step.

    Keep them instead. Without glibc this does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        with _huge_pages(libc):
            yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
