import json
import random
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

import train as train_script
from engine.build import frozen_model
from engine.plot import read_metrics
from engine.source import open_source
from model import Model
from trainer_config import Architecture

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
CONFIG = """\
data:
  train: text.txt
  tokenizer: byte
model:
  n_layer: 2
  n_head: 2
  n_embd: 16
  n_hidden: 24
training:
  block_size: 64
  batch_size: 3
  gradient_accumulation_steps: 2
  max_iters: 6
  dropout: 0.0
  learning_rate: 1e-2
  warmup_iters: 2
  lr_decay_iters: 5000
  min_lr: 4e-5
  log_interval: 1
  eval_interval: 3
  eval_tokens: 384
  dtype: float32
  device: cpu
  plot: false
  sample_tokens: 0
"""
# Arguments that start each objective from the run `base`.
OBJECTIVES = {
    "pretrain": "init_from=base",
    "sft": "init_from=base objective=sft train=rows.jsonl critical_tokens=97,101",
    "dpo": "init_from=base objective=dpo train=rows.jsonl nll_loss_coef=0.3",
    "reward": "init_from=base objective=reward train=rows.jsonl",
    "grpo": "init_from=base objective=grpo train=rows.jsonl group_size=3 grpo_steps=2 "
    "max_new_tokens=6 reward_fn=r.py:f",
    "distill": "objective=distill teacher=base",
}


def words(rng, count):
    return " ".join(rng.choices(["the", "cat", "sat", "on", "a", "mat", "and", "ate", "rats"], k=count))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


def write_workspace(folder):
    rng = random.Random(0)
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "text.txt").write_text("\n".join(words(rng, 8) for _ in range(80)))
    rows = [
        {"prompt": f"{i} {words(rng, 1 + i % 3)}", "chosen": words(rng, 1 + i % 5), "rejected": "no" + "o" * (i % 4)}
        for i in range(40)
    ]
    write_rows(folder / "rows.jsonl", rows)
    (folder / "r.py").write_text("def f(completion, prompt):\n    return sum(map(ord, completion + prompt)) % 7\n")


def train(arguments=""):
    train_script.main(shlex.split(arguments))


def call(module, arguments):
    module.main(shlex.split(arguments))


def python(arguments, ranks=0):
    launcher = f"-m torch.distributed.run --standalone --nproc_per_node={ranks}" if ranks else ""
    return [sys.executable, *shlex.split(f"{launcher} {arguments}")]


def spawn(arguments, ranks=0, **options):
    command = python(f"{ROOT / 'train.py'} {arguments}", ranks)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert code is None or process.returncode == code, output[-4000:]
    return output


def wait_for(condition, process, pause=0.01):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(pause)


def metrics(run="default", name=None):
    rows = list(read_metrics(Path("runs", run, "metrics.jsonl")))
    return [row[name] for row in rows if name in row] if name else rows


def weights(run="default", which="last"):
    return {name: read() for name, read in open_source(str(run), "runs", which).weights.items()}


def steps(run="default"):
    return sorted(int(path.name[5:]) for path in Path("runs", run, "checkpoints").glob("step-*[0-9]"))


def assert_same_run(first, second, tolerance=0.0):
    for name in ("iter", "train/loss", "val/loss", "grad_norm", "lr", "tokens"):
        mine, theirs = (torch.tensor(metrics(run, name), dtype=torch.float64) for run in (first, second))
        torch.testing.assert_close(
            mine, theirs, atol=tolerance, rtol=tolerance, msg=lambda text, n=name: f"{second} {n}: {text}"
        )
    torch.testing.assert_close(
        weights(first), weights(second), atol=tolerance, rtol=0, msg=lambda text: f"{second}: {text}"
    )


def random_model(**switches):
    """With every weight far from its initial value, so that no mistake hides behind a zero or a one."""
    arch = Architecture(**{"vocab_size": 257, "block_size": 48, "n_layer": 2, "n_head": 4, "n_embd": 32} | switches)
    values = {name: torch.randn(p.shape) * 0.2 + (p.ndim == 1) * 0.5 for name, p in Model(arch).named_parameters()}
    return frozen_model(arch, {name: value.clone for name, value in values.items()}, CPU, "float32")
