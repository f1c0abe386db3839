import os
import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import mupkit
from mupkit import MupkitError
from mupkit.engines import Engine
from tests.helpers import causes, check_patched_in_full, check_plain_in_full, every, python, seeded
from zoo import cases, deep
from zoo.builtin import WIDTHS
from zoo.plain import NanoGPT, labelled, mlp

DATA = labelled(32, 12)


def test_frame_matches_a_loop_by_hand():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*DATA[0]), batch_size=32)
    frame = check_plain_in_full(mlp, widths=[32, 64], data=loader, steps=3, seeds=1).frame
    model = seeded(mlp, 64)
    optimizer, expected = torch.optim.AdamW(model.parameters(), 2e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        output = model(DATA[0][0])
        expected.append(output.abs().mean().item())
        nn.functional.cross_entropy(output, DATA[0][1]).backward()
        optimizer.step()
    assert list(frame.query("width == 64 and module == '6'")["l1"]) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("fails_at", [1, 9, 12])
def test_no_hook_is_left_after_an_error(fails_at):
    built, calls = [], []

    def loss(model, batch):
        calls.append(None)
        if len(calls) >= fails_at:
            model(batch[0][..., None])
        return model(batch[0])[0].square().mean()

    with pytest.raises((RuntimeError, ValueError)):
        check_plain_in_full(lambda width: built.append(NanoGPT(width)) or built[-1], loss=loss)
    assert not any(m._forward_hooks or m._forward_pre_hooks for b in built for m in b.modules())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), KeyboardInterrupt()])
def test_finished_widths_are_kept(error):
    def build(width):
        if width == 256:
            raise error
        return mupkit.parametrize(mlp, width, 32)

    report = mupkit.coord_check(
        build, [32, 64, 128, 256], data=DATA, optimizer=mupkit.make_optimizer, seeds=1
    )
    assert report.verdict == "inconclusive"
    assert set(report.frame["width"]) == {32, 64, 128}


def test_callers_random_stream_is_untouched():
    state = torch.get_rng_state()
    check_patched_in_full(mlp, widths=[32, 64], data=DATA)
    assert torch.equal(state, torch.get_rng_state())


def test_growth_in_a_layer_without_weights_is_found():
    class Pool(nn.Module):
        def forward(self, x):
            return x + x.abs().sum(-1, keepdim=True) / 32

    report = check_patched_in_full(lambda w: mlp(w).insert(2, Pool()), data=DATA)
    assert report.findings[0].modules == ("2",)


@pytest.mark.parametrize("sparse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_table_with_a_padding_row_is_no_fault(sparse):
    def build(width):
        table = nn.Embedding(256, width, padding_idx=ord(" "), sparse=sparse)
        return nn.Sequential(table, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 256))

    assert check_patched_in_full(build, "sgd", 0.05).verdict == "pass"
    assert "gradient" not in causes(check_plain_in_full(build, torch.optim.SGD, 0.05))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": torch.optim.RAdam}, "starts as SGD"),
        ({"kind": torch.optim.LBFGS}, "needs a closure"),
        ({"kind": lambda parameters, lr: None}, "must return an optimizer"),
        ({"scheduler": lambda optimizer: None}, "must return an object with step"),
        ({"schedule_steps": -1}, "schedule_steps must be a positive integer"),
        ({"build": cache(mlp)}, "a new model on each call"),
    ],
)
def test_what_cannot_be_checked_is_refused(given, message):
    with pytest.raises(MupkitError, match=message):
        check_plain_in_full(**{"build": mlp, "data": DATA} | given)


@pytest.mark.parametrize(("adjust", "found"), [("original", []), ("match_rms_adamw", ["2", "4"])])
def test_list_of_optimizers_is_checked_as_one(adjust, found):
    def both(model):
        hidden = [model[2].weight, model[4].weight]
        rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
        return torch.optim.Muon(hidden, 4e-3, adjust_lr_fn=adjust), torch.optim.AdamW(rest)

    build = partial(mupkit.parametrize, mlp, base_width=32, fold=False)
    report = mupkit.coord_check(
        build, WIDTHS[:3], data=DATA, optimizer=both, scheduler=cases.warm_up, seeds=2
    )
    assert report.verdict == ("fail" if found else "pass")
    assert [module for finding in report.findings for module in finding.modules] == found


@pytest.mark.parametrize("store", every(2, [cases.frozen_parameter, lambda x: torch.full((5,), x)]))
def test_stored_multiplier_is_not_applied_twice(store):
    def build(width):
        model = mlp(width, bias=False)
        model.knob = store(32 / width)
        model.register_forward_hook(lambda model, _, logits: logits * model.knob)
        return model

    assert mupkit.plan_of(mupkit.parametrize(build, 128, 32)).multipliers == ()
    assert check_patched_in_full(build, data=DATA).verdict == "pass"


def test_trace_takes_a_few_rows_unless_the_loss_needs_them_all():
    rows = []

    def loss(model, batch, whole):
        rows.append(len(batch[0]))
        return nn.functional.cross_entropy(model(batch[0]), DATA[0][1] if whole else batch[1])

    cut, whole = (
        check_plain_in_full(mlp, data=DATA[:1], loss=partial(loss, whole=w)) for w in (0, 1)
    )
    assert set(rows) == {6, 32}
    assert causes(cut) == causes(whole) != []


def test_cpu_allocation_that_fails_keeps_the_other_widths():
    def build(width):
        torch.empty(2**50 if width == 256 else 0)
        return mupkit.parametrize(mlp, width, 32)

    report = mupkit.coord_check(build, WIDTHS, data=DATA, optimizer=mupkit.make_optimizer, seeds=1)
    assert report.doubts == ["Width 256 ran out of memory. Leave it out."]


def test_error_that_only_speaks_of_memory_is_raised():
    def build(width):
        if width == 256:
            raise RuntimeError("token 7 is out of memory bank 2")
        return mlp(width)

    with pytest.raises(RuntimeError, match="memory bank"):
        check_plain_in_full(build, data=DATA, seeds=1)


def test_each_seed_seeds_python_and_numpy_and_the_callers_streams_stay():
    def draws(caller_seed):
        random.seed(caller_seed), np.random.seed(caller_seed)
        made = []

        def build(width):
            made.append((width, random.random(), np.random.rand()))
            return mlp(width)

        check_plain_in_full(build, widths=[32, 64], data=DATA, seeds=[5, 6])
        after = random.random(), np.random.rand()
        assert after == (
            random.Random(caller_seed).random(),
            np.random.RandomState(caller_seed).rand(),
        )
        return made[-2:]

    expected = [(64, random.Random(s).random(), np.random.RandomState(s).rand()) for s in (5, 6)]
    assert draws(1) == draws(2) == expected


def test_environment_is_left_as_it_was():
    def build(width):
        os.environ["SET_BY_BUILD"] = "1"
        return mlp(width)

    before = dict(os.environ)
    check_plain_in_full(build, widths=[32, 64], data=DATA, seeds=1)
    assert dict(os.environ) == before


@pytest.mark.slow
def test_environment_is_left_as_it_was_under_deepspeed():
    """In a new process, since torch and DeepSpeed write to it only on first use."""
    script = """
import os, mupkit, mupkit.engines
from zoo.plain import labelled, mlp
before = dict(os.environ)
mupkit.parametrize(mlp, 64, 32)
zero = {"stage": 3, "reduce_bucket_size": 10**5}
engine = mupkit.engines.DeepSpeedEngine({"zero_optimization": zero})
report = mupkit.coord_check(
    lambda width: mupkit.parametrize(mlp, width, 32), [32, 128], data=labelled(64, 12),
    optimizer=mupkit.make_optimizer, seeds=2, engine=engine,
)
assert report.verdict == "pass", report
assert dict(os.environ) == before, os.environ.items() ^ before.items()
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_arrays_serve_as_lists_and_a_repeated_seed_counts_once(tmp_path):
    report = mupkit.coord_check(
        partial(deep.plain, deep.Listed),
        np.array([32]),
        depths=np.array([4, 2]),
        seeds=np.array([7, 7, 1]),
        steps=np.int64(2),
        data=DATA,
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
    )
    report.save(tmp_path)
    settings = mupkit.Report.load(tmp_path).settings
    assert (settings["depths"], settings["seeds"]) == ([2, 4], [7, 1])
    assert not report.frame.duplicated(["depth", "seed", "t", "module"]).any()


@pytest.mark.parametrize(
    "given", [{"seeds": []}, {"seeds": 0}, {"seeds": [0.5]}, {"steps": [2, 3]}, {"depths": 4}]
)
def test_bad_count_is_named(given):
    with pytest.raises(MupkitError, match=next(iter(given))):
        check_plain_in_full(mlp, widths=[32] if "depths" in given else WIDTHS, data=DATA, **given)


@pytest.mark.parametrize(("precision", "said"), [("bf16", True), ("fp32", False)])
def test_report_says_when_matmuls_went_through_float32(precision, said):
    engine = Engine(precision=precision)
    report = check_plain_in_full(mlp, widths=[32, 64], data=DATA, seeds=1, engine=engine)
    assert any("went through float32" in note for note in report.notes) == said


@pytest.mark.parametrize("key", ["seeds", "steps", "schedule_steps"])
def test_work_beyond_the_limits_is_refused_at_once(key):
    with pytest.raises(mupkit.MupkitError, match="over the limit"):
        check_plain_in_full(mlp, data=DATA, **{key: 10**12})
