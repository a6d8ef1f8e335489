"""What ``init`` refuses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardstate.errors import InvalidError, UnsupportedError
from shardstate.layout.mesh import Mesh
from shardstate.options import whole_number
from shardstate.zero.layers import CONTAINERS
from shardstate.zero.state import members

_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def is_functional(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))


def checked_optimizers(made: Any, params: Mapping[str, nn.Parameter]) -> Any:
    own = set(map(id, params.values()))
    for optimizer in members(made) or [made]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UnsupportedError(
                f"optimizer(model) gave a {type(optimizer).__name__}. Return a torch optimizer, "
                "or a list or dict of them."
            )
        if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
            raise InvalidError(
                "optimizer(model) gave an optimizer of parameters that the model does not have, "
                "as init has replaced them. Read them from the model inside that function."
            )
    return made


def check_model(model: Any, stage: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UnsupportedError(
            f"model is a {type(model).__name__}. Pass an nn.Module; nn.ParameterDict holds tensors."
        )
    for module in model.modules():
        if hasattr(module, "_zero_stage"):
            raise InvalidError("This model belongs to a state already. Build one for each init.")
        if found := _WRAPPERS & {cls.__name__ for cls in type(module).__mro__}:
            raise InvalidError(f"The model is wrapped in {min(found)}. Pass the bare model.")
    if not any(param.requires_grad for param in model.parameters()):
        raise InvalidError("The model has no parameter that requires grad, so none to train.")
    if stage == 3 and (isinstance(model, CONTAINERS) or type(model).forward is nn.Module.forward):
        raise InvalidError(
            f"Stage 3 gathers parameters in the model's forward, and a {type(model).__name__} "
            "has none. Put it in a module that has."
        )


def check_rule(optimizer: Any, scheduler: Any) -> None:
    if isinstance(optimizer, type) or not (callable(optimizer) or is_functional(optimizer)):
        raise UnsupportedError(
            f"optimizer is {optimizer!r:.40}. Pass a function that builds one, such as "
            "lambda model: torch.optim.AdamW(model.parameters()), or a functional optimizer."
        )
    if scheduler is not None and (is_functional(optimizer) or not callable(scheduler)):
        raise UnsupportedError(
            "scheduler must be a function from a torch optimizer to a scheduler. A functional "
            "optimizer takes its schedule itself, as its learning rate."
        )


def check_layout(mesh: Mesh, size: int, stage: Any, hpz: Any, layers: Any) -> None:
    if type(stage) is not int or not 0 <= stage <= 3:
        raise InvalidError(f"stage is {stage!r}. Pass 0, 1, 2 or 3.")
    if len(mesh.shape) > 2 or mesh.size != size:
        raise InvalidError(
            f"Cannot train on {mesh} with {size} ranks. Pass a mesh of one or two axes over all "
            "of them, or a DeviceMesh of one axis over some."
        )
    shards = mesh.ranks.shape[-1]
    if hpz is not None and (stage != 3 or type(hpz) is not int or hpz < 1 or shards % hpz):
        raise InvalidError(
            f"hpz is {hpz!r} at stage {stage}. It needs stage 3, and must divide the {shards} "
            "ranks that parameters are sharded over."
        )
    if layers is not None and (isinstance(layers, type) or not callable(layers)):
        raise UnsupportedError(
            f"layers is {layers!r:.60}. Pass a function, such as lambda m: isinstance(m, Block)."
        )


def check_numbers(dtype: Any, max_grad_norm: Any, loss_scale: Any, bucket_bytes: Any) -> None:
    if dtype not in _DTYPES:
        raise InvalidError(f"dtype is {dtype!r}. Pass torch.float32, bfloat16 or float16, or None.")
    for name, value in ("max_grad_norm", max_grad_norm), ("loss_scale", loss_scale):
        positive = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
        if value is not None and (not positive or (name, value) == ("loss_scale", math.inf)):
            raise InvalidError(f"{name} is {value!r}. Pass a positive number, or None.")
    if bucket_bytes is not None:
        whole_number("bucket_bytes", bucket_bytes, 0)
