"""tools.sweep and tools.compare."""

import csv
import re
import shlex
import shutil
import signal
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest

import sample
from engine.study import fit_power_law
from resume import find_checkpoint
from tools import compare, sweep
from utils import UserError

from editing import Copy
from helpers import ROOT, assert_same_run, call, finish, metrics, python, steps, train, wait_for


def table(name="table.csv"):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_study_of_the_docs_in_short():
    page = (ROOT / "docs/experiments.md").read_text("utf-8").replace("\\\n", " ")
    lines = re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines()
    short = {"configs/laptop.yaml": "", "depth=1": "optimizer=muon lr_schedule=warmup_stable_decay", "1,2,3": "1,2"}
    short |= {"0.5,1,2": "1,0.5", "=my.txt": "=text.txt"}
    for line in (line.partition("#")[0] for line in lines if line.startswith("python")):
        for long, brief in short.items():
            line = line.replace(long, brief)
        line = re.sub(r"(?<=[=@,])(\d+)00\b", r"\1", line)  # a step for each hundred
        _, program, arguments = line.replace("-m ", "").split(maxsplit=2)
        if program == "train.py":
            train(arguments)
        else:
            call({"tools.sweep": sweep, "tools.compare": compare}[program], arguments)
    rows = table("rates.csv")
    assert len(rows) == 2 and list(rows[0])[:4] == ["lr_multiplier", "runs", "val/loss", "spread"]
    for row in rows:
        runs = [f"rates/lr_multiplier-{float(row['lr_multiplier']):g}_seed-{seed}" for seed in (1, 2)]
        losses = [metrics(run, "val/loss")[-1] for run in runs]
        assert float(row["val/loss"]) == pytest.approx(statistics.mean(losses), abs=1e-4)
        assert float(row["spread"]) == pytest.approx(statistics.stdev(losses), abs=1e-4)
        assert int(row["tokens"]) == metrics(runs[0], "tokens")[-1]
        multiplied = 257 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 24 + 2 * 16)
        assert float(row["flops"]) == pytest.approx(int(row["tokens"]) * (6 * multiplied + 12 * 2 * 16 * 64), rel=0.01)
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("rates.png", "cooling.png"))
    assert Path("cooling.md").read_text().count("\n") == 4


def test_a_sweep_survives_a_failure_and_an_interruption_and_redoes_only_what_is_missing(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    grid = "grid.learning_rate=1e30,0.01,0.02 max_iters=150 eval_interval=50 n_layer=1 out_dir=group"
    process = subprocess.Popen(python(f"-m tools.sweep {grid} jobs=1"), stdout=subprocess.PIPE, text=True)
    last = Path("runs/group/learning_rate-0.02/metrics.jsonl")
    wait_for(lambda: last.exists() and last.read_text().count("\n") > 2, process)
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    assert "learning_rate-1e30: failed" in output and "not finite" in output
    assert 0 < steps("group/learning_rate-0.02")[-1] < 150
    call(sweep, f"{grid} print=true")
    first, second = capsys.readouterr().out.splitlines()
    assert "learning_rate=1e30" in first and first.endswith("init_from=auto") and "init_from=resume" in second
    with pytest.raises(UserError, match="1 of 3 runs failed"):
        call(sweep, grid)
    assert Path("runs/group/learning_rate-0.01/launches.jsonl").read_text().count("\n") == 1
    subprocess.run(shlex.split(first.replace("1e30", "0.02").replace("=group/", "=")), check=True)
    assert_same_run("learning_rate-0.02", "group/learning_rate-0.02")
    with pytest.raises(UserError, match="holds a run with training.max_iters=150"):
        call(sweep, grid.replace("150", "160"))


def test_a_sweep_runs_the_code_and_the_recipe_that_it_began_with(monkeypatch):
    def start(arguments):
        line = python(f"-m tools.sweep {arguments} max_iters=2 out_dir=group jobs=1")
        return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    copy = Copy()
    monkeypatch.setenv("PYTHONPATH", str(copy.root))
    (copy.root / "mine/deep").mkdir(parents=True)
    for name in ("mine/__init__.py", "mine/deep/part.py"):
        copy.append(name, "")
    copy.append("model.py", "import mine.deep.part\n")
    copy.append("upload.py", "KEY = 'SECRET'\n")
    process = start("grid.seed=1,2")
    wait_for(Path("runs/group/.logs/seed-1.log").exists, process)
    copy.replace("model.py", "return logits\n", "return logits * 0\n")
    copy.append("mine/deep/part.py", "print('edited')\n")
    recipe = Path("config.yaml").read_text()
    Path("config.yaml").write_text(recipe.replace("1e-2", "0"))
    finish(process)
    Path("config.yaml").write_text(recipe)
    assert "keeps that which it began with" in finish(start("grid.seed=1,2,3"))
    for seed in (2, 3):
        train(f"seed={seed} max_iters=2 out_dir={seed}")
        assert_same_run(str(seed), f"group/seed-{seed}")
    stored = b"".join(file.read_bytes() for file in Path("runs/group").rglob("*") if file.is_file())
    assert b"SECRET" not in stored and b"print('edited')" not in stored

    pointer = Path("runs/group/.logs/code.txt")
    shutil.rmtree(pointer.read_text())
    assert f"is gone; to go on with today's code, delete {pointer}" in finish(start("grid.seed=1,2,3,4"), 1)
    pointer.unlink()
    finish(start("grid.seed=1,2,3,4"))
    call(compare, "out_dir=group to=table.csv")
    assert [(row["runs"], row["code"].split()[:-1]) for row in table()] == [
        (runs, ["mine/deep/part.py", "model.py"]) for runs in "31"
    ]


def test_a_sweep_of_forks_needs_no_recipe():
    train("max_iters=2 keep_steps=1 out_dir=long")
    Path("config.yaml").unlink()
    call(sweep, "fork=long@1 grid.max_iters=2 out_dir=group")
    assert_same_run("long", "group/max_iters-2")


def test_a_sweep_goes_on_with_runs_that_chose_their_own_settings(capsys):
    train("max_iters=1 out_dir=base")
    line = "init_from=base learning_rate=auto grid.seed=1 max_iters=1 out_dir=group"
    train("init_from=base learning_rate=auto seed=1 max_iters=1 out_dir=group/seed-1")
    call(sweep, line)
    assert "all 1 runs are finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds a run with training.learning_rate"):
        call(sweep, line.replace("=auto", "=0.5"))


def test_a_bad_sweep_gets_one_line_before_any_run():
    train("out_dir=taken max_iters=1")
    Path("runs/mine/seed-2").mkdir(parents=True)
    Path("runs/mine/seed-2/notes.txt").touch()
    before = set(Path("runs").rglob("*"))
    for arguments, cause in {
        "grid.lerning_rate=1,2 out_dir=new": "did you mean training.learning_rate",
        "grid.n_head=2,3 grid.seed=1,2 out_dir=new": "n_head-3_seed-1: n_embd=16 must be a multiple",
        "grid.train=text.txt,lost.txt out_dir=new": "lost.txt",
        "grid.fork=taken@1,taken@2 out_dir=new": "no checkpoint of step 2",
        "grid.seed=1,2 out_dir=taken": "is taken",
        "grid.seed=1,2 out_dir=mine": "holds files that are not a run",
        "grid.seed=1,2 seed=3 out_dir=new": "both in the grid and beside it",
        "grid.seed=1,2": "needs out_dir=GROUP",
        "out_dir=new": "there is no grid",
    }.items():
        with pytest.raises(UserError, match=cause) as error:
            call(sweep, arguments)
        assert "\n" not in str(error.value), error.value
    assert set(Path("runs").rglob("*")) == before


def test_each_run_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5,6,7")
    slots = sweep.slots(sweep.Options(gpus_per_run=2), on_gpu=True, count=9)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["2,3", "5,6"]


def test_compare_warns_of_what_does_not_compare_and_keeps_text_as_text(capsys):
    Path("a|*b*.txt").write_text(Path("text.txt").read_text()[::-1])
    train("out_dir=bytes max_iters=1")
    train("out_dir=chars max_iters=1 tokenizer=char")
    train("out_dir=other max_iters=1 'train=a|*b*.txt'")
    for runs, warning in {"bytes,chars": "different tokenizers", "bytes,other": "different rows"}.items():
        capsys.readouterr()
        call(compare, f"out_dir={runs} to=table.md")
        assert [warning in line for line in capsys.readouterr().err.splitlines()] == [True]
    assert r"| a\|\*b\*.txt |" in Path("table.md").read_text()
    call(compare, "out_dir=bytes,chars metric=val/bpb to=table.csv")
    assert not capsys.readouterr().err
    assert {float(row["val/bpb"]) for row in table()} == {
        round(metrics(r, "val/bpb")[-1], 4) for r in ("bytes", "chars")
    }


def test_no_cell_of_the_csv_is_a_formula(monkeypatch):
    formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "-1\n=1", "-"]
    plain = ["-1", "+2", "-0.5", "-1e-05", "a=b", "a\n=b", ""]
    train("max_iters=1")
    monkeypatch.setattr(compare, "make_table", lambda *_: [["=key"], *([cell] for cell in formulas + plain)])
    call(compare, "out_dir=default to=table.csv")
    assert [row["'=key"] for row in table()] == [f"'{cell}" for cell in formulas] + plain


def test_seeds_are_pooled_also_when_resumed_or_forked(capsys):
    for seed in (1, 2):
        train(f"seed={seed} max_iters=2 keep_steps=1 out_dir=long/{seed}")
    train("init_from=resume out_dir=long/2")
    for seed in (1, 2):
        train(f"fork=long/{seed}@1 learning_rate=0.001 train=./text.txt out_dir=cooled/{seed}")
        assert metrics(f"cooled/{seed}", "train/loss") == metrics(f"long/{seed}", "train/loss")  # the same rows
    capsys.readouterr()
    call(compare, "out_dir=long,cooled to=table.csv")
    assert [row["runs"] for row in table()] == ["2", "2"] and len(table()[0]) == 12 and not capsys.readouterr().err


def names():
    return sorted(row["names"].replace("runs/group/", "") for row in table())


def test_other_code_gets_a_row_of_its_own(capsys):
    def run(arguments):
        with copy.running() as helpers:
            helpers.train(f"max_iters=2 {arguments}")

    copy = Copy()
    run("seed=1 out_dir=group/a")
    copy.append("sample.py", "# no run uses this\n")
    run("seed=2 out_dir=group/b")
    run("seed=3 out_dir=group/mixed max_iters=1")
    copy.replace("model.py", "return logits\n", "return logits * 2\n")
    run("seed=1 out_dir=group/c")
    run("init_from=resume out_dir=group/mixed")
    capsys.readouterr()
    call(compare, "out_dir=group to=table.csv")
    assert names() == ["a,b", "c", "mixed"] and not capsys.readouterr().err
    assert all(row["code"].startswith("model.py ") and "data" not in row for row in table())
    for parent in "ac":
        run(f"fork=group/{parent} max_iters=3 out_dir=forks/{parent}")
    call(compare, "out_dir=forks to=table.csv")
    assert names() == ["runs/forks/a", "runs/forks/c"]
    call(sample, "out_dir=group/c max_new_tokens=1")
    assert re.search("code has changed.*: model.py", capsys.readouterr().err)


@pytest.mark.parametrize("edited", ["text.txt", "val.txt"])
def test_other_data_under_the_same_name_gets_a_row_of_its_own(edited):
    Path("val.txt").write_text(Path("text.txt").read_text()[::-1])
    for seed, name in enumerate("abc"):
        if name == "c":
            Path(edited).write_text(Path(edited).read_text().upper())
        train(f"seed={seed} max_iters=1 val=val.txt out_dir=group/{name}")
    call(compare, "out_dir=group to=table.csv")
    assert names() == ["a,b", "c"] and list(table()[0])[:2] == ["data", "runs"]


def test_the_best_loss_is_that_of_the_checkpoint_that_export_takes():
    Path("val.txt").write_text("the cat SAT ON A MAT " * 30)
    train("val=val.txt max_iters=30 eval_interval=2 learning_rate=0.05")
    call(compare, "out_dir=default to=table.csv")
    best = find_checkpoint(Path("runs/default"), "best").state.metrics["val/loss"]
    assert table()[0]["best_loss"] == f"{best:.4f}" and best < metrics(name="val/loss")[-1] - 0.01


def test_stored_runs_compare():
    call(compare, f"'out_dir={ROOT}/tests/stored/format-*/*' to=table.csv")
    assert sum(int(row["runs"]) for row in table()) == 7


def test_a_scaling_law_is_fitted_over_depths(capsys):
    flops = np.logspace(12, 16, 5)
    assert fit_power_law(flops, 1.7 + 90 * flops**-0.15) == pytest.approx((1.7, 90, -0.15), rel=0.02)
    for depth in (1, 2, 3):
        train(f"depth={depth} ngram=1 max_iters={2 * depth} out_dir=sizes/{depth}")
    call(compare, "out_dir=sizes to=table.csv")
    factor, exponent = map(float, re.search(r"= (\S+) x FLOPs\^(\S+);", capsys.readouterr().out).groups())
    assert list(table()[0])[:3] == ["max_iters", "depth", "runs"]
    for row in table():
        assert factor * float(row["flops"]) ** exponent == pytest.approx(float(row["val/loss"]), rel=0.25)
