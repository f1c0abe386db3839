"""Write docs/reference/api.md from the public docstrings: `python -m scripts.api_reference`."""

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
page. The [glossary](glossary.md) defines the terms, and `mupkit COMMAND --help` lists each
command's flags.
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


def section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title == "Returns":
        return f"**Returns:** {one_line(body)}"
    entries = [entry.partition(": ") for entry in re.split(r"\n(?=\S)", body)]
    items = [f"- `{names}`: {one_line(text)}" for names, _, text in entries]
    return "\n".join([f"**{'Arguments' if title == 'Args' else title}:**", "", *items])


def docstring(item: object) -> list[str]:
    summary, *rest = SECTION.split(inspect.getdoc(item) or "")
    return [prose(summary.strip()), *map(section, rest[::2], rest[1::2])]


def entry(path: str) -> list[str]:
    item, name = pkgutil.resolve_name(path), path.replace(":", ".")
    parts = [f"## {name}"]
    # An inherited constructor is another library's, and changes with its version.
    if inspect.isfunction(item) or "__init__" in vars(item):
        call = signature(name, item)
        parts += [f"```text\n{textwrap.fill(call, LINE_LENGTH, subsequent_indent='    ')}\n```"]
    parts += docstring(item)
    for member_path in dict.fromkeys(members(path)):
        member, short = pkgutil.resolve_name(member_path), member_path.partition(":")[2]
        title = short if isinstance(member, property) else signature(short, member)
        first, *others = docstring(member)
        parts += [f"**`{title}`**: {first}", *others]
    return parts


def render() -> str:
    paths = sorted(PUBLIC, key=lambda path: (path.partition(":")[0], path.lower()))
    index = ["| Name | Purpose |", "|---|---|"]
    seen: Counter[str] = Counter()
    for path in paths:
        name = path.replace(":", ".")
        anchor = name.replace(".", "").lower()
        seen[anchor] += 1
        if seen[anchor] > 1:  # as GitHub numbers the headings `Fit` and `fit`
            anchor += f"-{seen[anchor] - 1}"
        summary = inspect.getdoc(pkgutil.resolve_name(path)).partition("\n\n")[0]
        index.append(f"| [`{name}`](#{anchor}) | {one_line(summary)} |")
    entries = [part for path in paths for part in entry(path)]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
