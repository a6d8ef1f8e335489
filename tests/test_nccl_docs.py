"""The docs' examples for several ranks run as written in a job whose only back end is NCCL."""

import functools
import sys
import types

import pytest

from tests.simulated_cuda import needs_compiler
from tests.strict_nccl import nccl_ranks
from tests.test_docs import GIVEN, PAGES, examples, run_on_a_rank, world_sizes


def has_example_for_nccl(page):
    """Lightning's CPU accelerator sends host tensors itself, so it needs gloo."""
    return any(world_sizes(code) and 'accelerator="cpu"' not in code for code in examples(page))


each_page = pytest.mark.parametrize(
    "page", list(filter(has_example_for_nccl, PAGES)), ids=lambda page: page.name
)


def run_page(page, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    vars(module).update(GIVEN.get(page.name, dict)())
    monkeypatch.setitem(sys.modules, "example", module)
    blocks = list(examples(page))
    while not world_sizes(blocks[-1]):
        blocks.pop()
    for code in blocks:
        for count in world_sizes(code):
            ranks(count, run_on_a_rank, code, str(page), tmp_path)
        if not world_sizes(code):
            exec(compile(code, str(page), "exec"), vars(module))


@needs_compiler
@pytest.mark.heavy
@each_page
def test_examples_run_with_only_init_process_group(page, tmp_path, monkeypatch):
    run_page(page, functools.partial(nccl_ranks, setup="nothing"), tmp_path, monkeypatch)
