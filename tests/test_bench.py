"""The benchmark: the race, with a stand-in for nanochat's checkout, and the GPU report in miniature."""

import math
from pathlib import Path

import pytest
import torch

import trainlet
from tools.bench import cases, gpu_report, jobs, nanochat_race
from tools.bench.race import Trial, job
from utils import HOME, UserError

STAND_IN = """\
from types import SimpleNamespace as GPTConfig
import torch

class GPT(torch.nn.Embedding):
    def __init__(self, config):
        super().__init__(config.vocab_size, config.vocab_size)
        self.config = config

    def init_weights(self):
        self.weight.data.zero_()

    def setup_optimizer(self, embedding_lr, **_):
        return torch.optim.Adam([{"params": [self.weight], "kind": "adamw", "initial_lr": embedding_lr}])

    def forward(self, ids, targets=None):
        logits = self.weight[ids]
        return logits if targets is None else torch.nn.functional.cross_entropy(logits.mT, targets)
"""


@pytest.mark.parametrize("slope", [0.35, 0.6, 1.0])
@pytest.mark.parametrize("guess", [30, 200, 900])
def test_the_search_gives_a_run_that_reached_the_loss_and_not_much_more(guess, slope):
    def run(steps):
        return Trial(steps, notes={"loss": 9 - slope * math.log(steps)})

    assert 200 <= nanochat_race.shortest_run(run, run(200).notes["loss"], guess, most=1000).seconds < 210
    assert nanochat_race.shortest_run(run, 0, guess, most=1000).seconds == math.inf


def test_the_peer_gets_our_rows_and_is_judged_as_we_are():
    settings = {"train": Path("text.txt").resolve(), "tokenizer": "byte", "val_fraction": 0.1, "eval_tokens": 0}
    settings |= {"depth": 1, "ngram": 1, "block_size": 16, "batch_size": 3, "gradient_accumulation_steps": 1}
    settings |= {"max_iters": 3, "log_interval": 1, "eval_at_start": False, "dtype": "float32", "device": "cpu"}
    job("record_rows", file=Path("rows.pt").resolve(), out_dir=Path("recording").resolve(), **settings)
    data = torch.load("rows.pt")
    assert data["batches"].shape == (3, 3, 17)
    assert data["shape"] == {"vocab_size": 257, "n_layer": 1, "n_head": 1, "n_embd": 64}

    run = trainlet.train(HOME / "configs/gpu.yaml", keep_steps=2, plot=False, sample_tokens=0, **settings)
    before, after = (trainlet.load(run, checkpoint=step, device="cpu").model for step in (2, 3))
    rows = data["batches"][2].long()
    train_loss = before(rows[:, :-1], rows[:, 1:])[0].item() / (3 * 16)
    val_loss = jobs.windows_loss(lambda ids: after(ids)[0], data["val"], 16)
    assert train_loss == pytest.approx(run.metrics[-1]["train/loss"], abs=1e-5)
    assert val_loss == pytest.approx(run.metrics[-1]["val/loss"], abs=1e-5)


def test_the_race_prints_both_sides(monkeypatch, capsys):
    Path("peer/nanochat").mkdir(parents=True)
    Path("peer/nanochat/gpt.py").write_text(STAND_IN)
    Path("long.txt").write_text("".join(chr(97 + n) + " " for n in torch.randint(26, (60000,)).tolist()))
    monkeypatch.setattr(nanochat_race, "SCALES", [1.0])
    monkeypatch.setattr(nanochat_race, "TRIES", 1)
    arguments = ["nanochat=peer", "text=long.txt", "val=long.txt", "depth=1", "repeats=1", "try_compiled=false"]
    cases.main([*arguments, "steps=3"])
    *_, table, plain, peer = capsys.readouterr().out.splitlines()
    assert all("M parameters" in line and "loss" in line for line in (table, plain, peer))
    assert "ngram=1" in plain and "0.00x" not in plain
    with pytest.raises(UserError, match="has tokens for .* steps of 99"):
        cases.main([*arguments, "steps=99"])


@pytest.mark.parametrize(
    ("argument", "problem"),
    [
        ("cases=smal", "there is no case smal"),
        ("cases=recipe", "needs a checkout of nanoGPT"),
        ("cases=nanochat", "needs a checkout of it"),
        ("depth=3", "does nothing without the nanochat case"),
        ("text=missing.txt", "does not exist"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(argument, problem):
    with pytest.raises(UserError, match=problem):
        cases.main([argument])


def test_the_gpu_report_in_miniature_compares_profiles_and_goes_on_after_a_failure(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    with pytest.raises(UserError, match="^tests did not pass"):
        gpu_report.main(["miniature=true", "text=text.txt"])
    _, tests, race, profile = Path("gpu-report.md").read_text().split("\n## ")
    assert tests.startswith("tests: failed") and "--no-such-option" in tests
    assert profile.startswith("gpu-profile: passed") and "aten::mm" in profile
    *_, theirs, ours = (line.replace(",", "").split() for line in race.splitlines())
    assert theirs[0] == "Trainer"
    assert float(ours[3].removesuffix("x")) == pytest.approx(float(ours[1]) / float(theirs[1]), abs=0.02)


def test_a_stage_that_hangs_is_stopped_with_its_children():
    child = "import subprocess; print('begun'); subprocess.run(['sleep', '600'])"
    assert gpu_report.run_stage(["-c", child], 2) == ("out of time", "begun\n")
