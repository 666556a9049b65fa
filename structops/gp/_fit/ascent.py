"""Maximise a smooth function of a few numbers, which is NaN wherever it can't be computed.

This is BFGS, as in chapter 6 of Nocedal and Wright (2006). SciPy's and optax's have no bound on a
step, and so leap to lengthscales where the likelihood is flat. They also stop by the gradient,
whose size says little where one curvature is a million times another. Here the first and the last
curvature are measured, and the test is the gain that a Newton step promises.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " p"]
Objective = Callable[[Vector], tuple[float, Vector]]

_LONGEST = 2.0  # The most that a step changes any one number.
_TRIES = 12  # Of one line search.
_DIFFERENCE, _MOST_MEASURED = 2e-5, 40  # The curvature in more numbers than this is only learnt.
_FLATTEST = 0.1  # A smaller curvature counts as this.
_GAIN = 1e-4  # In nats, what may be left to gain.
_ROUNDING = 0.05  # And what may be, if rounding hides it from the line search.


class Point(NamedTuple):
    place: Vector
    value: float
    slope: Vector


class Ascent(NamedTuple):
    """Where an ascent ended, the inverse curvature there, and the gain that is still promised."""

    point: Point
    inverse: Float[np.ndarray, "p p"]
    gain: float
    converged: bool


def ascend(
    f: Objective, start: Vector, steps: int, inverse: np.ndarray | None = None, rough: bool = False
) -> Ascent:
    """Take up to `steps` steps uphill. A `rough` ascent ends sooner, and trusts its curvature."""
    point, is_fresh = Point(start, *f(start)), inverse is None
    inverse = _measured(f, point) if inverse is None else inverse
    promised = lambda: float(point.slope @ inverse @ point.slope / 2)
    for _ in range(steps):
        is_near = promised() < (30 * _GAIN if rough else _GAIN if is_fresh else _GAIN / 10)
        is_level = point.slope @ point.slope / 2 < _FLATTEST * _GAIN
        if is_level or (is_near and (is_fresh or rough)):
            return Ascent(point, inverse, promised(), True)
        new = None if is_near else _search(f, point, inverse @ point.slope)
        if new is not None:
            point, inverse, is_fresh = new, _updated(inverse, point, new), False
        elif is_fresh:
            return Ascent(point, inverse, promised(), promised() < _ROUNDING)
        else:
            inverse, is_fresh = _measured(f, point), True
    return Ascent(point, inverse, promised(), False)


def _measured(f: Objective, point: Point) -> np.ndarray:
    """The inverse of the curvature by differences of slopes, made positive definite."""
    eye = np.eye(len(point.place))
    if len(eye) > _MOST_MEASURED:
        return eye
    rows = np.array([point.slope - f(point.place + _DIFFERENCE * e)[1] for e in eye]) / _DIFFERENCE
    rows = np.where(np.isfinite(rows), rows, eye)
    values, vectors = np.linalg.eigh((rows + rows.T) / 2)
    return vectors / np.maximum(abs(values), _FLATTEST) @ vectors.T


def _updated(inverse: np.ndarray, old: Point, new: Point) -> np.ndarray:
    s, y = new.place - old.place, old.slope - new.slope
    if (bend := s @ y) <= 1e-10 * np.linalg.norm(s) * np.linalg.norm(y):
        return inverse
    pulled = inverse @ y
    half = np.outer(s, (1 + y @ pulled / bend) * s / 2 - pulled) / bend
    return inverse + half + half.T


def _search(f: Objective, point: Point, direction: Vector) -> Point | None:
    """A point along `direction` that is higher, and if it can be had, where the slope is less."""
    rise, most = point.slope @ direction, _LONGEST / abs(direction).max()
    length, best = min(1.0, most), None
    for _ in range(_TRIES):
        place = point.place + length * direction
        new = Point(place, *f(place))
        gain = new.value - point.value
        if gain > 1e-4 * length * rise and (best is None or new.value > best.value):
            if new.slope @ direction < 0.7 * rise or length >= most:
                return new
            best, length = new, min(4 * length, most)
        elif best is not None:
            break
        else:  # Go to the top of the parabola through what is known.
            top = length * rise / (2 * (length * rise - gain)) if np.isfinite(gain) else 0
            length = most = length * min(max(top, 0.1), 0.5)
    return best
