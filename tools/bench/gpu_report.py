"""What `make gpu` runs: the GPU tests, GPT-2 124M beside a peer, and a profile, into one report.

    python -m tools.bench.gpu_report nanogpt=CHECKOUT          without a checkout, the peer is transformers' Trainer

A stage that fails or outlasts its time is reported, and the next one starts. Other keys go to the benchmark.
"""

import os
import platform
import shlex
import signal
import sys
import textwrap
import time
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired

import torch

from options import key, parse_options
from tools.bench.cases import check_options
from tools.bench.options import Options
from tools.bench.race import as_arguments
from trainer_config import Names
from utils import HOME, UserError, run_command, say


class ReportOptions(Options):
    """The keys of this command."""

    cases: Names = key(["gpu-gpt2", "gpu-profile"], "the benchmark's cases, each a stage after the tests")
    repeats: int = key(1, "runs of each side", ge=1)
    minutes: float = key(9.5, "for all stages. Each may take twice its even share, if that leaves the rest half", gt=0)
    to: str = key("gpu-report.md", "the report")


def run_stage(arguments: list[str], seconds: float) -> tuple[str, str]:
    """How it ended, and its output. When time is up, all of its processes go, so that they free the GPU."""
    command = [sys.executable, "-u", *arguments]
    process = Popen(command, cwd=HOME, text=True, start_new_session=True, stdout=PIPE, stderr=STDOUT)
    try:
        output = process.communicate(timeout=seconds)[0]
    except TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "out of time", process.communicate()[0]
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return "failed" if process.returncode else "passed", output


def main(argv: list[str]) -> None:
    options = parse_options(ReportOptions, argv, __doc__)
    check_options(options)
    given = options.model_dump(exclude={"cases", "minutes", "to"}, exclude_defaults=True) | {"repeats": options.repeats}
    stages = {
        "tests": ["-m", "pytest", "-q", "--tb=short", "-n", "0" if options.miniature else "4", "tests/test_gpu.py"]
    }
    for case in options.cases:
        stages[case] = ["-m", "tools.bench", f"cases={case}", *as_arguments(given)]

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    report = (
        f"# trainlet on a GPU\n\n{torch.cuda.device_count()} x {device}, CUDA {torch.version.cuda}; "
        f"torch {torch.__version__}; Python {platform.python_version()}; {os.cpu_count()} cores\n\n"
        "Targets on an H100: 1.2x nanoGPT's tokens/s, and an mfu of 0.45.\n"
    )
    Path(options.to).write_text(report, "utf-8")
    deadline, share = time.monotonic() + 60 * options.minutes, 60 * options.minutes / len(stages)
    failed = []
    for name in list(stages):
        arguments, start = stages.pop(name), time.monotonic()
        say(f"{name} ...")
        ending, output = run_stage(arguments, min(2 * share, deadline - start - len(stages) * share / 2))
        heading = f"{name}: {ending}, after {time.monotonic() - start:.0f} s"
        say(f"{output}{heading}\n")
        report += f"\n## {heading}\n\n" + textwrap.indent(f"python {shlex.join(arguments)}\n\n{output}", "    ")
        Path(options.to).write_text(report, "utf-8")
        if ending != "passed":
            failed.append(name)
    if failed:
        raise UserError(f"{', '.join(failed)} did not pass; {options.to} has the output")
    say(f"wrote {options.to}")


if __name__ == "__main__":
    run_command(main)
