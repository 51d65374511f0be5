"""One update of a 7B model as rank 0 of 8, on tensors without memory: python simulated_ranks.py "ARGUMENTS" ...

For each launch, it prints a JSON line with the most bytes that were alive at once, and the dry run's forecast.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
os.environ |= {"RANK": "0", "WORLD_SIZE": "8"}

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

import model as model_file
from engine import build
from engine.dry_run import memory_needed
from engine.sharding import make_mesh
from settings import make_config, read_arguments
from trainer_config import Architecture
from utils import autocast

LLAMA_7B = "n_layer=32 n_head=32 n_embd=4096 tie_embeddings=false block_size=1024 batch_size=1 dropout=0"


class Tracker(MemTracker):
    """Keeps only the overall peak: one for each module would take most of the time."""

    peak = 0

    def _update_peak_stats(self, state):
        self.peak = max(self.peak, sum(kinds["Total"] for kinds in self._curr_mem_snap.values()))


def rehearse(arguments):
    config = make_config(read_arguments(f"{LLAMA_7B} {arguments}".split())[1])
    config.gradient_accumulation_steps = 8
    arch = Architecture(**config.model.model_dump(), vocab_size=32000, block_size=config.block_size)
    device = torch.device("cpu")
    mesh = make_mesh(config.parallel, device)
    build.make_mesh = lambda *_: mesh  # which needs real values
    with FakeTensorMode(allow_non_fake_inputs=True):
        forecast = memory_needed(build.blank_model(arch), config, "bfloat16", on_cpu=False)
        model = build.build_model(arch, config, None, None, device, "bfloat16")
        ids, tracker = torch.zeros(config.batch_size, config.block_size, dtype=torch.long), Tracker()
        tracker.track_external(model)
        with tracker:
            shards = [weight.to_local() for weight in model.parameters()]
            moments = [torch.zeros_like(shard) for shard in shards * 2]  # as after the first step
            with autocast(device, "bfloat16"):
                loss = model(ids, ids)[0]
            loss.backward()
            del moments
    return {"peak": tracker.peak, "forecast": forecast}


if __name__ == "__main__":
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model_file.CPU_CHUNK = model_file.GPU_CHUNK
    for job in sys.argv[1:]:
        print(json.dumps(rehearse(job)))
