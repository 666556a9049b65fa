"""A batch of kernel matrices that differ in size: one for each segment of a `Ragged`."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops import ragged
from structops._core.arrays import as_axis, as_float, is_traced, result_dtype
from structops.kernels._markov.model import is_markov
from structops.operators._base import Operator, Symmetry, symmetry, transpose, with_symmetry
from structops.operators._batching.repeat import BatchAxis
from structops.operators._ragged.blocks import RaggedBlocks
from structops.ragged._checks import operation, to_jax
from structops.ragged._layout import compare, lookup
from structops.ragged._ragged import Ragged, expect_ragged
from structops.ragged._segments import longest
from structops.ragged._tiles import expect_bounded


def holds_ragged(points: Any) -> bool:
    """Whether `points` is a `Ragged`, or a dict with one among its fields."""
    if isinstance(points, Mapping):
        return any(map(holds_ragged, points.values()))
    return isinstance(points, Ragged)


def ragged_kernel(over_slots: Callable[..., Any], x: Any, y: Any) -> "RaggedKernel":
    """`so.Kernel` of ragged points. `over_slots` makes the kernel of two plain arrays of them."""
    given = {"x": x} if y is None else {"x": x, "y": y}
    sides = {name: split_ragged(points, name) for name, points in given.items()}
    layouts = {name: layout for name, (layout, _) in sides.items()}
    x, y = layouts["x"], layouts.get("y")
    kernel = over_slots(*(values for _, values in sides.values()))
    if is_markov(kernel.k, kernel.x):  # Its cost doesn't depend on the lengths, so any bound does.
        layouts = {name: r._replace(max_length=longest(r)) for name, r in layouts.items()}
    expect_bounded("A ragged kernel", **layouts)
    x, y = jax.tree.map(to_jax, (x, y))
    if kernel._block is not None:
        p, q = kernel._block
        x, y, kernel = widened(x, p), None if y is None else widened(y, q), kernel._as_scalar()
    return RaggedKernel(RaggedBlocks([kernel], [jnp.asarray(1.0)], None, x, y, symmetry(kernel)))


def split_ragged(points: Any, name: str) -> tuple[Ragged, Any]:
    """The layout that all fields of the points share, and their values."""
    if isinstance(points, Mapping) and points:
        fields = {key: split_ragged(field, f"{name}[{key!r}]") for key, field in points.items()}
        match = lambda a, b: a._matched(b, f"The fields of {name}")
        layout = functools.reduce(match, (layout for layout, _ in fields.values()))
        return layout, {key: values for key, (_, values) in fields.items()}
    if not isinstance(points, Ragged):
        raise TypeError(
            f"x and y must both be Ragged if one is, in every field, but {name} is a "
            f"{type(points).__name__}."
        )
    if expect_ragged(points, name).values.ndim > 2:
        raise ValueError(
            f"The elements of {name} must be points of shape () or (d,), but got "
            f"{points.values.shape[1:]}. Flatten them with {name}.map(jnp.ravel)."
        )
    return points, points.values


def widened(layout: Ragged, count: int) -> Ragged:
    """The layout with `count` slots in place of each."""
    slots, longest = jnp.zeros(layout.capacity * count, bool), layout.max_length
    wide = Ragged.from_lengths(
        slots, layout.lengths * count, max_length=longest and longest * count
    )
    return wide._replace(segment_mask=layout.segment_mask)


class RaggedKernel(BatchAxis):
    """The blocks of a `RaggedBlocks` as a batch. It has no `shape`, and acts on a `Ragged`."""

    _blocks: RaggedBlocks

    def __init__(self, blocks: RaggedBlocks) -> None:
        self._set_fence()
        self._blocks = blocks
        self._symmetry = symmetry(blocks)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "The members of a ragged kernel differ in size, so it has no shape and this operation "
            "does not apply. Use op[i] for one member, or so.block_diag(op) for the one matrix "
            "over all slots."
        )

    _per_member = _refuse

    @property
    def matrix_shape(self) -> tuple[int, int]:
        self._refuse()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (*self._mapped_shape, self._blocks.rows.num_segments)

    def __len__(self) -> int:
        return self.batch_shape[0]

    @property
    def _one(self) -> RaggedBlocks:
        if self._mapped_shape:
            raise ValueError(
                f"This is a batch of ragged kernels, of shape {self._mapped_shape}. Use it inside "
                "the jax.vmap that made it, or under another."
            )
        return self._blocks

    def _square(self, action: str) -> RaggedBlocks:
        """The blocks, which raise unless every one of them is square."""
        op = self._one
        if op.columns is None:
            return op
        what = f"For {action}, the members must be square: x and y"
        return op.replace(rows=op.rows._matched(op.columns, what), columns=None)

    @operation
    def __matmul__(self, other: Any) -> Ragged:
        op = self._one
        columns, x = flat_columns(op.layouts[1], other, "The right operand of @")
        op = op.replace(**{"rows" if op.columns is None else "columns": columns})
        product = op._matmul(x.astype(result_dtype(op, x)))
        return op.rows._with(product.reshape(len(product), *other.values.shape[1:]))

    @operation
    def __rmatmul__(self, other: Any) -> Ragged:
        if not isinstance(other, Ragged) or other.values.ndim != 1:
            raise TypeError(
                "The left operand of @ must be a Ragged of scalars for a ragged kernel, but got "
                f"{other!r}. For several columns, use op.T @ columns."
            )
        return self.mT @ other

    def matvec(self, x: Any) -> Any:
        """The same as `op @ x`."""
        return self @ x

    @property
    def mT(self) -> "RaggedKernel":
        """The transpose of each member."""
        return type(self)(transpose(self._one))  # type: ignore[arg-type]

    @operation
    def diagonal(self) -> Any:
        """The diagonal of each member, which must be square, as a `Ragged`."""
        op = self._square("diagonal")
        return op.rows._with(op._diagonal())

    @operation
    def trace(self) -> Float[Array, " segments"]:
        """The sum of each member's diagonal."""
        return ragged.sum(self.diagonal())

    @operation
    def sum(self, axis: Any = None) -> Any:
        """The sums over a matrix axis, as a `Ragged`; over both, or all, as an array."""
        listed = range(3) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        axes = sorted(as_axis(a, 3) for a in listed)
        if axes not in ([1], [2], [1, 2], [0, 1, 2]):
            self._refuse()
        op = self.mT if axes == [1] else self
        columns = op._one.layouts[1]
        sums = op @ columns._replace(values=jnp.ones(columns.capacity, op.dtype))
        return sums if len(axes) == 1 else ragged.sum(sums).sum(0 if 0 in axes else ())

    @operation
    def add_diagonal(self, value: Any) -> "RaggedKernel":
        """Each member plus a diagonal: a scalar, a `Ragged` of scalars, or `(num_segments, 1)`."""
        op = self._square("add_diagonal")
        if isinstance(value, Ragged) and value.values.ndim == 1:
            op = op.replace(rows=op.rows._matched(value, "The kernel's points and value"))
            shift = as_float(value.values, "value")
        elif isinstance(value, Ragged) or np.shape(value) not in ((), (1,), (len(self), 1)):
            got = repr(value) if isinstance(value, Ragged) else f"shape {np.shape(value)}"
            raise ValueError(
                f"value must be a scalar, a Ragged of scalars, or have shape ({len(self)}, 1), "
                f"for add_diagonal on a ragged kernel, but got {got}."
            )
        else:
            shift = as_float(value, "value")
            shift = lookup(shift[:, 0], op.rows.segment_ids) if shift.ndim == 2 else shift
        return type(self)(op.shifted(jnp.where(op.rows.slot_mask, shift, 0)))

    @operation
    def __add__(self, other: Any) -> "RaggedKernel":
        if not isinstance(other, RaggedKernel):
            raise TypeError(
                f"A ragged kernel adds only to another, but got {type(other).__name__}. To add "
                "to the diagonal, use op.add_diagonal(value)."
            )
        a, b, what = self._one, other._one, "The operands of +"
        rows = a.rows._matched(b.rows, what)
        total = a.replace(kernels=a.kernels + b.kernels, scales=a.scales + b.scales, rows=rows)
        if a.columns is not None and b.columns is not None:
            total = total.replace(columns=a.columns._matched(b.columns, what))
        elif a.columns is not None or b.columns is not None:
            rows = rows._matched(a.layouts[1], what)._matched(b.layouts[1], what)
            total = total.replace(rows=rows, columns=None)
        total = total if b.shift is None else total.shifted(b.shift)
        return RaggedKernel(with_symmetry(total, symmetry(a, b)))

    __radd__ = __add__

    def __neg__(self) -> "RaggedKernel":
        level = min(symmetry(self), Symmetry.SYMMETRIC)
        return type(self)(with_symmetry(self._one.scaled(jnp.asarray(-1.0)), level))

    def __sub__(self, other: Any) -> "RaggedKernel":
        return self + (-other if isinstance(other, RaggedKernel) else other)

    __rsub__ = __add__  # Only what is not a ragged kernel gets here, and `__add__` refuses it.

    def __mul__(self, other: Any) -> "RaggedKernel":
        return type(self)(self._one.scaled(_as_scalar(other)))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "RaggedKernel":
        return self * (1 / _as_scalar(other))

    @operation
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and key:
            return self[key[0]][key[1:]]
        op = self._one
        if is_traced(key, op.layouts) or np.ndim(key) or not hasattr(key, "__index__"):
            raise TypeError(
                "The members of a ragged kernel differ in size, so op[i] needs one concrete "
                f"integer and concrete lengths, outside jit, but got the index {key!r}."
            )
        if not -len(self) <= key < len(self):
            raise IndexError(f"Index {key} is out of range for a batch of {len(self)}.")
        return op.member(operator.index(key) % len(self))

    def __repr__(self) -> str:
        (m, n), count = self._blocks.matrix_shape, self._blocks.rows.num_segments
        return f"{type(self).__name__}({self.dtype}, num_segments={count}, slots={m} x {n})"


def _as_scalar(value: Any) -> Float[Array, ""]:
    if isinstance(value, Operator | Ragged) or np.ndim(value):
        raise TypeError(
            f"A ragged kernel is multiplied or divided only by a scalar, but got {value!r}. "
            "Multiply the kernel functions, or give x a feature by so.ragged.broadcast."
        )
    return as_float(value, "The scale")


def flat_columns(
    layout: Ragged, b: Any, name: str, throw: bool = True
) -> tuple[Ragged, Float[Array, "slots k"]]:
    """`layout`, which raises unless `b` has it too, and `b` as a matrix with zero spare rows.

    Without `throw`, traced lengths that differ make the matrix NaN instead.
    """
    if not isinstance(b, Ragged):
        raise TypeError(
            f"{name} must be a Ragged for a ragged kernel, but got {type(b).__name__}. For an "
            "array with one row a slot, use x.with_values(array), or so.block_diag(op)."
        )
    what, values = f"{name} and the kernel's points", as_float(expect_ragged(b, name).values, name)
    if throw:
        layout = layout._matched(b, what)
    else:
        values = jnp.where(compare(layout, b, what), values, jnp.nan)
    values = layout._with(values).values
    return layout, values.reshape(len(values), math.prod(values.shape[1:]))
