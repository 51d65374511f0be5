import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from bench import gpu_report

from engine.launch import open_run
from engine.settings import reference_page
from objectives import OBJECTIVES
from utils import UserError

from helpers import ROOT, call, metrics, python, source_files, train, train_script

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
                for top in {module.split(".")[0] for module in modules if module != "hf.hub"} & level.keys() - {name}:
                    assert level[top] < level[name], f"{file} imports {top}"


OPT_IN = re.compile(
    r"torch\._dynamo|torch\.distributed\.(fsdp|tensor|optim)|transformers|tokenizers|peft|huggingface_hub|wandb|PIL"
    r"|matplotlib|pyarrow|jinja2|hf|bench|tools|data\.(chat|download|example.*|images|tasks|tables|json_rows|archives|bare_ids)|layers\.(?!blank$|head$|trust$).*"
    r"|objectives\.(balance|distill|dpo|grpo|judge|pairs|reference|reward_.*)"
    r"|engine\.(optimizers|schedules|source|inherit|resume|pinning|wandb_run|diagnosis|fusion|kernel_checks)"
    r"|engine\.(fork|probes|study|progress|table|loading|nanogpt_config)|tensorboard|trainlet"
)


def test_pretraining_imports_nothing_opt_in():
    arguments = [str(ROOT / "config.yaml"), "max_iters=2", "eval_iters=1", "plot=false", "device=cpu"]
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import train; train.main({arguments}); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    loaded = output.splitlines()[-1].split()
    assert "model" in loaded and not list(filter(OPT_IN.fullmatch, loaded))


def test_an_update_runs_code_in_eight_files():
    steps = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "learning_rate":  # one turn of the loop, from here to here
            steps.append(set())
        if event == "call" and steps:
            steps[-1].add(Path(frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        train(f"{ROOT}/config.yaml max_iters=3 eval_iters=1 plot=false sample_tokens=0 device=cpu")
    finally:
        sys.setprofile(None)
    files = {file.relative_to(ROOT).as_posix() for file in steps[1] & set(source_files())}
    assert files == {
        "train.py", "model.py", "layers/head.py", "objectives/base.py", "objectives/lm.py", "data/order.py",
        "data/stream.py", "utils.py",
    }  # fmt: skip


def nodes(kind):
    for file in source_files():
        yield from ((file, node) for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, kind))


def test_only_objectives_ask_which_objective_is_running():
    for file, node in nodes(ast.Compare):
        if file.parent.name not in ("objectives", "bench"):
            constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            assert not constants & set(OBJECTIVES), f"{file}, line {node.lineno}"


def test_each_class_says_what_it_is_for():
    assert [f"{file.name}: {node.name}" for file, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_training_leaves_the_config_as_it_was():
    train("out_dir=base")
    for arguments in ("epochs=0.5 out_dir=new", "init_from=base rope_scaling.type=yarn rope_scaling.factor=2"):
        with open_run(arguments.split(), OBJECTIVES) as run:
            before = run.config.model_dump(), dict(run.record)
            train_script.train(run)
            assert (run.config.model_dump(), run.record) == before


def test_the_config_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text("utf-8") == reference_page(), "run `make docs`"


def test_the_wheel_trains_outside_the_checkout_also_on_ranks(monkeypatch):
    subprocess.run(python(f"-m hatchling build -t wheel -d {Path.cwd()}"), cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"trainlet"}
        assert not [name for name in wheel.namelist() if "/bench/" in name]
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


def test_the_gpu_report_in_miniature_compares_profiles_and_goes_on_after_a_failure(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    with pytest.raises(UserError, match="^tests did not pass"):
        call(gpu_report, "miniature=true text=text.txt")
    _, tests, race, profile = Path("gpu-report.md").read_text().split("\n## ")
    assert tests.startswith("tests: failed") and "--no-such-option" in tests
    assert profile.startswith("gpu-profile: passed") and "aten::mm" in profile
    *_, ours, theirs = (line[4:] for line in race.splitlines())
    speeds = [float(line[34:46].replace(",", "")) for line in (ours, theirs)]
    assert "Trainer" in theirs and abs(float(ours[55:].split("x")[0]) - speeds[0] / speeds[1]) < 0.02


def test_a_stage_that_hangs_is_stopped_with_its_children():
    child = "import subprocess; print('begun'); subprocess.run(['sleep', '600'])"
    assert gpu_report.run_stage(["-c", child], 2) == ("out of time", "begun\n")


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
