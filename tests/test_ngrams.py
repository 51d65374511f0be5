"""Recall from the context, and the n-gram table's own optimiser."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from engine.table import DAMPING, MEMORY, step_table
from layers.recall import recall
from utils import UserError

from helpers import assert_same_run, metrics, on_ranks, random_model, train, weights

TABLE = "arch=fast optimizer=muon learning_rate=1e-3 ngram=3 ngram_lr=0.1 recall=2 grad_clip=0.1"
SPARSE = f"{TABLE} ngram_rows=1001"  # a step reads 768 rows


def slow_recall(document, longest):
    for length in range(longest, 0, -1):
        padded = [None] * longest + document
        for end in range(len(padded) - 1, longest, -1):
            if padded[end - length : end] == padded[-length:]:
                return padded[end], length
    return None, 0


def test_recall_finds_what_a_search_of_the_document_so_far_finds():
    rng = random.Random(0)
    for _ in range(40):
        documents = [rng.choices(range(3), k=rng.randint(1, 12)) for _ in range(rng.randint(1, 3))]
        ids = torch.tensor([sum(documents, [])])
        positions = torch.tensor([[place for document in documents for place in range(len(document))]])
        longest = rng.randint(1, 4)
        tokens, lengths = (found[0].tolist() for found in recall(ids, positions, longest))
        expected = [slow_recall(document[: end + 1], longest) for document in documents for end in range(len(document))]
        assert [(token if length else None, length) for token, length in zip(tokens, lengths, strict=True)] == expected


def test_recall_is_the_same_with_a_cache():
    model, ids = random_model(arch="fast", ngram_rows=50, recall=3), torch.randint(4, (2, 30))
    cache = model.new_cache()
    pieces = [model.features(piece, cache=cache)[0] for piece in ids.split([9, 1, 1, 5, *[1] * 14], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.features(ids)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sparse", [True, False])
def test_the_table_follows_adagrad_row_by_row(sparse):
    table = torch.nn.Parameter(torch.randn(20, 4))
    expected, sums, state = table.detach().clone(), [0.0] * 20, {}
    for step in range(5):
        ids, pull = torch.randint(20, (15,)), torch.randn(15, 4) * step  # the first gradient is zero
        table.grad = None
        (F.embedding(ids, table, sparse=sparse) * pull).sum().backward()
        with torch.no_grad():
            step_table(table, state, 0.3)
        gradients = {row: pull[ids == row].sum(0) for row in set(ids.tolist())} if step else {}
        squares = {row: float(gradient.square().mean()) for row, gradient in gradients.items()}
        sums = [MEMORY * total for total in sums]
        for row, gradient in gradients.items():
            usual = math.prod(squares.values()) ** (1 / len(squares))
            sums[row] += squares[row] / usual
            expected[row] -= 0.3 * gradient / math.sqrt((sums[row] + DAMPING) * usual)
        torch.testing.assert_close(table.detach(), expected)
        assert table.grad.is_sparse == sparse


def test_the_table_is_the_same_sparse_or_dense_on_any_ranks_and_over_a_resume(monkeypatch):
    chat = f"{SPARSE} objective=sft train=rows.jsonl"  # whose ranks read different numbers of rows
    jobs = {name: f"{SPARSE} strategy={name}" for name in ("ddp", "zero1", "zero3")}
    on_ranks(2, [f"{job} out_dir={name}" for name, job in (jobs | {"chat-ddp": chat}).items()])
    layouts = []
    monkeypatch.setattr(
        "engine.optimizers.step_table", lambda p, *rest: (layouts.append(p.grad.is_sparse), step_table(p, *rest))
    )
    train(f"{SPARSE} out_dir=one")
    train(f"{chat} out_dir=chat")
    train(f"{SPARSE} max_iters=3")
    train("init_from=resume max_iters=6")
    assert layouts == [True] * 18 and weights("one")["embed_ngrams.weight"].abs().max() > 0.01
    assert_same_run("one", "default")
    assert_same_run("chat", "chat-ddp", 2e-4)
    for name in jobs:
        assert_same_run("one", name, 2e-4)
    train("init_from=resume out_dir=zero3 strategy=ddp max_iters=7")
    train("init_from=resume max_iters=7")
    assert_same_run("default", "zero3", 2e-4)
    with pytest.raises(UserError, match="cannot set or unset"):
        train("init_from=resume ngram_lr=null")


def test_validation_teaches_the_table_nothing():
    train(f"{SPARSE} out_dir=often eval_interval=1")
    train(f"{SPARSE} val=rows.jsonl text_field=chosen val_fraction=0 max_iters=0 out_dir=never")
    train(f"{SPARSE} eval_interval=99 eval_at_start=false")
    torch.testing.assert_close(weights("often"), weights(), atol=0, rtol=0)
    assert metrics("never", "val/loss") and not weights("never")["embed_ngrams.weight"].any()
