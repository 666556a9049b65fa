"""A low-rank-plus-diagonal approximation `P` of a PSD operator, for CG and Lanczos.

The low-rank part is a Nyström approximation of the operator without its diagonal term, after
Frangella, Tropp and Udell (2023), "Randomized Nyström preconditioning". Where entries are cheap,
its columns are drawn a block at a time, favouring those whose diagonal is still unexplained. That
is a variant of Chen, Epperly, Tropp and Webber (2022), "Randomly pivoted Cholesky: practical
approximation of a kernel matrix with few entry evaluations". Otherwise the approximation comes from
one product with random signs. The draws have a fixed seed: they affect the speed, not the answer.

`P = D^½ (I + WᵀW) D^½` is applied through a square root. With `R Rᵀ = I + W Wᵀ`:

    F = I + Wᵀ (I + R)⁻¹ W      F Fᵀ = I + WᵀW      F⁻¹ = I - Wᵀ (I + R)⁻ᵀ R⁻¹ W      det F = det R

Woodbury's identity would take half the work, but its rounding grows with the condition number
and not with its square root, which in float32 can make `P⁻¹` indefinite.

With a short lengthscale or little noise, the low-rank part leaves far more than the noise. Then
`D` gives way to Vecchia's approximation `B⁻¹ D B⁻ᵀ` of all that is left, and `P` is
`B⁻¹ D^½ (I + WᵀW) D^½ B⁻ᵀ`. Since `det B = 1`, `log det P` is still exact. The values decide when
the program runs, and where they decide against neighbours, `B` is the identity.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core import folds
from structops._core.errors import any_over_vmap
from structops.linalg._numerics import lapack
from structops.linalg._numerics.krylov.remainder import NEIGHBORS, Features
from structops.linalg._numerics.neighbors.innovations import Innovations
from structops.linalg._numerics.norms import Map, non_finite
from structops.linalg._numerics.slices import at, put

BLOCK = 128  # About this many pivots are drawn at once, so that the work is matrix products.
_LOCAL = 8 * NEIGHBORS  # Where a row's correlations sum to less, neighbours need no more pivots.


class Preconditioner(eqx.Module):
    root: Float[Array, "n 1"]  # D^½
    w: Float[Array, "r n"]
    w_t: Float[Array, "n r"]  # A copy, since XLA's product with a transpose is four times slower.
    forward: Float[Array, "r r"]  # (I + R)⁻¹
    backward: Float[Array, "r r"]  # (I + R)⁻ᵀ R⁻¹
    logdet: Float[Array, ""]
    innovations: Innovations | None  # B
    has_neighbors: Bool[Array, ""] | None

    def __init__(
        self,
        features: Features,
        diagonal: Float[Array, " n"],
        near: tuple[Innovations, Bool[Array, ""]] | None = None,
    ) -> None:
        """From the low-rank part and `D`; with neighbours, also `B` and whether it is used."""
        self.innovations, self.has_neighbors = near or (None, None)
        # Bad input must be diagnosed by the iteration, so it must not spoil `P`.
        usable = (diagonal > 0) & jnp.isfinite(diagonal)
        self.root = jnp.sqrt(jnp.where(usable, diagonal, 1))[:, None]
        self.w, self.w_t, gram = self._whitened(features)
        eye = jnp.eye(len(gram), dtype=gram.dtype)
        r = lapack.cholesky_triangle(eye + gram)
        usable = ~non_finite(folds.diagonal(r))
        forward = lapack.solve_triangular(eye + r, eye)
        backward = lapack.solve_triangular(r, forward, transposed=True).T
        self.forward, self.backward = (jnp.where(usable, a, 0) for a in (forward, backward))
        roots = jnp.hstack([self.root[:, 0], jnp.where(usable, folds.diagonal(r), 1)])
        self.logdet = 2 * jnp.log(roots).sum()

    def _whitened(self, features: Features) -> tuple[Array, Array, Array]:
        """`W`, its transpose, and the upper triangle of `W Wᵀ`, from the blocks that are used."""
        blocks, n, width = features.blocks.shape

        def add_block(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            w, w_t, gram = state
            new = self._with_neighbors(Innovations.times, at(w_t, i)) / self.root
            new = jnp.where(jnp.isfinite(new), new, 0)
            w = put(w, i, new.T)
            add = lambda j, gram: jax.lax.dynamic_update_slice(
                gram, at(w, j) @ new, (j * width, i * width), allow_negative_indices=False
            )
            return w, put(w_t, i, new), jax.lax.fori_loop(0, i + 1, add, gram)

        # Every block that isn't zero is overwritten, so the features can start both `W` and `Wᵀ`.
        rank, w_t = blocks * width, features.blocks
        start = w_t.reshape(blocks, width, n), w_t, jnp.zeros((rank, rank), w_t.dtype)
        w, w_t, gram = jax.lax.fori_loop(0, features.used, add_block, start) if width else start
        w_t = jax.lax.optimization_barrier(w_t.swapaxes(0, 1).reshape(n, rank))
        return w.reshape(rank, n), w_t, gram

    def _with_neighbors(self, fn: Any, v: Float[Array, "n k"], **options: bool) -> Array:
        """`fn(B, v)`, or just `v` where `B` is the identity."""
        if self.has_neighbors is None:
            return v
        apply = lambda: fn(self.innovations, v, **options)
        return jax.lax.cond(any_over_vmap(self.has_neighbors), apply, lambda: v)

    def _update(self, middle: Float[Array, "r r"], v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.w_t @ (middle @ (self.w @ v))

    def solve(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`P⁻¹ v`."""
        v = self._with_neighbors(Innovations.times, v) / self.root
        v = v - self._update(self.backward, v)
        v = (v - self._update(self.backward.T, v)) / self.root
        return self._with_neighbors(Innovations.times, v, transposed=True)

    def color(self, white: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Turn columns of covariance `I` into columns of covariance `P`."""
        v = self.root * (white + self._update(self.forward, white))
        return self._with_neighbors(Innovations.substitute, v)


def pivoted(
    columns_at: Callable[[Array], Array],
    diagonal: Float[Array, " n"],
    gains: Float[Array, " n"],
    rank: int,
    may_stop: bool,
) -> tuple[Features, Float[Array, ""]]:
    """A low-rank part, and the mean share of the diagonal that it leaves.

    If it `may_stop`, it does so after a first block that explains little and has local rows.
    The `gains` turn entries into correlations.
    """
    n, dtype = len(diagonal), diagonal.dtype
    blocks = -(-rank // BLOCK)
    width = rank // blocks
    noise = jnp.asarray(np.pad(np.random.default_rng(0).gumbel(size=n), (blocks, 0), "wrap"), dtype)

    def add_block(state: tuple[Array, ...]) -> tuple[Array, ...]:
        i, _, low_rank, left, _, stopped = state
        # Adding Gumbel noise to log-weights and taking the largest samples without replacement.
        # The paper's weights are `left`; their cubes save a tenth of CG's steps. A greedy choice
        # would fill a block with neighbouring points.
        rolled = jax.lax.dynamic_slice_in_dim(noise, blocks - i, n, allow_negative_indices=False)
        _, pivots = jax.lax.top_k(3 * jnp.log(left) + rolled, width)
        explain = lambda j, columns: columns - at(low_rank, j) @ at(low_rank, j)[pivots].T
        given = columns_at(pivots).astype(dtype)
        columns = jax.lax.fori_loop(0, i, explain, given)
        floor = jnp.finfo(dtype).eps * folds.rough_sum(diagonal[pivots])
        # Under `vmap`, a member that has stopped adds zeros while the others go on.
        new = _whiten(columns[pivots], columns, jnp.where(stopped, jnp.inf, floor))
        left = jnp.maximum(left - jnp.sum(new**2, axis=1), 0)
        share = left @ gains**2 / n
        if may_stop:
            reach = jnp.sum(jnp.abs(columns) * jnp.outer(gains, gains[pivots])) / width
            stopped |= (i == 0) & (share > 0.5) & (reach < _LOCAL)
        more = (i + 1 < blocks) & any_over_vmap(~stopped)
        return i + 1, more, put(low_rank, i, new), left, share, stopped

    low_rank = jnp.zeros((blocks, n, width), dtype)
    start: Any = (
        jnp.int32(0),
        jnp.bool(True),
        low_rank,
        diagonal,
        jnp.ones((), dtype),
        jnp.bool(False),
    )
    used, _, low_rank, _, share, _ = jax.lax.while_loop(lambda state: state[1], add_block, start)
    return Features(low_rank, used), share


def sketched(matmul: Map, n: int, rank: int, dtype: Any) -> tuple[Features, Float[Array, ""]]:
    """A low-rank part from one product, and an estimate of the diagonal that it leaves."""
    eps = float(jnp.finfo(dtype).eps)
    signs = jax.random.rademacher(jax.random.key(0), (n, rank), dtype)
    sketch = matmul(signs)
    core = signs.T @ sketch
    low_rank = _whiten(core, sketch, eps * jnp.trace(core))
    # What is left is unknown here, so estimate it from the weakest direction found.
    strengths = jnp.sum(low_rank**2, axis=0)
    left = jnp.maximum(strengths.min() * rank / n, eps * strengths.max())
    return Features(low_rank[None], 1), left


def _whiten(
    core: Float[Array, "b b"], columns: Float[Array, "n b"], noise: Float[Array, ""]
) -> Float[Array, "n b"]:
    """`columns core^-½`, strongest first, without the directions that rounding made."""
    values, vectors = lapack.eigh(core)
    weights = jnp.where(values > noise, jax.lax.rsqrt(values), 0)
    return columns @ (vectors * weights[None])[:, ::-1]
