"""The quick check stops early only where the full one would say the same."""

from dataclasses import replace

import pytest

import mupkit
from mupkit.check.diagnose.verdict import diagnose, is_clear
from mupkit.testing import assert_mup
from tests.check.diagnose.synthetic import ladder, record
from tests.cli.helpers import run
from tests.helpers import causes
from zoo import cases
from zoo.builtin import WIDTHS
from zoo.models import MLP, Dials, optimizer_for


def runs_of(dials, **options):
    runs = []
    report = cases.check(MLP, dials, quick=True, progress=lambda *run: runs.append(run), **options)
    return report, runs


@pytest.mark.parametrize("dials", [Dials(), Dials(one_matrix_rate=0)], ids=["pass", "fail"])
def test_clear_verdict_takes_three_runs_and_says_what_was_left_out(dials):
    report, runs = runs_of(dials, seeds=[7, 8])
    assert runs == [(32, 7), (64, 7), (128, 7)]
    assert [report.settings[key] for key in ("widths", "seeds", "steps")] == [WIDTHS[:3], [7], 3]
    assert "1 seed of 2 and 3 steps of 4" in report.notes[0]
    assert report.notes[0].endswith("width 256.")
    assert "training after step 3" in report.notes[-1]


def test_fault_that_only_the_full_span_resolves_is_found():
    dials, widths = Dials(rate={"hidden": -0.94}), WIDTHS[:3]
    options = {"data": cases.batches(MLP), "optimizer": optimizer_for, "seeds": 1}
    assert mupkit.coord_check(lambda w: MLP(w, dials), widths, **options).verdict == "pass"
    assert causes(runs_of(dials)[0]) == ["learning-rate"]


def test_eps_that_will_damp_a_wider_model_keeps_the_check_going():
    def damped(width, eps):
        plain = record(width)
        damping = {"damping": 1 / (1 + eps * width)}
        updates = {name: replace(u, **damping) for name, u in plain.updates.items()}
        return replace(plain, updates=updates)

    widths = [32, 64, 128, 4096]
    for eps, clear in ((1e-3, False), (1e-7, True)):
        records = [damped(width, eps) for width in widths]
        assert not diagnose(records[:3]).findings
        assert bool(diagnose(records).findings) != clear
        assert is_clear({"width": (records[:3], widths)}, [], 0.0) == clear


def test_share_out_of_its_band_is_not_clear():
    for exponent, clear in ((0.0, True), (0.35, False)):
        records = ladder(WIDTHS[:3], share={"hidden": exponent})
        assert is_clear({"width": (records, WIDTHS)}, diagnose(records).findings, 0.0) == clear


def test_unclear_check_ends_as_the_full_one():
    quick, full = (cases.check(MLP, Dials(lr=1e-9), quick=quick) for quick in (True, False))
    assert (str(quick), quick.settings) == (str(full), full.settings)


def test_stale_graph_is_found():
    class Caching(MLP):
        kept = 0.0

        def forward(self, x):
            output = super().forward(x) + 0.1 * self.kept
            self.kept = output
            return output

    options = {"data": cases.batches(MLP), "optimizer": optimizer_for, "quick": True}
    report = mupkit.coord_check(lambda width: Caching(width, Dials()), WIDTHS, **options)
    assert causes(report) == ["stale-graph"]


@pytest.mark.parametrize(("quick", "seeds"), [(True, [0]), (False, [0, 1, 2])])
def test_assertion_fails_with_the_diagnosis_and_is_quick_if_asked(quick, seeds):
    options = {"data": cases.batches(MLP), "optimizer": optimizer_for, "quick": quick}
    assert assert_mup(lambda w: MLP(w, Dials()), WIDTHS, **options).settings["seeds"] == seeds
    with pytest.raises(AssertionError, match=r"learning-rate: .*probe\.weight"):
        assert_mup(lambda width: MLP(width, Dials(one_matrix_rate=0)), WIDTHS, **options)


def test_command_runs_its_control_at_the_same_sizes(here, capsys):
    status, out, _ = run(capsys, "check", "--quick", "--widths", *WIDTHS, 2048, "--out", "o")
    report = mupkit.Report.load("o")
    assert (status, report.control.verdict) == (0, "fail"), out
    assert report.control.settings["widths"] == report.settings["widths"]
    assert 2048 not in report.settings["widths"]
    assert "width 2048" in out
    status, _, error = run(capsys, "check", "--quick", "--records", "o")
    assert (status, "--quick has no effect" in error) == (2, True)
