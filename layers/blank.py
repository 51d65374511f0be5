"""A matrix of noise that is drawn only when something needs its values.

Until then it takes no time and no memory, so a loader can put other values in its place, and FSDP can fill and shard
one block at a time. Code that reads or changes it earlier, such as an edit in an `__init__`, finds the noise there.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

PROPERTIES = ["shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "is_leaf"]
NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in PROPERTIES),
    *(getattr(Tensor, name) for name in ["size", "dim", "numel", "__len__", "is_floating_point", "requires_grad_"]),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.__hash__,
}


class Blank(nn.Parameter):
    """It turns into a plain nn.Parameter once it has values."""

    noise_std: float

    def draw(self, seed: int) -> None:
        std = self.become_plain()
        if std == 0:
            self.data.zero_()
        else:
            self.data.normal_(generator=torch.Generator().manual_seed(seed)).mul_(std)

    def become_plain(self) -> float:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        return vars(self).pop("noise_std", 0.0)  # the copy that transformers 4 makes to load into has none

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        self.draw_now()
        return copy.deepcopy(self, memo)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], Blank):  # type: ignore[attr-defined]
            args[0].become_plain()
        if func in NEED_NO_VALUES:
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        for blank in blanks_in([args, list((kwargs or {}).values())]):
            blank.draw_now()
        return func(*args, **(kwargs or {}))

    def draw_now(self) -> None:
        """It has no name yet to make a seed of, so it draws one as torch's own layers draw their values."""
        self.draw(int(torch.randint(2**62, (), device="cpu")))


def blanks_in(value: Any) -> Iterator[Blank]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from blanks_in(item)
    elif isinstance(value, Blank):
        yield value


def noise(rows: int, columns: int, std: float) -> nn.Parameter:
    """A weight that starts as `torch.randn(rows, columns) * std`."""
    weight = Blank(torch.empty(rows, columns, dtype=torch.float32))
    weight.noise_std = std
    return weight
