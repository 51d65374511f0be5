# Teach a chat model to call tools:  python examples/tool_calls.py write tool-calls && python train.py configs/tools.yaml
data:
  train: tool-calls/train.jsonl
  val: tool-calls/val.jsonl
  chat_template: examples/tool_calls.jinja
training:
  objective: sft
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  out_dir: tools
  batch_size: 4
  epochs: 1
  learning_rate: auto   # 1e-3 for this model under LoRA
  eval_interval: 30
  block_size: auto
  gradient_accumulation_steps: 1
  dropout: 0.0
  warmup_ratio: 0.05
  lr_decay_iters: null
  eval_tokens: 0
adapter:
  lora_rank: 8
