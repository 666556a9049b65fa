"""The graph that a fit makes for itself, whose neighbours are near as the kernel measures it.

So a column that only the trend reads doesn't count, and days count beside degrees by their
lengthscales.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from structops._core.flax import unboxed
from structops.gp._fit.parameters import gram
from structops.gp._fit.tables import coordinates
from structops.kernels import Constant, Coregion, Linear, Polynomial
from structops.kernels._base import factors_of, is_formula, opened
from structops.kernels._choice import numbered, one_of, read_by
from structops.kernels._stationary import Radial
from structops.linalg import Neighbors, neighbors

Rates = Float[np.ndarray, " d"]

_FEW_TASKS = 4  # With more, a point would have too few neighbours of its own task.
_ALIKE = 1.5  # Rates whose ratios are within this factor give about as good a graph.


def rates_of(k: Any, points: Any, is_fitted: bool) -> Rates:
    """How quickly `k` changes along each feature. Lengthscales count only once they are fitted."""
    variances = coordinates(points).var(axis=0)
    variances, rates = np.where(variances > 0, variances, 1), np.zeros_like(variances)
    for factor in factors_of(k):
        own, where = opened(factor)
        read = read_by(where, one_of(points)) if is_formula(own) else _read_by(factor, points)
        if not read or _is_thin(own):
            continue
        units = np.sqrt(variances[read].mean())
        if isinstance(own, Radial):
            given = abs(np.asarray(unboxed(own.lengthscale)))
            units = given if is_fitted else np.sqrt(variances[read]) if given.ndim else units
        rates[read] = np.maximum(rates[read], 1 if isinstance(own, Coregion) else 1 / units)
    return rates / rates.max() if rates.any() else rates + 1


def _is_thin(k: Any) -> bool:
    """Whether `k` has so low a rank that any neighbours serve it."""
    if isinstance(k, Coregion):
        return len(unboxed(k.matrix)) <= _FEW_TASKS
    return isinstance(k, Constant | Linear | Polynomial)


def _read_by(k: Any, points: Any) -> list[int]:
    """The features along which a user's kernel changes, while the others stay."""
    numbers = numbered(one_of(points))
    along = lambda j: jax.tree.map(lambda x, own: np.where(own == j, x, x[:1]), points, numbers)
    still = gram(k, along(-1))
    count = coordinates(points).shape[1]
    return [j for j in range(count) if not np.array_equal(gram(k, along(j)), still)]


def are_alike(a: Rates, b: Rates) -> bool:
    return bool(np.all((a <= _ALIKE * b) & (b <= _ALIKE * a)))


def graph_of(points: Any, rates: Rates, count: int) -> Neighbors:
    return neighbors((coordinates(points) * rates)[:, rates > 0], count)
