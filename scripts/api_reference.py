"""Write docs/reference/api.md from the public docstrings: `python -m scripts.api_reference`."""

import doctest
import inspect
import pkgutil
import re
import textwrap
from collections import Counter
from pathlib import Path

from tests.release.surface import PUBLIC, members

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "api.md"
INTRODUCTION = """\
# API reference

`python -m scripts.api_reference` makes this page from the docstrings, so edit those and not the
page. `mupkit COMMAND --help` lists each command's flags.
"""
# Each docstring's example stands alone. The page shows what they have in common once.
SET_UP = """\
>>> import math, os, warnings
>>> import mupkit, pandas as pd, torch
>>> from torch import nn
>>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
>>> batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(4, 64, 8)]
"""
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
LINE_LENGTH = 100


def prose(text: str) -> str:
    """Keep Markdown from reading `<` and `*` outside code, and link the pages that are named."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"([<*])", r"\\\1", part) for part in parts[::2]]
    return re.sub(r"docs/(\w+/([\w-]+\.md))", r"[\2](../\1)", "".join(parts))


def one_line(text: str) -> str:
    return prose(" ".join(text.split()))


def signature(name: str, function: object) -> str:
    """The call with its defaults, and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("<factory>", "...")


def imported(statement: str) -> set[str]:
    """The modules of an `import` statement; none for any other."""
    match = re.fullmatch(r"import (.*)\n", statement)
    return set(match[1].split(", ")) if match else set()


def without_set_up(example: str) -> str:
    """The example, less the statements that `SET_UP` has run."""
    parser = doctest.DocTestParser()
    shared = [step.source for step in parser.get_examples(SET_UP)]
    modules = set().union(*map(imported, shared))
    for step in parser.get_examples(example):
        names = imported(step.source)
        if step.source in shared or (names and names <= modules):
            example = example.replace(f">>> {step.source}", "", 1)
    return example


def section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{without_set_up(body)}\n```"
    if title == "Returns":
        return f"**Returns:** {one_line(body)}"
    entries = [entry.partition(": ") for entry in re.split(r"\n(?=\S)", body)]
    items = [f"`{names}`: {one_line(text)}" for names, _, text in entries]
    if title == "Raises":
        return " ".join(["**Raises**", *items])
    listed = "\n".join(f"- {item}" for item in items)
    return listed if title == "Args" else f"**{title}:**\n\n{listed}"


def docstring(item: object) -> list[str]:
    summary, *rest = SECTION.split(inspect.getdoc(item) or "")
    return [prose(summary.strip()), *map(section, rest[::2], rest[1::2])]


def public_base(item: object) -> type | None:
    """The nearest of a class's bases that has an entry of its own."""
    public = list(map(pkgutil.resolve_name, PUBLIC))
    return next((base for base in getattr(item, "__mro__", ())[1:] if base in public), None)


def reads_alike(member: object, other: object) -> bool:
    """Whether the page would say the same of two methods or properties."""
    same_call = isinstance(member, property) or signature("", member) == signature("", other)
    return same_call and docstring(member) == docstring(other)


def entry(path: str) -> list[str]:
    item, name = pkgutil.resolve_name(path), path.replace(":", ".")
    parts = [f"## {name}"]
    # An inherited constructor is another library's, and changes with its version.
    if inspect.isfunction(item) or "__init__" in vars(item):
        call = signature(name, item)
        parts += [f"```text\n{textwrap.fill(call, LINE_LENGTH, subsequent_indent='    ')}\n```"]
    parts += docstring(item)
    base = public_base(item)
    inherited = []
    for member_path in dict.fromkeys(members(path)):
        member, short = pkgutil.resolve_name(member_path), member_path.partition(":")[2]
        attribute = short.rpartition(".")[2]
        if base and hasattr(base, attribute) and reads_alike(member, getattr(base, attribute)):
            inherited.append(f"`{attribute}`")
            continue
        title = short if isinstance(member, property) else signature(short, member)
        first, *others = docstring(member)
        parts += [f"**`{title}`**: {first}", *others]
    if inherited:
        parts.append(f"As in `{base.__name__}`: {', '.join(inherited)}.")
    return parts


def render() -> str:
    paths = sorted(PUBLIC, key=lambda path: (path.partition(":")[0], path.lower()))
    index = []
    seen: Counter[str] = Counter()
    for path in paths:
        name = path.replace(":", ".")
        anchor = name.replace(".", "").lower()
        seen[anchor] += 1
        if seen[anchor] > 1:  # as GitHub numbers the headings `Fit` and `fit`
            anchor += f"-{seen[anchor] - 1}"
        index.append(f"[`{path.partition(':')[2]}`](#{anchor})")
    entries = [part for path in paths for part in entry(path)]
    set_up = f"The examples follow these lines:\n\n```pycon\n{SET_UP}```"
    return "\n\n".join([INTRODUCTION.strip(), ",\n".join(index), set_up, *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
