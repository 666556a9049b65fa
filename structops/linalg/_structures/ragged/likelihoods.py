"""The quadratic forms and the log-determinant of each segment of a symmetric ragged kernel.

This is the training step of many small GPs, arranged to compile little for each size of tile. A
tile only calls LAPACK and returns rows. The sums and the verdicts of `CholeskyFactor` are then
taken once for all segments, and a derivative, which factorises again, repeats none of them.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops._core.folds import diagonal
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import probe
from structops.linalg._protocol.factor import Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import check_likelihood
from structops.linalg._safeguards.verdicts import (
    definiteness,
    error_bar,
    logdet_rounding,
    status_of,
)
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.function import each_matrix
from structops.ragged._segments import add_up
from structops.ragged._tile_loop import By, Tile

# Finer steps save less in padding than they cost to compile. 31 is the last size whose inverse
# needs no parts to stay on one thread.
SIZES = (16, 31, 48, 80, *(size << shift for shift in range(20) for size in (128, 192)))

_LARGEST_CONSTANT = 256  # An identity up to this size is stored in the program, to spare a kernel.


def likelihoods(op: Any, y: Float[Array, "n k"]) -> Quadratic:
    """The results in the type of `y`, which may have no columns. Failed segments have zeros."""
    found = _values(*constant((op, y)))
    inv_quad, logdet = _with_derivatives(op, y, found.x, found[:2])
    return found._replace(inv_quad=inv_quad, logdet=logdet)


def _rows(tile: Tile, a: Array, y: Array) -> list[Array]:
    """The diagonal, the pivots' roots, a probe, and for it and `y` both substitutions' results."""
    a = a.astype(y.dtype) + ((tile.rows[:, None] == tile.rows) & ~tile.row_mask[:, None])
    lower, own = lapack.cholesky_triangle(a), diagonal(a)[:, None]
    z = probe(len(a), y.dtype)[:, None]
    b = jnp.hstack([z * jnp.sqrt(own), y])
    half = lapack.on_one_thread(lambda b: lapack.solve_triangular(lower, b), b)
    x = lapack.on_one_thread(lambda b: lapack.solve_triangular(lower, b, transposed=True), half)
    return [jnp.hstack([own, diagonal(lower)[:, None], z, half, x, a @ x])]


def _values(op: RaggedBlocks, y: Float[Array, "n k"]) -> Quadratic:
    layout, k, eps = op.rows, y.shape[1], jnp.finfo(y.dtype).eps
    (rows,) = each_matrix(op, _rows, [(By.ROW, y)], [By.ROW], SIZES)
    ends = np.cumsum([1, 1, 1, 1, k, 1, k, 1])
    own, roots, z, _, half, w, x, _, product = jnp.split(rows, ends, axis=1)
    units, sides = jnp.sqrt(own), jnp.hstack([y - product, y])
    w, faults = w * units, ~jnp.isfinite(own)
    sizes = jnp.hstack([w, half, sides, sides / units]) ** 2
    terms = [faults, 2 * jnp.log(roots), (units / roots) ** 2, z * w, sizes]
    sums = add_up(jnp.hstack(terms), layout)
    faults, logdet, inverse_pivots, along, length = (sums[:, i] for i in range(5))
    inv_quad, *squares = (sums[:, 5 + i * k : 5 + (i + 1) * k] for i in range(5))

    lengths = layout.lengths.astype(y.dtype)
    least = jnp.where(lengths > 0, along / length, 1)
    verdict = first_failure(*definiteness(least, (1 + jnp.sqrt(lengths)) * eps))
    plain, scaled = (
        jnp.where(jnp.isfinite(r), jnp.where(r == 0, 0, r / b), jnp.inf)
        for r, b in (squares[:2], squares[2:])
    )
    status = check_likelihood(verdict, jnp.sqrt(jnp.fmin(plain, scaled)))
    stderr = error_bar(verdict, logdet_rounding(verdict, inverse_pivots, along), lengths)
    report = Report.exact(status, y.dtype)._replace(stderr=stderr)
    return Quadratic(
        jnp.where(verdict[:, None] > 0, 0, inv_quad),
        jnp.where(status_of(verdict, int(Status.NOT_POSITIVE)) == 0, logdet, 0),
        _finite(x),
        report.after(first_failure(((faults > 0) | layout._failed, Status.NON_FINITE))),
    )


def _finite(x: Array) -> Array:
    """Zeros in place of NaN, since the derivatives of a failed segment must be finite too."""
    return jnp.where(jnp.isnan(x), 0, x)


@eqx.filter_custom_jvp
def _with_derivatives(op: RaggedBlocks, y: Array, x: Array, values: tuple[Array, Array]) -> Any:
    """`values`, given the `x` that solves for `y`."""
    return values


@_with_derivatives.def_jvp
def _with_derivatives_jvp(primals: Any, tangents: Any) -> Any:
    def task(tile: Tile, a: Array, shift: Array, y: Array, x: Array) -> tuple[Array, Array]:
        return _moving(a.astype(y.dtype), shift.astype(y.dtype) + ~tile.row_mask, y, x)

    def both(op: RaggedBlocks, y: Array) -> tuple[Array, ...]:
        shift = jnp.zeros(len(y), y.dtype) if op.shift is None else op.shift
        inputs = [(By.ROW, rows) for rows in (shift, y, constant(primals[2]))]
        return tuple(each_matrix(op.replace(shift=None), task, inputs, [By.SEGMENT] * 2, SIZES))

    values = _with_derivatives(*primals)
    if not jax.tree.leaves(tangents[:2]):
        return values, (None, None)
    return values, eqx.filter_jvp(both, primals[:2], tangents[:2])[1]


@jax.custom_jvp
def _moving(a: Float[Array, "n n"], shift: Array, y: Array, x: Array) -> tuple[Array, Array]:
    """Zeros, with the derivatives of the quadratic forms and logdet of `a + diag(shift)`."""
    return jnp.zeros(y.shape[1], y.dtype), jnp.zeros((), y.dtype)


@functools.partial(_moving.defjvp, symbolic_zeros=True)
@full_precision
def _moving_jvp(primals: Any, tangents: Any) -> Any:
    (a, shift, y, x), (d_a, d_shift, d_y, _) = primals, tangents
    zeros = d_forms, d_logdet = _moving(*primals)
    x, inverse = _solutions(a + jnp.where(jnp.eye(len(a), dtype=bool), shift[:, None], 0), y, x)
    if not isinstance(d_a, SymbolicZero):
        d_forms, d_logdet = -jnp.sum(x * (d_a @ x), axis=0), jnp.sum(inverse * d_a)
    if not isinstance(d_shift, SymbolicZero):
        d_forms -= jnp.sum(x * x * d_shift[:, None], axis=0)
        d_logdet += jnp.sum(diagonal(inverse) * d_shift)
    if not isinstance(d_y, SymbolicZero):
        d_forms += 2 * jnp.sum(x * d_y, axis=0)
    return zeros, (d_forms, d_logdet)


@jax.custom_jvp
def _solutions(a: Float[Array, "n n"], y: Float[Array, "n k"], x: Array) -> tuple[Array, Array]:
    """`x`, which solves for `y`, and the inverse of `a`, with derivatives of every order."""
    make = np.eye if len(a) <= _LARGEST_CONSTANT else jnp.eye
    lower, eye = lapack.cholesky_triangle(a), jnp.asarray(make(len(a), dtype=a.dtype))
    half = lapack.on_one_thread(lambda b: lapack.solve_triangular(lower, b), eye)
    # A product is several times quicker than a second substitution, if its rows are contiguous.
    half = jax.lax.optimization_barrier(half.T)
    return x, _finite(jnp.matmul(half, half.T, precision="highest"))


@_solutions.defjvp
@full_precision
def _solutions_jvp(primals: Any, tangents: Any) -> Any:
    (a, y, _), (d_a, d_y, _) = primals, tangents
    found, lower = _solutions(*primals), lapack.cholesky_triangle(a)

    def solve(_: Any, b: Array) -> Array:
        x = lapack.on_one_thread(lambda b: lapack.cholesky_solve(lower, b), b)
        return jnp.where(jnp.isnan(b), b, _finite(x))

    sides = jnp.hstack([d_y - d_a @ found[0], -d_a @ found[1]])
    changes = jax.lax.custom_linear_solve(lambda v: a @ v, sides, solve, symmetric=True)
    return found, tuple(jnp.split(changes, [y.shape[1]], axis=1))
