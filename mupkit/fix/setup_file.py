"""The `mup_setup.py` of a fix, as a sweep uses it. The file is read, and never imported."""

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError
from mupkit.standalone.launcher import OPTIONS
from mupkit.standalone.writer import SETUP
from mupkit.util import files


def _plan_values(text: str) -> dict[str, Any]:
    """Return the plain values that the plan assigns."""
    return {
        target.id: ast.literal_eval(node.value)
        for node in ast.parse(text).body
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name)
        if target.id in ("BASE_WIDTH", "WIDTH", "CONSTANTS")
    }


@dataclass
class SetupFile:
    path: Path
    content: bytes
    """As it was when the sweep began, so that a new fix meanwhile changes no trial."""
    base_width: int
    constants: tuple[str, ...]

    @classmethod
    def read(cls, given: str, settings: list[str]) -> "SetupFile":
        """Read the file of a folder. Raise unless it serves all widths, and these settings."""
        path = Path(given) if Path(given).is_file() else Path(given, SETUP)
        if not path.exists():
            raise MupkitError(f"{given} has no {SETUP}. Give --fix the --out of `mupkit fix`.")
        text = files.read_text(path)
        try:
            plan = _plan_values(text)
            file = cls(path, text.encode(), int(plan["BASE_WIDTH"]), tuple(plan["CONSTANTS"]))
        except (SyntaxError, ValueError, TypeError, KeyError) as error:
            raise MupkitError(f"{path} is damaged, or is not from `mupkit fix`.") from error
        if plan.get("WIDTH"):
            raise MupkitError(f"{path} is for width {plan['WIDTH']} alone. Use `mupkit fix`.")
        for name in settings:
            if name in OPTIONS and name not in (*file.constants, "width"):
                raise MupkitError(f"{path} cannot take {name}. The top of that file says why.")
        return file

    def options(self, values: Mapping[str, str]) -> list[str]:
        names = [name for name in self.constants if name in values]
        return [f"--{name.replace('_', '-')}={values[name]}" for name in names]

    def prefix(self, folder: Path, values: Mapping[str, str]) -> list[str]:
        (folder / SETUP).write_bytes(self.content)
        return [sys.executable, str(folder / SETUP), *self.options(values), "--"]

    def is_receipt(self, line: str) -> bool:
        return "mup_setup: width " in line
