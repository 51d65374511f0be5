"""The rewards that GRPO can use: answer matching, a user's function, or a reward model."""

import inspect
import math
import numbers
import re
import runpy
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from data.chat import Chat
from data.vocabulary import model_tokenizer
from engine.build import load_model
from objectives.reward_model import score_examples
from storage.trained import TrainedModel
from utils import UserError

# From completions, and for each its prompt's `row`, `messages` and `where`, to one number each.
RewardFunction = Callable[[list[str], list[dict[str, Any]]], list[float]]
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+/[1-9]\d*|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def matches(completion: str, answer: object) -> bool:
    """What follows `####` counts, as in GSM8K. A numeric answer is compared with the number right after that mark,
    or else the completion's last; any other answer with the whole text, ignoring case."""
    wanted, completion = str(answer).rpartition("####")[2].strip(), completion.replace("\u2212", "-")
    if not NUMBER.fullmatch(wanted):
        return completion.rpartition("####")[2].strip().rstrip(".").casefold() == wanted.rstrip(".").casefold()
    found = re.findall(rf"####[\s$]*({NUMBER.pattern})", completion) or NUMBER.findall(completion)
    return bool(found) and Fraction(found[-1].replace(",", "")[:100]) == Fraction(wanted.replace(",", ""))


def user_reward(name: str) -> RewardFunction:
    """`function(completion, ...)` is given those of the row's fields that it names, or all if it takes **fields."""
    file, _, function_name = name.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"reward_fn={name}: there is no file {file or name}; write FILE.py:FUNCTION")
    sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbours
    function = runpy.run_path(file).get(function_name)
    if not callable(function):
        raise UserError(f"{file} defines no function {function_name}; check reward_fn")
    signature = inspect.signature(function)
    first, *others = signature.parameters or [""]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())

    def reward(completion: str, about: dict[str, Any]) -> float:
        fields = {"prompt": about["messages"][-1]["content"]} | about["row"]
        fields = {key: value for key, value in fields.items() if key != first and (takes_all or key in others)}
        try:
            signature.bind(completion, **fields)
        except TypeError as error:
            raise UserError(
                f"{about['where']}: cannot call {name} ({error}); it takes the completion, then fields of the row"
            ) from None
        value = function(completion, **fields)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UserError(f"{about['where']}: {name} returned {value!r}; return one finite number")
        return float(value)

    return lambda completions, rows: list(map(reward, completions, rows))


def load_reward(
    name: str, keep: Callable[[str, str], TrainedModel], device: torch.device, dtype: str
) -> RewardFunction:
    """The reward that `reward_fn` names. `keep` is the run's, and opens a reward model."""
    if name == "answer":
        return lambda texts, rows: [
            float(matches(text, about["row"]["answer"])) for text, about in zip(texts, rows, strict=True)
        ]
    if re.search(r"\.py(:|$)", name):
        return user_reward(name)
    source = keep("reward_model", name)
    if not source.arch.reward_head:
        raise UserError(f"reward_fn={name} is no reward model; train one with objective=reward")
    model, chat = load_model(source, device, dtype), Chat(model_tokenizer(source.name, source.folder))

    def reward(texts: list[str], rows: list[dict[str, Any]]) -> list[float]:
        talks = [
            [*about["messages"], {"role": "assistant", "content": text}]
            for text, about in zip(texts, rows, strict=True)
        ]
        return score_examples(model, [chat.example(talk) for talk in talks])

    return reward
