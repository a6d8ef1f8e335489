"""Tools for testing code that handles sharded state. Only the strategies need Hypothesis."""

import importlib as _importlib
import typing as _typing

from shardstate.testing.compare import assert_equal as assert_equal
from shardstate.testing.ranks import Ranks as Ranks
from shardstate.testing.world import World as World

if _typing.TYPE_CHECKING:
    from shardstate.testing.layout_strategies import layouts as layouts
    from shardstate.testing.layout_strategies import meshes as meshes
    from shardstate.testing.layout_strategies import specs as specs
    from shardstate.testing.tree_strategies import tensors as tensors
    from shardstate.testing.tree_strategies import trees as trees

_STRATEGIES = {
    "layouts": "layout_strategies",
    "meshes": "layout_strategies",
    "specs": "layout_strategies",
    "tensors": "tree_strategies",
    "trees": "tree_strategies",
}

if not _typing.TYPE_CHECKING:
    __all__ = sorted(["Ranks", "World", "assert_equal", *_STRATEGIES])

    def __getattr__(name):
        if name not in _STRATEGIES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"{__name__}.{_STRATEGIES[name]}"), name)

    def __dir__():
        return __all__
