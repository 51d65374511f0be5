"""Locks between processes, also on file systems that have no `flock`, such as Lustre and some NFS mounts."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 30.0


@contextmanager
def locked(path: Path, patience: float | None = None) -> Iterator[None]:
    """Hold `path`, or raise TimeoutError after `patience` seconds. The lock of a killed process does not outlive it."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a node
    try:
        lock.acquire(timeout=-1 if patience is None else patience)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)  # its holder keeps touching it
        lock.acquire(timeout=-1 if patience is None else patience + LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()
