"""Kernels on times, as a model in lanes; and their products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision, own_settings, promoted
from structops.kernels._choice import one_of
from structops.kernels._engine.prepare import result_dtype
from structops.kernels._features import features, split_finite
from structops.kernels._markov.lanes import Lanes, dot, flip, linearly, recur
from structops.kernels._markov.model import LARGEST_STATE, Model, is_markov, kinds_of
from structops.kernels._markov.terms import Part, Term, state_size
from structops.kernels._points import count

# A product by tiles is quicker while each point has fewer entries than this, times the square of
# the state's size. It also compiles sooner, so it keeps the smallest matrices.
_ENTRIES_A_POINT, _FEWEST_ENTRIES = 64, 2**22


def finite(values: Array) -> Array:
    """`values`, with 0 for any that are not finite, which a recurrence would carry everywhere."""
    return jnp.where(jnp.isfinite(values), values, 0)


def model_of(parts: list[Part], lanes: Lanes) -> Model:
    spread = lambda t: t if t.tasks is None else t._replace(tasks=lanes.spread(t.tasks))
    each = [(list(map(spread, part.terms)), lanes.gaps(finite(part.times))) for part in parts]
    return Model.of(each, lanes.fresh)


def with_model(fn: Callable[..., Any], parts: list[Part], lanes: Lanes, *args: Any) -> Any:
    """`fn(model, lanes, *args)`, whose derivatives in equal times are those of the kernel.

    A Matérn-1/2 kernel has a kink there, whose slope counts as 0, but the model moves one way.
    """
    if not any(_kinks(term) for part in parts for term in part.terms):
        return fn(model_of(parts, lanes), lanes, *args)
    return _kinked(parts, lanes, args, fn=fn)


def _kinks(term: Term) -> list[Array]:
    return [slope for k in term.factors if (slope := k._kink()) is not None]


@eqx.filter_custom_jvp
def _kinked(parts: list[Part], lanes: Lanes, args: Any, *, fn: Callable[..., Any]) -> Any:
    return fn(model_of(parts, lanes), lanes, *args)


@_kinked.def_jvp
@full_precision
def _kinked_jvp(primals: Any, tangents: Any, *, fn: Callable[..., Any]) -> Any:
    def corrected(parts: list[Part], lanes: Lanes, args: Any) -> Any:
        model, moves = model_of(parts, lanes), any(part.times is not None for part in tangents[0])
        return fn(_without_kinks(model, parts, lanes) if moves else model, lanes, *args)

    return eqx.filter_jvp(corrected, primals, tangents)


def _without_kinks(model: Model, parts: list[Part], lanes: Lanes) -> Model:
    """More terms act among equal times alone, and undo the slope. One serves all without tasks.

    A weight is far below rounding, and its moves are larger by as much. So it changes no value,
    and costs the filter no digits, as two terms that cancel would.
    """
    gaps, limits = [lanes.gaps(finite(part.times)) for part in parts], jnp.finfo(model.dtype)
    share = float(limits.eps) ** 1.5
    rises = [
        (term, sum(kinks) * gap)
        for part, gap in zip(parts, gaps, strict=True)
        for term in part.terms
        if (kinks := _kinks(term))
    ]
    added = [
        (Term(share * term.weight, (), lanes.spread(term.tasks)), rise / share)
        for term, rise in rises
        if term.tasks is not None
    ]
    if plain := [term.weight * rise for term, rise in rises if term.tasks is None]:
        size = jax.lax.stop_gradient(sum(jnp.abs(w) for w in model.weights if not w.ndim))
        weight = jnp.maximum(size * share, limits.tiny**0.75)
        added.append((Term(weight, ()), sum(plain) / weight))
    for term, rise in added:
        move = jnp.where(lanes.fresh | (gaps[0] != 0), -1, -rise)
        own = model.coefficients, model.weights, model.kinds, model.tasks
        more = zip(own, (move, term.weight, kinds_of(term), term.tasks), strict=True)
        model = Model(*((*old, new) for old, new in more), model.doubts)  # type: ignore[arg-type]
    return model


def is_quicker(k: Any, x: Any, y: Any, width: int | None = None) -> bool:
    """Whether `matmul` serves `k`, and beats tiles. A row meets `width` columns, or else all."""
    if not is_markov(k, x):
        return False
    m, n = count(x), count(x if y is None else y)
    if any(map(jax.export.is_symbolic_dim, (m, n))):
        return False
    entries, points = m * (n if width is None else width), m if y is None else m + n
    return entries >= max(_FEWEST_ENTRIES, points * _ENTRIES_A_POINT * max(state_size(k), 2) ** 2)


def quick_product(k: Any, x: Any, y: Any, v: Float[Array, "n c"]) -> Float[Array, "m c"] | None:
    """The product with a state-space kernel, which may have a trend, if that beats tiles."""
    if is_quicker(k, x, y):
        return matmul(k, x, y, v)
    rest, trend = split_finite(k, one_of(x), LARGEST_STATE)
    if trend is None or not is_quicker(rest, x, y):
        return None
    out = promoted(result_dtype(k, x, x if y is None else y), v)
    dtype = promoted(out, jnp.float32)
    (rows, weights), (columns, _) = (
        features(trend, jax.lax.optimization_barrier(p), dtype) for p in (x, x if y is None else y)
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
    k: Any, x: Any, y: Any, v: Float[Array, "n c"], segments: Segments | None = None
) -> Float[Array, "m c"]:
    """The product of the matrix of `k` on `x` and `y` with `v`, in linear time."""
    out = promoted(result_dtype(k, x, x if y is None else y), v)
    dtype = promoted(out, jnp.float32)
    part, ids = Part.of(k, x, dtype), None if segments is None else segments.rows
    rows, columns, weights = part.times, part.times, v.astype(dtype)
    if y is not None:  # The rows join the columns, as points without weight.
        other, weights = Part.of(k, y, dtype), jnp.pad(weights, [(len(rows), 0), (0, 0)])
        part, columns = part.then(other), other.times
        ids = None if segments is None else jnp.concatenate(segments[:2])
    lanes = Lanes.of(finite(part.times), ids, len(rows))
    product = with_model(_product, [part], lanes, weights)[: len(rows)]

    if segments is None:
        spoilt = ~jnp.isfinite(columns).all()
    else:
        table = jnp.zeros(segments.spare + 1, bool).at[segments.columns].max(~jnp.isfinite(columns))
        spoilt = table[segments.rows]
    return (product * jnp.where(spoilt | ~jnp.isfinite(rows), jnp.nan, 1)[:, None]).astype(out)


def _product(model: Model, lanes: Lanes, v: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """The triangle that has the diagonal by a pass forward, and the other by a pass back."""
    source = lambda at: dot(model.prior, at.observed)

    def forward(point: Any) -> Any:
        at = model.at(point[0])
        return at.change, None, source(at) * point[1]

    def earlier(point: Any, z: Array) -> Array:
        change, _, added = forward(point)
        return model.at(point[0]).observe(z + dot(change, z) + added)

    def back(point: Any) -> Any:
        at = model.at(point[0])
        change, own = flip(at.change), source(at)
        return change, None, (own + dot(change, own)) * point[1]

    def both(v: Array) -> Array:
        inputs = model.points, lanes.spread(v)
        later = recur(back, lambda p, z: model.at(p[0]).observe(z), inputs, lanes, reverse=True)
        return lanes.collect(recur(forward, earlier, inputs, lanes) + later)

    return linearly(both, v)
