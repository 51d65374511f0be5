"""What the compiler makes of a run: few graphs, none broken, and none made again after the first step."""

from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from engine import compiling, fusion
from engine.build import recomputed_forward
from engine.kernel_checks import check_grouped
from engine.launch import open_run
from engine.plan import count_steps, in_steps
from layers import head
from layers.trust import trusted
from model import Model
from objectives import OBJECTIVES
from trainer_config import Architecture

from helpers import OBJECTIVES as STARTS
from helpers import ROOT, assert_same_run, random_model, train, train_script


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that is compiled, the number of updates that had been begun. No code is generated."""
    made, begun, compile_, update = [], [], torch.compile, train_script.update

    def backend(graph, inputs):
        made.append(len(begun))
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, **options | {"backend": backend})
    )
    monkeypatch.setattr(train_script, "update", lambda *given: begun.append(1) or update(*given))
    monkeypatch.setattr(compiling, "missing_tool", lambda device: None)
    monkeypatch.setattr(head, "kernels", dict(head.kernels))

    def run(arguments, may_break=False):
        torch.compiler.reset()
        for record in (made, begun, counters):
            record.clear()
        train(f"{arguments} compile=true")
        assert may_break or not counters["graph_break"]
        return made

    yield run
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ("arch=fast ngram_rows=8", 2),
        ("activation_checkpointing=true", 2),
        ("init_from=base lora_rank=2", 3),  # the first block's input needs no gradient
        ("init_from=base lora_rank=2 activation_checkpointing=true", 3),
    ],
)
def test_all_blocks_share_a_graph_and_the_head_has_another(settings, count, graphs):
    settings += " max_iters=4" + " n_layer=4" * ("base" not in settings)
    train("out_dir=base n_layer=4 max_iters=1")
    train(f"{settings} out_dir=eager")
    assert graphs(settings) == [1] * count
    assert_same_run("eager", "default", 1e-4)


def test_documents_one_by_one_compile_once_for_any_number_of_them(graphs):
    made = graphs("mask_documents=true format=lines block_size=300 batch_size=2 max_iters=4", may_break=True)
    assert set(made) == {1}


def test_on_a_gpu_the_embedding_and_the_last_norm_are_compiled_too(graphs):
    made, model = graphs("max_iters=0"), random_model()
    compiling.compile_the_rest(model, torch.device("cuda"), "float32", joins_documents=False)
    model(torch.zeros(1, 4, dtype=torch.long))
    assert len(made) == 2


@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
def test_conversations_compile_in_a_few_lengths_and_train_alike(name, graphs):
    settings = f"{STARTS[name]} max_iters=8 optimizer=sgd batch_size=2"
    train("out_dir=base max_iters=1")
    train(f"{settings} out_dir=eager")
    assert len(graphs(settings)) <= 4  # blocks at 128 and 256 tokens, and the head at first and for any length
    assert_same_run("eager", "default", 1e-4)


def test_grouped_experts_compile_to_one_graph(graphs, monkeypatch):
    settings = "n_expert=4 n_hidden=32 bias=true dtype=bfloat16 optimizer=sgd max_iters=3"
    train(f"{settings} out_dir=eager")
    monkeypatch.setattr(train_script, "choose_kernels", lambda model, *given: check_grouped(model, *given[1:3]))
    assert graphs(settings) == [1, 1]
    assert_same_run("eager", "default", 0.01)


def test_flex_attention_compiles_once_for_any_documents():
    torch.compiler.reset()
    model, made = random_model(n_embd=64), []
    for block in model.layers:
        block.compile(
            fullgraph=True, backend=vars(model).setdefault("backend", lambda graph, _: made.append(1) or graph)
        )
    trusted["flex"] = "cpu"  # where it has no backward pass
    for length in (3, 50, 170):
        model.features(torch.zeros(1, 200, dtype=torch.long), torch.arange(200)[None] % length)
    assert made == [1]


@pytest.mark.parametrize("recomputed", [False, True])
def test_products_of_one_input_are_merged_and_give_the_same_gradients(recomputed, monkeypatch):
    model, ids, products = random_model(n_kv_head=2, qkv_bias=True).requires_grad_(), torch.randint(257, (2, 9)), []

    def count(graph, inputs):
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        products.append(sum(node.target is F.linear for part in parts for node in part.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(fusion, "generate_code", count)
    expected = torch.autograd.grad(model(ids, ids)[0], list(model.parameters()))
    torch.compiler.reset()
    for block in model.layers:
        if recomputed:
            block.forward = MethodType(recomputed_forward, block)
        block.compile(backend=fusion.compile_merged)
    torch.testing.assert_close(
        torch.autograd.grad(model(ids, ids)[0], list(model.parameters())), expected, atol=1e-4, rtol=1e-4
    )
    assert products == [4]  # of 7


@pytest.mark.parametrize(
    ("recipe", "expected"), [("config", False), ("configs/fast", False), ("configs/gpu", True), ("configs/gpt2", True)]
)
def test_on_a_gpu_auto_compiles_only_a_run_that_repays_it(recipe, expected):
    config = open_run([f"{ROOT / recipe}.yaml"], OBJECTIVES).config
    model = Model(Architecture(**config.model.model_dump(), vocab_size=50257, block_size=config.block_size), blank=True)
    data = type("Data", (), {"tokens_per_row": config.block_size})
    cfg = in_steps(config.training, count_steps(config.training, model, data, train_script.State()))
    assert compiling.compiling_pays(model, cfg, torch.device("cuda")) == expected
