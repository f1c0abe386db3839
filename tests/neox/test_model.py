import pytest
import torch
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from mupkit.neox.model import alibi_slopes, visible_keys
from mupkit.neox.to_huggingface import to_huggingface
from tests.helpers import (
    TOKENS,
    check_patched,
    check_plain,
    perturb,
)
from zoo.builtin import neox


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gpt_j_residual": True, "rotary_pct": 0.25},
        {"no_weight_tying": False, "rotary_emb_base": 500, "use_bias_in_mlp": False},
    ],
)
def test_builtin_model_gives_the_logits_of_gpt_neox(settings):
    model = perturb(neox(**settings)(64)).eval()
    theirs = to_huggingface(model.config, model.state_dict())
    assert type(theirs) is transformers.GPTNeoXForCausalLM
    mask = torch.arange(12) >= torch.tensor([[0], [5]])
    torch.testing.assert_close(model(TOKENS), theirs(TOKENS).logits, atol=1e-5, rtol=1e-4)
    padded = theirs(TOKENS, attention_mask=mask).logits
    torch.testing.assert_close(model(TOKENS, mask)[mask], padded[mask], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("heads", [4, 6])
def test_alibi_has_the_slopes_of_bloom_and_hides_the_future(heads):
    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert alibi_slopes(heads) == pytest.approx(theirs.tolist())
    attention = perturb(neox(8, pos_emb="alibi")(8 * heads)).layers[0].attention
    x = torch.randn(2, 12, 8 * heads)
    q, k, v = attention.query_key_value(x).view(2, 12, heads, 3, 8).permute(3, 0, 2, 1, 4)
    future = torch.full((12, 12), -torch.inf).triu(1)
    scores = q @ k.mT / 8**0.5 + theirs[:, None, None] * torch.arange(12) + future
    expected = attention.dense((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
    torch.testing.assert_close(attention(x, None), expected)
    torch.testing.assert_close(attention(x, visible_keys(TOKENS, None, None)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"pos_emb": "alibi", "head_size": 8}, marks=pytest.mark.slow),
        pytest.param({"use_qk_layernorm": True}, marks=pytest.mark.slow),
        {"use_qk_layernorm": True, "norm": "rmsnorm", "pos_emb": "alibi"},
    ],
)
def test_alibi_and_query_key_norms_pass_patched_and_fail_plain(settings):
    build, widths = neox(num_layers=1, **settings), [32, 64, 128]
    report = check_patched(build, widths=widths, options={"attention_mult": 2.0, "fold": True})
    assert report.verdict == "pass", report
    assert check_plain(build, widths=widths, seeds=1).verdict == "fail"
    assert hasattr(build(32).layers[0].attention, "qk_layernorm") == (
        "use_qk_layernorm" in settings
    )
