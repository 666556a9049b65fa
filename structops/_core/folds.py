"""Reductions and diagonals that XLA's CPU compiler makes few kernels of.

That compiler spends about as long on each kernel, whatever its work. It makes three or more of a
reduction along an axis longer than 32: one for the operand, and one for each level of a tree. But
it leaves a reduction of several arrays whole, and computes the operands inside it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from structops._core.meshes import replicated

_SHORT = 32
_MANY = 4096  # From this many floats on, XLA calls a library and compiles nothing.

_Operation = Callable[[Array, Array], Array]


def any_true(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    return largest(flags)


def largest(x: Array, axis: int | None = None) -> Array:
    """The largest entry, and at least zero. It has no derivative."""
    return _reduced(lax.bitwise_or if x.dtype == bool else lax.max, axis, x)


def rough_sum(x: Array, axis: int | None = None) -> Array:
    """A sum without a derivative, in which up to a few thousand terms are added one by one."""
    return _reduced(lax.add, axis, x)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _reduced(op: _Operation, axis: int | None, x: Array) -> Array:
    axes = tuple(range(-x.ndim, 0)) if axis is None else (axis % x.ndim - x.ndim,)
    return _fold(op, axes, lax.stop_gradient(x))


def _fold(op: _Operation, axes: tuple[int, ...], x: Array) -> Array:
    """`axes` count from the end."""
    zero, is_float = x.dtype.type(0), jnp.issubdtype(x.dtype, jnp.floating)
    symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    if symbolic or all(x.shape[a] <= _SHORT for a in axes) or (is_float and x.size >= _MANY):
        return jnp.sum(x, axes, x.dtype) if op is lax.add else jnp.max(x, axes, initial=zero)

    def twice(x: Array) -> Array:
        """Both results are used, or XLA would drop one and build its tree for the other."""
        both = lambda a, b: tuple(map(op, a, b))
        return lax.max(*lax.reduce((x, x), (zero, zero), both, [x.ndim + a for a in axes]))

    if not is_float:
        return twice(x)
    mappable = jax.custom_batching.custom_vmap(twice)  # A batch may be enough for the library.
    mappable.def_vmap(lambda size, batched, x: (_fold(op, axes, x), batched[0]))
    return mappable(x)


def kept(a: Array) -> Array:
    """`a`, computed once. XLA would compute it anew for each reader, unless it is a quotient."""
    return lax.div(a, lax.optimization_barrier(jnp.ones((), a.dtype)))


def diagonal(a: Shaped[Array, "n n"]) -> Shaped[Array, " n"]:
    """`jnp.diagonal(a)` as a slice, which unlike a gather needs no kernel for its indices."""
    return lax.slice(a.ravel(), [0], [a.size], [len(a) + 1])


@jax.jit
def running_sum(counts: Int[Array, " n"]) -> Int[Array, " n"]:
    """`jnp.cumsum(counts)`. On a CPU it is a loop, which is one kernel where the tree is seven."""
    counts, add = replicated(counts), lambda total, count: (total + count,) * 2
    in_turn = lambda: lax.scan(add, counts[:0].sum(dtype=counts.dtype), counts)[1]
    return lax.platform_dependent(cpu=in_turn, default=lambda: lax.cumsum(counts))
