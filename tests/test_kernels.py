"""The paths that stand in for masks and for a loop over experts, as far as a CPU can run them."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask

import model as model_file
from engine import kernel_checks
from layers import documents, experts
from layers.trust import trusted

from helpers import CPU, random_model, train


def random_positions(rng, rows, length):
    runs = [torch.arange(rng.choice([1, 1, 2, 40, 128, 300])) for _ in range(rows * length)]
    return torch.cat(runs)[: rows * length].view(rows, length)  # so a row may start within a document


def check_grouped(model):
    kernel_checks.check_grouped(SimpleNamespace(model=model, device=CPU, dtype="bfloat16"))


def dense(positions):
    index = torch.arange(positions.shape[1])
    return (index <= index[:, None]) & (index >= (index - positions)[..., None])


@pytest.mark.parametrize("switches", [{"arch": "fast", "ngram_rows": 8}, {"n_kv_head": 2}])
def test_documents_one_by_one_give_what_a_mask_gives(switches, monkeypatch):
    model, positions = random_model(**switches).requires_grad_(), random_positions(random.Random(0), 2, 300)
    ids, results = torch.randint(257, positions.shape), []
    for longest in (300, 299):
        monkeypatch.setitem(documents.LONGEST_MASKED, "cpu", longest)
        loss = model(ids, ids, positions)[0] / 600
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert isinstance(documents.document_mask(torch.arange(300)[None], positions, 300), documents.Pieces)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_what_is_kept_for_the_backward_pass_is_linear_in_the_context():
    def kept(length):
        sizes, ids = [], torch.zeros(1, length, dtype=torch.long)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            random_model().requires_grad_().features(ids, torch.arange(length)[None] % 700)
        return sum(sizes)

    assert kept(10240) < 10.5 * kept(1024)


def test_the_tiles_are_exactly_those_that_hold_a_visible_key():
    rng = random.Random(0)
    for length in (1, 127, 128, 129, 700):
        positions = random_positions(rng, 3, length)
        mask, expected = documents.tiles(positions).block_mask, dense(positions)
        assert create_mask(mask.mask_mod, 3, 1, length, length, "cpu")[:, 0].equal(expected)
        assert mask.to_dense()[:, 0].equal(F.max_pool2d(expected.float(), 128, ceil_mode=True).int())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_gives_what_a_mask_gives():
    positions, q, (k, v) = (
        random_positions(random.Random(1), 2, 200),
        torch.randn(2, 4, 200, 16),
        torch.randn(2, 2, 2, 200, 16),
    )
    expected = model_file.attend(q, k, v, dense(positions)[:, None], 0.0)
    torch.testing.assert_close(model_file.attend(q, k, v, documents.tiles(positions), 0.0), expected)


@pytest.mark.parametrize("switches", [{}, {"mlp": "gelu", "bias": True}])
def test_grouped_experts_pass_their_check_and_give_what_the_loop_gives(switches):
    model, ids = random_model(n_expert=9, **switches).requires_grad_(), torch.randint(257, (1, 4))  # some stay idle
    expected = torch.autograd.grad(model(ids, ids)[0], list(model.parameters()))
    check_grouped(model)
    assert trusted == {"grouped": "cpu"}
    torch.testing.assert_close(
        torch.autograd.grad(model(ids, ids)[0], list(model.parameters())), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("kernel", "said"), [(lambda y: y * 1.1, "off by"), (lambda y: y.nope, "AttributeError")])
def test_a_kernel_that_is_wrong_or_fails_is_said_once_and_not_used(kernel, said, monkeypatch, capsys):
    grouped_mm = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *given, **options: kernel(grouped_mm(*given, **options)))
    check_grouped(random_model(n_expert=3))
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and "plain and slower" in line and not trusted


def test_experts_with_a_weight_of_another_kind_keep_to_the_loop():
    model = random_model(n_expert=3)
    model.layers[0].mlp.experts[0].gain = torch.nn.Parameter(torch.ones(1))
    check_grouped(model)
    assert not trusted


def test_a_run_trusts_no_kernel_that_an_earlier_one_checked():
    trusted["grouped"] = "cpu"
    train("n_expert=3 max_iters=0")
    assert not trusted


def test_a_grouped_bias_sums_its_gradient_in_full_precision():
    layer, owners = torch.nn.Linear(8, 8), torch.zeros(4096, dtype=torch.long)
    with torch.autocast("cpu", torch.bfloat16):
        y = experts.grouped_linear([layer], owners, torch.tensor([4096], dtype=torch.int32), torch.ones(4096, 8))
    y.backward(torch.ones_like(y))
    assert layer.bias.grad.tolist() == [4096] * 8


def test_flex_attention_is_not_used_where_an_edit_caps_the_scores(monkeypatch, capsys):
    def capped(q, k, v, mask, dropout):
        scores = 50 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 50)
        return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1) @ v

    monkeypatch.setattr(kernel_checks, "attend", capped)
    kernel_checks.check_flex(random_model().arch, CPU, "float32")
    assert "off by" in capsys.readouterr().err and not trusted
