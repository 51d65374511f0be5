"""Run under torchrun: each argument is one launch of train.py."""

import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

if __name__ == "__main__":
    import train

    for job in sys.argv[1:]:
        train.main(shlex.split(job))
