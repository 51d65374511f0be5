# One consumer GPU of 12 GB or more:  python train.py configs/gpu.yaml data.train=CORPUS
# It wants about a billion tokens. dry_run=true tells the time and memory first.
data:
  tokenizer: gpt2
  val_fraction: 0.01
model:
  depth: 8   # the size dial
training:
  out_dir: gpu
  block_size: 1024
  batch_size: 16
  gradient_accumulation_steps: 8
  dropout: 0.0
  eval_tokens: 819200
