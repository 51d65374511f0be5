"""usage: trainlet COMMAND [key=value ...]          (COMMAND --help lists its keys)

init       write config.yaml and configs/ here, to edit; core=true adds train.py, model.py and trainer_config.py
train      train; gpus=all, or gpus=N, starts one rank per GPU
sample     generate text, or chat
prepare    tokenize ahead of time, or shard a large file
evaluate   perplexity, tasks, generations and reward scores
export     write a Hugging Face model or adapter
sweep      train every combination of some values
compare    a table and curves of several runs
plot       draw one run or several
bench      compare speed with a peer (in a checkout)
"""

import importlib
import os
import runpy
import sys
from pathlib import Path

from trainlet.places import CORE, HOME, MARK, SET_UP

TOOLS = ("prepare", "evaluate", "export", "sweep", "compare", "plot", "bench")


def init(arguments: list[str]) -> None:
    choices = {"core=true": True, "core": True, "core=false": False}
    copies_core = choices.get(arguments[-1].removeprefix("--").lower()) if arguments else False
    if copies_core is None:
        sys.exit(f"error: init takes core=true, and not {arguments[-1]}")
    core = [HOME / f"{name}.py" for name in CORE] if copies_core else []
    if not Path(MARK).exists() and (taken := [file.name for file in core if Path(file.name).exists()]):
        sys.exit(f"error: {taken[0]} is here already, and is no copy of trainlet's; move it, or use another folder")
    if core:
        Path(MARK).write_text(f"While this file is here, trainlet runs this folder's {', '.join(CORE)}.\n")
    for source in [HOME / "config.yaml", *sorted(HOME.glob("configs/*.yaml")), *core]:
        target = source.relative_to(HOME)
        print(f"kept {target}" if target.exists() else f"wrote {target}")
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            scratch = target.with_name(f".{target.name}.tmp")  # a half-written recipe would be kept the next time
            text = source.read_text("utf-8").replace("\nimport utils ", f"\n{SET_UP}import utils ")
            scratch.write_text(text, "utf-8")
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
    if name in ("-h", "--help") or (name == "init" and {"-h", "--help"} & set(arguments)):
        print(__doc__)
    elif name == "init":
        init(arguments)
    elif name not in ("train", "sample", *TOOLS):
        sys.exit(f"error: unknown command {name}; `trainlet --help` lists them")
    elif name == "train" and (gpus := [item for item in arguments if item.removeprefix("--").startswith("gpus=")]):
        launch_ranks(gpus[-1].partition("=")[2], [item for item in arguments if item not in gpus])
    else:
        sys.argv = [name, *arguments]
        importlib.import_module("trainlet.flat")
        runpy.run_module(f"tools.{name}" if name in TOOLS else name, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
