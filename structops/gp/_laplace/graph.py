"""Vecchia's approximation of the latent values, as a prior with a sparse precision `Bᵀ D⁻¹ B`."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import is_traced
from structops._core.derivatives import constant, reciprocal
from structops._core.errors import any_over_vmap, guarded
from structops._core.unchecked import unchecked
from structops.gp._laplace.likelihood import Column
from structops.gp._laplace.newton import aim_for
from structops.gp._laplace.precision import Precision
from structops.gp._laplace.priors import State, System
from structops.gp._model import Model, over_batches
from structops.linalg import Neighbors, inv, vecchia
from structops.linalg._protocol import compiled
from structops.operators import Diagonal, Sparse, psd
from structops.operators._base import Operator

_MOST_TRACED = 4096  # Up to this many points, a traced graph's precision is factorised densely.
_FEW_POINTS = 512  # Up to this many, a factorisation for each step is quick.
_NEAREST = 10  # The neighbours of the preconditioner.
_TIGHTEST, _LOOSEST, _MOST_STEPS = 1e-4, 0.2, 300  # Where CG stops.
_MOST_FELT = 0.01  # The mean share of a variance that a nugget may be.
_INDEFINITE = (
    "The kernel is not finite and positive definite at these points, as laplace needs with a "
    "graph. Check the points and the parameters, add to the noise, or use float64."
)
_TOO_CLOSE = (
    "The points are too close for this float type, beside such a precise likelihood: with a graph, "
    "neighbours leave too little of each latent value's variance. Use float64, a rougher kernel, "
    "or a noise above 0."
)


class Neighboring(Precision):
    """The search for the mode takes rough steps by CG, so that only the mode needs a factor.

    A step's `f` is `covariance @ a` however rough its `a` is, so the search judges it as any other.
    The preconditioner is Vecchia's approximation of the kernel plus `1 / w`.
    """

    covariance: Operator = eqx.field(kw_only=True)
    kernel: Operator = eqx.field(kw_only=True)
    nearest: Neighbors = eqx.field(kw_only=True)
    nugget: Column = eqx.field(kw_only=True)
    variances: Column = eqx.field(kw_only=True)  # Given the neighbours.

    def resolved(self, found: Any, w: Column) -> Any:
        shares = self.nugget * jnp.minimum(jnp.abs(w), 1 / self.variances)
        return guarded(found, shares.sum(axis=-2) > _MOST_FELT * w.shape[-2], _TOO_CLOSE)

    def system(self, w: Column, is_final: bool) -> System:
        if is_final or w.shape[-2] <= _FEW_POINTS or self.solver is not None:
            return super().system(w, is_final)
        near = inv(vecchia(self.kernel.add_diagonal(1 / w[..., 0]), self.nearest))
        sds = jax.lax.rsqrt(w + 1 / self.scale)

        def step(r: Array, unmet: Any) -> State:
            # A step need be no better than Newton's own error, nor than the aim of the search.
            error = jnp.abs(r * sds).max(axis=-2, keepdims=True)
            tol = jnp.maximum(error / 3, aim_for(r.dtype) / 5 * reciprocal(error))
            shift = 0 if unmet is None else self.covariance @ unmet[1]  # A trend's columns.
            tol = jnp.clip(tol, _TIGHTEST, _LOOSEST)
            a, f = _by_cg(self.covariance, near, w, r / w - shift, w * sds, tol)
            return State(f + shift, a, (f + shift, f[..., :0, :]))

        return System(step, lambda: Precision.system(self, w, True).logdet())


def _by_cg(
    k: Operator, near: Operator, w: Column, b: Array, units: Column, tol: Array
) -> tuple[Array, Array]:
    """`a` with `(k + 1 / w) a = b`, roughly; and `k @ a`, from the same products."""
    dot = lambda x, y: jnp.sum(x * y, axis=-2, keepdims=True)
    size = lambda r: dot(r * units, r * units)

    def step(carry: Any) -> Any:
        count, a, f, r, p, last = carry
        z = near @ r
        p = z + dot(r, z) * reciprocal(last) * p
        pushed = k @ p
        t = dot(r, z) * reciprocal(dot(p, pushed + p / w))
        return count + 1, a + t * p, f + t * pushed, r - t * (pushed + p / w), p, dot(r, z)

    goal, zeros = tol**2 * size(b), jnp.zeros_like(b)
    goes_on = lambda carry: (carry[0] < _MOST_STEPS) & any_over_vmap(size(carry[3]) > goal)
    return jax.lax.while_loop(goes_on, step, (0, zeros, zeros, b, zeros, 0 * goal))[1:3]


def by_graph(model: Model) -> tuple[Neighboring, Model]:
    """The prior, whose concrete positions give a sparse factor; and the model, with its nugget."""
    n, batch = model.kernel.shape[-1], model.batch
    if is_traced(model.graph) and n > _MOST_TRACED:
        raise ValueError(
            f"graph must be concrete for laplace on more than {_MOST_TRACED:,} points, since the "
            "sparse factor is planned from it, but got a traced one. Close over the graph in the "
            "jitted function, instead of passing it in."
        )
    with jax.ensure_compile_time_eval():
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), model.kernel)
        indices = unchecked(vecchia)(blank, model.graph).indices  # type: ignore[arg-type]
        own = jnp.broadcast_to(jnp.arange(n, dtype=indices.dtype)[:, None], (*batch, n, 1))
        columns = jnp.concatenate([own, jnp.where(indices < 0, own, indices)], axis=-1)
        rows, columns = (a.reshape(*batch, -1) for a in jnp.broadcast_arrays(own, columns))
    noise, values, precisions, logdet, scale, none, more = _conditionals(model)
    b = Sparse(values, rows, columns, (n, n))
    op = psd(b.mT @ Diagonal(precisions) @ b)
    prior = Neighboring(None, scale, op, None, none, none.mT, model.solver, logdet, **more)
    return prior, dataclasses.replace(model, noise=noise)


def _with_nugget(model: Model) -> tuple[Any, Float[Array, " n"], Float[Array, " n"]]:
    """Vecchia's matrix, its noise, and the nugget in that.

    A point that its neighbours determine, as a repeated one, would have a precision that drowns
    the others in rounding. It gets what noise it takes to keep a few digits.
    """
    stored = lambda noise: dataclasses.replace(model, noise=noise).covariance()._stored()  # type: ignore[attr-defined]
    noise = jnp.broadcast_to(model.noise, len(model.kernel)).astype(model.dtype)
    least = float(jnp.finfo(model.dtype).eps) ** 0.6 * model.kernel._diagonal().astype(model.dtype)
    first = stored(noise)
    nugget = constant(least - jnp.clip(first.variances.astype(model.dtype), 0, least))
    found = jax.lax.cond(any_over_vmap(nugget > 0), lambda: stored(noise + nugget), lambda: first)
    return found, noise + nugget, nugget


@compiled
def _conditionals(model: Model) -> tuple[Any, ...]:
    """The noise, `B`'s entries, `D⁻¹`, the logdet, a typical variance, no constraint, and more."""

    def one(model: Any) -> tuple[Any, ...]:
        found, noise, nugget = _with_nugget(model)
        b, variances = found.innovations, found.variances.astype(model.dtype)
        variances = guarded(variances, ~(variances > 0), _INDEFINITE)
        weights = jnp.where(b.indices < 0, 0, b.weights).T.astype(model.dtype)
        values = jnp.pad(-weights, [(0, 0), (1, 0)], constant_values=1).ravel()
        scale = constant(variances).max(initial=0)[None, None]  # The first point's is its own.
        more = {
            "covariance": found,
            "kernel": model.kernel.add_diagonal(noise),
            "nearest": Neighbors(model.graph.order, model.graph.indices[:, :_NEAREST]),
            "nugget": nugget[:, None],
            "variances": variances[:, None],
        }
        logdet = -jnp.log(variances).sum()
        return noise, values, 1 / variances, logdet, scale, variances[None][:0], constant(more)

    return over_batches(one, (model, model.batch))
