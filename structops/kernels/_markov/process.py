"""Kernels on times, as a model in lanes; and their products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision, own_settings, promoted
from structops.kernels._engine.prepare import result_dtype
from structops.kernels._features import features, split_finite
from structops.kernels._markov.lanes import Lanes, dot, flip, linearly, recur, times_of
from structops.kernels._markov.model import (
    LARGEST_STATE,
    Model,
    Term,
    is_markov,
    state_size,
    terms_of,
)
from structops.kernels._stationary import Matern12

# A product by tiles is quicker while each point has fewer entries than this, times the square of
# the state's size. It also compiles sooner, so it keeps the smallest matrices.
_ENTRIES_A_POINT, _FEWEST_ENTRIES = 64, 2**22


class Part(NamedTuple):
    """Some terms of a kernel, with their times. The parts of a sum have equal times."""

    terms: list[Term]
    times: Float[Array, " n"]


def finite(values: Array) -> Array:
    """`values`, with 0 for any that are not finite, which a recurrence would carry everywhere."""
    return jnp.where(jnp.isfinite(values), values, 0)


def model_of(parts: list[Part], lanes: Lanes) -> Model:
    return Model.of([(part.terms, lanes.gaps(finite(part.times))) for part in parts], lanes.fresh)


def with_model(fn: Callable[..., Any], parts: list[Part], lanes: Lanes, *args: Any) -> Any:
    """`fn(model, lanes, *args)`, whose derivatives in equal times are those of the kernel.

    A Matérn-1/2 kernel has a kink there, whose slope counts as 0, but the model moves one way.
    """
    if not any(_slopes(part.terms) for part in parts):
        return fn(model_of(parts, lanes), lanes, *args)
    return _kinked(parts, lanes, args, fn=fn)


def _slopes(terms: list[Term]) -> list[Array]:
    factors = ((term.weight, k) for term in terms for k in term.factors)
    return [-w / jnp.abs(k.lengthscale.reshape(())) for w, k in factors if isinstance(k, Matern12)]


@eqx.filter_custom_jvp
def _kinked(parts: list[Part], lanes: Lanes, args: Any, *, fn: Callable[..., Any]) -> Any:
    return fn(model_of(parts, lanes), lanes, *args)


@_kinked.def_jvp
@full_precision
def _kinked_jvp(primals: Any, tangents: Any, *, fn: Callable[..., Any]) -> Any:
    """One more term acts among equal times alone, and undoes the slope.

    Its weight is far below rounding, and its moves are larger by as much. So it changes no value,
    and costs the filter no digits, as two terms that cancel would.
    """

    def corrected(parts: list[Part], lanes: Lanes, args: Any) -> Any:
        model = model_of(parts, lanes)
        if any(part.times is not None for part in tangents[0]):
            gaps = [lanes.gaps(finite(part.times)) for part in parts]
            rise = sum(sum(_slopes(p.terms)) * gap for p, gap in zip(parts, gaps, strict=True))
            size: Any = jax.lax.stop_gradient(sum(map(jnp.abs, model.weights)))
            limits = jnp.finfo(model.dtype)
            weight = jnp.maximum(size * limits.eps**1.5, limits.tiny**0.75)
            move = jnp.where(lanes.fresh | (gaps[0] != 0), -1, -rise / weight)
            model = Model((*model.coefficients, move), (*model.weights, weight), (*model.kinds, ()))
        return fn(model, lanes, *args)

    return eqx.filter_jvp(corrected, primals, tangents)


def is_quicker(k: Any, x: Array, y: Array | None, width: int | None = None) -> bool:
    """Whether `matmul` serves `k`, and beats tiles. A row meets `width` columns, or else all."""
    if not is_markov(k, x):
        return False
    m, n = x.shape[0], (x if y is None else y).shape[0]
    if any(map(jax.export.is_symbolic_dim, (m, n))):
        return False
    entries, points = m * (n if width is None else width), m if y is None else m + n
    return entries >= max(_FEWEST_ENTRIES, points * _ENTRIES_A_POINT * max(state_size(k), 2) ** 2)


def quick_product(k: Any, x: Any, y: Any, v: Float[Array, "n c"]) -> Float[Array, "m c"] | None:
    """The product with a state-space kernel, which may have a trend, if that beats tiles."""
    if is_quicker(k, x, y):
        return matmul(k, x, y, v)
    rest, trend = split_finite(k, 1, LARGEST_STATE)
    if trend is None or not is_quicker(rest, x, y):
        return None
    out = promoted(result_dtype(k, x, x if y is None else y), v)
    dtype = promoted(out, jnp.float32)
    (rows, weights), (columns, _) = (
        features(trend, times_of(p, dtype)[:, None]) for p in (x, x if y is None else y)
    )
    with own_settings():
        added = rows @ (weights[:, None] * (columns.T @ v.astype(dtype)))
    return (matmul(rest, x, y, v.astype(dtype)).astype(dtype) + added).astype(out)


class Segments(NamedTuple):
    """The series that each row and each column belongs to. A spare one has the number `spare`."""

    rows: Int[Array, " m"]
    columns: Int[Array, " n"]
    spare: int


@eqx.filter_jit
def matmul(
    k: Any, x: Array, y: Array | None, v: Float[Array, "n c"], segments: Segments | None = None
) -> Float[Array, "m c"]:
    """The product of the matrix of `k` on `x` and `y` with `v`, in linear time."""
    out = promoted(result_dtype(k, x, x if y is None else y), v)
    dtype = promoted(out, jnp.float32)
    rows, ids = times_of(x, dtype), None if segments is None else segments.rows
    times, columns, weights = rows, rows, v.astype(dtype)
    if y is not None:  # The rows join the columns, as points without weight.
        columns = times_of(y, dtype)
        times, weights = jnp.concatenate([rows, columns]), jnp.pad(weights, [(len(x), 0), (0, 0)])
        ids = None if segments is None else jnp.concatenate(segments[:2])
    parts = [Part(terms_of(k, dtype), times)]
    product = with_model(_product, parts, Lanes.of(finite(times), ids, len(x)), weights)[: len(x)]

    if segments is None:
        spoilt = ~jnp.isfinite(columns).all()
    else:
        table = jnp.zeros(segments.spare + 1, bool).at[segments.columns].max(~jnp.isfinite(columns))
        spoilt = table[segments.rows]
    return (product * jnp.where(spoilt | ~jnp.isfinite(rows), jnp.nan, 1)[:, None]).astype(out)


def _product(model: Model, lanes: Lanes, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """The triangle that has the diagonal by a pass forward, and the other by a pass back."""
    source = dot(model.prior, model.observed)

    def forward(point: Any) -> Any:
        return model.at(point[0]).change, None, source * point[1]

    def earlier(point: Any, z: Array) -> Array:
        change, _, added = forward(point)
        return model.observe(z + dot(change, z) + added)

    def back(point: Any) -> Any:
        change = flip(model.at(point[0]).change)
        return change, None, (source + dot(change, source)) * point[1]

    def both(v: Array) -> Array:
        inputs = model.coefficients, lanes.spread(v)
        later = recur(back, lambda _, z: model.observe(z), inputs, lanes, reverse=True)
        return lanes.collect(recur(forward, earlier, inputs, lanes) + later)

    return linearly(both, v)
