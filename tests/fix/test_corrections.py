"""What is derived from a check: all that is wrong, and nothing else."""

from functools import partial

import pytest
import torch
from torch import nn

from mupkit.engines.batches import default_loss
from mupkit.errors import MupkitError
from mupkit.fix.corrections import Correction
from mupkit.standalone.patterns import by_pattern
from tests.fix import decoder
from tests.fix.decoder import Setup
from tests.fix.helpers import fix, under
from tests.helpers import causes, every, hf
from tests.kernels import FusedLinear
from zoo import cases, script
from zoo.builtin import text_batches
from zoo.plain import labelled

NEED_AN_EDIT = {
    "one rate during warm-up": "scheduler",
    "shared minimum rate": "scheduler",
    "shared eta_min": "scheduler",
    "L2 decay": "weight-decay",
    "tiny rate": "not-learning",
    "hidden weights stand still": "not-learning",
    "one width overflows": "non-finite",
    "multiplier under no_grad, under SGD": "multiplier",
}
FAMILIES = (
    "gemma3_text", "llama", "gpt2", "gemma", "qwen3", "mixtral", "olmo2", "gpt_neox", "phi3",
    "falcon", "opt", "bloom", "qwen2_moe", "deepseek_v3", "granite", "gptj",
)  # fmt: skip


def train_zoo(case, width, seed):
    torch.manual_seed(seed)
    script.train(*script.set_up(case, "Transformer", width), ["clipping"])


def corrections(result):
    return {
        name: kind.correction for kind in result.kinds for name in kind.tensors if kind.correction
    }


@pytest.mark.parametrize("case", every(7, cases.FAULTS))
def test_each_fault_of_the_zoo_is_fixed_or_named(case, tmp_path):
    result = fix(partial(train_zoo, case), tmp_path)
    assert result.after.control.verdict == "fail"
    assert result.after.verdict == ("fail" if case in NEED_AN_EDIT else "pass")
    assert next(iter(causes(result.after)), None) == NEED_AN_EDIT.get(case)


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ("one matrix left out", {"probe.weight": Correction(lr=-1, decay=1)}),
        ("1/sqrt(d)", dict.fromkeys(["mixer.a.weight", "mixer.a.bias"], Correction(fold=-0.5))),
        ("input shrunk with width", {"first.weight": Correction(init=0.5)}),
    ],
)
def test_half_done_mup_gets_only_what_it_lacks(case, wanted, tmp_path):
    result = fix(partial(train_zoo, case), tmp_path)
    assert (corrections(result), result.after.verdict) == (wanted, "pass")


@pytest.mark.parametrize("case", every(12, cases.CORRECT))
def test_a_correct_script_is_left_alone(case, tmp_path):
    result = fix(partial(train_zoo, case), tmp_path, seeds=2)
    assert (corrections(result), causes(result.after)) == ({}, [])


def train_family(family, width, seed):
    torch.manual_seed(seed)
    model = hf(family)(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for batch in text_batches() * 2:
        optimizer.zero_grad()
        default_loss(model, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("family", every(len(FAMILIES), FAMILIES))
def test_hugging_faces_families(family, tmp_path):
    result = fix(partial(train_family, family), tmp_path)
    assert (result.after.control.verdict, result.after.verdict) == ("fail", "pass"), result.after
    assert "CONSTANTS = ('init_scale', 'embedding_mult', 'attention_mult', 'output" in result.text


@pytest.mark.parametrize(
    ("setup", "cause", "edit", "constant"),
    [
        (Setup(qk_norm="bare"), "attention-scale", "Use 1/d", "attention_mult"),
        (Setup(norm="bare", tied=True), "multiplier", "Divide it by width", "output_mult"),
    ],
)
def test_what_no_weight_can_absorb_is_named_and_the_rest_is_fixed(
    setup, cause, edit, constant, tmp_path
):
    result = fix(partial(decoder.run, setup=setup), tmp_path)
    assert causes(result.after) == [cause] and edit in result.after.findings[0].mend
    assert f"gave: fail ({cause})" in " ".join(result.text.split())
    assert f"{constant} cannot be set" in result.text


class Recurrent(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.layer, self.head = kind(4, width, batch_first=True), nn.Linear(width, 5)

    def forward(self, x):
        return self.head(self.layer(x.unflatten(1, (3, 4)))[0].mean(1))


def fused_mlp(width):
    hidden = FusedLinear(width)
    nn.init.normal_(hidden.weight, std=0.1)
    return nn.Sequential(nn.Linear(12, width), nn.ReLU(), hidden, nn.ReLU(), nn.Linear(width, 5))


def train_classifier(build, optimizer, width, seed):
    torch.manual_seed(seed)
    model = build(width)
    optimizer = optimizer(model.parameters())
    for x, y in labelled(64, 12) * 2:
        optimizer.zero_grad()
        script.cross_entropy(model, x, y).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torchs_recurrent_layers_under_sgd(kind, tmp_path):
    """Their small input weights hide the readout's fault from the shares."""
    build, sgd = partial(Recurrent, kind=kind), partial(torch.optim.SGD, lr=0.3)
    result = fix(partial(train_classifier, build, sgd), tmp_path, seeds=3)
    assert (result.after.control.verdict, result.after.verdict) == ("fail", "pass"), result.after
    assert corrections(result)["layer.weight_ih_l0"] == Correction(init=0.5, lr=1, decay=-1)
    assert "layer.weight_hh_l0" not in corrections(result)


def test_a_matrix_that_only_a_kernel_reads_is_fixed_as_a_hidden_one(tmp_path):
    adamw = partial(torch.optim.AdamW, lr=2e-3)
    result = fix(partial(train_classifier, fused_mlp, adamw), tmp_path, seeds=3)
    assert (result.after.control.verdict, result.after.verdict) == ("fail", "pass"), result.after
    assert corrections(result)["2.weight"] == Correction(init=-0.5, lr=-1, decay=1, eps=-1)


def warm_up_at_one_rate(width, seed, warm_up=100):
    """Its groups are right, and only its warm-up is wrong, which is all that a check sees."""
    model, optimizer, _, batches = script.set_up("table 8", "Transformer", width)
    own = [group["lr"] for group in optimizer.param_groups]
    for step, (x, y) in enumerate(batches * 2):
        for group, lr in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = max(own) if step < warm_up else lr
        optimizer.zero_grad()
        script.cross_entropy(model, x, y).backward()
        optimizer.step()


def stops_after_its_warm_up():
    warm_up_at_one_rate(128, 0)
    with pytest.raises(ValueError, match="would be applied twice"):
        warm_up_at_one_rate(128, 0, warm_up=6)


def test_a_schedule_that_is_wrong_only_at_first_stops_the_run_when_it_turns_right(tmp_path):
    result = fix(warm_up_at_one_rate, tmp_path)
    assert (causes(result.after.control), result.after.verdict) == (["scheduler"], "pass")
    (tmp_path / "mup_setup.py").write_text(result.text)
    under(tmp_path, stops_after_its_warm_up)


def train_by_hand(width, seed):
    model = decoder.build(width, Setup(), seed)
    for step in range(6):
        model.zero_grad()
        decoder.loss_on(model, decoder.batch(step)).backward()
        for tensor in model.parameters():
            tensor.data -= 0.05 * tensor.grad


def test_an_update_by_hand_is_refused_with_the_edit(tmp_path):
    with pytest.raises(MupkitError, match=r"Step it with a torch\.optim\.Optimizer"):
        fix(train_by_hand, tmp_path)


def test_like_tensors_share_a_pattern_and_others_keep_apart():
    kinds = {f"net._orig_mod.h.{i}.mlp.{j}.weight": j for i in range(2) for j in (0, 2)}
    kinds |= {f"h.{i}.norm.weight": "norm" for i in range(2)} | {"norm.weight": "last"}
    kinds |= {f"h.{i}.experts.{j}.up.weight": "expert" for i in range(2) for j in range(2)}
    kinds |= {"0.weight": "first", "1.weight": "second", "gains.0": "one", "gains.1": "one"}
    groups = by_pattern(list(kinds), lambda names: len({kinds[name] for name in names}) == 1)
    assert {pattern: len(names) for pattern, names in groups.items()} == {
        "mlp.0.weight": 2, "mlp.2.weight": 2, "h.*.norm.weight": 2, "norm.weight": 1,
        "experts.*.up.weight": 4, "0.weight": 1, "1.weight": 1, "gains.0": 1, "gains.1": 1,
    }  # fmt: skip
