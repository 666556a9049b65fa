"""The labels by which rows are grouped."""

from typing import Any

import numpy as np


def as_labels(labels: Any) -> np.ndarray:
    """`labels` as an array. It raises if one is missing, or if the conversion would merge two."""
    array = np.asarray(labels)
    if array.ndim != 1:
        return array
    if np.ma.is_masked(labels):
        _refuse_missing(labels, np.ma.getmaskarray(labels))
    typed = hasattr(labels, "__array__")
    if array.dtype.kind not in ("OT" if typed else "OTUSf"):
        _refuse_missing(array, array != array)
        return array
    # NumPy turns a list of mixed types into text or floats, so the labels are read as they came.
    given = array.tolist() if typed else list(labels)
    if set(map(type, given)) != {str}:
        _refuse_missing(given, list(map(is_missing, given)))
        merged = not typed and array.dtype != object and array.tolist() != given
        if merged or len({isinstance(label, str | bytes) for label in given}) > 1:
            names = sorted({type(label).__name__ for label in given})
            raise TypeError(f"`labels` must be of one type that can be sorted, got {names}.")
    return array


def is_missing(label: Any) -> bool:
    """None, and whatever is not equal to itself: NaN, NaT and pandas's NA."""
    try:
        return label is None or not label == label  # noqa: SIM201
    except TypeError:  # NA has no truth value.
        return True


def _refuse_missing(labels: Any, missing: Any) -> None:
    if len(where := np.flatnonzero(missing)):
        raise ValueError(
            f"`labels` must name a group for each row, but has {len(where)} missing, such as "
            f"{labels[where[0]]} at index {where[0]}. Drop those rows, or give them a label."
        )
