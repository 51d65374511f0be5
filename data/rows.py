"""The shapes that conversations, pairs and prompts have as rows of a table."""

import os
import re
import string
from typing import Any

from data.messages import (
    Message,
    Messages,
    as_flag,
    as_list,
    as_messages,
    as_text,
    as_tools,
    from_json,
    read_templated,
    unread_keys,
)
from data.readers import BadRow, is_blank

TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
LIST_FIELDS = ("messages", "conversations", "conversation", "prompt", "completion", "chosen", "rejected")
SYNONYMS = {"selected": "chosen", "chosen_messages": "chosen", "rejected_messages": "rejected"}
NOT_READ = ("audio", "audios", "video", "videos")  # the text makes no sense without them


class Row:
    """A row's fields, by their names in lower case. It notes which are read, so that the others can be named."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise BadRow(f"{ascii(fields)[:40]} is no object with fields")
        self.fields, self.read = fields, set[str]()
        self.names: dict[str, str] = {}
        for name in (name for name, value in fields.items() if not is_blank(value)):
            key = name.strip().lower()
            if (first := self.names.setdefault(SYNONYMS.get(key, key), name)) != name:
                raise BadRow(f"{first} and {name} name the same field; keep one")
        if media := next((name for name in NOT_READ if self.get(name)), None):
            raise BadRow(f"it has {media}, and audio and video are not read; leave out such rows")

    def get(self, *names: str) -> Any:
        """The first of these fields that it has."""
        name = next((name for name in names if name in self.names), None)
        if name is None:
            return None
        self.read.add(name)
        value = self.peek(name)
        if name in LIST_FIELDS and isinstance(value, str) and LIST_AS_TEXT.match(value):
            return from_json(value, name)
        if name in (*LIST_FIELDS, "instruction", "question", "text") and isinstance(value, str):
            return read_templated(value) or value
        return value

    def peek(self, name: str) -> Any:
        return self.fields.get(self.names.get(name))

    def unread(self) -> list[str]:
        """Fields, and keys of messages, that hold something and were not read."""
        found = [name for key, name in self.names.items() if key not in self.read and self.fields[name] not in ("", [])]
        for name in sorted(self.read.intersection(LIST_FIELDS)):
            for message in (item for item in as_list(self.get(name)) if isinstance(item, dict)):
                found += [f"{name}.{key}" for key in unread_keys(message)]
        return found

    def __str__(self) -> str:
        return ", ".join(self.fields)


def template_options(row: Row) -> dict:
    """What a chat template takes besides the messages."""
    options = from_json(row.get("chat_template_kwargs", "template_args") or {}, "chat_template_kwargs")
    if not isinstance(options, dict) or options.keys() & {"messages", "add_generation_prompt"}:
        raise BadRow("chat_template_kwargs must be an object of the template's own arguments")
    options = {name: value for name, value in options.items() if value is not None}
    options |= {name: as_flag(value, name) for name, value in options.items() if value in ("true", "false")}
    if (thinks := row.get("enable_thinking")) not in (None, ""):
        options["enable_thinking"] = as_flag(thinks, "enable_thinking")
    if tools := as_tools(row.get("tools", "functions") or options.pop("tools", [])):
        options["tools"] = tools
    if documents := row.get("documents"):
        options["documents"] = from_json(documents, "documents")
    if not isinstance(options.get("documents", []), list):
        raise BadRow("documents must be a list")
    return options


def is_unwanted(row: Row) -> bool:
    """KTO's rows label a `completion` as desirable or not. A number beside other fields may well be a class."""
    label = str(row.peek("label")).lower().removesuffix(".0")
    is_verdict = label in ("true", "false") or (label in ("0", "1") and "completion" in row.names)
    counts = {"label": is_verdict, "kto_tag": "kto_tag" in row.names, "weight": str(row.peek("weight")) in ("0", "0.0")}
    return False in [as_flag(row.get(name), name) for name in counts if counts[name]]


def read_choices(row: Row) -> dict[str, str]:
    """By their labels: a list's are A, B, ..., and ARC's `{text, label}` has its own."""
    choices = from_json(row.get("choices", "options") or [], "choices")
    labels = list(string.ascii_uppercase)
    if isinstance(choices, dict) and "text" in choices:
        labels, choices = choices.get("label") or labels, choices["text"]
    elif isinstance(choices, dict):
        labels, choices = list(choices), list(choices.values())
    texts = list(map(as_text, as_list(choices)))
    if None in texts or len(texts) > len(labels):
        raise BadRow("choices must be a list of at most 26 texts")
    return {str(label): str(text) for label, text in zip(labels, texts, strict=False)}


def as_label(answer: Any, choices: dict[str, str]) -> Any:
    """Among choices, a number counts them from 0."""
    if not choices or not re.fullmatch(r"-?\d+(\.0)?", str(answer)):
        return answer
    if isinstance(answer, str) and answer in [*choices, *choices.values()]:
        return answer
    place = int(str(answer).removesuffix(".0"))
    if place not in range(len(choices)):
        raise BadRow(f"answer={answer} counts from 0, and there are {len(choices)} choices; give its letter")
    return list(choices)[place]


def read_answers(row: Row) -> list:
    """The reference answers, of which any is right."""
    answer = row.get("answer", "answers", "answerkey")
    if "answers" in row.read and isinstance(answer, str) and answer.lstrip().startswith(('["', '{"')):
        answer = from_json(answer, "answers")
    if isinstance(answer, dict) and "text" in answer:
        answer = answer["text"]
    if answer is None or (isinstance(answer, list) and any(isinstance(item, dict) for item in answer)):
        return [] if answer is None else [answer]
    return as_list(as_label(answer, read_choices(row)))


def with_system(row: Row, messages: Messages) -> Messages:
    if messages and messages[0]["role"] == "system":
        return messages
    system = row.get("system", "system_prompt")
    is_parts = isinstance(system, list) and all(isinstance(part, dict) and "type" in part for part in system)
    return as_messages({"role": "system", "content": system} if is_parts else system or [], "system") + messages


def written_prompt(row: Row, prompt: Any) -> str | Messages:
    """All fields that belong to the question, each as a paragraph."""
    instruction, question = row.get("instruction"), row.get("question")
    for given in (instruction, question):
        if any(isinstance(item, dict) for item in as_list(given)):
            row.read.discard("question" if given is instruction else "instruction")
            return as_messages(given, "user")
    if isinstance(prompt, str) and isinstance(question, str) and question in prompt:
        question = None
    parts = [prompt, instruction, question, row.get("input"), row.get("context")]
    texts = [message["content"] for part in parts if part is not None for message in as_messages(part, "user")]
    if choices := read_choices(row):
        texts.append("\n".join(f"{label}. {text}" for label, text in choices.items()))
    return "\n\n".join(filter(None, texts)) if texts else []


def read_turns(row: Row) -> Messages:
    """All that a row has before its answer fields: for `messages` and ShareGPT rows, the whole conversation."""
    given = row.get("messages", "conversations", "conversation")
    if given is None and ("instruction" not in row.names or isinstance(row.peek("prompt"), list | dict)):
        given = row.get("prompt")  # beside an instruction, a text there is that instruction filled in
    if not isinstance(given, list | dict):
        given = written_prompt(row, given)
        if not given and read_templated(str(row.peek("text"))):
            given = row.get("text")
    elif row.names.keys() & {"choices", "options"}:
        raise BadRow("choices beside messages would not be shown; write them into the message")
    history = from_json(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("history must be a list of [question, answer]")
    earlier = [m for asked, said in history for m in as_messages(asked, "user") + as_messages(said, "assistant")]
    return earlier + as_messages(given, "user")


def unanswered(messages: Messages) -> Messages:
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def read_prompt(row: Row) -> Messages:
    """What the assistant is to answer. A `prompt` may end in the start of that answer; `messages` end in all of it."""
    if "rejected" in row.names:
        return unanswered(read_pair(row)[0])
    messages = with_system(row, read_turns(row))
    return messages if "prompt" in row.read else unanswered(messages)


def continued(begun: Message, turns: Messages) -> Messages:
    return [begun | turns[0] | {"content": begun["content"] + turns[0]["content"]}, *turns[1:]]


def read_conversation(row: Row) -> Messages:
    messages = read_turns(row)
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    answer = row.get("completion") if is_answered else row.get("completion", "output", "response")
    if isinstance(answer, int | float):
        answer = as_label(answer, read_choices(row))
    if answer is None and not is_answered:
        answer = next(iter(read_answers(row)), None)
    if answer is None and "rejected" in row.names:
        return read_pair(row)[0]
    if isinstance(answer, list) and answer and not any(isinstance(item, dict) for item in answer):
        answer = answer[0]
    if messages and answer is not None:
        turns = as_messages(answer, "assistant")
        if turns and not is_answered and (thought := row.get("reasoning", "reasoning_content", "thinking")):
            turns[:1] = as_messages(turns[0] | {"reasoning_content": thought}, "assistant")
        if turns and is_answered:  # the prompt began the answer
            turns = continued(messages.pop(), turns)
        messages += turns
    if not any(message["role"] == "assistant" for message in messages):
        shapes = "messages, conversations, instruction and output, prompt and completion, or text"
        raise BadRow(f"no assistant turn in {row}: use {shapes}; columns.prompt=NAME maps another name")
    return with_system(row, messages)


def read_transcript(text: str) -> Messages:
    """hh-rlhf's form, in which turns begin with `Human:` and `Assistant:` after an empty line."""
    _, *parts = TRANSCRIPT_TURN.split(text)
    turns = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    return as_messages(turns, "")


def read_pair(row: Row) -> tuple[Messages, Messages]:
    """The chosen and the rejected conversation. Each side may repeat the prompt, or leave it out."""
    turns = read_turns(row)
    begun = turns[-1] if turns and turns[-1]["role"] == "assistant" and "prompt" in row.read else None
    prompt, chosen, rejected = unanswered(turns), row.get("chosen"), row.get("rejected")
    if chosen is None or rejected is None:
        raise BadRow(f"a pair needs chosen (or selected) and rejected, and this has {row}")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        if TRANSCRIPT_TURN.match(chosen):
            chosen, rejected = read_transcript(chosen), read_transcript(rejected)
        elif (cut := os.path.commonprefix([chosen, rejected]).rfind(" ")) > 0:  # the shared start is the prompt
            prompt, chosen, rejected = as_messages(chosen[:cut], "user"), chosen[cut:], rejected[cut:]

    def whole(side: Messages) -> Messages:
        # A prompt given as text beside whole conversations only repeats part of them.
        repeats = side and side[0]["role"] != "assistant" and (len(prompt) == 1 or side[:1] == prompt[:1])
        if begun and side and not repeats:
            side = continued(begun, side)
        side = side if repeats else prompt + side
        if not side or side[-1]["role"] != "assistant" or not any(message["role"] == "user" for message in side):
            raise BadRow("chosen and rejected each need a prompt, and must end with the assistant's answer")
        return with_system(row, side)

    return whole(as_messages(chosen, "assistant")), whole(as_messages(rejected, "assistant"))
