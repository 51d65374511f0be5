# The size of GPT-2 124M on FineWeb:  torchrun --standalone --nproc_per_node=8 train.py configs/fineweb.yaml
# It fetches what it needs, about 5 GB. It has not been run in full, so its loss is not known.
data:
  train: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_train_*.bin
  max_files: auto   # as many shards of 100M tokens as max_tokens needs
  val: hf://datasets/kjj0/fineweb10B-gpt2/fineweb_val_000000.bin
  val_tokens: 10485760   # the customary ones
  tokenizer: gpt2
model:
  depth: 12   # the size dial: 12 blocks of width 768
  ngram: 1   # no table, so that the size compares
training:
  out_dir: fineweb
  max_tokens: 2.5e9   # 20 for each parameter
  block_size: 1024
  batch_size: 32
  gradient_accumulation_steps: 16   # 524,288 tokens per step
  dropout: 0.0
  eval_interval: 250
  eval_tokens: 0   # all of val_tokens
evaluation:
  target_loss: 3.28   # of llm.c's GPT-2 124M, after 10B tokens
