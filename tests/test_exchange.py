"""Pretrained models in, exports out, with transformers as the oracle."""

import base64
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import tiktoken
import torch
import transformers
from tiktoken_ext import openai_public

from data.files import cache_folder
from data.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from engine.build import load_model
from engine.source import open_source
from hf.export_tokenizer import convert_tokenizer
from hf.stock import Differs, stock_model
from model import Model
from sample import Sampling, complete
from tools import evaluate, export
from trainer_config import Architecture
from utils import UserError, autocast

from helpers import CPU, call, metrics, train, weights
from stock_models import SHAPE, save_stock

LONG = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt2", {"vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 80}),
        ("llama", SHAPE | {"attention_bias": True, "tie_word_embeddings": True}),
        (
            "llama",
            SHAPE
            | {"rope_parameters": LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        ),
        ("llama", SHAPE | {"rope_parameters": LONG | {"rope_type": "yarn"}}),
        ("llama", SHAPE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", SHAPE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("mistral", SHAPE | {"sliding_window": None}),
        ("qwen2", SHAPE),
        ("qwen3", SHAPE | {"head_dim": 16}),
        ("mixtral", SHAPE | {"num_local_experts": 4}),
        ("qwen3_moe", SHAPE | {"num_experts": 8, "moe_intermediate_size": 8, "norm_topk_prob": True}),
    ],
    ids=range(11),
)
def test_a_pretrained_model_has_the_logits_and_loss_of_transformers(kind, config):
    theirs, ours, ids = (
        save_stock(kind, **config),
        load_model(open_source("hub"), CPU, "float32"),
        torch.randint(257, (2, 80)),
    )
    output = theirs(ids, labels=ids)
    assert not ours.arch.transformers
    torch.testing.assert_close(ours(ids)[0], output.logits, atol=1e-4, rtol=0)
    losses = ours(ids, ids.roll(-1, 1), weights=(torch.arange(160) % 80 < 79).float())[0]
    torch.testing.assert_close(losses / 158, output.loss, atol=1e-4, rtol=0)


def test_a_pretrained_model_brings_its_own_dropout_and_an_export_that_of_its_run():
    save_stock("llama", "llama", **SHAPE)
    save_stock("gpt2", vocab_size=257, n_embd=8, n_layer=1, n_head=2, n_positions=64)
    assert open_source("llama").arch.dropout == 0
    assert open_source("hub").arch.dropout == transformers.GPT2Config().resid_pdrop > 0
    train("init_from=hub dropout=0.25 max_iters=0")
    call(export, "to=out")
    config = transformers.AutoConfig.from_pretrained("out")
    assert config.resid_pdrop == config.embd_pdrop == config.attn_pdrop == open_source("out").arch.dropout == 0.25


def test_what_cannot_load_or_apply_is_refused_by_name():
    save_stock("gpt2", vocab_size=257, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    for settings, message in [
        ("", "knows 32 positions"),
        ("n_layer=3", "model.n_layer=3 cannot apply"),
        ("rope_scaling={type:\\ linear,factor:\\ 2}", "needs rotary"),
    ]:
        with pytest.raises(UserError, match=message):
            train(f"init_from=hub {settings}")
    train("init_from=hub block_size=16")
    for config, message in [
        ('{"model_type": "bert"}', "bert model, and no causal language model"),
        ('{"model_type": "bart"}', "bart model, and no causal language model"),
        (
            '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}',
            "mine model, which transformers .* lacks",
        ),
        ('{"model_type": "gemma", "quantization_config": {"bits": 4}}', "stored quantised"),
        ('{"model_type": "gemma", "hidden_size": "wide"}', "transformers cannot load hub"),
        ("[]", "hub/config.json is damaged"),
    ]:
        Path("hub/config.json").write_text(config)
        with pytest.raises(UserError, match=message):
            train("init_from=hub out_dir=other")


@pytest.mark.parametrize(
    ("settings", "stock"),
    [
        ("arch=gpt2 tokenizer=char", "GPT2LMHeadModel"),
        ("arch=gpt2 bias=true tie_embeddings=false layer_sharing=true", "GPT2LMHeadModel"),
        (
            "n_kv_head=1 layer_sharing=true n_layer=4 layer_groups=2 tokenizer=bpe bpe_vocab_size=270",
            "LlamaForCausalLM",
        ),
        (
            "bias=true 'add_tokens=the cat,<x>' model.rope_scaling.type=yarn model.rope_scaling.factor=2",
            "LlamaForCausalLM",
        ),
        ("qkv_bias=true tokenizer=char", "LlamaForCausalLM"),
        ("qk_norm=true head_dim=12 tokenizer=char", "Qwen3ForCausalLM"),
        ("n_expert=4 tokenizer=char", "MixtralForCausalLM"),
        ("n_expert=4 qk_norm=true tokenizer=char", "Qwen3MoeForCausalLM"),
        ("arch=fast tokenizer=char layer_sharing=true", "TrainletForCausalLM"),
        ("arch=gated tokenizer=char n_kv_head=1 recall=2", "TrainletForCausalLM"),
        ("value_embedding=true tokenizer=char", "TrainletForCausalLM"),
        ("arch=gpt2 n_expert=2 n_kv_head=1", "TrainletForCausalLM"),
    ],
)
def test_an_export_has_equal_ids_logits_and_generations(settings, stock):
    train(f"{settings} learning_rate=0.05")
    call(export, "to=out")
    ours, tokenizer = load_model(open_source("runs/default"), CPU, "float32"), read_tokenizer(Path("runs/default"))
    theirs, converted = (
        kind.from_pretrained("out", trust_remote_code=True)
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    text = "the cat sat  on\n" + Path("text.txt").read_text()[:400]
    ids = converted(text, return_tensors="pt").input_ids
    assert (type(theirs).__name__, ids[0].tolist(), converted.decode(ids[0])) == (
        stock,
        tokenizer.encode(text).tolist(),
        text,
    )
    torch.testing.assert_close(theirs(ids[:, :64]).logits, ours(ids[:, :64])[0], atol=1e-4, rtol=0)
    batch = converted(["a", "the rats"], return_tensors="pt", padding=True, padding_side="left")
    written = theirs.generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:].tolist()
    assert (
        written
        == complete(
            ours,
            [tokenizer.encode(text).tolist() for text in ("a", "the rats")],
            Sampling(8, tokenizer.size, 0),
            [0, 0],
        )[0]
    )
    again = load_model(open_source("out"), CPU, "float32")
    assert not again.arch.transformers
    torch.testing.assert_close(again(ids[:, :64])[0], ours(ids[:, :64])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda logits: 30 * torch.tanh(logits / 30),
        lambda logits: logits.clamp(max=1e4),
        lambda logits: 1.01 * logits,
        lambda logits: logits + 1e-3 * (torch.arange(257) == 5),
    ],
    ids=["cap", "clamp", "scale", "bias"],
)
def test_an_edit_to_the_logits_is_found_however_little_it_changes_on_text(edit):
    model, tokenizer = Model(Architecture(vocab_size=257, block_size=16, n_layer=1)), Tokenizer({"kind": "byte"})
    assert stock_model(model.requires_grad_(False), tokenizer, {}, 16)
    plain = model.logits
    model.logits = lambda hidden: edit(plain(hidden))
    with pytest.raises(Differs, match="Model.logits does more"):
        stock_model(model, tokenizer, {}, 16)


def test_an_export_never_replaces_other_files():
    train("max_iters=1")
    for to in (".", "runs/default", "text.txt"):
        with pytest.raises(UserError, match="choose another folder"):
            call(export, f"to={to} overwrite=true")


def test_an_overwrite_that_is_killed_at_any_rename_never_loads_as_a_mixture(monkeypatch):
    train("out_dir=old arch=fast ngram_rows=8 max_iters=0")
    train("max_iters=0")
    call(export, "out_dir=old to=out")
    moments, replace = [], os.replace

    def watched(source, target):
        if Path(target).parent.name == "out":
            moments.append(shutil.copytree("out", f"moment-{len(moments)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched)
        call(export, "to=out overwrite=true")
    assert moments and not any(Path(moment, "config.json").exists() for moment in moments)
    for moment in (moments[0], moments[-1]):
        next(Path(moment).glob(".out.*.tmp")).rename(Path(moment, f".{moment}.{'0' * 12}.tmp"))
        call(export, f"to={moment} overwrite=true")
        assert sorted(os.listdir(moment)) == sorted(os.listdir("out"))


@pytest.mark.parametrize("name", ["gpt2", "cl100k_base", "o200k_base"])
def test_a_tiktoken_encoding_converts_with_equal_ids(name, monkeypatch):
    tokenizer = load_tokenizer("gpt2", cache_folder(None))
    if name != "gpt2":  # their own patterns and special tokens, over GPT-2's first merges, which need no download
        ranks = {base64.b64decode(token): rank for token, rank in tokenizer.spec["ranks"].items() if rank < 9000}
        monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
        monkeypatch.setattr("tiktoken.get_encoding", lambda name: tiktoken.Encoding(**getattr(openai_public, name)()))
        tokenizer = load_tokenizer(name, Path("cache"))
    tokenizer.add(["<new>"])
    converted, rng = convert_tokenizer(tokenizer, Architecture(vocab_size=1, block_size=999)), random.Random(0)
    for _ in range(200):
        text = "".join(
            rng.choices(
                ["the", "The", " ", "  ", "\n", "'s", "'LL", "2000", "19", "é", "中", "?!", "<new>", "\t"], k=12
            )
        )
        assert converted(text).input_ids == tokenizer.encode(text).tolist(), repr(text)
    assert converted.eos_token_id == tokenizer.end_id


def test_added_tokens_grow_the_model_and_train_under_an_adapter():
    train("out_dir=base tie_embeddings=false")
    train("init_from=base add_tokens=cat,rats max_iters=0 out_dir=start")
    old, new = weights("base", "best")["lm_head.weight"], weights("start")["lm_head.weight"]
    torch.testing.assert_close(new, torch.cat((old, old.mean(0).expand(2, -1))))
    train("init_from=base add_tokens=cat,rats lora_rank=2")
    assert not torch.equal(weights()["lm_head.weight"][-1], new[-1])


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_hub_model_has_the_loss_of_transformers(name, capsys):
    call(evaluate, f"init_from={name} data=text.txt block_size=40 max_tokens=40")
    hub = name.replace("gpt2", "openai-community/gpt2")
    ids = transformers.AutoTokenizer.from_pretrained(hub)(Path("text.txt").read_text(), return_tensors="pt").input_ids[
        :, :41
    ]
    expected = transformers.AutoModelForCausalLM.from_pretrained(hub, dtype=torch.float32)(ids, labels=ids).loss.item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=1e-4)


def test_logits_near_minus_100_as_a_trained_gpt2_has_lose_nothing_in_bfloat16(capsys):
    theirs = save_stock("gpt2", vocab_size=257, n_embd=32, n_layer=1, n_head=4, n_positions=64)
    theirs.transformer.wte.weight.data[:, 0] = 1
    theirs.transformer.ln_f.bias.data[0] = -100
    theirs.save_pretrained("hub", max_shard_size="40KB")
    results = {}
    for dtype in ("float32", "bfloat16"):
        train(f"init_from=hub dtype={dtype} max_iters=1 out_dir={dtype}")
        capsys.readouterr()
        call(evaluate, f"init_from=hub data=text.txt max_tokens=8 dtype={dtype}")
        losses = [json.loads(capsys.readouterr().out)["loss"], *metrics(dtype, "train/loss")]
        with autocast(CPU, dtype):
            _, (logprobs,) = complete(load_model(open_source("hub"), CPU, dtype), [[1, 2]], Sampling(1, 257, 0), [0])
        results[dtype] = [*losses, metrics(dtype, "val/loss")[0], *logprobs]
    assert results["bfloat16"] == pytest.approx(results["float32"], abs=0.005)


def test_a_longer_context_with_rope_scaling_trains_and_exports():
    save_stock("llama", **SHAPE)
    train("init_from=hub block_size=128 model.rope_scaling.type=yarn model.rope_scaling.factor=2")
    call(export, "to=out")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_parameters"]["original_max_position_embeddings"]) == (
        128,
        64,
    )
    assert metrics()[-1]["val/loss"] < metrics()[0]["val/loss"]
