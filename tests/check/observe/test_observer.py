import pytest

from mupkit.check.diagnose.verdict import diagnose
from mupkit.check.observe.observer import Observer
from mupkit.check.observe.optimizer import read_groups
from mupkit.check.observe.structure import read_structure
from mupkit.check.records import RunRecord
from mupkit.engines.batches import default_loss
from mupkit.engines.local import Weights
from tests.helpers import causes, seeded, train
from zoo import cases
from zoo.builtin import WIDTHS
from zoo.models import MLP, Dials, optimizer_for


def watch_a_plain_loop(width, dials):
    model, batches = seeded(MLP, width, dials), cases.batches(MLP)
    optimizer = optimizer_for(model)
    structure = read_structure(model, batches[0], default_loss, by_depth=False)
    start = RunRecord(width=width, structure=structure, groups=read_groups(model, optimizer))
    observer = Observer(Weights(model), start)
    with observer.attached(optimizer):
        train(model, optimizer, batches)
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    return observer.record()


@pytest.mark.parametrize(
    ("dials", "found"), [(Dials(), []), (Dials(one_matrix_rate=0), ["learning-rate"])]
)
def test_any_loop_gives_the_records_and_the_verdict_of_mupkits_own(dials, found, tmp_path):
    for width in WIDTHS:
        watch_a_plain_loop(width, dials).save(tmp_path / f"{width}.json")
    diagnosis = diagnose([RunRecord.load(path) for path in tmp_path.iterdir()])
    report = cases.check(MLP, dials, seeds=1)
    assert causes(diagnosis) == causes(report) == found
    assert diagnosis.doubts == []
    exponents = [share.exponent for share in report.shares]
    assert [share.exponent for share in diagnosis.shares] == pytest.approx(exponents, abs=1e-3)
