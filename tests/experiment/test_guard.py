import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.optimizer import register_optimizer_step_post_hook

import mupkit
from tests.check.watch.helpers import hooks
from tests.helpers import distance, hf, seeded, train
from zoo import cases, script
from zoo.builtin import text_batches
from zoo.models import Dials, Transformer
from zoo.plain import NanoGPT, labelled, mlp

HIDDEN = r"The step of 2\.weight, 4\.weight departs from the plan"


@pytest.fixture(autouse=True)
def _leaves_no_hook():
    before = hooks()
    yield
    assert hooks() == before


def patched(**options):
    return mupkit.parametrize(mlp, 128, 32, **options)


def guarded(model, optimizer, scheduler=None, habits=(), batches=None):
    mupkit.guard(model)
    script.train(model, optimizer, scheduler, batches or labelled(64, 12), habits)


def from_groups(model, **options):
    return torch.optim.AdamW(mupkit.param_groups(model, "adamw", 2e-3, **options))


@pytest.mark.parametrize("habit", script.HABITS)
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_planned_run_goes_on_and_an_ordinary_optimizer_is_named(kind, habit):
    model, optimizer = patched(), {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[kind]
    guarded(model, optimizer(mupkit.param_groups(model, kind, 0.01)), habits=[habit])
    model = patched()
    with pytest.raises(mupkit.MupkitError, match=HIDDEN if kind == "adamw" else r"of 0\.weight"):
        guarded(model, optimizer(model.parameters(), 0.01), habits=[habit])


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2"])
def test_guard_changes_nothing_in_a_planned_run(family, kind):
    options = {"fold": kind != "sgd", "zero_readout": family == "llama", "embedding_mult": 3.0}
    models = [seeded(mupkit.parametrize, hf(family), 128, 32, **options) for _ in range(2)]
    mupkit.guard(models[0])
    for model in models:
        seeded(train, model, mupkit.make_optimizer(model, kind, 2e-3, weight_decay=0.1))
    assert distance(*models) == 0


def test_key_bias_that_only_decay_moves_raises_no_alarm():
    def build(width):
        model = Transformer(width, Dials(ignore_width=True))
        nn.init.normal_(model.mixer.b.bias)
        return model

    model = mupkit.parametrize(build, 128, 32)
    key_bias = model.mixer.b.bias
    mupkit.guard(model)
    train(model, mupkit.make_optimizer(model, eps=1e-5, weight_decay=0.1))
    assert key_bias.grad.abs().max() < 1e-8


FLAT = cases.writes(lambda step, group: 1e-3 * min(1, step / 100))


@pytest.mark.parametrize(
    "scheduler", [FLAT, cases.writes(lambda step, g: 1e-3 if step else g["lr"])]
)
def test_flattening_scheduler_is_caught_unless_the_optimizer_undoes_it(scheduler):
    model = patched()
    guarded(model, mupkit.make_optimizer(model), scheduler)
    model = patched()
    with pytest.raises(mupkit.MupkitError, match=f"{HIDDEN}.* 4 times .*scheduler"):
        guarded(model, from_groups(model), scheduler)


@pytest.mark.parametrize("make", [mupkit.make_optimizer, from_groups])
@pytest.mark.parametrize(
    "scheduler",
    [
        cases.warm_up,
        lambda optimizer: CosineAnnealingLR(optimizer, 10),
        cases.writes(lambda step, group: 1e-3 / group["width_mult"]),
    ],
)
def test_sound_scheduler_is_let_through(make, scheduler):
    model = patched()
    start = copy.deepcopy(model)
    guarded(model, make(model), scheduler)
    assert distance(model, start) > 0


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_compiled_step_is_guarded_and_the_guard_not_compiled():
    model = patched()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with pytest.raises(mupkit.MupkitError, match=HIDDEN):
        guarded(model, optimizer)


def test_rebuilt_optimizer_is_caught():
    model = patched()
    rebuilt = torch.optim.AdamW([dict(g) for g in mupkit.make_optimizer(model).param_groups])
    with pytest.raises(mupkit.MupkitError, match=HIDDEN):
        guarded(model, rebuilt)


@pytest.mark.parametrize("make", [mupkit.make_optimizer, from_groups])
def test_users_own_base_rates_are_part_of_the_plan(make):
    def optimizer(model):
        first, *rest = model.parameters()
        return make(model, groups=[{"params": [first], "lr": 0.05}, {"params": rest}])

    model = patched()
    guarded(model, optimizer(model))
    model = patched()
    changed = optimizer(model)
    changed.param_groups[0]["lr"] *= 2
    with pytest.raises(mupkit.MupkitError, match=r"step of 0\.weight departs"):
        guarded(model, changed)


def test_step_is_measured_and_not_read_off_the_groups():
    model = patched()
    guarded(model, mupkit.make_optimizer(model, torch.optim.Adafactor, 0.01))
    model = patched()
    groups = [
        {k: g[k] for k in ("params", "lr", "width_mult")}
        for g in mupkit.param_groups(model, lr=0.01)
    ]
    relative = torch.optim.Adafactor(groups)
    with pytest.raises(mupkit.MupkitError, match="scales its steps"):
        guarded(model, relative)

    class DividesInside(torch.optim.AdamW):
        def step(self):
            self.param_groups[0]["lr"] /= 4
            super().step()
            self.param_groups[0]["lr"] *= 4

    model = patched()
    hidden = [model[2].weight, model[4].weight]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    guarded(model, DividesInside([{"params": hidden}, {"params": rest}]))


def test_tensor_that_no_optimizer_holds_is_named():
    model = patched()
    groups = [g for g in mupkit.param_groups(model) if g["width_mult"] == 1]
    with pytest.raises(mupkit.MupkitError, match=r"No optimizer steps 2\.weight, 4\.weight"):
        guarded(model, torch.optim.AdamW(groups))


@pytest.mark.parametrize("make", [mupkit.make_optimizer, from_groups])
def test_second_init_is_named_before_any_update(make):
    model = mupkit.parametrize(NanoGPT, 128, 32)
    optimizer = make(model)
    nn.init.normal_(model.mlp[1].weight, std=0.5)
    start = copy.deepcopy(model)
    with pytest.raises(mupkit.MupkitError, match=r"The init of mlp\.1\.weight departs"):
        mupkit.guard(model)
        train(model, optimizer, text_batches())
    assert distance(model, start) == 0


@pytest.mark.parametrize("fold", [False, True])
def test_plan_that_was_applied_without_its_init_is_named(fold):
    plan = mupkit.plan_of(mupkit.parametrize(hf("llama"), 128, 32, fold=fold))
    model = mupkit.apply_plan(hf("llama")(128), plan)
    with pytest.raises(mupkit.MupkitError, match=r"The init of .*q_proj\.weight"):
        mupkit.guard(model)
        train(model, mupkit.make_optimizer(model))
    mupkit.rescale_init(model)
    mupkit.guard(model)
    train(model, mupkit.make_optimizer(model))


def test_resumed_run_is_held_to_its_rates_and_not_to_its_init():
    trained = patched()
    optimizer = mupkit.make_optimizer(trained, lr=0.05)
    train(trained, optimizer, labelled(64, 12) * 3)

    def resume(make):
        model = patched()
        model.load_state_dict(trained.state_dict())
        resumed = make(model)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        guarded(model, resumed)

    resume(mupkit.make_optimizer)
    resume(from_groups)

    def at_one_rate(model):
        made = from_groups(model)
        made.register_load_state_dict_post_hook(
            lambda loaded: [group.update(lr=0.05) for group in loaded.param_groups]
        )
        return made

    with pytest.raises(mupkit.MupkitError, match=HIDDEN):
        resume(at_one_rate)


def test_bf16_weights_and_another_models_optimizer_raise_no_alarm():
    model, other = patched().bfloat16(), mlp(64)
    mupkit.guard(model)
    train(other, torch.optim.AdamW(other.parameters()), labelled(64, 12))
    start = copy.deepcopy(model)
    train(
        model,
        mupkit.make_optimizer(model, lr=2e-4),
        [(x.bfloat16(), y) for x, y in labelled(64, 12)],
    )
    assert distance(model, start) > 0


def test_guard_that_sees_no_step_says_so():
    model = patched()
    trained = copy.deepcopy(model)
    mupkit.guard(model)
    with pytest.warns(mupkit.MupkitWarning, match="has checked nothing"):
        train(trained, mupkit.make_optimizer(trained), labelled(64, 12) * 4)
    train(model, mupkit.make_optimizer(model), labelled(64, 12))


def test_guard_is_gone_after_its_steps_even_before_someone_elses_hook():
    model, before, batches = patched(), hooks(), labelled(64, 12)
    optimizer = mupkit.make_optimizer(model)
    mupkit.guard(model, steps=2)
    train(model, optimizer, batches[:1])
    assert hooks() != before
    train(model, optimizer, batches[:1])
    assert hooks() == before
    mupkit.guard(model, steps=2)
    with register_optimizer_step_post_hook(lambda *_: None):
        train(model, optimizer, batches)


def test_plain_model_is_refused():
    with pytest.raises(mupkit.MupkitError, match="no muP plan"):
        mupkit.guard(mlp(32))
