"""A launch's check, on its first real rows, that its conversations get the ids that transformers gives them."""

import importlib.util
import itertools
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from data.chat import SPLIT, Chat
from data.messages import Messages
from data.readers import BadRow
from data.rows import Row, read_conversation, read_prompt, template_options, unanswered
from data.sources import DataSource
from data.tokenizer import Tokenizer
from hf.export_tokenizer import convert_tokenizer
from trainer_config import Architecture
from utils import warn

ROWS = 8  # of each source


def first_rows(source: DataSource) -> Iterator[tuple[str, Messages, dict[str, Any]]]:
    for where, fields in itertools.islice(source.reader().rows(source.train[0]), ROWS):
        with suppress(BadRow):  # which reading the data has reported
            row = Row(fields)
            try:
                messages = read_conversation(row)
            except BadRow:
                messages = unanswered(read_prompt(row))
            yield where, messages, template_options(row)


def difference(chat: Chat, theirs: Any, messages: Messages, options: dict[str, Any]) -> str | None:
    """In the prompt of the last answer, or in how that answer follows it and ends."""
    is_answered = messages[-1]["role"] == "assistant"
    asked = messages[:-1] if is_answered else messages
    if not asked or asked[-1]["role"] == "assistant" or ascii(SPLIT)[1:-1] in ascii(chat.escaped([messages, options])):
        return None  # there, transformers would make special tokens of the user's text
    shaped = list(map(chat.template.adapted, asked))
    expected = theirs.apply_chat_template(shaped, add_generation_prompt=True, return_dict=False, **options)
    ours = chat.prompt(asked, options)
    if expected and ours != expected:
        at = next(at for at, pair in enumerate(itertools.zip_longest(ours, expected)) if pair[0] != pair[1])
        return f"from token {at} on, its prompt is {ours[at : at + 5]} here and {expected[at : at + 5]} in transformers"
    if is_answered:
        example = chat.last_answer(messages, options)
        first = int(example.weights.argmax())
        if example.ids[:first].tolist() != ours or example.ids[example.weights > 0][-1] not in chat.stop_ids:
            return "its answer does not follow its prompt and end in a stop token"
    return None


def check_template(tokenizer: Tokenizer, arch: Architecture, sources: list[DataSource]) -> None:
    if arch.vision or not importlib.util.find_spec("transformers"):
        return
    chat, theirs = Chat(tokenizer), convert_tokenizer(tokenizer, arch)
    chat.template.given["strftime_now"] = datetime.now().strftime  # as theirs is
    theirs.model_max_length = 1 << 40  # or it would warn of long rows
    for where, messages, options in itertools.chain.from_iterable(map(first_rows, sources)):
        with suppress(BadRow):
            if problem := difference(chat, theirs, messages, options):
                warn(f"{where}: {problem}, so an export may answer otherwise; look at it with show_example=true")
                return
