# Eight 80 GB GPUs:  torchrun --standalone --nproc_per_node=8 train.py configs/node.yaml
# It wants about nine billion tokens. dry_run=true tells the disk, time and memory first.
data:
  train: hf://datasets/karpathy/climbmix-400b-shuffle/shard_00[01]*.parquet   # the first 200 shards, about 20 GB
  tokenizer: gpt2
  val_fraction: 0.002
model:
  depth: 20   # the size dial; at this size it has no n-gram table
training:
  out_dir: node
  block_size: 2048
  batch_size: 16
  gradient_accumulation_steps: 16
  dropout: 0.0
  eval_tokens: 2097152
parallel:
  strategy: zero1   # each rank orthogonalises only its own matrices
