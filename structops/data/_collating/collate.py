"""Turning a list of samples into one batch."""

import collections
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from structops.data._checks import accepts, as_integer
from structops.data._collating import fields as _fields
from structops.data._collating.defaults import fill_defaults
from structops.data._collating.fields import Bounds, blame
from structops.data._collating.kinds import (
    all_numeric,
    check_labels,
    differs,
    is_sequence,
    kind_of,
    leaves,
    starts_with_number,
    summary,
)
from structops.data._collating.paths import Names, Path, children, describe
from structops.data._collating.samples import as_node, as_numbers
from structops.ragged import Ragged
from structops.ragged._checks import is_uneven
from structops.ragged._nested import Levels, levels
from structops.ragged._packing import Allocator

Name = str | int
Bound = Levels | Mapping[Any, Levels]
Join = Callable[[Sequence[Any], Path, Bounds, Allocator], Any]
_TEXT = (str, bytes, os.PathLike, collections.UserString)
_TIGHT = Bounds(None, None, None, 1)
_OF_LEVELS = ("capacity", "max_length")


def collate(
    samples: Iterable[Any],
    *,
    ragged: Name | Iterable[Name] = (),
    nested: Name | Iterable[Name] = (),
    pad: Name | Iterable[Name] | Mapping[Any, Any] = (),
    skip: Name | Iterable[Name] = (),
    handlers: Mapping[Any, Callable[..., Any]] | None = None,
    defaults: Mapping[Any, Any] | None = None,
    out: Allocator | None = None,
    capacity: Bound = None,
    num_segments: Bound = None,
    max_length: Bound = None,
    ragged_axes: Bound = None,
) -> PyTree:
    """Join samples, each any pytree, into one batch with NumPy leaves.

    Numbers, and whatever NumPy reads as an array of them, are stacked. Mappings, sequences and
    dataclasses are joined field by field. Strings and other objects become lists, and a list of
    strings stays whole. A field whose samples differ in type gets the type that NumPy promotes them
    to. No JAX backend starts.

    A field is named by its dotted path, such as `"meta.tokens"` or `"0"`, or else by its key at
    any depth; `""` is the whole sample. A name covers every leaf below it.

    Args:
        samples: The samples, all of one structure.
        ragged: Fields to join into a `Ragged`. A list of numbers there counts as an array.
        nested: Fields whose values are lists of arrays, to join into a `Nested`.
        pad: Fields to join into a `Padded`; a dict gives each its fill value, by default 0.
        skip: Fields to leave out. Samples need not have them.
        handlers: A function for each field named, from the list of its values to the result. It
            gets `out` too, if it takes that keyword.
        defaults: A value for each field named, for the samples that lack it or hold `None` there.
        out: `out(shape, dtype)` allocates each result, and each sample is written there once.
        capacity: The number of slots of each ragged field.
        num_segments: The number of rows. Stacked fields are filled up to it with zeros.
        max_length: A bound on the lengths of ragged fields, and the width of padded ones.
        ragged_axes: How many leading axes of a ragged or padded field may vary; by default 1.

    Each of the last four may be a dict by field. A bound of `None` is tight. `capacity` and
    `max_length` may be pairs `(outer, inner)` for a nested field; others take the first.

    >>> import numpy as np
    >>> from structops.data import collate
    >>> samples = [{"x": np.ones(n), "y": n, "id": f"s{n}"} for n in (2, 1)]
    >>> batch = collate(samples, ragged="x", capacity=4, num_segments=3)
    >>> batch["x"].values.tolist(), batch["y"].tolist(), batch["id"]
    ([1.0, 1.0, 1.0, 0.0], [2, 1, 0], ['s2', 's1'])
    """
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}")
    samples = list(samples)
    if not samples:
        raise ValueError("samples must hold at least one sample, got none")
    if out is not None and not callable(out):
        raise TypeError(f"out must be a function of (shape, dtype), got {type(out).__name__}")
    if handlers is not None and not isinstance(handlers, Mapping):
        raise TypeError(f"handlers must be a dict from fields to functions, got {handlers!r}")
    if defaults is not None and not isinstance(defaults, Mapping):
        raise TypeError(f"defaults must be a dict from fields to values, got {defaults!r}")
    if defaults and _names(defaults, "defaults"):
        samples = fill_defaults(samples, defaults)
    fills = pad if isinstance(pad, Mapping) else dict.fromkeys(_names(pad, "pad"), 0)
    rules: dict[str, Mapping[str, Join]] = {
        "ragged": dict.fromkeys(_names(ragged, "ragged"), _fields.ragged),
        "nested": dict.fromkeys(_names(nested, "nested"), _fields.nested),
        "pad": {str(k): functools.partial(_fields.pad, fill=fill) for k, fill in fills.items()},
        "handlers": {str(k): _Handler(k, fn) for k, fn in (handlers or {}).items()},
    }
    bounds = {
        "capacity": capacity,
        "num_segments": num_segments,
        "max_length": max_length,
        "ragged_axes": ragged_axes,
    }
    if capacity is not None and not (rules["ragged"] or rules["nested"]):
        raise ValueError("capacity bounds the fields named in `ragged` or `nested`, but got none")
    allocate = np.empty if out is None else functools.partial(_allocate, out)
    walk = _Walk(samples, rules, _names(skip, "skip"), bounds, allocate)
    return walk.join(samples, (), _fields.stack)


def _names(names: Any, argument: str) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in listed:
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise TypeError(f"{argument} must hold keys or dotted paths, got {name!r}")
    return list(map(str, listed))


def _as_bound(value: Any, argument: str) -> Any:
    least = 1 if argument == "ragged_axes" else 0
    check = lambda n: None if n is None else as_integer(n, argument, least)
    return tuple(map(check, levels(value, argument))) if argument in _OF_LEVELS else check(value)


def _allocate(out: Allocator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = out(shape, dtype)
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        got = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array)
        raise ValueError(f"out must return a NumPy array {dtype}{list(shape)}, got {got}")
    return array


class _Handler:
    """A user's own way to join a field."""

    def __init__(self, name: Name, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"handlers[{name!r}] must be a function, got {fn!r}")
        self._fn = fn

    def __call__(self, values: Sequence[Any], path: Path, _: Bounds, out: Allocator) -> Any:
        try:
            return self._fn(list(values), **({"out": out} if accepts(self._fn, "out") else {}))
        except Exception as error:
            error.add_note(f"In the handler of {describe(path)}.")
            raise


class _Walk:
    """The options, resolved to paths, and a descent through all samples at once."""

    def __init__(
        self,
        samples: list[Any],
        rules: Mapping[str, Mapping[str, Join]],
        skip: list[str],
        bounds: Mapping[str, Bound],
        out: Allocator,
    ) -> None:
        self._out = out
        bounds = {argument: bound for argument, bound in bounds.items() if bound is not None}
        by_field = [str(k) for b in bounds.values() if isinstance(b, Mapping) for k in b]
        names = Names(samples[0], {*skip, *by_field, *(k for r in rules.values() for k in r)})
        self._rules: dict[Path, Join] = {}
        self._skipped = {path for name in skip for path in names.find(name)}
        # A field that the first sample lacks may still turn up in another.
        self._strays = {name for name in skip if not names.find(name)}
        owners = dict.fromkeys(self._skipped, "skip")
        for argument, named in rules.items():
            for name, rule in named.items():
                for path in names.require(name, argument):
                    if owners.setdefault(path, argument) != argument:
                        raise ValueError(
                            f"{describe(path)} is in both {owners[path]} and {argument}"
                        )
                    self._rules[path] = rule
        self._bounds: dict[str, dict[Path, Any]] = {}
        for argument, bound in bounds.items():
            check = functools.partial(_as_bound, argument=argument)
            if isinstance(bound, Mapping):
                found = ((p, v) for k, v in bound.items() for p in names.require(str(k), argument))
                self._bounds[argument] = {path: check(value) for path, value in found}
            else:
                self._bounds[argument] = {(): check(bound)}
        rows = [n for n in self._bounds.get("num_segments", {}).values() if n is not None]
        if rows and min(rows) < len(samples):
            raise ValueError(f"num_segments is {min(rows)}, too small for {len(samples)} samples")
        self._most_rows = max(rows, default=None)

    def _bound(self, argument: str, path: Path, default: Any = None) -> Any:
        """The bound of the nearest field around `path` that has one."""
        given = self._bounds.get(argument, {})
        for depth in range(len(path), -1, -1):
            if path[:depth] in given:
                return given[path[:depth]]
        return default

    def _apply(self, rule: Join, values: Sequence[Any], path: Path) -> Any:
        if not self._bounds:
            return rule(values, path, _TIGHT, self._out)
        capacity, longest = (self._bound(name, path, (None, None)) for name in _OF_LEVELS)
        bounds = Bounds(
            capacity[0],
            self._bound("num_segments", path, self._most_rows if rule is _fields.stack else None),
            longest[0],
            self._bound("ragged_axes", path) or 1,
            (capacity[1], longest[1]),
        )
        return rule(values, path, bounds, self._out)

    def _skips(self, path: Path) -> bool:
        if path in self._skipped:
            return True
        return bool(self._strays) and not self._strays.isdisjoint((".".join(path), *path[-1:]))

    def join(self, values: Sequence[Any], path: Path, rule: Join) -> Any:
        """One field of the batch. `rule` joins leaves, unless the field has a rule of its own."""
        if self._skips(path):
            return None
        rule = self._rules.get(path, rule)
        if isinstance(rule, _Handler):
            return self._apply(rule, values, path)
        types = set(map(type, values))
        if types == {dict}:
            return self._join_dicts(values, path, rule)
        if all_numeric(values, types):
            return self._apply(rule, values, path)
        if not types <= {list, tuple, str}:
            values = list(map(as_node, values))
            types = set(map(type, values))
        kinds = set(map(kind_of, types))
        if rule is _fields.nested and kinds & {list, tuple, "leaf", Ragged}:
            text = isinstance(next(leaves(values), None), _TEXT)
            return list(values) if text else self._apply(rule, values, path)
        if kinds == {"leaf"}:
            return self._join_leaves(values, path, rule)
        if rule is not _fields.stack and is_sequence(values):
            return self._apply(rule, values, path)
        if kinds == {"leaf", type(None)} and not any(map(starts_with_number, values)):
            return list(values)
        if len(kinds) > 1:
            kind = kind_of(type(values[0]))
            sample = next(i for i, value in enumerate(values) if kind_of(type(value)) != kind)
            raise differs(path, values, sample)
        if kinds == {dict}:
            return self._join_dicts(values, path, rule)
        if kinds <= {list, tuple} and self._keeps_lists(values, path):
            return list(values)
        return self._join_nodes(values, path, rule)

    def _join_leaves(self, values: Sequence[Any], path: Path, rule: Join) -> Any:
        """An array of numbers, or a list of anything else."""
        if set(map(type, values)) == {str}:
            return list(values)
        arrays = _fields.convert(as_numbers, values, path)
        if all(array is not None for array in arrays):
            if rule is _fields.stack or np.ndim(arrays[0]) > 1:
                check_labels(values, path)
            return self._apply(rule, arrays, path)
        # Tables mark a missing string by NaN.
        numbers = [a is not None and not (isinstance(a, float) and math.isnan(a)) for a in arrays]
        if numbers[0]:
            return self._apply(rule, values, path)  # raises, and names the sample at fault
        if any(numbers):
            raise differs(path, values, numbers.index(True))
        if rule is not _fields.stack and any(map(is_uneven, values)):
            return self._apply(rule, values, path)  # raises, and names `nested`
        return list(values)

    def _keeps_lists(self, values: Sequence[Sequence[Any]], path: Path) -> bool:
        """Whether these are lists of words or objects, to be kept whole and not joined by place.

        Their lengths have no say, so that a field has one form in every batch.
        """
        named = path in self._rules
        if not named and not isinstance(values[0], list):
            return False
        kinds, gaps = set(), False
        for leaf in leaves(values):
            if isinstance(leaf, _TEXT):
                kinds.add(str)
            elif isinstance(leaf, float) and math.isnan(leaf):
                gaps = True  # Tables mark a missing string by NaN.
            elif starts_with_number(leaf):
                return False
            else:
                kinds.add(type(leaf))
        # Objects of several types are the fields of a record.
        return bool(kinds or not gaps) and (named or len(kinds) <= 1)

    def _join_dicts(self, values: Sequence[dict[Any, Any]], path: Path, rule: Join) -> Any:
        first = values[0]
        fields = {key: (*path, str(key)) for key in first}
        if len(set(map(len, values))) > 1 or len(set().union(*values)) > len(first):
            self._check_keys(values, path)
        batch = {
            key: self.join([value[key] for value in values], field, rule)
            for key, field in fields.items()
            if not self._skips(field)
        }
        if isinstance(first, collections.defaultdict):
            return collections.defaultdict(first.default_factory, batch)
        return type(first)(batch)

    def _check_keys(self, values: Sequence[dict[Any, Any]], path: Path) -> None:
        for sample, value in enumerate(values):
            for key in values[0].keys() ^ value.keys():
                field = (*path, str(key))
                if not self._skips(field):
                    has, lacks = (sample, 0) if key in value else (0, sample)
                    message = (
                        f"{describe(field)} is missing from sample {lacks}, but is "
                        f"{summary(values[has][key])} in sample {has}. Name it in `defaults` or "
                        "`skip`."
                    )
                    raise blame(ValueError(message), lacks)

    def _join_nodes(self, values: Sequence[Any], path: Path, rule: Join) -> Any:
        names, _, structure = children(values[0])
        rows = []
        for sample, value in enumerate(values):
            try:
                rows.append(structure.flatten_up_to(value))
            except ValueError:
                raise differs(path, values, sample) from None
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return structure.unflatten([self.join(c, (*path, name), rule) for name, c in columns])
