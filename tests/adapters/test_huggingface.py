from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import transformers

import mupkit
from mupkit import MupkitWarning, parametrize, plan_of
from mupkit.adapters.hf_trainer import MupTrainer
from tests.helpers import (
    FAMILIES,
    TOKENS,
    check_patched,
    check_plain,
    differ,
    distance,
    every,
    hf,
    one_each,
    perturb,
    python,
    seeded,
    train,
)
from zoo.builtin import text_batches

EAGER_ONLY = ("bloom", "gemma2")
pytestmark = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
hooked = partial(parametrize, fold=False)
DATA = [{"input_ids": x, "labels": x} for x, _ in text_batches()]


@pytest.mark.parametrize(
    ("family", "attention"), every(5, one_each(product(FAMILIES, ["sdpa", "eager"])))
)
def test_family_passes_and_its_control_fails(family, attention):
    head_size = 16 if attention == "eager" else None
    build = hf(family, head_size, "eager" if family in EAGER_ONLY else attention)
    report = check_patched(build, widths=[64, 128, 256], data=DATA, steps=2)
    assert report.verdict == "pass", report
    assert "attention logits" in set(report.frame["kind"])
    assert check_plain(build, widths=[64, 128], data=DATA, steps=2, seeds=1).verdict == "fail"


@pytest.mark.parametrize("family", every(5, [*FAMILIES, "gemma3_text", "olmo2", "phi3"]))
def test_export_kernels_and_labels_all_give_the_same_logits(family):
    eager = hf(family, attention="eager")
    model, plain = (
        perturb(hooked(eager, 128, 64, embedding_mult=2.0)).eval(),
        eager(128).eval(),
    )
    fused = hooked(hf(family), 128, 64, embedding_mult=2.0).eval()
    fused.load_state_dict(model.state_dict())
    plain.load_state_dict(mupkit.export_state_dict(model))
    expected = model(TOKENS).logits
    for logits in (plain(TOKENS).logits, fused(TOKENS).logits, model(TOKENS, labels=TOKENS).logits):
        torch.testing.assert_close(logits, expected, atol=5e-5, rtol=1e-4)
    plain.load_state_dict(model.state_dict())
    assert differ(plain(TOKENS).logits, expected, by=1e-2)


def test_output_mult_covers_a_bias_that_the_readout_shares_with_its_parent():
    logits = []
    for mult in (1.0, 3.0):
        model = seeded(hooked, hf("bert"), 64, 32, output_mult=mult).eval()
        torch.nn.init.ones_(model.cls.predictions.bias)
        logits.append(model(TOKENS).logits)
    torch.testing.assert_close(logits[1], 3 * logits[0])


def test_scale_on_the_queries_is_not_blamed_on_their_bias():
    report = mupkit.coord_check(
        lambda width: hooked(hf("opt"), width, 64),
        [64, 128, 256],
        data=DATA,
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        steps=2,
        seeds=1,
    )
    assert [finding.cause for finding in report.findings] == ["learning-rate"]


def test_roles_of_routers_experts_and_fixed_keys():
    tensors = plan_of(parametrize(hf("mixtral"), 128, 64)).tensors
    assert tensors["model.layers.0.mlp.gate.weight"].role == "router"
    assert tensors["model.layers.0.mlp.experts.down_proj"].role == "hidden"

    def one_kv_head(width):
        sizes = {
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_attention_heads": width // 16,
        }
        config = transformers.LlamaConfig(
            **sizes, num_key_value_heads=1, num_hidden_layers=1, vocab_size=256
        )
        return transformers.LlamaForCausalLM(config)

    plan = plan_of(parametrize(one_kv_head, 128, 64))
    assert plan.tensors["model.layers.0.self_attn.k_proj.weight"].role == "hidden"
    assert [m.module for m in plan.multipliers] == ["lm_head"]
    assert check_patched(one_kv_head, data=DATA).verdict == "pass"


@pytest.mark.slow
def test_saved_model_generates_without_mupkit(tmp_path):
    expected = {}
    for family in ("gpt2", "qwen3", "gemma"):
        model = perturb(hooked(hf(family), 128, 64)).eval()
        model.save_pretrained(tmp_path / family)
        text = model.generate(TOKENS, max_new_tokens=5, do_sample=False)
        expected[family] = model(TOKENS).logits.detach(), text
    torch.save((TOKENS, expected), tmp_path / "expected.pt")
    script = """
import sys, torch, transformers
sys.modules["mupkit"] = None
tokens, expected = torch.load("expected.pt")
for family, (logits, text) in expected.items():
    model = transformers.AutoModelForCausalLM.from_pretrained(family)
    torch.testing.assert_close(model(tokens).logits, logits, atol=5e-5, rtol=1e-4)
    assert torch.equal(model.generate(tokens, max_new_tokens=5, do_sample=False), text)
"""
    result = python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_saving_raw_weights_warns_and_keeps_the_plan(tmp_path):
    model = perturb(hooked(hf("llama"), 128, 64)).eval()
    with pytest.warns(MupkitWarning, match="other logits"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    mupkit.apply_plan(loaded, tmp_path / "mupkit_plan.json")
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


def test_inner_model_is_saved_with_its_attention_scale(tmp_path):
    inner = perturb(hooked(hf("llama"), 128, 32)).eval().model
    inner.save_pretrained(tmp_path)
    loaded, expected = transformers.AutoModel.from_pretrained(tmp_path), inner(TOKENS)[0]
    torch.testing.assert_close(loaded(TOKENS)[0], expected, atol=5e-5, rtol=1e-4)
    loaded.load_state_dict(inner.state_dict())
    assert differ(loaded(TOKENS)[0], expected, by=1e-2)


def test_trainer_resumes_from_its_checkpoint_and_saves_a_plain_model(tmp_path):
    args = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=1e-2, save_steps=2, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in DATA[0]["input_ids"]]
    whole, resumed = (
        MupTrainer(hooked(hf("gpt2"), 128, 32), args, train_dataset=rows) for _ in range(2)
    )
    with pytest.warns(MupkitWarning, match="other logits"):
        whole.train()
        resumed.train(str(tmp_path / "checkpoint-2"))
    assert distance(whole.model, resumed.model) < 1e-5
    resumed.save_model()
    assert not (tmp_path / "mupkit_plan.json").exists()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(TOKENS).logits, resumed.model.eval()(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_flex_attention_gets_the_plan_of_sdpa():
    kernels = ("flex_attention", "sdpa")
    flex, sdpa = (parametrize(hf("llama", attention=kernel), 128, 64) for kernel in kernels)
    assert mupkit.plan_of(flex) == mupkit.plan_of(sdpa)


@pytest.mark.slow
def test_compiles_as_one_graph():
    model = parametrize(hf("gemma"), 128, 64).eval()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(("trainer", "right"), [(MupTrainer, True), (transformers.Trainer, False)])
def test_trainer_uses_the_right_rates_or_is_stopped(trainer, right, fold, tmp_path):
    model, reference = (seeded(parametrize, hf("llama"), 128, 32, fold=fold) for _ in range(2))
    optimizer = mupkit.make_optimizer(reference, "adamw", 1e-3, weight_decay=0.0)
    train(reference, optimizer, DATA[:1] * 3)
    args = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=1e-3, lr_scheduler_type="constant", max_grad_norm=0,
        per_device_train_batch_size=4, save_strategy="no", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in DATA[0]["input_ids"]]
    with nullcontext() if right else pytest.raises(mupkit.MupkitError, match="MupTrainer"):
        trainer(model, args, train_dataset=rows).train()
    assert (distance(model, reference) < 2e-4) == right
