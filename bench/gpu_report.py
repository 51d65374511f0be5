"""What `make gpu` runs: the GPU tests, GPT-2 124M beside a peer, and a profile, into one report.

    python -m bench.gpu_report nanogpt=CHECKOUT          without a checkout, the peer is transformers' Trainer

A stage that fails or outlasts its time is reported, and the next one starts. Other keys go to the benchmark.
"""

import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from bench import cases
from engine.options import parse_options
from storage.atomic import write_atomically
from trainer_config import Names, key
from utils import HOME, UserError, run_command, say


class Options(cases.Options):
    """The keys of this command."""

    cases: Names = key(["gpu-gpt2", "gpu-profile"], "the benchmark's cases, each a stage after the tests")
    repeats: int = key(1, "runs of each side", ge=1)
    minutes: float = key(9.5, "for all stages. Each may take twice its even share, if that leaves the rest half", gt=0)
    to: str = key("gpu-report.md", "the report")


def run_stage(arguments: list[str], seconds: float) -> tuple[str, str]:
    """How it ended, and its output. When time is up, all of its processes go, so that they free the GPU."""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments], cwd=HOME, text=True, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "out of time", process.communicate()[0]
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return "failed" if process.returncode else "passed", output


def stages(options: Options) -> dict[str, list[str]]:
    given = options.model_dump(exclude={"cases", "minutes", "to"}, exclude_none=True, exclude_unset=True)
    given["repeats"] = options.repeats
    given |= {
        name: Path(given[name]).resolve()
        for name in given.keys() & {"nanogpt", "nanochat", "text", "val", "pairs", "plot"}
    }
    settings = [f"{name}={value}" for name, value in given.items()]
    workers = "0" if options.miniature else "4"
    tests = ["-m", "pytest", "-q", "--tb=short", "-n", workers, "tests/test_gpu.py"]
    return {"tests": tests} | {case: ["-m", "tools.bench", f"cases={case}", *settings] for case in options.cases}


def machine() -> str:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    devices = f"{len(names)} x {names[0]}, CUDA {torch.version.cuda}" if names else "no GPU"
    return f"{devices}; torch {torch.__version__}; Python {platform.python_version()}; {os.cpu_count()} cores"


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    cases.check_options(options)
    deadline, left = time.monotonic() + 60 * options.minutes, stages(options)
    share, troubled = 60 * options.minutes / len(left), []
    report = f"# trainlet on a GPU\n\n{machine()}\n\nTargets on an H100: 1.2x nanoGPT's tokens/s, and an mfu of 0.45.\n"
    write_atomically(Path(options.to), report)
    for name in list(left):
        arguments, start = left.pop(name), time.monotonic()
        say(f"{name} ...")
        ending, output = run_stage(arguments, min(2 * share, deadline - start - len(left) * share / 2))
        heading = f"{name}: {ending}, after {time.monotonic() - start:.0f} s"
        say(f"{output}{heading}\n")
        lines = f"python {shlex.join(arguments)}\n\n{output}".splitlines()
        report += f"\n## {heading}\n\n" + "".join(f"    {line}\n" for line in lines)
        write_atomically(Path(options.to), report)
        troubled += [name] * (ending != "passed")
    if troubled:
        raise UserError(f"{', '.join(troubled)} did not pass; {options.to} has the output")
    say(f"wrote {options.to}")


if __name__ == "__main__":
    run_command(main)
