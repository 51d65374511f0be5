"""The first steps of each preset, optimiser and objective, as the release that brought it computed them.

A change that moves one of these numbers changes what users' recipes train. If that is meant, record them again:
RECORD_GOLDEN=1 pytest tests/test_golden.py
"""

import json
import os

import pytest

from helpers import OBJECTIVES, ROOT, metrics, train

GOLDEN = ROOT / "tests/stored/golden.json"
FROM_SCRATCH = {
    "llama": "arch=llama",
    "gpt2": "arch=gpt2 bias=true dropout=0.1 weight_decay=0.1",
    "fast": "arch=fast ngram_rows=64",
    "fast, tied": "arch=fast ngram_rows=64 tie_embeddings=true",
    "today's dial": "depth=1 max_iters=6 ngram_rows=4096",
    "embedding_lr": "arch=gpt2 embedding_lr=0.1",
    "the dial": "depth=1 arch=fast max_iters=6 ns_steps=5 recall=0 ngram=4 ngram_rows=4096 ngram_lr=null muon_lr=0.02 "
    "momentum=0.95 learning_rate=0.00707 embedding_lr=0.1414 beta1=0.8 beta2=0.95 decay_fraction=0.6",  # as at first
    "muon": "optimizer=muon embedding_lr=0.05 weight_decay=0.1 n_kv_head=1",
    "lion": "optimizer=lion learning_rate=1e-3",
    "sgd": "optimizer=sgd grad_clip=0.5",
    "adagrad": "optimizer=adagrad",
    "adafactor": "optimizer=adafactor",
    "experts": "n_expert=3 optimizer=muon",
    "shared layers": "layer_sharing=true qk_norm=true qkv_bias=true lr_decay_iters=null",
    "documents": "train=rows.jsonl text_field=chosen block_size=16 mask_documents=true val_parts=1",
}
FROM_A_RUN = OBJECTIVES | {
    "lora": "init_from=base objective=sft train=rows.jsonl lora_rank=2 lora_dropout=0.1",
    "new tokens": "init_from=base add_tokens=cat,mat train_last_blocks=1",
    "small reward head": f"{OBJECTIVES['reward']} downscale_weight=true",
}


@pytest.mark.parametrize("case", FROM_SCRATCH | FROM_A_RUN)
def test_the_first_steps_are_those_of_the_release(case):
    if case in FROM_A_RUN:
        train("out_dir=base")
    train((FROM_SCRATCH | FROM_A_RUN)[case])
    measured = {name: metrics(name=name) for name in ("train/loss", "val/loss", "grad_norm", "lr", "tokens")}
    golden = json.loads(GOLDEN.read_bytes())
    if os.environ.get("RECORD_GOLDEN"):
        golden[case] = {name: [float(f"{value:.7g}") for value in values] for name, values in measured.items()}
        lines = [f" {json.dumps(name)}: {json.dumps(values)}" for name, values in golden.items()]
        GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, values in measured.items():
        assert values == pytest.approx(golden[case][name], rel=2e-4, abs=1e-6), name
