"""What a kernel asks of its points: the names of a table's columns, and values that it can take."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from structops._core.arrays import is_traced
from structops._core.errors import check
from structops.kernels._base import Combination, Formula, On, factors_of, is_formula, opened
from structops.kernels._choice import choose, flattened, keys_of
from structops.kernels._points import Columns, Points


def by_position(k: Any, columns: Columns) -> Any:
    """`k`, with an index wherever its `on` names a column of a table."""
    if isinstance(k, Combination) and columns:
        return type(k)(by_position(k.left, columns), by_position(k.right, columns))
    for path, names in columns if isinstance(k, On) else ():
        before, (step, *after) = k.where[: len(path)], k.where[len(path) :] or (0,)
        if before == path and isinstance(keys_of(step)[0], str):
            if not set(keys_of(step)) <= set(names):
                raise ValueError(f"k.on must name columns of x, {list(names)}, but got {step!r}.")
            found = tuple(map(names.index, keys_of(step)))
            return On(k.kernel, (*before, found if isinstance(step, tuple) else found[0], *after))
    return k


def check_values(k: Any, point: Any, sides: list[Points], masks: Any) -> Any:
    """Raise if a formula in `k` finds fault with its values or its points. Whether that failed.

    `masks` has for each side some masks of the points that count, or ragged points with their
    slots, or anything else for all. Traced values raise when the program runs.
    """
    failed: Any = False
    for formula, where in map(opened, filter(is_formula, factors_of(k))):
        if type(formula)._faults is Formula._faults:
            continue
        for points, own in zip(sides, masks, strict=False):
            with jax.ensure_compile_time_eval():
                chosen = _chosen(points, point, where)
                faults = list(formula._faults(chosen, _used(own, chosen.shape[:-1])))
            for wrong, message in faults:
                if is_traced(wrong):
                    failed |= check(wrong, message)
                elif wrong:
                    raise ValueError(message)
    return failed


def _chosen(points: Points, point: Any, where: Any) -> Any:
    """The points that `where` chooses, as `(..., n, d)`."""
    ranks = jax.tree.map(lambda a, one: a.ndim - one.ndim, points, point)
    rank = max(jax.tree.leaves(ranks))
    points = jax.tree.map(lambda a, own: a[(None,) * (rank - own)], points, ranks)
    return flattened(choose(points, where, rank), rank)


def _used(masks: Any, shape: tuple[int, ...]) -> Any:
    """Whether each of the points, along axes of this `shape`, counts in some member."""
    is_ragged = lambda part: hasattr(part, "slot_mask")
    found = []
    for given in masks:
        while isinstance(given, dict) and given:
            given = next(iter(given.values()))
        if is_ragged(given):
            found.append(given.slot_mask)
            given = given.values
        if getattr(given, "dtype", None) == np.bool_:
            found.append(given)
    xp: Any = jnp if is_traced(found) else np
    each = []
    for mask in map(xp.asarray, found):
        if mask.shape != shape and shape[-1] and mask.size and not mask.size % shape[-1]:
            is_batch = mask.shape[-1] == shape[-1]  # Or else it has several outputs for a point.
            mask = (
                mask.reshape(-1, shape[-1]).any(0)
                if is_batch
                else mask.reshape(shape[-1], -1).any(1)
            )
        if mask.shape in (shape, shape[-1:]):
            each.append(xp.broadcast_to(mask, shape))
    return functools.reduce(xp.logical_and, each, True)
