# GPT-NeoX-20B's shape, with an init that already shrinks with width and depth.
num_layers: 4
hidden_size: 256
num_attention_heads: 4
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
no_weight_tying: true
init_method: small_init
output_layer_init_method: wang_init
mup_base_width: 64
