"""From a user's table to `Runs`: which rows count, and what their cells mean."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.cells import as_value, decimal_mark, is_blank
from mupkit.tuning.fitting.mixtures import refuse_mixtures
from mupkit.tuning.fitting.runs import Runs
from mupkit.tuning.fitting.scales import Kind, natural_scale
from mupkit.tuning.fitting.table_file import column_named, columns_named, flattened
from mupkit.tuning.trials import Value

_UNFINISHED = re.compile(
    r"running|pending|queued|waiting|unfinished|incomplete|crashed|fail(ed)?|error(ed)?|killed|"
    r"stopped|cancell?ed|aborted|pre-?empt(ed|ing)|time[ _]?out|timed[ _]out|pruned|oom",
    re.IGNORECASE,
)
_DIVERGED = re.compile(r"diverged|blew up", re.IGNORECASE)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_OWN_COLUMNS = {"width", "seed", "loss", "diverged", "pruned", "seconds"}
_OWN_GRID: dict[str, Value] = {"parametrization": "mup", "stage": "grid", "search": math.nan}
"""By column of a sweep's trials.csv, the value of the rows that its own verdict rests on."""


class _Table:
    """A table whose rows are left out step by step, with a note of each step."""

    def __init__(self, frame: pd.DataFrame, names: Sequence[str]) -> None:
        if any(name in names for name in frame.index.names):
            frame = frame.reset_index()
        if not all(columns_named(frame, name) for name in names):
            frame = flattened(frame)
        self.frame, self.notes = frame, list[str]()
        self.named = {name: column_named(frame, name) for name in names}
        cells = (cell for column in self.named.values() for cell in frame[column])
        self._mark = decimal_mark(cells, frame.attrs.get("delimiter"))

    def values(self, column: Any) -> list[Value]:
        from_text = cache(lambda text: as_value(text, self._mark))
        cells = self.frame[column]
        cells = cells.to_numpy() if cells.dtype.kind == "f" else cells
        return [from_text(c) if isinstance(c, str) else as_value(c, self._mark) for c in cells]

    def optional(self, name: str) -> list[Value] | None:
        """Return the values of a column that the user did not name, if there is just one such."""
        found = columns_named(self.frame, name)
        is_there = len(found) == 1 and found[0] not in self.named.values()
        return self.values(found[0]) if is_there else None

    def leave_out(self, is_out: Sequence[bool], why: str) -> None:
        if count := sum(is_out):
            self.frame = self.frame[~np.array(is_out, bool)]
            self.notes.append(f"Left out {count} {'row' if count == 1 else 'rows'} {why}.")

    def refuse(self, name: str, is_wrong: Sequence[bool], problem: str) -> None:
        """Raise if any cell of a column is wrong, and name the first."""
        if any(is_wrong):
            row = is_wrong.index(True)
            label, cell = self.frame.index[row], self.values(self.named[name])[row]
            place = label if str(label).startswith(("line ", "item ")) else f"row {label}"
            raise MupkitError(f"{name} is {cell!r:.60} in {place}, {problem}.")


def _same(first: Value, second: Value) -> bool:
    return first == second or (is_blank(first) and is_blank(second))


def _select(table: _Table, where: Mapping[str, Any]) -> None:
    """Keep the rows that the user asks for, or else those of a sweep's own grid."""
    for name, wanted in where.items():
        values, chosen = table.values(table.named[name]), as_value(wanted, ".")
        is_other = [not _same(value, chosen) for value in values]
        if all(is_other):
            seen = [*dict.fromkeys(map(str, values))][:8]
            raise MupkitError(f"No run has {name}={wanted}. There are: {', '.join(seen)}.")
        table.frame = table.frame[~np.array(is_other)]
    if not {*table.frame.columns} >= _OWN_COLUMNS:
        return
    for name, wanted in _OWN_GRID.items():
        is_other = [not _same(value, wanted) for value in table.optional(name) or ()]
        if not all(is_other):
            table.leave_out(is_other, f"outside the sweep's muP grid, by {name}")


def _matches(pattern: re.Pattern[str], value: Value) -> bool:
    return isinstance(value, str) and bool(pattern.fullmatch(value.rpartition(".")[2]))


def _leave_out_totals(table: _Table, settings: Sequence[str]) -> None:
    """A spreadsheet labels such a row in its first column."""
    first = table.frame.columns[0]
    if first not in [table.named[name] for name in settings]:
        is_total = [_matches(_TOTAL, cell) for cell in table.frame.iloc[:, 0]]
        table.leave_out(is_total, "with a total")


def _leave_out_unfinished(table: _Table, loss: str) -> None:
    """An unfinished run's loss is from an earlier step. One that diverged first is a result."""
    losses = table.values(table.named[loss])
    is_out = [_matches(_UNFINISHED, value) for value in losses]
    for name in ("state", "status"):
        for row, state in enumerate(table.optional(name) or ()):
            is_out[row] |= _matches(_UNFINISHED, state) and losses[row] != math.inf
    for name, value in (("pruned", True), ("finished", False), ("completed", False)):
        for row, flag in enumerate(table.optional(name) or ()):
            is_out[row] |= flag == value
    table.leave_out(is_out, "whose training did not finish")


def _losses(table: _Table, loss: str) -> list[float]:
    values = [math.inf if _matches(_DIVERGED, v) else v for v in table.values(table.named[loss])]
    table.refuse(loss, [type(value) is not float for value in values], "which is no number")
    losses: list[Any] = values
    for name in ("state", "status", "diverged"):
        for row, flag in enumerate(table.optional(name) or ()):
            if _matches(_DIVERGED, flag) or (name == "diverged" and flag == 1):
                losses[row] = math.inf
    if count := sum(map(math.isnan, losses)):
        table.notes.append(f"{count} of the runs have no {loss}, and are taken to have diverged.")
    return losses


def _whole(values: list[Any]) -> list[Any]:
    return [int(value) for value in values] if all(v.is_integer() for v in values) else values


def _sizes(table: _Table, name: str) -> list[float]:
    values = table.values(table.named[name])
    is_wrong = [not (type(value) is float and 0 < value < math.inf) for value in values]
    table.refuse(name, is_wrong, "but a size is a positive number")
    return _whole(values)


def _leave_out_blanks(table: _Table, name: str, may_be_choice: bool) -> None:
    """Leave out the rows without a value. Among names, though, no name is a choice too."""
    values = table.values(table.named[name])
    is_choice = may_be_choice and any(isinstance(value, str) for value in values)
    if not is_choice:
        table.leave_out([is_blank(value) for value in values], f"with no {name}")


def _settings(table: _Table, name: str, kind: Kind | None) -> list[Value]:
    values = table.values(table.named[name])
    is_number = [type(value) is float and math.isfinite(value) for value in values]
    if all(is_number):
        return values if vocabulary.is_factor(name) else _whole(values)
    if any(is_number) and kind != "choice":
        is_wrong = [not (ok or is_blank(v)) for ok, v in zip(is_number, values, strict=True)]
        advice = "among numbers. Mend it, or give the setting the scale 'choice'"
        table.refuse(name, is_wrong, advice)
    return [None if is_blank(value) else value for value in values]


def _held_decay(table: _Table) -> float | None:
    for column in table.frame.columns:
        if not vocabulary.is_decay(str(column)) or column in table.named.values():
            continue
        if len(columns_named(table.frame, column)) == 1:
            first, *others = {*table.values(column)}
            if type(first) is float and first > 0 and not others:
                return first
    return None


def read_runs(
    frame: pd.DataFrame,
    sizes: Sequence[str],
    settings: Sequence[str],
    loss: str,
    where: Mapping[str, Any],
    kinds: Mapping[str, Kind],
) -> Runs:
    """Return the table's runs. Raise if a cell makes no sense, or if no run is left."""
    if frame.empty:
        raise MupkitError("The table has no runs.")
    table = _Table(frame, [*sizes, *settings, loss, *where])
    _leave_out_totals(table, settings)
    _select(table, where)
    _leave_out_unfinished(table, loss)
    for name in (*sizes, *settings):
        _leave_out_blanks(table, name, may_be_choice=name in settings)
    if table.frame.empty:
        raise MupkitError(" ".join(["The table has no runs to fit.", *table.notes]))
    values = {name: _settings(table, name, kinds.get(name)) for name in settings}
    scales = {
        name: natural_scale(name, column, is_whole=type(column[0]) is int, kind=kinds.get(name))
        for name, column in values.items()
    }
    runs = Runs(
        sizes={name: _sizes(table, name) for name in sizes},
        settings=values,
        scales=scales,
        losses=np.array(_losses(table, loss)),
        seeds=table.optional("seed"),
        held_decay=_held_decay(table),
        notes=table.notes,
    )
    others = table.frame.drop(columns=[*table.named.values()])
    refuse_mixtures(runs, others)
    return runs
