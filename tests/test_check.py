import ast
import dataclasses
import json
import math
from collections import namedtuple
from functools import cache, partial

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mupkit
from mupkit import MupkitError, Report
from mupkit.check.outputs import leaves, why_skipped
from mupkit.check.record import Recorder
from tests.helpers import (
    ROOT,
    TOKENS,
    WIDTHS,
    causes,
    check_patched,
    check_plain,
    hf,
    neox,
    seeded,
    text_batches,
)
from tests.zoo import cases
from tests.zoo.models import MLP, Dials
from tests.zoo.plain import NanoGPT, labelled, mlp

DATA = labelled(32, 12)


@dataclasses.dataclass
class Box:
    value: object


class Noisy(nn.Module):
    def forward(self, x):
        mask = torch.full((3, 3), -math.inf).triu(1)
        junk = [None, x > 0, x.long(), x[:0], mask, object(), "text"]
        return {"a": (x, Box(2 * x.half())), "b": namedtuple("Pair", "p q")(3 * x, junk)}


def record(model, *inputs, attention=()):
    recorder = Recorder()
    with recorder.attached(model, attention):
        model(*inputs)
    return {k: total / count for k, (total, count) in recorder.collect().items()}, recorder.skipped


def test_any_output_is_recorded_or_listed():
    l1, skipped = record(Noisy(), torch.full((400, 400), -2.0))
    assert l1 == {"(model)[a][0]": 2, "(model)[a][1][value]": 4, "(model)[b][p]": 6}
    assert set(skipped.values()) == {
        "None",
        "bool tensor",
        "int64 tensor",
        "empty tensor",
        "additive mask",
        "object object",
        "str object",
    }


def test_module_called_twice_gets_two_rows():
    double = nn.Linear(1, 1, bias=False)
    nn.init.constant_(double.weight, 2)
    assert record(nn.Sequential(double, double), torch.ones(1))[0] == {
        "0": 2,
        "0#2": 4,
        "(model)": 4,
    }


_LEAVES = st.sampled_from([1.0, None, "x", torch.ones(2), torch.ones(2).bool(), torch.ones(0)])


@settings(derandomize=True, database=None)
@given(
    st.lists(_LEAVES), st.lists(st.sampled_from([list, tuple, Box, lambda x: dict(enumerate(x))]))
)
def test_walker_finds_each_float_tensor_once(items, wrappers):
    tree = list(items)
    for wrap in wrappers[:6]:
        tree = [tree[:1], wrap(tree[1:])] if len(tree) > 1 else [wrap(tree)]
    tree.append(tree)
    paths = [path for path, leaf in leaves(tree) if why_skipped(leaf) is None]
    floats = sum(torch.is_tensor(i) and i.is_floating_point() and i.numel() > 0 for i in items)
    assert len(set(paths)) == len(paths) == floats


def test_attention_logits_are_the_same_for_eager_and_fused():
    eager, fused = (
        record(seeded(NanoGPT, 32, s), TOKENS, attention={"attn": "_softmax"})[0]
        for s in ("literal", "sdpa")
    )
    assert eager["attn:logits"] == pytest.approx(fused["attn:logits"], rel=1e-5)


def test_frame_matches_a_loop_by_hand():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*DATA[0]), batch_size=32)
    frame = check_plain(mlp, widths=[32, 64], data=loader, steps=3, seeds=1).frame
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
        check_plain(lambda width: built.append(NanoGPT(width)) or built[-1], loss=loss)
    assert not any(m._forward_hooks or m._forward_pre_hooks for b in built for m in b.modules())


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), KeyboardInterrupt()])
def test_finished_widths_are_kept(error):
    def build(width):
        if width == 256:
            raise error
        return mupkit.parametrize(mlp, width, 32)

    report = mupkit.coord_check(
        build, [32, 64, 128, 256], data=DATA, optimizer=mupkit.make_optimizer
    )
    assert report.verdict == "inconclusive"
    assert set(report.frame["width"]) == {32, 64, 128}


def test_callers_random_stream_is_untouched():
    state = torch.get_rng_state()
    check_patched(mlp, widths=[32, 64], data=DATA)
    assert torch.equal(state, torch.get_rng_state())


def test_growth_in_a_layer_without_weights_is_found():
    class Pool(nn.Module):
        def forward(self, x):
            return x + x.abs().sum(-1, keepdim=True) / 32

    report = check_patched(lambda w: mlp(w).insert(2, Pool()), data=DATA)
    assert report.findings[0].modules == ("2",)


def test_report_round_trips_and_keeps_names_as_text(tmp_path):
    def build(width):
        model = nn.Sequential()
        for name, layer in zip(
            ["=cmd", "$\\a$", "007", "NA", "'q", "b", "c"], mlp(width), strict=True
        ):
            model.add_module(name, layer)
        return model

    report = check_plain(build, widths=[32, 64], data=DATA)
    report.save(tmp_path)
    assert ",'=cmd," in (tmp_path / "coords.csv").read_text()
    loaded = Report.load(tmp_path)
    assert (loaded.findings, loaded.shares) == (report.findings, report.shares)
    pd.testing.assert_frame_equal(loaded.frame, report.frame)
    stored = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(MupkitError, match="newer"):
        Report.load(tmp_path)


def test_picture_marks_the_offending_curve():
    def marked(dials):
        collections = cases.check(MLP, dials).plot().axes[0].collections
        return sum(len(c.get_paths()) for c in collections if c.get_alpha() == 0.45)

    assert (marked(Dials(one_matrix_rate=0)), marked(Dials())) == (1, 0)


def test_check_never_imports_scaling():
    for path in [*(ROOT / "mupkit/check").rglob("*.py"), *(ROOT / "mupkit/trace").glob("*.py")]:
        imports = [
            n.module for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        assert not any(name.startswith("mupkit.scaling") for name in imports), path


def test_stale_graph_is_named_and_a_logged_one_is_not():
    cached = partial(NanoGPT, style="cached")
    for report in (check_plain(cached), mupkit.doctor(cached, 32, data=text_batches())):
        assert causes(report) == ["stale-graph"]
        assert "attn.cache" in report.findings[0].message
    assert check_patched(partial(NanoGPT, style="logged")).verdict == "pass"


@pytest.mark.parametrize(
    "build", [hf("llama"), hf("mixtral"), neox(norm="rmsnorm", init_method_std=1e-3)]
)
def test_doctor_raises_no_false_alarm(build):
    report = mupkit.doctor(build, 32, data=text_batches(2, 16))
    assert report.verdict == "pass", report


def test_doctor_finds_a_multiplier_that_backward_misses():
    report = mupkit.doctor(
        lambda w: MLP(w, Dials(hidden_from_backward=1.1)), 32, data=cases.batches(MLP)
    )
    assert (causes(report), report.findings[0].modules) == (["gradient"], ("first",))


def test_doctor_finds_softmax_before_cross_entropy():
    assert mupkit.doctor(mlp, 32, data=DATA).verdict == "pass"
    (finding,) = mupkit.doctor(lambda w: mlp(w).append(nn.Softmax(-1)), 32, data=DATA).findings
    assert (finding.cause, finding.modules) == ("not-learning", ("7",))
    assert f"guessing gives {math.log(5):.3f}" in finding.message


@pytest.mark.parametrize("sparse", [False, True])
def test_table_with_a_padding_row_is_no_fault(sparse):
    def build(width):
        table = nn.Embedding(256, width, padding_idx=ord(" "), sparse=sparse)
        return nn.Sequential(table, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 256))

    assert check_patched(build, "sgd", 0.05).verdict == "pass"
    assert "gradient" not in causes(check_plain(build, torch.optim.SGD, 0.05))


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
        check_plain(**{"build": mlp, "data": DATA} | given)


@pytest.mark.parametrize(("adjust", "found"), [("original", []), ("match_rms_adamw", ["2", "4"])])
def test_list_of_optimizers_is_checked_as_one(adjust, found):
    def both(model):
        hidden = [model[2].weight, model[4].weight]
        rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
        return torch.optim.Muon(hidden, 4e-3, adjust_lr_fn=adjust), torch.optim.AdamW(rest)

    build = partial(mupkit.parametrize, mlp, base_width=32)
    report = mupkit.coord_check(build, WIDTHS, data=DATA, optimizer=both, scheduler=cases.warm_up)
    assert report.verdict == ("fail" if found else "pass")
    assert [module for finding in report.findings for module in finding.modules] == found


@pytest.mark.parametrize("store", [cases.frozen_parameter, lambda x: torch.full((5,), x)])
def test_stored_multiplier_is_not_applied_twice(store):
    def build(width):
        model = mlp(width, bias=False)
        model.knob = store(32 / width)
        model.register_forward_hook(lambda model, _, logits: logits * model.knob)
        return model

    assert mupkit.plan_of(mupkit.parametrize(build, 128, 32)).multipliers == ()
    assert check_patched(build, data=DATA).verdict == "pass"


def test_trace_takes_a_few_rows_unless_the_loss_needs_them_all():
    rows = []

    def loss(model, batch, whole):
        rows.append(len(batch[0]))
        return nn.functional.cross_entropy(model(batch[0]), DATA[0][1] if whole else batch[1])

    cut, whole = (check_plain(mlp, data=DATA[:1], loss=partial(loss, whole=w)) for w in (0, 1))
    assert set(rows) == {6, 32}
    assert causes(cut) == causes(whole) != []
