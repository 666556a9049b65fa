"""One process, in flat form: a row for each output of each point, and for each slot if ragged."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core import printing
from structops._core.arrays import result_dtype
from structops._core.errors import guarded
from structops._core.tracing.closure import Hoisted
from structops.gp._masked import Masked
from structops.kernels._input.admit import Frame
from structops.kernels._points import count
from structops.linalg import LU, Factorization, Neighbors, vecchia
from structops.linalg._protocol import Solver
from structops.operators._base import Operator, Symmetry
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._ragged.kernel import RaggedKernel, ragged_kernel
from structops.operators._recognition.series import is_long_series, split_linear
from structops.ragged._layout import rows as by_row
from structops.ragged._ragged import Ragged

_NOT_CONCAVE = (
    "The likelihood is not concave at the mode, so its posterior has no predictions from "
    "neighbours, no samples at over 4,096 points, and only means for a kernel of few features."
)


class Points(NamedTuple):
    """An array or a dict with a point in each row, and if ragged, the layout of its outputs."""

    values: Any
    rows: Ragged | None

    def wrap(self, flat: Array) -> Any:
        """`flat`, which has a row for each of these points, as the user sees it."""
        return flat if self.rows is None else self.rows._with(flat)


class Model(eqx.Module):
    """What a `GaussianProcess` holds. Every leaf has the whole batch shape, as under `vmap`.

    The methods but `batch`, `dtype` and `outputs` see one member.
    """

    mark: Float[Array, ""] | None  # `frame.mark()`, which shows leaves that came from elsewhere.
    kernel: Kernel  # Over all slots, if the points are ragged.
    rows: Ragged | None
    noise: Float[Array, "*n"]
    mean: Hoisted | Float[Array, "*p"]
    mask: Bool[Array, " n"] | None
    graph: Neighbors | None
    solver: Solver | None = eqx.field(static=True)
    frame: Frame = eqx.field(static=True)  # How new points are read.
    trend: Hoisted | None = None

    def summary(self, owner: Any, hidden: tuple[str, ...] = (), **others: Any) -> str:
        """The text of a process or a posterior."""
        lengths = {} if self.rows is None else {"lengths": self.rows.lengths}
        given = printing.fields(self, hidden=("mark", "kernel", "rows", "frame", *hidden))
        own = {"k": self.kernel.k, "x": printing.by_type(self.kernel.x)} | lengths
        return printing.summary(owner, own | others | given)

    def with_frame(self, frame: Frame) -> "Model":
        """The same arrays, as read in `frame`."""
        mark = None if frame.mark() is None else jnp.full(self.batch, frame.mark(), jnp.float32)
        return dataclasses.replace(self, mark=mark, frame=frame)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.kernel.batch_shape

    @property
    def dtype(self) -> np.dtype:
        return result_dtype(self.kernel, self.noise)

    @property
    def outputs(self) -> int | None:
        """The size of the matrix that the kernel returns, if it returns one."""
        return None if self.kernel._block is None else self.kernel._block[0]

    @property
    def points(self) -> Points:
        return Points(self.kernel.x, self.rows)

    def matrix(self, x: Points, y: Points | None = None) -> Operator:
        """The prior covariance of the latent function at two sets of points."""
        sides = [x] if y is None else [x, y]
        kernel = Kernel._of(self.kernel.k, *(side.values for side in sides))
        if x.rows is None:
            return kernel
        slots = lambda p: None if p is None else p.rows._replace(values=p.rows.segment_ids)
        return ragged_kernel(lambda *_: kernel._as_scalar(), slots(x), slots(y))._one

    def mean_at(self, points: Points) -> Float[Array, " m"]:
        if isinstance(self.mean, Hoisted):
            values = jax.vmap(self.mean)(points.values)
            values = values[:, None] if values.ndim == 1 else values
        else:
            values = self.mean
        shape = count(points.values), self.outputs or 1
        return jnp.broadcast_to(values, shape).ravel().astype(self.dtype)

    def features_at(self, points: Points) -> Float[Array, "m p"]:
        """The trend's. Outputs have coefficients of their own, unless it gives a row for each."""
        assert self.trend is not None
        found = jax.vmap(self.trend)(as_given(points.values, self.frame, self.dtype))
        parts = [(a[:, None] if a.ndim == 1 else a) for a in jax.tree.leaves(found)]
        h = jnp.concatenate([part.astype(self.dtype) for part in parts], axis=-1)
        if h.ndim == 3:
            h = h.reshape(len(h) * h.shape[1], h.shape[2])
        elif self.outputs:
            h = jnp.eye(self.outputs, dtype=h.dtype)[None, :, :, None] * h[:, None, None]
            h = h.reshape(len(h) * self.outputs, self.outputs * h.shape[-1])
        return h if points.rows is None else jnp.where(points.rows.slot_mask[:, None], h, 0)

    def observed(self, values: Array, fill: Any = 0) -> Array:
        """`values`, with `fill` in the rows that are masked."""
        return values if self.mask is None else jnp.where(by_row(self.mask, values), values, fill)

    @property
    def positive_noise(self) -> Float[Array, " n"]:
        """For a method that takes its root. Under LU, a Laplace posterior's may be negative."""
        noise = jnp.broadcast_to(self.noise, len(self.kernel)).astype(self.dtype)
        is_signed = isinstance(self.solver, LU)
        return guarded(noise, self.observed(noise) < 0, _NOT_CONCAVE) if is_signed else noise

    @property
    def is_linear(self) -> bool:
        """Whether its solves take linear time, by the Kalman filter or by Woodbury's identity."""
        parts = split_linear(self.matrix(self.points))
        if parts is None or self.solver is not None:
            return False
        return parts[0] is None or is_long_series(parts[0])

    @property
    def idle_noise(self) -> Float[Array, ""] | None:
        """A noise that drowns a masked point, where zeros in its row would hide the structure.

        Such a point moves the others' results by a fraction of about the square of a rounding.
        """
        if self.mask is None or (self.rows is None and not self.is_linear):
            return None
        sizes = jnp.abs(jax.lax.stop_gradient(self.kernel)._diagonal().astype(self.dtype))
        size = jnp.max(sizes, where=jnp.isfinite(sizes), initial=0)
        limits = jnp.finfo(self.dtype)
        return jnp.minimum(jnp.where(size > 0, size, 1) / limits.eps**2, limits.max * limits.eps)

    def covariance(self) -> Operator:
        """The covariance of the targets. If they are ragged, it is a batch."""
        op, noise = self.matrix(self.points), self.noise
        if self.mask is not None:
            idle = self.idle_noise
            noise = jnp.where(self.mask, noise.astype(self.dtype), 1 if idle is None else idle)
            op = Masked(op, self.mask, self.mask, _symmetry=Symmetry.PSD) if idle is None else op
        if isinstance(op, RaggedBlocks):
            return RaggedKernel(op.shifted(jnp.where(op.rows.slot_mask, noise, 0)))
        op = op.add_diagonal(noise)
        return op if self.graph is None else vecchia(op, self.graph)

    def solve(self, f: Factorization, b: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
        """The solve with the rows that are observed, given the factorised covariance."""
        x: Any = f.solve(self.points.wrap(self.observed(b)))
        return self.observed(flat(x))


def as_given(points: Any, frame: Frame, dtype: np.dtype) -> Any:
    """Points that are counted from the origins of `frame`, as counted from 0 again."""
    fields, tree = jax.tree.flatten(points)
    for i, origin in enumerate(frame.origins):
        if origin is not None:
            shift = np.reshape(origin, (1, *fields[i].shape[1:]))
            fields[i] = fields[i].astype(dtype) + jnp.asarray(shift, dtype)
    return jax.tree.unflatten(tree, fields)


def flat(result: Any) -> Array:
    return result.values if isinstance(result, Ragged) else result


def over_batches(fn: Callable[..., Any], *args: tuple[Any, tuple[int, ...]]) -> Any:
    """`fn` of one member of each tree. Each comes with its batch shape, and these broadcast.

    What depends only on trees that lack an axis is computed once for that axis.
    """
    whole = np.broadcast_shapes(*(batch for _, batch in args))
    if not whole:
        return fn(*(tree for tree, _ in args))
    trees, axes, rests = [], [], []
    for tree, batch in args:
        leads = len(batch) == len(whole)
        stretches = leads and batch[0] != whole[0]
        trees.append(jax.tree.map(lambda leaf: leaf[0], tree) if stretches else tree)
        axes.append(0 if leads and not stretches else None)
        rests.append(batch[leads:])
    inner = lambda *trees: over_batches(fn, *zip(trees, rests, strict=True))
    return jax.vmap(inner, tuple(axes), axis_size=whole[0])(*trees)
