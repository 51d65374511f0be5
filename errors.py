"""What is said when something goes wrong: a cause and its fix, on one line. A run that goes well needs none of this."""

import difflib
import inspect
import itertools
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import yaml
from pydantic import ValidationError

from trainer_config import (
    CHOICES,
    HELP,
    KEY_LINE,
    PRESETS,
    SECTION_OF,
    SECTIONS,
    Section,
    TrainerConfig,
    TrainingConfig,
)
from utils import HOME, UserError, printable, rank, say, warn, world_size

ROOMS = ("engine", "hf", "layers", "objectives")  # the folders that a copy of the core may lack
KEYS = [f"{section}.{name}" for name, section in SECTION_OF.items()]
# By our key, a pattern of the names that it has in other trainers, such as trl and LLaMA-Factory.
THEIR_NAMES = {
    "learning_rate": "lr", "max_iters": "max_steps", "epochs": "num_(train_)?epochs", "dtype": "computeType|[bf][fp]16",
    "timeout": "ddp_?[tT]imeout", "batch_size": "num_sequences|(micro|per_device_train)_batch_size",
    "compile": "booster|torch_compile", "train": "data(set)?(_name|_dir|_path)?|train_(file|dataset)",
    "val": "eval_dataset|validation_file", "val_fraction": "val_size", "text_field": "dataset_text_field",
    "block_size": "max_(seq_)?len(gth)?|cutoff_len|seq(uence)?_len", "beta": "pref_beta", "nll_loss_coef": "pref_ftx",
    "eval_interval": "eval_steps", "save_interval": "save_steps", "log_interval": "logging_steps",
    "warmup_iters": "warmup_steps", "lr_schedule": "lr_scheduler(_type)?", "optimizer": "optim", "objective": "stage",
    "grad_clip": "max_grad_norm", "beta1": "adam_beta1", "beta2": "adam_beta2", "out_dir": "output_dir",
    "init_from": "model(_name)?(_or_path)?|base_model|resume_from_checkpoint", "overwrite": "overwrite_output_dir",
    "activation_checkpointing": "gradient_checkpointing", "lora_rank": "(lora_)?r", "pack": "packing",
    "target_modules": "lora_target(_modules)?", "quantize": "quantization_bit|load_in_[48]bit",
    "mask_prompt": "(assistant|completion)_only_loss|train_on_(prompt|inputs)", "group_size": "num_generations",
    "max_new_tokens": "max_(completion_length|tokens)", "clip_eps": "epsilon", "template_args": "chat_template_kwargs",
    "chat_template": "template|chat_template_path", "strategy": "deepspeed|fsdp",
}  # fmt: skip
TYPO = 0.85  # how like one of our keys a name must be, to be taken for a slip of the hand
FEWEST = 5  # steps that it takes to tell what a usual loss is


def exit_with(error: Exception) -> NoReturn:
    """A mistake of the user's, or a failure of the machine, gets a line and exit code 1. A bug keeps its traceback."""
    text = str(error)
    if isinstance(error, ModuleNotFoundError):
        text = how_to_get(error)
    elif isinstance(error, UserError | OSError):
        pass
    elif re.search("out of memory|can't allocate memory|Failed to CUDA c?alloc|ALLOC_FAILED", text):
        text = (
            "out of memory; halve batch_size and double gradient_accumulation_steps, which is the same run; "
            "or try activation_checkpointing=true, strategy=zero3 or a smaller model"
        )
    elif "gloo" in text or isinstance(error, dist.DistError):
        text = f"lost contact with another rank ({' '.join(text.split())[-160:]}); go on with init_from=resume"
    else:
        raise error
    if rank():
        time.sleep(3)  # rank 0 has usually met the same error, and once is enough
    sys.exit(re.sub("(?m)^", "error: ", printable(text)))


def leave_at_once() -> None:
    if "trainlet.api" in sys.modules:  # the process is the caller's
        raise KeyboardInterrupt
    os._exit(130)


def how_to_get(error: ModuleNotFoundError) -> str:
    name = str(error.name).partition(".")[0]
    if name in ROOMS:
        return f"this needs the folder {name}/, which this copy of trainlet lacks; copy it into {HOME}"
    package = {"PIL": "pillow", "backports": "backports.zstd"}.get(name, name)
    return f"this needs the package {package}: {sys.executable} -m pip install {package}"


def name_list(names: Iterable[str]) -> str:
    """Weights' names for a message. Those that differ only in a number are shown once, with a * for it."""
    alike: dict[str, list[str]] = {}
    for name in sorted(names):
        alike.setdefault(re.sub(r"\.\d+(?=\.)", ".*", name), []).append(name)
    return ", ".join(pattern if len(group) > 1 else group[0] for pattern, group in alike.items())


def cannot_write(path: Path, error: OSError) -> Exception:
    """Name the file in the error of a full disk, which names none."""
    if error.filename and path.name not in str(error.filename):
        return error
    return UserError(f"cannot write {path} ({error.strerror or error}); make room or allow it, and run this again")


# ---- settings


def set_twice(node: yaml.MappingNode) -> yaml.YAMLError:
    keys = [key for key, _ in node.value]
    again = next(key for index, key in enumerate(keys) if key.value in [other.value for other in keys[:index]])
    return yaml.MarkedYAMLError(problem=f"{again.value} is set twice", problem_mark=again.start_mark)


def bad_yaml(error: Any, source: object) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{source} is nested too deeply; write sections of `key: value` lines")
    if not isinstance(error, yaml.MarkedYAMLError):
        return UserError(f"{source} is not UTF-8 text; save it as UTF-8")
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    return UserError(f"{source}, line {line}: {error.problem}; write each `key: value` once, indented by spaces")


def suggest(name: str, known: Iterable[str]) -> str:
    bare, name = {key.split(".")[-1]: key for key in known}, name.split(".")[-1]
    meant = [key for key in bare if re.fullmatch(THEIR_NAMES.get(key, key), name)]
    close = meant or difflib.get_close_matches(name, bare, 1, TYPO)
    return f"did you mean {bare[close[0]]}?" if close else "--help lists the keys"


def no_recipe(name: str, others: tuple) -> UserError:
    odd = " ".join([name, *others])
    return UserError(f"{odd} is no existing .yaml recipe, nor key=value; to train on a file, pass data.train=FILE")


def bad_section(section: str, path: object) -> UserError:
    if section in SECTIONS:
        return UserError(f"{path}: {section} must hold indented `key: value` lines")
    return UserError(f"{path}: unknown section {section}; {suggest(str(section), [*SECTIONS, *KEYS])}")


def bad_keys(failure: ValidationError, kind: Any) -> UserError:
    """All that is wrong comes at once, with a line for each key."""
    lines = {}
    for error in failure.errors():
        key = re.sub(r"\.(bool|literal.*)$", "", ".".join(map(str, error["loc"])))  # a key of two types fails twice
        reason = re.sub("^(Input|Value error,) |, unable.*| or instance.*", "", error["msg"])
        if error["type"] == "extra_forbidden":
            known = KEYS if kind is TrainerConfig else kind.model_fields
            lines[key] = f"unknown key {key.removeprefix('training.')}; {suggest(key, known)}"
        elif error["type"] == "value_error":
            lines[key] = reason
        elif error["type"] == "missing" or error["input"] is None:
            lines[key] = f"{key} has no value; give it one"
        else:
            lines[key] = f"{key} is {str(error['input'])[:60]!r}, but {reason[0].lower()}{reason[1:]}"
    return UserError("\n".join(lines.values()))


def check_effect(config: TrainerConfig, given: list[str], arguments: dict) -> None:
    """Refuse or note each of the `given` keys whose help names a condition that does not hold."""
    if "model.arch" in given and config.arch not in PRESETS:  # a stored model may outlive its preset
        raise UserError(f"model.arch is {config.arch!r}, but should be one of {', '.join(PRESETS)}")
    for key in given:
        if rule := re.match(r"(needs|for) ((\w+)(!?)=?(.*?)):", HELP.get(key.split(".")[1], "")):
            strength, condition, other, negated, choices = rule.groups()
            value = world_size() if other == "ranks" else getattr(config, other)
            holds = (str(value).lower() in choices.split(" or ")) != bool(negated) if choices else value
            is_custom = other in ("optimizer", "lr_schedule") and value not in CHOICES[other].split()  # it may read any
            if holds or is_custom:
                continue
            if strength == "needs" and key in arguments:
                raise UserError(f"{key} does nothing without {condition}; set that, or drop it")
            say(f"note: {key} does nothing without {condition}")


def check_rates(cfg: TrainingConfig) -> None:
    """A schedule starts and ends no higher than its peak."""
    for key in ("min_lr", "initial_lr") if cfg.decay_lr else ("initial_lr",):
        rate = getattr(cfg, key)
        if rate and rate > cfg.learning_rate:
            raise UserError(f"{key}={rate} is above learning_rate={cfg.learning_rate}; lower it")


def help_of(section: Any, name: str, field: Any) -> str:
    """The comment beside the key, and its choices."""
    source = "".join(inspect.getsource(kind) for kind in reversed(section.__mro__) if issubclass(kind, Section))
    usual = CHOICES.get(name, "") if section in SECTIONS.values() else ""
    choices = usual.split() or re.findall(r"'(\w+)'(?=[,\]])", str(field.annotation))
    return dict(re.findall(KEY_LINE, source)).get(name, "") + (f" ({', '.join(choices)})" if choices[1:] else "")


def default_of(field: Any) -> str:
    """As it would be typed."""
    return "..." if field.is_required() else yaml.safe_dump(field.default, default_flow_style=True).split("\n")[0]


def exit_with_help(usage: str | None, sections: dict = SECTIONS) -> NoReturn:
    lines = [usage or ""]
    for title, section in sections.items():
        lines.append(f"{title}:")
        for name, field in section.model_fields.items():
            lines.append(f"  {f'{name}={default_of(field)}':<34}{help_of(section, name, field)}")
    say("\n".join(lines))
    raise SystemExit(0)


# ---- training that goes wrong


def refuse_random_buffers(model: Any) -> None:
    """One that is not saved is made anew by whoever loads the run, and must then come out the same."""
    if unsaved := dict(model.named_buffers()).keys() - model.state_dict().keys():
        with torch.random.fork_rng(devices=[]):
            again = type(model)(model.arch.model_copy(update={"to_be_loaded": ("",)}))
        same = partial(torch.allclose, rtol=0, atol=0, equal_nan=True)
        if names := [name for name in unsaved if not same(model.get_buffer(name), again.get_buffer(name))]:
            raise UserError(f"no checkpoint would hold the random {name_list(names)}; drop its persistent=False")


def not_finite(step: int) -> UserError:
    return UserError(
        f"the loss or its gradient is not finite at step {step}; nothing from then on was saved: "
        "go on with init_from=resume and a lower lr_multiplier, which scales every rate"
    )


def say_worse(losses: dict[int, float]) -> None:
    say(
        f"this run ended worse than it began: val/loss went from {losses[0]:.4f} to {losses[max(losses)]:.4f}; "
        "start again with a lower lr_multiplier, or with fewer passes over the data"
    )


def check_step(step: int, loss: float, norm: float, state: Any, cfg: TrainingConfig) -> None:
    """Stop at a NaN, and warn of a spike. While that is in `state.spikes`, the last checkpoint before it is kept."""
    if not math.isfinite(loss) or not (math.isfinite(norm) or cfg.dtype == "float16"):  # whose scaler skips the step
        raise not_finite(step)
    recent = state.recent_losses
    still_the_last_one = state.spikes and step - state.spikes[-1][0] < len(recent)
    if len(recent) >= FEWEST and not still_the_last_one and loss > max(recent[-FEWEST:]):
        usual = statistics.median(recent)
        noise = statistics.fmean(abs(after - before) for before, after in itertools.pairwise(recent))
        margin = max(0.5, 0.3 * abs(usual), 6 * noise)
        if loss > usual + margin:
            state.spikes.append((step, usual + min(margin / 2, 0.1 * abs(usual) + noise)))
            warn(
                f"the loss jumped from about {usual:.3f} to {loss:.3f} at step {step}. The last checkpoint before "
                "that spike is kept until the loss is back; if it stays up, lower lr_multiplier"
            )
    now = statistics.median([*recent, loss][-FEWEST:])
    state.spikes = [(at, healed) for at, healed in state.spikes if step - at < FEWEST or now > healed]
