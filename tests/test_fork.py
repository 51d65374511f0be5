"""Forks, kept steps, early stopping, and what a run tells of itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from utils import UserError

from helpers import OBJECTIVES, assert_same_run, metrics, steps, train, weights
from ranks import on_ranks


def contents(run):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path("runs", run).rglob("*.*")}


def record(run):
    return json.loads(Path("runs", run, "run.json").read_bytes())


CASES = OBJECTIVES | {
    "muon": "arch=gated ngram=4 ngram_rows=2000 optimizer=muon ngram_lr=0.1 dropout=0.1",
    "lora": "init_from=base objective=sft train=rows.jsonl lora_rank=2 add_tokens=cat",
    "reward": f"{OBJECTIVES['reward']} downscale_weight=true",
}


@pytest.mark.parametrize("case", CASES)
def test_a_fork_repeats_its_parent_leaves_it_alone_and_outlives_it(case):
    train("out_dir=base max_iters=1")
    train(f"{CASES[case]} out_dir=parent keep_steps=1 max_iters=4")
    shutil.rmtree("runs/base")
    before = contents("parent")
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("1e-2", "0.5"))  # for another experiment
    train("fork=parent@1 out_dir=child")
    assert_same_run("parent", "child")
    assert contents("parent") == before
    named = {"folder": str(Path("runs/parent").resolve()), "step": 1, "id": record("parent")["id"]}
    assert record("child")["parent"].items() > named.items()
    train("init_from=resume out_dir=parent max_iters=5")
    expected = weights("parent")
    shutil.rmtree("runs/parent")
    train("init_from=resume out_dir=child max_iters=5")
    torch.testing.assert_close(weights("child"), expected, atol=0, rtol=0)


def test_a_cool_down_equals_a_run_that_was_planned_so_also_on_ranks():
    flat = "lr_schedule=warmup_stable_decay min_lr=0 lr_decay_iters=null"
    train(f"{flat} out_dir=long max_iters=12 keep_steps=4,5")
    train(f"{flat} out_dir=planned max_iters=8 decay_fraction=0.5")
    train("fork=long@4 out_dir=cooled max_iters=8 decay_fraction=0.5")
    assert_same_run("planned", "cooled")
    looks = "log_layers=true log_attention=true"
    on_ranks(2, [f"fork=long@4 out_dir=two max_iters=8 decay_fraction=0.5 strategy=zero3 {looks}"])
    assert_same_run("planned", "two", 1e-4)
    train(f"fork=long@4 out_dir=one max_iters=8 decay_fraction=0.5 {looks}")
    for name in ("grad_norm/layers.1", "update_norm/embed_tokens", "weight_norm/norm"):
        assert metrics("two", name) == pytest.approx(metrics("one", name), rel=1e-3) and metrics("one", name)
    train("init_from=resume out_dir=long max_iters=18 keep_steps=14")
    assert {4, 5, 14} < set(steps("long"))


def test_a_fork_may_change_the_data_the_batch_and_the_context():
    Path("dogs.txt").write_text("dogs bark " * 400)
    train("out_dir=parent shuffle=false")
    train("fork=parent out_dir=longer block_size=128 batch_size=1 max_iters=7")
    assert metrics("longer", "tokens")[-1] == 6 * 6 * 64 + 2 * 128
    state = json.loads(Path("runs/longer/checkpoints/step-00000007/manifest.json").read_bytes())["state"]
    assert state["rows"] * 128 == state["tokens"] and record("longer")["architecture"]["block_size"] == 128
    train("fork=parent@6 out_dir=dogs train=dogs.txt epochs=1")
    train("init_from=parent out_dir=tuned train=dogs.txt epochs=1 shuffle=false")
    assert metrics("dogs", "iter")[-1] == 6 + metrics("tuned", "iter")[-1]
    assert metrics("dogs", "train/loss")[6] == metrics("tuned", "train/loss")[0]  # on the same first rows
    train("fork=dogs out_dir=third max_tokens=7680")
    assert metrics("third", "tokens")[-1] == 7680 and record("third")["parent"]["id"] == record("dogs")["id"]


def test_a_fork_that_never_saved_is_resumed_from_its_parent():
    train("out_dir=parent keep_steps=2")
    for run in ("whole", "killed"):
        train(f"fork=parent@2 out_dir={run} learning_rate=0.02")
    shutil.rmtree("runs/killed/checkpoints")
    train("init_from=resume out_dir=killed")
    train("fork=parent@2 out_dir=killed learning_rate=0.02 init_from=auto")
    assert_same_run("whole", "killed")


def test_a_bad_fork_gets_one_line_and_writes_nothing():
    train("out_dir=parent arch=gpt2")
    train("out_dir=taken max_iters=1")
    before = contents("")
    for arguments, cause in {
        "fork=parent@4 out_dir=new": "no checkpoint of step 4; it has 3, 6",
        "fork=parnet@3 out_dir=new": "there is no run in",
        "fork=parent@3 out_dir=parent overwrite=true": "an out_dir of its own",
        "fork=parent@3 out_dir=taken": "already holds a run",
        "fork=parent@3 out_dir=new n_layer=3": "n_layer cannot change from 2 to 3 in a fork",
        "fork=parent@3 out_dir=new block_size=65": "knows 64 positions",
        "fork=parent@3 out_dir=new init_from=taken": "keep one",
        "fork=parent@3 out_dir=taken init_from=resume": "fork cannot change",
    }.items():
        with pytest.raises(UserError, match=cause) as error:
            train(arguments)
        assert "\n" not in str(error.value)
    assert contents("") == before and not Path("runs/new").exists()


def test_early_stopping_and_the_mean_of_checkpoints(capsys):
    Path("other.txt").write_text("ZQ" * 300)  # on which the loss only rises
    train("val=other.txt early_stopping=2 eval_interval=2 max_iters=50 keep_steps=4")
    assert metrics()[-1]["iter"] == 6 and "stopped early" in capsys.readouterr().out
    train("init_from=resume")
    assert metrics()[-1]["iter"] == 6
    for name, mean in weights(which="2,4,6").items():
        torch.testing.assert_close(mean, sum(weights(which=step)[name] for step in "246") / 3)
    train("init_from=resume early_stopping=3")
    assert metrics()[-1]["iter"] == 8
