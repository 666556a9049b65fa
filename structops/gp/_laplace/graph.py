"""Vecchia's approximation of the latent values, as a prior with a sparse precision `Bᵀ D⁻¹ B`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from structops._core.arrays import is_traced
from structops._core.derivatives import constant
from structops._core.unchecked import unchecked
from structops.gp._laplace.likelihood import Column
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
_ROUGH, _MOST_STEPS = 0.03, 300  # Where CG stops.


class Neighboring(Precision):
    """The search for the mode takes rough steps by CG, so that only the mode needs a factor.

    A step's `f` is `covariance @ a` however rough its `a` is, so the search judges it as any other.
    The preconditioner is Vecchia's approximation of the kernel plus `1 / w`.
    """

    covariance: Operator = eqx.field(kw_only=True)
    kernel: Operator = eqx.field(kw_only=True)
    nearest: Neighbors = eqx.field(kw_only=True)

    def system(self, w: Column, is_final: bool) -> System:
        if is_final or w.shape[-2] <= _FEW_POINTS or self.solver is not None:
            return super().system(w, is_final)
        near = inv(vecchia(self.kernel.add_diagonal(1 / w[..., 0]), self.nearest))
        roots = jnp.sqrt(w)
        product = lambda x: x + roots * (self.covariance @ (roots * x))
        options: Any = {"M": lambda x: near @ (x / roots) / roots, "maxiter": _MOST_STEPS}

        def step(r: Array, unmet: Any) -> State:
            # A trend's columns come as `unmet`, and the search can't mend an error in those.
            shift = 0 if unmet is None else self.covariance @ unmet[1]
            tol = _ROUGH if unmet is None else 1e-12 if r.dtype == jnp.float64 else 1e-6
            b = r / roots - roots * shift
            a = roots * jax.scipy.sparse.linalg.cg(product, b, tol=tol, **options)[0]
            f = self.covariance @ a + shift
            return State(f, a, (f, f[..., :0, :]))

        return System(step, lambda: Precision.system(self, w, True).logdet())


def by_graph(model: Model) -> Neighboring:
    """Its precision has concrete positions, so that the factor is sparse."""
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
    values, precisions, logdet, scale, none, more = _conditionals(model)
    b = Sparse(values, rows, columns, (n, n))
    op = psd(b.mT @ Diagonal(precisions) @ b)
    return Neighboring(None, scale, op, None, none, none.mT, model.solver, logdet, **more)


@compiled
def _conditionals(model: Model) -> tuple[Any, ...]:
    """The entries of `B`, `D⁻¹`, the logdet, a typical variance, no constraint, and the rest."""

    def one(model: Any) -> tuple[Any, ...]:
        inverse: Any = inv(model.covariance())
        b, variances = inverse.innovations, inverse.variances.astype(model.dtype)
        weights = jnp.where(b.indices < 0, 0, b.weights).T.astype(model.dtype)
        values = jnp.pad(-weights, [(0, 0), (1, 0)], constant_values=1).ravel()
        scale = constant(variances).max(initial=0)[None, None]  # The first point's is its own.
        more = {
            "covariance": inv(constant(inverse), throw=False),
            "kernel": constant(model.kernel).add_diagonal(constant(model.noise)),
            "nearest": Neighbors(model.graph.order, model.graph.indices[:, :_NEAREST]),
        }
        return values, 1 / variances, -jnp.log(variances).sum(), scale, variances[None][:0], more

    return over_batches(one, (model, model.batch))
