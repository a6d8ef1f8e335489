"""How much memory a call takes at its peak, and how much it reads, on Linux."""

import ctypes
import gc
import re
from pathlib import Path


def _status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def peak_growth(call):
    """Return what ``call`` returns, and the most that the resident set rose during it."""
    gc.collect()
    # Memory that malloc has kept from earlier work would hide growth.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    result = call()
    return result, _status_bytes("VmHWM") - before


def bytes_read():
    """All that this process has had from ``read`` and its kin."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
