num_layers: 1
hidden_size: 8
num_attention_heads: 2
pos_emb: rotary
padded_vocab_size: 128
eval_iters: 2
mup_output_temp: 2
