"""`so.gram`, and the products that are seen to be one: `A.T @ A`, `A @ A.T` and `Z.T @ W @ Z`."""

from typing import Any

import jax

from structops._core.meshes import on_any_mesh
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, transpose, with_symmetry
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.gram import Gram
from structops.operators._composites.product import Product, chained, links_of
from structops.operators._composites.scaled import Multiple, Scaled, is_diagonal, is_negative
from structops.operators._matrices.dense import as_operator
from structops.operators._matrices.sparse import Sparse, with_patterns
from structops.operators._mirrors import is_transpose, noted


@on_any_mesh
def gram(a: Any) -> Operator:
    """The positive semidefinite `a @ a.T`, for an operator, a matrix or a batch `a` of any shape.

    It stores `a` once, so it stays symmetric and semidefinite however its leaves are trained.
    Solvers use the structure of `a`: a thin one by Woodbury's identity, a square one by solving
    with it twice.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> op = so.gram(so.Triangular(jnp.array([[1.0, 0.0], [2.0, 3.0]])))
        >>> print(op.is_psd, op.to_dense().tolist())
        True [[1.0, 2.0], [2.0, 13.0]]
    """
    return broadcast_map(lambda one: _simplify.gram(one, False, False), as_operator(a, "a"))


def transposed(op: Operator) -> Operator:
    """`op.T`, on record as that. So are its factors, which a longer product takes over."""
    found = broadcast_map(transpose, op)
    if type(op) is type(found) is Product:
        for link, source in zip(found.factors, reversed(op.factors), strict=True):
            noted(link, source)
    return noted(found, op)


def as_gram(a: Operator, b: Operator) -> Operator | None:
    """`a @ b`, if one half of it was made as the transpose of the other."""
    if is_transpose(a, b) or is_transpose(b, a):
        flipped = _keeps_right(a, b)
        return broadcast_map(lambda one: _simplify.gram(one, flipped, True), b if flipped else a)
    links = [*links_of(a), *links_of(b)]
    half = len(links) // 2
    weights: list[Scaled] = []
    if isinstance(first := links[0], Scaled) and not (
        is_diagonal(first) or isinstance(links[-1], Scaled)
    ):
        weights, links[0] = [first], first.op
    left, middle, right = links[:half], links[half:-half], links[-half:]
    pairs = list(zip(left, reversed(right), strict=True))
    is_noted = [is_transpose(x, y) or is_transpose(y, x) for x, y in pairs]
    is_own = [x is y and x.is_symmetric for x, y in pairs]
    if not any(is_noted) or not all(map(max, is_noted, is_own)):
        return None
    if not all(link.is_symmetric for link in middle):
        return None
    flipped = _keeps_right(*pairs[is_noted.index(True)])

    def one(*parts: Operator) -> Operator:
        first, *rest = parts[:half]
        kept = chained([first if flipped else with_patterns(first), *rest])
        weight = parts[-1] if weights else None
        return Gram(kept, parts[half] if middle else None, flipped, True, weight)

    return broadcast_map(one, *(right if flipped else left), *middle, *map(_signed, weights))


def _signed(multiple: Scaled) -> Operator:
    """Its scale is presumed positive, unless it is known not to be."""
    value = multiple.number.value if isinstance(multiple, Multiple) else multiple.scale
    return with_symmetry(multiple, Symmetry.SYMMETRIC if is_negative(value) else Symmetry.PSD)


def _keeps_right(left: Operator, right: Operator) -> bool:
    """The half to store is the user's own, but the left one if it is sparse and takes a hint."""
    is_sparse = lambda part: isinstance(part, Sparse)
    has_hint = any(map(is_sparse, jax.tree.leaves(left, is_leaf=is_sparse)))
    return is_transpose(left, right) and not has_hint
