"""A row of a table as what post-training learns from: a conversation, a preference pair or a prompt."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from data.batch import Example
from data.chat import Chat
from data.messages import as_list, as_text, without_end
from data.readers import BadRow, is_blank
from data.rows import (
    Row,
    is_unwanted,
    read_answers,
    read_conversation,
    read_pair,
    read_prompt,
    read_turns,
    template_options,
)
from data.tokenizer import IMAGE, Tokenizer
from trainer_config import TrainerConfig
from utils import UserError, require

Item = tuple[list[Example], dict]  # one example or a pair, and what else an objective needs of the row
Convert = Callable[[Row, Path], list[Item]]  # of a row, and its file


class Converter:
    """Rows to items. A row that leaves nothing to learn gives none, and `notes` counts why."""

    def __init__(self, config: TrainerConfig, tokenizer: Tokenizer, patches: int = 0) -> None:
        self.config, self.tokenizer, self.chat, self.patches = config, tokenizer, Chat(tokenizer), patches
        self.notes = Counter[str]()
        if max(config.critical_tokens, default=0) >= tokenizer.size:
            raise UserError(f"critical_tokens takes token ids below {tokenizer.size}, such as 13,198")

    def drop(self, why: str) -> list[Item]:
        self.notes[f"dropped: {why}"] += 1
        return []

    def cut(self, examples: list[Example], length: int) -> list[Item]:
        """One item, of these examples."""
        self.notes["truncated to block_size"] += any(len(example.ids) > length for example in examples)
        return [([Example(one.ids[:length], one.weights[:length], one.images) for one in examples], {})]

    def options(self, row: Row) -> dict:
        options = template_options(row)
        for name in sorted(options.keys() - {"tools", "documents"}):
            self.notes[f"with {name}, which the chat template does not read"] += name not in self.chat.template.source
        return options

    def plain_text(self, value: object) -> list[Item]:
        """A row without turns is trained on whole, up to its end token."""
        tokenizer, text = self.tokenizer, as_text(value)
        if text is None:
            raise BadRow(f"{ascii(value)[:40]} is not text")
        if not (text := without_end(text, tokenizer.end_token)):
            return self.drop("the text is empty")
        ids = np.array([*tokenizer.prompt_ids(text), tokenizer.end_id], np.int32)
        weights = np.arange(len(ids), dtype=np.float32).clip(max=1)
        return self.cut([Example(ids, weights)], self.config.block_size + 1)

    def conversation(self, row: Row, file: Path) -> list[Item]:
        """Several examples, if the template rewrites earlier turns."""
        data, length = self.config.data, self.config.block_size + 1
        if (field := data.text_field.lower()) in row.names and not ("rejected" in row.names or read_turns(row)):
            return self.plain_text(row.get(field))
        messages, options = read_conversation(row), self.options(row)
        answers = [message for message in messages if message["role"] == "assistant"]
        if is_unwanted(row):
            return self.drop("the answer is labelled false")
        if not any(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
            return self.drop("the answer is empty")
        if not any(answer.get("weight", 1) for answer in answers):
            return self.drop("every answer has weight 0")
        items: list[Item] = []
        for example in self.chat.examples(messages, options):
            if not data.mask_prompt:
                example.weights[1:] = 1
            example.weights[np.isin(example.ids, data.critical_tokens)] *= data.critical_alpha
            if self.patches:
                image, names = self.tokenizer.added[IMAGE], as_list(row.get("images", "image") or [])
                marks = sum(message["content"].count(IMAGE) for message in messages)
                example = require("data.images:attach_images")(example, names, marks, file, image, self.patches)
                if image in example.ids[length - 1 :]:
                    return self.drop("an image does not fit block_size")
            if not example.weights[:length].any():
                self.notes["truncated to block_size"] += bool(items)
                break
            items += self.cut([example], length)
        if not items:
            return self.drop("no answer within block_size")
        self.notes["split, as the template rewrites earlier turns"] += len(items) > 1
        return items

    def pair(self, row: Row, file: Path, length: int) -> list[Item]:
        options = self.options(row)
        sides = [self.chat.last_answer(side, options) for side in read_pair(row)]
        if np.array_equal(sides[0].ids[:length], sides[1].ids[:length]):
            return self.drop("chosen and rejected are equal within block_size")
        if not all(side.weights[:length].any() for side in sides):
            return self.drop("no answer within block_size")
        return self.cut(sides, length)

    def prompt(self, row: Row, file: Path) -> list[Item]:
        messages, options = read_prompt(row), self.options(row)
        if not any(message["role"] == "user" for message in messages):
            raise BadRow(f"no prompt in {row}: use prompt, question, instruction or messages")
        rewards = self.config.reward_fn
        answers = read_answers(row) if "answer" in rewards else []
        if rewards == ["answer"] and not answers:
            raise BadRow("no answer field for the built-in reward to match (reward_fn names another reward)")
        ids = self.chat.prompt(messages, options)
        if len(ids) + self.config.max_new_tokens > self.config.block_size:
            return self.drop("prompt and max_new_tokens exceed block_size")
        if any(".py:" in name for name in rewards):  # the user's function may take any field
            row.read.update(row.names)
        about = {"row": row.fields, "messages": messages, "options": options, "answers": answers}
        return [([Example(np.array(ids), np.zeros(len(ids), np.float32))], about)]

    def read_row(self, fields: Any, file: Path, convert: Convert) -> tuple[Row, list, list[Item]]:
        """The row, its prompt and its items. A blank cell is no field, or an empty text where the row needs one."""
        row = Row(fields)
        if row.get("images", "image") and not self.patches:
            raise UserError("it has images, which need objective=sft and a vision_encoder; set vision_encoder")
        try:
            return row, read_prompt(row), convert(row, file)
        except BadRow:
            row = Row({name: "" if is_blank(value) else value for name, value in fields.items()})
            return row, read_prompt(row), convert(row, file)


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    trained = example.weights > 0
    edges = np.flatnonzero(np.diff(trained)) + 1
    parts = zip(np.split(example.ids, edges), np.split(trained, edges), strict=True)
    return "".join(("⟦{}⟧" if marks[0] else "{}").format(tokenizer.decode(ids.tolist())) for ids, marks in parts)
