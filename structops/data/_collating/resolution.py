"""Refusing a field whose values, such as dates, can't be told apart in JAX's narrower floats.

A field is judged by a window of its rows, which may span several batches. Counting the values that
merge, and not their range, keeps padding and outliers from hiding them.
"""

import numpy as np
from jaxtyping import Float

from structops._core.narrowing import DATE, LARGE, NOISE

_ROWS, _COLUMNS, _ENTRIES = 512, 4096, 2**15  # The most in a window.
_FEW_ROWS, _FEW_COLUMNS = 8, 32
_GAP = 1e-4  # Two dates may merge if they are closer than this, and than this share of the range.
_RANGE = 1e-3  # Smaller values may merge if they are closer than this share of the range.
_COLLAPSE = 0.05  # And those under `LARGE`, than this share of the range so far.
_SHARE = 0.1  # The share of a column's distinct values that may be lost.
_REST = 15  # The batches that pass between two windows, unless the values grow.


class Resolution:
    """Watches one field from batch to batch."""

    def __init__(self) -> None:
        self._window = np.empty((0, 0))
        self._rest, self._size, self._range = 0, 0.0, 0.0
        self._wary = True  # Whether a window is judged before it is full.

    def check(self, array: np.ndarray, narrow: np.ndarray) -> None:
        """Raise a `ValueError` if `narrow` has lost what tells the values of `array` apart."""
        if array.dtype.kind not in "fc" or array.itemsize <= narrow.itemsize or not array.size:
            return
        rows = array.real.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
        limits, size = np.finfo(narrow.dtype), _largest(rows[:_FEW_ROWS, :_COLUMNS])
        tiny = size > 0 and max(size, self._size) < limits.tiny and array.size > 1
        if tiny and (size := _largest(array)) < limits.tiny and not _is_tail(rows):
            raise ValueError(f"reaches only {size:.3g}, which is too small for {limits.dtype}")
        self._rest, self._wary = self._rest - 1, self._wary or size > 16 * self._size
        if self._rest >= 0 and not self._wary:
            return
        width = min(rows.shape[1], _COLUMNS)
        room = min(_ROWS, max(_FEW_ROWS, _ENTRIES // width))
        window, alike = rows[:room, :width], self._window.shape[1] == width
        if alike:
            window = np.concatenate([self._window, window])[-room:]
        full = len(window) == room or (self._window.size > 0 and not alike)
        if full or self._wary:
            is_table = array.ndim <= 2 and width <= _FEW_COLUMNS
            _check_columns(window, limits, None if is_table else array.real, self._range)
            if width > 1:  # Each row may be a series of its own.
                _check_columns(rows.flat[:_ROWS][:, None], limits, array.real, self._range)
            self._size = max(self._size, _largest(window))
            self._range = max(self._range, float(_span(window)))
        if full:
            window, self._rest, self._wary = window[:0], _REST, False
        self._window = window.copy()


def _largest(values: np.ndarray) -> float:
    sizes = np.abs(values)
    return float(sizes.max(where=np.isfinite(sizes), initial=0))


def _is_tail(rows: np.ndarray) -> bool:
    """Whether tiny values climb steeply, towards larger ones beside which they may as well be 0."""
    sizes = abs(rows).max(axis=1)
    return bool(np.all(np.diff(sizes) >= 0) and sizes[-1] > 10 * sizes[0])


def _check_columns(
    window: Float[np.ndarray, "rows columns"],
    limits: np.finfo,
    field: np.ndarray | None,
    seen: float,
) -> None:
    """Columns have the range of the whole `field`, if that is given, and otherwise their own."""
    with np.errstate(all="ignore"):
        values = np.sort(window, axis=0)
        narrow, gaps, sizes = values.astype(limits.dtype), np.diff(values, axis=0), abs(values[1:])
        distinct = (gaps > NOISE * sizes) & (sizes >= limits.tiny)
        merged = distinct & (narrow[1:] == narrow[:-1])
        # Among many columns, one pair will merge by chance.
        least = np.maximum(_SHARE * distinct.sum(axis=0), 1 + (window.shape[1] > _FEW_COLUMNS))
        if not (merged.sum(axis=0) >= least).any():
            return
        span = _span(window, 0) if field is None else _span(field)
        small = np.where(sizes > LARGE, _RANGE * span, _COLLAPSE * np.fmax(span, seen))
        merged &= gaps > np.where(sizes > DATE, _GAP * np.fmin(1, span), small)
    for column in np.flatnonzero(merged.sum(axis=0) >= least):
        row = np.argmax(np.where(merged[:, column], gaps[:, column], 0))
        a, b = values[row : row + 2, column].tolist()
        raise ValueError(f"has distinct values that merge in {limits.dtype}, such as {a} and {b}")


def _span(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The range of the finite values, apart from the zeros that fill spare rows."""
    real = np.isfinite(values) & (values != 0)
    high = values.max(axis, where=real, initial=-np.inf)
    return high - values.min(axis, where=real, initial=np.inf)
