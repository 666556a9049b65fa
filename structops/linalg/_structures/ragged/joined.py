"""Ragged blocks as one matrix, in which each spare slot is a block of its own."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.derivatives import constant
from structops.linalg._protocol.factor import Factor, Found, Method
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.view import View
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.operators._base import Operator, symmetry, with_symmetry
from structops.operators._composites.scaled import diagonal_values
from structops.operators._ragged.function import Blocks
from structops.ragged._layout import rows


def as_blocks(view: View) -> Blocks | None:
    """The whole matrix as square blocks, with its scale and its diagonal taken in."""
    blocks = view.core
    if blocks.columns is not None:
        return None
    blocks = blocks if view.is_bare else blocks.scaled(view.scale)
    blocks = blocks if view.diagonal is None else blocks.shifted(diagonal_values(view.diagonal))
    return with_symmetry(blocks, symmetry(view.op))


class JoinedFactor(Factor):
    """`segments` has a layout, and zeros in the spare slots. A ragged kernel takes it as it is."""

    segments: Any
    positive: bool = eqx.field(static=True)

    def __init__(self, segments: Factor, positive: bool) -> None:
        self.size, self.segments, self.positive = segments.size, segments, positive
        self._marker = None  # type: ignore[assignment]

    @property
    def _mapped_shape(self) -> tuple[int, ...]:
        return self.segments._mapped_shape

    def method(self) -> Method:
        return self.segments.method()

    @property
    def _spare(self) -> DiagonalFactor:
        op = self.segments.op
        d = jnp.where(op.rows.slot_mask, 1, op.spare_diagonal).astype(self.dtype)
        return DiagonalFactor(self.size, d, self.positive)

    def _report(self, each: Report) -> Report:
        """The errors of like segments are alike, so they add up."""
        whole = each.worst()._replace(stderr=constant(each.stderr).sum())
        return whole._replace(status=jnp.maximum(whole.status, self._spare.status()))

    def _with_spare(self, found: Found, spare: Array) -> Found:
        values, report = found
        real = rows(self.segments.layout.slot_mask, values)
        return jnp.where(real, values, spare), self._report(report)

    def status(self) -> Int[Array, ""]:
        return self._report(self.segments.preparation(self.dtype)).status

    def fell_back(self) -> None:
        return None

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Report]:
        return self._with_spare(self.segments.solve(b), self._spare.solve(b)[0])

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        values, report = self.segments.logdet()
        return values.sum() + self._spare.logdet()[0], self._report(report)

    @property
    def has_diagonal(self) -> bool:
        return True

    def inverse_diagonal(self) -> Found:
        return self._with_spare(self.segments.inverse_diagonal(), 1 / self._spare.divisor)

    def wide_root(self) -> tuple[Operator, Report] | None:
        return self.segments.wide_root()
