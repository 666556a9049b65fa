"""The Loader's `capacity` and `lengths`, checked, and the bounds that they give `collate`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from structops.data._checks import accepts, as_integer
from structops.data._errors import explain, no_stopping
from structops.ragged._nested import levels


class Budget:
    """The capacity of a packed batch, and where lengths come from, for each field that counts."""

    def __init__(self, lengths: Any, capacity: Any, stream: bool) -> None:
        if lengths is None or capacity is None:
            missing = "lengths" if lengths is None else "capacity"
            raise ValueError(
                "packing needs both capacity and lengths (each sample's length, or a function from "
                f"a sample to its length), but {missing} is None"
            )
        # `None` where one length stands for the whole sample.
        self._fields = fields = list(lengths) if isinstance(lengths, Mapping) else None
        keys = fields or [None]
        if fields == [] or (isinstance(capacity, Mapping) and set(capacity) != set(keys)):
            raise ValueError(
                f"capacity and lengths must name the same fields, got {capacity} and {fields}"
            )
        self._labels = ["" if fields is None else f"[{key!r}]" for key in keys]
        self._sources = [lengths if fields is None else lengths[key] for key in keys]
        limits = []  # For each field a number, or for a nested one a pair.
        for key, label, source in zip(keys, self._labels, self._sources, strict=True):
            limit = capacity[key] if isinstance(capacity, Mapping) else capacity
            pair = isinstance(limit, tuple | list)
            each = levels(limit, f"capacity{label}") if pair else [limit]
            limits.append([as_integer(n, f"capacity{label}", 1) for n in each])
            if stream and not callable(source):
                raise TypeError(
                    f"with a stream, lengths{label} must be a function from a sample to its "
                    f"length, got a {type(source).__name__}"
                )
        self._limits = limits
        self.capacity: Int[np.ndarray, "fields"] = np.concatenate(limits)

    def bind(
        self, collate: Callable[..., Any], batch_size: int, longest: Int[np.ndarray, "fields"]
    ) -> Callable[..., Any]:
        """`collate`, with each bound that it takes and doesn't have yet."""

        def by_field(values: np.ndarray) -> Any:
            rest = iter(values.tolist())
            each = [next(rest) if len(n) == 1 else (next(rest), next(rest)) for n in self._limits]
            return each[0] if self._fields is None else dict(zip(self._fields, each, strict=True))

        bounds = {
            "capacity": by_field(self.capacity),
            "num_segments": batch_size,
            "max_length": by_field(longest),
        }
        return functools.partial(
            collate, **{k: v for k, v in bounds.items() if accepts(collate, k)}
        )

    def lengths_of(self, sample: Any) -> Int[np.ndarray, "fields"]:
        """The lengths of one sample of a stream."""
        lengths = []
        for label, fn, limits in zip(self._labels, self._sources, self._limits, strict=True):
            name, result = f"the result of lengths{label}", fn(sample)
            if len(limits) == 2 and np.shape(result) != (2,):
                raise ValueError(f"{name} must be a pair, as capacity is, got {result!r}")
            for length, limit in zip(result if len(limits) == 2 else [result], limits, strict=True):
                lengths.append(as_integer(length, name, 0))
                if length > limit:
                    raise ValueError(
                        f"lengths{label} must be at most the capacity {limit}, got {length}"
                    )
        return np.array(lengths)

    def measure(self, dataset: Any, size: int, skip: bool) -> Int[np.ndarray, "samples fields"]:
        """The lengths of all samples.

        With `skip`, a sample that raises counts as the longest, in case it loads another time.
        """
        columns: list[Any] = [[] if callable(source) else source for source in self._sources]
        parts = zip(self._sources, columns, self._limits, strict=True)
        functions = [part for part in parts if callable(part[0])]
        failed = []
        for index in range(size if functions else 0):
            try:
                with no_stopping("the dataset or lengths"):
                    sample = dataset[index]
                    lengths = [fn(sample) for fn, _, _ in functions]
            except Exception as error:
                if not skip:
                    explain(error, f"While measuring the sample at index {index}.")
                    raise
                failed.append(index)
                if len(failed) == size:
                    explain(error, "No sample could be measured.")
                    raise
                lengths = [0 if len(limits) == 1 else (0, 0) for _, _, limits in functions]
            for (_, column, _), length in zip(functions, lengths, strict=True):
                column.append(length)
        parts = zip(self._labels, columns, self._limits, strict=True)
        table = np.hstack([_columns(*part, size) for part in parts])
        measured = np.repeat(list(map(callable, self._sources)), list(map(len, self._limits)))
        table[failed] = np.where(measured, table.max(axis=0, initial=0), table[failed])
        return table


def _columns(label: str, lengths: Any, limits: list[int], size: int) -> Int[np.ndarray, "n levels"]:
    given, pair = np.asarray(lengths), len(limits) == 2
    expected = (size, 2) if pair and size else (size,)
    if given.shape != expected or (size and given.dtype.kind not in "iu"):
        what = "a pair of integers, as capacity is," if pair else "one integer"
        raise ValueError(
            f"lengths{label} must give {what} for each of the {size} samples, got "
            f"{given.dtype}{list(given.shape)}"
        )
    table = given.reshape(size, len(limits))
    for index, level in np.argwhere((table < 0) | (table > limits))[:1]:
        raise ValueError(
            f"lengths{label} must lie between 0 and the capacity {limits[level]}, but the sample "
            f"at index {index} has length {table[index, level]}"
        )
    return table.astype(np.int64)
