"""What every command needs: user errors, the reading of a config file, and ranks."""

import gc

# Importing torch makes half a million objects that live for ever. Sparing the collector from scanning
# them, during the import and at exit, takes up to a second off every command.
gc.disable()

import importlib
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist
import yaml

gc.freeze()
gc.enable()

T = TypeVar("T")
HOME = Path(__file__).parent  # the checkout, or the installed package
MAX_CONFIG_BYTES = 1 << 20
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the new line


class UserError(ValueError):
    """Bad input. Each argument is one line with a cause and its fix, and is shown without a traceback."""

    def __str__(self) -> str:
        return "\n".join(self.args)


def name_list(names: Iterable[str]) -> str:
    """Weights' names for a message. Those that differ only in a number are shown once, with a * for it."""
    alike: dict[str, list[str]] = {}
    for name in sorted(names):
        alike.setdefault(re.sub(r"\.\d+(?=\.)", ".*", name), []).append(name)
    return ", ".join(pattern if len(group) > 1 else group[0] for pattern, group in alike.items())


def run_command(main: Callable[[list[str]], object]) -> None:
    """Call `main` with the command line, and turn the user's mistakes into one line and exit code 1."""
    if Path(".trainlet-core").exists() and "trainlet.flat" not in sys.modules:
        warn("this command passes over the core that was copied here; `trainlet COMMAND` runs that")
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # as in `sample.py | head`
        os._exit(141)
    except (UserError, OSError) as error:
        if rank():
            time.sleep(3)  # rank 0 has usually met the same error, and once is enough
        problems = error.args if isinstance(error, UserError) else [str(error)]
        sys.exit("\n".join("error: " + printable(problem.replace("\n", " ")) for problem in problems))
    except KeyboardInterrupt:
        sys.exit(130)


def command(name: str) -> str:
    """How this user starts `train`, `sample` or a tool: from the checkout, or through the installed launcher."""
    if "trainlet.flat" in sys.modules or __name__ != "utils" or (HOME / "__main__.py").exists():
        return f"trainlet {name}"
    return f"python {os.path.relpath(HOME / name)}.py" if name in ("train", "sample") else f"python -m tools.{name}"


def require(module: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = (error.name or module).split(".")[0]
        package = "pillow" if name == "PIL" else name
        raise UserError(f"this needs the package {package}: {sys.executable} -m pip install {package}") from None


def load_config(path: str | Path = "config.yaml") -> dict[str, Any]:
    """Read a YAML file of sections. Scalars stay text, so that each key's own type decides what `4e-4` or `no` is."""
    if Path(path).stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is no config; to train on it, pass data.train={path}")
    config = parse_yaml(Path(path).read_bytes(), str(path)) or {}
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold sections such as `training:`; to train on it, pass data.train={path}")
    return config


def parse_yaml(text: str | bytes, source: str) -> Any:
    """YAML as nested dicts, lists, strings and None. A repeated key is an error."""

    def convert(node: yaml.Node | None, depth: int) -> Any:
        if node is None or node.tag.endswith(":null"):
            return None
        if depth > 5:  # also ends aliases that refer to themselves
            raise UserError(f"{source}, line {node.start_mark.line + 1}: nested deeper than any setting is")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return node.value
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if str(key.value) in mapping:
                raise UserError(f"{source}, line {key.start_mark.line + 1}: {key.value} is set twice; remove one")
            mapping[str(key.value)] = convert(value, depth + 1)
        return mapping

    try:
        return convert(yaml.compose(text, yaml.SafeLoader), 0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{source}, line {line}: {error.problem}; write `key: value`, indented by spaces") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text; save it as UTF-8") from None


# ---- ranks


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def printable(text: str) -> str:
    """With escapes in place of what would steer the terminal, or what its encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, file: TextIO | None = None) -> None:
    """Print on rank 0 only, above the progress bar if one is showing."""
    file = file or sys.stdout
    try:
        if rank() == 0:
            clear_line = "\r\x1b[K" if file.isatty() and sys.stderr.isatty() else ""
            print(clear_line + printable(text), file=file, flush=True)
    except OSError:  # the terminal or the pipe has gone, which is no reason to stop before saving
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def warn(text: str) -> None:
    """On standard error, where it stays out of a tool's results."""
    say(f"warning: {text}", sys.stderr)


def sum_over_ranks(*values: float) -> list[float]:
    """Add up host numbers. They travel as CPU tensors, so the accelerator is not kept waiting."""
    if not dist.is_initialized():
        return list(values)
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total)
    return total.tolist()


def gather(value: T, group: Any = None) -> list[T]:
    """Every rank's `value`, in rank order."""
    if not dist.is_initialized():
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=group)
    return values


def seed_from(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that ranks and resumes agree and no generator's state is saved."""
    return zlib.crc32(repr(parts).encode())
