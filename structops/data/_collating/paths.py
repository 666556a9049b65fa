"""Paths into a sample, and the names by which a user refers to them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from structops.data._collating.samples import NUMBERS, UNREGISTERED, as_node

Path = tuple[str, ...]


def dotted(key_path: Sequence[Any]) -> Path:
    """One of JAX's key paths, as a `Path`."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in key_path)


def describe(path: Path) -> str:
    return f"field {'.'.join(path)!r}" if path else "the array"


def children(node: Any) -> tuple[list[str], list[Any], Any]:
    """The names of a pytree node's children, the children, and the node's own structure."""
    seen: list[None] = []

    def below_root(_: Any) -> bool:
        seen.append(None)
        return len(seen) > 1

    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=below_root)
    return [dotted(path)[0] for path, _ in pairs], [child for _, child in pairs], structure


def _paths(node: Any, path: Path, names: Collection[str], in_list: bool = False) -> Iterator[Path]:
    yield path
    if type(node) in NUMBERS or (type(node) is np.ndarray and not node.dtype.names):
        return
    node = node if type(node) is dict or type(node) in UNREGISTERED else as_node(node)
    if type(node) is dict:
        pairs: Any = node.items()
    elif type(node) in (list, tuple):
        # A named list may be a long one, of numbers, and so may the lists that it holds.
        owners = (path, path[:-1]) if in_list else (path,)
        named = any(".".join(p) in names or (p and p[-1] in names) for p in owners)
        pairs = () if named and node and isinstance(node[0], int | float) else enumerate(node)
    elif jax.tree_util.is_tree_node(type(node)):
        pairs = zip(*children(node)[:2], strict=True)
    else:
        return
    for key, child in pairs:
        yield from _paths(child, (*path, str(key)), names, type(node) is list)


class Names:
    """Resolves names against one sample: as a dotted path if it is one, else as a key anywhere."""

    def __init__(self, sample: Any, names: Collection[str]) -> None:
        self._paths = list(_paths(sample, (), names)) if names else []

    def find(self, name: str) -> list[Path]:
        exact = [path for path in self._paths if ".".join(path) == name]
        return exact or [path for path in self._paths if path[-1:] == (name,)]

    def require(self, name: str, argument: str) -> list[Path]:
        found = self.find(name)
        if not found:
            known = [".".join(path) for path in self._paths[1:41]]
            have = f"its fields are {known}" if known else "a sample with no fields is named ''"
            raise ValueError(f"{argument} names {name!r}, which sample 0 doesn't have: {have}")
        return found
