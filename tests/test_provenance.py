"""launches.jsonl."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from editing import Copy
from helpers import OBJECTIVES, ROOT, finish, python, train


def launches(run="default"):
    return list(map(json.loads, Path("runs", run, "launches.jsonl").read_text().splitlines()))


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd="copy", text=True)


def commit_all():
    git("init")
    git("add", ".")
    git("commit", "-m", "first")


def test_a_run_stores_its_launches_and_a_resume_names_the_changed_code(capsys):
    copy = Copy()
    commit_all()
    with copy.running() as helpers:
        helpers.train("max_iters=1")
        helpers.train("init_from=resume max_iters=2")
    assert "code has changed" not in capsys.readouterr().err
    copy.append("model.py", "import layers.new\n")
    copy.append("layers/new.py", "depth = 3\n")
    with copy.running() as helpers:
        helpers.train("init_from=resume max_iters=3")
    assert "changed since the last launch of runs/default: model.py" in capsys.readouterr().err
    first, _, last = launches()
    assert (first["arguments"], first["step"], last["step"]) == (["max_iters=1"], 0, 2)
    assert not any(first["edits"].values()) and last["edits"]["layers/new.py"] == "depth = 3\n"
    assert last["commit"] == git("rev-parse", "HEAD").strip()
    assert last["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    git("stash")
    Path("edit.diff").write_text(last["edits"]["model.py"])
    git("apply", "../edit.diff")
    assert Path("copy/model.py").read_text().endswith("import layers.new\n")


@pytest.mark.parametrize("has_git", [True, False])
def test_only_the_code_that_ran_is_stored(has_git):
    copy = Copy()
    for name in ("keys.yaml", "upload.py"):
        copy.append(name, "")
    if has_git:
        commit_all()
    for name in ("keys.yaml", "upload.py", "hf/export_gguf.py", "data/scrape.py", ".env", "notes.md"):
        copy.append(name, "# SECRET\n")
    copy.append("layers/documents.py", "# imported by the first step\n")
    arguments = "copy/train.py max_iters=1 eval_at_start=false mask_documents=true"
    finish(subprocess.Popen(python(arguments), stdout=subprocess.PIPE, text=True))
    (line,) = launches()
    assert "SECRET" not in str(line) and "upload.py" not in Path("runs/default/run.json").read_text()
    assert "# imported by the first step" in line["edits"]["layers/documents.py"]
    assert line["edits"].get("train.py") == (None if has_git else (ROOT / "train.py").read_text())


def test_a_reward_function_is_code_that_ran():
    train("max_iters=1 out_dir=base")
    train(f"{OBJECTIVES['grpo']} max_iters=1")
    assert launches()[0]["edits"][str(Path("r.py").resolve())] == Path("r.py").read_text()
