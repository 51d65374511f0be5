"""Run under torchrun: each argument is one launch of train.py."""

import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

if __name__ == "__main__":
    import torch

    import train
    from engine.launch import open_run
    from objectives import OBJECTIVES
    from utils import gather

    for job in sys.argv[1:]:
        with open_run(shlex.split(job), OBJECTIVES) as run:
            train.train(run)
        gather(None)
    torch.distributed.destroy_process_group()
