import json
import random
from pathlib import Path

import pytest
import torch

from engine.build import load_model
from engine.source import open_source
from tools import evaluate, plot
from utils import UserError

from helpers import CPU, call, metrics, train, words, write_rows


def test_tasks_equal_a_slow_count_in_training_and_in_the_tool(capsys):
    rng = random.Random(0)
    pairs = [{"sentence_good": words(rng, 2), "sentence_bad": words(rng, 2), "UID": "p"} for _ in range(20)]
    pairs.append({"sentence_good": "tie", "sentence_bad": "tie", "UID": "p"})
    swag = [
        {"ctx": words(rng, 2), "endings": [words(rng, n) for n in (1, 2, 3, 2)], "label": rng.choice([0, "1"])}
        for _ in range(20)
    ]
    quiz = [{"question": words(rng, 1), "answer": rng.choice("ABCD"), "source": source} for source in "xy" * 10]
    for name, rows in {"pairs": pairs, "swag": swag, "quiz": quiz, "prompts": [{"content": "the"}]}.items():
        write_rows(f"{name}.jsonl", rows)
    judged = "tasks=[pairs.jsonl,swag.jsonl,quiz.jsonl] few_shot=1 prompts=prompts.jsonl generation_tokens=5"
    train(judged)
    model = load_model(open_source("runs/default"), CPU, "float32")

    def accuracy(cases, per_token=False):
        right = 0
        for context, endings, answer in cases:
            scores = []
            for ending in endings:
                ids = torch.tensor((list(context.encode()) or [256]) + list(ending.encode()))
                picked = model(ids[None, :-1])[0][0].log_softmax(-1).gather(1, ids[1:, None])[-len(ending) :]
                scores.append(picked.mean() if per_token else picked.sum())
            right += all(scores[answer] > score for index, score in enumerate(scores) if index != answer)
        return right / len(cases)

    continuations = [(row["ctx"], [" " + ending for ending in row["endings"]], int(row["label"])) for row in swag]
    shot = f"{quiz[0]['question']}\nAnswer: {quiz[0]['answer']}\n\n"
    expected = {
        "task/p/accuracy": accuracy([("", [row["sentence_good"], row["sentence_bad"]], 0) for row in pairs]),
        "task/swag/accuracy": accuracy(continuations),
        "task/swag/accuracy_per_token": accuracy(continuations, per_token=True),
        "task/x/accuracy": accuracy(
            [
                (f"{shot}{row['question']}\nAnswer:", [" A", " B", " C", " D"], "ABCD".index(row["answer"]))
                for row in quiz[2::2]
            ]
        ),
    }
    capsys.readouterr()
    call(evaluate, judged)
    scores, written = map(json.loads, capsys.readouterr().out.splitlines())
    assert {name: scores[name] for name in expected} == {name: metrics()[-1][name] for name in expected} == expected
    assert written == json.loads(Path("runs/default/generations/step-00000006.jsonl").read_text())


def test_a_bad_task_row_stops_the_launch():
    write_rows("t.jsonl", [{"ctx": "a", "endings": ["b", "c"], "label": ""}])
    with pytest.raises(UserError, match="t.jsonl, line 1: label"):
        train("tasks=t.jsonl")


def test_several_runs_are_plotted_under_their_own_names():
    train("out_dir=_a")
    train("out_dir=$b$")
    call(plot, "out_dir=_a,$b$ to=both.svg x=tokens")
    assert all(
        text in Path("both.svg").read_text() for text in ("_a val", "$b$ train", "learning rate", "tokens per second")
    )
