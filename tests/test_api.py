"""trainlet.train and trainlet.load, and a core that `trainlet init` has copied."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import transformers

import sample
import trainlet
from tools import export

from helpers import ROOT, assert_same_run, call, metrics, python, train, train_script

SCRIPT = """
import sys, pathlib, utils, model, trainlet

first = trainlet.train(max_iters=2, out_dir="first")
tuned = trainlet.train(objective="dpo", init_from=first.folder, train=["rows.jsonl"], max_iters=1, out_dir="dpo")
import data.mine
assert (utils.mine, model.mine, data.mine.mine) == (1, 2, 3) and "engine" not in sys.modules
try:
    trainlet.train(lerning_rate=1)
except trainlet.UserError as error:
    print("raised", error)
print(tuned.metrics[-1]["iter"], repr(trainlet.load("first").generate("the", max_new_tokens=0)))
"""
NOTEBOOK = """
import pathlib, torch, trainlet

print("logits", trainlet.load("default").model(torch.tensor([[1]]))[0].abs().max().item())
core = pathlib.Path("model.py")
core.write_text(core.read_text().replace("logits * 0", "logits * 0 + 7"))
print("logits", trainlet.load("default").model(torch.tensor([[1]]))[0].abs().max().item())
"""


def run(arguments):
    done = subprocess.run(python(arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_it_trains_and_writes_as_the_commands_do(capsys):
    train("out_dir=command keep_steps=1,2 lr_decay_iters=null learning_rate=0.02")
    state = torch.get_rng_state()
    with torch.no_grad():
        result = trainlet.train(
            Path("config.yaml"), keep_steps=range(1, 3), lr_decay_iters=None, training={"learning_rate": 0.02}
        )
    assert_same_run("command", "default")
    assert result.metrics == metrics() and torch.get_rng_state().equal(state)
    capsys.readouterr()
    call(sample, "prompt=the max_new_tokens=9 temperature=0 checkpoint=2 dtype=float32")
    lm = trainlet.load(result, checkpoint=[2], dtype=torch.float32)
    assert lm.generate("the", max_new_tokens=9, temperature=0) + "\n" == capsys.readouterr().out
    assert lm.model(torch.tensor([lm.tokenizer.encode("the").tolist()]))[0].shape == (1, 3, 257)
    thread = threading.Thread(target=trainlet.train, kwargs={"init_from": "resume", "max_iters": 7})
    thread.start()
    thread.join()
    assert metrics()[-1]["iter"] == 7


def test_it_raises_and_never_exits(monkeypatch):
    lm = trainlet.load(trainlet.train(max_iters=1))
    for mistake, cause in [
        (lambda: trainlet.train(), "already holds a run"),
        (lambda: trainlet.train("--help"), "no recipe"),
        (lambda: trainlet.load("default", checkpoint=5), "no checkpoint of step 5"),
        (lambda: lm.generate(["a", "b"]), "once for each prompt"),
        (lambda: lm.generate("the", max_tokens=5), "did you mean max_new_tokens"),
    ]:
        with pytest.raises(trainlet.UserError, match=cause):
            mistake()
    update = train_script.update
    monkeypatch.setattr(train_script, "update", lambda *given: (os.kill(os.getpid(), signal.SIGINT), update(*given))[1])
    with pytest.raises(KeyboardInterrupt, match="the run is saved"):
        trainlet.train(init_from="resume", max_iters=9)
    assert Path("runs/default/checkpoints/step-00000002").exists()


def test_it_works_beside_the_users_own_utils_model_and_data(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("data").mkdir()
    files = {"utils.py": "mine = 1", "model.py": "mine = 2", "data/__init__.py": "", "data/mine.py": "mine = 3"}
    for name, text in (files | {"script.py": SCRIPT}).items():
        Path(name).write_text(text)
    output = run("script.py")
    assert "raised unknown key lerning_rate" in output and output.endswith("1 'the'\n")
    refusal = subprocess.run(python("-m trainlet init core=true"), capture_output=True, text=True)
    assert "model.py is here already" in refusal.stderr and not Path("train.py").exists()


def test_a_copied_core_is_what_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run("-m trainlet init core=true")
    Path("utils.py").write_text("raise SystemExit('a file of the user')")
    edits = {
        "model.py": ("return logits\n", "return logits * 0\n"),
        "train.py": ('{"lr": lr,', '{"mine": 1, "lr": lr,'),
    }
    for name, edit in edits.items():
        Path(name).write_text(Path(name).read_text().replace(*edit))
    run("train.py max_iters=1")
    run("-m trainlet train init_from=resume max_iters=2")
    assert metrics(name="mine") == [1, 1] and metrics(name="train/loss") == pytest.approx([5.549] * 2, abs=1e-3)
    assert "logits * 0" in Path("runs/default/launches.jsonl").read_text()
    Path("notebook.py").write_text(NOTEBOOK)
    assert run("notebook.py") == "logits 0.0\nlogits 7.0\n"


def test_the_fast_architecture_loads_with_automodel():
    train("arch=fast ngram_rows=50 recall=2")
    call(export, "to=exported")
    ids, ours = torch.randint(5, (2, 9)), trainlet.load("default").model
    theirs = transformers.AutoModel.from_pretrained("exported", trust_remote_code=True)
    output = theirs(input_ids=ids, attention_mask=torch.ones_like(ids), output_hidden_states=True)
    torch.testing.assert_close(output.last_hidden_state, ours.features(ids)[0])
    torch.testing.assert_close(output.hidden_states[0], ours.embed(ids, torch.arange(9)[None], None))
    assert len(output.hidden_states) == 3 and output.hidden_states[-1] is output.last_hidden_state
