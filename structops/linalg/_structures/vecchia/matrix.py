"""Vecchia's approximation: the Gaussian in which each variable depends on its neighbours alone.

It is from Vecchia (1988), and the random order is from Guinness (2018), arXiv:1609.05372. With `B`
of `innovations.py` and the conditional variances `D`, the matrix is `B⁻¹ D B⁻ᵀ`.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from structops._core.arrays import as_size, broadcast_batches, promoted, with_batch
from structops._core.errors import guarded
from structops.linalg._numerics.neighbors.conditionals import conditionals
from structops.linalg._numerics.neighbors.innovations import Innovations
from structops.linalg._structures.vecchia.entries import triangles
from structops.linalg._structures.vecchia.graph import Neighbors
from structops.operators._algebra import check_square
from structops.operators._base import Operator, Symmetry
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.scaled import Scaled
from structops.operators._composites.sum import Sum
from structops.operators._matrices.dense import as_operator
from structops.operators._matrices.kernel import Kernel
from structops.operators._structure import Structure

_NO_SAMPLES = (
    "The operator is not positive semidefinite, or is non-finite, so it has no samples. Check the "
    "data and the parameters, add to the diagonal, or use float64."
)
_INDEFINITE = (
    "The operator in so.vecchia is not positive semidefinite, so it has no such approximation. "
    "Check the parameters, add to the diagonal, or use float64."
)


class Conditioned(Structure):
    """A symmetric matrix that is made of `B` and `D`."""

    innovations: Innovations
    variances: Float[Array, " n"]

    def __init__(self, innovations: Innovations, variances: Float[Array, " n"]) -> None:
        self.innovations, self.variances, self._symmetry = innovations, variances, Symmetry.PSD

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.variances.shape[0], self.variances.shape[0]

    def _transpose(self) -> Operator:
        return self


class Covariance(Conditioned):
    """`B⁻¹ D B⁻ᵀ`."""

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        b = self.innovations
        return b.solve(self.variances[:, None] * b.solve(x, transposed=True))


class Precision(Conditioned):
    """`Bᵀ D⁻¹ B`, the sparse inverse of a `Covariance`."""

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        b = self.innovations
        return b.times(b.times(x) / self.variances[:, None], transposed=True)

    def _diagonal(self) -> Float[Array, " n"]:
        squares = self.innovations._replace(weights=-(self.innovations.weights**2))
        return squares.times(1 / self.variances[:, None], transposed=True)[:, 0]


class Vecchia(Structure):
    """What `so.vecchia` returns. It holds no more than its arguments."""

    op: Operator
    order: Int[Array, " n"]
    indices: Int[Array, "n m"]

    def __init__(self, op: Operator, order: Int[Array, " n"], indices: Int[Array, "n m"]) -> None:
        self.op, self.order, self.indices, self._symmetry = op, order, indices, Symmetry.PSD

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.op.matrix_shape

    def _stored(self) -> Covariance:
        """The same matrix, with its weights computed."""
        return _store(self)

    def _checked(self) -> Covariance:
        """The same for products, which unlike a solve have no report to show a failure in."""
        stored = self._stored()
        variances = guarded(stored.variances, stored.variances < 0, _INDEFINITE)
        return Covariance(stored.innovations, variances)

    def _matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._checked()._matmul(x.astype(promoted(x.dtype, jnp.float32))).astype(x.dtype)

    def _dense(self) -> Float[Array, "n n"]:
        return self._checked()._dense()

    def _diagonal(self) -> Float[Array, " n"]:
        return self._checked()._diagonal()

    def _transpose(self) -> Operator:
        return self

    def sample(self, key: PRNGKeyArray, shape: Sequence[int] = ()) -> Float[Array, "*shape n"]:
        """Gaussian vectors of mean 0 and this covariance, of shape `(*shape, *batch_shape, n)`.

        Each takes time linear in n, and is differentiable in the operator.

        >>> import jax, jax.numpy as jnp, structops as so
        >>> x = jnp.arange(50.0)
        >>> op = so.vecchia(so.Kernel(so.kernels.Matern12(), x), so.neighbors(x, m=2))
        >>> op.sample(jax.random.key(0), (3,)).shape
        (3, 50)
        """
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        shape = (*(as_size(size, "shape") for size in sizes), *self.shape[:-1])
        white = jax.random.normal(key, shape, self.dtype)
        count = math.prod(shape[: len(sizes)])
        columns = jnp.moveaxis(white.reshape(count, *self.shape[:-1]), 0, -1)
        return jnp.moveaxis(_color(self, columns), -1, 0).reshape(shape)


@jax.jit
def _store(op: Vecchia) -> Covariance:
    weights, variances = jnp.zeros((0, 0), op.dtype), jnp.zeros(0, op.dtype)
    if len(op):
        weights, variances = conditionals(lambda index: triangles(op.op, index), op.indices)
    return Covariance(Innovations(op.order, op.indices.T, weights), variances)


@jax.jit
def _color(op: Vecchia, white: Float[Array, "*batch n k"]) -> Float[Array, "*batch n k"]:
    def one(op: Vecchia, white: Array) -> Array:
        stored = op._stored()
        variances = guarded(stored.variances, ~(stored.variances >= 0), _NO_SAMPLES)
        roots = jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))
        return stored.innovations.solve(roots[:, None] * white).astype(white.dtype)

    return broadcast_map(one, op, white, core_ndim=2)


def _outputs(op: Operator) -> int:
    """How many rows belong to each point, if a term of `op` is a kernel that returns a matrix."""
    if isinstance(op, Scaled | Sum):
        return max(map(_outputs, op.terms if isinstance(op, Sum) else [op.op]))
    return op._block[0] if isinstance(op, Kernel) and op._block else 1


@functools.partial(jax.jit, static_argnums=2)
def _for_each_output(
    order: Int[Array, " n"], indices: Int[Array, "n m"], p: int
) -> tuple[Int[Array, " n*p"], Int[Array, "n*p m*p+p-1"]]:
    """The graph in which an output follows its point's earlier ones, and all of its neighbours'."""
    (n, m), outputs = indices.shape, jnp.arange(p, dtype=indices.dtype)
    rows = jnp.arange(n * p, dtype=indices.dtype).reshape(n, p)
    own = jnp.where((outputs[None, :-1] < outputs[:, None])[None], rows[:, None, :-1], -1)
    others = jnp.where(indices[:, :, None] < 0, -1, rows[indices]).reshape(n, m * p)
    return rows[order].ravel(), jnp.hstack([own.reshape(n * p, p - 1), others.repeat(p, axis=0)])


def vecchia(op: Operator | Float[ArrayLike, "*batch n n"], graph: Neighbors) -> Vecchia:
    """An approximation of `op`, in which each variable depends on its neighbours alone.

    The result is another PSD matrix, whose own solves and log-determinant are exact. It nears `op`
    as the neighbours grow in number, and equals it with n - 1. A likelihood, a solve, a product
    or a draw of `.sample(key, shape)` takes time n m³. After `so.factorize`, a solve takes n m.

    Args:
        op: A PSD operator with cheap entries, or a batch. Add any noise to `op`, since a
            diagonal that is added to the result leaves it only the general methods.
        graph: From `so.neighbors`, with a point for each row of `op`. If a kernel returns a matrix,
            the graph may be on its points: each output then depends on all those of the neighbours.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> x = jnp.linspace(0.0, 10.0, 100)
        >>> op = so.Kernel(so.kernels.Matern32(), x).add_diagonal(0.1)
        >>> near = so.vecchia(op, so.neighbors(x, m=10))
        >>> print(f"{so.logdet(near):.0f} {so.logdet(op):.0f}")
        -164 -164
    """
    op = as_operator(op, "op")
    check_square(op, "vecchia")
    if not isinstance(graph, Neighbors):
        raise TypeError(f"graph must come from so.neighbors, but got {type(graph).__name__}.")
    n = graph.indices.shape[-2]
    outputs = 1 if n == op.matrix_shape[0] else _outputs(op)
    if n * outputs != op.matrix_shape[0]:
        rows = "row" if outputs == 1 else f"{outputs} rows"
        raise ValueError(
            f"graph must have a point for each {rows} of op, of shape {op.shape}, but has {n} "
            "points."
        )
    if not op.is_psd:
        raise ValueError(
            f"op must be known to be positive semidefinite, but got a {type(op).__name__} that is "
            "not. If it is, wrap it in so.psd."
        )
    batch = broadcast_batches(op=op.batch_shape, graph=graph.indices.shape[:-2])

    def one(op: Operator, order: Array, indices: Array) -> Vecchia:
        if not op._has_cheap_entries:
            raise ValueError(
                f"op must have cheap entries, as a kernel has, but got a {type(op).__name__} whose "
                "entries each take a product. If it is small, pass so.psd(op.to_dense())."
            )
        if outputs == 1:
            return Vecchia(op, order[0], indices)
        return Vecchia(op, *_for_each_output(order[0], indices, outputs))

    order = with_batch(jnp.asarray(graph.order)[..., None, :], batch, 2)
    indices = with_batch(jnp.asarray(graph.indices)[..., : max(n - 1, 0)], batch, 2)
    return broadcast_map(one, op, order, indices, core_ndim=2)
