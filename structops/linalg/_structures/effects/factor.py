"""A diagonal plus terms `U G Vᵀ` with sparse `U` and `V`: the covariance of random effects.

Woodbury's identity is applied twice. First come columns of which each row uses only one, as the
levels of one grouping do. Their capacitance matrix is diagonal, with the `pivots`:

    B = D + U₁ G₁ V₁ᵀ        pivots = 1 + G₁ V₁ᵀ D⁻¹ U₁

Only the other columns have a dense one:

    A = B + U₂ G₂ V₂ᵀ        C = I + G₂ V₂ᵀ B⁻¹ U₂        det A = det D · prod(pivots) · det C

Nothing divides by `G`, so a variance may be zero. See Hager (1989), "Updating the inverse of a
matrix", and for the model Bates, "Computational methods for mixed models".
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.derivatives import constant
from structops.linalg._numerics import lapack
from structops.linalg._numerics.dense import outweighs
from structops.linalg._numerics.norms import Tolerance, non_finite, probe
from structops.linalg._protocol.factor import Method, Quadratic
from structops.linalg._protocol.report import Report, Status, first_failure
from structops.linalg._safeguards.check import Rounding, accepts, fraction
from structops.linalg._safeguards.fallback import if_needed
from structops.linalg._safeguards.guarded import Guarded, backed
from structops.linalg._structures.dense.factor import LUFactor
from structops.linalg._structures.diagonal import DiagonalFactor
from structops.linalg._structures.effects import designs
from structops.linalg._structures.effects.designs import Effect
from structops.operators._base import Operator
from structops.operators._matrices.sparse import Sparse, summed_at


class _Stage(NamedTuple):
    """`u @ g @ v.T`, where `g` may be given as its diagonal."""

    u: Sparse
    v: Sparse
    g: Float[Array, "q *q"]

    def middle(self, x: Float[Array, "q k"], transposed: bool = False) -> Float[Array, "q k"]:
        if self.g.ndim == 1:
            return self.g[:, None] * x
        return (self.g.T if transposed else self.g) @ x

    def sides(self, transposed: bool) -> tuple[Sparse, Sparse]:
        return (self.v, self.u) if transposed else (self.u, self.v)


def _stages(effects: Sequence[Effect], lead: int | None) -> tuple[Any, Any, int]:
    """The disjoint columns of effect `lead`; the others; and the most of those in a row."""
    first, rest, width = None, [], 0
    for i, effect in enumerate(effects):
        stage, run = _Stage(effect.u.z, effect.v.z, effect.g()), effect.u.pattern.disjoint
        if i == lead:
            (u, other_u), (v, other_v) = (designs.split_columns(z, run) for z in stage[:2])
            before, own, after = jnp.split(stage.g, [run.start, run.stop])
            first, stage = _Stage(u, v, own), _Stage(other_u, other_v, jnp.append(before, after))
        if len(stage.g):
            rest.append(stage)
            width += effect.u.pattern.width
    if not rest:
        return first, None, 0
    us, vs, gs = zip(*rest, strict=True)
    if all(g.ndim == 1 for g in gs):
        g = jnp.concatenate(gs)
    else:
        g = jax.scipy.linalg.block_diag(*(jnp.diag(g) if g.ndim == 1 else g for g in gs))
    return first, _Stage(designs.joined(us, 1), designs.joined(vs, 1), g), width


class Effects(Guarded):
    """The identities cancel where `D` is small, so a solve is refined until it settles."""

    noise: DiagonalFactor
    value: Float[Array, ""]
    outcome: Int[Array, ""]
    settles: ClassVar[bool] = True

    def _rounding(self) -> Rounding:
        return Rounding(self.outcome)

    @backed
    def logdet(self) -> tuple[Float[Array, ""], Report]:
        return self.value, Report.exact(self.outcome, self.value.dtype)

    def _cancelled(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return b / self.noise.divisor[..., None]

    @backed
    def quadratic(self, y: Float[Array, "n k"], logdet: bool) -> Quadratic:
        """A small error in `x` can be a large one in `yᵀ x`, so the residual corrects the form.

        With `Aᵀ z ≈ y`, the error of `yᵀ x + zᵀ (y - A x)` is a product of two residuals.
        """
        x, report = self.solve(y)
        fixed, b, found = constant((self, y, x))
        z, unmet = found, b - fixed.op._matmul(found)
        unmet_dual = unmet
        if not self.op.is_symmetric:
            z = fixed.run_unjudged(b, True)
            unmet_dual = b - fixed.op._rmatmul(z)
        inv_quad = jnp.sum(y * x, axis=0) + jnp.sum(z * unmet, axis=0)
        error = jnp.abs(jnp.sum(unmet_dual * fixed._raw(unmet, False), axis=0))
        rounding = jnp.finfo(b.dtype).eps * jnp.sum(jnp.abs(b * found), axis=0)
        good = accepts(change=fraction(jnp.maximum(error - rounding, 0), inv_quad))
        return self._with_logdet(inv_quad, x, report.unless(~good, Status.UNSTABLE), logdet)


class EffectsFactor(Effects):
    first: _Stage | None  # Its `g` is `G₁ / pivots`.
    second: _Stage | None
    capacitance: LUFactor | None

    def __init__(
        self, op: Operator, effects: Sequence[Effect], d: Array, lead: int | None, presumed: bool
    ) -> None:
        """`lead` is the effect whose disjoint columns go first. A `presumed` PSD is checked."""
        self.size, self.op, self.noise = len(op), op, DiagonalFactor(len(op), d, False)
        first, self.second, width = _stages(effects, lead)
        # A constant diagonal stays out of the sums, which then count rows exactly.
        inverse, eps = 1 / self.noise.divisor, float(jnp.finfo(d.dtype).eps)
        weights, unit = (inverse, 1.0) if d.ndim else (None, inverse)
        value = self.noise.logdet()[0]
        valid = [jnp.asarray(z.complete) for effect in effects for z in (effect.u, effect.v)]
        negative, error, singular = jnp.any(d < 0), jnp.zeros((), d.dtype), jnp.asarray(False)
        stages = [stage for stage in (first, self.second) if stage is not None]
        not_finite = non_finite(d, *(x for s in stages for x in (s.u.values, s.v.values, s.g)))

        if first is not None:
            u, v, disjoint = designs.one_a_row(first.u, first.v)
            valid.append(disjoint)
            squares = designs.weighted(u, weights).values * v.values
            gains = first.g * unit * summed_at(first.g.shape, squares, u.columns)
            pivots = DiagonalFactor(len(gains), 1 + gains, False)
            first, value = _Stage(u, v, first.g / pivots.divisor), value + pivots.logdet()[0]
            negative |= jnp.any(pivots.d < 0)
            singular |= jnp.any(jnp.abs(pivots.d) <= 4 * eps * jnp.abs(gains))
            error += eps * jnp.linalg.norm(constant(gains / pivots.divisor))
        self.first, self.capacitance = first, None

        if (second := self.second) is not None:
            u = designs.weighted(second.u, weights)
            inner = unit * designs.gram(second.v, u, width)
            scale = jnp.sqrt(jnp.abs(jnp.diagonal(constant(inner))))[:, None]
            if first is not None:
                cross = lambda a, b: designs.paired(
                    a.values[:, None], a.columns[:, None], len(first.g), b
                )
                left = cross(first.u, designs.weighted(second.v, weights))
                inner -= (left.T * (unit * (unit * first.g))) @ cross(first.v, u)
            self.capacitance = LUFactor(jnp.eye(len(inner), dtype=d.dtype) + second.middle(inner))
            value += self.capacitance.logdet()[0]
            singular |= self.capacitance.outcome != 0
            # The effect on the log-determinant of rounding each entry of `inner`.
            noise = constant(second).middle(scale * probe(len(inner), d.dtype)[:, None])
            error += eps * jnp.linalg.norm(
                scale * constant(self.capacitance).run_unjudged(noise, False)
            )
            if presumed:
                negative |= _is_indefinite(*constant((inner, second.g, scale[:, 0] ** 2)))

        allowed = Tolerance.of(None, d.dtype).limit + eps * self.size
        self.outcome = first_failure(
            (not_finite, Status.NON_FINITE),
            (~functools.reduce(jnp.logical_and, valid), Status.WRONG_PATTERN),
            (negative & presumed, Status.NOT_POSITIVE),
            (jnp.any(d == 0), Status.UNSTABLE),
            (singular, Status.SINGULAR),
            (~(error <= allowed), Status.UNSTABLE),
        )
        self.value = jnp.where(self.outcome == 0, value, 0)

    def method(self) -> Method:
        stages = self.first, self.second
        first, second = (0 if s is None else s.u.matrix_shape[1] for s in stages)
        entries = sum(s.u.values.shape[-1] for s in stages if s is not None)
        name = f"sparse Woodbury, rank {first + second:,}"
        name += f", of which {first:,} by a diagonal" if first else ""
        memory = 2 * first * second * self.value.dtype.itemsize
        return Method(name, 2 * first * second**2 + 30 * entries, memory)

    def _base_solve(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        """`B⁻¹ b`."""
        d = self.noise.divisor[..., None]
        if self.first is None:
            return b / d
        u, v = self.first.sides(transposed)
        return (b - u._matmul(self.first.middle(v._rmatmul(b / d)))) / d

    def _raw(self, b: Float[Array, "n k"], transposed: bool) -> Float[Array, "n k"]:
        x = self._base_solve(b, transposed)
        if self.second is None or self.capacitance is None:
            return x
        u, v = self.second.sides(transposed)
        if transposed:
            w = self.second.middle(self.capacitance.run_unjudged(v._rmatmul(x), True), True)
        else:
            w = self.capacitance.run_unjudged(self.second.middle(v._rmatmul(x)), False)
        return x - self._base_solve(u._matmul(w), transposed)


def _is_indefinite(inner: Array, g: Array, lengths: Float[Array, " q"]) -> Bool[Array, ""]:
    """Whether `G` outweighs `B`, which only one that is not definite can."""
    doubtful = jnp.any(g < 0) if g.ndim == 1 else non_finite(lapack.cholesky(g))
    return if_needed(doubtful, jnp.asarray(False), outweighs, inner, g, 4 * lengths)
