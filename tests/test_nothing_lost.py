"""Users' own mistakes, and the file systems of clusters, cost no work."""

import errno
import os
import re
import shutil
import stat
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import checkpoint
import reuse
import sample
import utils
from checkpoint import State
from engine.source import open_source
from metrics import Log
from resume import find_checkpoint, read_record
from settings import make_config, read_launch
from tools import evaluate, export
from trainer_config import TrainingConfig
from utils import UserError

from helpers import CONFIG, assert_same_run, call, metrics, steps, train, train_script, weights, write_workspace


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fail(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


# ---- a fresh start


@pytest.mark.parametrize("record", ['{"format": 1, "id": "theirs"}', "[]", "not JSON"])
@pytest.mark.parametrize("arguments", ["", "overwrite=true", "init_from=auto", "init_from=resume"])
def test_another_tools_folder_is_left_alone(record, arguments):
    Path("runs/default/checkpoints").mkdir(parents=True)
    for name in ("run.json", "metrics.jsonl", "config.yaml", "checkpoints/last.pt"):
        Path("runs/default", name).write_text(record)
    before = contents("runs")
    with pytest.raises(UserError, match="not a run|no run in"):
        train(arguments)
    assert contents("runs") == before


def test_an_overwrite_removes_only_what_the_run_wrote():
    train()
    mine = [
        ".notes.tmp",
        ".tmp-mine",
        "samples/nice.txt",
        "checkpoints/step-mine",
        "base/plan.txt",
        "mine/step-00000003.jsonl",
    ]
    for name in mine:
        Path("runs/default", name).parent.mkdir(exist_ok=True)
        Path("runs/default", name).write_text("mine")
    train("out_dir=default/teacher max_iters=1")
    train("overwrite=true max_iters=2")
    assert steps("default/teacher") == [1]
    assert steps() == [2] and not Path("runs/default/.replaced").exists()
    assert all(Path("runs/default", name).read_text() == "mine" for name in mine)


@pytest.mark.parametrize("failing", ["update", "the first save", "nan"])
def test_an_overwrite_that_fails_gives_the_old_run_back(failing, monkeypatch):
    train()
    before = contents("runs/default")
    if failing != "nan":
        monkeypatch.setattr(
            *{"update": (train_script, "update"), "the first save": (checkpoint, "save_tensors")}[failing], fail
        )
    with pytest.raises((OSError, UserError)):
        train("overwrite=true n_layer=1" + " learning_rate=1e30" * (failing == "nan"))
    assert contents("runs/default") == before


def test_an_overwrite_that_is_killed_at_any_rename_leaves_one_whole_run(monkeypatch):
    train("max_iters=3")
    old, moments, rename = contents("runs/default"), [], {name: getattr(os, name) for name in ("rename", "replace")}

    def watched(name):
        def call_through(*arguments):
            rename[name](*arguments)
            moments.append(shutil.copytree("runs/default", f"moment-{len(moments)}"))

        return call_through

    with monkeypatch.context() as patch:
        for name in rename:
            patch.setattr(os, name, watched(name))
        train("overwrite=true n_layer=1 max_iters=1")
    layers = [open_source(moment).arch.n_layer for moment in moments]
    assert layers == sorted(layers, reverse=True) and set(layers) == {1, 2}
    for moment in moments[: layers.index(1)]:
        assert {name: data for name, data in contents(moment).items() if ".tmp" not in name} == old


def test_weights_without_a_checkpoint_are_still_a_run():
    train("save_weights=true")
    shutil.rmtree("runs/default/checkpoints")
    before = contents("runs")
    for arguments in ("", "init_from=resume", "init_from=auto"):
        with pytest.raises(UserError, match="has weights but no checkpoint"):
            train(arguments)
    with pytest.raises(UserError, match="repeat this launch"):
        train("overwrite=true learning_rate=1e30")
    assert contents("runs") == before


def test_an_out_dir_that_mixes_with_the_inputs_is_refused(workspace):
    train("evaluation.prompts=rows.jsonl generation_tokens=1 max_iters=1")
    call(export, "to=runs/default/hf")
    Path("corpus").mkdir()
    shutil.copy("text.txt", "corpus")
    before = contents("runs")
    for arguments, message in [
        (f"train=corpus out_dir={workspace}/corpus/run", "would be read as data"),
        ("train=corpus cache_dir=corpus/cache out_dir=new", "would be read as data"),
        ("overwrite=true train=runs/default/generations text_field=completion", "part of the run"),
        ("overwrite=true init_from=runs/default/hf", "both init_from and out_dir"),
        ("overwrite=true objective=distill teacher=runs/default/hf", "both the teacher and out_dir"),
    ]:
        with pytest.raises(UserError, match=message):
            train(arguments)
    assert contents("runs") == before


# ---- going on


@pytest.mark.parametrize("budget", ["max_iters=6", "max_tokens=2304"])
def test_extending_a_run_keeps_its_end(budget):
    train(f"{budget} lr_decay_iters=null")
    train("init_from=resume")
    train("init_from=resume max_iters=18")
    train("init_from=resume max_iters=30")
    assert steps() == [6, 18, 27, 30]


@pytest.mark.parametrize("ever_saved", [True, False])
def test_a_launch_on_a_full_disk_changes_nothing(ever_saved, monkeypatch):
    train("max_iters=3")
    if not ever_saved:
        shutil.rmtree("runs/default/checkpoints")
    before, write_text = contents("runs"), Path.write_text
    for name in ("run.json", "config.yaml"):
        monkeypatch.setattr(
            Path, "write_text", lambda path, *rest, n=name: (fail if n in path.name else write_text)(path, *rest)
        )
        with pytest.raises(UserError, match=f"cannot write runs/default/{name} .No space"):
            train("init_from=auto max_iters=6")
        assert contents("runs") == before


def test_a_spike_is_told_of_and_the_checkpoint_before_it_stays(monkeypatch, capsys):
    update = train_script.update

    def spoil(cfg, task, strategy, state, log):
        result = update(cfg, task, strategy, state, log)
        if state.step == 12:
            task.model.norm.weight.data *= -20
        return result

    monkeypatch.setattr(train_script, "update", spoil)
    train("max_iters=20 save_interval=1 eval_interval=99 log_interval=99 optimizer=muon")
    assert re.search("loss jumped from .* at step 13.*lr_multiplier", capsys.readouterr().err)
    assert steps() == [11, 19, 20]


def test_noise_is_no_spike_and_a_healed_one_is_forgotten(capsys):
    state, noise = State(), torch.randn(2000).tolist()
    log = Log(Path(), TrainingConfig(), state, 1.0)
    for step in range(2000):
        log.unchecked.append((step, 2 + 8 * 0.98**step + 0.3 * noise[step] + 9 * (1000 <= step < 1010), 1.0))
        log.check()
        assert bool(state.spikes) or not 1000 <= step < 1010
    assert not state.spikes and capsys.readouterr().err.count("jumped") == 1


def test_the_advice_after_a_nan_names_the_key_that_scales_every_rate():
    with pytest.raises(UserError, match="lower lr_multiplier"):
        train("optimizer=muon muon_lr=1e38 embedding_lr=0.1")


NEXT_EXPERIMENTS = [
    ("n_layer: 2", "n_layer: 3"),
    ("learning_rate: 1e-2", "learning_rate: 1e-1"),
    ("train: text.txt", "train: gone.txt"),
    ("  warmup_iters: 2\n", ""),
    ("n_layer: 2", "n_layr: 2"),
    ("n_layer: 2", "n_layer: [2"),
]


@pytest.mark.parametrize("change", NEXT_EXPERIMENTS, ids=lambda change: change[1] or "a key removed")
def test_editing_the_recipe_for_the_next_experiment_leaves_an_earlier_run_alone(change, capsys):
    train("out_dir=whole")
    train("out_dir=first max_iters=3")
    edit("config.yaml", *change)
    call(sample, "out_dir=first max_new_tokens=1")
    call(evaluate, "out_dir=first")
    capsys.readouterr()
    train("init_from=resume out_dir=first max_iters=6")
    assert re.search("config.yaml (has changed|cannot be read).*keeps its own settings", capsys.readouterr().out)
    assert_same_run("whole", "first")


def test_a_recipe_for_another_run_is_not_followed_wherever_it_lies():
    shutil.copy("config.yaml", "first.yaml")
    train("out_dir=whole")
    train("first.yaml out_dir=first max_iters=3")
    edit("config.yaml", "learning_rate: 1e-2", "learning_rate: 0.5\n  init_from: auto\n  out_dir: next")
    train("out_dir=first max_iters=4")
    Path("moved").mkdir()
    edit("first.yaml", "learning_rate: 1e-2", "learning_rate: 0.5")
    shutil.move("first.yaml", "moved")
    train("moved/first.yaml init_from=resume out_dir=first max_iters=6")
    torch.testing.assert_close(weights("first"), weights("whole"), atol=0, rtol=0)


def stored(key, run="default"):
    return getattr(make_config(read_record(Path("runs", run))["settings"]), key)


@pytest.mark.parametrize("recipe", ["config.yaml", "mine.yaml"])
def test_an_edit_to_the_runs_recipe_applies_once_and_is_printed(recipe, capsys):
    Path(recipe).write_text(CONFIG)
    train(f"{recipe} max_iters=9 out_dir=whole")
    train(f"{recipe} max_iters=3")
    train("init_from=resume")
    assert "->" not in capsys.readouterr().out
    edit(recipe, "max_iters: 6", "max_iters: 9")
    train("init_from=resume")
    assert re.findall(".* -> .*", capsys.readouterr().out) == ["training.max_iters: 3 -> 9"]
    assert_same_run("whole", "default")
    train("init_from=resume max_iters=10")
    train("init_from=resume")
    assert stored("max_iters") == 10


def test_a_recipe_may_ask_for_the_resume_and_an_argument_beats_its_edit():
    train("learning_rate=0.02 max_tokens=1152")
    edit("config.yaml", "learning_rate: 1e-2", "learning_rate: 0.03\n  weight_decay: 0.1\n  init_from: resume")
    edit("config.yaml", "max_iters: 6", "max_iters: 5")
    train("weight_decay=0.2")
    assert [stored(key) for key in ("learning_rate", "weight_decay", "max_tokens")] == [0.03, 0.2, None]
    assert metrics()[-1]["iter"] == 5


@pytest.mark.parametrize(
    ("added", "key"),
    [
        ("", "warmup_iters"),
        ("optimizer: lion\n  beta1: 0.5", "beta1"),
        ("depth", "learning_rate"),
        ("depth", "max_iters"),
    ],
)
def test_a_key_that_is_removed_from_the_recipe_becomes_what_a_new_run_would_have(added, key, capsys):
    text = CONFIG.replace("n_layer: 2", "depth: 1\n  ngram_rows: 8") if added == "depth" else f"{CONFIG}  {added}\n"
    Path("config.yaml").write_text(text)
    train()
    before = stored(key)
    Path("config.yaml").write_text(re.sub(f"  {key}: .*\n", "", text))
    train("init_from=resume max_minutes=1e-9")
    train("out_dir=new max_minutes=1e-9")
    assert read_record(Path("runs/default"))["last_step"] == read_record(Path("runs/new"))["last_step"]
    assert before != stored(key) == stored(key, "new") and " -> " in capsys.readouterr().out


@pytest.mark.parametrize("change", [("n_layer: 2", "n_layer: 3"), ("  n_layer: 2\n", ""), ("byte", "char")])
def test_an_edit_that_the_weights_depend_on_is_refused(change):
    train("max_iters=3")
    before = contents("runs")
    edit("config.yaml", *change)
    with pytest.raises(UserError, match="cannot change from .* in a resume; undo that"):
        train("init_from=resume max_iters=4")
    assert contents("runs") == before


def test_a_copied_project_follows_its_own_recipe_and_leaves_the_original_alone(workspace, monkeypatch):
    Path("first").mkdir()
    write_workspace(Path("first"))
    monkeypatch.chdir("first")
    train()
    edit("config.yaml", "warmup_iters: 2", "warmup_iters: 1")
    for source, copy, budget in [("first", "second", 7), ("second", "third", 8)]:
        before = contents(workspace / source)
        monkeypatch.chdir(shutil.copytree(workspace / source, workspace / copy))
        Path("config.yaml").write_text(CONFIG.replace("max_iters: 6", f"max_iters: {budget}"))
        train("init_from=resume")
        assert (metrics()[-1]["iter"], stored("warmup_iters"), stored("train")) == (budget, 2, ["text.txt"])
        assert contents(workspace / source) == before


def test_the_shipped_recipe_does_not_stand_in_for_one_that_is_gone():
    train("max_iters=3")
    Path("config.yaml").unlink()
    train("init_from=resume max_iters=4")
    assert (metrics()[-1]["iter"], stored("learning_rate")) == (4, 0.01)


# ---- reading a run that trains on


def test_an_opened_checkpoint_outlasts_its_rotation():
    train("out_dir=live max_iters=3")
    expected, source = weights("live"), open_source("live", "runs")
    launch = read_launch(["init_from=live", "lora_rank=2", "max_iters=1"])
    launch.record["arguments"] = []
    shutil.rmtree("runs/live/checkpoints")
    with ExitStack() as on_exit:
        train_script.train(launch, on_exit)
    torch.testing.assert_close({name: read() for name, read in source.weights.items()}, expected, atol=0, rtol=0)
    torch.testing.assert_close(weights("default/base"), expected, atol=0, rtol=0)


def test_a_checkpoint_that_goes_while_it_is_checked_is_not_called_damaged(monkeypatch, capsys):
    train()
    read_bytes = Path.read_bytes

    def read_then_rotate(path):
        data = read_bytes(path)
        if path.parent.name == "step-00000006":
            path.parent.rename(path.parent.with_name("step-00000009"))
        return data

    monkeypatch.setattr(Path, "read_bytes", read_then_rotate)
    assert find_checkpoint(Path("runs/default")).folder.name == "step-00000009"
    assert "damaged" not in "".join(capsys.readouterr())


# ---- exports


def test_an_export_never_replaces_what_a_run_is_read_from():
    train("out_dir=first")
    call(export, "out_dir=first to=models/base")
    train("init_from=models/base lora_rank=2 max_iters=1")
    before = contents(".")
    for arguments in [
        "to=models/base",
        "to=models/base adapter=true",
        "to=models",
        "to=runs/default",
        "to=runs/default/checkpoints/step-00000009",
        "init_from=models/base to=models/base dtype=float16",
        "out_dir=first to=models/base",
    ]:
        with pytest.raises(UserError, match="choose another folder"):
            call(export, f"{arguments} overwrite=true")
    assert contents(".") == before
    call(export, "out_dir=first to=models/other")
    train(f"init_from=models/other lora_rank=2 max_iters=1 out_dir={Path.cwd()}/far/away")
    with pytest.raises(UserError, match="far/away needs the model"):
        call(export, "out_dir=first to=models/other overwrite=true")


@pytest.mark.parametrize("in_place", [False, True])
def test_an_export_replaces_an_earlier_one_whole_or_not_at_all(in_place, workspace, monkeypatch):
    train("out_dir=fast arch=fast ngram_rows=8 max_iters=1")
    train("max_iters=1")
    call(export, "to=fresh")
    call(export, "out_dir=fast to=out")
    Path("out/notes").mkdir()
    Path("out/notes/README.md").write_text("mine")
    monkeypatch.chdir("out" if in_place else ".")
    before, arguments = (
        contents(workspace / "out"),
        f"out_dir={workspace}/runs/default to={workspace}/out overwrite=true",
    )
    with monkeypatch.context() as patch, pytest.raises(UserError, match="cannot write.*No space"):
        patch.setattr(Path, "write_text", fail)
        call(export, arguments)
    assert contents(workspace / "out") == before
    call(export, arguments)
    assert contents(workspace / "out") == contents(workspace / "fresh") | {"notes/README.md": b"mine"}
    assert not [path for path in workspace.rglob(".out*")]


# ---- shared file systems


def test_every_file_has_the_usual_permissions(monkeypatch):
    monkeypatch.setenv("TRAINLET_CACHE", "cache")
    before = os.umask(0o002)
    try:
        train("save_weights=true")
        call(export, "to=exported")
    finally:
        os.umask(before)
    for path in (path for folder in ("runs", "exported", "cache") for path in Path(folder).rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o775 if path.is_dir() else 0o664), path


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_trains_and_still_keeps_others_out(number, monkeypatch):
    def no_flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setenv("TRAINLET_CACHE", "cache")
    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(reuse, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr("checkpoint.PATIENCE", 0.5)
    train("max_iters=3")
    with utils.locked(Path("runs/default/.lock")):
        lease = Path("runs/default/.lock.lease").read_bytes()
        with pytest.raises(UserError, match="another process"):
            train("init_from=resume")
    Path("runs/default/.lock.lease").write_bytes(lease)  # as a node that died leaves it
    train("init_from=resume max_iters=6")
    assert metrics()[-1]["iter"] == 6 and not Path("runs/default", reuse.REPLACED).exists()


def test_two_writers_with_one_process_id_do_not_share_a_scratch_file():
    with utils.replacing(Path("file")) as first, utils.replacing(Path("file")) as second:
        first.write_text("first")
        second.write_text("second")
    assert Path("file").read_text() == "first"
