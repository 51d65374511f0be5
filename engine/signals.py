"""Stopping on request: finish the step, save, and leave."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from utils import rank


@contextmanager
def catch_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received so far. A second Ctrl-C leaves at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if signal.SIGINT in received and number in (signal.SIGINT, signal.SIGTERM):  # torchrun relays it as SIGTERM
            if "trainlet.api" in sys.modules:  # the process is the caller's
                raise KeyboardInterrupt
            os._exit(130)
        received.append(number)
        if len(received) == 1 and rank() == 0:
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; a second Ctrl-C leaves at once\n")

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
    numbers = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
