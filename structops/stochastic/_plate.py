"""Plates: a `vmap` whose members may sample."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from structops._core.arrays import as_size, check_fixed, usual_promotion
from structops.ragged import Ragged
from structops.stochastic._checks import as_scalar, in_range
from structops.stochastic._trace.program import Kind, Plate
from structops.stochastic._trace.tracing import Layout, Mode, current_scope, trace, type_of


def plate(
    name: str,
    fn: Callable[..., Any],
    *,
    total: ArrayLike | None = None,
    mask: Bool[ArrayLike, "members"] | None = None,
    size: int | None = None,
    in_axes: Any = 0,
) -> Callable[..., PyTree]:
    """Like `jax.vmap(fn, in_axes, axis_name=name)`, for a function that samples or adds costs.

    Members draw independently, their costs are summed, and each member's cost is credited to its
    own draws alone. The result returns the stacked outputs. A cost made from those, or through a
    collective over `name`, is credited to the draws of every member.

    Args:
        total: the size of the whole population. The costs added inside are multiplied by `total`
            over the number of live members; the outputs are not.
        mask: false for members to leave out. What they hold, NaN too, reaches no value or
            derivative, and their outputs are zero. Collectives over a masked plate raise.
        size: the number of members, needed only if no argument is mapped.
        in_axes: as in `jax.vmap`. The members of a `Ragged` are its elements, its spare slots are
            masked, and each output is then a `Ragged` of the same layout.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logits):
    ...     def one(logit):
    ...         st.add_cost(st.sample("z", st.Bernoulli(logits=logit), st.Enumerate()))
    ...     st.plate("data", one, total=100)(logits)
    >>> float(loss(jnp.zeros(40), key=jax.random.key(0)))
    50.0
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, got {fn!r}.")
    total = total.item() if isinstance(total, np.generic) else total
    if isinstance(total, int | float):
        if not 0 < total < float("inf"):
            raise ValueError(f"`total` must be positive and finite, got {total}.")
    elif total is not None:
        # A segment of length 0 stands for a population of 0.
        total = as_scalar(in_range(total, "total", lambda x: x < 0, "at least 0"), "total")
    size = None if size is None else as_size(size, "`size`")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope("plate")
        scope.names.claim(name, "plate")
        members = _Members(name, (args, kwargs), in_axes, size)
        live = members.live(mask)
        rows = members.arrays + ([] if live is None else [live])
        divided = [jax.typeof(x).sharding.spec[0] for x in rows if not scope.is_divided]
        mesh_axes = next(filter(None, divided), None)
        axis = scope.names.new_axis(name, members.size, Kind.PLATE, mesh_axes=mesh_axes)
        inner, outputs = scope.child(), Layout(eqx.is_array_like)
        inner.is_divided |= mesh_axes is not None
        inner.masked += (axis,) * (live is not None)
        deferred = []
        if total is not None:
            with usual_promotion():
                scale = total / (max(axis.size, 1) if live is None else _count(live))
                if scope.mode is Mode.SUM:
                    deferred.append(jnp.broadcast_to(scale, (axis.size,)))
                else:
                    inner.scale = scale if scope.scale is None else scope.scale * scale

        def one(*arrays: Array) -> list[Any]:
            if live is not None:
                inner.live = arrays[-1] if scope.live is None else scope.live & arrays[-1]
            args, kwargs = members.arguments(arrays[len(deferred) :])
            results = outputs.split(fn(*args, **kwargs))
            if live is None:
                return results
            return [jnp.where(arrays[-1], x, jnp.zeros_like(x)) for x in results]

        arrays = deferred + rows
        traced = trace(one, [type_of(x, x.shape[1:]) for x in arrays], inner, axis)
        shown = total if isinstance(total, int | float | None) else "an array"
        node = Plate(axis, traced.body, len(traced.closed), live is not None, shown, bool(deferred))
        types = [type_of(x, (axis.size, *x.shape), mesh_axes) for x in traced.types]
        results = scope.emit(node, traced.closed + arrays, types)
        if members.ragged is not None:
            results = [members.ragged.with_values(x) for x in results]
        return outputs.join(results)

    return mapped


def _count(live: Bool[Array, "members"]) -> Array:
    """The number of live members, or 1 if none, weakly typed so that it widens no cost."""
    return jnp.maximum(jax.lax.reduce_sum(jnp.where(live, 1.0, 0.0), [0]), 1)


class _Members:
    """A plate's arguments, with the mapped arrays apart and their mapped axes first."""

    arrays: list[Array]
    ragged: Ragged | None

    def __init__(self, name: str, arguments: Any, in_axes: Any, size: int | None) -> None:
        self._name, self._size, self.arrays, self.ragged = name, size, [], None
        is_ragged = lambda x: isinstance(x, Ragged)
        self._leaves, self._structure = jax.tree.flatten(arguments, is_leaf=is_ragged)
        self._mapped: list[int] = []
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes: list[int | None] = []
        try:
            jax.tree.map(
                lambda axis, part: axes.extend([axis] * len(jax.tree.leaves(part, is_ragged))),
                (in_axes, 0),
                arguments,
                is_leaf=lambda x: x is None,
            )
        except ValueError:
            raise ValueError(
                f"`in_axes` of plate {name!r} must be an integer, None, or a prefix of its "
                f"{len(arguments[0])} positional arguments, got {in_axes!r}."
            ) from None
        for i, (leaf, axis) in enumerate(zip(self._leaves, axes, strict=True)):
            if axis is not None:
                self._mapped.append(i)
                self.arrays.append(self._rows(leaf, axis))

    def _rows(self, leaf: Any, axis: int) -> Array:
        if isinstance(leaf, Ragged):
            if axis != 0:
                raise ValueError(f"`in_axes` of a Ragged must be 0 or None, got {axis}.")
            what = f"The Ragged arguments of plate {self._name!r}"
            self.ragged = leaf if self.ragged is None else self.ragged._matched(leaf, what)
            return jnp.asarray(leaf.values)
        if not (eqx.is_array(leaf) and -leaf.ndim <= axis < leaf.ndim):
            got = f"shape {leaf.shape}" if eqx.is_array(leaf) else repr(leaf)
            raise ValueError(
                f"Plate {self._name!r} maps over axis {axis} of each argument, so it needs arrays "
                f"that have it, got {got}. Close over what the members share, or use `in_axes`."
            )
        check_fixed((leaf.shape[axis],), f"Plate {self._name!r}", "its members")
        return jnp.moveaxis(leaf, axis, 0)

    def live(self, mask: Any) -> Bool[Array, "members"] | None:
        """The mask of the members that count, or `None` if all do. This also sets `size`."""
        sizes = [len(x) for x in self.arrays] + ([] if self._size is None else [self._size])
        if mask is not None:
            mask = jnp.asarray(mask.values if isinstance(mask, Ragged) else mask)
            sizes = sizes or list(mask.shape[:1])
        if len(set(sizes)) != 1:
            raise ValueError(
                f"Plate {self._name!r} needs one size, from its mapped arguments or from `size`, "
                f"got {sizes or 'none'}."
            )
        self.size = sizes[0]
        if mask is not None and (mask.dtype != bool or mask.shape != (self.size,)):
            raise ValueError(
                f"`mask` of plate {self._name!r} must be boolean with shape {(self.size,)}, got "
                f"{mask.dtype} with shape {mask.shape}."
            )
        if self.ragged is None:
            return mask
        used = jnp.asarray(self.ragged.segment_ids) < self.ragged.num_segments
        return used if mask is None else used & mask

    def arguments(self, arrays: tuple[Array, ...]) -> Any:
        """The arguments of one member, given its part of each mapped array."""
        parts = dict(zip(self._mapped, arrays, strict=False))
        leaves = [parts.get(i, x) for i, x in enumerate(self._leaves)]
        return jax.tree.unflatten(self._structure, leaves)
