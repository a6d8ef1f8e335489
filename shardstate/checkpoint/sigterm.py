"""Catching SIGTERM, so that a run can save before it stops."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading

from shardstate.errors import InvalidError

logger = logging.getLogger("shardstate")


class _Handler:
    """Counts SIGTERMs. Its users share it, so that each hears them and any may close first."""

    def __init__(self) -> None:
        self.users = self.heard = self.answered = 0
        self.saved = False
        """Whether a save has answered a signal, if only another rank's."""
        self._pid = os.getpid()
        previous = signal.signal(signal.SIGTERM, self)
        self._previous = signal.SIG_DFL if previous is None else previous

    def __call__(self, *_: object) -> None:
        self.heard += 1
        if os.getpid() != self._pid:  # A forked worker has inherited this, and must still die.
            self.saved = False
            self.remove()

    def remove(self) -> None:
        """Put the earlier handler back, and pass on a signal that no save has answered."""
        is_main = threading.current_thread() is threading.main_thread()
        is_installed = signal.getsignal(signal.SIGTERM) is self
        if is_main and is_installed:
            signal.signal(signal.SIGTERM, self._previous)
            # Ranks get their signals at different times, and one save answers them all.
            if self.heard and not self.saved:
                if error := sys.exc_info()[1]:
                    logger.error("A SIGTERM is passed on during this error:", exc_info=error)
                signal.raise_signal(signal.SIGTERM)


class Sigterm:
    """Notes a SIGTERM in place of dying of it, until closed."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise InvalidError(
                "Only the main thread can catch SIGTERM. Create the Checkpointer there, or leave "
                "out save_on_sigterm."
            )
        present = signal.getsignal(signal.SIGTERM)
        self._handler = present if isinstance(present, _Handler) else _Handler()
        self._handler.users += 1
        self._answered, self._is_open = self._handler.answered, True

    @property
    def pending(self) -> bool:
        return self._handler.heard > self._answered

    def answer(self) -> None:
        self._answered = self._handler.answered = self._handler.heard
        self._handler.saved = True

    def close(self) -> None:
        self._handler.users -= self._is_open
        self._is_open = False
        if not self._handler.users:
            self._handler.remove()
