"""The priors that Newton's method serves, each by the solves that its structure gives.

The unknowns are `f`, the latent values less their mean; `a`, the prior's pull on them; and `u`,
what else the prior has. At the mode, `a` equals the likelihood's slopes. A prior ties them by
linear equations, such as `f = K a`, and gives the step that meets those and `δa + w δf = r`.

Arrays have batch axes, a row for each point, and columns.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from structops._core.derivatives import constant, positive_part
from structops._core.errors import any_over_vmap, guarded
from structops.gp._laplace.likelihood import Column, derivative
from structops.gp._model import Points, flat
from structops.gp._trend import combined, information, inner, total
from structops.gp._weights import root_by_weights
from structops.linalg import LU, eigh, factorize
from structops.linalg._protocol import Solver, checked
from structops.operators import psd
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._recognition.low_rank import as_thin
from structops.ragged._ragged import Ragged

NO_MODE = (
    "The posterior has no mode, or no curvature there along the trend. That is so if the trend "
    "separates the classes, or if a level of it has only zero counts. Drop that feature, or move "
    "it into the kernel, where its coefficient has a proper prior."
)


class State(NamedTuple):
    f: Float[Array, "*batch n k"]
    a: Float[Array, "*batch n k"]
    u: Any


class System(NamedTuple):
    """The posterior's precision for some curvatures `w`, factorised.

    Attributes:
        step: From `r`, and from the prior's `unmet` if there is any, to the change in the state. It
            is linear, and JAX can transpose it.
        logdet: The log-determinant of that precision, less the prior's.
    """

    step: Callable[[Array, Any], State]
    logdet: Callable[[], Float[Array, "*batch"]]


class Prior(eqx.Module):
    rows: Ragged | None
    scale: Float[Array, "*batch 1 1"]  # A typical variance, as a constant.
    is_proper: ClassVar[bool] = True

    @property
    def takes_negative(self) -> bool:
        """Whether the final `system` serves negative curvatures."""
        return True

    @abc.abstractmethod
    def zero(self, f: Column) -> Any:
        """The `u` that goes with an `f` of zeros."""

    @abc.abstractmethod
    def unmet(self, state: State) -> Any:
        """The residuals of its equations."""

    def drift(self, state: State) -> Any:
        """What rough steps can leave of `unmet`."""
        return None

    def resolved(self, found: Any, w: Column) -> Any:
        """`found`, unless the prior is held too coarsely for these curvatures."""
        return found

    def shifted(self, mean: Float[Array, "*batch n k"]) -> Any:
        """What this much more mean adds to `unmet`."""
        raise NotImplementedError

    @abc.abstractmethod
    def system(self, w: Column, is_final: bool) -> System:
        """One that `is_final` is exact. Any other serves the search, whose `w` is positive."""

    def is_saddle(self, w: Column) -> Bool[Array, "*batch"]:
        """Whether the posterior's precision is indefinite, if `system` would not notice."""
        return jnp.zeros(w.shape[:-2], bool)

    def variance(self, w: Column) -> Column:
        """That of `f`, which is the slope of the log-determinant in `w`."""
        return positive_part(derivative(lambda w: self.system(w, True).logdet())(w))


def times(op: Any, x: Array, rows: Ragged | None = None) -> Array:
    """`op @ x`, in a form that JAX can transpose even if the product makes checks."""
    product = lambda x: flat(op @ Points(None, rows).wrap(x)).astype(x.dtype)
    return jax.jvp(product, (jnp.zeros_like(x),), (x,))[1]


def prepared(op: Any, solver: Solver | None, rows: Ragged | None = None) -> tuple[Any, Any]:
    """The factorisation of a symmetric `op`, and its solve as a function that JAX can transpose."""
    f: Any = factorize(op, solver=solver, throw=False)
    wrap, fixed = Points(None, rows).wrap, constant(f)
    product = lambda x: flat(op @ wrap(x)).astype(x.dtype)
    solve = lambda _, b: flat(fixed.solve(wrap(b), throw=True)).astype(b.dtype)
    return f, lambda b: jax.lax.custom_linear_solve(product, b, solve, symmetric=True)


class Covariance(Prior):
    """`f = K a`. A step is a regression whose noise is `1 / w`, so `K` may be singular."""

    op: Any
    solver: Solver | None
    is_dense: bool = eqx.field(static=True)  # Whether LU serves it about as quickly as its route.

    @property
    def takes_negative(self) -> bool:
        return self.rows is None and isinstance(self.solver_for(True), LU)

    def solver_for(self, is_final: bool) -> Solver | None:
        return LU() if is_final and self.is_dense and self.solver is None else self.solver

    def zero(self, f: Column) -> None:
        return None

    def unmet(self, state: State) -> Array:
        return state.f - flat(self.op @ Points(None, self.rows).wrap(state.a))

    def shifted(self, mean: Array) -> Array:
        return -mean

    def _noisy(self, noise: Column) -> Operator:
        return self.op.add_diagonal(Points(None, self.rows).wrap(noise[..., 0]))

    def system(self, w: Column, is_final: bool) -> System:
        f, solve = prepared(self._noisy(1 / w), self.solver_for(is_final), self.rows)
        weak = jnp.abs(w) * self.scale < float(jnp.finfo(w.dtype).eps) ** (1 / 3)
        weak &= True if self.rows is None else self.rows.slot_mask[:, None]

        def step(r: Array, unmet: Array | None) -> State:
            a = solve(r / w if unmet is None else r / w + unmet)
            quick = (r - a) / w  # It spares a product, but cancels where the curvature vanishes.
            product = lambda: times(self.op, a, self.rows) - (0 if unmet is None else unmet)
            careful = lambda: jnp.where(weak, product(), quick)
            return State(jax.lax.cond(any_over_vmap(weak), careful, lambda: quick), a, None)

        scales = lambda: total(self.rows, jnp.log(jnp.abs(w)))[..., 0]
        return System(step, lambda: f.logdet(throw=True) + scales())

    def is_saddle(self, w: Column) -> Bool[Array, "*batch"]:
        """At a maximum, `K + 1 / w` has a negative eigenvalue for each negative entry of `w`."""
        if not self.takes_negative:
            return super().is_saddle(w)

        def counts_differ() -> Array:
            roots, eye = jnp.sqrt(jnp.abs(w)), jnp.eye(w.shape[-2], dtype=w.dtype)
            entries = broadcast_map(lambda op: op._dense(), self.op)
            values: Any = eigh(psd(roots * entries * roots.mT + eye * jnp.sign(w)), throw=False)[0]
            return jnp.sum(values < 0, axis=-1) != jnp.sum(w < 0, axis=(-2, -1))

        return jax.lax.cond(any_over_vmap(w < 0), counts_differ, lambda: Prior.is_saddle(self, w))

    def variance(self, w: Column) -> Column:
        """From each point's leverage, which is `w` times it, unless that is lost in rounding."""
        solver = self.solver_for(True)
        may_be_thin = self.rows is None and not self.takes_negative
        if may_be_thin and (own := broadcast_map(_by_weights, self.op, w, core_ndim=2)) is not None:
            return own
        f: Any = lambda noise: factorize(self._noisy(noise), solver=solver, throw=False)
        leverage = 1 - derivative(lambda noise: f(noise).logdet(throw=True))(1 / w) / w
        rough = jnp.abs(leverage) < 3 * float(jnp.finfo(w.dtype).eps) ** 0.5
        rough &= True if self.rows is None else self.rows.slot_mask[:, None]

        def careful() -> Array:
            if self.rows is not None:
                found = flat(self.op.diagonal()) - flat(f(1 / w).inv_quad(self.op, throw=True))
            else:
                found = broadcast_map(_by_columns, f(1 / w)._factor, self.op)
            return jnp.where(rough, found[..., None], leverage / w)

        return positive_part(jax.lax.cond(any_over_vmap(rough), careful, lambda: leverage / w))


def _by_weights(op: Operator, w: Float[Array, "n 1"]) -> Float[Array, "n 1"] | None:
    thin = as_thin(op)
    if thin is None or 2 * thin.rank > len(op):
        return None
    return jnp.sum(root_by_weights(thin, 1 / w[:, 0]) ** 2, axis=1, keepdims=True)


def _by_columns(factor: Any, op: Operator) -> Float[Array, " n"]:
    prior = op._diagonal().astype(factor.dtype)
    if factor.has_forms(op):
        return prior - checked(*factor.column_forms(op))
    return prior - checked(
        *factor.forms_by_chunks(lambda i: op._columns(i).astype(prior.dtype), len(op))
    )


class Trended(Prior):
    """`base`, plus `columns @ coefficients` with a flat prior. Its `u` is the base's, and those."""

    base: Prior
    columns: Float[Array, "*batch n p"]
    offset: Float[Array, "*batch"]  # What the features' log-determinant has beyond the columns'.
    is_proper: ClassVar[bool] = False

    @property
    def takes_negative(self) -> bool:
        return self.base.takes_negative

    def is_saddle(self, w: Column) -> Bool[Array, "*batch"]:
        return self.base.is_saddle(w)

    def drift(self, state: State) -> Any:
        return None, inner(self.rows, self.columns, state.a)

    def resolved(self, found: Any, w: Column) -> Any:
        return self.base.resolved(found, w)

    def zero(self, f: Column) -> Any:
        return self.base.zero(f), inner(self.rows, self.columns, f)

    def unmet(self, state: State) -> Any:
        u, coefficients = state.u
        shift = self.base.shifted(combined(self.rows, self.columns, coefficients))
        own = jax.tree.map(jnp.add, self.base.unmet(state._replace(u=u)), shift)
        return own, inner(self.rows, self.columns, state.a)

    def _parts(self, w: Column, is_final: bool) -> tuple[System, State, Array, Array]:
        """The base's system, its answer to each column, and the coefficients' root and logdet."""
        base, columns = self.base.system(w, is_final), self.columns + jnp.zeros_like(w)
        pushed = base.step(jnp.zeros_like(columns), self.base.shifted(columns))
        root, logdet, failed = information(self.rows, -inner(self.rows, columns, pushed.a))
        return base, pushed, *guarded((root, logdet), failed, NO_MODE)

    def system(self, w: Column, is_final: bool) -> System:
        (base, pushed, root, more), rows = self._parts(w, is_final), self.rows

        def step(r: Array, unmet: Any) -> State:
            first = base.step(r, unmet and unmet[0])
            pull = inner(rows, self.columns, first.a) + (0 if unmet is None else unmet[1])
            change = root @ (root.mT @ pull)
            found = jax.tree.map(lambda x, y: x + combined(rows, y, change), first, pushed)
            return found._replace(u=(found.u, change))

        more += self.offset - self.columns.shape[-1] * math.log(2 * math.pi)
        more = more if rows is None else jnp.where(rows.segment_mask, more, 0)
        return System(step, lambda: base.logdet() + more)

    def variance(self, w: Column) -> Column:
        _, pushed, root, _ = self._parts(w, True)
        own = jnp.sum(combined(self.rows, pushed.f, root) ** 2, axis=-1, keepdims=True)
        return self.base.variance(w) + own
