import errno
import json
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

import checkpoint
import sample
from optim import Strategy
from resume import find_checkpoint
from trainer_config import TrainingConfig
from utils import UserError

from chaos import chaos
from helpers import CPU, assert_same_run, call, finish, metrics, random_model, spawn, steps, train, wait_for, weights


def test_a_run_stopped_twice_across_an_epoch_equals_an_unbroken_one():
    train("dropout=0.2 max_iters=15 out_dir=whole")  # an epoch is 6 steps
    train("dropout=0.2 max_iters=3")
    train("init_from=resume max_iters=9")
    train("init_from=resume max_iters=15")
    assert_same_run("whole", "default")


def test_kills_a_full_disk_other_ranks_and_readers_lose_nothing():
    assert chaos(5, seed=1, two_ranks=True)["reads"]


def test_edits_and_overrides_apply_and_the_rest_is_remembered(capsys):
    shutil.copy("config.yaml", "mine.yaml")
    train("mine.yaml n_layer=1 learning_rate=0.02 weight_decay=0.3")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("max_iters: 6", "max_iters: 8"))
    train("mine.yaml init_from=resume weight_decay=0.1")
    shown = capsys.readouterr().out
    assert "training.max_iters: 6 -> 8" in shown and "training.weight_decay: 0.3 -> 0.1" in shown
    assert metrics()[-1]["iter"] == 8 and metrics()[-1]["lr"] == pytest.approx(0.02, rel=0.01)
    for change in ("n_layer=2", "tokenizer=char", "optimizer=lion"):
        with pytest.raises(UserError, match="cannot change"):
            train(f"init_from=resume {change}")


def test_a_fresh_start_overwrites_only_when_told_and_only_once_it_can_start():
    train()
    Path("runs/default/notes.txt").write_text("mine")
    for arguments, message in [
        ("", "already holds a run"),
        ("overwrite=true train=gone.txt", "no file matches"),
        (f"out_dir={Path.cwd()}", "not a run"),
    ]:
        with pytest.raises(UserError, match=message):
            train(arguments)
    assert steps() == [3, 6]
    train("overwrite=true max_iters=2")
    assert (steps(), metrics()[-1]["iter"], Path("runs/default/notes.txt").exists()) == ([2], 2, True)


def small_saver(settings, background):
    strategy = Strategy(random_model().requires_grad_(), TrainingConfig(**settings), CPU)
    return checkpoint.Saver(Path("runs/default"), strategy, [], background)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, [2, 5, 6]), ({"save_total_limit": 1}, [2, 6]), ({"always_save_checkpoint": True}, [2, 4, 5, 6])],
)
def test_rotation_keeps_the_best_and_other_peoples_files(settings, kept):
    run, state = Path("runs/default"), checkpoint.State()
    (run / "checkpoints/step-mine").mkdir(parents=True)
    saver = small_saver(settings, background=False)
    for state.step in range(1, 7):
        state.val_losses += [(state.step, state.step)] * (state.step % 2 == 0)
        state.evaluations = [step for step, _ in state.val_losses]
        saver.save(state)
    assert steps() == kept and (run / "checkpoints/step-mine").exists()


def test_a_background_save_does_not_wait_for_the_disk_and_holds_its_own_copy(monkeypatch):
    disk, save_file = threading.Event(), checkpoint.save_tensors
    monkeypatch.setattr(checkpoint, "save_tensors", lambda *args: disk.wait(60) and save_file(*args))
    saver = small_saver({}, background=True)
    weight = saver.strategy.model.norm.weight.data.fill_(1)
    saver.save(checkpoint.State(step=1))
    weight += 1
    assert steps() == []
    disk.set()
    saver.wait()
    assert find_checkpoint(Path("runs/default")).saved["norm.weight"]().eq(1).all()


@pytest.mark.parametrize("file", ["model-0.safetensors", "optim-0.safetensors", "manifest.json"])
@pytest.mark.parametrize("harm", ["cut", "flip", "remove"])
def test_a_damaged_checkpoint_is_noticed_and_the_one_before_is_used(file, harm, capsys):
    train("out_dir=whole")
    train()
    path = Path("runs/default/checkpoints/step-00000006", file)
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(content if harm == "flip" else content[:-9])
    train("init_from=resume")
    assert f"{path} is damaged" in capsys.readouterr().err
    assert_same_run("whole", "default")


def test_a_full_disk_leaves_the_last_checkpoint_and_no_debris(monkeypatch):
    def fill(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train("max_iters=3")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left.*resume"):
        patch.setattr(checkpoint, "save_tensors", fill)
        train("init_from=resume max_iters=6")
    assert [path.name for path in Path("runs/default/checkpoints").iterdir()] == ["step-00000003"]
    train("init_from=resume")
    train("out_dir=whole")
    assert_same_run("whole", "default")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_a_second_process_is_refused(number):
    process = spawn("max_iters=100000 eval_interval=100000")
    wait_for(lambda: Path("runs/default/metrics.jsonl").exists() and len(metrics()) > 2, process)
    if number == signal.SIGTERM:
        with pytest.raises(UserError, match="another process"):
            train("init_from=auto")
    process.send_signal(number)
    assert "init_from=resume out_dir=default" in finish(process, 128 + number)
    assert steps() == [metrics()[-1]["iter"]]


def test_a_signal_saves_even_when_nobody_reads_the_output():
    process = spawn(
        "max_iters=100000 eval_interval=100000",
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the suite may run under nohup
    )
    wait_for(lambda: Path("runs/default/metrics.jsonl").exists() and len(metrics()) > 2, process)
    process.stdout.close()  # as when Ctrl-C also ends `tee`
    process.send_signal(signal.SIGHUP)
    assert process.wait(100) == 129 and steps() == [metrics()[-1]["iter"]]


def test_a_token_budget_holds_when_the_batch_size_changes():
    train("max_tokens=768")
    train("init_from=resume batch_size=1")
    train("init_from=resume max_tokens=1536 batch_size=6")
    assert metrics(name="tokens") == [0, 384, 768, 1536]


def test_the_runs_own_config_is_checked_and_a_recipe_that_moved_on_is_left_out(capsys):
    train("max_iters=3")
    own = Path("runs/default/config.yaml")
    written = own.read_text()
    own.write_text(written.replace("optimizer: adamw", "optimizer: lion"))
    with pytest.raises(UserError, match="optimizer cannot change"):
        train("init_from=resume")
    own.write_text(written.replace("max_iters: 3", "max_iters: 4"))
    Path("config.yaml").write_text(Path("config.yaml").read_text() + "  out_dir: next\n  weight_decay: 0.5\n")
    train("init_from=resume out_dir=default")
    assert "weight_decay: 0.0" in own.read_text() and "max_iters: 3 -> 4" in capsys.readouterr().out


def test_the_best_is_counted_anew_on_other_validation_data():
    train("save_total_limit=1")
    Path("other.txt").write_text("XYZ" * 99)
    train("init_from=resume val=other.txt max_iters=15")
    best = min((row["val/loss"], row["iter"]) for row in metrics()[7:] if "val/loss" in row)[1]
    assert steps() == sorted({6, best, 15})


def test_overwrite_is_refused_where_a_restart_would_repeat_it(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="use init_from=auto"):
        train("overwrite=true")


def test_a_second_ctrl_c_leaves_at_once():
    Path("r.py").write_text("import time\ndef f(completion):\n    open('stuck', 'w')\n    time.sleep(300)\n")
    train("out_dir=base max_iters=1")
    process = spawn("init_from=base objective=grpo train=rows.jsonl group_size=3 max_new_tokens=2 reward_fn=r.py:f")
    wait_for(Path("stuck").exists, process)
    process.send_signal(signal.SIGINT)
    assert any("second Ctrl-C" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    finish(process, 130)


@pytest.mark.parametrize("start", ["init_from=resume", "fork=default out_dir=child"])
def test_other_shards_are_refused_by_name_until_they_are_accepted(start):
    Path("shards").mkdir()
    for name in "abc":
        Path(f"shards/{name}.txt").write_text(name * 900)
    train("train=shards max_iters=1")
    Path("shards/a.txt").rename("shards/a2.txt")  # the same text, in the same order
    train("init_from=resume max_iters=2")
    Path("shards/b.txt").unlink()
    Path("shards/c.txt").write_text("C" * 900)
    for _ in range(2):
        with pytest.raises(UserError, match=r"b\.txt is missing, shards/c\.txt is changed; .* accept_new_data=true"):
            train(f"{start} max_iters=3")
    train(f"{start} max_iters=3 accept_new_data=true")
    again = f"init_from=resume out_dir={'child' if 'fork' in start else 'default'}"
    train(f"{again} max_iters=4")
    Path("shards/d.txt").write_text("d" * 900)
    with pytest.raises(UserError, match=r"d\.txt is new"):
        train(f"{again} max_iters=5")


@pytest.mark.parametrize("job", ["", "tokenizer=bpe", "objective=sft train=rows.jsonl"])
def test_one_changed_word_is_refused(job):
    file = Path("rows.jsonl" if "sft" in job else "text.txt")
    file.write_text(file.read_text() * 5)
    train(f"{job} max_iters=1")
    text = file.read_text()
    file.write_text(text[:2000] + text[2000:].replace("cat", "mat", 1))
    with pytest.raises(UserError, match=f"not what this run has used: {file}"):
        train("init_from=resume max_iters=2")


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_checkpoint_whose_rename_is_refused_is_kept(refusals, monkeypatch):
    left, replace = iter(range(refusals)), Path.replace

    def refuse(path, to):
        if Path(to).name == "step-00000003" and next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, to)

    train("out_dir=whole")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        patch.setattr("reuse.RENAME_PAUSES", [0] * 5)
        with pytest.raises(UserError, match="it is whole") if refusals > 5 else nullcontext():
            train()
    train("init_from=resume keep_steps=1")
    assert steps() == [3, 6]  # so the first steps were not made again
    assert_same_run("whole", "default")


def test_a_moved_run_resumes_and_samples_without_its_data(workspace, monkeypatch, capsys):
    train("tokenizer=char out_dir=whole")
    train("tokenizer=char max_iters=3")
    shutil.move("runs/default", "elsewhere")
    Path("other").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("other")
        train(f"init_from=resume out_dir={workspace}/elsewhere max_iters=6")
    torch.testing.assert_close(weights("whole"), weights("elsewhere"), atol=0, rtol=0)
    Path("text.txt").unlink()
    monkeypatch.setenv("TRAINLET_CACHE", "empty")
    call(sample, "out_dir=elsewhere prompt=cat")
    assert capsys.readouterr().out.rpartition("max_iters=12\n")[2].startswith("cat")


def test_a_newer_format_is_refused():
    train("max_iters=1")
    record = Path("runs/default/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="upgrade trainlet"):
        train("init_from=resume")


def test_wandb_keeps_its_run_id_and_its_failure_stops_nothing(monkeypatch, capsys):
    calls = []
    run = SimpleNamespace(
        define_metric=lambda *_, step_metric: calls.append(step_metric),
        log=lambda row: 1 / (5 - row["iter"]),
        finish=list,
    )
    fake = SimpleNamespace(
        login=lambda **_: True,
        Settings=dict,
        init=lambda **options: calls.append((options["id"], options["resume"])) or run,
    )
    monkeypatch.setitem(sys.modules, "wandb", fake)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    train("wandb_log=true max_iters=3")
    train("init_from=resume max_iters=6")
    assert calls[:2] == calls[2:] and calls[1] == "iter" and calls[0][1] == "allow"
    assert capsys.readouterr().err.count("wandb failed") == 1 and steps()[-1] == 6


def wandb_run(file):
    """After its header, the file has records, each after a checksum, a length and a type."""
    data = file.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7:end]), data[end:]
        if record.HasField("run"):
            return record.run


def test_wandb_without_a_login_logs_offline_to_be_resumed_and_gets_no_secret(monkeypatch, workspace):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(workspace))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")  # as an account may have it
    for command in ("init", "add r.py", "commit -m r", "remote add origin https://SECRET@127.0.0.1:9/r"):
        subprocess.run(f"git -c user.name=a -c user.email=a@b {command}".split(), check=True, capture_output=True)
    Path("r.py").write_text("KEY = 'SECRET'\n")
    Path("config.yaml").rename("SECRET.yaml")  # which is on the command line, and in no setting
    assert "not logged in: logging offline" in finish(spawn("SECRET.yaml wandb_log=true"))
    files = [file for file in Path("runs/default/wandb").rglob("*") if file.is_file()]
    assert not [file for file in files if b"SECRET" in file.read_bytes()]
    (log,) = Path("runs/default/wandb").glob("offline-run-*/*.wandb")
    assert wandb_run(log).resume
