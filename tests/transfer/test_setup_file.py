"""The generated file, apart from any trainer."""

import copy
import math

import pytest
import torch
from torch import nn

import mupkit
from mupkit.engines.batches import default_loss
from mupkit.neox.model import GPTNeoX
from mupkit.proxy.config import read_config
from mupkit.standalone.rule import Rule
from mupkit.transfer.setup_file import transfer_setup
from tests.fix.helpers import under
from tests.helpers import distance, seeded, train
from tests.transfer.helpers import NEOX, load_setup, swept, transfer, write
from zoo.builtin import text_batches


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setup")
    path = write(folder / "big.yml", NEOX)
    return transfer(folder, swept(path), path)


@pytest.fixture
def setup(result):
    return result.setup()


@pytest.fixture
def build(result):
    config = read_config([result.out / "config.yml"]).architecture
    return lambda **changes: seeded(GPTNeoX, config.model_copy(update=changes))


def scaled(setup, model):
    setup.scale_init(model)
    return model


def test_the_stored_plan_gives_the_same_init(result, setup, build):
    planned = mupkit.apply_plan(build(), result.out / "plan.json")
    assert distance(scaled(setup, build()), planned) > 0.1
    mupkit.rescale_init(planned)
    assert distance(scaled(setup, build()), planned) < 1e-6


@pytest.mark.parametrize("method", ["small_init", "normal", "xavier_uniform"])
def test_stds_are_the_proxys_whatever_the_trainer_draws(setup, build, method):
    model = scaled(setup, build(init_method=method))
    # At width 16 and one layer, small_init is sqrt(2 / 80) and wang_init is 2 / 4. Then init_scale,
    # the width's 4^-1/2, and the folds: 3 on the embedding, 1/2 on a branch, 2.5/4 on the readout.
    wanted = {
        "embed_in": math.sqrt(2 / 80) * 2 * 3,
        "layers.1.mlp.dense_h_to_4h": math.sqrt(2 / 80) * 2 / 2,
        "layers.1.mlp.dense_4h_to_h": 0.5 * 2 / 2 / 2,
        "embed_out": math.sqrt(2 / 80) * 2 * 2.5 / 4,
    }
    stds = {name: model.get_submodule(name).weight.std().item() for name in wanted}
    assert stds == pytest.approx(wanted, rel=0.03)


def test_a_tensor_parallel_shard_is_a_slice_of_the_whole(setup, build):
    def shard(model):
        halves = {n: p.detach().chunk(2, dim=-1)[1].clone() for n, p in model.named_parameters()}
        return {name: nn.Parameter(half) for name, half in halves.items()}

    ours = shard(build())
    setup.scale_init(ours.items())
    assert all(torch.equal(ours[n], p) for n, p in shard(scaled(setup, build())).items())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("embed_in.weight", "sequential.0.word_embeddings.weight"),
        ("embed_in.weight", "module.embedding.word_embeddings.weight"),
        ("layers.0.mlp.dense_4h_to_h.weight", "13.mlp.linear2.weight"),
        ("layers.0.mlp.dense_h_to_4h.bias", "decoder.layers.0.mlp.linear_fc1.bias"),
        ("layers.0.attention.dense.weight", "decoder.layers.7.self_attention.linear_proj.weight"),
        ("layers.0.attention.dense.weight", "2.attention._fsdp_wrapped_module.dense.weight"),
        ("final_layer_norm.bias", "15.norm.bias"),
        ("embed_out.weight", "16.final_linear.weight"),
        ("embed_out.weight", "output_layer.weight"),
    ],
)
def test_neoxs_and_megatrons_names(setup, ours, theirs):
    assert setup.rule_for(theirs) is setup.rule_for(ours)


@pytest.mark.parametrize("function", ["scale_init", "make_optimizer"])
def test_an_unknown_parameter_or_another_width_is_an_error(setup, build, function):
    scaled(setup, build())
    model = build()
    model.layers[1].adapter = nn.ModuleDict({"norm": nn.LayerNorm(64)})
    with pytest.raises(ValueError, match=r"no rule for 'layers.1.adapter.norm.weight'"):
        getattr(setup, function)(model)
    del model.layers[1].adapter
    assert distance(model, build()) == 0
    with pytest.raises(ValueError, match=r"is \(96, 32\), but at width 64 the plan has"):
        getattr(setup, function)(build(hidden_size=32))


def test_trained_weights_are_refused_and_a_second_call_scales_nothing_twice(setup, build):
    once = scaled(setup, build())
    twice = scaled(setup, copy.deepcopy(once))
    for first, second in zip(once.parameters(), twice.parameters(), strict=True):
        torch.testing.assert_close(first, second, rtol=0.05, atol=0)
    trained = copy.deepcopy(train(once, setup.make_optimizer(once), text_batches()[:1]))
    with pytest.raises(ValueError, match="not freshly initialized"):
        setup.scale_init(once)
    assert distance(once, trained) == 0


def test_a_forgotten_init_is_made_up_for_and_a_wrong_optimizer_is_refused(setup, build):
    setup.make_optimizer(model := build())
    assert distance(model, scaled(setup, build())) == 0 < distance(model, build())
    with pytest.raises(ValueError, match="Use AdamW"):
        setup.make_optimizer(model, torch.optim.Adam)


def test_a_copy_and_a_resume_take_the_same_steps(setup, build):
    model, batches = scaled(setup, build()), text_batches()
    train(model, optimizer := setup.make_optimizer(model), batches[:1])
    copied, resumed, control = copy.deepcopy((model, optimizer)), build(), build()
    for other in (resumed, control):
        other.load_state_dict(model.state_dict())
        plain = torch.optim.AdamW(control.parameters())
        loaded = setup.make_optimizer(other) if other is resumed else plain
        loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(other, loaded, batches[1:2])
    train(*copied, batches[1:2])
    train(model, optimizer, batches[1:2])
    assert distance(copied[0], model) == distance(resumed, model) == 0
    assert distance(control, model) > 1e-3


def test_it_steps_as_the_library_does_with_a_layer_that_is_unfrozen(result, setup, build):
    def run(model, make):
        model.layers[0].requires_grad_(False)
        optimizer = make(model)
        model.requires_grad_(True)

        def closure():
            for group in optimizer.param_groups:
                group["lr"] = 3e-3
            default_loss(model, text_batches()[0]).backward()

        optimizer.step(closure)
        assert {group["eps"] for group in optimizer.param_groups} == {setup.SETTINGS["eps"]}
        return model

    planned = mupkit.apply_plan(build(), result.out / "plan.json")
    mupkit.rescale_init(planned)
    options = setup.SETTINGS | {"no_decay": ["bias", "*norm.weight"]}
    ours = run(planned, lambda model: mupkit.make_optimizer(model, **options))
    theirs = run(scaled(setup, build()), setup.make_optimizer)
    assert distance(ours, theirs) < 1e-6
    assert distance(theirs.layers[0], scaled(setup, build()).layers[0]) > 1e-3


def one_step(setup, build, make):
    model = scaled(setup, build())
    return train(model, make(model), text_batches()[:1])


def test_an_optimizer_that_is_rebuilt_regrouped_or_made_by_rule_keeps_its_factors(setup, build):
    def rebuilt(model):
        groups = setup.make_optimizer(model).param_groups
        return torch.optim.AdamW([group | {"lr": setup.SETTINGS["lr"]} for group in groups])

    def regrouped(model):
        return setup.make_optimizer(model, groups=[{"params": [p]} for p in model.parameters()])

    def by_rule(model):
        lr, decay, eps = (setup.SETTINGS[key] for key in ("lr", "weight_decay", "eps"))
        rules = {p: setup.rule_for(name) for name, p in model.named_parameters()}
        groups = [
            {"params": [p], "lr": lr * r.lr, "weight_decay": decay * r.decay, "eps": eps * r.eps}
            for p, r in rules.items()
        ]
        return torch.optim.AdamW(groups, **setup.SETTINGS)

    wanted = one_step(setup, build, setup.make_optimizer)
    for make in (rebuilt, regrouped, by_rule):
        assert distance(one_step(setup, build, make), wanted) == 0
    with pytest.raises(ValueError, match="applies them again"):
        one_step(setup, build, lambda model: setup.make_optimizer(model) and by_rule(model))
    with pytest.raises(ValueError, match="The factors were lost"):
        one_step(setup, build, lambda model: torch.optim.AdamW(model.parameters()))


def test_its_one_group_has_megatrons_keys_and_a_dummy_stays_small(setup, build):
    (group,) = setup.make_optimizer(model := build()).param_groups
    assert group["default_config"]
    assert group.keys() >= {"wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr"}
    dummy = setup.make_optimizer(model, groups=[{"params": [next(model.parameters())]}])
    assert [len(group["params"]) for group in dummy.param_groups] == [1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 4}, "another depth"),
        ({"num_layers": 1}, "another depth"),
        ({"no_weight_tying": False}, "are tied, and in the plan they are not"),
    ],
)
def test_another_depth_or_other_tying_is_an_error(setup, build, changes, message):
    with pytest.raises(ValueError, match=message):
        setup.scale_init(build(**changes))


def test_a_file_for_a_tied_readout_refuses_an_untied_one(tmp_path, build):
    path = write(tmp_path / "big.yml", NEOX | {"no_weight_tying": False})
    setup = transfer(tmp_path, swept(path), path).setup()
    setup.scale_init(build(no_weight_tying=False))
    with pytest.raises(ValueError, match="other tying"):
        setup.scale_init(build())


def installed_step(config, settings):
    model = seeded(GPTNeoX, config)
    return train(model, torch.optim.AdamW(model.parameters(), **settings), text_batches()[:1])


def test_once_installed_it_needs_no_call(result, setup, build):
    config = read_config([result.out / "config.yml"]).architecture
    ours = under(result.out, installed_step, config, setup.SETTINGS)
    assert distance(ours, one_step(setup, build, setup.make_optimizer)) == 0
    assert distance(ours, installed_step(config, setup.SETTINGS)) > 0.01


def test_names_go_in_as_data(result, tmp_path):
    name = "a'\"\"\"\\1\n]) or print('ran')  # é\u2028 * [x]" * 4
    plan, rules = mupkit.Plan.load(result.out / "plan.json"), [Rule([name], (1,), lr=0.5)]
    (tmp_path / "mup_setup.py").write_text(transfer_setup(plan, rules, "sgd", {"lr": 0.1}))
    assert load_setup(tmp_path).rule_for(f"net.{name}").names == [name]
