"""Covariance functions, for `so.Kernel`.

A kernel is a function of two points that returns a scalar. Those here are pytrees of their
hyperparameters, and they combine by `+` and `*`, with each other, with numbers and with any
function of two points. `k.on(...)` gives `k` a part of each point.

>>> from structops import kernels
>>> k = 2.0 * kernels.RBF(lengthscale=0.5) + kernels.Constant(1.0)
>>> float(k(0.3, 0.3))
3.0
"""

from structops.kernels._base import Constant
from structops.kernels._coregion import Coregion
from structops.kernels._dot_product import Linear, Polynomial
from structops.kernels._oscillating import Cosine, Oscillator
from structops.kernels._state_space import StateSpace
from structops.kernels._stationary import (
    RBF,
    Matern,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
)

__all__ = [
    "RBF",
    "Constant",
    "Coregion",
    "Cosine",
    "Linear",
    "Matern",
    "Matern12",
    "Matern32",
    "Matern52",
    "Oscillator",
    "Periodic",
    "Polynomial",
    "RationalQuadratic",
    "StateSpace",
]
