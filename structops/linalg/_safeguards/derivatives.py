"""The derivatives of solves and quadratic forms, from `A x = b`. `factor` is a `Guarded`."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import full_precision, own_settings
from structops._core.derivatives import constant
from structops.linalg._numerics.norms import non_finite
from structops.linalg._protocol.report import checked
from structops.operators._base import Operator


def _change(op: Operator, tangent: Operator, x: Array) -> Array | None:
    """The derivative of `op @ x` along `tangent`; `None` where that is known to be zero."""
    if not jax.tree.leaves(tangent):
        return None
    return eqx.filter_jvp(lambda op: op._matmul(x), (op,), (tangent,))[1]


def linear_product(op: Operator) -> Callable[[Array], Array]:
    """`op._matmul` in a form that JAX can transpose, which one that checks a solve is not."""
    if not op._may_solve:
        return op._matmul
    return lambda v: jax.jvp(op._matmul, (jnp.zeros_like(v),), (v,))[1]


@eqx.filter_custom_jvp
def solution(factor: Any, b: Array, x: Array, held: Array | None) -> Array:
    """`x`, which solves `factor.op @ x = b`, with its derivatives of every order.

    Where they are `held`, `x` has passed a check of its own, and so must each derivative's solve.
    Those of an iteration always must.
    """
    return x


@solution.def_jvp
@full_precision
def _solution_jvp(primals: Any, tangents: Any) -> tuple[Array, Array | None]:
    (factor, b, x, held), (d_factor, d_b, _, _) = primals, tangents
    x = solution(factor, b, x, held)
    change = _change(factor.op, d_factor.op, x)
    if change is not None:
        d_b = -change if d_b is None else d_b - change
    if d_b is None:
        return x, None

    def run(v: Array, transposed: bool) -> Array:
        with own_settings():
            if factor.is_iterative:
                return checked(*constant(factor).run(v, transposed), member=factor)
            if held is None:
                x = constant(factor).run_unjudged(v, transposed)
            else:
                x, report = constant(factor).run(v, transposed)
                status = jnp.where(held & ~non_finite(v), report.status, 0)
                x = checked(x, report._replace(status=status), member=factor)
        # Any other failure of a direct method is that of the forward solve, whose report covers it.
        # It then gives zeros, which must not wipe out the NaN that the report puts in a cotangent.
        return jnp.where(jnp.isnan(v), v, x)

    return x, jax.lax.custom_linear_solve(
        linear_product(factor.op), d_b, lambda _, v: run(v, False), lambda _, v: run(v, True)
    )


@eqx.filter_custom_jvp
def forms(
    factor: Any,
    b: Float[Array, "n k+p"],
    x: Float[Array, "n k+p"],
    partners: Float[Array, "n p"],
    values: Float[Array, " k+p"],
) -> Float[Array, " k+p"]:
    """`values`, one for each column of `x = inv(A) @ b`, with derivatives from one product.

    The first k are quadratic forms: `d(bᵀ A⁻¹ b) = 2 xᵀ db - xᵀ dA x`. The last p estimate the
    log-determinant: `tr(A⁻¹ dA) = E[xᵀ dA v]` for partners with `E[b vᵀ] = I`.
    """
    return values


@forms.def_jvp
@full_precision
def _forms_jvp(primals: Any, tangents: Any) -> tuple[Array, Array | None]:
    (factor, b, x, partners, _), (d_factor, d_b, *_) = primals, tangents
    k = x.shape[1] - partners.shape[1]
    x = solution(factor, b, x, None)
    change = _change(factor.op, d_factor.op, jnp.concatenate([-x[:, :k], partners], axis=1))
    if d_b is not None:
        change = 2 * d_b if change is None else 2 * d_b + change
    return forms(*primals), None if change is None else jnp.sum(x * change, axis=0)
