"""A fit as a band, as maps, or as its targets against their means."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from structops.gp._fit.fitted import Fitted
from structops.gp._fit.tables import Field
from structops.kernels import Coregion
from structops.kernels._base import factors_of, opened
from structops.kernels._choice import choose

_BAND, _MAP = 4, 0.4  # Points along each, as multiples of `max_size`.
_MOST_GROUPS, _MOST_DOTS = 10, 20_000


class Feature(NamedTuple):
    """One column of the points."""

    field: Field
    name: str
    values: Float[np.ndarray, " n"]


def draw_fit(fitted: Fitted, ax: Any, new: Any, max_size: int) -> Any:
    features = _features(fitted, fitted._data.x)
    reach = [feature.values for feature in features]
    if new is not None:
        points, whole = fitted._reader.read(new, "new")
        more = _features(fitted, points)
        reach = [np.append(a, b.values[whole]) for a, b in zip(reach, more, strict=True)]
    groups = _groups(fitted, features)
    along = [i for i in range(len(features)) if i not in groups]
    few = all(len(np.unique(features[i].values)) <= _MOST_GROUPS for i in groups)
    if len(along) == 1 and len(groups) < 2 and few:
        grid = _grid(reach[along[0]], int(_BAND * max_size))
        return _draw_band(fitted, features, along[0], grid, _axes(ax, 1, (9, 4))[0])
    if len(along) == len(features) == 2 and fitted._data.y.ndim == 1:
        grids = [_grid(values, max(int(_MAP * max_size), 2)) for values in reach]
        return _draw_maps(fitted, features, grids, _axes(ax, 2, (10, 4.2)))
    return _draw_against_means(fitted, _axes(ax, 1, (4.5, 4.5))[0])


def _axes(ax: Any, count: int, size: tuple[float, float]) -> list[Any]:
    import matplotlib.pyplot as plt

    if ax is None:
        ax = plt.subplots(1, count, figsize=size, layout="constrained")[1]
    return list(np.ravel(ax))[:count]


def _parts(fitted: Fitted, points: Any) -> list[np.ndarray]:
    """The values of each field."""
    reader = fitted._reader
    if reader.form == "dict":
        return [points[field.name] for field in reader.fields]
    return [points] if reader.form == "array" else list(points.T)


def _features(fitted: Fitted, points: Any) -> list[Feature]:
    found = []
    for field, part in zip(fitted._reader.fields, _parts(fitted, points), strict=True):
        name = ("date" if field.kind == "dates" else "x") if field.name is None else str(field.name)
        name += " (days)" if field.kind == "durations" else ""
        columns = np.reshape(part, (len(part), -1)).T
        for i, column in enumerate(columns):
            found.append(Feature(field, f"{name}[{i}]" if len(columns) > 1 else name, column))
    return found


def _points(fitted: Fitted, columns: list[Any]) -> Any:
    """Points with these features, in the form and the types of `x`."""
    x, reader, rest = fitted._data.x, fitted._reader, iter(np.broadcast_arrays(*columns))

    def like(part: np.ndarray) -> np.ndarray:
        own = np.column_stack([next(rest).ravel() for _ in range(part[0].size)])
        return own.reshape(len(own), *part.shape[1:]).astype(part.dtype)

    return {f.name: like(x[f.name]) for f in reader.fields} if reader.form == "dict" else like(x)


def _groups(fitted: Fitted, features: list[Feature]) -> list[int]:
    """The features that name a group: labels, and those that a `Coregion` reads."""
    numbers = _points(fitted, list(np.arange(len(features))[:, None]))
    found = {i for i, feature in enumerate(features) if feature.field.kind == "labels"}
    for k, where in map(opened, factors_of(fitted._reader.positional(fitted._kernel))):
        if isinstance(k, Coregion):
            found.add(int(np.ravel(choose(numbers, where, 1))[0]))
    return sorted(found)


def _grid(values: np.ndarray, count: int) -> np.ndarray:
    grid = np.linspace(values.min(), values.max(), count)
    return np.unique(grid.round()) if values.dtype.kind == "i" else grid


def _draw_band(fitted: Fitted, features: list[Feature], along: int, grid: Any, ax: Any) -> Any:
    y, feature = fitted._data.y, features[along]
    group = features[1 - along] if len(features) > 1 else None
    outputs = (fitted._name or range(y.shape[1])) if y.ndim > 1 else [None]
    noises, t = np.atleast_1d(fitted.noise), feature.field.shown(grid)
    series = 0
    codes: Any = [None] if group is None else np.unique(group.values)
    for code in codes:
        columns = [grid] if group is None else [grid, code][:: 1 - 2 * along]
        rows = np.arange(len(y)) if group is None else np.flatnonzero(group.values == code)
        rows, names = rows[:: 1 + len(rows) // _MOST_DOTS], []
        if group is not None:
            names = [f"{group.name} {group.field.labels[code] if group.field.labels else code:}"]
        moments = (a.reshape(len(grid), -1).T for a in fitted._at(_points(fitted, columns))[:2])
        each = zip(outputs, noises, y[rows].reshape(len(rows), -1).T, *moments, strict=True)
        for output, noise, seen, mean, sd in each:
            name = ", ".join(names if output is None else [*names, str(output)])
            color, series = f"C{series % 10}", series + 1
            bands = [(np.sqrt(sd**2 + noise), 0.15, "a new target"), (sd, 0.35, "the function")]
            for spread, alpha, what in bands:
                style = {"color": color, "alpha": alpha, "linewidth": 0}
                label = None if name else f"±2 sd of {what}"
                ax.fill_between(t, mean - 2 * spread, mean + 2 * spread, label=label, **style)
            ax.plot(t, mean, color=color, linewidth=1, label=name or "mean")
            style = {"markersize": np.clip(60 / len(rows) ** 0.5, 1, 5), "zorder": 1.5}
            style |= {"color": color} if name else {"color": "black", "label": "observed"}
            ax.plot(feature.field.shown(feature.values[rows]), seen, ".", **style)
    ax.set(xlabel=feature.name, ylabel=_target(fitted))
    _tidy_dates(ax.xaxis, feature)
    ax.legend(loc="best", fontsize="small")
    return ax


def _tidy_dates(axis: Any, feature: Feature) -> None:
    from matplotlib.dates import ConciseDateFormatter

    if feature.field.kind == "dates":  # Whole dates overlap.
        axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def _target(fitted: Fitted) -> str:
    return "y" if fitted._name is None or fitted._data.y.ndim > 1 else str(fitted._name)


def _draw_maps(fitted: Fitted, features: list[Feature], grids: list[Any], axes: list[Any]) -> Any:
    """The mean, and if there are two axes, the standard deviation beside it."""
    moments = fitted._at(_points(fitted, [grids[0][None], grids[1][:, None]]))[:2]
    edges = [f.field.shown(grid) for f, grid in zip(features, grids, strict=True)]
    step = 1 + len(fitted._data.y) // _MOST_DOTS
    dots, y = [f.field.shown(f.values[::step]) for f in features], fitted._data.y[::step]
    size = np.clip(4000 / len(y), 0.05, 20)
    titles = f"mean of {_target(fitted)}", "standard deviation"
    for ax, values, title, colors in zip(axes, moments, titles, ("viridis", "magma"), strict=False):
        values = values.reshape(len(grids[1]), len(grids[0]))
        image = ax.pcolormesh(*edges, values, cmap=colors, shading="nearest", rasterized=True)
        if ax is axes[0]:
            style = {"cmap": colors, "norm": image.norm, "edgecolors": "white"}
            ax.scatter(*dots, size, y, linewidths=size / 40, **style)
        ax.figure.colorbar(image, ax=ax, shrink=0.8)
        ax.set(xlabel=features[0].name, ylabel=features[1].name, title=title)
        _tidy_dates(ax.xaxis, features[0])
        spans = [np.ptp(grid) for grid in grids]
        if all(f.field.kind == "numbers" for f in features) and max(spans) < 3 * min(spans):
            ax.set_aspect("equal")
    return axes if len(axes) > 1 else axes[0]


def _draw_against_means(fitted: Fitted, ax: Any) -> Any:
    with jax.enable_x64(True):
        mean = np.asarray(fitted._conditioned().leave_one_out()[0])
    step = 1 + len(mean) // _MOST_DOTS
    ax.plot(mean[::step], fitted._data.y[::step], ".", markersize=3)
    ax.axline((np.nanmean(fitted._data.y),) * 2, slope=1, color="black", linewidth=0.8)
    ax.set(xlabel="mean, given all the other targets", ylabel=_target(fitted))
    return ax
