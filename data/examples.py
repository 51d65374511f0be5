"""Post-training data: tables of conversations, preference pairs or prompts, read into memory."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from data.batch import Example
from data.chat import Chat
from data.example_cache import Converted, Item, remembered
from data.files import content_hash, progress
from data.messages import as_list
from data.order import Dataset
from data.readers import BadRow, Reader
from data.rows import (
    Row,
    has_several_answers,
    is_unwanted,
    read_answers,
    read_conversation,
    read_pair,
    read_prompt,
    template_options,
)
from data.sources import DataSource
from data.tokenizer import IMAGE, Tokenizer
from trainer_config import TrainerConfig
from utils import UserError, digest, say, seed_from

ROWS_PER_REPORT = 50_000  # where there is no terminal for a progress bar
Convert = Callable[[Row, Path], list[Item]]  # of a row, and its file


class Items(list[Item]):
    """Rows that are held in memory."""

    def get(self, index: int, seed: int) -> Item:
        return self[index]


class Converter:
    """Rows to items. A row that leaves nothing to learn gives none, and `notes` counts why."""

    def __init__(self, config: TrainerConfig, tokenizer: Tokenizer, patches: int = 0) -> None:
        self.config, self.tokenizer, self.chat, self.patches = config, tokenizer, Chat(tokenizer), patches
        self.notes: Counter[str] = Counter()
        if not all(map(str.isdecimal, config.data.critical_tokens)):
            raise UserError("critical_tokens takes token ids, such as 13,198")
        self.critical = [int(token) for token in config.data.critical_tokens]
        if max(self.critical, default=0) >= tokenizer.size:
            raise UserError(
                f"critical_tokens has id {max(self.critical)}, but the tokenizer has {tokenizer.size}; drop it"
            )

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

    def conversation(self, row: Row, file: Path) -> list[Item]:
        """Several examples, if the template rewrites earlier turns."""
        data, length = self.config.data, self.config.training.block_size + 1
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
            example.weights[np.isin(example.ids, self.critical)] *= data.critical_alpha
            if self.patches:
                from data.images import attach_images

                image, names = self.tokenizer.added[IMAGE], as_list(row.get("images", "image") or [])
                marks = sum(message["content"].count(IMAGE) for message in messages)
                example = attach_images(example, names, marks, file, image, self.patches)
                if image in example.ids[length - 1 :]:
                    return self.drop("an image does not fit block_size")
            if not example.weights[:length].any():
                self.notes["truncated to block_size"] += bool(examples)
                break
            examples += self.cut([example], length)
        if not examples:
            return self.drop("no answer within block_size")
        self.notes["split, as the template rewrites earlier turns"] += len(examples) > 1
        self.notes["with several answers, of which the first is trained"] += has_several_answers(row)
        return [([example], {}) for example in examples]

    def pair(self, row: Row, file: Path, length: int) -> list[Item]:
        options = self.options(row)
        sides = [self.chat.last_answer(side, options) for side in read_pair(row)]
        if np.array_equal(sides[0].ids[:length], sides[1].ids[:length]):
            return self.drop("chosen and rejected are equal within block_size")
        if not all(side.weights[:length].any() for side in sides):
            return self.drop("no answer within block_size")
        return [(self.cut(sides, length), {})]

    def prompt(self, row: Row, file: Path, is_for_a_reward: Callable[[str], bool]) -> list[Item]:
        messages, options = read_prompt(row), self.options(row)
        if not any(message["role"] == "user" for message in messages):
            raise BadRow(f"no prompt in {row}: use prompt, question, instruction or messages")
        rewards = self.config.grpo.reward_fn
        answers = read_answers(row) if "answer" in rewards else []
        if rewards == ["answer"] and not answers:
            raise BadRow("no answer field for the built-in reward to match (reward_fn names another reward)")
        ids = self.chat.prompt(messages, options)
        if len(ids) + self.config.grpo.max_new_tokens > self.config.training.block_size:
            return self.drop("prompt and max_new_tokens exceed block_size")
        row.read |= {name for name in row.names if is_for_a_reward(name)}
        about = {"row": row.fields, "messages": messages, "options": options, "answers": answers}
        return [([Example(np.array(ids), np.zeros(len(ids), np.float32))], about)]


def convert_files(files: list[Path], reader: Reader, converter: Converter, convert: Convert) -> Converted:
    """An item's key starts with a number drawn from its prompt, so every objective holds out the same rows of a file.

    A row that is dropped keeps its place, as an item without examples.
    """
    items: list[tuple[list, Item]] = []
    unread: dict[str, None] = {}
    converter.notes = Counter()
    rows = ((file, where, fields) for file in files for where, fields in reader.rows(file))
    bar = progress(rows, f"reading {files[0].name}")
    for number, (file, where, fields) in enumerate(bar, 1):
        if bar.disable and number % ROWS_PER_REPORT == 0:
            say(f"reading {files[0].name}: {number:,} rows so far")
        try:
            row = Row(fields)
            prompt, images = read_prompt(row), row.get("images", "image")
            if images and not converter.patches:
                raise UserError("it has images, which need objective=sft and a vision_encoder; set vision_encoder")
            made = convert(row, file)
        except BadRow as error:
            reader.bad(where, error)
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        asked = next((message["content"] for message in prompt if message["role"] == "user"), "")
        for examples, about in made or [([], {})]:
            items.append(([seed_from(asked, images), number], (examples, about | {"where": where})))
        if made:
            unread |= dict.fromkeys(row.unread())
    return Converted(items, converter.notes, list(unread), reader.skipped, reader.first_skipped)


def read_files(files: list[Path], source: DataSource, converter: Converter, convert: Convert, name: str) -> Converted:
    read = partial(convert_files, files, source.reader(), converter, convert)
    if name:
        config = converter.config
        settings = [name, config.block_size, config.mask_prompt, config.critical_tokens, config.critical_alpha]
        content = [list(map(str, files)), content_hash(files, source.cache), source.reading(files)]
        converted = remembered(read, source.cache, [settings, content, converter.tokenizer.dumps()])
    else:
        converted = read()
    Reader(skipped=converted.skipped, first_skipped=converted.first_skipped).report()
    if unread := [field or "(unnamed)" for field in converted.fields]:
        say(f"{files[0].name}: not reading the fields {', '.join(unread)[:200]}")
    return converted


def example_dataset(
    config: TrainerConfig, sources: dict[str, DataSource], converter: Converter, convert: Convert, cache_as: str = ""
) -> Dataset:
    """With `cache_as`, a name for what `convert` does, the converted rows are kept for the next launch."""
    train: dict[str, Items] = {}
    val: dict[str, Items] = {}
    lengths, marks = [], []
    for name, source in sources.items():
        converted, held = read_files(source.train, source, converter, convert, cache_as), defaultdict[str, Items](Items)
        counts, items = converted.notes, converted.items
        for file in source.val:  # several files are reported one by one, unless they are one source of a mixture
            label = name or (
                os.path.relpath(file, os.path.commonpath([f.absolute() for f in source.val])) if source.val[1:] else ""
            )
            converted = read_files([file], source, converter, convert, cache_as)
            held[label] += [item for _, item in converted.items if item[0]]
            counts += converted.notes
        if items and not source.val and config.val_fraction:
            order = sorted(items, key=lambda pair: pair[0])
            last, _ = order[max(1, round(len(items) * config.val_fraction)) - 1]  # a row's examples stay together
            held[name] = Items(item for key, item in order if key <= last and item[0])
            items = [(key, item) for key, item in (order if config.shuffle else items) if key > last]
        kept = Items(item for _, item in items if item[0])
        notes = "".join(f"; {count:,} {note}" for note, count in counts.items() if count)
        if not kept or not all(held.values()):
            raise UserError(
                f"{source.train[0]} leaves no rows to {'validate' if kept else 'train'} on{notes}; "
                + ("give more rows, or raise block_size" if "block_size" in notes else "give more rows")
            )
        say(
            f"{name or source.train[0].name}: {len(kept):,} rows to train on, "
            f"{sum(map(len, held.values())):,} held out{notes}"
        )
        train[name] = kept
        val |= held
        lengths += [sum(len(example.ids) - 1 for example in examples) for examples, _ in kept]
        marks.append((name, content_hash(source.train, source.cache), len(kept), source.weight, source.share))
    if config.data.show_example:
        for example in next(iter(train.values())).get(0, 0)[0]:
            say(f"---- an example; trained tokens are in ⟦ ⟧\n{show_example(example, converter.tokenizer)}")
    held_out = digest([content_hash(source.val or source.train, source.cache) for source in sources.values()])
    return Dataset(train, val, sources, config, float(np.mean(lengths)), digest(marks), held_out)


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    trained = example.weights > 0
    edges = np.flatnonzero(np.diff(trained)) + 1
    parts = zip(np.split(example.ids, edges), np.split(trained, edges), strict=True)
    return "".join(("⟦{}⟧" if marks[0] else "{}").format(tokenizer.decode(ids.tolist())) for ids, marks in parts)
