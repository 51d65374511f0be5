import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from checkpoint import State
from optim import Strategy
from settings import read_launch
from train import Task, learning_rate, plan
from trainer_config import TrainingConfig

from helpers import CPU, ROOT, assert_same_run, metrics, random_model, train, train_script


class PaperLion(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].get("m", 0)
                p.data -= 0.01 * (torch.sign(0.95 * m + 0.05 * p.grad) + group["weight_decay"] * p.data)
                self.state[p]["m"] = 0.98 * m + 0.02 * p.grad


REFERENCES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.95), foreach=False),
    "sgd": lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.95),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, 0.01),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, 0.01),
    "lion": PaperLion,
}


@pytest.mark.parametrize(("name", "steps"), [*itertools.product([*REFERENCES, "muon"], [5]), ("muon", 2)])
def test_each_optimiser_follows_its_reference(name, steps):
    model = random_model().requires_grad_()
    copies = {key: p.detach().clone().requires_grad_() for key, p in model.named_parameters()}
    start = {key: p.detach().clone() for key, p in copies.items()}
    settings = {"optimizer": name, "learning_rate": 0.01, "weight_decay": 0.1, "muon_lr": 0.01, "ns_steps": steps}
    cfg = TrainingConfig(**settings, dtype="bfloat16")
    ours = Strategy(model, cfg, CPU).optimizer
    hidden = [key for key in copies if name == "muon" and "_proj" in key]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for key, p in copies.items() if key not in hidden]
    theirs = [REFERENCES.get(name, REFERENCES["adamw"])(groups)]
    theirs += [torch.optim.Muon([copies[key]], lr=0.01, weight_decay=0.1, ns_steps=steps) for key in hidden]
    for _ in range(4):
        for key, p in model.named_parameters():
            p.grad = torch.randn_like(p)
            copies[key].grad = p.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for key, p in model.named_parameters():  # Muon's products are in bfloat16
        assert (p - copies[key]).norm() / (start[key] - copies[key]).norm() < (0.05 if key in hidden else 1e-4)


@pytest.mark.parametrize("name", [*REFERENCES, "muon"])
def test_each_optimiser_resumes_exactly(name):
    settings = f"optimizer={name} lr_schedule=reduce_lr_on_plateau plateau_patience=0 eval_interval=1 learning_rate=0.3"
    train(f"{settings} out_dir=whole")
    train(f"{settings} max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")


def test_a_plain_run_and_its_resume_never_import_the_compiler():
    """That would take seconds."""
    muon = "arch=fast optimizer=muon ngram_lr=0.1"
    resume = "init_from=resume max_iters=2"
    jobs = ["max_iters=1", resume, f"{muon} max_iters=1 sample_tokens=2 out_dir=muon", f"{resume} out_dir=muon"]
    script = (
        "import sys, train\nfor job in sys.argv[1:]: train.main(job.split())\nprint('torch._dynamo' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}\n{script}", *jobs]
    )
    assert output.count(b"resuming from") == 2 and output.split()[-1] == b"False"


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("cosine", {}, {}),
        ("cosine_with_min_lr", {"min_lr": 0.1}, {"min_lr": 0.1}),
        ("cosine_with_restarts", {"restart_period": 30}, {"num_cycles": 3}),
        ("linear", {}, {}),
        ("polynomial", {"min_lr": 0.1, "polynomial_power": 3}, {"lr_end": 0.1, "power": 3}),
        ("constant", {}, {}),
        ("constant_with_warmup", {}, {}),
        ("inverse_sqrt", {}, {}),
        ("warmup_stable_decay", {"decay_fraction": 0.3}, {"num_decay_steps": 30, "decay_type": "linear"}),
    ],
)
def test_each_schedule_equals_that_of_transformers_after_warm_up(name, ours, theirs):
    settings = {"min_lr": 0, "lr_schedule": name, "learning_rate": 1, "warmup_ratio": 0.1, "max_iters": 100} | ours
    launch = read_launch([])
    launch.config.training = TrainingConfig(**settings, lr_decay_iters=None, block_size=64)
    task = Task(launch, CPU, "float32")
    task.make_model(None)
    cfg = plan(task, State())[0]
    reference = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)], 1.0), 10, 100, theirs).lr_lambdas[0]
    assert [learning_rate(cfg, step, []) for step in range(10, 100)] == pytest.approx(
        [reference(step) for step in range(10, 100)]
    )
    assert learning_rate(cfg, 4, []) == pytest.approx(1 if name == "constant" else 5 / 11)


def test_growing_restarts_and_plateaus_equal_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    optimizer.step()
    restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5, 2, 0.1)
    cfg = TrainingConfig(
        lr_schedule="cosine_with_restarts",
        restart_period=5,
        restart_period_mul=2,
        learning_rate=1,
        min_lr=0.1,
        warmup_iters=0,
    )
    for step in range(60):
        assert learning_rate(cfg, step, []) == pytest.approx(restarts.get_last_lr()[0])
        restarts.step()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        torch.optim.SGD([torch.zeros(1)], 1.0), factor=0.5, patience=2, min_lr=0.1
    )
    cfg.lr_schedule, history = "reduce_lr_on_plateau", []
    for step in range(30):
        history.append((step, 3 + math.sin(step) - step / 50))
        plateau.step(history[-1][1])
        assert learning_rate(cfg, step, history) == pytest.approx(plateau.get_last_lr()[0])


@pytest.mark.parametrize("schedule", ["cosine", "linear", "warmup_stable_decay decay_fraction=0.5"])
def test_a_run_that_ends_on_time_has_the_rates_of_one_with_that_many_steps(schedule, monkeypatch):
    """On a clock that makes each step take 3 seconds."""
    monkeypatch.setattr(train_script, "time", SimpleNamespace(perf_counter=itertools.count(0, 3).__next__))
    both = f"lr_schedule={schedule} warmup_iters=0 lr_decay_iters=null eval_interval=99"
    train(f"{both} max_iters=20 out_dir=counted")
    train(f"{both} max_iters=1e9 max_minutes=1")
    train(f"{both} max_iters=20 max_minutes=9 out_dir=early")
    assert metrics(name="lr") == pytest.approx(metrics("counted", "lr"))
    assert_same_run("counted", "early")


def test_one_key_scales_every_rate():
    train("optimizer=muon learning_rate=0.01 embedding_lr=0.1 muon_lr=0.02 initial_lr=1e-3 min_lr=2e-3 lr_multiplier=2")
    train("optimizer=muon learning_rate=0.02 embedding_lr=0.2 muon_lr=0.04 initial_lr=2e-3 min_lr=4e-3 out_dir=doubled")
    assert_same_run("doubled", "default")
