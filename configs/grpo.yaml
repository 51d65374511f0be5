# Reinforce right answers:  python train.py configs/grpo.yaml data.train=sorting.jsonl     (after sorting.yaml)
# For GSM8K, start from a chat model and raise block_size and max_new_tokens.
training:
  objective: grpo
  init_from: sorting
  out_dir: grpo
  block_size: 64
  batch_size: 128   # completions: 16 prompts x 8
  gradient_accumulation_steps: 1
  max_iters: 300
  learning_rate: 3e-4
  warmup_iters: 10
  lr_decay_iters: null
  eval_interval: 100
grpo:
  reward_fn: answer
  group_size: 8
  max_new_tokens: 7
  kl_weight: 0.01
