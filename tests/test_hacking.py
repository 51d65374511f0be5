"""The edits of docs/hacking.md, applied as they are printed."""

import math
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from editing import Copy
from helpers import ROOT, assert_same_run, metrics, train, weights


def apply_section(copy, title):
    """Returns the arguments of the section's command."""
    section = (ROOT / "docs/hacking.md").read_text("utf-8").split(f"## {title}\n")[1].split("\n## ")[0]
    diff = re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1]
    _, *hunks = re.split(r"^--- (\S+)\n", diff, flags=re.MULTILINE)
    for file, hunk in zip(hunks[::2], hunks[1::2], strict=True):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] in " -")
        new = "".join(line[1:] for line in lines if line[0] in " +")
        copy.replace(file, old, new) if old else copy.append(file, new)
    return re.search(r"```sh\npython train.py(.*)\n```", section)[1]


def train_whole_and_resumed(edited, arguments):
    edited.train(f"{arguments} out_dir=whole")
    edited.train(f"{arguments} max_iters=3")
    edited.train("init_from=resume max_iters=6")
    edited.assert_same_run("whole", "default")


def test_a_new_layer(capsys):
    train("out_dir=earlier max_iters=3")
    train("out_dir=unedited")
    copy = Copy()
    arguments = apply_section(copy, "A new layer")
    with copy.running() as edited:
        from engine.build import load_model
        from tools import export

        train_whole_and_resumed(edited, f"{arguments} optimizer=muon")
        edited.train("init_from=resume out_dir=earlier max_iters=6")
        edited.call(export, "to=exported checkpoint=last")
        ids = torch.randint(257, (1, 20))
        logits = load_model(edited.open_source("runs/default", checkpoint="last"), edited.CPU, "float32")(ids)[0]
        saved = edited.open_source("runs/default").checkpoint.folder / "optim-0.safetensors"
    assert b"layers.1.self_attn.gate.weight/momentum_buffer" in saved.read_bytes()
    assert_same_run("unedited", "earlier")
    assert "they differ in layers.*.self_attn.gate.bias" in capsys.readouterr().err
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    torch.testing.assert_close(exported(ids).logits, logits)


def test_a_new_optimiser():
    copy = Copy()
    arguments = apply_section(copy, "A new optimiser")
    with copy.running() as edited:
        train_whole_and_resumed(edited, f"{arguments} momentum=0.9")
        edited.train(f"{arguments} max_iters=0 out_dir=start")
        edited.train(f"{arguments} max_iters=1 decay_lr=false out_dir=one")
    moved = weights("one")["norm.weight"] - weights("start")["norm.weight"]
    assert moved.abs().tolist() == pytest.approx([1e-3] * 16, rel=1e-3)


def test_a_new_schedule():
    copy = Copy()
    arguments = apply_section(copy, "A new schedule")
    with copy.running() as edited:
        edited.train(f"{arguments} min_lr=0 lr_decay_iters=null")
    expected = [1 / 3, 2 / 3, *(1 - math.sqrt(step / 4) for step in range(4))]
    assert metrics(name="lr") == pytest.approx([0.01 * height for height in expected])


def test_a_new_logged_metric():
    copy = Copy()
    arguments = apply_section(copy, "A new logged metric")
    with copy.running() as edited:
        edited.train(f"{arguments} train_modules=layers grad_clip=0")  # so that the blocks have all of the gradient
    blocks = zip(metrics(name="grad_norm/block0"), metrics(name="grad_norm/block1"), strict=True)
    assert [math.hypot(*norms) for norms in blocks] == pytest.approx(metrics(name="grad_norm"), rel=1e-5)
    assert len(metrics(name="grad_norm")) == 6


def test_a_new_objective():
    train("objective=sft train=rows.jsonl out_dir=sft max_iters=1 arch=fast ngram=1")
    copy = Copy()
    arguments = apply_section(copy, "A new objective")
    with copy.running() as edited:
        train_whole_and_resumed(edited, f"{arguments} arch=fast ngram=1")
    focus = (1 - 1 / 257) ** 2  # this preset starts with every token equally likely
    assert metrics(name="train/focus")[0] == pytest.approx(focus)
    assert metrics(name="train/loss")[0] == pytest.approx(focus * metrics("sft", "train/loss")[0])


def test_the_public_names_exist_and_their_example_runs():
    page = Path(ROOT, "docs/names.md").read_text("utf-8")
    names = re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)
    assert len(names) > 10 and all(pkgutil.resolve_name(name) is not None for name in names)
    train("max_iters=1")
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    assert example["logits"].shape == (1, 3, 257)
