import io
import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import sample
from engine.build import load_model
from engine.source import open_source
from metrics import peak_flops
from train import Task
from utils import UserError, pick_device, pick_dtype, run_command

from helpers import CPU, ROOT, assert_same_run, call, finish, metrics, spawn, steps, train, train_script, weights


def test_the_default_run_needs_no_data_and_learns(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "trainlet", raising=False)  # or the hints would name the installed command
    train(f"{ROOT}/config.yaml max_iters=40 eval_interval=20 eval_iters=4 n_layer=1 device=cpu")
    losses, shown = metrics(name="val/loss"), capsys.readouterr().out
    assert losses[2] < losses[1] < losses[0] - 1
    assert all(part in shown for part in ("left", "---- sample", "sample.py out_dir=default", "init_from=resume"))
    assert set(metrics()[-1]) >= {
        "iter",
        "train/loss",
        "val/loss",
        "val/bpb",
        "lr",
        "grad_norm",
        "tokens",
        "tokens_per_s",
        "mfu",
    }
    assert Path("runs/default/metrics.png").read_bytes().startswith(b"\x89PNG")


def test_the_whole_validation_split_is_scored_with_dropout_off():
    train("eval_iters=0 dropout=0.5")
    text, model = (
        Path("text.txt").read_bytes(),
        load_model(open_source("runs/default", checkpoint="last"), CPU, "float32"),
    )
    ids = torch.tensor(list(text[int(0.9 * len(text)) :]))
    windows = [ids[start : start + 65] for start in range(0, len(ids) - 1, 64)]
    total = sum(F.cross_entropy(model(w[None, :-1])[0][0], w[1:], reduction="sum") for w in windows)
    loss = total.item() / (len(ids) - 1)
    assert (metrics()[-1]["val/loss"], metrics()[-1]["val/bpb"]) == pytest.approx((loss, loss / math.log(2)), abs=1e-5)


def test_evaluating_changes_nothing_in_training():
    train("dropout=0.2 out_dir=often eval_interval=1")
    train("dropout=0.2 eval_interval=100")
    torch.testing.assert_close(weights("often"), weights(), atol=0, rtol=0)


def test_eval_only_prints_the_loss_and_writes_nothing(capsys):
    train()
    before = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}
    capsys.readouterr()
    train("init_from=resume eval_only=true")
    assert f"val/loss {metrics()[-1]['val/loss']:.4f}" in capsys.readouterr().out
    with pytest.raises(UserError, match="add init_from=resume"):
        train("eval_only=true")
    assert before == {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}


def test_clipping_bounds_the_very_first_update():
    train("max_iters=0 out_dir=start")
    train("max_iters=1 optimizer=sgd momentum=0 learning_rate=1 decay_lr=false grad_clip=0.01")
    moved = torch.cat([(value - weights("start")[name]).flatten() for name, value in weights().items()]).norm()
    assert metrics()[-1]["grad_norm"] > 0.1
    assert moved == pytest.approx(0.01, rel=1e-3)


def test_activation_checkpointing_changes_no_number():
    train("dropout=0.1 n_expert=3 out_dir=plain")
    train("dropout=0.1 n_expert=3 activation_checkpointing=true")
    assert_same_run("plain", "default")
    assert sum(metrics()[-1][f"train/expert_load/{index}"] for index in range(3)) == pytest.approx(1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "pure_bfloat16"])
def test_each_precision_tracks_float32_and_resumes_exactly(dtype):
    short = "block_size=16 batch_size=1 eval_tokens=16"  # most CPUs emulate half precision, slowly
    train(f"{short} out_dir=exact")
    train(f"{short} dtype={dtype} out_dir=whole")
    train(f"{short} dtype={dtype} max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    assert metrics(name="train/loss") == pytest.approx(metrics("exact", "train/loss"), abs=0.05)
    state = json.loads(Path("runs/default/checkpoints/step-00000006/manifest.json").read_text())["state"]
    assert state["scaler"].get("_growth_tracker") == (6 if dtype == "float16" else None)
    assert weights()["norm.weight"].dtype == (torch.bfloat16 if dtype == "pure_bfloat16" else torch.float32)


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_a_compiled_run_equals_an_eager_one_and_saves_the_same_names():
    settings = "layer_sharing=true optimizer=sgd n_layer=3"
    train(f"{settings} out_dir=eager")
    output = finish(spawn(f"{settings} compile=true", env={**os.environ, "TORCH_LOGS": "recompiles,graph_breaks"}))
    assert "Recompiling" not in output and "Graph break" not in output
    assert_same_run("eager", "default", 1e-4)


def test_without_a_compiler_auto_warns_and_true_fails(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(train_script, "COMPILE_PAYS_AFTER", 1)
    with pytest.raises(UserError, match="compile=true needs the compiler"):
        train("compile=true")
    train()
    assert capsys.readouterr().err.count("runs eagerly") == 1


def test_auto_precision_and_peak_go_by_the_hardware(monkeypatch):
    for capability, expected in (((7, 5), "float16"), ((9, 0), "bfloat16")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert pick_dtype("auto", torch.device("cuda")) == expected
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    assert pick_dtype("auto", CPU) == "float32"
    assert peak_flops(torch.device("cuda"), "bfloat16") == 989e12
    assert 0 < peak_flops(CPU, "float32") < 312e12


def test_nan_stops_the_run_names_the_step_and_keeps_the_last_good_checkpoint(monkeypatch):
    calls, loss = iter(range(100)), Task.loss

    def poisoned(self, model, batch):
        value, sums = loss(self, model, batch)
        return value * (math.nan if model.training and next(calls) == 8 else 1), sums

    monkeypatch.setattr(Task, "loss", poisoned)
    with pytest.raises(UserError, match="not finite at step 5"):
        train("log_interval=100")
    assert steps() == [3]
    assert all(value.isfinite().all() for value in weights().values())


def test_a_failing_last_evaluation_does_not_lose_the_model(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Task, "evaluate", lambda *_: 1 / 0)
        train("eval_at_start=false eval_interval=100")
    assert steps() == [6]
    train("init_from=resume")
    assert metrics(name="iter") == [1, 2, 3, 4, 5, 6] and "val/loss" in metrics()[-1]


def test_running_out_of_memory_names_the_setting(monkeypatch):
    monkeypatch.setattr(Task, "loss", lambda *_: torch.empty(1 << 58))
    with pytest.raises(SystemExit, match="out of memory; halve batch_size and double gradient_accumulation_steps"):
        run_command(lambda _: train())


def test_more_ranks_than_gpus_get_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pick_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(UserError, match="GPU 2"):
        train("device=cuda:2")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UserError, match="fewer ranks"):
        train("device=auto")


def test_save_weights_and_dev():
    Path("small.txt").write_text("z" * 400)
    train("save_weights=true train_or_dev=dev dev=small.txt val=text.txt max_iters=9")
    best = min((row["val/loss"], row["iter"]) for row in metrics()[1:] if "val/loss" in row)[1]
    torch.testing.assert_close(load_file("runs/default/best.safetensors"), weights(which=str(best)))
    assert best < 9 and metrics()[-1]["train/loss"] < metrics()[-1]["val/loss"] - 1


def test_sampling_is_seeded_and_a_chat_reads_lines(capsys, monkeypatch, val_may_be_train):
    train("max_iters=3")
    texts = []
    for seed in (1, 1, 2):
        capsys.readouterr()
        call(sample, f"prompt='é {{x}}' seed={seed} max_new_tokens=20 top_k=50 top_p=0.9")
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("é {x}")
    Path("one.jsonl").write_text('{"prompt": "hi", "completion": "yes"}\n{"prompt": "bye", "completion": "no"}\n')
    train(
        "objective=sft train=one.jsonl val=one.jsonl out_dir=chat tokenizer=char max_iters=120 eval_interval=500 "
        "n_embd=32"
    )
    capsys.readouterr()
    call(sample, "out_dir=chat prompt=bye temperature=0")
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    call(sample, "out_dir=chat temperature=0")
    assert capsys.readouterr().out == "no\nyes\n"
