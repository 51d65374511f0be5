from pathlib import Path

import peft
import pytest
import torch
import transformers

from engine.build import load_model
from engine.checkpoint import find_checkpoint
from engine.source import open_source
from tools import evaluate, export
from utils import UserError

from helpers import CPU, assert_same_run, call, metrics, train, weights


def start(settings=""):
    train(f"out_dir=base n_embd=64 n_hidden=64 {settings}")
    call(export, "out_dir=base to=hub")


@pytest.mark.parametrize(
    ("arch", "settings"),
    [("llama", "target_modules=q_proj,v_proj"), ("llama", "pissa=true"), ("gpt2", "lora_dropout=0.1")],
)
def test_an_adapter_resumes_merges_once_and_loads_in_peft(arch, settings, capsys):
    start(f"arch={arch}")
    settings = f"init_from=hub lora_rank=2 eval_iters=0 {settings}"
    train(f"{settings} out_dir=whole")
    train(f"{settings} max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    assert all("lora_" in name or "pissa_" in name for name in find_checkpoint(Path("runs/default")).tensors("model"))
    capsys.readouterr()
    call(evaluate, "checkpoint=last")  # merged, it has the loss that training saw unmerged
    assert f"{metrics()[-1]['val/loss']:.6f}"[:5] in capsys.readouterr().out
    train("init_from=default lora_rank=3 out_dir=second")
    ids = torch.randint(257, (2, 30))
    for run in ("default", "second"):
        ours = load_model(open_source(f"runs/{run}"), CPU, "float32")(ids)[0]
        for _ in range(2):
            call(export, f"out_dir={run} to=merged overwrite=true")
        call(export, f"out_dir={run} to=adapter adapter=true overwrite=true")
        base = transformers.AutoModelForCausalLM.from_pretrained("hub")
        assert not torch.allclose(base(ids).logits, ours, atol=1e-2)
        for model in (
            transformers.AutoModelForCausalLM.from_pretrained("merged"),
            peft.PeftModel.from_pretrained(base, "adapter"),
        ):
            torch.testing.assert_close(model(ids).logits, ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", ["4bit", "8bit", "4bit pissa=true dtype=bfloat16"])
def test_a_quantised_base_has_nearly_the_same_gradients_after_an_evaluation(bits):
    start()
    train(f"init_from=hub lora_rank=2 out_dir=exact {bits[4:]}")
    train(f"init_from=hub lora_rank=2 quantize={bits} out_dir=whole")
    train(f"init_from=hub lora_rank=2 quantize={bits} max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    assert metrics(name="grad_norm")[:2] == pytest.approx(metrics("exact", "grad_norm")[:2], rel=0.2)
    assert 0 < abs(metrics()[-1]["val/loss"] - metrics("exact")[-1]["val/loss"]) < 0.05


def test_only_the_chosen_parts_train_and_are_saved():
    start()
    train("init_from=base train_last_blocks=1 train_modules=norm weight_decay=0.1")
    before = weights("base", "best")
    changed = {name for name, value in weights().items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if name.startswith(("layers.1.", "norm."))}
    assert changed == set(find_checkpoint(Path("runs/default")).tensors("model"))
    for settings, message in [
        ("train_modules=lm_head", "tied head"),
        ("lora_rank=2 target_modules=c_attn", "choose from"),
    ]:
        with pytest.raises(UserError, match=message):
            train(f"init_from=base out_dir=other {settings}")


def test_a_replaced_base_is_noticed():
    start()
    train("init_from=hub lora_rank=2")
    call(export, "out_dir=default to=merged dtype=float16")
    Path("merged/model.safetensors").replace("hub/model.safetensors")
    with pytest.raises(UserError, match="has changed"):
        train("init_from=resume")
