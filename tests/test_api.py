"""trainlet.train and trainlet.load."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers

import sample
import trainlet
from objectives import OBJECTIVES
from objectives.lm import LanguageModel
from tools import export

from helpers import ROOT, assert_same_run, call, metrics, python, train, train_script

SCRIPT = """
import pathlib, sys, torch, utils, model, trainlet

first = trainlet.train(max_iters=2, out_dir="first", plot=True)
tuned = trainlet.train(objective="dpo", init_from=first, train=["rows.jsonl"], max_iters=1, out_dir="dpo")
grpo = {"train": "rows.jsonl", "group_size": 2, "max_new_tokens": 2, "reward_fn": "reward.py:f"}
rewarded = trainlet.train(objective="grpo", init_from=first, max_iters=1, out_dir="grpo", **grpo)
assert rewarded.metrics[-1]["train/reward"] == 1  # from the user's utils.py
try:
    trainlet.train(lerning_rate=1)
except trainlet.UserError as error:
    print("raised", error)

lm, ids = trainlet.load("first"), torch.tensor([[1, 2]])
torch.testing.assert_close(torch.compile(lm.model, backend="eager", fullgraph=True)(ids)[0], lm.model(ids)[0])
assert type(trainlet.load("dpo").model) is type(lm.model)
import data.mine, settings, metrics
assert (utils.mine, model.mine, data.mine.mine, settings.mine, metrics.mine) == (1,) * 5
assert not {"engine", "train", "checkpoint", "objectives", "trainer_config"} & set(sys.modules)
print(tuned.metrics[-1]["iter"], repr(lm.generate("the", max_new_tokens=0)))
"""


def test_it_trains_and_writes_as_the_commands_do(capsys):
    train("out_dir=command keep_steps=1,2 lr_decay_iters=null learning_rate=0.02")
    state = torch.get_rng_state()
    with torch.no_grad():
        result = trainlet.train(Path("config.yaml"), keep_steps=range(1, 3), lr_decay_iters=None, learning_rate=0.02)
    assert_same_run("command", "default")
    assert result.metrics == metrics() and torch.get_rng_state().equal(state)
    capsys.readouterr()
    call(sample, "prompt=the max_new_tokens=9 temperature=0 checkpoint=2 dtype=float32")
    lm = trainlet.load(result, checkpoint=[2], dtype=torch.float32)
    assert lm.generate("the", max_new_tokens=9, temperature=0) + "\n" == capsys.readouterr().out
    assert lm.model(torch.tensor([lm.tokenizer.encode("the").tolist()]))[0].shape == (1, 3, 257)
    assert lm.generate(max_new_tokens=0) == ""
    thread = threading.Thread(target=trainlet.train, kwargs={"init_from": "resume", "max_iters": 7})
    thread.start()
    thread.join()
    assert metrics()[-1]["iter"] == 7


def test_it_raises_and_never_exits(monkeypatch):
    lm = trainlet.load(trainlet.train(max_iters=1))
    for mistake, cause in [
        (lambda: trainlet.train(), "already holds a run"),
        (lambda: trainlet.train("--help"), "no recipe"),
        (lambda: trainlet.train("absent.yaml"), "absent.yaml"),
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


def test_a_missing_package_is_a_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.setattr(train_script, "update", lambda *given: __import__("PIL"))
    with pytest.raises(trainlet.UserError, match="pip install pillow"):
        trainlet.train()


def test_it_knows_an_objective_that_was_added_by_the_flat_names(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "mine", LanguageModel)
    assert trainlet.train(objective="mine", train="rows.jsonl", max_iters=1).metrics[-1]["iter"] == 1


def test_it_works_beside_the_users_own_files_of_the_same_names(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    Path("data").mkdir()
    for name in [*(file.name for file in ROOT.glob("*.py")), "engine.py", "data/__init__.py", "data/mine.py"]:
        Path(name).write_text("mine = 1")
    Path("reward.py").write_text("import utils\ndef f(completion):\n    return utils.mine\n")
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run(python("script.py"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "raised unknown key" in done.stdout and "lerning_rate" in done.stdout and done.stdout.endswith("1 'the'\n")
    assert Path("runs/first/metrics.png").exists() and not list(Path().glob("trainlet-*"))


def test_the_fast_architecture_loads_with_automodel():
    train("arch=fast ngram_rows=50 recall=2")
    call(export, "to=exported")
    ids, ours = torch.randint(5, (2, 9)), trainlet.load("default").model
    theirs = transformers.AutoModel.from_pretrained("exported", trust_remote_code=True)
    output = theirs(input_ids=ids, attention_mask=torch.ones_like(ids), output_hidden_states=True)
    torch.testing.assert_close(output.last_hidden_state, ours.features(ids)[0])
    torch.testing.assert_close(output.hidden_states[0], ours.embed(ids, torch.arange(9)[None], None))
    assert len(output.hidden_states) == 3 and output.hidden_states[-1] is output.last_hidden_state
