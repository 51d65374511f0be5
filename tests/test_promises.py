"""What a release offered keeps working, and what it stored still opens."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import sample
from data import default_text
from engine.optimizers import OPTIMIZERS
from tools import export
from utils import UserError

from helpers import CPU, ROOT, assert_same_run, call, metrics, random_model, steps, train

STORED = ROOT / "tests/stored"


class Signum(torch.optim.Optimizer):
    """A user's optimiser, with a count in its groups, and a number and a list in its state."""

    def __init__(self, groups, cfg):
        super().__init__(groups, {"lr": cfg.learning_rate, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["last"] = [*state.get("last", [])[-1:], weight.grad.clone()]
                weight.sub_(sum(state["last"]).sign(), alpha=group["lr"] * state["count"] / group["steps"] ** 2)


RESUME_WITH = {
    "format-1": "max_iters=5 train=stored/text.tokens",  # the token file stands for its text exactly
    "format-2": "max_iters=5 train=stored/text.tokens",
    "format-2-optimisers": "max_iters=6 strategy=ddp train=text.txt",
}


@pytest.mark.parametrize("run", [f"{run.parent.name}/{run.name}" for run in sorted(STORED.glob("*/*/"))])
def test_a_stored_run_samples_exports_and_resumes_as_it_did(run, capsys, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "signum", Signum)
    release, name = run.split("/")
    shutil.copytree(STORED / release, "stored")
    shutil.copy(STORED / "format-1/text.tokens", "stored")
    expected = json.loads(Path("stored/expected.json").read_bytes())[name]
    folder = Path("stored", name).resolve()

    call(sample, f"out_dir={folder} prompt='the cat' max_new_tokens=20 temperature=0")
    assert capsys.readouterr().out == expected["sample"]

    call(export, f"out_dir={folder} to=exported")
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    logits = exported(torch.tensor([[1, 2, 3, 4]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    train(f"init_from=resume out_dir={folder} {RESUME_WITH[release]}")
    last = metrics(folder)[-1]
    assert {key: last[key] for key in expected["resumed"]} == pytest.approx(expected["resumed"], abs=1e-4)
    assert steps(folder) == expected.get("steps", steps(folder))
    assert not re.search("data (differs|has changed)|warning", "".join(capsys.readouterr()))


def test_a_stored_run_is_refused_on_other_text():
    shutil.copytree(STORED / "format-2/run", "runs/default")
    Path("rows.txt").write_text(Path("text.txt").read_text()[::-1])
    with pytest.raises(UserError, match="the training data is not what this run has used"):
        train("init_from=resume max_iters=5 train=rows.txt")


@pytest.mark.parametrize("resumed_since", [False, True])
@pytest.mark.parametrize(
    ("named", "read"),
    [("table.csv", "table.txt"), ("parts/*", "parts/a.txt"), ("rows", "rows/a.jsonl"), ("tables", "table.txt")],
)
def test_a_run_of_the_first_release_reads_what_it_always_has(named, read, resumed_since):
    """CSV as text, no folder that a glob matches beside files, and of a folder the kind that makes up most."""
    text = Path("text.txt").read_text().replace("\n", " ")
    files = dict.fromkeys(["table.csv", "table.txt", "tables/a.csv"], f"cats\n{text}")
    files |= {"parts/a.txt": text, "parts/more/b.txt": text[::-1]}
    files |= {"rows/a.jsonl": json.dumps({"text": text}), "rows/index.csv": "id,size\n1,2"}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    for run in ("old", "plain"):
        path = shutil.copytree(STORED / "format-1/run", Path("runs", run)) / "run.json"
        record = json.loads(path.read_bytes())
        record["settings"]["data.train"] = [named]
        if resumed_since:
            del record["settings"]["training.eval_iters"]
            record["settings"] |= {"data.format": "legacy", "training.eval_tokens": 64}
        path.write_text(json.dumps(record))
        path.with_name("config.yaml").unlink()
    train("init_from=resume out_dir=old max_iters=5 accept_new_data=true")
    train("init_from=resume out_dir=old max_iters=6")
    for budget in (5, 6):
        train(f"init_from=resume out_dir=plain max_iters={budget} train={read} format=auto accept_new_data=true")
    assert_same_run("old", "plain")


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
    model = random_model()
    ids, targets = torch.randint(257, (2, 2, 5))
    select, weights = torch.tensor([1, 7]), torch.tensor([0.5, 2.0])
    logits = model(ids, positions=torch.arange(5).expand(2, 5), images=None)[0].flatten(0, 1)
    losses = F.cross_entropy(logits, targets.flatten(), reduction="none")
    chosen = targets.flatten()[select]

    torch.testing.assert_close(model(ids, targets)[0], losses.sum())
    torch.testing.assert_close(model(ids, chosen, select=select, weights=weights)[0], losses[select] @ weights)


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


def test_the_default_text_is_the_one_that_stored_runs_were_trained_on(monkeypatch):
    monkeypatch.setattr("pydoc_data.topics.topics", {"a": "One\n\nTwo\n", "b": "One\n\nThree\n"})
    assert default_text() == "One\n\nTwo\n\n\nThree\n"
