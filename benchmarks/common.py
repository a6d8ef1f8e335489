"""What the benchmarks share: arguments, interleaved timing, tables, ranks and states."""

import argparse
import gc
import math
import os
import platform
import random
import re
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardstate.testing import Ranks


def parser_for(doc, parts=(), default=None, repeats=5):
    """A parser with ``--repeats``, and with names of ``parts`` to run: by default, all."""

    def part(name):
        if name not in parts:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    if parts:
        default, choices = default or list(parts), f"of {', '.join(parts)}"
        parser.add_argument("parts", nargs="*", type=part, default=default, help=choices)
    parser.add_argument("--repeats", type=positive(int), default=repeats)
    return parser


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        found = self.median, min(self.seconds), max(self.seconds)
        median, least, most = (f"{float(f'{it:.3g}'):g}" for it in found)
        return median if least == most else f"{median} ({least}-{most})"


def timed(call):
    """Return the seconds that ``call`` takes on the slowest rank, and its result."""
    gc.collect()
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    result = call()
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), result


def take_turns(turn, names, repeats, patience=None, least=2):
    """Collect the figures that ``turn(name)`` returns, as ``{figure: {name: [value, ...]}}``.

    Each round has another order, so that nobody always inherits the same leftovers. After the
    ``least`` turns, a name gets no more once they have taken the seconds that ``patience`` has for
    it. The first turn fills caches, so it counts only for a name that had no other.
    """
    turns, order = {name: [] for name in names}, random.Random(0)
    seconds_left = dict.fromkeys(turns, math.inf) | (patience or {})
    for _ in range(repeats + 1):
        for name in order.sample(list(turns), len(turns)):
            if seconds_left[name] >= 0 or len(turns[name]) < least:
                seconds, found = timed(lambda name=name: turn(name))
                seconds_left[name] -= seconds
                turns[name].append(found)
    figures = defaultdict(lambda: defaultdict(list))
    for name, taken in turns.items():
        for found in taken[1:] or taken:
            for figure, value in found.items():
                figures[figure][name].append(value)
    return {figure: dict(by_name) for figure, by_name in figures.items()}


def interleave(calls, repeats, check=lambda name, result: None):
    """Time each call ``repeats`` times, in turns, and return a `Timing` for each."""

    def turn(name):
        seconds, result = timed(calls[name])
        check(name, result)
        return {"seconds": seconds}

    return {name: Timing(it) for name, it in take_turns(turn, calls, repeats)["seconds"].items()}


def table(head, rows):
    """A Markdown table."""
    rows = [list(map(str, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def on_ranks(size, fn, *args):
    """Run ``fn`` on fresh gloo ranks, each with its share of the cores, and return the results."""
    with Ranks(size, timeout=3600) as ranks:
        return ranks.run(_with_a_share_of_cores, fn, *args)


def _with_a_share_of_cores(fn, *args):
    os.environ["LOCAL_WORLD_SIZE"] = str(world_size())  # As torchrun does.
    torch.set_num_threads(threads())
    return fn(*args)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def threads():
    """This rank's share of the cores."""
    return max(cores() // world_size(), 1)


def bytes_read():
    """What this process has had from ``read`` and its kin. Mapped files do not show here."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def cores():
    return len(os.sched_getaffinity(0))


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return (
        f"{cores()} cores of {cpu}, Python {platform.python_version()}, torch {torch.__version__}"
    )


def gpt2_shapes(scale=1):
    """The parameters of GPT-2 (124M) by name, with ``scale`` times the rows."""
    width = 768
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for block in range(12):
        for name, (inputs, outputs) in layers.items():
            shapes[f"h.{block}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{block}.{name}.bias"] = (outputs * width,)
    for norm in ["ln_f", *(f"h.{block}.ln_{n}" for block in range(12) for n in (1, 2))]:
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    return {name: (max(round(rows * scale), 12), *rest) for name, (rows, *rest) in shapes.items()}


def random_state(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def module_of(state):
    """A module whose parameters are these tensors, under their dotted names."""
    model = nn.Module()
    for name, tensor in state.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(last, nn.Parameter(tensor))
    return model


def with_adam(model):
    """The model, and an Adam that has taken a step."""
    for param in model.parameters():
        param.grad = param.detach()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optim": optimizer}
