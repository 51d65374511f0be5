"""The wheel, the installed command, and a copy of the source that `trainlet init core=true` has made."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT, metrics, python

NOTEBOOK = """
import pathlib, torch, trainlet

def logit(lm):
    return lm.model(torch.tensor([[1]]))[0].abs().max().item()

before = trainlet.load("default")
core = pathlib.Path("model.py")
core.write_text(core.read_text().replace("logits * 0", "logits * 0 + 7"))
print("logits", logit(trainlet.load("default")), logit(before))
print("mine", trainlet.train(max_iters=1, out_dir="third").metrics[-1]["mine"])
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(python(f"-m hatchling build -t wheel -d {folder}"), cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(autouse=True)
def installed(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))


def run(arguments):
    done = subprocess.run(python(arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def refusal(arguments):
    done = subprocess.run(python(arguments), capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def test_the_wheel_holds_all_but_the_benchmark_under_one_name(site):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"trainlet"}
    packages = [file for init in ROOT.glob("*/__init__.py") for file in init.parent.glob("*.py")]
    for file in [*ROOT.glob("*.py"), *packages, ROOT / "config.yaml", *ROOT.glob("configs/*")]:
        home = site if file.parent == ROOT / "trainlet" else site / "trainlet/trainer"
        assert (home / file.relative_to(ROOT)).read_bytes() == file.read_bytes()
    assert not list(site.rglob("bench"))


def test_the_wheel_trains_outside_the_checkout_also_on_ranks():
    for name in ("utils", "model", "settings", "metrics", "ddp", "tools"):
        Path(f"{name}.py").write_text("raise SystemExit('a file of the user')")
    assert "kept config.yaml" in run("-m trainlet init") and Path("configs/fast.yaml").exists()
    output = run("-m trainlet train gpus=2 device=cpu")
    assert "2 x cpu" in output and "trainlet sample" in output and metrics()[-1]["iter"] == 6
    assert run("-m trainlet sample prompt=cat").startswith("cat")
    assert subprocess.run(python("-m trainlet train gpus=1 device=cpu"), capture_output=True).returncode == 1


def test_the_command_refuses_in_one_line():
    assert "unknown command trian" in refusal("-m trainlet trian")
    assert "init takes core=true" in refusal("-m trainlet init core=maybe")
    assert "trainlet COMMAND" in run("-m trainlet init --help") and not Path("configs").exists()


@pytest.mark.parametrize("mine", ["model.py", "settings.py", "data/text.txt"])
def test_init_puts_no_copy_among_the_users_files_of_the_same_names(mine):
    Path(mine).parent.mkdir(exist_ok=True)
    Path(mine).write_text("mine")
    before = sorted(Path().rglob("*"))
    assert f"{Path(mine).parts[0]} is here already" in refusal("-m trainlet init core=true")
    assert sorted(Path().rglob("*")) == before and Path(mine).read_text() == "mine"


def test_a_copy_is_what_runs():
    run("-m trainlet init core=true")
    edits = {
        "model.py": ("return logits\n", "return logits * 0\n"),
        "train.py": ('{"lr": lr,', '{"mine": 1, "lr": lr,'),
    }
    for name, (old, new) in edits.items():
        assert Path(name).read_text() == (ROOT / name).read_text() and old in Path(name).read_text()
        Path(name).write_text(Path(name).read_text().replace(old, new))
    os.remove("engine/schedules.py")
    again = run("-m trainlet init core=true")
    assert "kept model.py" in again and "wrote engine/schedules.py" in again

    run("train.py max_iters=1")
    run("-m trainlet train init_from=resume max_iters=2")
    assert metrics(name="mine") == [1, 1] and metrics(name="train/loss") == pytest.approx([5.549] * 2, abs=1e-3)
    assert "logits * 0" in Path("runs/default/launches.jsonl").read_text()
    run("-m trainlet export to=exported")
    assert "logits * 0" in Path("exported/model.py").read_text()
    Path("notebook.py").write_text(NOTEBOOK)
    output = run("notebook.py")
    assert output.startswith("logits 7.0 0.0\n") and output.endswith("mine 1.0\n")


def test_a_copy_of_three_files_by_an_older_version_is_told_what_to_do():
    mark = "While this file is here, trainlet runs this folder's train, model, trainer_config.\n"
    Path(".trainlet-core").write_text(mark)
    Path("train.py").write_text("import trainlet.flat\nimport utils\n")
    for arguments in ("train.py", "-m trainlet sample", "-m trainlet init core=true"):
        assert "from an older trainlet" in refusal(arguments)
