"""Fitting a stored subtree to an object's state, and handing that state back to the object."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from shardstate.errors import Error
from shardstate.live import scan
from shardstate.live.fit import fresh
from shardstate.live.fit.base import NOTHING, Scope, then
from shardstate.live.fit.handover import hand_over
from shardstate.live.fit.omitted import with_tied_names
from shardstate.live.fit.optimizers import fit_optimizer
from shardstate.live.held import ARRAYS
from shardstate.live.objects import rng
from shardstate.live.objects.base import Stateful
from shardstate.live.objects.modules import ModuleState
from shardstate.live.objects.optimizers import OptimizerState
from shardstate.tree.nodes import COMPOSITES, Node
from shardstate.tree.paths import Keys, show
from shardstate.tree.per_rank import PerRank

if TYPE_CHECKING:
    from shardstate.live.fit.trees import Fit


def fit_object(fit: Fit, target: Stateful, stored: Any, path: Keys, scope: Scope) -> Any:
    """The object, once it is restored. If nothing is filled in place, its new state instead."""
    obj, restore = target.obj, target.restore
    if scope.fill:
        fit.claim(obj, stored, path)
    inner = scope._replace(edit=False, lenient=True)
    if not _is_same_algorithm(fit, target, stored, path):
        return obj if scope.fill else target.child.source
    if isinstance(obj, PerRank):
        state = fit.fit(target.child, stored, path, scope)
        if not scope.edit:
            return then(state, PerRank)
    elif isinstance(target, OptimizerState):
        # What is loaded into the parameters bears on their slots, so those come first.
        state = fit.defer(lambda: fit_optimizer(fit, target, stored, path, inner))
    elif isinstance(target, ModuleState):
        state = _fit_module(fit, target, stored, path, inner._replace(lenient=False))
    elif isinstance(obj, rng.RNGState):
        state = fit.fit(rng.template(target.child, stored), stored, path, inner, top=True)
        borrowed = {p[-1]: fit.rank for p in fit.chooser.borrowed if p[:-1] == path}
        restore = functools.partial(rng.set_states, reseed_as=borrowed)
    elif isinstance(obj, LRScheduler) and not _same_counts(fit, target.child, stored, path):
        state = NOTHING if scope.fill else target.child.source
    else:
        state = fit.fit(target.child, stored, path, inner, top=True)
        if target.label:
            own = {id(leaf) for _, leaf in scan.leaves(target) if isinstance(leaf, ARRAYS)}
            restore = functools.partial(hand_over, own=own, restore=restore, path=path)
    if not scope.fill:
        return state

    def put_back(state: Any) -> Any:
        try:
            if state is not NOTHING:
                restore(state)
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"{show(path)}: this {type(obj).__name__} did not take its stored state "
                f"({error!r}). Build it as the saved one was built, or leave it out with select=."
            ) from error
        return obj

    return then(state, put_back)


def _is_same_algorithm(fit: Fit, target: Stateful, stored: Any, path: Keys) -> bool:
    """Torch's optimizers and schedulers take each other's state, and go wrong only later."""
    labels = target.label, stored.attrs.get("object") if type(stored) is Node else None
    if not all(label and label.startswith("torch.optim.") for label in labels):
        return True
    ours, theirs = (str(label).rpartition(".")[2] for label in labels)
    # AdamW is Adam with an option, which its groups record.
    if ours == theirs or {ours, theirs} == {"Adam", "AdamW"}:
        return True
    fit.report.problem(path, f"the state of {theirs} in the checkpoint, but {ours} in the target")
    return False


def _same_counts(fit: Fit, ours: Any, theirs: Any, path: Keys) -> bool:
    """A scheduler would take lists of any length, and fail only at its next step."""
    if type(ours) is type(theirs) is Node:
        for key, what in ("_last_lr", "parameter groups"), ("_schedulers", "schedulers"):
            a, b = theirs.get(key), ours.get(key)
            if type(a) is type(b) is Node and not a.partial and len(a.keys) != len(b.keys):
                counts = f"{len(a.keys)} {what} in the checkpoint, {len(b.keys)} in the target"
                fit.report.problem(path, f"a scheduler of {counts}")
                return False
    return True


def _fit_module(fit: Fit, target: ModuleState, stored: Any, path: Keys, scope: Scope) -> Any:
    state = target.child
    if type(stored) is not Node or stored.kind in COMPOSITES:
        fit.report.problem(path, f"{fit.what(stored)} in the checkpoint, a module here")
        return NOTHING if scope.fill else state.source
    stored = with_tied_names(fit, state, stored, path)
    ours, results = dict(zip(state.keys, state.children, strict=True)), dict(state.source)
    for key, child in zip(stored.keys, stored.children, strict=True):
        if key in ours:
            own, at = ours.pop(key), (*path, key)
            if type(child) is int and type(own) is torch.nn.Parameter:
                results[key] = fit.arrays.fit(own, child, at, scope.fill)
                continue
            extra = str(key).rpartition(".")[2] == "_extra_state"
            if fit.is_outgrown(own, child, any_size=extra) and (extra or target.loads_itself(key)):
                results[key] = fit.regrow(own, child)
                continue
            lenient = extra or (scan.is_plain_data(own) and target.loads_itself(key))
            inner = scope._replace(lenient=True) if lenient else scope
            results[key] = fit.fit(own, child, at, inner, top=True)
        else:
            fit.unused(child, (*path, key), scope.own, values=True)
    for key, child in ours.items():
        fit.absent(child, (*path, key))
    for name in target.meta_buffers() if scope.fill else ():
        fit.report.note(
            (*path, name),
            "still on the meta device, since non-persistent buffers are in no checkpoint. "
            "Build them again as the module's __init__ does.",
        )
    if "metadata" in stored.attrs:
        state.attrs["metadata"] = stored.attrs["metadata"]
    return fresh.build(state, results, path)
