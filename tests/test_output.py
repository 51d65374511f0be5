"""Whatever a model writes can be printed, and steers no terminal."""

import io
import json
import sys
from pathlib import Path

import pytest

import sample
from engine import plot
from tools import evaluate

from helpers import call, metrics, steps, train


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_every_command_escapes_what_the_terminal_must_not_get(encoding, monkeypatch):
    text = "\x1b[2J\x07\x9b第🙂\x08"
    Path("text.txt").write_text(text * 99, "utf-8")
    Path("prompts.txt").write_text(text, "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    train("tokenizer=char sample_tokens=30")
    call(sample, f"prompt={text}")
    call(evaluate, "prompts=prompts.txt")
    shown = sys.stdout.buffer.getvalue().decode(encoding)
    assert all(char.isprintable() or char == "\n" for char in shown)
    assert shown.count(r"\x1b[2J\x07") >= 2 and ("第" in shown) == (encoding == "utf-8")
    assert json.loads(shown.splitlines()[-1])["content"] == text


def test_a_sample_that_fails_costs_nothing_else(monkeypatch, capsys):
    monkeypatch.setattr("train.Task.sample", None)
    train("sample_tokens=5")
    shown = capsys.readouterr()
    assert "closing sample failed" in shown.err and "resume:" in shown.out and steps() == [3, 6]


def test_a_torn_line_of_metrics_is_dropped_and_no_other():
    train("max_iters=3")
    with open("runs/default/metrics.jsonl", "a") as file:
        file.write('{"iter": 4, "tra')
    train("init_from=resume max_iters=5")
    assert metrics(name="iter") == list(range(6))


def test_a_long_run_is_drawn_from_evenly_spaced_points_and_its_last(monkeypatch):
    monkeypatch.setattr(plot, "MOST_POINTS", 12)
    Path("m.jsonl").write_text("".join(json.dumps({"iter": step, "lr": -step}) + "\n" for step in range(100)))
    assert plot.curves(Path("m.jsonl"), "iter") == {"lr": [(step, -step) for step in [*range(0, 99, 9), 99]]}
