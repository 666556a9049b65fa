"""Functions of a stored matrix, with their derivatives, and the exponential by products."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap
from structops.linalg._numerics.eigenvectors import Ties, dense_eigh
from structops.linalg._numerics.loops import MOST_STEPS, repeated
from structops.linalg._numerics.norms import Map, relative_norm

Scalar = Callable[[Array], Array]  # A function of each entry.

_DOUBTFUL = 0.05  # The share of an exponential that rounding may change.


def with_slope(f: Scalar, x: Array) -> tuple[Array, Array]:
    return jax.jvp(f, (x,), (jnp.ones_like(x),))


def divided_differences(f: Scalar, a: Array, b: Array) -> Array:
    """`(f(a) - f(b)) / (a - b)`, which is the mean slope of `f` between them.

    Where Simpson's rule for that mean agrees with the quotient to its rounding, the rule is taken.
    """
    (at_a, slope_a), (at_b, slope_b) = with_slope(f, a), with_slope(f, b)
    mean = (slope_a + 4 * with_slope(f, (a + b) / 2)[1] + slope_b) / 6
    sizes = jnp.abs(at_a) + jnp.nan_to_num(jnp.abs(a * slope_a), posinf=0) + jnp.abs(at_b)
    gap, eps = a - b, float(jnp.finfo(mean.dtype).eps)
    near = jnp.abs(mean * gap - (at_a - at_b)) <= 8 * eps * jnp.max(sizes)
    near |= jnp.abs(gap) <= 16 * eps * jnp.abs(a)
    return jnp.where(near, mean, (at_a - at_b) / jnp.where(near, 1, gap))


def known_function(
    f: Scalar, a: Float[Array, "n n"], values: Array, vectors: Array
) -> Float[Array, "n n"]:
    """`f(a)`, from the eigenpairs of `a`, with derivatives in `a` and in the pytree `f`."""
    return _function(f, a, *dense_eigh(Ties(True), a, values, vectors))


@eqx.filter_custom_jvp
def _function(f: Scalar, a: Array, values: Array, vectors: Array) -> Array:
    found = (vectors * f(values)[None]) @ vectors.T
    return found / 2 + found.T / 2


@_function.def_jvp
@full_precision
def _function_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The formula of Daleckii and Krein. Only a second derivative needs those of the eigenpairs."""
    (f, a, values, vectors), (d_f, d_a, _, _) = primals, tangents
    change = jnp.zeros_like(a)
    if d_a is not None:
        weights = divided_differences(f, values[:, None], values[None])
        change = weights * (vectors.T @ ((d_a + d_a.T) / 2) @ vectors)
    if jax.tree.leaves(d_f):
        own = eqx.filter_jvp(lambda f: f(values), (f,), (d_f,))[1]
        change = change if own is None else change + jnp.diag(own)
    return _function(*primals), vectors @ change @ vectors.T


def dense_exponential(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`exp(a)`, or NaN where the rounding of `a`'s entries decides it, as a second run shows."""
    found, fixed, eps = _by_squaring(a), constant(a), float(jnp.finfo(a.dtype).eps)
    doubt = eps * len(a) * jnp.max(jnp.abs(fixed)) > _DOUBTFUL / 16

    def differs() -> Array:
        signs = jax.random.rademacher(jax.random.key(0), a.shape, a.dtype)
        change = _by_squaring(fixed + eps * signs * fixed) - constant(found)
        return doubt & ~(jnp.max(jnp.abs(change)) <= _DOUBTFUL * jnp.max(jnp.abs(constant(found))))

    return found * jnp.where(jax.lax.cond(any_over_vmap(doubt), differs, lambda: doubt), jnp.nan, 1)


def _by_squaring(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """By Taylor's series for `a / 2ˢ`, and `s` squarings. It solves no system.

    The norms of powers set `s`, as in Al-Mohy and Higham (2009), "A new scaling and squaring
    algorithm for the matrix exponential". They can be far smaller than the powers of the norm.
    A diagonal entry that is near 1 is held as its difference from 1, which keeps the slow rates of
    a stiff matrix.
    """
    norm = lambda x: jnp.max(jnp.sum(jnp.abs(x), axis=0))
    fixed = constant(a)
    size = jnp.maximum(norm(fixed), 1)
    unit = fixed / size
    cube = unit @ unit @ unit
    rate = jnp.maximum(norm(cube) ** (1 / 3), norm(cube @ unit) ** (1 / 4))
    rate = size * jnp.maximum(rate, jnp.finfo(a.dtype).tiny ** (1 / 4))
    count = jnp.where(rate > 1, jnp.ceil(jnp.log2(rate)), 0)
    x = a * jnp.where(count <= 64, 0.5**count, jnp.nan)
    square = x @ x
    powers, fourth = [jnp.eye(len(a), dtype=a.dtype), x, square, square @ x], square @ square
    four_terms: Any = lambda j: sum(
        p / float(math.factorial(4 * j + i)) for i, p in enumerate(powers) if i or j
    )
    last = 4 if a.dtype == jnp.float64 else 2
    total = four_terms(last)
    for j in reversed(range(last)):
        total = four_terms(j) + fourth @ total

    def squared(_: Array, state: Any) -> Any:
        ones, rest = state
        near = (jnp.abs(ones - 1 + jnp.diagonal(constant(rest))) < 0.5).astype(a.dtype)
        rest = rest + jnp.diag(ones - near)
        return near, rest @ rest + (near[:, None] + near[None]) * rest

    start, count = (jnp.ones_like(fixed[0]), total), jnp.minimum(count, 64).astype(jnp.int32)
    ones, rest = repeated(squared, start, count, True, (8, 8))
    return rest + jnp.diag(ones)


def exponential_product(
    matmul: Map, centre: Array, radius: Array, x: Float[Array, "n k"], differentiable: bool
) -> tuple[Float[Array, "n k"], Int[Array, ""], Bool[Array, ""]]:
    """`exp(A) x` for `|A - centre|` near `radius`, the products taken, and whether it is good.

    It takes short steps in time, each by a Taylor series, as in Al-Mohy and Higham (2011),
    "Computing the action of the matrix exponential". The last term of each must be negligible.
    """
    reach, degree, small = (5.0, 34, 1e-12) if x.dtype == jnp.float64 else (2.5, 17, 2e-6)
    count = jnp.maximum(jnp.ceil(radius / reach), 1)

    def add_term(state: Any, j: Array) -> Any:
        term = (matmul(state[0]) - centre * state[0]) / (count * j)
        return (term, state[1] + term), None

    def step(_: Array, state: Any) -> Any:
        x, good = state
        (last, total), _ = jax.lax.scan(add_term, (x, x), jnp.arange(1, degree + 1, dtype=x.dtype))
        is_large = relative_norm(*constant((last, x))) > small
        return total * jnp.exp(centre / count), good & ~is_large.any()

    fits = count <= MOST_STEPS
    steps = jnp.where(fits, count, 0).astype(jnp.int32)
    x, good = repeated(step, (x, fits), steps, differentiable)
    return x, steps * degree, good
