"""The built-in model's weights, as Hugging Face's `GPTNeoXForCausalLM`."""

from typing import Any

import torch
from torch import Tensor

from mupkit.errors import MupkitError, require
from mupkit.neox.settings import GATED, Architecture


def _missing_feature(config: Architecture) -> str | None:
    """Return what Hugging Face's GPT-NeoX lacks for this architecture, if anything."""
    lacks = {
        "positions other than rotary": config.pos_emb != "rotary",
        "query-key norms": config.use_qk_layernorm,
        "RMSNorm": config.norm != "layernorm",
        f"the activation {config.activation}": config.activation in (*GATED, "softsign"),
        "grouped queries": config.kv_heads != config.num_attention_heads,
        "a sliding window": config.sliding_window_width is not None,
    }
    return next((feature for feature, needed in lacks.items() if needed), None)


def to_huggingface(config: Architecture, weights: dict[str, Tensor]) -> Any:
    """Return the model. Its matrices are the given float32 tensors, so no copy is held."""
    if feature := _missing_feature(config):
        raise MupkitError(f"Hugging Face's GPT-NeoX does not support {feature}.")
    transformers = require("transformers", "hf")
    theirs = transformers.GPTNeoXConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_attention_heads,
        intermediate_size=config.mlp_size,
        hidden_act=config.activation,
        rotary_pct=config.rotary_pct,
        rotary_emb_base=config.rotary_emb_base,
        max_position_embeddings=config.max_position_embeddings or config.seq_length,
        layer_norm_eps=config.layernorm_epsilon,
        use_parallel_residual=config.gpt_j_residual,
        tie_word_embeddings=not config.no_weight_tying,
    )
    with torch.device("meta"):
        model = transformers.GPTNeoXForCausalLM(theirs)
    device = weights["embed_in.weight"].device
    state = {}
    for key, tensor in model.state_dict().items():
        name = key.removeprefix("gpt_neox.") if key.startswith("gpt_neox.") else "embed_out.weight"
        # One norm may serve both branches, and a bias that the model lacks is zero.
        shared = name.replace("post_attention_layernorm", "input_layernorm")
        found = weights.get(name, weights.get(shared))
        found = torch.zeros_like(tensor, device=device) if found is None else found.float()
        state[key] = found.clone() if found.ndim == 1 else found  # the format shares no tensor
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    model.gpt_neox.rotary_emb = type(model.gpt_neox.rotary_emb)(theirs).to(device)
    return model.eval()
