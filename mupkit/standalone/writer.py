"""Write `mup_setup.py`: a plan, between the text of `rule.py` and that of the runtime."""

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SETUP = "mup_setup.py"
_PACKAGE = Path(__file__).parents[1]
_BEFORE_TORCH = ("standalone/launcher",)
_RUNTIME = (
    "standalone/lookup",
    "standalone/shards",
    "standalone/matching",
    "scaling/runtime/samples",
    "standalone/start",
    "scaling/runtime/step",
    "standalone/split_step",
    "scaling/runtime/clipping",
    "scaling/runtime/ratios",
    "standalone/first_updates",
    "standalone/registry",
    "standalone/constants",
    "standalone/run",
    "standalone/process",
    "standalone/entry",
)
MUON = "MuonWithAdamW"
_LINE = 100
_HOW_IT_WORKS = """\
    python mup_setup.py -- COMMAND         # COMMAND may be torchrun, deepspeed or a shell script
    import mup_setup; mup_setup.install()  # or this, at the top of the script

It needs only torch, and does four things:

1. When an optimizer takes the model, a fresh init is multiplied by each tensor's `init`. Weights
   that were loaded or trained are left alone.
2. For as long as step() runs, each tensor has its group's lr, weight decay and eps times its
   factors. At all other times the groups, and so schedules and checkpoints, are the script's own.
3. torch's clip_grad_norm_ weighs each gradient by its `clip`.
4. It raises if the model is not the planned one, or if its first updates lack their factors or
   have them twice. After the first update, it says what it could not verify.

To review it, read as far as the end of the plan. The rest is the same in every such file."""


@dataclass(frozen=True, kw_only=True)
class PlanText:
    """What differs from one file to another. Rules, and the values of `heads`, are source."""

    summary: str
    base_width: int
    rules: Sequence[str]
    notes: Sequence[str] = ()
    width: int | None = None
    constants: Sequence[str] = ()
    heads: Mapping[str, str] = field(default_factory=dict)
    one_rate: bool = False
    unseen: Sequence[str] = ()
    optimizer: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def _wrapped(items: Sequence[str], first: str, indent: int) -> str:
    """Return lines that break only between items, and so never inside a name."""
    lines = [first + items[0]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 4 > _LINE:
            lines[-1] += ","
            lines.append(" " * indent + item)
        else:
            lines[-1] += f", {item}"
    return "\n".join(lines)


def rule_text(
    names: Sequence[str], about: Sequence[str], factors: Sequence[str], absorbs: str = ""
) -> str:
    """Return a rule as source. Names go through `ascii`, so they are data whatever they hold."""
    listed = [*map(ascii, names)]
    listed[0] = f"[{listed[0]}"
    listed[-1] += "]"
    text = _wrapped([*listed, *about], "        Rule(", 13)
    if factors:
        text += ",\n" + _wrapped(factors, " " * 13, 13)
    if absorbs and len(text.rpartition("\n")[2]) + len(absorbs) + 12 > _LINE:
        text += "\n" + " " * 13
    return text + (f").absorbs({absorbs})," if absorbs else "),")


def _comment(text: str) -> str:
    """Return a comment. Any of the user's text in it cannot end it."""
    printable = text.encode("unicode_escape").decode()
    return textwrap.fill(printable, _LINE, initial_indent="# ", subsequent_indent="# ")


def _plan_source(plan: PlanText) -> str:
    signature = ", ".join(["width", *(f"{name}=1.0" for name in plan.constants)])
    heads = "".join(f"{name!a}: {value}, " for name, value in plan.heads.items())
    lines = [
        "# The plan begins.",
        *map(_comment, plan.notes),
        f"BASE_WIDTH = {plan.base_width}",
        f"WIDTH = {plan.width}" + ("" if plan.width else "  # it is read from the tensors"),
        f"CONSTANTS = {tuple(plan.constants)!a}",
        f"ONE_RATE = {plan.one_rate}  # whether the schedule must keep one for all groups",
        f"OPTIMIZER, SETTINGS = {plan.optimizer!a}, {dict(plan.settings)!a}  # from a sweep",
        "UNSEEN = [  # what each run is told that this file cannot verify",
        *(f"    {text!a}," for text in plan.unseen),
        "]",
        "\n",
        f"def plan({signature}):",
        *([] if plan.width else ["    m = width / BASE_WIDTH"]),
        "    return [",
        *plan.rules,
        "    ]\n\n",
        "def heads(width):",
        f"    return {{{heads.removesuffix(', ')}}}\n\n",
        "# The plan ends.",
    ]
    return "\n".join(lines)


class _Modules:
    """Reads modules of this package as text, and gathers the imports that they need."""

    def __init__(self) -> None:
        self._imports: dict[str, set[str]] = defaultdict(set)
        """By module, the names taken from it; "" is the module itself."""

    def text(self, names: Iterable[str]) -> str:
        return "\n\n\n".join(map(self._body, names))

    def _body(self, name: str) -> str:
        """Return a module without its imports, and with its docstring as a heading."""
        source = (_PACKAGE / f"{name}.py").read_text("utf-8")
        tree = ast.parse(source)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            for alias in node.names:
                if isinstance(node, ast.Import):
                    self._imports[alias.name].add("")
                elif node.module and not node.module.startswith(("mupkit", "__future__")):
                    self._imports[node.module].add(alias.name)
        code = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
        code = re.sub(r"  # type: ignore\S*", "", code)
        return f"{_comment(ast.get_docstring(tree) or '')}\n\n{code}"

    def imports(self, *, of_torch: bool) -> str:
        chosen = sorted(name for name in self._imports if name.startswith("torch") == of_torch)
        taken = {name: sorted(self._imports[name] - {""}) for name in chosen}
        lines = [f"import {name}" for name in chosen if "" in self._imports[name]]
        lines += [f"from {name} import {', '.join(taken[name])}" for name in chosen if taken[name]]
        return "\n".join(lines)


def setup_text(plan: PlanText) -> str:
    """Return the text of `mup_setup.py`."""
    modules = _Modules()
    rule, launcher = modules.text(["standalone/rule"]), modules.text(_BEFORE_TORCH)
    optimizer = ["scaling/runtime/muon"] if plan.optimizer == MUON else []
    runtime = modules.text([*optimizer, *_RUNTIME])
    parts = [
        f'"""{textwrap.fill(plan.summary, _LINE - 3)}\n\n{_HOW_IT_WORKS}\n"""\n\n'
        f"from __future__ import annotations\n\n{modules.imports(of_torch=False)}",
        rule,
        _plan_source(plan),
        'class MupkitError(ValueError):\n    """The run would not be muP."""',
        launcher,
        f"# Only now, since the command line needs no torch.\n{modules.imports(of_torch=True)}",
        runtime,
    ]
    return "\n\n\n".join(parts) + "\n"
