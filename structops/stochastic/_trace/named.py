"""Arrays whose leading axes are a model's named ones."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.meshes import replicated
from structops.stochastic._trace.program import Axis, Kind, ordered

Axes = tuple[Axis, ...]
_Name = TypeVar("_Name")

# Stacking calls saves compiling each, but copies their arrays and keeps them all in memory.
FEWEST_TO_STACK = 4
_LARGEST_TO_STACK = 2**16


class Named(NamedTuple):
    """`array` has one leading axis for each of `axes`, which are in the model's order."""

    array: Any
    axes: Axes = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the model sees."""
        return jnp.shape(self.array)[len(self.axes) :]

    def aligned(self, axes: Axes) -> Array:
        """The array with an axis of size 1 for each of `axes` that it lacks."""
        missing = [i for i, axis in enumerate(axes) if axis not in self.axes]
        return jnp.expand_dims(self.array, missing) if missing else self.array

    def spread(self, axes: Iterable[Axis]) -> "Named":
        """The same value, repeated along these axes too."""
        axes = ordered([*self.axes, *axes])
        if axes == self.axes:
            return self
        shape = (*(axis.size for axis in axes), *self.shape)
        return Named(jnp.broadcast_to(self.aligned(axes), shape), axes).placed()

    def placed(self, like: Any = None) -> "Named":
        """On Explicit mesh axes, the value with each named axis divided as its plate is.

        The other axes are divided as in the abstract value `like`, if that is given.
        """
        named, own = [axis.mesh_axes for axis in self.axes], jax.typeof(self.array).sharding
        if not (any(named) or own.mesh.explicit_axes or (like and any(like.sharding.spec))):
            return self
        spec = (*named, *(own.spec[len(named) :] if like is None else like.sharding.spec))
        if spec == tuple(own.spec):
            return self
        mesh = mesh_of(own)
        return Named(jax.reshard(self.array, jax.NamedSharding(mesh, jax.P(*spec))), self.axes)

    def bind(self, axis: Axis, position: int | None = None) -> "Named":
        """Name the array's axis at `position`: by default, the first that the model sees."""
        axes = ordered([*self.axes, axis])
        source = len(self.axes) if position is None else position
        return Named(jnp.moveaxis(self.array, source, axes.index(axis)), axes)

    def release(self, axis: Axis) -> "Named":
        """Make `axis` the first that the model sees."""
        array, axes = self.spread([axis])
        rest = tuple(other for other in axes if other is not axis)
        return Named(jnp.moveaxis(array, axes.index(axis), len(rest)), rest)

    def bind_each(self, axes: Iterable[Axis]) -> "Named":
        """Name the first axes that the model sees."""
        return functools.reduce(Named.bind, axes, self)

    def release_each(self, axes: Sequence[Axis]) -> "Named":
        """Make these axes the first that the model sees."""
        return functools.reduce(Named.release, reversed(axes), self)

    def in_front(self, axis: Axis) -> "Named":
        """The value with `axis` before all the others and without its name, as `lax.scan` needs."""
        array, axes = self.spread([axis])
        return Named(jnp.moveaxis(array, axes.index(axis), 0), ordered(set(axes) - {axis}))

    def reduce(self, reduction: Callable[..., Array], axes: Iterable[Axis]) -> "Named":
        """Apply a NumPy-like reduction over those of these axes that the value has."""
        gone = set(axes).intersection(self.axes)
        if not gone:
            return self
        positions = tuple(i for i, axis in enumerate(self.axes) if axis in gone)
        return Named(reduction(self.array, axis=positions), ordered(set(self.axes) - gone))

    def product(self, axes: Iterable[Axis]) -> "Named":
        """The product along `axes`, whose derivative JAX can't take along a divided one."""
        is_divided = any(axis.mesh_axes for axis in axes)
        whole = Named(replicated(self.array), self.axes) if is_divided else self
        return whole.reduce(jnp.prod, axes).placed()

    def rename(self, names: Mapping[Axis, Axis]) -> "Named":
        """The same numbers, along other axes of the same sizes."""
        axes = [names.get(axis, axis) for axis in self.axes]
        if tuple(axes) == self.axes:
            return self
        places = [ordered(axes).index(axis) for axis in axes]
        return Named(jnp.moveaxis(self.array, range(len(axes)), places), ordered(axes))

    def take(self, axis: Axis, index: "Named") -> "Named":
        """The value at a scalar `index` along `axis`."""
        if axis not in self.axes:
            return self
        array, axes = self.release(axis)
        array = replicated(array) if axis.mesh_axes else array
        both = ordered([*axes, *index.axes])
        pick = lambda x, i: (jax.lax.dynamic_index_in_dim(x, i, keepdims=False),)
        return call_mapped(pick, [Named(array, axes), index], both, [both])[0]

    def first(self, axes: Iterable[Axis]) -> "Named":
        """The value at index 0 of each of these axes."""
        return self.reduce(_first, axes)

    def where(self, condition: "Named", other: Any) -> "Named":
        """The value where a scalar `condition` holds, and the number `other` elsewhere."""
        axes = ordered([*self.axes, *condition.axes])
        mask = jnp.expand_dims(condition.aligned(axes), range(-len(self.shape), 0))
        array = self.aligned(axes)
        return Named(jnp.where(mask, array, jnp.full_like(array, other, shape=())), axes)

    def plus(self, other: "Named") -> "Named":
        """The sum of two scalars."""
        axes = ordered([*self.axes, *other.axes])
        return Named(self.aligned(axes) + other.aligned(axes), axes)

    def times(self, other: "Named") -> "Named":
        """The product of two scalars."""
        axes = ordered([*self.axes, *other.axes])
        return Named(self.aligned(axes) * other.aligned(axes), axes)


jax.tree_util.register_pytree_node(
    Named, lambda x: ((x.array,), x.axes), lambda axes, arrays: Named(arrays[0], axes)
)


def mesh_of(sharding: Any) -> Any:
    """The mesh that is set, or else that of `sharding`."""
    current = jax.sharding.get_abstract_mesh()
    return sharding.mesh if current.empty else current


def _first(array: Array, axis: tuple[int, ...]) -> Array:
    return array[tuple(0 if i in axis else slice(None) for i in range(array.ndim))]


def _is_named(x: Any) -> bool:
    return isinstance(x, Named)


def map_named(fn: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(fn, *trees, is_leaf=_is_named)


def axes_of(tree: Any) -> Axes:
    return ordered(axis for x in jax.tree.leaves(tree, _is_named) for axis in x.axes)


def select(condition: Named, x: Named, other: Named) -> Named:
    """`x` where a scalar `condition` holds, and `other` elsewhere."""
    axes = axes_of([condition, x, other])
    mask = jnp.expand_dims(condition.aligned(axes), range(-len(x.shape), 0))
    return Named(jnp.where(mask, x.aligned(axes), other.aligned(axes)), axes)


class Stepped:
    """A pytree of `Named`, with those that vary over `time` as the `xs` of a `lax.scan`."""

    def __init__(self, tree: Any, time: Axis) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree, _is_named)
        self.xs = [x.placed().in_front(time) if time in x.axes else None for x in self._leaves]

    def at(self, rows: list[Named | None]) -> Any:
        """The pytree at one step, given that step's part of `xs`."""
        return jax.tree.unflatten(
            self._structure, [x or y for x, y in zip(rows, self._leaves, strict=True)]
        )


def call_named(fn: Callable[..., Array], *trees: Any) -> Named:
    """`fn` of the arrays that the model sees, for each index of all their axes."""
    (leaves, structure), axes = jax.tree.flatten(trees, _is_named), axes_of(trees)
    return call_mapped(lambda *x: (fn(*jax.tree.unflatten(structure, x)),), leaves, axes, [axes])[0]


def call_mapped(
    fn: Callable[..., tuple[Any, ...]], inputs: Sequence[Named], axes: Axes, results: Sequence[Axes]
) -> list[Named]:
    """Call `fn` under one `vmap` an axis. Each result is known to vary only over its own axes."""
    for axis in reversed(axes):
        in_axes = tuple(0 if axis in x.axes else None for x in inputs)
        out_axes = tuple(0 if axis in result else None for result in results)
        name = axis.name if axis.kind is Kind.PLATE else None
        fn = jax.vmap(fn, in_axes or None, out_axes, axis_name=name, axis_size=axis.size)
    try:
        outputs = fn(*(x.placed().array for x in inputs))
    except Exception:
        # JAX refuses some operations along Explicit mesh axes, such as indexing a table that the
        # members share. Each device then does the work of all, and any other error comes again.
        if not any(axis.mesh_axes for axis in axes):
            raise
        outputs = fn(*replicated([x.array for x in inputs]))
    return [x.placed() for x in map(Named, outputs, results)]


class Task(NamedTuple):
    """The call `fn(argument)`. Tasks of one `kind` must have functions that do the same."""

    kind: Hashable
    fn: Callable[[Any], Any]
    argument: Any
    size: int = 0
    """The number of entries in the result, if that may exceed the argument's."""


def call_each(tasks: Mapping[_Name, Task]) -> dict[_Name, Any]:
    """The result of each task. Small tasks that are alike run as one, under `vmap`."""
    groups: dict[Hashable, list[_Name]] = {}
    for name, (kind, _, argument, size) in tasks.items():
        leaves, structure = jax.tree.flatten(argument)
        is_small = max([size, *map(jnp.size, leaves)]) <= _LARGEST_TO_STACK
        key = (kind, structure, *map(jax.typeof, leaves)) if leaves and is_small else object()
        groups.setdefault(key, []).append(name)
    results: dict[_Name, Any] = {}
    for names in groups.values():
        if len(names) < FEWEST_TO_STACK:
            results |= {name: tasks[name].fn(tasks[name].argument) for name in names}
            continue
        stacked = jax.tree.map(_stack, *(tasks[name].argument for name in names))
        leaves, structure = jax.tree.flatten(jax.vmap(tasks[names[0]].fn)(stacked))
        rows = [jnp.unstack(leaf) for leaf in leaves]
        for i, name in enumerate(names):
            results[name] = jax.tree.unflatten(structure, [row[i] for row in rows])
    return {name: results[name] for name in tasks}


def _stack(*arrays: Any) -> Any:
    return np.stack(arrays) if all(isinstance(x, np.generic) for x in arrays) else jnp.stack(arrays)
