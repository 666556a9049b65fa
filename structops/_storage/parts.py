"""Which parts of a pytree the user gave, and which are derived from those."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from structops._storage.internals import Conditional, Inverse, MatrixFunction, Root
from structops._storage.leaves import is_stored
from structops.gp import Posterior
from structops.linalg import Factorization

Path = tuple[Any, ...]

# An owner has derived fields. These are its others.
_GIVEN = {
    Factorization: ("_op", "_solver"),
    Inverse: ("_marker", "op", "solver"),
    Root: ("_marker", "op"),
    MatrixFunction: ("_marker", "op", "f"),
    Posterior: ("_model", "_centred", "_fit"),
    Conditional: ("_marker", "model", "prior", "cross"),
}


def given_fields(part: Any) -> tuple[str, ...]:
    """The fields of an owner that are not derived; none for any other part."""
    return next((_GIVEN[kind] for kind in type(part).__mro__ if kind in _GIVEN), ())


def is_built_in(part: Any) -> bool:
    return type(part).__module__.startswith("structops.")


def is_leaf(part: Any) -> bool:
    return jax.tree_util.all_leaves([part])


def children(part: Any) -> tuple[list[tuple[Any, Any, bool]], Any]:
    """Each child of a node, with its key and whether it is given; and the node's structure."""
    found, structure = jax.tree.flatten_with_path(part, is_leaf=lambda child: child is not part)
    fields = given_fields(part)
    return [(key, child, not fields or key.name in fields) for (key,), child in found], structure


def derived(owner: Any) -> list[Any]:
    return [child for _, child, is_given in children(owner)[0] if not is_given]


def with_derived(owner: Any, values: Iterable[Any]) -> Any:
    (found, structure), values = children(owner), iter(values)
    return structure.unflatten([old if is_given else next(values) for _, old, is_given in found])


def walk(tree: Any, everything: bool = False) -> Iterator[tuple[Path, Any]]:
    """The given nodes and leaves in the order of `jax.tree.leaves`, or else `everything`."""
    waiting: list[tuple[Path, Any]] = [((), tree)]
    while waiting:
        path, part = waiting.pop()
        yield path, part
        if not is_leaf(part):
            found = reversed(children(part)[0])
            waiting += [((*path, key), x) for key, x, is_given in found if is_given or everything]


def given_leaves(tree: Any) -> dict[Path, Any]:
    """The leaves for which a file holds an array."""
    return {path: part for path, part in walk(tree) if is_stored(part)}


def rebuilt(part: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """`part` with `change` applied to each given node and leaf, from the innermost outwards."""
    if not is_leaf(part):
        (found, structure), new = children(part), []
        for key, child, is_given in found:
            new.append(rebuilt(child, change, (*path, key)) if is_given else child)
        part = structure.unflatten(new)
    return change(path, part)


def label(path: Path) -> str:
    """What an error calls a part of the skeleton."""
    return f"like{jax.tree_util.keystr(path)}"
