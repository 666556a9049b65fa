"""A matrix times its own transpose, which is stored once."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops.operators._base import Operator, Symmetry, from_fields, symmetry, transpose
from structops.operators._composites.product import Product, chained, links_of
from structops.operators._indexing.selection import Selection, are_equal
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Identity
from structops.operators._matrices.low_rank import LowRank
from structops.operators._mirrors import noted
from structops.operators._structure import Structure, take


class Gram(Product):
    """`op @ middle @ op.T`, or if it is `flipped`, `op.T @ middle @ op`.

    `middle` is symmetric, or `None` for the identity. Solvers read it as the product of its
    `factors`. One that was written as such a product `is_inferred`, and merges into a longer one.
    `weight` is the multiple of the identity that its first factor had, as in `2 * A.T @ A`.
    """

    op: Operator
    middle: Operator | None
    weight: Operator | None
    flipped: bool = eqx.field(static=True)
    is_inferred: bool = eqx.field(static=True)

    def __init__(
        self,
        op: Operator,
        middle: Operator | None,
        flipped: bool,
        is_inferred: bool,
        weight: Operator | None = None,
    ) -> None:
        self.op, self.middle = chained(links_of(op)), middle
        self.flipped, self.is_inferred = flipped, is_inferred
        self.weight = None if weight is None else as_weight(weight, self.matrix_shape[0])
        self._symmetry = symmetry(*(part for part in (middle, self.weight) if part is not None))

    def _factors(self) -> tuple[Operator, ...]:
        own = links_of(self.op)
        mirrored = [noted(_each_transposed(link), link) for link in reversed(own)]
        left, right = (mirrored, own) if self.flipped else (own, mirrored)
        first = left[0]
        if self.weight is not None:
            level = symmetry(self.weight, first)
            changes = {"op": first, "_symmetry": level}
            first = from_fields(type(self.weight), vars(self.weight) | changes)
        return (first, *left[1:], *([] if self.middle is None else [self.middle]), *right)

    factors: ClassVar[Any] = property(_factors)  # type: ignore[misc]

    @property
    def _links(self) -> Sequence[Operator]:
        return self.factors if self.is_inferred else (self,)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        size = self.op.matrix_shape[self.flipped]
        return size, size

    _tied = Structure._tied

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        if isinstance(self.op, LowRank):
            # These empty sums decide a function's leaves, which files hold in order of first use.
            # The marker tells it from one that held the product multiplied out, in equal shapes.
            inside = self.op.u if self.flipped else self.op._right
            x = x + inside[:0].sum().astype(x.dtype) + self._marker.sum().astype(x.dtype)
        inner, outer = self.op._rmatmul, self.op._matmul
        inner, outer = (outer, inner) if self.flipped else (inner, outer)
        return _times(self.weight, outer(_times(self.middle, inner(x))))

    def _dense(self) -> Float[Array, "n n"]:
        if not isinstance(self.op, Dense):
            return super()._dense()
        right = (self.op.a if self.flipped else self.op.a.T).astype(self.dtype)
        return _times(self.weight, right.T @ _times(self.middle, right))

    def _transpose(self) -> Operator:
        return self

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        if not are_equal(rows, columns):
            return super()._take(rows, columns)
        links = list(links_of(self.op))
        if self.flipped:
            links[-1] = take(links[-1], range(links[-1].matrix_shape[0]), rows)
        else:
            links[0] = take(links[0], rows, range(links[0].matrix_shape[1]))
        return Gram(chained(links), self.middle, self.flipped, self.is_inferred, self.weight)


def as_weight(multiple: Operator, size: int) -> Operator:
    """The scale of `multiple` times an identity, which is PSD if `multiple` claims to be."""
    marker = jnp.copy(multiple._marker)  # `jit` refuses to donate one array twice.
    identity = from_fields(Identity, vars(Identity(size)) | {"_marker": marker})
    level = max(symmetry(multiple), Symmetry.SYMMETRIC)
    return from_fields(type(multiple), vars(multiple) | {"op": identity, "_symmetry": level})


def has_inferred(op: Operator) -> bool:
    """Whether a part of `op` was written as a product, and only seen to be a `Gram`."""
    is_inferred = lambda part: isinstance(part, Gram) and part.is_inferred
    return any(map(is_inferred, jax.tree.leaves(op, is_leaf=is_inferred)))


def _times(op: Operator | None, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return x if op is None else op._matmul(x)


def _each_transposed(op: Operator) -> Operator:
    return jax.vmap(_each_transposed)(op) if op._mapped_shape else transpose(op)
