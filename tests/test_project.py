import ast
import subprocess
import sys
import zipfile
from pathlib import Path

from bench import cases
from engine.settings import reference_page
from tools import bench

from helpers import ROOT, call, metrics, python

LEVELS = [
    {"utils"},
    {"trainer_config"},
    {"layers", "storage"},
    {"model"},
    {"data"},
    {"hf"},
    {"engine"},
    {"objectives"},
    {"bench"},
    {"train", "sample", "tools"},
]


def test_imports_point_one_way():
    level = {name: index for index, names in enumerate(LEVELS) for name in names}
    for name in level:
        for file in [*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py")]:
            for node in ast.walk(ast.parse(file.read_text("utf-8"))):
                modules = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                    if isinstance(node, ast.Import)
                    else []
                )
                for top in {module.split(".")[0] for module in modules} & level.keys() - {name}:
                    assert level[top] < level[name], f"{file} imports {top}"


def test_pretraining_imports_no_extra_and_not_the_compiler():
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import train; train.main([]); print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "model" in loaded and not loaded & {
        "torch._dynamo",
        "transformers",
        "peft",
        "wandb",
        "matplotlib",
        "PIL",
        "pyarrow",
    }


def test_the_config_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text("utf-8") == reference_page(), "run `make docs`"


def test_the_wheel_trains_outside_the_checkout_also_on_ranks(monkeypatch):
    subprocess.run(python(f"-m hatchling build -t wheel -d {Path.cwd()}"), cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"trainlet"}
        wheel.extractall("site")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    Path("utils.py").write_text("raise SystemExit('a file of the user')")

    def trainlet(arguments):
        return subprocess.run(python(f"-m trainlet {arguments}"), capture_output=True, text=True)

    assert "kept config.yaml" in trainlet("init").stdout and Path("configs/fast.yaml").exists()
    done = trainlet("train gpus=2 device=cpu")
    assert done.returncode == 0 and "2 x cpu" in done.stdout and "trainlet sample" in done.stdout, done.stderr
    assert metrics()[-1]["iter"] == 6 and trainlet("sample prompt=cat").stdout.startswith("cat")
    assert trainlet("train gpus=1 device=cpu").returncode == 1


def test_the_benchmark_compares_with_transformers(monkeypatch, capsys):
    monkeypatch.setattr(cases, "SMALL", {"n_layer": 1, "n_head": 1, "n_embd": 8, "block_size": 4})
    call(bench, "cases=small repeats=1 try_compiled=false text=text.txt")
    *_, ours, theirs = capsys.readouterr().out.splitlines()
    speeds = [float(line[34:46].replace(",", "")) for line in (ours, theirs)]
    assert "Trainer" in theirs and abs(float(ours[55:].split("x")[0]) - speeds[0] / speeds[1]) < 0.02
