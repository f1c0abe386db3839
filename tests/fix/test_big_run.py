"""However a trainer builds, loads and steps, the file is right or stops it."""

import contextlib
import copy
import io
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import mupkit
from tests.fix import decoder
from tests.fix.decoder import Setup
from tests.fix.helpers import BASE, fix, fixed, under
from tests.helpers import distance
from tests.transfer.helpers import load_setup

WIDTH = 4 * BASE
TIED, UNTIED, BARE = Setup(tied=True), Setup(qk_norm="gain", clip=1.0), Setup(norm="bare")
SGD = Setup(optimizer="sgd", clip=0.25)


def adamw(model):
    return decoder.make_optimizers(model, "adamw")


def redraw(model):
    torch.manual_seed(1)
    model.initialize()
    return model


def plainly(setup):
    model = redraw(decoder.build(WIDTH, setup))
    return decoder.train(model, adamw(model))


def on_meta(setup):
    with torch.device("meta"):
        model = decoder.build(WIDTH, setup)
    redraw(model.to_empty(device="cpu"))
    return decoder.train(model, adamw(model))


def initialized_after_the_optimizer(setup):
    model = decoder.build(WIDTH, setup)
    optimizers = adamw(model)
    return decoder.train(redraw(model), optimizers)


def handed_over(setup):
    model, source = decoder.build(WIDTH, setup), redraw(decoder.build(WIDTH, setup))
    model.load_state_dict(source.state_dict())
    return decoder.train(model, adamw(model))


def optimizer_made_twice_after_a_dry_run(setup):
    model = redraw(decoder.build(WIDTH, setup))
    decoder.loss_on(model, decoder.batch(0)).backward()
    adamw(model)
    return decoder.train(model, adamw(model))


def wrapped_beside_an_average(setup):
    model = redraw(decoder.build(WIDTH, setup))
    task = nn.ModuleDict({"net": model, "average": copy.deepcopy(model).requires_grad_(False)})
    optimizers = adamw(torch.compile(task.net, backend="eager"))
    assert distance(task.net, task.average) == 0
    return decoder.train(model, optimizers)


def stepped_by_a_closure(setup):
    model = redraw(decoder.build(WIDTH, setup))
    (optimizer,) = adamw(model)
    for step in range(4):

        def closure(step=step):
            assert [group["lr"] for group in optimizer.param_groups] == [2e-3] * 2
            decoder.train(model, [], [step])

        optimizer.step(closure)
    return model


def with_masters(setup):
    """One flat copy for each group, as DeepSpeed keeps without ZeRO."""
    model = redraw(decoder.build(WIDTH, setup))
    (optimizer,) = adamw(model)
    own = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach()]
    flats = [group["params"][0] for group in optimizer.param_groups]
    for step in range(4):
        decoder.train(model, [], [step])
        for flat, tensors in zip(flats, own, strict=True):
            flat.grad = torch.cat([tensor.grad.flatten() for tensor in tensors])
        optimizer.step()
        for flat, tensors in zip(flats, own, strict=True):
            nn.utils.vector_to_parameters(flat.clone(), tensors)
    assert set(optimizer.state) == set(flats)
    return model


def on_copies(setup, arrange=torch.clone):
    """The optimizer never meets the model."""
    model = redraw(decoder.build(WIDTH, setup))
    copies = {tensor: arrange(tensor.detach()).clone() for tensor in model.parameters()}
    groups = decoder.groups_of(model)
    groups = [group | {"params": [copies[t] for t in group["params"]]} for group in groups]
    optimizer = torch.optim.AdamW(groups, lr=2e-3)
    for step in range(4):
        decoder.train(model, [], [step])
        for tensor, master in copies.items():
            master.grad = arrange(tensor.grad)
        optimizer.step()
        for tensor, master in copies.items():
            tensor.data.copy_(arrange(master))
    return model


class Container(torch.optim.Optimizer):
    def __init__(self, parts):
        self.parts = parts
        super().__init__([t for p in parts for g in p.param_groups for t in g["params"]], {"lr": 1})

    def step(self):
        for part in self.parts:
            part.step()


def in_a_container(setup):
    model = redraw(decoder.build(WIDTH, setup))
    return decoder.train(model, [Container(adamw(model))])


class WithAnother(torch.optim.AdamW):
    """Steps matrices itself, and has an optimizer for the rest, as many a Muon does."""

    def __init__(self, matrices, vectors):
        super().__init__([matrices], lr=2e-3)
        self.other = torch.optim.AdamW([vectors], lr=2e-3)
        self.register_step_post_hook(lambda self, *_: self.other.step())


def beside_an_inner_optimizer(setup):
    model = redraw(decoder.build(WIDTH, setup))
    return decoder.train(model, [WithAnother(*decoder.groups_of(model))])


def compiled_whole(setup):
    model = redraw(decoder.build(WIDTH, setup))
    (optimizer,) = adamw(model)
    loss_on = torch.compile(lambda x: decoder.loss_on(model, x), backend="eager", fullgraph=True)
    for step in range(4):
        model.zero_grad()
        loss_on(decoder.batch(step)).backward()
        optimizer.step()
    return model


def with_a_compiled_step(setup):
    model = redraw(decoder.build(WIDTH, setup))
    (optimizer,) = adamw(model)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return decoder.train(model, [optimizer])


def after_a_step_that_raised(setup):
    model = redraw(decoder.build(WIDTH, setup))
    (optimizer,) = adamw(model)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert len(optimizer.param_groups) == 2
    return decoder.train(model, [optimizer])


def weights(function, *args):
    return function(*args).state_dict()


@pytest.mark.parametrize("setup", [TIED, BARE], ids=["tied", "no gain or bias"])
@pytest.mark.parametrize(
    "trainer",
    [
        on_meta, initialized_after_the_optimizer, handed_over, optimizer_made_twice_after_a_dry_run,
        wrapped_beside_an_average, stepped_by_a_closure, in_a_container, after_a_step_that_raised,
        beside_an_inner_optimizer, compiled_whole, on_copies,
    ],
)  # fmt: skip
def test_a_fresh_init_is_rescaled_once_and_every_step_is_scaled(trainer, setup):
    ours = under(fixed(setup), weights, trainer, setup)
    assert distance(ours, under(fixed(setup), weights, plainly, setup)) == 0
    assert distance(ours, plainly(setup)) > 0.01


def test_flat_masters_are_stepped_in_slices():
    ours = under(fixed(TIED), weights, with_masters, TIED)
    assert distance(ours, under(fixed(TIED), weights, plainly, TIED)) < 1e-7
    assert distance(ours, with_masters(TIED)) > 0.01


@pytest.mark.slow
def test_a_compiled_step_is_scaled():
    ours = under(fixed(BARE), weights, with_a_compiled_step, BARE)
    assert distance(ours, under(fixed(BARE), weights, plainly, BARE)) < 1e-6


def saved(setup, steps):
    model = decoder.build(WIDTH, setup)
    (optimizer,) = adamw(model)
    decoder.train(model, [optimizer], range(steps))
    torch.save((model, optimizer), file := io.BytesIO())
    return file.getvalue()


def copy_in(model, weights):
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.copy_(weights[name])


def load_state(model, weights):
    model.load_state_dict(weights)


def resumed(setup, checkpoint, how, steps):
    model, optimizer = torch.load(io.BytesIO(checkpoint), weights_only=False)
    if how != "unpickled":
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model = decoder.build(WIDTH, setup, seed=7)
        load = copy_in if "by hand" in how else load_state
        if "first" in how:
            load(model, weights)
        (optimizer,) = adamw(model)
        if "last" in how:
            load(model, weights)
        optimizer.load_state_dict(state)
    return decoder.train(model, [optimizer], steps).state_dict()


@pytest.mark.parametrize("setup", [TIED, BARE], ids=["tied", "no gain or bias"])
@pytest.mark.parametrize("how", ["first", "last", "first, by hand", "last, by hand", "unpickled"])
def test_a_resume_is_exact_even_from_step_zero(how, setup):
    folder = fixed(setup)
    whole = torch.load(io.BytesIO(under(folder, saved, setup, 6)), weights_only=False)[0]
    for stop in (0, 3):
        checkpoint = under(folder, saved, setup, stop)
        assert b"mup_setup" not in checkpoint
        assert distance(under(folder, resumed, setup, checkpoint, how, range(stop, 6)), whole) == 0
    assert distance(resumed(setup, checkpoint, how, range(3, 6)), whole) > 1e-3


def loaded_and_taken(setup, weights, load):
    model = decoder.build(WIDTH, setup, seed=7)
    load(model, weights)
    with warnings.catch_warnings(record=True) as caught:
        adamw(model)
        model(decoder.batch(0))
    return model.state_dict(), "".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("setup", [TIED, BARE], ids=["tied", "no gain or bias"])
def test_weights_that_the_plain_script_made_are_never_rescaled(setup):
    trained, untrained = plainly(setup).state_dict(), decoder.build(WIDTH, setup).state_dict()
    ours, said = under(fixed(setup), loaded_and_taken, setup, trained, load_state)
    assert distance(ours, trained) == 0
    ours, said = under(fixed(setup), loaded_and_taken, setup, untrained, load_state)
    assert distance(ours, untrained) == 0 and "look like the script's own init" in said
    longer = decoder.train(model := plainly(setup), adamw(model), range(30)).state_dict()
    for weights in [longer, trained][: 1 if setup is BARE else 2]:  # gains show any training
        assert (
            distance(under(fixed(setup), loaded_and_taken, setup, weights, copy_in)[0], weights)
            == 0
        )


def changed(setup, **changes):
    decoder.run(WIDTH, replace(setup, **changes))


def with_an_adapter(setup):
    model = decoder.build(WIDTH, setup)
    model.blocks[1].adapter = nn.Linear(WIDTH, 4)
    adamw(model)


def with_another_ratio(setup):
    model = decoder.build(WIDTH, setup)
    model.blocks[0].mlp[1] = nn.Linear(WIDTH, 8 * WIDTH)
    adamw(model)


def another_model(setup):
    model = nn.ModuleDict({"layer": nn.Linear(4, 4)})
    torch.optim.AdamW(model.parameters()).step()


def initialized_after_an_evaluation(setup):
    model = decoder.build(WIDTH, setup)
    optimizers = adamw(model)
    model(decoder.batch(0))
    decoder.train(redraw(model), optimizers)


def by_hand(setup):
    model = decoder.build(WIDTH, setup)
    for step in range(2):
        for tensor in decoder.train(model, [], [step]).parameters():
            tensor.data -= 0.01 * tensor.grad


def on_transposed_copies(setup):
    on_copies(setup, lambda tensor: tensor.t().contiguous())


class IgnoresItsGroups(torch.optim.Optimizer):
    def step(self):
        for tensor in (t for group in self.param_groups for t in group["params"]):
            tensor.data -= self.defaults["lr"] * tensor.grad.sign()


def with_a_deaf_optimizer(setup):
    model = decoder.build(WIDTH, setup)
    decoder.train(model, [IgnoresItsGroups(model.parameters(), {"lr": 1e-3})], [0])


def with_l2_decay(setup):
    model = decoder.build(WIDTH, setup)
    decoder.train(model, [torch.optim.Adam(model.parameters(), weight_decay=0.1)], [0])


def with_hidden_rates(setup, on_hidden=BASE / WIDTH, on_head=1.0, on_embedding=1.0):
    """By default, the groups of muP by hand."""
    model = decoder.build(WIDTH, setup)
    (optimizer,) = decoder.make_optimizers(model, setup.optimizer)
    optimizer.param_groups.clear()
    for name, tensor in model.named_parameters():
        factor = {"head.weight": on_head, "embed.weight": on_embedding}.get(name, 1.0)
        factor = on_hidden if decoder.is_hidden(name, tensor) else factor
        optimizer.add_param_group({"params": [tensor], "lr": 2e-3 * factor})
    decoder.train(model, [optimizer])


def under_the_library(setup):
    model = mupkit.parametrize(lambda width: decoder.Decoder(width, setup), WIDTH, BASE)
    decoder.train(model, [mupkit.make_optimizer(model)])


def with_unknown_sizes(setup):
    model = decoder.build(WIDTH, setup)
    model.embed.weight.data *= 100
    decoder.train(model, adamw(model), [0])


def with_its_own_clipping(setup):
    model = decoder.build(WIDTH, setup)
    (optimizer,) = decoder.make_optimizers(model, "sgd")
    for step in range(3):
        gradients = [tensor.grad for tensor in decoder.train(model, [], [step]).parameters()]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient *= min(1, 0.25 / norm)
        optimizer.step()


def failure(trainer, setup, changes):
    with pytest.raises(ValueError) as raised:
        trainer(setup, **changes)
    return str(raised.value)


@pytest.mark.parametrize(
    ("setup", "trainer", "changes", "message"),
    [
        (TIED, changed, {"layers": 3}, "has 3 of blocks.*.norm.weight, and the plan has 2"),
        (TIED, changed, {"layers": 1}, "another depth"),
        (TIED, changed, {"tied": False}, "no rule for 'head.weight'"),
        (UNTIED, changed, {"tied": True}, "embed.weight and head.weight are tied"),
        (UNTIED, changed, {"qk_norm": None}, "has 0 of attention.q_norm.weight"),
        (TIED, changed, {"heads": 16}, "n_head is 16, but at width 128 the plan has 4"),
        (TIED, changed, {"optimizer": "sgd"}, "SGD steps"),
        (TIED, with_an_adapter, {}, "no rule for 'blocks.1.adapter.weight'"),
        (TIED, with_another_ratio, {}, "but at width 128 the plan has (256"),
        (TIED, another_model, {}, "no model has the plan's tensors"),
        (TIED, initialized_after_an_evaluation, {}, "too late to be rescaled"),
        (TIED, by_hand, {}, "its factors were lost"),
        (TIED, on_transposed_copies, {}, "its factors were lost"),
        (TIED, with_a_deaf_optimizer, {}, "does not step by its groups' lr"),
        (TIED, with_l2_decay, {}, "Use AdamW"),
        (TIED, with_hidden_rates, {}, "applies them again"),
        (UNTIED, with_hidden_rates, {"on_head": BASE / WIDTH}, "applies them again"),
        (SGD, with_hidden_rates, {}, "applies them again"),
        (UNTIED, under_the_library, {}, "applies them again"),
        (BARE, with_unknown_sizes, {}, "do not show whether they are fresh or trained"),
        (SGD, with_its_own_clipping, {}, "Clip with torch.nn.utils.clip_grad_norm_"),
    ],
)
def test_it_stops_with_the_cause(setup, trainer, changes, message):
    assert message in under(fixed(setup), failure, trainer, setup, changes)


@pytest.mark.parametrize("factors", [(0.6, 1, 1), (1, 0.25, 1), (1, 1, 0.25), (4, 1, 1)])
def test_rates_of_the_scripts_own_are_not_taken_for_mup(factors):
    under(fixed(UNTIED), with_hidden_rates, UNTIED, *factors)


def said(function, *args):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            function(*args)
        except ValueError as error:
            return f"raised: {error}"
    return errors.getvalue()


def test_a_resume_is_held_to_its_multipliers_or_told_that_it_is_not():
    folder, doubt = fixed(TIED), "could not verify that the weights were trained with"
    tuned, plain = (under(folder, saved, TIED, 3, output_mult=mult) for mult in (4, 1))

    def resume(checkpoint, **options):
        return under(folder, said, resumed, TIED, checkpoint, "first", range(3, 6), **options)

    same = resume(tuned, output_mult=4, init_scale=2)
    assert "verified the first update" in same and doubt not in same
    for options in ({}, {"output_mult": 2}, {"output_mult": 4, "embedding_mult": 2}):
        assert "raised: This checkpoint was trained with --output-mult=4," in resume(
            tuned, **options
        )
    assert f"{doubt} --output-mult=4" in resume(plain, output_mult=4)


def clipped_later(setup, by_torch, dtype=torch.float32):
    model = decoder.build(WIDTH, setup).to(dtype)
    (optimizer,) = decoder.make_optimizers(model, "sgd")
    for step in range(104 if dtype is torch.float32 else 2):
        gradients = [tensor.grad for tensor in decoder.train(model, [], [step]).parameters()]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        if by_torch:
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        elif step > 10:
            for gradient in gradients:
                gradient *= min(1, 0.25 / norm)
        optimizer.step()


def test_other_clipping_that_starts_late_or_cannot_be_read_is_named():
    assert "clipped to a norm of 0.25" in under(fixed(SGD), said, clipped_later, SGD, False)
    assert "clip" not in under(fixed(SGD), said, clipped_later, SGD, True)
    in_bf16 = under(fixed(SGD), said, clipped_later, SGD, False, torch.bfloat16)
    assert "could not verify that SGD's gradients are clipped by torch's" in in_bf16


def test_a_run_is_told_only_what_could_be_wrong_with_it():
    tied, bare = (under(fixed(setup), said, plainly, setup) for setup in (TIED, BARE))
    assert tied.count("could not verify") == tied.count("as they did in the check") == 1
    assert "could not verify that the rescaled weights were untrained" in bare
    assert "could not verify" not in under(fixed(TIED), said, decoder.run, BASE, TIED)


def test_a_width_that_is_told_must_be_the_models():
    assert distance(under(fixed(TIED), weights, plainly, TIED, width=WIDTH), plainly(TIED)) > 0.01
    message = under(fixed(TIED), failure, plainly, TIED, {}, width=WIDTH / 2)
    assert "at width 64 the plan has" in message


def installed_late(folder):
    model = redraw(decoder.build(WIDTH, TIED))
    load_setup(folder).install()
    return decoder.train(model, adamw(model)).state_dict()


def test_it_may_be_installed_after_the_model_is_built():
    ours = under(None, installed_late, fixed(TIED))
    assert distance(ours, under(fixed(TIED), weights, plainly, TIED)) == 0


def hooks_left():
    model = plainly(TIED)
    pickle.dumps(model)
    on_tensors = sum(len(tensor._backward_hooks or ()) for tensor in model.parameters())
    return on_tensors + len(nn.modules.module._global_forward_pre_hooks)


def test_no_hook_stays_on_the_model():
    assert under(fixed(TIED), hooks_left) == 0


def with_hidden_heads(width, seed=0):
    model = decoder.build(width, TIED, seed)
    for block in model.blocks:
        block.attention.n_head = torch.tensor(block.attention.n_head)
    decoder.train(model, adamw(model), range(6))


def test_heads_that_no_attribute_shows_are_named_in_each_run(tmp_path):
    (tmp_path / "mup_setup.py").write_text(fix(with_hidden_heads, tmp_path).text)
    wanted = "could not verify that attention's heads have the size width / 4"
    assert wanted in under(tmp_path, said, with_hidden_heads, WIDTH)
