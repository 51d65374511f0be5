"""Launching into a folder that is there already: what is refused, what is tidied, and how `overwrite=true` works.

An overwritten run waits in .replaced/ until the new one has saved a step. run.json is the last to move there and the
first to move back, so whoever finds .replaced/ after a kill can tell whose the other files are.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from torch.utils._pytree import tree_leaves

from checkpoint import claim, saved_steps
from data.listing import expand
from resume import is_run
from settings import Launch, changed
from utils import UserError, discard, rank, remove, warn, write_atomically

REPLACED = ".replaced"
SUBFOLDERS = ("checkpoints", "generations", "margins", "samples")  # each has its own .replaced/: it may be another disk
OWN_FILE = (
    r"config\.yaml|vocabulary\.json|launches\.jsonl|trace\.json|metrics\.(jsonl|png)|best\.safetensors"
    r"|step-\d{8,}(\.jsonl|\.damaged(-\d+)?)?"
)
RENAME_PAUSES = (0.1, 0.4, 1.5, 3, 10, 15)  # seconds
LEASE_SECONDS = 30
ROLES = ("base", "teacher", "reward_model")  # the models that a run holds on to
HALF_WRITTEN = rf"\.({OWN_FILE}|{'|'.join(ROLES)}|run\.json|manifest\.json|\.replaced)(\.[0-9a-f]{{12}})?\.tmp"


def is_pinned(path: Path) -> bool:
    """As engine/pinning.py writes it. A run that someone trained there has a config.yaml too."""
    return (path / "origin.json").exists() or ((path / "run.json").exists() and not (path / "config.yaml").exists())


def own_files(folder: Path) -> list[Path]:
    """What a run has written, but for run.json. All else in its folder is the user's."""
    found = [path for path in folder.glob("*") if not path.name.startswith("step-")]
    found += [path for name in SUBFOLDERS for path in folder.glob(f"{name}/step-*")]
    return [path for path in found if re.fullmatch(OWN_FILE, path.name) or (path.name in ROLES and is_pinned(path))]


def has_weights(folder: Path) -> bool:
    return any(path.parent.name == "checkpoints" or path.name == "best.safetensors" for path in own_files(folder))


def check_out_dir(launch: Launch) -> None:
    """A new run must not take the place of files that are not its own, nor of those that it reads."""
    folder, config = launch.folder, launch.config
    if not is_run(folder) and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds files that are not a run; choose another out_dir")
    if saved_steps(folder) and not config.overwrite:
        raise UserError(f"{folder} already holds a run; pass init_from=resume, another out_dir, or overwrite=true")
    if has_weights(folder) and not config.overwrite:
        raise UserError(
            f"{folder} has weights but no checkpoint; put that back, or pass another out_dir or overwrite=true"
        )
    parts = [changed(config), *config.sources.values()]
    inputs = [
        value for part in parts for key, value in part.items() if re.search(r"\b(train|val|dev|tasks|prompts)$", key)
    ]
    replaced = {place for own in map(Path.resolve, own_files(folder)) for place in [own, *own.parents]}
    for name in filter(None, tree_leaves(inputs)):
        if replaced.intersection(map(Path.resolve, expand(name))):
            raise UserError(f"{name} is a part of the run that this one replaces; choose another out_dir")


@contextmanager
def claim_used(launch: Launch) -> Iterator[None]:
    """Hold the folder, if this launch may write there. If an overwrite fails, the earlier run comes back."""
    folder, config = launch.folder, launch.config
    if config.eval_only and config.init_from == "scratch" and not launch.origin and saved_steps(folder):
        raise UserError(f"eval_only would score new random weights; add init_from=resume to score {folder}")
    if config.overwrite and os.getenv("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("overwrite=true would wipe the run at each of torchrun's restarts; use init_from=auto")
    writes = not (config.dry_run or config.eval_only)
    if writes and not launch.resumed:
        check_out_dir(launch)
    if rank() or not writes:
        yield
        return
    with claim(folder):
        try:
            yield
        except UserError as error:
            if restore_replaced(folder):
                advice = "a resume would now go on with the earlier run; repeat this launch instead, with that fix"
                raise UserError(f"{error}\n{advice}") from None
            raise
        finally:
            restore_replaced(folder)


@contextmanager
def make_way(launch: Launch, step: int) -> Iterator[None]:
    """Around the writing of the settings, under the folder's lock. Nothing of value goes until they are written."""
    folder = launch.folder
    for place in [folder, *folder.glob("[!.]*/"), *saved_steps(folder).values()]:
        for path in list(place.glob(".*.tmp")):
            if re.fullmatch(HALF_WRITTEN, path.name):
                remove(path)
    if not launch.resumed:
        check_out_dir(launch)  # again: another launch may have begun there since
        set_aside(folder)
    for later, path in saved_steps(folder).items():
        if later > step:  # it failed its check; keep it for a rescue by hand
            earlier = len(list(path.parent.glob(f"{path.name}.damaged*")))
            path.rename(path.with_suffix(f".damaged-{earlier}" if earlier else ".damaged"))
    yield
    if not launch.resumed:  # what is left of a launch that never saved
        for path in own_files(folder):
            if path.name not in ("config.yaml", "vocabulary.json"):
                discard(path)
    if launch.origin and (launch.origin / "metrics.jsonl").exists():
        keep_metrics(launch.origin / "metrics.jsonl", folder / "metrics.jsonl", step)


def keep_metrics(source: Path, to: Path, step: int) -> None:
    """The lines before `step`, whose own is in the checkpoint. Later steps will be made again."""
    lines = re.finditer(r'(?m)^\{"iter": (\d+).*\n', source.read_text(errors="replace"))
    write_atomically(to, "".join(line[0] for line in lines if int(line[1]) < step))


def replaced_folders(folder: Path) -> list[Path]:
    """The folder's own comes last, as it is the sign that there are any."""
    return list(filter(Path.exists, [*(folder / name / REPLACED for name in SUBFOLDERS), folder / REPLACED]))


def set_aside(folder: Path) -> None:
    if has_weights(folder):
        (folder / REPLACED).mkdir(exist_ok=True)
        for path in [*own_files(folder), folder / "run.json"]:
            (path.parent / REPLACED).mkdir(exist_ok=True)
            path.rename(path.parent / REPLACED / path.name)


def drop_replaced(folder: Path) -> None:
    for replaced in replaced_folders(folder):
        discard(replaced)


def restore_replaced(folder: Path) -> bool:
    """Bring the old run back, unless the new one has saved a step. Returns whether. The caller holds the lock."""
    old = folder / REPLACED
    if not old.exists():
        return False
    if (old / "run.json").exists():
        if any(saved_steps(folder)):
            drop_replaced(folder)
            return False
        for path in own_files(folder):
            discard(path)
        (old / "run.json").replace(folder / "run.json")
    for replaced in replaced_folders(folder):
        for path in list(replaced.iterdir()):
            path.rename(replaced.parent / path.name)
        replaced.rmdir()
    warn(f"the run that was to replace {folder} never saved a step, so the earlier run is back")
    return True


def rename_patiently(old: Path, new: Path) -> None:
    """Windows and some bucket mounts refuse while another program has a file open."""
    for pause in RENAME_PAUSES:
        try:
            old.replace(new)
            return
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EIO):
                raise
        time.sleep(pause)
    old.replace(new)


def lease_instead(lock: Path, patience: float, error: OSError) -> Any:
    """Where the file system has no flock, as on Lustre."""
    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
        raise error
    return filelock.SoftFileLease(f"{lock}.lease", lease_duration=LEASE_SECONDS).acquire(patience + LEASE_SECONDS)


def failed_save(temporary: Path, final: Path, error: Exception) -> UserError:
    if (temporary / "manifest.json").exists():
        return UserError(f"could not rename {temporary} ({error}); it is whole, and init_from=resume takes it up")
    remove(temporary)
    return UserError(f"could not save {final} ({error}); earlier ones are whole: make room and resume")


def finish_save(folder: Path) -> None:
    """A checkpoint that has its manifest is whole, and lacks only its name."""
    for manifest in list(folder.glob("checkpoints/.step-????????.tmp/manifest.json")):
        with suppress(UserError), claim(folder):  # a run that is under way holds the lock, and does this itself
            if manifest.exists():
                rename_patiently(manifest.parent, manifest.parent.with_name(manifest.parent.stem[1:]))


def recover(folder: Path) -> None:
    """Finish or undo an overwrite that was killed. One that is still under way holds the lock, and is left alone."""
    with suppress(UserError), claim(folder):
        restore_replaced(folder)
