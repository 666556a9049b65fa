"""`A @ M @ A.T` for a square sparse or banded `A`: a random walk, an autoregression or an SPDE.

Forming the product squares the condition number of `A`. So it is formed only where `A` has no quick
method of its own or variances may be wanted, and gives way to its factors if rounding spoils it.
"""

from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops._core.derivatives import constant
from structops._core.tiles import Bound
from structops.linalg._numerics import band
from structops.linalg._numerics.norms import probe, relative_norm
from structops.linalg._protocol.factor import Factor, Found, Method, Quadratic
from structops.linalg._protocol.plan import Plan, Rule
from structops.linalg._protocol.report import Status
from structops.linalg._protocol.view import View
from structops.linalg._safeguards.check import Rounding, accepts
from structops.linalg._safeguards.fallback import Fallback
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._structures import banded
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.products import ProductFactor, TransposedFactor, in_turn
from structops.linalg._structures.sparse import rule as sparse
from structops.operators import _simplify
from structops.operators._base import Operator, at_least, symmetry
from structops.operators._composites.gram import Gram
from structops.operators._composites.product import Product, chained
from structops.operators._composites.scaled import is_diagonal, unscale
from structops.operators._recognition.sparse import has_sparse_part, is_band, reach


class InTurnFactor(ProductFactor):
    """That of a symmetric product, which can serve as a fallback."""

    def run(self, b: Float[Array, "n k"], transposed: bool) -> Found:
        return self.solve(b)


class HalvesFactor(InTurnFactor):
    """Its `factors` are those of `A`, of `M` if there is one, and of `Aᵀ`."""

    def logdet(self) -> Found:
        """The halves count as one, since the errors of their estimates would be the same."""
        (value, report), rest = self.factors[0].logdet(), [m.logdet() for m in self.factors[1:-1]]
        return 2 * value + sum(v for v, _ in rest), in_turn(
            [report.times(2), *(r for _, r in rest)]
        )

    @property
    def _has_weights(self) -> bool:
        """Whether `M` is a diagonal that is checked to be positive, or is the identity."""
        return all(isinstance(m, DiagonalFactor) and m.positive for m in self.factors[1:-1])

    def _roots(self) -> Float[Array, "#n 1"] | float:
        middle: Any = self.factors[1:-1]
        return jnp.sqrt(middle[0].divisor).reshape(-1, 1) if middle else 1.0

    def inverse_root(self, z: Float[Array, "n k"]) -> Found | None:
        if not self._has_weights:
            return None
        x, report = self.factors[-1].solve(z / self._roots())
        return x, report.after(self.status())

    @property
    def has_diagonal(self) -> bool:
        """With more than two diagonals, the recursion would cancel."""
        first = self.factors[0]
        is_triangle = isinstance(first, banded.BandTriangleFactor)
        return self._has_weights and is_triangle and max(reach(first.op)) <= 1  # type: ignore[attr-defined]

    def inverse_diagonal(self) -> Found:
        """A lower `A √M` is the Cholesky factor. An upper one is, in the opposite order."""
        if not self.has_diagonal:
            return super().inverse_diagonal()
        first: Any = self.factors[0]
        columns, step = first.columns, -1 if reach(first.op)[1] else 1
        if step < 0:
            columns = jax.vmap(jnp.roll, (1, 0), 1)(columns, np.arange(columns.shape[1]))
        found = band.inverse_diagonal((columns * self._roots())[::step])[::step]
        return found, self.preparation(found.dtype)


class FormedFactor(Guarded):
    """Cholesky's method on the product. Refining against `A` wins back the digits of a solve."""

    inner: Guarded
    is_strict: bool = eqx.field(static=True)  # Whether the fallback is exact, and so is better.
    settles: ClassVar[bool] = True

    def method(self) -> Method:
        return Method("product, formed and refined", 0)

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        return self.inner._raw(b, transposed)

    def _rounding(self) -> Rounding:
        return Rounding(self.inner.status())

    def _cancelled(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return jnp.zeros_like(b)

    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        return self._symmetric_quadratic(y, logdet)

    def _unless_in_doubt(self, found: Found) -> Found:
        """What can't be refined fails if a step of refinement shows that rounding matters."""
        if not self.is_strict:
            return found
        fixed, z = constant(self), probe(self.size, found[0].dtype)[:, None]
        x = fixed._raw(z, False)
        change = relative_norm(fixed._raw(z - fixed._product(x, False), False), x)
        return found[0], found[1].unless(~accepts(residual=change), Status.UNSTABLE)

    @backed
    def logdet(self) -> Found:
        return self._unless_in_doubt(self.inner.logdet())

    def inverse_root(self, z: Float[Array, "n k"]) -> Found | None:
        op, found = self.op, cast(Found, self.inner.inverse_root(z))
        if not (isinstance(op, Gram) and (op.middle is None or is_diagonal(op.middle))):
            return found
        return self._or_else(*self._unless_in_doubt(found), lambda f, z: f.inverse_root(z), z)

    @property
    def has_diagonal(self) -> bool:
        return True

    @backed
    def inverse_diagonal(self) -> Found:
        return self._unless_in_doubt(self.inner.inverse_diagonal())


def _each(op: Operator, plan: Plan) -> InTurnFactor:
    """The factor in the middle takes any scale, and then is definite if the whole is."""
    (scale, core), n, plan = unscale(op), len(op), plan.replace(chained=True)
    parts = list(core.factors)  # type: ignore[attr-defined]
    half, is_odd = divmod(len(parts), 2)
    if core is not op:
        parts[half] = _simplify.scale(parts[half], scale)
    if is_odd and parts[half].is_symmetric:
        parts[half] = at_least(parts[half], symmetry(op))
    if not isinstance(op, Gram):
        z = probe(n, plan.dtype)[:, None]
        sign = DiagonalFactor(n, jnp.sign(jnp.sum(z * constant(op)._matmul(z))), True)
        return InTurnFactor(n, (sign, *(plan.part(i).factor(f) for i, f in enumerate(parts))))
    first, middle = plan.factor(chained(parts[:half])), parts[half : half + is_odd]
    return HalvesFactor(n, (first, *map(plan.part(1).factor, middle), TransposedFactor(n, first)))


def _anew(planner: type[Plan], dtype: np.dtype, logdet: bool, op: Operator, key: None) -> Factor:
    return _each(op, planner.of(dtype, False, logdet=logdet))


def _factor(view: View, plan: Plan) -> Factor | None:
    op, parts = view.op, view.core.factors
    if plan.solver is not None or plan.sparse is not None:
        return None
    is_small, is_gram = len(op) <= sparse.SPARSE_ROWS, isinstance(op, Gram)
    if not is_gram and (is_small or is_band(op) or not op.is_psd):
        return None
    half = chained(parts[: len(parts) // 2])
    is_triangle = is_gram and is_band(half) and 0 in reach(half)
    is_quick = is_triangle or all(part.is_psd or is_diagonal(part) for part in parts)
    for_variances = plan.kept and not (is_triangle and max(reach(half)) <= 1)
    if is_small or (is_quick and not for_variances):
        return _each(op, plan)
    inner = plan.ask("factor", view, (sparse.EARLY_RULE, banded.RULE, sparse.RULE))
    if not isinstance(inner, Guarded):
        return inner
    is_exact = is_quick or not plan.replace(batch=()).excess(op)
    make = Bound(_anew, type(plan), plan.dtype, is_exact)
    found = FormedFactor(len(op), op, inner.with_fallback(None), is_exact)
    return found.with_fallback(Fallback("factor by factor", make, None, True, not is_exact))


def _applies(view: View) -> bool:
    if not (view.is_a(Product) and view.diagonal is None):
        return False
    return all(f.shape == view.op.shape for f in view.core.factors) and has_sparse_part(view.op)


RULE = Rule(_applies, _factor)
