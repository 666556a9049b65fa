"""A kernel's points: one array with a point in each row, or a dict of such arrays, its fields."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from structops._core.arrays import broadcast_batches, on_host, with_batch
from structops._core.narrowing import is_table

Points: TypeAlias = PyTree[Shaped[Array, "_ ..."]]
# For each table among some points, the keys that lead to it, and the names of its columns.
Columns: TypeAlias = tuple[tuple[tuple[Any, ...], tuple[Any, ...]], ...]


def count(points: Points) -> int:
    """The number of points, which are not a batch."""
    return jax.tree.leaves(points)[0].shape[0]


def at(points: Points, index: Any) -> Points:
    """`points[index]`, in every field."""
    return jax.tree.map(lambda field: field[index], points)


def as_points(value: Any, name: str, columns: Columns = ()) -> Any:
    """The points, with a table's columns in the order that `columns` gives.

    Integers stay, since they may be indices. Points on the host stay there at their full width, so
    that under `jit` their values can still be checked.
    """
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} must have at least one field, but got an empty dict.")
        inner = lambda key: tuple((path[1:], own) for path, own in columns if path[:1] == (key,))
        return {k: as_points(field, f"{name}[{k!r}]", inner(k)) for k, field in value.items()}
    if isinstance(value, tuple | list) and _are_fields(value):
        raise TypeError(
            f"{name} must be one array or a dict of arrays, but got a {type(value).__name__} of "
            f"{len(value)} arrays. If those are the fields of many points, pass a dict, such as "
            '{"t": times, "task": task_ids}. If each is one point, stack them.'
        )
    expected, given = (dict(names).get(()) for names in (columns, column_names(value)))
    if expected and given and given != expected:
        if len(set(given)) < len(given) or not set(expected) <= set(given):
            raise ValueError(
                f"{name} must have the columns of x, {list(expected)}, but got {list(given)}. To "
                f"match them by position, pass {name}.to_numpy()."
            )
        value = value[list(expected)]
    points = on_host(value, name, "an array of points, or a dict of arrays")
    if jnp.issubdtype(points.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but got dtype {points.dtype}.")
    if not points.ndim:
        raise ValueError(f"{name} must have shape (n,) or (..., n, d), but got shape ().")
    return points


def _are_fields(items: Sequence[Any]) -> bool:
    """Whether these may be fields: arrays in a tuple, a table's columns, or arrays of two kinds."""
    arrays = [item for item in items if hasattr(item, "dtype") and len(item.shape)]
    kinds = {getattr(array.dtype, "kind", "f") in "iub" for array in arrays}
    is_named = lambda array: is_table(array) and isinstance(getattr(array, "name", None), str)
    return len(kinds) > 1 or any(isinstance(items, tuple) or is_named(a) for a in arrays)


def column_names(value: Any) -> Columns:
    """The names in each table among the points. Columns that are only numbered have none."""
    if isinstance(value, Mapping):
        fields = sorted(value.items(), key=lambda item: repr(item[0]))
        return tuple(((k, *path), own) for k, field in fields for path, own in column_names(field))
    names = tuple(getattr(value, "columns", ())) if is_table(value) else ()
    return (((), names),) if names != tuple(range(len(names))) else ()


def layouts(x: Points, y: Points | None) -> tuple[tuple[int, ...], Any, Any]:
    """The batch shape of the points of the rows and the columns, and the type of one of each."""
    x_batch, x_point = layout(x, "x")
    y_batch, y_point = (x_batch, x_point) if y is None else layout(y, "y")
    shapes = lambda tree: jax.tree.map(lambda a: a.shape, tree)
    if shapes(x_point) != shapes(y_point):
        raise ValueError(
            f"y must have the features of x, of shape {shapes(x)}, but got {shapes(y)}."
        )
    return broadcast_batches(x=x_batch, y=y_batch), x_point, y_point


def layout(points: Points, name: str) -> tuple[tuple[int, ...], Any]:
    """The batch shape of the points, and the type of one point.

    The field with the most axes is read as an array of points is: `(n,)` or `(..., n, d)`. A field
    with fewer axes holds a scalar for each point, as `(..., n)` or `(n,)`.
    """
    fields = {
        name + jax.tree_util.keystr(path): field.shape
        for path, field in jax.tree.leaves_with_path(points)
    }
    widest = max(fields, key=lambda label: len(fields[label]))
    rank = max(len(fields[widest]), 2)
    leading = {label: shape[: rank - 1] for label, shape in fields.items()}
    for label, shape in fields.items():
        if leading[label][-1] != leading[widest][-1] or 1 < len(shape) < rank - 1:
            raise ValueError(
                f"The fields of {name} must have the same points, but {widest} has shape "
                f"{fields[widest]}, which is {leading[widest][-1]} points, and {label} has shape "
                f"{shape}. A field has shape (n,) or (..., n, d); flatten any further axes into d."
            )
    batch = broadcast_batches(**{label: shape[:-1] for label, shape in leading.items()})
    narrow = jax.dtypes.canonicalize_dtype
    point = lambda a: jax.ShapeDtypeStruct(a.shape[rank - 1 :], narrow(a.dtype))
    return batch, jax.tree.map(point, points)


def spread(points: Points, point: Any, batch: tuple[int, ...]) -> Points:
    """`points`, each of the type `point`, with every field broadcast to `batch`."""
    return jax.tree.map(lambda a, one: with_batch(a, batch, 1 + one.ndim), points, point)
