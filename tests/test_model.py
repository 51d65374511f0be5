import pytest
import torch
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import model as model_file
from data.order import Batch
from layers.documents import document_mask
from model import attend
from objectives.balance import auxiliary_loss
from objectives.judge import logprobs
from sample import Sampling, choose, complete
from utils import autocast

from helpers import CPU, assert_same_run, random_model, train

KINDS = [{"arch": "gpt2", "bias": True}, {"n_kv_head": 2}, {"arch": "fast", "layer_sharing": True}, {"n_expert": 3}]
KINDS.append({"arch": "gated", "n_kv_head": 2, "head_dim": 12})


@pytest.fixture(params=KINDS, ids=str)
def model(request):
    return random_model(**request.param)


def test_a_later_token_never_changes_an_earlier_logit(model):
    ids = torch.randint(257, (2, 20))
    other = torch.cat((ids[:, :11], torch.randint(257, (2, 9))), 1)
    torch.testing.assert_close(model(ids)[0][:, :11], model(other)[0][:, :11])
    assert not torch.allclose(model(ids)[0][:, 11], model(other)[0][:, 11])


def test_packed_documents_do_not_see_each_other(model):
    a, b = torch.randint(257, (1, 7)), torch.randint(257, (1, 12))
    positions = torch.cat((torch.arange(7), torch.arange(12)))[None]
    torch.testing.assert_close(
        model(torch.cat((a, b), 1), positions=positions)[0], torch.cat((model(a)[0], model(b)[0]), 1), atol=1e-4, rtol=0
    )


def test_cached_generation_equals_uncached_alone_or_in_a_padded_batch(model):
    prompts, expected = [[5], [1, 2, 3, 4, 9, 9], [7, 8]], []
    for prompt in prompts:
        ids = list(prompt)
        for _ in range(12):
            ids.append(int(model(torch.tensor([ids]))[0][0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    assert complete(model, prompts[1:2], Sampling(12, 257, 0), [0])[0] == expected[1:2]
    stop = expected[0][3]
    ended = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert complete(model, prompts, Sampling(12, 257, 0, stop=[stop]), [0, 1, 2])[0] == ended


def test_generation_goes_on_past_the_context(model):
    assert len(complete(model, [[1] * 70], Sampling(60, 257), [0])[0][0]) == 60


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"suppress": [0, 3]}, [0, 2 / 3, 1 / 3, 0]),
    ],
)
def test_sampling_follows_its_distribution(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3, 9.0]).log().expand(1000, 5)
    picked = choose(logits, Sampling(1, n_ids=4, **options), torch.arange(1000)[:, None] / 1000)
    assert (picked.flatten().bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=2e-3)


def with_head(kind):
    """A model whose `logits` is as a user might make it."""
    model = random_model(n_layer=1, tie_embeddings=kind == "tied").requires_grad_().train()
    plain = model.logits
    if kind == "capped":
        model.logits = lambda hidden: 2 * torch.tanh(plain(hidden) / 2)
    elif kind == "with a gain":
        model.gain = torch.nn.Parameter(torch.tensor(0.7))
        model.logits = lambda hidden: plain(hidden) * model.gain
    elif kind == "a sum of two":  # autograd gives both the same tensor as their gradient
        model.offset = torch.nn.Parameter(torch.randn(257, 32) / 9)
        model.logits = lambda hidden: F.linear(hidden, model.head_weight + model.offset)
    elif kind == "frozen":
        model.lm_head.requires_grad_(False)
    elif kind == "all that is trained":
        model.requires_grad_(False).lm_head.requires_grad_()
    return model


def assert_same_loss_and_gradients(model, ours, plain, tolerance):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    results = [(loss, *torch.autograd.grad(3 * loss, trained)) for loss in (ours, plain)]
    for mine, theirs in zip(*results, strict=True):
        assert mine.dtype == theirs.dtype and (mine - theirs).norm() / theirs.norm() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-2), ("float16", 5e-3)])
@pytest.mark.parametrize("use", ["sum", "weighted", "per_token"])
@pytest.mark.parametrize(
    "kind", ["tied", "untied", "capped", "with a gain", "a sum of two", "frozen", "all that is trained"]
)
def test_the_chunked_head_equals_the_plain_one(kind, use, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(model_file, "CPU_CHUNK", 1)
    monkeypatch.setattr(model_file, "CHUNK_ROWS", 128)
    model, (ids, targets) = with_head(kind), torch.randint(257, (2, 10, 30))
    weights = torch.ones(300) if use == "sum" else torch.rand(300)
    assert len(model.chunks(weights)) == 3
    with autocast(CPU, dtype):
        if use == "per_token":
            ours = -(logprobs(model, Batch({"ids": ids, "targets": targets}), 0.7)[0] * weights).sum()
        else:
            ours = model(ids, targets, weights=None if use == "sum" else weights)[0]
    with autocast(CPU, dtype):
        logits = model(ids)[0].flatten(0, 1).float() / (0.7 if use == "per_token" else 1)
    plain = (F.cross_entropy(logits, targets.flatten(), reduction="none") * weights).sum()
    assert_same_loss_and_gradients(model, ours, plain, tolerance)


@pytest.mark.parametrize("kind", ["tied", "with a gain"])
def test_the_chunked_head_is_the_same_compiled(kind, monkeypatch):
    monkeypatch.setattr(model_file, "CPU_CHUNK", 1)
    monkeypatch.setattr(model_file, "CHUNK_ROWS", 128)
    torch.compiler.reset()
    model, (ids, targets) = with_head(kind), torch.randint(257, (2, 10, 30))
    model.chunk_loss = torch.compile(model.chunk_loss, backend="aot_eager", fullgraph=True)
    plain = F.cross_entropy(model(ids)[0].flatten(0, 1), targets.flatten(), reduction="sum")
    assert_same_loss_and_gradients(model, model(ids, targets)[0], plain, 1e-5)


def test_in_float16_the_scaler_reaches_the_gradients_of_a_chunked_head(monkeypatch):
    settings = "dtype=float16 optimizer=sgd learning_rate=0.1 max_iters=2 eval_tokens=64"
    train(f"{settings} out_dir=whole")
    monkeypatch.setattr(model_file, "CPU_CHUNK", 1)
    monkeypatch.setattr(model_file, "CHUNK_ROWS", 128)
    train(settings)
    assert_same_run("whole", "default", 2e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_short_row_attention_equals_the_fused_kernel(masked):
    q, k, v = torch.randn(2, 6, 9, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 8)
    mask = document_mask(torch.arange(9)[None], torch.arange(18).view(2, 9) % 9 % 4, 9) if masked else None
    short = attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask, 0.0)
    torch.testing.assert_close(short.float(), attend(q, k, v, mask, 0.0), atol=0.04, rtol=0)


def test_gates_key_shift_and_the_value_embedding_equal_a_loop_over_heads_and_positions():
    model, ids = random_model(arch="gated", n_layer=1, n_kv_head=2, positions="learned"), torch.randint(257, (1, 6))
    layer, seen = model.layers[0].self_attn, []
    assert model.layers[0].attn_shift is None
    layer.register_forward_hook(lambda _, given, output: seen.extend((given[0][0], output[0])))
    model(ids)
    x, ours = seen

    def standard(row):
        return (row - row.mean()) / (row.var(correction=0) + 1e-5).sqrt()

    q, k = layer.q_proj(x).view(6, 4, 8), layer.k_proj(x).view(6, 2, 8)
    slow = [2, 3, 6, 7]  # of the four pairs of channels, those that rotary positions would turn least
    k[:, :, slow] = torch.cat((torch.zeros(1, 2, 4), k[:-1, :, slow]))
    v = (layer.v_proj(x) + model.embed_values.weight[ids[0]]).view(6, 2, 8)
    for at in range(6):
        heads = []
        for head in range(4):
            scores = torch.stack([standard(q[at, head]) @ standard(key) for key in k[: at + 1, head // 2]])
            mixed = (scores / 8**0.5).softmax(0) @ v[: at + 1, head // 2]
            heads.append(standard(mixed) * 2 / (1 + (-4 * q[at, head].mean()).exp()))
        torch.testing.assert_close(ours[at], layer.o_proj(torch.cat(heads)), atol=1e-4, rtol=0)


def test_the_balancing_loss_is_that_of_transformers_for_each_sequence():
    logits, sequence = torch.randn(2, 12, 4), torch.tensor([0] * 5 + [1] * 4 + [2] * 3)
    # transformers counts shares per token and not per routing, so an even load gives it top_k.
    theirs = [sum(load_balancing_loss_func((layer[sequence == s],), 4, 2) for layer in logits) / 2 / 2 for s in (0, 1)]
    for shares, expected in zip(torch.eye(2), theirs, strict=True):
        batch = Batch({"ids": sequence[None]}, 1, 9, {"sequence": sequence, "shares": shares})
        ours, sums = auxiliary_loss(list(logits.softmax(-1)), batch, 2)
        torch.testing.assert_close(ours, expected)
    assert sum(sums[f"expert_load/{index}"][0] for index in range(4)) == sums["expert_load/0"][1] == 2 * 9 * 2


def test_sharing_keeps_one_set_of_weights_per_group():
    model = random_model(n_layer=6, layer_sharing=True, layer_groups=2)
    assert (len(model.layers), model.order) == (2, [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("arch", ["gpt2", "llama", "fast", "gated"])
def test_blocks_compile_to_one_graph_without_breaks_or_recompiles(arch):
    torch._dynamo.reset()
    model, graphs = random_model(arch=arch, n_layer=3, dropout=0.1).requires_grad_().train(), []
    for block in model.layers:
        block.compile(
            fullgraph=True, backend=vars(model).setdefault("backend", lambda graph, _: graphs.append(graph) or graph)
        )
    for _ in range(3):
        with autocast(CPU, "bfloat16"):
            model(torch.randint(257, (2, 16)), torch.randint(257, (2, 16)))[0].backward()
    assert len(graphs) == 1


def test_a_likely_token_has_its_loss_and_gradient_in_bfloat16():
    logits = torch.tensor([[6.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    loss = model_file.cross_entropy(logits, torch.tensor([0]))
    loss.backward()
    assert loss.item() == pytest.approx(0.002476, rel=1e-3)
    assert logits.grad[0].tolist() == pytest.approx([-0.002473, 0.002473], rel=1e-2)
