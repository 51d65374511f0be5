"""Post-training data: tables of conversations, preference pairs or prompts, read into memory."""

import json
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data.batch import Example
from data.chat import Chat
from data.files import cached, content_hash, progress
from data.messages import as_list, as_text, without_end
from data.order import Dataset
from data.readers import BadRow, Reader, is_blank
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
from data.sources import DataSource, file_marks, refuse_overlap
from data.tokenizer import IMAGE, Tokenizer
from trainer_config import TrainerConfig
from utils import UserError, digest, require, say, seed_from

Item = tuple[list[Example], dict]  # one example or a pair, and what else an objective needs of the row
Converted = tuple[list[Item], dict]  # the rows of some files, and what is to be said about them
Convert = Callable[[Row, Path], list[Item]]  # of a row, and its file


class Items(list[Item]):
    """Rows that are held in memory, but for those that were dropped."""

    def __init__(self, items: list[Item]) -> None:
        self += [item for item in items if item[0]]

    def get(self, index: int, seed: int) -> Item:
        return self[index]

    def longest(self) -> int:
        return max(len(example.ids) for examples, _ in self for example in examples)


class Converter:
    """Rows to items. A row that leaves nothing to learn gives none, and `notes` counts why."""

    def __init__(self, config: TrainerConfig, tokenizer: Tokenizer, patches: int = 0) -> None:
        self.config, self.tokenizer, self.chat, self.patches = config, tokenizer, Chat(tokenizer), patches
        self.notes: Counter[str] = Counter()
        if max(config.critical_tokens, default=0) >= tokenizer.size:
            raise UserError(f"critical_tokens takes token ids below {tokenizer.size}, such as 13,198")

    def drop(self, why: str) -> list[Item]:
        self.notes[f"dropped: {why}"] += 1
        return []

    def cut(self, examples: list[Example], length: int) -> list[Example]:
        self.notes["truncated to block_size"] += any(len(example.ids) > length for example in examples)
        return [Example(example.ids[:length], example.weights[:length], example.images) for example in examples]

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
        return [(self.cut([Example(ids, weights)], self.config.block_size + 1), {})]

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
        examples: list[Example] = []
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
                self.notes["truncated to block_size"] += bool(examples)
                break
            examples += self.cut([example], length)
        if not examples:
            return self.drop("no answer within block_size")
        self.notes["split, as the template rewrites earlier turns"] += len(examples) > 1
        return [([example], {}) for example in examples]

    def pair(self, row: Row, file: Path, length: int) -> list[Item]:
        options = self.options(row)
        sides = [self.chat.last_answer(side, options) for side in read_pair(row)]
        if np.array_equal(sides[0].ids[:length], sides[1].ids[:length]):
            return self.drop("chosen and rejected are equal within block_size")
        if not all(side.weights[:length].any() for side in sides):
            return self.drop("no answer within block_size")
        return [(self.cut(sides, length), {})]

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


def read_row(fields: Any, file: Path, converter: Converter, convert: Convert) -> tuple[Row, list, list[Item]]:
    """The row, its prompt and its items. A blank cell is no field; but where the row needs one, it is an empty text."""
    row = Row(fields)
    if row.get("images", "image") and not converter.patches:
        raise UserError("it has images, which need objective=sft and a vision_encoder; set vision_encoder")
    try:
        return row, read_prompt(row), convert(row, file)
    except BadRow:
        row = Row({name: "" if is_blank(value) else value for name, value in fields.items()})
        return row, read_prompt(row), convert(row, file)


def convert_files(files: list[Path], reader: Reader, converter: Converter, convert: Convert) -> Converted:
    """An item's `key` starts with a number drawn from its prompt, so every objective holds out the same rows of a file.

    A row that is dropped keeps its place, as an item without examples.
    """
    items: list[Item] = []
    unread: dict[str, None] = {}
    converter.notes = Counter()
    rows = ((file, where, fields) for file in files for where, fields in reader.rows(file))
    for number, (file, where, fields) in enumerate(progress(rows, f"reading {files[0].name}")):
        try:
            row, prompt, made = read_row(fields, file, converter, convert)
        except (BadRow, RecursionError) as error:
            reader.bad(where, error)
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        asked = next((message["content"] for message in prompt if message["role"] == "user"), fields)
        place = {"key": [seed_from(asked, row.get("images", "image")), number], "where": where}
        items += [(examples, about | place) for examples, about in made or [([], {})]]
        if made:
            unread |= dict.fromkeys(row.unread())
    return items, {"counts": converter.notes, "unread": ", ".join(unread), "reader": vars(reader)}


def save_items(to: Path, items: list[Item], notes: dict) -> None:
    examples = [example for some, _ in items for example in some]
    rows = [([len(example.ids) for example in some], about) for some, about in items]
    ids = np.concatenate([np.zeros(0, np.int32), *(example.ids for example in examples)])
    weights = np.concatenate([np.zeros(0, np.float32), *(example.weights for example in examples)])
    with to.open("wb") as file:
        np.savez(file, ids, weights, json.dumps([rows, notes]).encode())


def remembered(convert: Callable[[], Converted], cache: Path, depends_on: object) -> Converted:
    """Only the first launch, and of that one rank, converts. The name covers the code in data/, so edits show."""
    code = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    file = cached(cache / f"{digest(code, depends_on)}.examples", lambda to: save_items(to, *convert()))
    ids, weights, index = np.load(file).values()
    rows, notes = json.loads(index.item())
    ends = np.cumsum([length for lengths, _ in rows for length in lengths], dtype=int)
    examples = map(Example, np.split(ids, ends), np.split(weights, ends))
    return [([next(examples) for _ in lengths], about) for lengths, about in rows], notes


def identities(items: list[Item]) -> list[int]:
    """Equal for rows with the same images and tokens."""
    return [hash((about["key"][0], *(one.ids.tobytes() for one in examples))) for examples, about in items if examples]


def example_dataset(
    config: TrainerConfig, sources: dict[str, DataSource], converter: Converter, convert: Convert, cache_as: str = ""
) -> Dataset:
    """With `cache_as`, a name for what `convert` does, the converted rows are kept for the next launch."""
    settings = [cache_as, config.block_size, config.mask_prompt, config.critical_tokens, config.critical_alpha]
    counts: Counter[str] = Counter()

    def read(files: list[Path], source: DataSource) -> list[Item]:
        work = partial(convert_files, files, source.reader(), converter, convert)
        content = [str(files), content_hash(files, source.cache), source.reading(files), converter.tokenizer.dumps()]
        items, notes = remembered(work, source.cache, settings + content) if cache_as else work()
        Reader(**notes["reader"]).report()
        if notes["unread"]:
            say(f"{files[0].name}: not reading the fields {notes['unread'][:200]}")
        counts.update(notes["counts"])
        return items

    train: dict[str, Items] = {}
    val: dict[str, Items] = {}
    lengths, marks = [], []
    for name, source in sources.items():
        counts.clear()
        items = read(source.train, source)
        if source.val[1:] and not name:  # several files are reported one by one, unless they are one source of many
            above = os.path.commonpath(map(Path.absolute, source.val))
            held = {os.path.relpath(file, above): read([file], source) for file in source.val}
        else:
            held = {name: read(source.val, source)} if source.val else {}
        if held and source.is_new:
            trained, checked = set(identities(items)), identities(sum(held.values(), []))
            refuse_overlap(sum(map(trained.__contains__, checked)), len(checked), f"rows of {source.val[0]}")
        if items and not held and config.val_fraction:
            order = sorted(items, key=lambda item: item[1]["key"])  # a row's examples share one, and stay together
            last = order[max(1, round(len(items) * config.val_fraction)) - 1][1]["key"]
            held[name] = [item for item in order if item[1]["key"] <= last]
            items = [item for item in (order if config.shuffle else items) if item[1]["key"] > last]
        kept = train[name] = Items(items)
        val |= {label: Items(some) for label, some in held.items()}
        notes = "".join(f"; {count:,} {note}" for note, count in counts.items() if count)
        if not kept or not all(val.values()):
            fix = "give more rows" + ", or raise block_size" * ("block_size" in notes)
            raise UserError(f"{source.train[0]} leaves no rows to {'validate' if kept else 'train'} on{notes}; {fix}")
        n_held = sum(len(val[label]) for label in held)
        say(f"{name or source.train[0].name}: {len(kept):,} rows to train on, {n_held:,} held out{notes}")
        lengths += [sum(len(example.ids) - 1 for example in examples) for examples, _ in kept]
        marks.append((name, content_hash(source.train, source.cache), len(kept), source.weight, source.share))
    if config.show_example:
        for example in next(iter(train.values())).get(0, 0)[0]:
            say(f"---- an example; trained tokens are in ⟦ ⟧\n{show_example(example, converter.tokenizer)}")
    held_out = digest([content_hash(source.val or source.train, source.cache) for source in sources.values()])
    return Dataset(train, val, sources, config, float(np.mean(lengths)), digest(marks), held_out, file_marks(sources))


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    trained = example.weights > 0
    edges = np.flatnonzero(np.diff(trained)) + 1
    parts = zip(np.split(example.ids, edges), np.split(trained, edges), strict=True)
    return "".join(("⟦{}⟧" if marks[0] else "{}").format(tokenizer.decode(ids.tolist())) for ids, marks in parts)
