"""A state to save and load, the check of its values, and the conditions of one measurement."""

import contextlib
import ctypes
import gc
import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardstate as ss
from benchmarks.common import bytes_read, timed
from benchmarks.suite.limits import Raw, pages
from tests.peak import peak_growth

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class WrongValues(Exception):
    pass


def local_tensors(tree):
    """This rank's part of every tensor, by path."""
    leaves = ss.flatten(ss.split(tree)).items()
    return {
        str(path): getattr(leaf, "_local_tensor", leaf).detach()
        for path, leaf in leaves
        if torch.is_tensor(leaf)
    }


class Work:
    """A tree, and a copy of its bytes in one buffer.

    A checkpointer works on the tree and the raw limit on the buffer. Whichever is loaded into is
    wiped first, and compared with the other afterwards.
    """

    def __init__(self, tree):
        self.tree, tensors = tree, local_tensors(tree)
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        self.buffer, self.copies, at = pages(self.nbytes), {}, 0
        for path, tensor in tensors.items():
            room = self.buffer[at : (at := at + tensor.nbytes)]
            self.copies[path] = room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self.tensors = tensors

    def state_for(self, contender):
        return self.buffer if isinstance(contender, Raw) else self.tree

    def wipe(self, contender):
        """Fill with a value that no state here holds."""
        tensors = self.copies if isinstance(contender, Raw) else self.tensors
        for tensor in tensors.values():
            tensor.fill_(-1e30)

    def check(self, name, loaded=..., paths=None):
        """Compare new tensors or a new buffer, or else the tree, with the buffer."""
        if torch.is_tensor(loaded):
            if not same(loaded, self.buffer):
                raise WrongValues(f"{name} loaded wrong bytes.")
            return
        loaded = self.tensors if loaded is ... else loaded or {}
        for path in paths or self.copies:
            if path not in loaded or not same(loaded[path], self.copies[path]):
                raise WrongValues(f"{name} loaded wrong values for {path}.")

    def measure(self, call):
        """Time a call from the same start for everybody. Returns figures, and the result."""
        os.sync()
        # A virtual machine gives idle memory back to its host, and whoever touches it next pays.
        pages(2 * self.nbytes, huge=True)[::4096] = 1
        time.sleep(0.02)  # OpenMP's threads spin for a while after their last job.
        before = bytes_read()
        (seconds, result), peak = peak_growth(lambda: timed(call))
        return {"seconds": seconds, "bytes": peak, "read": bytes_read() - before}, result


def same(a, b):
    """Bit for bit."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = a.contiguous(), b.contiguous()
    return not _memcmp(a.data_ptr(), b.data_ptr(), a.nbytes)


def set_cache(folder, warm):
    """Have all of the folder's files in the page cache, or none."""
    room = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.readinto(room):
                pass


@contextlib.contextmanager
def empty_folder(path):
    """Collective, if there are ranks."""

    def on_first_rank(call):
        if dist.is_initialized():
            dist.barrier()
        if not dist.is_initialized() or dist.get_rank() == 0:
            call(path)
        if dist.is_initialized():
            dist.barrier()

    on_first_rank(Path.mkdir)
    yield path
    on_first_rank(shutil.rmtree)


@contextlib.contextmanager
def heap_frozen():
    """Spare the contenders' garbage collections the objects of each other's imports."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
