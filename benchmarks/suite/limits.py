"""What the machine can do with as many bytes, given as one buffer that starts on a page."""

import contextlib
import errno
import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.common import threads
from benchmarks.suite.peers import Contender
from shardstate import engine
from tests.engine_jobs import whole


def pages(nbytes, huge=False):
    """New memory. Unless ``huge``, it has the pages that the system gives to any tensor."""
    memory = mmap.mmap(-1, nbytes + -nbytes % mmap.PAGESIZE, mmap.MAP_PRIVATE)
    if huge:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def accepts_direct_io(root):
    try:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            Raw(direct=True).save(Path(folder), pages(1))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


class Raw(Contender):
    """A file for each thread, and no format."""

    def __init__(self, direct=False):
        self.direct = direct
        # Threads sleep in direct I/O, and the device wants several large requests at a time.
        self.threads = threads() * (4 if direct else 1)
        self.step_bytes = 4 << 20 if direct else 1 << 20

    def save(self, folder, buffer):
        def write(fd, part):
            if self.direct and part:
                os.posix_fallocate(fd, 0, len(part))
            self._move(os.pwritev, fd, part)
            os.fsync(fd)

        self._each_file(write, folder, os.O_WRONLY | os.O_CREAT, buffer)
        fd = os.open(folder, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)

    def load_into(self, folder, buffer):
        self._each_file(lambda *file: self._move(os.preadv, *file), folder, os.O_RDONLY, buffer)

    def load(self, folder, like):
        self.load_into(folder, buffer := pages(len(like), huge=True))
        return buffer

    def _move(self, call, fd, part):
        at = 0
        while at < len(part):
            if not (moved := call(fd, [part[at : at + self.step_bytes]], at)):
                raise EOFError("A file of the raw limit is too short.")
            at += moved

    def _each_file(self, work, folder, flags, buffer):
        memory, rank = memoryview(buffer.numpy()), dist.get_rank() if dist.is_initialized() else 0
        share = -(-len(memory) // (self.threads * mmap.PAGESIZE)) * mmap.PAGESIZE

        def run(number):
            fd = os.open(folder / f"{rank}.{number}", flags | os.O_DIRECT * self.direct, 0o600)
            try:
                work(fd, memory[number * share : (number + 1) * share])
            finally:
                os.close(fd)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(run, range(self.threads)))


def checksum_pass(buffer):
    """A function that runs the engine's CRC32C over the buffer, with nothing left to plan."""
    buffers = engine.Buffers([buffer])
    copies, end = whole(buffers)
    return lambda: engine.checksum(end, copies, buffers, engine.Progress())
