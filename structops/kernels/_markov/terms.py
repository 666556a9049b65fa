"""A kernel on points as terms on times: whether it is a state-space model, and how large."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops.kernels._base import Constant, Product, Sum, factors_of, opened
from structops.kernels._choice import choose, flattened, numbered, one_of, read_by
from structops.kernels._coregion import Coregion
from structops.kernels._markov.lanes import times_of
from structops.kernels._markov.protocol import Markov


def state_size(k: Any) -> float:
    """The size of the state of `k`; infinity if it has none."""
    if isinstance(k, Sum):
        return state_size(k.left) + state_size(k.right)
    if isinstance(k, Product):
        return state_size(k.left) * state_size(k.right)
    k = opened(k)[0]
    if isinstance(k, Coregion):
        return k.matrix.shape[-1]
    return k._kind.size if isinstance(k, Markov) else 1 if isinstance(k, Constant) else math.inf


def time_of(k: Any, points: Any, batch_axes: int = 0) -> tuple[Array, int] | None:
    """The field of `points` and the feature of it that is the time, if `k` reads only one."""
    point, parts = one_of(points, batch_axes + 1), list(map(opened, factors_of(k)))
    timed = [where for part, where in parts if isinstance(part, Markov)]
    if not timed and not all(isinstance(part, Constant) for part, _ in parts):
        return None
    read = {tuple(read_by(where, point)) for where in timed or [()]}
    if len(read) > 1 or len(numbers := read.pop()) != 1:
        return None
    fields = zip(jax.tree.leaves(points), jax.tree.leaves(numbered(point)), strict=True)
    return next((a, numbers[0] - own.min()) for a, own in fields if numbers[0] in own)


class Term(NamedTuple):
    """`weight` times the product of the correlations of `factors`.

    With `tasks`, the weight is a matrix, and those are each point's row of it.
    """

    weight: Float[Array, "*tasks"]
    factors: tuple[Any, ...]
    tasks: Int[Array, " n"] | None = None
    doubts: tuple[Bool[Array, ""], ...] = ()  # Whether a factor may be no covariance.

    def times(self, other: "Term") -> "Term":
        rest = self.factors + other.factors, self.doubts + other.doubts
        if self.tasks is None or other.tasks is None:
            tasks = other.tasks if self.tasks is None else self.tasks
            return Term(self.weight * other.weight, rest[0], tasks, rest[1])
        tasks = self.tasks * len(other.weight) + other.tasks
        return Term(jnp.kron(self.weight, other.weight), rest[0], tasks, rest[1])


class Part(NamedTuple):
    """Some terms of a kernel, with their times. The parts of a sum have equal times."""

    terms: list[Term]
    times: Float[Array, " n"]

    @staticmethod
    def of(k: Any, points: Any, dtype: np.dtype) -> "Part":
        """A point that has no row in a matrix of tasks has the time NaN."""
        times = times_in(k, points, dtype)
        for part, where in map(opened, factors_of(k)):
            if isinstance(part, Coregion):
                times *= jnp.where(_tasks(part, where, points, dtype)[1], 1.0, jnp.nan)
        return Part(_terms(k, points, dtype), times)

    def scaled(self, scale: Float[Array, ""]) -> "Part":
        return Part([t._replace(weight=scale * t.weight) for t in self.terms], self.times)

    def then(self, other: "Part") -> "Part":
        """With the points of `other` after its own. That has the same terms, or is never seen."""
        terms = []
        for own, theirs in itertools.zip_longest(self.terms, other.terms):
            if own.tasks is not None:
                more = jnp.zeros(len(other.times), own.tasks.dtype)
                own = own._replace(
                    tasks=jnp.concatenate([own.tasks, more if theirs is None else theirs.tasks])
                )
            terms.append(own)
        return Part(terms, jnp.concatenate([self.times, other.times]))


def times_in(k: Any, points: Any, dtype: np.dtype) -> Float[Array, " n"]:
    """The times of the points of a state-space kernel."""
    field, feature = time_of(k, points)  # type: ignore[misc]
    columns = flattened(field, 1)
    return times_of(field if columns.shape[1] == 1 else columns[:, feature], dtype)


def _tasks(k: Coregion, where: Any, points: Any, dtype: np.dtype) -> tuple[Array, Array]:
    return k._rows(times_of(choose(points, where, 1), dtype))


def _terms(k: Any, points: Any, dtype: np.dtype) -> list[Term]:
    """`k`, multiplied out."""
    if isinstance(k, Sum | Product):
        left, right = (_terms(part, points, dtype) for part in (k.left, k.right))
        return left + right if isinstance(k, Sum) else [a.times(b) for a in left for b in right]
    k, where = opened(k)
    k = k._astype(dtype)
    if isinstance(k, Coregion):
        return [Term(k._symmetric, (), _tasks(k, where, points, dtype)[0])]
    if isinstance(k, Constant):
        return [Term(k.variance, ())]
    factor, variance, doubts = k._whitened()
    return [Term(variance, (factor,), None, doubts)]
