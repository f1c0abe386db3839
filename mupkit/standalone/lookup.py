"""Find a tensor's rule by its name."""

from __future__ import annotations

import re
from typing import Container

_WRAPPER = re.compile(r"module|_forward_module|_orig_mod|_\w+_wrapped_module")
NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def unwrapped_parts(name: str) -> list[str]:
    """Return a name's parts, without those of DDP, FSDP, Fabric, checkpointing and compiling."""
    return [part for part in name.split(".") if not _WRAPPER.fullmatch(part)]


def longest_ending(name: str, patterns: Container[str]) -> str | None:
    """Return the longest pattern that ends a name, whatever wraps the model or its layers."""
    parts = unwrapped_parts(name)
    for first in range(len(parts)):
        ending = ".".join(parts[first:])
        for pattern in (ending, NUMBER.sub("*", ending, count=1), NUMBER.sub("*", ending)):
            if pattern in patterns:
                return pattern
    return None
