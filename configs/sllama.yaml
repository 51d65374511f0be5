# A tiny Llama whose six blocks share one set of weights. Every training key not named here keeps its default.
data:
  tokenizer: gpt2
model:
  arch: llama
  n_layer: 6
  n_head: 4
  n_embd: 64
  n_hidden: 192
  tie_embeddings: false
training:
  out_dir: sllama
  layer_sharing: true
