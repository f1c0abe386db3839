"""Fill the HTML templates. Autoescape keeps users' names text."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from mupkit.view.tables import Table


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mupkit.view"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _asset(*names: str) -> Markup:
    """Return the text of some style sheets or scripts, joined."""
    folder = resources.files("mupkit.view") / "templates"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def _hash_source(text: str) -> str:
    """Return the entry of a content security policy that allows this text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def cell(title: str, lead: Sequence[str], tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a notebook's cell: a title, lines that lead, tables and notes. It has no script."""
    shown = [table.shortened() for table in tables]
    template = _environment().get_template("cell.html")
    return template.render(title=title, lead=lead, tables=shown, notes=notes)


def page(template: str, **context: Any) -> bytes:
    """Return a whole page, whose policy allows its own style and script, and no request."""
    style, script = _asset("page.css"), _asset("plot.js", "chart.js", "tensors.js")
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    context |= {"style": style, "script": script, "policy": Markup(policy)}
    text = _environment().get_template(template).render(context)
    # A path that was not UTF-8 holds lone surrogates.
    return text.encode(errors="backslashreplace")
