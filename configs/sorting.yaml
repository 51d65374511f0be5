# A tiny model that has begun to sort digits, as the start for grpo.yaml:
#   python examples/sorting.py sorting.jsonl && python train.py configs/sorting.yaml data.train=sorting.jsonl
data:
  tokenizer: char
model:
  depth: 2
  ngram: 1
training:
  objective: sft
  out_dir: sorting
  block_size: 64
  batch_size: 32
  gradient_accumulation_steps: 1
  max_iters: 24
  dropout: 0.0
