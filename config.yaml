# Edit this and run `python train.py`; key=value arguments override it. `python train.py --help` lists every key.
# As it stands it trains in about a minute on 2 CPU cores, and runs unchanged on a GPU or on 8 ranks.

data:
  train:                # a file, folder, glob or URL; empty: the Python language reference
  val_fraction: 0.1     # the end of the data is held out, unless you name `val`
  tokenizer: char       # or byte, gpt2, bpe, ...

model:
  arch: fast            # or llama, gpt2
  n_layer: 3
  n_head: 2
  n_embd: 128

training:
  init_from: scratch    # or resume, gpt2, a Hub id, another run
  out_dir: default      # the run goes to runs/default
  batch_size: 16
  gradient_accumulation_steps: 2   # a step is 16 x 2 sequences, on any number of ranks
  block_size: 64
  max_iters: 600
  dropout: 0.0

  optimizer: adamw
  learning_rate: 3e-3
  lr_schedule: cosine
  warmup_iters: 30
  lr_decay_iters: null  # decay over max_iters

  eval_interval: 100    # each evaluation also saves
  eval_iters: 40
  wandb_log: false

  device: auto
  dtype: auto
  compile: auto

outputs:
  pretrained_models: runs
