"""Which operators were made as the transposes of others, so that `A.T @ A` is known when written.

The record holds the identities of arrays, weakly, and is no part of a pytree. So it never speaks
for an operator whose leaves were replaced, and it keeps nothing alive.
"""

import contextlib
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from structops.operators._base import Operator, OperatorT, batch_marker, from_fields

_Leaves = list[weakref.ref[Any]]

# The leaves of a transpose and of its source, by the transpose's marker.
_SOURCES: dict[int, tuple[_Leaves, _Leaves]] = {}


def noted(result: OperatorT, source: Operator) -> OperatorT:
    """`result`, on record as the transpose of `source`."""
    marker = result._marker
    if not isinstance(marker, jax.Array):
        return result
    if marker is source._marker:  # It is symmetric, and only a new marker tells the two apart.
        marker = jnp.copy(marker) if marker.ndim > 1 else batch_marker()
        result = from_fields(type(result), vars(result) | {"_marker": marker})
    key, forget = id(marker), _SOURCES.pop
    with contextlib.suppress(TypeError):  # A leaf that is a Python number has no identity.
        own, others = ([*map(weakref.ref, jax.tree.leaves(op))] for op in (result, source))
        _SOURCES[key] = [weakref.ref(marker, lambda _: forget(key, None)), *own], others
    return result


def is_transpose(op: Operator, source: Operator) -> bool:
    """Whether `op` was made as `source.T`."""
    own, others = _SOURCES.get(id(op._marker), ([], []))
    return bool(own) and _holds(op, own[1:]) and _holds(source, others)


def _holds(op: Operator, recorded: _Leaves) -> bool:
    return list(map(id, jax.tree.leaves(op))) == [id(leaf()) for leaf in recorded]
