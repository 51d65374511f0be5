"""Files as users and their tools really write them give the right text, or one line that leads to it."""

import collections
import http.server
import io
import json
import pickle
import random
import re
import tarfile
import threading
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas
import pytest
import sentencepiece
import tokenizers
import transformers
from test_data import BYTES, bpe_of, dataset, made_up_lines, read
from test_nanogpt import write_checkout

import trainlet
from data import readers
from data.files import cache_folder
from data.formats import ZSTD
from data.hub import hub_folder
from data.sources import data_sources
from data.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from hf.export_tokenizer import convert_tokenizer
from objectives import make_task
from resume import read_record
from settings import make_config, read_launch
from tools import compare
from trainer_config import Architecture
from utils import UserError, require

from helpers import CPU, assert_same_run, call, metrics, train, words, write_rows


def text_of(name, **settings):
    return BYTES.decode(read(name, **settings)).replace("<|endoftext|>", "$")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def examples(arguments):
    """The text of each SFT or DPO example, with its trained part in brackets."""
    from data.examples import show_example

    task = make_task(read_launch(["objective=sft", "val_fraction=0", *arguments.split()]), CPU, "float32")
    return [show_example(one, task.tokenizer) for some, _ in task.data.train[""] for one in some]


# ---- which files are read


def test_a_part_of_a_path_that_exists_is_no_pattern(capsys):
    write({"corpus [v2]/a.txt": "right", "corpus 2/a.txt": "wrong", "x/corpus [v2]/b[1].txt": "deep"})
    assert text_of("corpus [v2]/*.txt") == text_of("corpus [v2]") == "right"
    assert text_of("*/corpus [v2]/*") == text_of("**/b[1].txt") == "deep"
    assert text_of("corpus [0-9]/*.txt") == "wrong"
    train("'out_dir=group [1]/a' max_iters=1")
    call(compare, "'out_dir=group [1]/*'")
    with pytest.raises(UserError, match="a part of the run that this one replaces"):
        train("'out_dir=group [1]/a' 'train=runs/group [1]/a/*.jsonl' overwrite=true")


@pytest.mark.parametrize(
    "names",
    [
        "ptb.train.txt ptb.valid.txt ptb.test.txt",
        "train/0.txt validation/0.txt test/0.txt",
        "train/00.txt val.txt test.txt",
        "training_10M.txt dev.txt test/c.txt",
        "Train-00003-of-00009-5f3a9c01d2.txt Dev-00000-of-00001-77ab00c1e4.txt Test-00000-of-00001-0c0c0c0c0c.txt",
    ],
)
def test_a_folder_of_splits_trains_on_one_and_validates_on_another(names, capsys):
    paths = [Path("set", name) for name in names.split()]
    write(dict.fromkeys(paths, "some text"))
    for name in ("set", "set/**/*.txt"):
        source = data_sources(make_config({"data.train": name}))[""]
        assert (source.train, source.val) == (paths[:1], paths[1:2]) and str(paths[2]) in capsys.readouterr().out
    assert data_sources(make_config({"data.train": list(map(str, paths))}))[""].train == paths


def test_a_word_in_a_title_is_no_split():
    write({"books/the test of time.txt": "a", "books/night train.txt": "b"})
    assert text_of("books") == "b$a"


def test_books_beside_a_larger_table_are_asked_about_and_notes_are_not(capsys):
    write({"set/a.txt": "one", "set/b.txt": "two", "set/metadata.csv": "id,text\n" + "1,a title\n" * 99})
    with pytest.raises(UserError, match="differ in kind") as error:
        read("set")
    table, books = re.findall("'(.*?)'", str(error.value))
    assert text_of(books) == "one$two" and text_of(table).startswith("a title")
    write({"notes/a.md": "one", "notes/photo.JPG": b"\xff\xd8\xff\xe0" + bytes(9999), "notes/b.md": "two"})
    assert text_of("notes") == "one$two" and "photo.JPG" in capsys.readouterr().err
    write({"rows/README.md": "all about it", "rows/a.csv": "text\nthe first row\n"})
    assert text_of("rows") == "the first row"


@pytest.mark.parametrize("job", ["text_field=chosen", "objective=sft", "objective=reward"])
def test_validation_rows_that_are_trained_on_are_refused_with_their_count(job, capsys):
    rng = random.Random(0)
    rows = [{"prompt": str(n), "chosen": words(rng, 12), "rejected": "no"} for n in range(300)]
    write_rows("all.jsonl", rows[:250])
    write_rows("some.jsonl", rng.sample(rows[:250], 40) + rows[-5:])
    write_rows("clean.jsonl", rows[245:])
    launch = f"{job} train=all.jsonl block_size=99 dry_run=true"
    for name in ("some", "all"):
        with pytest.raises(UserError, match=rf"\d+ of \d+ .*{name}.jsonl are also in the training data"):
            train(f"{launch} val={name}.jsonl")
    train(f"{launch} val=clean.jsonl")
    assert "clean.jsonl are" not in str(capsys.readouterr())


# ---- text


def test_a_line_of_the_end_token_ends_a_document_wherever_a_piece_ends(monkeypatch):
    rng = random.Random(0)
    for trial in range(40):
        monkeypatch.setattr(readers, "PIECE", rng.choice([128, 1000]))
        documents = [f"{words(rng, rng.randint(1, 30))} <|endoftext|> x\n" for _ in range(9)]
        text = "<|endoftext|>\n" * (trial % 2) + "<|endoftext|>\n".join(documents) + "<|endoftext|>" * (trial % 3 > 0)
        write({f"{trial}.txt": text.replace("\n", rng.choice(["\n", "\r\n"]))})
        assert read(f"{trial}.txt") == [id for one in documents for id in [*one.encode(), 256]][:-1]
    assert 256 not in read("0.txt", separator="") and 256 in dataset(train="0.txt").train[""].ids[:9999]


def test_the_advice_on_mixed_encodings_leads_to_the_right_text():
    write({"set/a.txt": "café " * 9, "set/b.txt": "naïve ".encode("cp1252") * 9})
    with pytest.raises(UserError, match="b.txt, line 1 .* data.sources entry of its own, with encoding=cp1252"):
        read("set")
    data = dataset(sources={"a": {"train": "set/a.txt"}, "b": {"train": "set/b.txt", "encoding": "cp1252"}})
    assert [BYTES.decode(rows.ids[:6].tolist()) for rows in data.train.values()] == ["café ", "naïve"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8"])
def test_a_byte_order_mark_says_the_encoding(encoding):
    mark = "\ufeff" * (encoding in ("utf-16-be", "utf-8"))
    write({"a.txt": f"{mark}é 中".encode(encoding), "a.tsv": f"{mark}id\ttext\r\n1\té 中\r\n".encode(encoding)})
    assert text_of("a.txt") == text_of("a.tsv") == text_of("a.txt", encoding="cp1252") == "é 中"


@pytest.mark.parametrize("top", ["My rows\n\n", "My rows,\n,\n", '"Rows, in text";\nof 2024;\n;\n', "\n\n"])
def test_a_title_above_a_header(top):
    separator = ";" if ";" in top else ","
    write({"a.csv": top + "id,text\n1,a\n\n2,text\n".replace(",", separator), "one.csv": top + "text\n\nb, c\n"})
    assert (text_of("a.csv"), text_of("one.csv")) == ("a$text", "b, c")
    write({"chat.csv": top + "prompt,completion\nq,a\n".replace(",", separator)})
    assert examples("train=chat.csv chat_template=none") == ["q⟦a<|endoftext|>⟧"]


def test_zstd_with_a_long_window():
    library = require(ZSTD)
    with library.open("a.jsonl.zst", "wb", options={library.CompressionParameter.window_log: 31}) as file:
        file.write(b'{"text": "far"}\n')
    with pytest.raises(library.ZstdError):
        library.decompress(Path("a.jsonl.zst").read_bytes())
    assert text_of("a.jsonl.zst") == "far"


def test_a_tar_file_needs_no_filter_and_stays_in_its_folder(monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    for archive, name in {"good.tar": "in/a.txt", "bad.tar": "../../../out.txt"}.items():
        with tarfile.open(archive, "w") as tarred:
            member = tarfile.TarInfo(name)
            member.size = 4
            tarred.addfile(member, io.BytesIO(b"text"))
    assert text_of("good.tar") == "text"
    with pytest.raises(UserError, match="leads out of it"):
        read("bad.tar")
    assert not list(Path().rglob("out.txt"))


# ---- rows


def test_empty_cells_are_empty_in_every_format():
    table = {"instruction": ["a", "b", "c", None], "input": [None, "x", None, "y"], "output": ["1", "2", None, "4"]}
    frame = pandas.DataFrame(table)
    frame.to_csv("a.csv", index=False)
    frame.to_parquet("a.parquet")
    write_rows("a.jsonl", frame.fillna(np.nan).to_dict("records"))
    assert "NaN" in Path("a.jsonl").read_text()
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        assert [text[:-14] for text in examples(f"train={name} chat_template=none")] == ["a⟦1", "b\n\nx⟦2", "y⟦4"]
        assert text_of(name, text_field="input") == "x$y"


def test_llama_factorys_rows_and_a_turn_without_weight():
    def turn(role, text, weight):
        return {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": weight}

    asked = turn("user", "q", 0.0)
    write_rows("a.jsonl", [{"messages": [asked, turn("assistant", "old", 0.0), asked, turn("assistant", "new", 1.0)]}])
    assert examples("train=a.jsonl chat_template=none") == ["qold<|endoftext|>q⟦new<|endoftext|>⟧"]
    pair = {f"{side}_messages": [asked, turn("assistant", side, 1.0)] for side in ("chosen", "rejected")}
    write_rows("b.jsonl", [pair])
    sides = examples("train=b.jsonl chat_template=none objective=reward")
    assert sides == ["q⟦chosen<|endoftext|>⟧", "q⟦rejected<|endoftext|>⟧"]


def test_columns_with_other_names_and_sft_on_text():
    write_rows("a.jsonl", [{"query": "q", "reply": "r", "prompt": "unused"}])
    with pytest.raises(UserError, match="columns.prompt=NAME"):
        examples("train=a.jsonl")
    mapped = "columns.prompt=query columns.completion=reply"
    assert examples(f"train=a.jsonl chat_template=none {mapped}") == ["q⟦r<|endoftext|>⟧"]
    write_rows("b.jsonl", [{"text": "abc<|endoftext|>"}, {"text": None, "id": 1}])
    assert examples("train=b.jsonl") == ["a⟦bc<|endoftext|>⟧"]
    with pytest.raises(UserError, match="objective=sft trains on such rows"):
        train("train=rows.jsonl")


@pytest.mark.parametrize("depth", [600, 10**5])
def test_deep_nesting_gets_a_line(depth):
    deep = "[" * depth + "]" * depth
    write({"a.json": f'[{{"prompt": "q", "completion": "a", "documents": {deep}}}]'})
    with pytest.raises(UserError, match="a.json, line 1"):
        examples("train=a.json")


# ---- token files


CHARACTERS, MARKED, WORDS = ["z", "\n", " ", "a"], ["<pad>", "z", " ", "a"], ["the", "cat", "sat", "on"]


@pytest.mark.parametrize(("names", "text"), [(CHARACTERS, "az\n "), (MARKED, "a<pad>z "), (WORDS, "on the cat sat")])
def test_ids_mean_what_stoi_says(names, text):
    stoi = collections.OrderedDict(sorted((name, id) for id, name in enumerate(names)))
    write({"set/meta.pkl": pickle.dumps({"stoi": stoi}), "set/train.bin": (np.arange(999, dtype="<u2") % 4).tobytes()})
    train("train=set max_iters=1 sample_tokens=3")
    train("init_from=resume max_iters=2")
    tokenizer = read_tokenizer(Path("runs/default"))
    assert tokenizer.decode([3, 0, 1, 2]) == text and tokenizer.encode(text).tolist() == [3, 0, 1, 2]


def test_a_checkpoints_ids_mean_what_its_stoi_says():
    write_checkout()
    trainlet.load("nano/out/ckpt.pt")  # into the cache, with its first meta.pkl
    names = ["<pad>", *"ihgfedcba "]
    write({"nano/data/letters/meta.pkl": pickle.dumps({"stoi": {name: id for id, name in enumerate(names)}})})
    model = trainlet.load("nano/out/ckpt.pt")
    assert model.tokenizer.decode([0, 1, 9]) == "<pad>ia" and model.generate("a", max_new_tokens=2, temperature=0)


def test_ids_that_are_only_counted():
    ids = np.random.default_rng(0).integers(1500, size=9999).astype("<u2")
    write({"set/meta.pkl": pickle.dumps({"vocab_size": np.int64(1500)}), "set/train.bin": ids.tobytes()})
    train("train=set max_iters=1")
    assert metrics(name="val/loss")[0] == pytest.approx(7.31, abs=0.02)
    assert read_tokenizer(Path("runs/default")).decode([7, 1499]) == "7 1499"


@pytest.mark.parametrize(("name", "beside"), [("0.ds", "0.ds.index"), ("0.bin", "0.idx"), ("0.npy", "0.npy.idx")])
def test_token_files_of_any_suffix_are_read_once_their_type_is_given(name, beside):
    write({f"set/{name}": np.arange(200, dtype="<u4").tobytes(), f"set/{beside}": np.arange(40).tobytes()})
    assert read("set", token_dtype="uint32") == read(f"set/{name}", token_dtype="uint32") == list(range(200))


# ---- tokenizers


HINDI = "किताब हिन्दी विद्यालय पानी स्त्री दुनिया कहानी मित्रों सुन्दर प्रेम".split()  # noqa: SIM905


def test_a_bpe_keeps_words_with_combining_marks_whole_also_in_an_export():
    text = " ".join(random.Random(0).choices(HINDI, k=3000))
    write({"hindi.txt": text})
    tokenizer = bpe_of("hindi.txt")
    assert len(tokenizer.encode(text)) < 1.1 * 3000
    convert_tokenizer(tokenizer, Architecture(vocab_size=700, block_size=10**5)).save_pretrained("exported")
    assert transformers.AutoTokenizer.from_pretrained("exported")(text).input_ids == tokenizer.encode(text).tolist()


def any_tokenizer(kind, text):
    """Ours, and the library's own decoding of a whole sequence."""
    if kind in ("char", "byte", "gpt2"):
        tokenizer = Tokenizer({"kind": "char", "alphabet": "".join(set(text))}) if kind == "char" else None
        return tokenizer or load_tokenizer(kind, cache_folder(None)), lambda ids: text
    if kind == "bpe":
        return bpe_of("a.txt"), lambda ids: text
    Path(kind).mkdir()
    if kind == "sentencepiece":
        options = {"byte_fallback": True, "character_coverage": 0.98, "model_type": "bpe", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            input="a.txt", model_prefix=f"{kind}/tokenizer", vocab_size=350, **options
        )
        transformers.LlamaTokenizer.from_pretrained(kind).save_pretrained(kind)
    else:
        core = getattr(tokenizers, kind)()
        core.train_from_iterator([text], vocab_size=90, show_progress=False)
        core.save(f"{kind}/tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(f"{kind}/tokenizer.json")
    return read_tokenizer(hub_folder(kind)), lambda ids: theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "kind",
    ["char", "byte", "gpt2", "bpe", "sentencepiece", "BertWordPieceTokenizer", "CharBPETokenizer"]
    + ["SentencePieceUnigramTokenizer"],
)
def test_counts_bytes_and_samples_agree_with_decoding_all_at_once(kind, monkeypatch):
    import sample

    text = "".join(made_up_lines("abcdéжщ中文", 20)).replace("\n", " 🙂, क्षि.\n").strip()
    write({"a.txt": text})
    tokenizer, decode = any_tokenizer(kind, text)
    monkeypatch.setattr(readers, "PIECE", 128)
    ids = read("a.txt", tokenizer)
    whole = decode(ids)
    assert ids == tokenizer.start_ids + tokenizer.encode(text).tolist() and tokenizer.decode(ids) == whole
    plain = re.sub("^<s>", "", whole)
    assert tokenizer.byte_lengths[ids].sum() == pytest.approx(len(plain.encode()), abs=1)  # the first word's space

    model = collections.namedtuple("Model", "vision arch")(None, Architecture(vocab_size=10**5, block_size=8))
    for cut in range(20, 140, 7):
        steps = [([ids[cut : end + 1]], None) for end in range(cut, 150)]
        monkeypatch.setattr(sample, "generate", lambda *_, steps=steps: steps)
        written = "".join(sample.stream_text(model, tokenizer, ids[:cut], sample.SamplingOptions()))
        assert tokenizer.decode(ids[:cut]).rstrip("\ufffd") + written == tokenizer.decode(ids[:150])


# ---- URLs


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            mishap, body = served.mishaps.pop(0) if served.mishaps else "", served.files[unquote(self.path)]
            start = int(re.findall(r"\d+", self.headers["Range"] or "0")[0])
            served.starts.append(start)
            self.send_response(503 if mishap == "busy" else 206 if start else 200)
            self.send_header("ETag", str(hash(body)))
            self.send_header("Content-Length", str(len(body) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            self.wfile.write(body[start : len(body) // 2 if mishap == "cut" else None])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.mishaps, served.starts = {}, [], []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_a_download_survives_spaces_accents_a_busy_server_and_a_cut(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 100)
    server.files["/my café.txt"] = Path("text.txt").read_bytes()
    server.mishaps += ["busy", "", "busy", "", "cut"]
    assert text_of(f"{server.url}/my café.txt") == Path("text.txt").read_text() and server.starts[-1] > 0


def test_urls_that_are_joined_by_a_comma_are_refused_without_their_secrets(server):
    server.files = {f"/{name}.txt?key=SECRET": name.encode() * 999 for name in "ab"}
    urls = [server.url + name for name in server.files]
    with pytest.raises(UserError, match="a.txt is followed by more URLs; write a list") as error:
        train(f"train={','.join(urls)}")
    train(f"train='{json.dumps(urls, separators=',:')}' max_iters=1")
    record = read_record(Path("runs/default"))
    assert len(record["files"]) == 2 and "SECRET" not in f"{error.value} {record}"


def test_a_web_page_is_refused_and_not_kept(server):
    server.files["/a.txt"] = b"\n<!DOCTYPE html><title>Sign in</title>"
    with pytest.raises(UserError, match="answers with a web page"):
        read(f"{server.url}/a.txt")
    assert not list(Path("cache").rglob("a.txt"))
    server.files["/b.txt"], server.files["/c.txt"] = b"<!-- hello --><head>", b"# HTML\nIt starts with <html>."
    with pytest.raises(UserError, match="answers with a web page"):
        read(f"{server.url}/b.txt")
    assert text_of(f"{server.url}/c.txt").startswith("# HTML")


def test_a_new_run_gets_a_changed_file_and_an_older_run_keeps_its_own(server):
    server.files["/a.txt"] = Path("text.txt").read_bytes()
    train("out_dir=whole")
    train(f"train={server.url}/a.txt max_iters=3")
    server.files["/a.txt"] = server.files["/a.txt"].upper()
    train(f"train={server.url}/a.txt out_dir=new")
    assert metrics("new", "train/loss") != metrics("whole", "train/loss")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    versions = json.dumps(read_record(Path("runs/default"))["settings"]["data.pinned"])
    train(f"train={server.url}/a.txt 'pinned={versions}' out_dir=again")
    assert_same_run("whole", "again")
