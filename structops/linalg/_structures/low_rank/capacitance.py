"""The small matrix of Woodbury's identity, `C = I + Vᵀ L`, without the rounding of forming it.

Forming `Vᵀ L` squares the condition number of features that are unscaled or nearly dependent. So
where `C` is too ill-conditioned for its type, it is used only to find a change of basis that makes
it well conditioned, and is formed again from the features in that basis. The second pass is a
branch of the program, which costs nothing unless it is taken.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops._core.folds import largest, rough_sum
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import whitening_pair
from structops.linalg._protocol.report import Status
from structops.linalg._safeguards.fallback import if_needed
from structops.linalg._structures.dense.factor import LUFactor

_CHUNK_ENTRIES = 2**17


def trusted_growth(dtype: Any) -> float:
    """How many times its rounding a result may lose before a more careful method takes over."""
    return 100.0 if dtype == jnp.float32 else 1e6


class Capacitance(eqx.Module):
    """`factor` is that of `before @ M @ after`. `M` is `C`, or has `C` as its first block."""

    factor: LUFactor
    before: Float[Array, "r r"]
    after: Float[Array, "r r"]
    offset: Float[Array, ""]  # What the change of basis takes from the log-determinant.
    outcome: Int[Array, ""]

    def __init__(
        self,
        c: Float[Array, "r r"],
        v: Float[Array, "n r"],
        left: Float[Array, "n r"],
        scales: Float[Array, " r"],
        border: tuple[Array, Array, Array] | None = None,
    ) -> None:
        """`L` is `left * scales`. `M` is `[[C, border[0]], [border[1], border[2]]]`."""
        first = LUFactor(constant(c), margin=trusted_growth(c.dtype))
        rough = first.outcome == Status.SINGULAR
        eye, zero = jnp.eye(len(c), dtype=c.dtype), jnp.zeros((), c.dtype)
        usual = constant(c), eye, eye, zero, jnp.zeros((), bool)
        found = if_needed(rough, usual, _formed_again, *constant((c, v, left, scales)))
        accurate, self.before, self.after, self.offset, singular = found
        # Under `vmap`, these branches spare a well-conditioned batch two products and a second LU.
        anew = lambda: accurate + self.before @ (c - constant(c)) @ self.after
        m = jax.lax.cond(some := any_over_vmap(rough), anew, lambda: c)
        if border is None:
            found = jax.lax.cond(some, lambda: LUFactor(accurate), lambda: first)
            self.factor = eqx.tree_at(lambda factor: factor.op.a, found, m)
        else:
            blocks = [[m, self.before @ border[0]], [border[1] @ self.after, border[2]]]
            self.factor = LUFactor(jnp.block(blocks))
        self.outcome = jnp.where(singular, int(Status.SINGULAR), self.factor.outcome)

    def solve(self, b: Float[Array, "m k"]) -> Float[Array, "m k"]:
        """`M⁻¹ b`."""
        r, (before, after) = len(self.before), constant((self.before, self.after))
        x = self.factor.solve_unjudged(jnp.concatenate([before @ b[:r], b[r:]]))
        return jnp.concatenate([after @ x[:r], x[r:]])

    def logdet(self) -> Float[Array, ""]:
        return self.factor.logdet()[0] + constant(self.offset)


def _formed_again(c: Array, v: Array, left: Array, scales: Array) -> tuple[Array, ...]:
    """`before @ C @ after`, those two, the offset, and whether `C` is singular all the same."""
    (n, r), eps = v.shape, jnp.finfo(c.dtype).eps
    size = min(max(_CHUNK_ENTRIES // r, r), n)

    # Scale so that each pair of columns is balanced and the diagonal is about one.
    norms = jnp.stack([jnp.linalg.norm(v, axis=0), jnp.linalg.norm(left, axis=0) * jnp.abs(scales)])
    roots, (a, b) = jnp.sqrt(norms), norms[:, None]
    balance = jnp.where((a > 0) & (b > 0), roots / roots[::-1], 1)
    before, after, offset = whitening_pair(c, *(jnp.sqrt(1 + a * b) * balance))

    def add_chunk(i: Array, sums: Array) -> Array:
        start = jnp.minimum(i * size, n - size)  # The last chunk overlaps the one before.
        a, b = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (v, left))
        new = (start + jnp.arange(size) >= i * size)[:, None]
        return sums + (a @ before.T * new).T @ (b @ (scales[:, None] * after))

    inner = jax.lax.fori_loop(0, -(-n // size), add_chunk, jnp.zeros_like(c))
    accurate = before @ after + inner
    # Each entry is known to the rounding of its two terms. Only a downdate can cancel that far.
    scale = jnp.sqrt(rough_sum(jnp.abs(before * after.T), 1) + largest(jnp.abs(inner), 1))
    singular = ~(lapack.svd(accurate / jnp.outer(scale, scale))[1][-1] > 4 * eps)
    return accurate, before, after, offset, singular
