"""Checking the options, and making the state."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree as pytree

from shardstate.errors import InvalidError, UnsupportedError
from shardstate.layout.mesh import Mesh, as_mesh
from shardstate.live.team import join
from shardstate.options import whole_number
from shardstate.zero.copies import Copies
from shardstate.zero.layers import CONTAINERS, Layers, find_layers
from shardstate.zero.masters import install, lay_out
from shardstate.zero.pending import Pending
from shardstate.zero.state import State, Static, members
from shardstate.zero.updates import new_scaler

_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def init(
    model: nn.Module,
    optimizer: Any,
    mesh: Any = None,
    *,
    stage: int = 2,
    dtype: torch.dtype | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    max_grad_norm: float | None = None,
    loss_scale: float | None = None,
    offload: bool = False,
    hpz: int | None = None,
    layers: Callable[[nn.Module], bool] | None = None,
    bucket_bytes: int | None = None,
) -> State:
    """Take ``model`` over, and return the state that :func:`step` trains. Every rank calls this.

    The state is a dict of ``model``, ``optim``, ``grads`` and ``step``, and of ``sched`` and
    ``scaler`` if they are used. The model's parameters become the master weights.

    Args:
        model: The same on every rank, or built already sharded by ``shardstate.init``.
        optimizer: A function from the model to a torch optimizer, or to a list or dict of them.
            Or a functional optimizer with ``init`` and ``update``, such as ``torchopt.adamw()``.
        mesh: By default all ranks. Of two axes, the first holds replicas and the second shards.
        stage: What is sharded. 0: nothing. 1: optimizer state and master weights. 2: gradients
            too. 3: parameters too. Without a process group there is nothing to shard over.
        dtype: What the model computes in, from fp32 master weights. By default its own dtypes.
        scheduler: A function from ``state["optim"]`` to a scheduler, or to a list or dict of them.
        max_grad_norm: Clip the gradients to this global norm.
        loss_scale: Where dynamic loss scaling starts. By default 65536 for fp16, and else none.
        offload: Keep the master weights and optimizer state on the CPU, and update them there.
        hpz: At stage 3, keep layers sharded within groups of this many ranks between forward and
            backward, so that backward gathers only within a group.
        layers: At stage 3, which modules are gathered as units. By default the items of the
            outermost ``ModuleList``, ``ModuleDict`` and ``Sequential`` containers.
        bucket_bytes: At stages 0 to 2, about how much one collective carries. By default 2 MiB
            on the CPU, where packing costs more than sending, and else 32 MiB.
    """
    group = mesh.get_group() if getattr(mesh, "ndim", 0) == 1 else None
    with join(group, None, "zero.init") as team:
        mesh = as_mesh(Mesh({"data": team.size}) if mesh is None else mesh)
        _check_model(model, stage)
        _check_rule(optimizer, scheduler)
        _check_layout(mesh, team.size, stage, hpz, layers)
        _check_numbers(dtype, max_grad_norm, loss_scale, bucket_bytes)
        team.require_same(
            stage=stage,
            dtype=dtype,
            max_grad_norm=max_grad_norm,
            loss_scale=loss_scale,
            hpz=hpz,
            bucket_bytes=bucket_bytes,
            frozen=sorted(name for name, p in model.named_parameters() if not p.requires_grad),
        )
    stage = stage if dist.is_initialized() else 0
    ranks, masters = lay_out(model, mesh, group, stage, dtype, offload)
    pairs = install(model, masters, ranks, stage, dtype, offload)
    units = None
    if stage == 3:
        found = find_layers(model, layers)
        units = Layers(model, found, masters, ranks, dtype=dtype, offload=offload, hpz=hpz)
    if bucket_bytes is None:
        bucket_bytes = 2 << 20 if ranks.device.type == "cpu" else 32 << 20
    copies = Copies(model, pairs, ranks, bucket_bytes)
    if dtype is not None:
        model.register_forward_pre_hook(functools.partial(_cast_inputs, dtype), with_kwargs=True)
    model._zero_stage = stage  # type: ignore[assignment]

    params = dict(model.named_parameters())
    trained = {name: param for name, param in params.items() if param.requires_grad}
    transform = optimizer if _is_functional(optimizer) else None
    entries: dict[str, Any] = {"model": model}
    if transform is None:
        entries["optim"] = _checked_optimizers(optimizer(model), params)
    if scheduler is not None:
        entries["sched"] = scheduler(entries["optim"])
    entries["grads"] = Pending(params.values())
    static = Static(
        entries, params, trained, ranks, group, copies, units, stage, transform, max_grad_norm
    )
    state = State._of(static, entries, static.generation)
    if transform is not None:
        state["optim"] = transform.init({name: param.detach() for name, param in trained.items()})
    if loss_scale is not None or dtype is torch.float16:
        state["scaler"] = new_scaler(loss_scale or 2.0**16)
    state["step"] = 0
    return state


def _cast_inputs(dtype: torch.dtype, _: nn.Module, *inputs: Any) -> Any:
    def is_other(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.dtype != dtype

    if not pytree.tree_any(is_other, inputs):
        return None
    return pytree.tree_map(lambda leaf: leaf.to(dtype) if is_other(leaf) else leaf, inputs)


def _is_functional(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))


def _checked_optimizers(made: Any, params: Mapping[str, nn.Parameter]) -> Any:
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


def _check_model(model: Any, stage: Any) -> None:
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


def _check_rule(optimizer: Any, scheduler: Any) -> None:
    if isinstance(optimizer, type) or not (callable(optimizer) or _is_functional(optimizer)):
        raise UnsupportedError(
            f"optimizer is {optimizer!r:.40}. Pass a function that builds one, such as "
            "lambda model: torch.optim.AdamW(model.parameters()), or a functional optimizer."
        )
    if scheduler is not None and (_is_functional(optimizer) or not callable(scheduler)):
        raise UnsupportedError(
            "scheduler must be a function from a torch optimizer to a scheduler. A functional "
            "optimizer takes its schedule itself, as its learning rate."
        )


def _check_layout(mesh: Mesh, size: int, stage: Any, hpz: Any, layers: Any) -> None:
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


def _check_numbers(dtype: Any, max_grad_norm: Any, loss_scale: Any, bucket_bytes: Any) -> None:
    if dtype not in _DTYPES:
        raise InvalidError(f"dtype is {dtype!r}. Pass torch.float32, bfloat16 or float16, or None.")
    for name, value in ("max_grad_norm", max_grad_norm), ("loss_scale", loss_scale):
        positive = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
        if value is not None and (not positive or (name, value) == ("loss_scale", math.inf)):
            raise InvalidError(f"{name} is {value!r}. Pass a positive number, or None.")
    if bucket_bytes is not None:
        whole_number("bucket_bytes", bucket_bytes, 0)
