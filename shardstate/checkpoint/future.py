"""What a save gives back: its figures, now or later."""

from __future__ import annotations

import concurrent.futures
import threading
import warnings
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Saved:
    """A save that has committed. Bytes are those of all ranks, and times are this rank's."""

    path: str
    nbytes: int
    """The size of the tensors."""
    bytes_written: int
    """The size of the blobs that this save wrote."""
    stall_seconds: float
    """How long the call held up its caller, the wait for an earlier save included."""
    seconds: float
    """From the call to the commit."""


class SaveFuture(concurrent.futures.Future[Saved]):
    """A save in the background. It cannot be cancelled, as the other ranks count on this one."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._copied = threading.Event()
        self._notes: list[str] = []
        self._asked = False

    @staticmethod
    def _of(saved: Saved) -> SaveFuture:
        future = SaveFuture()
        future._copied.set()
        future.set_result(saved)
        return future

    def wait_for_copy(self) -> None:
        """Return once the tensors may be edited. Only ``overlap`` and ``copy=False`` need this."""
        self._copied.wait()

    def result(self, timeout: float | None = None) -> Saved:
        """Wait for the commit, or raise the save's error."""
        self._hear(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._hear(timeout)

    def _wait(self, timeout: float | None = None) -> BaseException | None:
        """Wait without counting as having asked."""
        return super().exception(timeout)

    def _unheard(self) -> BaseException | None:
        asked, error = self._asked, self._hear()
        return None if asked else error

    def _hear(self, timeout: float | None = None) -> BaseException | None:
        error = self._wait(timeout)
        self._asked, notes, self._notes = True, self._notes, []
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return error
