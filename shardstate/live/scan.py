"""One pass over a user's tree, which opens every container and asks every object for its state.

In the result, containers are `Node`s, objects are `Stateful`s, and leaves are themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np
import torch

from shardstate.errors import Error, UnsupportedError
from shardstate.live.composites import open_composite
from shardstate.live.dtensors import Shardings, settled
from shardstate.live.held import ARRAYS, PLAIN
from shardstate.live.objects import rng
from shardstate.live.objects.base import Stateful, generator_state, has_state_dict
from shardstate.live.objects.modules import ModuleState
from shardstate.live.objects.optimizers import OptimizerState
from shardstate.tree import registry
from shardstate.tree.nodes import COMPOSITES, MAX_DEPTH, Node, check_depth, open_node
from shardstate.tree.paths import Keys, show
from shardstate.tree.per_rank import PerRank
from shardstate.tree.structure import ByRank, canonical_order
from shardstate.tree.values import SCALARS

_BARE = frozenset({dict, list, tuple})

BY_POSITION = (
    "this optimizer's parameters are matched by position, which is right only if it lists them "
    "in the same order each time. To match them by name, put the module in the same tree, or "
    "build the optimizer from model.named_parameters()."
)


class Scan:
    def __init__(self, tree: Any) -> None:
        self.shardings = Shardings()
        self.modules: list[tuple[Keys, ModuleState]] = []
        self._optimizers: list[tuple[Keys, OptimizerState]] = []
        self._wrappers = 0
        self.root = self._visit(tree, ())
        # An optimizer may come before the module that names its parameters.
        found = functools.cache(lambda: list(leaves(self.root)))
        for _, optimizer in self._optimizers:
            optimizer.key_by_name(self.modules, found)
        for path, optimizer in self._optimizers:
            optimizer.child = self._visit(optimizer.child, path)

    def unnamed(self) -> list[Keys]:
        """The optimizers that have parameters without names."""
        return [path for path, o in self._optimizers if int in set(map(type, o.names))]

    def _visit(self, obj: Any, path: Keys) -> Any:
        if type(obj) in _BARE:
            node = open_node(obj)
        elif isinstance(obj, torch.Tensor):
            obj = settled(obj)
            node = open_composite(obj, path, self.shardings)
        elif type(obj) in SCALARS or isinstance(obj, ARRAYS):
            return obj
        elif isinstance(obj, PerRank) and obj.by_rank is not None:
            ranks = [np.array([rank]) for rank in obj.by_rank]
            variants = [self._visit(value, path) for value in obj.by_rank.values()]
            return ByRank(obj._reason, obj.world_size or 0, ranks, variants)
        elif stateful := self._stateful(obj, path):
            return stateful
        else:
            node = open_node(obj, context=True)
        if node is None:
            return obj
        if len(path) >= MAX_DEPTH and node.keys:
            check_depth((*path, node.keys[0]))
        node.children = children = list(node.children)
        strided = torch.strided
        for at, child in enumerate(children):
            cls = type(child)
            if child.layout is not strided if cls in PLAIN else cls not in SCALARS:
                children[at] = self._visit(child, (*path, node.keys[at]))
        return node

    def _stateful(self, obj: Any, path: Keys) -> Stateful | None:
        stateful: Stateful | None
        if isinstance(obj, PerRank):
            stateful = Stateful(obj, obj.value, lambda value: setattr(obj, "value", value))
        elif isinstance(obj, rng.RNGState):
            stateful = Stateful(obj, rng.get_states(), lambda states: rng.set_states(states, {}))
        elif isinstance(obj, torch.nn.Module):
            self.modules.append((path, stateful := ModuleState(obj, path)))
        elif isinstance(obj, torch.optim.Optimizer):
            optimizer = OptimizerState(obj, path)
            if optimizer.is_standard():
                self._optimizers.append((path, optimizer))
                return optimizer
            stateful = Stateful(obj, optimizer.child, obj.load_state_dict)
        elif has_state_dict(obj) and not registry.is_registered(type(obj)):
            stateful = Stateful(obj, _state_of(obj, path), obj.load_state_dict)
            stateful.label = registry.name_of(type(obj))
        elif (stateful := generator_state(obj)) is None:
            return None
        # Objects add no key to the path, so one that holds itself needs a count of its own.
        self._wrappers += 1
        check_depth((*path[:8], *["..."] * (self._wrappers - len(path[:8]))))
        stateful.child = self._visit(stateful.child, path)
        self._wrappers -= 1
        return stateful


def _state_of(obj: Any, path: Keys) -> Any:
    try:
        return obj.state_dict()
    except Exception as error:
        raise Error(
            f"{show(path)}: this {type(obj).__name__} did not give its state ({error!r}). "
            "Make state_dict() work without arguments, or put the state itself in the tree."
        ) from error


def leaves(scanned: Any, path: Keys = (), *, canonical: bool = False) -> Iterator[tuple[Keys, Any]]:
    """The leaves of a scanned tree, those inside objects and composite tensors included."""
    if type(scanned) is Node:
        keys = scanned.keys
        for at in canonical_order(keys) if canonical else range(len(keys)):
            yield from leaves(scanned.children[at], (*path, keys[at]), canonical=canonical)
    elif isinstance(scanned, Stateful):
        yield from leaves(scanned.child, path, canonical=canonical)
    else:
        yield path, scanned


def refuse_iterator(leaf: Any, path: Keys) -> None:
    """For calls that pass over what is not a tensor, and so would pass over these."""
    if isinstance(leaf, Iterator | MappingView):
        raise UnsupportedError(
            f"{show(path)}: cannot look inside a {type(leaf).__name__}. Pass the module or the "
            "dict itself, or write list(...)."
        )


def original(scanned: Any) -> Any:
    """What the user's tree has in this place."""
    if type(scanned) is Node:
        return scanned.source
    if type(scanned) is ByRank:
        ranks = (int(ranks[0]) for ranks in scanned.ranks)
        variants = dict(zip(ranks, map(original, scanned.children), strict=True))
        return PerRank._of_all(variants, scanned.world_size, scanned.reason)
    return scanned.obj if isinstance(scanned, Stateful) else scanned


def is_plain_data(scanned: Any) -> bool:
    """Whether a scanned subtree is Python values only: no array, and no object to restore."""
    if type(scanned) is Node:
        return scanned.kind not in COMPOSITES and all(map(is_plain_data, scanned.children))
    return not isinstance(scanned, (*ARRAYS, Stateful, ByRank))
