"""A 2 × 2 grid of blocks, by eliminating one block of its diagonal.

With the pivot `A` and its Schur complement `S = D - C A⁻¹ B`, the determinant of `[[A, B], [C, D]]`
is `det A det S`, and a solve takes two with `A` and one with `S`. For saddle points, see Benzi,
Golub and Liesen (2005), "Numerical solution of saddle point problems".
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops._core.unchecked import unchecked
from structops.linalg._numerics.norms import non_finite, probe
from structops.linalg._protocol.factor import Factor, Method, Quadratic, product_flops
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding, is_unstable
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._structures.dense.factor import CholeskyFactor, LUFactor
from structops.linalg._structures.products import TransposedFactor
from structops.operators._base import Operator, transpose
from structops.operators._indexing.selection import select
from structops.operators._structure import take


class Grid(NamedTuple):
    """A matrix cut in four. The pivot's rows and columns are `own`, and the others `rest`."""

    op: Operator
    own: range
    rest: range

    def blocks(self) -> tuple[Operator, Operator, Operator, Operator]:
        """`A`, `B`, `C` and `D`."""
        a, b, c, d = (take(self.op, i, j) for i in self[1:] for j in self[1:])
        return a, b, c, d


class SchurFactor(Guarded):
    """Elimination without pivoting loses digits where `A` is nearer to singular than the whole.

    So the factor is tested when it is made, and each solve is refined once.
    """

    pivot: Factor
    complement: Factor
    outcome: Int[Array, ""]
    own: range = eqx.field(static=True)
    rest: range = eqx.field(static=True)
    refinements: ClassVar[int] = 1

    def __init__(
        self, grid: Grid, pivot: Factor, complement: Factor, dtype: Any, strict: bool
    ) -> None:
        """The test is `strict` where a dense factorisation would be cheap."""
        self.size, (self.op, self.own, self.rest) = len(grid.op), grid
        self.pivot, self.complement = pivot, complement
        op, *parts = constant((grid.op, pivot, complement))
        solve = functools.partial(_eliminate, grid._replace(op=op), parts)
        failed = (pivot.status() != 0) | (complement.status() != 0)
        self.outcome = first_failure(
            (non_finite(op._matmul(probe(self.size, dtype)[:, None])), Status.NON_FINITE),
            (failed | is_unstable(grid.op, solve, dtype, strict=strict), Status.UNSTABLE),
        )

    def method(self) -> Method:
        flops = 2 * len(self.rest) ** 2 * len(self.own)
        dense = isinstance(self.complement, CholeskyFactor | LUFactor)
        side = "first" if self.own.start == 0 else "last"
        text = f"Schur complement of the {side} {len(self.own):,} rows"
        return Method(text, flops if dense else 2 * product_flops(self.op))

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        op, parts = self.op, [self.pivot, self.complement]
        if transposed:
            op, parts = transpose(op), [TransposedFactor(part.size, part) for part in parts]
        return unchecked(_eliminate)(Grid(op, self.own, self.rest), parts, b)

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return super().quadratic(y, logdet)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        (first, one), (second, other) = self.pivot.logdet(), self.complement.logdet()
        return first + second, one.then(other).after(self.outcome)


def _eliminate(grid: Grid, parts: Sequence[Factor], b: Array) -> Array:
    (_, upper, lower, _), (pivot, complement) = grid.blocks(), parts
    own, rest = select(b, grid.own), select(b, grid.rest)
    second, _ = complement.solve(rest - lower._matmul(pivot.solve(own)[0]))
    first, _ = pivot.solve(own - upper._matmul(second))
    return jnp.concatenate([first, second] if grid.own.start == 0 else [second, first])
