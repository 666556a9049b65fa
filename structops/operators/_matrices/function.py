"""A matrix known only by its products."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import as_dtype, as_size, default_if_none, strong_dtype
from structops._core.errors import spoiled
from structops._core.tracing.closure import Hoisted, hoist
from structops._core.tracing.linearity import check_linear
from structops.operators._base import Operator
from structops.operators._structure import Structure


class Function(Structure):
    """The matrix of a linear function, from vectors of `shape[1]` to vectors of `shape[0]`.

    The transpose comes from JAX's autodiff. The arrays that `matvec` holds or closes over become
    leaves, so gradients reach them. Without a `dtype`, they decide it. A function that is
    not linear is refused.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.Function(jnp.diff, (2, 3)).to_dense())
        [[-1.  1.  0.]
         [ 0. -1.  1.]]
    """

    _function: Hoisted
    _shape: tuple[int, int] = eqx.field(static=True)
    _dtype: np.dtype | None = eqx.field(static=True)

    def __init__(
        self,
        matvec: Callable[[Float[Array, " n"]], Float[Array, " m"]],
        shape: Sequence[int],
        dtype: Any = None,
    ) -> None:
        if not callable(matvec):
            raise TypeError(f"matvec must be a function, but got {type(matvec).__name__}.")
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise ValueError(f"shape must be a pair (m, n), but got {shape!r}.")
        m, n = self._shape = (as_size(shape[0], "shape[0]"), as_size(shape[1], "shape[1]"))
        dtype = as_dtype(dtype)
        self._function = _trace(matvec, n, dtype)
        result = self._function.result
        if getattr(result, "shape", None) != (m,):
            raise ValueError(
                f"matvec must map shape ({n},) to ({m},), as shape={self._shape} says, but "
                f"returned {jax.tree.map(lambda r: r.shape, result)}."
            )
        if not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(f"matvec must return real floats, but returned {result.dtype}.")
        if (failed := check_linear(self._function, "matvec")) is not False:
            self._function = spoiled(self._function, failed)
        if dtype is None:
            held = [a for a in self._function.arrays if jnp.issubdtype(a.dtype, jnp.floating)]
            narrows = result.dtype != default_if_none(None)
            dtype = result.dtype if narrows else strong_dtype(*held)
        self._dtype = dtype

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def _strong_dtype(self) -> np.dtype | None:
        return self._dtype

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return jax.vmap(lambda v: self._function(v), 1, 1)(x).astype(x.dtype)

    _rmatmul = Operator._rmatmul
    _may_solve = Operator._may_solve


def _trace(matvec: Callable[..., Any], size: int, dtype: np.dtype | None) -> Hoisted:
    """Trace `matvec` on a vector of `dtype`.

    Without a `dtype`, use the widest type that `matvec` accepts, so that no product loses
    precision.
    """
    widest = default_if_none(dtype)
    try:
        return hoist(matvec, jax.ShapeDtypeStruct((size,), widest))
    except (TypeError, ValueError) as error:
        if dtype is None and widest == np.float64:
            return _trace(matvec, size, np.dtype(np.float32))
        error.add_note(f"matvec was called on a {widest} vector of shape[1] = {size} entries.")
        raise
