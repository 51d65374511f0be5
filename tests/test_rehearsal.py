"""The path for GPUs, as far as it can be run without one."""

import json
import shutil
import subprocess

import pytest
import torch

from helpers import OBJECTIVES, ROOT, assert_same_run, metrics, python, train


def reports(script, jobs):
    done = subprocess.run([*python(str(ROOT / "tests" / script)), *jobs], capture_output=True, text=True)
    assert done.returncode == 0 and "warning:" not in done.stderr, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


@pytest.mark.skipif(torch.version.cuda is not None or not shutil.which("g++"), reason="needs a CPU build, and g++")
def test_cuda_gives_the_cpus_numbers_and_the_host_waits_only_to_log():
    short = "max_iters=3 log_interval=9 eval_interval=9 eval_tokens=64 batch_size=6 gradient_accumulation_steps=1"
    same = OBJECTIVES | {"plain": "", "lora": "init_from=base objective=sft train=rows.jsonl lora_rank=2"}
    fast = {
        "muon": "arch=gated ngram=4 ngram_rows=64 optimizer=muon ngram_lr=0.1 recall=2 dtype=auto sample_tokens=2",
        "float16": "dtype=float16 arch=gpt2 activation_checkpointing=true",
        "experts": "n_expert=3 n_hidden=32 dtype=bfloat16 mask_documents=true format=lines",
    }
    train("out_dir=base n_kv_head=1 n_layer=1")
    jobs = [f"{settings} {short} out_dir={name}" for name, settings in (same | fast).items()]
    jobs.append("init_from=resume out_dir=muon max_iters=6")
    for report in reports("simulated_cuda.py", jobs):
        assert report["waits"][-1], "logging must wait"
        if "grpo" not in report["job"]:  # which reads the tokens that it samples
            assert report["waits"][2] == [], report["job"]
    for name, settings in same.items():
        train(f"{settings} {short} out_dir={name}-cpu")
        assert_same_run(f"{name}-cpu", name, 2e-3)
    assert all(metrics(name, "val/loss")[-1] < metrics(name, "val/loss")[0] for name in fast)


def test_the_forecast_for_a_rank_of_a_7b_model_is_within_a_fifth():
    for report in reports("simulated_ranks.py", ["strategy=zero3", "strategy=zero2 activation_checkpointing=true"]):
        assert sum(report["forecast"].values()) == pytest.approx(report["peak"], rel=0.2)
