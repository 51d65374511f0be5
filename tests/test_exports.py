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
from safetensors.torch import load_file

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
        "fast": "arch=fast key_shift=true gated_attention=true value_embedding=true",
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


def exported_dtype(arguments):
    """As transformers loads it unasked, which must be how it is stored."""
    call(export, f"to=out overwrite=true {arguments}")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert {weight.dtype for weight in load_file("out/model.safetensors").values()} == {model.dtype}
    return model.dtype


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("phi", torch.float16)])
def test_an_export_has_the_precision_of_the_model_that_its_runs_began_from(kind, dtype):
    save_stock(kind, **SHAPE).to(dtype).save_pretrained("hub", max_shard_size="20KB")
    train(f"init_from=hub {QUICK} lora_rank=2 out_dir=lora")
    call(export, "out_dir=lora to=adapter adapter=true")
    assert {weight.dtype for weight in load_file("adapter/adapter_model.safetensors").values()} == {torch.float32}
    assert exported_dtype("out_dir=lora") == exported_dtype("init_from=adapter") == dtype
    train(f"init_from=lora {QUICK} out_dir=whole")
    shutil.rmtree("hub")
    train("init_from=resume out_dir=whole max_iters=3")
    train("fork=whole out_dir=forked max_iters=4")
    assert exported_dtype("out_dir=forked") == dtype
    assert exported_dtype("out_dir=forked dtype=float32") == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_export_in_half_precision_keeps_changes_that_are_smaller_than_its_steps(dtype):
    model = save_stock("llama", **SHAPE).to(dtype).float()
    head, eps = model.lm_head.weight.data, torch.finfo(dtype).eps
    head[:128], head[128:] = 1 + eps / 4, -1 - eps / 4
    model.save_pretrained("hub", max_shard_size="40KB")
    call(export, f"init_from=hub to=out dtype={str(dtype).removeprefix('torch.')}")
    stored = {name: weight.float() for name, weight in load_file("out/model.safetensors").items()}
    changes = (stored.pop("lm_head.weight").abs() - 1) / eps
    assert changes.unique().tolist() == [0, 1] and changes.mean().item() == pytest.approx(0.25, abs=0.02)
    assert all(weight.equal(model.get_parameter(name)) for name, weight in stored.items())


@pytest.mark.parametrize(("setting", "dtype"), [("bfloat16", torch.float32), ("pure_bfloat16", torch.bfloat16)])
def test_a_run_from_scratch_is_exported_as_its_weights_are_held(setting, dtype):
    train(f"dtype={setting} max_iters=0 eval_at_start=false")
    assert exported_dtype("") == dtype


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_tokenizer_gives_its_own_ids(legacy, monkeypatch):
    theirs, ours, rng = save_sentencepiece(legacy=legacy), read_tokenizer(Path("hub")), random.Random(0)
    monkeypatch.setattr(readers, "PIECE", 256)  # a long text is read in pieces
    call(prepare, "tokenizer=hub cache_dir=cache")
    stored = torch.frombuffer(bytearray(next(Path("cache").rglob("*.tokens")).read_bytes()[1024:]), dtype=torch.int16)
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


def test_a_gguf_file_has_the_precision_of_the_base():
    train(f"tokenizer=bpe bpe_vocab_size=280 {QUICK} out_dir=base")
    call(export, "out_dir=base to=hub dtype=bfloat16")
    train(f"init_from=hub {QUICK}")
    call(export, "to=out gguf=true")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader("out/model.gguf").tensors}
    matrix, norm = stored["blk.0.ffn_up.weight"], stored["blk.0.ffn_norm.weight"]
    assert (matrix.tensor_type.name, norm.tensor_type.name) == ("BF16", "F32")
    expected = load_file("out/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert gguf.dequantize(matrix.data, matrix.tensor_type).tolist() == expected.tolist()


@pytest.mark.parametrize(("settings", "message"), [("arch=fast", "cannot run model.py"), ("", "no byte tokenizer")])
def test_what_llama_cpp_cannot_run_is_refused(settings, message):
    train(f"max_iters=0 {settings}")
    with pytest.raises(UserError, match=message):
        call(export, "to=out gguf=true")
    assert not Path("out").exists()
