"""Work that is divided among the devices of a mesh, by `jax.shard_map`.

Sharding is a static mark, `_mesh`, on an operator and on all its parts, so types, leaves and rules
stay as they are. Two things read it: a kernel, which divides its rows, and the map over a batch,
which divides its members. Arrays come back whole on every device, so the code around them need
know nothing of meshes.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from structops._core.meshes import (
    AnyMesh,
    is_explicit,
    replicated,
    under_auto_axes,
    usable,
    with_ties,
)
from structops._core.tracing.jaxprs import equations_within
from structops.operators._base import Operator, from_fields
from structops.operators._structure import is_operator

_ROWS_A_DEVICE = 512  # Fewer rows of a kernel are not worth a device.


def with_mesh(tree: Any, mesh: Mesh | None) -> Any:
    """`tree`, with every operator in it, at any depth, marked for `mesh`."""

    def mark(op: Any) -> Any:
        if not is_operator(op):
            return op
        names = [field.name for field in dataclasses.fields(op) if not field.metadata.get("static")]
        parts = {name: with_mesh(getattr(op, name), mesh) for name in names}
        return from_fields(type(op), vars(op) | parts | {"_mesh": mesh})

    return jax.tree.map(mark, tree, is_leaf=is_operator)


def _operators_in(tree: Any) -> Iterator[Operator]:
    for op in filter(is_operator, jax.tree.leaves(tree, is_leaf=is_operator)):
        yield op
        yield from _operators_in(eqx.tree_flatten_one_level(op)[0])


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh for which an operator in `tree` is marked, or `None` if none is marked."""
    return next((op._mesh for op in _operators_in(tree) if op._mesh is not None), None)


def held_whole(tree: Any, mesh: AnyMesh) -> Any:
    """`tree`, whole on each device. Left to itself, the compiler may cut it along Auto axes."""
    if not mesh.auto_axes:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, jax.P()))


def on_devices(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, under `jit`. With a sharded operator in `args`, arrays go in and out whole."""
    mesh, fn = usable(mesh_of(args), args), with_ties(fn)
    if mesh is None:
        return under_auto_axes(fn, *args)
    args = replicated(args)
    current = mesh.abstract_mesh if mesh.explicit_axes else jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(current):
        arrays, rest = eqx.partition(fn(*args), eqx.is_array, is_leaf=is_operator)
        return eqx.combine(held_whole(arrays, mesh), rest, is_leaf=is_operator)


def largest_among_devices(tree: Any, member: Operator | None) -> Any:
    """Each array's maximum over the devices, if `member` is one device's part of a batch."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or mesh_of(member) is None:
        return tree
    return jax.lax.pmax(jax.lax.stop_gradient(tree), axes)


def padded(array: Array, multiple: int) -> Array:
    """`array`, with its last row repeated up to a multiple. Zeros might not be valid input."""
    missing = -len(array) % multiple
    if not missing:
        return array
    return jax.lax.concatenate([array, jax.lax.broadcast(array[-1], (missing,))], 0)


def sum_shares(fn: Callable[..., Array], mesh: AnyMesh, *args: Any) -> Array:
    """The sum of `fn(index, *args)`, with one index for each device."""
    axes = mesh.axis_names
    local = lambda args: jax.lax.psum(fn(jax.lax.axis_index(axes), *args), axes)
    call = jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return call(replicated(args))


def join_shares(fn: Callable[..., Any], mesh: AnyMesh, divided: Any, *shared: Any) -> Any:
    """`fn(divided, *shared)`, for an `fn` that treats the rows of `divided`'s leaves one by one.

    Operators in the result stay spread where they can: with padding they could not be cut to size,
    and along Explicit axes their leaves could not be indexed.
    """
    size = len(jax.tree.leaves(divided)[0])
    axes = (*mesh.explicit_axes, *mesh.auto_axes)
    even = size % mesh.size == 0
    stays = lambda x: is_operator(x) and even and not mesh.explicit_axes

    def local(part: Any, shared: Any) -> Any:
        spread, whole = eqx.partition(fn(part, *shared), stays, is_leaf=is_operator)
        return spread, jax.tree.map(lambda leaf: _gather(leaf, axes)[:size], whole)

    divided, shared = replicated((divided, shared))
    if not even:
        divided = jax.tree.map(lambda leaf: padded(leaf, mesh.size), held_whole(divided, mesh))
        divided = held_whole(divided, mesh)
    if mesh.explicit_axes:
        divided = jax.reshard(divided, NamedSharding(mesh, jax.P(mesh.explicit_axes)))
    specs = jax.P(axes), jax.P()
    call = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return eqx.combine(*call(divided, shared), is_leaf=is_operator)


def _gather(part: Array, axes: tuple[Any, ...]) -> Array:
    if part.size:
        return jax.lax.all_gather(part, axes, tiled=True)
    return jnp.zeros((len(part) * jax.lax.axis_size(axes), *part.shape[1:]), part.dtype)


def map_members(fn: Callable[..., Any], batches: Any, shared: Any, *, works: bool = False) -> Any:
    """`fn(member, shared)` by `jax.vmap` over `batches`, on many devices if they are marked.

    A function that returns only operators usually just rearranges their descriptions, so it is not
    divided among devices. Pass `works=True` if it computes, as a factorisation does.
    """
    mark = mesh_of(batches)
    if mark is None:
        return jax.vmap(lambda one: fn(one, shared))(batches)
    arrays, rest = eqx.partition(shared, lambda leaf: isinstance(leaf, jax.Array))

    def mapped(batches: Any, arrays: Any) -> Any:
        return jax.vmap(lambda one: fn(one, eqx.combine(arrays, rest)))(batches)

    mesh = usable(mark, batches, arrays)
    call: Callable[..., Any] = mapped
    if mesh and _is_best_axis(batches, mesh.size) and _can_divide(mapped, works, batches, arrays):
        call = jax.jit(functools.partial(join_shares, mapped, mesh))
    return with_mesh(call(batches, arrays), mark)


def _can_divide(fn: Callable[..., Any], works: bool, *args: Any) -> bool:
    """Whether `fn` is work that each device can do alone.

    A callback might raise on one device, and leave the others waiting for it. And `shard_map`
    takes no closure over arrays on Explicit axes.
    """
    traced, result = jax.make_jaxpr(fn, return_shape=True)(*with_mesh(args, None))
    works = works or not all(map(is_operator, jax.tree.leaves(result, is_leaf=is_operator)))
    calls_back = any("callback" in eqn.primitive.name for eqn in equations_within(traced.jaxpr))
    return works and not calls_back and not any(map(is_explicit, traced.consts))


def _is_best_axis(batches: Any, devices: int) -> bool:
    """Whether to divide the first batch axis among the devices.

    It is divided if it has a member for every device, or if no inner batch axis, and no kernel's
    rows, could occupy more devices.
    """
    size = len(jax.tree.leaves(batches)[0])
    inside = [2]
    for op in _operators_in(batches):
        inside += op._mapped_shape[1:]
        if op._divides_rows:
            inside.append(op.matrix_shape[0] // _ROWS_A_DEVICE)
    return size >= min(devices, max(inside))
