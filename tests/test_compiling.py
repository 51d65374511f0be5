"""What the compiler makes of a run: few graphs, none broken, and none made again after the first step."""

import pytest
import torch
from torch._dynamo.utils import counters

from engine import compiling
from engine.launch import open_run
from engine.plan import count_steps, in_steps
from layers import head
from model import Model
from objectives import OBJECTIVES
from trainer_config import Architecture

from helpers import ROOT, assert_same_run, train, train_script


@pytest.fixture
def graphs(monkeypatch):
    """For each graph that is compiled, the number of updates that had been begun. No code is generated."""
    made, begun, compile_, update = [], [], torch.compile, train_script.update

    def backend(graph, inputs):
        made.append(len(begun))
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, **options, backend=backend))
    monkeypatch.setattr(train_script, "update", lambda *given: begun.append(1) or update(*given))
    monkeypatch.setattr(compiling, "missing_tool", lambda device: None)
    monkeypatch.setattr(head, "kernels", dict(head.kernels))

    def run(arguments):
        torch.compiler.reset()
        for record in (made, begun, counters):
            record.clear()
        train(f"{arguments} compile=true")
        assert not counters["graph_break"]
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


@pytest.mark.parametrize(
    ("recipe", "expected"), [("config", False), ("configs/fast", False), ("configs/gpu", True), ("configs/gpt2", True)]
)
def test_on_a_gpu_auto_compiles_only_a_run_that_repays_it(recipe, expected):
    config = open_run([f"{ROOT / recipe}.yaml"], OBJECTIVES).config
    model = Model(Architecture(**config.model.model_dump(), vocab_size=50257, block_size=config.block_size), blank=True)
    data = type("Data", (), {"tokens_per_row": config.block_size})
    cfg = in_steps(config.training, count_steps(config.training, model, data, train_script.State()))
    assert compiling.compiling_pays(model, cfg, torch.device("cuda")) == expected
