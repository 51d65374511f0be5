"""Break a run again and again while reading it, and compare its end with an undisturbed run's.

python tests/chaos.py [FAULTS [SEED]]

The faults: a kill at any moment or during a save, a signal, a full disk, and a launch on two ranks that loses one.
"""

import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

from checkpoint import saved_steps
from engine.build import load_model
from engine.source import open_source

from helpers import CPU, assert_same_run, finish, spawn, train, wait_for, write_workspace

RUN = Path("runs/broken")


class Chaos:
    def __init__(self, settings, seed):
        self.arguments, self.rng = f"{settings} save_interval=1 out_dir=broken init_from=auto", random.Random(seed)
        self.counts, self.reading = Counter(), True

    def touched(self, pattern):
        try:
            return any(path.stat().st_mtime_ns > self.launched for path in RUN.glob(pattern))
        except FileNotFoundError:
            return False

    def let_train(self, process):
        wait_for(lambda: self.touched("checkpoints/step-*/model-*"), process)
        time.sleep(self.rng.uniform(0, 0.1))

    def kill_in_a_save(self):
        process = spawn(self.arguments)
        wait_for(lambda: self.touched("checkpoints/.step-????????.tmp"), process, pause=0.0005)
        time.sleep(self.rng.uniform(0, 0.004))
        process.kill()
        finish(process, -9)
        self.counts["torn saves"] += self.touched("checkpoints/.step-*")

    def kill(self):
        process = spawn(self.arguments)
        if self.rng.random() < 0.3:  # as it sets up the folder
            wait_for(lambda: self.touched(".*.tmp") or self.touched("config.yaml"), process, pause=0.0002)
        else:
            self.let_train(process)
        process.kill()
        finish(process, -9)

    def terminate(self):
        process = spawn(self.arguments)
        self.let_train(process)
        process.terminate()
        finish(process, 128 + signal.SIGTERM)

    def fill_the_disk(self):
        """No file may grow past a size that stops the settings, the metrics or a checkpoint."""
        logged = sum(path.stat().st_size for path in RUN.glob("metrics.jsonl"))
        size = self.rng.choice([self.rng.randrange(6000), logged + self.rng.randrange(300), 10**6])
        had = {path.name for path in RUN.glob("[!.]*")}
        process = spawn(self.arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
        output = finish(process, 1)
        assert "Traceback" not in output and "make room" in output.splitlines()[-1], output
        assert not (lost := had - {path.name for path in RUN.glob("[!.]*")}), (lost, size, output)

    def lose_one_of_two_ranks(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        arguments = f"{self.arguments} strategy={self.rng.choice(['ddp', 'zero1'])}"
        ranks = [spawn(arguments, env=job | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        self.let_train(ranks[0])
        self.rng.shuffle(ranks)
        ranks[0].kill()
        finish(ranks[0], -9)
        finish(ranks[1], None)
        assert ranks[1].returncode

    def read_all_along(self):
        """As sampling, evaluating and exporting do. The pause lets the run remove what was opened."""
        while self.reading:
            if saved_steps(RUN):
                source = open_source(str(RUN), checkpoint=["best", "last"][self.counts["reads"] % 2])
                time.sleep(0.2)
                assert all(weight.isfinite().all() for weight in load_model(source, CPU, "float32").parameters())
                self.counts["reads"] += 1
                self.counts["reads of a removed checkpoint"] += not source.checkpoint.folder.exists()
            time.sleep(0.01)

    def run(self, faults):
        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(self.read_all_along)
            try:
                for fault in faults:
                    newest, self.launched = max(saved_steps(RUN), default=0), time.time_ns()
                    fault(self)
                    self.counts[fault.__name__] += 1
                    assert max(saved_steps(RUN), default=0) >= newest
                    assert not reader.done(), reader.result()
                finish(spawn(self.arguments))
            finally:
                self.reading = False
            reader.result()


def chaos(count, seed, two_ranks):
    """Dropout draws for each rank, so a run that is to stay bit-equal has either that or a changing rank count."""
    kinds = [Chaos.kill, Chaos.kill_in_a_save, Chaos.fill_the_disk]
    kinds += [Chaos.lose_one_of_two_ranks, Chaos.terminate] if two_ranks else [Chaos.kill_in_a_save]
    settings = f"n_embd=128 n_hidden=512 max_iters={20 + 5 * count} eval_interval=7 dropout={0 if two_ranks else 0.1}"
    shutil.rmtree("runs", ignore_errors=True)
    train(f"{settings} out_dir=unbroken")
    trial = Chaos(settings, seed)
    trial.run(kinds[index % len(kinds)] for index in range(count))
    assert_same_run("unbroken", "broken")
    assert not list(RUN.rglob("*.tmp")) and not list(RUN.rglob("*.damaged*"))
    return trial.counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    count, start = (int(number) for number in [*sys.argv[1:], *("50", "0")[len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"OMP_NUM_THREADS": "1", "TRAINLET_CACHE": f"{scratch}/cache"}
        write_workspace(Path(scratch))
        counts = chaos(count - count // 5, start, two_ranks=True) + chaos(count // 5, start, two_ranks=False)
        print(f"{count} faults: weights and metrics equal the undisturbed run's bit for bit\n{dict(counts)}")
