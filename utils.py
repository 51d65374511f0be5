"""What every command needs: user errors, output, YAML, ranks, devices, and files that appear whole."""

import gc

# Importing torch makes half a million objects that live for ever. Sparing the collector from scanning
# them, during the import and at exit, takes up to a second off every command.
gc.disable()

import ctypes
import hashlib
import importlib
import json
import os
import platform
import re
import shutil
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
import yaml

gc.freeze()
gc.enable()

HOME = Path(__file__).parent


class UserError(ValueError):
    """Bad input. Each line has a cause and its fix, and is shown without a traceback."""


def run_command(main: Callable) -> None:
    """Call `main` with the command line, and turn the user's mistakes into one line and exit code 1."""
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # as in `sample.py | head`
        os._exit(141)
    except (UserError, OSError, ModuleNotFoundError, RuntimeError) as error:
        require("errors:exit_with")(error)
    except KeyboardInterrupt:
        sys.exit(130)


def require(name: str) -> Any:
    """An optional package, or "module:name" from a part of trainlet that only some runs import."""
    module, _, attribute = name.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(require("errors:how_to_get")(error)) from None
    return getattr(found, attribute) if attribute else found


def command(name: str) -> str:
    """How this user starts `train`, `sample` or a tool."""
    if "trainlet" in sys.modules:
        return f"trainlet {name}"
    return f"python {os.path.relpath(HOME / name)}.py" if name in ("train", "sample") else f"python -m tools.{name}"


# ---- output


def printable(text: str) -> str:
    """With escapes in place of what would steer the terminal, or what its encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, file: Any = None) -> None:
    """Print on rank 0 only, over the progress bar if one is showing."""
    file = file or sys.stdout
    try:
        if rank() == 0:
            print("\r\x1b[K" * file.isatty() + printable(text), file=file, flush=True)
    except OSError:  # the terminal or the pipe has gone, which is no reason to stop before saving
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


@contextmanager
def optional(what: str) -> Iterator[None]:
    """For work whose failure must cost the run nothing."""
    try:
        yield
    except Exception as error:
        warn(f"{what} failed, and the run goes on without it ({type(error).__name__}: {str(error)[:200]})")


# ---- YAML


class TextLoader(yaml.SafeLoader):
    """Scalars stay text, so that each key's own type decides what `4e-4` or `no` is. A repeated key is an error."""

    yaml_implicit_resolvers = dict.fromkeys(["", "~", "n", "N"], yaml.SafeLoader.yaml_implicit_resolvers["~"])

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise require("errors:set_twice")(node)
        return mapping


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, require("aliases:AliasLoader") if "*" in str(text) else TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise require("errors:bad_yaml")(error, source) from None


def load_config(path: str | Path = "config.yaml") -> dict[str, Any]:
    """Read a YAML file of sections."""
    config = os.path.getsize(path) < 2**20 and (parse_yaml(Path(path).read_bytes(), path) or {})
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold sections such as `training:`, in under 1 MB; is it data.train={path}?")
    return config


# ---- ranks. torchrun starts one process for each GPU.


def rank() -> int:
    return int(os.getenv("RANK", 0))


def world_size() -> int:
    return int(os.getenv("WORLD_SIZE", 1))


def sum_over_ranks(*values: float) -> list[float]:
    """Add up host numbers. They travel as CPU tensors, so the accelerator is not kept waiting."""
    total = torch.tensor(values, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.tolist()


def gather(value: Any, group: Any = None) -> list:
    """Every rank's `value`, in rank order."""
    values = [value]
    if dist.is_initialized():
        values *= world_size()
        dist.all_gather_object(values, value, group)
    return values


def seed_from(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that ranks and resumes agree and no generator's state is saved."""
    return zlib.crc32(repr(parts).encode())


# ---- devices


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not (torch.cuda.is_available() or torch.mps.is_available())):
        return torch.device("cpu")
    return require("speedups:pick_accelerator")(name)


def pick_dtype(name: str, device: torch.device) -> str:
    """Resolve `auto` by what the hardware does natively: emulated bfloat16 is slower than float32."""
    if name != "auto":
        return name
    if device.type != "cpu":
        return require("speedups:native_dtype")(device)
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def autocast(device: torch.device, dtype: str) -> torch.autocast:
    half = torch.float16 if dtype == "float16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=dtype != "float32")


def tune(device: torch.device, keep: int = 2**30) -> None:
    """Process-wide settings for speed."""
    if device.type == "cuda":
        require("speedups:tune_gpu")(device)
    elif platform.libc_ver()[0] == "glibc":
        # Keep up to `keep` bytes of freed memory, or page faults take much of a step.
        for option, value in {-1: keep, -3: keep, 1: 0}.items():  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MXFAST
            ctypes.CDLL(None).mallopt(option, value)


# ---- files that appear, and go, whole or not at all


def temporary_beside(path: Path) -> Path:
    """A hidden name that is nobody else's. A process id would not do, as those repeat between nodes."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")


def remove(path: Path) -> None:
    """On NFS a folder cannot go while someone reads in it. It is then left for the next launch."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def rename(old: Path, new: Path) -> None:
    try:
        old.replace(new)
    except OSError:
        require("reuse:rename_patiently")(old, new)


def discard(path: Path) -> None:
    """Rename first, so that a kill halfway leaves nothing that looks whole."""
    remove(path.rename(temporary_beside(path)))


def sync_to_disk(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise require("errors:cannot_write")(path, error) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It takes the place of `path` only when it is whole and on disk."""
    temporary = temporary_beside(path)
    try:
        with writing(path):
            yield temporary
            sync_to_disk(temporary)
            rename(temporary, path)
    finally:
        remove(temporary)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace")


def locked(path: Path, patience: float = 1e9) -> Any:
    """Hold `path` for a `with`, or raise TimeoutError. The lock of a killed process does not outlive it."""
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(patience)
    except OSError as error:
        return require("reuse:lease_instead")(path, patience, error)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
