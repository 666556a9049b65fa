"""A matrix whose products run on the host, in NumPy.

A callback has no derivative, and `custom_jvp` gives it no transpose. So the product is a linear
primitive, whose transpose and batch are products too.

JAX leaves an exception in a pure callback undefined. So a product that fails gives NaN and a code
for its error, which a check then raises.
"""

import collections
import contextlib
import traceback
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float
from scipy.sparse.linalg import LinearOperator

from structops._core.errors import raise_if
from structops.operators._base import Operator
from structops.operators._structure import Structure

_product_p = Primitive("host_product")
_ERRORS: collections.deque[str] = collections.deque(maxlen=64)
"""The text of the latest errors, which a program can't carry."""


class Host(Structure):
    """`matrix` is a SciPy `LinearOperator`. It compares by identity."""

    matrix: Any = eqx.field(static=True)
    _shape: tuple[int, int] = eqx.field(static=True)
    _dtype: np.dtype = eqx.field(static=True)
    _runs_on_host: ClassVar[bool] = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def _strong_dtype(self) -> np.dtype:
        return self._dtype

    def _product(self, x: Array, transposed: bool) -> Array:
        # The real check is made at lowering, so that an unused product can be dropped. This one
        # gives the program an effect, without which a second failure would be a `ValueError`.
        raise_if(jnp.zeros(1, bool), "")
        return _product_p.bind(
            x, matrix=self.matrix, transposed=transposed, symmetric=self.is_symmetric
        )

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self._product(x, False)

    def _rmatmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self._product(x, True)

    def _dense(self) -> Float[Array, "m n"]:
        m, n = self._shape
        # Rows are fewer products, but need a transpose, which `matrix` may lack.
        return Operator._dense(self) if n > 16 * m else self._columns(np.arange(n))


def _result(x: Any, *, matrix: Any, transposed: bool, symmetric: bool) -> Any:
    return x.update(shape=(int(matrix.shape[transposed]), x.shape[1]), weak_type=False)


def _takes_matrices(matrix: Any, side: str) -> bool:
    """Whether `matrix` has a product with a matrix of its own, on `side`: "mat" or "rmat"."""
    parts = [part for part in getattr(matrix, "args", ()) if isinstance(part, LinearOperator)]
    if parts:  # A sum, a product or a transpose, which may use either side of its parts.
        return all(_takes_matrices(part, side) for part in parts for side in ("mat", "rmat"))
    if hasattr(matrix, "A") and type(matrix).__module__ == LinearOperator.__module__:
        return True
    if type(matrix).__name__ == "_CustomLinearOperator":
        return getattr(matrix, f"_CustomLinearOperator__{side}mat_impl", None) is not None
    return getattr(type(matrix), f"_{side}mat") is not getattr(LinearOperator, f"_{side}mat")


def _times(matrix: Any, side: str, x: np.ndarray) -> np.ndarray:
    """SciPy's solvers give `matvec` 1-D vectors, but its default `matmat` gives it columns.

    A function that works along the last axis, as a DCT does, is right only for the first.
    """
    if not _takes_matrices(matrix, side):
        # Both are copied, since a `matvec` may write to its input, or use its output again.
        product = lambda column: np.array(getattr(matrix, f"{side}vec")(column.copy()))
        with contextlib.suppress(ValueError, IndexError):  # It may be written for columns only.
            return np.stack([product(column) for column in x.T], axis=1)
    result = np.asarray(getattr(matrix, f"{side}mat")(x))
    if result.shape != (expected := (int(matrix.shape[side == "rmat"]), x.shape[1])):
        raise ValueError(
            f"The {side}mat of a SciPy LinearOperator must return shape {expected} for an input "
            f"of shape {x.shape}, but returned {result.shape}."
        )
    return result


def _in_numpy(x: np.ndarray, *, matrix: Any, transposed: bool, symmetric: bool) -> np.ndarray:
    if not x.size:
        return np.zeros((matrix.shape[transposed], x.shape[1]), x.dtype)
    if symmetric or not transposed:
        return _times(matrix, "mat", x).astype(x.dtype, casting="same_kind")
    try:
        return _times(matrix, "rmat", x).astype(x.dtype, casting="same_kind")
    except (NotImplementedError, TypeError) as error:  # SciPy raises either, for no `rmatvec`.
        raise NotImplementedError(
            f"The transpose of a SciPy LinearOperator needs its rmatvec, which failed: {error!r}. "
            "Define it, or wrap the operator in so.psd if it is positive semidefinite."
        ) from error


def _code(text: str) -> np.uint32:
    """Never zero, which stands for success."""
    return np.uint32(zlib.crc32(text.encode(errors="replace")) | 1)


def _failure(code: Array) -> str:
    texts = {int(_code(text)): text for text in _ERRORS.copy()}
    cause = texts.get(int(code), "Call it outside jit to see its error.")
    return f"The product of a SciPy LinearOperator failed.\n{cause}"


def _call_back(x: Array, **options: Any) -> Array:
    # As bytes, since the callback's thread would narrow float64 under a `jax.enable_x64` block.
    def on_bytes(raw: Array) -> tuple[np.ndarray, np.uint32]:
        try:
            out, code = _in_numpy(np.array(raw).view(dtype)[..., 0], **options), np.uint32(0)
        except Exception:
            _ERRORS.append(text := traceback.format_exc())
            out, code = np.full(shape, np.nan, dtype), _code(text)
        return np.ascontiguousarray(out)[..., None].view(np.uint8), code

    shape, dtype = _result(jax.typeof(x), **options).shape, x.dtype
    results = jax.ShapeDtypeStruct((*shape, dtype.itemsize), "u1"), jax.ShapeDtypeStruct((), "u4")
    raw, code = jax.pure_callback(on_bytes, results, jax.lax.bitcast_convert_type(x, jnp.uint8))
    raise_if(code != 0, _failure, code)
    return jax.lax.bitcast_convert_type(raw, dtype)


def _transpose(cotangent: Array, x: Any, *, transposed: bool, **options: Any) -> list[Array]:
    return [_product_p.bind(cotangent, transposed=not transposed, **options)]


def _batch(args: Sequence[Array], axes: Sequence[int], **options: Any) -> tuple[Array, int]:
    """A batch is just more columns."""
    x = jnp.moveaxis(args[0], axes[0], 1)
    n, size, k = x.shape
    out = _product_p.bind(x.reshape(n, size * k), **options)
    return out.reshape(len(out), size, k), 1


_product_p.def_abstract_eval(_result)
_product_p.def_impl(lambda x, **options: jnp.asarray(_in_numpy(np.array(x), **options)))
mlir.register_lowering(_product_p, mlir.lower_fun(_call_back, multiple_results=False))
ad.deflinear2(_product_p, _transpose)
batching.primitive_batchers[_product_p] = _batch
