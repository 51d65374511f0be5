"""What is measured in a process of its own: python -m tools.bench.jobs FUNCTION JSON RESULT_FILE

Each function imports what only it needs, so that no side's memory holds another's libraries.
"""

import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.bench import nanochat_peer
from tools.bench.race import as_arguments, native_dtype
from tools.bench.reward import letters

Result = dict[str, float]
GPT2 = "openai-community/gpt2"
THE = 464  # its id for the prompt "The"


def read_ids(file: str) -> Tensor:
    return torch.from_numpy(np.fromfile(file, np.uint16).astype(np.int64))


@torch.no_grad()
def windows_loss(logits_of: Callable[[Tensor], Tensor], ids: Tensor, block_size: int) -> float:
    """The mean loss over consecutive windows, as `eval_tokens=0` takes it."""
    total = 0.0
    for inputs, targets in zip(ids[:-1].split(block_size), ids[1:].split(block_size), strict=True):
        total += F.cross_entropy(logits_of(inputs[None])[0], targets, reduction="sum").item()
    return total / (len(ids) - 1)


def nanogpt_model(checkout: str, **shape: Any) -> Any:
    code = runpy.run_path(f"{checkout}/model.py")
    return code["GPT"](code["GPTConfig"](**shape)).eval()


def nanogpt_loss(checkout: str, out_dir: str, data: str) -> Result:
    saved = torch.load(f"{out_dir}/ckpt.pt", "cpu", weights_only=True)
    model = nanogpt_model(checkout, **saved["model_args"])
    model.load_state_dict({name.removeprefix("_orig_mod."): value for name, value in saved["model"].items()})
    return {"loss": windows_loss(lambda ids: model(ids, ids)[0], read_ids(f"{data}/val.bin"), model.config.block_size)}


def nanochat(checkout: str, file: str, **settings: Any) -> Result:
    sys.path.insert(0, checkout)
    data = torch.load(file, settings["device"])
    model, seconds = nanochat_peer.train(data["batches"], data["shape"], **settings)
    loss = windows_loss(model, data["val"], model.config.sequence_len)
    return {"seconds": seconds, "loss": loss, "M parameters": sum(p.numel() for p in model.parameters()) / 1e6}


def record_rows(file: str, **settings: Any) -> Result:
    """Save what a run with these settings trains on, in its order, all that it validates on, and its shape."""
    from settings import read_launch
    from train import Task

    task = Task(read_launch(["configs/gpu.yaml", *as_arguments(settings)]), torch.device("cpu"), "float32")
    steps, val = task.config.max_iters, task.data.val[""]
    rows = np.stack(list(map(task.data.row, range(steps * task.config.batch_size))))
    saved = {
        "batches": torch.tensor(rows).int().unflatten(0, (steps, -1)),
        "val": torch.tensor(val.read(0, len(val.span))).long(),
        "shape": task.arch.model_dump(include={"vocab_size", "n_layer", "n_head", "n_embd"}),
    }
    torch.save(saved, file)
    return {}


def profile(**settings: Any) -> Result:
    """Print where the time goes between the optimiser's fifth step and its sixth."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import train

    on_gpu = settings["device"] == "cuda"
    profiler = torch.profiler.profile(schedule=torch.profiler.schedule(wait=4, warmup=1, active=1, repeat=1))

    def after_step(*_: object) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        profiler.step()

    with register_optimizer_step_post_hook(after_step), profiler:
        train.main(["configs/gpt2.yaml", *as_arguments(settings)])
    print(profiler.key_averages().table("self_device_time_total" if on_gpu else "self_cpu_time_total", row_limit=30))
    return {}


def trainer_arguments(settings: dict) -> dict:
    return {
        "per_device_train_batch_size": settings["batch_size"],
        "max_steps": settings["max_iters"],
        "use_cpu": settings["device"] == "cpu",
        "bf16": native_dtype(settings["device"]) == "bfloat16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def time_steps(trainer: Any) -> np.ndarray:
    """Train, and return the seconds of each step after the first."""
    from transformers import TrainerCallback

    marks = []
    clock = TrainerCallback()
    clock.on_step_end = lambda *_, **__: marks.append(perf_counter())
    trainer.add_callback(clock)
    trainer.train()
    return np.diff(marks)


def trainer(out_dir: str, dataset: str, **settings: Any) -> Result:
    """The median step of transformers' Trainer, given nanoGPT's settings and token files."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    length = settings["block_size"]
    shape = {name: settings[name] for name in ("n_layer", "n_head", "n_embd")}
    config = GPT2Config(n_positions=length, use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **shape)
    rows = [{"input_ids": row, "labels": row} for row in read_ids(f"{dataset}/train.bin").unfold(0, length, length)]
    arguments = TrainingArguments(
        out_dir,
        gradient_accumulation_steps=settings["gradient_accumulation_steps"],
        torch_compile=settings["compile"],
        weight_decay=0.1,
        logging_steps=1,  # which waits for a GPU, as ours does
        **trainer_arguments(settings),
    )
    return {"seconds": np.median(time_steps(Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)))}


def trl(method: str, ours: dict, out_dir: str, attention: str = "sdpa", **theirs: Any) -> Result:
    """The mean step of trl's SFT, DPO or GRPO with LoRA, after two of warm-up."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    library, name = importlib.import_module("trl"), ours["init_from"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    rewards = {"reward_funcs": lambda completions, **_: list(map(letters, completions))} if method == "GRPO" else {}
    trainer = getattr(library, f"{method}Trainer")(
        AutoModelForCausalLM.from_pretrained(name, dtype=native_dtype(ours["device"]), attn_implementation=attention),
        args=getattr(library, f"{method}Config")(out_dir, learning_rate=1e-4, **trainer_arguments(ours), **theirs),
        train_dataset=Dataset.from_list(json.loads(Path(ours["train"]).read_text())),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        **rewards,
    )
    return {"seconds": time_steps(trainer)[1:].mean()}


@torch.inference_mode()
def time_sample(write: Callable[[int], object], tokens: int) -> Result:
    write(2)
    start = perf_counter()
    write(tokens)  # each token is read on the host, so a GPU has finished too
    return {"seconds": perf_counter() - start}


def our_sample(tokens: int, device: str, dtype: str) -> Result:
    from options import DeviceOptions
    from sample import Sampling, complete
    from utils import autocast

    options = DeviceOptions.model_validate({"init_from": "gpt2", "device": device, "dtype": dtype})
    model, tokenizer, place, _ = options.load()
    with autocast(place, dtype):
        return time_sample(lambda n: complete(model, [[THE]], Sampling(n, tokenizer.size, 0.8, 200), [0]), tokens)


def transformers_sample(tokens: int, device: str, dtype: str) -> Result:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=dtype).to(device)
    prompt = torch.tensor([[THE]], device=device)
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 200}
    return time_sample(lambda n: model.generate(prompt, max_new_tokens=n, min_new_tokens=n, **sampling), tokens)


def nanogpt_sample(tokens: int, checkout: str) -> Result:
    model = nanogpt_model(checkout, vocab_size=50257)  # its speed does not depend on the weights
    return time_sample(lambda n: model.generate(torch.tensor([[THE]]), n, 0.8, 200), tokens)


def our_tokenize(file: str, cache: str) -> Result:
    """From the text file to a token file on disk."""
    from tools import prepare

    arguments = ["configs/gpt2.yaml", f"cache_dir={cache}", "block_size=8"]
    prepare.main([*arguments, "train=README.md"])  # fetches the vocabulary
    start = perf_counter()
    prepare.main([*arguments, f"train={file}"])
    return {"seconds": perf_counter() - start}


def bare_tokenize(file: str) -> Result:
    """tiktoken is handed the text in memory, in pieces."""
    from data.files import cache_folder
    from data.tokenizer import load_tokenizer

    encoding = load_tokenizer("gpt2", cache_folder(None)).base.core
    with open(file, encoding="utf-8") as stream:
        pieces = list(iter(lambda: stream.read(1 << 18), ""))
    start = perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(encoding.encode_to_numpy, pieces))
    return {"seconds": perf_counter() - start}


if __name__ == "__main__":
    function, arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(globals()[function](**json.loads(arguments))))
