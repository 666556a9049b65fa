"""The entry points. The module behind each imports its library, so it is loaded on first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jaxtyping import ArrayLike, Float, PRNGKeyArray

from structops.linalg._protocol import Solver
from structops.operators._base import Operator
from structops.operators._matrices.dense import as_operator

if TYPE_CHECKING:
    from lineax import AbstractLinearOperator
    from numpyro.distributions import Distribution
    from scipy.sparse.linalg import LinearOperator


def to_scipy(op: Operator | Float[ArrayLike, "m n"]) -> "LinearOperator":
    """`op` as a `scipy.sparse.linalg.LinearOperator`, for `cg`, `eigsh` and the like.

    Products are compiled once for each shape, and take and return NumPy arrays. A symmetric
    operator is its own transpose.

    Example:
        >>> import numpy as np, scipy.sparse.linalg, structops as so
        >>> a = so.interop.to_scipy(so.Toeplitz([4.0, 1.0, 0.0]))
        >>> print(scipy.sparse.linalg.cg(a, np.array([5.0, 6.0, 5.0]))[0].round(3))
        [1. 1. 1.]
    """
    return _adapter("scipy", "to_scipy").Wrapped(_one_matrix(op, "to_scipy"))


def from_scipy(a: Any) -> Operator:
    """A SciPy sparse matrix or `LinearOperator`, as an operator.

    A sparse matrix is copied into JAX arrays, which gradients reach. A `LinearOperator` is called
    on the host. Its transpose, and so reverse-mode derivatives, need its `rmatvec`, unless the
    result is wrapped in `so.psd`.

    Example:
        >>> import jax.numpy as jnp, scipy.sparse, structops as so
        >>> op = so.interop.from_scipy(scipy.sparse.diags_array([2.0, 4.0]))
        >>> print(op.is_symmetric, so.solve(op, jnp.ones(2)))
        True [0.5  0.25]
    """
    return _adapter("scipy", "from_scipy").convert(a)


def to_lineax(op: Operator | Float[ArrayLike, "m n"]) -> "AbstractLinearOperator":
    """`op` as a `lineax.AbstractLinearOperator` on flat vectors, with the same leaves.

    lineax is told whether it is symmetric, positive semidefinite, diagonal or triangular.

    Example:
        >>> import jax.numpy as jnp, lineax as lx, structops as so
        >>> a = so.interop.to_lineax(so.LowRank(jnp.ones((3, 1))).add_diagonal(1.0))
        >>> print(lx.linear_solve(a, jnp.ones(3), lx.CG(rtol=1e-5, atol=1e-5)).value.round(3))
        [0.25 0.25 0.25]
    """
    return _adapter("lineax", "to_lineax").Wrapped(_one_matrix(op, "to_lineax"))


def from_lineax(a: Any) -> Operator:
    """A lineax operator as an operator, which keeps its arrays as leaves and its symmetry.

    One that acts on pytrees acts on their leaves, flattened and joined, as in `a.as_matrix()`.

    Example:
        >>> import jax.numpy as jnp, lineax as lx, structops as so
        >>> a = lx.MatrixLinearOperator(jnp.eye(2) + 1, lx.positive_semidefinite_tag)
        >>> op = so.interop.from_lineax(a)
        >>> print(op.is_psd, round(float(so.logdet(op)), 4))  # log(3)
        True 1.0986
    """
    return _adapter("lineax", "from_lineax").convert(a)


def to_numpyro(
    op: Operator | Float[ArrayLike, "*batch n n"],
    loc: Float[ArrayLike, "..."] = 0.0,
    *,
    key: PRNGKeyArray | None = None,
    solver: Solver | None = None,
    throw: bool = False,
) -> "Distribution":
    """The Gaussian with covariance `op` and mean `loc`, as a NumPyro distribution.

    Its `log_prob` is one `so.inv_quad_logdet`, and a sample is `loc + so.sqrt(op) @ noise`.

    Args:
        op: The covariance, or a batch. It is taken to be positive definite.
        loc: A scalar, or `(..., n)`.
        key: As in `so.logdet`: with one, `log_prob` may be a stochastic estimate.
        solver: As in `so.solve`. A `CG` also makes samples matrix-free.
        throw: Whether a failure in `log_prob` raises. By default it gives NaN, as NumPyro's own
            distributions do, since samplers try wild parameters and count NaN as a divergence.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> gaussian = so.interop.to_numpyro(so.Diagonal([1.0, 4.0]))
        >>> print(gaussian.event_shape, round(float(gaussian.log_prob(jnp.zeros(2))), 3))
        (2,) -2.531
    """
    return _adapter("numpyro", "to_numpyro").Gaussian(op, loc, key, solver, throw)


def _adapter(library: str, caller: str) -> ModuleType:
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise ImportError(
            f"so.interop.{caller} needs {library}, which could not be imported ({error}). Install "
            f"it with `pip install {library}`, or with structops's `interop` extra.",
            name=library,
        ) from error
    return importlib.import_module(f"structops.interop._{library}")


def _one_matrix(op: Any, caller: str) -> Operator:
    op = as_operator(op, "op")
    if op.batch_shape:
        raise ValueError(
            f"op must be one matrix for {caller}, but got a batch of shape {op.shape}. Pass a "
            "member op[i], or so.block_diag(op)."
        )
    return op
