"""What the word that a whole matrix is PSD says of its parts."""

import jax.numpy as jnp

from structops._core.derivatives import constant
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import unscale


def with_definite_factors(op: Operator) -> Operator:
    """A PSD multiple of a Kronecker product, as a product of PSD factors. Else `op` itself.

    Each factor is definite, but perhaps negative. So those that are not declared pass their signs
    on to the last of them, which also takes the scale.
    """
    scale, core = unscale(op)
    if not (op.is_psd and isinstance(core, Kronecker) and core.sizes(0) == core.sizes(1)):
        return op
    factors = list(core.factors)
    if not (unknown := [i for i, f in enumerate(factors) if not f.is_psd]) or not len(op):
        return op
    *others, last = unknown
    for i in others:
        sign = jnp.where(constant(factors[i])._diagonal().sum() < 0, -1, 1).astype(op.dtype)
        factors[i], scale = _simplify.scale(factors[i], sign), scale * sign
    if others or core is not op:
        factors[last] = _simplify.scale(factors[last], scale)
    return at_least(Kronecker([at_least(f, Symmetry.PSD) for f in factors]), Symmetry.PSD)
