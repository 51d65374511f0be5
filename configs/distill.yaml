# A small student learns from the laptop run:  python train.py configs/distill.yaml data.train=THE_SAME_TEXT
data:
  tokenizer: char   # for a teacher with another tokenizer, name the teacher here too
model:
  depth: 1
training:
  objective: distill
  out_dir: student
  block_size: 64
  batch_size: 16
  gradient_accumulation_steps: 1
  max_iters: 500
  dropout: 0.0
  eval_tokens: 0
distill:
  teacher: laptop
  kd_coef: 0.7
