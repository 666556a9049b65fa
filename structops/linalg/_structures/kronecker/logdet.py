"""The log-determinant of a sum of Kronecker products, from a basis that makes them all diagonal.

The basis is a constant in every derivative, so nothing divides by a difference of eigenvalues, and
repeated ones are harmless. In it the matrix is a diagonal `D` plus a change `E`, which is zero but
has derivatives, and `log det(D + E) = log det D + tr(D⁻¹ E) - tr(D⁻¹ E D⁻¹ E) / 2 + ...`
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import full_precision
from structops._core.derivatives import constant, reciprocal
from structops._core.folds import kept
from structops.operators._composites.kronecker import along_axes

Term = Sequence[Any]  # For each axis a matrix, a diagonal as a vector, or None for a constant.


class Basis(NamedTuple):
    """`vectors[k].T @ terms[t][k] @ vectors[k] = diag(values[t][k])`. None is the identity."""

    values: Sequence[Sequence[Array]]
    vectors: Sequence[Array | None]

    @property
    def spectrum(self) -> Float[Array, "*sizes"]:
        outer = functools.partial(functools.reduce, lambda a, b: a[..., None] * b[(None,) * a.ndim])
        return functools.reduce(jnp.add, map(outer, self.values))

    @property
    def gains(self) -> Float[Array, "*sizes"]:
        return reciprocal(self.spectrum)

    def apply(self, x: Float[Array, "n k"], form: Callable[[Array], Array]) -> Float[Array, "n k"]:
        """The Kronecker product of `form` of each matrix of vectors, times `x`."""
        maps: Any = {k: form(w).__matmul__ for k, w in enumerate(self.vectors) if w is not None}
        return along_axes(maps, x, [len(values) for values in self.values[0]])


@jax.custom_jvp
def kronecker_logdet(terms: Sequence[Term], diagonal: Array | None, basis: Basis) -> Array:
    """`log|det D|`, with derivatives in `terms` and in each entry of a further `diagonal` term."""
    spectrum = kept(basis.spectrum.ravel())  # LLVM would unroll a logarithm along a short axis.
    return jnp.sum(jnp.log(jnp.abs(jnp.where(spectrum == 0, 1, spectrum))))


@kronecker_logdet.defjvp
@full_precision
def _logdet_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    slopes = jax.tree.leaves(_gradient(primals[:2], constant(primals[2])))
    pairs = zip(slopes, jax.tree.leaves(tangents[:2]), strict=True)
    return kronecker_logdet(*primals), functools.reduce(jnp.add, (jnp.sum(g * t) for g, t in pairs))


@jax.custom_jvp
@full_precision
def _gradient(arrays: Any, basis: Basis) -> Any:
    (terms, diagonal), gains = arrays, basis.gains
    weights = jax.grad(lambda values: jnp.sum(gains * basis._replace(values=values).spectrum))

    def of(a: Array | None, weight: Array, w: Array | None) -> Array | None:
        if a is None or w is None:
            return None if a is None else weight
        return (w * weight) @ w.T if a.ndim == 2 else (w * w) @ weight

    pairs = zip(terms, weights(basis.values), strict=True)
    slopes = [list(map(of, term, weight, basis.vectors)) for term, weight in pairs]
    return slopes, None if diagonal is None else basis.apply(gains.reshape(-1, 1), jnp.square)[:, 0]


@_gradient.defjvp
@full_precision
def _gradient_jvp(primals: Any, tangents: Any) -> Any:
    arrays, basis = primals[0], constant(primals[1])
    slope = jax.grad(lambda changes: _second_order(changes[0], changes[1], basis))
    _, moved = jax.jvp(slope, (jax.tree.map(jnp.zeros_like, arrays),), (tangents[0],))
    one = _one_without_derivative(arrays)
    return _gradient(*primals), jax.tree.map(lambda x: one * x, moved)


def _second_order(changes: Sequence[Term], diagonal: Array | None, basis: Basis) -> Array:
    """A function of the changes that has the log-determinant's second derivatives at zero."""
    gains = basis.gains

    def turned(a: Array, w: Array | None) -> Array:
        return a if w is None else w.T @ (a @ w if a.ndim == 2 else a[:, None] * w)

    def trace(x: Term, y: Term) -> Array:
        """`tr(D⁻¹ X D⁻¹ Y)`, for two Kronecker products."""
        out = gains
        for axis, (a, b) in enumerate(zip(x, y, strict=True)):
            out = jnp.moveaxis(out, axis, -1)
            out = out @ (a * b.T) if a.ndim == b.ndim == 2 else out * _main(a) * _main(b)
            out = jnp.moveaxis(out, -1, axis)
        return jnp.sum(gains * out)

    moved, pieces = [list(values) for values in basis.values], []
    for term, values, new in zip(changes, basis.values, moved, strict=True):
        for axis, change in enumerate(term):
            if change is not None:
                change = turned(change, basis.vectors[axis])
                new[axis] = new[axis] + _main(change)
                pieces.append([*values[:axis], change, *values[axis + 1 :]])
    total = jnp.sum(gains * basis._replace(values=moved).spectrum)
    for i, x in enumerate(pieces):
        total -= trace(x, x) / 2 + sum(trace(x, y) for y in pieces[:i])
    if diagonal is None:
        return total

    # Any diagonal is a sum of Kronecker products, one for each line along the longest axis.
    sizes, longest = gains.shape, int(np.argmax(gains.shape))
    places = np.indices([1 if k == longest else size for k, size in enumerate(sizes)])
    lines = [
        jax.nn.one_hot(p.ravel(), n, dtype=gains.dtype) for p, n in zip(places, sizes, strict=True)
    ]
    lines[longest] = jnp.moveaxis(diagonal.reshape(sizes), longest, -1).reshape(-1, sizes[longest])
    lines = jax.vmap(lambda line: list(map(turned, line, basis.vectors)))(lines)
    with_lines = jax.checkpoint(lambda x: jax.vmap(trace, (None, 0))(x, lines).sum())
    return total - sum(map(with_lines, pieces)) - jax.lax.map(with_lines, lines).sum() / 2


def _main(a: Array) -> Array:
    return a if a.ndim == 1 else jnp.diagonal(a)


@jax.custom_jvp
def _one_without_derivative(arrays: Any) -> Array:
    return jnp.ones((), jax.tree.leaves(arrays)[0].dtype)


@_one_without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "The logdet of a Kronecker product plus a diagonal or a second product has derivatives up "
        "to the second. For higher ones, pass solver=so.Cholesky() or solver=so.LU()."
    )
