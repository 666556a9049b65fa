"""Lanczos quadrature of the logarithm, updated from the coefficients of CG.

Averaged over random probes `z`, `zᵀ log(A) z` estimates `log det A`. This is the stochastic Lanczos
quadrature of Ubaru, Chen and Saad (2017), "Fast estimation of tr(f(A)) via stochastic Lanczos
quadrature".

CG's step sizes `α` and ratios `β` define the Lanczos matrix `T`, and `zᵀ log(A) z` is close to
`|z|² log(T)₁₁`. That entry is an integral of resolvents:

    log(T)₁₁ = ∫ 1 / (1 + t) - (T + t)⁻¹₁₁ dt        over t > 0

Each step adds one positive term to `(T + t)⁻¹₁₁`, by a recurrence for the pivots of `T + t`. The
first term integrates to `-log α₁`, and the others by the trapezoid rule in `log t`, which is exact
to rounding. So nothing is stored or decomposed, and a Krylov space that ends early just stops
adding terms.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.folds import rough_sum

# The trapezoid rule's step in `log t`, and its nodes `t`, in units of the first entry of `T`.
_SPACING = 0.5
_NODES = np.exp(np.arange(-42, 30, _SPACING))[None]


class Quadrature(NamedTuple):
    """The running quadrature of k columns. `T` is divided by its first entry, `1 / unit`."""

    value: Float[Array, " k"]
    unit: Float[Array, " k"]
    shift: Float[Array, "k nodes"]  # The pivot of `T + t` minus the pivot of `T`.
    weight: Float[Array, "k nodes"]

    @staticmethod
    def start(like: Float[Array, " k"]) -> "Quadrature":
        zeros = jnp.zeros_like(like)
        shift = jnp.broadcast_to(_NODES.astype(like.dtype), (*like.shape, _NODES.shape[1]))
        return Quadrature(zeros, zeros, shift, jnp.ones_like(shift))

    def step(
        self, alpha: Float[Array, " k"], beta: Float[Array, " k"], active: Bool[Array, " k"]
    ) -> "Quadrature":
        t = jnp.asarray(_NODES, alpha.dtype)
        first = self.unit == 0
        unit = jnp.where(first, alpha, self.unit)
        unshifted, beta = (unit / alpha)[:, None], beta[:, None]
        ratio = unshifted / (unshifted + self.shift)  # Of the two pivots.
        term = _SPACING * rough_sum(t * ratio * self.weight, axis=1) * (alpha / unit)
        value = jnp.where(first, -jnp.log(alpha), self.value - term)
        return Quadrature(
            jnp.where(active, value, self.value),
            jnp.where(active, unit, self.unit),
            jnp.where(active[:, None], t + beta * ratio * self.shift, self.shift),
            jnp.where(active[:, None], self.weight * beta * ratio**2, self.weight),
        )
