"""Describe the public functions, classes and flags as plain data."""

import argparse
import inspect
import pkgutil

import mupkit
from mupkit.cli.arguments import build_parser

PUBLIC = [
    *(f"mupkit:{name}" for name in mupkit.__all__),
    *(f"mupkit.engines:{name}" for name in ("Engine", "DeepSpeedEngine", "TorchEngine")),
    "mupkit.testing:assert_mup",
    "mupkit.adapters.hf_trainer:MupTrainer",
    "mupkit.adapters.base_shapes:read_base_shapes",
    "mupkit.adapters.base_shapes:read_base_width",
    "mupkit.adapters.base_shapes:write_base_shapes",
    "mupkit.neox.resize:NeoXBuilder",
    "mupkit.neox.settings:Architecture",
]


def parameters(path):
    """Each parameter's name, kind and default; None for what takes no arguments of its own."""
    try:
        signature = inspect.signature(pkgutil.resolve_name(path))
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in signature.parameters.values()
    ]


def members(path):
    """The public methods and properties that mupkit gives a class."""
    classes = getattr(pkgutil.resolve_name(path), "__mro__", ())
    return [
        f"{path}.{name}"
        for cls in classes
        if cls.__module__.startswith("mupkit")
        for name, member in vars(cls).items()
        if isinstance(member, property | classmethod) or inspect.isfunction(member)
        if not name.startswith(("_", "model_"))
    ]


def flags():
    """By command and flag of `--help`: how many values it takes, its default and its choices."""
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {flag}": [action.nargs, action.default, action.choices and list(action.choices)]
        for command, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings
        if action.help != argparse.SUPPRESS
    }
