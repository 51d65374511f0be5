"""Validation text. A source that names none gives documents from all over it, as files often come sorted."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from data import SMALL, Corpus
from data.sources import refuse_overlap
from trainer_config import TrainerConfig

FEWEST = 2**21  # a tenth is held out until that is so many tokens, however few an evaluation reads
LONG = 2**15  # tokens; a longer document is held out in part
PASSAGES, PASSAGE = 32, 256  # of the validation text are looked for, of up to so many tokens
STRETCHES, STRETCH = 32, 2**20  # of the training text are searched, of so many tokens


class Spans:
    """Some ranges of a stream, end to end."""

    def __init__(self, whole: Any, spans: list[range]) -> None:
        self.whole, self.spans = whole, spans
        self.edges = [0, *itertools.accumulate(map(len, spans))]

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, part: slice) -> np.ndarray:
        at, stop, _ = part.indices(len(self))
        pieces = [np.zeros(0, np.int64)]
        while at < stop:
            index = bisect.bisect(self.edges, at) - 1
            span = self.spans[index][at - self.edges[index] : stop - self.edges[index]]
            pieces.append(self.whole[span.start : span.stop])
            at += len(span)
        return np.concatenate(pieces)


def next_document(ids: Any, end_id: int, at: int, reach: int) -> int:
    """Where the first one after `at` starts, if within reach; else 0."""
    ends = np.flatnonzero(ids[at : at + reach] == end_id)
    return at + int(ends[0]) + 1 if len(ends) else 0


def spread_spans(ids: Any, end_id: int, wanted: int, parts: int) -> list[range]:
    """Each part gives whole documents until its share is met. What it gives too much, the next ones keep."""
    spans: list[range] = []
    reach, stop = min(wanted, LONG), 0
    for part in range(parts):
        owed = wanted * (part + 1) // parts - sum(map(len, spans))
        if owed > 0:
            at = max(stop, len(ids) * part // parts)
            start = next_document(ids, end_id, at, reach) or at
            stop = next_document(ids, end_id, start + owed - 1, reach) or start + owed + reach // 8
            spans.append(range(len(ids))[start:stop])
    return spans


def hold_out(corpus: Corpus, config: TrainerConfig, end_id: int, files: int) -> Corpus:
    """A new run also gets its `val_tokens`, so that the split stays when its evaluations change."""
    if not config.val_fraction:
        return corpus
    if not config.val_tokens and "val_fraction" not in config.data.model_fields_set:
        evaluated = 16 * config.eval_iters * config.block_size if config.eval_tokens is None else config.eval_tokens
        config.val_tokens = max(FEWEST, evaluated)
    ids, total = corpus.ids, len(corpus.ids)
    wanted = max(1, min(total - int(total * (1 - config.val_fraction)), config.val_tokens or total))
    has_documents = files > 1 or any(next_document(ids, end_id, at, LONG) for at in range(1, min(total, SMALL), LONG))
    if config.val_parts > 1 and has_documents:
        held = spread_spans(ids, end_id, wanted, config.val_parts)
    else:
        cut = total - wanted
        held = [range(next_document(ids, end_id, cut, max(1, min(SMALL, wanted // 4))) or cut, total)]
    stops, starts = [0, *(span.stop for span in held)], [*(span.start for span in held), total]
    rest = list(map(range, stops, starts))
    return corpus._replace(ids=Spans(ids, rest), val=corpus._replace(ids=Spans(ids, held)))


def spread(ids: Any, count: int, length: int) -> Iterator[np.ndarray]:
    """Up to `count` stretches, from the first to the last. Two bytes of an id are enough to tell texts apart."""
    for at in np.linspace(0, max(0, len(ids) - length), min(count, len(ids) // length + 1), dtype=int):
        yield ids[at : at + length].astype(np.uint16)


def check_apart(corpus: Corpus, end_id: int) -> None:
    """Refuse validation text that is mostly training text. Each passage lies within one document."""
    passages = set()
    for ids in spread(corpus.val.ids, PASSAGES, PASSAGE):
        passages.add(max(np.split(ids, np.flatnonzero(ids == end_id % 2**16)), key=len)[1:].tobytes())
    unseen = passages
    for text in map(np.ndarray.tobytes, spread(corpus.ids, STRETCHES, STRETCH)):
        unseen = {passage for passage in unseen if passage not in text}
    refuse_overlap(len(passages - unseen), len(passages), f"passages drawn from {corpus.val.name}")
