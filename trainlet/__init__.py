"""The installed command, and the Python API: `trainlet.train`, `trainlet.load` and `trainlet.UserError`.

The trainer itself is the flat files of a checkout, which a wheel holds unchanged in trainer/.
"""

from typing import Any


class UserError(ValueError):
    """Bad input. Its text has a line for each cause, with the fix."""


def __getattr__(name: str) -> Any:
    """Nothing is imported until it is asked for, so that the command starts quickly."""
    if name not in ("train", "load"):
        raise AttributeError(f"trainlet has no {name}; it has train, load and UserError")
    from trainlet import api

    return getattr(api, name)
