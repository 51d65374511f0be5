"""Stopping on request: finish the step, save, and leave."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from utils import rank


@contextmanager
def catch_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received so far. A second Ctrl-C leaves at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(130)
        if not received and rank() == 0:
            os.write(2, b"\nfinishing this step and saving; a second Ctrl-C leaves at once\n")
        received.append(number)

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
