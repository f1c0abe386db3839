"""However a loop is written, the same training gets the same record."""

import gc

import pytest
import pytorch_optimizer
import torch
from torch import nn

import mupkit
from mupkit.check.record_files import load_records
from mupkit.util.compat import without_global_step_hooks
from tests.check.watch import loops
from tests.check.watch.helpers import hooks, observed
from tests.helpers import causes, every, seeded
from zoo import cases
from zoo.models import MLP, Dials, Transformer, optimizer_for
from zoo.plain import labelled, mlp

CASES = cases.FAULTS | cases.CORRECT


def record_of(loop, folder, dials, dtype=torch.float32):
    with mupkit.observe(folder, width=64):
        loop(seeded(Transformer, 64, dials).to(dtype))
    (record,) = load_records(folder)
    return record


def measured(record, key):
    updates = record.updates.items()
    return {name: getattr(update, key) for name, update in updates if name.endswith("weight")}


@pytest.mark.parametrize("case", ["table 8", "table 8 under SGD"])
@pytest.mark.parametrize("name", loops.LOOPS)
def test_record_is_that_of_a_plain_loop(name, case, tmp_path):
    before = hooks()
    plain = record_of(loops.plain, tmp_path / "plain", CASES[case].dials)
    record = record_of(loops.LOOPS[name], tmp_path / "other", CASES[case].dials)
    assert hooks() == before
    assert len(record.activations) == 4
    assert record.activations[0] == pytest.approx(plain.activations[0], rel=0.05)
    for key in ("lr", "share"):
        assert measured(record, key) == pytest.approx(measured(plain, key), rel=0.03), key
    for tensor in measured(plain, "lr"):
        assert record.behaviour(tensor).update_model == plain.behaviour(tensor).update_model
        uses = (run.structure.tensors[tensor].uses for run in (record, plain))
        assert len({tuple((use.kind, use.multiplier) for use in own) for own in uses}) == 1
    assert record.structure.attention == plain.structure.attention
    assert record.rates == ({} if name == "by hand" else plain.rates)
    assert bool(record.watched.by_hand) == (name == "by hand")


@pytest.mark.parametrize("name", every(3, loops.LOOPS))
def test_right_rates_pass_and_one_wrong_rate_is_named(name, tmp_path):
    for case, found in (("table 8", []), ("one matrix left out", [("learning-rate", ("probe",))])):
        run = lambda width, case=case: loops.LOOPS[name](Transformer(width, CASES[case].dials))  # noqa: E731
        report = observed(tmp_path / case, run, (32, 256), 1)
        assert ([(f.cause, f.modules) for f in report.findings], report.doubts) == (found, [])


@pytest.mark.parametrize("flat", [False, True])
def test_step_that_bf16_rounds_away_is_read_from_the_masters(flat, tmp_path):
    dials = Dials(lr=1e-5)
    exact = record_of(loops.plain, tmp_path / "exact", dials)
    rounded = record_of(loops.plain, tmp_path / "rounded", dials, torch.bfloat16)
    loop = lambda model: loops.masters(model, flat=flat)  # noqa: E731
    record = record_of(loop, tmp_path / "masters", dials, torch.bfloat16)
    assert measured(record, "lr") == pytest.approx(measured(exact, "lr"), rel=0.03)
    assert measured(rounded, "lr") != pytest.approx(measured(exact, "lr"), rel=0.5)
    assert set(measured(record, "precision").values()) == {torch.finfo(torch.float32).eps}
    assert 0 < record.clipping[0] < 0.9


def test_masters_that_are_never_copied_back_do_not_pass(tmp_path):
    def run(width):
        model = MLP(width, Dials())
        stale = model.probe.weight.detach().clone()
        model.register_forward_pre_hook(lambda *_: (model.probe.weight.data.copy_(stale), None)[1])
        loops.masters(model)

    assert observed(tmp_path, run, (32, 256), 1).verdict != "pass"


def test_rate_that_the_loop_changes_after_the_step_is_the_one_judged(tmp_path):
    def run(width, divides):
        model = MLP(width, Dials(one_matrix_rate=0))
        optimizer, weight, starts = optimizer_for(model), model.probe.weight, []
        optimizer.register_step_pre_hook(lambda *_: starts.append(weight.detach().clone()))
        for x, y in loops.batches(model):
            loops.cross_entropy(model, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
            weight.data.lerp_(starts[-1], 1 - 32 / width if divides else 0.0)

    assert observed(tmp_path / "a", lambda w: run(w, True), (32, 256), 1).verdict == "pass"
    assert observed(tmp_path / "b", lambda w: run(w, False), (32, 256), 1).verdict == "fail"


@pytest.mark.parametrize(
    ("case", "found"),
    [("table 8 under SGD", []), ("Adam's rule under SGD", ["learning-rate"])],
)
def test_update_by_hand_is_held_to_the_rules_of_its_kind(case, found, tmp_path):
    report = observed(tmp_path, lambda width: loops.by_hand(MLP(width, CASES[case].dials)))
    assert (causes(report), report.doubts) == (found, []), report
    assert "the rules for sgd were applied" in str(report)
    assert "the optimizer, eps and master weights of" in report.notes[-1]


def test_orthogonalized_update_by_hand_is_told(tmp_path):
    with mupkit.observe(tmp_path, width=64):
        model = MLP(64, Dials())
        for x, y in loops.batches(model):
            loops.cross_entropy(model, x, y).backward()
            for parameter in model.parameters():
                step = parameter.grad.sign()
                if parameter is model.probe.weight:
                    left, _, right = torch.linalg.svd(parameter.grad, full_matrices=False)
                    step = left @ right
                parameter.data -= 1e-2 * step
                parameter.grad = None
    (record,) = load_records(tmp_path)
    kinds = {name: behaviour.update_model for name, behaviour in record.behaviours.items()}
    assert kinds == dict.fromkeys(record.structure.tensors, "adam") | {"probe.weight": "muon"}


def along_the_gradient(model, *, normalized):
    """Steps by hand, by each gradient over its RMS, or else by the clipped gradients."""
    groups = optimizer_for(model).param_groups
    for x, y in loops.batches(model):
        loops.cross_entropy(model, x, y).backward()
        if not normalized:
            nn.utils.clip_grad_norm_(model.parameters(), loops.CLIP)
        for group in groups:
            for p in group["params"]:
                p.data -= (
                    group["lr"] * p.grad / (p.grad.square().mean().sqrt() if normalized else 1)
                )
        model.zero_grad()


@pytest.mark.parametrize(("rate", "found"), [(None, []), (-0.5, [("learning-rate", ("probe",))])])
def test_normalized_update_by_hand_is_told_from_sgds(rate, found, tmp_path):
    def run(width):
        along_the_gradient(MLP(width, Dials(one_matrix_rate=rate)), normalized=True)

    report = observed(tmp_path, run, (32, 64, 128))
    assert ([(f.cause, f.modules) for f in report.findings], report.doubts) == (found, [])
    assert "the rules for normalized were applied" in str(report)


@pytest.mark.parametrize(("rate", "found"), [(None, []), (1, [("learning-rate", ("probe",))])])
def test_clipping_by_hand_is_no_wrong_rate_and_hides_none(rate, found, tmp_path):
    def run(width):
        dials = Dials(optimizer="sgd", one_matrix_rate=rate)
        along_the_gradient(MLP(width, dials), normalized=False)

    report = observed(tmp_path, run, seeds=3)
    assert [(f.cause, f.modules) for f in report.findings] == found
    assert "Clipping does that too" in report.doubts[0]


@pytest.mark.parametrize(("too_high", "found"), [(0.0, []), (0.5, ["learning-rate"])])
def test_soap_by_hand_is_told_from_muon(too_high, found, tmp_path):
    def run(width):
        model = mupkit.parametrize(mlp, width, 32, guard=False)
        optimizer = mupkit.make_optimizer(model, pytorch_optimizer.SOAP, 3e-3)
        for group in optimizer.param_groups:
            group["lr"] *= (width / 32) ** too_high
        for x, y in labelled(64, 12) * 2:
            loops.cross_entropy(model, x, y).backward()
            with without_global_step_hooks():
                optimizer.step()
            model.zero_grad()

    report = observed(tmp_path, run, seeds=3)
    assert (causes(report), report.doubts) == (found, []), report
    assert "the rules for adam and soap were applied" in str(report)
    assert "too low by up to width^-0.5" in report.notes[-1]


@pytest.mark.parametrize(("count", "each_time"), [(3, False), (7, True)])
def test_mock_batch_of_any_length_is_left_out(count, each_time, tmp_path):
    def after_a_mock_batch(model):
        x, y = loops.batches(model)[0]
        for _ in range(count):
            loops.cross_entropy(model, x.roll(3, 1), torch.zeros_like(y)).backward()
            if each_time:
                model.zero_grad()
        model.zero_grad(set_to_none=False)
        loops.by_hand(model)

    dials = Dials(optimizer="sgd")
    plain = record_of(loops.by_hand, tmp_path / "plain", dials)
    record = record_of(after_a_mock_batch, tmp_path / "mock", dials)
    assert record.losses == pytest.approx(plain.losses)
    assert measured(record, "share") == pytest.approx(measured(plain, "share"), rel=1e-3)


@pytest.mark.parametrize("start", [0, 1])
def test_warm_up_by_hand_is_no_fault(start, tmp_path):
    def run(width):
        loops.by_hand(MLP(width, Dials()), lambda t: (t - 1 + start) / 1000)

    report = observed(tmp_path, run)
    assert causes(report) == []
    assert "whether the learning rate is large enough" in report.notes[-1]


@pytest.mark.parametrize(("power", "found"), [(1, []), (0, ["learning-rate"])])
def test_readout_on_detached_chunks(power, found, tmp_path):
    def run(width):
        body = nn.Sequential(nn.Linear(24, width, False), nn.ReLU(), nn.Linear(width, width, False))
        readout, m = nn.Linear(width, 10, False), width / 32
        nn.init.normal_(readout.weight, std=0.2 / m)
        rates = {body[0]: 2e-3, body[2]: 2e-3 / m**power, readout: 2e-3 / m}
        groups = [{"params": layer.parameters(), "lr": lr} for layer, lr in rates.items()]
        loops.chunked_loss(groups, body, readout)

    report = observed(tmp_path, run, (32, 256), 1)
    assert (causes(report), report.doubts) == (found, []), report


def test_init_that_comes_after_a_mock_batch_is_an_error(tmp_path):
    model = MLP(32, Dials())
    with pytest.raises(mupkit.MupkitError, match="init is unknown"), mupkit.observe(tmp_path, 32):
        loops.cross_entropy(model, *loops.batches(model)[0]).backward()
        model.zero_grad()
        model.load_state_dict(MLP(32, Dials()).state_dict())
        loops.plain(model)


def test_copies_of_the_weights_are_freed_once_the_record_is_written(tmp_path):
    def count_parameters():
        gc.collect()
        return sum(type(item) is nn.Parameter and 37 in item.shape for item in gc.get_objects())

    model = MLP(37, Dials())
    before = count_parameters()
    with mupkit.observe(tmp_path, width=32):
        loops.plain(model)
        assert count_parameters() == before > 0


def test_frozen_integer_weight_in_the_optimizer_is_no_obstacle(tmp_path):
    model = MLP(32, Dials())
    model.codes = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    model.register_forward_hook(lambda model, _, logits: logits + model.codes.sum())
    with mupkit.observe(tmp_path, width=32):
        loops.plain(model, optimizer=torch.optim.AdamW(model.parameters()))
    (record,) = load_records(tmp_path)
    assert record.updates["probe.weight"].lr == pytest.approx(1e-3, rel=0.01)
