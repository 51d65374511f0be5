"""nanoGPT's checkpoints and configs. Its model is transformers' GPT-2 with the exact GELU and untransposed matrices."""

import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import trainlet
from settings import read_launch, read_recipe
from tools import export
from utils import UserError

from helpers import call, metrics, train

ALPHABET = "\n abcdefghi"


def write_checkout(bias=True):
    """Returns the model that its ckpt.pt stands for."""
    for folder in ("nano/data/letters", "nano/out", "nano/config"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    meta = {"vocab_size": 11, "itos": dict(enumerate(ALPHABET)), "stoi": {c: i for i, c in enumerate(ALPHABET)}}
    Path("nano/data/letters/meta.pkl").write_bytes(pickle.dumps(meta))
    for split, period in (("train", 11), ("val", 7)):
        (np.arange(400, dtype=np.uint16) % period).tofile(f"nano/data/letters/{split}.bin")
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 11}
    config = transformers.GPT2Config(**sizes, n_positions=64, activation_function="gelu")
    oracle = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for name, weight in oracle.named_parameters():
        weight.copy_(torch.randn(weight.shape) * (0.5 if bias or "bias" not in name else 0))
    saved = {
        f"_orig_mod.{name}": value.T if ".c_" in name and value.ndim == 2 else value
        for name, value in oracle.state_dict().items()
        if bias or "bias" not in name
    }
    arguments = sizes | {"block_size": 64, "bias": bias, "dropout": 0.2}
    torch.save({"model": saved, "model_args": arguments, "config": {"dataset": "letters"}}, "nano/out/ckpt.pt")
    return oracle


@pytest.mark.parametrize("bias", [True, False])
def test_a_checkpoint_gives_its_logits_trains_on_and_exports(bias):
    oracle, ids = write_checkout(bias), torch.randint(11, (2, 64))
    lm = trainlet.load("nano/out/ckpt.pt")
    torch.testing.assert_close(lm.model(ids)[0], oracle(ids).logits)
    assert lm.model.arch.dropout == 0.2
    assert set(lm.generate("a", max_new_tokens=9, top_p=0.9)) <= set(ALPHABET)
    train("init_from=nano/out train=nano/data/letters/train.bin max_iters=2")
    assert metrics(name="val/loss")[-1] < metrics(name="val/loss")[0]
    if not bias:
        call(export, "init_from=nano/out/ckpt.pt to=exported")
        exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
        torch.testing.assert_close(exported(ids).logits, oracle(ids).logits)
    train("init_from=nano/out/ckpt.pt train=nano/data/letters/train.bin max_iters=1 lora_rank=2 out_dir=lora")
    train("init_from=resume out_dir=lora max_iters=2")
    assert trainlet.load("lora").generate("a", max_new_tokens=2).startswith("a")
    write_checkout(bias)
    with pytest.raises(UserError, match="ckpt.pt has changed since"):
        train("init_from=resume out_dir=lora max_iters=3")


def test_a_checkpoint_that_cannot_be_read_is_named_and_never_run():
    class Runs:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_checkout()
    saved = torch.load("nano/out/ckpt.pt")
    torch.save(saved | {"extra": Runs()}, "code.pt")
    torch.save(saved, "lone.pt")
    torch.save(saved | {"model": saved["model"] | {"transformer.gate": torch.ones(1)}}, "nano/out/edited.pt")
    Path("cut.pt").write_bytes(Path("lone.pt").read_bytes()[:20000])
    causes = dict.fromkeys(["code.pt", "cut.pt", "text.txt"], "no whole ckpt.pt")
    for name, cause in (causes | {"lone.pt": "meta.pkl beside it", "nano/out/edited.pt": "differ in gate"}).items():
        with pytest.raises(UserError, match=cause):
            train(f"init_from={name}")
    assert not Path("ran").exists()


def test_a_config_is_a_recipe_with_nanogpts_defaults(capsys):
    write_checkout()
    lines = ["import time", "dataset = 'letters'", "width = 2**4", "n_embd = width"]
    lines += ["n_layer = 1; n_head = 1", "block_size = 8", "gradient_accumulation_steps = 1 * 2", "max_iters = 2"]
    lines += ["eval_iters = 1", "always_save_checkpoint = True", "wandb_run_name = str(time.time())", "device = 'cpu'"]
    Path("nano/config/small.py").write_text("\r\n".join(lines), "utf-8-sig")
    config = read_launch(["nano/config/small.py"]).config
    assert (config.n_embd, config.batch_size, config.learning_rate, config.eval_tokens) == (16, 12, 6e-4, 96)
    assert (config.mlp, config.always_save_checkpoint, config.warmup_iters) == ("exact_gelu", False, 2000)
    assert capsys.readouterr().out.count("note: ") == 1
    train("nano/config/small.py plot=false")
    train("nano/config/small.py init_from=resume max_iters=3")
    assert metrics("out")[-1]["iter"] == 3 and trainlet.load("out").tokenizer.decode([2, 3]) == "ab"


def test_what_a_config_cannot_say_is_named_with_its_line():
    for line in ("seed = open('ran', 'w')", "if True: seed = 1", "seed = 9**9**9", "seed = 'a' * 9", "seed = 1/0"):
        Path("bad.py").write_text(f"n_layer = 1\n{line}")
        with pytest.raises(UserError, match="^bad.py, line 2: "):
            train("bad.py")
    Path("bad.py").write_text("n_layers = 2")
    with pytest.raises(UserError, match="unknown key n_layers; did you mean model.n_layer"):
        train("bad.py")
    assert not Path("ran").exists()
    Path("bad.py").write_text("seed = 1\nseed = = 2")
    with pytest.raises(UserError, match="line 2"):
        train("bad.py")


def test_arithmetic_in_a_config_is_pythons():
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return rng.choice(["3", "-2", "0.5", "1e-3", "batch_size"])
        return f"({expression(depth - 1)} {rng.choice(['+', '-', '*', '/', '//', '%'])} {expression(0)})"

    for text in (expression(rng.randint(0, 4)) for _ in range(100)):
        Path("sums.py").write_text(f"learning_rate = {text}")
        assert read_recipe(Path("sums.py"))["training.learning_rate"] == str(eval(text, {"batch_size": 12}))
