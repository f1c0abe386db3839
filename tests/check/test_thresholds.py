import ast
import inspect
from dataclasses import fields
from itertools import pairwise

from mupkit.check.thresholds import Thresholds
from tests.helpers import ROOT


def test_each_threshold_has_a_reason_and_a_reader():
    body = ast.parse(inspect.getsource(Thresholds)).body[0].body
    explained = {
        field.target.id
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    assert explained == {field.name for field in fields(Thresholds)}
    source = "".join(path.read_text() for path in (ROOT / "mupkit/check").rglob("*.py"))
    assert [name for name in explained if f"THRESHOLDS.{name}" not in source] == []
