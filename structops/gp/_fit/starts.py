"""Where to begin: the kernel that was given, and others that suit the scales of the data.

A place is the kernel's vector, and then the logarithm of the noise of each output.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from structops._core.flax import unboxed
from structops.gp._fit.ascent import Objective, Vector
from structops.gp._fit.parameters import Slot, Space, numbered, scale_of, scales
from structops.gp._fit.tables import coordinates
from structops.kernels import Coregion, Linear, Polynomial, StateSpace
from structops.kernels._base import Combination, Formula, Product, factors_of, opened
from structops.kernels._choice import choose
from structops.kernels._stationary import Radial

_NOISES = (0.3, 0.02, 0.001)  # As shares of the targets' variance.
_RUNGS = 6  # Lengthscales are tried at so many sizes, from the points' spacing to their extent.
_CLIMBS = 3  # The best starts that are kept beside the one given, for one lengthscale.
_MOST_SCANNED = 8  # A user's kernel with more leaves than this starts only as it was given.
_OFFSETS = {"size": 2.0 * np.arange(-14, 15), "real": np.arange(-14, 15) / 4}


class Factor(NamedTuple):
    """A built-in kernel, the same with numbered leaves, and the features that it reads."""

    kernel: Any
    numbers: Any
    points: Float[np.ndarray, "n d"]


class Starts:
    """The starts for points with these `residuals` from their trend, which are NaN if missing."""

    def __init__(self, space: Space, points: Any, residuals: Float[np.ndarray, "n *p"]) -> None:
        self._space, self._numbers = space, numbered(space.given)
        self._slots = {slot.leaf: slot for slot in space.slots}
        self._variances = np.atleast_1d(np.nanmean(residuals**2, axis=0))
        self._y = np.nan_to_num(residuals.reshape(len(residuals), -1)[:, 0])
        self._factors = []
        for factor, own in zip(factors_of(space.given), factors_of(self._numbers), strict=True):
            k, where = opened(factor)
            if isinstance(k, Formula):
                x = coordinates(choose(points, where, 1))
                self._factors.append(Factor(unboxed(k), unboxed(opened(own)[0]), x))

    def best(self, f: Objective, freedom: int) -> list[Vector]:
        """The start that was given, and the most promising others. `f` sees `freedom` targets."""
        given, *others = (self._with_noise(f, u, freedom) for u in self._kernels())
        others.sort(key=lambda pair: -pair[0])
        count = _CLIMBS + 2 * (len(self._named("lengthscale", Radial)) > 1)
        found = [u for value, u in [given, *others[:count]] if np.isfinite(value)]
        if slots := self._unknown():
            found.append(_scanned(f, max([given, *others], key=lambda pair: pair[0])[1], slots))
        return [u for i, u in enumerate(found) if not any(np.allclose(u, v) for v in found[:i])]

    def _named(self, name: str, kind: type = Formula) -> list[tuple[Slot, np.ndarray]]:
        """The slots of the fitted hyperparameters of this name, each with its kernel's points."""
        own = [(getattr(f.numbers, name, None), f) for f in self._factors]
        fitted = [(i, f) for i, f in own if i in self._slots and isinstance(f.kernel, kind)]
        return [(self._slots[i], f.points) for i, f in fitted]

    def _kernels(self) -> Iterator[Vector]:
        given, rng = self._space.start, np.random.default_rng(0)
        yield given
        radial = [(slot, *_range(x, slot)) for slot, x in self._named("lengthscale", Radial)]
        heights = np.linspace(0, 1, _RUNGS)[:, None].repeat(len(radial), axis=1)
        if len(radial) > 1:  # Terms that start alike would stay alike.
            heights = rng.uniform(size=(_RUNGS * min(len(radial) + 1, 5), len(radial)))
        for base in [given, *self._with_periods(given)]:
            yield self._scaled(base.copy(), self._numbers, self._variances.mean(), None)
            for height in heights if radial else ():
                u = base.copy()
                for (slot, low, high), share in zip(radial, height, strict=True):
                    u[slot.entries] = low + share * (high - low)
                uneven = rng if len(radial) > 1 else None
                yield self._scaled(u, self._numbers, self._variances.mean(), uneven)

    def _with_periods(self, given: Vector) -> Iterator[Vector]:
        periodic = [(slot, x[:, 0]) for slot, x in self._named("period") if x.shape[1] == 1]
        u = given.copy()
        for rank, (slot, t) in enumerate(periodic):
            peaks = _periods(t, self._y)
            u[slot.entries] = np.log(peaks[rank]) if rank < len(peaks) else u[slot.entries]
        if not np.array_equal(u, given):
            yield u

    def _scaled(self, u: Vector, k: Any, variance: float, rng: Any) -> Vector:
        """`u`, changed so that the numbered kernel `k` has about this variance."""
        if isinstance(k, Product):
            first = scales(k, self._slots) == scales(k.left, self._slots)
            main, rest = (k.left, k.right) if first else (k.right, k.left)
            self._scaled(u, rest, 1.0, rng)
            return self._scaled(u, main, variance / (self._variance(u, rest) or 1), rng)
        if isinstance(k, Combination):
            shares = np.array([len(factors_of(part)) for part in (k.left, k.right)], float)
            shares *= 1 if rng is None else np.exp(rng.uniform(-4, 0, 2))
            for part, share in zip((k.left, k.right), shares / shares.sum(), strict=True):
                self._scaled(u, part, share * variance, rng)
        elif (slot := self._slots.get(scale_of(k))) and (now := self._variance(u, k)):
            u[slot.logarithms] += slot.power * np.log(variance / now)
            if slot.kind == "matrix":
                index = self._factor(k).points[:, 0].astype(int)
                squares = np.bincount(index, self._y**2, slot.shape[0]) + self._variances[0] * 1e-6
                counts = np.bincount(index, minlength=slot.shape[0]) + 1e-6
                u[slot.logarithms] = np.log(variance * squares / counts / self._variances[0])
        return u

    def _factor(self, k: Any) -> Factor:
        return next(f for f in self._factors if scale_of(f.numbers) == scale_of(k))

    def _variance(self, u: Vector, k: Any) -> float:
        """About how much the numbered kernel `k` lets a function vary; 1 for a user's own."""
        if isinstance(k, Combination):
            return k._join(self._variance(u, k.left), self._variance(u, k.right))  # type: ignore[arg-type,return-value]
        if (leaf := scale_of(k)) is None:
            return 1.0
        own, _, x = self._factor(k)
        scale = jax.tree.leaves(self._space.kernel(u, np))[leaf]
        if isinstance(own, StateSpace):
            return abs(scale @ own.stationary @ scale)
        if isinstance(own, Polynomial):
            return abs(scale * np.mean(((x**2).sum(axis=1) + own.offset) ** own.degree))
        if isinstance(own, Coregion):
            return np.diag(scale).mean()
        return abs(scale) * (x.var(axis=0).sum() if isinstance(own, Linear) else 1)

    def _with_noise(self, f: Objective, kernel: Vector, freedom: int) -> tuple[float, Vector]:
        """The best of a few noises, each at the best multiple of the whole covariance.

        The slope along that multiple's logarithm is `(y A⁻¹ y - freedom) / 2`, which locates it.
        """
        along = np.concatenate([np.zeros_like(kernel), np.ones_like(self._variances)])
        scaling = [self._slots[i] for i in scales(self._numbers, self._slots)]
        for slot in scaling:
            along[slot.logarithms] = slot.power
        found = []
        for share in _NOISES:
            u = np.concatenate([kernel, np.log(share * self._variances)])
            value, slope = f(u)
            if scaling and (ratio := 1 + 2 * (slope @ along) / freedom) > 1e-6:
                value += freedom * (ratio - 1 - np.log(ratio)) / 2
                u += along * np.log(ratio)
            found.append((value if np.isfinite(value) else -np.inf, u))
        return max(found, key=lambda pair: pair[0])

    def _unknown(self) -> list[Slot]:
        """The slots of a user's own kernels, whose units nothing tells."""
        built_in = lambda f: [f.numbers.observe] if isinstance(f.kernel, StateSpace) else f.numbers
        known = jax.tree.leaves(list(map(built_in, self._factors)))
        own = [slot for slot in self._space.slots if slot.leaf not in known]
        own = [slot for slot in own if slot.kind != "real" or len(slot.shape) < 2]
        return own if len(own) <= _MOST_SCANNED else []


def _scanned(f: Objective, u: Vector, slots: list[Slot]) -> Vector:
    """`u`, with each of these leaves in turn, and the noise, moved to the best of many sizes."""
    moves = [(slot.logarithms, _OFFSETS.get(slot.kind, _OFFSETS["size"])) for slot in slots]
    for entries, offsets in [*moves, (slice(-1, None), np.arange(-4.0, 3)), *moves]:
        tried = np.tile(u, (len(offsets), 1))
        tried[:, entries] += offsets[:, None]
        values = np.nan_to_num([f(place)[0] for place in tried], nan=-np.inf)
        u = tried[np.argmax(values - 1e-3 * abs(offsets))]
    return u


def _range(x: Float[np.ndarray, "n d"], slot: Slot) -> tuple[Any, Any]:
    """The logarithms of lengthscales near the points' spacing, and near their extent."""
    sds = x.std(axis=0) if slot.shape else np.sqrt(x.var(axis=0).mean())
    sds = np.where(sds > 0, sds, 1)
    x, extent = x / sds, 4 * np.sqrt(x.shape[1])
    apart = (np.linalg.norm(x - point, axis=1) for point in x[:: 1 + len(x) // 16])
    spacing = np.median([d.min(where=d > 0, initial=extent) for d in apart])
    return np.log(min(3 * spacing, extent / 10) * sds), np.log(extent * sds)


def _periods(t: Vector, y: Vector) -> Vector:
    """The periods that stand out most from their surroundings in the periodogram, best first."""
    from scipy.ndimage import median_filter

    times = np.unique(t)
    if len(times) < 8:
        return np.zeros(0)
    span, y = np.ptp(t), y - np.polynomial.Polynomial.fit(t, y, 2)(t)
    cells = int(min(span / np.median(np.diff(times)), 2**17))
    sums = np.bincount(np.round((t - times[0]) / span * 4 * cells).astype(int), y)
    power = abs(np.fft.rfft(sums, 32 * cells)[: 4 * cells]) ** 2  # Eight to each cycle in the span.
    around = median_filter(power[::8], 41, mode="reflect").repeat(8)
    peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))
    peaks = peaks[peaks >= 12]
    # A harmonic may stand out more than its fundamental, which has more power.
    stands_out = power[peaks] > 15 * around[peaks]
    return 8 * span / peaks[np.lexsort([-power[peaks], ~stands_out])]
