"""Recall from the context, and the n-gram table's own optimiser."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from model import recall
from optim import DAMPING, MEMORY, Muon, Strategy
from sample import new_cache
from trainer_config import TrainingConfig
from utils import UserError

from helpers import assert_same_run, metrics, random_model, train, weights
from ranks import on_ranks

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
    cache = new_cache(model, 30)
    pieces = [model.features(piece, cache=cache)[0] for piece in ids.split([9, 1, 1, 5, *[1] * 14], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.features(ids)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sparse", [True, False])
def test_the_table_follows_adagrad_row_by_row(sparse):
    table = torch.nn.Parameter(torch.randn(20, 4))
    expected, sums = table.detach().clone(), [0.0] * 20
    optimizer = Muon([{"name": "n-grams", "params": [table]}], TrainingConfig(ngram_lr=0.3))
    for step in range(5):
        ids, pull = torch.randint(20, (15,)), torch.randn(15, 4) * step  # the first gradient is zero
        table.grad = None
        (F.embedding(ids, table, sparse=sparse) * pull).sum().backward()
        optimizer.step()
        gradients = {row: pull[ids == row].sum(0) for row in set(ids.tolist())} if step else {}
        squares = {row: float(gradient.square().mean()) for row, gradient in gradients.items()}
        sums = [MEMORY * total for total in sums]
        for row, gradient in gradients.items():
            usual = math.prod(squares.values()) ** (1 / len(squares))
            sums[row] += squares[row] / usual
            expected[row] -= 0.3 * gradient / math.sqrt((sums[row] + DAMPING) * usual)
        torch.testing.assert_close(table.detach(), expected)
        assert table.grad.is_sparse == sparse


def test_the_table_is_the_same_sparse_or_dense_and_over_a_resume(monkeypatch):
    layouts, step_table = [], Muon.step_table

    def watched(self, table, lr):
        layouts.append(table.grad.is_sparse)
        step_table(self, table, lr)

    monkeypatch.setattr(Muon, "step_table", watched)
    train(f"{SPARSE} out_dir=one")
    train(f"{SPARSE} max_iters=3")
    train("init_from=resume max_iters=6")
    monkeypatch.setattr(Strategy, "allows_sparse", False)
    train(f"{SPARSE} out_dir=dense")
    assert layouts == [True] * 12 + [False] * 6 and weights("one")["embed_ngrams.weight"].abs().max() > 0.01
    assert_same_run("one", "default")
    assert_same_run("one", "dense", 2e-4)
    with pytest.raises(UserError, match="ngram_lr cannot change"):
        train("init_from=resume ngram_lr=null")


def test_muon_and_the_table_train_alike_and_resume_under_every_strategy():
    strategies = ["ddp", "zero1", "zero2", "zero3", "hybrid"]
    job = f"{SPARSE} n_layer=3 n_hidden=23 eval_tokens=64"  # which two ranks split unevenly
    chat = f"{SPARSE} objective=sft train=rows.jsonl"  # whose ranks read different numbers of rows
    jobs = [f"{chat} out_dir=chat-ddp"]
    for name in strategies:
        jobs.append(f"{job} strategy={name} out_dir={name}")
        jobs.append(f"{job} strategy={name} out_dir={name}-resumed max_iters=3")
        jobs.append(f"init_from=resume out_dir={name}-resumed max_iters=6")
    # Each kind of checkpoint is read by each other kind of strategy: whole, split by weights, and split by rows.
    tour = ["zero1", "zero3", "ddp", "zero2", "zero1", "ddp", "hybrid offload=true"]
    jobs += [f"init_from=resume strategy={name} max_iters={step}" for step, name in enumerate(tour, 2)]
    train(f"{job} max_iters=1 eval_interval=1")
    on_ranks(2, jobs)
    train("init_from=resume strategy=ddp offload=false max_iters=9")
    train(f"{job} out_dir=one")
    train(f"{job} out_dir=longer max_iters=9 eval_interval=1")
    train(f"{chat} out_dir=chat")
    assert_same_run("chat", "chat-ddp", 2e-4)
    assert_same_run("longer", "default", 2e-4)
    for name in strategies:
        assert_same_run("one", name, 2e-4)
        assert_same_run(name, f"{name}-resumed")


def test_validation_teaches_the_table_nothing():
    train(f"{SPARSE} out_dir=often eval_interval=1")
    train(f"{SPARSE} val=rows.jsonl text_field=chosen val_fraction=0 max_iters=0 out_dir=never")
    train(f"{SPARSE} eval_interval=99 eval_at_start=false")
    torch.testing.assert_close(weights("often"), weights(), atol=0, rtol=0)
    assert metrics("never", "val/loss") and not weights("never")["embed_ngrams.weight"].any()
