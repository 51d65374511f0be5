"""Judging a model beyond its loss: choice tasks, and text that it writes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from data.batch import Batch, Example, collate, per_example
from data.chat import Chat, read_prompt, stop_ids
from data.files import ROW_SUFFIXES, cache_folder, find_files, kind
from data.order import my_share
from data.readers import BadRow, Reader
from data.tokenizer import IMAGE, Tokenizer
from engine.generate import Sampling, generate
from engine.metrics import Means
from model import Model
from trainer_config import EvaluationConfig
from utils import UserError

QUESTIONS_PER_BATCH = 8


def logprobs(model: nn.Module, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, list[Tensor]]:
    """The log-probability of each of the batch's targets, and the routings."""
    inputs = {name: value for name, value in batch.inputs.items() if name != "weights"}
    return model(**inputs, per_token=True, temperature=temperature)


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """An empty prompt starts a new document; a model of characters may never have seen that, so it gets a new line."""
    ids = tokenizer.start_ids + tokenizer.encode(text).tolist()
    newline = tokenizer.spec["kind"] == "byte" or "\n" in tokenizer.spec.get("alphabet", "")
    return ids or (tokenizer.encode("\n").tolist() if newline else [tokenizer.end_id])


def stream_text(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    length: int,
    seed: int,
    images: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Iterator[str]:
    """New text, piece by piece, until an end token. A character split over several tokens comes out whole."""
    stop = stop_ids(tokenizer)
    sampling = Sampling(
        length, tokenizer.size, stop=stop, suppress=[tokenizer.added[IMAGE]] if model.vision else [], **options
    )
    ids = prompt[-4:]  # some decoders treat a text's first token differently
    shown = len(tokenizer.decode(ids))
    for ((_, token, _),) in generate(model, [prompt], sampling, [seed], images):
        ids += [token] * (token not in stop)
        text = tokenizer.decode(ids).rstrip("\ufffd")
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids)[shown:]


@dataclass
class Question:
    group: str
    options: list[Example]
    answer: int
    per_token: bool = False  # also rank the options by their mean log-probability


class Judge:
    """Reads its files at start-up, so that a bad row stops nothing but the launch."""

    def __init__(self, cfg: EvaluationConfig, tokenizer: Tokenizer, context: int, encoding: str = "utf-8") -> None:
        self.cfg, self.tokenizer, self.context, self.reader = cfg, tokenizer, context, Reader(encoding)
        self.shots: dict[str, list[str]] = defaultdict(list)
        self.questions = [question for question in self.read(cfg.tasks, self.question) if question]
        self.prompts = self.read(cfg.prompts, self.prompt)
        if cfg.tasks and not self.questions:
            raise UserError(f"few_shot={cfg.few_shot} uses up every question in {cfg.tasks[0]}; lower it")
        self.has_work = bool(self.questions or self.prompts)

    def read(self, names: list[str], convert: Any) -> list[Any]:
        items = []
        for file in find_files(names, cache_folder(None)) if names else []:
            if kind(file) in ROW_SUFFIXES or convert == self.question:
                rows = list(self.reader.rows(file))
            else:
                lines = "".join(self.reader.pieces(file)).split("\n")
                rows = [(f"{file}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]
            if not rows:
                raise UserError(f"{file} holds no rows; give it some")
            for where, row in rows:
                try:
                    items.append(convert(row, file))
                except UserError as error:
                    raise UserError(f"{where}: {error}") from None
        return items

    def option(self, context: str, ending: str) -> Example:
        """The ending's tokens are the targets. If it is all too long, the start of the context goes."""
        before = self.tokenizer.start_ids + self.tokenizer.encode(context).tolist() or [self.tokenizer.end_id]
        after = self.tokenizer.encode(ending).tolist()
        ids, weights = np.array(before + after), np.repeat([0.0, 1.0], [len(before), len(after)])
        return Example(ids[-self.context - 1 :], weights[-self.context - 1 :])

    def question(self, row: Any, file: Path) -> Question | None:
        def text(name: str) -> str:
            if not isinstance(row.get(name), str) or not row[name]:
                raise BadRow(f"{name} must be text")
            return row[name]

        fields, name = set(row) if isinstance(row, dict) else set(), file.name.partition(".")[0]
        if "sentence_good" in fields:
            return Question(
                row.get("UID") or name, [self.option("", text(side)) for side in ("sentence_good", "sentence_bad")], 0
            )
        if "endings" in fields:
            label, endings = str(row.get("label")), row["endings"]
            if not (isinstance(endings, list) and label.isdecimal() and int(label) < len(endings)):
                raise BadRow(
                    "label must number one of the endings; HellaSwag's test split has none, so use its val split"
                )
            return Question(
                name, [self.option(text("ctx"), f" {ending}") for ending in endings], int(label), per_token=True
            )
        if not {"question", "answer"} <= fields:
            raise BadRow(
                "a task row has question and answer; or ctx, endings and label; or sentence_good and sentence_bad"
            )
        if isinstance(row.get("choices"), dict):  # as in ARC
            row["choices"] = row["choices"].get("text", "")
        if not isinstance(row.get("choices"), list | None):
            raise BadRow("choices must be a list of texts")
        listed = "".join(f"\n{chr(65 + index)}. {choice}" for index, choice in enumerate(row.get("choices") or []))
        asked, answer = f"{text('question')}{listed}\nAnswer:", str(row["answer"]).strip().upper()
        letters = "ABCD"
        while chr(65 + len(letters)) in re.findall(r"(?:^|\s|\()([A-Z])[.):]", asked):
            letters += chr(65 + len(letters))
        letters = letters[: len(row.get("choices") or letters)]
        if len(answer) != 1 or answer not in letters:
            raise BadRow(f"answer is {answer[:20]!r}, and must be one of the letters {letters}")
        shots = self.shots[group := str(row.get("source") or name)]
        if len(shots) < self.cfg.few_shot:  # a source's first rows are its examples, and are not scored
            shots.append(f"{asked} {answer}\n\n")
            return None
        return Question(
            group, [self.option("".join(shots) + asked, f" {letter}") for letter in letters], letters.index(answer)
        )

    def prompt(self, row: Any, file: Path) -> tuple[str, list[int]]:
        content = row.get("content") if isinstance(row, dict) else row
        messages = read_prompt({"prompt": content} if content is not None else row)
        if not any(message["role"] == "user" for message in messages):
            raise BadRow("a prompt row has content, prompt or messages")
        text = messages[-1]["content"]
        return text, Chat(self.tokenizer).prompt(messages) if self.tokenizer.spec.get("chat_template") else prompt_ids(
            self.tokenizer, text
        )

    def score_tasks(self, model: Model) -> dict[str, float]:
        """Accuracy per group, over all ranks. A tie is wrong."""
        means, device = Means(), model.embed_tokens.weight.device
        for part in filter(None, my_share(range(len(self.questions)), QUESTIONS_PER_BATCH)):
            questions = [self.questions[index] for index in part]
            batch = collate([option for question in questions for option in question.options]).to(device)
            totals, sizes = (
                per_example(logprobs(model, batch)[0], batch),
                [len(question.options) for question in questions],
            )
            for name, values in (("accuracy", totals), ("accuracy_per_token", totals / batch.extra["shares"])):
                for question, options in zip(questions, values.cpu().split(sizes), strict=True):
                    if name == "accuracy" or question.per_token:
                        means.add(
                            {
                                f"task/{question.group}/{name}": (
                                    int((options >= options[question.answer]).sum() == 1),
                                    1,
                                )
                            }
                        )
        return means.read()

    def complete_prompts(self, model: Model) -> list[dict[str, Any]]:
        """Greedily, so that what changes from one evaluation to the next is the model."""
        return [
            {
                "content": text,
                "completion": "".join(
                    stream_text(model, self.tokenizer, ids, self.cfg.generation_tokens, 0, temperature=0)
                ),
            }
            for text, ids in self.prompts
        ]
