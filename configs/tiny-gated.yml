# Llama's shape. The head size stays fixed, so the number of heads grows.
num_layers: 2
hidden_size: 256
num_attention_heads: 8
num_kv_heads: 4
pos_emb: rotary
norm: rmsnorm
activation: swiglu
expansion_factor: 8  # a gated MLP's inner size is a third of this
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
mup_grow: heads
mup_base_width: 64
