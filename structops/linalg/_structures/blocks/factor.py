"""The factors of a block-diagonal, as it stands or with small blocks padded."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.report import Report
from structops.linalg._structures.products import Composite, in_turn, solve_from
from structops.operators._batching.mapping import vmap
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import as_repeat


class BlockFactor(Composite):
    """A factor for each block of a block-diagonal."""

    blocks: Members
    takes_guess: ClassVar[bool] = True

    def method(self) -> Method:
        return Method("block by block", 0)

    def _each(self, fn: Callable[..., Any], *columns: Float[Array, "n k"]) -> list[Any]:
        return list(map(vmap(fn), self.blocks.groups, *(self.blocks.split(b, 0) for b in columns)))

    def solve(self, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None = None) -> Found:
        start = () if guess is None else (guess,)
        xs, reports = zip(*self._each(solve_from, b, *start), strict=True)
        return self.blocks.merge(xs, 0), in_turn(report.worst() for report in reports)

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        values, reports = [], []
        for group in self.blocks.groups:
            repeated: Any = as_repeat(group)
            if repeated is None or not repeated.count:
                value, report = vmap(lambda block: block.logdet())(group)
                value, report = value.sum(), report.worst()
            else:
                value, report = repeated.op.logdet()
                value, report = value * float(repeated.count), report.times(repeated.count)
            values.append(value)
            reports.append(report)
        return functools.reduce(jnp.add, values), in_turn(reports)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        # The repeats of one block share its log-determinant, which so has a pass of its own.
        at_once = logdet and all(as_repeat(group) is None for group in self.blocks.groups)
        parts = self._each(lambda block, part: block.quadratic(part, at_once), y)
        inv_quad = functools.reduce(jnp.add, (part.inv_quad.sum(0) for part in parts))
        x = self.blocks.merge([part.x for part in parts], 0)
        report = in_turn(part.report.worst() for part in parts)
        if at_once:
            return Quadratic(
                inv_quad,
                functools.reduce(jnp.add, (part.logdet.sum() for part in parts)),
                x,
                report,
            )
        return self._with_logdet(inv_quad, x, report, logdet)


class PaddedFactor(Composite):
    """`inner` is the factor of the same matrix with its rows at `slots`, and else the identity."""

    inner: Factor
    slots: Int[Array, " n"]
    takes_guess: ClassVar[bool] = True

    def method(self) -> Method:
        return Method("small blocks padded to shared sizes", 0)

    def _spread(self, b: Float[Array, "n k"]) -> Float[Array, "padded k"]:
        zeros = jnp.zeros((self.inner.size, b.shape[1]), b.dtype)
        return zeros.at[self.slots].set(b, unique_indices=True)

    def solve(self, b: Float[Array, "n k"], guess: Float[Array, "n k"] | None = None) -> Found:
        start = None if guess is None else self._spread(guess)
        x, report = solve_from(self.inner, self._spread(b), start)
        return x[self.slots], report

    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return self.inner.logdet()

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        found = self.inner.quadratic(self._spread(y), logdet)
        return found._replace(x=found.x[self.slots])
