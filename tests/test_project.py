"""The docs and the example script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, metrics, train


def test_the_config_reference_is_current(capsys):
    with pytest.raises(SystemExit):
        train("--help")
    keys = capsys.readouterr().out.partition("\ntraining:")[2]
    assert (ROOT / "docs/reference.md").read_text("utf-8").endswith(f"training:{keys}```\n"), "run `make docs`"


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8")
            titles = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("#+ (.*)", text)]
            assert not anchor or anchor in titles, f"{page.name}: {name}#{anchor}"


@pytest.mark.parametrize(("given", "stages"), [("CHATS", ["base", "sft"]), ("PAIRS", ["base", "sft", "dpo"])])
def test_the_script_has_a_dpo_stage_only_with_pairs(given, stages):
    variables = os.environ | {"PYTHON": "echo", "TEXT": "text.txt", given: "rows.jsonl"}
    said = subprocess.check_output(["bash", ROOT / "examples/text_to_chat.sh"], env=variables, text=True)
    assert re.findall(r"train.py \S+ out_dir=chat-(\w+)", said) == stages
    assert f"tools.export out_dir=chat-{stages[-1]} " in said and "python_docs" not in said


def test_one_script_goes_from_text_to_a_chat_model_on_several_ranks():
    for script in ("train.py", "sample.py"):
        Path(script).symlink_to(ROOT / script)
    small = {"DEPTH": "1", "GPUS": "2", "TOKENS_PER_PARAM": "0.05", "TEXT": "long.txt", "PAIRS": "rows.jsonl"}
    Path("long.txt").write_text(Path("text.txt").read_text() * 5)
    variables = os.environ | small | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", ROOT / "examples/text_to_chat.sh"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("2 x cpu") == 3, done.stderr[-3000:]
    assert metrics("chat-sft", "val/loss")[-1] < metrics("chat-sft", "val/loss")[0]
    assert Path("runs/chat-export/model.safetensors").exists()
