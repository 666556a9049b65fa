"""Run a jaxpr with each element of its small arrays as a scalar of its own.

Under `vmap(vmap(...))` a sum over features is a loop that XLA's CPU compiler doesn't vectorise.
Written out, all of a kernel is one elementwise expression, which is ten times faster. An equation
that has no rule here runs as it was written.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from structops._core.tracing import nested
from structops._core.tracing.jaxprs import bind, equations_within, read, run_equations
from structops.kernels._engine.exp import exp

_MAX_ELEMENTS = 64
_MAX_PRODUCTS = 320

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n sign
    sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def run_unrolled(
    eqns: Sequence[Any],
    inputs: dict[Any, Any],
    results: Sequence[Any],
    changed: dict[Any, Callable[..., Array]] | None = None,
) -> list[Any]:
    """The values of `results`, after running `eqns` on the variables in `inputs`.

    A variable in `changed` is that function of its equation's operands instead.
    """
    # These arrays came from an equation without a rule. Taking them apart again gains nothing.
    whole: set[Any] = set()

    def apply(eqn: Any, args: Sequence[Any]) -> list[Any]:
        if changed and eqn.outvars and eqn.outvars[0] in changed:
            return [changed[eqn.outvars[0]](*map(_roll, args))]
        variables = (atom for atom in eqn.invars if not isinstance(atom, Literal))
        if whole.isdisjoint(variables) and (rule := _rule(eqn)):
            return [rule(eqn, *map(_unroll, args))]
        whole.update(variable for variable in eqn.outvars if variable.aval.shape)
        return _apply(eqn, *map(_roll, args))

    values = run_equations(eqns, inputs, apply)
    return [_roll(read(values, result)) for result in results]


def has_roots(jaxpr: Any) -> bool:
    eqns = equations_within(getattr(jaxpr, "jaxpr", jaxpr))
    return any(eqn.primitive.name in ("sqrt", "pow") for eqn in eqns)


def _is_unrolled(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _build(shape: Sequence[int], element: Callable[[Any], Any]) -> np.ndarray:
    out = np.empty(shape, object)
    for index in np.ndindex(*shape):
        out[index] = element(index)
    return out


def _unroll(value: Any) -> np.ndarray:
    if _is_unrolled(value):
        return value
    return _build(np.shape(value), lambda index: value[index] if index else value)


def _roll(value: Any) -> Any:
    if not _is_unrolled(value):
        return value
    return jnp.stack(list(value.flat)).reshape(value.shape) if value.ndim else value[()]


@jax.custom_jvp
def safe_sqrt(x: Array) -> Array:
    return lax.sqrt(x)


@safe_sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative of a square root, taken to be 0 at 0.

    A distance of 0 stays 0 when the hyperparameters move, or when both points move together.
    """
    (x,), (tangent,) = primals, tangents
    return safe_sqrt(x), tangent * _slope_of_sqrt(x)


def _slope_of_sqrt(x: Array) -> Array:
    return jnp.where(x == 0, 0, 0.5 / lax.sqrt(jnp.where(x == 0, 1, x)))


# A root inside a loop or a branch has the slope 0 at 0 too. Nothing restores its curvature, so its
# second derivative there is NaN.
_inner_slope = jax.custom_jvp(_slope_of_sqrt)
_inner_slope.defjvp(lambda x, t: (_inner_slope(*x), t[0] * (-0.5 * _inner_slope(*x) / x[0])))
_inner_sqrt = jax.custom_jvp(lambda x: lax.sqrt(x))
_inner_sqrt.defjvp(lambda x, t: (_inner_sqrt(*x), t[0] * _inner_slope(*x)))


def _run_inner(body: Any, *args: Any) -> list[Any]:
    def apply(eqn: Any, args: Sequence[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name not in ("sqrt", "pow") or not jnp.issubdtype(
            eqn.outvars[0].aval.dtype, jnp.floating
        ):
            return bind(eqn, args)
        if name == "sqrt" or (isinstance(eqn.invars[1], Literal) and args[1] == 0.5):
            return [_inner_sqrt(args[0])]
        return _apply(eqn, *args)

    return nested.run_changed(body, args, _holds_roots, apply=apply)


def _holds_roots(eqn: Any) -> bool:
    return any(map(has_roots, nested.bodies(eqn)))


def _pow(x: Array, power: Array) -> Array:
    """`x ** power`, where a fractional power has the derivative 0 at 0, as a root has."""
    root_of_zero = (x == 0) & (power > 0) & (power != jnp.floor(power))
    return jnp.where(root_of_zero, 0, lax.pow(jnp.where(root_of_zero, 1, x), power))


def _apply(eqn: JaxprEqn, *args: Any) -> list[Any]:
    name = eqn.primitive.name
    if _holds_roots(eqn):
        return nested.again(eqn, _run_inner, list(args))
    replacement: Any = {"exp": exp, "sqrt": safe_sqrt, "pow": _pow}.get(name)
    if replacement and all(jnp.issubdtype(jnp.result_type(arg), jnp.floating) for arg in args):
        return [replacement(*args)]
    return bind(eqn, args)


def _rule(eqn: Any) -> Callable[..., np.ndarray] | None:
    """The function that applies `eqn` element by element, if there is one and it is worth it."""
    name = eqn.primitive.name
    sizes = [getattr(atom.aval, "size", 0) for atom in [*eqn.invars, *eqn.outvars]]
    if name == "dot_general":
        (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
        products = sizes[2] * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
        return _dot if not batch and 0 < products <= _MAX_PRODUCTS else None
    if not all(0 < size <= _MAX_ELEMENTS for size in sizes):
        return None
    if name in _ELEMENTWISE:
        return _elementwise
    if name in _REDUCTIONS:
        return _reduce
    return _MOVES.get(name)


def _elementwise(eqn: Any, *args: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*args)
    return _build(spread[0].shape, lambda index: _apply(eqn, *(a[index] for a in spread))[0])


def _reduce(eqn: Any, arg: np.ndarray) -> np.ndarray:
    axes, combine = eqn.params["axes"], _REDUCTIONS[eqn.primitive.name]
    arg = np.moveaxis(arg, axes, range(arg.ndim - len(axes), arg.ndim))
    shape = eqn.outvars[0].aval.shape
    return _build(shape, lambda index: functools.reduce(combine, arg[(*index, ...)].flat))


def _dot(eqn: Any, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    aval = eqn.outvars[0].aval
    axes = eqn.params["dimension_numbers"][0]
    left, right = (
        np.moveaxis(arg, summed, range(len(summed))).reshape(
            math.prod(arg.shape[axis] for axis in summed), -1
        )
        for arg, summed in zip((left, right), axes, strict=True)
    )

    def element(index: tuple[int, int]) -> Array:
        factors = zip(left[:, index[0]], right[:, index[1]], strict=True)
        terms = (jnp.asarray(a, aval.dtype) * jnp.asarray(b, aval.dtype) for a, b in factors)
        return functools.reduce(jnp.add, terms)

    return _build((left.shape[1], right.shape[1]), element).reshape(aval.shape)


def _broadcast(eqn: Any, arg: np.ndarray) -> np.ndarray:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    new = tuple(axis for axis in range(len(shape)) if axis not in kept)
    return np.broadcast_to(np.expand_dims(arg, new), shape)


def _slice(eqn: Any, arg: np.ndarray) -> np.ndarray:
    strides = eqn.params["strides"] or (1,) * arg.ndim
    cuts: Any = map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides)
    return arg[tuple(cuts)] if arg.ndim else arg


def _reshape(eqn: Any, arg: np.ndarray) -> np.ndarray:
    return arg.transpose(eqn.params["dimensions"] or range(arg.ndim)).reshape(
        eqn.params["new_sizes"]
    )


_MOVES: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda eqn, *args: np.concatenate(args, eqn.params["dimension"]),
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda eqn, arg: arg.squeeze(eqn.params["dimensions"]),
    "transpose": lambda eqn, arg: arg.transpose(eqn.params["permutation"]),
}
