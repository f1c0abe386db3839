"""With no call, a run that is not the plan's is stopped, and a sound one is verified."""

import copy
import gc
import logging
import pickle

import peft
import pytest
import pytorch_optimizer
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.optimizer import register_optimizer_step_post_hook

import mupkit
from mupkit import MupkitError, make_optimizer, param_groups
from mupkit.engines.batches import default_loss
from tests.check.watch.helpers import hooks
from tests.helpers import distance, every, hf, one_each, seeded, train
from zoo import cases, script
from zoo.builtin import neox, text_batches
from zoo.plain import NanoGPT, labelled, mlp

DATA = labelled(64, 12)
HIDDEN = r"The step of 2\.weight, 4\.weight, 6\.weight departs from the plan"
both_forms = pytest.mark.parametrize("fold", [False, True])


@pytest.fixture(autouse=True)
def _leaves_no_hook():
    if any(hooks()[0]):
        gc.collect()  # an earlier test's model may still be waiting in a cycle
    before = hooks()
    yield
    if hooks() != before:
        gc.collect()
    assert hooks() == before


@pytest.fixture
def log(caplog):
    """The levels and the texts of what the guards have logged."""
    caplog.set_level(logging.INFO, "mupkit")
    return lambda: [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "mupkit"]


@pytest.fixture
def verified(log):
    """For a test with one sound run, which the guard must have measured in full."""
    return lambda: [level for level, _ in log()] == ["INFO"]


def patched(**options):
    return mupkit.parametrize(mlp, 128, 32, **options)


def run(model, optimizer, scheduler=None, habits=()):
    script.train(model, optimizer, scheduler, DATA, habits)


def from_groups(model, **options):
    return torch.optim.AdamW(param_groups(model, "adamw", 2e-3, **options))


def stock(model):
    return torch.optim.AdamW(model.parameters(), 2e-3)


def by_hand(model, kind=torch.optim.AdamW, **options):
    """The right rates, in groups that have none of mupkit's keys."""
    groups = param_groups(model, "adamw", 2e-3)
    return kind([{key: group[key] for key in ("params", "lr")} for group in groups], **options)


@pytest.mark.parametrize("habit", every(3, script.HABITS))
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_planned_run_goes_on_and_an_ordinary_optimizer_is_named(kind, habit, verified):
    optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[kind]
    model = patched(fold=(kind, habit) != ("sgd", "clipping"))
    run(model, optimizer(param_groups(model, kind, 0.01)), habits=[habit])
    assert verified()
    model = patched()
    with pytest.raises(MupkitError, match=HIDDEN if kind == "adamw" else r"of 0\.weight"):
        run(model, optimizer(model.parameters(), 0.01), habits=[habit])


@pytest.mark.parametrize("habit", every(2, [h for h in script.HABITS if h != "several optimizers"]))
def test_scaled_step_is_verified_under_any_habit(habit, verified):
    run(model := patched(), make_optimizer(model, weight_decay=0.1), habits=[habit])
    assert verified()


@pytest.mark.parametrize(
    ("family", "kind"),
    every(
        3, one_each((f, k) for f in ("llama", "gemma", "mixtral") for k in ("muon", "adamw", "sgd"))
    ),
)
def test_guard_changes_nothing_in_a_planned_run(family, kind, verified):
    options = {"zero_readout": family == "llama", "zero_query": True, "embedding_mult": 3.0}
    models = [seeded(mupkit.parametrize, hf(family), 128, 32, guard=g, **options) for g in (1, 0)]
    for model in models:
        seeded(train, model, make_optimizer(model, kind, 2e-3, weight_decay=0.1))
    assert (distance(*models), verified()) == (0, True)


@both_forms
def test_stock_optimizer_is_stopped_by_its_first_step(fold):
    original = patched(fold=fold)
    for model in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), original):
        with pytest.raises(MupkitError, match=r"2\.weight.* 4 times .*make_optimizer"):
            train(model, stock(model), DATA[:1])


def test_stock_optimizer_is_stopped_after_every_tensor_was_replaced():
    model = patched()
    model.load_state_dict(patched().state_dict(), assign=True)
    with pytest.raises(MupkitError, match=HIDDEN):
        train(model, stock(model), DATA[:1])


def test_stock_optimizer_is_let_be_at_the_base_width_or_on_request():
    for model in (mupkit.parametrize(mlp, 32, 32), patched(guard=False)):
        start = copy.deepcopy(model.state_dict())
        assert distance(train(model, stock(model), DATA), start) > 0


def test_groups_of_the_hooked_form_are_named_in_a_folded_model():
    def hidden_only(model):
        hidden = [model[2].weight, model[4].weight]
        rest = [p for p in model.parameters() if p not in set(hidden)]
        return torch.optim.AdamW([{"params": hidden, "lr": 2.5e-4}, {"params": rest}], 1e-3)

    run(model := patched(fold=False), hidden_only(model))
    with pytest.raises(MupkitError, match=r"The step of 6\.weight departs"):
        run(model := patched(), hidden_only(model))


FLAT = cases.writes(lambda step, group: 1e-3 * min(1, step / 100))
LATER = cases.writes(lambda step, group: 1e-3 if step else group["lr"])


@pytest.mark.parametrize("scheduler", [FLAT, LATER])
def test_flattening_scheduler_is_caught_unless_the_optimizer_undoes_it(scheduler, verified):
    run(model := patched(), make_optimizer(model), scheduler)
    assert verified()
    with pytest.raises(MupkitError, match=f"{HIDDEN}.* 4 times .*scheduler"):
        run(model := patched(), from_groups(model), scheduler)


def test_factor_that_is_applied_twice_is_named():
    twice = cases.writes(lambda step, group: 1e-3 / group["width_mult"] ** 2)
    with pytest.raises(MupkitError, match=f"{HIDDEN}.* 0.25 times"):
        run(model := patched(), from_groups(model), twice)


@pytest.mark.parametrize("make", [make_optimizer, from_groups])
@pytest.mark.parametrize(
    "scheduler",
    [
        cases.warm_up,
        lambda optimizer: CosineAnnealingLR(optimizer, 10),
        cases.writes(lambda step, group: 1e-3 / group["width_mult"]),
    ],
)
def test_sound_scheduler_is_let_through(make, scheduler, verified):
    run(model := patched(), make(model), scheduler)
    assert verified()


@pytest.mark.parametrize("key", ["lr_scale", "lr_mult"])
@pytest.mark.parametrize("scales", [(0.36, 0.6, 0.8, 1), (0.25, 1, 1, 4), (1, 4, 4, 4)])
def test_trainers_own_scales_are_part_of_the_plan(key, scales, log):
    def groups(model):
        return [{"params": m.parameters(), key: s} for m, s in zip(model[::2], scales, strict=True)]

    one_value = cases.writes(lambda step, group: 1e-3 * group[key])
    divided = cases.writes(lambda step, group: 1e-3 * group[key] / group["width_mult"])
    run(model := patched(), make_optimizer(model, groups=groups(model)), one_value)
    run(model := patched(), from_groups(model, groups=groups(model)), divided)
    assert [level for level, _ in log()] == ["INFO", "INFO"]
    with pytest.raises(MupkitError, match="departs"):
        run(model := patched(), torch.optim.AdamW(groups(model)), one_value)


def test_rate_that_fits_no_fault_is_logged_once(log):
    optimizer = by_hand(model := patched())
    optimizer.param_groups[1]["lr"] *= 1.7
    run(model, optimizer)
    ((level, text),) = log()
    assert (level, "could not verify the step of 2.weight, 4.weight" in text) == ("WARNING", True)


class Container(torch.optim.Optimizer):
    def __init__(self, model, *parts):
        super().__init__(model.parameters(), {})
        self.parts = parts

    def step(self, closure=None):
        for part in self.parts:
            part.step()


def test_container_is_seen_through(verified):
    train(model := patched(), Container(model, make_optimizer(model)), DATA)
    assert verified()
    with pytest.raises(MupkitError, match=HIDDEN):
        train(model := patched(), Container(model, stock(model)), DATA[:1])


def test_rebuilt_optimizer_is_caught():
    groups = make_optimizer(model := patched()).param_groups
    with pytest.raises(MupkitError, match=f"{HIDDEN}.*built the optimizer again"):
        train(model, torch.optim.AdamW([dict(group) for group in groups]), DATA[:1])


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_compiled_step_is_guarded_and_the_guard_not_compiled():
    optimizer = stock(model := patched())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with pytest.raises(MupkitError, match=HIDDEN):
        run(model, optimizer)


class NeedsTheLoss(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None, *, loss):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad.sign(), alpha=group["lr"])


@pytest.mark.filterwarnings("ignore:family")
def test_class_that_cannot_be_probed_is_judged_by_its_steps(verified):
    def step(model, optimizer):
        default_loss(model, DATA[0]).backward()
        optimizer.step(loss=0.0)

    step(model := patched(), make_optimizer(model, NeedsTheLoss, family="adam"))
    assert verified()
    with pytest.raises(MupkitError, match=HIDDEN):
        step(model := patched(), NeedsTheLoss(model.parameters()))


OTHERS = [
    torch.optim.RAdam, torch.optim.NAdam, torch.optim.RMSprop, torch.optim.Adagrad,
    torch.optim.Adafactor, pytorch_optimizer.Lion, pytorch_optimizer.Lamb, pytorch_optimizer.SOAP,
]  # fmt: skip


@pytest.mark.parametrize("kind", every(3, OTHERS))
def test_other_classes_raise_no_alarm(kind, log):
    run(model := patched(), make_optimizer(model, kind))
    run(model := patched(), kind(param_groups(model, kind)))
    run(model := patched(), by_hand(model, kind))
    assert [level for level, _ in log()][:2] == ["INFO", "INFO"]
    assert len(log()) == 3


def test_step_is_measured_and_not_read_off_the_groups():
    class DividingAdam(torch.optim.AdamW):
        def step(self):
            self.param_groups[0]["lr"] /= 4
            super().step()
            self.param_groups[0]["lr"] *= 4

    class OneRateAdam(torch.optim.AdamW):
        def step(self):
            groups = [group | {"lr": 1e-3} for group in self.param_groups]
            self.param_groups, groups = groups, self.param_groups
            torch.optim.AdamW.step.__wrapped__(self)
            self.param_groups = groups

    model = patched()
    scaled = [model[i].weight for i in (2, 4, 6)]
    rest = [p for p in model.parameters() if p not in set(scaled)]
    run(model, DividingAdam([{"params": scaled}, {"params": rest}]))
    with pytest.raises(MupkitError, match=r"step of 2\.weight.* 4 times"):
        run(model := patched(), by_hand(model, OneRateAdam))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_master_weights_are_judged_by_how_the_model_moves(dtype, log):
    def with_masters(model, groups):
        masters = {p: p.detach().float().clone() for p in model.parameters()}
        groups = [group | {"params": [masters[p] for p in group["params"]]} for group in groups]
        optimizer = torch.optim.AdamW(groups, 2e-3)
        for x, y in DATA:
            default_loss(model, (x.to(dtype), y)).backward()
            for parameter, master in masters.items():
                master.grad, parameter.grad = parameter.grad.float(), None
            optimizer.step()
            for parameter, master in masters.items():
                parameter.data.copy_(master)

    with_masters(model := patched().to(dtype), param_groups(model, lr=2e-3))
    assert len(log()) == 1
    with pytest.raises(MupkitError, match=HIDDEN):
        with_masters(model := patched().to(dtype), [{"params": list(model.parameters())}])


def test_steps_inside_the_backward_pass_are_seen(verified):
    def fused(model, lr_of):
        for name, parameter in model.named_parameters():
            own = torch.optim.AdamW([parameter], lr_of(name))
            parameter.register_post_accumulate_grad_hook(
                lambda _, o=own: (o.step(), o.zero_grad())[1]
            )
        for batch in DATA:
            default_loss(model, batch).backward()

    fused(model := patched(), lambda name: 1e-3 * mupkit.plan_of(model).factor(name, "adamw"))
    assert verified()
    with pytest.raises(MupkitError, match=HIDDEN):
        fused(patched(), lambda name: 1e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_loss_scaling_skips_do_not_count(fused, verified):
    def scaled(model, optimizer):
        scaler = torch.GradScaler("cpu")
        for index, batch in enumerate(DATA * 3):
            optimizer.zero_grad()
            scaler.scale(default_loss(model, batch) * (1 if index > 4 else torch.inf)).backward()
            scaler.step(optimizer)
            scaler.update()

    scaled(model := patched(), by_hand(model, fused=fused))
    assert verified()
    with pytest.raises(MupkitError, match="in update 1"):
        scaled(model := patched(), torch.optim.AdamW(model.parameters(), fused=fused))


@pytest.mark.parametrize("make", [make_optimizer, from_groups, by_hand])
def test_bf16_weights_and_another_models_optimizer_raise_no_alarm(make, verified):
    model, other = patched().bfloat16(), mlp(64)
    batches = [(x.bfloat16(), y) for x, y in DATA]
    train(model, make(model), batches, lambda: train(other, stock(other), DATA[:1]))
    assert verified()
    with pytest.raises(MupkitError, match=HIDDEN):
        train(model := patched().bfloat16(), stock(model), batches)


@pytest.mark.parametrize("make", [make_optimizer, from_groups])
def test_second_init_is_named_before_any_update(make):
    model = mupkit.parametrize(NanoGPT, 128, 32)
    optimizer = make(model)
    nn.init.normal_(model.mlp[1].weight, std=0.5)
    start = copy.deepcopy(model)
    with pytest.raises(MupkitError, match=r"The init of mlp\.1\.weight departs.*init="):
        train(model, optimizer)
    assert distance(model, start) == 0


def test_init_that_draws_the_gains_too_is_not_taken_for_training():
    model = mupkit.parametrize(neox(), 128, 32)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    with pytest.raises(MupkitError, match="The init of"):
        train(model, make_optimizer(model))


@both_forms
def test_plan_that_was_applied_without_its_init_is_named(fold, verified):
    plan = mupkit.plan_of(mupkit.parametrize(hf("llama"), 128, 32, fold=fold))
    forgotten, model = (mupkit.apply_plan(hf("llama")(128), plan) for _ in range(2))
    with pytest.raises(MupkitError, match=r"The init of .*q_proj\.weight.*rescale_init"):
        train(forgotten, make_optimizer(forgotten))
    mupkit.rescale_init(model)
    train(model, make_optimizer(model))
    assert verified()


@both_forms
def test_tie_after_the_patch_is_named(fold):
    model = mupkit.parametrize(neox(), 128, 32, fold=fold)
    optimizer = make_optimizer(model)
    model.embed_out.weight = model.embed_in.weight
    with pytest.raises(MupkitError, match=r"embed_out\.weight was tied to embed_in\.weight"):
        train(model, optimizer)


def test_tie_that_was_lost_is_named():
    model = mupkit.parametrize(neox(no_weight_tying=False), 128, 32)
    model.embed_out.weight = nn.Parameter(model.embed_in.weight.detach().clone())
    with pytest.raises(MupkitError, match=r"embed_out\.weight .*lost a tie"):
        train(model, stock(model))


def test_replaced_layer_is_named():
    model = patched()
    model[6] = nn.Linear(128, 5)
    with pytest.raises(MupkitError, match=r"init of 6\.weight .*replaced"):
        train(model, make_optimizer(model), DATA)
    optimizer = make_optimizer(model := patched())
    model[2] = copy.deepcopy(model[2])
    with pytest.raises(MupkitError, match=r"holds a former 2\.weight, 2\.bias"):
        train(model, optimizer, DATA[:1])


def test_new_rows_of_a_folded_readout_must_be_like_the_old(verified):
    def grown(mean_resizing):
        model = mupkit.parametrize(hf("llama"), 128, 32)
        model.resize_token_embeddings(300, mean_resizing=mean_resizing)
        train(model, make_optimizer(model))

    grown(True)
    assert verified()
    with pytest.raises(MupkitError, match=r"lm_head\.weight was resized.* times as large"):
        grown(False)


@pytest.mark.parametrize(("build", "batches"), every(2, [(mlp, DATA), (neox(), text_batches())]))
@pytest.mark.parametrize("lr", [2e-3, 5e-2])
def test_fine_tuning_raises_no_alarm_however_the_weights_come(build, batches, lr, log):
    trained, loaded, copied = (mupkit.parametrize(build, 128, 32) for _ in range(3))
    train(trained, make_optimizer(trained, lr=lr), batches * 3)
    loaded.load_state_dict(dict(trained.state_dict()))
    for ours, theirs in zip(copied.children(), trained.children(), strict=True):
        ours.load_state_dict(theirs.state_dict())
    next(copied.parameters()).requires_grad_(False)
    for model in (loaded, copied):
        train(model, make_optimizer(model), batches)
    assert len(log()) >= 3
    assert all(level == "INFO" or "value of fold" in text for level, text in log())


@pytest.mark.parametrize("make", [make_optimizer, from_groups])
def test_lora_raises_no_alarm(make, verified):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj", "lm_head"])
    model = peft.get_peft_model(mupkit.parametrize(hf("llama"), 128, 32), config)
    train(model, make(model))
    assert verified()


def test_ordinary_optimizer_is_stopped_where_only_adapters_train():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    model = peft.get_peft_model(mupkit.parametrize(hf("llama"), 128, 32), config)
    with pytest.raises(MupkitError, match=r"The step of .*lora_A.* departs"):
        train(model, stock(model))


@pytest.mark.parametrize("make", [make_optimizer, from_groups])
@pytest.mark.parametrize("floor", [0.0, 2e-4])
def test_shared_minimum_is_logged_once_as_it_starts_to_matter(make, floor, log):
    optimizer = make(model := patched())
    scheduler = CosineAnnealingLR(optimizer, 24, eta_min=floor)
    for _ in range(24):
        train(model, optimizer, DATA[:1])
        scheduler.step()
    warned = ["no longer keeps the ratio" in text for level, text in log() if level == "WARNING"]
    assert warned == ([True] if floor and make is from_groups else [])


@pytest.mark.parametrize("by_wd_mult", [False, True])
def test_one_decay_for_all_groups_is_logged(by_wd_mult, log):
    optimizer = from_groups(model := patched(), weight_decay=0.1, no_decay=["bias"])
    train(model, optimizer, DATA)
    for group in (group for group in optimizer.param_groups if group["weight_decay"]):
        group["weight_decay"] = 0.2 * (group["wd_mult"] if by_wd_mult else 1)
    train(model, optimizer, DATA)
    warned = ["one weight decay" in text for level, text in log() if level == "WARNING"]
    assert warned == ([] if by_wd_mult else [True])


@pytest.mark.parametrize("is_plain", [False, True])
def test_plain_clipping_that_bites_only_later_is_logged(is_plain, log):
    optimizer = make_optimizer(model := patched(), "sgd", 0.01)
    for step, batch in enumerate(DATA * (210 // len(DATA))):
        optimizer.zero_grad()
        (default_loss(model, batch) * (1e-3 if step < 20 else 1)).backward()
        if is_plain:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        else:
            mupkit.clip_grad_norm_(model, 0.05)
        optimizer.step()
    warned = ["clipped to a norm of 0.05" in text for level, text in log() if level == "WARNING"]
    assert warned == ([True] if is_plain else [])


def test_weights_that_fit_both_forms_are_logged_as_they_load(log):
    hooked, folded = (mupkit.parametrize(mlp, 36, 32, fold=fold) for fold in (False, True))
    folded.load_state_dict(dict(hooked.state_dict()))
    ((level, text),) = log()
    assert (level, "this value of fold" in text) == ("WARNING", True)


def test_resumed_run_is_held_to_its_rates_and_not_to_its_init():
    trained = patched()
    train(trained, optimizer := make_optimizer(trained, lr=0.05), DATA * 3)

    def resume(make, scheduler=None):
        model = patched()
        model.load_state_dict(trained.state_dict())
        resumed = make(model)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        run(model, resumed, scheduler)

    resume(make_optimizer, FLAT)
    resume(from_groups)
    with pytest.raises(MupkitError, match=HIDDEN):
        resume(from_groups, FLAT)


def test_tensor_that_no_optimizer_holds_is_logged_or_on_request_an_error(log):
    def partly(model):
        run(model, torch.optim.AdamW([g for g in param_groups(model) if g["width_mult"] == 1]))

    partly(patched())
    assert "could not verify the step of 2.weight, 4.weight, 6.weight" in log()[0][1]
    mupkit.guard(model := patched())
    with pytest.raises(MupkitError, match=r"No optimizer steps 2\.weight, 4\.weight"):
        partly(model)


@pytest.mark.parametrize("limit", [0.1, 0.0373])
@pytest.mark.parametrize("make", [make_optimizer, lambda *a: torch.optim.SGD(param_groups(*a))])
def test_plain_clipping_is_refused_under_sgd_alone(make, limit, log):
    def clipped(model, optimizer, clip):
        for batch in DATA:
            optimizer.zero_grad()
            default_loss(model, batch).backward()
            clip(model, limit)
            optimizer.step()

    def plainly(model, limit):
        nn.utils.clip_grad_norm_(model.parameters(), limit)

    clipped(model := patched(), make(model, "sgd", 0.1), mupkit.clip_grad_norm_)
    clipped(model := patched(fold=False), make(model, "sgd", 0.1), plainly)
    clipped(model := patched(), make_optimizer(model, "adamw"), plainly)
    assert [level for level, _ in log()] == ["INFO"] * 3
    with pytest.raises(MupkitError, match=rf"norm of {limit}.*mupkit\.clip_grad_norm_"):
        clipped(model := patched(), make(model, "sgd", 0.1), plainly)


def test_guard_leaves_a_fault_to_the_check_and_to_observe(tmp_path, log):
    options = {"data": DATA, "optimizer": stock, "seeds": 1}
    report = mupkit.coord_check(lambda w: mupkit.parametrize(mlp, w, 32), [32, 128], **options)
    assert report.verdict == "fail"
    model = patched()
    with mupkit.observe(tmp_path, width=128):
        run(model, stock(model))
    assert log() == []


def test_check_of_other_models_leaves_a_waiting_guard_in_place(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # so that it listens from the start
    model = patched()
    monkeypatch.undo()
    mupkit.coord_check(mlp, [32, 128], data=DATA, optimizer=stock, seeds=1)
    with pytest.raises(MupkitError, match=HIDDEN):
        train(model, stock(model), DATA[:1])


def test_model_that_is_never_trained_has_nothing_running():
    before, model = hooks(), patched()
    optimizer = make_optimizer(model)
    model(DATA[0][0])
    assert (hooks(), bool(optimizer.state)) == (before, False)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_guard_that_woke_for_nothing_goes_back_to_sleep():
    before, model, other = hooks(), patched(), mlp(32)
    default_loss(model, DATA[0]).backward()
    assert hooks() != before
    train(other, stock(other), DATA * 5)
    assert hooks() == before
    with pytest.raises(MupkitError, match=HIDDEN):
        train(model, stock(model), DATA[:1])


def test_guard_is_gone_once_it_has_seen_enough():
    def is_gone(model):
        is_bare = not any(parameter._backward_hooks for parameter in model.parameters())
        return hooks() == before and is_bare and "_mupkit_guard" not in vars(model)

    before = hooks()
    optimizer = make_optimizer(model := patched())
    assert is_gone(train(model, optimizer, DATA[:1]))
    mupkit.guard(model, steps=2)
    assert not is_gone(train(model, optimizer, DATA[:1]))
    assert is_gone(train(model, optimizer, DATA[:1]))

    default_loss(model := patched(), DATA[0]).backward()
    with register_optimizer_step_post_hook(lambda *_: None):
        train(model, make_optimizer(model), DATA[:2])
    assert is_gone(model)


def test_bad_arguments_are_refused():
    with pytest.raises(MupkitError, match="no muP plan"):
        mupkit.guard(mlp(32))
    with pytest.raises(MupkitError, match="steps must be a positive"):
        mupkit.guard(patched(), steps=0)
    with pytest.raises(MupkitError, match="the model itself"):
        mupkit.clip_grad_norm_(patched().parameters(), 1.0)
