"""Turn a table's cells into numbers, as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.trials import Value
from mupkit.util import redaction

DecimalMark = Literal[".", ","]
_BLANK = re.compile(r"|-+|n/?a|nan|<na>|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)
_FACTORS = {"": 1, "%": 1e-2, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_NUMBER = r"(2\^)?([+-]?(?:[1-9]\d{{0,2}}(?:[{} '_]\d{{3}})+|\d*)(?:[{}]\d*)?(?:e[+-]?\d+)?) ?(.?)"
_NUMBERS = {".": re.compile(_NUMBER.format(",", ".")), ",": re.compile(_NUMBER.format(".", ","))}


def _number(text: str, mark: DecimalMark) -> float | None:
    """Read 1e-3, 0,001, 1,024, 2^-8, 10% or 1.3B. Return None for other text."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip(" '").lower()
    if text.lstrip("+-") in ("inf", "infinity"):
        return float(text)
    match = _NUMBERS[mark].fullmatch(text)
    if not match or match[3] not in _FACTORS:
        return None
    try:
        number = float(re.sub(rf"[^\de+\-{mark}]", "", match[2]).replace(",", "."))
        return 2.0**number if match[1] else number * _FACTORS[match[3]]
    except (ValueError, OverflowError):
        return None


def decimal_mark(cells: Iterable[Any], delimiter: str | None) -> DecimalMark:
    """Return the mark under which the most cells are numbers. Raise if 1,024 could be either."""
    texts = {cell for cell in cells if isinstance(cell, str) and re.search(r"[.,]", cell)}
    read = {text: (_number(text, "."), _number(text, ",")) for text in sorted(texts)}
    points, commas = (sum(pair[i] is not None for pair in read.values()) for i in (0, 1))
    if points != commas:
        return "." if points > commas else ","
    unsure = [text for text, pair in read.items() if pair[0] != pair[1] and "," in text]
    if unsure and delimiter != ",":
        raise MupkitError(
            f"{unsure[0]!r} may have a decimal comma or a thousands separator, and no other cell "
            "shows which. Save the numbers with a decimal point and no separator."
        )
    return "."


def as_value(cell: Any, mark: DecimalMark) -> Value:
    """Return a cell as a float, a bool or text. A blank one is NaN."""
    if isinstance(cell, list | tuple | np.ndarray):
        return str(np.asarray(cell, object).tolist())
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if not isinstance(cell, str):
        if pd.isna(cell):
            return math.nan
        cell = str(cell)  # which also gives a float32 the digits that it was meant to have
        mark = "."
    text = cell.strip()
    if _BLANK.fullmatch(text):
        return math.nan
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = _number(text, mark)
    return redaction.without_credentials(text.removeprefix("'")) if number is None else number


def is_blank(value: Value) -> bool:
    return isinstance(value, float) and math.isnan(value)
