"""Fill the HTML templates. Autoescape keeps users' names text."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from mupkit.util.redaction import MASK
from mupkit.view.heading import Heading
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
    environment.globals["MASK"] = MASK
    return environment


def _asset(name: str) -> Markup:
    """Return the text of a style sheet or a script."""
    return Markup((resources.files("mupkit.view") / "templates" / name).read_text("utf-8"))


def _hash_source(text: str) -> str:
    """Return the entry of a content security policy that allows this text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def cell(title: str, lead: Sequence[str], tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a notebook's cell: a title, lines that lead, tables and notes. It has no script."""
    shown = [table.shortened() for table in tables]
    template = _environment().get_template("cell.html")
    return template.render(title=title, lead=lead, tables=shown, notes=notes)


def _chart_scripts() -> list[Markup]:
    """Return BokehJS, and what ties it to a page's controls."""
    library = resources.files("bokeh") / "server/static/js/bokeh.min.js"
    return [Markup(library.read_text("utf-8")), _asset("charts.js")]


def page(template: str, heading: Heading, *, has_charts: bool, **context: Any) -> bytes:
    """Return a whole page, whose policy allows its own scripts and no request."""
    scripts = [_asset("filters.js")]
    if has_charts:
        from mupkit.view.bokeh_chart import as_json  # Bokeh takes a third of a second to import

        scripts += _chart_scripts()
        context["as_json"] = as_json
    # Bokeh styles its elements itself, so styles cannot be listed as scripts are.
    policy = (
        f"default-src 'none'; script-src {' '.join(map(_hash_source, scripts))}; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    context |= {"style": _asset("page.css"), "scripts": scripts, "policy": Markup(policy)}
    text = _environment().get_template(template).render(context, heading=heading)
    # A path that was not UTF-8 holds lone surrogates.
    return text.encode(errors="backslashreplace")
