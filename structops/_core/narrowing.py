"""Host data as NumPy arrays, and the refusal of what a narrower type would destroy.

Rounding alone is expected. What is refused is an integer that wraps, a number that leaves the
type's range, and values whose differences are lost.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

NOISE = 2.0**-40  # Floats closer than this, relatively, differ only by float64's own rounding.
LARGE = 2.0**10  # Smaller values seldom count from a distant origin, as dates do.
X64 = 'call jax.config.update("jax_enable_x64", True) first'
UNEVEN = (
    " Its items differ in length: `so.Ragged.from_list` takes a list of arrays, and "
    "`so.ragged.Nested.from_list` a list of lists of them."
)
_SHIFT = 1e-3  # The share of a column's range, or of the gap between dates, by which one may move.
DATE, _DATE_RANGE = 2.0**20, 1 / 32  # Dates are above this, and span at most this share of it.
_MERGED_SHARE = 0.1  # The share of distinct points that may be lost.
_FEW = 8  # The range of fewer values than this says little of their scale.
_RUNS, _RUN = 16, 4096  # Many points are judged by this many runs of adjacent ones.


def is_table(value: Any) -> bool:
    """Whether `value` is a column or a table from pandas, or from a library like it."""
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "__array__")


def to_numpy(value: Any) -> np.ndarray:
    """`np.asarray(value)`, in the machine's byte order.

    A table's mixed columns promote, and what is missing becomes NaN.
    """
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.result_type(value.dtype, 1.0)), np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"Expected an array, got a {type(value).__name__}.{UNEVEN}") from error
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    if array.dtype != object or not is_table(value):
        return array
    if hasattr(value, "isna"):
        array = np.where(np.asarray(value.isna()), np.nan, array)
    return np.array(array.tolist()).reshape(array.shape)


def check_narrowing(array: np.ndarray, name: str, dtype: Any = None, points: bool = False) -> None:
    """Raise a `ValueError` if `array` is damaged as `dtype`, by default JAX's type for it.

    The last axis of a matrix runs over columns, each with a scale of its own. `points` are held to
    more, since it is their differences that count, and no kernel says which differences.
    """
    if array.dtype.kind not in "fiu" or not array.size:
        return
    array = to_numpy(array)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype) if dtype is None else dtype)
    if dtype == array.dtype or (array.dtype.kind == "f" and dtype.itemsize > array.dtype.itemsize):
        return
    if not array.ndim and abs(array) < 1:  # A jitter or a tolerance may as well be 0.
        return
    columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        found = _wrapped(array, dtype) if dtype.kind in "iu" else _lost(columns, dtype, points)
        if not found and dtype.kind == "f" and not points and array.shape[-1:] > (len(columns),):
            found = _lost(array.reshape(-1, 1), dtype, points)  # It may be a few long vectors.
    if found:
        raise ValueError(f"{name} {found}")


def extremes(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest finite value in each column, or 0 if it has none."""
    low, high = (extreme(columns, axis=0).astype(float) for extreme in (np.min, np.max))
    if np.isfinite([low, high]).all():
        return low, high
    finite = np.isfinite(columns)
    low = np.min(columns, axis=0, where=finite, initial=np.inf)
    high = np.max(columns, axis=0, where=finite, initial=-np.inf)
    return np.where(finite.any(axis=0), low, 0), np.where(finite.any(axis=0), high, 0)


def _wrapped(array: np.ndarray, dtype: np.dtype) -> str | None:
    for value in (int(array.max()), int(array.min())):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return (
                f"holds {value}, which does not fit {dtype}. Subtract an origin or renumber the "
                f"values, or {X64}."
            )
    return None


def _lost(columns: np.ndarray, dtype: np.dtype, points: bool) -> str | None:
    info, whole = jnp.finfo(dtype), columns.dtype.kind != "f"
    low, high = extremes(columns)
    size, span = np.maximum(-low, high), high - low
    if np.isinf(size.max().astype(dtype)) or 0 < size.max() < float(info.tiny):
        return f"reaches {size.max():.3g}, out of the range of {dtype}. Rescale it, or {X64}."
    remedy = f"Subtract an origin while it is still {columns.dtype}, or {X64}."
    step = size * float(info.eps)  # At least the spacing of `dtype` in each column.
    # Small values that are nearly equal, such as sums of weights, are a constant and its rounding.
    varies = (span > NOISE * size) & ((size > LARGE) | (points & (span > step)))
    if not points and np.any(varies & (step > _SHIFT * span)) and _is_symmetric(columns):
        return None  # It is a covariance, say, whose entries have no origin.
    dates = points & (size > DATE) & (span < _DATE_RANGE * size)
    for i in np.flatnonzero(step > 1 if whole else varies & (dates | (step > _SHIFT * span))):
        if whole and not points and step[i] <= _SHIFT * span[i]:
            continue
        values = np.unique(columns[:, i])
        values = values[np.isfinite(values)]
        narrow = values.astype(dtype)
        gaps = np.where(narrow[1:] == narrow[:-1], np.diff(values), 0)
        starts = np.flatnonzero(np.r_[True, narrow[1:] != narrow[:-1]])
        widest = np.add.reduceat(np.r_[gaps, 0], starts).max()
        if widest > (0 if whole and points else _SHIFT * span[i]):
            a, b = values[gaps.argmax() :][:2].tolist()
            return f"has distinct values that merge in {dtype}, such as {a} and {b}. {remedy}"
        if len(values) >= _FEW:
            shift = np.abs(narrow.astype(float) - values).max()
            scale = np.median(np.diff(values)) if dates[i] else span[i]
            if shift > _SHIFT * scale:
                return f"has values {scale:.3g} apart that move by {shift:.3g} in {dtype}. {remedy}"
    may_merge = points and not whole and size.max() > LARGE
    if may_merge and (share := _merged_share(columns, size, dtype)) > _MERGED_SHARE:
        return f"has distinct points that merge in {dtype}: {share:.0%} are lost. {remedy}"
    return None


def _is_symmetric(a: np.ndarray) -> bool:
    return len(a) == a.shape[1] > 1 and np.allclose(a, a.T, rtol=NOISE, atol=0)


def _merged_share(rows: np.ndarray, size: np.ndarray, dtype: np.dtype) -> float:
    """The share of distinct rows that are lost. Rows are compared by one generic projection.

    Many measurements merge by chance. So but for dates, a row is compared only with the next.
    """
    if len(rows) > _RUNS * _RUN:
        starts = np.linspace(0, len(rows) - _RUN, _RUNS, dtype=int)
        rows = np.concatenate([rows[start : start + _RUN] for start in starts])
    weights = (2 + np.sin(np.arange(len(size)))) / np.where(size > 0, size, 1) / len(size)
    order = np.sort if size.max() > DATE else np.asarray
    before, after = (
        1 + np.count_nonzero(abs(np.diff(order(version @ weights))) > NOISE)
        for version in (rows, rows.astype(dtype).astype(float))
    )
    return float(1 - after / before)
