import copy
import io
from functools import partial

import pytest
import torch

import mupkit
from mupkit import MupkitError, MupkitWarning, make_optimizer, param_groups, parametrize
from tests.helpers import causes, distance, every, seeded, train
from zoo.builtin import WIDTHS, neox, text_batches
from zoo.cases import Writes
from zoo.plain import mlp


def model(**options):
    return seeded(parametrize, neox(), 64, 16, **options)


def by_name(model, groups):
    return {
        n: g
        for n, p in model.named_parameters()
        for g in groups
        if any(p is q for q in g["params"])
    }


@pytest.mark.parametrize(
    ("kind", "name", "width_mult", "eps"),
    [
        ("adamw", "0.weight", 1, 1 / 4),
        ("adamw", "2.weight", 4, 1 / 4),
        ("adamw", "2.bias", 1, 1 / 4),
        ("adamw", "6.weight", 1, 1 / 4),
        ("adamw", "6.bias", 1, 1),
        ("sgd", "0.weight", 1 / 4, None),
        ("sgd", "2.weight", 1, None),
        ("sgd", "2.bias", 1 / 4, None),
        ("sgd", "6.weight", 1 / 4, None),
        ("sgd", "6.bias", 1, None),
    ],
)
def test_groups_follow_the_table(kind, name, width_mult, eps):
    net = parametrize(mlp, 128, 32, fold=False)
    group = by_name(net, param_groups(net, kind, lr=0.1, weight_decay=0.01))[name]
    assert group["width_mult"] == width_mult
    assert group["lr"] == pytest.approx(0.1 / width_mult)
    assert group["weight_decay"] == pytest.approx(0.01 * width_mult)
    assert group.get("eps") == (eps and pytest.approx(1e-8 * eps))


def test_options_for_decay_and_eps():
    net = parametrize(mlp, 128, 32)
    groups = param_groups(
        net, weight_decay=0.1, decay_exponent=0.5, scale_eps=False, no_decay=["bias"]
    )
    found = by_name(net, groups)
    assert (found["2.weight"]["weight_decay"], found["2.weight"]["eps"]) == (0.2, 1e-8)
    assert found["2.bias"]["weight_decay"] == 0


def test_own_groups_are_refined():
    net = parametrize(mlp, 128, 32)
    own = [
        {"params": net[:3].parameters(), "lr": 0.5, "tag": "early"},
        {"params": net[3:].parameters()},
    ]
    found = by_name(net, param_groups(net, lr=0.1, groups=own))
    assert [found[n]["lr"] for n in ("0.weight", "2.weight", "4.weight")] == [0.5, 0.125, 0.025]
    assert found["2.weight"]["tag"] == "early"
    with pytest.raises(MupkitError, match="leaves out"):
        param_groups(net, groups=[{"params": net[0].parameters()}])


def test_no_group_is_empty():
    net = parametrize(partial(mlp, bias=False), 128, 32)
    net[2].requires_grad_(False), net[4].requires_grad_(False)
    assert [len(group["params"]) for group in param_groups(net)] == [1, 1]


@pytest.mark.parametrize("kind", every(2, ["adamw", "sgd", "muon"]))
@pytest.mark.parametrize("divides", [False, True])
def test_any_scheduler_gives_the_same_steps(kind, divides):
    def flat(step, group):
        return 0.01 * (step + 1) / (group["width_mult"] if divides else 1)

    first, second = model(), model()
    optimizer = make_optimizer(first, kind, 0.01)
    train(
        first,
        optimizer,
        after_step=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t + 1).step,
    )
    optimizer = make_optimizer(second, kind, 0.01)
    train(second, optimizer, after_step=Writes(optimizer, flat).step)
    assert distance(first, second) < 1e-6


def test_flat_scheduler_does_break_bare_groups():
    right, bare, broken = model(), model(), model(guard=False)
    train(right, make_optimizer(right, "adamw", 0.01))
    train(bare, torch.optim.AdamW(param_groups(bare, "adamw", 0.01)))
    optimizer = torch.optim.AdamW(param_groups(broken, "adamw", 0.01))
    train(broken, optimizer, after_step=Writes(optimizer, lambda t, g: 0.01).step)
    assert distance(right, bare) == 0
    assert distance(right, broken) > 1e-2


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_optimizer_survives_copy_checkpoint_and_a_failed_step(kind):
    net = model()
    optimizer = make_optimizer(net, kind, 0.01)
    train(net, optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    assert {group["lr"] for group in optimizer.param_groups} == {0.01}
    copied, loaded = copy.deepcopy((net, optimizer)), copy.deepcopy(net)
    fresh = make_optimizer(loaded, kind, 0.01)
    fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    train(net, optimizer)
    assert distance(net, train(*copied)) == distance(net, train(loaded, fresh)) == 0


def test_l2_decay_warns():
    with pytest.warns(MupkitWarning, match="L2"):
        make_optimizer(model(), "adam", weight_decay=0.1)


@pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.RAdam, torch.optim.Adagrad])
@pytest.mark.parametrize("family", [None, "adam"])
def test_another_class_gets_adams_groups(kind, family):
    net = model()
    ours, adams = make_optimizer(net, kind, family=family), make_optimizer(net, "adamw")
    for group, like in zip(ours.param_groups, adams.param_groups, strict=True):
        assert (group["width_mult"], group["params"]) == (like["width_mult"], like["params"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adjust", "scaled", "expected"),
    [
        ("original", True, []),
        ("match_rms_adamw", True, []),
        ("match_rms_adamw", False, ["learning-rate"]),
    ],
)
def test_muon(adjust, scaled, expected):
    def optimizer(net):
        made = make_optimizer(net, "muon", 4e-3, adjust_lr_fn=adjust)
        for group in made.param_groups if not scaled else ():
            group["width_mult"] = 1.0
        return made

    report = mupkit.coord_check(
        lambda width: parametrize(neox(), width, 32, fold=scaled),
        WIDTHS,
        data=text_batches(),
        optimizer=optimizer,
        seeds=2,
    )
    assert (causes(report), report.verdict) == (expected, "fail" if expected else "pass"), report


def test_muon_takes_torchs_own_steps():
    ours, theirs = (seeded(parametrize, neox(), 32, 32) for _ in range(2))
    hidden = [p for p in theirs.layers.parameters() if p.ndim == 2]
    rest = [p for p in theirs.parameters() if all(p is not h for h in hidden)]
    adamw = torch.optim.AdamW(rest, 0.01, weight_decay=0.1)
    train(
        theirs, torch.optim.Muon(hidden, 0.01), after_step=lambda: (adamw.step(), adamw.zero_grad())
    )
    assert distance(train(ours, make_optimizer(ours, "muon", 0.01)), theirs) == 0
