"""Which preconditioner an operator gets. `nystrom.py` has the method."""

from typing import Any

import jax
import jax.numpy as jnp

from structops.linalg._numerics.krylov.nystrom import BLOCK, Preconditioner, pivoted, sketched
from structops.linalg._numerics.krylov.remainder import Features, approximate_remainder
from structops.linalg._protocol.factor import product_flops
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values
from structops.operators._composites.sum import Sum, split_diagonal
from structops.operators._recognition.sparse import is_sparse
from structops.operators._sharding.devices import with_mesh
from structops.operators._structure import take

_MAX_RANK = 1024  # The largest default rank.
_MAX_ENTRIES = 2**26  # The default rank keeps `W` within this size, unless one block exceeds it.
_FEW_ROWS = 1024  # Up to this size, neighbours would save too little to be worth compiling.

# With neighbours, `D` is at least this share of what the low-rank part leaves on average. A pivot
# is explained in full, and without noise its column of `W` would swamp the others.
_LEAST_SHARE = 0.003
# Without neighbours, CG takes about 3 √c steps, where c is what the low-rank part leaves over the
# noise, times the rows for each pivot. Up to this c, they would save fewer steps than they cost.
_WORTHWHILE = 24


def preconditioner_for(
    op: Operator, rank: int | None, dtype: Any, neighbors: bool
) -> Preconditioner:
    """One of this `rank`, or of the default. Where they help, it may use `neighbors`."""
    n = op.matrix_shape[0]
    terms, last = split_diagonal(op)
    added, nothing = jnp.zeros(n, dtype), Features(jnp.zeros((1, n, 0), dtype), 0)
    if last is not None:
        added = jnp.maximum(added + diagonal_values(last).astype(dtype), 0)
    if not terms:
        return Preconditioner(nothing, added)
    rest = terms[0] if len(terms) == 1 else Sum(terms)
    sparse = is_sparse(rest)  # It has no low rank, and its diagonal is cheap.
    rank = 0 if sparse and rank is None else rank
    if rank is None:
        rank = min(n // 4, _MAX_RANK, max(_MAX_ENTRIES // n, BLOCK))
        rank = rank // BLOCK * BLOCK or rank
        if not rest._has_cheap_entries:
            rank = 0 if last is None else min(rank, BLOCK)
    rank = min(rank, n)

    eps = float(jnp.finfo(dtype).eps)
    if rest._has_cheap_entries or sparse:
        # The search reads every entry, so it suits only an operator whose products do too.
        neighbors &= not sparse and n > _FEW_ROWS and product_flops(rest) >= n * n
        diagonal = jnp.maximum(rest._diagonal().astype(dtype), 0)
        gains = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 0)
        columns = lambda pivots: take(rest, range(n), pivots)._dense()
        features, share = (
            pivoted(columns, diagonal, gains, rank, neighbors) if rank else (nothing, 1)
        )
        plain = added + diagonal * jnp.maximum(share, 10 * eps)
        if not neighbors:
            return Preconditioner(features, plain)
        noise = jnp.maximum(added, diagonal * jnp.maximum(_LEAST_SHARE * share, 30 * eps))
        pivots = jnp.asarray(features.used * features.blocks.shape[2], dtype)
        margin = jnp.maximum(_WORTHWHILE / n * pivots, 1)
        needed = jnp.sign(diagonal * share - margin * noise).sum() > 0  # For most variables.
        local = with_mesh(rest, None)
        block = lambda rows, columns: take(local, rows, columns)._dense()
        b, variances = approximate_remainder(needed, block, local._entries, gains, features, noise)
        return Preconditioner(features, jnp.where(needed, variances, plain), (b, needed))
    if not rank:
        return Preconditioner(nothing, jnp.ones(n, dtype))
    features, left = sketched(rest._matmul, n, rank, dtype)
    return Preconditioner(features, added + left)
