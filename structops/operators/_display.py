"""How an operator shows itself: its tree of structure and its numbers, as text and as HTML."""

import contextlib
import html
import math
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from structops._core import printing
from structops._core.arrays import format_bytes, stored_bytes
from structops.kernels._base import Covariance
from structops.operators._base import Operator
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import Repeat
from structops.operators._composites.scaled import Multiple, Scaled
from structops.operators._structure import is_operator

_MAX_CHILDREN = 6
_MAX_DEPTH = 5
_MAX_SIDE, _MAX_ENTRIES = 10, 200  # The largest matrix, and the largest batch, that show numbers.


class _Node(NamedTuple):
    """One line of the tree. A group of like members is shown as a count and one member."""

    op: Operator
    # These batch axes are already shown as a count, on this line or on one above it.
    hidden: tuple[int, ...] = ()
    count_text: str = ""
    note: str = ""


def text(op: Operator) -> str:
    try:
        if all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(op)):
            root = _Node(op)
            head = f"{_label(root)}, {_summary(op)}"
            return "\n".join([head, *_branches(root, "", _MAX_DEPTH), *_numbers(op)])
    except (AttributeError, TypeError, ValueError, IndexError):
        pass
    # Its leaves were replaced, as in a tree of axes or of filters, so it stands for no matrix.
    return eqx.tree_pformat(op)


def _numbers(op: Operator) -> list[str]:
    """The entries of a small operator, unless they are traced, or computing them fails."""
    is_small = max(op.matrix_shape) <= _MAX_SIDE and 0 < math.prod(op.shape) <= _MAX_ENTRIES
    if is_small and all(map(printing.is_known, jax.tree.leaves(op))):
        with contextlib.suppress(Exception), jax.core.eval_context():
            return [printing.numbers(op.to_dense())]
    return []


def as_html(op: Operator) -> str:
    head, _, tree = html.escape(repr(op)).partition("\n")
    return f'<pre style="line-height:1.2"><b>{head}</b>\n{tree}</pre>'


def _label(node: _Node) -> str:
    op = node.op
    shape = tuple(size for axis, size in enumerate(op.shape) if axis not in node.hidden)
    kind = " psd" if op.is_psd else " symmetric" if op.is_symmetric else ""
    is_kernel = lambda x: isinstance(x, Covariance)
    shown = filter(is_kernel, jax.tree.leaves(getattr(op, "k", None), is_leaf=is_kernel))
    if isinstance(op, Scaled):
        shown = [np.float64(op.number.value) if isinstance(op, Multiple) else op.scale]  # type: ignore[assignment]
    values = ", ".join(map(printing.inline, shown))
    detail = f"[{values}]" if values and not values.startswith("[") else values
    return f"{node.count_text}{type(op).__name__}{detail} {shape}{kind}{node.note}"


def _summary(op: Operator) -> str:
    dtype = np.dtype(op.dtype)
    dense = math.prod(op.shape) * dtype.itemsize
    return f"{dtype}: {format_bytes(stored_bytes(op))} stored, {format_bytes(dense)} dense"


def _children(node: _Node) -> Iterator[_Node]:
    is_part = lambda x: x is not node.op and (is_operator(x) or isinstance(x, Members))
    for part in jax.tree.leaves(node.op, is_leaf=is_part):
        if is_operator(part):
            yield _Node(part, node.hidden)
        elif isinstance(part, Members):
            axis = len(node.op._mapped_shape)
            for group in part.groups:
                count = group.shape[axis]
                count_text = "" if count == 1 else f"{count:,} × "
                if isinstance(group, Repeat) and len(group._mapped_shape) == axis:
                    yield _Node(group.op, node.hidden, count_text, ", stored once")
                else:
                    yield _Node(group, (*node.hidden, axis), count_text)


def _branches(node: _Node, indent: str, depth: int) -> Iterator[str]:
    children = list(_children(node))
    shown = children[: _MAX_CHILDREN if depth else 0]
    for i, child in enumerate(shown):
        last = i == len(children) - 1
        yield f"{indent}{'└─' if last else '├─'} {_label(child)}"
        yield from _branches(child, indent + ("   " if last else "│  "), depth - 1)
    if len(children) > len(shown):
        yield f"{indent}└─ … {len(children) - len(shown)} more"
