import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from data.tokenizer import Tokenizer
from engine.build import blank_model, build_model, freeze, load_model
from engine.dry_run import memory_needed
from engine.source import open_source
from hf.export_tokenizer import convert_tokenizer
from hf.lora import quantized
from resume import find_checkpoint
from settings import make_config, read_arguments
from tools import evaluate, export
from trainer_config import Architecture
from utils import UserError

from helpers import CPU, assert_same_run, call, metrics, train, weights
from stock_models import CHATML, FAMILIES, SHAPE, save_stock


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
    assert all("lora_" in name or "pissa_" in name for name in find_checkpoint(Path("runs/default")).saved)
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


@pytest.mark.parametrize("bits", ["4bit", "8bit", "hqq", "4bit pissa=true dtype=bfloat16"])
def test_a_quantised_base_has_nearly_the_same_gradients_after_an_evaluation(bits):
    start()
    small = "init_from=hub lora_rank=2 block_size=16 batch_size=1 eval_tokens=16"
    train(f"{small} out_dir=exact {bits.partition(' ')[2]}")
    train(f"{small} quantize={bits} out_dir=whole")
    train(f"{small} quantize={bits} max_iters=3")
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
    assert changed == set(find_checkpoint(Path("runs/default")).saved)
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


def test_hqq_computes_what_its_own_layer_does():
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    layer, x = torch.nn.Linear(128, 6), torch.randn(3, 128, requires_grad=True)
    ours = quantized(layer, "hqq")
    theirs = HQQLinear(layer, BaseQuantizeConfig(), compute_dtype=torch.float32, device="cpu")
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(*(torch.autograd.grad(side(x).square().sum(), x) for side in (ours, theirs)))
    assert ours.weight.nbytes == 128 * 6 // 2


def save_with_markers(kind, template=None, **config):
    """Its ids 257 and 258 are ChatML's."""
    tokenizer = convert_tokenizer(Tokenizer({"kind": "byte"}), Architecture(vocab_size=1, block_size=64))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    Path("chatml.jinja").write_text(CHATML)
    return save_stock(kind, tokenizer=tokenizer, **config | {"vocab_size": 259})


@pytest.mark.parametrize(("kind", "config"), [("llama", SHAPE), ("gemma2", FAMILIES["gemma2"])])
def test_tokens_that_the_base_never_learnt_train_under_an_adapter(kind, config, capsys):
    base = save_with_markers(kind, **config)
    settings = "init_from=hub objective=sft train=rows.jsonl chat_template=chatml.jinja lora_rank=2 eval_iters=0"
    train(f"{settings} out_dir=whole")
    assert "has not learnt <|im_end|>, <|im_start|>" in capsys.readouterr().out
    train(f"{settings} max_iters=3")
    train("init_from=resume max_iters=6")
    assert_same_run("whole", "default")
    before, after = open_source("hub").weights, weights()
    for table in {"embed_tokens.weight", "lm_head.weight"} & before.keys():
        assert (after[table] != before[table]()).any(1).nonzero().flatten().tolist()[0] == 257
    capsys.readouterr()
    call(evaluate, "checkpoint=last")  # merged, it has the loss that training saw unmerged
    assert json.loads(capsys.readouterr().out)["val/loss"] == pytest.approx(metrics()[-1]["val/loss"], abs=1e-5)

    call(export, "to=adapter adapter=true")
    ids = torch.tensor([[257, 5, 258, 6]])
    ours = load_model(open_source("runs/default"), CPU, "float32")(ids)[0]
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, "adapter")(ids).logits, ours, atol=1e-4, rtol=0)
    torch.testing.assert_close(load_model(open_source("adapter"), CPU, "float32")(ids)[0], ours, atol=1e-4, rtol=0)
    assert transformers.GenerationConfig.from_pretrained("adapter").eos_token_id[-2:] == [256, 258]


def test_a_bases_own_template_is_trusted_unless_its_tokens_look_untrained(capsys):
    base = save_with_markers("llama", CHATML, **SHAPE)
    settings = "init_from=hub objective=sft train=rows.jsonl dry_run=true"
    train(f"{settings} lora_rank=2")
    assert "has not learnt" not in capsys.readouterr().out
    base.lm_head.weight.data[258] = 1.01 * base.lm_head.weight.data[3]
    base.save_pretrained("hub", max_shard_size="40KB")
    train(f"{settings} lora_rank=2")
    assert "has not learnt <|im_end|>, so" in capsys.readouterr().out
    train(f"{settings} train_last_blocks=1")
    assert "whose rows are frozen; set train_modules=embed_tokens,lm_head" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("llama", SHAPE, {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 3}}),
        ("llama", SHAPE | {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ("mixtral", SHAPE | {"num_local_experts": 2}, {"target_modules": ["q_proj"]}),
        ("phi", FAMILIES["phi"], {}),
    ],
    ids=range(4),
)
def test_an_adapter_that_peft_saved_loads_and_trains_on(kind, config, options):
    save_stock(kind, **config)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | options)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("hub"), lora).eval()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained("adapter")
    ids = torch.randint(257, (2, 20))
    ours = load_model(open_source("adapter"), CPU, "float32")
    torch.testing.assert_close(ours(ids)[0], theirs(ids).logits, atol=1e-4, rtol=0)
    if kind == "phi":
        train("init_from=adapter lora_rank=2 out_dir=whole")
        train("init_from=adapter lora_rank=2 max_iters=3")
        train("init_from=resume max_iters=6")
        assert_same_run("whole", "default")
        with pytest.raises(UserError, match="more than its own adapter"):
            call(export, "to=out adapter=true")
        save_stock(kind, **config)
        with pytest.raises(UserError, match="hub has changed"):
            train("init_from=resume")
        saved = json.loads(Path("adapter/adapter_config.json").read_text())
        for change, message in [
            ({"target_modules": ["q_proj"]}, "and its base differ in .*k_proj"),
            ({"init_lora_weights": "pissa_niter_2"}, "a base that peft had changed"),
            ({"base_model_name_or_path": "gone"}, "correct its base_model_name_or_path"),
        ]:
            Path("adapter/adapter_config.json").write_text(json.dumps(saved | change))
            with pytest.raises(UserError, match=message):
                open_source("adapter")


def bytes_held(model):
    """Of all tensors that its layers keep, with the scales that each library puts in a place of its own."""
    tensors = list(model.parameters())
    for layer in model.modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            tensors += [state.absmax, state.state2.absmax]
        tensors += [getattr(getattr(layer, "weight", None), "SCB", None), *getattr(layer, "meta", {}).values()]
    return sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor))


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ("lora_rank=8 target_modules=q_proj,up_proj", "bfloat16"),
        ("lora_rank=8", "pure_bfloat16"),
        ("train_last_blocks=1", "float16"),
        ("lora_rank=8 quantize=4bit", "bfloat16"),
        ("lora_rank=8 quantize=8bit target_modules=q_proj", "float32"),
        ("lora_rank=8 quantize=hqq", "float32"),
    ],
)
def test_a_dry_run_counts_the_bytes_that_the_real_model_holds(settings, dtype):
    save_stock("llama", **SHAPE | {"hidden_size": 256, "intermediate_size": 512})
    source, config = open_source("hub"), make_config(read_arguments(settings.split())[1])
    blank, real = blank_model(source.arch), build_model(source.arch, config, source, None, CPU, dtype)
    freeze(blank, config, source)
    forecast = memory_needed(blank, config, dtype, on_cpu=True)
    assert forecast["weights"] == pytest.approx(bytes_held(real), rel=0.015)
    assert forecast["gradients"] == sum(weight.nbytes for weight in real.parameters() if weight.requires_grad)
