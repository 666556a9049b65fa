"""Pictures of operators, ragged batches and fits. matplotlib is imported only for drawing one."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from structops._core.arrays import as_size
from structops.gp._fit.fitted import Fitted
from structops.gp._fit.pictures import draw_fit
from structops.operators._base import Operator
from structops.operators._batching.members import pick
from structops.operators._composites.block_diagonal import BlockDiagonal, block_diag
from structops.operators._composites.concatenated import Concatenated
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import Scaled
from structops.operators._composites.sum import Sum
from structops.operators._matrices.banded import Banded
from structops.operators._matrices.dense import as_operator
from structops.operators._matrices.sparse import Sparse
from structops.operators._ragged.kernel import RaggedKernel
from structops.ragged import Nested, Ragged

_MAX_PANELS = 8
_MAX_OUTLINES = 64

Box = tuple[int, int, int, int]  # Top, left, height, width.


def plot(op: Any, *, ax: Any = None, max_size: int = 256, new: Any = None) -> Any:
    """Draw an operator's matrix with its blocks outlined, a `Ragged`'s segments, or a fit.

    Needs matplotlib, which the `plot` extra installs.

    Args:
        op: An operator or a matrix; a batch, of which the first eight members are drawn; or a
            `Ragged`, whose elements are shown by their means. Of a `Nested`, `inner` is drawn.
            What `so.gp.fit` returns is a band over one feature, or maps of the mean and the
            standard deviation over two. With more, its targets are drawn against their means.
        ax: The axes to draw on, or one for each member drawn. By default, a new figure's.
        max_size: The most rows and columns to compute. A larger matrix is subsampled evenly; a
            `Sparse` or a `Banded` shows the largest entry of each cell instead.
        new: For a fit, points that the band or the map must reach too, such as a forecast's end.

    Returns:
        The axes; for a batch or a map, a list of them.

    Example:
        >>> import structops as so
        >>> from matplotlib.figure import Figure
        >>> ax = so.plot(so.block_diag(so.Identity(2), [[1.0, 2.0]]), ax=Figure().subplots())
        >>> ax.get_title()
        'BlockDiagonal 3 × 4'
    """
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("so.plot needs matplotlib: install it, or the plot extra.") from error
    max_size = as_size(max_size, "max_size", 1)
    if isinstance(op, Fitted):
        return draw_fit(op, ax, new, max_size)
    if new is not None:
        raise TypeError(f"new is only for what so.gp.fit returns, but op is a {type(op).__name__}.")
    if isinstance(op, RaggedKernel):
        op = block_diag(op)
    op = op.inner if isinstance(op, Nested) else op
    if isinstance(op, Ragged):
        return _draw_ragged(op, ax or plt.subplots(layout="constrained")[1], max_size)

    op = as_operator(op, "op")
    if 0 in op.shape:
        raise ValueError(f"op must have entries to draw, but got shape {op.shape}.")
    count = min(math.prod(op.batch_shape), _MAX_PANELS)
    if ax is None:
        columns, side = min(count, 4), 3.2 if op.batch_shape else 4.5
        rows = -(-count // columns)
        figure = plt.figure(figsize=(1.15 * side * columns, side * rows), layout="constrained")
        ax = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    axes = list(np.ravel(ax))
    if len(axes) < count:
        raise ValueError(f"ax must hold {count} axes for shape {op.shape}, but got {len(axes)}.")
    for i in range(count):
        index = tuple(map(int, np.unravel_index(i, op.batch_shape)))
        _draw_matrix(op[index], axes[i], max_size, f"{list(index)} " if index else "")
    return axes[:count] if op.batch_shape else axes[0]


@eqx.filter_jit
def _sample(op: Operator, row_step: int, column_step: int) -> Float[Array, "m n"]:
    return op[::row_step, ::column_step].to_dense()


def _largest_in_cells(op: Any, steps: list[int]) -> Float[np.ndarray, "m n"]:
    """The entry of largest size in each cell of a grid, since a sample would miss nearly all."""
    m, n = op.matrix_shape
    if isinstance(op, Banded):
        which, rows = np.nonzero(bands := np.asarray(op._inside, float))
        values, columns = bands[which, rows], rows + np.array(op.offsets)[which]
    else:
        places = np.asarray(op.rows, np.int64) * n + np.asarray(op.columns)
        places, each = np.unique(places, return_inverse=True)
        values, (rows, columns) = np.bincount(each, np.asarray(op.values, float)), divmod(places, n)
    high, low = np.zeros((2, -(-m // steps[0]), -(-n // steps[1])))
    with np.errstate(invalid="ignore"):
        np.maximum.at(high, (rows // steps[0], columns // steps[1]), values)
        np.minimum.at(low, (rows // steps[0], columns // steps[1]), values)
    return np.where(high >= -low, high, low)


def _draw_matrix(op: Operator, ax: Any, max_size: int, prefix: str) -> None:
    from matplotlib.patches import Rectangle

    m, n = op.matrix_shape
    steps = [-(-size // max_size) for size in (m, n)]
    listed = isinstance(op, Sparse | Banded)
    picture = _largest_in_cells(op, steps) if listed else np.asarray(_sample(op, *steps), float)
    _image(ax, picture, (m, n), steps)
    for top, left, height, width in set(_blocks(op)):
        corner = (left - 0.5, top - 0.5)
        ax.add_patch(Rectangle(corner, width, height, fill=False, linewidth=0.8, color="black"))
    sampled = f"\none row in {steps[0]:,}, one column in {steps[1]:,}" if max(steps) > 1 else ""
    if listed and sampled:
        sampled = f"\nthe largest of each {steps[0]:,} × {steps[1]:,} entries"
    ax.set_title(f"{prefix}{type(op).__name__} {m:,} × {n:,}{sampled}", fontsize="medium")
    if 1 / 8 < m / n < 8:
        ax.set_aspect("equal")


def _draw_ragged(r: Ragged, ax: Any, max_size: int) -> Any:
    lengths = np.asarray(r.lengths)[np.asarray(r.segment_mask)]
    shape = max(len(lengths), 1), max(int(lengths.max(initial=0)), 1)
    steps = [-(-size // max_size) for size in shape]
    values = np.asarray(r.values, float)
    values = np.append(values.mean(axis=tuple(range(1, values.ndim))), np.nan)
    starts, positions = np.cumsum(lengths) - lengths, np.arange(0, shape[1], steps[1])
    inside = positions < lengths[:: steps[0], None]
    picture = values[np.where(inside, starts[:: steps[0], None] + positions, -1)]
    _image(ax, picture if len(lengths) else np.full((1, 1), np.nan), shape, steps)
    used = lengths.sum() / math.prod(shape)
    title = f"{len(lengths):,} segments, which fill {used:.0%} of their padded array"
    ax.set(xlabel="position", ylabel="segment", title=title)
    return ax


def _image(ax: Any, values: np.ndarray, shape: tuple[int, int], steps: list[int]) -> None:
    """Zero is white, signs are red and blue, and what is missing or not finite is grey."""
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    bottom, right = np.multiply(values.shape, steps) - 0.5
    image = ax.imshow(
        values,
        cmap=colormaps["RdBu_r"].with_extremes(bad="0.8"),
        vmin=-largest,
        vmax=largest,
        extent=(-0.5, right, bottom, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    ax.spines[:].set_visible(True)  # They close the outlines of the blocks at the edge.
    ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True))
    ax.figure.colorbar(image, ax=ax, shrink=0.7)


def _blocks(op: Operator) -> Iterator[Box]:
    """The blocks of one matrix and of its parts, where there are few enough to see."""
    if isinstance(op, Scaled):
        yield from _blocks(op.op)
    elif isinstance(op, Sum):
        for term in op.terms:
            yield from _blocks(term)
    elif isinstance(op, Kronecker):
        m, n = op.factors[0].matrix_shape
        height, width = (math.prod(op.sizes(axis)[1:]) for axis in (0, 1))
        if max(m, n) <= _MAX_OUTLINES // 4:
            yield from ((i * height, j * width, height, width) for i, j in np.ndindex(m, n))
    elif isinstance(op, BlockDiagonal | Concatenated) and 0 < op.blocks.count <= _MAX_OUTLINES:
        moves = [isinstance(op, BlockDiagonal) or op.axis == axis for axis in (0, 1)]
        tops, lefts = (op.blocks.offsets(axis) * moves[axis] for axis in (0, 1))
        for group, places in zip(op.blocks.groups, op.blocks.places(), strict=True):
            inner = [(0, 0, *group.matrix_shape), *_blocks(pick(group, 0))] if len(places) else []
            for place in places:
                yield from ((tops[place] + t, lefts[place] + l, h, w) for t, l, h, w in inner)  # noqa: E741
