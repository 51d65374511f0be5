"""usage: trainlet COMMAND [key=value ...]          (COMMAND --help lists its keys)

init       write config.yaml and configs/ here, to edit; core=true adds the trainer's source, which then runs here
train      train; gpus=all, or gpus=N, starts one rank per GPU
sample     generate text, or chat
prepare    tokenize ahead of time, or shard a large file
evaluate   perplexity, tasks, generations and reward scores
export     write a Hugging Face model or adapter
sweep      train every combination of some values
compare    a table and curves of several runs
plot       draw one run or several
"""

import os
import runpy
import shutil
import sys

from trainlet import UserError
from trainlet.places import INSTALLED, MARK, find_home, source_files


def init(arguments: list[str]) -> None:
    choice = " ".join(arguments).lstrip("-").lower()
    if choice not in ("", "core=true", "core=false"):
        raise UserError(f"init takes core=true, and not {choice}")
    code = source_files(INSTALLED) if choice == "core=true" else []
    if code and find_home() == INSTALLED:
        for file in code:
            if os.path.lexists(file.parts[0]):  # also a data/ of texts, to which the source would add itself
                raise UserError(f"{file.parts[0]} is here already, and is not trainlet's; move it, or work elsewhere")
        MARK.write_text("While this file is here, trainlet runs the source in this folder.\n")
    for file in [*code, *source_files(INSTALLED, "yaml")]:
        if os.path.lexists(file):
            print(f"kept {file}")
        else:
            file.parent.mkdir(exist_ok=True)
            scratch = file.with_name(f".{file.name}.tmp")  # a half-written file would be kept the next time
            shutil.copyfile(INSTALLED / file, scratch).replace(file)
            print(f"wrote {file}")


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
        raise UserError(f"gpus={gpus}, and {visible} GPUs are visible; use {fix}")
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
    gpus = [item for item in arguments if item.startswith(("gpus=", "--gpus="))]
    try:
        if {"-h", "--help"} & set(arguments if name == "init" else [name]):
            print(__doc__)
        elif name == "init":
            init(arguments)
        elif name not in ("train", "sample", "prepare", "evaluate", "export", "sweep", "compare", "plot"):
            raise UserError(f"unknown command {name}; `trainlet --help` lists them")
        elif name == "train" and gpus:
            launch_ranks(gpus[-1].partition("=")[2], [item for item in arguments if item not in gpus])
        else:
            sys.argv = [name, *arguments]
            sys.path.insert(0, str(find_home()))
            module = name if name in ("train", "sample") else f"tools.{name}"
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
