"""`f(A) x` for a symmetric `A`, by the Chebyshev series of `f` on an interval around the spectrum.

The error of the series on that interval bounds that of the product, for every `x`, and is measured
before any product is taken. The series is a polynomial in `A`, so its derivatives need no
eigenvalues. See Trefethen (2013), "Approximation theory and approximation practice".
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant, reciprocal
from structops.linalg._numerics.functions import Scalar, with_slope
from structops.linalg._numerics.krylov.ritz import MISS
from structops.linalg._numerics.loops import MOST_STEPS, repeated
from structops.linalg._numerics.norms import Map, Tolerance, non_finite, relative_norm

_NODES = MOST_STEPS  # The samples are one more. The last eighth of the terms shows the error.
_MOST_DEGREE = _NODES - _NODES // 8
_FINER = 512  # A function that looks flat is sampled so many times as often.
_FIRST_STEPS, _MOST_LANCZOS = 16, 4096

# The spectrum reaches the ends in the first row, and lies within those in the second.
Ends = Float[Array, "2 2"]


class Series(NamedTuple):
    coefficients: Float[Array, " terms"]
    degree: Int[Array, ""]
    error: Float[Array, ""]  # As a share of the size of `f` on the spectrum.
    resolved: Bool[Array, ""]


def _middle(ends: Float[Array, " 2"]) -> tuple[Array, Array]:
    """The centre and the radius of an interval, which has some width even for a single point."""
    centre = (ends[0] + ends[1]) / 2
    radius = jnp.maximum((ends[1] - ends[0]) / 2, 1e-3 * jnp.abs(centre))
    return centre, jnp.where(radius > 0, radius, 1e-2)


def _coefficients(samples: Float[Array, " nodes"]) -> Float[Array, " nodes"]:
    spectrum = jnp.fft.rfft(jnp.concatenate([samples, samples[-2:0:-1]])).real / _NODES
    return spectrum.at[:: len(samples) - 1].divide(2)


def _nodes(ends: Ends) -> Float[Array, " nodes"]:
    centre, radius = _middle(ends[1])
    return centre + radius * np.cos(np.arange(_NODES + 1) * np.pi / _NODES).astype(ends.dtype)


def series(f: Scalar, ends: Ends, rtol: float) -> Series:
    """The shortest series within `rtol`, or within what the rounding of the eigenvalues does."""
    dtype, x, (centre, radius) = ends.dtype, _nodes(ends), _middle(ends[0])
    eps, inside = float(jnp.finfo(dtype).eps), jnp.abs(x - centre) <= radius
    samples, slopes = with_slope(f, x)
    size = jnp.maximum(jnp.max(jnp.abs(samples) * inside), jnp.max(jnp.abs(f(ends[0]))))
    unit = jnp.where(size > 0, size, 1)
    samples, slopes = samples / unit, jnp.where(jnp.isfinite(slopes), slopes, 0) / unit
    noise = eps * (jnp.abs(samples) + jnp.max(jnp.abs(ends)) * jnp.abs(slopes))
    found = _coefficients(samples)
    tails = jnp.cumsum(found[::-1] ** 2) / 2
    floor = jnp.maximum((rtol / 100) ** 2, 4 * jnp.mean(noise**2))
    degree = jnp.clip(jnp.sum(tails > floor) - 1, 1, _MOST_DEGREE).astype(jnp.int32)
    rest = jnp.where(jnp.arange(len(x)) > degree, found, 0).at[-1].multiply(2)
    error = jnp.max(jnp.abs(jnp.fft.irfft(rest) * _NODES)) + 2 * eps * jnp.max(jnp.abs(samples))
    explained = jnp.minimum(16 * jnp.max(noise * inside), Tolerance.of(None, dtype).limit)
    resolved = (error <= jnp.maximum(rtol, explained)) & jnp.isfinite(size)
    return Series(found * unit, degree, error, resolved)


def is_falsely_flat(f: Scalar, ends: Ends) -> Bool[Array, ""]:
    """Whether `f` has one value at all the nodes but not between them, as a narrow window has."""
    samples, (centre, radius) = f(_nodes(ends)), _middle(ends[1])
    grid, is_flat = jnp.arange(_NODES, dtype=ends.dtype), (samples == samples[0]).all()

    def look(j: Array, differs: Array) -> Array:
        x = centre + radius * (2 * (grid + j.astype(ends.dtype) / _FINER) / _NODES - 1)
        return differs | (f(x) != samples[0]).any()

    count = jnp.where(is_flat, _FINER, 0).astype(jnp.int32)
    return lax.fori_loop(0 * count, count, look, jnp.zeros_like(is_flat))


def smooth_series(f: Scalar, change: Scalar, ends: Ends, rtol: float) -> Series:
    """A series whose slope is that of `f`, and which would resolve a `change` to `f`, or of scale.

    It integrates the series of the slope, which keeps its digits however little `f` varies.
    """
    x, fixed, whole = _nodes(ends), constant(f), jnp.stack([ends[1]] * 2)
    slope = lambda x: with_slope(fixed, x)[1]
    parts = [series(g, whole, rtol) for g in (fixed, slope, lambda x: x * slope(x), change)]
    samples, slopes = with_slope(f, x)
    c, order = _coefficients(slopes), np.arange(1, _NODES, dtype=x.dtype)
    later = _middle(ends[1])[1] * (c[:-2].at[0].multiply(2) - c[2:]) / (2 * order)
    found = jnp.concatenate([_coefficients(samples)[:1], later])
    _, degrees, errors, resolved = (jnp.stack(part) for part in zip(*parts, strict=True))
    return Series(found, degrees.max() + 2, errors.max(), resolved.all())


def series_product(
    matmul: Map, found: Series, ends: Ends, x: Float[Array, "n k"], differentiable: bool
) -> tuple[Float[Array, "n k"], Bool[Array, ""]]:
    """The product, and whether it is good. A term grows only if an eigenvalue lies outside."""
    centre, radius = _middle(ends[1])

    def step(j: Array, state: Any) -> Any:
        before, term, total = state
        after = jnp.where(j > 0, 2, 1) * (matmul(term) - centre * term) / radius - before
        return term, after, total + found.coefficients[j + 1] * after

    start = jnp.zeros_like(x), x, found.coefficients[0] * x
    count = jnp.where(found.resolved, found.degree, 0)
    _, last, total = repeated(step, start, count, differentiable)
    return total, found.resolved & ~jnp.any(relative_norm(*constant((last, x))) > 4)


class _Lanczos(NamedTuple):
    q: Float[Array, "n 1"]
    before: Float[Array, "n 1"]
    alphas: Float[Array, " most"]
    betas: Float[Array, " most+1"]  # The first is zero.
    unit: Float[Array, ""]
    steps: Int[Array, ""]
    ended: Bool[Array, ""]


def enclose(
    matmul: Map, start: Float[Array, "n 1"], f: Scalar, rtol: float, psd: bool, known: Ends | None
) -> Ends:
    """Ends that are tight enough for a short series of `f` if any are.

    Unless the `known` ones serve, Lanczos's recurrence runs from a random `start`, twice as far
    each time. Each end is the tighter of the two.
    """
    dtype, eps = start.dtype, float(jnp.finfo(start.dtype).eps)

    def step(s: _Lanczos) -> _Lanczos:
        w = matmul(s.q)
        unit = jnp.where(s.steps == 0, jnp.max(jnp.abs(w)), s.unit)
        w = w * reciprocal(unit) - s.betas[s.steps] * s.before
        alpha = jnp.vdot(s.q, w)
        w = w - alpha * s.q
        beta = jnp.linalg.norm(w)
        alphas, betas = s.alphas.at[s.steps].set(alpha), s.betas.at[s.steps + 1].set(beta)
        return _Lanczos(w * reciprocal(beta), s.q, alphas, betas, unit, s.steps + 1, ~(beta > eps))

    def further(state: Any) -> Any:
        goal = jnp.maximum(2 * state[0].steps, _FIRST_STEPS)
        s = lax.while_loop(lambda s: ~s.ended & (s.steps < goal), step, state[0])
        ends = _ends(s, len(start) ** 0.5 / MISS) * s.unit
        margin = 4 * eps * jnp.max(jnp.abs(ends[0]))
        ends = ends.at[1].add(jnp.stack([-margin, margin]))
        if known is not None:
            signs = jnp.array([[-1, 1], [1, -1]], dtype)
            ends = signs * jnp.maximum(signs * ends, signs * known)
        if psd:  # Its functions need not exist below zero.
            floor = jnp.where(ends[0, 0] >= -8 * margin, 0, -jnp.inf)
            ends = ends.at[:, 0].max(floor.astype(dtype))
        inner, outer = jnp.stack([ends[0]] * 2), ends
        found = jax.vmap(lambda ends: series(f, ends, rtol))(jnp.stack([inner, outer]))
        is_short = found.resolved[1] & (found.degree[1] <= 8 * s.steps)
        return s, ends, is_short | ~found.resolved[0] | s.ended | (s.steps >= _MOST_LANCZOS)

    zeros, no = jnp.zeros(_MOST_LANCZOS + 1, dtype), jnp.zeros((), bool)
    q, count = start / jnp.linalg.norm(start), jnp.zeros((), jnp.int32)
    state = _Lanczos(q, q, zeros[1:], zeros, zeros[0], count, no), jnp.zeros((2, 2), dtype), no
    if known is not None:
        found = series(f, known, rtol)
        state = state[0], known, found.resolved & (found.degree <= 8 * _FIRST_STEPS)
    s, ends, _ = lax.while_loop(lambda state: ~state[2], further, state)
    return jnp.where(non_finite(s.unit, s.betas), jnp.nan, ends)


def _ends(s: _Lanczos, enough: float) -> Ends:
    """By bisection, where the polynomials of the recurrence last change sign, and pass `enough`.

    At a point beyond their roots, the share of the start that lies further out is at most
    `1 / Σ p²`. A random start has about `1 / n` on each eigenvector.
    """
    signs = jnp.array([-1, 1], s.alphas.dtype)
    needed = jnp.array([[0], [enough**2]], s.alphas.dtype)

    def is_beyond(points: Ends) -> Bool[Array, "2 2"]:
        def step(j: Array, state: Any) -> Any:
            pivot, square, total, positive = state
            pivot = points - signs * s.alphas[j] - s.betas[j] ** 2 / pivot
            square = jnp.minimum(square * (pivot / s.betas[j + 1]) ** 2, enough**2)
            return pivot, square, total + square, positive & (pivot > 0)

        ones = jnp.ones_like(points)
        *_, total, positive = lax.fori_loop(
            0 * s.steps, s.steps, step, (ones, ones, ones, ones > 0)
        )
        return positive & (total >= needed)

    def halve(_: Any, bracket: Any) -> Any:
        middle = (bracket[0] + bracket[1]) / 2
        beyond = is_beyond(middle)
        return jnp.where(beyond, bracket[0], middle), jnp.where(beyond, middle, bracket[1])

    reach = jnp.full((2, 2), jnp.max(jnp.abs(s.alphas)) + 8 * jnp.max(s.betas))
    return signs * lax.fori_loop(0, jnp.finfo(reach.dtype).nmant + 4, halve, (-reach, reach))[1]
