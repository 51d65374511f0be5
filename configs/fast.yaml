# The quickest way to a good loss on a CPU: a few seconds on 2 cores. For a better model, see laptop.yaml.
data:
  tokenizer: char
model:
  arch: fast
  n_layer: 1
  n_head: 1
  n_embd: 96
  n_hidden: 192
  ngram_rows: 16384
training:
  out_dir: fast
  block_size: 64
  batch_size: 32
  gradient_accumulation_steps: 1
  max_iters: 48
  dropout: 0.0
  optimizer: muon
  muon_lr: 0.035
  momentum: 0.8
  learning_rate: 0.02
  embedding_lr: 0.15
  beta1: 0.5
  grad_clip: 0
  lr_schedule: warmup_stable_decay
  warmup_iters: 0
  decay_fraction: 0.7
  lr_decay_iters: null
  min_lr: 0
  eval_at_start: false
  eval_tokens: 0
