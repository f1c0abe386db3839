"""Put users' text into a matplotlib figure, whatever characters it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from matplotlib import font_manager, rc_context, rcParams
from matplotlib.text import Text


@contextmanager
def plain_text() -> Iterator[None]:
    """Turn off matplotlib's mathematics, so that a dollar sign in a name stays text."""
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        yield


@cache
def _code_points(font_file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(font_file).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list of fonts outlives their files
        return frozenset()


@cache
def _family_with(character: str) -> str | None:
    """Return an installed font that has the character. Last Resort has only a box for each."""
    for font in font_manager.fontManager.ttflist:
        is_regular = font.style == "normal" and font.weight == 400
        is_real = "Last Resort" not in font.name
        if is_regular and is_real and ord(character) in _code_points(font.fname):
            return font.name
    return None


def legible(text: str) -> str:
    """Write what no installed font can draw as Python's escapes, so that names stay distinct."""

    def can_draw(character: str) -> bool:
        return character.isprintable() and (character.isascii() or bool(_family_with(character)))

    return "".join(c if can_draw(c) else c.encode("unicode_escape").decode() for c in text)


def add_fallback_fonts(text: Text) -> Text:
    """Give a legible text the fonts that its characters need."""
    families = {_family_with(c) for c in text.get_text() if not c.isascii()}
    text.set_fontfamily([*rcParams["font.family"], *sorted(filter(None, families))])
    return text
