"""What `make gpu` runs: the GPU tests, GPT-2 124M beside a peer, and a profile, into gpu-report.md within 10 minutes.

    python -m tools.bench.gpu_report nanogpt=CHECKOUT          without a checkout, the peer is transformers' Trainer

A stage that fails or outlasts its time is reported, and the next one starts. The keys go to the benchmark; unless they
say otherwise, the cases are gpu-gpt2 and gpu-profile, with one round.
"""

import os
import signal
import sys
import time
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired

import torch

from options import parse_options
from tools.bench.race import Options
from utils import HOME, UserError, pick_device, run_command, say

SECONDS, KEPT_FOR_EACH = 570, 90  # for all stages; and of those, what a stage leaves for each later one


def run_stage(arguments: list, seconds: float) -> tuple[str, str]:
    """How it ended, and its output. When time is up, all of its processes go, so that they free the GPU."""
    process = Popen([sys.executable, "-u", *arguments], text=True, start_new_session=True, stdout=PIPE, stderr=STDOUT)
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
    stages = {"tests": ["-m", "pytest", "-q", "--tb=short", "-n", "4", HOME / "tests/test_gpu.py"]}
    for case in parse_options(Options, argv, __doc__).cases or ["gpu-gpt2", "gpu-profile"]:
        stages[case] = ["-m", "tools.bench", "repeats=1", *argv, f"cases={case}"]
    gpu = torch.cuda.get_device_name(pick_device("cuda"))
    report = f"# trainlet on a GPU\n\n{gpu}, torch {torch.__version__}, with the keys {argv}\n\n"
    report += "Targets on an H100: 1.2x nanoGPT's tokens/s, and an mfu of 0.45.\n"
    deadline, failed = time.monotonic() + SECONDS, []
    for name in list(stages):
        arguments, start = stages.pop(name), time.monotonic()
        ending, output = run_stage(arguments, deadline - start - KEPT_FOR_EACH * len(stages))
        section = f"\n## {name}: {ending}, after {time.monotonic() - start:.0f} s\n\n```\n{output}```\n"
        say(section)
        report += section
        Path("gpu-report.md").write_text(report, "utf-8")
        if ending != "passed":
            failed.append(name)
    if failed:
        raise UserError(f"{', '.join(failed)} did not pass; gpu-report.md has the output")


if __name__ == "__main__":
    run_command(main)
