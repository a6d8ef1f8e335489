"""The public names do not change by accident, and the reference lists them."""

import ast
import difflib
import importlib
import re
from pathlib import Path

import pytest

from tests import public_api

DOCS = Path(__file__).parents[1] / "docs"

PROMISE = """
The public surface differs from tests/public_api.txt. Code that works with one release must work
with every later one: a name, option, choice, attribute, base class, flag or exit code may be added,
but never removed, renamed or moved, and a default keeps its meaning.

If a line below is new by accident, start its name with an underscore. If it is meant to be public
for ever, list it in docs/api.md and run `python -m tests.public_api`.
"""


def test_the_surface_is_the_recorded_one():
    recorded, now = public_api.SNAPSHOT.read_text().splitlines(), public_api.render().splitlines()
    if changes := list(difflib.unified_diff(recorded, now, "recorded", "now", lineterm="")):
        pytest.fail("\n".join([PROMISE, *changes]), pytrace=False)


def test_the_reference_lists_every_name_option_and_attribute():
    sections = dict(re.findall(r"^# (.*)\n((?:.+\n)+)", public_api.SNAPSHOT.read_text(), re.M))
    titles = "shardstate", "shardstate.zero", public_api.RETURNED
    surface = "".join(sections[title] for title in titles)
    attributes = set(re.findall(r"\.([a-z]\w*)", surface)) - set(dir(dict))
    options = set(re.findall(r"(\w+)=", surface)) - {"default"}
    names = {name for module in public_api.modules() for name in module.__all__}
    assert {"bytes_written", "from_flat", "hpz", "World"} <= attributes | options | names

    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "api.md").read_text()))
    wanted = {*attributes, *options, *names, *sections["Environment"].split()}
    assert sorted(wanted - set(re.findall(r"\w+", code))) == []


@pytest.mark.parametrize("name", ["shardstate", "shardstate.testing"])
def test_type_checkers_see_the_names_that_are_imported_at_first_use(name):
    module = importlib.import_module(name)
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    imported = [it.asname for node in nodes if type(node) is ast.ImportFrom for it in node.names]
    assert sorted(imported) == module.__all__ == dir(module)
