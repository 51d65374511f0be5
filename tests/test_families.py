"""Families that run on transformers' modules, with transformers and peft as the oracles."""

import json
import random
from pathlib import Path

import peft
import pytest
import torch
import transformers

from engine.build import blank_model, load_model
from engine.source import open_source
from sample import Sampling, complete
from tools import export
from utils import UserError

from helpers import CPU, OBJECTIVES, assert_same_run, call, metrics, train
from stock_models import FAMILIES, save_family

SHORT = "max_iters=4 eval_interval=2 eval_tokens=64 eval_at_start=false"


def loaded(name):
    return load_model(open_source(name), CPU, "float32")


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_has_the_logits_loss_gradients_and_samples_of_transformers(kind):
    theirs, ours, ids = save_family(kind), loaded("hub").requires_grad_(), torch.randint(257, (2, 20))
    output = theirs(ids, labels=ids)
    assert ours.arch.transformers
    assert_close(ours(ids)[0], output.logits)
    loss = ours(ids[:, :-1], ids[:, 1:])[0] / 38
    assert_close(loss, output.loss)
    (loss + output.loss).backward()
    for name, weight in ours.named_parameters():
        assert_close(weight.grad, theirs.get_parameter(ours.their_names()[name]).grad)

    lengths = [3, 31, 1, 2, 3]  # packed, each is read as if it were alone
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    alone = [theirs(part[None]).logits for part in ids.flatten().split(lengths)]
    assert_close(ours(ids.view(1, -1), positions=positions)[0], torch.cat(alone, 1))

    for prompts in ([[5, 6, 7]] * 2, [list(range(12)), [7], [7]]):  # rows end at different steps
        written = complete(ours, prompts, Sampling(5, 257, stop=range(0, 257, 4)), range(len(prompts)))
        for prompt, tokens, logprobs in zip(prompts, *written, strict=True):
            expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            assert_close(torch.tensor(logprobs), expected[range(len(tokens)), tokens])


def test_grouping_by_length_keeps_every_document_and_wastes_little():
    save_family("bloom")
    rng, model, sizes = random.Random(0), loaded("hub"), []
    model.run = lambda ids: (sizes.append(ids.numel()) or ids, None)
    for _ in range(200):
        sizes.clear()
        lengths = [rng.randint(1, rng.choice([5, 100, 900])) for _ in range(rng.randint(1, 30))]
        ids, positions = torch.arange(sum(lengths))[None], torch.cat([torch.arange(length) for length in lengths])[None]
        assert model.documents_apart(ids, positions).equal(ids)
        assert sum(sizes) <= 1.25 * sum(lengths) + 64 * len(lengths)


# Each family once, and each objective at least once.
PAIRS = [*zip(FAMILIES, ["dpo", "sft", "reward", "pretrain", "grpo", "sft", "grpo", "distill", "dpo"], strict=True)]


@pytest.mark.parametrize(("kind", "objective"), [*PAIRS, ("gemma2", "reward")])
def test_a_family_trains_under_lora_resumes_exactly_and_exports(kind, objective, capsys):
    save_family(kind, "base")
    settings = f"init_from=base {OBJECTIVES[objective]} lora_rank=2 {SHORT}"
    train(f"{settings} out_dir=whole")
    assert "running on transformers' modules" in capsys.readouterr().out
    train(f"{settings} max_iters=2")
    train("init_from=resume max_iters=4")
    assert_same_run("whole", "default")
    assert metrics(name="grad_norm")[-1] > 0

    call(export, "to=out")
    ids, scores = torch.randint(256, (1, 12)), objective == "reward"
    ours = loaded("runs/default")(ids)[0]
    assert_close(loaded("out")(ids)[0], ours)
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    expected = ours[:, -1] if scores else ours
    assert_close(auto.from_pretrained("out", trust_remote_code=kind == "granite")(ids).logits, expected)
    if kind != "granite":  # transformers has no classifier for its adapter to go onto
        call(export, "to=adapter adapter=true")
        base = auto.from_pretrained("base", **{"num_labels": 1} if scores else {})
        assert not torch.allclose(base(ids).logits, expected, atol=1e-4)
        assert_close(peft.PeftModel.from_pretrained(base, "adapter")(ids).logits, expected)


def test_a_family_trains_whole_with_new_tokens_and_keeps_its_own_config():
    save_family("phi")
    train(f"init_from=hub add_tokens=cat,rats optimizer=muon activation_checkpointing=true {SHORT} out_dir=again")
    train(f"init_from=hub add_tokens=cat,rats optimizer=muon {SHORT}")
    assert_same_run("again", "default", 1e-5)
    train(f"init_from=hub add_tokens=cat,rats optimizer=muon dropout=0.1 {SHORT} out_dir=dropped")
    assert metrics("dropped", "train/loss")[0] != metrics(name="train/loss")[0]
    Path("hub").rename("gone")  # nothing is frozen, so the run needs no base
    call(export, "to=out dtype=bfloat16")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["vocab_size"], config["resid_pdrop"], config["dtype"]) == (259, 0.2, "bfloat16")


def test_a_family_keeps_each_of_its_dropout_rates_unless_the_run_has_another():
    theirs, ids = save_family("phi", attention_dropout=0.05).train(), torch.randint(257, (2, 20))
    source = open_source("hub")
    assert source.arch.dropout == 0.2
    ours = loaded("hub").train()
    torch.manual_seed(1)
    expected = theirs(ids).logits
    torch.manual_seed(1)
    assert_close(ours(ids)[0], expected)
    for rate in (0.0, 0.1):
        config = blank_model(source.arch.model_copy(update={"dropout": rate})).causal_lm.config
        assert config.resid_pdrop == config.embd_pdrop == config.attention_dropout == rate


@pytest.mark.parametrize("setting", ["compile=true", "log_attention=true", "rope_theta=9", "vision_encoder=x/y"])
def test_what_needs_our_own_model_is_refused(setting):
    save_family("bloom")
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]} needs model.py"):
        train(f"init_from=hub {setting}")
