"""Every tensor steps at its planned rate, whatever is done with the optimizer."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import mupkit
from mupkit import MupkitError, MupkitWarning, make_optimizer, param_groups
from mupkit.engines.batches import default_loss
from tests.helpers import distance, seeded, train
from zoo.plain import labelled, mlp

pytestmark = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
DATA = labelled(64, 12)


def patched():
    return seeded(mupkit.parametrize, mlp, 128, 32)


def steps(model, optimizer):
    """Under Adam with no memory, the learning rates of the input layer and a hidden one."""
    before = [model[i].weight.detach().clone() for i in (0, 2)]
    model.zero_grad()
    default_loss(model, DATA[0]).backward()
    optimizer.step()
    moved = [
        (model[i].weight - old).abs().max().item() for i, old in zip((0, 2), before, strict=True)
    ]
    return pytest.approx(moved, rel=1e-2)


def adam(model, lr=0.01, **options):
    return make_optimizer(
        model, "adamw", lr, **{"betas": (0.0, 0.0), "weight_decay": 0.0} | options
    )


def hidden_only(model, **options):
    return adam(model, groups=[{"params": model[2].weight}], partial=True, **options)


def write(optimizer, value):
    for group in optimizer.param_groups:
        group["lr"] = value(group)


@pytest.mark.parametrize("first_lr", [0.03, 0.04, 0.0025])
@pytest.mark.parametrize("divides", [False, True])
def test_rate_is_divided_once_with_two_base_rates(first_lr, divides):
    model = patched()
    own = [{"params": model[0].parameters(), "lr": first_lr}, {"params": model[1:].parameters()}]
    optimizer = adam(model, groups=own)
    for factor in (0, 0.25, 1, 4):
        write(optimizer, lambda g, f=factor: f * g["base_lr"] / (g["width_mult"] if divides else 1))
        assert steps(model, optimizer) == [factor * first_lr, factor * 0.0025]


def test_rates_that_cross_by_chance_change_nothing():
    model = patched()
    groups = [{"params": [model[0].weight, model[2].weight]}]
    optimizer = adam(model, groups=groups, partial=True)
    scheduler = LambdaLR(optimizer, [lambda t: 1, lambda t: 0.5**t])
    for t in range(4):
        assert steps(model, optimizer) == [0.01, 0.0025 * 0.5**t]
        scheduler.step()


def test_scheduler_that_cannot_be_told_is_an_error_unless_it_is_stated():
    model = patched()
    write(optimizer := hidden_only(model), lambda group: 0.004)
    with pytest.raises(MupkitError, match="scheduler_divides"):
        steps(model, optimizer)
    for divides, expected in ((False, 0.001), (True, 0.004)):
        optimizer = hidden_only(model, scheduler_divides=divides)
        assert steps(model, optimizer) == [0, 0.0025]
        write(optimizer, lambda group: 0.004)
        assert steps(model, optimizer) == [0, expected]


@pytest.mark.parametrize("make", [adam, hidden_only])
def test_step_that_raises_leaves_the_base_rates(make):
    model = patched()
    scheduler = ExponentialLR(optimizer := make(model), 0.5)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    scheduler.step()
    assert {group["lr"] for group in optimizer.param_groups} == {0.005}
    assert steps(model, optimizer).expected[1] == pytest.approx(0.00125, rel=1e-2)


class Counted(torch.Tensor):
    reads = 0

    def __float__(self):
        Counted.reads += 1
        return super().__float__()


@pytest.mark.parametrize("shared", [False, True])
def test_tensor_lr_is_not_read_at_each_step(shared):
    model = patched()
    optimizer = adam(model, torch.tensor(0.01).as_subclass(Counted), fused=True)
    if not shared:
        write(optimizer, lambda group: group["lr"].clone())
    scheduler = LambdaLR(optimizer, lambda t: 0.5)
    train(model, optimizer, DATA, scheduler.step)
    reads = Counted.reads
    train(model, optimizer, DATA, scheduler.step)
    assert Counted.reads == reads
    assert steps(model, optimizer) == [0.005, 0.00125]


@pytest.mark.parametrize("copied", [False, True])
def test_added_group_is_split_and_scaled(copied):
    model = patched()
    optimizer = adam(model, groups=[{"params": model[0].parameters()}], partial=True)
    if copied:
        model, optimizer = copy.deepcopy((model, optimizer))
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.02})
    assert steps(model, optimizer) == [0.01, 0.005]
    with pytest.raises(MupkitError, match="steps already"):
        optimizer.add_param_group({"params": model[2].weight})
    with pytest.warns(MupkitWarning, match="not scaled"):
        optimizer.add_param_group({"params": torch.ones(3, requires_grad=True)})


def test_unpickled_optimizer_takes_groups_that_are_scaled_already():
    model = patched()
    optimizer = adam(model, groups=[{"params": model[0].parameters()}], partial=True)
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    added = [{"params": model[2].weight}]
    with pytest.raises(MupkitError, match="apart from its model"):
        optimizer.add_param_group(added[0])
    optimizer.add_param_group(
        *param_groups(model, lr=0.02, weight_decay=0.0, groups=added, partial=True)
    )
    assert steps(model, optimizer) == [0.01, 0.005]


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("added", [False, True])
def test_layer_unfrozen_later_steps_as_if_it_had_had_no_gradient(kind, added):
    def run(model, optimizer, unfreeze):
        model[2:5].requires_grad_(False)
        train(model, optimizer, DATA[:2])
        model.requires_grad_(True)
        unfreeze()
        scheduler = LambdaLR(optimizer, lambda t: 0.5**t)
        return train(model, optimizer, DATA, scheduler.step)

    known, late = patched(), patched()
    late[2:5].requires_grad_(False)
    first, second = (make_optimizer(model, kind, 0.02, weight_decay=0.1) for model in (known, late))
    group = {"params": late[2:5].parameters()}
    run(known, first, lambda: None)
    run(late, second, lambda: added and second.add_param_group(group))
    assert distance(known, late) < 1e-7
    assert distance(late[2], patched()[2]) > 1e-4


@pytest.mark.parametrize("order", [1, -1])
def test_frozen_tensor_that_another_optimizer_steps_too_is_named(order):
    model = patched()
    model[2].requires_grad_(False)
    optimizers = [adam(model), torch.optim.SGD(model[2].requires_grad_(True).parameters(), 0.1)]
    default_loss(model, DATA[0]).backward()
    with pytest.raises(MupkitError, match=r"Two optimizers step 2\.weight.*partial=True"):
        for optimizer in optimizers[::order]:
            optimizer.step()


def test_optimizer_that_is_done_with_has_no_say_in_an_unfrozen_layer():
    model = patched()
    steps(model, earlier := adam(model))
    model[2].requires_grad_(False)
    optimizer = adam(model)
    model.requires_grad_(True)
    assert steps(model, optimizer) == [0.01, 0.0025]
    assert earlier.state


def test_state_without_the_frozen_tensors_still_loads():
    model = patched()
    model[2:5].requires_grad_(False)
    earlier = torch.optim.AdamW(param_groups(model, lr=0.01, betas=(0.0, 0.0), weight_decay=0.0))
    train(model, earlier, DATA)
    (optimizer := adam(model)).load_state_dict(earlier.state_dict())
    model.requires_grad_(True)
    assert steps(model, optimizer) == [0.01, 0.0025]


def from_groups(model):
    return torch.optim.AdamW(param_groups(model, lr=0.01, betas=(0.0, 0.0), weight_decay=0.0))


@pytest.mark.parametrize("source", [adam, from_groups])
@pytest.mark.parametrize("target", [adam, from_groups])
def test_state_is_right_in_either_kind_of_optimizer(source, target):
    model = patched()
    train(model, saved := source(model), DATA, ExponentialLR(saved, 0.5).step)
    torch.save(saved.state_dict(), file := io.BytesIO())
    (loaded := target(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert steps(model, loaded) == [0.01 / 16, 0.0025 / 16]


def test_state_has_only_the_released_keys_and_may_be_written_over():
    model = patched()
    state = (optimizer := adam(model)).state_dict()
    plain = torch.optim.AdamW(model.parameters()).state_dict()["param_groups"][0]
    stored = {key for key, value in state["param_groups"][0].items() if value != {}}
    assert stored - plain.keys() == {"width_mult", "base_lr"}
    for group in state["param_groups"]:
        group["lr"] = 0.004
    optimizer.load_state_dict(state)
    assert steps(model, optimizer) == [0.004, 0.001]


def test_state_of_a_plain_optimizer_leaves_the_scaling_and_says_so():
    model = patched()
    optimizer = adam(model)
    groups = [{"params": group["params"]} for group in optimizer.param_groups]
    plain = torch.optim.AdamW(groups, 0.004, betas=(0.0, 0.0))
    with pytest.warns(MupkitWarning, match="other muP factors"):
        optimizer.load_state_dict(plain.state_dict())
    assert steps(model, optimizer) == [0.004, 0.001]


@pytest.mark.parametrize(
    "decay",
    [
        lambda group, value: value * group.get("wd_mult", 1.0),
        lambda group, value: value if group["weight_decay"] else 0.0,
        lambda group, value: group["weight_decay"] * (1 if value == 0.1 else 2),
    ],
    ids=["as Megatron", "one value", "multiplied"],
)
def test_scheduler_that_writes_decay_keeps_lr_times_decay(decay):
    model = patched()
    optimizer = adam(model, weight_decay=0.1, no_decay=["bias"])
    for value in (0.1, 0.2, 0.4):
        for group in optimizer.param_groups:
            group["weight_decay"] = decay(group, value)
        before = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for i in (0, 2):
            shrinkage = 1 - (model[i].weight.norm() / before[i].weight.norm()).item()
            assert shrinkage == pytest.approx(0.01 * value, rel=1e-2)
            assert torch.equal(model[i].bias, before[i].bias)


def test_optimizer_is_freed_without_the_garbage_collector():
    model = patched()
    train(model, optimizer := adam(model), DATA)
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()


def test_groups_hold_the_base_settings_outside_the_update():
    def settings(*_):
        keys = "lr", "weight_decay", "eps"
        seen.append({tuple(group[key] for key in keys) for group in optimizer.param_groups})

    model, seen = patched(), []
    optimizer = adam(model, weight_decay=0.1)
    optimizer.register_step_pre_hook(settings)
    default_loss(model, DATA[0]).backward()
    optimizer.step(settings)
    settings()
    during, in_closure, afterwards = seen
    assert in_closure == afterwards == {(0.01, 0.1, 1e-8)}
    assert (0.0025, 0.4, 0.25e-8) in during


def test_rate_that_the_closure_writes_is_the_base_models():
    model = patched()
    optimizer, step = adam(model), type("Stepper", (), {})()
    step.step = lambda: optimizer.step(lambda: write(optimizer, lambda group: 0.004))
    assert steps(model, step) == [0.004, 0.001]


def test_optimizer_may_be_made_and_stepped_on_one_line():
    model, step = patched(), type("Stepper", (), {})()
    step.step = lambda: adam(model).step()
    assert steps(model, step) == [0.01, 0.0025]


def test_update_that_raises_leaves_the_base_rates():
    model = patched()
    optimizer = adam(model)
    model[2].weight.grad = torch.ones(128, 128).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert {group["lr"] for group in optimizer.param_groups} == {0.01}


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("slow", [[2, 4], [2, 4, 6]])
def test_own_scale_of_one_over_m_is_not_taken_for_a_division(slow, fold):
    model = seeded(mupkit.parametrize, mlp, 128, 32, fold=fold)
    slowed = [model[i].weight for i in slow]
    rest = [p for p in model.parameters() if p not in set(slowed)]
    groups = [{"params": slowed, "lr_scale": 0.25}, {"params": rest, "lr_scale": 1.0}]
    write(optimizer := adam(model, groups=groups), lambda group: 0.004 * group["lr_scale"])
    if (6 in slow) == fold:  # the slowed group is just what GPT-NeoX's scheduler would divide
        with pytest.raises(MupkitError, match="scheduler_divides"):
            steps(model, optimizer)
    else:
        assert steps(model, optimizer) == [0.004, 0.004 / 16]


def test_scheduler_that_stops_dividing_is_an_error():
    model = patched()
    write(optimizer := adam(model), lambda group: 0.004 / group["width_mult"])
    assert steps(model, optimizer) == [0.004, 0.001]
    write(optimizer, lambda group: max(0.002, 0.004 / group["width_mult"]))
    with pytest.raises(MupkitError, match="scheduler_divides"):
        steps(model, optimizer)


@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_fast_kernels_stay_on(kernel):
    model = patched()
    optimizer = adam(model, **{kernel: True})
    with torch.profiler.profile() as profile:
        assert steps(model, optimizer) == [0.01, 0.0025]
    assert any(f"_{kernel}_" in event.name for event in profile.events())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_resumes_to_the_same_weights(flatten, tmp_path):
    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def start():
        model = patched()
        return model, make_optimizer(model, "adamw", 0.01, weight_decay=0.1, no_decay="bias")

    def state_of(run):
        return dict(zip("mo", state_dict.get_state_dict(*run, options=options), strict=True))

    whole, resumed = start(), start()
    train(*whole, DATA, ExponentialLR(whole[1], 0.5).step)
    dcp.save(state_of(whole), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    parts = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
    state_dict.set_state_dict(*resumed, **parts, options=options)
    assert distance(train(*whole, DATA), train(*resumed, DATA)) == 0
