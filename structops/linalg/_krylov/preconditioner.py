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

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core import folds
from structops._core.errors import any_over_vmap
from structops.linalg import _lapack
from structops.linalg._factors.base import product_flops
from structops.linalg._neighbors.innovations import Innovations
from structops.linalg._neighbors.remainder import NEIGHBORS, Features, approximate_remainder
from structops.linalg._neighbors.slices import at, put
from structops.linalg._report import non_finite
from structops.linalg._sparse.kinds import is_sparse
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values
from structops.operators._composites.sum import Sum, split_diagonal
from structops.operators._structure import take

_BLOCK = 128  # About this many pivots are drawn at once, so that the work is matrix products.
_MAX_RANK = 1024  # The largest default rank.
_MAX_ENTRIES = 2**26  # The default rank keeps `W` within this size, unless one block exceeds it.
_FEW_ROWS = 1024  # Up to this size, neighbours would save too little to be worth compiling.
_LOCAL = 8 * NEIGHBORS  # Where a row's correlations sum to less, neighbours need no more pivots.
# With neighbours, `D` is at least this share of what the low-rank part leaves on average. A pivot
# is explained in full, and without noise its column of `W` would swamp the others.
_LEAST_SHARE = 0.003
# Without neighbours, CG takes about 3 √c steps, where c is what the low-rank part leaves over the
# noise, times the rows for each pivot. Up to this c, they would save fewer steps than they cost.
_WORTHWHILE = 24


class Preconditioner(eqx.Module):
    root: Float[Array, "n 1"]  # D^½
    w: Float[Array, "r n"]
    w_t: Float[Array, "n r"]  # A copy, since XLA's product with a transpose is four times slower.
    forward: Float[Array, "r r"]  # (I + R)⁻¹
    backward: Float[Array, "r r"]  # (I + R)⁻ᵀ R⁻¹
    logdet: Float[Array, ""]
    innovations: Innovations | None  # B
    has_neighbors: Bool[Array, ""] | None

    def __init__(self, op: Operator, rank: int | None, dtype: Any, neighbors: bool = False) -> None:
        features, diagonal, near = _approximate(op, rank, dtype, neighbors)
        self.innovations, self.has_neighbors = near or (None, None)
        # Bad input must be diagnosed by the iteration, so it must not spoil `P`.
        usable = (diagonal > 0) & jnp.isfinite(diagonal)
        self.root = jnp.sqrt(jnp.where(usable, diagonal, 1))[:, None]
        self.w, self.w_t, gram = self._whitened(features)
        eye = jnp.eye(len(gram), dtype=dtype)
        r = _lapack.cholesky_triangle(eye + gram)
        usable = ~non_finite(folds.diagonal(r))
        forward = _lapack.solve_triangular(eye + r, eye)
        backward = _lapack.solve_triangular(r, forward, transposed=True).T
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


def _approximate(
    op: Operator, rank: int | None, dtype: Any, neighbors: bool
) -> tuple[Features, Float[Array, " n"], tuple[Innovations, Bool[Array, ""]] | None]:
    """The low-rank part and `D`; and if `neighbors` may be used, `B` and whether they are."""
    n = op.matrix_shape[0]
    terms, last = split_diagonal(op)
    added, nothing = jnp.zeros(n, dtype), Features(jnp.zeros((1, n, 0), dtype), 0)
    if last is not None:
        added = jnp.maximum(added + diagonal_values(last).astype(dtype), 0)
    if not terms:
        return nothing, added, None
    rest = terms[0] if len(terms) == 1 else Sum(terms)
    sparse = is_sparse(rest)  # It has no low rank, and its diagonal is cheap.
    rank = 0 if sparse and rank is None else rank
    if rank is None:
        rank = min(n // 4, _MAX_RANK, max(_MAX_ENTRIES // n, _BLOCK))
        rank = rank // _BLOCK * _BLOCK or rank
        if not rest._has_cheap_entries:
            rank = 0 if last is None else min(rank, _BLOCK)
    rank = min(rank, n)

    eps = float(jnp.finfo(dtype).eps)
    if rest._has_cheap_entries or sparse:
        # The search reads every entry, so it suits only an operator whose products do too.
        neighbors &= not sparse and n > _FEW_ROWS and product_flops(rest) >= n * n
        diagonal = jnp.maximum(rest._diagonal().astype(dtype), 0)
        gains = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 0)
        features, share = _pivoted(rest, diagonal, gains, rank, neighbors) if rank else (nothing, 1)
        plain = added + diagonal * jnp.maximum(share, 10 * eps)
        if not neighbors:
            return features, plain, None
        noise = jnp.maximum(added, diagonal * jnp.maximum(_LEAST_SHARE * share, 30 * eps))
        pivots = jnp.asarray(features.used * features.blocks.shape[2], dtype)
        margin = jnp.maximum(_WORTHWHILE / n * pivots, 1)
        needed = jnp.sign(diagonal * share - margin * noise).sum() > 0  # For most variables.
        b, variances = approximate_remainder(needed, rest, gains, features, noise)
        return features, jnp.where(needed, variances, plain), (b, needed)
    if not rank:
        return nothing, jnp.ones(n, dtype), None
    signs = jax.random.rademacher(jax.random.key(0), (n, rank), dtype)
    sketch = rest._matmul(signs)
    core = signs.T @ sketch
    low_rank = _whiten(core, sketch, eps * jnp.trace(core))
    # The unexplained diagonal is unknown here, so estimate it from the weakest direction found.
    strengths = jnp.sum(low_rank**2, axis=0)
    left = jnp.maximum(strengths.min() * rank / n, eps * strengths.max())
    return Features(low_rank[None], 1), added + left, None


def _pivoted(
    op: Operator, diagonal: Float[Array, " n"], gains: Float[Array, " n"], rank: int, may_stop: bool
) -> tuple[Features, Float[Array, ""]]:
    """A low-rank part, and the mean share of the diagonal that it leaves.

    If it `may_stop`, it does so after a first block that explains little and has local rows.
    The `gains` turn entries into correlations.
    """
    n, dtype = len(diagonal), diagonal.dtype
    blocks = -(-rank // _BLOCK)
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
        given = take(op, range(n), pivots)._dense().astype(dtype)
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


def _whiten(
    core: Float[Array, "b b"], columns: Float[Array, "n b"], noise: Float[Array, ""]
) -> Float[Array, "n b"]:
    """`columns core^-½`, strongest first, without the directions that rounding made."""
    values, vectors = _lapack.eigh(core)
    weights = jnp.where(values > noise, jax.lax.rsqrt(values), 0)
    return columns @ (vectors * weights[None])[:, ::-1]
