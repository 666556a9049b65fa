"""The largest eigenvalues of a symmetric operator, from its products alone.

The method is that of Wu and Simon (2000), "Thick-restart Lanczos method for large symmetric
eigenvalue problems". The basis is kept orthonormal, and a full one shrinks to its best vectors.

A block of `k` vectors or more holds every wanted copy of a repeated eigenvalue. A single vector
needs fewer products, but its Krylov space holds just one copy. So a second, short recurrence then
searches the rest of the space, and what it finds joins the next round.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from structops._core.derivatives import reciprocal
from structops._core.errors import any_over_vmap
from structops.linalg._numerics import lapack
from structops.linalg._numerics.norms import Map, non_finite

MISS = 1e-4  # A bound on the chance that a random vector hides an eigenvalue from a search.
_SHIFTS = 1024  # One random row, shifted by up to so many places, is the noise of every step.

# From the `k + 1` largest eigenvalues and the operator's norm, the residuals that `k` may have.
Allowed = Callable[[Float[Array, " k+1"], Float[Array, ""]], Float[Array, " k"]]


class Ritz(NamedTuple):
    """The eigenpairs, largest first, and the facts about them."""

    values: Float[Array, " k+1"]  # The last is a lower bound on the first that is left out.
    vectors: Float[Array, "n k"]
    norm: Float[Array, ""]  # The largest eigenvalue in size that was seen.
    residual: Float[Array, ""]  # Relative to `norm`.
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    non_finite: Bool[Array, ""]
    asymmetric: Bool[Array, ""]


class _Space(NamedTuple):
    """`A @ basis[:size].T = basis.T @ small[:, :size]`, in a `unit` that no square overflows in."""

    basis: Float[Array, "rows n"]  # The next block follows the first `size` rows, and then zeros.
    small: Float[Array, "rows rows"]
    size: Int[Array, ""]
    unit: Float[Array, ""]
    steps: Int[Array, ""]


class _State(NamedTuple):
    space: _Space
    values: Float[Array, " most"]
    weights: Float[Array, "most most"]
    couplings: Float[Array, "width most"]  # Each pair's residual, in the next block.
    norm: Float[Array, ""]
    residual: Float[Array, ""]
    rounds: Int[Array, ""]
    converged: Bool[Array, ""]
    asymmetric: Bool[Array, ""]


def basis_rows(k: int, width: int) -> int:
    """How many vectors the search for `k` eigenvalues holds, with blocks of this `width`."""
    return 2 * k + 25 if width == 1 else 6 * width


def largest_pairs(
    matmul: Map,
    like: Float[Array, " n"],
    k: int,
    width: int,
    key: PRNGKeyArray,
    allowed: Allowed,
    max_steps: Any,
    *,
    verify: bool = True,
) -> Ritz:
    """Iterate until the `k` largest have their `allowed` residuals. `width` is 1, or at least `k`.

    The recurrence gives the residuals. Where rounding could have misled it, fresh products check
    them and the symmetry, unless the caller does not ask to `verify` since it has a better test.
    """
    (n,), dtype, eps = like.shape, like.dtype, float(jnp.finfo(like.dtype).eps)
    most = basis_rows(k, width) - width
    index, kept = jnp.arange(most), most - width * ((most - k) // (2 * width))
    noise = jax.random.normal(key, (width, n + _SHIFTS), dtype) / n**0.5
    product = lambda rows, unit: matmul(rows.T).T * reciprocal(unit)
    is_sound = lambda s: jnp.isfinite(s.norm) & ~s.asymmetric & (s.space.steps < max_steps)

    def limits(values: Array, s: _State) -> Array:
        unit = s.space.unit
        found = allowed(values[: k + 1] * unit, s.norm * unit) * reciprocal(unit)
        return jnp.where(unit > 0, found, 1)

    def advance(s: _State) -> _State:
        """Some steps, and the eigenpairs of the small matrix. A long run looks at them rarely."""
        stride = width * jnp.minimum(1 + s.space.steps // 32, max_steps - s.space.steps)
        end = jnp.clip(s.space.size + stride, k + 1, most - width + 1)
        space = lax.while_loop(lambda a: a.size < end, lambda a: _step(matmul, noise, a), s.space)
        s, used = s._replace(space=space), index < space.size
        small = jnp.where(used[:, None], space.small[:most, :most], 0)
        broken, top = non_finite(space.small), jnp.max(jnp.abs(small))
        lopsided = (s.rounds == 0) & (jnp.max(jnp.abs(small - small.T)) > 1e-2 * top) & verify
        padding = jnp.where(used, 0, -2 * jnp.linalg.norm(small) - 1)
        small = jnp.triu(small) + jnp.triu(small, 1).T + jnp.diag(padding)
        values, weights = (a[..., ::-1] for a in lapack.eigh(jnp.where(broken, 0, small)))
        norm = jnp.maximum(s.norm, jnp.max(jnp.where(used, jnp.abs(values), 0)))
        couplings = lax.dynamic_slice_in_dim(space.small, space.size, width)[:, :most] @ weights
        residuals = jnp.linalg.norm(couplings[:, :k], axis=0)
        aims = jnp.maximum(limits(values, s._replace(norm=norm)) / 2, eps / 4 * norm)
        # A small residual alone would pass a random vector where nearly all eigenvalues are equal.
        settled = jnp.abs(values - s.values)[:k] <= jnp.maximum(2 * aims, 16 * eps * norm)
        return _State(
            space,
            values,
            weights,
            couplings,
            jnp.where(broken, jnp.nan, norm),
            residuals.max(),
            s.rounds,
            jnp.all(settled & (residuals <= aims)),
            lopsided & (space.unit > 0),
        )

    def cycle(s: _State) -> _State:
        """Fill the basis, and turn it into eigenvectors: all if they are done, or else the best."""
        has_room = lambda s: ~s.converged & is_sound(s) & (s.space.size + width <= most)
        s = lax.while_loop(has_room, advance, s)
        basis, small, size, unit, steps = s.space
        count = jnp.where(s.converged, size, jnp.minimum(size, kept))
        stays = index < count
        vectors = jnp.where(stays, s.weights, 0).T @ basis[:most]
        block = lax.dynamic_slice_in_dim(basis, size, width)
        space = _restarted(vectors, s.values, block, count, unit, steps)
        edge = jnp.pad(jnp.where(stays, s.couplings, 0), ((0, 0), (0, width)))
        small = lax.dynamic_update_slice_in_dim(space.small, edge, count, 0)
        return s._replace(space=space._replace(small=small))

    def measured(vectors: Array, unit: Array) -> tuple[Array, Array, Array]:
        values, vectors, residuals = best_in_span(lambda x: product(x.T, unit).T, vectors.T)
        return values[::-1], vectors.T[::-1], residuals.T[::-1]

    def round_(s: _State) -> _State:
        s = lax.while_loop(lambda s: ~s.converged & is_sound(s), cycle, s)
        basis, _, _, unit, steps = s.space
        values, vectors, bounds = s.values[:k], basis[:k], limits(s.values, s)
        start = jax.random.normal(jax.random.fold_in(key, s.rounds), (width, n), dtype)
        missed = jnp.zeros((), bool)
        if width < k:
            apart = values - values[-1] > jnp.maximum(bounds[-1], 16 * eps * s.norm)
            level = (3 * jnp.min(jnp.where(apart, values, values[0])) + values[-1]) / 4
            budget = jnp.where(s.converged & apart[0], max_steps - steps, 0)
            clear, taken = _is_clear(lambda q: product(q, unit), s, start, level, budget)
            missed, steps = s.converged & apart[0] & ~clear, steps + taken
        done, residual = s.converged & ~missed, s.residual
        if verify:
            is_worn = (s.rounds > 0) | (steps * width > 4 * most) | (width > 1)
            doubt = done & (is_worn | (bounds.min() < 32 * eps * s.norm))
            usual = values, vectors, jnp.zeros_like(vectors)
            fresh = lax.cond(any_over_vmap(doubt), lambda: measured(vectors, unit), lambda: usual)
            values, vectors, residuals = (
                jnp.where(doubt, *pair) for pair in zip(fresh, usual, strict=True)
            )
            lengths = jnp.linalg.norm(residuals, axis=1)
            excess = lengths - limits(s.values.at[:k].set(values), s)
            done, residual = done & (excess.max() <= 0), jnp.where(doubt, lengths.max(), residual)
            worst = residuals[jnp.argsort(-excess)[:width]]
            start = jnp.where(doubt, start.at[:k].set(worst), start)
        # Next comes the missed eigenvalue in place of the last, or else the worst residual.
        count, values = k - missed.astype(jnp.int32), s.values.at[:k].set(values)
        locked = jnp.where(index[:k, None] < count, vectors, 0)
        block = _orthonormal_to(locked, _unit_rows(start), jnp.ones((), bool))
        space = _restarted(
            jnp.pad(locked, ((0, most - k), (0, 0))), values, block, count, unit, steps
        )
        return s._replace(
            space=space, values=values, residual=residual, rounds=s.rounds + 1, converged=done
        )

    zero, no, square = jnp.zeros((), jnp.int32), jnp.zeros((), bool), jnp.zeros((most,) * 2, dtype)
    one, unknown = jnp.ones((), dtype), jnp.full(most, jnp.inf, dtype)
    first = _unit_rows(noise[:, _SHIFTS:])
    space = _restarted(jnp.zeros((most, n), dtype), unknown, first, zero, one, zero)
    s = _State(space, unknown, square, square[:width], one, one, zero, no, no)
    s = lax.while_loop(lambda s: ~s.converged & is_sound(s) & (s.rounds < 3 * k + 4), round_, s)
    unit = s.space.unit
    facts = s.residual / s.norm, s.space.steps, s.converged, ~jnp.isfinite(s.norm), s.asymmetric
    return Ritz(s.values[: k + 1] * unit, s.space.basis[:k].T, s.norm * unit, *facts)


def best_in_span(matmul: Map, span: Float[Array, "n k"]) -> tuple[Array, Array, Array]:
    """The ascending eigenvalues that a span holds, their vectors, and their residuals."""
    basis = lapack.orthonormalize(span)
    images = matmul(basis)
    small = basis.T @ images
    weights = lapack.eigh(jnp.where(non_finite(small), 0, small))[1]
    vectors, images = basis @ weights, images @ weights
    # Unlike the small matrix's eigenvalues, these quotients don't have the rounding of the largest.
    values = jnp.sum(vectors * images, axis=0) / jnp.sum(vectors * vectors, axis=0)
    return values, vectors, images - vectors * values[None]


def _restarted(
    vectors: Array, values: Array, block: Array, count: Array, unit: Array, steps: Array
) -> _Space:
    """The space of `count` eigenvectors, after which `vectors` is zero, and of the next `block`."""
    width = len(block)
    basis = lax.dynamic_update_slice_in_dim(jnp.pad(vectors, ((0, width), (0, 0))), block, count, 0)
    diagonal = jnp.where(jnp.arange(len(values)) < count, values, 0)
    return _Space(basis, jnp.diag(jnp.pad(diagonal, (0, width))), count, unit, steps)


def _step(matmul: Map, noise: Array, space: _Space) -> _Space:
    """One product. Noise of the size of its rounding lets a Krylov space that has ended go on."""
    basis, small, size, unit, steps = space
    (width, _), n, eps = noise.shape, basis.shape[1], float(jnp.finfo(basis.dtype).eps)
    w = matmul(lax.dynamic_slice_in_dim(basis, size, width).T).T
    unit = jnp.where(steps == 0, jnp.max(jnp.abs(w)), unit)
    w = w * reciprocal(unit)
    lengths = jnp.maximum(jnp.linalg.norm(w, axis=1, keepdims=True), eps)

    # Most of the product lies in the last two blocks. Without that, one pass is usually enough.
    first = jnp.maximum(size - width, 0)
    recent = lax.dynamic_slice_in_dim(basis, first, 2 * width)
    near = recent @ w.T
    w = w - near.T @ recent + eps * lengths * lax.dynamic_slice_in_dim(noise, steps % _SHIFTS, n, 1)
    far = basis @ w.T
    w = w - far.T @ basis
    cancelled = (jnp.sum(far**2) > jnp.sum(w**2) / 4) | (width > 1)
    block = _orthonormal_to(basis, _unit_rows(w), cancelled)

    place = lambda rows, at: lax.dynamic_update_slice_in_dim(jnp.zeros_like(far), rows, at, 0)
    column = far + place(near, first) + place(block @ w.T, size + width)
    return _Space(
        lax.dynamic_update_slice_in_dim(basis, block, size + width, 0),
        lax.dynamic_update_slice_in_dim(small, column, size, 1),
        size + width,
        unit,
        steps + 1,
    )


def _unit_rows(rows: Float[Array, "width n"]) -> Float[Array, "width n"]:
    if len(rows) == 1:
        return rows * reciprocal(jnp.linalg.norm(rows))
    return lapack.orthonormalize(rows.T).T


def _orthonormal_to(basis: Array, block: Array, needed: Bool[Array, ""]) -> Array:
    """An orthonormal `block`, with `basis` taken out again until that no longer cancels much."""

    def again(state: Any) -> Any:
        block, _, passes = state
        overlap = basis @ block.T
        return _unit_rows(block - overlap.T @ basis), jnp.sum(overlap**2) > 0.25, passes + 1

    return lax.while_loop(lambda state: state[1] & (state[2] < 4), again, (block, needed, 0))[0]


def _is_clear(
    product: Callable[[Array], Array], s: _State, start: Array, level: Array, budget: Array
) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """Whether the basis holds every eigenvalue above `level`, and the steps that showed it.

    The others are those of the Schur complement of `A - level` outside the basis. Lanczos's
    polynomials `p` for it change sign at `level` once they find one. Until then, the share of the
    random `start` that lies above `level` is at most `1 / p(level)²`, and one far under `1 / n`
    means that nothing does.
    """
    basis, _, size, _, _ = s.space
    inside, edge = (
        (jnp.arange(len(basis)) < size)[:, None],
        lax.dynamic_slice_in_dim(basis, size, 1),
    )
    outside = lambda q: q - jnp.where(inside, basis @ q.T, 0).T @ basis
    gain = jnp.sum(jnp.where(s.values < level, s.couplings[0] ** 2 / (level - s.values), 0))
    enough = basis.shape[1] ** 0.5 / MISS

    def step(state: Any) -> Any:
        q, before, beta, pivot, p, steps = state
        w = product(q) + gain * jnp.vdot(edge, q) * edge - beta * before
        alpha = jnp.vdot(q, w)
        w = outside(w - alpha * q)
        pivot, beta = level - alpha - beta**2 / pivot, jnp.linalg.norm(w)
        return w * reciprocal(beta), q, beta, pivot, p * pivot / beta, steps + 1

    one, q = jnp.ones_like(level), _unit_rows(outside(start))
    goes_on = lambda state: (state[4] > 0) & (state[4] < enough) & (state[5] < budget)
    *_, p, steps = lax.while_loop(goes_on, step, (q, q, 0 * one, one, one, jnp.zeros_like(budget)))
    return p >= enough, steps
