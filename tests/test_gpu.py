import pytest
import torch

import model
import sample
from layers.trust import trusted

from helpers import OBJECTIVES, assert_same_run, call, metrics, train
from ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_matches_the_cpu(name):
    train("out_dir=base n_kv_head=1")
    train(f"{OBJECTIVES[name]} optimizer=sgd out_dir=cpu")
    train(f"{OBJECTIVES[name]} optimizer=sgd device=cuda compile=false")
    assert_same_run("cpu", "default", 1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        "dtype=bfloat16 compile=true arch=fast optimizer=muon",
        "dtype=bfloat16 compile=true arch=fast optimizer=muon recall=3 ngram_lr=0.5",
        "dtype=bfloat16 compile=true arch=gated optimizer=muon recall=3",
        "dtype=float16 arch=gated",
        "dtype=float16",
        "dtype=pure_bfloat16",
        "strategy=zero3 offload=true",
    ],
)
def test_each_fast_path_learns_resumes_and_samples(settings):
    train(f"device=cuda {settings} max_iters=10")
    train("init_from=resume max_iters=20")
    call(sample, "device=cuda")
    assert metrics()[-1]["val/loss"] < metrics()[0]["val/loss"] - 1


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ("mask_documents=true format=lines block_size=256", "flex"),
        ("objective=sft train=rows.jsonl", "flex"),
        ("n_expert=4", "grouped"),
    ],
)
def test_each_kernel_passes_its_check_and_trains_as_the_cpu_does(settings, kernel):
    both = f"{settings} n_embd=64 n_hidden=64 optimizer=sgd"
    train(f"{both} out_dir=cpu")
    train(f"{both} device=cuda dtype=bfloat16 compile=true")
    assert trusted.get(kernel) == "cuda"
    assert_same_run("cpu", "default", 0.05)


@pytest.mark.parametrize("settings", ["dtype=bfloat16 compile=true", "dtype=float16"])
def test_a_head_in_chunks_trains_as_a_whole_one_does_on_the_cpu(settings, monkeypatch):
    train("optimizer=sgd out_dir=cpu")
    monkeypatch.setattr(model, "GPU_CHUNK", 1)
    monkeypatch.setattr(model, "CHUNK_ROWS", 128)
    train(f"optimizer=sgd device=cuda {settings}")
    assert_same_run("cpu", "default", 0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_what_one_does():
    shared = "device=cuda optimizer=muon compile=false ngram=2 ngram_lr=0.01"
    strategies = ["ddp", "zero1", "zero2", "zero3", "hybrid"]
    train(shared)
    on_ranks(2, [f"{shared} strategy={name} out_dir={name}" for name in strategies])
    for name in strategies:
        assert_same_run("default", name, 0.02)
