"""Tied names that a safetensors file leaves out, and records in its metadata."""

from __future__ import annotations

from typing import Any

from shardstate.formats.own.manifest import Manifest


def with_recorded_ties(manifest: Manifest) -> tuple[Any, dict[str, str]]:
    """The tree, with each name that safetensors metadata ties to another; and the other entries."""
    tree = manifest._tree
    if (
        not manifest.format.startswith("safetensors")
        or type(noted := manifest.metadata) is not dict
    ):
        return tree, {}
    items = dict(zip(tree.keys, tree.children, strict=True))
    texts = {name: text for name, text in noted.items() if type(text) is str and name != "format"}
    tied = {
        name: items[text] for name, text in texts.items() if text in items and name not in items
    }
    header = {name: text for name, text in texts.items() if name not in tied}
    return tree.with_items([*items, *tied], [*items.values(), *tied.values()]), header
