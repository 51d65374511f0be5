"""The other side of each benchmark, run in a process of its own: python -m bench.peers JOB JSON.

A job prints its result as a last line of JSON. `trainer` instead prints what nanoGPT's train.py does.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bench.reward import letters
from engine.hardware import pick_dtype
from utils import HOME, require

Result = dict[str, float]
NATIVE = pick_dtype("auto", torch.device("cpu"))


def windows_loss(
    logits_of: Callable[[torch.Tensor], torch.Tensor], file: str, block_size: int, batch: int = 64
) -> float:
    """The mean loss over a whole token file, in consecutive windows, as `eval_tokens=0` takes it."""
    ids = torch.from_numpy(np.fromfile(file, np.uint16).astype(np.int64))
    rows = [ids[start : start + block_size + 1] for start in range(0, len(ids) - 1, block_size)]
    batches = [*torch.stack(rows[:-1]).split(batch), rows[-1][None]]
    with torch.no_grad():
        sums = [
            F.cross_entropy(logits_of(b[:, :-1].contiguous()).flatten(0, 1), b[:, 1:].flatten(), reduction="sum")
            for b in batches
        ]
    return float(sum(sums)) / (len(ids) - 1)


def nanogpt_loss(checkout: str, out_dir: str, val: str) -> Result:
    code, saved = runpy.run_path(f"{checkout}/model.py"), torch.load(f"{out_dir}/ckpt.pt", "cpu", weights_only=True)
    model = code["GPT"](code["GPTConfig"](**saved["model_args"])).eval()
    model.load_state_dict({name.removeprefix("_orig_mod."): value for name, value in saved["model"].items()})
    return {"loss": windows_loss(lambda ids: model(ids, ids)[0], val, model.config.block_size)}


def trainer_loss(out_dir: str, val: str) -> Result:
    model = require("transformers").GPT2LMHeadModel.from_pretrained(out_dir)
    return {"loss": windows_loss(lambda ids: model(ids).logits, val, model.config.n_positions)}


def nanochat(folder: str, scale: float, device: str, **job: Any) -> Result:
    from bench import nanochat_peer
    from bench.dial_runs import CONTEXT, training_time

    model, seconds = nanochat_peer.train(folder=folder, scale=scale, device=device, **job)
    result = {"seconds": training_time(seconds), "rate scale": scale}
    result["loss"] = windows_loss(lambda ids: model(ids.to(device)).cpu(), f"{folder}/val.bin", CONTEXT, batch=16)
    return result | {"M parameters": sum(weight.numel() for weight in model.parameters()) / 1e6}


def write_rows(**job: Any) -> Result:
    from bench import nanochat_peer

    return nanochat_peer.write_rows(**job)


def step_printer() -> Any:
    class Printer(require("transformers").TrainerCallback):  # type: ignore[misc]
        """Prints Trainer's progress in the words of nanoGPT's."""

        clock = time.perf_counter()

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **rest: Any) -> None:
            if "loss" in logs:
                elapsed, self.clock = time.perf_counter() - self.clock, time.perf_counter()
                print(
                    f"iter {state.global_step}: loss {logs['loss']:.4f}, "
                    f"time {1000 * elapsed / args.logging_steps:.2f}ms",
                    flush=True,
                )
            if "eval_loss" in logs:
                print(f"step {state.global_step}: val loss {logs['eval_loss']:.4f}", flush=True)
                self.clock = time.perf_counter()

    return Printer()


def trainer(**cfg: Any) -> None:
    """transformers' Trainer, given nanoGPT's settings and token files."""
    transformers, block = require("transformers"), cfg["block_size"]
    config = transformers.GPT2Config(
        vocab_size=cfg["vocab_size"], n_positions=block, bos_token_id=0, eos_token_id=0, use_cache=False,
        **{key: cfg[key] for key in ("n_layer", "n_head", "n_embd")},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), cfg["dropout"]),
    )  # fmt: skip

    def rows(split: str) -> list[dict[str, torch.Tensor]]:
        ids = torch.from_numpy(np.fromfile(f"{cfg['dataset']}/{split}.bin", np.uint16).astype(np.int64))
        return [{"input_ids": row, "labels": row} for row in ids.unfold(0, block, block)]

    evaluates = cfg["eval_interval"] < cfg["max_iters"]
    arguments = transformers.TrainingArguments(
        cfg["out_dir"], per_device_train_batch_size=cfg["batch_size"], max_steps=cfg["max_iters"],
        gradient_accumulation_steps=cfg["gradient_accumulation_steps"], learning_rate=cfg["learning_rate"],
        warmup_steps=cfg["warmup_iters"], lr_scheduler_type="cosine", adam_beta2=cfg["beta2"], weight_decay=0.1,
        logging_steps=cfg["log_interval"], save_strategy="no", report_to="none", disable_tqdm=True,
        eval_strategy="steps" if evaluates else "no", eval_steps=cfg["eval_interval"],
        use_cpu=cfg["device"] == "cpu", bf16=cfg["dtype"] == "bfloat16", torch_compile=cfg["compile"],
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(
        model, arguments, train_dataset=rows("train"), eval_dataset=rows("val"), callbacks=[step_printer()]
    ).train()
    model.save_pretrained(cfg["out_dir"])


def sample(side: str, tokens: int, checkout: str = "", dtype: str = "float32", device: str = "cpu") -> Result:
    """Seconds to write `tokens` tokens with GPT-2, loading aside."""
    prompt = torch.tensor([[464]], device=device)
    if side == "ours":
        from engine.build import load_model
        from engine.generate import Sampling, complete
        from engine.hardware import autocast, tune
        from engine.source import open_source

        tune(prompt.device)
        ours = load_model(open_source("gpt2"), prompt.device, dtype)
        write = autocast(prompt.device, dtype)(
            lambda n: complete(ours, prompt.tolist(), Sampling(n, 50257, 0.8, 200), [0])
        )
    elif side == "nanogpt":
        code = runpy.run_path(f"{checkout}/model.py")
        model = code["GPT"](code["GPTConfig"](vocab_size=50257)).eval()  # its speed does not depend on the weights
        write = lambda n: model.generate(prompt, n, 0.8, 200)  # noqa: E731
    else:
        model = require("transformers").AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=dtype)
        model.to(device)
        options = {"do_sample": True, "temperature": 0.8, "top_k": 200}
        write = lambda n: model.generate(prompt, max_new_tokens=n, min_new_tokens=n, **options)  # noqa: E731
    with torch.inference_mode():
        write(2)
        start = time.perf_counter()
        write(tokens)  # both sides read each token on the host, so a GPU has finished too
    return {"seconds": time.perf_counter() - start}


def tokenize(side: str, file: str, cache: str) -> Result:
    """Ours goes from the file to a token file on disk. Bare tiktoken is handed the text in memory, in pieces."""
    from data.readers import Reader
    from data.sources import data_sources
    from data.tokenizer import load_tokenizer
    from data.tokens import open_stream, usable_cores
    from engine.settings import make_config

    tokenizer = load_tokenizer("gpt2", Path(cache))
    pieces = [] if side == "ours" else list(Reader().pieces(Path(file)))
    start = time.perf_counter()
    if side == "ours":
        source = data_sources(make_config({"data.train": file, "outputs.cache_dir": cache}))[""]
        open_stream(source.train, source, tokenizer)
    else:
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(tokenizer.base.core.encode_to_numpy, pieces))
    return {"seconds": time.perf_counter() - start}


def overhead(arguments: list[str], out_dir: str) -> Result:
    """The share of training time that is not the forward pass, the backward pass, clipping or the optimiser."""
    import engine.optimizers
    from engine.torch_private import quick_start
    from model import Model

    spans: list[tuple[float, float]] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            if torch.is_grad_enabled():  # not in the last evaluation
                spans.append((start, time.perf_counter()))
            return result

        return call

    for owner, name in (
        (Model, "forward"),
        (torch.Tensor, "backward"),
        (torch.nn.utils, "clip_grad_norm_"),
        (quick_start(torch.optim.AdamW), "step"),
        (quick_start(engine.optimizers.Muon), "step"),
    ):
        setattr(owner, name, timed(getattr(owner, name)))
    runpy.run_path(str(HOME / "train.py"))["main"]([*arguments, f"out_dir={out_dir}", "eval_interval=1e6"])
    return {"share": 1 - sum(stop - start for start, stop in spans) / (spans[-1][1] - spans[0][0])}


def trl(
    objective: str,
    model: str,
    rows: str,
    out_dir: str,
    steps: int,
    batch_size: int,
    device: str,
    options: dict[str, Any],
) -> Result:
    """Seconds per step of trl's SFT, DPO or GRPO with LoRA, after two steps of warm-up."""
    transformers, library, peft = require("transformers"), require("trl"), require("peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    data = require("datasets").Dataset.from_list([json.loads(line) for line in Path(rows).read_text().splitlines()])
    config, kind = (getattr(library, objective.upper() + name) for name in ("Config", "Trainer"))
    if objective == "grpo":
        kind = partial(kind, reward_funcs=lambda completions, **_: list(map(letters, completions)))
    attention, dtype = options.pop("attention", "sdpa"), pick_dtype("auto", torch.device(device))
    arguments = config(
        out_dir, per_device_train_batch_size=batch_size, max_steps=steps, learning_rate=1e-4,
        use_cpu=device == "cpu", bf16=dtype == "bfloat16", gradient_checkpointing=False, logging_steps=steps,
        save_strategy="no", report_to="none", disable_tqdm=True, **options,
    )  # fmt: skip
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation=attention)
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):  # type: ignore[name-defined]
        """Notes when each step ends."""

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

    kind(
        loaded, args=arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora, callbacks=[Clock()]
    ).train()
    return {"seconds": (marks[-1] - marks[1]) / (len(marks) - 2)}


if __name__ == "__main__":
    jobs: list[Callable[..., Result | None]] = [nanogpt_loss, trainer_loss, trainer, sample, tokenize, overhead, trl]
    jobs += [nanochat, write_rows]
    print("\n" + json.dumps({job.__name__: job for job in jobs}[sys.argv[1]](**json.loads(sys.argv[2])) or {}))
