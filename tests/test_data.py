import gzip
import http.server
import json
import pickle
import random
import shutil
import threading
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

from data import load_text, readers, tokens, urls, vocabulary
from data.chars import Chars
from data.files import cache_folder
from data.formats import ZSTD
from data.order import shuffled
from data.sources import data_sources
from data.text import load_files
from data.tokenizer import Tokenizer, load_tokenizer
from objectives import make_task
from settings import make_config, read_launch
from tools import prepare, sweep
from utils import UserError, require

from helpers import CONFIG, CPU, assert_same_run, call, metrics, train, words, write_rows

BYTES = Tokenizer({"kind": "byte"})
DOCUMENTS = ["First one.\nTwo lines.", "второй, 第三 \u2028 🙂", 'a "quoted" ] <|endoftext|> {x}']
EXPECTED = [id for text in DOCUMENTS for id in [*text.encode(), 256]][:-1]


def read(name, tokenizer=BYTES, **settings):
    config = make_config(
        {"data.train": name, "outputs.cache_dir": "cache"} | {f"data.{k}": v for k, v in settings.items()}
    )
    source = data_sources(config)[""]
    stream = tokens.open_stream(source.train, source, tokenizer)
    return stream[:].tolist()


def dataset(block_size=8, **settings):
    config = make_config(
        {"training.block_size": block_size, "data.tokenizer": "byte"} | {f"data.{k}": v for k, v in settings.items()}
    )
    return load_text(config, None)[1]


def test_every_format_gives_the_same_tokens_however_it_is_saved(monkeypatch):
    rng, rows = random.Random(0), [{"id": 1, "body": text} for text in DOCUMENTS]
    for trial in range(60):
        monkeypatch.setattr(readers, "PIECE", rng.choice([4, 9, 1000]))
        dump = partial(json.dumps, ensure_ascii=rng.random() < 0.5)
        suffix, text = rng.choice([
            (".jsonl", "\n".join(map(dump, rows)) + rng.choice(["", "\n", "\n\n"])),
            (".json", dump(rows, indent=rng.choice([None, 1]))),
            (".json", "\n".join(map(dump, rows))),
        ])  # fmt: skip
        encoding, (ending, squeeze) = (
            rng.choice(["utf-8", "utf-8-sig", "utf-16"]),
            rng.choice([("", bytes), (".gz", gzip.compress), (".zst", require(ZSTD).compress)]),
        )
        Path(f"{trial}{suffix}{ending}").write_bytes(
            squeeze(text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding))
        )
        assert read(f"{trial}{suffix}{ending}", text_field="body", encoding=encoding.removesuffix("-sig")) == EXPECTED
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert read("rows.parquet", text_field="body") == EXPECTED
    Path("folder/.git").mkdir(parents=True)
    for index, text in enumerate([*DOCUMENTS, ""]):
        Path(f"folder/{index}.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("folder/.git/x").write_bytes(b"\0")
    assert read("folder") == read("folder/*.txt") == EXPECTED


def outcome(load, config, capsys):
    """The tokenizer's class; and all that a run can tell of its data, or else why it is refused."""
    try:
        tokenizer, data = load(config, None)
    except UserError as error:
        return None, [str(error), capsys.readouterr()]
    rows = [data.row(number).tolist() for number in range(2 * len(data.train[""]))]
    val = [[part.get(index, 0).tolist() for index in range(len(part))] for part in data.val.values()]
    words = tokenizer.spec, tokenizer.fingerprint, tokenizer.size, tokenizer.end_id, tokenizer.byte_lengths.tolist()
    marks = data.fingerprint, data.val_fingerprint, data.rows_per_epoch, data.tokens_per_row
    return type(tokenizer), [words, marks, rows, val, tokenizer.decode(rows[0]), capsys.readouterr()]


def test_a_text_in_memory_trains_as_it_does_from_a_token_file(capsys):
    parts = ["a", "cat ", "\r\n", *"\n\r\té中🙂\u2028\x85\x1a\ufeff"]
    starts = ["a\n<|endoftext|>\n", "\ufeff", "\ufeff\ufeff", "\r", "\ufffd", "{", "[", '"', "text", "id,", ";", "\0"]
    rng, kinds = random.Random(0), Counter()
    for trial in range(150):
        start = rng.choices(starts, k=rng.choice([0, 0, 1, 3]))
        text = "".join(start + rng.choices(parts, k=rng.choice([0, 1, 2, 5, 20, 60, 200])))
        Path(f"{trial}.txt").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
        config = make_config({
            "data.train": f"{trial}.txt",
            "data.tokenizer": rng.choice(["char", "byte"]),
            "data.val_fraction": rng.choice([0, 0.1, 0.5]),
            "training.block_size": rng.choice([1, 8]),
        })  # fmt: skip
        kind, found = outcome(load_text, config, capsys)
        assert found == outcome(load_files, config, capsys)[1], ascii(text)
        kinds[kind] += 1
    assert kinds[Chars] > 60 and kinds[Tokenizer] > 5 and kinds[None] > 20
    default = make_config({"data.tokenizer": "char", "training.block_size": 4096})
    assert outcome(load_text, default, capsys) == (Chars, outcome(load_files, default, capsys)[1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "some words"}\n' * 9, "looks like JSON"),
        (b'\xef\xbb\xbf[\r\n {"text": "some words"}]' * 9, "looks like JSON"),
        (b'id;"text"\r\n' + b"1;some words\r\n" * 9, "starts as a table does"),
        (b"text\r" + b"some words\r" * 9, "starts as a table does"),
        (b"%PDF-1.4\n1 0 obj\n" * 9, "is a PDF"),
        (rb"{\rtf1\ansi some words}" * 9, "is an RTF document"),
        (b"version https://git-lfs.github.com/spec/v1\n" * 3, "git lfs pull"),
        (pickle.dumps(DOCUMENTS), "never unpickled"),
        (gzip.compress(b"id,text\n" * 9), "starts as a table does"),
        (b"PK\3\4" + bytes(99), "rename it to end in .zip"),
        (b"PAR1\x15\x04" + bytes(99), "no sound Parquet file"),
        ("中文".encode("gbk") * 99, "data.encoding"),
        (b"\xef\xbb\xbf", "holds no text"),
    ],
    ids=range(13),
)
def test_a_small_file_that_is_no_plain_text_is_named_for_what_it_is(content, message, capsys):
    Path("a.txt").write_bytes(content)
    _, found = outcome(load_text, make_config({"data.train": "a.txt", "training.block_size": 8}), capsys)
    assert message in str(found)


def test_a_run_with_the_characters_and_added_tokens_of_another_resumes_exactly():
    train("tokenizer=char add_tokens=cat out_dir=base max_iters=1")
    train("tokenizer=base out_dir=whole")
    train("tokenizer=base max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")


def test_a_url_is_fetched_once():
    Path("served/data").mkdir(parents=True)
    write_rows("served/data/a.jsonl", [{"text": text} for text in DOCUMENTS])
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory="served")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/data"
        assert read(f"{url}/a.jsonl?x=1") == EXPECTED
        with pytest.raises(UserError, match="cannot download.*404"):
            read(f"{url}/b.jsonl")
        server.shutdown()
    assert read(f"{url}/a.jsonl?x=1") == EXPECTED


def test_a_secret_in_a_url_is_sent_but_neither_stored_nor_printed(monkeypatch, capsys):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            is_known = self.path.endswith("?token=SECRET") or self.headers["Authorization"] == "Basic bWU6U0VDUkVU"
            super().do_GET() if is_known else self.send_error(403)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("TRAINLET_CACHE", "cache")
    with http.server.HTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        url = f"http://{host}/text.txt?token=SECRET"
        train(f"train={url} max_iters=1")
        Path("mine.yaml").write_text(CONFIG.replace("text.txt", f"['http://me:SECRET@{host}/text.txt']"))
        train("mine.yaml out_dir=login max_iters=1")
        for bad in (f"train=http://{host}/gone.txt?token=SECRET", f"trian={url}", f"seed={url}", "http://a:SECRET@b"):
            with pytest.raises(UserError) as error:
                train(f"{bad} out_dir=bad")
            assert "SECRET" not in str(error.value)
        call(sweep, f"""'grid.train={url},["{url}",text.txt]' out_dir=group print=true""")
        urls.whole_urls.clear()  # as in a new process
        train("init_from=resume max_iters=2")
        shutil.rmtree("cache")
        with pytest.raises(UserError, match="give the whole URL again"):
            train("init_from=resume max_iters=3")
        train(f"init_from=resume max_iters=3 train={url}")
        server.shutdown()
    assert "SECRET" not in str(capsys.readouterr())
    for file in [*Path("runs").rglob("*.*"), *Path("cache").rglob("*.*")]:
        assert "SECRET" not in str(file) and not (file.is_file() and b"SECRET" in file.read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.txt", b"short", "a.txt leaves 4 tokens.*lower block_size"),
        ("a.txt", b"\x01\x02\0\0", "a.txt, line 1 is binary"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1 is binary.*name its encoding"),
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2 is not utf-8.*data.encoding"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "cannot read a.txt.gz .* damaged"),
        ("a.txt.zst", require(ZSTD).compress(b"abc" * 99)[:-3], "cannot read a.txt.zst .* damaged"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2: not JSON.*skip_bad_rows"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no field text, only body"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: text is"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 3}]', "a.json, line 3: text is 3"),
        ("a.json", b'[\n{"text": "a"},\n', "a.json, line 3: not JSON, or cut short"),
        ("a.parquet", b"PAR1", "no sound Parquet"),
        ("a.bin", b"abc", "a.bin is empty, cut short"),
    ],
    ids=range(14),
)
def test_bad_data_gets_a_message_with_the_file_and_the_fix(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        dataset(train=name)


def test_bad_rows_are_counted_on_request_also_from_the_cache(capsys):
    Path("a.jsonl").write_bytes(b'{"text": "a"}\nnope\n{"text": "\xff"}\n{"text": "b"}\n')
    for _ in range(2):
        assert read("a.jsonl", skip_bad_rows=True) == [97, 256, 98]
        assert "skipped 2 bad rows; the first is a.jsonl, line 2" in capsys.readouterr().out


@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_skipping_more_than_half_of_the_rows_is_refused_also_from_the_cache(objective, capsys):
    good = [{"text": f"text {n}", "prompt": str(n), "completion": "a"} for n in range(30)]
    launch = f"objective={objective} train=a.jsonl skip_bad_rows=true block_size=32 dry_run=true"
    write_rows("a.jsonl", good + [{"body": "a"}] * 970)
    for _ in range(2):
        with pytest.raises(UserError, match="970 of 1,000 rows are bad.*half; fix or remove .* a.jsonl, line 31: no "):
            train(launch)
    write_rows("a.jsonl", [{"body": "a"}] * 30 + good)
    train(launch)
    assert "skipped 30 bad rows" in capsys.readouterr().out


def made_up_lines(alphabet, count):
    rng = random.Random(0)
    known = ["".join(rng.choices(alphabet, k=rng.randint(3, 8))) for _ in range(40)]
    return [" ".join(rng.choices(known, k=30)) + "\n" for _ in range(count)]


def bpe_of(name):
    config = make_config({"data.train": name, "data.tokenizer": "bpe", "data.bpe_vocab_size": 700})
    return vocabulary.new_tokenizer(config, list(data_sources(config).values()), chat=False)


@pytest.mark.parametrize("name", ["sorted.jsonl", "sorted.txt"])
def test_a_bpe_learns_from_all_over_the_data_in_flat_memory(name, monkeypatch):
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE", 500_000)
    monkeypatch.setattr(readers, "PIECE", 1 << 14)
    english, russian = made_up_lines("abcdefghijk", 20_000), made_up_lines("абвгдежзикл", 5_000)
    write_rows("sorted.jsonl", [{"text": line} for line in english + russian])
    Path("sorted.txt").write_text("".join(english + russian), "utf-8")
    tokenizer = bpe_of(name)
    assert all(len(tokenizer.encode(line)) < 0.4 * len(line) for line in (english[0], russian[0]))
    sources = list(data_sources(make_config({"data.train": name})).values())
    tracemalloc.start()
    drawn = sum(map(len, vocabulary.bpe_sample(sources, chat=False)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drawn == pytest.approx(500_000, rel=0.25) and peak < 500_000


def test_a_bpe_gets_all_of_a_text_that_fits_its_sample_uncut(monkeypatch):
    text = "".join(made_up_lines("abcdefghijk", 100))
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE", len(text))
    Path("a.txt").write_text(text)
    sources = list(data_sources(make_config({"data.train": "a.txt"})).values())
    assert list(vocabulary.bpe_sample(sources, chat=False)) == [text]


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_streaming_gives_the_ids_that_transformers_gives_the_whole_text(name, monkeypatch):
    rng = random.Random(0)
    text = "".join(
        words(rng, 3) + rng.choice([" ", "  ", "\n", "\n\n  ", "'s ", " 1234 ", "。中文\n"]) for _ in range(900)
    )
    Path("a.txt").write_text(text, "utf-8")
    monkeypatch.setattr(readers, "PIECE", 128)
    tokenizer = load_tokenizer(name, cache_folder(None))
    ids = read("a.txt", tokenizer)
    assert (
        ids == transformers.AutoTokenizer.from_pretrained(name.replace("gpt2", "openai-community/gpt2"))(text).input_ids
    )
    assert tokenizer.decode(ids) == text and tokenizer.byte_lengths[ids].sum() == len(text.encode())
    assert tokenizer.end_id not in tokenizer.encode("a<|endoftext|>")


def test_ids_past_65535_survive():
    tokenizer = Tokenizer({"kind": "char", "alphabet": "".join(map(chr, range(0x10000, 0x10000 + 100_001)))})
    Path("a.txt").write_text(chr(0x10000 + 100_000) * 2, "utf-8")
    assert read("a.txt", tokenizer) == [100_000] * 2


def test_the_cache_goes_by_content_and_tokenizer():
    Path("a.txt").write_text("abc")
    Path("b.txt").write_text("abc")
    assert read("a.txt") == read("b.txt") and len(list(Path("cache").rglob("*.tokens"))) == 1
    Path("a.txt").write_text("abb")
    assert (read("a.txt"), read("a.txt", Tokenizer({"kind": "char", "alphabet": "ab"}))) == ([97, 98, 98], [0, 1, 1])


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "json"])
def test_memory_is_flat_at_ten_times_the_input(suffix, monkeypatch):
    monkeypatch.setattr(readers, "PIECE", 4096)
    monkeypatch.setattr(tokens, "PIECE", 4096)
    peaks, row = [], json.dumps({"text": "some words " * 100})
    for count in (600, 6000):
        Path(f"{count}.{suffix}").write_text(
            "[" + ",".join([row] * count) + "]" if suffix == "json" else (row + "\n") * count
        )
        tracemalloc.start()
        call(prepare, f"train={count}.{suffix}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1e6


def test_shuffles_are_permutations_and_each_epoch_holds_each_row_once():
    for n in [1, 2, 3, 4096, 4097, *random.Random(0).sample(range(20000), 8)]:
        assert sorted(x for block in range(-(-n // 4096)) for x in shuffled(n, n, block)) == list(range(n))
    np.arange(250, dtype=np.uint16).tofile("ids.bin")
    data = dataset(train="ids.bin")
    n = len(data.train[""])
    epochs = [[int(data.row(epoch * n + index)[0]) for index in range(n)] for epoch in range(3)]
    assert all(np.diff(sorted(starts)).tolist() == [8] * (n - 1) for starts in epochs)
    assert epochs[0] != epochs[1] != sorted(epochs[1]) and max(map(max, epochs)) + 8 < 225


def test_nanogpt_and_llmc_files_train_as_they_are_and_no_pickle_runs():
    class Trap:
        def __reduce__(self):
            return open, ("ran", "w+")

    Path("nano").mkdir()
    for split, period in (("train", 3), ("val", 2)):
        (np.arange(300, dtype=np.uint16) % period).tofile(f"nano/{split}.bin")
    Path("nano/meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("\nab")), "more": Trap()}))
    train("train=nano max_iters=1")
    assert (
        json.loads(Path("runs/default/vocabulary.json").read_text())["alphabet"] == "\nab" and not Path("ran").exists()
    )
    Path("web").mkdir()
    for name, first in (("w_train_001", 0), ("w_train_002", 50), ("w_val_000", 250)):
        header = np.array([20240520, 1, 50] + [0] * 253, np.int32)
        Path(f"web/{name}.bin").write_bytes(header.tobytes() + np.arange(first, first + 50, dtype=np.uint16).tobytes())
    data = dataset(train="web", tokenizer="char")  # which cannot be: they are GPT-2's
    assert data.train[""].ids[:999].tolist() == list(range(100))
    ids = np.arange(100_000, dtype=np.uint16) % 200
    ids[50_000] = 258  # where no look at launch finds it
    ids.tofile("stray.bin")
    with pytest.raises(UserError, match="holds id 258"):
        dataset(train="stray.bin").train[""].read(49_999, 8)
    train("out_dir=base max_iters=1")
    for name, message in (("nano", "tokens of its meta.pkl"), ("web", "holds gpt2 tokens")):
        with pytest.raises(UserError, match=message):
            train(f"init_from=base train={name} out_dir=other")


def test_a_prepared_file_trains_as_its_text_does(capsys):
    call(prepare, "tokenizer=char")
    train(f"train={capsys.readouterr().out.split()[-1]} out_dir=prepared")
    train("tokenizer=char")
    assert metrics("prepared", "train/loss")[0] == pytest.approx(metrics(name="train/loss")[0], abs=0.02)
    assert Path("runs/prepared/vocabulary.json").read_text() == Path("runs/default/vocabulary.json").read_text()


def test_a_folder_gives_its_bulk_and_never_its_validation_file(capsys):
    Path("set").mkdir()
    for name in ("a", "v"):
        write_rows(f"set/{name}.jsonl", [{"text": name * 50}])
    Path("set/fetch.py").write_text("print()")
    Path("set/a.idx").write_bytes(b"ab")
    assert read("set", val=str(Path("set/v.jsonl").resolve())) == [97] * 50
    assert "leaving out 2 of another kind" in capsys.readouterr().err


def test_ten_billion_tokens_need_no_pass_over_them():
    with open("huge.bin", "wb") as file:
        file.truncate(2 * 10**10)
    data = dataset(1024, train="huge.bin")
    assert len(data.train[""]) > 8_000_000 and data.row(10**9).tolist() == [0] * 1025


@pytest.mark.parametrize(("key", "expected"), [("share", [0.5, 0.2, 0.3]), ("weight", [5 / 12, 4 / 12, 3 / 12])])
def test_a_mixture_delivers_its_weights_and_resumes_exactly(key, expected):
    for name, text, squeeze in (
        ("a.txt.gz", "a" * 4000, gzip.compress),
        ("b.txt.zst", "ж" * 4000, require(ZSTD).compress),
        ("c.txt.gz", "c" * 4000, gzip.compress),
    ):
        Path(name).write_bytes(squeeze(text.encode()))
    sources = {
        name[0]: {"train": name, key: value} for name, value in (("a.txt.gz", 5), ("b.txt.zst", 2), ("c.txt.gz", 3))
    }
    data = dataset(sources=sources)
    counts = Counter(int(data.row(number).max()) for number in range(77, 577))
    assert [counts[byte] / 500 for byte in (97, 208, 99)] == pytest.approx(expected, abs=0.01)
    train(f"'sources={json.dumps(sources)}' out_dir=whole")
    train(f"'sources={json.dumps(sources)}' max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    assert {"val/loss/a", "val/loss/b", "val/bpb/c"} <= set(metrics()[-1])


def test_length_policies_and_document_masks(val_may_be_train):
    write_rows("d.jsonl", [{"text": "abcdefghijklmnopqrst"}, {"text": "XY"}, {"text": "Z12"}])

    def rows(policy, count):
        data = dataset(train="d.jsonl", val="d.jsonl", long_documents=policy)
        return {BYTES.decode(data.row(number).tolist()).replace("<|endoftext|>", "$") for number in range(count)}

    assert rows("truncate", 9) == {"abcdefghi", "XY$", "Z12"}
    assert rows("windows", 5) == {"abcdefghi", "ijklmnopq", "qrst$", "XY$", "Z12"}
    drawn = rows("random", 600) - {"XY$", "Z12"}
    assert drawn == {"abcdefghijklmnopqrst$"[start : start + 9] for start in range(13)}
    task = make_task(
        read_launch(["train=d.jsonl", "val=d.jsonl", "block_size=8", "mask_documents=true"]), CPU, "float32"
    )
    batch = task.collate([np.array([1, 256, 2, 3, 256, 256, 4, 5])])
    assert batch.inputs["positions"].tolist() == [[0, 1, 0, 1, 2, 0, 0]]
    train("train=d.jsonl val=d.jsonl block_size=8 long_documents=windows mask_documents=true")
    assert metrics()[-1]["val/loss"] < metrics()[0]["val/loss"]


def test_sharding_keeps_every_row_and_fills_in_what_is_missing():
    rows = [{"text": f"é {index}", "n": index} for index in range(25)]
    write_rows("big.jsonl", rows)
    call(prepare, "shard=big.jsonl to=shards rows=10")
    Path("shards/shard-00001.jsonl.zst").unlink()
    call(prepare, "shard=big.jsonl to=shards rows=10")
    assert [row for file in sorted(Path("shards").glob("*.zst")) for _, row in readers.Reader().rows(file)] == rows
    assert read("shards") == read("big.jsonl")
    with pytest.raises(UserError, match="holds other files"):
        call(prepare, "shard=big.jsonl to=shards rows=7")
