"""What the benchmarks share: arguments, interleaved timing, tables and states."""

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
        return f"{self.median:.3g} ({min(self.seconds):.3g}-{max(self.seconds):.3g})"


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


def take_turns(turn, names, repeats, has_had_enough=lambda name, turns: False):
    """Collect the figures that ``turn(name)`` returns, as ``{figure: {name: [value, ...]}}``.

    Each round has another order, so that nobody always inherits the same leftovers. A first turn
    pays for imports and caches, and counts only if it turns out to be the only one.
    """
    turns, order = {name: [] for name in names}, random.Random(0)
    for _ in range(repeats + 1):
        for name in order.sample(list(turns), len(turns)):
            if not (turns[name] and has_had_enough(name, turns[name])):
                turns[name].append(turn(name))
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
