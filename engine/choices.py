"""The dicts that users add their optimisers, schedules and objectives to."""

from typing import Any

from trainer_config import CHOICES
from utils import UserError


class Choices(dict[str, Any]):
    """The values of the key `name`. One that is missing is the user's mistake."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.name = name

    def __missing__(self, value: str) -> Any:
        known = dict.fromkeys([*CHOICES[self.name].split(), *self])
        raise UserError(f"training.{self.name} is {value!r}, but should be one of {', '.join(known)}")
