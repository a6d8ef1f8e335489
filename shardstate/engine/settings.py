"""Which engine runs, and on how many threads. The environment is read at each call."""

from __future__ import annotations

import ctypes
import os

from shardstate.engine import library
from shardstate.errors import InvalidError
from shardstate.options import setting

# Memory and storage are saturated well before this.
_MAX_DEFAULT_THREADS = 16
_MAX_THREADS = 1024


def kernels() -> ctypes.CDLL | None:
    """The native library, or ``None`` if the reference engine is to run."""
    choice = os.environ.get("SHARDSTATE_ENGINE") or "native"
    if choice not in ("native", "reference"):
        raise InvalidError(
            f"SHARDSTATE_ENGINE is {choice!r}. Set it to 'native' or 'reference', or unset it."
        )
    return library.load() if choice == "native" else None


def threads() -> int:
    """How many threads are worth using: this rank's share of the cores it may run on."""
    if asked := setting("SHARDSTATE_THREADS", _MAX_THREADS):
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(int(neighbours), 1) if neighbours.isdecimal() else 1
    return min(max((cores or 1) // ranks, 1), _MAX_DEFAULT_THREADS)
