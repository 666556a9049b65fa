"""The kernel of a few tasks, bands or outputs, whose covariances are a matrix."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from structops._core.arrays import is_traced
from structops._core.flax import unboxed
from structops.kernels._base import Formula, hyperparameter
from structops.kernels._dot_product import dot_products

_MANY = 64  # From this many tasks on, looking entries up is quicker than a product.


class Coregion(Formula):
    """The kernel `k(i, j) = matrix[i, j]`, on the integers from 0 to `len(matrix) - 1`.

    `matrix` is symmetric and positive semidefinite, and may be singular. Times a kernel of other
    features, it gives the intrinsic coregionalisation model of Bonilla, Chai and Williams (2008).

    >>> import numpy as np
    >>> from structops.kernels import Coregion, Matern32
    >>> k = Matern32().on("t") * Coregion(np.array([[1.0, 0.5], [0.5, 2.0]])).on("band")
    >>> float(k({"t": 3.0, "band": 0}, {"t": 3.0, "band": 1}))
    0.5
    """

    matrix: Float[Array, "p p"]

    def __init__(self, matrix: ArrayLike) -> None:
        self.matrix = hyperparameter("matrix", matrix)

    def _check_shapes(self, features: int | None) -> None:
        self._check_one_feature(features)
        shape = jnp.shape(unboxed(self.matrix))
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise ValueError(
                f"Coregion's matrix must have shape (p, p), for p tasks, but got {shape}. A kernel "
                "is never itself a batch: for many values, build the operator under jax.vmap."
            )

    def _faults(self, points: Array, used: Any) -> Iterator[tuple[Any, str]]:
        xp: Any = jnp if is_traced(self.matrix) else np
        matrix, size = xp.asarray(self.matrix), self.matrix.shape[-1]
        rounding = float(jnp.finfo(matrix.dtype).eps) ** 0.5 + 1e-5
        yield (
            abs(matrix - matrix.swapaxes(-1, -2)).max() > rounding * abs(matrix).max(),
            "Coregion's matrix must be symmetric. To train it, write it as w @ w.T.",
        )
        yield self._outside(points[..., 0], used, size)

    @staticmethod
    def _outside(index: Any, used: Any, size: int) -> tuple[Any, str]:
        index = index if is_traced(index, used) else np.asarray(index)
        wrong = ~_is_index(index, size) & used
        got = "others" if is_traced(wrong) else np.broadcast_to(index, wrong.shape)[wrong][:1]
        return wrong.any(), (
            f"Coregion's points must be whole numbers from 0 to {size - 1}, one for each row of "
            f"its matrix, but got {str(got).strip('[]')}."
        )

    @property
    def _symmetric(self) -> Float[Array, "p p"]:
        return (self.matrix + self.matrix.T) / 2

    def _rows(self, index: Array) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
        """The row of the matrix for each point, and whether it has one."""
        inside = _is_index(index, len(self.matrix))
        return jnp.where(inside, index, 0).astype(jnp.int32), inside

    def _pair(self, x: Float[Array, " 1"], y: Float[Array, " 1"]) -> Float[Array, ""]:
        if not is_traced(x, y):
            for wrong, message in self._faults(np.stack([x, y]), True):
                if not is_traced(wrong) and wrong:
                    raise ValueError(message)
        (i, has_i), (j, has_j) = self._rows(x[0]), self._rows(y[0])
        return self._symmetric[i, j] * jnp.where(has_i & has_j, 1.0, jnp.nan)

    def _features(self, points: Float[Array, "1 n"]) -> Float[Array, "f n"]:
        """The index; or for a few tasks, a mark for each, and then a column of the matrix."""
        index, inside = self._rows(points)
        marks = index == jnp.arange(len(self.matrix), dtype=index.dtype)[:, None]
        found = index.astype(points.dtype)
        if len(self.matrix) < _MANY:
            found = jnp.vstack([marks.astype(points.dtype), self._symmetric[:, index[0]]])
        return found * jnp.where(inside, 1.0, jnp.nan)

    def _tile(self, x: Float[Array, "f r"], y: Float[Array, "f c"], exact: bool) -> Array:
        if (size := len(self.matrix)) < _MANY:
            return dot_products(x[:size], y[size:])
        (i, has_i), (j, has_j) = self._rows(x[0][:, None]), self._rows(y[0][None])
        return self._symmetric[i, j] * jnp.where(has_i & has_j, 1.0, jnp.nan)


def _is_index(index: Any, size: int) -> Any:
    if not jnp.issubdtype(index.dtype, jnp.floating):
        index = index.astype(np.float32)  # In a narrow integer type, `size` might wrap around.
    return (index >= 0) & (index < size) & (index == index.round())
