"""The matrix of a kernel function on two sets of points, which is never stored."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Shaped

from structops._core.arrays import with_batch
from structops.kernels import _points as points
from structops.kernels._engine import products
from structops.kernels._input.admit import admit
from structops.kernels._markov import process
from structops.kernels._points import Points
from structops.operators._base import Operator, Symmetry, batch_marker
from structops.operators._indexing.selection import (
    Positions,
    Selection,
    are_equal,
    positions,
    select,
)
from structops.operators._ragged.kernel import holds_ragged, ragged_kernel
from structops.operators._sharding import kernel_rows
from structops.operators._sharding.devices import with_mesh
from structops.operators._structure import Structure


class _ByPoints(type(Structure)):  # type: ignore[misc]
    """The metaclass that makes `Kernel(k, x)` return a ragged kernel where `x` is a `Ragged`."""

    def __call__(cls, k: Any, x: Any, y: Any = None) -> Any:
        slots = x, y

        def build(x: Any, y: Any = None) -> "Kernel":
            return cls._of(*admit(k, x, y, slots=slots)[:3])

        return ragged_kernel(build, x, y) if holds_ragged(x) or holds_ragged(y) else build(x, y)

    def _of(cls, k: Any, x: Any, y: Any = None) -> Any:
        """The kernel of points that have been checked already."""
        return super().__call__(k, x, y)


class Kernel(Structure, metaclass=_ByPoints):
    """The matrix with entries `k(x[i], y[j])`, computed a tile at a time in linear memory.

    Args:
        k: One of `so.kernels`, or any function of two points that returns a scalar or a
            `(p, q)` matrix. With a matrix, entry `(i * p + a, j * q + b)` is
            `k(x[i], y[j])[a, b]`. Gradients reach its arrays, and those that it closes over.
        x: Points of shape `(..., n, d)`, whose leading axes make a batch; or `(n,)`, and then
            `k` sees scalars. With a dict of such arrays, `k` sees two dicts. A `Ragged`, or a dict
            of them, gives a batch with a member for each segment, whose products and solves take
            and return a `Ragged`.
        y: The points of the columns. Without them they are `x`, and the matrix is presumed
            symmetric and positive semidefinite.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> op = so.Kernel(so.kernels.RBF(lengthscale=2.0), jnp.arange(1_000_000.0))
        >>> print(op.shape, f"{op[10, 12]:.4f}")  # exp(-1 / 2)
        (1000000, 1000000) 0.6065
    """

    k: Callable[[Any, Any], Array]
    x: Points
    y: Points | None
    _divides_rows: ClassVar[bool] = True

    def __init__(
        self,
        k: Callable[[Any, Any], ArrayLike],
        x: PyTree[Shaped[ArrayLike, "*batch n d"]],
        y: PyTree[Shaped[ArrayLike, "*batch m d"]] | None = None,
    ) -> None:
        batch, x_point, y_point = points.layouts(x, y)
        k = products.prepare(k, x_point, y_point)
        self.k = jax.tree.map(lambda leaf: with_batch(leaf, batch, leaf.ndim), k)
        self.x = points.spread(x, x_point, batch)
        self.y = None if y is None else points.spread(y, y_point, batch)
        self._marker = batch_marker(batch)
        if y is None and self._block is not None and self._block[0] != self._block[1]:
            raise ValueError(
                f"Without y, k must return a square matrix, but returned shape {self._block}. "
                "For a matrix that is no covariance, pass y too, as in so.Kernel(k, x, x)."
            )
        self._symmetry = Symmetry.PSD if y is None else Symmetry.NONE

    @property
    def _y(self) -> Points:
        return self.x if self.y is None else self.y

    @property
    def _block(self) -> tuple[int, int] | None:
        """The shape of the matrix that `k` returns, or `None` if it returns a scalar."""
        return products.block_shape(self.k) or None  # type: ignore[return-value]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        p, q = self._block or (1, 1)
        return points.count(self.x) * p, points.count(self._y) * q

    @property
    def _strong_dtype(self) -> np.dtype:
        return products.result_dtype(self.k, self.x, self._y)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        found = None if self._mesh is not None else process.quick_product(self.k, self.x, self.y, x)
        if found is not None:
            return found
        return kernel_rows.matmul(self._mesh, self.k, self.x, self._y, x)

    def _dense(self) -> Float[Array, "m n"]:
        entries = kernel_rows.by_rows(self._mesh, products.dense, self.k, self.x, self._y)
        return entries.reshape(self.matrix_shape)

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        if self._block is None:
            return products.pairs(self.k, points.at(self.x, rows), points.at(self._y, columns))
        (i, a), (j, b) = map(divmod, (rows, columns), self._block)
        blocks = products.pairs(self.k, points.at(self.x, i), points.at(self._y, j))
        return blocks[jnp.arange(len(rows)), a, b]

    def _diagonal(self) -> Float[Array, " k"]:
        size, (p, q) = min(self.matrix_shape), self._block or (1, 1)
        if p != q:
            return self._entries(np.arange(size), np.arange(size))
        first = slice(size // p)
        found = products.pairs(self.k, points.at(self.x, first), points.at(self._y, first))
        return found if self._block is None else jnp.diagonal(found, 0, 1, 2).ravel()

    def _transpose(self) -> Operator:
        return self._like(products.flip(self.k), self._y, None if self.y is None else self.x)

    def _take(self, rows: Selection, columns: Selection) -> Operator:
        selections = rows, columns
        whole: list[Any] = list(map(_whole_points, selections, self._block or (1, 1)))
        if any(selection is None for selection in whole):
            return self._by_output(selections, whole)
        x, y = map(_selected, (self.x, self._y), whole)
        return self._like(self.k, x, None if self.y is None and are_equal(*selections) else y)

    def _as_scalar(self) -> Any:
        """The same matrix, from a kernel that returns a scalar."""
        if self._block is None:
            return self
        return self._by_output(tuple(map(range, self.matrix_shape)), [None, None])

    def _by_output(self, selections: tuple[Selection, ...], whole: list[Any]) -> Operator:
        """A submatrix. On a side that has no `whole` points, each position becomes a point."""

        def side(x: Points, selection: Selection, kept: Any, outputs: int) -> Points:
            point, output = divmod(positions(selection), outputs)
            if kept is not None:
                point, output = positions(kept), np.zeros(len(kept))
            return {"point": points.at(x, point), "output": output.astype(np.int32)}

        x, y = map(side, (self.x, self._y), selections, whole, self._block or ())
        k = _Chosen(products.plain(self.k), tuple(kept is None for kept in whole))
        return self._like(k, x, None if self.y is None and are_equal(*selections) else y)

    def _like(self, k: Any, x: Points, y: Points | None = None) -> Operator:
        """Another kernel, on the same devices."""
        return with_mesh(Kernel._of(k, x, y), self._mesh)


class _Chosen(eqx.Module):
    """One row, one column or one entry of the matrix that `k` returns, as each point chooses."""

    k: Any
    chooses: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, x: dict[str, Any], y: dict[str, Any]) -> Array:
        block = self.k(x["point"], y["point"])
        for axis, point in enumerate((x, y)):
            if self.chooses[axis]:  # An index that varies by point would not vectorise.
                outputs = jnp.expand_dims(jnp.arange(block.shape[axis], dtype=jnp.int32), 1 - axis)
                block = jnp.where(outputs == point["output"], block, 0).sum(axis, keepdims=True)
        return block[0, 0] if block.shape == (1, 1) else block


def _whole_points(selection: Selection, outputs: int) -> Selection | None:
    """The selected points, if each is known to come with all its outputs, in order."""
    if outputs == 1:
        return selection
    if not isinstance(selection, range) or selection.step != 1:
        return None
    whole = selection.start % outputs == selection.stop % outputs == 0
    return range(selection.start // outputs, selection.stop // outputs) if whole else None


def _selected(x: Points, selection: Selection) -> Points:
    return jax.tree.map(lambda field: select(field, selection), x)
