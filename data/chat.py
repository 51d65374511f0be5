"""Conversations: the shapes that rows come in, and chat templates that turn them into tokens with marked targets."""

import json
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from data.batch import Example
from data.files import ROW_SUFFIXES, DataSource, kind
from data.readers import UNREADABLE, BadRow, Reader
from data.tokenizer import Tokenizer
from trainer_config import DataConfig, TrainerConfig
from utils import UserError

Messages = list[dict[str, Any]]

IMAGE = "<image>"
# It needs no new tokens. The answer starts a line, so it is tokenized alike with and without the prompt.
DEFAULT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '') }}{% endfor %}"
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
SPLIT, OPEN, CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"  # noncharacters, which Unicode reserves for use inside a program


def choose_template(data: DataConfig, own: str | None) -> str:
    if data.chat_template in ("auto", "none"):
        return PLAIN_TEMPLATE if data.chat_template == "none" else own or DEFAULT_TEMPLATE
    if not Path(data.chat_template).is_file():
        raise UserError(f"chat_template={data.chat_template[:40]} is no file; use auto, none or a Jinja file")
    return Path(data.chat_template).read_text("utf-8-sig")


def holds_conversations(config: TrainerConfig, sources: dict[str, DataSource]) -> bool:
    """Distillation takes either kind of data, and goes by the first row."""
    if config.training.objective != "distill":
        return config.training.objective != "pretrain"
    source = next(iter(sources.values()))
    if kind(source.train[0]) not in ROW_SUFFIXES:
        return False
    _, row = next(Reader(source.encoding, source.skip_bad_rows).rows(source.train[0]), ("", None))
    return isinstance(row, dict) and source.text_field not in row


def as_messages(value: Any, role: str) -> Messages:
    """A string, a message or a list of messages, in OpenAI's or ShareGPT's spelling."""
    messages = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, dict) else {"role": role, "content": item}
        speaker, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(IMAGE if "image" in str(part.get("type")) else part.get("text") or "" for part in content)
        content = str(content) if type(content) in (int, float) else content
        if not isinstance(speaker, str) or not isinstance(content, str) or UNREADABLE.search(content):
            raise BadRow(f"a message needs a role and text content, and {ascii(item)[:60]} lacks one")
        speaker = ROLES.get(speaker.lower(), speaker.lower())
        if speaker not in ("system", "user", "assistant", "tool", "developer"):
            raise BadRow(f"the role {speaker!r} is none of system, user, assistant and tool")
        messages.append({"role": speaker, "content": content})
    return messages


def first_of(row: dict[str, Any], *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def read_prompt(row: Any) -> Messages:
    """All that a row has before its answer fields: for `messages` and ShareGPT rows, the whole conversation."""
    if not isinstance(row, dict):
        raise BadRow(f"{ascii(row)[:40]} is no object with fields")
    if (instruction := row.get("instruction")) is not None:
        given = f"{instruction}\n\n{row['input']}" if row.get("input") else instruction
    else:
        given = first_of(row, "messages", "conversations", "prompt", "question")
    messages = [] if given is None else as_messages(given, "user")
    has_system = messages and messages[0]["role"] == "system"
    return (as_messages(row["system"], "system") if row.get("system") and not has_system else []) + messages


def read_conversation(row: Any) -> Messages:
    messages = read_prompt(row)
    answer = first_of(row, "completion", "output", "response", "answer", "chosen")
    if messages and messages[-1]["role"] != "assistant" and answer is not None:
        messages += as_messages(answer, "assistant")
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow(
            f"no assistant turn in {', '.join(row)}: "
            "use messages, conversations, instruction and output, or prompt and completion"
        )
    return messages


def read_pair(row: Any) -> tuple[Messages, Messages]:
    """The chosen and the rejected conversation. Each side may repeat the prompt, or leave it out."""
    prompt = read_prompt(row)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    chosen, rejected = first_of(row, "chosen", "selected"), row.get("rejected")
    if chosen is None or rejected is None:
        raise BadRow(f"a pair needs chosen (or selected) and rejected, and this has {', '.join(row)}")
    if (
        not prompt and isinstance(chosen, str) and isinstance(rejected, str)
    ):  # whole transcripts: the shared start is the prompt
        shared = next(
            (i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b),
            min(len(chosen), len(rejected)),
        )
        cut = max(0, chosen.rfind(" ", 0, shared))
        prompt, chosen, rejected = as_messages(chosen[:cut], "user"), chosen[cut:], rejected[cut:]
    sides = [as_messages(side, "assistant") for side in (chosen, rejected)]
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise BadRow("chosen and rejected must each end with the assistant's answer")
    first, second = (prompt + side if side[0]["role"] == "assistant" else side for side in sides)
    return first, second


@lru_cache
def compile_template(source: str) -> Any:
    """As transformers does it. A template is someone else's code, so it runs in Jinja's sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise BadRow(f"the chat template refuses it: {message}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # A fixed date, so that a resume on another day sees the same tokens.
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime(2026, 1, 1).strftime}
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    try:
        return sandbox.from_string(re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", source))
    except TemplateError as error:
        raise UserError(f"the chat template is no valid Jinja ({error}); mend it, or set chat_template=FILE") from None


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.template = (
            tokenizer,
            compile_template(tokenizer.spec.get("chat_template") or DEFAULT_TEMPLATE),
        )
        self.special = re.compile("|".join(map(re.escape, tokenizer.specials)))
        probe = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], marked=True)
        turn_end = self.special.search(probe, probe.rfind(CLOSE))
        if CLOSE not in probe or not turn_end:
            raise UserError("the chat template must write each answer and then an end token such as eos_token; mend it")
        self.stop_ids = sorted({tokenizer.end_id, tokenizer.specials[turn_end[0]]})

    def render(self, messages: Messages, marked: bool = False, prompt: bool = False) -> str:
        """With `marked`, each answer stands between OPEN and CLOSE."""
        shown = []
        for message in messages:  # SPLIT keeps a special token's name in a message from becoming that token
            text = re.sub(f"[{SPLIT}-{CLOSE}]", "", message["content"])
            text = self.special.sub(lambda name: name[0][0] + SPLIT + name[0][1:], text)
            shown.append(
                message | {"content": OPEN + text + CLOSE if marked and message["role"] == "assistant" else text}
            )
        tokens = {"eos_token": self.tokenizer.end_token, "bos_token": self.tokenizer.spec.get("begin") or ""}
        return self.template.render(messages=shown, add_generation_prompt=prompt, **tokens)

    def ids(self, text: str) -> np.ndarray:
        return np.concatenate([self.tokenizer.encode(part, specials=True) for part in text.split(SPLIT)]).astype(
            np.int32
        )

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens after which the assistant speaks."""
        return self.ids(self.render(messages, prompt=True)).tolist() or [self.tokenizer.end_id]

    def example(self, messages: Messages, last_only: bool = False) -> Example:
        """The conversation's tokens, with weight 1 on the assistant's (or its last turn's) and on their end token."""
        text, marked = self.render(messages), self.render(messages, marked=True)
        if re.sub(f"[{OPEN}{CLOSE}]", "", marked) != text:  # the template trims answers, which the marks prevented
            marked = self.render(
                [m | {"content": m["content"].strip()} if m["role"] == "assistant" else m for m in messages],
                marked=True,
            )
            text = re.sub(f"[{OPEN}{CLOSE}]", "", marked)
        ids, spans = self.ids(text), list(enumerate(re.finditer(f"(?s){OPEN}.*?{CLOSE}", marked)))
        weights = np.zeros(len(ids), np.float32)
        for index, span in spans[-1:] if last_only else spans:
            start, stop = span.start() - 2 * index, span.end() - 2 * index - 2
            turn_end, before = self.special.search(text, stop), self.ids(text[:start])[: len(ids)]
            first = int(np.argmin([*(before == ids[: len(before)]), False]))  # a token may straddle the border
            weights[max(1, first) : len(self.ids(text[: turn_end.end() if turn_end else stop]))] = 1
        return Example(ids, weights)
