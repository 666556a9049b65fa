"""Restarted GMRES on many columns at once.

The method is that of Saad and Schultz (1986), "GMRES: a generalized minimal residual algorithm for
solving nonsymmetric linear systems". Each column has its own Krylov basis, and the columns share
one matrix product a step. The true residual is computed after each cycle.

`jax.scipy.sparse.linalg.gmres` is not used: it reports neither failure nor steps, and under
`vmap` it makes the batched LAPACK calls that can hang.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops.linalg._numerics import lapack
from structops.linalg._numerics.krylov.iterated import Iterated, start_from
from structops.linalg._numerics.norms import Map, column_scale, non_finite, relative_norm


def gmres(
    matmul: Map,
    exact: Map,
    precondition: Map,
    b: Float[Array, "n k"],
    aim: float,
    max_steps: int,
    restart: int,
    guess: Float[Array, "n k"] | None = None,
) -> Iterated:
    """`exact` is the same product as `matmul`, without its shortcuts.

    `precondition` applies `P⁻¹` from the right, which leaves the residual the true one.
    """
    product = lambda v: matmul(precondition(v))
    scale = column_scale(b)
    b = b / scale
    target = aim / 2 * jnp.linalg.norm(b, axis=0)
    restart = min(restart, len(b), max_steps)
    unfinished = lambda residual, stalled: (residual > aim) & ~stalled

    def goes_on(state: Any) -> Bool[Array, ""]:
        _, _, residual, stalled, steps = state
        return unfinished(residual, stalled).any() & (steps < max_steps)

    def cycle(state: Any) -> Any:
        x, r, residual, stalled, steps = state
        active = unfinished(residual, stalled)
        update, left, taken = _cycle(product, r * active, target, restart, max_steps - steps)
        x = x + precondition(update)
        r = b - exact(x)
        new = relative_norm(r, b)
        # Rounding has taken over where the true residual no longer follows the predicted one.
        stalled |= active & (new > residual / 2) & (jnp.linalg.norm(r, axis=0) > 2 * left)
        return x, r, new, stalled, steps + jnp.maximum(taken, 1)

    x, known = start_from(exact, b, None if guess is None else guess / scale)
    residual = relative_norm(b - known, b)
    start = x, b - known, residual, jnp.zeros_like(residual, bool), jnp.zeros((), jnp.int32)
    x, _, residual, stalled, steps = jax.lax.while_loop(goes_on, cycle, start)
    return Iterated(x * scale, residual, stalled, steps, non_finite(residual))


def _cycle(
    matmul: Map, r: Float[Array, "n k"], target: Float[Array, " k"], size: int, budget: Array
) -> tuple[Float[Array, "n k"], Float[Array, " k"], Int[Array, ""]]:
    """The best update in a Krylov space of up to `size`, its predicted residual, and the steps.

    Givens rotations, accumulated in `q`, turn the Hessenberg matrix into `triangle`.
    """
    n, k = r.shape
    norm = jnp.linalg.norm(r, axis=0)
    safe = lambda x: jnp.where(x > 0, x, 1)
    eye = lambda m: jnp.broadcast_to(jnp.eye(m, dtype=r.dtype), (k, m, m))

    def step(state: Any) -> Any:
        j, basis, q, triangle, lengths, active = state
        w = matmul(basis[:, j].T).T
        magnitude = jnp.linalg.norm(w, axis=1)
        h = jnp.zeros((k, size + 1), r.dtype)
        for _ in range(2):  # A second pass restores the orthogonality lost to rounding.
            overlap = jnp.einsum("kjn,kn->kj", basis, w)
            w, h = w - jnp.einsum("kjn,kj->kn", basis, overlap), h + overlap
        below = jnp.linalg.norm(w, axis=1)
        h = jnp.einsum("kij,kj->ki", q, h)
        pivot = jnp.hypot(h[:, j], below)
        active &= ~(pivot <= jnp.finfo(r.dtype).eps * magnitude)
        cos = jnp.where(active, h[:, j] / safe(pivot), 1)[:, None]
        sin = jnp.where(active, below / safe(pivot), 0)[:, None]
        upper, lower = q[:, j], q[:, j + 1]
        q = q.at[:, j].set(cos * upper + sin * lower).at[:, j + 1].set(cos * lower - sin * upper)
        column = jnp.where(active[:, None], h.at[:, j].set(pivot)[:, :size], triangle[:, :, j])
        basis = basis.at[:, j + 1].set(w / safe(below)[:, None] * active[:, None])
        going = active & (norm * jnp.abs(q[:, j + 1, 0]) > target)
        return j + 1, basis, q, triangle.at[:, :, j].set(column), lengths + active, going

    basis = jnp.zeros((k, size + 1, n), r.dtype).at[:, 0].set((r / safe(norm)).T)
    start = jnp.zeros((), jnp.int32), basis, eye(size + 1), eye(size), jnp.zeros(k, int), norm > 0
    goes_on = lambda state: (state[0] < jnp.minimum(size, budget)) & state[-1].any()
    steps, basis, q, triangle, lengths, _ = jax.lax.while_loop(goes_on, step, start)

    rotated = norm[:, None] * q[:, :, 0]
    used = jnp.where(jnp.arange(size) < lengths[:, None], rotated[:, :size], 0)
    solve = lambda a, v: lapack.solve_triangular(a, v[:, None], lower=False)[:, 0]
    update = jnp.einsum("kjn,kj->nk", basis[:, :size], jax.vmap(solve)(triangle, used))
    return update, jnp.abs(rotated[jnp.arange(k), lengths]), steps
