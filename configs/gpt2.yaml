# GPT-2 124M with the hyperparameters of nanoGPT's train_gpt2.py: 300B tokens, meant for 8 GPUs.
#   torchrun --standalone --nproc_per_node=8 train.py configs/gpt2.yaml data.train=CORPUS
# docs/data.md shows it on FineWeb.
data:
  tokenizer: gpt2
model:
  arch: gpt2
  n_layer: 12
  n_head: 12
  n_embd: 768
training:
  out_dir: gpt2-124m
  block_size: 1024
  batch_size: 60   # for 80 GB; for less, 12 with 40 below is the same run
  gradient_accumulation_steps: 8   # 491,520 tokens per step
  max_iters: 600000
  dropout: 0.0
  learning_rate: 6e-4   # 2,000 steps of warm-up and a cosine down to a tenth, which follow any other budget
  weight_decay: 0.1
  eval_interval: 1000
  eval_tokens: 2457600
