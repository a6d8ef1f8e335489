"""Three ways to run a function on several ranks.

* The ``ranks`` fixture: real gloo ranks, in processes that are reused from test to test.
* :func:`spawn`: real gloo ranks in fresh processes, which the test may kill or freeze.
* :func:`threads`: threads that share a store, for property tests.

The arguments and the result of a function that runs in other processes travel by value, and so does
a closure. Those processes do not see the test's ``monkeypatch``.
"""

import contextlib
import gc
import multiprocessing
import os

import torch.distributed as dist

from shardstate.testing import Ranks, World
from shardstate.testing.gloo import LOOPBACK as LOOPBACK
from shardstate.testing.gloo import Processes
from shardstate.testing.gloo import host_store as host_store
from shardstate.testing.gloo import is_stopped as is_stopped
from shardstate.testing.pickling import pack_job

# Ranks are forked from a server that has done the slow imports once.
multiprocessing.set_forkserver_preload(
    [
        "torch.distributed.tensor",
        "torch.distributed.fsdp",
        "torch._dynamo",
        "hypothesis",
        __name__,
        "tests.preload",
    ]
)

MOST_IDLE_GROUPS = 32


def take_turns():
    """Keep a thread that wakes from preempting a running one, here and in all that starts here.

    Gloo's socket thread spins while another thread holds its lock. With more ranks than cores, it
    would often preempt that very thread, and then spin for its whole time slice.
    """
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def freeze_heap():
    """Or each full collection, as in ``ss.init``, would walk through all that has been imported."""
    gc.collect()
    gc.freeze()


def spawn(n, fn, *args, timeout=60, store_on_rank0=False, **kwargs):
    """Run ``fn`` on ``n`` fresh gloo ranks, and return an ``Outcome`` for each.

    Each process exits as soon as ``fn`` ends. Ranks are killed after ``timeout`` seconds, or
    once all that remain are stopped by SIGSTOP.
    """
    with contextlib.closing(Processes(n, once=True, store_on_rank0=store_on_rank0)) as processes:
        return processes.run(pack_job(fn, args, kwargs), timeout, seconds_after_failure=timeout)


def threads(n, fn, *, return_exceptions=False, timeout=120):
    """Call ``fn(group)`` on ``n`` threads, and return the results in rank order."""

    def catching(group):
        try:
            return fn(group)
        except BaseException as error:
            return error

    return World(n, timeout=timeout).run(catching if return_exceptions else fn)


class Pools(contextlib.ExitStack):
    """One set of processes for each world size."""

    def __init__(self):
        super().__init__()
        self._ranks, self._used = {}, set()

    def run(self, n, fn, /, *args, timeout=120, **kwargs):
        __tracebackhide__ = True
        if n not in self._ranks:
            self._ranks[n] = self.enter_context(Ranks(n))
        self._ranks[n].timeout = timeout
        self._used.add(n)
        return self._ranks[n].run(fn, *args, **kwargs)

    def renew(self):
        """End the processes that hold many groups, each of which polls 100 times a second."""
        for n in sorted(self._used):
            if sum(self.run(n, dist.get_pg_count)) > MOST_IDLE_GROUPS:
                self._ranks[n].close()
            else:
                self.run(n, freeze_heap)
        self._used.clear()
