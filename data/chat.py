"""Conversations: the shapes that rows come in, and chat templates that turn them into tokens with marked targets."""

import json
import math
import os
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from data.batch import Example
from data.readers import UNREADABLE, BadRow
from data.tokenizer import IMAGE, Tokenizer
from trainer_config import DataConfig
from utils import UserError

Messages = list[dict[str, Any]]

# It needs no new tokens. The answer starts a line, so it is tokenized alike with and without the prompt.
DEFAULT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '') }}{% endfor %}"
TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
SPLIT, CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode reserves for use inside a program
NEARBY = 4  # messages on each side that may change how a template writes an answer
LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
LIST_FIELDS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
# What the readers below look at.
FIELDS = {
    *LIST_FIELDS, "instruction", "question", "input", "context", "history", "system", "system_prompt",
    "output", "response", "answer", "selected", "images", "image",
}  # fmt: skip


def choose_template(data: DataConfig, tokenizer: Tokenizer | None) -> str:
    if data.chat_template == "auto" and tokenizer and tokenizer.spec.get("chat_template"):
        return tokenizer.spec["chat_template"]
    if data.chat_template in ("auto", "none"):
        begin = "{{ bos_token }}" if tokenizer and tokenizer.start_ids else ""
        return begin + (PLAIN_TEMPLATE if data.chat_template == "none" else DEFAULT_TEMPLATE)
    if not Path(data.chat_template).is_file():
        raise UserError(f"chat_template={data.chat_template[:40]} is no file; use auto, none or a Jinja file")
    return Path(data.chat_template).read_text("utf-8-sig")


def as_messages(value: Any, role: str) -> Messages:
    """A string, a message or a list of messages, in OpenAI's or ShareGPT's spelling."""
    messages = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, dict) else {"role": role, "content": item}
        speaker, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(IMAGE if "image" in str(part.get("type")) else part.get("text") or "" for part in content)
        if type(content) is int or (type(content) is float and math.isfinite(content)):
            content = str(content)
        if message.get("tool_calls"):
            raise BadRow("tool calls are not read; write them into the content")
        if not isinstance(speaker, str) or not isinstance(content, str) or UNREADABLE.search(content):
            raise BadRow(f"a message needs a role and text content, and {ascii(item)[:60]} lacks one")
        speaker = ROLES.get(speaker.lower(), speaker.lower())
        if speaker not in ("system", "user", "assistant", "tool", "developer"):
            raise BadRow(f"the role {speaker!r} is none of system, user, assistant and tool")
        messages.append({"role": speaker, "content": content} | ({"weight": 0} if message.get("weight") == 0 else {}))
    return messages


def with_lists(row: Any) -> Any:
    """A CSV cell, and often a Parquet one, holds its messages as JSON text."""
    for name in LIST_FIELDS if isinstance(row, dict) else ():
        if isinstance(row.get(name), str) and LIST_AS_TEXT.match(row[name]):
            try:
                row = row | {name: json.loads(row[name])}
            except json.JSONDecodeError:
                raise BadRow(f"{name} holds messages as text that is not JSON (write them with json.dumps)") from None
    return row


def first_of(row: dict[str, Any], *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def with_system(row: dict[str, Any], messages: Messages) -> Messages:
    system = first_of(row, "system", "system_prompt")
    return (
        as_messages(system, "system") if system and not (messages and messages[0]["role"] == "system") else []
    ) + messages


def read_turns(row: Any) -> Messages:
    """All that a row has before its answer fields: for `messages` and ShareGPT rows, the whole conversation."""
    if not isinstance(row, dict):
        raise BadRow(f"{ascii(row)[:40]} is no object with fields")
    given = first_of(row, "messages", "conversations", "instruction", "prompt", "question")
    if not isinstance(given, list | dict):
        texts = [
            as_messages(part, "user")[0]["content"]
            for part in (given, row.get("input"), row.get("context"))
            if part not in (None, "")
        ]
        given = "\n\n".join(texts) if texts or given is not None else []
    history = row.get("history") or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [question, answer]")
    earlier = [
        message for pair in history for message in as_messages(pair[0], "user") + as_messages(pair[1], "assistant")
    ]
    return earlier + as_messages(given, "user")


def unanswered(messages: Messages) -> Messages:
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def read_prompt(row: Any) -> Messages:
    """What the assistant is to answer."""
    row = with_lists(row)
    is_pair = isinstance(row, dict) and row.get("rejected") is not None
    return unanswered(read_pair(row)[0] if is_pair else with_system(row, read_turns(row)))


def read_conversation(row: Any) -> Messages:
    row = with_lists(row)
    messages = read_turns(row)
    answer = first_of(row, "completion", "output", "response", "answer")
    if answer is None and row.get("rejected") is not None:
        return read_pair(row)[0]
    if messages and answer is not None:
        turns = as_messages(answer, "assistant")
        if messages[-1]["role"] != "assistant":
            messages += turns
        elif turns and row.get("completion") is not None:  # the prompt began the answer
            messages[-1]["content"] += turns[0]["content"]
    if not any(message["role"] == "assistant" for message in messages):
        shapes = "messages, conversations, instruction and output, or prompt and completion"
        raise BadRow(f"no assistant turn in {', '.join(row)}: use {shapes}")
    return with_system(row, messages)


def read_transcript(text: str) -> Messages:
    """hh-rlhf's form, in which turns begin with `Human:` and `Assistant:` after an empty line."""
    _, *parts = TRANSCRIPT_TURN.split(text)
    return as_messages(
        [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)], ""
    )


def read_pair(row: Any) -> tuple[Messages, Messages]:
    """The chosen and the rejected conversation. Each side may repeat the prompt, or leave it out."""
    row = with_lists(row)
    prompt, chosen, rejected = unanswered(read_turns(row)), first_of(row, "chosen", "selected"), row.get("rejected")
    if chosen is None or rejected is None:
        raise BadRow(f"a pair needs chosen (or selected) and rejected, and this has {', '.join(row)}")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        if TRANSCRIPT_TURN.match(chosen):
            chosen, rejected = read_transcript(chosen), read_transcript(rejected)
        elif (cut := os.path.commonprefix([chosen, rejected]).rfind(" ")) > 0:  # the shared start is the prompt
            prompt, chosen, rejected = as_messages(chosen[:cut], "user"), chosen[cut:], rejected[cut:]

    def whole(side: Messages) -> Messages:
        # A prompt given as text beside whole conversations only repeats part of them.
        repeats = side and side[0]["role"] != "assistant" and (len(prompt) == 1 or side[:1] == prompt[:1])
        side = side if repeats else prompt + side
        if not side or side[-1]["role"] != "assistant" or not any(message["role"] == "user" for message in side):
            raise BadRow("chosen and rejected each need a prompt, and must end with the assistant's answer")
        return with_system(row, side)

    return whole(as_messages(chosen, "assistant")), whole(as_messages(rejected, "assistant"))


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
        raise UserError(f"the chat template is no valid Jinja ({error}); fix it, or set chat_template=FILE") from None


class Chat:
    """Turns conversations into tokens, by a tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = compile_template(tokenizer.spec.get("chat_template") or DEFAULT_TEMPLATE)
        self.special = re.compile("|".join(map(re.escape, tokenizer.specials)))
        probe = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], marked=True)
        turn_end = self.special.search(probe, probe.rfind(CLOSE))
        if CLOSE not in probe or not turn_end:
            raise UserError("the chat template must write each answer and then an end token such as eos_token; fix it")
        self.stop_ids = sorted({tokenizer.end_id, tokenizer.specials[turn_end[0]]})

    def render(self, messages: Messages, marked: bool = False, prompt: bool = False) -> str:
        """With `marked`, CLOSE follows each answer."""
        shown = []
        for message in messages:  # SPLIT keeps a special token's name in a message from becoming that token
            text = re.sub(f"[{SPLIT}-{CLOSE}]", "", message["content"])
            text = self.special.sub(lambda name: name[0][0] + SPLIT + name[0][1:], text)
            shown.append(message | {"content": text + CLOSE if marked and message["role"] == "assistant" else text})
        tokens = {"eos_token": self.tokenizer.end_token, "bos_token": self.tokenizer.spec.get("begin") or ""}
        try:
            return self.template.render(messages=shown, add_generation_prompt=prompt, **tokens)
        except BadRow:
            raise
        except Exception as error:  # a template can raise whatever Python does
            raise UserError(f"the chat template fails ({error}); fix it, or set chat_template=FILE") from None

    def ids(self, text: str) -> np.ndarray:
        return np.concatenate([self.tokenizer.encode(part, specials=True) for part in text.split(SPLIT)]).astype(
            np.int32
        )

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens after which the assistant speaks."""
        return self.ids(self.render(messages, prompt=True)).tolist() or [self.tokenizer.end_id]

    def marked_text(self, messages: Messages) -> tuple[str, dict[int, int]]:
        """The conversation as text, and for each answer's place among the messages, where in the text it stops."""
        marked = self.render(messages, marked=True)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        stops = [mark.start() - count for count, mark in enumerate(re.finditer(CLOSE, marked))]
        if len(stops) != len(turns):
            raise BadRow("the chat template does not write each answer once")
        return marked.replace(CLOSE, ""), dict(zip(turns, stops, strict=True))

    def answer_length(self, messages: Messages, turn: int, text: str, stops: dict[int, int]) -> int:
        """An answer is all that follows the prompt which asks for it, be that an empty <think> or a space."""
        if turn > 4 * NEARBY:  # the first and the nearest turns tell as much, and keep the time linear
            head = NEARBY + turn % 2  # an even number is left out, so that the roles still alternate
            short = messages[:head] + messages[turn - NEARBY : turn + NEARBY]
            return self.answer_length(short, head + NEARBY, *self.marked_text(short))
        stop, earliest = stops[turn], max((stops[before] for before in range(turn) if before in stops), default=0)
        prompt = self.render(messages[:turn], prompt=True) if turn else ""
        start = len(os.path.commonprefix([prompt, text[: min(stop, len(prompt))]]))
        if start <= earliest:  # the template rewrote the turns before, so go by the answer's own length
            start = max(earliest, stop - len(messages[turn]["content"]))
        return stop - start

    def example(self, messages: Messages, last_only: bool = False) -> Example:
        """The conversation's tokens, with weight 1 on the assistant's (or its last turn's) and on their end token."""
        text, stops = self.marked_text(messages)
        if text != self.render(messages):  # the template trims answers, which the mark prevented
            messages = [m | {"content": m["content"].rstrip()} if m["role"] == "assistant" else m for m in messages]
            text, stops = self.marked_text(messages)
        ids = self.ids(text)
        weights = np.zeros(len(ids), np.float32)
        # A place just after a special token, where tokenizing may start afresh: in the text, and in the ids.
        at, done = 0, 0
        for turn in list(stops)[-1:] if last_only else stops:
            stop = stops[turn]
            start = stop - self.answer_length(messages, turn, text, stops)
            if start < at:
                at, done = 0, 0
            before = self.ids(text[at:start])[: len(ids) - done]
            same = before == ids[done : done + len(before)]
            first = done + (len(same) if same.all() else int(same.argmin()))  # a token may straddle the border
            turn_end = self.special.search(text, stop)
            last = done + len(self.ids(text[at : turn_end.end() if turn_end else stop]))
            weights[max(1, first) : last] = messages[turn].get("weight", 1)
            if turn_end:
                at, done = turn_end.end(), last
        return Example(ids, weights)
