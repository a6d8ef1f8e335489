"""``shardstate inspect``. Nothing here may import torch."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardstate.checkpoint.steps import POOL
from shardstate.cli import terminal
from shardstate.cli.folding import fold
from shardstate.cli.terminal import Exit, Outcome
from shardstate.errors import CorruptError, Error, InvalidError, NotFoundError
from shardstate.formats.opener import open_checkpoint
from shardstate.formats.own.manifest import NAME, Leaf, Manifest
from shardstate.formats.own.names import step_of
from shardstate.storage import Folder, StorageOptions, open_folder
from shardstate.text import brief, count, printed, size, table
from shardstate.tree import values
from shardstate.tree.globs import Selector, near_miss
from shardstate.tree.nodes import MAX_DEPTH
from shardstate.tree.paths import KeyPath, Keys, print_key, show

_T = TypeVar("_T")
_P = TypeVar("_P", bound=Keys)


def inspect(
    path: str,
    select: list[str] | None,
    depth: int | None,
    unfold: bool,
    storage_options: StorageOptions,
) -> Outcome:
    folder = open_folder(path, storage_options)
    if folder.size(NAME) is None and any(step_of(n) is not None for n in folder.folders()):
        return _steps(path, _survey(folder))
    try:
        opened = open_checkpoint(path, storage_options)
    except NotFoundError:
        if found := _survey(folder):
            return _steps(path, found)
        raise
    for note in opened.notes:
        terminal.complain("Warning", note)
    manifest = opened.manifest
    leaves = selected(manifest.leaves, select)

    def lines() -> Iterator[str]:
        yield f"{path}: {summary(manifest)}"
        if manifest._metadata is not None:
            yield f"metadata: {brief(_text(manifest._metadata, manifest), 600)}"
        if manifest.metric is not None:
            yield f"metric: {manifest.metric}"
        tree = _Branch.of(leaves, manifest)
        yield from table(tree.rows(depth or math.inf, not unfold), "<<><")

    def data() -> Any:
        described = [_leaf_data(at, leaf, manifest) for at, leaf in leaves.items()]
        return {"path": path, **_manifest_data(manifest), "leaves": described}

    return Outcome(lines, data)


def selected(leaves: dict[_P, _T], select: list[str] | None) -> dict[_P, _T]:
    if select is None:
        return leaves
    selector = Selector(select)
    kept = {path: leaf for path, leaf in leaves.items() if selector(path)}
    refuse_unused("--select", selector.unused, leaves)
    return kept


def refuse_unused(option: str, unused: set[str], paths: Iterable[Keys]) -> None:
    for text in sorted(unused):
        raise InvalidError(f"{option} {text!r} matches nothing{near_miss(text, map(show, paths))}.")


def summary(manifest: Manifest) -> str:
    tensors, ranks = count(len(manifest._catalog), "tensor"), count(manifest.world_size, "rank")
    return f"{manifest.format}, {tensors}, {size(manifest.nbytes)}, saved by {ranks}"


@dataclass(slots=True)
class _Branch:
    """A line of the listing: a leaf, or a subtree."""

    what: str = ""
    nbytes: int = 0
    note: str = ""
    layout: str = ""
    tensors: int = 0
    children: dict[Any, _Branch] = field(default_factory=dict)
    likeness: Hashable = None
    """Equal for branches that may be folded into one. Their layouts may differ."""

    @staticmethod
    def of(leaves: dict[KeyPath, Leaf], manifest: Manifest) -> _Branch:
        root = _Branch()
        for path, leaf in leaves.items():
            parent = root
            for key in path[:-1]:
                parent = parent.children.get(key) or parent.children.setdefault(key, _Branch())
            parent.children[path[-1] if path else ""] = _Branch._of_leaf(leaf, manifest)
        root._add_up({})
        return root

    @staticmethod
    def _of_leaf(leaf: Leaf, manifest: Manifest) -> _Branch:
        note = f"per rank ({leaf.per_rank})" if leaf.per_rank else ""
        if leaf.shape is None:
            return _Branch(brief(_text(leaf._code, manifest)), note=note)
        what, layout = _form_texts(leaf.dtype_name, leaf.shape, leaf._layout)
        if leaf.tied_to:
            return _Branch(what, note=f"tied to {leaf.tied_to}", tensors=1)
        return _Branch(what, leaf.nbytes, note, "" if note else layout, tensors=1)

    def _add_up(self, known: dict[Hashable, int]) -> None:
        children = self.children.values()
        for child in children:
            if child.children:
                child._add_up(known)
            else:
                child.likeness = known.setdefault((child.what, child.note), len(known))
            self.nbytes, self.tensors = self.nbytes + child.nbytes, self.tensors + child.tensors
        plain = not any(child.tensors or child.children or child.note for child in children)
        if children and plain and list(self.children) == list(range(len(children))):
            # A list of plain values, such as a group's parameter names, needs only one line.
            self.what = brief("[" + ", ".join(child.what for child in children) + "]")
            self.children = {}
        inside = tuple((key, child.likeness) for key, child in self.children.items())
        self.likeness = known.setdefault((self.what, self.note, inside), len(known))

    def rows(self, depth: float, folded: bool) -> Iterator[list[str]]:
        return _rows([self], "", depth, folded)


@functools.lru_cache(maxsize=1024)
def _form_texts(dtype: str, shape: tuple[int, ...], layout: Hashable) -> tuple[str, str]:
    return f"{dtype}{list(shape)}", str(layout)


def _rows(parents: list[_Branch], indent: str, depth: float, folded: bool) -> Iterator[list[str]]:
    """The children of ``parents``, which are alike. A line's size covers all that it folds."""
    keys = [(print_key(key), child.likeness, key) for key, child in parents[0].children.items()]
    for name, alike in fold(keys) if folded else ((name, [key]) for name, _, key in keys):
        branches = [parent.children[key] for key in alike for parent in parents]
        first, nbytes = branches[0], size(sum(branch.nbytes for branch in branches))
        if first.children:
            tensors = count(sum(branch.tensors for branch in branches), "tensor")
            yield [f"{indent}{name}/", tensors, nbytes] if first.tensors else [f"{indent}{name}/"]
            if depth > 1:
                yield from _rows(branches, indent + "  ", depth - 1, folded)
        elif first.tensors:
            layouts = brief(" or ".join(dict.fromkeys(branch.layout for branch in branches)))
            yield [indent + name, first.what, nbytes, first.note or layouts]
        else:
            yield [indent + name, ", ".join(filter(None, [first.what, first.note]))]


class _Named(str):
    """Stands for a value of torch's."""

    def __repr__(self) -> str:
        return str(self)


def _decoded(code: Any, manifest: Manifest, depth: int = 0) -> Any:
    """The value, without the import of torch that a dtype, a device or a size would take."""
    if type(code) is list and code and depth < MAX_DEPTH and "'torch." in repr(code):
        tag, *parts = code
        parts = [_decoded(part, manifest, depth + 1) for part in parts]
        if tag == "dict" and all(type(key) in values.SCALARS for key in parts[::2]):
            return dict(zip(parts[::2], parts[1::2], strict=False))
        if tag in ("list", "tuple"):
            return parts if tag == "list" else tuple(parts)
        if tag in ("torch.dtype", "torch.device", "torch.Size"):
            inside = parts if tag == "torch.Size" else ", ".join(map(str, parts))
            return _Named(f"torch.{inside}" if tag == "torch.dtype" else f"{tag}({inside})")
    return manifest._decode(code)


def _text(code: Any, manifest: Manifest) -> str:
    return printed(_decoded(code, manifest))


def as_json(value: Any) -> Any:
    """The value if JSON has its like, and otherwise its printed form."""
    cls = type(value)
    if cls in (list, tuple):
        return list(map(as_json, value))
    if cls is dict and all(type(key) is str for key in value):
        return {key: as_json(item) for key, item in value.items()}
    if value is None or cls in (bool, str) or (cls is int and value.bit_length() <= 1024):
        return value
    return terminal.json_number(value) if cls is float else printed(value)


def _manifest_data(manifest: Manifest) -> dict[str, Any]:
    return {
        "format": manifest.format,
        "world_size": manifest.world_size,
        "tensors": len(manifest._catalog),
        "nbytes": manifest.nbytes,
        "metric": terminal.json_number(manifest.metric),
        "metadata": as_json(_decoded(manifest._metadata, manifest)),
    }


def _leaf_data(path: KeyPath, leaf: Leaf, manifest: Manifest) -> dict[str, Any]:
    data: dict[str, Any] = {"path": str(path), "per_rank": leaf.per_rank}
    if leaf.shape is None:
        return data | {"value": as_json(_decoded(leaf._code, manifest))}
    return data | {
        "shape": leaf.shape,
        "dtype": leaf.dtype_name,
        "nbytes": leaf.nbytes,
        "layout": leaf.layout,
        "tied_to": leaf.tied_to and str(leaf.tied_to),
    }


def _survey(folder: Folder) -> dict[str, Manifest | Error]:
    """The checkpoints one level down. Another system's are sought only in numbered folders."""
    found: dict[str, Manifest | Error] = {}
    for name in sorted(set(folder.folders()) - {POOL}, key=_natural):
        if not re.search("[0-9]", name) and folder.size(f"{name}/{NAME}") is None:
            continue
        try:
            found[name] = open_checkpoint(folder.child(name)).manifest
        except Error as error:
            if step_of(name) is not None or type(error) is not NotFoundError:
                found[name] = error
    return found


def _natural(name: str) -> list[Any]:
    parts = re.split("([0-9]{1,30})", name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _state(found: Manifest | Error) -> str:
    if isinstance(found, Manifest):
        return "complete"
    if isinstance(found, NotFoundError):
        return "unfinished"
    return "damaged" if isinstance(found, CorruptError) else "unreadable"


def _steps(path: str, found: dict[str, Manifest | Error]) -> Outcome:
    complete = [name for name, it in found.items() if isinstance(it, Manifest)]

    def row(name: str, it: Manifest | Error) -> list[str]:
        if not isinstance(it, Manifest):
            return [name, _state(it) + f": {it}" * (not isinstance(it, NotFoundError))]
        facts = it.format, f"{len(it._catalog):,}", size(it.nbytes), f"{it.world_size:,}"
        return [name, *facts, "" if it.metric is None else f"{it.metric:.6g}"]

    def lines() -> Iterator[str]:
        yield f"{path}: {count(len(complete), 'checkpoint')}"
        has_metrics = any(getattr(it, "metric", None) is not None for it in found.values())
        head = ["name", "format", "tensors", "size", "ranks", "metric" * has_metrics]
        yield from table([head, *(row(*item) for item in found.items())], "<<>>>>")

    def data() -> Any:
        steps = [
            {"name": name, "step": step_of(name), "state": _state(it)}
            | (_manifest_data(it) if isinstance(it, Manifest) else {"error": str(it)})
            for name, it in found.items()
        ]
        return {"path": path, "steps": steps}

    return Outcome(
        lines, data, Exit.DAMAGED if "damaged" in map(_state, found.values()) else Exit.OK
    )
