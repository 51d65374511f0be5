"""A chat template: choosing one, rendering it, and finding out by trial in which form it wants its messages."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from data.files import explaining
from data.messages import REASONING, Message, Messages
from data.readers import BadRow
from data.tokenizer import Tokenizer
from trainer_config import DataConfig
from utils import UserError

# It needs no new tokens. The answer starts a line, so it is tokenized alike with and without the prompt.
DEFAULT_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}{% for tool in tools %}{{ tool.function | tojson + '\\n' }}{% endfor %}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize + ':\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '') }}{% endfor %}"
TODAY = datetime(2026, 1, 1)  # fixed, so that a resume on another day sees the same tokens
INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
# For trials. No template writes these words by itself.
QUESTION, ANSWER, ARGUMENT = "Qzx", "Azx", "vzx"
ASKED, SAID = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
CALL = {"type": "function", "id": "zx0000001", "function": {"name": "fzx", "arguments": {"kzx": ARGUMENT}}}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def choose_template(data: DataConfig, tokenizer: Tokenizer | None) -> str:
    if data.chat_template == "auto" and tokenizer and tokenizer.spec.get("chat_template"):
        template = tokenizer.spec["chat_template"]
    elif data.chat_template in ("auto", "none"):
        begin = "{{ bos_token }}" if tokenizer and tokenizer.start_ids else ""
        template = begin + (PLAIN_TEMPLATE if data.chat_template == "none" else DEFAULT_TEMPLATE)
    elif Path(data.chat_template).is_file():
        template = Path(data.chat_template).read_text("utf-8-sig")
    else:
        raise UserError(f"chat_template={data.chat_template[:40]} is no file; use auto, none or a Jinja file")
    return "".join(as_default(name, value, template) for name, value in data.template_args.items()) + template


def as_default(name: str, value: Any, template: str) -> str:
    """The run's arguments become a part of its template, so that sampling and an export use them too."""
    if not name.isidentifier() or not re.search(rf"\b{name}\b", template):
        raise UserError(f"template_args has {name}, which the chat template does not read; drop it")
    if isinstance(value, str) and re.fullmatch(r"true|false|null|-?\d+(\.\d+)?", value.lower()):
        value = json.loads(value.lower())
    return f"{{% set {name} = {name} | default({value!r}) %}}"


@lru_cache
def compile_template(source: str) -> Any:
    """As transformers does it. A template is someone else's code, so it runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise BadRow(f"the chat template refuses it: {message}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": TODAY.strftime}
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    with explaining("the chat template is no valid Jinja", "fix it, or set chat_template=FILE"):
        return sandbox.from_string(re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", source))


class Template:
    """Renders messages of data/messages.py's form."""

    wants_parts = False  # a message's content as a list, in place of a text

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.source: str = tokenizer.spec.get("chat_template") or DEFAULT_TEMPLATE
        self.compiled = compile_template(self.source)
        self.given: dict = {"eos_token": tokenizer.end_token, "bos_token": tokenizer.spec.get("begin") or ""}
        self.wants_parts = QUESTION not in self.trial([ASKED, SAID]) and QUESTION in self.trial([in_parts(ASKED)])

    def raw(self, messages: Messages, options: dict, prompt: bool = False) -> str:
        """Of messages whose reasoning and tool calls are in the template's own form."""
        messages = list(map(in_parts, messages)) if self.wants_parts else messages
        variables = {"tools": None, "documents": None} | self.given | options
        try:
            return self.compiled.render(variables, messages=messages, add_generation_prompt=prompt)
        except BadRow:
            raise
        except Exception as error:  # a template can raise whatever Python does
            raise BadRow(f"the chat template fails ({error}); fix it, or set chat_template=FILE") from None

    def trial(self, messages: Messages, **options: Any) -> str:
        with suppress(BadRow):
            return self.raw(messages, options)
        return ""

    @cached_property
    def reasoning_key(self) -> str | None:
        """Where it looks for a message's reasoning. With None, that stands in the content, between think tags."""
        for key in REASONING:
            talk = [ASKED, SAID | {key: "Rzx"}]
            if "Rzx" in self.trial(talk) + self.trial(talk, enable_thinking=True):
                return key
        return None

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        as_object = self.trial([ASKED, CALLED])
        as_text = self.trial([ASKED, CALLED | {"tool_calls": [with_text_arguments(CALL)]}])
        return ARGUMENT in as_text and (ARGUMENT not in as_object or "{'kzx'" in as_object)

    def adapted(self, message: Message) -> Message:
        """With its reasoning and tool calls in this template's own form."""
        message = dict(message)
        message.pop("weight", None)
        thought = message.pop("reasoning_content", None)
        inline = message["role"] == "assistant" and not thought and INLINE_THOUGHT.match(message["content"])
        if inline and self.reasoning_key:
            message |= {"content": message["content"][inline.end() :], self.reasoning_key: inline[1].strip()}
        elif thought and self.reasoning_key:
            message[self.reasoning_key] = thought
        elif thought:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and self.wants_arguments_as_text:
            message["tool_calls"] = list(map(with_text_arguments, message["tool_calls"]))
        return message

    def render(self, messages: Messages, options: dict, prompt: bool = False) -> str:
        return self.raw(list(map(self.adapted, messages)), options, prompt)


def in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_text_arguments(call: dict) -> dict:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
