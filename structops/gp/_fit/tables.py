"""Points and targets as people hold them, with dates, labels and gaps, as NumPy's numbers."""

import datetime
import itertools
import sys
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from structops._core.arrays import is_traced, on_host
from structops._core.narrowing import is_table, to_numpy
from structops.kernels._input.faults import by_position
from structops.kernels._points import Columns, as_points, column_names
from structops.ragged._labels import is_missing

_DAY = np.timedelta64(1, "D")
_MOMENT = "datetime64[us]"


class Field(eqx.Module):
    """How one column, or one array of points, becomes numbers."""

    name: Any = eqx.field(static=True)
    kind: Literal["numbers", "dates", "durations", "labels"] = eqx.field(static=True)
    origin: int = 0
    """The earliest date, in microseconds from 1970 in UTC."""
    has_zone: bool = eqx.field(static=True, default=False)
    labels: tuple[Any, ...] = eqx.field(static=True, default=())
    columns: Columns = eqx.field(static=True, default=())

    @staticmethod
    def of(value: Any, name: Any) -> "Field":
        kind, array, has_zone = _inspect(value)
        if kind == "dates" and not np.isnat(array).all():
            first = np.nanmin(array).astype(_MOMENT).astype(np.int64)
            return Field(name, kind, int(first), has_zone)
        if kind == "labels":
            listed = getattr(value.dtype, "categories", None) if is_table(value) else None
            found = sorted({x for x in array.ravel().tolist() if not is_missing(x)})
            return Field(name, kind, labels=tuple(found if listed is None else listed.tolist()))
        return Field(name, kind, columns=column_names(value))

    @property
    def start(self) -> np.datetime64:
        return np.datetime64(int(self.origin), "us")

    def read(self, value: Any, name: str) -> Any:
        """`value` as float64 or as integers. What is missing is NaN, or -1 among labels."""
        kind, array, has_zone = _inspect(value)
        if self.kind == "labels":
            codes, labels = {label: i for i, label in enumerate(self.labels)}, np.ravel(array)
            for label in (x for x in labels.tolist() if x not in codes and not is_missing(x)):
                raise ValueError(f"{name} must hold labels among {self.labels}, but got {label!r}.")
            return np.array([codes.get(label, -1) for label in labels.tolist()], int)
        if kind == "labels" and self.kind == "dates" and not self.has_zone:
            kind, array = "dates", array.astype(_MOMENT)  # They are written out, as "2001-12-29".
        if (kind, has_zone) != (self.kind, self.has_zone):
            zone = lambda has: " with a time zone" if has else ""
            raise TypeError(
                f"{name} must hold {self.kind}{zone(self.has_zone)}, as x does, but got "
                f"{kind}{zone(has_zone)}."
            )
        if kind != "numbers":
            return np.atleast_1d((array - self.start if kind == "dates" else array) / _DAY)
        value = np.atleast_1d(value) if np.isscalar(value) else _with_nans(value)
        points = as_points(value if np.ndim(value) else value[None], name, self.columns)
        if is_traced(points):
            return points
        points = np.asarray(points)
        return points.astype(int if points.dtype.kind in "iub" else float)

    def shown(self, values: np.ndarray) -> np.ndarray:
        """What `read` made these numbers of, for an axis."""
        if self.kind != "dates":
            return values
        return self.start + np.round(values * 86_400e6).astype("timedelta64[us]")


def _inspect(value: Any) -> tuple[Any, Any, bool]:
    """The kind of the values, an array of them unless they are numbers, and if they have a zone."""
    if is_traced(value) or isinstance(value, jax.Array) or hasattr(value, "columns"):
        return "numbers", value, False
    array = to_numpy(value) if not is_table(value) else np.asarray(_without_periods(value))
    if array.dtype.kind in "Mm":
        return ("dates" if array.dtype.kind == "M" else "durations"), array, False
    first = next((x for x in array.flat if not is_missing(x)), None)
    first = _without_periods(first)
    if isinstance(first, datetime.date):
        has_zone = getattr(first, "tzinfo", None) is not None
        return "dates", np.reshape(list(map(_moment, array.flat)), array.shape), has_zone
    if isinstance(first, datetime.timedelta):
        each = [None if is_missing(x) else x for x in array.flat]
        return "durations", np.array(each, "timedelta64[us]").reshape(array.shape), False
    is_category = hasattr(getattr(value, "dtype", None), "categories")
    return "labels" if is_category or isinstance(first, str | bytes) else "numbers", array, False


def _with_nans(value: Any) -> Any:
    """Nested lists, with NaN for what is missing."""
    if isinstance(value, list | tuple):
        return list(map(_with_nans, value))
    return np.nan if not hasattr(value, "shape") and is_missing(value) else value


def _without_periods(value: Any) -> Any:
    """pandas's months or years, as the moments at which they start."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, pandas.Period):
        return value.to_timestamp()
    if pandas is not None and isinstance(getattr(value, "dtype", None), pandas.PeriodDtype):
        return pandas.PeriodIndex(value).to_timestamp()
    return value


def _moment(value: Any) -> np.datetime64:
    value = "NaT" if is_missing(value) else _without_periods(value)
    if getattr(value, "tzinfo", None) is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value, "us")


class Reader(eqx.Module):
    """How `x` and later points are read: as one array, as a table's matrix, or as a dict."""

    fields: tuple[Field, ...]
    form: Literal["array", "matrix", "dict"] = eqx.field(static=True)

    @staticmethod
    def choices(x: Any) -> list["Reader"]:
        """The ways to read `x`. A table is a matrix, unless a kernel or a trend needs its names."""
        if not isinstance(x, Mapping) and not hasattr(x, "columns"):
            if (field := Field.of(x, getattr(x, "name", None))).kind == "labels":
                raise TypeError(
                    f"x holds labels, such as {field.labels[0]!r}, and not numbers. Convert dates "
                    'with pd.to_datetime, and give groups a name, as in {"group": x}.'
                )
            return [Reader((field,), "array")]
        names = list(x if isinstance(x, Mapping) else x.columns)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"x must have columns, each with a name of its own, but got {names}.")
        fields = tuple(Field.of(x[name], name) for name in names)
        if isinstance(x, Mapping) or any(field.kind == "labels" for field in fields):
            return [Reader(fields, "dict")]
        return [Reader(fields, "matrix"), Reader(fields, "dict")]

    def positional(self, k: Any) -> Any:
        """`k` for the points that are read, with an index wherever its `on` names a column."""
        columns = tuple(((f.name, *path), own) for f in self.fields for path, own in f.columns)
        matrix = (((), tuple(field.name for field in self.fields)),)
        return by_position(k, matrix if self.form == "matrix" else columns)

    def read(self, x: Any, name: str) -> tuple[Any, Bool[np.ndarray, " n"] | None]:
        """The points, and unless they are traced, which of them have nothing missing."""
        if self.form == "array":
            parts = [self.fields[0].read(x, name)]
        else:
            parts = [f.read(c, f"{name}[{f.name!r}]") for f, c in self._columns(x, name)]
        shapes = [part.shape for part in parts]
        if len({shape[0] for shape in shapes}) > 1 or max(map(len, shapes)) > 2:
            raise ValueError(
                f"{name} must have the shape (n,) or (n, d), with one n in all its fields, but got "
                f"{', '.join(map(str, shapes))}."
            )
        points: Any = parts[0]
        if self.form == "dict":
            points = {field.name: part for field, part in zip(self.fields, parts, strict=True)}
        elif self.form == "matrix":
            points = (jnp if is_traced(parts) else np).column_stack(parts)
        if is_traced(parts):
            return points, None
        whole = np.ones(shapes[0][0], bool)
        for field, part in zip(self.fields, parts, strict=True):
            _refuse_infinite(part, name)
            gaps = part < 0 if field.kind == "labels" else np.isnan(part)
            whole &= ~gaps.any(axis=tuple(range(1, gaps.ndim)))
        return points, whole

    def _columns(self, x: Any, name: str) -> list[tuple[Field, Any]]:
        names = [field.name for field in self.fields]
        if isinstance(x, Mapping) or hasattr(x, "columns"):
            given = list(x if isinstance(x, Mapping) else x.columns)
            if not set(names) <= set(given):
                raise ValueError(f"{name} must have the columns of x, {names}, but got {given}.")
            return [(field, x[field.name]) for field in self.fields]
        if len(names) == 1 and np.ndim(x) < 2:
            return [(self.fields[0], x)]
        if np.shape(x)[1:] != (len(names),):
            raise ValueError(
                f"{name} must have the columns of x, {names}, but got the shape {np.shape(x)}."
            )
        table = x if is_traced(x) else np.asarray(x)
        return [(field, table[:, i]) for i, field in enumerate(self.fields)]


def as_targets(y: Any, n: int) -> Float[np.ndarray, "n *outputs"]:
    """`y` as float64, with NaN for what is missing."""
    found = np.asarray(on_host(_with_nans(y), "y", "an array of real numbers"))
    if found.dtype.kind == "c":
        raise TypeError(f"y must be real, but got dtype {found.dtype}.")
    if found.shape[:1] != (n,) or found.ndim > 2:
        raise ValueError(f"y must have a row for each of the {n} points, but got {found.shape}.")
    found = found.astype(float)
    _refuse_infinite(found, "y")
    return found[:, 0] if found.shape[1:] == (1,) else found


def check_paired(x: Any, y: Any) -> None:
    """Rows are paired by position, which is in doubt if pandas would pair them otherwise."""
    parts = [*(x.values() if isinstance(x, Mapping) else [x]), y]
    labelled = [part.index for part in parts if is_table(part) and hasattr(part, "loc")]
    for a, b in itertools.pairwise(labelled):
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                "x and y must have their rows in one order, but their indices hold the same labels "
                "in different orders. Pair them by label with y.loc[x.index], or by position with "
                "y.to_numpy()."
            )


def _refuse_infinite(values: np.ndarray, name: str) -> None:
    for index in np.argwhere(np.isinf(values))[:1]:
        raise ValueError(
            f"{name} must be finite, or NaN where it is missing, but got {values[tuple(index)]} in "
            f"row {index[0]}."
        )


def coordinates(points: Any) -> Float[np.ndarray, "n d"]:
    """The features of all fields, side by side."""
    return np.column_stack(jax.tree.leaves(points)).astype(float)
