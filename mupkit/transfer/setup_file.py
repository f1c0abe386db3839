"""Write `mup_setup.py`: the template, with a plan in it as literals, and the scaled step."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from mupkit.scaling.plan import Plan
from mupkit.scaling.runtime import step
from mupkit.transfer import setup_template
from mupkit.transfer.setup_template import Rule

_PLAN = re.compile(r"# The plan begins\..*# The plan ends\.", re.DOTALL)
_MUPKIT_IMPORT = re.compile(r"\nfrom mupkit\b.*\n")
_LINE = 100


def _wrapped(items: Sequence[str], first: str, indent: int) -> Iterator[str]:
    """Lines that break only between items, and so never inside a name."""
    line = first + items[0]
    for item in items[1:]:
        if len(line) + len(item) + 4 > _LINE:
            yield f"{line},"
            line = " " * indent + item
        else:
            line += f", {item}"
    yield line


def _rule_text(rule: Rule) -> str:
    """Names go in through `ascii`, so that they are data whatever they hold."""
    fields = [f"shape={rule.shape}"]
    for key in Rule._fields[2:]:
        value = getattr(rule, key)
        if isinstance(value, float):
            value = float(f"{value:.4g}" if key == "std" else f"{value:.9g}")
        if key not in Rule._field_defaults or value != Rule._field_defaults[key]:
            fields.append(f"{key}={value}")
    names = "\n".join(_wrapped([*map(ascii, rule.names)], "    Rule([", 10))
    return f"{names}],\n" + "\n".join(_wrapped(fields, " " * 9, 9)) + "),"


def _scaled_step() -> str:
    """Return the library's own scaled step, as text that needs no mupkit."""
    source = inspect.getsource(step).replace("from __future__ import annotations\n\n", "")
    docstring, code = source.removeprefix('"""').split('"""\n', 1)
    comment = "".join(f"# {line}".rstrip() + "\n" for line in docstring.splitlines())
    return f"\n\n{comment}" + _MUPKIT_IMPORT.sub("\nMupkitError = ValueError\n", code)


def setup_text(plan: Plan, rules: Sequence[Rule], optimizer: str, options: dict[str, Any]) -> str:
    size = f"width {plan.width} from {plan.base_width}"
    if plan.depth:
        size += f", and {plan.depth} layers from {plan.base_depth}"
    lines = [
        f"# For {size}. A model of another size needs another file.",
        f"OPTIMIZER = {'SGD' if optimizer == 'sgd' else 'AdamW'!r}",
        f"SETTINGS = {options!a}",
        "RULES = [",
        *map(_rule_text, rules),
        "]",
    ]
    template = _MUPKIT_IMPORT.sub("", inspect.getsource(setup_template))
    return _PLAN.sub(lambda _: "\n".join(lines), template) + _scaled_step()
