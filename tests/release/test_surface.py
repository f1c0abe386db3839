"""Every call and flag that the docs of 50a1d88 show keeps working.

The fixtures hold that release's API reference, and the flags that its `--help` lists.
"""

import json
import pkgutil
from pathlib import Path

import pytest

from tests.release import surface

STORED = Path(__file__).parent / "50a1d88"
SIGNATURES = json.loads((STORED / "signatures.json").read_text())
FLAGS = json.loads((STORED / "flags.json").read_text())
NEW_DEFAULTS = {("mupkit:parametrize", "fold"): "True"}
"""Each has an upgrade step in the changelog."""


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature_only_gains_optional_parameters(path):
    pkgutil.resolve_name(path)
    released = [
        [name, kind, NEW_DEFAULTS.get((path, name), default)]
        for name, kind, default in SIGNATURES[path] or []
    ]
    required = {name for name, _, default in released if default == "required"}
    current = [
        [name, kind, "required" if name in required else default]  # it may gain a default
        for name, kind, default in surface.parameters(path) or []
    ]
    positional = [p for p in released if p[1].startswith("POSITIONAL")]
    assert current[: len(positional)] == positional
    assert [p for p in released if p not in current] == []
    added = [p for p in current if p not in released]
    assert [p for p in added if p[2] == "required" and not p[1].startswith("VAR")] == []


def test_flags_keep_their_arity_defaults_and_choices():
    current = surface.flags()
    for flag, (nargs, default, choices) in FLAGS.items():
        assert current[flag][:2] == [nargs, default], flag
        assert set(choices or ()) <= set(current[flag][2] or choices or ()), flag
