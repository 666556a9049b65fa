"""Squared distances between all pairs of a tile's points, which are stored feature-major.

Differences are exact to rounding, but take two operations a feature. The matrix product in
`|x|² + |y|² - 2 x·y` is faster, but cancels: its error is a few roundings of `|x|² + |y|²`. So each
tile is centred, and takes the product only if its points lie close enough to the centre.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from structops._core.errors import any_over_vmap
from structops._core.tiles import jvp_in
from structops.kernels._engine.loop import ACCELERATOR_AREA, lowers_for_cpu

FEW_FEATURES = 4  # Up to this many features, a matrix product saves nothing.
_MAX_UNROLLED = 32
_SMALL_TILE = 128**2  # Up to this many entries, it isn't worth compiling both methods.
_BLOCK = 2**18  # The most differences held at once on a CPU, for the sake of its cache.

# The largest squared distance from the centre, in lengthscales, at which a product is used. An
# entry then errs by under 100 roundings of the variance. Derivatives are not amplified by a solve.
_REACH_OF_VALUES = 64.0
_REACH_OF_DERIVATIVES = 1024.0

_Points = Float[Array, "d _"]

# Set only while `exact_if` traces one tile, so that each kernel need not pass the flag on.
_no_product: contextvars.ContextVar[Any] = contextvars.ContextVar("no_product", default=None)


def exact_if(entries: Callable[..., Array], shared: Any, *points: Any) -> Array:
    """`entries(shared[0], *points)`, with distances by differences if `shared[1]` is true.

    A tile holds both methods anyway, so a traced flag chooses between them at no cost in compiling.
    """
    token = _no_product.set(shared[1])
    try:
        return entries(shared[0], *points)
    finally:
        _no_product.reset(token)


def squared_distances(
    x: _Points, y: _Points, scale: Float[Array, "*d"], *, exact: bool, smooth: bool
) -> Float[Array, "r c"]:
    """`sum((scale * (x[:, i] - y[:, j])) ** 2)` for each `i` and `j`.

    With `exact`, the values come from differences. Unless the kernel is `smooth` in the squared
    distance at 0, where it would magnify any cancellation, values and derivatives both do.
    """
    distances, factor = factored_distances(x, y, scale, exact=exact, smooth=smooth)
    return factor * distances if scale.size == 1 else distances


def factored_distances(
    x: _Points, y: _Points, scale: Float[Array, "*d"], *, exact: bool, smooth: bool
) -> tuple[Float[Array, "r c"], Float[Array, ""]]:
    """`squared_distances` as a matrix, and a factor that it still lacks."""
    flag = _no_product.get()
    unit = jnp.asarray(1 if flag is None else jnp.where(flag, jnp.inf, 1), x.dtype)
    if scale.size == 1:  # The derivative in a single scale then needs no further pass.
        square = scale.reshape(()) ** 2
        return _distances(exact, smooth, x, y, None, unit * lax.stop_gradient(square)), square
    return _distances(exact, smooth, x, y, scale[:, None], unit), jnp.ones((), x.dtype)


def _unrolled(x: _Points, y: _Points, scale: Array | None) -> Array:
    """The distances by differences, as one elementwise expression.

    A sum over an axis would be ten times slower.
    """
    shape = x.shape[1], y.shape[1]
    terms = []
    for a in range(len(x)):
        # Indexing and operators would take twice as long to trace.
        left, right = (lax.slice_in_dim(p, a, a + 1) for p in (x, y))
        left = lax.broadcast_in_dim(lax.squeeze(left, [0]), shape, (0,))
        difference = lax.sub(left, lax.broadcast_in_dim(right, shape, (0, 1)))
        terms.append(lax.square(difference if scale is None else difference * scale[a, 0]))
    return functools.reduce(lax.add, terms) if terms else jnp.zeros(shape, x.dtype)


def _by_rows(x: _Points, y: _Points, scale: Array | None) -> Array:
    """The distances by differences, a few rows at a time, so the program doesn't grow with d."""

    def row(point: Array) -> Array:
        difference = point[:, None] - y
        return jnp.sum(lax.square(difference if scale is None else difference * scale), axis=0)

    block, most = (_BLOCK, 16) if lowers_for_cpu.get() else (4 * ACCELERATOR_AREA, x.shape[1])
    if x.shape[1] * y.size <= block:
        return jax.vmap(row)(x.T)
    rows = 2 ** (max(min(block // y.size, most), 1).bit_length() - 1)
    return lax.map(jax.checkpoint(row, prevent_cse=False), x.T, batch_size=rows)


def _centred(x: _Points, y: _Points, scale: Array | None) -> tuple[Array, Array, Array, Array]:
    """Both sets of points, centred and scaled, and their squared norms."""
    centre = lax.stop_gradient(jnp.mean(y, axis=1, keepdims=True))
    x, y = (p - centre if scale is None else (p - centre) * scale for p in (x, y))
    return x, y, jnp.sum(x * x, axis=0), jnp.sum(y * y, axis=0)


def _product(x: _Points, y: _Points, x_norms: Array, y_norms: Array) -> Array:
    left = jnp.vstack([-2 * x, x_norms, jnp.ones_like(x_norms)])
    right = jnp.vstack([y, jnp.ones_like(y_norms), y_norms])
    return jnp.matmul(left.T, right, precision="highest")


def _within(reach: float, unit: Array, x_norms: Array, y_norms: Array) -> Bool[Array, ""]:
    """Whether the points are near enough to the centre, in every member of a batch.

    It is enough that one of the two sets is near. A point of the other set that lies far out is
    also far from all of the first, so its distances are large beside the error.
    """
    a, b = lax.stop_gradient((unit * jnp.max(x_norms), unit * jnp.max(y_norms)))
    return ~any_over_vmap(~((jnp.minimum(a, b) <= reach) & jnp.isfinite(a + b)))


def _product_pays(x: _Points, y: _Points) -> bool:
    return len(x) > FEW_FEATURES and x.shape[1] * y.shape[1] > _SMALL_TILE


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _distances(
    exact: bool, smooth: bool, x: _Points, y: _Points, scale: Array | None, unit: Array
) -> Array:
    differences = _unrolled if len(x) <= _MAX_UNROLLED else _by_rows
    if exact or not smooth or not _product_pays(x, y):
        return differences(x, y, scale)
    centred = _centred(x, y, scale)
    near = _within(_REACH_OF_VALUES, unit, *centred[2:])
    return lax.cond(near, lambda: _product(*centred), lambda: differences(x, y, scale))


def _distances_jvp(exact: bool, smooth: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, scale, unit = primals
    out = _distances(exact, smooth, *primals)
    varied = [i for i, t in enumerate(tangents[:3]) if not isinstance(t, SymbolicZero | None)]

    def tangent(method: Callable[..., Array]) -> Array:
        return jvp_in(method, varied, (x, y, scale), [tangents[i] for i in varied])

    differences = _unrolled if len(x) <= FEW_FEATURES else _by_rows
    if not smooth or not _product_pays(x, y):
        return out, tangent(differences)
    near = _within(_REACH_OF_DERIVATIVES, unit, *_centred(x, y, scale)[2:])
    by_product = lambda *args: _product(*_centred(*args))
    return out, lax.cond(near, lambda: tangent(by_product), lambda: tangent(differences))


_distances.defjvp(_distances_jvp, symbolic_zeros=True)
