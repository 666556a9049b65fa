"""A rational approximation of the inverse square root, which turns a root into shifted solves.

    λ^-½ = 2/π ∫ ds / (λ + s²)   over s > 0        ≈  Σ weights[j] / (λ + shifts[j])

Substituting Jacobi's elliptic function `sc` for `s` and taking the midpoint rule gives a relative
error of `4 exp(-π² q / L)` with `q` nodes, for all `λ` from `16 exp(-2 L)` to 1. This is the third
method of Hale, Higham and Trefethen (2008), "Computing A^α, log(A), and related matrix functions by
contour integrals". Here `sc` is computed as a sum over its six nearest poles.
"""

import math

import numpy as np
from jaxtyping import Float


def inverse_root_rule(
    lowest: float, rtol: float
) -> tuple[Float[np.ndarray, " q"], Float[np.ndarray, " q"]]:
    """The ascending shifts and the weights that are within `rtol` from `lowest` to 1."""
    length = math.log(16 / lowest) / 2
    count = math.ceil(math.log(4 / rtol) * length / math.pi**2)
    step = length / count
    distance = length * np.arange(-5, 6, 2)[:, None] - step * (np.arange(count) + 0.5)
    s = np.sum(1 / np.sinh(distance), axis=0)
    slope = np.sum(1 / (np.sinh(distance) * np.tanh(distance)), axis=0)
    return s**2, 2 / math.pi * step * slope
