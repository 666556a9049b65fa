"""What kind of thing a field holds in each sample, and the errors for samples that disagree."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from structops.data._collating.fields import LISTS, blame
from structops.data._collating.paths import Path, children, describe
from structops.data._collating.samples import NUMBERS, as_node, as_numbers, labels


def kind_of(cls: type) -> Any:
    """The kind of a node, which must be the same at one path in all samples."""
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return dict
    return cls if jax.tree_util.is_tree_node(cls) else "leaf"


def all_numeric(values: Sequence[Any], types: set[type]) -> bool:
    """A quick test for the commonest fields: numbers, and NumPy's arrays of them."""
    if all(issubclass(cls, np.ndarray | np.generic) for cls in types):
        return all(dtype.kind in "biufc" for dtype in {value.dtype for value in values})
    return types <= NUMBERS


def leaves(nodes: Iterable[Any]) -> Iterator[Any]:
    """The leaves below `nodes`, one by one, since the first is often enough."""
    for node in nodes:
        node = node if type(node) in (str, list, tuple) else as_node(node)
        if type(node) in (list, tuple):
            yield from leaves(node)
        elif type(node) is str or kind_of(type(node)) == "leaf":
            yield node
        else:
            yield from leaves(children(node)[1])


def starts_with_number(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and starts_with_number(value[0])
    return kind_of(type(value)) == "leaf" and as_numbers(value) is not None


def check_labels(values: Sequence[Any], path: Path) -> None:
    """Rows of tables are stacked by position, so their columns must agree."""
    first = labels(values[0])
    for sample, value in enumerate(values if first else ()):
        if labels(value) not in (first, []):
            message = f"{describe(path)} has the labels {labels(value)} in sample {sample}, but "
            raise blame(ValueError(f"{message}{first} in sample 0"), sample)


def is_sequence(values: Sequence[Any]) -> bool:
    """Whether the values are arrays, or lists of numbers or of rows that stand for arrays."""
    for value in values:
        if not isinstance(value, list | tuple):
            return starts_with_number(value)
        while isinstance(value, list | tuple) and value:
            value, parent = value[0], value
            if not isinstance(value, list | tuple):
                # A tuple of arrays is a sample's structure, but a list of them is its rows.
                rows = isinstance(parent, list) and starts_with_number(value)
                return rows or isinstance(value, int | float | complex | np.number | np.bool_)
    return True


def summary(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    if isinstance(value, int | float | complex):
        return "a number, of shape ()"
    return "None" if value is None else f"a {type(value).__name__}"


def differs(path: Path, values: Sequence[Any], sample: int) -> Exception:
    ours, theirs = summary(values[sample]), summary(values[0])
    if ours == theirs:
        ours, theirs = (str(children(values[i])[2]) for i in (sample, 0))
    message = (
        f"{describe(path) if path else 'the root'} is {ours} in sample {sample}, but {theirs} in "
        "sample 0. Name a field that varies in `ragged`, `pad`, `defaults`, `skip` or `handlers`. "
        f"{LISTS}"
    )
    return blame(ValueError(message), sample)
