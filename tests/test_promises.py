"""What a release offered keeps working, and what it stored still opens."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import sample
from engine.checkpoint import FORMAT
from tools import export

from helpers import CPU, ROOT, call, metrics, python, random_model, train

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["run", "lora"])
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_samples_exports_and_resumes_as_it_did(version, name, capsys):
    shutil.copytree(STORED / f"format-{version}", "stored")
    shutil.copy(STORED / "format-1/text.tokens", "stored")
    expected = json.loads(Path("stored/expected.json").read_bytes())[name]
    folder = Path("stored", name).resolve()

    call(sample, f"out_dir={folder} prompt='the cat' max_new_tokens=20 temperature=0")
    assert capsys.readouterr().out == expected["sample"]

    call(export, f"out_dir={folder} to=exported")
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    logits = exported(torch.tensor([[1, 2, 3, 4]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    train(f"init_from=resume out_dir={folder} max_iters=5 train=stored/text.tokens")
    last = metrics(folder)[-1]
    assert {key: last[key] for key in expected["resumed"]} == pytest.approx(expected["resumed"], abs=1e-4)
    assert "warning" not in "".join(capsys.readouterr())  # the token file stands for its text exactly


def test_the_fixed_names_of_configs_and_models():
    from data.vocabulary import model_tokenizer
    from engine.build import load_model
    from engine.source import open_source
    from model import Block, Model
    from trainer_config import TrainerConfig
    from utils import load_config

    assert TrainerConfig(**load_config("config.yaml")).training.learning_rate == 0.01
    train()
    source = open_source("default", root="runs", checkpoint="last")
    model = load_model(source, CPU, "float32")
    tokenizer = model_tokenizer(source.name, source.folder)
    assert isinstance(model, Model) and isinstance(model.layers[0], Block)
    ids = torch.tensor([tokenizer.encode("the cat sat").tolist()])
    logits, routings = model(ids)
    assert logits.shape == (1, 11, tokenizer.size) and routings == []


def test_every_argument_of_forward():
    model, teacher = random_model(), random_model()
    ids, targets = torch.randint(257, (2, 2, 5))
    select, weights = torch.tensor([1, 7]), torch.tensor([0.5, 2.0])
    logits = model(ids, positions=torch.arange(5).expand(2, 5), images=None)[0].flatten(0, 1)
    losses = F.cross_entropy(logits, targets.flatten(), reduction="none")
    chosen = targets.flatten()[select]

    torch.testing.assert_close(model(ids, targets)[0], losses.sum())
    torch.testing.assert_close(model(ids, chosen, select=select, weights=weights)[0], losses[select] @ weights)
    cooled = -F.cross_entropy(logits / 0.5, targets.flatten(), reduction="none")
    torch.testing.assert_close(model(ids, targets, per_token=True, temperature=0.5)[0], cooled)
    soft = teacher(ids)[0].flatten(0, 1).log_softmax(-1)
    kl = F.kl_div(logits.log_softmax(-1), soft, reduction="sum", log_target=True)
    taught = model(ids, targets, teacher=(teacher.features(ids)[0].flatten(0, 1), teacher.head_weight), kd_coef=0.25)
    torch.testing.assert_close(taught[0], 0.75 * losses.sum() + 0.25 * kl)


def test_an_objective_written_for_the_first_release(monkeypatch):
    from objectives import OBJECTIVES, Objective
    from objectives.judge import logprobs
    from objectives.lm import LanguageModel

    class Focal(LanguageModel):
        def load_data(self):
            self.kept = self.run.keep("teacher", "base")
            return super().load_data()

        def attach(self, model):
            super().attach(model)
            assert self.kept.arch.n_embd == model.arch.n_embd

        def next_step(self, state):
            state.objective["steps"] = state.objective.get("steps", 0) + 1
            assert state.objective["steps"] == state.step + 1
            return super().next_step(state)

        def collate(self, rows):
            return super().collate(rows)

        def loss(self, model, batch):
            logp, routings = logprobs(model, batch)
            loss = (-((1 - logp.exp()) ** 2) * logp * batch.inputs["weights"]).sum()
            return self.balanced(loss, routings, batch, {"one": (batch.count, batch.count)})

        def score(self, rows):
            return super().score(rows) | {"two": (2, 1)}

    assert issubclass(OBJECTIVES["dpo"], Objective)
    train("out_dir=base")
    monkeypatch.setitem(OBJECTIVES, "sft", Focal)
    train("init_from=base objective=sft train=rows.jsonl max_iters=2")
    shutil.rmtree("runs/base")
    train("init_from=resume max_iters=3")
    assert metrics(name="train/one") == [1, 1, 1] and metrics(name="val/two") == [2, 2, 2]


def test_the_benchmark_starts_from_a_checkout():
    done = subprocess.run(python("-m tools.bench --help"), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "nanogpt=" in done.stdout
