"""Packs the same rows into the same host memory many times, as the snapshots of a run do."""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Iterator

import numpy as np
import torch

from shardstate.engine import bounds, memory
from shardstate.engine.buffers import Buffers
from shardstate.engine.cuda import link, pinned
from shardstate.engine.cuda.link_trial import links_for
from shardstate.engine.cuda.routes import plan_routes, route_keys
from shardstate.engine.progress import Progress
from shardstate.engine.windows import HOST, StreamWindow, scratch
from shardstate.plan.copies import Copies

_MADV_WIPEONFORK = 18


def lasting_memory(nbytes: int, gpu: int) -> torch.Tensor:
    """Host memory for a `Packer`, pinned unless ``gpu`` is ``HOST``. May raise ``OSError``."""
    if nbytes and (found := links_for(np.array([gpu])).get(gpu)):
        return pinned.allocate(nbytes, found.module)
    if gpu != HOST or not nbytes or sys.platform != "linux":
        return scratch(nbytes, pinned_for=gpu)
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # Data loaders fork. Pages shared with them would each be duplicated at the next save.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    return torch.frombuffer(mapping, dtype=torch.uint8)


class Packer:
    """As `pack`, but it waits once for each device, and plans again only if the tensors move.

    Bytes in the gaps between one device's rows may change. After a failure, copies may still be
    queued, so the window's memory must not be used again.
    """

    def __init__(self, copies: Copies, window: StreamWindow) -> None:
        self._copies, self._window = copies, window
        self._planned_for: list[bytes] = []

    @contextlib.contextmanager
    def packing(self, buffers: Buffers, progress: Progress) -> Iterator[None]:
        """The block runs while the devices copy. The window is full when it has ended."""
        copies, window = self._copies, self._window
        if not (links := links_for(buffers.gpu[copies.buffer])):
            memory.pack(copies, buffers, window)
            yield
            return
        keys = route_keys(buffers, links)
        facts = [it.tobytes() for it in (keys, buffers.address, buffers.capacity, buffers.itemsize)]
        if facts != self._planned_for:
            self._planned_for = []
            bounds.check_window(window, copies, bounds.check_copies(copies, buffers, dense=True))
            self._routes = plan_routes(copies, buffers, keys, packing=True)
            self._rest = copies[keys[copies.buffer] == HOST]
            self._planned_for = facts
        with contextlib.ExitStack() as stack:
            if self._routes:
                stack.enter_context(link.packing(links, self._routes, window, progress))
            memory.pack(self._rest, buffers, window)
            yield
