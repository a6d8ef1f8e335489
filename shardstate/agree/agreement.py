"""What each rank has to save, joined into one tree with its replicas compared. No file is used."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shardstate import engine
from shardstate.adapters import scan, transforms
from shardstate.adapters.storable import encode_value
from shardstate.agree.describe import CapturedLeaf, Description, Role
from shardstate.agree.diverged import keep_for_each_rank
from shardstate.agree.keyed import differing_keys
from shardstate.agree.local_arrays import LocalArrays
from shardstate.agree.replicas import find_differing
from shardstate.agree.union import Union
from shardstate.collector import gc_paused
from shardstate.errors import InvalidError, MismatchError
from shardstate.options import one_of
from shardstate.plan.catalog import Catalog
from shardstate.plan.transfers import Views
from shardstate.ranks import Team
from shardstate.trees import structure
from shardstate.trees.globs import Select, Selector, near_miss
from shardstate.trees.nodes import Node
from shardstate.trees.paths import listing, show
from shardstate.trees.structure import Stored
from shardstate.trees.values import pack, unpack

Replicas: TypeAlias = Literal["keep", "error", "trust"]


class Capture:
    """What one rank has to save, taken from the caller's tree with no message to other ranks.

    After `detach`, only ``local`` and ``sources`` share the tree's memory.
    """

    @gc_paused()
    def __init__(
        self,
        tree: Any,
        select: Select | None,
        replicas: Replicas,
        metadata: Any,
        *,
        sources: bool = False,
    ) -> None:
        one_of("replicas", replicas, "keep", "error", "trust")
        self.replicas = replicas
        self.metadata = encode_value(metadata, ("metadata",))
        scanned, selector = (
            transforms.plain_scan(tree),
            None if select is None else Selector(select),
        )
        self.sources: list[CapturedLeaf] = []
        """Empty, unless asked for."""
        described = Description(scanned, selector, sources=self.sources if sources else None)
        self._described: Description | None = described
        # Packing takes time, but until then the description keeps all of the tree alive.
        self._packs_early = not sources or described.shares_values
        self.local = described.local
        """By their numbers in the description, negative ones included."""
        nothing = type(described.tree) is Node and not described.tree.keys
        self.selected_nothing = nothing and selector is not None
        self.unused_globs = sorted(selector.unused) if selector else []
        self.paths = [at for at, _ in scan.leaves(scanned.root)] if self.unused_globs else []
        """For a hint about a glob that matches nothing."""
        unnamed = [at for at in scanned.unnamed() if selector is None or selector(at)]
        self.notes = [f"{show(at)}: {scan.BY_POSITION}" for at in unnamed]
        """Warnings for the caller."""

    def detach(self) -> None:
        """Call this before the caller may edit the tree."""
        if self._packs_early:
            self.parts()

    def parts(self) -> tuple[bytes, ...]:
        """The description, as the ranks compare it."""
        if self._described:
            self._parts, self._described = self._described.pack(), None
        return self._parts


class Agreed(NamedTuple):
    """What the ranks have agreed to save."""

    structure: Stored
    held: Catalog
    """Every array, with all the ranks that hold each of its pieces."""
    views: Views
    """What this rank holds of them, in ``buffers``."""
    buffers: engine.Buffers


def agree(team: Team, capture: Capture) -> Agreed:
    """Adds to the capture's notes."""
    team.progress.advance()
    options = pack([capture.replicas, capture.unused_globs, capture.selected_nothing])
    *parts, all_options = team.share(*capture.parts(), options)
    _check_options([unpack(packed) for packed, _ in all_options], capture)
    with gc_paused():
        union = Union(*parts, me=team.rank)
    team.progress.advance()
    views, buffers = check_replicas(team, union, capture.local, capture.replicas)
    if diverged := [show(at) for at, reason in union.diverged.items() if reason == "diverged"]:
        capture.notes.append(
            f"{listing(diverged)}: the ranks differ here, so each rank's value was saved. If that "
            "is meant, wrap it in PerRank; if these are shards of one tensor, in Piece."
        )
    return Agreed(union.tree, union.catalog, views, buffers)


def _check_options(distinct: list[list[Any]], capture: Capture) -> None:
    replicas, unused_globs, selected_nothing = zip(*distinct, strict=True)
    if len(set(replicas)) > 1:
        choices = " and ".join(map(repr, sorted(set(replicas))))
        raise InvalidError(f"replicas is {choices}. Pass the same on all ranks.")
    for text in sorted(set.intersection(*map(set, unused_globs))):
        hint = near_miss(text, map(show, capture.paths))
        raise InvalidError(f"select: {text!r} matches no leaf{hint}. Nothing was saved.")
    if all(selected_nothing):
        raise InvalidError("select leaves no leaf on any rank. Nothing was saved.")


def check_replicas(
    team: Team,
    union: Union,
    local: LocalArrays,
    replicas: Replicas,
    verb: str = "saved",
    unequal: dict[int, tuple[int, int]] | None = None,
) -> tuple[Views, engine.Buffers]:
    """Compare the replicas, and have the union keep each rank's where they may differ.

    If there is an ``unequal``, an array whose replicas must agree but do not is put there, with two
    ranks that show it, and is no error.
    """
    views, buffers = local.views(union.mine, union.rows, union.unsharded)
    held, roles = union.catalog, np.frombuffer(bytes(union.roles), np.uint8).astype(np.int64)
    replicated = np.array([form.layout.owners.replicas > 1 for form in held.forms], bool)
    checked = np.flatnonzero(
        replicated[held.form_of] & (np.isin(roles, (Role.RNG, Role.LOCAL)) | (replicas != "trust"))
    )
    differing = find_differing(team, held, roles, checked, views, buffers) if len(checked) else {}
    refused = {a: ranks for a, ranks in differing.items() if roles[a] == Role.MUST_AGREE}
    if unequal is not None:
        unequal.update((array, differing.pop(array)) for array in refused)
    elif refused:
        found = [
            "{} (ranks {} and {})".format(show(at), *refused[leaf])
            for at, leaf in structure.leaves(union.tree)
            if type(leaf) is int and leaf in refused
        ]
        raise differing_keys(
            listing(found), "keyed" if union.keyed >= set(refused) else "shard", verb
        )
    if differing:
        keep_for_each_rank(union, differing)
        views, _ = local.views(union.mine, union.rows, union.unsharded)
    if union.diverged and replicas == "error":
        raise MismatchError(
            f"{listing(map(show, union.diverged))}: the ranks differ here, so with "
            "replicas='error' nothing was saved. If that is meant, wrap it in PerRank."
        )
    return views, buffers
