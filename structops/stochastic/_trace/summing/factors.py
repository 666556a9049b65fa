"""Functions of listed outcomes, kept as logarithms, and the ways to take an axis out of them."""

import functools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops.stochastic._trace.named import Axes, Named
from structops.stochastic._trace.program import Axis, ordered

# `sum_by_product` is accurate, to the third derivative, for log-probabilities above this.
LEAST_LOG_FOR_PRODUCT = -25.0
# The derivative for a probability of 0 can be any size, and an infinite one would spread NaN.
_LARGEST_LOG_SLOPE = 30.0
# So few multiplications take less time than the call of a matrix product.
_MOST_TO_FUSE = 2048


class Factor(eqx.Module):
    """The scalar `zeros * exp(logs)`, where `zeros` is 1, or else a 0 that has derivatives."""

    logs: Named
    zeros: Named | None = None
    site: Axis | None = eqx.field(static=True, default=None)
    """The axis of the site whose probabilities these are, if they are nothing more."""
    is_noise: bool = eqx.field(static=True, default=False)
    """Whether it is only for `draw_of` to draw a site by."""

    @property
    def axes(self) -> Axes:
        return ordered([*self.logs.axes, *(self.zeros.axes if self.zeros else ())])

    def as_logs(self) -> Named:
        """The logarithm, which has no derivative for what is 0."""
        if self.zeros is None:
            return self.logs
        return self.logs.where(Named(self.zeros.array != 0, self.zeros.axes), -jnp.inf)


SumOut = Callable[[Axis, Sequence[Factor]], Factor]


def product(factors: Sequence[Factor]) -> Factor:
    """An outcome that can't happen may cost anything, so -inf in one factor prevails over NaN."""
    if len(factors) == 1:
        return factors[0]
    logs = _add([factor.logs for factor in factors])
    for factor in factors:
        if factor.site is not None:
            logs = logs.where(Named(~jnp.isneginf(factor.logs.array), factor.logs.axes), -jnp.inf)
    parts = [factor.zeros for factor in factors if factor.zeros is not None]
    if not parts:
        return Factor(logs)
    zeros = functools.reduce(Named.times, parts)
    array, axes = logs.spread(zeros.axes)
    is_void = (zeros.aligned(axes) == 0) & ~jnp.isfinite(array)
    return Factor(Named(jnp.where(is_void, -jnp.inf, array), axes), zeros)


def sum_of_logs(axis: Axis, factors: Sequence[Factor]) -> Factor:
    """The sum over `axis` of the factors' product, whatever their range."""
    whole = product(factors)
    logs, axes = whole.logs.spread(whole.axes)
    position, rest = axes.index(axis), tuple(other for other in axes if other is not axis)
    zeros = None if whole.zeros is None else whole.zeros.aligned(axes)
    logs, zeros = _log_sum(logs, zeros, position)
    return Factor(Named(logs, rest), None if zeros is None else Named(zeros, rest))


@functools.partial(jax.jit, static_argnums=2)
def _log_sum(logs: Array, zeros: Array | None, axis: int) -> tuple[Array, Array | None]:
    if zeros is None:
        shift = largest(logs, axis)
        return _log(jnp.exp(logs - shift).sum(axis)) + shift.squeeze(axis), None
    top = jax.lax.stop_gradient(jnp.where(zeros == 0, -jnp.inf, logs)).max(axis, keepdims=True)
    shift = jnp.where(jnp.isfinite(top), top, largest(logs, axis))
    logs = logs - shift
    terms = jnp.exp(jnp.where((zeros == 0) & (logs > _LARGEST_LOG_SLOPE), _LARGEST_LOG_SLOPE, logs))
    total, size = (zeros * terms).sum(axis), jax.lax.stop_gradient(terms).sum(axis)
    # The size of a sum that is 0 goes into `logs`, or its derivative would grow along a chain.
    is_zero = total == 0
    logs = _log(jnp.where(is_zero, size, total)) + shift.squeeze(axis)
    return logs, jnp.where(is_zero, total / jnp.maximum(size, 1), 1)


def sum_by_product(axis: Axis, factors: Sequence[Factor]) -> Factor:
    """The same sum as a matrix product, if no probability is below `LEAST_LOG_FOR_PRODUCT`.

    The other factors must be finite, and are scaled so that their largest product is 1. The sum is
    then at least the least probability, so what underflows can't matter.
    """
    own = [factor.logs for factor in factors if factor.site is axis]
    others = [factor.logs for factor in factors if factor.site is not axis]
    if not own or not others:
        return sum_of_logs(axis, factors)
    logs, chances = _add(others), Named(jnp.exp(own[0].array), own[0].axes)
    shift = jax.lax.stop_gradient(logs).reduce(jnp.max, [axis])
    terms = Named(jnp.exp(logs.array - shift.aligned(logs.axes)), logs.axes)
    total, rest = contract(axis, terms, chances)
    return Factor(Named(jnp.log(total), rest).plus(shift))


def contract(axis: Axis, a: Named, b: Named) -> Named:
    """The sum over `axis` of the product of two scalars."""
    rest = ordered({*a.axes, *b.axes} - {axis})
    if math.prod(other.size for other in (axis, *rest)) <= _MOST_TO_FUSE:
        return a.times(b).reduce(jnp.sum, [axis])
    numbers = lambda some: [(*rest, axis).index(other) for other in some]
    operands = a.array, numbers(a.axes), b.array, numbers(b.axes), numbers(rest)
    return Named(jnp.einsum(*operands, precision="highest"), rest)  # type: ignore[call-overload]


def best_of(axis: Axis, factors: Sequence[Factor]) -> Factor:
    """The largest product along `axis`. Its derivative marks just one outcome, even in a tie."""
    logs, axes = product(factors).logs
    position = axes.index(axis)
    best = jnp.take_along_axis(logs, logs.argmax(position, keepdims=True), position)
    return Factor(Named(best.squeeze(position), axes[:position] + axes[position + 1 :]))


def draw_of(axis: Axis, factors: Sequence[Factor]) -> Factor:
    """The sum over `axis`, whose derivative marks one outcome, drawn in proportion to its term.

    One of the factors is not a term, but Gumbel noise. That serves for all outcomes of the other
    sites, since just one of those is marked, and by other noise.
    """
    (noise,) = (factor.logs for factor in factors if factor.is_noise)
    terms = [factor for factor in factors if not factor.is_noise]
    logs, axes = product(terms).logs.spread(noise.axes)
    position, fixed = axes.index(axis), jax.lax.stop_gradient(logs)
    scores = fixed - largest(fixed, position) + noise.aligned(axes)
    drawn = jnp.take_along_axis(logs, scores.argmax(position, keepdims=True), position)
    mark = jnp.where(jnp.isfinite(drawn), drawn - jax.lax.stop_gradient(drawn), 0)
    total = _log_sum(fixed, None, position)[0] + mark.squeeze(position)
    return Factor(Named(total, axes[:position] + axes[position + 1 :]))


def normalised(factor: Factor, axes: Sequence[Axis]) -> tuple[Factor, Factor]:
    """`factor` over its largest value along `axes`, and that value.

    The logarithms in a long chain would otherwise grow until rounding hid their differences.
    """
    top = jax.lax.stop_gradient(factor.as_logs()).reduce(jnp.max, axes)
    shift = Named(jnp.where(jnp.isfinite(top.array), top.array, 0), top.axes)
    return Factor(factor.logs.plus(Named(-shift.array, shift.axes)), factor.zeros), Factor(shift)


def largest(logs: Array, axis: int) -> Array:
    top = jax.lax.stop_gradient(logs).max(axis, keepdims=True)
    return jnp.where(jnp.isfinite(top), top, 0)


def _add(logs: Sequence[Named]) -> Named:
    return functools.reduce(Named.plus, sorted(logs, key=lambda x: jnp.size(x.array)))


def _log(x: Array) -> Array:
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))
