# Move the sft run toward preferred answers:  python train.py configs/dpo.yaml data.train=pairs.jsonl
training:
  objective: dpo
  init_from: sft
  out_dir: dpo
  batch_size: 8   # pairs
  epochs: 0.5
  learning_rate: auto   # 2e-4 for this model under LoRA
  eval_interval: 100
  block_size: auto   # as long as the rows need
  gradient_accumulation_steps: 1
  dropout: 0.0
  warmup_ratio: 0.05
  lr_decay_iters: null
  eval_tokens: 0
adapter:
  lora_rank: 8
dpo:
  beta: 0.1
  nll_loss_coef: 0.2   # keeps the chosen answers likely
