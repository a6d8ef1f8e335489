"""Waiting for CUDA streams, and the stream on which each device's background copies run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from shardstate.engine.progress import Progress

Events: TypeAlias = dict[int, Any]
"""A ``torch.cuda.Event`` for each of some devices."""

_MIN_POLL_SECONDS = 50e-6
_MAX_POLL_SECONDS = 1e-3


def record(gpus: Iterable[int]) -> Events:
    """Mark the end of what each device's current stream holds now."""
    return {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}


def have_passed(events: Events) -> bool:
    for gpu, event in events.items():
        with torch.cuda.device(gpu):  # A new thread is on cuda:0, and must start no context there.
            if not event.query():
                return False
    return True


def wait(events: Events, progress: Progress, min_poll_seconds: float = _MIN_POLL_SECONDS) -> None:
    """A stream may be stuck behind a collective whose peer has died, so this stays cancellable."""
    start = time.perf_counter()
    while not have_passed(events):
        progress.advance(0)
        # To oversleep then costs at most 0.5%, and a long wait seldom takes the GIL.
        seconds = (time.perf_counter() - start) / 200
        time.sleep(min(max(seconds, min_poll_seconds), _MAX_POLL_SECONDS))


@contextlib.contextmanager
def aside(events: Events, progress: Progress) -> Iterator[None]:
    """Work after the events, on streams that do not wait for what the caller queues later."""
    wait(events, progress, _MAX_POLL_SECONDS)
    with contextlib.ExitStack() as stack:
        for gpu in events:
            stack.enter_context(torch.cuda.device(gpu))
            stack.enter_context(torch.cuda.stream(_side_stream(gpu)))
        yield


@functools.cache
def _side_stream(gpu: int) -> Any:
    """Always the same one, because torch keeps freed memory for the stream that allocated it.

    Its priority lets a short copy kernel go ahead of the training's, so that the bus stays busy.
    """
    return torch.cuda.Stream(gpu, priority=-1)
