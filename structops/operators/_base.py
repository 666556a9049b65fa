"""The base class: NumPy's interface for any batch, on top of a few methods for one matrix."""

import abc
import enum
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import TooLargeError, size_excess, stored_bytes
from structops._core.flax import register_with_flax
from structops._core.meshes import cut_like, on_any_mesh
from structops.operators._indexing.selection import Positions, Selection, map_chunks
from structops.operators._reductions.methods import Reductions, algebra


class Symmetry(enum.IntEnum):
    """What is known of a matrix, weakest first."""

    NONE = 0
    SYMMETRIC = 1
    PSD = 2


def batch_marker(batch_shape: tuple[int, ...] = ()) -> Float[Array, "*batch 0"]:
    """A leaf of no size, whose leading axes record those that `vmap` puts on every leaf."""
    return jax.lax.broadcast(np.float32(0), (*batch_shape, 0))


def _of_one_member(getter: Callable[[Any], Any]) -> property:
    """Make a property that was written for one matrix right for a batch."""

    @functools.wraps(getter)
    def get(op: "Operator") -> Any:
        rank = len(op._mapped_shape)
        if not rank:
            return getter(op)
        arrays, rest = eqx.partition(op, lambda leaf: hasattr(leaf, "shape"))
        member = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(
                a.shape[rank:], a.dtype, weak_type=getattr(a, "weak_type", False)
            ),
            arrays,
        )
        found = []
        try:
            found.append(getter(eqx.combine(member, rest)))
        # The getter needs more of an array than its shape and dtype.
        except (AttributeError, TypeError):
            jax.eval_shape(lambda m: found.append(getter(eqx.combine(m, rest))), member)
        return found[0]

    return property(get)


class Operator(Reductions):
    """A matrix, or a batch of matrices, stored as its description.

    An operator behaves like the array that `to_dense` returns. A subclass describes one matrix,
    by `matrix_shape`, `dtype` and `_matmul`; batches, transposes, indexing and solves follow.
    It may also set `is_symmetric` or `is_psd`, and override `_rmatmul`, `_dense`, `_diagonal` and
    `_entries` with something cheaper.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> class Cumulative(so.Operator):
        ...     weights: jax.Array
        ...     @property
        ...     def matrix_shape(self):
        ...         return (len(self.weights), len(self.weights))
        ...     @property
        ...     def dtype(self):
        ...         return self.weights.dtype
        ...     def _matmul(self, x):
        ...         return jnp.cumsum(self.weights[:, None] * x, axis=0)
        >>> op = Cumulative(jnp.array([1.0, 2.0, 3.0]))
        >>> print(op @ jnp.ones(3), op.T[1], so.solve(op, jnp.ones(3)))
        [1. 3. 6.] [0. 2. 2.] [1. 0. 0.]
        >>> jax.vmap(Cumulative)(jnp.ones((5, 3))).shape
        (5, 3, 3)
    """

    _marker: Float[Array, "*mapped 0"] = eqx.field(default_factory=batch_marker, kw_only=True)
    _symmetry: Symmetry = eqx.field(static=True, default=Symmetry.NONE, kw_only=True)
    _mesh: jax.sharding.Mesh | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    _divides_rows: ClassVar[bool] = False  # Whether one matrix spreads its work over `_mesh`.

    if TYPE_CHECKING:

        @property
        def matrix_shape(self) -> tuple[int, int]: ...

        @property
        def dtype(self) -> np.dtype: ...
    else:
        matrix_shape: eqx.AbstractVar[tuple[int, int]]
        dtype: eqx.AbstractVar[np.dtype]

    __array_ufunc__ = None
    __pandas_priority__ = 5000  # Above a DataFrame's, so that pandas leaves arithmetic to us.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set here so that a subclass's `__init__` need know nothing of them.
        self = super().__new__(cls)
        register_with_flax(cls)
        object.__setattr__(self, "_marker", batch_marker())
        object.__setattr__(self, "_symmetry", Symmetry.NONE)
        object.__setattr__(self, "_mesh", None)
        return self

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("matrix_shape", "dtype"):
            found = cls.__dict__.get(name)
            if isinstance(found, property) and found.fget is not None:
                setattr(cls, name, _of_one_member(found.fget))

    def __check_init__(self) -> None:
        if self._marker is not None and self._marker.ndim > 1:
            vars(self).update(vars(cut_like(self, self)))

    # These methods see one matrix. `x` comes in the dtype that the result must have.

    @abc.abstractmethod
    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        """The matrix times `x`."""

    def _rmatmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """The transpose times `x`."""
        zeros = jnp.zeros((self.matrix_shape[1], x.shape[1]), x.dtype)
        return jax.vjp(lambda v: self._matmul(v).astype(x.dtype), zeros)[1](x)[0]

    def _rows(self, index: Positions) -> Float[Array, "k n"]:
        """The rows at these positions, computed by products with unit vectors."""
        m, n = self.matrix_shape
        rows = lambda i: self._rmatmul(jax.nn.one_hot(i, m, dtype=self.dtype, axis=0)).T
        return map_chunks(rows, index, width=m + n)

    def _columns(self, index: Positions) -> Float[Array, "m k"]:
        """The columns at these positions, computed by products with unit vectors."""
        m, n = self.matrix_shape
        columns = lambda j: self._matmul(jax.nn.one_hot(j, n, dtype=self.dtype, axis=0)).T
        return map_chunks(columns, index, width=m + n).T

    def _dense(self) -> Float[Array, "m n"]:
        """The matrix as an array."""
        m, n = self.matrix_shape
        return self._rows(np.arange(m)) if m < n else self._columns(np.arange(n))

    def _entries(self, rows: Positions, columns: Positions) -> Float[Array, " k"]:
        """The entries `(rows[i], columns[i])`."""
        pick = lambda i, j: self._columns(j)[i, jnp.arange(len(i))]
        return map_chunks(pick, rows, columns, width=sum(self.matrix_shape))

    def _diagonal(self) -> Float[Array, " k"]:
        """The main diagonal."""
        index = np.arange(min(self.matrix_shape))
        return self._entries(index, index)

    def _transpose(self) -> "Operator":
        return algebra().Transposed(self)

    def _take(self, rows: Selection, columns: Selection) -> "Operator":
        """The submatrix of these rows and columns."""
        return algebra().Indexed(self, rows, columns)

    @property
    def _has_cheap_entries(self) -> bool:
        """Whether an entry costs much less than a product."""
        return type(self)._entries is not Operator._entries

    @property
    def _strong_dtype(self) -> np.dtype | None:
        """`dtype`, or `None` if the operator is weakly typed, as a Python number is."""
        return np.dtype(self.dtype)

    # These methods see any batch.

    @property
    def _mapped_shape(self) -> tuple[int, ...]:
        """The batch axes that lead every leaf, and that `jax.vmap` can take apart."""
        if not self._marker.shape:
            raise ValueError(
                f"A {type(self).__name__} that has no batch axis was mapped over. Give it "
                "in_axes=None, or make a batch with so.stack."
            )
        return self._marker.shape[:-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of `shape`; `()` for one matrix."""
        return self._mapped_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """`batch_shape + matrix_shape`."""
        return (*self.batch_shape, *self.matrix_shape)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.batch_shape) + 2

    @property
    def is_symmetric(self) -> bool:
        """Whether the structure says that every member is symmetric. Static."""
        return self._symmetry >= Symmetry.SYMMETRIC or self.is_psd

    @property
    def is_psd(self) -> bool:
        """Whether every member is known or presumed to be positive semidefinite. Static."""
        return self._symmetry == Symmetry.PSD

    @property
    @on_any_mesh
    def mT(self) -> "Operator":
        """The transpose of the last two axes."""
        return algebra().transposed(self)

    @property
    def T(self) -> "Operator":
        """The same as `mT`, also for a batch."""
        return self.mT

    @on_any_mesh
    def to_dense(self, *, max_bytes: float | None = None) -> Float[Array, "*batch m n"]:
        """The array that this operator stands for.

        Raises a `ValueError`, before any work, if that takes over `max_bytes` (default 2 GiB).

        >>> import structops as so
        >>> print(so.Diagonal([1.0, 2.0]).to_dense())
        [[1. 0.]
         [0. 2.]]
        """
        excess = size_excess(self.shape, np.dtype(self.dtype), max_bytes, stored_bytes(self))
        if excess:
            raise TooLargeError(
                f"to_dense refused: {excess}. Use products or slices, or pass a larger max_bytes=."
            )
        return self._per_member(_dense)

    @on_any_mesh
    def diagonal(self) -> Float[Array, "*batch k"]:
        """The diagonal of the last two axes.

        >>> import structops as so
        >>> print(so.LowRank([[1.0], [2.0]]).diagonal())
        [1. 4.]
        """
        return self._per_member(_diagonal)

    @on_any_mesh
    def trace(self) -> Float[Array, "*batch"]:
        """The sum of `diagonal()`.

        >>> import structops as so
        >>> print(so.Identity(3).trace())
        3.0
        """
        return self._per_member(_trace)

    def _per_member(self, fn: Callable[["Operator"], Array]) -> Array:
        return algebra().per_member(fn, self)

    @on_any_mesh
    def matvec(self, x: Float[ArrayLike, "*batch n"]) -> Float[Array, "*batch m"]:
        """Each member times its own vector, as in `np.matvec`.

        >>> import structops as so
        >>> print(so.Diagonal([[1.0, 2.0], [3.0, 4.0]]).matvec([[1.0, 1.0], [0.0, 1.0]]))
        [[1. 2.]
         [0. 4.]]
        """
        return algebra().matvec(self, x)

    @on_any_mesh
    def add_diagonal(self, value: Float[ArrayLike, "..."]) -> "Operator":
        """This square operator plus a diagonal.

        `value` is a scalar, has shape `(..., n)`, or has shape `(..., 1)` for one number a member.

        >>> import structops as so
        >>> print(so.Identity(2).add_diagonal([1.0, 2.0]).diagonal())
        [2. 3.]
        """
        return algebra().add_diagonal(self, value)

    @on_any_mesh
    def __matmul__(self, other: Any) -> Any:
        return algebra().matmul(self, other)

    @on_any_mesh
    def __rmatmul__(self, other: Any) -> Any:
        return algebra().rmatmul(other, self)

    @on_any_mesh
    def __add__(self, other: Any) -> "Operator":
        return algebra().add(self, other)

    @on_any_mesh
    def __radd__(self, other: Any) -> "Operator":
        return algebra().add(other, self)

    @on_any_mesh
    def __sub__(self, other: Any) -> "Operator":
        return algebra().subtract(self, other)

    @on_any_mesh
    def __rsub__(self, other: Any) -> "Operator":
        return algebra().subtract(other, self)

    @on_any_mesh
    def __neg__(self) -> "Operator":
        return algebra().negate(self)

    @on_any_mesh
    def __mul__(self, other: Any) -> "Operator":
        return algebra().multiply(self, other)

    __rmul__ = __mul__

    @on_any_mesh
    def __truediv__(self, other: Any) -> "Operator":
        return algebra().divide(self, other)

    @overload
    def __getitem__(self, key: slice | tuple[slice, ...]) -> "Operator": ...
    @overload
    def __getitem__(self, key: Any) -> "Operator | Array": ...
    @on_any_mesh
    def __getitem__(self, key: Any) -> "Operator | Array":
        return algebra().getitem(self, key)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Operator | Array"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return algebra().display.text(self)

    def _repr_html_(self) -> str:
        return algebra().display.as_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, pickle calls `__new__` without `__init__`, and equinox then keeps the object
        # alive for ever.
        return from_fields, (type(self), vars(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_dense(), dtype=dtype, copy=copy)


# Programs are cached by these functions.
_dense = lambda op: op._dense()
_diagonal = lambda op: op._diagonal()
_trace = lambda op: op._diagonal().sum()

OperatorT = TypeVar("OperatorT", bound=Operator)


def from_fields(kind: type[OperatorT], fields: dict[str, Any]) -> OperatorT:
    op = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(op, name, value)
    return op


def symmetry(*ops: Operator) -> Symmetry:
    """The strongest symmetry that every one of `ops` is known to have."""
    if all(op.is_psd for op in ops):
        return Symmetry.PSD
    return Symmetry(all(op.is_symmetric for op in ops))


def with_symmetry(op: OperatorT, level: Symmetry) -> OperatorT:
    """A copy of the matrix `op` that claims the symmetry `level`, whatever it claimed before."""
    if op._symmetry == level:
        return op
    return from_fields(type(op), vars(op) | {"_symmetry": level})


def at_least(op: OperatorT, level: Symmetry) -> OperatorT:
    """The matrix `op`, claiming the symmetry `level` unless it already claims more."""
    return op if symmetry(op) >= level else with_symmetry(op, level)


def part_of(whole: Operator, part: OperatorT) -> OperatorT:
    """`part`, a submatrix of `whole`, which stops claiming to be PSD unless `whole` does."""
    return part if whole.is_psd else with_symmetry(part, min(symmetry(part), Symmetry.SYMMETRIC))


def transpose(op: Operator) -> Operator:
    """The transpose of one matrix."""
    return with_symmetry(op._transpose(), symmetry(op))
