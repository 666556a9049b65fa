"""The search for the hyperparameters."""

import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike

from structops._core.arrays import as_size, is_traced, usual_promotion
from structops.gp._fit.ascent import Ascent, Objective, Vector, ascend
from structops.gp._fit.fitted import Data, Fitted, constant, process
from structops.gp._fit.graphs import are_alike, graph_of, rates_of
from structops.gp._fit.likelihood import Likelihood, Problem, Progress
from structops.gp._fit.parameters import Space, gram, is_covariance
from structops.gp._fit.programs import has_own
from structops.gp._fit.starts import Starts
from structops.gp._fit.tables import Reader, as_targets, check_paired, coordinates
from structops.gp._process import GaussianProcess
from structops.kernels._points import at
from structops.linalg import Neighbors
from structops.operators._base import batch_marker
from structops.operators._ragged.kernel import holds_ragged


class Sizes(NamedTuple):
    """Numbers of targets at which the work on one route changes."""

    whole: int  # Up to this many, starts are compared on all, and compiling is what takes time.
    part: int  # With more, they are compared on this many.
    predicted: int  # Up to this many, a prediction takes less time than compiling it.


_DENSE, _GRAPH = Sizes(800, 400, 3000), Sizes(4000, 2000, 4000)
_LINEAR = Sizes(10_000, 4000, 10_000)
_ROUGH_STEPS = 100
_MOST_GRAPHS = 3


def fit(
    k: Callable[..., ArrayLike],
    x: Any,
    y: Any,
    trend: Callable[..., ArrayLike] | None = None,
    graph: Neighbors | int | None = None,
    *,
    fixed: str | Iterable[str] = (),
    max_steps: int = 500,
    progress: bool = True,
) -> Fitted:
    """Fit `y = trend + f(x) + noise` by restricted maximum likelihood (REML), ready for kriging.

    It maximises `so.GaussianProcess(k, x, noise, trend=trend).log_prob(y)` over the noise and the
    floats in `k` (Harville, 1974). It starts from `k`, and from values scaled to the data. It runs
    outside `jit`, always in float64, and raises a `RuntimeError` if it does not converge.

    Args:
        k: Any kernel. A pytree's floats are fitted, and what a function closes over is not.
        x: An array, a dict of arrays, or a column or a table. Dates count days from the earliest.
        y: Targets on any scale, with NaN for those that are missing.
        trend: A function that gives the features of one point. By default it is a constant.
        graph: From `so.neighbors(x)`, or the number of neighbours, for Vecchia's approximation.
        fixed: The names of hyperparameters that stay as given, such as `"period"`.
        max_steps: The most steps of the last ascent.
        progress: Whether to show a progress bar.

    Example:
        >>> import numpy as np, structops as so
        >>> x = np.linspace(0.0, 600.0, 60)
        >>> y = 5000 + 100 * np.sin(x / 50) + np.random.default_rng(0).normal(size=60)
        >>> fitted = so.gp.fit(so.kernels.RBF(), x, y)
        >>> mean, sd = fitted.predict([25 * np.pi])
        >>> print(mean.round(-1), sd.round())
        [5100.] [0.]
    """
    if is_traced(k, x, y, graph, batch_marker()):
        raise TypeError(
            "so.gp.fit runs outside jit, vmap and grad, but was called inside one. There, "
            "maximise so.GaussianProcess(...).log_prob with optax."
        )
    if holds_ragged(x) or holds_ragged(y):
        raise TypeError(
            "x and y must be arrays or tables, but got a Ragged. For series that share their "
            "hyperparameters, maximise the sum of so.GaussianProcess(...).log_prob with optax."
        )
    max_steps = as_size(max_steps, "max_steps", 1)
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    trend = constant if trend is None else trend
    with jax.enable_x64(True), usual_promotion(), ThreadPoolExecutor(1) as background:
        reader, gp, data, rows = _read(k, x, y, trend)
        residuals, features = _residuals(gp, data, trend is constant)
        space = Space.of(reader.positional(k), data.x, fixed)
        count = _neighbors_wanted(graph, len(data.y), rows)
        rates: Any = None if graph is None else rates_of(space.given, data.x, is_fitted=False)
        graph = graph_of(data.x, rates, count) if count else graph
        data = data._replace(graph=cast(Neighbors | None, graph))
        # A user's function may read variables that have changed since an earlier fit compiled it.
        token = 0 if trend is constant and not has_own(k) else uuid.uuid4().int
        whole = Problem(space, data, trend, _spread(residuals), token)
        sizes = _GRAPH if graph is not None else _LINEAR if gp._model.is_linear else _DENSE
        is_large = data.y.size > sizes.whole
        part = _thinned(whole, residuals, sizes.part, rates) if is_large else whole
        name = getattr(y, "name", None) if data.y.ndim == 1 else tuple(getattr(y, "columns", ()))
        is_small, slots = data.y.size <= sizes.predicted, tuple(slot.leaf for slot in space.slots)

        def result(kernel: Any, noise: Any, value: float) -> Fitted:
            kernel = jax.tree.unflatten(jax.tree.structure(k), jax.tree.leaves(kernel))
            rest = data, trend, reader, rows - len(data.y), name or None, slots, is_small, token
            return Fitted(np.asarray(noise)[()], value, kernel, *rest)

        with Progress(progress) as report:
            if is_small:  # Predictions compile on another core meanwhile.
                draft = result(space.given, whole.spread.reshape(data.y.shape[1:]), np.nan)
                run, arguments = draft._call(at(data.x, slice(1)))
                run.lower(*arguments)
                background.submit(draft.coefficients)
            f, g = (Likelihood(p, p.data.y.size <= sizes.whole, report) for p in (whole, part))
            freedom = np.isfinite(part.data.y).sum() - features
            places = Starts(space, data.x, residuals).best(g, freedom)
            found = _search(f, g, part.data.y.size / data.y.size, places, max_steps, report)
            for _ in range(_MOST_GRAPHS - 1 if count else 0):
                last, rates = rates, rates_of(space.kernel(found.point.place, np), data.x, True)
                if are_alike(last, rates):
                    break
                other = data._replace(graph=graph_of(data.x, rates, count))
                g = Likelihood(whole._replace(data=other), not is_large, report)
                again = ascend(g, found.point.place, max_steps, found.inverse)
                if not again.point.value > found.point.value:  # Worse neighbours predict worse.
                    break
                data, f, found = other, g, again
        kernel = space.kernel(found.point.place, np)
        _judge(found, kernel, data, max_steps)
        return result(kernel, f.noise(found.point.place), found.point.value)


def _read(k: Any, x: Any, y: Any, trend: Any) -> tuple[Reader, Any, Data, int]:
    """How points are read, a process that has checked them, the data, and its rows with gaps."""
    check_paired(x, y)
    errors = []
    for reader in Reader.choices(x):
        points, whole = reader.read(x, "x")
        targets = as_targets(y, rows := len(whole))  # type: ignore[arg-type]
        kept = np.flatnonzero(whole & np.isfinite(targets).any(axis=tuple(range(1, targets.ndim))))
        _check_targets(targets, kept)
        data = Data.of(at(points, kept), targets[kept], None)
        if not np.ptp(coordinates(data.x), axis=0).any():
            raise ValueError(
                f"x must hold points that differ, but all {len(kept)} that have a target are "
                f"{coordinates(data.x)[0]}. So nothing sets k's hyperparameters."
            )
        try:
            gp = process(reader.positional(k), 1.0, data, trend)
        except (TypeError, ValueError, IndexError, KeyError) as error:
            errors.append(error)
            continue
        if (p := gp._model.outputs or 1) != data.y.size // len(kept):
            raise ValueError(
                f"y must have a column for each of k's outputs, {p} in all, but has the shape "
                f"{targets.shape}. Without such a kernel, fit each column by itself."
            )
        # Integers become floats if the process takes them so.
        like = lambda a, held: a.astype(float) if held.dtype.kind == "f" else a
        points = jax.tree.map(like, data.x, gp._model.kernel.x)
        return reader, gp, data._replace(x=points), rows
    for later in errors[1:]:
        errors[0].add_note(f"With the columns of x as the fields of a dict: {later}")
    raise errors[0]


def _check_targets(y: np.ndarray, kept: np.ndarray) -> None:
    for i, column in enumerate(y[kept].T if y.ndim > 1 else [y[kept]]):
        name, seen = f"Column {i} of y" if y.ndim > 1 else "y", column[np.isfinite(column)]
        if not len(seen):
            raise ValueError(
                f"{name} has nothing to fit: it is all missing. Each of its {len(y)} rows has NaN "
                "for its target or in its point."
            )
        if np.ptp(seen) <= 8 * np.finfo(float).eps * abs(seen).max():
            raise ValueError(
                f"{name} is constant: all its {len(seen)} observed values are {seen[0]}. So the "
                "variance and the noise would be 0, and nothing sets a lengthscale."
            )


def _neighbors_wanted(graph: Any, left: int, rows: int) -> int:
    """Those of a graph that must be made, on the points that are `left` of `rows`; or else 0."""
    if not isinstance(graph, Neighbors):
        return 0 if graph is None else as_size(graph, "graph", 1, "a graph or an integer")
    if graph.order.shape not in ((left,), (rows,)):
        raise ValueError(
            f"graph must have a point for each of the {rows} rows of x, but has the shape "
            f"{graph.order.shape}."
        )
    return 0 if graph.order.shape == (left,) else graph.indices.shape[-1]


def _residuals(gp: GaussianProcess, data: Data, is_constant: bool) -> tuple[np.ndarray, int]:
    """What least squares on the trend leaves of the targets, and the number of its features."""
    y, seen = data.y.ravel(), np.isfinite(data.y).ravel()
    if is_constant:
        h = np.tile(np.eye(y.size // len(data.y)), (len(data.y), 1))
    else:
        h = np.asarray(eqx.filter_jit(lambda model: model.features_at(model.points))(gp._model))
    if not np.isfinite(h[seen]).all():
        raise ValueError("trend must give finite features, but gives NaN or inf at some points.")
    if seen.sum() < h.shape[1] + 2:
        raise ValueError(
            f"y must have at least {h.shape[1] + 2} observed values, two more than the trend has "
            f"features, but has {seen.sum()}."
        )
    size = abs(h[seen]).max(axis=0)
    basis, values, _ = np.linalg.svd(h[seen] / np.where(size > 0, size, 1), full_matrices=False)
    if values[-1] <= 1e-14 * values[0]:
        raise ValueError(
            f"The {h.shape[1]} features of trend must be linearly independent at the observed "
            "points, but are not. Drop one, or centre the points inside trend."
        )
    left = y.copy()
    for _ in range(2):
        left[seen] -= basis @ (basis.T @ left[seen])
    if abs(left[seen]).max() <= 64 * np.finfo(float).eps * abs(y[seen]).max():
        raise ValueError("y less its trend is constant, at 0, so nothing is left for k to fit.")
    return left.reshape(data.y.shape), h.shape[1]


def _spread(residuals: np.ndarray) -> Vector:
    return np.atleast_1d(np.nanmean(residuals**2, axis=0))


def _thinned(whole: Problem, residuals: np.ndarray, size: int, rates: Any) -> Problem:
    """A smaller problem with the same scales: a few clusters, and points from all over."""
    (points, y, graph, _), rng = whole.data, np.random.default_rng(0)
    x, size = coordinates(points), size * len(y) // y.size
    x = x / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    chosen = np.zeros(len(x), bool)
    for centre in x[rng.choice(len(x), 8)]:
        chosen[np.argpartition(((x - centre) ** 2).sum(axis=1), size // 16)[: size // 16]] = True
    chosen[rng.choice(np.flatnonzero(~chosen), size - chosen.sum(), replace=False)] = True
    points = at(points, chosen)
    graph = None if graph is None else graph_of(points, rates, graph.indices.shape[-1])
    return whole._replace(data=Data.of(points, residuals[chosen], graph), trend=constant)


def _search(
    f: Objective, g: Objective, share: float, places: list[Vector], steps: int, report: Progress
) -> Ascent:
    """Climb `g`, which sees a `share` of the data, from each place, and `f` from the best top."""
    tops = []
    for i, place in enumerate(places):
        report.reach((i + 1) / (len(places) + 2))
        tops.append(ascend(g, place, _ROUGH_STEPS, rough=True))
    report.reach((len(places) + 1) / (len(places) + 2))
    tops = [top for top in tops if np.isfinite(top.point.value)]
    tops.sort(key=lambda top: -top.point.value)
    if share < 1:  # The tops that differ are judged on all the data.
        values = [top.point.value for top in tops]
        tops = [top for i, top in enumerate(tops) if not i or values[i - 1] - values[i] > 0.1]
        values = [f(top.point.place)[0] for top in tops]
        tops = [tops[i] for i in np.argsort(np.negative(values)) if np.isfinite(values[i])]
    if not tops:
        raise RuntimeError(
            "so.gp.fit has not converged: the likelihood is not finite at any start. Check that k "
            "is a finite, positive semidefinite kernel at these points."
        )
    return ascend(f, tops[0].point.place, steps, tops[0].inverse * share**0.5)


def _judge(found: Ascent, kernel: Any, data: Data, max_steps: int) -> None:
    if not found.converged:
        raise RuntimeError(
            f"so.gp.fit has not converged: within max_steps={max_steps}, log_prob reached "
            f"{found.point.value:.6g}, and another step promises {found.gain:.2g} more. Raise "
            "max_steps, hold some hyperparameters with fixed=, or choose a simpler kernel."
        )
    if has_own(kernel) and not is_covariance(gram(kernel, data.x)):
        raise RuntimeError(
            "so.gp.fit has not converged to a valid kernel: the likeliest values make k "
            "indefinite. Write k so that all its floats give a covariance, as tanh does for a "
            "correlation, or hold some with fixed=."
        )
