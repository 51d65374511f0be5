#!/usr/bin/env bash
# From raw text to a chat model: tokenizer, pretraining, SFT, DPO, evaluation, plot, export.
#   bash examples/text_to_chat.sh                    on 2 CPU cores, from Python's own documentation
#   DEPTH=20 GPUS=8 TEXT=corpus/ CHATS=chats.jsonl PAIRS=pairs.jsonl bash examples/text_to_chat.sh
# Run it again after an interruption, and each stage goes on where it stopped.
set -euo pipefail
DEPTH=${DEPTH:-2} GPUS=${GPUS:-1} NAME=${NAME:-chat} PYTHON=${PYTHON:-python}
if [ -z "${TEXT:-}" ] || [ -z "${PAIRS:-}" ]; then "$PYTHON" examples/python_docs.py "runs/$NAME-data"; fi
table=(ngram=1) # the default text is small and is read many times, and an n-gram table would learn it by heart
[ -n "${TEXT:-}" ] && table=(ngram=3)
TEXT=${TEXT:-runs/$NAME-data/text.jsonl} PAIRS=${PAIRS:-runs/$NAME-data/pairs.jsonl}
CHATS=${CHATS:-$PAIRS} # SFT reads a pair's chosen answer

train() { # STAGE START [key=value ...]
  local launch=("$PYTHON") run="$NAME-$1" start=$2
  [ "$GPUS" -gt 1 ] && launch+=(-m torch.distributed.run --standalone "--nproc_per_node=$GPUS")
  [ -e "runs/$run/config.yaml" ] && start=resume
  "${launch[@]}" train.py configs/gpu.yaml "out_dir=$run" "init_from=$start" "depth=$DEPTH" "block_size=$((64 * DEPTH))" \
    batch_size=16 "gradient_accumulation_steps=$DEPTH" val_fraction=0.02 compile="${COMPILE:-auto}" "${@:3}"
}

train base scratch "data.train=$TEXT" tokenizer=bpe "bpe_vocab_size=$((1024 * DEPTH))" "${table[@]}" \
  "tokens_per_param=${TOKENS_PER_PARAM:-$((DEPTH < 6 ? 3 : 20))}"
gentle=(optimizer=adamw embedding_lr=null eval_interval=50)
train sft "$NAME-base" objective=sft "data.train=$CHATS" epochs=2 "learning_rate=$((2000 / DEPTH))e-6" "${gentle[@]}"
train dpo "$NAME-sft" objective=dpo "data.train=$PAIRS" epochs=1 "learning_rate=$((200 / DEPTH))e-6" nll_loss_coef=0.5 "${gentle[@]}"

for stage in base sft dpo; do "$PYTHON" -m tools.evaluate "out_dir=$NAME-$stage" dtype=auto; done
"$PYTHON" -m tools.plot "out_dir=$NAME-base,$NAME-sft,$NAME-dpo" "to=runs/$NAME.png"
"$PYTHON" -m tools.export "out_dir=$NAME-dpo" "to=runs/$NAME-export" overwrite=true
"$PYTHON" sample.py "out_dir=$NAME-dpo" "prompt=What does close do?"
echo "chat with it: $PYTHON sample.py out_dir=$NAME-dpo"
