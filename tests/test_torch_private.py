"""engine/torch_private.py uses names that torch may move. These fail when it does."""

import ast
import inspect

import torch
import torch.distributed as dist

from engine import torch_private
from engine.compiling import FallBackNotice

from helpers import ROOT, source_files


def test_a_quick_optimiser_is_torchs_without_its_decorators():
    weights = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    quick = torch_private.quick_start(torch.optim.AdamW)
    for weight, kind in zip(weights, (quick, torch.optim.AdamW), strict=True):
        optimizer = kind([weight], fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            (weight * torch.arange(3.0)).square().sum().backward()
            optimizer.step()
    assert weights[0].equal(weights[1])
    for method in ("add_param_group", "zero_grad", "step"):
        assert inspect.unwrap(getattr(torch.optim.AdamW, method)) is not getattr(torch.optim.AdamW, method)


def test_the_compiler_is_found_and_its_falling_back_is_said_once(capfd):
    torch.compiler.reset()
    assert torch_private.compiler_is_loaded()
    torch_private.watch_compiler(FallBackNotice(), may_fall_back=True)
    for function in (lambda x: x + 1, lambda x: x * 2):
        assert torch.compile(function, backend=lambda graph, inputs: 1 / 0)(torch.ones(1)).item() == 2
    torch_private.watch_compiler(FallBackNotice(), may_fall_back=False)
    (line,) = capfd.readouterr().err.splitlines()
    assert "runs eagerly" in line and "division by zero" in line


def test_the_cpu_is_asked_about_bfloat16():
    assert torch_private.cpu_has_bfloat16() in (True, False)


def test_a_shard_is_reached_and_scaled_in_place():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)])
        assert type(torch_private.local(sharded)) is torch.Tensor
        torch_private.scale_all([torch_private.local(sharded)], torch.tensor(0.5))
        assert sharded.full_tensor().tolist() == [0.5] * 4
    finally:
        dist.destroy_process_group()


def test_no_other_file_uses_a_private_name_of_torch():
    not_torchs = {"_mergeable_ranks", "_pat_str", "_special_tokens", "_model_mapping", "_exit"}
    for other in set(source_files()) - {ROOT / "engine/torch_private.py"}:
        for node in ast.walk(ast.parse(other.read_text("utf-8"))):
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [*(getattr(node, "module", None) or "").split("."), *(alias.name for alias in node.names)]
            if isinstance(node, ast.Constant) and str(node.value).startswith("torch._"):
                names = node.value.split(".")
            private = {part for name in names for part in name.split(".") if part[:1] == "_" and part[:2] != "__"}
            assert not private - not_torchs, f"{other}, line {node.lineno}"
