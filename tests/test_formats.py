"""However a corpus lies on disk, it gives the same tokens, or a message that says what it is."""

import bz2
import csv
import gzip
import hashlib
import http.server
import json
import lzma
import pickle
import random
import shutil
import threading
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import numpy as np
import pandas
import pytest
import torch
from test_data import DOCUMENTS, EXPECTED, dataset, read

from data.files import cache_folder
from data.tokenizer import Tokenizer, load_tokenizer
from utils import UserError

from helpers import ROOT, assert_same_run, metrics, train, write_rows

FRAME = pandas.DataFrame({"id": [1, 2, 3], "text": DOCUMENTS})
SAVERS = {
    "a.csv": FRAME.to_csv,
    "a.csv.gz": FRAME.to_csv,
    "a.csv.bz2": FRAME.to_csv,
    "a.csv.xz": FRAME.to_csv,
    "a.csv.zip": FRAME.to_csv,
    "a.csv.tar.gz": FRAME.to_csv,
    "excel.CSV": lambda to: FRAME.to_csv(to, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "upper.csv": lambda to: FRAME.rename(columns=str.upper).to_csv(to),
    "commas.tsv": FRAME.to_csv,
    "alone.csv": lambda to: FRAME.text.to_csv(to, index=False),
    "a.tsv": lambda to: FRAME.to_csv(to, sep="\t"),
    "a.jl": lambda to: FRAME.to_json(to, orient="records", lines=True),
    **{
        f"{o}.json": lambda to, o=o: FRAME.to_json(to, orient=o)
        for o in ("columns", "records", "index", "split", "table")
    },
    "named.json": FRAME.set_axis(list("abc")).to_json,
    "series-split.json": lambda to: FRAME.text.to_json(to, orient="split"),
    "series.json": FRAME.text.to_json,
    "lists.json": lambda to: Path(to).write_text(json.dumps(FRAME.to_dict("list")) + "\n"),
    "a.parquet": FRAME.to_parquet,
    "parquet-without-a-suffix": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
    "a.npy": lambda to: np.save(to, DOCUMENTS),
    "a.npz": lambda to: np.savez_compressed(to, DOCUMENTS),
    "saved": lambda to: datasets.Dataset.from_pandas(FRAME).save_to_disk(to, num_shards=2),
    "datasets.json": lambda to: datasets.Dataset.from_pandas(FRAME).to_json(to),
    "not-packed.jsonl.gz": lambda to: write_rows(to, FRAME.to_dict("records")),
}


@pytest.mark.parametrize("name", SAVERS)
def test_what_pandas_numpy_and_datasets_save(name):
    SAVERS[name](name)
    assert read(name) == EXPECTED


def test_a_saved_dataset_gives_each_row_once_and_keeps_its_splits_apart(capsys):
    parts = {name: datasets.Dataset.from_dict({"text": [name[:2] * 20]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(parts).save_to_disk("set")
    datasets.load_from_disk("set")["train"].map(lambda row: {"text": row["text"].upper()})
    assert list(Path("set/train").glob("cache-*.arrow"))
    assert read("set/*") == read("set/train/*") == read(shutil.make_archive("set", "zip", "set")) == list(b"tr" * 20)
    with pytest.raises(UserError, match="set has several splits"):
        read("text.txt", val="set")
    data = dataset(train="set")
    assert bytes(data.train[""].ids[:99].tolist()) == b"tr" * 20
    assert bytes(data.val[""].ids[:99].tolist()) == b"va" * 20
    assert "leaving out other splits: set/test" in capsys.readouterr().out


def test_any_cell_survives_any_csv_dialect():
    rng = random.Random(0)
    for trial in range(60):
        texts = ["x" + "".join(rng.choices('ab ,;|"\t\né', k=rng.randrange(12))) for _ in range(4)]
        separator, columns = rng.choice(",;\t|"), rng.sample(["text", "id", "a, b"], 3)
        with open(f"{trial}.csv", "w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
            file.write(f"sep={separator}\n" * (trial % 5 == 0))
            quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
            writer = csv.DictWriter(file, columns, delimiter=separator, quoting=quoting)
            writer.writeheader()
            writer.writerows([{"text": text, "id": 1} for text in texts] + [{}] * (trial % 2))
        assert read(f"{trial}.csv") == [id for text in texts for id in [*text.encode(), 256]][:-1], trial


def test_the_format_key_decides_where_the_name_does_not(capsys):
    Path("a.txt").write_bytes(b'ab\r\n\r\n"c\r\n')
    assert read("a.txt", format="lines") == [97, 98, 256, 34, 99] and read("a.txt") == list(b'ab\n\n"c\n')
    Path("typed.csv").write_text('id, text\n1, "a, b"\n')
    assert read("typed.csv") == list(b"a, b")
    Path("a.tsv").write_text('id\ttext\n1\t"a" b\n')
    assert read("a.tsv", format="plain_tsv") == list(b'"a" b')
    assert read("a.tsv", format="text") == list(Path("a.tsv").read_bytes())
    write_rows("rows.txt", [{"text": "a" * 99, "url": "u"}])
    dataset(train="rows.txt")
    assert "looks like JSON" in capsys.readouterr().out
    FRAME.to_csv("table.gz")
    dataset(train=["text.txt", "table.gz"])
    assert "table.gz: it is read as plain text, but starts as a table" in capsys.readouterr().out
    dataset(train="rows.txt", format="jsonl")
    assert "training on the field text, and not on url" in capsys.readouterr().out


def office(to, part):
    with zipfile.ZipFile(to, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name in ("[Content_Types].xml", part):
            zipped.writestr(name, "<a/>")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n" * 9, "is a PDF; convert it"),
        ("a.txt.gz", gzip.compress(b"%PDF-1.7\n\0"), "is a PDF"),
        ("a.docx", lambda to: office(to, "word/document.xml"), "is a Word document"),
        ("a.xlsx", lambda to: office(to, "xl/workbook.xml"), "Excel.*save it as CSV"),
        ("a.pkl", pickle.dumps(DOCUMENTS), "pickle, which is never unpickled"),
        ("a.bin", lambda to: torch.save(torch.arange(99), to), "torch.save"),
        ("a.bin.gz", gzip.compress(bytes(999)), "compressed.*unpack it"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.npy", lambda to: np.save(to, np.ones(99)), "NumPy array of float64"),
        ("a.npy", lambda to: np.save(to, np.array(DOCUMENTS, object)), "pickled objects"),
        ("a.npy", lambda to: np.save(to, -np.ones(99, int)), "holds id"),
        ("a.arrow", b"ARROW1\0\0" + bytes(99), "no sound Arrow file"),
        ("a.txt.xz", lzma.compress(b"abc" * 99)[:-9], "damaged or cut short"),
        ("a.txt.bz2", bz2.compress(b"abc" * 99)[:20] + bytes(50), "damaged or cut short"),
        ("a.zip", b"PK\3\4" + bytes(99), "cannot be unpacked"),
        ("a.csv", b"id,text\n1,a,b\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: its quotes do not pair up"),
        ("a.csv", b"id,text\n1,some\0 words\n", "line 2: .*has a NUL byte"),
        ("a.npz", lambda to: np.savez(to, ids=[1], mask=[1]), "holds the arrays ids, mask"),
        ("a.bin", np.arange(99, dtype="<u4").tobytes()[:-2], "cut short"),
        ("a.json", b'{"data": [{"text": "a"}], "more": [{"text": "b"}]}', "no field text, only data, more"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"\n', "line 2: a quote here may open one long cell"),
        ("a.csv", b"text,text\na,b\n", "two columns named text"),
        ("a.csv", b"id,body\n1,a\n", "no field text, only id, body"),
        ("a.tsv", b'id\ttext\n1\t"a" b\n', "format=plain_tsv"),
    ],
    ids=range(25),
)
def test_what_is_no_corpus_is_named_for_what_it_is(name, content, message):
    content(name) if callable(content) else Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        dataset(train=name)


def alphabet(size):
    return Tokenizer({"kind": "char", "alphabet": "".join(map(chr, range(0x10000, 0x10000 + size - 1)))})


def test_bare_ids_are_read_at_their_own_width():
    rng = np.random.default_rng(0)
    for size in (5, 66, 257, 50257, 65536, 128256, 262144):
        tokenizer = alphabet(size)
        for dtype in ["uint32", "int32", "int64"] + ["uint16"] * (size <= 65536):
            for ids in (rng.integers(size, size=3001), rng.zipf(1.2, 20000) % size, np.arange(600) % size):
                ids.astype(dtype).tofile("ids.bin")
                np.save("ids.npy", ids.astype(dtype)[None])
                assert read("ids.bin", tokenizer) == read("ids.npy", tokenizer) == ids.tolist(), (size, dtype)


def test_a_bin_file_that_could_be_read_two_ways_needs_the_key():
    text, large = Path("text.txt").read_bytes(), alphabet(50257)
    Path("text.bin").write_bytes(text)
    Path("wiki.train.tokens").write_bytes(text)
    assert read("text.bin") == read("wiki.train.tokens") == list(text)
    for ids, dtype in (([1, 0, 2, 0], "uint16"), ([1, 2], "uint32"), ([byte % 32 for byte in text[:2000]], "uint8")):
        np.array(ids, dtype).tofile("ids.bin")
        with pytest.raises(UserError, match="set data.token_dtype"):
            read("ids.bin", large)
        assert read("ids.bin", large, token_dtype=dtype) == ids
    np.arange(60_000, 70_000, dtype=np.uint32).tofile("ids.bin")
    with pytest.raises(UserError, match="read as uint32, holds id 69999, but the tokenizer has 50257"):
        read("ids.bin", large)


def test_everything_under_a_folder_is_read_or_named(capsys):
    for name, text in zip(("corpus/a.txt", "corpus/b/c/d.txt", "elsewhere/e.txt"), DOCUMENTS, strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")
    Path("corpus/link").symlink_to("../elsewhere")
    Path("corpus/.hidden.txt").write_text("x")
    shutil.make_archive("corpus/b/again", "zip", "elsewhere")
    assert read("corpus") == read("corpus/*") == read("corpus/**/*.txt") == EXPECTED
    shown = capsys.readouterr().err
    assert ".hidden.txt" in shown and "again.zip" in shown
    Path("corpus/b/loop").symlink_to("..")
    assert read("corpus") == EXPECTED


def test_a_million_spaces():
    text, tokenizer = f"one{' ' * 10**6}two\n" + "\n" * 10**6 + "three", load_tokenizer("gpt2", cache_folder(None))
    write_rows("a.jsonl", [{"text": text}])
    assert tokenizer.decode(read("a.jsonl", tokenizer)) == text


def test_a_stored_run_goes_on_reading_its_csv_as_text():
    shutil.copytree(ROOT / "tests/stored/format-1/run", "runs/old")
    Path("tables").mkdir()
    Path("tables/a.csv").write_text("the cat sat\n" * 99)
    record = json.loads(Path("runs/old/run.json").read_text())
    record["settings"]["data.train"] = ["tables"]
    Path("runs/old/run.json").write_text(json.dumps(record))
    Path("runs/old/config.yaml").unlink()
    train("init_from=resume out_dir=old max_iters=5 accept_new_data=true")
    assert metrics("old")[-1]["iter"] == 5


def test_conversations_in_a_csv_train_as_their_json_does(capsys):
    rows = [
        {"messages": [{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": f'"{i}",\nyes'}], "id": i}
        for i in range(20)
    ]
    write_rows("chat.jsonl", rows)
    frame = pandas.DataFrame(rows)
    frame.assign(messages=frame.messages.map(json.dumps)).to_csv("chat.csv", index=False)
    train("objective=sft train=chat.jsonl out_dir=json")
    train("objective=sft train=chat.csv out_dir=csv")
    assert_same_run("json", "csv")
    assert "not reading the fields id" in capsys.readouterr().out
    frame.to_csv("repr.csv")
    with pytest.raises(UserError, match="line 2: messages is text that is not JSON"):
        train("objective=sft train=repr.csv")


class Hub(http.server.BaseHTTPRequestHandler):
    """Enough of the Hub's API for its own client. A file's text is the first letter of its revision, and its name's."""

    files = ["data/a.jsonl", "data/more/b.jsonl", "data/c.txt", "other/d.jsonl"]
    revisions = {hashlib.sha1(name.encode()).hexdigest(): name for name in ("main", "v2", "refs/convert/parquet")}

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        if "gated" in path:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", "Access to it is restricted.")
            self.send_header("X-Request-Id", "Root=1-" + "0123456789abcdef" * 5)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        commit = next((sha for sha, name in self.revisions.items() if sha in path or f"/{name}" in path), None)
        entries = [{"type": "file", "path": name, "oid": name[-7] * 40, "size": 15} for name in self.files]
        if "/resolve/" in path:
            body = json.dumps({"text": self.revisions[commit][0] + Path(path).name[0]}) + "\n"
        elif "/tree/" in path:
            body = json.dumps(entries)
        else:
            body = json.dumps({"id": "o/n", "sha": commit, "siblings": [{"rfilename": name} for name in self.files]})
        self.send_response(200 if commit else 404)
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    do_GET = do_HEAD = answer


def test_hub_paths_take_patterns_and_revisions(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
        for path, expected in [
            ("/data/*.jsonl", "ma"),
            ("/data/**/*.jsonl", "ma mb"),
            ("@v2/**/[bd].jsonl", "vb vd"),
            ("@refs/convert/parquet/other", "rd"),
            ("@refs%2Fconvert%2Fparquet/data/a.jsonl", "ra"),
        ]:
            assert bytes(32 if id == 256 else id for id in read(f"hf://datasets/o/n{path}")).decode() == expected
        with pytest.raises(UserError, match="cannot fetch hf://datasets/o/n@gone"):
            read("hf://datasets/o/n@gone")
        for arguments in ("init_from=o/gated", "train=hf://datasets/o/gated"):
            with pytest.raises(UserError, match="gated repo.*Access to it is restricted"):
                train(arguments)
        server.shutdown()
