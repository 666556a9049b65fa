"""Keeping the infinite cost of an outcome that carries no weight out of the derivatives.

The model must see an outcome whose probability is 0 if that probability has a derivative. Its cost
then has a cotangent of zero, and zero times infinity is NaN. So no derivative passes through a
number that isn't finite, and the loss gets derivatives of NaN if it isn't finite itself.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, Bool, Float

from structops._core.arrays import is_traced, usual_promotion
from structops.stochastic._trace.nested import Rewrite, bind_in_context, is_models_own

_BILINEAR = {"dot_general", "conv_general_dilated"}
_NONLINEAR = {
    *("mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2"),
    *("expm1", "log", "log1p", "lgamma", "digamma", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "acosh", "atanh", "erf_inv"),
}


def _may_spread(eqn: JaxprEqn) -> bool:
    """Whether `eqn` multiplies a tangent by something that may not be finite."""
    name = eqn.primitive.name
    if name == "custom_jvp_call":
        name = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    if name not in _BILINEAR and name not in _NONLINEAR and name not in ("xlogy", "xlog1py"):
        return False
    if name == "mul" and any(isinstance(x, Literal) and np.isfinite(x.val) for x in eqn.invars):
        return False
    return _is_float(eqn.outvars[0].aval)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _contained(eqn: JaxprEqn, args: Sequence[Any], constants: Container[Any]) -> list[Any]:
    """`constants` are the variables that the model computes from literal numbers alone."""
    apply, name = lambda *args: bind_in_context(eqn, args)[0], eqn.primitive.name
    if not is_traced(args):
        return [apply(*args)]
    if name in _BILINEAR:
        return [_product(apply, *args)]
    if len(args) == 1:
        return [_unary(apply, 2.0 if name == "acosh" else 0.5, *args)]
    fixed = apply(*jax.lax.stop_gradient(args))
    is_fixed = [isinstance(x, Literal) or x in constants for x in eqn.invars]
    if name == "div" and is_fixed[1]:  # The compiler decides such a test, and drops the branches.
        finite = jnp.abs(args[1]) > 0
    elif name == "mul" and any(is_fixed):
        finite = jnp.isfinite(args[is_fixed.index(True)])
    else:
        finite = jnp.isfinite(fixed)
    held = lambda x: jnp.where(finite, x, jax.lax.stop_gradient(x))
    moves = [is_traced(x) and _is_float(x) and not c for x, c in zip(args, is_fixed, strict=True)]
    moved = apply(*(held(x) if m else x for x, m in zip(args, moves, strict=True)))
    return [jnp.where(finite, moved, fixed)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _unary(apply: Callable[[Array], Array], smooth_at: float, x: Array) -> Array:
    return apply(x)


@_unary.defjvp
def _unary_jvp(apply: Any, smooth_at: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    finite = jnp.isfinite(result := _unary(apply, smooth_at, *primals))
    change = jax.jvp(apply, [jnp.where(finite, primals[0], smooth_at)], [*tangents])[1]
    return result, jnp.where(finite, change, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(apply: Callable[..., Array], a: Array, b: Array) -> Array:
    return apply(a, b)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(apply: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    a, b = (jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)) for x in primals)
    pairs = [(tangents[0], b), (a, tangents[1])]
    terms = [apply(*pair) for pair in pairs if SymbolicZero not in map(type, pair)]
    return _product(apply, *primals), functools.reduce(jnp.add, terms)


CONTAIN = Rewrite(_may_spread, _contained, is_models_own)


def exposed(loss: Float[Array, ""], failed: Bool[Array, ""], inputs: Sequence[Any]) -> Array:
    """`loss`, whose derivatives in all these inputs are NaN if it `failed`."""
    inputs = [x for x in inputs if is_traced(x) and _is_float(x)]
    return _exposed(loss, failed, inputs) if inputs else loss


@jax.custom_jvp
def _exposed(loss: Array, failed: Array, inputs: list[Array]) -> Array:
    return loss


@functools.partial(_exposed.defjvp, symbolic_zeros=True)
@usual_promotion()
def _exposed_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    loss, failed, (change, _, changes) = _exposed(*primals), primals[1], tangents
    if isinstance(change, SymbolicZero):
        return loss, change
    moves = sum(t.sum().astype(loss.dtype) for t in changes if not isinstance(t, SymbolicZero))
    return loss, change + jnp.where(failed, moves, 0) * jnp.where(failed, jnp.nan, 0.0)
