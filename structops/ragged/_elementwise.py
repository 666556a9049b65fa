"""Python's operators on a ragged batch, which work on each element."""

import operator
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from structops._core.arrays import promoted
from structops._core.narrowing import check_narrowing, is_table, to_numpy
from structops.ragged._slots import Slots

_ARRAYS = jax.Array | np.ndarray | np.generic
_OPERANDS = _ARRAYS | int | float | complex
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _as_operand(other: Any) -> Any:
    """An array or a pandas object of the host as NumPy's, if JAX's type for it can hold it."""
    if is_table(other) or isinstance(other, np.ndarray):
        other = to_numpy(other)
        check_narrowing(other, "An operand of a Ragged")
    return other


def _out_of_range(number: Any, dtype: Any) -> bool:
    """Whether `number` is an integer that JAX would wrap around to fit the integer `dtype`."""
    if not isinstance(number, int | np.integer) or not jnp.issubdtype(dtype, jnp.integer):
        return False
    limits = jnp.iinfo(dtype)
    return not limits.min <= int(number) <= limits.max


def _binary(op: Callable, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return self._combine(op, other, reflected)

    return method


class Arithmetic:
    """Python's binary operators, for a subclass with `_combine(op, other, reflected)`."""

    __array_ufunc__ = None

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __xor__ = __rxor__ = _binary(operator.xor)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)


class Elementwise(Slots, Arithmetic):
    """The operators of a `Ragged`. Results have zeros in their spare slots."""

    __pandas_priority__ = 5000  # Above a DataFrame's, so that pandas leaves arithmetic to us.

    def _combine(self, op: Callable, other: Any, reflected: bool = False) -> Self:
        self._expect_types()
        apply = (lambda a, b: op(b, a)) if reflected else op
        # Spare slots compute on ones, where every operator has finite derivatives.
        if isinstance(other, Slots):
            r = self._matched(other)
            operands = r._filled(1), r._replace(values=other.values)._filled(1)
            return r._with(jax.vmap(apply)(*operands))
        if not isinstance(other := _as_operand(other), _OPERANDS):
            return NotImplemented
        if np.ndim(other) >= self.values.ndim:
            raise ValueError(
                f"An array operand must broadcast against one element, of shape "
                f"{self.values.shape[1:]}, got shape {np.shape(other)}. For one value a segment, "
                "use `structops.ragged.broadcast`; for one a slot, `with_values`."
            )
        if op in _COMPARISONS and _out_of_range(other, self.dtype):
            # Every element lies on the same side of such a number as 0 does.
            return self._with(jnp.full_like(self.values, op(0, np.asarray(other).item()), bool))
        if isinstance(other, int | np.integer) and op is not operator.truediv:
            dtype = promoted(self.values, other)
            if _out_of_range(other, dtype):
                raise ValueError(
                    f"An operand must fit the type of the result, {dtype}, got {other}. Convert "
                    "the batch to a wider type with `astype` first."
                )
        if isinstance(other, jax.Array | np.ndarray) and other.ndim:
            other = other[None]
        return self._with(apply(self._filled(1), other))

    def __neg__(self) -> Self:
        return self._with(-self._filled())

    def __abs__(self) -> Self:
        return self._with(abs(self._filled()))

    def __invert__(self) -> Self:
        return self._with(~self._filled())

    def __matmul__(self, other: Any) -> Self:
        if not isinstance(other := _as_operand(other), _ARRAYS):
            return NotImplemented
        element = self.values.shape[1:]
        if not element or not other.ndim or element[-1] != other.shape[-min(other.ndim, 2)]:
            raise ValueError(
                "`r @ array` multiplies each element by the array, so their inner sizes must "
                f"agree, got elements of shape {element} and an array of shape {other.shape}."
            )
        times = lambda x: jnp.matmul(x, jnp.asarray(other), precision="highest")
        return self._with(jax.vmap(times)(self._filled()))

    def astype(self, dtype: DTypeLike) -> Self:
        """The same layout, with each element converted to `dtype`.

        >>> from structops.ragged import Ragged
        >>> (Ragged.from_list([[1, 2], [3]]) != 2).astype(float).values.tolist()
        [1.0, 0.0, 1.0]
        """
        return self._replace(values=self._spoil(self._filled().astype(dtype)))

    def __eq__(self, other: Any) -> Any:
        if self._compares_elements(other):
            return self._combine(operator.eq, other)
        return eqx.tree_equal(self, other)

    def __ne__(self, other: Any) -> Any:
        if self._compares_elements(other):
            return self._combine(operator.ne, other)
        same = eqx.tree_equal(self, other)
        return ~same if isinstance(same, jax.core.Tracer) else not same

    __hash__ = Slots.__hash__

    @property
    def _has_elements(self) -> bool:
        """False for a skeleton, such as `eqx.partition`'s static half, which `jit` compares."""
        return eqx.is_array(self.values) and eqx.is_array(self.segment_ids)

    def _compares_elements(self, other: Any) -> bool:
        if not self._has_elements:
            return False
        if isinstance(other, list | tuple | range):
            raise TypeError(
                "A Ragged compares with a Ragged, a number or an array, got a "
                f"{type(other).__name__}. Convert that with `Ragged.from_list` or `np.asarray`."
            )
        if isinstance(other, Elementwise):
            return other._has_elements
        return isinstance(other, _OPERANDS) or is_table(other)

    def __bool__(self) -> bool:
        if self._has_elements and self.values.dtype == jnp.bool_:
            raise ValueError(
                "The truth of a boolean Ragged is ambiguous. Combine batches with `&`, `|` and "
                "`~`, as in `(1 < r) & (r < 3)`; test their elements with `so.ragged.max(r).any()` "
                "or `so.ragged.min(r).all()`; and compare whole batches with `eqx.tree_equal`."
            )
        return len(self) > 0
