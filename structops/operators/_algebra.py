"""What the base class's operators do: check shapes, broadcast batches, and simplify."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from structops._core.arrays import as_axis, as_float, result_dtype, strong_dtype
from structops._core.meshes import on_any_mesh
from structops.operators import _display as display  # noqa: F401
from structops.operators import _simplify
from structops.operators._base import Operator, Symmetry, at_least
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.batch_sum import sum_members
from structops.operators._composites.gram import has_inferred
from structops.operators._composites.scaled import Multiple, Number, is_diagonal, is_negative
from structops.operators._composites.transposed import Transposed as Transposed
from structops.operators._eager import as_one_program, jitted
from structops.operators._grams import as_gram
from structops.operators._grams import transposed as transposed
from structops.operators._indexing.getitem import getitem as getitem
from structops.operators._indexing.indexed import Indexed as Indexed
from structops.operators._matrices.dense import adopted, as_operator
from structops.operators._matrices.diagonal import Diagonal
from structops.operators._reductions import axes as reductions  # noqa: F401
from structops.operators._sharding.devices import mesh_of, on_devices
from structops.operators._trees import Flat, as_flat


@as_one_program
def per_member(fn: Callable[[Operator], Array], op: Operator) -> Array:
    return broadcast_map(fn, op).astype(op.dtype)


def _check_inner(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    inner = right[0] if len(right) == 1 else right[-2]
    if left[-1] != inner:
        raise ValueError(
            f"The right operand of @ must have {left[-1]} rows to match the left one, of shape "
            f"{left}, but got shape {right}."
        )


def _product(op: Operator, x: Array, transposed: bool) -> Array:
    """`op @ x` or `op.T @ x`, for `x` of shape `(..., n, k)`."""
    x = x.astype(result_dtype(op, x))

    def product(one: Operator, v: Array) -> Array:
        out = one._rmatmul(v) if transposed else one._matmul(v)
        expected = (one.matrix_shape[transposed], v.shape[1])
        if out.shape != expected:
            raise ValueError(
                f"A product of {type(one).__name__} must map shape {v.shape} to {expected}, but "
                f"returned {out.shape}. The argument of _matmul is always a matrix of columns."
            )
        return out.astype(v.dtype)

    return broadcast_map(product, op, x, core_ndim=2)


_whole_product = as_one_program(_product)
_sharded_product = jitted(lambda *args: on_devices(_product, *args))


def _times(op: Operator, x: Array, transposed: bool = False) -> Array:
    return (_whole_product if mesh_of(op) is None else _sharded_product)(op, x, transposed)


def _times_tree(op: Operator, flat: Flat, transposed: bool) -> Any:
    """The product with a pytree's floats, in that pytree's form if `op` is square."""
    product = _times(op, flat.vector()[:, None], transposed)[..., 0]
    return flat.holding(product).tree() if op.shape[-1] == op.shape[-2] else product


def matmul(op: Operator, other: Any) -> Any:
    other = adopted(other, "The right operand of @")
    if isinstance(other, Operator):
        _check_inner(op.shape, other.shape)
        found = as_gram(op, other)
        return broadcast_map(_simplify.matmul, op, other) if found is None else found
    if (flat := as_flat(other, "The right operand of @", op.matrix_shape[1])) is not None:
        return _times_tree(op, flat, False)
    x = as_float(other, "The right operand of @", 1)
    _check_inner(op.shape, x.shape)
    return _times(op, x[:, None])[..., 0] if x.ndim == 1 else _times(op, x)


def rmatmul(other: Any, op: Operator) -> Any:
    other = adopted(other, "The left operand of @")
    if isinstance(other, Operator):
        return matmul(other, op)
    if (flat := as_flat(other, "The left operand of @", op.matrix_shape[0], -1)) is not None:
        return _times_tree(op, flat, True)
    x = as_float(other, "The left operand of @", 1)
    _check_inner(x.shape, op.shape)
    return _times(op, x[:, None], True)[..., 0] if x.ndim == 1 else _times(op, x.mT, True).mT


def matvec(op: Operator, x: Any) -> Array:
    x = as_float(x, "x", 1)
    if x.shape[-1] != op.matrix_shape[1]:
        raise ValueError(
            f"x must have shape (..., {op.matrix_shape[1]}) for an operator of shape {op.shape}, "
            f"but got {x.shape}."
        )
    return _times(op, x[..., None])[..., 0]


def _operands(a: Any, b: Any, sign: str) -> tuple[Operator, Operator]:
    """Two operators, or plain matrices, of one matrix shape."""
    name = f"An operand of {sign}"
    a, b = adopted(a, name), adopted(b, name)
    for value in (a, b):
        if not isinstance(value, Operator) and as_float(value, name).ndim < 2:
            raise TypeError(
                f"{name} must be an operator or a matrix, but got shape "
                f"{as_float(value, name).shape}. To add a scalar or a vector to the diagonal, use "
                "op.add_diagonal(value)."
            )
    a, b = as_operator(a, name), as_operator(b, name)
    if a.matrix_shape != b.matrix_shape:
        raise ValueError(
            f"The operands of {sign} must have one matrix shape, but got {a.shape} and {b.shape}."
        )
    return a, b


def add(a: Any, b: Any) -> Operator:
    (a, b), at_most = _operands(a, b, "+"), Symmetry.PSD
    for op, other in ((a, b), (b, a)):
        if is_diagonal(other) and has_inferred(op) and is_negative(other):
            at_most = Symmetry.SYMMETRIC
    return broadcast_map(lambda x, y: _simplify.add(x, y, at_most), a, b)


def negate(op: Operator) -> Operator:
    return broadcast_map(lambda one: _simplify.scale(one, Number(-1.0), Symmetry.SYMMETRIC), op)


def subtract(a: Any, b: Any) -> Operator:
    a, b = _operands(a, b, "-")
    return broadcast_map(lambda x, y: _simplify.add(x, y, Symmetry.SYMMETRIC), a, negate(b))


def _presumption(op: Operator, value: Any) -> Symmetry:
    """The most that the blocks of `op` may presume after scaling or shifting by `value`.

    If `op` is not PSD and `value` is known to be negative, a block must not be presumed PSD either.
    Otherwise its solve would try Cholesky, and fail. Nor must `A.T @ A`, which nobody declared so.
    """
    is_number = np.isscalar(value) or getattr(value, "size", None) == 1
    follows_sign = (is_number and not op.is_psd) or has_inferred(op)
    return Symmetry.SYMMETRIC if follows_sign and is_negative(value) else Symmetry.PSD


def _times_number(op: Operator, value: float, like: Array) -> Operator:
    """`op` times a constant of the formula, which has the type of `like` and is no leaf."""
    number, at_most = Number(value, strong_dtype(like)), _presumption(op, value)
    return broadcast_map(lambda one: _simplify.scale(one, number, at_most), op)


def multiply(op: Operator, other: Any) -> Operator:
    """The elementwise product. An array broadcasts against the operator, as in NumPy."""
    other = adopted(other, "An operand of *")
    if not isinstance(other, Operator):
        given, other = other, as_float(other, "An operand of *")
        if isinstance(given, int | np.integer):
            return _times_number(op, float(given), other)
        scale = functools.partial(_simplify.scale, at_most=_presumption(op, given))
        other = other.reshape((1,) * (2 - other.ndim) + other.shape)
        m, n = op.matrix_shape
        if other.shape[-2:] == (1, 1):
            return broadcast_map(scale, op, other[..., 0, 0])
        if other.shape[-2:] == (1, n):
            return op @ Diagonal(other[..., 0, :])
        if other.shape[-2:] == (m, 1):
            return Diagonal(other[..., 0]) @ op
    return broadcast_map(_simplify.multiply, *_operands(op, other, "*"))


def divide(op: Operator, other: Any) -> Operator:
    if isinstance(other, Operator):
        raise TypeError(
            "The divisor must be a scalar or an array, but got an operator. For an inverse, use "
            "so.solve."
        )
    divisor = as_float(other, "The divisor")
    # NaN can't be static, since it never equals itself.
    if isinstance(other, int | float | np.number) and other and not math.isnan(other):
        return _times_number(op, 1 / float(other), divisor)  # type: ignore[arg-type]
    return multiply(op, 1 / divisor)


def check_square(op: Operator, action: str) -> int:
    """The size of a square operator."""
    m, n = op.matrix_shape
    if m != n:
        raise ValueError(f"op must be square for {action}, but got shape {op.shape}.")
    return n


def add_diagonal(op: Operator, value: Any) -> Operator:
    n = check_square(op, "add_diagonal")
    given, value = value, as_float(value, "value")
    shift = functools.partial(_simplify.shift, at_most=_presumption(op, given))
    if value.ndim and value.shape[-1] not in (1, n):
        raise ValueError(
            f"value must be a scalar, or have shape (..., {n}) or (..., 1), for add_diagonal on "
            f"shape {op.shape}, but got shape {value.shape}."
        )
    if value.ndim and value.shape[-1] == 1:
        return broadcast_map(shift, op, value[..., 0])
    return broadcast_map(shift, op, value, core_ndim=min(value.ndim, 1))


def sum_over(op: Operator, axis: int | Sequence[int] | None) -> Any:
    ndim = op.ndim
    listed = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = sorted((as_axis(a, ndim) for a in listed), reverse=True)
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis must name each axis once, but got {axis}.")
    if not axes or axes[0] < ndim - 2:
        for a in axes:
            op = sum_members(op, a)
        return op
    ones = jnp.ones(op.shape[axes[0]], op.dtype)
    return (op @ ones if axes[0] == ndim - 1 else ones @ op).sum(tuple(axes[1:]))


@on_any_mesh
def psd(op: Any) -> Operator:
    """`op`, with the caller's word that it is symmetric and positive semidefinite.

    Solvers then use Cholesky or conjugate gradients, and raise if they find otherwise.

    Example:
        >>> import structops as so
        >>> a = [[2.0, 1.0], [1.0, 2.0]]
        >>> so.Dense(a).is_psd, so.psd(a).is_psd
        (False, True)
    """
    op = as_operator(op, "op")
    check_square(op, "psd")

    def declare(one: Operator) -> Operator:
        one = at_least(one, Symmetry.PSD)
        # A subclass that overrides `is_psd` does not read the flag, so it needs a wrapper.
        return one if one.is_psd else at_least(Multiple(one, Number(1.0)), Symmetry.PSD)

    return broadcast_map(declare, op)
