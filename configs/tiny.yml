# The default model: rotary positions, an untied readout, and heads that grow in size.
num_layers: 2
hidden_size: 128
num_attention_heads: 4
pos_emb: rotary
no_weight_tying: true
