import pytest
import torch
import transformers

from mupkit.neox.to_huggingface import to_huggingface
from tests.helpers import (
    TOKENS,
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
