"""Preconditioned conjugate gradients on many columns at once.

The method is that of Hestenes and Stiefel (1952), "Methods of conjugate gradients for solving
linear systems". The columns share one matrix product a step, and their coefficients also give the
log-determinant, as in Gardner and others (2018), "GPyTorch: blackbox matrix-matrix Gaussian process
inference with GPU acceleration". It differs from the textbook's CG in these ways:

- Each column has its own step sizes and its own stopping test. A finished column is masked, and
  keeps its value while the others go on. Columns are scaled first, so that no square overflows.
- The textbook trusts the residual that the recurrence updates, but rounding makes that drift from
  `b - A x`. So once every column looks finished, one more product computes the true residual, and
  the columns that fall short restart from it. This repeats until they pass, or until they stall,
  which means that a restart no longer halves the residual. These checks run in the same loop as
  the ordinary steps, and so does the start, so the operator's product and the preconditioner are
  compiled only once. From the first check on, the products are asked to be exact, so a residual
  never shares the errors of a quicker product.
- Before the first check, a column must also have `rᵀ P⁻¹ r <= aim² bᵀx`, for the preconditioner
  `P`. The left side estimates `rᵀ A⁻¹ r`, the error of `bᵀx`, which a likelihood needs and which a
  small residual alone does not make small.
- The coefficients go into the quadrature of `lanczos.py` as they are computed. That stops at the
  first check, because a restart begins another Krylov space. The true residual `r` at that check
  holds all that stopping and rounding did to the quadrature. For an error `E` in the products, the
  log-determinant moves by `tr(A⁻¹ E) - tr(A⁻¹ E A⁻¹ E) / 2`, and a probe's `xᵀ r` and `rᵀ P⁻¹ r`
  estimate these two traces.
- A direction whose curvature `pᵀ A p` is not positive, or not finite, ends the solve as a failure.
  In a truncated run it ends only its own column, at the iterate before it. If that is the start,
  the column takes one step downhill, as in the line-search Newton-CG method of Nocedal and Wright
  (2006), "Numerical optimization". The step's length comes from the size of the curvature.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from structops._core.errors import any_over_vmap
from structops.linalg._numerics.krylov.iterated import Iterated, start_from
from structops.linalg._numerics.krylov.lanczos import Quadrature
from structops.linalg._numerics.norms import Map, column_scale, non_finite

_Drift = tuple[Float[Array, " k"], ...]

# A column looks finished when its updated residual is below this fraction of the tolerance. The
# gap leaves room for drift, so that the check of the true residual usually passes.
_MARGIN = 0.9
# A column that needed a restart has drifted already, so it gets more room.
_RESTART_MARGIN = 0.5
# To finish within the first steps, a column must be far below the tolerance. Such quick convergence
# means a nearly exact preconditioner. The log-determinant's standard error is then tiny, and the
# bias of a quadrature that stopped so soon would exceed it.
_EARLY_STEPS = 2
_EARLY_MARGIN = 0.01
# After a restart, check again once the updated residual has fallen by this factor. If rounding
# keeps the true residual from following it, further steps would be wasted.
_RECHECK_GAIN = 30
# A column has stalled if its true residual fell by less than this factor between two checks.
_LEAST_GAIN = 2
# A run is slow if, at its pace so far, it needs this many times the cost of a better method.
_SLOW = 4


class _State(NamedTuple):
    x: Float[Array, "n k"]
    r: Float[Array, "n k"]
    p: Float[Array, "n k"]
    first: Float[Array, "n k"]  # P⁻¹ b
    rz: Float[Array, " k"]
    active: Bool[Array, " k"]  # The columns that are still iterating.
    residual: Float[Array, " k"]  # The true relative residual, at the last check.
    stalled: Bool[Array, " k"]
    quadrature: Quadrature
    drift: _Drift
    steps: Int[Array, ""]
    started: Bool[Array, ""]
    restarted: Bool[Array, ""]  # Whether the true residual has been checked yet.
    done: Bool[Array, ""]
    non_finite: Bool[Array, ""]
    not_positive: Bool[Array, ""]
    indefinite: Bool[Array, ""]  # Whether the preconditioner is.
    pace: "_Pace | None"


class _Pace(NamedTuple):
    """The logarithms of each column's first and least relative residual."""

    first: Float[Array, " k"]
    least: Float[Array, " k"]

    def is_slow(self, steps: Int[Array, ""], aim: float, cost: int) -> Bool[Array, " k"]:
        left, gained = self.least - math.log(aim), self.first - self.least
        return (2 * steps >= cost) & (steps * left > _SLOW * cost * gained)


class Byproducts(NamedTuple):
    """What a log-determinant needs besides the solution."""

    preconditioned_b: Float[Array, "n k"]
    mean_log: Float[Array, " k"]  # `zᵀ log(P^-½ A P^-½) z / |z|²`, for `z = P^-½ b`.
    drift: _Drift  # `xᵀ r`, `rᵀ P⁻¹ r` and `bᵀ x`, where the quadrature ended.


def conjugate_gradients(
    matmul: Callable[[Float[Array, "n k"], Bool[Array, ""]], Float[Array, "n k"]],
    precondition: Map,
    b: Float[Array, "n k"],
    aim: float,
    max_steps: int,
    *,
    guess: Float[Array, "n k"] | None = None,
    for_forms: bool = True,
    truncate: bool = False,
    patience: int | None = None,
) -> tuple[Iterated, Byproducts]:
    """Solve `A x = b`, where `matmul(v, exact)` applies `A` and `precondition` applies `P⁻¹`.

    Unless it is `for_forms`, which needs `P` on the scale of `A`, only the residual decides when to
    stop. `patience` is the cost of a better method, in steps: a run that proves slow then gives up.
    The byproducts hold only for a run from zero.
    """
    scale = column_scale(b)
    b, guess = b / scale, None if guess is None else guess / scale
    x, known = start_from(lambda v: matmul(v, jnp.asarray(True)), b, guess)
    dot = lambda u, v: jnp.sum(u * v, axis=0)
    size = jnp.sqrt(dot(b, b))
    relative = lambda r: jnp.sqrt(dot(r, r)) / jnp.where(size > 0, size, 1)

    def step(s: _State) -> _State:
        """One step of CG or, when no column is left to move, a check of the true residuals."""
        spent = s.steps >= max_steps
        if s.pace is not None and patience is not None:
            spent |= jnp.any(s.active & s.pace.is_slow(s.steps, aim, patience))
        checking = ~s.active.any() | spent
        moving = s.active & ~checking
        # Under `vmap`, one flag for all members keeps a shared matrix from being computed for each.
        v, exact = jnp.where(checking, s.x, s.p), any_over_vmap(checking | s.restarted)
        # The start is like a check, whose product is known.
        at_start = lambda: v if guess is None else known
        product = jax.lax.cond(any_over_vmap(s.started), lambda: matmul(v, exact), at_start)
        checked = checking & s.started
        curvature = dot(s.p, product)
        alpha, bent = jnp.where(moving, s.rz / curvature, 0), moving & (curvature <= 0)
        if truncate:
            alpha = jnp.where(bent, jnp.where((s.steps == 0) & (curvature < 0), -alpha, 0), alpha)
        x = s.x + alpha * s.p
        r = jnp.where(checking, b - product, s.r - alpha * product)
        z = precondition(r)
        rz, bx, norm = dot(r, z), dot(b, x), relative(r)
        beta, drift = jnp.where(moving, rz / s.rz, 0), (dot(x, r), rz, bx)

        margin = jnp.where(s.steps < _EARLY_STEPS, _EARLY_MARGIN, _MARGIN) if for_forms else _MARGIN
        unfinished = norm > jnp.where(s.restarted, _RESTART_MARGIN, margin) * aim
        if for_forms:  # `rz` estimates the error of `b @ x`, which must be small too.
            unfinished |= ~s.restarted & (rz > aim**2 * bx)
        unfinished &= (rz > 0) & ~(s.restarted & (norm < s.residual / _RECHECK_GAIN))
        short = norm > aim
        stalled = s.stalled | (checking & ~s.active & short & (norm > s.residual / _LEAST_GAIN))
        if truncate:
            stalled, unfinished = stalled | bent, unfinished & ~bent
        active = jnp.where(checking, short & ~stalled & (rz > 0), moving & unfinished)
        broken, not_positive = non_finite(curvature), s.not_positive | bent.any()
        failed = broken if truncate else broken | not_positive
        pace = s.pace and s.pace._replace(least=jnp.minimum(s.pace.least, jnp.log(norm)))
        return _State(
            x=x,
            r=r,
            p=jnp.where(active, z + beta * s.p, 0),
            first=jnp.where(s.started, s.first, z),
            rz=rz,
            active=active,
            residual=jnp.where(checked, norm, s.residual),
            stalled=stalled,
            quadrature=s.quadrature.step(alpha, beta, moving & ~s.restarted),
            drift=tuple(jnp.where(s.restarted, *pair) for pair in zip(s.drift, drift, strict=True)),
            steps=s.steps + ~checking,
            started=jnp.ones((), bool),
            restarted=s.restarted | checked,
            done=failed | (checked & (~active.any() | spent)),
            non_finite=broken,
            not_positive=not_positive,
            indefinite=s.indefinite | jnp.any(short & jnp.isfinite(norm) & ~(rz > 0)),
            pace=pace,
        )

    no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
    start = _State(
        x=x,
        r=b,
        p=jnp.zeros_like(b),
        first=jnp.zeros_like(b),
        rz=jnp.zeros_like(size),
        active=jnp.zeros_like(size, bool),
        residual=jnp.full_like(size, jnp.inf),
        stalled=jnp.zeros_like(size, bool),
        quadrature=Quadrature.start(size),
        drift=(jnp.zeros_like(size),) * 3,
        steps=zero,
        started=no,
        restarted=no,
        done=no,
        non_finite=no,
        not_positive=no,
        indefinite=no,
        pace=None if patience is None else _Pace(*[jnp.log(relative(b - known))] * 2),
    )
    end = jax.lax.while_loop(lambda s: ~s.done, step, start)
    found = end.residual, end.stalled, end.steps, end.non_finite, end.not_positive, end.indefinite
    drift = tuple(part * scale**2 for part in end.drift)
    return Iterated(end.x * scale, *found), Byproducts(
        end.first * scale, end.quadrature.value, drift
    )
