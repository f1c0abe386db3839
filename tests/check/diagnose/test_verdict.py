"""Each cause, from records alone."""

import json
import math
from dataclasses import replace
from typing import get_args

import pytest

from mupkit.check.diagnose.verdict import diagnose
from mupkit.check.findings import Cause
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from mupkit.check.record_writer import save_record
from tests.check.diagnose.synthetic import ladder, record
from tests.helpers import causes, python

CASES = [
    ("stale-graph", "mixer", {"fields": {"stale_graphs": [("mixer", "cache")]}}),
    (
        "gradient",
        "hidden",
        {"sgd": True, "backward": {"hidden": 1.0}, "decay": {"first": -1, "last": -1}},
    ),
    ("not-learning", "hidden", {"size": 1e-6}),
    ("multiplier", "last", {"multiplier": {"last": 0.0}}),
    ("multiplier", "first", {"output": {"first": 0.5}}),
    ("init", "hidden", {"std": {"hidden": 0.0}}),
    ("scheduler", "hidden", {"schedule": lambda t, lr: max(lr * (1 - t / 100), 1e-4)}),
    ("attention-scale", "mixer", {"attention": -0.5}),
    ("weight-decay", "hidden", {"coupled": True}),
    ("weight-decay", "hidden", {"decay": {"hidden": 2.0}}),
    ("epsilon", "hidden", {"damping": {"hidden": -0.5}}),
    ("learning-rate", "hidden", {"lr": {"hidden": 0.0}}),
    ("multiplier", "first", {"share": {"first": 1.0}}),
    (
        "clipping",
        "last",
        {
            "sgd": True,
            "limit": 0.1,
            "gradient": {"last": 1.5},
            "decay": {"first": -1, "last": -1},
        },
    ),
    ("precision", "hidden", {"precision": 2**-7}),
    ("non-finite", "hidden", {"output": {"hidden": math.inf}}),
]


@pytest.mark.parametrize(("cause", "module", "fault"), CASES)
def test_fault_gives_its_cause_and_no_other(cause, module, fault):
    diagnosis = diagnose(ladder(**fault))
    assert causes(diagnosis) == [cause]
    assert module in diagnosis.findings[0].modules


def test_every_cause_has_a_case():
    assert {cause for cause, *_ in CASES} == set(get_args(Cause))


@pytest.mark.parametrize(
    "form", [{}, {"multiplier": {"last": 0.0}, "std": {"last": -1.0}, "lr": {"last": -1.0}}]
)
def test_each_form_of_mup_passes_in_any_order(form):
    diagnosis = diagnose(ladder(**form)[::-1])
    assert (diagnosis.findings, diagnosis.doubts) == ([], [])
    assert diagnosis.notes == ["The schedule was audited over 100 steps."]
    assert diagnosis.unseen == []


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        (ladder([32]), "Fewer than two widths"),
        (ladder([32, 48]), "less than a factor of 2"),
        (ladder(attention=-math.inf), "could not be read"),
        (ladder(share={"first": 0.0, "hidden": -math.inf}), "No update of hidden.weight"),
    ],
)
def test_thin_evidence_is_a_doubt(records, reason):
    assert reason in " ".join(doubt.text for doubt in diagnose(records).doubts)


@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"schedule": None}, "the learning-rate schedule"),
        ({"gradients": None}, "the backward pass"),
        ({"behaviours": None}, "the kind of optimizer and its decay"),
        ({"losses": ()}, "whether the loss falls"),
    ],
)
def test_what_records_lack_is_reported_as_not_examined(fields, what):
    examined, lacking = judge_watched(ladder(fields=fields), ["width"]).report.notes[-2:]
    assert lacking == f"Not examined: {what}; scaling with depth; training after step 2."
    assert examined.startswith("Examined: multipliers and inits") and what not in examined
    assert causes(diagnose(ladder(fields=fields, lr={"hidden": 0.0}))) == ["learning-rate"]


def test_scheduler_is_blamed_though_it_made_the_widest_run_overflow():
    flat = {"schedule": lambda t, lr: 1e-3, "lr": {"hidden": 0.0}}
    records = [*ladder([32, 64, 128], **flat), record(256, **flat, output={"last": math.inf})]
    for index, run in enumerate(records):
        schedule = run.schedule if index in (0, 3) else None
        groups = record(run.width).groups
        records[index] = replace(run, groups=groups, schedule=schedule)
    assert causes(diagnose(records)) == ["scheduler", "non-finite"]


def test_summary_holds_each_exponent():
    summary = diagnose(ladder(lr={"hidden": -0.5})).summary
    hidden, last = summary.tensors["hidden.weight"], summary.tensors["last.weight"]
    fits = hidden.init, hidden.lr, hidden.share, last.multiplier["last"], summary.attention["mixer"]
    assert [fit.exponent for fit in fits] == pytest.approx([-0.5, -0.5, 0.5, -1, -1])
    assert summary.schedule[256][100][hidden.groups[256]] == pytest.approx(1e-3 / 8**0.5)


def test_diagnosis_runs_without_torch():
    script = """
import sys
sys.modules["torch"] = None
from mupkit.check.diagnose.verdict import diagnose
from tests.check.diagnose.synthetic import ladder
print(diagnose(ladder(attention=-0.5)).findings[0].cause)
"""
    result = python("-c", script)
    assert result.stdout == "attention-scale\n", result.stderr


@pytest.mark.parametrize(("version", "found"), [(1, []), (2, ["learning-rate"])])
def test_first_records_of_dion_are_not_blamed_for_the_rank_that_they_did_not_read(
    version, found, tmp_path
):
    for run in ladder(lr={"hidden": -1.25}):
        behaviours = {n: replace(b, iterates=True) for n, b in run.behaviours.items()}
        save_record(replace(run, behaviours=behaviours), tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}))
    assert causes(diagnose(load_records(tmp_path))) == found
