#!/usr/bin/env bash
# From raw text to a chat model: tokenizer, pretraining, SFT, DPO, evaluation, plot, export.
#   bash examples/text_to_chat.sh                    on 2 CPU cores, from Python's own documentation
#   DEPTH=20 GPUS=8 TEXT=corpus/ CHATS=chats.jsonl PAIRS=pairs.jsonl bash examples/text_to_chat.sh
#   DEPTH=20 GPUS=8 TEXT='hf://datasets/karpathy/climbmix-400b-shuffle/shard_00[01]*.parquet' \
#     CHATS='hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet' bash examples/text_to_chat.sh
# With CHATS and no PAIRS there is no DPO. With neither, both are made from Python's documentation.
# Run it again after an interruption, and each stage goes on where it stopped.
set -euo pipefail
DEPTH=${DEPTH:-2} GPUS=${GPUS:-1} NAME=${NAME:-chat} PYTHON=${PYTHON:-python}
TEXT=${TEXT:-} CHATS=${CHATS:-} PAIRS=${PAIRS:-}
if [ -z "$TEXT" ] || [ -z "$CHATS$PAIRS" ]; then "$PYTHON" examples/python_docs.py "runs/$NAME-data"; fi
if [ -z "$CHATS$PAIRS" ]; then
  echo "note: without CHATS or PAIRS, it learns to answer questions on Python's documentation"
  PAIRS=runs/$NAME-data/pairs.jsonl
fi
TEXT=${TEXT:-runs/$NAME-data/text.jsonl}
CHATS=${CHATS:-$PAIRS} # SFT reads a pair's chosen answer

train() { # STAGE START [key=value ...]
  local launch=("$PYTHON") run="$NAME-$1" start=$2
  [ "$GPUS" -gt 1 ] && launch+=(-m torch.distributed.run --standalone "--nproc_per_node=$GPUS")
  [ -e "runs/$run/config.yaml" ] && start=resume
  "${launch[@]}" train.py configs/gpu.yaml "out_dir=$run" "init_from=$start" "depth=$DEPTH" "block_size=$((64 * DEPTH))" \
    batch_size=16 "gradient_accumulation_steps=$DEPTH" val_fraction=0.02 compile="${COMPILE:-auto}" "${@:3}"
}

train base scratch "data.train=$TEXT" tokenizer=bpe "bpe_vocab_size=$((1024 * DEPTH))" \
  "tokens_per_param=${TOKENS_PER_PARAM:-$((DEPTH < 6 ? 3 : 20))}"
gentle=(optimizer=adamw embedding_lr=null eval_interval=50)
train sft "$NAME-base" objective=sft "data.train=$CHATS" epochs=2 "learning_rate=$((2000 / DEPTH))e-6" "${gentle[@]}"
runs=("$NAME-base" "$NAME-sft") last=$NAME-sft
if [ -n "$PAIRS" ]; then
  train dpo "$last" objective=dpo "data.train=$PAIRS" epochs=1 "learning_rate=$((200 / DEPTH))e-6" nll_loss_coef=0.5 "${gentle[@]}"
  runs+=("$NAME-dpo") last=$NAME-dpo
fi

for run in "${runs[@]}"; do "$PYTHON" -m tools.evaluate "out_dir=$run" dtype=auto; done
"$PYTHON" -m tools.plot "out_dir=$(IFS=, && echo "${runs[*]}")" "to=runs/$NAME.png"
"$PYTHON" -m tools.export "out_dir=$last" "to=runs/$NAME-export" overwrite=true
"$PYTHON" sample.py "out_dir=$last" "prompt=What does close do?"
echo "chat with it: $PYTHON sample.py out_dir=$last"
