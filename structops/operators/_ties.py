"""The two halves of a symmetric product, kept equal while the operator is trained as a pytree.

`so.psd(L @ L.T)` stores `L` twice. Where the copies agree, each gets the mean of their two
derivatives, so an optimiser moves them alike. A derivative in `L` itself is unchanged.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from structops._core.arrays import full_precision
from structops._core.tiles import jvp_in

_CLOSE = 1e-4  # Copies agree if they differ by less than this share of their largest entry.


def tied(product: Any) -> Any:
    """`product`, whose derivatives are shared between its mirrored factors."""
    if product._mapped_shape:
        return jax.vmap(tied)(product)
    leaves, tree = jax.tree.flatten(product)
    if not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return product
    # An array that is held twice is tied already, and solvers know it by its identity.
    counts = collections.Counter(map(id, leaves))
    loose = tuple(i for i, a in enumerate(leaves) if _is_trained(a) and counts[id(a)] == 1)
    if len(loose) < 2:
        return product
    new = dict(zip(loose, _shared(tree, loose, *leaves), strict=True))
    return jax.tree.unflatten(tree, [new.get(i, leaf) for i, leaf in enumerate(leaves)])


def _is_trained(leaf: Array) -> bool:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, jax.core.Tracer) and is_float and 0 not in leaf.shape


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _shared(tree: Any, loose: tuple[int, ...], *leaves: Array) -> list[Array]:
    return [leaves[i] for i in loose]


@functools.partial(_shared.defjvp, symbolic_zeros=True)
@full_precision
def _shared_jvp(tree: Any, loose: tuple[int, ...], leaves: Any, tangents: Any) -> Any:
    varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    marks = jax.tree.unflatten(tree, [i in varied for i in range(len(leaves))])
    moving = [sum(jax.tree.leaves(factor)) for factor in marks.factors]

    def averaged(*leaves: Array) -> list[Array]:
        product = jax.tree.unflatten(tree, leaves)
        factors = list(product.factors)
        for i in range(len(factors) // 2):
            if moving[i] and moving[i] == moving[-1 - i]:
                factors[i], factors[-1 - i] = _means(factors[i], factors[-1 - i])
        found = jax.tree.leaves([product._marker, factors])
        return [found[i] for i in varied]

    moved = dict(
        zip(varied, jvp_in(averaged, varied, leaves, [tangents[i] for i in varied]), strict=True)
    )
    return _shared(tree, loose, *leaves), [moved.get(i, tangents[i]) for i in loose]


def _means(left: Any, right: Any) -> tuple[Any, Any]:
    """Each factor as the mean of itself and the other's transpose, if those agree."""
    halves = [
        list(map(jax.tree.leaves, pair))
        for pair in ((left, right._transpose()), (right, left._transpose()))
    ]
    types = lambda leaves: [(a.shape, a.dtype) for a in leaves]
    if type(left) is not type(right) or any(types(a) != types(b) for a, b in halves):
        return left, right
    size = lambda a: jnp.max(jnp.abs(jax.lax.stop_gradient(a)), initial=0)
    is_float = lambda a: jnp.issubdtype(a.dtype, jnp.floating)
    close = lambda a, b: size(a - b) <= _CLOSE * size(a) if is_float(a) else jnp.all(a == b)
    agree = jnp.stack(list(map(close, *halves[0]))).all()
    mean = lambda a, b: jnp.where(agree, (a + b) / 2, a) if is_float(a) else a
    left, right = (
        jax.tree.unflatten(jax.tree.structure(op), map(mean, *half))
        for op, half in zip((left, right), halves, strict=True)
    )
    return left, right
