"""Reading tensors one at a time, so that nobody has to hold a whole model."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from utils import UserError

Weights = dict[str, Callable[[], Tensor]]  # by name, a function that reads each


class Tensors(Mapping[str, Tensor]):
    """The tensors of some safetensors files, each read when it is asked for, and joined if ranks split it."""

    def __init__(self, files: list[Path]) -> None:
        self.parts: dict[str, list[tuple[int, Path, str]]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors spells them
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118 (it is no dict)
                        name, _, first_row = key.partition("@")
                        self.parts.setdefault(name, []).append((int(first_row or 0), file, key))
                        self.dtypes[name] = opened.get_slice(key).get_dtype()
            except SafetensorError as error:
                raise UserError(f"{file} is damaged ({error}); fetch or copy it again") from None

    def __getitem__(self, name: str) -> Tensor:
        pieces = []
        for _, file, key in sorted(self.parts[name]):
            with safe_open(file, "pt") as opened:  # closed each time, so that pages once read leave our memory
                pieces.append(opened.get_tensor(key))
        return pieces[0].clone() if len(pieces) == 1 else torch.cat(pieces)

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)
