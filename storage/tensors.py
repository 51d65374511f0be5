"""Safetensors files. Tensors are read one at a time, so that nobody has to hold a whole model."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from utils import UserError

Weights = dict[str, Callable[[], Tensor]]  # by name, a function that reads each


class Tensors(Mapping[str, Tensor]):
    """The tensors of some files, each read when it is asked for, and joined if ranks split it.

    The files stay open, so they can still be read when a run that trains on has removed them.
    """

    def __init__(self, files: list[Path]) -> None:
        self.opened: dict[Path, Any] = {}
        self.parts: dict[str, list[tuple[int, Path, str]]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors spells them
        for file in files:
            try:
                opened = safe_open(file, "pt", backend="pread")  # a map would keep all that was read in our memory
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from None
            self.opened[file] = opened
            for key in opened.keys():  # noqa: SIM118 (it is no dict)
                name, _, first_row = key.partition("@")
                self.parts.setdefault(name, []).append((int(first_row or 0), file, key))
                self.dtypes[name] = opened.get_slice(key).get_dtype()

    def __getitem__(self, name: str) -> Tensor:
        pieces = []
        for _, file, key in sorted(self.parts[name]):
            try:
                pieces.append(self.opened[file].get_tensor(key))
            except SafetensorError as error:  # NFS does not keep an open file for another machine
                raise UserError(f"{file} went away while it was read ({error}); run this again") from None
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """With the permissions that any new file gets there. safetensors alone would let only its owner read it."""
    file.touch()
    usual = file.stat().st_mode
    try:
        save_file(tensors, file)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    if file.stat().st_mode != usual:
        file.chmod(usual)
