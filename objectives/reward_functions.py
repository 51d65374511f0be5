"""The rewards that GRPO can use: answer matching, a user's function, or a reward model."""

import inspect
import math
import numbers
import re
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from data.batch import Example
from data.chat import Chat
from data.files import explaining
from data.rows import unanswered
from data.vocabulary import model_tokenizer
from engine.build import load_model
from objectives.answers import matches
from objectives.base import Objective
from objectives.preferences import score_examples
from utils import UserError


def whole_answer(completion: str, about: dict) -> str:
    """With its start, if the prompt ends in one."""
    last = about["messages"][-1]
    return last["content"] + completion if last["role"] == "assistant" else completion


def answer_reward(completion: str, about: dict) -> float | None:
    verdicts = [matches(whole_answer(completion, about), answer) for answer in about["answers"]]
    return float(any(verdicts)) if verdicts else None


def user_reward(name: str) -> Callable:
    """`function(completion, ...)` is given those of the row's fields that it names, or all if it takes **fields."""
    file, _, function_name = name.rpartition(":")
    sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbours
    function = Path(file).is_file() and runpy.run_path(file).get(function_name)
    if not callable(function):
        raise UserError(f"reward_fn={name}, but there is no such file or function; write FILE.py:NAME")
    signature = inspect.signature(function)
    first, *others = signature.parameters or [""]
    spellings = {other.lower(): other for other in others}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())

    def judge(completion: str, about: dict) -> float | None:
        given = {"prompt": unanswered(about["messages"])[-1]["content"]} | about["row"]
        fields = {
            spellings.get(key.lower(), key): value
            for key, value in given.items()
            if key != first and (takes_all or key.lower() in spellings)
        }
        fix = "it takes the completion, then fields of the row"
        with explaining(f"{about['where']}: cannot call {name}", fix):
            signature.bind(completion, **fields)
        value = function(completion, **fields)
        if value is None:
            return None
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise UserError(f"{about['where']}: {name} returned {value!r}; return one finite number, or None")
        return float(value)

    return partial(map, judge)


def model_reward(name: str, task: Objective) -> Callable:
    source = task.run.keep("reward_model", name)
    if not source.arch.reward_head:
        raise UserError(f"reward_fn={name} is no reward model; train one with objective=reward")
    model, chat = load_model(source, task.device, task.dtype), Chat(model_tokenizer(source.name, source.folder))

    def example(completion: str, about: dict) -> Example:
        answer = {"role": "assistant", "content": whole_answer(completion, about)}
        return chat.last_answer([*unanswered(about["messages"]), answer], about["options"])

    return lambda *columns: score_examples(model, list(map(example, *columns)))


def load_rewards(task: Objective) -> dict[str, Callable]:
    """The rewards of `reward_fn` by their names in the log.

    A reward takes completions, and what data/examples.py knows of each one's prompt. It yields a number for each, or
    None for no judgement.
    """
    rewards: dict[str, Callable] = {}
    for name in task.config.reward_fn:
        if name == "answer":
            rewards[name] = partial(map, answer_reward)
        elif re.search(r"\.py(:|$)", name):
            rewards[name.rpartition(":")[2]] = user_reward(name)
        else:
            rewards["model"] = model_reward(name, task)
    if len(rewards) < len(task.config.reward_fn):
        raise UserError("reward_fn takes functions whose names differ, and at most one reward model; change it")
    return rewards
