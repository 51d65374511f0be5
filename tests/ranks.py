"""Real ranks on loopback, forked from a process that has imported the slow libraries once."""

import multiprocessing
import os
import runpy
import shlex
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "peft"])


def one_rank(variables, log, first, jobs):
    os.environ.update(variables)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    import train

    if first:
        runpy.run_path(first)
    for job in jobs:
        train.main(shlex.split(job))


def on_ranks(count, jobs, first=None):
    """Each job is a launch of train.py. Each rank runs the script `first` before them. Returns the output."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # as torchrun's agent keeps one
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with tempfile.NamedTemporaryFile() as log:
        places = [{**os.environ, **job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        ranks = [FORKS.Process(target=one_rank, args=(place, log.name, first, jobs)) for place in places]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
            if any(rank.exitcode for rank in ranks) or not wait(running, timeout=400):
                break
        for rank in ranks:
            rank.kill()
        output = Path(log.name).read_text()
    assert [rank.exitcode for rank in ranks] == [0] * count, output[-4000:]
    return output
