"""The installed command, and the Python API: `trainlet.train`, `trainlet.load` and `trainlet.UserError`.

The trainer itself is the flat files that a wheel places beside this one.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Nothing is imported until it is asked for, so that the command starts quickly."""
    if name not in ("train", "load", "UserError"):
        raise AttributeError(f"trainlet has no {name}; it has train, load and UserError")
    from trainlet import api

    return getattr(api, name)
