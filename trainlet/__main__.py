"""usage: trainlet COMMAND [key=value ...]          (COMMAND --help lists its keys)

init       write config.yaml and configs/ here, to edit
train      train; gpus=all, or gpus=N, starts one rank per GPU
sample     generate text, or chat
prepare    tokenize ahead of time, or shard a large file
evaluate   perplexity, tasks, generations and reward scores
export     write a Hugging Face model or adapter
plot       draw one run or several
bench      compare speed with a peer (in a checkout)
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent  # an editable install runs the checkout
TOOLS = ("prepare", "evaluate", "export", "plot", "bench")


def init() -> None:
    for source in [HOME / "config.yaml", *sorted(HOME.glob("configs/*.yaml"))]:
        target = source.relative_to(HOME)
        print(f"kept {target}" if target.exists() else f"wrote {target}")
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            scratch = target.with_name(f".{target.name}.tmp")  # a half-written recipe would be kept the next time
            shutil.copyfile(source, scratch)
            scratch.replace(target)


def launch_ranks(gpus: str, arguments: list[str]) -> None:
    """Run torchrun, and leave with the ranks' exit code in place of its traceback."""
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    visible = torch.cuda.device_count()
    ranks = visible if gpus == "all" else int(gpus) if gpus.isdecimal() else 0
    if ranks < 1 or (ranks > visible and "device=cpu" not in arguments):
        fix = "gpus=all" if visible else "gpus=N device=cpu"
        sys.exit(f"error: gpus={gpus}, and {visible} GPUs are visible; use {fix}")
    options = ["--standalone", f"--nproc_per_node={ranks}", "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # a large model needs over 30 s to save
    try:
        run.main([*options, "-m", "trainlet", "train", *arguments])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failure:
        code = failure.get_first_failure()[1].exitcode
        sys.exit(code if code > 0 else 128 - code)


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help") or (name == "init" and arguments):
        print(__doc__)
    elif name == "init":
        init()
    elif name not in ("train", "sample", *TOOLS):
        sys.exit(f"error: unknown command {name}; `trainlet --help` lists them")
    elif name == "train" and (gpus := [item for item in arguments if item.removeprefix("--").startswith("gpus=")]):
        launch_ranks(gpus[-1].partition("=")[2], [item for item in arguments if item not in gpus])
    else:
        sys.path.insert(0, str(HOME))
        sys.argv = [name, *arguments]
        runpy.run_module(f"tools.{name}" if name in TOOLS else name, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
