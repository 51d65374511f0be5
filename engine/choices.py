"""The dicts that users add their optimisers, schedules and objectives to."""

from typing import Any

from trainer_config import CHOICES
from utils import UserError, require


class Choices(dict[str, Any]):
    """The values of the key `name`. "module:name" may stand for one, so that a run imports only its own."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.name = name

    def __getitem__(self, choice: str) -> Any:
        if not (found := self.get(choice)):
            known = dict.fromkeys([*CHOICES[self.name].split(), *self])
            raise UserError(f"training.{self.name} is {choice!r}, but should be one of {', '.join(known)}")
        return require(found) if isinstance(found, str) else found
