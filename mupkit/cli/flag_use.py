"""Refuse a flag that would have no effect, since one parser serves several kinds of run."""

from argparse import Namespace
from collections.abc import Collection

from mupkit.cli.arguments import build_parser
from mupkit.errors import MupkitError


def _given(args: Namespace) -> dict[str, str]:
    """Return the flags that differ from their defaults, by their keys."""
    defaults = vars(build_parser().parse_args([args.command]))
    keys = [key for key, default in defaults.items() if vars(args)[key] != default]
    return {key: f"--{key.replace('_', '-')}" for key in keys}


def refuse_other_flags(args: Namespace, allowed: Collection[str], reason: str) -> None:
    for key, flag in _given(args).items():
        if key not in allowed:
            raise MupkitError(f"{flag} has no effect {reason}.")


def require_no_command_flags(args: Namespace, keys: Collection[str]) -> None:
    for key, flag in _given(args).items():
        if key in keys:
            raise MupkitError(f"{flag} is for a training command, which goes after --.")
