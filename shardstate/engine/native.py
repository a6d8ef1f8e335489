"""Turns checked copy tables into native descriptors, and runs them.

The environment says whether the native library runs, and on how many threads. Each call reads it.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np
import torch

from shardstate.engine import library
from shardstate.engine.buffers import Buffers
from shardstate.engine.cuda import driver
from shardstate.engine.library import Status
from shardstate.engine.progress import CancelledError, Progress
from shardstate.engine.stream import DamagedError, FileError, Job
from shardstate.engine.windows import StreamWindow, clipped
from shardstate.errors import InvalidError
from shardstate.options import setting
from shardstate.plan.copies import BLOCK_BYTES, Copies, Ints

STEP_BYTES = 256 << 10
"""What a thread handles at a time. It should fit in a core's own cache."""
_MAX_STEP_BYTES = 4 << 20
_LINE_BYTES = 64
# Memory and storage are saturated well before this.
_MAX_DEFAULT_THREADS = 16
_MAX_THREADS = 1024


def host_kernels() -> ctypes.CDLL | None:
    """The native library, or ``None`` if the reference engine is to run."""
    choice = os.environ.get("SHARDSTATE_ENGINE") or "native"
    if choice not in ("native", "reference"):
        raise InvalidError(
            f"SHARDSTATE_ENGINE is {choice!r}. Set it to 'native' or 'reference', or unset it."
        )
    return library.load() if choice == "native" else None


def threads(reading: bool = False) -> int:
    """How many threads are worth using: this rank's share of the cores it may run on.

    A read has at least two. With one each, ranks that share a core fall behind one that has its
    own, and they all wait for the last.
    """
    if asked := setting("SHARDSTATE_THREADS", _MAX_THREADS):
        return asked
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(int(neighbours), 1) if neighbours.isdecimal() else 1
    return min(max((cores or 1) // ranks, 2 if reading else 1), cores or 1, _MAX_DEFAULT_THREADS)


def describe(copies: Copies, buffers: Buffers, packing: bool) -> Ints:
    """A descriptor for each row. A row's buffer may be indirect only if it has a ``cast``."""
    itemsize = copies.itemsize[:, None]
    memory = buffers.scaled_address[copies.buffer] + copies.offset * copies.itemsize
    sides = [
        (memory, copies.strides * itemsize),
        (copies.position, copies.stream_strides * itemsize),
    ]
    (source, source_strides), (destination, destination_strides) = sides if packing else sides[::-1]
    box = copies.itemsize, copies.shape, source_strides, destination_strides
    return np.column_stack([source, destination, *box, buffers.cast[copies.buffer]])


def describe_window(copies: Copies, window: StreamWindow, packing: bool) -> Ints:
    """Descriptors that stand in for staged rows: the bytes of the window that they stretch over."""
    begin, end = clipped(copies, window.begin, window.end)
    if not packing:  # These rows may overlap, and one copy will do for all.
        begin, end = begin.min(keepdims=True), end.max(keepdims=True)
    sides = [window.memory.data_ptr() + begin - window.begin, begin]
    # Each is one element of `end - begin` bytes.
    ones = np.ones((len(begin), 3 * copies.shape.shape[1]), np.int64)
    return np.column_stack([*(sides if packing else sides[::-1]), end - begin, ones, 0 * end])


def move(kernels: ctypes.CDLL, descriptors: Ints, window: StreamWindow, packing: bool) -> None:
    """Pack or unpack a window of host memory, on native threads and without the GIL."""
    job = library.NativeJob(threads=threads(), step_bytes=_step_bytes(descriptors))
    _on_window(
        kernels.shardstate_pack if packing else kernels.shardstate_unpack, job, descriptors, window
    )


def plan_launch(
    kernels: ctypes.CDLL, descriptors: Ints, window: StreamWindow, launch: library.Launch
) -> None:
    """Fill in ``launch`` with the table by which the CUDA kernel does the same on a device."""
    _on_window(kernels.shardstate_plan_launch, library.NativeJob(), descriptors, window, launch)


def _on_window(
    function: Any, job: library.NativeJob, descriptors: Ints, window: StreamWindow, *arguments: Any
) -> None:
    descriptors = np.ascontiguousarray(descriptors, np.int64)
    span = (ctypes.c_int64 * 3)(0, window.begin, window.end)
    progress = (ctypes.c_int64 * 2)()
    job.copies, job.rows = descriptors.ctypes.data, len(descriptors)
    job.dims = descriptors.shape[1] // 3 - 1
    job.spans, job.span_count, job.progress = ctypes.addressof(span), 1, ctypes.addressof(progress)
    _check(function(job, window.memory.data_ptr(), *arguments))


def run(
    kernels: ctypes.CDLL,
    job: Job,
    spans: Ints,
    descriptors: Ints,
    routes: library.NativeRoutes | None = None,
    thread_count: int = 0,
    address: int | None = None,
) -> None:
    """Do the job for ``spans``, on native threads and without the GIL.

    A read with an ``address`` finds the stream there, from the first span on, and uses no file.
    """
    descriptors = np.ascontiguousarray(descriptors, np.int64)
    spans = np.ascontiguousarray(spans, np.int64)
    pointers = [crcs.ctypes.data for crcs in job.checksums] or [0] * len(job.segments)
    pairs = zip(job.segments, pointers, strict=True)
    segments = np.array([(s.fd, s.begin - job.skipped, crcs) for s, crcs in pairs], np.int64)
    native_job = library.NativeJob(
        copies=descriptors.ctypes.data,
        rows=len(descriptors),
        dims=descriptors.shape[1] // 3 - 1,
        segments=segments.ctypes.data,
        spans=spans.ctypes.data,
        span_count=len(spans),
        progress=ctypes.addressof(job.progress.cells),
        threads=thread_count or threads(reading=job.verb == "read"),
        step_bytes=_step_bytes(descriptors),
        routes=None if routes is None else ctypes.addressof(routes),
    )
    if address is None:
        _check(getattr(kernels, f"shardstate_{job.verb}")(native_job))
    else:
        _check(kernels.shardstate_read_window(native_job, address))


def queue(
    function: Any,
    routes: library.NativeRoutes,
    spans: Ints,
    pinned: torch.Tensor,
    progress: Progress,
) -> None:
    """Have devices fill ``pinned``, by one of the library's ``shardstate_queue_`` functions."""
    spans = np.ascontiguousarray(spans, np.int64)
    job = library.NativeJob(
        spans=spans.ctypes.data,
        span_count=len(spans),
        progress=ctypes.addressof(progress.cells),
        routes=ctypes.addressof(routes),
    )
    _check(function(job, pinned.data_ptr()))


def _step_bytes(descriptors: Ints) -> int:
    """A longer step if much of the job is wide transposes.

    Their tiles use whole cache lines of memory only if a step holds enough rows of the stream.
    """
    itemsize = descriptors[:, 2:3]
    shape, *strides = np.split(descriptors[:, 3:-1], 3, axis=1)
    if shape.shape[1] < 2:
        return STEP_BYTES
    fine, coarse = np.minimum(*strides), np.maximum(*strides)
    # Of a transpose's two dims, the outer one in the stream is contiguous in memory.
    turned = (fine == itemsize) & (shape > 1)
    turned[:, -1] = False
    wanted = (turned * coarse * np.minimum(shape, _LINE_BYTES // itemsize)).max(axis=1, initial=0)
    nbytes, wide = shape.prod(axis=1) * itemsize[:, 0], wanted > STEP_BYTES
    if 8 * nbytes[wide].sum() <= nbytes.sum():
        return STEP_BYTES
    # Several tiles deep, since those at a step's ends are ragged.
    return min(4 * int(wanted.max()), _MAX_STEP_BYTES) // BLOCK_BYTES * BLOCK_BYTES


def _check(outcome: library.NativeOutcome) -> None:
    if outcome.status in (Status.DAMAGED, Status.SHORT):
        raise DamagedError(outcome.segment, outcome.position, outcome.status == Status.SHORT)
    if outcome.status == Status.FILE_ERROR:
        raise FileError(outcome.segment, outcome.error)
    if outcome.status == Status.NO_MEMORY:
        raise MemoryError("the engine could not allocate its staging memory")
    if outcome.status == Status.DEVICE_ERROR:
        raise driver.CudaError(
            f"a copy to or from a GPU failed with {driver.error_name(outcome.error)}. The cause "
            "may be earlier work on that GPU, which CUDA_LAUNCH_BLOCKING=1 would show."
        )
    if outcome.status == Status.CANCELLED:
        raise CancelledError("stopped because another rank failed")
