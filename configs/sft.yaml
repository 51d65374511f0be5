# Teach a base model to answer, with LoRA:  python train.py configs/sft.yaml data.train=conversations.jsonl
training:
  objective: sft
  init_from: HuggingFaceTB/SmolLM2-135M
  out_dir: sft
  batch_size: 16
  epochs: 1
  learning_rate: auto   # 1e-3 for this model under LoRA
  eval_interval: 50
  block_size: auto   # as long as the rows need
  gradient_accumulation_steps: 1
  dropout: 0.0
  warmup_ratio: 0.05
  lr_decay_iters: null
  eval_tokens: 0
adapter:
  lora_rank: 8
