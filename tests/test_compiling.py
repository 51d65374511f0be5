"""What the compiler makes of a run: few graphs, none broken, and none made again after the first step."""

from types import SimpleNamespace

import peft  # noqa: F401 (what it imports calls torch.compile, which tests here replace)
import pytest
import torch
from torch._dynamo.utils import counters

import model as model_file
import speedups
from checkpoint import State
from engine.build import blank_model
from engine.kernel_checks import check_grouped
from layers.trust import trusted
from settings import read_launch
from train import COMPILE_PAYS_AFTER, architecture, plan

from helpers import OBJECTIVES as STARTS
from helpers import ROOT, assert_same_run, random_model, train, train_script


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()
    torch._dynamo.config.suppress_errors = False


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
    monkeypatch.setattr(speedups, "missing_tool", lambda device: None)

    def run(arguments, may_break=False):
        torch.compiler.reset()
        for record in (made, begun, counters):
            record.clear()
        train(f"{arguments} compile=true")
        assert may_break or not counters["graph_break"]
        return made

    return run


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


def test_a_head_in_chunks_compiles_for_a_whole_chunk_and_for_the_rest(graphs, monkeypatch):
    train("out_dir=eager")
    monkeypatch.setattr(model_file, "CPU_CHUNK", 1)
    monkeypatch.setattr(model_file, "CHUNK_ROWS", 128)
    assert graphs("") == [1, 1, 1]
    assert_same_run("eager", "default", 1e-4)


def test_falling_back_is_said_once(capfd, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=lambda *_: 1 / 0))
    monkeypatch.setattr(speedups, "missing_tool", lambda device: None)
    monkeypatch.setattr(train_script, "COMPILE_PAYS_AFTER", 1)
    train("max_iters=1")
    (line,) = capfd.readouterr().err.splitlines()
    assert "runs eagerly" in line and "division by zero" in line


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
    speed_up = speedups.speed_up
    monkeypatch.setattr(speedups, "speed_up", lambda task, *rest: check_grouped(task) and speed_up(task, *rest))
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


@pytest.mark.parametrize(
    ("recipe", "expected"), [("config", False), ("configs/fast", False), ("configs/gpu", True), ("configs/gpt2", True)]
)
def test_on_a_gpu_auto_compiles_only_a_run_that_repays_it(recipe, expected, monkeypatch):
    launch, compiled = read_launch([f"{ROOT / recipe}.yaml"]), []
    model = blank_model(architecture(launch, vocab_size=50257))
    data = SimpleNamespace(tokens_per_row=launch.config.block_size, rows_per_epoch=1e9, repeats=1, mixture=None, val={})
    task = SimpleNamespace(config=launch.config, model=model, arch=model.arch, data=data, fixed_shapes=True)
    task.device, task.dtype, task.multiplied_params = torch.device("cuda"), "bfloat16", model.multiplied_params()
    monkeypatch.setattr(speedups, "missing_tool", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function.__name__))
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    cfg, flops = plan(task, State())
    speedups.speed_up(task, cfg, cfg.max_iters * cfg.rows_per_step * cfg.block_size * flops / COMPILE_PAYS_AFTER)
    assert ({"chunk_loss", "embed"} <= set(compiled)) == bool(compiled) == expected
