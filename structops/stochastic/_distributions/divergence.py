"""The Kullback-Leibler divergence between two built-in distributions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops import ragged
from structops._core.arrays import broadcast_batches, result_dtype, usual_promotion
from structops.linalg import inv, logdet, solve
from structops.linalg._protocol import read
from structops.operators import Diagonal, Operator, psd
from structops.operators._batching.mapping import broadcast_map
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.scaled import diagonal_values, is_diagonal, unscale, unscaled
from structops.operators._composites.sum import terms_of
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._recognition.low_rank import as_thin
from structops.operators._recognition.sparse import is_band, is_sparse
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical, Normal, expected
from structops.stochastic._distributions.multivariate_normal import MultivariateNormal

_Distribution = Bernoulli | Categorical | Normal | MultivariateNormal


@usual_promotion()
def kl(q: _Distribution, p: _Distribution) -> Float[Array, "*batch"]:
    """The Kullback-Leibler divergence `E_q[log q - log p]`, exactly, in nats.

    `q` and `p` are built-in distributions of one kind, and their shapes broadcast. As from
    `log_prob`, there is one number for each variable, vector or segment. A choice that `q` never
    makes adds nothing, and one that only `p` never makes gives infinity.

    Beside a `MultivariateNormal`, a `Normal` stands for a vector along its last axis. Covariances
    are used by their structure.

    >>> import jax.numpy as jnp, structops as so
    >>> from structops import stochastic as st
    >>> q = st.Categorical(logits=[0.0, -jnp.inf])
    >>> round(float(st.kl(q, st.Categorical(probs=[0.5, 0.5]))), 4)
    0.6931
    >>> prior = st.MultivariateNormal(0.0, so.Identity(100_000))
    >>> float(st.kl(st.Normal(1.0, 1.0), prior))
    50000.0
    """
    match q, p:
        case Bernoulli(), Bernoulli():
            return _of_choices(q._logs, p._logs)
        case Categorical(), Categorical():
            return _of_choices(q.logits, p.logits)
        case Normal(), Normal():
            broadcast_batches(q=q._shape, p=p._shape)
            log_ratio, distance = 2 * jnp.log(q.scale / p.scale), (q.loc - p.loc) / p.scale
            return (jnp.expm1(log_ratio) - log_ratio + distance**2) / 2
        case (Normal() | MultivariateNormal(), Normal() | MultivariateNormal()):
            if any(isinstance(getattr(d, "covariance", None), RaggedKernel) for d in (q, p)):
                return _of_segments(q, p)
            return _of_vectors(_as_vector(q, p), _as_vector(p, q))
    raise TypeError(
        "`q` and `p` must be built-in distributions of one kind: both `Bernoulli`, both "
        f"`Categorical`, or both normal, got `{type(q).__name__}` and `{type(p).__name__}`. For "
        "others, add `q.log_prob(z) - p.log_prob(z)` as a cost."
    )


def _of_choices(log_q: Float[Array, "... k"], log_p: Float[Array, "... k"]) -> Array:
    if log_q.shape[-1] != log_p.shape[-1]:
        raise ValueError(
            f"`q` and `p` must have as many choices, got {log_q.shape[-1]} and {log_p.shape[-1]}."
        )
    broadcast_batches(q=log_q.shape[:-1], p=log_p.shape[:-1])
    return expected(log_q, log_q - log_p)


def _as_vector(normal: Any, other: Any) -> MultivariateNormal:
    if isinstance(normal, MultivariateNormal):
        return normal
    n = other._given.matrix_shape[0]
    if normal._shape[-1:] not in [(), (1,), (n,)]:
        raise ValueError(f"`q` and `p` must have one size, got {n} and the shape {normal._shape}.")
    variance = jnp.broadcast_to(normal.scale**2, (*normal.scale.shape[:-1], n))
    return MultivariateNormal(normal.loc, psd(Diagonal(variance)))


def _of_vectors(q: MultivariateNormal, p: MultivariateNormal) -> Array:
    (*of_q, n), (*of_p, m) = q._shape(), p._shape()
    if n != m:
        raise ValueError(f"`q` and `p` must have one size, got {n} and {m}.")
    broadcast_batches(q=tuple(of_q), p=tuple(of_p))
    distance, log_det, _ = p._terms(q.mean, None)
    # Of two precisions, the trace is the same with their roles exchanged.
    both = q.precision is not None and p.precision is not None
    pair = (p.precision, q.precision) if both else (q._covariance(), p._covariance())
    trace = broadcast_map(_trace_of_quotient, *pair)
    return ((trace - n) + (log_det - q._logdet()) + distance) / 2


def _trace_of_quotient(q: Operator, p: Operator) -> Float[Array, ""]:
    """`trace(inv(p) @ q)`, with as few solves as the structures allow."""
    if is_diagonal(p):
        return jnp.sum(q.diagonal() / diagonal_values(p))
    dtype, inverse = result_dtype(q, p), inv(p)

    def of_term(term: Operator) -> Array:
        thin = as_thin(term)
        if thin is not None and thin.rank < len(p):
            outer = thin.outer(dtype)
            return jnp.sum(outer.right * (inverse @ outer.u) * outer.scales)
        if _keeps_structure(p, term):  # The trace is the slope of logdet(p + t * term) at 0.
            zero = jnp.zeros((), dtype)
            return jax.jvp(lambda t: logdet(psd(p + t * term)), (zero,), (zero + 1,))[1]
        if is_diagonal(term):
            return jnp.sum(inverse.diagonal() * diagonal_values(term))
        # Without their scales, blocks and Kronecker factors multiply pair by pair.
        (a, left), (b, right) = unscale(inverse), unscale(term)
        return a * b * (left @ right).trace()

    return jnp.stack([of_term(term) for term in terms_of(q)]).sum()


def _keeps_structure(p: Operator, term: Operator) -> bool:
    """Whether `p + term` is as quick to factorise as `p`."""
    if is_band(p):
        return is_diagonal(term) or is_band(term)
    if is_sparse(p) and is_sparse(term):
        return True
    view = read(p)
    if view.diagonal is None or not is_diagonal(term):
        return False
    on_grid = any(isinstance(unscaled(other), Kronecker) for other in view.terms)
    return not (on_grid and diagonal_values(term).ndim)


def _of_segments(q: Any, p: Any) -> Float[Array, " segments"]:
    if not all(isinstance(getattr(d, "covariance", None), RaggedKernel) for d in (q, p)):
        raise TypeError("`q` and `p` must both have a ragged covariance, or neither.")
    layout = q.variance
    means = layout.with_values(jnp.zeros_like(layout.values)) + q.mean
    distance, log_det, n = p._terms(means, None)
    # Side by side, the segments' identity matrices take as many columns as the longest has.
    columns = jnp.arange(min(layout.max_length or math.inf, layout.capacity))
    eye = layout.with_values((layout.positions.values[:, None] == columns).astype(layout.dtype))
    quotient = solve(p.covariance, q.covariance @ eye)
    trace = ragged.sum(quotient.map(lambda row, unit: jnp.sum(row * unit), eye))
    return ((trace - n) + (log_det - logdet(q.covariance)) + distance) / 2
