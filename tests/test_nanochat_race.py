"""The benchmark's runs of the dial: the race, with a stand-in for nanochat's checkout, and the table of ideas."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from bench import ideas, nanochat_peer, nanochat_race, peers
from bench.race import Trial
from engine.build import load_model
from engine.source import open_source
from tools import bench
from utils import UserError

from helpers import CPU, call, metrics, train

STAND_IN = """\
from types import SimpleNamespace as GPTConfig
import torch

class GPT(torch.nn.Embedding):
    def __init__(self, config):
        super().__init__(config.vocab_size, config.vocab_size)

    def init_weights(self):
        self.weight.data.zero_()

    def setup_optimizer(self, embedding_lr, **_):
        return torch.optim.Adam([{"params": [self.weight], "kind": "adamw", "initial_lr": embedding_lr}])

    def forward(self, ids, targets=None):
        logits = self.weight[ids]
        return logits if targets is None else torch.nn.functional.cross_entropy(logits.mT, targets)
"""


def write_letters():
    Path("long.txt").write_text("".join(chr(97 + n) + " " for n in torch.randint(26, (60000,)).tolist()))


@pytest.mark.parametrize("slope", [0.35, 0.6, 1.0])
@pytest.mark.parametrize("guess", [30, 200, 900])
def test_the_search_gives_a_run_that_reached_the_loss_and_not_much_more(guess, slope):
    def run(steps):
        return Trial(steps, 0, [], {"loss": 9 - slope * math.log(steps)})

    assert 200 <= nanochat_race.shortest_run(run, run(200).note["loss"], guess, most=1000).seconds < 210
    assert nanochat_race.shortest_run(run, 0, guess, most=1000).seconds == math.inf


def test_the_peer_gets_our_rows_and_is_judged_as_we_are():
    train("eval_tokens=0 block_size=16")
    shape = nanochat_peer.write_rows(["eval_tokens=0", "block_size=16", "out_dir=other"], 2, ".")
    assert shape["vocab_size"] == 257 and np.load("train.npy").shape == (2, 6, 17)
    model = load_model(open_source("runs/default", checkpoint="last"), CPU, "float32")
    loss = peers.windows_loss(lambda ids: model(ids)[0], "val.bin", 16)
    assert loss == pytest.approx(metrics(name="val/loss")[-1], abs=1e-5)


def test_the_race_prints_both_sides(monkeypatch, capsys):
    Path("peer/nanochat").mkdir(parents=True)
    Path("peer/nanochat/gpt.py").write_text(STAND_IN)
    write_letters()
    monkeypatch.setattr(nanochat_race, "SCALES", [1.0])
    monkeypatch.setattr(nanochat_race, "TRIES", 1)
    arguments = "nanochat=peer text=long.txt val=long.txt depth=1 repeats=1 try_compiled=false"
    call(bench, f"{arguments} steps=3")
    *_, table, plain, peer = capsys.readouterr().out.splitlines()
    assert all("M parameters" in line and "loss" in line for line in (table, plain, peer))
    assert "ngram=1" in plain and "0.00x" not in plain
    with pytest.raises(UserError, match="has tokens for .* steps of 99"):
        call(bench, f"{arguments} steps=99")


def test_an_idea_that_is_taken_away_changes_the_loss(monkeypatch, capsys):
    write_letters()
    monkeypatch.setattr(ideas, "WITHOUT", {name: ideas.WITHOUT[name] for name in ("nothing", "Muon")})
    call(bench, "cases=ideas text=long.txt val=long.txt depth=1 repeats=1 steps=4")
    lines = capsys.readouterr().out.splitlines()
    whole, without = (json.loads(line[line.index("{") :]) for line in lines if line.startswith("without"))
    assert whole["loss"] != without["loss"] and whole["M parameters"] == without["M parameters"]
    assert lines[-1].split()[0] == "Muon"
