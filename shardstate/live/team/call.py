"""Runs one call's side of the protocol on a daemon thread.

A request to a frozen store blocks for ever and ignores Ctrl-C, so the caller makes none. It hands
jobs to the thread, which between jobs keeps watch on the other ranks. A second thread only guards
against the first being blocked: it then fails the call, whether the caller is waiting or working.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar, cast

from shardstate.engine.progress import Progress
from shardstate.live.team.failure import Failure
from shardstate.live.team.groups import Link
from shardstate.live.team.protocol import Follower, Leader, Stop, exiting

T = TypeVar("T")

_THREAD_NAME = "shardstate-team"
_GAVE_UP = object()


class Call:
    """The caller's handle on the thread."""

    def __init__(self, link: Link, verb: str, timeout: float, progress: Progress) -> None:
        self._member: Leader | Follower = (
            Follower(link, verb, timeout, progress)
            if link.rank
            else Leader(link, verb, timeout, progress)
        )
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._left = threading.Event()
        for target in (self._serve, self._guard):
            threading.Thread(target=target, name=_THREAD_NAME, daemon=True).start()

    @property
    def failure(self) -> Failure | None:
        return self._member.failure

    def decide(self, step: str, message: bytes, rule: Callable[[list[bytes]], bytes]) -> bytes:
        """Run one round. ``step`` names it, to catch ranks that are out of step."""
        member = self._member
        if isinstance(member, Follower):
            return self._run(lambda: member.ask(step, message))
        messages = [message, *self._run(lambda: member.gather(step))]
        try:
            answer = rule(messages)
        except BaseException as error:
            # The others are still waiting in this round, even if the caller catches the error.
            self.report(error)
            raise
        self._jobs.put(lambda: member.answer(answer))
        return answer

    def finish(self) -> None:
        """Return once every rank has got this far."""
        self._run(self._member.finish)
        if self.failure:
            raise self.failure.exception()

    def report(self, error: BaseException) -> None:
        """Make the other ranks raise because of ``error``, unless the call has already failed."""
        member, link = self._member, self._member.link
        heading = f"{member.verb} failed on {link.name([link.rank])}"
        member.fail(Failure.of(error, link.rank, heading))
        self._jobs.put(lambda: None)

    def close(self) -> None:
        """Wait, for a bounded time, until this rank's process is no longer needed."""
        member = self._member
        seconds = member.linger_seconds if self.failure else member.timeout
        self._left.wait(min(seconds, threading.TIMEOUT_MAX))

    def _run(self, job: Callable[[], T]) -> T:
        member = self._member
        if member.failure:
            raise member.failure.exception()
        member.waiting = True
        try:
            self._jobs.put(lambda: self._results.put(job()))
            result = self._await_result()
        except BaseException as error:
            self.report(error)
            raise
        finally:
            member.waiting = False
        if result is _GAVE_UP and member.failure:
            raise member.failure.exception()
        return cast(T, result)

    def _await_result(self) -> object:
        # In slices, since a signal that lands on another thread does not end this one's wait.
        while True:
            with contextlib.suppress(queue.Empty):
                return self._results.get(timeout=0.1)

    def _guard(self) -> None:
        member = self._member
        overdue_looks = 0
        while not self._left.wait(min(member.timeout / 16, 0.5)):
            if exiting.is_set():
                return
            overdue = time.monotonic() - member.contact_at > member.timeout
            overdue_looks = overdue_looks + 1 if overdue else 0
            # It takes a few looks to blame the store, in case this process was only suspended.
            if overdue_looks == 4:
                self._lose_store(f"no reply for {member.timeout:g} s")

    def _serve(self) -> None:
        member = self._member
        try:
            member.arrive(on_giving_up=self._dismiss_caller)
            self._work()
            self._results.put(_GAVE_UP)
            member.leave()
            if member.failure:
                # Rank 0 may go on waiting for latecomers, which must not hold up the caller.
                self._left.set()
            member.release()
        except Stop:
            self._lose_store("the interpreter is exiting")
        except Exception as error:
            self._lose_store(f"{type(error).__name__}: {error}".splitlines()[0])
        finally:
            self._dismiss_caller()

    def _work(self) -> None:
        member = self._member
        with contextlib.suppress(Stop):
            # An answer that was decided before a failure still goes out.
            while not (member.succeeded or (member.failure and self._jobs.empty())):
                if exiting.is_set():
                    break
                with contextlib.suppress(queue.Empty):
                    self._jobs.get(timeout=member.tick_seconds)()
                member.tick()
        if exiting.is_set():
            self.report(SystemExit("the interpreter is exiting"))

    def _dismiss_caller(self) -> None:
        self._results.put(_GAVE_UP)
        self._left.set()

    def _lose_store(self, reason: str) -> None:
        member = self._member
        message = (
            f"{member.verb} failed: lost the process group's store ({reason}). "
            "Its host, usually rank 0 or the torchrun agent beside it, is dead or stuck."
        )
        member.fail(Failure(message, member.link.store_hosts))
        self._dismiss_caller()


@atexit.register
def _stop_threads() -> None:
    # A daemon thread that returns from torch while Python is finalizing aborts the process.
    exiting.set()
    deadline = time.monotonic() + 2
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0.0, deadline - time.monotonic()))
