import json

import pandas as pd
import pytest
import torch
import transformers

import mupkit
from mupkit.proxy.check import Check
from mupkit.proxy.config import read_config
from mupkit.proxy.engine import EngineOptions
from mupkit.proxy.models import load_model
from mupkit.proxy.own_code import OwnCode
from tests.cli.helpers import run
from tests.helpers import every
from tests.proxy.helpers import SMALL, sweep, train, write


def sizes(width, heads, kv_heads, inner, **more):
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"hidden_size": width, "intermediate_size": inner, **counts, **more}


PUBLISHED = {
    "Llama-3-8B": ("llama", sizes(4096, 32, 8, 14336)),
    "Llama-2-7B": ("llama", sizes(4096, 32, 32, 11008)),
    "Qwen3-0.6B": ("qwen3", sizes(1024, 16, 8, 3072, head_dim=128)),
    "Qwen2.5-0.5B": ("qwen2", sizes(896, 14, 2, 4864)),
    "SmolLM2-135M": ("llama", sizes(576, 9, 3, 1536)),
    "Gemma-2-2B": ("gemma2", sizes(2304, 8, 4, 9216, head_dim=256)),
    "Gemma-3-1B": ("gemma3_text", sizes(1152, 4, 1, 6912, head_dim=256)),
    "Mixtral-8x7B": ("mixtral", sizes(4096, 32, 8, 14336)),
}


def save(kind, values):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **values)
    config.save_pretrained("model")
    return config


def shapes(model):
    return {name: tuple(p.shape) for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", every(5, PUBLISHED))
def test_config_at_its_own_width_is_planned_as_it_is(name, here, capsys):
    kind, values = PUBLISHED[name]
    config = save(kind, values | {"vocab_size": 512})
    status, _, errors = run(capsys, "plan", "--model", "hf:model/config.json", "--out", "plan")
    assert (status, errors) == (0, "")
    with torch.device("meta"):
        expected = shapes(transformers.AutoModelForCausalLM.from_config(config))
    tensors = mupkit.Plan.load("plan/plan.json").tensors
    assert {name: tensor.shape for name, tensor in tensors.items()} == expected


def test_proxy_keeps_the_ratios_that_it_can_and_names_the_rest(here):
    save("qwen3", sizes(1024, 16, 4, 2816, head_dim=128))

    def proxy(**overrides):
        config = read_config([], None, {"mupkit_model": "hf:model", **overrides})
        return load_model(config, 256, proxy=[64, 128])

    narrow = proxy().at(64).config
    assert (narrow.intermediate_size, narrow.head_dim * narrow.num_attention_heads) == (176, 128)
    assert narrow.num_attention_heads == 4 * narrow.num_key_value_heads
    assert proxy().changed_ratios([64, 128]) == []
    assert proxy(mup_grow="heads").changed_ratios([64]) == [
        "heads / key-value heads is 4 in the config, and 2 at width 64."
    ]


@pytest.mark.parametrize("flag", ["--fold", "--no-fold"])
def test_train_exports_the_configs_own_architecture(flag, here, capsys):
    values = sizes(48, 6, 2, 100, head_dim=16, vocab_size=256, eos_token_id=[1, 2])
    save("qwen3", values)
    line = f"train --model hf:model --base-width 24 --steps 2 {SMALL} {flag} --out o"
    assert run(capsys, *line.split())[0] == 0
    exported = json.loads((here / "o/huggingface/config.json").read_text())
    assert {key: exported[key] for key in values} == values


@pytest.mark.parametrize("flags", [[], ["--no-fold"]])
@pytest.mark.parametrize(
    ("width", "heads", "kv_heads"), every(3, [(4096, 32, 8), (8192, 64, 8), (4096, 32, 1)])
)
def test_neox_config_with_grouped_queries_is_planned(width, heads, kv_heads, flags, here, capsys):
    counts = f"hidden_size: {width}, num_attention_heads: {heads}, num_kv_heads: {kv_heads}"
    write("big.yml", f"{{num_layers: 2, {counts}, pos_emb: rotary, activation: swiglu}}")
    status, _, errors = run(capsys, "plan", "--config", "big.yml", "--out", "plan", *flags)
    assert (status, errors) == (0, "")
    plan = mupkit.Plan.load("plan/plan.json")
    fused = plan.tensors["layers.0.attention.query_key_value.weight"]
    assert (fused.shape, plan.folded) == ((width + 2 * 128 * kv_heads, width), not flags)


def test_hooked_run_has_the_same_losses_and_is_another_run(here, capsys):
    write("unclipped.yml", "gradient_clipping: 0")
    flags = "--base-width 8 --config unclipped.yml"
    for out, form in (("default", ""), ("hooked", "--no-fold")):
        status, printed = train(capsys, f"{flags} {form}", out)
        assert (status, "folded muP" in printed) == (0, not form)
    default, hooked = (
        pd.read_json(f"{o}/metrics.jsonl", lines=True) for o in ("default", "hooked")
    )
    pd.testing.assert_frame_equal(default, hooked, rtol=1e-5)
    status, printed = train(capsys, flags, "hooked")
    assert status == 2
    assert "mup_fold was False and is True" in printed


def test_clipped_sgd_gets_hooks_and_refuses_to_fold(here, capsys):
    status, printed = train(capsys, "--base-width 8 --optimizer sgd", "hooked")
    assert (status, "folded muP" in printed) == (0, False)
    status, printed = train(capsys, "--base-width 8 --optimizer sgd --fold", "folded")
    assert (status, "gradient_clipping to 0" in printed) == (2, True)


@pytest.mark.slow
def test_sweep_and_check_take_fold(here, capsys):
    assert sweep(capsys, "--fold")[0] == 0
    assert "mup_fold: true" in (here / "o/target.yml").read_text()
    check = ["check", "--widths", "32", "64", "128", "--seeds", "1", "--fold", "--out", "checked"]
    assert run(capsys, *check)[0] == 0
    assert mupkit.Report.load("checked").settings["folded"]


def test_model_that_is_checked_as_it_is_cannot_be_folded(here, capsys):
    status, _, errors = run(capsys, "check", "--fold", "--as-is")
    assert status == 2
    assert "--fold needs mupkit's own patch" in errors


def test_plain_control_gets_muons_groups_at_every_depth(here):
    config = read_config([], None, {"optimizer": "muon"})
    recipe = Check(config, OwnCode(), [16, 32], [1, 2], 1, EngineOptions(), None).recipe
    for depth in (1, 2):
        groups = recipe.optimizer(recipe.model.at(16, depth)).param_groups
        assert sum(len(group["params"]) for group in groups if group.get("use_muon")) == 4 * depth
