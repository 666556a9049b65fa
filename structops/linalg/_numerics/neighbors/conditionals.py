"""The regression of each variable on its neighbours: many small systems, solved side by side.

The systems lie along the last axis, so each step of the elimination is plain vector arithmetic.
That is quicker than a LAPACK call for each, and lets a neighbour that adds nothing be left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision
from structops.linalg._numerics.norms import rounding_level
from structops.linalg._numerics.slices import at, put

_CHUNK_ENTRIES = 2**17  # The systems of one chunk stay in the cache.
_LANES = 32  # A chunk is a multiple of this many systems.
_AT_ONCE = 4  # How many columns one pass of the elimination subtracts.

# The upper triangle, packed by rows, of the submatrix on each column of positions.
Submatrices = Callable[[Int[Array, "s c"]], Float[Array, "t c"]]


class Regression(NamedTuple):
    """For each system: the neighbours' weights, the variance left, and the other solutions."""

    weights: Float[Array, "... m c"]
    variances: Float[Array, "... c"]
    solutions: list[Float[Array, "... m c"]]
    sizes: Float[Array, "... c"]  # Of the terms that cancel in a variance, which set its rounding.


def conditionals(
    blocks: Submatrices, indices: Int[Array, "n m"]
) -> tuple[Float[Array, "m n"], Float[Array, " n"]]:
    """The weights of each variable's neighbours, and the variance that they leave.

    A variance that rounding explains is 0, and it is negative where the matrix is indefinite.
    """
    n, m = indices.shape
    weights, variances, *_ = _each(lambda i: _regress(blocks(_filled(i)), i, []), _chunks(indices))
    return weights.swapaxes(0, 1).reshape(m, variances.size)[:, :n], variances.ravel()[:n]


def _chunks(indices: Int[Array, "n m"]) -> Int[Array, "chunks m+1 c"]:
    """Each variable's neighbours and then itself. Copies of the last fill the last chunk."""
    n, m = indices.shape
    size = min(max(_CHUNK_ENTRIES // (m + 1) ** 2 // _LANES * _LANES, _LANES // 4), n)
    index = jnp.concatenate([indices, jnp.arange(n, dtype=indices.dtype)[:, None]], axis=1)
    return jnp.pad(index, ((0, -n % size), (0, 0)), mode="edge").reshape(-1, size, m + 1).mT


def _filled(index: Int[Array, "... s c"]) -> Int[Array, "... s c"]:
    return jnp.where(index < 0, index[..., -1:, :], index)


def _each(fn: Callable[..., Any], *chunks: Any) -> Any:
    """Derivatives of every order compute a chunk again, so their memory too is linear in n m."""
    return lax.map(jax.checkpoint(lambda args: fn(*args), prevent_cse=False), chunks)


def _with_errors(blocks: Submatrices, chunks: Array, y: Array) -> tuple[Regression, Array]:
    def chunk(index: Int[Array, "s c"]) -> tuple[Regression, Float[Array, "c k"]]:
        values = y[_filled(index)]
        found = _regress(blocks(_filled(index)), index, jnp.unstack(values[:-1], axis=2))
        return found, values[-1] - jnp.sum(found.weights[..., None] * values[:-1], axis=0)

    return _each(chunk, chunks)


def _unchunked(n: int, *arrays: Array) -> tuple[Array, ...]:
    return tuple(a.reshape(len(a) * a.shape[1], *a.shape[2:])[:n] for a in arrays)


@eqx.filter_custom_jvp
def errors(
    blocks: Submatrices, indices: Int[Array, "n m"], y: Float[Array, "n k"]
) -> tuple[Array, ...]:
    """The error in predicting each row of `y` from its neighbours, its variance, and `sizes`.

    These give the likelihood. For a few columns, their derivative is quicker than that of
    `conditionals`, since it needs no second elimination. `blocks` is a pytree, such as a `Partial`.
    """
    found, missed = _with_errors(blocks, _chunks(indices), y)
    return _unchunked(len(y), missed, found.variances, found.sizes)


@errors.def_jvp
@full_precision
def _errors_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """They move by `uᵀ dy - sᵀ dA u` and `uᵀ dA u`, for `u = (-w, 1)` and `s = (A⁻¹ y, 0)`."""
    (blocks, indices, y), (d_blocks, _, d_y) = primals, tangents
    chunks = _chunks(indices)
    found, missed = _with_errors(blocks, chunks, y)
    rows, columns = np.triu_indices(chunks.shape[1])
    halves = np.where(rows == columns, 0.5, 1).astype(y.dtype)[:, None]

    def chunk(index: Array, weights: Array, solutions: list[Array]) -> tuple[Array, Array]:
        change = eqx.filter_jvp(lambda read: read(_filled(index)), (blocks,), (d_blocks,))[1]
        extend = lambda v, last: jnp.pad(-v, ((0, 1), (0, 0)), constant_values=last)
        u = extend(weights, 1)
        form = lambda v: jnp.sum(change * halves * (v[rows] * u[columns] + v[columns] * u[rows]), 0)
        forms = jnp.stack([form(u), *(form(extend(s, 0)) for s in solutions)], axis=1)
        return forms[:, 1:], forms[:, 0]

    d_missed, d_variances = jnp.zeros_like(missed), jnp.zeros_like(found.variances)
    if jax.tree.leaves(d_blocks):
        d_missed, d_variances = _each(chunk, chunks, found.weights, found.solutions)
    if d_y is not None:
        moved = d_y[_filled(chunks)]
        d_missed += moved[:, -1] - jnp.sum(found.weights[..., None] * moved[:, :-1], axis=1)
    changes = _unchunked(len(y), d_missed, d_variances, jnp.zeros_like(found.sizes))
    return _unchunked(len(y), missed, found.variances, found.sizes), changes


def _regress(a: Float[Array, "t c"], index: Int[Array, "s c"], sides: Any) -> Regression:
    """The last variable of each system on the others, and their solutions for more `sides`."""
    m, real = len(index) - 1, index[:-1] >= 0
    if not m:
        return Regression(a[:0], a[0], list(sides), a[0])
    rows, columns = np.triu_indices(m + 1)
    own = lax.stop_gradient(a)[np.flatnonzero(rows == columns)]
    level = rounding_level(m + 1, a.dtype)
    lower, pivots = _eliminate(lax.stop_gradient(a), jnp.where(real, level * own[:m], jnp.inf))
    gains = jnp.where(real & (pivots > level * own[:m]), 1 / pivots, 0)

    def product(v: Float[Array, "m c"]) -> Array:
        v = jnp.pad(v, ((0, 1), (0, 0)))
        halved = a * np.where(rows == columns, 0.5, 1).astype(a.dtype)[:, None]
        upper = jnp.zeros_like(v).at[rows].add(halved * v[columns])
        return upper.at[columns].add(halved * v[rows])[:m]

    last = a[np.flatnonzero(columns == m)]
    solve = lambda _, b: _substitute(lower, gains, b)
    weights, *solutions = (
        lax.custom_linear_solve(product, b, solve, symmetric=True) for b in (last[:m], *sides)
    )
    variance = last[m] - jnp.sum(last[:m] * weights, axis=0)
    size = own[m] + jnp.sum(lax.stop_gradient(weights) ** 2 * own[:m], axis=0)
    variance -= lax.stop_gradient(jnp.where(jnp.abs(variance) <= level * size, variance, 0))
    indefinite = jnp.any(real & (pivots < -(level**0.25) * own[:m]), axis=0)
    return Regression(weights, jnp.where(indefinite, -jnp.abs(variance), variance), solutions, size)


def _eliminate(a: Float[Array, "t c"], least: Float[Array, "m c"]) -> tuple[Array, Array]:
    """`L D Lᵀ` of the first m variables: the columns of `L` below its diagonal, and `D`.

    A variable whose pivot is not above `least` is left out.
    """
    m, count = least.shape

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, pivots = state

        def subtract(group: Array, v: Array) -> Array:
            for i in range(_AT_ONCE):
                k = group * _AT_ONCE + i
                v = v - at(lower, k) * (at(at(lower, k), j) * at(pivots, k))
            return v

        # Above the diagonal, this slice holds other entries, which are never used.
        v = lax.dynamic_slice_in_dim(a, j * m - j * (j - 1) // 2, m)
        v = lax.fori_loop(0, (j + _AT_ONCE - 1) // _AT_ONCE, subtract, v)
        pivot = at(v, j)
        v = jnp.where(
            jnp.arange(m)[:, None] > j, v * jnp.where(pivot > at(least, j), 1 / pivot, 0), 0
        )
        return put(lower, j, v), put(pivots, j, pivot)

    padded = m + -m % _AT_ONCE
    start = jnp.zeros_like(a, shape=(padded, m, count)), jnp.zeros_like(a, shape=(padded, count))
    lower, pivots = lax.fori_loop(0, m, step, start)
    return lower, pivots[:m]


def _substitute(lower: Float[Array, "_ m c"], gains: Array, b: Float[Array, "m c"]) -> Array:
    """`L⁻ᵀ (gains * L⁻¹ b)`."""
    m = len(b)
    b = gains * lax.fori_loop(0, m - 1, lambda j, b: b - at(lower, j) * at(b, j), b)
    back = lambda j, b: b - at(lower, m - j, axis=1)[:m] * at(b, m - j)
    return lax.fori_loop(1, m, back, b)
