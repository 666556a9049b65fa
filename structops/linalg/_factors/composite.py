"""Factors made of other factors: blocks, Kronecker factors, products, scales and transposes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._doubt import SOLVES_ONLY, judged
from structops.linalg._factors.base import (
    Factor,
    Method,
    Quadratic,
    constant,
    is_iterative,
    parts_of,
)
from structops.linalg._factors.direct import DiagonalFactor
from structops.linalg._factors.padded import PaddedFactor
from structops.linalg._report import Report
from structops.operators._batching.mapping import vmap
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import as_repeat
from structops.operators._composites.kronecker import along_axes


def _total(values: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, values)


def _in_turn(reports: Iterable[Report]) -> Report:
    return functools.reduce(Report.then, reports)


def _largest(statuses: Iterable[Array]) -> Int[Array, ""]:
    return functools.reduce(jnp.maximum, (jnp.max(status, initial=0) for status in statuses))


class BlockFactor(Factor):
    """A factor for each block of a block-diagonal."""

    blocks: Members

    def method(self) -> Method:
        return Method("block by block", 0)

    def status(self) -> Int[Array, ""]:
        return _largest(map(vmap(lambda block: block.status()), self.blocks.groups))

    def _each(self, fn: Callable[..., Any], b: Float[Array, "n k"]) -> list[Any]:
        return list(map(vmap(fn), self.blocks.groups, self.blocks.split(b, 0)))

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        xs, reports = zip(*self._each(lambda block, part: block.solve(part, throw), b), strict=True)
        return self.blocks.merge(xs, 0), _in_turn(report.worst() for report in reports)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        values, reports = [], []
        for group in self.blocks.groups:
            repeated: Any = as_repeat(group)
            if repeated is None or not repeated.count:
                value, report = vmap(lambda block: block.logdet(throw))(group)
                value, report = value.sum(), report.worst()
            else:
                value, report = repeated.op.logdet(throw)
                value, report = value * float(repeated.count), report.times(repeated.count)
            values.append(value)
            reports.append(report)
        return _total(values), _in_turn(reports)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool, throw: bool) -> Quadratic:
        # The repeats of one block share its log-determinant, which so has a pass of its own.
        at_once = logdet and all(as_repeat(group) is None for group in self.blocks.groups)
        parts = self._each(lambda block, part: block.quadratic(part, at_once, throw), y)
        inv_quad = _total(part.inv_quad.sum(0) for part in parts)
        x = self.blocks.merge([part.x for part in parts], 0)
        report = _in_turn(part.report.worst() for part in parts)
        if at_once:
            return Quadratic(inv_quad, _total(part.logdet.sum() for part in parts), x, report)
        return self._with_logdet(inv_quad, x, report, logdet, throw)


class KroneckerFactor(Factor):
    """`(A ⊗ B)⁻¹ = A⁻¹ ⊗ B⁻¹`, for square factors."""

    factors: tuple[Factor, ...]

    def method(self) -> Method:
        return Method("Kronecker product, factor by factor", 0)

    def status(self) -> Int[Array, ""]:
        return _largest(factor.status() for factor in self.factors)

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        reports = []

        def solve(factor: Factor, columns: Array) -> Array:
            x, report = factor.solve(columns, throw)
            reports.append(report)
            return x

        maps: Any = {a: functools.partial(solve, f) for a, f in enumerate(self.factors)}
        return along_axes(maps, b, [factor.size for factor in self.factors]), _in_turn(reports)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        return _weighted_logdet(self.factors, self.size, throw)


class ProductFactor(Factor):
    """`(A B)⁻¹ = B⁻¹ A⁻¹`, for square factors."""

    factors: tuple[Factor, ...]

    def method(self) -> Method:
        return Method("product, factor by factor", 0)

    def status(self) -> Int[Array, ""]:
        return _largest(factor.status() for factor in self.factors)

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        reports = []
        for factor in self.factors:
            b, report = factor.solve(b, throw)
            reports.append(report)
        return b, _in_turn(reports)

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        return _weighted_logdet(self.factors, self.size, throw)


class TransposedFactor(Factor):
    """The transpose of `factor`'s matrix. Its solve is the pullback of `factor`'s."""

    factor: Factor

    def method(self) -> Method:
        return Method("transposed", 0)

    def status(self) -> Int[Array, ""]:
        return self.factor.status()

    def solve(self, b: Float[Array, "n k"], throw: bool) -> tuple[Float[Array, "n k"], Report]:
        solve = lambda v: self.factor.solve(v, throw)
        # An iteration checks its own pullback. A direct method that is in doubt is judged on `b`.
        at = jnp.zeros_like(b) if is_iterative(self.factor) else constant(b)
        _, pullback, report = jax.vjp(solve, at, has_aux=True)
        return pullback(b)[0], report

    def logdet(self, throw: bool) -> tuple[Float[Array, ""], Report]:
        return self.factor.logdet(throw)


def judged_whole(factor: Factor, report: Report, b: Array, product: Callable[[], Array]) -> Report:
    """`report` on a solve, which with a singular factor must show the whole matrix's residual.

    Each factor's own may be small, and still be magnified without bound by the others.
    """
    if not (statuses := _chained_statuses(factor, False)):
        return report
    cause = _largest(statuses)
    return report.then(judged(jnp.where(cause != 0, SOLVES_ONLY, 0), cause, b, product))


def _chained_statuses(factor: Factor, chained: bool) -> list[Array]:
    """Those of the parts that solve though singular, and do so in turn with another part."""
    if getattr(factor, "serves_singular", False):
        return [factor.status()] if chained else []
    if isinstance(factor, KroneckerFactor | ProductFactor):
        chained |= sum(not isinstance(part, DiagonalFactor) for part in factor.factors) > 1
    elif not isinstance(factor, BlockFactor | PaddedFactor | TransposedFactor):
        return []
    return [status for part in parts_of(factor) for status in _chained_statuses(part, chained)]


def _weighted_logdet(factors: Iterable[Factor], size: int, throw: bool) -> tuple[Array, Report]:
    """Each factor's log-determinant counts once for each time that its size goes into `size`."""
    values, reports = [], []
    for factor in factors:
        value, report = factor.logdet(throw)
        values.append(value * float(size // factor.size))
        reports.append(report.times(size // factor.size))
    return _total(values), _in_turn(reports)
