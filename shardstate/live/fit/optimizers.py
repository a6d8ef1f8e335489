"""Fitting a stored optimizer state to an optimizer, which need not have taken a step."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from shardstate.layout.box import Shape
from shardstate.layout.piece import Piece
from shardstate.layout.sharding import Sharding
from shardstate.live import dtensors, scan, templates
from shardstate.live.dtensors import window_of
from shardstate.live.fit import fresh
from shardstate.live.fit.arrays import Equal
from shardstate.live.fit.base import NOTHING, Later, Row, Scope, finish
from shardstate.live.fit.ranks import Ask
from shardstate.live.held import ARRAYS, Held
from shardstate.live.objects.optimizers import OptimizerState
from shardstate.tree import structure, values
from shardstate.tree.nodes import COMPOSITES, MAPPINGS, SEQUENCES, Node
from shardstate.tree.paths import Keys
from shardstate.tree.structure import ByRank, Value

if TYPE_CHECKING:
    from shardstate.live.fit.trees import Fit


_NOT_OPTIONS = ("params", "param_names")
_STORED_BY_POSITION = (
    "the checkpoint has this optimizer's state by number, so its parameters are matched by "
    "position. That is right only if it lists them in the order that they were saved in."
)
_FLATTENED = (
    ". Its names are joined by dots, as by DCP's flatten_optimizer_state_dict=True. Rename each "
    'kind of slot, as in {"*state.*.exp_avg": "*state/*/exp_avg"}, and leave out the groups with '
    'select="!*param_groups*"'
)
_REGROUPED = (
    "these groups are not in their saved order. Their options have followed the parameters, but "
    "a scheduler keeps its own values by position. If you load one, keep the groups as they were."
)


def fit_optimizer(fit: Fit, target: OptimizerState, stored: Any, path: Keys, scope: Scope) -> Later:
    return _Optimizer(fit, target, path, scope).fit(stored)


def _items(node: Any) -> dict[Any, Any]:
    return dict(zip(node.keys, node.children, strict=True)) if type(node) is Node else {}


class _Optimizer:
    def __init__(self, fit: Fit, target: OptimizerState, path: Keys, scope: Scope) -> None:
        self._fit, self._target, self._path, self._scope = fit, target, path, scope
        self._report, self._arrays = fit.report, fit.arrays
        self._helds: dict[int, Held] = {}
        cls = type(target.keeper)
        self._is_torchs = cls.__module__.startswith("torch.optim.")
        # LBFGS keeps vectors over all parameters, end to end.
        self._is_flat = issubclass(cls, torch.optim.LBFGS)

    def _open(self, stored: Any, path: Keys) -> Any:
        if type(stored) is ByRank:
            return self._fit.chooser.choose(stored, path, Ask.TEMPLATE)
        return stored

    def fit(self, stored: Any) -> Later:
        fit, target, path = self._fit, self._target, self._path
        ours, theirs = _items(target.child), _items(stored)
        unchanged = Later(lambda: NOTHING if self._scope.fill else target.child.source)
        if not theirs.keys() & {"state", "param_groups"}:
            what = "an optimizer in the target, but what is stored has no state or param_groups"
            is_flattened = any(str(key).startswith(("state.", "param_groups.")) for key in theirs)
            self._report.problem(path, what + _FLATTENED * is_flattened)
            return unchanged
        state = self._open(theirs.pop("state", None), (*path, "state"))
        listed = self._open(theirs.pop("param_groups", None), (*path, "param_groups"))
        groups = {
            key: self._open(group, (*path, "param_groups", key))
            for key, group in _items(listed).items()
        }
        group_of = {
            name: key for key, group in groups.items() for name in self._names_in(group, key)
        }
        slots = _items(state)
        # Without the groups' lists of names, what is absent may just have been left out.
        complete = bool(group_of) and not stored.partial
        stored_names = self._pair(group_of, slots)
        if stored_names is None or not self._is_same_algorithm(groups):
            return unchanged
        order = list(group_of)
        if self._is_flat and slots and set(order) == set(stored_names) and order != stored_names:
            self._report.problem(
                path, "LBFGS's history depends on the order of its parameters, which has changed"
            )
            return unchanged

        old, results = _items(ours.pop("state")), {}
        for name, stored_name, param in zip(target.names, stored_names, target.parts, strict=True):
            at = (*path, "state", stored_name)
            if group_of and stored_name not in group_of and fit.is_selected(at):
                self._report.missing(at)
            if param is None:
                continue
            own = self._open(slots.get(stored_name, NOTHING), at)
            if own is not NOTHING and id(param) not in self._arrays.refused:
                results[name] = self._slots(old.get(name), own, param, at)
            elif name in old and (
                stored_name in slots or not (complete and stored_name in group_of)
            ):
                results[name] = scan.original(old[name])
        paired = set(stored_names)
        for name in {**group_of, **slots}:
            at = (*path, "state", name)
            if name not in paired and name in slots and structure.has_arrays(slots[name]):
                fit.unused(slots[name], at, self._scope.own)
            elif name not in paired and fit.is_selected(at):
                self._report.no_place(at, own=self._scope.own)

        stored_name_of = dict(zip(target.names, stored_names, strict=True))
        own_groups = ours.pop("param_groups").children
        sources = [
            _sources(group, at, groups, group_of, stored_name_of)
            for at, group in enumerate(own_groups)
        ]
        options = [
            self._group(group, at, groups, keys)
            for at, (group, keys) in enumerate(zip(own_groups, sources, strict=True))
        ]
        firsts = [keys[0] for keys in sources if keys]
        ranks: Any = {key: n for n, key in enumerate(groups)}
        scheduled = any("initial_lr" in _items(group) for group in groups.values())
        if scheduled and firsts != sorted(set(firsts), key=ranks.get):
            self._report.note((*path, "param_groups"), _REGROUPED)
        others = [Node("dict", list(d), list(d.values()), source={}) for d in (ours, theirs)]
        others[1].partial = stored.partial
        rest = fit.fit(others[0], others[1], path, self._scope, top=True)
        return Later(
            lambda: {
                "state": {name: finish(result) for name, result in results.items()},
                "param_groups": list(map(finish, options)),
                **finish(rest),
            }
        )

    def _names_in(self, group: Any, key: Any) -> Iterator[Any]:
        at = (*self._path, "param_groups", key, "params")
        for name in _items(self._open(_items(group).get("params"), at)).values():
            if type(name) is Value and type(decoded := self._fit.decode(name.code, None)) in (
                str,
                int,
            ):
                yield decoded

    def _pair(self, group_of: dict[Any, Any], slots: dict[Any, Any]) -> list[Any] | None:
        """The stored name of each of the target's parameters."""
        ours, theirs = self._target.names, list(group_of or slots)
        if not theirs or set(map(type, [*ours, *theirs])) == {str}:
            # `param_names` taken from a DDP wrapper, with no module in the tree to tell by.
            bare = [str(name).removeprefix("module.") for name in ours]
            for names in (ours, bare, ["module." + name for name in bare]):
                if set(names) <= set(theirs) and len(set(names)) == len(set(ours)):
                    return list(names)
            return ours
        # Naming the target's parameters helps only if the checkpoint has names too.
        has_names = set(map(type, theirs)) == {str}
        self._report.note(self._path, scan.BY_POSITION if has_names else _STORED_BY_POSITION)
        if set(ours) == set(theirs) or not group_of:
            return ours
        sizes = [len(group["params"]) for group in self._target.obj.param_groups]
        stored_sizes = list(Counter(group_of.values()).values())
        if list(filter(None, sizes)) == stored_sizes:
            return theirs
        self._report.problem(
            self._path,
            f"groups of {stored_sizes} parameters in the checkpoint, {sizes} in the target, and "
            "no names to match them by. Put the module in the tree, on save and on load",
        )
        return None

    def _is_same_algorithm(self, groups: dict[Any, Any]) -> bool:
        """Options come with upgrades. If each side has some of its own, it is another class."""
        group = next(iter(groups.values()), None)
        if not self._is_torchs or type(group) is not Node or group.partial:
            return True
        ours = self._target.keeper.defaults.keys() & _torch_options()
        theirs = set(group.keys) & _torch_options() - set(self._target.obj.param_groups[0])
        if theirs and (lacking := ours - set(group.keys)):
            self._report.problem(
                self._path,
                f"an optimizer with {', '.join(sorted(theirs))} in the checkpoint, but "
                f"{type(self._target.keeper).__name__}, with {', '.join(sorted(lacking))}, in "
                "the target",
            )
            return False
        return True

    def _group(self, group: Node, position: int, groups: dict[Any, Any], keys: list[Any]) -> Any:
        """A group takes the options of ``keys``, the stored groups that its parameters were in."""
        names = group.source["params"]
        if not keys:
            return group.source
        first, *others = (self._options(groups[key], key) for key in keys)
        at = (*self._path, "param_groups", keys[0])
        for key, other in zip(keys[1:], others, strict=True):
            if differing := self._differing(first, other, at, (*at[:-1], key)):
                self._report.problem(
                    (*at[:-1], position),
                    f"has parameters of the stored groups {keys[0]} and {key}, which differ in "
                    f"{', '.join(differing)}. Group the parameters as they were",
                )
                return group.source
        ours = {key: child for key, child in _items(group).items() if key != "params"}
        target = Node("dict", list(ours), list(ours.values()), source={})
        stored = Node("dict", list(first), list(first.values()), partial=groups[keys[0]].partial)
        # A new optimizer may have a float where the saved one had a tensor, or lack one.
        added = {k: v for k, v in first.items() if k not in ours and structure.has_arrays(v)}
        target.keys, target.children = [*ours, *added], [*ours.values(), *[None] * len(added)]
        options = self._fit.fit(target, stored, at, self._scope, top=True)
        return Later(lambda: finish(options) | {"params": names})

    def _options(self, group: Any, key: Any) -> dict[Any, Any]:
        at = (*self._path, "param_groups", key)
        opened = {k: self._open(v, (*at, k)) for k, v in _items(group).items()}
        return {k: v for k, v in opened.items() if v is not NOTHING and k not in _NOT_OPTIONS}

    def _differing(self, a: dict[Any, Any], b: dict[Any, Any], at_a: Keys, at_b: Keys) -> list[str]:
        differing = []
        for key in {**a, **b}:
            x, y = a.get(key), b.get(key)
            if type(x) is type(y) is int and self._arrays.stored(x) == self._arrays.stored(y):
                held = self._arrays.hold(torch.empty(self._arrays.stored(x).shape), at_a)
                self._arrays.equal.append(Equal(x, y, held, (*at_a, key), (*at_b, key)))
            elif x is None or y is None or _packed(x) != _packed(y):
                differing.append(str(key))
        return differing

    def _slots(self, old: Any, stored: Any, param: Any, path: Keys) -> Any:
        """The checkpoint says which slots there are. Existing ones are reused where they fit."""
        stored = self._open(stored, path)
        if type(stored) in (int, Row):
            return self._slot(old, stored, param, path)
        if type(stored) is not Node or stored.kind not in MAPPINGS | SEQUENCES:
            if type(old) is Node and (old.kind in COMPOSITES or "class" in old.attrs):
                return self._fit.fit(old, stored, path, self._scope)
            if stored is NOTHING:
                return scan.original(old)
            return self._fit.fresh(stored, path, Ask.EXTRA, device=self._device(param))
        existing = _items(old)
        results = {k: scan.original(it) for k, it in existing.items()} if stored.partial else {}
        for key, child in zip(stored.keys, stored.children, strict=True):
            fitter = self._slot if type(child) is int else self._slots
            results[key] = fitter(existing.get(key), child, param, (*path, key))
        return fresh.build(stored, results, path)

    def _slot(self, old: Any, ref: Any, param: Any, path: Keys) -> Any:
        arrays, stored = self._arrays, self._arrays.stored(ref)
        if (held := self._helds.get(id(param))) is None:
            held = self._helds[id(param)] = arrays.hold(param, path)
        dtype = getattr(torch, stored.dtype)
        counter = path[-1] == "step" or stored.numpy is not None
        is_piece = isinstance(param, Piece)
        follows = not counter and (
            stored.shape == held.shape or (not is_piece and broadcasts(stored.shape, held.shape))
        )
        must_follow = is_piece or (self._is_torchs and not self._is_flat)
        if stored.shape and must_follow and not (counter or follows):
            self._report.problem(
                path, f"shape {list(stored.shape)}, for a parameter of shape {list(held.shape)}"
            )
            return scan.original(old)
        # Other optimizers may keep slots in a dtype of their own, such as fp32 master weights.
        was_params = arrays.cast_from.get(id(param)) == stored.dtype
        if follows and self._fit.options.cast and (was_params or self._is_torchs):
            dtype = held.local.dtype if dtype.is_complex <= held.local.is_complex() else dtype
        if isinstance(old, ARRAYS) and self._scope.fill:
            has = arrays.hold(old, path)
            same = (has.shape, has.dtype, has.numpy) == stored
            if same and has.local.dtype == dtype and not has.local.is_meta:
                return arrays.fit(old, ref, path, in_place=True, held=has)
        if not follows:
            return arrays.fresh(ref, templates.CPU if counter else self._device(param))
        return arrays.like(_narrowed(param, held, stored.shape), ref, path, dtype)

    def _device(self, param: Any) -> torch.device:
        return self._arrays.device_for(param.local if isinstance(param, Piece) else param)


def _sources(
    group: Node,
    position: int,
    groups: dict[Any, Any],
    group_of: dict[Any, Any],
    stored_name_of: dict[Any, Any],
) -> list[Any]:
    """The stored groups that a group's parameters were in. Empty groups go by position."""
    names = (stored_name_of[name] for name in group.source["params"])
    keys = list(dict.fromkeys(group_of[name] for name in names if name in group_of))
    if not keys and position in groups and position not in group_of.values():
        return [position]
    return keys


@functools.cache
def _torch_options() -> frozenset[str]:
    classes = (c for c in vars(torch.optim).values() if isinstance(c, type))
    return frozenset(name for c in classes for name in inspect.signature(c).parameters)


def _packed(tree: Any) -> bytes:
    return values.pack(structure.encode(structure.replace(Row, Value, tree)))


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def _narrowed(param: Any, held: Any, shape: Shape) -> Any:
    """A template of ``shape``, sharded as the parameter is along the dims that they share."""
    if shape == held.shape:
        return param
    if held.sharding is None:
        return held.local.new_empty(shape)
    splits = tuple(s for s in held.sharding.splits if shape[s.dim] == held.shape[s.dim])
    sharding = Sharding(held.sharding.mesh, splits)
    window = window_of(shape, sharding, sharding.shard_of(templates.global_rank()))
    local = held.local.new_empty(window.local_shape)
    return dtensors.wrap(local, shape, param.device_mesh, dtensors.placements(sharding))
