"""Post-training data: tables of conversations, preference pairs or prompts, read into memory."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data.batch import Example
from data.chat import FIELDS, Chat, first_of, read_conversation, read_pair, read_prompt
from data.example_cache import Converted, Item, remembered
from data.files import content_hash, digest
from data.order import Dataset, Items, Rows
from data.readers import BadRow, Reader
from data.sources import DataSource
from data.tokenizer import IMAGE, Tokenizer
from trainer_config import TrainerConfig
from utils import UserError, say, seed_from

ROWS_PER_REPORT = 50_000  # where there is no terminal for a progress bar
Convert = Callable[[Any, Path], Item | None]


class Converter:
    """Rows to items. A row that leaves nothing to learn becomes None, and `notes` counts why."""

    def __init__(self, config: TrainerConfig, tokenizer: Tokenizer, patches: int = 0) -> None:
        self.config, self.tokenizer, self.chat, self.patches = config, tokenizer, Chat(tokenizer), patches
        self.notes: Counter[str] = Counter()
        self.critical = [int(token) for token in config.data.critical_tokens]
        if max(self.critical, default=0) >= tokenizer.size:
            raise UserError(
                f"critical_tokens has id {max(self.critical)}, but the tokenizer has {tokenizer.size}; drop it"
            )

    def drop(self, why: str) -> Item | None:
        self.notes[f"dropped: {why}"] += 1
        return None

    def cut(self, examples: list[Example], length: int) -> list[Example]:
        self.notes["truncated to block_size"] += any(len(example.ids) > length for example in examples)
        return [Example(example.ids[:length], example.weights[:length], example.images) for example in examples]

    def conversation(self, row: Any, file: Path) -> Item | None:
        messages, data = read_conversation(row), self.config.data
        if not any(message["content"].strip() for message in messages if message["role"] == "assistant"):
            return self.drop("the answer is empty")
        example = self.chat.example(messages)
        if not data.mask_prompt:
            example.weights[1:] = 1
        example.weights[np.isin(example.ids, self.critical)] *= data.critical_alpha
        length = self.config.training.block_size + 1
        if self.patches:
            from data.images import attach_images

            example = attach_images(example, row, file, self.tokenizer.added[IMAGE], self.patches)
            if self.tokenizer.added[IMAGE] in example.ids[length - 1 :]:
                return self.drop("an image does not fit block_size")
        if not example.weights[:length].any():
            return self.drop("no answer within block_size")
        return self.cut([example], length), {}

    def pair(self, row: Any, file: Path, length: int) -> Item | None:
        sides = [self.chat.example(side, last_only=True) for side in read_pair(row)]
        if np.array_equal(sides[0].ids[:length], sides[1].ids[:length]):
            return self.drop("chosen and rejected are equal within block_size")
        if not all(side.weights[:length].any() for side in sides):
            return self.drop("no answer within block_size")
        return self.cut(sides, length), {}

    def prompt(self, row: Any, file: Path) -> Item | None:
        messages = read_prompt(row)
        if not any(message["role"] == "user" for message in messages):
            raise BadRow(f"no prompt in {', '.join(row)}: use prompt, question, instruction or messages")
        if self.config.grpo.reward_fn == "answer" and row.get("answer") is None:
            raise BadRow("no answer field for the built-in reward to match (reward_fn names another reward)")
        ids = self.chat.prompt(messages)
        if len(ids) + self.config.grpo.max_new_tokens > self.config.training.block_size:
            return self.drop("prompt and max_new_tokens exceed block_size")
        return [Example(np.array(ids), np.zeros(len(ids), np.float32))], {"row": row, "messages": messages}


def convert_files(files: list[Path], reader: Reader, converter: Converter, convert: Convert) -> Converted:
    """The number before each item is drawn from its prompt, so every objective holds out the same rows of a file."""
    items, fields = [], dict[str, None]()
    converter.notes = Counter()
    rows = ((file, where, row) for file in files for where, row in reader.rows(file))
    bar = tqdm(rows, f"reading {files[0].name}", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)
    for number, (file, where, row) in enumerate(bar, 1):
        if bar.disable and number % ROWS_PER_REPORT == 0:
            say(f"reading {files[0].name}: {number:,} rows so far")
        try:
            prompt, images = read_prompt(row), first_of(row, "images", "image")
            if images and not converter.patches:
                raise UserError("it has images, which need objective=sft and a vision_encoder; set vision_encoder")
            item = convert(row, file)
        except BadRow as error:
            reader.bad(where, error)
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        asked = next((message["content"] for message in prompt if message["role"] == "user"), "")
        items.append((seed_from(asked, images), item))
        if item:
            item[1]["where"] = where
            if "row" not in item[1]:  # or the objective has all of them
                fields |= dict.fromkeys(row)
    return Converted(items, converter.notes, list(fields), reader.skipped, reader.first_skipped)


def read_files(files: list[Path], source: DataSource, converter: Converter, convert: Convert, name: str) -> Converted:
    read = partial(convert_files, files, source.reader(), converter, convert)
    if name:
        data, block_size = converter.config.data, converter.config.training.block_size
        settings = [name, block_size, data.mask_prompt, data.critical_tokens, data.critical_alpha]
        content = [list(map(str, files)), content_hash(files, source.cache), source.reading(files)]
        converted = remembered(read, source.cache, [settings, content, converter.tokenizer.dumps()])
    else:
        converted = read()
    Reader(skipped=converted.skipped, first_skipped=converted.first_skipped).report()
    if unread := [field or "(unnamed)" for field in converted.fields if field not in FIELDS]:
        say(f"{files[0].name}: not reading the fields {', '.join(unread)[:200]}")
    return converted


def example_dataset(
    config: TrainerConfig, sources: dict[str, DataSource], converter: Converter, convert: Convert, cache_as: str = ""
) -> Dataset:
    """With `cache_as`, a name for what `convert` does, the converted rows are kept for the next launch."""
    train: dict[str, Rows] = {}
    val: dict[str, Rows] = {}
    lengths, marks = [], []
    for name, source in sources.items():
        converted, held = read_files(source.train, source, converter, convert, cache_as), defaultdict[str, Items](Items)
        counts, items = converted.notes, converted.items
        for file in source.val:  # several files are reported one by one, unless they are one source of a mixture
            label = name or (
                os.path.relpath(file, os.path.commonpath([f.absolute() for f in source.val])) if source.val[1:] else ""
            )
            converted = read_files([file], source, converter, convert, cache_as)
            held[label] += [item for _, item in converted.items if item]
            counts += converted.notes
        if not source.val and config.data.val_fraction:
            order = sorted(range(len(items)), key=lambda index: items[index][0])
            count = max(1, round(len(items) * config.data.val_fraction))
            held[name] = Items(item for index in order[:count] if (item := items[index][1]))
            items = [items[index] for index in (order[count:] if config.data.shuffle else sorted(order[count:]))]
        kept = Items(item for _, item in items if item)
        notes = "".join(f"; {count:,} {note}" for note, count in counts.items() if count)
        if not kept or not all(held.values()):
            raise UserError(
                f"{source.train[0]} leaves no rows to {'validate' if kept else 'train'} on{notes}; "
                "give more rows, or raise block_size"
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
    return Dataset(
        train, val, sources, config.training.seed, float(np.mean(lengths)), digest(marks), held_out, config.data.shuffle
    )


def show_example(example: Example, tokenizer: Tokenizer) -> str:
    trained = example.weights > 0
    edges = np.flatnonzero(np.diff(trained)) + 1
    parts = zip(np.split(example.ids, edges), np.split(trained, edges), strict=True)
    return "".join(("⟦{}⟧" if marks[0] else "{}").format(tokenizer.decode(ids.tolist())) for ids, marks in parts)
