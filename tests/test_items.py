"""Rows are the same however many workers convert them."""

import json
import multiprocessing
import os
from pathlib import Path

import psutil
import pytest
import torch

from data import examples
from data.converter import Converter
from objectives import make_task
from settings import read_launch
from utils import UserError

from helpers import CPU, OBJECTIVES, spawn, train, wait_for, write_rows

NOT_JSON, NO_ROW, IMAGES = "{", "7", '{"prompt": "Q", "completion": "A", "images": ["a.png"]}'


@pytest.fixture(params=[0, 3], ids=["alone", "workers"])
def workers(request, monkeypatch):
    use_workers(monkeypatch, request.param)


def use_workers(monkeypatch, count):
    """Forty rows then take several lots, of several chunks."""
    sizes = {"CHUNK": 3, "FEWEST": 2, "MOST": 8} if count else {"CHUNK": 999, "FEWEST": 999}
    for name, value in sizes.items():
        monkeypatch.setattr(examples, name, value)
    monkeypatch.setattr(examples, "usable_cores", lambda: count or 1)
    monkeypatch.setattr(torch.utils.data.DataLoader, "check_worker_number_rationality", lambda _: None)
    monkeypatch.setenv("TRAINLET_CACHE", f"cache-{count}")


def replace_lines(changes):
    lines = Path("rows.jsonl").read_text().splitlines()
    Path("rows.jsonl").write_text("\n".join(changes.get(number, line) for number, line in enumerate(lines, 1)))


def load(arguments="objective=sft"):
    return make_task(read_launch(["train=rows.jsonl", *arguments.split()]), CPU, "float32").data


def plain(items):
    return [([(one.ids.tolist(), one.weights.tolist()) for one in some], about) for some, about in items]


@pytest.mark.parametrize("job", ["objective=sft", "objective=reward shuffle=false", OBJECTIVES["grpo"]])
def test_one_and_several_workers_give_the_same_rows(job, monkeypatch, capsys):
    too_long = {"prompt": "Q" * 99, "chosen": "A", "rejected": "B"}
    more = {"prompt": "Q", "chosen": "A" * 99, "rejected": "B", "note": "x"}
    replace_lines({4: NO_ROW, 9: json.dumps(too_long), 11: NOT_JSON, 33: json.dumps(more)})
    train("out_dir=base max_iters=0")
    capsys.readouterr()
    seen = []
    for count in (0, 3):
        use_workers(monkeypatch, count)
        torch.manual_seed(0)
        data = load(f"{job} skip_bad_rows=true val_fraction=0.2")
        rows = plain(data.train[""]), plain(data.val[""])
        seen.append((rows, data.fingerprint, data.tokens_per_row, capsys.readouterr().out, torch.rand(1)))
    assert seen[0] == seen[1]
    assert sum(map(len, rows)) == 37


def test_only_large_tables_go_to_workers_and_no_daemon_starts_any(monkeypatch):
    def processes(cache):
        return {about["process"] for _, about in load(f"objective=sft cache_dir={cache}").train[""]}

    convert = Converter.conversation
    monkeypatch.setattr(Converter, "conversation", lambda *given: [(convert(*given)[0][0], {"process": os.getpid()})])
    assert processes("small") == {os.getpid()}
    use_workers(monkeypatch, 3)
    assert len(processes("large") - {os.getpid()}) >= 3
    assert not multiprocessing.active_children()
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert processes("daemon") == {os.getpid()}


@pytest.mark.parametrize(
    ("first", "second"), [(NO_ROW, NOT_JSON), (NOT_JSON, NO_ROW), (NO_ROW, IMAGES), (IMAGES, NOT_JSON)]
)
def test_the_first_error_is_the_one_reported(first, second, workers):
    replace_lines({28: first, 29: second})
    with pytest.raises(UserError, match=r"^rows.jsonl, line 28: "):
        load()


@pytest.mark.parametrize(("first", "later"), [(NO_ROW, NOT_JSON), (NOT_JSON, NO_ROW)])
def test_skipped_rows_are_counted_over_the_whole_table(first, later, workers, capsys):
    replace_lines({2: first} | dict.fromkeys(range(3, 22), later))
    load("objective=sft skip_bad_rows=true")
    assert "skipped 20 bad rows; the first is rows.jsonl, line 2: " in capsys.readouterr().out
    replace_lines({40: first})
    with pytest.raises(UserError, match="21 of 40 rows are bad.* The first is rows.jsonl, line 2: "):
        load("objective=sft skip_bad_rows=true")


def test_workers_do_not_outlive_a_killed_launch():
    write_rows("many.jsonl", [{"prompt": f"{number}", "completion": "word " * 150} for number in range(9000)])
    process = spawn("objective=sft train=many.jsonl block_size=1024 dry_run=true cache_dir=cache")
    wait_for(lambda: any(file.stat().st_size for file in Path("cache").glob(".*.examples.*.tmp")), process)
    workers = psutil.Process(process.pid).children()
    process.kill()
    try:
        process.communicate(timeout=60)  # they share its output
    finally:
        for worker in psutil.wait_procs(workers, 1)[1]:
            worker.kill()
