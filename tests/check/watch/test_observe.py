"""`mupkit.observe` around loops as people write them."""

import copy
import gc
from itertools import cycle, islice

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mupkit
from mupkit.check.record_files import load_records
from tests.check.watch.helpers import hooks, judge_folder, observed
from tests.check.wired import Wired, groups
from tests.helpers import causes, distance, every, hf, seeded, train
from zoo import cases, deep, script
from zoo.builtin import text_batches
from zoo.models import MLP, Dials, Transformer, optimizer_for
from zoo.plain import labelled, mlp

# Finite differences need a model of their own.
FAULTS = {name: case for name, case in cases.FAULTS.items() if case.cause != "gradient"}
CORRECT = [name for name, case in cases.CORRECT.items() if not case.dials.mult_under_no_grad]


def quick_only(quick, cases):
    """`make test-all` runs the others too."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def zoo_loop(name, architecture, habits=script.USUAL):
    return lambda width: script.train(*script.set_up(name, architecture, width), habits, steps=5)


def architecture_of(case):
    return "Transformer" if case.attention else "MLP"


@pytest.mark.parametrize("name", every(6, FAULTS))
def test_fault_is_named_as_in_mupkits_own_loop(name, tmp_path):
    report = observed(tmp_path, zoo_loop(name, architecture_of(FAULTS[name])), (32, 128), seeds=1)
    assert cases.leads_rightly(report, FAULTS[name], None), report


@pytest.mark.parametrize("name", every(15, CORRECT))
def test_correct_model_passes(name, tmp_path):
    report = observed(tmp_path, zoo_loop(name, architecture_of(cases.CORRECT[name])))
    assert report.verdict == "pass", report


# The quick tests above have the usual habits.
@pytest.mark.parametrize(
    "habit", quick_only(["closure", "several optimizers", "careless evaluation"], script.HABITS)
)
@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
def test_no_habit_changes_a_verdict(habit, tmp_path):
    for name, found in (("table 8", []), ("no multiplier", ["multiplier"])):
        report = observed(tmp_path / name, zoo_loop(name, "Transformer", [habit]), (32, 256), 1)
        assert (causes(report), report.doubts) == (found, []), report


@pytest.mark.parametrize("name", every(3, ["table 8 under SGD", "table 8", "no multiplier"]))
def test_shares_are_those_of_the_unclipped_and_unscaled_gradients(name, tmp_path):
    report = observed(tmp_path, zoo_loop(name, "MLP"), seeds=1)
    own_loop = cases.check(MLP, (cases.CORRECT | FAULTS)[name].dials, seeds=1)
    ours, theirs = ({s.tensor: s.exponent for s in r.shares} for r in (report, own_loop))
    assert ours == pytest.approx(theirs, abs=0.01)
    first_steps = (
        r.frame.query("t == 1").set_index(["width", "module"]) for r in (report, own_loop)
    )
    assert next(first_steps)["l1"].to_dict() == pytest.approx(
        next(first_steps)["l1"].to_dict(), 1e-4
    )


def test_clipping_a_zero_readout_under_sgd_does_not_inflate_the_layers_behind_it(tmp_path):
    def run(width, limit):
        model = MLP(width, Dials(optimizer="sgd", zero=("readout",), lr=0.5))
        model.last.bias = None  # so that the gradient's norm falls with the width
        optimizer = optimizer_for(model)
        for x, y in cases.batches(MLP):
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()

    clipped, free = (
        observed(tmp_path / str(c), lambda w, c=c: run(w, c), seeds=1) for c in (0.05, 1e9)
    )
    assert clipped.verdict == "pass", clipped
    exponents = [share.exponent for share in free.shares]
    assert [share.exponent for share in clipped.shares] == pytest.approx(exponents, abs=0.1)


def test_clipping_that_follows_from_another_fault_is_no_second_finding(tmp_path):
    report = observed(tmp_path, zoo_loop("multiplier under no_grad, under SGD", "MLP"))
    assert causes(report) == ["multiplier"], report
    assert any(note.startswith("Clipping depends on the width") for note in report.notes)


@pytest.mark.parametrize("name", ["CompleteP", "opposite lrs in one block"])
def test_records_across_depths(name, tmp_path):
    for depth in deep.DEPTHS:
        with mupkit.observe(tmp_path, width=32, depth=depth):
            script.train(*script.set_up(name, "Listed", depth))
    report = judge_folder(tmp_path)
    assert report.settings["depths"] == deep.DEPTHS
    assert (causes(report), report.doubts) == ([] if name == "CompleteP" else ["learning-rate"], [])


def in_pieces(width, divide):
    """No module is the whole model, and the multiplier stands in the loop."""
    first, inner, head = nn.Linear(12, width), nn.Linear(width, width), nn.Linear(width, 5, False)
    nn.init.normal_(head.weight, std=0.2)
    optimizers = [
        torch.optim.AdamW([*first.parameters(), inner.bias, head.weight], 2e-3),
        torch.optim.AdamW([inner.weight], 2e-3 * 32 / width),
    ]
    for x, y in labelled(64, 12):
        hidden = F.dropout(inner(first(x).relu()).relu() / (width / 32 if divide else 1), 0.1)
        logits = head(hidden)
        assert logits.detach().argmax(1).shape == y.shape
        nn.CrossEntropyLoss()(logits, y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_model_in_pieces_with_its_multiplier_in_the_loop(tmp_path):
    assert observed(tmp_path / "right", lambda w: in_pieces(w, True), seeds=1).verdict == "pass"
    (finding,) = observed(tmp_path / "wrong", lambda w: in_pieces(w, False), (32, 256), 1).findings
    assert (finding.cause, finding.modules) == ("multiplier", ("Linear_3",))


def test_second_model_is_not_passed_unseen(tmp_path):
    def run(width):
        models = [MLP(width, Dials()), MLP(width, Dials(one_matrix_rate=0))]
        pairs = [(model, optimizer_for(model)) for model in models]
        for batch in cases.batches(MLP):
            for model, optimizer in pairs:
                train(model, optimizer, [batch])

    report = observed(tmp_path, run, (32, 256), 1)
    assert report.verdict == "inconclusive"
    assert "also trains 4 matrices" in str(report)


def gan(width, critic_steps, real_first):
    maker, critic = Wired(width), Wired(width)
    maker.exit = nn.Linear(width, 12, bias=False)
    nn.init.normal_(maker.exit.weight, std=0.2)
    of_maker, of_critic = (torch.optim.AdamW(groups(net)) for net in (maker, critic))
    for x, _ in labelled(64, 12):
        for _ in range(critic_steps):
            of_critic.zero_grad()
            loss = F.softplus(-critic(x)).mean()
            if real_first:
                loss.backward()
                loss = 0.0
            (loss + F.softplus(critic(maker(torch.randn_like(x)))).mean()).backward()
            of_critic.step()
        of_maker.zero_grad()
        F.softplus(-critic(maker(torch.randn_like(x)))).mean().backward()
        of_maker.step()


@pytest.mark.parametrize(
    ("critic_steps", "real_first", "doubt"),
    [(1, False, "take turns"), (5, False, "No update of"), (5, True, "also trains 4 matrices")],
)
def test_models_that_take_turns_neither_pass_nor_fail(critic_steps, real_first, doubt, tmp_path):
    report = observed(tmp_path, lambda width: gan(width, critic_steps, real_first), (32, 128), 1)
    assert report.verdict == "inconclusive", report
    assert doubt in report.doubts[0]


def test_optimizer_that_is_replaced_or_dropped_is_no_second_model(tmp_path):
    def run(width):
        model = MLP(width, Dials())
        cycle = [optimizer_for(MLP(width, Dials()))]
        cycle.append(cycle)
        del cycle
        unused = torch.optim.SGD(model.parameters())
        train(model, optimizer_for(model), cases.batches(MLP))
        assert not unused.state

    assert observed(tmp_path, run, (32, 128), 1).verdict == "pass"


class Distillation(nn.Module):
    def __init__(self, student):
        super().__init__()
        self.student, self.teacher, self.ema = student, mlp(student.width), copy.deepcopy(student)

    def forward(self, x, y):
        with torch.no_grad():
            target = self.teacher(x[:, :12]).softmax(-1)
        logits = self.student(x)
        return F.cross_entropy(logits, y) + 0.1 * F.cross_entropy(logits[:, :5], target)


@pytest.mark.parametrize(
    ("dials", "found"), every(2, [(Dials(one_matrix_rate=0), ["probe"]), (Dials(), [])])
)
def test_teacher_and_ema_inside_the_root_are_not_judged(dials, found, tmp_path):
    def run(width):
        model = Distillation(MLP(width, dials))
        optimizer = optimizer_for(model.student)
        for x, y in cases.batches(MLP):
            model(x, y).backward()
            optimizer.step()
            optimizer.zero_grad()

    report = observed(tmp_path, run)
    assert [m for f in report.findings for m in f.modules] == [f"student.{name}" for name in found]
    assert report.doubts == []
    assert not report.frame["module"].str.contains("teacher|ema").any()


@pytest.mark.parametrize(
    "way", every(4, ["reentrant", "forward", "checkpoint", "flops first", "fused"])
)
def test_other_ways_to_run_the_model(way, tmp_path):
    def run(width, dials):
        model = Transformer(width, dials)
        optimizer = optimizer_for(model)
        if way in ("reentrant", "checkpoint"):
            mix = model.mixer.forward
            model.mixer.forward = lambda x: checkpoint(mix, x, use_reentrant=way == "reentrant")
        if way == "flops first":
            with FlopCounterMode(display=False):
                script.cross_entropy(model, *text_batches()[0]).backward()
            model.zero_grad()
        for group in optimizer.param_groups:
            group["fused"] = way == "fused"
        optimizer._step_supports_amp_scaling = way == "fused"
        scaler = torch.GradScaler("cpu", backoff_factor=1 / width, enabled=way == "fused")
        for step, (x, y) in enumerate(islice(cycle(text_batches()), 8)):
            loss = script.cross_entropy(model.forward if way == "forward" else model, x, y)
            scaler.scale(loss).backward()
            if way == "fused" and step < 2:
                model.probe.weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    for dials, found in ((Dials(), []), (Dials(attention="1/sqrt(d)"), ["attention-scale"])):
        report = observed(
            tmp_path / dials.attention[2:], lambda w, d=dials: run(w, d), (32, 256), 1
        )
        assert (causes(report), report.doubts) == (found, []), report
        assert set(report.frame.query("kind == 'attention logits'")["t"]) == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("kind", "fold"), every(3, [("sgd", True), ("adamw", False), ("muon", False)])
)
def test_model_that_is_patched_inside_the_block(kind, fold, tmp_path):
    def run(width, patched):
        build = hf("llama", attention_dropout=0.1)
        model = mupkit.parametrize(build, width, 32 if patched else width, fold=fold)
        train(model, mupkit.make_optimizer(model, kind, 0.05 if kind == "sgd" else 2e-3))

    report = observed(tmp_path / "mup", lambda w: run(w, True), (32, 64, 128), 1)
    assert report.verdict == "pass", report
    assert observed(tmp_path / "sp", lambda w: run(w, False), (32, 128), 1).verdict == "fail"


def test_pass_says_what_was_not_examined(tmp_path):
    by_hand = observed(
        tmp_path / "a", zoo_loop("table 8", "MLP", ["warm-up by hand"]), (32, 256), 1
    )
    assert by_hand.verdict == "pass"
    assert (
        "Not examined: the learning-rate schedule after step 4, which no scheduler object could "
        "predict; whether the learning rate is large enough; the backward pass; scaling with "
        "depth; training after step 4."
    ) in by_hand.notes
    audited = observed(tmp_path / "b", zoo_loop("scheduler that divides", "MLP"), (32, 256), 1)
    assert audited.notes[-1].startswith("Not examined: the backward pass; scaling with depth")


def test_scheduler_that_the_loop_overrules_is_not_audited(tmp_path):
    def run(width):
        model, optimizer, _, batches = script.set_up("table 8", "MLP", width)
        unused = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100, eta_min=1e-3)
        script.train(model, optimizer, None, batches, ["warm-up by hand"])
        assert unused.last_epoch == 0

    report = observed(tmp_path, run, seeds=1)
    assert report.verdict == "pass", report
    assert "could predict" in str(report)


@pytest.mark.parametrize("name", ["dropout", "scheduler that divides", "table 8 under SGD"])
def test_training_and_the_process_are_left_as_they_were(name, tmp_path):
    before = hooks()
    plain, watched = (seeded(script.set_up, name, "Transformer", 64) for _ in range(2))
    seeded(script.train, *plain, script.USUAL)
    with mupkit.observe(tmp_path, width=64):
        seeded(script.train, *watched, script.USUAL)
        assert hooks() == before  # as soon as the record is written
    assert distance(plain[0], watched[0]) < 1e-6


class RefusesStandIns(torch.optim.AdamW):
    def step(self):
        assert any(64 in p.shape for p in self.param_groups[0]["params"])
        super().step()


def test_optimizer_that_cannot_be_probed_still_has_its_first_step_seen(tmp_path):
    for kind in (torch.optim.AdamW, RefusesStandIns):
        model = seeded(mlp, 64)
        with mupkit.observe(tmp_path / kind.__name__, width=64):
            train(model, kind(model.parameters()), seeded(labelled, 64, 12))
    (plain,), (refusing,) = (load_records(tmp_path / k) for k in ("AdamW", "RefusesStandIns"))
    assert "A copy of RefusesStandIns could not take a step" in refusing.probe_error
    assert refusing.losses == pytest.approx(plain.losses)
    assert refusing.updates["0.weight"].lr == pytest.approx(1e-3, rel=0.01)


def test_record_holds_statistics_only(tmp_path):
    sizes = []
    for width in (32, 512):
        with mupkit.observe(tmp_path, width=width, seed=7):
            zoo_loop("table 8", "MLP")(width)
        sizes.append((tmp_path / f"width-{width}-seed-7.json").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0] < 16_000


def test_short_loop_gives_a_record_and_a_resumed_one_no_verdict(tmp_path):
    for width in (32, 256):
        model, optimizer, _, batches = script.set_up("table 8", "MLP", width)
        for folder in ("first", "again"):
            with mupkit.observe(tmp_path / folder, width=width):
                train(model, optimizer, batches[:2])
    assert "The loop ended, after step 2." in judge_folder(tmp_path / "first").notes
    assert "The optimizer had stepped before" in judge_folder(tmp_path / "again").doubts[-1]


def test_rerun_warns_and_replaces_only_a_record(tmp_path):
    def run(seed):
        with mupkit.observe(tmp_path, width=32, seed=seed):
            zoo_loop("table 8", "MLP")(32)

    run(0)
    with pytest.warns(mupkit.MupkitWarning, match="is replaced"):
        run(0)
    (tmp_path / "width-32-seed-1.json").write_text('{"mine": 1}')
    with pytest.raises(mupkit.MupkitError, match="is not mupkit's"):
        run(1)
    assert len(load_records(tmp_path)) == 1


@pytest.mark.parametrize(("scaled", "found"), [(True, []), (False, ["learning-rate"])])
def test_loop_that_freezes_the_garbage_collector(scaled, found, tmp_path, gc_freeze):
    def run(width):
        model = mupkit.parametrize(mlp, width, 32)
        groups = mupkit.param_groups(model, lr=1e-2) if scaled else model.parameters()
        optimizer = torch.optim.AdamW(groups, lr=1e-2, weight_decay=0.0)
        gc_freeze()
        train(model, optimizer, labelled(32, 12))
        assert not any(item is optimizer for item in gc.get_objects())

    assert causes(observed(tmp_path, run, (32, 128), seeds=1)) == found


def hidden_passes(model, optimizer, x):
    """After its first pass, the loop goes on as a CUDA graph does, where no hook runs."""
    if model[0].weight.grad is None:
        model(x).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (hidden_passes, "no training pass in sight"),
        (lambda model, optimizer, x: optimizer.step(), "No backward pass starts from"),
        (lambda model, optimizer, x: model(x), "No weight was updated"),
        (lambda model, optimizer, x: model(x).sum().backward(), "No weight was updated"),
        (lambda *_: torch.cuda.CUDAGraph.capture_begin(None), "cannot see into a CUDA graph"),
    ],
)
def test_loop_that_cannot_be_watched_is_an_error(step, message, tmp_path):
    model, before = mlp(16), hooks()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(mupkit.MupkitError, match=message), mupkit.observe(tmp_path, width=16):
        for x in torch.randn(20, 4, 12):
            step(model, optimizer, x)
    assert (hooks(), list(tmp_path.iterdir())) == (before, [])
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_loops_own_error_comes_through_and_leaves_no_hook(tmp_path):
    before = hooks()
    with pytest.raises(RuntimeError, match="shapes"), mupkit.observe(tmp_path, width=16):
        mlp(16)(torch.randn(4, 7))
    assert hooks() == before


@pytest.mark.parametrize("wrong", [{"width": 0}, {"width": "8"}, {"seed": 0.5}, {"steps": 0}])
def test_wrong_argument_is_named(wrong, tmp_path):
    with (
        pytest.raises(mupkit.MupkitError, match=next(iter(wrong))),
        mupkit.observe(tmp_path, **{"width": 8} | wrong),
    ):
        pass


@pytest.mark.parametrize(
    ("optimizer", "verdict"), every(2, [("adamw", "inconclusive"), ("sgd", "fail")])
)
def test_multiplier_that_the_backward_pass_misses_never_passes_unexamined(
    optimizer, verdict, tmp_path
):
    dials = Dials(mult={"readout": 0}, optimizer=optimizer, lr=2e-3)

    def run(width, tracked):
        model = MLP(width, dials)
        model.last.bias = None
        optimizer = optimizer_for(model)
        for x, y in cases.batches(MLP):
            logits = model(x)
            with torch.set_grad_enabled(tracked):
                logits.mul_(32 / width)
            F.cross_entropy(logits, y).backward()
            optimizer.step()
            optimizer.zero_grad()

    reports = (
        observed(tmp_path / str(t), lambda w, t=t: run(w, t), seeds=1) for t in (True, False)
    )
    assert [report.verdict for report in reports] == ["pass", verdict]


def test_warm_up_that_is_lost_in_rounding_is_inconclusive_and_no_fault(tmp_path):
    def run(width):
        model = MLP(width, Dials(lr=1e-7)).bfloat16()
        batches = [(x.bfloat16(), y) for x, y in cases.batches(MLP)]
        script.train(model, optimizer_for(model), None, batches, ["warm-up by hand"])

    report = observed(tmp_path, run, (32, 256), 1)
    assert report.verdict == "inconclusive", report
