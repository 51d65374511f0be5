"""Train every combination of some keys' values.

python -m tools.sweep [RECIPE.yaml] grid.learning_rate=1e-3,1e-2 grid.seed=1,2 out_dir=GROUP [key=value ...]

The runs are in GROUP/*, and their output in GROUP/.logs/. The same command again does only what is missing.
Its own keys are below; all others are train.py's.
"""

import contextlib
import io
import itertools
import math
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from checkpoint import run_folder
from ddp import train_command
from engine.study import is_finished, saved_state
from errors import exit_with_help
from objectives import make_task
from options import key
from resume import THIS_LAUNCH_ONLY, is_run, note_other_code, read_record, resolved, show
from reuse import check_out_dir
from settings import (
    changed,
    find_recipe,
    full_key,
    nest,
    only,
    read_arguments,
    read_launch,
    read_recipe,
    split_arguments,
    validate,
)
from train import catch_signals
from trainer_config import Section
from utils import HOME, UserError, command, digest, pick_device, run_command, say, write_atomically

MOST_RUNS = 1000
PLACE = ("training.out_dir", "outputs.pretrained_models")


class Options(Section):
    """The keys of this command."""

    jobs: int | None = key(None, "runs at once; null: as many as there are GPUs for, or cores", ge=1)
    gpus_per_run: int = key(1, "ranks of each run", ge=1)
    print: bool = key(False, "print the commands of the unfinished runs, for a cluster, and start none")


@dataclass
class Job:
    """One run of the grid."""

    name: str
    folder: Path
    arguments: list[str]
    started: bool = False
    finished: bool = False
    on_gpu: bool = False
    settings: str = ""  # all that its arguments come to, but for its folder


def read_grid(pairs: dict[str, str]) -> dict[str, list[str]]:
    """Commas part the values, but for those inside brackets: grid.target_modules=[q_proj,v_proj],[o_proj]."""
    grid: dict[str, list[str]] = {}
    for name, text in pairs.items():
        values = [value.strip() for value in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text)]
        if full_key(name) in PLACE:
            raise UserError(f"the sweep names each run's folder; write {name}=GROUP, without `grid.`")
        if full_key(name) in map(full_key, grid):
            raise UserError(f"{full_key(name)} is in the grid twice; keep one")
        if not values or len(set(values)) < len(values):
            raise UserError(f"grid.{name}={text} needs values that differ, such as grid.seed=1,2")
        grid[name] = values
    if not grid:
        raise UserError("there is no grid; add one, such as grid.seed=1,2")
    if (size := math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise UserError(f"this grid has {size:,} runs, and a sweep takes {MOST_RUNS:,}; split it")
    return grid


def run_name(point: dict[str, str]) -> str:
    """Where a value cannot stand in a name as it is, a hash keeps the names apart, also on a disk that ignores case."""
    name = "_".join(f"{key}-{value}" for key, value in sorted(point.items()))
    safe = re.sub(r"[^\w.+-]+", "-", name)[:100].lower()
    return name if safe == name else f"{safe}-{digest(name)[:6]}"


def check(job: Job, recipe: list[str]) -> None:
    """All that a launch would refuse before it builds the model. It also tokenizes the data, once for all runs."""
    launch = read_launch([*recipe, *job.arguments])
    config = launch.config
    job.on_gpu = pick_device(config.device).type == "cuda"
    job.settings = config.model_dump_json(exclude={"training": {"out_dir"}})
    state = saved_state(job.folder) if is_run(job.folder) else None
    if state is None:
        check_out_dir(launch)
        make_task(launch, torch.device("cpu"), "float32")
        return
    record = read_record(job.folder)
    stored = resolved(record["settings"])
    for name, value in resolved(changed(config)).items():
        if stored[name] != value and name not in (*PLACE, *THIS_LAUNCH_ONLY):
            raise UserError(f"{job.folder} holds a run with {name}={show(stored[name])}; choose another out_dir")
    note_other_code(job.folder, record)
    job.started, job.finished = True, is_finished(record, state)


def check_all(jobs: list[Job], recipe: list[str]) -> None:
    """What is wrong with several runs is said once, for the first."""
    problems: dict[str, str] = {}
    said = io.StringIO()
    for job in jobs:
        try:
            with contextlib.redirect_stdout(said):
                check(job, recipe)
        except UserError as error:
            for line in str(error).splitlines():
                problems.setdefault(line.replace(job.name, ""), line if job.name in line else f"{job.name}: {line}")
    if problems:
        raise UserError("\n".join(problems.values()))
    for first, second in itertools.combinations(jobs, 2):
        if first.settings == second.settings:
            raise UserError(f"{first.name} and {second.name} are the same run; give values that differ")
    for note in dict.fromkeys(line for line in said.getvalue().splitlines() if line.startswith(("note", "warning"))):
        say(note, sys.stderr)


def slots(options: Options, on_gpu: bool, count: int) -> list[dict[str, str]]:
    """The environment of each run that may go on at one time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = options.gpus_per_run
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = gpus if gpus != [""] else [str(index) for index in range(torch.cuda.device_count())]
    shares = [",".join(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]
    if on_gpu and not shares:
        raise UserError(f"gpus_per_run={size}, but {len(gpus)} GPUs are visible; lower it")
    number = min(count, options.jobs or (len(shares) if on_gpu else max(1, cores // size)))
    threads = {"OMP_NUM_THREADS": str(max(1, cores // (number * size)))}
    own = [{"CUDA_VISIBLE_DEVICES": shares[index % len(shares)]} if on_gpu else {} for index in range(number)]
    return [threads | dict(os.environ) | gpu for gpu in own]


def launch_arguments(job: Job, recipe: list[str]) -> list[str]:
    return ["init_from=resume", f"out_dir={job.folder.resolve()}"] if job.started else [*recipe, *job.arguments]


def print_commands(jobs: list[Job], recipe: list[str], ranks: int) -> None:
    """A cluster may start a command twice. With `init_from=auto` the second goes on from the first."""
    start = train_command(ranks)
    for job in jobs:
        arguments = launch_arguments(job, recipe)
        named = "training.init_from" in read_arguments(arguments)[1]
        print(start, shlex.join(arguments if named else [*arguments, "init_from=auto"]))


def run_all(jobs: list[Job], recipe: list[str], options: Options, logs: Path) -> list[Job]:
    """Returns those that failed. A signal is passed on, so that every run saves before the sweep ends."""
    program = ["-m", "trainlet", "train"] if command("train") == "trainlet train" else [str(HOME / "train.py")]
    if options.gpus_per_run > 1:
        program = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={options.gpus_per_run}", *program]
    free, waiting, failed = slots(options, any(job.on_gpu for job in jobs), len(jobs)), list(jobs), []
    running: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    say(f"{len(jobs)} runs to go, {len(free)} at a time; their output is in {logs}")
    with catch_signals() as signals:
        while (waiting or running) and not signals:
            while waiting and free:
                job, slot = waiting.pop(0), free.pop()
                line = [sys.executable, *program, *launch_arguments(job, recipe)]
                with (logs / f"{job.name}.log").open("ab") as log:
                    process = subprocess.Popen(line, stdout=log, stderr=log, env=slot, start_new_session=True)
                running[process] = (job, slot)
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                failed += [job] if process.returncode else []
                say(f"{job.name}: {outcome(job, process.returncode, logs)}")
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    if signals:
        say("stopped; the same command goes on from here")
        raise SystemExit(128 + signals[0])
    return failed


def outcome(job: Job, code: int, logs: Path) -> str:
    if code:
        last_line = (logs / f"{job.name}.log").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return f"failed with exit code {code}: {last_line[:300]}"
    state = saved_state(job.folder)
    return f"val/loss {state.val_losses[-1][1]:.4f}" if state and state.val_losses else "done"


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        exit_with_help(__doc__, {"keys": Options})
    recipe, pairs = split_arguments(argv)
    options = validate(Options, {name: pairs.pop(name) for name in Options.model_fields if name in pairs})
    grid = read_grid({name.removeprefix("grid."): pairs.pop(name) for name in list(pairs) if name.startswith("grid.")})
    path = find_recipe(*recipe)
    _, fixed = read_arguments([f"{name}={value}" for name, value in pairs.items()])
    varied = set(map(full_key, grid))
    if twice := sorted(varied & fixed.keys()):
        raise UserError(f"{twice[0]} is given both in the grid and beside it; keep one")
    if odd := [name for name in THIS_LAUNCH_ONLY if name in varied or name in fixed]:
        raise UserError(f"a sweep takes no {odd[0]}; print=true checks it without training")
    if "training.out_dir" not in fixed or fixed.get("training.init_from") in ("resume", "auto"):
        raise UserError("a sweep needs out_dir=GROUP, and resumes its runs by itself, without init_from=resume")
    root = only(read_recipe(path) | fixed, "pretrained_models").outputs.pretrained_models
    group = run_folder(fixed["training.out_dir"], root)
    if is_run(group) or group.is_file():
        raise UserError(f"{group} is taken, and cannot hold a group of runs; choose another out_dir")
    jobs = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = run_name(point)
        own = pairs | point | {"training.out_dir": os.path.join(fixed["training.out_dir"], name)}
        own.pop("out_dir", None)
        jobs.append(Job(name, group / name, [f"{key}={value}" for key, value in own.items()]))
    check_all(jobs, recipe)
    missing = [job for job in jobs if not job.finished]
    if options.print:
        print_commands(missing, recipe, options.gpus_per_run)
        return
    if missing:
        (group / ".logs").mkdir(parents=True, exist_ok=True)
        if recipe or "training.fork" not in varied | fixed.keys():  # runs that wait must not see later edits to it
            text = yaml.safe_dump(nest(read_recipe(path)))
            recipe = [str(group / ".logs" / f"recipe-{digest(text)[:6]}.yaml")]
            write_atomically(Path(recipe[0]), text)
        if failed := run_all(missing, recipe, options, group / ".logs"):
            raise UserError(f"{len(failed)} of {len(jobs)} runs failed; the same command tries them again")
    say(f"all {len(jobs)} runs are finished")
    say(f"compare: {command('compare')} {shlex.quote(f'out_dir={group}/*')}")


if __name__ == "__main__":
    run_command(main)
