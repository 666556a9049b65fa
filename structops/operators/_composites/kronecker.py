"""Kronecker products."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.meshes import on_any_mesh
from structops.operators._base import Operator, at_least, symmetry, transpose
from structops.operators._batching.mapping import broadcast_map
from structops.operators._indexing.selection import Positions, Selection
from structops.operators._matrices.dense import Dense, as_operator
from structops.operators._structure import Structure, take


class Kronecker(Structure):
    """`factors[0] ⊗ factors[1] ⊗ ...`, with at least two factors."""

    factors: tuple[Operator, ...]

    def __init__(self, factors: Iterable[Operator]) -> None:
        self.factors = tuple(factors)
        self._symmetry = symmetry(*self.factors)

    def sizes(self, axis: int) -> list[int]:
        return [factor.matrix_shape[axis] for factor in self.factors]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = zip(*(factor.matrix_shape for factor in self.factors), strict=True)
        return math.prod(rows), math.prod(columns)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        # Factors that shrink go first, so that nothing is larger than both `x` and the result.
        growth = [m / max(n, 1) for m, n in zip(self.sizes(0), self.sizes(1), strict=True)]
        # A function's leaves are stored in the order in which it reads them, so this one is fixed.
        order = sorted(range(len(growth)), key=growth.__getitem__)
        maps: dict[int, Any] = {axis: self.factors[axis]._matmul for axis in order}
        if all(isinstance(factor, Dense) for factor in self.factors):
            maps = {axis: _from_the_right(self.factors[axis]) for axis in order}  # It reads them.
            order.sort(key=lambda axis: (growth[axis], -axis))
        return along_axes({axis: maps[axis] for axis in order}, x, self.sizes(1))

    def _dense(self) -> Float[Array, "m n"]:
        return functools.reduce(jnp.kron, (f._dense().astype(self.dtype) for f in self.factors))

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        out = jnp.ones(len(rows), self.dtype)
        for factor in reversed(self.factors if len(rows) else ()):
            m, n = factor.matrix_shape
            out = out * factor._entries(rows % m, columns % n)
            rows, columns = rows // m, columns // n
        return out

    def _diagonal(self) -> Float[Array, " k"]:
        if self.sizes(0) != self.sizes(1):
            return super()._diagonal()
        return functools.reduce(jnp.kron, (factor._diagonal() for factor in self.factors))

    def _transpose(self) -> Operator:
        return Kronecker(map(transpose, self.factors))

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        outer_rows = _whole_blocks(rows, math.prod(self.sizes(0)[1:]))
        outer_columns = _whole_blocks(columns, math.prod(self.sizes(1)[1:]))
        if outer_rows is None or outer_columns is None:
            return super()._take(rows, columns)
        return Kronecker([take(self.factors[0], outer_rows, outer_columns), *self.factors[1:]])


def _from_the_right(op: Operator) -> Callable[[Array], Array]:
    """`op._matmul` for a stored matrix, written so that `vmap`'s axis stays in front."""
    right = op._dense().T
    return lambda x: (x.T @ right).T


def along_axes(
    maps: dict[int, Callable[[Array], Array]], x: Float[Array, "n k"], sizes: Sequence[int]
) -> Float[Array, "m k"]:
    """See each column of `x` as a tensor of shape `sizes`, and apply a matrix along each axis."""
    x = x.T.reshape(x.shape[1], *sizes)
    for axis, apply in maps.items():
        # With the axis last, each step is a tall matrix times a small one, which XLA does best.
        x = jnp.moveaxis(x, axis + 1, -1)
        flat = apply(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T).T
        x = jnp.moveaxis(flat.reshape(*x.shape[:-1], flat.shape[1]), -1, axis + 1)
    return x.reshape(x.shape[0], math.prod(x.shape[1:])).T


def _whole_blocks(selection: Selection, size: int) -> range | None:
    """Which blocks of `size` a selection keeps, if it cuts through none."""
    if not isinstance(selection, range) or selection.step != 1 or not size or not selection:
        return None
    if selection.start % size or selection.stop % size:
        return None
    return range(selection.start // size, selection.stop // size)


@on_any_mesh
def kron(a: Any, b: Any = None, *others: Any) -> Operator:
    """The Kronecker product `a ⊗ b ⊗ ...` of its arguments, as in `np.kron`. Batch axes broadcast.

    Solves and log-determinants go factor by factor, also with a constant diagonal added if the
    factors are symmetric.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.kron(so.Diagonal([1.0, 2.0]), jnp.ones((1, 2))).to_dense())
        [[1. 1. 0. 0.]
         [0. 0. 2. 2.]]
        >>> so.kron(jnp.ones((2, 3)), so.Identity(4), jnp.ones((5, 1))).shape
        (40, 12)
    """
    named = {"a": a} if b is None and not others else {"a": a, "b": b}
    named |= {f"others[{i}]": other for i, other in enumerate(others)}
    given = [as_operator(factor, name) for name, factor in named.items()]

    def one(*ops: Operator) -> Operator:
        flat = [f for op in ops for f in (op.factors if isinstance(op, Kronecker) else [op])]
        return at_least(Kronecker(flat), symmetry(*ops))

    return broadcast_map(one, *given) if len(given) > 1 else given[0]
