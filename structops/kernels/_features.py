"""Kernels of finite rank, as weighted features: `k(x, y) = Σ weights * φ(x) * φ(y)`."""

import collections
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops.kernels._base import Constant, Product, Sum, opened
from structops.kernels._choice import choose, flattened, read_by
from structops.kernels._dot_product import Linear, Polynomial
from structops.kernels._points import Points, count

Features = tuple[Float[Array, "n r"], Float[Array, " r"]]


def feature_count(k: Any, point: Any) -> float:
    """How many features `k` has; infinity if that is not known. `point` is a type, or a length."""
    if isinstance(k, Sum):
        return feature_count(k.left, point) + feature_count(k.right, point)
    if isinstance(k, Product):
        return feature_count(k.left, point) * feature_count(k.right, point)
    k, where = opened(k)
    if type(k) not in (Linear, Polynomial):
        return 1 if type(k) is Constant else math.inf
    d = len(read_by(where, point))
    return d if type(k) is Linear else math.comb(d + k.degree, d)


def features(k: Any, points: Points, dtype: np.dtype) -> Features:
    """The features of each point, and their weights, for a kernel that has finitely many."""
    if isinstance(k, Sum | Product):
        (a, a_weights), (b, b_weights) = (features(p, points, dtype) for p in (k.left, k.right))
        if isinstance(k, Sum):
            return jnp.hstack([a, b]), jnp.concatenate([a_weights, b_weights])
        return jax.vmap(jnp.kron)(a, b), jnp.kron(a_weights, b_weights)
    (k, where), ones = opened(k), jnp.ones((count(points), 1), dtype)
    k = k._astype(dtype)
    points = ones if isinstance(k, Constant) else flattened(choose(points, where, 1, dtype), 1)
    if not isinstance(k, Polynomial):
        return points, jnp.full(points.shape[1], k.variance)

    # The multinomial theorem. Coordinate 0 is the constant, whose weight is the offset.
    padded = jnp.hstack([ones, points])
    choices = list(itertools.combinations_with_replacement(range(padded.shape[1]), k.degree))
    chosen = np.array(choices, int).reshape(len(choices), k.degree)
    orders = np.array([_orderings(choice) for choice in choices], points.dtype)
    offsets = jnp.stack([k.offset**power for power in range(k.degree + 1)])
    values = functools.reduce(jnp.multiply, (padded[:, column] for column in chosen.T), ones)
    return values, k.variance * orders * offsets[np.sum(chosen == 0, axis=1)]


def _orderings(choice: tuple[int, ...]) -> float:
    repeats = collections.Counter(choice).values()
    return math.factorial(len(choice)) / math.prod(map(math.factorial, repeats))


def split_finite(k: Any, point: Any, limit: int) -> tuple[Any, Any]:
    """`k` as a sum of two kernels, the second with at most `limit` features. Either may be None."""
    if feature_count(k, point) <= limit:
        return None, k
    if isinstance(k, Sum):
        pairs = zip(*(split_finite(part, point, limit) for part in (k.left, k.right)), strict=True)
        rest, finite = (b if a is None else a if b is None else Sum(a, b) for a, b in pairs)
        return rest, finite
    if isinstance(k, Product):
        for scale, other in ((k.left, k.right), (k.right, k.left)):
            if type(scale) is Constant:
                parts = split_finite(other, point, limit)
                rest, finite = (None if part is None else Product(scale, part) for part in parts)
                return rest, finite
    return k, None
