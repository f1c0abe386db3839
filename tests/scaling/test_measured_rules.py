"""Rules that follow from what an optimizer class does, against measurements of their own."""

import copy
import math
import warnings
from functools import partial

import muon
import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers
from torch import nn

import mupkit
from mupkit import MupkitError, MupkitWarning, make_optimizer, parametrize
from mupkit.check.observe.optimizer_behaviour import probe_optimizer
from mupkit.engines.batches import default_loss
from tests.helpers import causes, distance, every, hf, seeded, train
from zoo.builtin import WIDTHS, text_batches
from zoo.optimizers import SHAPE_FACTORS, Dion, Muon
from zoo.plain import convnet, labelled, mlp

DATA = labelled(64, 12)
# By name: the class, its settings, and the power of m in a hidden matrix's width_mult.
CLASSES = {
    "Lion": (pytorch_optimizer.Lion, {"lr": 1e-3}, 1),
    "schedule-free": (schedulefree.AdamWScheduleFree, {"lr": 2e-3}, 1),
    "Adafactor": (torch.optim.Adafactor, {"lr": 1e-2}, 0.5),
    "HF Adafactor": (transformers.Adafactor, {"lr": 1e-2, "relative_step": False}, 0.5),
    "LAMB": (pytorch_optimizer.Lamb, {"lr": 1e-2}, 0.5),
    "SOAP": (pytorch_optimizer.SOAP, {"lr": 3e-3}, 0.5),
    "Dion": (Dion, {"lr": 1e-2, "rank_fraction": 0.25}, 0),
    "Muon": (muon.SingleDeviceMuon, {"lr": 1e-2, "adamw": {"lr": 2e-3}}, 0),
    "Muon with Adam": (muon.SingleDeviceMuonWithAuxAdam, {"lr": 1e-2}, 0),
    "Muon at Adam's RMS": (Muon, {"lr": 1e-2, "factor": SHAPE_FACTORS["rms"]}, 0.5),
}


def patched(width, build=mlp, **options):
    return parametrize(build, width, 32, **options)


def group_of(optimizer, parameter):
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


def made(name, model, *, too_high=False):
    kind, options, _ = CLASSES[name]
    with warnings.catch_warnings(action="ignore", category=MupkitWarning):  # LAMB's cap
        optimizer = make_optimizer(model, kind, **options)
    if too_high:
        group_of(optimizer, model[2].weight)["width_mult"] /= (len(model[2].weight) / 32) ** 0.5
    getattr(optimizer, "train", bool)()
    return optimizer


def output_growth(make):
    """The exponent in width of what four steps on a hidden matrix do to that layer's output."""
    changes = []
    for width in (32, 256):
        model = seeded(patched, width)
        inputs, before = model[:2](DATA[0][0]).detach(), model[2].weight.detach().clone()
        train(model, make(model), DATA)
        changes.append(float((inputs @ (model[2].weight.detach() - before).T).std()))
    return math.log(changes[1] / changes[0], 8)


@pytest.mark.parametrize("name", every(2, CLASSES))
def test_rule_keeps_a_hidden_layers_change_and_a_higher_one_does_not(name):
    model = patched(64)
    assert group_of(made(name, model), model[2].weight)["width_mult"] == pytest.approx(
        2 ** CLASSES[name][2]
    )
    assert abs(output_growth(partial(made, name))) < 0.25
    assert output_growth(partial(made, name, too_high=True)) > 0.25


@pytest.mark.parametrize("name", every(5, CLASSES))
def test_check_passes_the_rule_and_fails_a_higher_one(name):
    def check(**options):
        optimizer = partial(made, name, **options)
        return mupkit.coord_check(patched, WIDTHS, data=DATA, optimizer=optimizer, seeds=2)

    assert (report := check()).verdict == "pass", report
    assert causes(check(too_high=True)) == ["learning-rate"]


@pytest.mark.parametrize("width", [32, 48, 64, 128])
def test_soap_is_recognized_in_every_matrix(width):
    model = patched(width)
    found = probe_optimizer(dict(model.named_parameters()), partial(made, "SOAP", model))
    assert {found[f"{layer}.weight"].update_model for layer in (0, 2, 4, 6)} == {"soap"}


@pytest.mark.parametrize("factor", every(2, SHAPE_FACTORS))
def test_own_muon_gets_its_shape_factor_divided_out(factor):
    """The layer to 64 units is tall at the base and wide at the target, and is never allocated."""
    with torch.device("meta"):
        model = patched(8192, Bottleneck)
    optimizer = make_optimizer(model, Muon, 0.02, factor=SHAPE_FACTORS[factor])
    square, narrowing = (group_of(optimizer, model[i].weight)["width_mult"] for i in (1, 2))
    expected = {
        "none": (1, 16),
        "original": (1, 16 / 2**0.5),
        "spectral": (1, 1),
        "rms": (16, 16 * 128**0.5),
        "renormalized": (1, 16),
    }
    assert (square, narrowing) == pytest.approx(expected[factor], rel=0.03)
    assert not group_of(optimizer, model[0].weight)["use_muon"]


@pytest.mark.parametrize("inputs", [4, 256])
def test_muon_on_an_input_layer_moves_it_alike_with_few_inputs_and_many(inputs):
    def change(width, base_width=32):
        def build(width):
            return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 200))

        model, x = seeded(parametrize, build, width, base_width), torch.randn(512, inputs)
        groups, before = [{"params": model[0].weight}], model[0](x).detach()
        factor = SHAPE_FACTORS["spectral" if inputs > width else "none"]
        optimizer = make_optimizer(model, Muon, groups=groups, partial=True, factor=factor)
        train(model, optimizer, [(x, torch.randint(200, (512,)))])
        return (model[0](x) - before).std().item()

    assert change(128) == pytest.approx(change(32), rel=0.1)
    assert abs(change(128, base_width=128) / change(32) - 1) > 0.3


class Bottleneck(nn.ModuleList):
    def __init__(self, width):
        sizes = (12, width), (width, width), (width, 64), (64, width), (width, 5)
        super().__init__(nn.Linear(*size) for size in sizes)

    def forward(self, x):
        x = self[1](self[0](x))
        return self[4](x + self[3](self[2](x)))


@pytest.mark.parametrize("shaped_decay", [False, True])
def test_decay_takes_the_same_fraction_at_every_width(shaped_decay):
    def shrinkage(width):
        model, factor = patched(width), SHAPE_FACTORS["rms"]
        options = {"weight_decay": 0.1, "factor": factor, "shaped_decay": shaped_decay}
        optimizer, before = make_optimizer(model, Muon, 0.02, **options), model[2].weight.clone()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        return 1 - (model[2].weight.norm() / before.norm()).item()

    assert shrinkage(128) == pytest.approx(shrinkage(32), rel=1e-3)


@pytest.mark.parametrize("kind", ["muon", torch.optim.Muon, Muon])
def test_muon_and_adamw_have_rates_and_decay_of_their_own(kind):
    model = patched(128)
    adamw = {"lr": 1e-3, "weight_decay": 0.0}
    optimizer = make_optimizer(model, kind, 0.02, weight_decay=0.1, adamw=adamw)
    hidden, first = (group_of(optimizer, model[i].weight) for i in (2, 0))
    assert [(g["lr"], g["weight_decay"]) for g in (hidden, first)] == [(0.02, 0.1), (1e-3, 0)]
    before = model[0].weight.detach().clone()
    train(model, optimizer, DATA[:1])
    assert (model[0].weight - before).abs().max().item() == pytest.approx(1e-3, rel=1e-2)
    with pytest.raises(MupkitError, match="leaves none"):
        make_optimizer(model, "adamw", adamw=adamw)


def test_own_muon_beside_adamw_resumes_and_equals_two_optimizers():
    together, apart = (seeded(patched, 128) for _ in range(2))
    optimizer = make_optimizer(together, Muon, 0.02)
    train(together, optimizer, DATA[:2])
    resumed = make_optimizer(together, Muon, 0.02)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(together, resumed, DATA[2:])

    hidden = [apart[2].weight, apart[4].weight]
    rest = [{"params": [p for p in apart.parameters() if p not in set(hidden)]}]
    first = make_optimizer(apart, Muon, 0.02, groups=[{"params": hidden}], partial=True)
    second = make_optimizer(apart, "adamw", 0.02, weight_decay=0.0, groups=rest, partial=True)
    assert type(first) is Muon
    train(apart, first, DATA, after_step=lambda: (second.step(), second.zero_grad()))
    assert distance(together, apart) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "batches", "view"),
    [
        (convnet, labelled(16, 3, 8, 8), lambda tensor: tensor.flatten(1)[None]),
        (lambda width: hf("mixtral")(width, 1), text_batches(), lambda tensor: tensor),
    ],
    ids=["convolution", "experts"],
)
def test_muon_orthogonalizes_one_matrix_at_a_time(build, batches, view):
    model = patched(64, build)
    roles = mupkit.plan_of(model).tensors
    weight = next(
        p for n, p in model.named_parameters() if p.ndim > 2 and roles[n].role == "hidden"
    )
    before = weight.detach().clone()
    train(model, make_optimizer(model, "muon", 0.01, weight_decay=0.0), batches[:1])
    for step, gradient in zip(view(before - weight.detach()), view(weight.grad), strict=True):
        alone = nn.Parameter(torch.zeros_like(step))
        alone.grad = gradient
        torch.optim.Muon([alone], 0.01).step()
        assert (step + alone).norm() <= 0.1 * alone.norm()

    def check(**changes):
        def optimizer(net):
            made = make_optimizer(net, "muon", 4e-3, adjust_lr_fn="match_rms_adamw")
            for group in made.param_groups:
                group |= changes if group["params"][0].ndim > 2 else {}
            return made

        build_patched = partial(patched, build=build)
        return mupkit.coord_check(
            build_patched, WIDTHS[:3], data=batches, optimizer=optimizer, seeds=1
        )

    assert (report := check()).verdict == "pass", report
    assert causes(check(width_mult=1.0)) == ["learning-rate"]


def hooked(width):
    """For groups made by hand, which have no folded factors."""
    return patched(width, fold=False)


def beside_adamw(model, **options):
    hidden = [model[2].weight, model[4].weight]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    return [Muon(hidden, **options), torch.optim.AdamW(rest, 2e-3)]


@pytest.mark.parametrize(("growth", "expected"), [(0.5, []), (1, ["weight-decay"])])
def test_check_holds_muons_decay_to_its_own_lr_and_not_to_its_step(growth, expected):
    def optimizer(model):
        m = len(model[2].weight) / 32
        settings = {"lr": 0.01 / m**0.5, "weight_decay": 0.1 * m**growth}
        return beside_adamw(model, factor=SHAPE_FACTORS["rms"], **settings)

    report = mupkit.coord_check(hooked, WIDTHS, data=DATA, optimizer=optimizer, seeds=2)
    assert causes(report) == expected, report


def test_check_is_not_fooled_by_a_batch_of_low_rank():
    def check(exponent):
        def optimizer(model):
            lr = 0.01 * (len(model[2].weight) / 32) ** exponent
            return beside_adamw(model, lr=lr, factor=SHAPE_FACTORS["renormalized"])

        return mupkit.coord_check(hooked, WIDTHS, data=labelled(8, 12), optimizer=optimizer)

    assert check(0).verdict == "pass"
    assert causes(check(-0.5)) == ["learning-rate"]


@pytest.mark.parametrize(
    ("kind", "family", "width_mult"),
    [
        (torch.optim.Adafactor, "adam", 2),
        (torch.optim.RMSprop, "sgd", 4),
        (torch.optim.SGD, "adam", 1),
        (Muon, "adam", 1),
    ],
)
def test_contradicted_family_gets_a_warning_and_the_measured_rule(kind, family, width_mult):
    model = patched(128)
    with pytest.warns(MupkitWarning, match=f"family='{family}' is wrong for {kind.__name__}"):
        optimizer = make_optimizer(model, kind, family=family)
    assert group_of(optimizer, model[2].weight)["width_mult"] == width_mult


@pytest.mark.parametrize(
    ("kind", "lr", "why"),
    [
        (torch.optim.Adadelta, 1.0, "eps sets"),
        (pytorch_optimizer.Prodigy, 1.0, "its own learning rate"),
        (pytorch_optimizer.PAdam, 0.1, r"gradient\^0.5"),
        (pytorch_optimizer.Yogi, 0.01, "the gradient's size"),
        (torch.optim.LBFGS, 1.0, "closure"),
    ],
)
def test_optimizer_with_no_known_rule_is_refused(kind, lr, why):
    with pytest.raises(MupkitError, match=why):
        make_optimizer(patched(128), kind, lr)


def test_family_serves_a_class_that_cannot_be_tried():
    model = patched(128)
    with pytest.warns(MupkitWarning, match="on trust"):
        optimizer = make_optimizer(model, torch.optim.SparseAdam, family="adam")
    assert group_of(optimizer, model[2].weight)["width_mult"] == 4


def test_capped_lamb_is_measured_at_the_weights_norm_and_says_so():
    def step(width):
        model = seeded(patched, width)
        optimizer, before = make_optimizer(model, pytorch_optimizer.Lamb), model[2].weight.clone()
        train(model, optimizer, DATA[:1])
        return (model[2].weight - before).std().item() * width

    with pytest.warns(MupkitWarning, match="a floor and a cap"):
        assert step(1024) == pytest.approx(step(32), rel=0.05)


def test_step_that_is_grafted_onto_adams_gets_a_warning():
    with pytest.warns(MupkitWarning, match="grafting"):
        make_optimizer(patched(128), Muon, factor=lambda step: 1 / step.square().mean().sqrt())


def test_adafactors_cap_does_not_defeat_the_factor():
    def late_step(width):
        model = seeded(patched, width)
        optimizer = make_optimizer(model, torch.optim.Adafactor, 0.01)
        train(model, optimizer, DATA[:1])
        for state in optimizer.state.values():
            state["step"] += 10**6
        before = model[2].weight.clone()
        train(model, optimizer, DATA[:1])
        return (model[2].weight - before).std().item() * width

    assert late_step(512) == pytest.approx(late_step(32), rel=0.3)


def test_soap_falls_back_on_adams_rule_where_a_side_is_too_long_to_rotate():
    model = patched(1024)
    optimizer = make_optimizer(model, pytorch_optimizer.SOAP, max_precondition_dim=16)
    assert group_of(optimizer, model[2].weight)["width_mult"] == 32


def test_soap_behind_a_zero_init_gets_a_warning():
    with pytest.warns(MupkitWarning, match="zero_readout"):
        make_optimizer(patched(64, zero_readout=True), pytorch_optimizer.SOAP)


def test_probe_leaves_the_process_as_it_was_and_guard_accepts_its_rule():
    class Fresh(Muon):
        """No earlier probe has seen this class."""

    model = patched(128)
    mupkit.guard(model)
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        optimizer = make_optimizer(model, Fresh, factor=SHAPE_FACTORS["rms"])
        assert torch.equal(state, torch.get_rng_state())
        before = default_loss(model, DATA[0])
        train(model, optimizer, DATA)
    assert default_loss(model, DATA[0]) < before


@pytest.mark.parametrize("wait", [{}, {"start_preconditioning_step": 500}])
def test_preconditioner_that_starts_after_the_probe_is_seen(wait):
    """Shampoo is SGD until step 1,000, and keeps SGD's size of step only if it is grafted."""
    shampoo = partial(make_optimizer, patched(128), pytorch_optimizer.ScalableShampoo, **wait)
    with pytest.raises(MupkitError, match="or over time"):
        shampoo(graft_type=0)
    assert {group["width_mult"] for group in shampoo(graft_type=1).param_groups} == {0.25, 1, 4}
