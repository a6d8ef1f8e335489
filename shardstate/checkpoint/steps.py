"""A run's directory: a folder for each step. This needs no torch and no other rank."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from shardstate.errors import InvalidError, StorageError, UnsupportedError
from shardstate.formats.own.manifest import NAME
from shardstate.formats.own.names import step_name, step_of
from shardstate.storage import Folder

POOL = "shardstate-blobs"
"""The folder that holds deduplicated steps' blobs, so that no step depends on another's folder."""

_MAX_STEP = 10**18
_DCP_MARK = ".metadata"
_MOST_LOOKS = 32


def as_step(step: Any) -> int:
    try:
        number = operator.index(None if isinstance(step, bool) else step)  # type: ignore[arg-type]
    except TypeError:
        raise UnsupportedError(
            f"The step must be an int, but it is a {type(step).__name__}. "
            "The calls are save(step, tree) and restore(tree, step)."
        ) from None
    if not 0 <= number < _MAX_STEP:
        raise InvalidError(f"The step is {number}. It must be at least 0, and below 10**18.")
    return number


def complete_steps(directory: Folder) -> Iterator[int]:
    """The steps that have committed, newest first. An object store is asked for many at once."""
    listed = (step for step in map(step_of, directory.names()) if step is not None)
    steps, complete = sorted(listed, reverse=True), set()

    def look(step: int) -> None:
        if directory.size(f"{step_name(step)}/{NAME}") is not None:
            complete.add(step)

    # Most callers want only the newest, so the batches start small.
    batch = steps[:1]
    while batch:
        directory.each(look, batch)
        yield from filter(complete.__contains__, batch)
        steps = steps[len(batch) :]
        batch = steps[: min(2 * len(batch), directory.width)]


def other_checkpoint(directory: Folder) -> str | None:
    """The path of a checkpoint here, DCP's or ours, that is no step. Only a few names are tried."""
    # Of names that end in a number, the newest comes first.
    names = sorted(directory.folders(), key=lambda name: (len(name), name), reverse=True)
    for folder in (directory, *map(directory.child, names[:_MOST_LOOKS])):
        marks = [_DCP_MARK, NAME] if step_of(folder.name) is None else [_DCP_MARK]
        with contextlib.suppress(StorageError):  # Such as lost+found, which only root may read.
            if any(folder.size(mark) is not None for mark in marks):
                return folder.path
    return None
