data_path: corpus.txt
gradient_accumulation_steps: 1
hidden_size: 8
min_lr: 0.0
mup_attn_temp: 1.0
mup_base_width: 4
mup_embedding_mult: 1.0
mup_grow: head_size
mup_init_scale: 1.0
mup_output_temp: 1.0
mupkit_model: "tests.release.own_code:build"
mupkit_tuned_at:
  seq_length: 8
  train_batch_size: 2
  train_iters: 4
mupkit_version: 1
optimizer:
  params:
    lr: 0.01
  type: adam
padded_vocab_size: 256
seq_length: 8
train_batch_size: 2
train_iters: 4
use_mup: true
warmup: 0.1
