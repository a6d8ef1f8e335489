"""Sharing the GIL fairly between a save in the background and the training loop."""

from __future__ import annotations

import os
import sys
import threading

_SWITCH_SECONDS = 1e-4


class _QuickTurns:
    """Has threads pass the GIL on sooner while a save is in flight.

    A save gives up the GIL at each of some hundred system calls. A busy training loop would keep
    it for 5 ms each time, and would in turn wait as long after each of its torch calls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._theirs = self._ours = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._theirs = sys.getswitchinterval()
                self._ours = self._set(min(self._theirs, _SWITCH_SECONDS))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore()

    def after_fork(self) -> None:
        """A child has no save in flight, and no thread that would release the lock."""
        if self._users:
            self._restore()
        self._lock, self._users = threading.Lock(), 0

    def _restore(self) -> None:
        if sys.getswitchinterval() == self._ours:
            self._set(self._theirs)

    @staticmethod
    def _set(seconds: float) -> float:
        # Python truncates to microseconds, so without the half a round trip may lose one.
        sys.setswitchinterval(seconds + 5e-7)
        return sys.getswitchinterval()


quick_turns = _QuickTurns()
os.register_at_fork(after_in_child=quick_turns.after_fork)
