"""Kill a run at random moments, half of them during saves, and compare its end with an unbroken run's.

python tests/chaos.py [KILLS [SEED]]
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from helpers import assert_same_run, finish, spawn, train, wait_for, write_workspace


def chaos(kills, seed):
    """Returns how many kills left a half-written checkpoint."""
    rng, torn, folder = random.Random(seed), 0, Path("runs/broken/checkpoints")
    settings = f"n_embd=128 n_hidden=512 dropout=0.1 max_iters={20 + 10 * kills} save_interval=1 eval_interval=7"
    train(f"{settings} out_dir=unbroken")
    for kill in range(kills):
        launched = time.time_ns()

        def touched(paths, since=launched):
            try:
                return any(path.stat().st_mtime_ns > since for path in paths)
            except FileNotFoundError:
                return False

        process = spawn(f"{settings} out_dir=broken init_from=auto")
        if kill % 2:
            wait_for(lambda: touched(folder.glob(".step-*.tmp")), process, pause=0.0005)
            time.sleep(rng.uniform(0, 0.004))
        elif rng.random() < 0.25:  # while it starts up
            time.sleep(rng.uniform(0, 2))
        else:
            wait_for(lambda: touched(Path("runs/broken").glob("metrics.jsonl")), process)
            time.sleep(rng.uniform(0, 0.2))
        process.kill()
        finish(process, code=-9)
        leftovers = list(folder.glob(".*"))
        assert len(leftovers) <= 1, leftovers
        torn += touched(leftovers)
    finish(spawn(f"{settings} out_dir=broken init_from=auto"))
    assert_same_run("unbroken", "broken")
    assert not list(Path("runs/broken").rglob("*.tmp"))
    return torn


if __name__ == "__main__":
    import torch

    torch.set_num_threads(1)
    count, start = (int(number) for number in [*sys.argv[1:], *("50", "0")[len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"OMP_NUM_THREADS": "1", "TRAINLET_CACHE": f"{scratch}/cache"}
        write_workspace(Path(scratch))
        print(f"{count} kills, {chaos(count, start)} inside a save: weights and metrics equal the unbroken run's")
