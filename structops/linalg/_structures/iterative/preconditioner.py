"""Which preconditioner an operator gets: the user's, or one that `nystrom.py` builds."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops._core.unchecked import unchecked
from structops.linalg._numerics.krylov.nystrom import BLOCK, Preconditioner, pivoted, sketched
from structops.linalg._numerics.krylov.remainder import Features, approximate_remainder
from structops.linalg._protocol.factor import Factor, product_flops
from structops.linalg._protocol.plan import Plan
from structops.linalg._protocol.report import Status, first_failure
from structops.linalg._safeguards.verdicts import is_asymmetric
from structops.linalg._structures.products import TransposedFactor
from structops.operators._base import Operator
from structops.operators._composites.scaled import diagonal_values
from structops.operators._composites.sum import Sum, split_diagonal
from structops.operators._matrices.derivative import has_derivative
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
# An operator whose products take at most so many operations a row stores little, as for an FFT.
_QUICK_FLOPS = 16


class Given(eqx.Module):
    """The user's preconditioner `P`, with the methods of a built one. It is a constant."""

    factor: Factor
    outcome: Int[Array, ""]
    root: Operator | None  # These two serve only a log-determinant.
    logdet: Float[Array, ""] | None
    is_symmetric: bool = eqx.field(static=True)

    @unchecked
    def __init__(self, p: Operator, op: Operator, plan: Plan, *, for_cg: bool) -> None:
        if p.shape != op.shape:
            raise ValueError(
                f"preconditioner must have op's shape, {op.shape}, but got shape {p.shape}."
            )
        p, own = constant(p), plan.of(plan.dtype, False, logdet=True, kept=True)
        self.factor, self.is_symmetric = own.factor(p), p.is_symmetric
        self.root = self.logdet = None
        failed = self.factor.status() != 0
        if for_cg and not p.is_symmetric:
            failed |= is_asymmetric(p, plan.dtype)
        if for_cg and plan.key is not None:
            (self.root, first), (self.logdet, second) = own.root(p), self.factor.logdet()
            failed |= first.then(second).status != 0
        self.outcome = first_failure((failed, Status.BAD_PRECONDITIONER))

    @unchecked
    def solve(self, v: Float[Array, "n k"], transposed: bool = False) -> Float[Array, "n k"]:
        """`P⁻¹ v`. Its report is not needed, since the iteration's own residual is checked."""
        flips = transposed and not self.is_symmetric
        return (TransposedFactor(len(v), self.factor) if flips else self.factor).solve(v)[0]

    @unchecked
    def color(self, white: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Turn columns of covariance `I` into columns of covariance `P`."""
        return self.root._matmul(white)  # type: ignore[union-attr]


def _without_diagonal(op: Operator) -> Operator | None:
    terms = split_diagonal(op)[0]
    return None if not terms else terms[0] if len(terms) == 1 else Sum(terms)


def _default_rank(op: Operator) -> int:
    n, rest = len(op), _without_diagonal(op)
    if rest is None or is_sparse(rest):  # It has no low rank.
        return 0
    rank = min(n // 4, _MAX_RANK, max(_MAX_ENTRIES // n, BLOCK))
    rank = rank // BLOCK * BLOCK or rank
    if rest._has_cheap_entries:
        return rank
    return 0 if split_diagonal(op)[1] is None else min(rank, BLOCK)


def deferred_rank(op: Operator) -> int:
    """The default rank, if that is worth building only where CG proves slow without it; else 0.

    That is so where a column costs about a product. A product that reads n² numbers is another
    matter, since many columns share that work.
    """
    n, rest = len(op), _without_diagonal(op)
    if rest is None:
        return 0
    if rest._has_cheap_entries:
        is_costly = n > _FEW_ROWS and product_flops(rest) <= _QUICK_FLOPS * n
    else:
        is_costly = has_derivative(rest) or product_flops(rest) < n * n
    return _default_rank(op) if is_costly else 0


def preconditioner_for(
    op: Operator, rank: int | None, dtype: Any, neighbors: bool
) -> Preconditioner:
    """One of this `rank`, or of the default. Where they help, it may use `neighbors`."""
    n, rest, last = len(op), _without_diagonal(op), split_diagonal(op)[1]
    added, nothing = jnp.zeros(n, dtype), Features(jnp.zeros((1, n, 0), dtype), 0)
    if last is not None:
        added = jnp.maximum(added + diagonal_values(last).astype(dtype), 0)
    if rest is None:
        return Preconditioner(nothing, added)
    sparse = is_sparse(rest)  # Its diagonal is cheap.
    rank = min(_default_rank(op) if rank is None else rank, n)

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
