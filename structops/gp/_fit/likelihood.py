"""The restricted likelihood as a function of one vector, and the bar that follows its values."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from structops._core.arrays import TooLargeError
from structops._core.flax import unboxed
from structops.gp._fit.ascent import Vector
from structops.gp._fit.fitted import Data, process
from structops.gp._fit.parameters import Space
from structops.gp._fit.programs import on_device, program
from structops.kernels._base import Combination, Formula, opened
from structops.kernels._points import at

_FLOOR = 1e-10  # Of the variance, the least noise. It keeps the covariance within float64's reach.
_FEW = 4  # With more numbers to fit, there are so many steps that quicker code pays.


class Problem(NamedTuple):
    """All that the likelihood depends on. `spread` is each output's variance about its trend."""

    space: Space
    data: Data
    trend: Callable[..., ArrayLike]
    spread: Float[np.ndarray, " p"]
    token: int  # A program is compiled again for each of these.


class Progress:
    """A bar, with the best value so far on the data that the last step saw."""

    def __init__(self, shown: bool) -> None:
        from tqdm import tqdm

        form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        options = {"bar_format": form, "miniters": 0, "leave": False, "disable": not shown}
        self._bar = tqdm(desc="Compiling", total=1, **options)
        self._best: dict[int, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def reach(self, share: float) -> None:
        self._bar.update(share - self._bar.n)

    def note(self, value: float, count: int) -> None:
        self._best[count] = np.fmax(self._best.get(count, np.nan), value)
        self._bar.set_description_str(f"Fitting {count:,} points", refresh=False)
        self._bar.set_postfix_str(f"log_prob {self._best[count]:.3f}", refresh=False)
        self._bar.update(0)


class Likelihood:
    """The value and the slope at a place: the kernel's vector, then the noises' logarithms."""

    def __init__(self, problem: Problem, is_small: bool, report: Progress) -> None:
        place = np.append(problem.space.start, problem.spread)
        self._run = program(_value_and_slope, int(len(place) > _FEW) if is_small else None)
        self._problem, self._report = on_device(problem), report
        try:  # What is too large is refused now, before any time is spent.
            self._run.lower(place, self._problem)
        except TooLargeError as error:
            raise TooLargeError(
                f"x has {len(problem.data.y):,} points, too many for k's exact likelihood. Pass "
                "graph=20 for Vecchia's approximation, or on times use a Matérn kernel."
            ) from error

    def __call__(self, place: Vector) -> tuple[float, Vector]:
        (value, _), slope = self._all(place)
        value = float(value) if np.isfinite(value) and np.isfinite(slope).all() else np.nan
        self._report.note(value, len(self._problem.data.y))
        return value, slope

    def noise(self, place: Vector) -> Float[np.ndarray, "*p"]:
        return self._all(place)[0][1]

    def _all(self, place: Vector) -> Any:
        return jax.tree.map(np.array, self._run(place, self._problem))


def _log_prob(place: Array, problem: Problem) -> tuple[Array, Array]:
    k, (points, y, *_) = problem.space.kernel(place), problem.data
    size = _size(k, at(points, slice(None, None, 1 + len(y) // 16)))
    noise = jnp.exp(place[-len(problem.spread) :]) + _FLOOR * (size + problem.spread)
    noise = noise.reshape(y.shape[1:])
    return process(k, noise, problem.data, problem.trend).log_prob(y), noise


_value_and_slope = jax.value_and_grad(_log_prob, has_aux=True)


def _size(k: Any, points: Any) -> Any:
    """The kernel's variance, without the terms of low rank, which need no floor."""
    if isinstance(k, Combination):
        return k._join(_size(k.left, points), _size(k.right, points))
    if isinstance(own := opened(k)[0], Formula) and hasattr(own, "variance"):
        return jnp.abs(unboxed(own.variance)) if own._is_stationary else 0.0
    diagonal = lambda point: jnp.diag(jnp.atleast_2d(k(point, point)))
    return jnp.abs(jax.vmap(diagonal)(points)).mean(axis=0)
