# A tiny model that half knows how to add, as the start for grpo.yaml:
#   python examples/arithmetic.py sums.jsonl && python train.py configs/sums.yaml data.train=sums.jsonl
data:
  tokenizer: char
model:
  depth: 2
  ngram: 1
training:
  objective: sft
  out_dir: sums
  block_size: 64
  batch_size: 32
  gradient_accumulation_steps: 1
  max_iters: 150
  dropout: 0.0
