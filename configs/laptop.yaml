# A good small model of your text, in a minute or two on 2 CPU cores. Raise max_iters if you have more text and time.
data:
  tokenizer: char
model:
  depth: 2   # the size dial
  ngram_rows: 32768   # characters have few n-grams
training:
  out_dir: laptop
  block_size: 64
  batch_size: 32
  gradient_accumulation_steps: 1
  max_iters: 1200
  dropout: 0.0
  eval_interval: 300
  eval_tokens: 0
