# GPT-2's shape: learned positions, and one table for the embedding and the readout.
num_layers: 2
hidden_size: 128
num_attention_heads: 4
pos_emb: learned
no_weight_tying: false
