"""Giving samples a default value for the fields that they lack."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from structops.data._collating.paths import Names, Path, children, describe
from structops.data._collating.samples import as_node


def fill_defaults(samples: list[Any], defaults: Mapping[Any, Any]) -> list[Any]:
    """The samples, each with a default wherever it has no value or `None`. None is changed."""
    for name in sorted(defaults, key=lambda name: str(name).count(".")):
        for path in _locate(samples, str(name)):
            samples = _fill(samples, path, 0, name, defaults[name])
    return samples


def _locate(samples: Sequence[Any], name: str) -> list[Path]:
    """As `Names.find` on all samples at once. A field that none has is a path from the root."""
    found: dict[Path, None] = {}
    for sample in samples:
        paths = Names(sample, {name}).find(name)
        if paths and ".".join(paths[0]) == name:
            return paths
        found.update(dict.fromkeys(paths))
    return list(found) or [tuple(name.split("."))]


def _fill(values: Sequence[Any], path: Path, depth: int, name: Any, default: Any) -> list[Any]:
    """Fill in `path` below `values`, which lie `depth` steps along it."""
    if depth == len(path):
        return [default if value is None else value for value in values]
    step = path[depth]
    nodes: list[Any] = [{} if value is None else as_node(value) for value in values]
    keys = (key for node in nodes if isinstance(node, dict) for key in node if str(key) == step)
    key = next(keys, name if str(name) == step else step)
    parts = []
    for sample, node in enumerate(nodes):
        if isinstance(node, dict):
            parts.append(node.get(key))
            continue
        names, held, _ = (
            children(node) if jax.tree_util.is_tree_node(type(node)) else ([], [], None)
        )
        if step not in names:
            raise ValueError(
                f"defaults names {describe(path)}, but sample {sample} has a "
                f"{type(node).__name__} with no place for {step!r}; only a dict can gain a field"
            )
        parts.append(held[names.index(step)])
    filled = _fill(parts, path, depth + 1, name, default)
    return [
        node if new is old and new is not None else _replace(node, key, new)
        for node, old, new in zip(nodes, parts, filled, strict=True)
    ]


def _replace(node: Any, key: Any, child: Any) -> Any:
    if isinstance(node, dict):
        node = copy.copy(node)
        node[key] = child
        return node
    names, held, structure = children(node)
    held[names.index(str(key))] = child
    return structure.unflatten(held)
