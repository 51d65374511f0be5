"""The top-level files, config.yaml and data/ are a whole trainer, and a plain run reads little else."""

import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tokenize
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.build import load_model
from engine.source import open_source
from tools import export

from helpers import CPU, ROOT, assert_same_run, call, metrics, python, train

SHORT = (
    "max_iters=4 lr_decay_iters=4 log_interval=1 eval_tokens=256 dtype=float32 device=cpu sample_tokens=2 plot=false"
)
DIAL = f"{SHORT} depth=1 ngram_rows=8192"


@pytest.fixture
def core(monkeypatch):
    """Runs a command in a copy of the core. Its Python finds the libraries, but no installed trainlet."""
    shutil.copytree(ROOT / "data", "core/data", ignore=shutil.ignore_patterns("__pycache__"))
    for file in [*ROOT.glob("*.py"), ROOT / "config.yaml"]:
        shutil.copy(file, "core")
    shutil.copy(ROOT / "config.yaml", "config.yaml")
    subprocess.run(python("-m venv --without-pip bare"), check=True)
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}  # whose .pth files are then not read

    def run(arguments, ranks=0, code=0):
        command = [Path("bare/bin/python").absolute(), *python(arguments, ranks)[1:]]
        done = subprocess.run(command, cwd="core", env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr[-3000:]
        return done.stdout + done.stderr

    return run


def in_core(name):
    return Path("core/runs", name).resolve()


def test_a_copy_of_the_core_trains_resumes_and_samples_as_the_checkout_does(core):
    train(f"{SHORT} out_dir=plain")
    core(f"train.py {SHORT} out_dir=plain")
    assert_same_run("plain", in_core("plain"))

    train(f"{DIAL} dropout=0.1 out_dir=dial")
    core(f"train.py {DIAL} dropout=0.1 max_iters=2 eval_interval=4")
    config = Path("core/config.yaml")
    config.write_text(config.read_text().replace("max_iters: 600", "max_iters: 4"))
    assert "max_iters: 2 -> 4" in core("train.py init_from=resume")
    last = [open_source(str(run), "runs", "last") for run in ("dial", in_core("default"))]
    torch.testing.assert_close(*({name: read() for name, read in run.weights.items()} for run in last), atol=0, rtol=0)

    assert core("sample.py prompt=the max_new_tokens=5").startswith("the")
    call(export, f"out_dir={in_core('default')} checkpoint=last to=exported")
    ids = torch.randint(90, (1, 20))
    exported = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    torch.testing.assert_close(exported(ids).logits, load_model(last[0], CPU, "float32")(ids)[0])


def test_a_copy_of_the_core_trains_on_ranks_and_on_a_table_of_text(core):
    rows = (json.dumps({"text": line}) for line in Path("text.txt").read_text().splitlines())
    Path("text.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    dial = f"{DIAL} train={Path('text.jsonl.gz').resolve()} tokenizer=gpt2 batch_size=2 block_size=16 recall=0"
    for name, settings in {"plain": SHORT, "dial": dial}.items():
        train(f"{settings} out_dir={name}")
        assert "2 x cpu" in core(f"train.py {settings} out_dir={name}", ranks=2)
        for metric in ("train/loss", "val/loss"):
            assert metrics(in_core(name), metric) == pytest.approx(metrics(name, metric), rel=1e-4)


def test_a_copy_of_the_core_names_the_folder_that_it_lacks(core):
    for arguments, folder in [("objective=sft train=x", "objectives"), ("optimizer=lion", "engine")]:
        said = core(f"train.py {SHORT} {arguments}", code=1).splitlines()
        assert said[-1].startswith(f"error: this needs the folder {folder}/") and "Traceback" not in said
    assert not Path("core/runs").exists()


OPT_IN = r"torch\._dynamo|torch\.distributed\.(fsdp|tensor|optim)|transformers|tokenizers|peft|wandb|matplotlib|jinja2"


def test_a_run_with_depth_reads_little():
    arguments = [str(ROOT / "config.yaml"), "depth=1", "max_iters=1", "eval_tokens=64", "device=cpu"]
    listing = "{name: str(vars(module).get('__file__')) for name, module in sys.modules.items()}"
    code = f"import json, sys, train; train.main({arguments}); print(json.dumps({listing}))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)})
    modules = json.loads(output.splitlines()[-1])
    assert not [name for name in modules if re.fullmatch(OPT_IN, name)]
    ours = [Path(file) for file in modules.values() if file.startswith(str(ROOT)) and "site-packages" not in file]
    texts = [file.read_text("utf-8") for file in ours]
    kinds = [token.type for text in texts for token in tokenize.generate_tokens(io.StringIO(text).readline)]
    assert len(ours) <= 14 and sum(text.count("\n") for text in texts) <= 2600
    if sys.version_info < (3, 12):  # later ones also count what is inside f-strings
        assert sum(kind in (tokenize.NAME, tokenize.OP, tokenize.NUMBER) for kind in kinds) <= 20_000
