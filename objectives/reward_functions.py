"""The rewards that GRPO can use: answer matching, a user's function, or a reward model."""

import inspect
import math
import numbers
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from data.chat import Chat
from data.rows import unanswered
from data.vocabulary import model_tokenizer
from engine.build import load_model
from engine.trained import TrainedModel
from objectives.answers import matches
from objectives.reward_model import score_examples
from utils import UserError

# From completions, and what data/examples.py knows of each one's prompt, to a number each, or None for no judgement.
RewardFunction = Callable[[list[str], list[dict]], Sequence[float | None]]


def answer_reward(completions: list[str], rows: list[dict]) -> list[float | None]:
    return [
        float(any(matches(begun(about) + text, answer) for answer in about["answers"])) if about["answers"] else None
        for text, about in zip(completions, rows, strict=True)
    ]


def begun(about: dict) -> str:
    """The start of the answer, if the prompt ends in one."""
    return about["messages"][-1]["content"] if about["messages"][-1]["role"] == "assistant" else ""


class UserReward:
    """`function(completion, ...)` is given those of the row's fields that it names, or all if it takes **fields."""

    def __init__(self, name: str) -> None:
        file, _, function_name = name.rpartition(":")
        if not Path(file).is_file():
            raise UserError(f"reward_fn={name}: there is no file {file or name}; write FILE.py:FUNCTION")
        sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbours
        function = runpy.run_path(file).get(function_name)
        if not callable(function):
            raise UserError(f"{file} defines no function {function_name}; check reward_fn")
        self.name, self.function, self.signature = name, function, inspect.signature(function)
        self.first, *others = self.signature.parameters or [""]
        self.spellings = {other.lower(): other for other in others}
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())

    def takes(self, field: str) -> bool:
        return field != self.first and (self.takes_all or field.lower() in self.spellings)

    def judge(self, completion: str, about: dict) -> float | None:
        given = {"prompt": unanswered(about["messages"])[-1]["content"]} | about["row"]
        fields = {self.spellings.get(key.lower(), key): value for key, value in given.items() if self.takes(key)}
        try:
            self.signature.bind(completion, **fields)
        except TypeError as error:
            raise UserError(
                f"{about['where']}: cannot call {self.name} ({error}); it takes the completion, then fields of the row"
            ) from None
        value = self.function(completion, **fields)
        if value is None:
            return None
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise UserError(f"{about['where']}: {self.name} returned {value!r}; return one finite number, or None")
        return float(value)

    def __call__(self, completions: list[str], rows: list[dict]) -> list[float | None]:
        return list(map(self.judge, completions, rows))


def is_function(name: str) -> bool:
    return bool(re.search(r"\.py(:|$)", name))


def short_name(name: str) -> str:
    if is_function(name):
        return name.rpartition(":")[2]
    return name if name == "answer" else "model"


def short_names(names: list[str]) -> list[str]:
    """For the log. A run holds on to one reward model, so there can be no second."""
    short = list(map(short_name, names))
    if len(set(short)) < len(short):
        raise UserError("reward_fn takes functions whose names differ, and at most one reward model; change it")
    return short


def load_reward(
    name: str, keep: Callable[[str, str], TrainedModel], device: torch.device, dtype: str
) -> RewardFunction:
    """The reward that `reward_fn` names. `keep` is the run's, and opens a reward model."""
    if name == "answer":
        return answer_reward
    if is_function(name):
        return UserReward(name)
    source = keep("reward_model", name)
    if not source.arch.reward_head:
        raise UserError(f"reward_fn={name} is no reward model; train one with objective=reward")
    model, chat = load_model(source, device, dtype), Chat(model_tokenizer(source.name, source.folder))

    def reward(texts: list[str], rows: list[dict]) -> list[float]:
        examples = []
        for text, about in zip(texts, rows, strict=True):
            talk = [*unanswered(about["messages"]), {"role": "assistant", "content": begun(about) + text}]
            examples.append(chat.last_answer(talk, about["options"]))
        return score_examples(model, examples)

    return reward
