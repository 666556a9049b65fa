"""Least squares from products with a matrix and its transpose, on many columns at once.

The method is that of Paige and Saunders (1982), "LSQR: an algorithm for sparse linear equations and
sparse least squares". It bidiagonalises `A` and never multiplies by `AᵀA`, so its rounding is that
of an orthogonal method. It starts from zero and stays in the row space, so it finds the shortest
solution.

Columns of unlike lengths slow it, and its tolerance overlooks the short ones. Scaling them mends
both, but changes which solution is the shortest. So that is done where there is only one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import reciprocal
from structops._core.errors import any_over_vmap
from structops.linalg._numerics.graded import column_gains
from structops.linalg._numerics.krylov.iterated import Iterated
from structops.linalg._numerics.norms import Map, column_scale, non_finite, probe, relative_norm

_SPREAD = 32  # Columns whose lengths differ by less are left as they are.


class _State(NamedTuple):
    x: Float[Array, "n k"]
    u: Float[Array, "m k"]
    v: Float[Array, "n k"]
    w: Float[Array, "n k"]  # The direction of the next move.
    alpha: Float[Array, " k"]
    pivot: Float[Array, " k"]
    left: Float[Array, " k"]  # The length of the residual.
    norm: Float[Array, " k"]  # A lower bound on that of `A`.
    active: Bool[Array, " k"]
    steps: Int[Array, ""]


class Columns(NamedTuple):
    """Those of a tall matrix. They are levelled by `gains` if they are spread and independent."""

    gains: Float[Array, " n"]
    are_spread: Bool[Array, ""]
    are_levelled: Bool[Array, ""]


def judge_columns(
    matmul: Map, rmatmul: Map, lengths: Float[Array, " n"], rows: int, aim: float, max_steps: int
) -> Columns:
    """They are independent if random vectors are found again from their images."""
    gains, are_spread = column_gains(lengths, rows, _SPREAD)
    d = gains[:, None]
    z = jnp.where(d > 0, jax.random.normal(jax.random.key(0), (len(d), 3), d.dtype), 0)

    def are_independent() -> Array:
        forth, back = lambda x: matmul(d * x), lambda y: d * rmatmul(y)
        return _length(lsqr(forth, back, forth(z), aim, max_steps).x - z).max() < aim**0.25

    passed = jax.lax.cond(any_over_vmap(are_spread), are_independent, lambda: are_spread)
    return Columns(gains, are_spread, are_spread & passed)


def levelled_lsqr(
    matmul: Map, rmatmul: Map, flipped: bool, columns: Columns, b: Array, aim: float, max_steps: int
) -> Iterated:
    """`lsqr` for the tall matrix that has these `columns`, or if `flipped` for its transpose.

    Where they are spread but stay so, a second pass fits the residual with levelled columns. That
    would not give the shortest solution, so it only shows whether the first overlooked anything.
    The transpose has no such test, so it fails if they are spread enough to hide one.
    """
    gains, are_spread, are_levelled = columns.gains[:, None], *columns[1:]
    d, doubt = jnp.where(are_levelled, gains, 1), are_spread & ~are_levelled
    if flipped:
        found = lsqr(lambda y: d * rmatmul(y), lambda x: matmul(d * x), d * b, aim, max_steps)
        hides = doubt & ((gains > 0) & (gains < jnp.finfo(b.dtype).eps ** 0.5 * gains.max())).any()
        return found._replace(residual=jnp.maximum(found.residual, hides))

    def run(d: Array, b: Array) -> Iterated:
        found = lsqr(lambda x: matmul(d * x), lambda y: d * rmatmul(y), b, aim, max_steps)
        return found._replace(x=d * found.x)

    def overlooked() -> Array:
        more = run(gains, b - matmul(found.x)).x
        fit = relative_norm(matmul(more), b)
        return jnp.maximum(fit, jnp.where(fit > 10 * aim, relative_norm(more, found.x), 0)) ** 2

    found = run(d, b)
    share = jax.lax.cond(any_over_vmap(doubt), overlooked, lambda: found.residual)
    return found._replace(residual=jnp.maximum(found.residual, jnp.where(doubt, share, 0)))


def lsqr(matmul: Map, rmatmul: Map, b: Float[Array, "m k"], aim: float, max_steps: int) -> Iterated:
    """Iterate until `|r| <= aim |b|`, or `|Aᵀ r| <= aim |A| |r|`, where `r = b - A x`.

    Either makes `x` the exact answer to a problem within `aim` of this one. The reported residual
    is the lesser ratio, computed afresh, and without what the rounding of `r` explains.
    """
    b = jax.lax.optimization_barrier(b)  # XLA would square a constant scale, and overflow.
    scale, eps = column_scale(b), float(jnp.finfo(b.dtype).eps)
    b = b / scale
    u, size = _unit(b)
    z = probe(len(b), b.dtype)[:, None]
    first = rmatmul(z)
    gain = 1 / column_scale(first)  # `A` times this has squares that neither overflow nor vanish.
    v, alpha = _unit(rmatmul(u) * gain)
    least = jnp.maximum(alpha, _length(first * gain) / _length(z))

    def step(s: _State) -> _State:
        u, beta = _unit(matmul(s.v) * gain - s.alpha * s.u)
        v, alpha = _unit(rmatmul(u) * gain - beta * s.v)
        inverse = reciprocal(jnp.hypot(s.pivot, beta))
        cos, sin = s.pivot * inverse, beta * inverse
        x = s.x + jnp.where(s.active, cos * s.left * inverse, 0) * s.w
        left, norm = sin * s.left, jnp.maximum(s.norm, jnp.hypot(s.alpha, beta))
        active = s.active & (left > aim / 2 * size) & (alpha * jnp.abs(cos) > aim / 2 * norm)
        w = jnp.where(active, v - sin * alpha * inverse * s.w, 0)
        return _State(x, u, v, w, alpha, -cos * alpha, left, norm, active, s.steps + 1)

    zero = jnp.zeros((), jnp.int32)
    start = _State(
        jnp.zeros_like(v), u, v, v, alpha, alpha, size, least, alpha > aim / 2 * least, zero
    )
    end = jax.lax.while_loop(lambda s: s.active.any() & (s.steps < max_steps), step, start)
    r = b - matmul(end.x) * gain
    left, slope = _length(r), _length(rmatmul(r) * gain) * reciprocal(end.norm)
    rounding = (8 + end.steps**0.5) * eps * (size + end.norm * _length(end.x))
    residual = jnp.minimum(
        left * reciprocal(size), jnp.maximum(slope - rounding, 0) * reciprocal(left)
    ).astype(b.dtype)
    broken = non_finite(first, left, slope)
    return Iterated(end.x * gain * scale, residual, jnp.zeros_like(end.active), end.steps, broken)


def _length(x: Float[Array, "n k"]) -> Float[Array, " k"]:
    return jnp.sqrt(jnp.sum(x * x, axis=0))


def _unit(x: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Float[Array, " k"]]:
    length = _length(x)
    return x * reciprocal(length), length
