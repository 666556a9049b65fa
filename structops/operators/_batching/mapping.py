"""Batching, in one place: `vmap` over any batch, and NumPy's broadcasting on top of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import broadcast_batches, full_precision
from structops.operators._base import Operator
from structops.operators._batching.gather import member, move_to_front
from structops.operators._batching.members import Members, Places, interleave
from structops.operators._batching.repeat import Repeat, as_repeat
from structops.operators._batching.stack import as_stack, batch_of, members_of
from structops.operators._indexing.known import before_mapping
from structops.operators._sharding.devices import map_members
from structops.operators._structure import is_operator

_Result = TypeVar("_Result")


def vmap(f: Callable[..., _Result], in_axes: Any = 0) -> Callable[..., _Result]:
    """`jax.vmap` that also takes mixed stacks and repeats, at any depth of its arguments.

    `f` is traced once for each group of like members, and what depends only on a repeat is
    computed once. For an operator, an entry of `in_axes` is `None` or one of its batch axes.
    Results are stacked on a new first axis; operators among them may differ in type.

    Example:
        >>> import structops as so
        >>> batch = so.stack([so.Identity(2), so.Diagonal([2.0, 4.0])])
        >>> print(so.vmap(lambda op: op.trace())(batch))
        [2. 6.]
    """

    @functools.wraps(f)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        items, structure = jax.tree.flatten((args, kwargs), is_leaf=is_operator)
        axes = _flat_axes(in_axes, args, kwargs)
        items = [x if a is None else _axis_first(x, a) for x, a in zip(items, axes, strict=True)]
        sizes = {len(x) for x, axis in zip(items, axes, strict=True) if axis is not None}
        if len(sizes) != 1:
            raise ValueError(
                f"vmap needs mapped arguments of one size, but got sizes {sorted(sizes)}."
            )

        def call(*flat: Any) -> Any:
            args, kwargs = jax.tree.unflatten(structure, flat)
            return f(*args, **kwargs)

        return _map(call, items, [axis is not None for axis in axes])

    return mapped


@full_precision
def broadcast_map(f: Callable[..., Any], *args: Any, core_ndim: int = 0) -> Any:
    """Apply `f`, written for one matrix, to batches that broadcast against each other.

    The batch axes of an array in `args` are all but its last `core_ndim`.
    """
    if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(args)):
        # A NumPy leaf, such as one that `vmap` passed through, can't take a traced index.
        args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args)
    shapes = [x.batch_shape if is_operator(x) else x.shape[: x.ndim - core_ndim] for x in args]
    if not any(shapes):
        return f(*args)
    batch = broadcast_batches(**{f"operand {i}": shape for i, shape in enumerate(shapes)})
    items, mapped = [], []
    for x, shape in zip(args, shapes, strict=True):
        leads = len(shape) == len(batch)
        stretches = leads and shape[0] != batch[0]
        items.append((member(x, 0) if is_operator(x) else x[0]) if stretches else x)
        mapped.append(leads and not stretches)
    return _map(functools.partial(broadcast_map, f, core_ndim=core_ndim), items, mapped)


def map_last_axes(f: Callable[..., Any], *batches: Operator, keep: int) -> Any:
    """Apply `f` to the last `keep` batch axes of batches whose other batch axes are equal."""
    if len(batches[0].batch_shape) == keep:
        return f(*batches)
    return vmap(functools.partial(map_last_axes, f, keep=keep))(*batches)


def _map(f: Callable[..., Any], items: Sequence[Any], mapped: Sequence[bool]) -> Any:
    """`f` over the first axis of each item that is `mapped`."""
    pairs = list(zip(map(before_mapping, items), mapped, strict=True))
    size = max(x.shape[0] for x, m in pairs if m)  # A ragged kernel has no shape, and raises here.
    stacks = [x for x, m in pairs if m and as_stack(x) is not None]
    if stacks:
        labels = np.zeros(size, int)
        for mixed in stacks:
            joint = labels * len(mixed.members.groups) + mixed.members.labels()
            labels = np.unique(joint, return_inverse=True)[1]
        places = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        results = [_map(f, [_subset(x, p) if m else x for x, m in pairs], mapped) for p in places]
        return jax.tree.map(lambda *r: _join(r, places), *results, is_leaf=is_operator)

    pairs = [(x.op, False) if m and as_repeat(x) is not None else (x, m) for x, m in pairs]
    varying = {i: x for i, (x, m) in enumerate(pairs) if m}
    fixed = {i: x for i, (x, m) in enumerate(pairs) if not m}
    call = lambda chosen, fixed: f(*map((chosen | fixed).get, range(len(pairs))))
    if varying:
        return map_members(call, varying, fixed)
    spread = lambda r: Repeat(r, size) if is_operator(r) else jax.lax.broadcast(r, (size,))
    return jax.tree.map(spread, call({}, fixed), is_leaf=is_operator)


def _subset(x: Any, places: Places) -> Any:
    return batch_of(members_of(x).select(places)) if is_operator(x) else x[places]


def _join(results: Sequence[Any], places: Sequence[Places]) -> Any:
    kinds = {("operator" if is_operator(r) else "array", r.shape[1:]) for r in results}
    if len(kinds) > 1:
        raise ValueError(
            f"f must return one shape for every member of a stack, but got {sorted(kinds)}."
        )
    if is_operator(results[0]):
        return batch_of(Members.assemble(results, places))
    return interleave(results, places)


def _flat_axes(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
    axes: list[int | None] = []

    def spread(axis: int | None, tree: Any) -> None:
        if is_operator(axis):
            raise TypeError("in_axes must have one axis or None for a whole operator.")
        axes.extend([axis] * len(jax.tree.leaves(tree, is_leaf=is_operator)))

    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        jax.tree.map(
            spread, (prefix, 0), (args, kwargs), is_leaf=lambda a: a is None or is_operator(a)
        )
    except ValueError as error:
        raise ValueError(
            f"in_axes must be a prefix of the {len(args)} positional arguments, but got {in_axes}."
        ) from error
    return axes


def _axis_first(x: Any, axis: int) -> Any:
    if is_operator(x):
        if not -x.ndim <= axis < x.ndim or axis % x.ndim >= x.ndim - 2:
            raise ValueError(
                f"in_axes must name a batch axis of the operator of shape {x.shape}, but got "
                f"{axis}."
            )
        return move_to_front(x, axis % x.ndim)
    if not -jnp.ndim(x) <= axis < jnp.ndim(x):
        raise ValueError(f"in_axes must name an axis of shape {jnp.shape(x)}, but got {axis}.")
    return jnp.moveaxis(x, axis, 0) if axis else x
