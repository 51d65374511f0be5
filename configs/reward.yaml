# A model that scores answers:  python train.py configs/reward.yaml data.train=pairs.jsonl
training:
  objective: reward
  init_from: HuggingFaceTB/SmolLM2-135M
  out_dir: reward
  batch_size: 8   # pairs
  epochs: 0.5
  learning_rate: auto   # 5e-4 for this model under LoRA
  eval_interval: 100
  block_size: auto   # as long as the rows need
  gradient_accumulation_steps: 1
  dropout: 0.0
  warmup_ratio: 0.05
  lr_decay_iters: null
  eval_tokens: 0
adapter:
  lora_rank: 8
reward:
  downscale_weight: true
