"""A corpus is its files: each is fetched, hashed and tokenized once, and only if the run needs it."""

import hashlib
import http.server
import io
import json
import random
import re
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow.parquet
import pytest
import torch
from test_data import BYTES, dataset, read

from data import estimate, files, tokens
from data.sources import data_sources
from engine.build import load_model
from engine.source import open_source
from settings import make_config
from tools import prepare
from utils import UserError, digest

from helpers import CPU, ROOT, assert_same_run, call, metrics, train, words, write_rows
from ranks import on_ranks


def write_shards(count, documents=3):
    rng = random.Random(0)
    Path("set").mkdir(exist_ok=True)
    texts = [[words(rng, 20) for _ in range(documents)] for _ in range(count)]
    for number, some in enumerate(texts):
        write_rows(f"set/{number:02d}.jsonl", [{"text": text} for text in some])
    return texts


def joined(texts):
    return [id for text in sum(texts, []) for id in [*text.encode(), 256]][:-1]


@pytest.fixture
def work(monkeypatch):
    """The names of the files that are hashed, and of those that are tokenized."""
    done = {"write_hash": [], "tokenize": []}
    for module, name in ((files, "write_hash"), (tokens, "tokenize")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, n=name, f=real: (done[n].append(given[-2].name), f(*given)))
    return done


def test_a_new_shard_costs_one_shard_and_a_touched_one_its_hash(work):
    texts = write_shards(6)
    Path("set/03.jsonl").rename("later.jsonl")
    Path("set/empty.jsonl").touch()
    read("set")
    for names in work.values():
        names.clear()
    Path("later.jsonl").rename("set/03.jsonl")
    Path("set/05.jsonl").touch()
    assert read("set") == joined(texts)
    assert (sorted(work["write_hash"]), work["tokenize"]) == (["03.jsonl", "05.jsonl"], ["03.jsonl"])


def test_a_failure_loses_only_its_own_shard(work):
    texts = write_shards(6)
    Path("set/05.jsonl").write_text("{")
    with pytest.raises(UserError, match="05.jsonl, line 1"):
        read("set")
    write_shards(6)
    work["tokenize"].clear()
    assert read("set") == joined(texts) and work["tokenize"] == ["05.jsonl"]


def test_many_files_have_the_origin_that_stored_runs_know():
    write_shards(2)
    hashes = [(".jsonl", hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(Path("set").iterdir())]
    origin = digest(1, digest(hashes), BYTES.fingerprint, ["utf-8", "text", False])
    assert dataset(train="set", separator="").sources[""].origins == [origin]


def test_ranks_share_the_work_and_do_none_twice():
    write_shards(24)
    Path("slow.py").write_text(
        "import os, time, torch\nfrom data import tokens\n"
        "def slow(*given, tokenize=tokens.tokenize):\n"
        "    time.sleep(0.2)\n"
        "    print(f'{given[-2].name} on {os.environ[\"RANK\"]};')\n"
        "    tokenize(*given)\n"
        "tokens.tokenize = slow\n"
    )
    done = re.findall(r"(\d+)\.jsonl on (\d);", on_ranks(2, ["train=set cache_dir=cold max_iters=1"], first="slow.py"))
    assert sorted(int(number) for number, _ in done) == list(range(24)) and {rank for _, rank in done} == {"0", "1"}


def test_prepared_shards_train_as_their_text_does(capsys):
    texts = write_shards(12)
    call(prepare, "train=set val_fraction=0")
    assert read(capsys.readouterr().out.split()[-1]) == joined(texts)


def test_max_files_counts_training_files_and_leaves_later_urls_alone():
    texts = write_shards(4)
    assert read("set", max_files=2) == joined(texts[:2])
    for name in ("test-0", "train-0", "train-1", "valid-0"):
        Path(f"{name}.txt").write_text(name)
    config = make_config({"data.train": ["*-?.txt", "http://127.0.0.1:1/never.txt"], "data.max_files": 1})
    source = data_sources(config)[""]
    assert (source.train, source.val) == ([Path("train-0.txt")], [Path("valid-0.txt")])


@pytest.mark.parametrize("name", ["set", "all.jsonl", "all.parquet"])
def test_a_dry_run_estimates_from_a_sample(name, work, capsys, monkeypatch):
    monkeypatch.setattr(estimate, "SAMPLE", 200_000)
    texts = write_shards(30, documents=500)
    rows = [{"text": text} for text in sum(texts, [])]
    write_rows("all.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "all.parquet")
    train(f"train={name} dry_run=true cache_dir=cold tokenizer=char")
    said = capsys.readouterr().out
    found = int(re.search(r"sample: ([\d,]+) tokens", said)[1].replace(",", ""))
    assert found == pytest.approx(len(joined(texts)), rel=0.05)
    assert [name[:7] for name in work["tokenize"]] == ["sample-"] and "GB of cache" in said and "memory per" in said


# ---- the Hub


@pytest.fixture
def hub(monkeypatch):
    """Enough of its API for its own client. `commits` holds each one's files, and the last is `main`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            commit = next((sha for sha in server.commits if sha in path), list(server.commits)[-1])
            held = server.commits[commit]
            if "/resolve/" in path:
                name = path.split("/", 6)[6]
                body = held[name]
                server.fetched += [name] * (self.command == "GET")
            elif "/tree/" in path:
                body = json.dumps([{"type": "file", "path": name, "oid": commit, "size": 1} for name in held]).encode()
            else:
                body = json.dumps({"id": "o/n", "sha": commit, "siblings": [{"rfilename": n} for n in held]}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    dataset(tokenizer="gpt2", train="text.txt")  # its vocabulary comes from the real Hub
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.fetched = {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": "hub",
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def llmc_shard(ids):
    return np.array([20240520, 1, len(ids)] + [0] * 253, np.int32).tobytes() + ids.astype("<u2").tobytes()


def test_the_fineweb_recipe_fetches_what_its_budget_needs_and_scores_the_first_tokens(hub, capsys):
    rng = np.random.default_rng(0)
    val, names = rng.integers(99, size=999), [f"fineweb_train_{number:06d}.bin" for number in range(1, 104)]
    shards = {name: llmc_shard(rng.integers(99, size=100)) for name in names}
    hub.commits["a" * 40] = {
        ".gitattributes": b"",
        "README.md": b"",
        "fineweb_val_000000.bin": llmc_shard(val),
    } | shards
    small = "depth=1 block_size=16 batch_size=4 gradient_accumulation_steps=1 max_tokens=256 val_tokens=64"
    launch = f"{ROOT}/configs/fineweb.yaml {small} device=cpu dtype=float32 plot=false sample_tokens=0"
    train(f"{launch} dry_run=true")
    assert sorted(hub.fetched) == [names[0], "fineweb_val_000000.bin"]
    assert "300 tokens in 3 files" in capsys.readouterr().out
    train(launch)
    assert sorted(hub.fetched) == [*names[:3], "fineweb_val_000000.bin"]
    assert re.search(r"step 4: val/loss \d.*val/target 3.28", capsys.readouterr().out)
    ids, model = torch.tensor(val[:65]), load_model(open_source("runs/fineweb"), CPU, "float32")
    loss = torch.nn.functional.cross_entropy(model(ids[:-1].view(4, 16))[0].flatten(0, 1), ids[1:])
    assert metrics("fineweb", "val/loss")[-1] == pytest.approx(loss.item(), rel=1e-5)
    train(f"{ROOT}/configs/fineweb.yaml init_from=resume target_loss=3")
    assert len(hub.fetched) == 4
    train(f"{ROOT}/configs/fineweb.yaml init_from=resume max_tokens=450 max_files=auto accept_new_data=true")
    assert hub.fetched[4:] in (names[3:5], names[4:2:-1])


def parquet_of(text):
    pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), file := io.BytesIO())
    return file.getvalue()


def test_the_node_recipe_takes_the_first_shards_and_a_dry_run_one(hub, capsys):
    hub.commits["a" * 40] = {f"shard_{n:05d}.parquet": parquet_of("cat " * 50) for n in range(0, 6543, 10)}
    train(f"{ROOT}/configs/node.yaml depth=1 strategy=ddp tokenizer=byte block_size=8 dry_run=true device=cpu")
    assert hub.fetched == ["shard_00000.parquet"] and "4,000 tokens in 20 files" in capsys.readouterr().out


def test_a_resume_keeps_to_its_commit_also_without_a_network(hub, monkeypatch):
    rng, launch = random.Random(0), "train=hf://datasets/o/n max_files=2"
    names = ["README.md", *(f"data/{name}.parquet" for name in ("test-0", "train-0", "train-1", "train-2"))]
    hub.commits["a" * 40] = {name: parquet_of(words(rng, 300)) for name in names} | {"README.md": b"about it"}
    train(f"{launch} out_dir=whole")
    train(f"{launch} max_iters=3")
    assert "data/train-1.parquet" in hub.fetched and "data/train-2.parquet" not in hub.fetched
    hub.commits["b" * 40] = {name: parquet_of(words(rng, 300)) for name in names[1:]}
    train(f"{launch} out_dir=new")
    assert metrics("new", "train/loss") != metrics("whole", "train/loss")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    train(f"{launch} out_dir=offline")
    assert_same_run("new", "offline")
