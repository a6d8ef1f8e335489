"""From a folder or a name on the hub into a live model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from shardstate import signals
from shardstate.adapters.dtensors import is_dtensor
from shardstate.adapters.shards import PLAIN
from shardstate.adapters.templates import CPU, as_device, swap_in
from shardstate.checkpoint.load import load_into
from shardstate.errors import MismatchError, UnsupportedError
from shardstate.integrations.hooks import require_hooks
from shardstate.integrations.transformers.convert import (
    Converted,
    convert,
    kept_in_float32,
    main_dtype,
)
from shardstate.integrations.transformers.hub import ModelLocation, Pretrained, open_pretrained
from shardstate.integrations.transformers.initialize import initial_values
from shardstate.integrations.transformers.skeleton import LiveModel
from shardstate.integrations.transformers.support import TESTED
from shardstate.integrations.transformers.ties import TiedWeights, class_ties
from shardstate.ranks import Group, Team, join
from shardstate.storage import PathLike, StorageOptions
from shardstate.trees.paths import listing

_M = TypeVar("_M", bound=nn.Module)

_QUANTIZED = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def load_pretrained(
    model: _M,
    name_or_path: PathLike,
    *,
    strict: bool = True,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    cache_dir: PathLike | None = None,
    storage_options: StorageOptions = None,
    group: Group = None,
    timeout: float | timedelta | None = None,
) -> _M:
    """Give a model of transformers the values that ``from_pretrained`` would, and return it.

    The model may be plain, on the meta device, wrapped or sharded. Every rank of ``group`` calls
    this, and reads only what it holds. Non-persistent buffers are computed again, and a head that
    the checkpoint lacks is initialised, alike on all ranks and with a warning. Tied weights that
    are stored with different values are untied, unless the model is already sharded or under DDP.

    Args:
        name_or_path: A folder, a URL such as ``s3://bucket/model``, or a name on the hub.
        strict: If False, any other tensor that is missing, or is stored in another shape, is
            initialised with a warning too.
        device: Where meta tensors get memory. By default, where the model's mesh or its other
            tensors are, or else the CPU.
        revision: As in ``from_pretrained``, like ``subfolder``, ``variant`` and ``cache_dir``.
        storage_options: As in :func:`shardstate.load`, like ``group`` and ``timeout``.
    """
    at = ModelLocation(name_or_path, revision, subfolder, variant, cache_dir, storage_options)
    with signals.held():
        with join(group, timeout, "load_pretrained") as team, torch.no_grad(), CPU:
            require_hooks("transformers", TESTED, {PreTrainedConfig: {"extra_files": ()}})
            live = LiveModel(model, team)
            device = as_device(device) or _device_of(live)
            stored = open_pretrained(at, type(live.inner.config).extra_files, team)
            generation_config = _generation_config(live.inner, stored)
            plan = _PretrainedLoad(live, stored, os.fsdecode(name_or_path), strict, team)
        plan.ties.compare(group, timeout)
        plan.prepare(device)
        load_into(plan.state, model, device=device, group=group, timeout=timeout)
        # With these, both our save_pretrained and the model's own write the names that were read.
        live.inner._weight_conversions = live.skeleton._weight_conversions
        if generation_config is not None:
            live.inner.generation_config = generation_config
    for note in (*plan.notes, *live.overrides("from_pretrained")):
        warnings.warn(note, stacklevel=2)
    return model


class _PretrainedLoad:
    """A value for each of this rank's tensors. Making one is collective, and changes no model."""

    def __init__(
        self, live: LiveModel, stored: Pretrained, where: str, strict: bool, team: Team
    ) -> None:
        self._live, self._where = live, where
        self.notes: list[str] = []
        self._widened = self._widen()
        found = convert(live.skeleton, stored.weights, where)
        team.progress.advance()
        live.require_held(self._untied(found.weights))
        self.ties = TiedWeights(live, found.weights, where)
        first, copies = self.ties.first, self._copies(found)
        by_first = {name: found.weights[source] for name, source in self.ties.sources.items()}
        by_first |= {first[n]: found.weights[it].to(live.held[n].dtype) for n, it in copies.items()}
        if copies:
            self.notes.append(
                f"{listing(copies)}: not in {where!r}, so copied from "
                f"{listing(dict.fromkeys(copies.values()))}. They are not tied, since the config "
                "has tie_word_embeddings=False."
            )
        absent = [name for name in live.held if first[name] not in by_first]
        missing = [name for name in absent if name in found.missing or name in found.misshapen]
        self._refuse_other_kinds(found, stored)
        if strict:
            self._refuse_misfits(found, missing)

        fresh = list(dict.fromkeys(first[name] for name in absent))
        seed = int(team.decide(b"", lambda _: _draw_seed() if fresh else b"0"))
        known = dict(live.skeleton.named_buffers(remove_duplicate=False))
        unsaved = [name for name in known if name in live.unsaved]
        initial = initial_values(live.skeleton, [*fresh, *unsaved], seed)
        by_first |= {name: initial[name] for name in fresh if name in initial}
        self._buffers = {name: initial[name] for name in unsaved if name in initial}
        self.state = {
            name: found.weights.get(name, by_first.get(first[name], own))
            for name, own in live.tensors.items()
        }
        unknown = {n: it for n, it in live.tensors.items() if first[n] not in by_first}
        self._keep(unknown | {n: it for n, it in live.unsaved.items() if n not in initial})
        if new := [name for name in missing if first[name] in initial]:
            shape = ", or not in this shape" if found.misshapen else ""
            self.notes.append(
                f"{listing(new)}: not in {where!r}{shape}, so newly initialised. Train the model "
                "before using it."
            )
        if left := [*found.unused, *(n for n in self._untied(found.weights) if n not in live.held)]:
            self.notes.append(f"{listing(left)}: in {where!r}, but not used by this model.")

    def prepare(self, device: torch.device) -> None:
        """Do what `load_into` will not: change dtypes, untie, and fill non-persistent buffers."""
        untied = self.ties.to_untie()
        for tensor in self._widened:
            tensor.data = tensor.data.float()
        for name in untied:
            self.ties.untie(name)
        if untied:
            self.notes.append(self.ties.note(untied))
        with torch.no_grad():
            for name, value in self._buffers.items():
                if (buffer := self._live.unsaved[name]).is_meta:
                    swap_in(buffer, value.to(device, buffer.dtype), (name,))
                else:
                    buffer.copy_(value)

    def _widen(self) -> list[torch.Tensor]:
        """The tensors that are to become float32. In the skeleton, they do so now."""
        live, empty = self._live, self._live.skeleton.state_dict(keep_vars=True)
        kept = kept_in_float32(live.skeleton, live.tensors, main_dtype(live.skeleton))
        widened, rounded = [], []
        for name, tensor in live.tensors.items():
            if name not in kept or tensor.dtype not in (torch.float16, torch.bfloat16):
                continue
            if type(tensor) in PLAIN and not live.has_fixed_dtypes:
                empty[name].data = empty[name].data.float()
                widened.append(tensor)
            else:
                rounded.append(name)
        if rounded:
            self.notes.append(
                f"{listing(rounded)}: rounded to this model's 16 bits, though from_pretrained "
                "keeps these in float32. To keep them so, convert them before sharding."
            )
        return widened

    def _untied(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._live.skeleton.all_tied_weights_keys]

    def _copies(self, found: Converted) -> dict[str, str]:
        """T5's stacks have no stored embeddings, even if its config has undone all ties."""
        live, ties = self._live, self.ties
        absent = [name for name in live.held if ties.first[name] not in ties.sources]
        holes = _holes(live.skeleton, [n for n in absent if n in found.missing], found.weights)
        return {
            name: source
            for name, source in class_ties(live.skeleton, set(holes) - set(found.misshapen)).items()
            if source in found.weights and found.weights[source].shape == live.held[name].shape
        }

    def _refuse_other_kinds(self, found: Converted, stored: Pretrained) -> None:
        live, where, unused = self._live, repr(self._where), _hint(found)
        if not found.weights and not found.misshapen:
            raise MismatchError(
                f"{where} has none of the weights of a {type(live.skeleton).__name__}.{unused} "
                "Build the model from that checkpoint's config."
            )
        narrow = [name for name, it in stored.weights.items() if it.dtype in _QUANTIZED]
        if narrow and found.unused and not any(it.dtype in _QUANTIZED for it in live.held.values()):
            raise UnsupportedError(
                f"{listing(narrow, 3)}: stored in 8 bits, so {where} may be quantized.{unused} "
                "Dequantize it with shardstate.lazy and load_into."
            )

    def _refuse_misfits(self, found: Converted, missing: list[str]) -> None:
        live, where, unused = self._live, repr(self._where), _hint(found)
        if misshapen := {n: shape for n, shape in found.misshapen.items() if n in live.held}:
            shapes = (
                f"{name} is {list(shape)} there and {list(live.held[name].shape)} here"
                for name, shape in misshapen.items()
            )
            raise MismatchError(
                f"{where} does not fit the model: {listing(shapes, 3)}. Build the model from that "
                "checkpoint's config, or pass strict=False to initialise these anew."
            )
        if holes := _holes(live.skeleton, missing, found.weights):
            raise MismatchError(
                f"{listing(holes)}: not in {where}, and not part of a new head.{unused} Build the "
                "model from that checkpoint's config, or pass strict=False to initialise these."
            )

    def _keep(self, tensors: dict[str, torch.Tensor]) -> None:
        """These are neither stored nor initialised."""
        cause = f"not in {self._where!r}, and the model's _init_weights gives them no values"
        if on_meta := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise MismatchError(
                f"{listing(on_meta)}: on the meta device, but {cause}. Give them data first, or "
                "build the model on a real device."
            )
        if tensors:
            self.notes.append(f"{listing(tensors)}: {cause}. They keep the values that they had.")


def _hint(found: Converted) -> str:
    return f" It has {listing(found.unused, 3)}, which the model lacks." if found.unused else ""


def _holes(skeleton: Any, missing: list[str], loaded: Iterable[str]) -> list[str]:
    """The missing names that are neither in a head nor in a whole part such as a pooler."""
    base = skeleton.base_model
    prefix = "" if base is skeleton else f"{skeleton.base_model_prefix}."

    def part_of(name: str) -> str | None:
        return name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else None

    needed = set(map(part_of, loaded))
    for name, child in base.named_children():
        if any(isinstance(it, nn.ModuleList | nn.Embedding) for it in child.modules()):
            needed.add(name)
    return [name for name in missing if part_of(name) in needed - {None}]


def _draw_seed() -> bytes:
    return str(int(torch.randint(1 << 62, (), device=CPU))).encode()


def _device_of(live: LiveModel) -> torch.device:
    tensors: list[Any] = list(live.tensors.values())
    meshes = (torch.device(it.device_mesh.device_type) for it in tensors if is_dtensor(it))
    return next((it.device for it in tensors if not it.is_meta), next(meshes, CPU))


def _generation_config(model: Any, stored: Pretrained) -> Any:
    if not model.can_generate():
        return None
    cls = type(model.generation_config)
    if stored.generation_config is not None:
        return cls.from_dict(stored.generation_config)
    # Older checkpoints have these settings in config.json.
    return None if stored.config is None else cls.from_model_config(dict(stored.config))
