"""Looking inside a run."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import model as model_file
from checkpoint import State
from engine.build import load_model
from engine.source import open_source
from settings import read_launch
from train import Task

from helpers import CPU, assert_same_run, metrics, train, weights, write_rows


def test_the_probes_give_the_right_numbers_and_change_none(monkeypatch, capsys):
    plain = "max_iters=5 log_interval=2 keep_steps=4 dropout=0.2 n_kv_head=1 optimizer=sgd momentum=0 grad_clip=0"
    train(f"{plain} out_dir=plain")
    train(f"{plain} log_layers=true log_attention=true profile_steps=2")
    assert_same_run("plain", "default")
    assert "warning" not in capsys.readouterr().err
    before, after, last = weights(which="4"), weights(), metrics()[-1]
    assert len(metrics(name="max_attention_logit")) == 3
    for layer in ("embed_tokens", "layers.0", "layers.1", "norm"):
        names = [name for name in after if name.startswith(f"{layer}.")]
        update = torch.cat([(after[name] - before[name]).flatten() for name in names]).norm().item()
        assert last[f"update_norm/{layer}"] == pytest.approx(update, rel=1e-4)
        assert last[f"grad_norm/{layer}"] == pytest.approx(update / last["lr"], rel=1e-3)  # as this is plain SGD
        size = torch.cat([after[name].flatten() for name in names]).norm().item()
        assert last[f"weight_norm/{layer}"] == pytest.approx(size, rel=1e-5)
    events = json.loads(Path("runs/default/trace.json").read_bytes())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#SGD.step" for event in events) == 2

    largest, attend = [], model_file.attend

    def by_hand(q, k, v, mask, dropout):
        largest.extend((q[:, :, t, None] * k[:, :, : t + 1]).sum(-1).max().item() / 8**0.5 for t in range(64))
        return attend(q, k, v, mask, dropout)

    monkeypatch.setattr(model_file, "attend", by_hand)
    batch = Task(read_launch([]), CPU, "float32").next_step(State(rows=24))[-1]
    load_model(open_source("default", "runs", "last"), CPU, "float32")(**batch.inputs)
    assert last["max_attention_logit"] == pytest.approx(max(largest), rel=1e-4)


def test_tensorboard_holds_the_metrics_also_over_a_resume():
    train("tensorboard=true max_iters=3")
    train("init_from=resume max_iters=5")
    board = EventAccumulator("runs/default/tensorboard").Reload()
    for name in ("train/loss", "val/loss"):
        assert [event.value for event in board.Scalars(name)] == pytest.approx(metrics(name=name))


def test_the_tasks_have_a_mean():
    write_rows("a.jsonl", [{"sentence_good": "the cat sat", "sentence_bad": "ZQ ZQ ZQ ZQ ZQ"}] * 3)
    write_rows("b.jsonl", [{"sentence_good": "ZQ ZQ ZQ ZQ ZQ", "sentence_bad": "the cat sat"}])
    train("tasks=[a.jsonl,b.jsonl] max_iters=1")
    assert [value for name, value in sorted(metrics()[-1].items()) if name.startswith("task/")] == [1, 0, 0.5]
