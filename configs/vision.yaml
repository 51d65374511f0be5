# A tiny decoder learns to answer questions about pictures:
#   python examples/shapes.py shapes && python train.py configs/vision.yaml
# With init_from=A_CHAT_MODEL freeze_decoder=true, only the projector learns.
data:
  train: shapes/train.jsonl
  val: shapes/val.jsonl
  tokenizer: char
model:
  arch: llama
  n_layer: 2
  n_head: 4
  n_embd: 128
  vision_encoder: facebook/dinov2-small
  image_size: 56   # 16 patches
training:
  objective: sft
  out_dir: vision
  block_size: 96
  batch_size: 16
  gradient_accumulation_steps: 1
  max_iters: 300
  dropout: 0.0
  learning_rate: 1e-3
  warmup_iters: 20
  lr_decay_iters: null
  eval_interval: 100
