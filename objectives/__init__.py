"""What is optimised. docs/hacking.md shows how to add an objective."""

import pkgutil
import re
from collections import UserDict
from typing import Any

from objectives.base import Objective
from objectives.lm import LanguageModel

__all__ = ["OBJECTIVES", "Objective"]


class ImportedOnUse(UserDict[str, Any]):
    """A dict of classes, in which "module:Class" may stand for one, so that a run imports only its own."""

    def __getitem__(self, name: str) -> type[Objective]:
        kind = self.data[name]
        if not isinstance(kind, str):
            return kind
        return pkgutil.resolve_name(re.sub(r"^objectives\b", __name__, kind))  # see trainlet/apart.py


OBJECTIVES = ImportedOnUse(
    {
        "pretrain": LanguageModel,
        "sft": LanguageModel,
        "distill": "objectives.distill:Distill",
        "dpo": "objectives.dpo:Dpo",
        "reward": "objectives.reward_model:Reward",
        "grpo": "objectives.grpo:Grpo",
    }
)
