"""Exports where users load them: both versions of transformers, and llama.cpp."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch
import transformers

from data import readers
from data.chat import Chat
from data.template import PLAIN_TEMPLATE
from data.tokenizer import read_tokenizer
from engine.build import load_model
from engine.source import open_source
from sample import stop_ids
from tools import export, prepare
from utils import UserError

from helpers import CPU, ROOT, call, python, train
from load_exports import TEXT, behaviour
from stock_models import CHATML, SHAPE, save_family, save_pictures, save_stock

OLD = Path(sys.prefix, "transformers4")
QUICK = "max_iters=2 eval_tokens=64 eval_at_start=false"


def save_sentencepiece(folder="hub", legacy=False):
    """A Llama whose folder has a tokenizer.model and a generation config of its own."""
    Path(folder).mkdir()
    with Path(folder, "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input="text.txt", model_writer=file, model_type="bpe", vocab_size=295, byte_fallback=True, minloglevel=2,
            normalization_rule_name="identity", remove_extra_whitespaces=False,
        )  # fmt: skip
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, legacy=legacy, add_bos_token=True)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|other_end|>"], special_tokens=True)
    rope = {"rope_type": "llama3", "rope_theta": 77.0, "factor": 4.0, "original_max_position_embeddings": 16}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    save_stock("llama", folder, tokenizer, **SHAPE | {"vocab_size": 298, "rope_parameters": rope})
    generation = {"eos_token_id": [2, 297], "do_sample": True, "temperature": 0.6}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return tokenizer


@pytest.mark.skipif(not OLD.exists(), reason="`make test` installs transformers 4")
def test_exports_behave_alike_under_transformers_4_and_5():
    save_sentencepiece()
    save_family("phi", "phi", rope_parameters={"rope_theta": 50.0, "partial_rotary_factor": 0.25})
    ropes = {"full_attention": {"rope_theta": 70.0}, "sliding_attention": {"rope_theta": 9.0}}
    layers = {"layer_types": list(ropes), "head_dim": 8, "sliding_window": 8}
    save_stock("gemma3_text", "gemma", **SHAPE | layers, rope_parameters=ropes)
    save_stock("gpt_neox", "neox", **SHAPE, rope_parameters={"rope_theta": 50.0, "partial_rotary_factor": 0.5})
    Path("chatml.jinja").write_text(CHATML)
    Path("begin.jinja").write_text("{{ bos_token }}" + PLAIN_TEMPLATE)
    runs = {
        "chat": "init_from=hub objective=sft train=rows.jsonl chat_template=chatml.jinja lora_rank=2",
        "added": "init_from=hub add_tokens=<x>",
        "yarn": "tokenizer=bpe bpe_vocab_size=270 rope_theta=30 rope_scaling.type=yarn rope_scaling.factor=2",
        "experts": "n_expert=4 qk_norm=true rope_theta=30",
        "no-begin": "objective=sft train=rows.jsonl chat_template=begin.jinja",
        "gemma": "init_from=gemma",
        "neox": "init_from=neox",
        "gpt2": "arch=gpt2",
        "fast": "arch=fast",
        "reward": "init_from=yarn objective=reward train=rows.jsonl",
        "family": "init_from=phi",
        "images": save_pictures(),
    }
    for name, settings in runs.items():
        train(f"{settings} {QUICK} learning_rate=0.05 out_dir={name}")
        call(export, f"out_dir={name} to=out/{name}")
    command = python(f"{ROOT}/tests/load_exports.py " + " ".join(f"out/{name}" for name in runs))
    variables = os.environ | {"PYTHONPATH": str(OLD), "HF_MODULES_CACHE": "modules"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    old = json.loads(done.stdout.splitlines()[-1])
    assert old["version"].startswith("4.")
    for name in runs:
        theirs, new, tokenizer = old[f"out/{name}"], behaviour(f"out/{name}"), read_tokenizer(Path("runs", name))
        assert theirs["ids"] == tokenizer.start_ids + tokenizer.encode(TEXT, specials=True).tolist(), name
        ours = load_model(open_source(f"runs/{name}"), CPU, "float32")(torch.tensor([theirs["ids"]]))[0][0, -1]
        assert name == "images" or new["logits"] == pytest.approx(ours.tolist(), abs=2e-4), name
        assert theirs.pop("logits") == pytest.approx(new.pop("logits"), abs=2e-4), name
        if "chat" in theirs:
            assert theirs["chat"] == Chat(tokenizer).prompt([{"role": "user", "content": "the cat"}]), name
        assert theirs == new, name
    assert old["out/chat"]["stop"] == stop_ids(read_tokenizer(Path("runs/chat"))) == [2, 296, 297]


def test_an_export_keeps_the_bases_tokenizer_model_and_generation_config():
    save_sentencepiece()
    train(f"init_from=hub {QUICK} out_dir=first")
    original = Path("hub/tokenizer.model").read_bytes()
    shutil.rmtree("hub")
    train(f"init_from=first {QUICK}")
    call(export, "to=out")
    generation = transformers.GenerationConfig.from_pretrained("out")
    assert (generation.eos_token_id, generation.temperature, generation.do_sample) == ([2, 297], 0.6, True)
    assert Path("out/tokenizer.model").read_bytes() == original


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_tokenizer_gives_its_own_ids(legacy, monkeypatch):
    theirs, ours, rng = save_sentencepiece(legacy=legacy), read_tokenizer(Path("hub")), random.Random(0)
    monkeypatch.setattr(readers, "PIECE", 256)  # a long text is read in pieces
    call(prepare, "tokenizer=hub cache_dir=cache")
    stored = torch.frombuffer(bytearray(next(Path("cache").glob("*.tokens")).read_bytes()[1024:]), dtype=torch.int16)
    assert stored.tolist() == [*theirs(Path("text.txt").read_text()).input_ids, theirs.eos_token_id]

    ours.add(["<x>"])
    theirs.add_tokens([transformers.AddedToken("<x>", normalized=False)])
    theirs.chat_template = ours.spec["chat_template"] = CHATML
    chat = Chat(ours)
    for _ in range(50):
        texts = ["".join(rng.choices(["the", " ", "cat", "\n", "<x>", "é"], k=5)) for _ in range(4)]
        assert ours.encode(texts[0]).tolist() == theirs(texts[0], add_special_tokens=False).input_ids
        talk = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        (example,) = chat.examples(talk)
        assert example.ids.tolist() == theirs.apply_chat_template(talk, return_dict=False)

    ids = chat.prompt([{"role": "user", "content": "a </s> cat"}])  # cut in two, to stay text
    assert theirs.eos_token_id not in ids and "a </s> cat" in theirs.decode(ids)


def test_a_folder_with_only_a_tokenizer_model_is_read():
    save_sentencepiece()
    Path("hub/tokenizer.json").unlink()
    expected = sentencepiece.SentencePieceProcessor("hub/tokenizer.model").encode("the cat sat é")
    assert read_tokenizer(Path("hub")).encode("the cat sat é").tolist() == expected


@pytest.mark.parametrize("settings", ["n_kv_head=1", "qk_norm=true head_dim=128", "arch=gpt2 n_hidden=64"])
def test_a_gguf_file_holds_the_model_and_our_own_bpe(settings):
    """transformers' reader of such files assumes those widths."""
    train(f"tokenizer=bpe bpe_vocab_size=280 learning_rate=0.05 {QUICK} {settings}")
    call(export, "to=out gguf=true")
    ids = read_tokenizer(Path("runs/default")).encode(TEXT).tolist()
    assert gguf.GGUFReader("out/model.gguf").get_field("tokenizer.ggml.pre").contents() == "gpt-2"
    Path("alone").mkdir()
    Path("out/model.gguf").rename("alone/model.gguf")
    ours = load_model(open_source("runs/default"), CPU, "float32")
    config = transformers.AutoConfig.from_pretrained("alone", gguf_file="model.gguf")
    config.vocab_size, config.max_position_embeddings = ours.arch.vocab_size, ours.arch.block_size
    theirs = transformers.AutoModelForCausalLM.from_pretrained("alone", gguf_file="model.gguf", config=config)
    torch.testing.assert_close(theirs(torch.tensor([ids])).logits, ours(torch.tensor([ids]))[0], atol=1e-4, rtol=0)
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", "alone/model.gguf", "--ids", "--no-escape", "--log-disable", "-p", TEXT]
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == ids


@pytest.mark.parametrize(("settings", "message"), [("arch=fast", "cannot run model.py"), ("", "no byte tokenizer")])
def test_what_llama_cpp_cannot_run_is_refused(settings, message):
    train(f"max_iters=0 {settings}")
    with pytest.raises(UserError, match=message):
        call(export, "to=out gguf=true")
    assert not Path("out").exists()
