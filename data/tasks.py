"""The files that a model is judged on: questions with options to choose from, and prompts to complete."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from data.batch import Example
from data.chat import Chat
from data.files import cache_folder
from data.listing import find_files
from data.readers import BadRow, table_or_lines
from data.rows import Row, read_choices, read_prompt, template_options
from data.tokenizer import Tokenizer
from trainer_config import EvaluationConfig
from utils import UserError


class Question(NamedTuple):
    """The model is right if it finds the option numbered `answer` the likeliest."""

    group: str
    options: list[Example]
    answer: int
    per_token: bool = False  # also rank the options by their mean log-probability


def convert_rows(names: list[str], encoding: str, convert: Callable) -> Iterator[tuple[str, Any]]:
    """Each row's place, and `convert(row, its file's name)`."""
    for file in find_files(names, cache_folder(None)) if names else []:
        rows = list(table_or_lines(file, encoding))
        if not rows:
            raise UserError(f"{file} holds no rows; give it some")
        for where, row in rows:
            try:
                yield where, convert(row, file.name.partition(".")[0])
            except UserError as error:
                raise UserError(f"{where}: {error}") from None


def text_of(row: dict, name: str) -> str:
    if not isinstance(row.get(name), str) or not row[name]:
        raise BadRow(f"{name} must be text")
    return row[name]


class QuestionReader:
    """Turns rows of BLiMP, HellaSwag and single-choice files into Questions of at most `context` tokens."""

    def __init__(self, tokenizer: Tokenizer, context: int, few_shot: int) -> None:
        self.tokenizer, self.context, self.few_shot = tokenizer, context, few_shot
        self.shots: dict[str, list[str]] = defaultdict(list)  # by group, the solved questions that are shown first

    def question(self, row: Any, name: str) -> Question | None:
        fields = set(row) if isinstance(row, dict) else set()
        if "sentence_good" in fields:
            options = [self.option("", text_of(row, side)) for side in ("sentence_good", "sentence_bad")]
            return Question(row.get("UID") or name, options, 0)
        if "endings" in fields:
            return self.best_ending(row, name)
        if {"question", "answer"} <= fields:
            return self.single_choice(row, str(row.get("source") or name))
        raise BadRow("a task row has question and answer; or ctx, endings and label; or sentence_good and sentence_bad")

    def option(self, context: str, ending: str) -> Example:
        """The ending's tokens are the targets. If it is all too long, the start of the context goes."""
        before = self.tokenizer.start_ids + self.tokenizer.encode(context).tolist() or [self.tokenizer.end_id]
        after = self.tokenizer.encode_rest(ending).tolist()
        weights = np.repeat([0.0, 1.0], [len(before), len(after)])[-self.context - 1 :]
        return Example(np.array(before + after)[-len(weights) :], weights)

    def best_ending(self, row: dict, group: str) -> Question:
        label, endings = str(row.get("label")), row["endings"]
        if not (isinstance(endings, list) and label.isdecimal() and int(label) < len(endings)):
            raise BadRow("label must number one of the endings; HellaSwag's test split has none, so use its val split")
        options = [self.option(text_of(row, "ctx"), f" {ending}") for ending in endings]
        return Question(group, options, int(label), per_token=True)

    def single_choice(self, row: dict, group: str) -> Question | None:
        choices = read_choices(Row({"choices": row.get("choices")})).values()
        listed = "".join(f"\n{chr(65 + index)}. {choice}" for index, choice in enumerate(choices))
        asked = f"{text_of(row, 'question')}{listed}\nAnswer:"
        answer = str(row["answer"]).strip().upper()
        letters = "ABCD"
        while chr(65 + len(letters)) in re.findall(r"(?:^|\s|\()([A-Z])[.):]", asked):
            letters += chr(65 + len(letters))
        letters = letters[: len(choices or letters)]
        if len(answer) != 1 or answer not in letters:
            raise BadRow(f"answer is {answer[:20]!r}, and must be one of the letters {letters}")
        shots = self.shots[group]
        if len(shots) < self.few_shot:  # a source's first rows are its examples, and are not scored
            shots.append(f"{asked} {answer}\n\n")
            return None
        options = [self.option("".join(shots) + asked, f" {letter}") for letter in letters]
        return Question(group, options, letters.index(answer))


def read_questions(cfg: EvaluationConfig, tokenizer: Tokenizer, context: int, encoding: str) -> list[Question]:
    reader = QuestionReader(tokenizer, context, cfg.few_shot)
    questions = [question for _, question in convert_rows(cfg.tasks, encoding, reader.question) if question]
    if cfg.tasks and not questions:
        raise UserError(f"few_shot={cfg.few_shot} uses up every question in {cfg.tasks[0]}; lower it")
    return questions


def read_prompts(names: list[str], tokenizer: Tokenizer, encoding: str) -> list[tuple[str, list[int]]]:
    """Each prompt's text and tokens. A plain text file holds one on each line."""

    def convert(row: Any, name: str) -> tuple[str, list[int]]:
        content = row.get("content") if isinstance(row, dict) else row
        opened = Row({"prompt": content} if content is not None else row)
        messages = read_prompt(opened)
        if not any(message["role"] == "user" for message in messages):
            raise BadRow("a prompt row has content, prompt or messages")
        text = messages[-1].get("as_written", messages[-1]["content"])
        if tokenizer.spec.get("chat_template"):
            return text, Chat(tokenizer).prompt(messages, template_options(opened))
        return text, tokenizer.prompt_ids(text)

    return [prompt for _, prompt in convert_rows(names, encoding, convert)]
