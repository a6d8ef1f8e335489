"""Functional sharded state for PyTorch: save any pytree on N ranks, and resume it on M."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from shardstate import zero as zero
    from shardstate.checkpoint.checkpointer import Checkpointer as Checkpointer
    from shardstate.checkpoint.examine import inspect as inspect
    from shardstate.checkpoint.examine import verify as verify
    from shardstate.checkpoint.export.export import export as export
    from shardstate.checkpoint.future import Saved as Saved
    from shardstate.checkpoint.future import SaveFuture as SaveFuture
    from shardstate.checkpoint.load import load as load
    from shardstate.checkpoint.load import load_into as load_into
    from shardstate.checkpoint.plans import plan_load as plan_load
    from shardstate.checkpoint.plans import plan_save as plan_save
    from shardstate.checkpoint.save import save as save
    from shardstate.checkpoint.save import save_async as save_async
    from shardstate.engine import backends as backends
    from shardstate.errors import CorruptError as CorruptError
    from shardstate.errors import Error as Error
    from shardstate.errors import MismatchError as MismatchError
    from shardstate.errors import RankError as RankError
    from shardstate.layout.abstract import Abstract as Abstract
    from shardstate.layout.mesh import Mesh as Mesh
    from shardstate.layout.mesh import P as P
    from shardstate.layout.piece import Piece as Piece
    from shardstate.layout.rules import fsdp as fsdp
    from shardstate.live.init.build import init as init
    from shardstate.live.memory import memory as memory
    from shardstate.live.move.gather import gather as gather
    from shardstate.live.move.gathered import gathered as gathered
    from shardstate.live.move.shard import shard as shard
    from shardstate.live.objects.rng import RNGState as RNGState
    from shardstate.live.picture import visualize as visualize
    from shardstate.live.specs import abstract as abstract
    from shardstate.live.specs import match as match
    from shardstate.live.split import merge as merge
    from shardstate.live.split import split as split
    from shardstate.live.team import LOCAL as LOCAL
    from shardstate.tree.flat import flatten as flatten
    from shardstate.tree.flat import unflatten as unflatten
    from shardstate.tree.paths import KeyPath as KeyPath
    from shardstate.tree.per_rank import PerRank as PerRank
    from shardstate.tree.registry import register as register

# Each name is imported at first use, so that listing a checkpoint does not wait for torch.
_HOMES = {
    "inspect": "checkpoint.examine",
    "verify": "checkpoint.examine",
    "load": "checkpoint.load",
    "load_into": "checkpoint.load",
    "plan_load": "checkpoint.plans",
    "plan_save": "checkpoint.plans",
    "save": "checkpoint.save",
    "export": "checkpoint.export.export",
    "save_async": "checkpoint.save",
    "SaveFuture": "checkpoint.future",
    "Saved": "checkpoint.future",
    "Checkpointer": "checkpoint.checkpointer",
    "backends": "engine",
    "CorruptError": "errors",
    "Error": "errors",
    "MismatchError": "errors",
    "RankError": "errors",
    "Abstract": "layout.abstract",
    "Mesh": "layout.mesh",
    "P": "layout.mesh",
    "Piece": "layout.piece",
    "RNGState": "live.objects.rng",
    "abstract": "live.specs",
    "match": "live.specs",
    "merge": "live.split",
    "split": "live.split",
    "LOCAL": "live.team",
    "fsdp": "layout.rules",
    "shard": "live.move.shard",
    "gather": "live.move.gather",
    "gathered": "live.move.gathered",
    "init": "live.init.build",
    "memory": "live.memory",
    "visualize": "live.picture",
    "flatten": "tree.flat",
    "unflatten": "tree.flat",
    "KeyPath": "tree.paths",
    "PerRank": "tree.per_rank",
    "register": "tree.registry",
}

if not _typing.TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "zero"])

    def __getattr__(name):
        if name == "zero":
            return _importlib.import_module("shardstate.zero")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardstate' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"shardstate.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
