"""The protocol: a matrix that is prepared for solves, and what a structure may add to that."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant
from structops.linalg._protocol.report import (
    Report,
    Status,
    checked,
    either,
    first_failure,
    raising,
)
from structops.operators._base import Operator, transpose
from structops.operators._batching.mapping import broadcast_map
from structops.operators._batching.repeat import BatchAxis
from structops.operators._composites.kronecker import Kronecker
from structops.operators._exact import exact_product
from structops.operators._indexing.selection import Positions, map_chunks
from structops.operators._matrices.kernel import Kernel
from structops.operators._structure import Structure, is_operator
from structops.ragged._ragged import Ragged

Found = tuple[Array, Report]

# A solve is quick only on many columns at once, so its chunks are this much wider than usual.
_WIDER = 32


class Quadratic(NamedTuple):
    """Each column's `y @ x`, where `x` solves for `y`; and the log-determinant, or 0."""

    inv_quad: Float[Array, " k"]
    logdet: Float[Array, ""]
    x: Float[Array, "n k"]
    report: Report


class Method(NamedTuple):
    """A line of `so.explain`: the rough work for one right-hand side, without that of the parts."""

    name: str
    flops: float
    working_bytes: float = 0  # Memory besides the arrays that the factor keeps.


class Factor(Structure):
    """One square matrix `A`, prepared for solves and log-determinants.

    A factor is an operator, the inverse of `A`, so batches of factors stack, repeat and map like
    any other. A subclass gives `solve`, `logdet` and `method`, and keeps these rules:

    - Its methods see one matrix, never a batch, and arrays of the type that the plan names.
    - A failure is reported, never raised. The entry points turn a failed report into NaN or an
      error. The result of a failed direct method is finite for finite input, so that a fallback
      can replace it without a NaN in its derivatives.
    - Results have derivatives in the arrays of `A` and in the right-hand side. Reports have none,
      so a solve that a derivative makes does raise, unless it is inside `unchecked`.
    - If it has a `layout`, then sums and reports have an entry for each segment.
    - Its leaves may change freely, since no file depends on them. A random key is a leaf `key`.
    """

    size: int = eqx.field(static=True)
    iterates: ClassVar[bool] = False  # If so, the report on a solve has its residual.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.size, self.size

    @abc.abstractmethod
    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        """`A⁻¹ b`, for any number of columns, and one report on them all."""

    @abc.abstractmethod
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        """`log|det A|`. The report on an estimate holds its standard error.

        A method that has none raises a `TooLargeError` that names one which does.
        """

    @abc.abstractmethod
    def method(self) -> Method:
        """What this factor does. It reads only static fields and the last axes of shapes."""

    def status(self) -> Int[Array, ""]:
        """The `Status` of the preparation, by default its parts'. Every report includes it."""
        each = (broadcast_map(lambda part: part.status(), part) for part in self.parts)
        return functools.reduce(jnp.maximum, (jnp.max(status, initial=0) for status in each))

    def fell_back(self) -> Bool[Array, ""] | None:
        """Whether the preparation gave way to a fallback; `None` if it has none."""
        each = (broadcast_map(lambda part: part.fell_back(), part) for part in self.parts)
        return either(*(flags if flags is None else flags.any() for flags in each))

    def edits(self) -> list[Array]:
        """Cheap tests, of which one is true if its arrays have changed since it was made."""
        return [flag for part in self.parts for flag in broadcast_map(lambda f: f.edits(), part)]

    def unless_edited(self, report: Report) -> Report:
        """`report`, for a factor that the user has held, as a pytree."""
        if not (flags := constant(self).edits()):
            return report
        edited = functools.reduce(jnp.logical_or, map(jnp.any, flags))
        return report.after(first_failure((edited, Status.EDITED)))

    def preparation(self, dtype: np.dtype) -> Report:
        return Report.exact(self.status(), dtype)._replace(fallback=self.fell_back())

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """`yᵀ A⁻¹ y` for each column, with the log-determinant if asked. Override to share work."""
        # A singular part fails the log-determinant, which spares its derivative a callback.
        x, report = raising(not logdet or self.is_iterative, self.solve)(y)
        return self._with_logdet(jnp.sum(y * x, axis=0), x, report, logdet)

    def _with_logdet(self, inv_quad: Array, x: Array, report: Report, logdet: bool) -> Quadratic:
        if not logdet:
            return Quadratic(inv_quad, jnp.zeros((), x.dtype), x, report)
        value, second = self.logdet()
        return Quadratic(inv_quad, value, x, report.then(second))

    @property
    def layout(self) -> Ragged | None:
        """The segments of ragged blocks, which it solves for one by one."""
        return None

    @property
    def parts(self) -> list["Factor"]:
        """The factors that it is made of, without those inside the matrices that it holds."""
        return _factors_in(self)

    @property
    def is_iterative(self) -> bool:
        """Whether it iterates, or a part does."""
        return self.iterates or any(part.is_iterative for part in self.parts)

    def is_direct_for(self, columns: int) -> bool:
        """Whether this factor, or a part, stops iterating when given so many columns at once."""
        return any(part.is_direct_for(columns) for part in self.parts)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return checked(*self.solve(x.astype(self.dtype))).astype(x.dtype)

    _rmatmul = Operator._rmatmul

    # What a structure may do better than solves do.

    @property
    def has_diagonal(self) -> bool:
        """Whether `inverse_diagonal` takes much less than a solve for each row."""
        return False

    def inverse_diagonal(self) -> Found:
        """`diag(A⁻¹)`."""
        units = lambda index: jax.nn.one_hot(index, self.size, dtype=self.dtype, axis=0)
        return self.forms_by_chunks(units, self.size)

    def has_forms(self, cross: Operator) -> bool:
        """Whether `column_forms` and `conditional_variance` need not form `cross`."""
        return False

    def column_forms(self, cross: Operator) -> Found:
        """`diag(crossᵀ A⁻¹ cross)`."""
        found = self.quadratic(cross._dense().astype(self.dtype), False)
        return found.inv_quad, found.report

    def forms_by_chunks(self, columns: Callable[[Positions], Array], count: int) -> Found:
        """The quadratic forms of `count` columns, of which `columns` makes some at a time."""

        def some(index: Positions) -> Found:
            found = self.quadratic(columns(index), False)
            return found.inv_quad, constant(found.report)

        # A direct method factorises for each chunk, which may then be as large as the matrix.
        least = self.size if self.is_direct_for(count) else 16
        forms, reports = map_chunks(some, np.arange(count), width=self.size // _WIDER, least=least)
        return forms, reports.worst()

    def inverse_root(self, z: Float[Array, "n k"]) -> Found | None:
        """`R z` for some `R` with `R Rᵀ = A⁻¹`, if one is at hand. `z` is a constant."""
        return None

    def wide_root(self) -> tuple[Operator, Report] | None:
        """An `R` with `R Rᵀ = A` whose products are quick, even if `A` is singular."""
        return None

    # `A` is a kernel plus noise, and `cross` is that kernel between its points and new ones. These
    # are the moments there, for a structure that has them without the usual formulas' cancellation.

    def conditional_mean(
        self, cross: Operator, b: Float[Array, "n k"], solved: Callable[[], Array]
    ) -> tuple[Array, Report | None]:
        """`crossᵀ A⁻¹ b`. There is no report if it rests on `solved()`, a checked `A⁻¹ b`."""
        return exact_product(transpose(cross), solved()), None

    def conditional_variance(self, cross: Operator, prior: Float[Array, " m"]) -> Found:
        """`prior - diag(crossᵀ A⁻¹ cross)`."""
        forms, report = self.column_forms(cross)
        return prior - forms, report

    def conditional_product(
        self, cross: Operator, prior: Operator, apply: Callable[[Operator], Array]
    ) -> Found | None:
        """`(prior - crossᵀ A⁻¹ cross) x`, where `apply` multiplies any operator by `x`.

        It is `None` where the mean serves as well.
        """
        return None


def _factors_in(whole: Operator) -> list[Factor]:
    found = []
    for part in jax.tree.leaves(whole, is_leaf=lambda x: x is not whole and is_operator(x)):
        if isinstance(part, Factor):
            found.append(part)
        elif isinstance(part, BatchAxis):
            found += _factors_in(part)
    return found


def product_flops(op: Any) -> float:
    """Roughly the work of one product: a kernel's entries, or else the numbers that are stored."""
    if isinstance(op, Kernel):
        start = len(op._mapped_shape) + 1
        coordinates = sum(math.prod(field.shape[start:]) for field in jax.tree.leaves(op.x))
        return math.prod(op.matrix_shape) * (10 + 3 * coordinates)
    members, flops = math.prod(op._mapped_shape) or 1, 0.0
    for part in jax.tree.leaves(op, is_leaf=lambda x: x is not op and is_operator(x)):
        if not is_operator(part):
            flops += 2 * math.prod(jnp.shape(part)) / members
        elif isinstance(op, Kronecker):
            flops += product_flops(part) * op.matrix_shape[1] / max(part.matrix_shape[1], 1)
        else:
            flops += product_flops(part) * math.prod(part.batch_shape) / members
    return flops
