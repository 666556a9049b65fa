"""`so.laplace`: its arguments, and its result."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from structops._core import printing
from structops._core.arrays import as_float, broadcast_batches, check_fixed, result_dtype
from structops._core.derivatives import constant
from structops._core.errors import guarded
from structops._core.meshes import on_any_mesh
from structops.gp._laplace.likelihood import Column, as_likelihood, codes
from structops.gp._laplace.newton import find_mode
from structops.gp._laplace.precision import Precision, pins_for
from structops.gp._laplace.priors import Covariance, Prior
from structops.gp._model import Points, flat
from structops.linalg import Cholesky, logdet
from structops.linalg._protocol import Solver, check_options, compiled, read
from structops.operators import Dense, Kernel, psd
from structops.operators._algebra import check_square
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.scaled import unscaled
from structops.operators._matrices.dense import as_operator
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._recognition.series import is_long_series
from structops.ragged._ragged import Ragged

_SMALL = 64  # Every matrix of this size is as good as dense.
_INDEFINITE = (
    "covariance must be finite, symmetric and positive semidefinite, but is not. Check its "
    "entries, or the kernel and its parameters."
)
_Matrix = Operator | Float[ArrayLike, "..."]


class Laplace(eqx.Module):
    """What `so.laplace` returns: a pytree that describes a Gaussian at the posterior's mode."""

    log_prob: Float[Array, "*batch"]
    """The approximate log marginal likelihood: a number for each member, or for each segment."""
    mode: Float[Array, "*batch n"] | Ragged
    """The most probable latent values, which include the prior's mean."""
    _prior: Prior
    _slopes: Column
    _curvatures: Column

    @staticmethod
    def of(prior: Prior, likelihood: Any) -> "Laplace":
        log_prob, f, slopes, w = find_mode(prior, likelihood)
        mode = Points(None, prior.rows).wrap((likelihood.mean + f)[..., 0])
        return Laplace(log_prob, mode, prior, slopes, w)

    def __repr__(self) -> str:
        return printing.summary(self, printing.fields(self))

    @on_any_mesh
    def variance(self) -> Float[Array, "*batch n"] | Ragged:
        """The variance of each latent value, under the approximation."""
        return Points(None, self._prior.rows).wrap(_variance(self._prior, self._curvatures))


_variance = compiled(lambda prior, w: prior.variance(w)[..., 0])


@on_any_mesh
def laplace(
    log_likelihood: Callable[[Any], Any],
    covariance: _Matrix | None = None,
    *,
    precision: _Matrix | None = None,
    design: _Matrix | None = None,
    mean: Float[ArrayLike, "..."] | Ragged = 0.0,
    constraint: _Matrix | None = None,
    solver: Solver | None = None,
) -> Laplace:
    """Laplace's approximation for a Gaussian `f` that is seen through any likelihood.

    With the mode `f̂`, the prior `N(m, K)` and the likelihood's curvatures `W` there,

        log_prob = log p(y | f̂) - (f̂ - m)ᵀ K⁻¹ (f̂ - m) / 2 - log det(I + W K) / 2.

    Each Newton step solves with the prior plus a diagonal, by the route that its structure gives. A
    run that doesn't converge raises. Derivatives are implicit, and reach the prior and all that
    `log_likelihood` closes over. See chapter 3 of Rasmussen and Williams (2006).

    Args:
        log_likelihood: From `f` to one term a point, of which term i depends on `f[i]` alone. For a
            batch it gets all members at once, and for a ragged kernel it gets a `Ragged`.
        covariance: That of `f`, which may be singular. Give this or `precision`.
        precision: That of `u`, where `f = mean + design @ u`.
        design: Of shape `(n, q)`; by default the identity.
        mean: A scalar, or a value for each point.
        constraint: A vector or a matrix `c`, with `c @ u = 0`. The precision need be definite only
            there, as that of an intrinsic CAR model is.
        solver: As in `so.solve`. It must give an exact log-determinant.

    Returns:
        A pytree with `log_prob`, `mode` and `variance()`. The last two are those of `f`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> from jax.scipy.stats import poisson
        >>> counts = jnp.array([0.0, 2.0, 9.0, 30.0])
        >>> k = so.Kernel(so.kernels.RBF(2.0, 4.0), jnp.arange(4.0))
        >>> fit = so.laplace(lambda f: poisson.logpmf(counts, jnp.exp(f)), covariance=k)
        >>> print(f"{fit.log_prob:.1f}", jnp.exp(fit.mode).round())
        -12.5 [ 1.  2.  9. 29.]
    """
    check_options(None, solver)
    if (covariance is None) == (precision is None):
        raise TypeError("so.laplace takes either covariance or precision, but got both or neither.")
    if precision is None and not (design is None and constraint is None):
        raise TypeError(
            "design and constraint go with precision, but got covariance. For a design a, pass the "
            "covariance a @ op @ a.T."
        )
    if isinstance(covariance, RaggedKernel):
        rows = covariance._square("so.laplace").rows
        mean = _as_mean(mean, rows.capacity, rows)
        mean = mean.astype(result_dtype(covariance._one, mean))
        prior: Any = by_covariance(covariance, rows, mean.dtype, solver)
    elif precision is None:
        op = _as_psd(covariance, "covariance")
        mean = _broadcast(_as_mean(mean, op.shape[-1]), covariance=op)
        prior = by_covariance(op, None, mean.dtype, solver)
        if prior.is_dense:  # A step's own factorisation sees the matrix only beside its noise.
            limit = getattr(solver, "max_bytes", None)
            failed = _is_indefinite(constant(op), prior.scale, limit)
            mean = guarded(mean, failed, _INDEFINITE)
    else:
        prior, mean = _by_precision(
            _as_psd(precision, "precision"), design, mean, constraint, solver
        )
    seen = None if prior.rows is None else prior.rows.slot_mask
    return Laplace.of(
        prior, as_likelihood(log_likelihood, mean, seen, Points(None, prior.rows).wrap)
    )


@compiled
def _is_indefinite(op: Operator, scale: Float[Array, "*batch 1 1"], limit: int | None) -> Array:
    """Whether an eigenvalue is further below 0 than rounding explains, for this mean variance."""
    n, eps = op.shape[-1], float(jnp.finfo(scale.dtype).eps)
    jitter = jnp.broadcast_to(max(eps**0.5, 30 * n * eps) * scale[..., 0], op.shape[:-1])
    solver = Cholesky() if limit is None else Cholesky(max_bytes=limit)
    return ~jnp.isfinite(logdet(op.add_diagonal(jitter), solver=solver, throw=False))


def _as_psd(op: Any, name: str) -> Operator:
    if isinstance(op, RaggedKernel):
        raise TypeError(
            f"{name} must have a shape, but got a ragged kernel. Use so.block_diag(op)."
        )
    op = as_operator(op, name)
    check_square(op, name)
    check_fixed(op.shape, name, "so.laplace")
    return psd(op)


def _as_mean(mean: Any, n: int, rows: Ragged | None = None) -> Float[Array, "*batch n"]:
    if isinstance(mean, Ragged) and rows is not None:
        mean = rows._with(mean._matched(rows, "mean and the kernel's points").values).values
    mean = as_float(mean, "mean")
    is_column = n > 1 and mean.shape[-2:] == (n, 1)  # It would make a batch of n.
    if mean.shape[-1:] not in ((), (1,), (n,)) or is_column or (rows is not None and mean.ndim > 1):
        raise ValueError(
            f"mean must be a scalar or have shape ({n},), a value for each point, but got shape "
            f"{mean.shape}."
        )
    mean = guarded(
        mean, ~jnp.isfinite(mean), "mean must be finite, but holds a NaN or an infinity."
    )
    return jnp.broadcast_to(mean, (*mean.shape[:-1], n))


def _broadcast(mean: Array, **ops: Operator | None) -> Float[Array, "*batch n"]:
    """`mean`, with the batch shape and the type of the whole problem."""
    given = {name: op for name, op in ops.items() if op is not None}
    batch = broadcast_batches(
        mean=mean.shape[:-1], **{k: op.batch_shape for k, op in given.items()}
    )
    dtype = result_dtype(mean, *given.values())
    return jnp.broadcast_to(mean, (*batch, mean.shape[-1])).astype(dtype)


def by_covariance(op: Any, rows: Ragged | None, dtype: Any, solver: Solver | None) -> Covariance:
    scale, is_dense = _describe(constant(op), rows, dtype)
    return Covariance(rows, scale, op, solver, is_dense)


@compiled
def _describe(op: Any, rows: Ragged | None, dtype: Any) -> tuple[Array, bool]:
    """A typical variance, and whether every member plus a diagonal is factorised densely."""
    are_dense = []

    def mean_variance(one: Operator) -> Array:
        view = read(one)
        is_plain = all(isinstance(unscaled(term), Dense | Kernel) for term in view.terms)
        rest: Any = view.without_low_rank()
        is_plain = bool(view.terms) and is_plain and not is_long_series(psd(rest))
        are_dense.append(len(one) <= _SMALL or is_plain)
        if one._has_cheap_entries:
            return one._diagonal().sum() / max(len(one), 1)
        signs = jnp.sign(jnp.sin(codes((len(one), 1), 16).astype(dtype) ** 2 + 1))
        return jnp.sum(signs * one._matmul(signs)) / max(len(one), 1)

    if rows is None:
        scale = broadcast_map(mean_variance, op)
    else:
        scale = flat(op.diagonal()).mean(where=rows.slot_mask)
    scale = jnp.where(scale > 0, scale, 1).astype(dtype)[..., None, None]
    return scale, rows is None and all(are_dense)


def _by_precision(
    op: Operator, design: Any, mean: Any, constraint: Any, solver: Solver | None
) -> tuple[Prior, Array]:
    size = op.shape[-1]
    if isinstance(constraint, list | tuple) or getattr(constraint, "ndim", None) == 1:
        constraint = jnp.atleast_2d(as_float(constraint, "constraint", 1))
    given = {"design": design, "constraint": constraint}
    given = {name: as_operator(x, name) for name, x in given.items() if x is not None}
    for name, part in given.items():
        if part.shape[-1] != size:
            raise ValueError(
                f"{name} must have {size} columns, as precision has, but got shape {part.shape}."
            )
    design = given.get("design")
    mean = _broadcast(
        _as_mean(mean, size if design is None else design.shape[-2]), precision=op, **given
    )
    c = jnp.zeros((0, size), mean.dtype)
    if constraint is not None:
        c = given["constraint"].to_dense().astype(mean.dtype)
    pins = pins_for(op, c, solver) if c.shape[-2] else c.mT
    return Precision(None, jnp.ones((1, 1), mean.dtype), op, design, c, pins, solver), mean
