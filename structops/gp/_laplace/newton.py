"""The mode by a safeguarded Newton's method, its implicit derivatives, and the marginal likelihood.

See section 3.4 of Rasmussen and Williams (2006), and for the derivatives their section 5.5.1. Each
member of a batch has step lengths of its own, and the segments of a ragged one share theirs.
"""

import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from structops._core.arrays import full_precision
from structops._core.derivatives import constant
from structops._core.errors import any_over_vmap, raise_if
from structops.gp._laplace.likelihood import Column, Likelihood, Local, derivative
from structops.gp._laplace.priors import NO_MODE, Prior, State
from structops.gp._trend import total
from structops.linalg._protocol import compiled, nan_if_failed

_MOST_STEPS, _MOST_TRIALS = 200, 100
Each = Float[Array, "*batch 1 1"]


class Outcome(enum.IntEnum):
    FOUND = 0
    RUNNING = 1
    SADDLE = 2
    NEGATIVE = 3
    STUCK = 4
    NO_MODE = 5
    COUPLED = 6
    NOT_FINITE = 7


_ADVICE = (
    "log_likelihood must be smooth, and finite around the mode. Use a link such as exp for a "
    "positive rate, a mean nearer the data, or float64."
)
_MESSAGES = {
    Outcome.RUNNING: f"Newton's method has not converged in {_MOST_STEPS} steps. {_ADVICE}",
    Outcome.STUCK: f"Newton's method has not converged: no step raises the density. {_ADVICE}",
    Outcome.NO_MODE: f"Newton's method has not converged. {NO_MODE}",
    Outcome.SADDLE: (
        "Newton's method has not converged to a mode, but to a point where the posterior's "
        "precision is indefinite. If the likelihood is symmetric about the mean, move the mean."
    ),
    Outcome.NEGATIVE: (
        "log_likelihood is not concave at the mode, and this covariance's route takes no negative "
        "curvature. Give the prior by its precision or with graph=, or pass solver=so.LU() for the "
        "dense route, which takes no ragged points."
    ),
    Outcome.COUPLED: (
        "log_likelihood couples points: its term i must depend on f[i] alone. Move sums of latent "
        "values into the prior, as design= or as the covariance a @ op @ a.T."
    ),
    Outcome.NOT_FINITE: (
        "log_likelihood or its derivatives are non-finite at the prior's mean, where the search "
        "starts. Check the targets and the parameters, and give a mean at which it is finite."
    ),
}


class Problem(NamedTuple):
    prior: Prior
    likelihood: Likelihood


class Limits(NamedTuple):
    """A curvature below `floor` counts as that, unless it is below `-slack`, past its rounding."""

    floor: Each
    slack: Each

    def applied(self, w: Column) -> Column:
        return jnp.where((w < self.floor) & (w >= -self.slack), self.floor, w)


class _Search(NamedTuple):
    steps: Int[Array, ""]
    outcome: Int[Array, "*batch 1 1"]
    error: Each
    state: State
    local: Local
    w: Column  # The curvatures of the next step, which are positive.


def aim_for(dtype: Any) -> float:
    """The slope of the posterior, in standard deviations, at which the search ends."""
    return max(1e-9, 200 * float(jnp.finfo(dtype).eps))


def _sum(a: Column) -> Each:
    return a.sum(axis=-2, keepdims=True)


def _largest(a: Column) -> Each:
    return a.max(axis=-2, keepdims=True, initial=0)


def _unit(prior: Prior, w: Column) -> Each:
    """A curvature that is small both for the prior and for the likelihood."""
    mean = _sum(jnp.abs(w)) / max(w.shape[-2], 1)
    return jnp.minimum(1 / prior.scale, jnp.where(mean > 0, mean, jnp.inf))


def _floor(unit: Each) -> Each:
    """A curvature that is as good as 0, and whose reciprocal can still be squared."""
    limits = jnp.finfo(unit.dtype)
    return jnp.maximum(float(limits.eps) ** 1.5 * unit, float(limits.tiny) ** 0.45)


def _first_curvatures(problem: Problem, f: Column, local: Local, floor: Each) -> Column:
    """Secants, where a curvature grows along its slope, as if it did so exponentially.

    So the first step aims at the log of each count, and not at the count itself.
    """
    (prior, likelihood), (_, slopes, w) = problem, local
    growth = slopes / w * derivative(likelihood.curvatures)(f) / w
    secants = jnp.fmin(w * growth / jnp.log1p(growth), 100 * jnp.abs(slopes) / prior.scale**0.5)
    return jnp.maximum(jnp.where((growth > 0) & (w > floor), jnp.maximum(secants, w), w), floor)


def _steadied(w: Column, local: Local, a: Column) -> Column:
    """Larger curvatures for the points that are far from balance, if the likelihood is not concave.

    Such a point has a slope and no curvature, so its leap would shorten the step of all the others.
    In the tail of Student's t, the slope's square is about the weight of reweighted least squares.
    """
    rounding = float(jnp.finfo(w.dtype).eps) ** 0.5 * _largest(jnp.abs(local.curvatures))
    is_concave = _largest(-local.curvatures) <= rounding
    return jnp.where(is_concave, w, jnp.maximum(w, (local.slopes - a) ** 2 / 4))


def _line_search(
    likelihood: Likelihood, now: _Search, step: State, is_near: Any
) -> tuple[Any, ...]:
    """A length for the step, the likelihood there, and whether none was found.

    The length halves until the slope has not turned far, and either that slope or the values show a
    gain. Values alone can't, since large counts leave them few digits. It doubles while much of the
    slope remains, as on the far side of an exponential.
    """
    first = _sum(step.f * (now.local.slopes - now.state.a))
    pull, stiffness = _sum(step.f * now.state.a), _sum(step.f * step.a)
    is_idle = now.outcome != Outcome.RUNNING

    def trial(carry: Any) -> Any:
        count, t, may_grow, _, _ = carry
        there = likelihood.near(now.state.f + t * step.f)
        gain = _sum(there.terms - now.local.terms) - t * pull - t**2 / 2 * stiffness
        slope = _sum(step.f * (there.slopes - now.state.a)) - t * stiffness
        rises = (slope >= -0.9 * first) & ((gain >= 0) | (slope >= -0.01 * first))
        is_finite = jnp.isfinite(gain + slope + _largest(jnp.abs(there.curvatures)))
        good = is_idle | (is_finite & (rises | is_near | (first <= 0)))
        grows = good & may_grow & (slope > first / 4) & (first > 0) & (t < 1000)
        t = jnp.where(good, jnp.where(grows, 2 * t, t), t / 2)
        return count + 1, t, grows, ~good | grows, there

    goes_on = lambda carry: (carry[0] < _MOST_TRIALS) & any_over_vmap(carry[3])
    start: Any = 0, jnp.ones_like(first), ~is_near & ~is_idle, jnp.ones_like(is_idle), now.local
    _, t, _, failed, there = jax.lax.while_loop(goes_on, trial, start)
    return t, there, failed


@compiled
def _search(problem: Problem) -> tuple[State, Limits, Int[Array, "*batch"]]:
    """The mode, on constants.

    The error is the largest slope of the posterior beyond its rounding, in standard deviations. It
    must reach the aim, or stop falling within the limit. The curvature must have settled as well,
    since in a flat tail the slope is small far from the mode.
    """
    prior, likelihood = problem
    zeros = jax.lax.optimization_barrier(jnp.zeros_like(likelihood.mean))  # XLA folds slowly.
    eps = float(jnp.finfo(zeros.dtype).eps)
    aim, limit, start = aim_for(zeros.dtype), eps**0.4, likelihood.near(zeros)
    sizes = lambda f, local: (
        jnp.abs(local.slopes) + jnp.abs(local.curvatures * (likelihood.mean + f))
    )
    start_unit = _unit(prior, start.curvatures)

    def iterate(now: _Search) -> _Search:
        runs = now.outcome == Outcome.RUNNING
        r = jnp.where(runs, now.local.slopes - now.state.a, 0)
        system = prior.system(jnp.where(runs, now.w, 1 / prior.scale), False)
        step = system.step(r, prior.drift(now.state))
        t, local, is_stuck = _line_search(likelihood, now, step, now.error <= limit)
        moves = runs & ~is_stuck
        state = jax.tree.map(lambda x, d: jnp.where(moves, x + t * d, x), now.state, step)
        local = jax.tree.map(lambda new, old: jnp.where(moves, new, old), local, now.local)

        unit = _unit(prior, local.curvatures)
        w = _steadied(jnp.maximum(local.curvatures, _floor(unit)), local, state.a)
        excess = jnp.abs(local.slopes - state.a) - 4 * eps * sizes(state.f, local)
        error = _largest(excess / jnp.sqrt(jnp.abs(local.curvatures) + unit))
        along = lambda w: _sum(step.f * (w * step.f + step.a))
        is_settled = jnp.abs(along(w) - along(now.w)) <= 0.01 * jnp.abs(along(now.w))
        is_found = is_settled & ((error <= aim) | ((error <= limit) & (error >= now.error)))
        outcome = jnp.where(is_found, int(Outcome.FOUND), now.outcome)
        if not prior.is_proper:  # The density has levelled off, and would do so without end.
            at_first = _sum(step.f**2 * (jnp.abs(start.curvatures) + start_unit))
            is_flat = (jnp.abs(along(w)) < 30 * eps * at_first) & ~is_settled
            outcome = jnp.where(is_flat, int(Outcome.NO_MODE), outcome)
        outcome = jnp.where(runs, jnp.where(is_stuck, int(Outcome.STUCK), outcome), now.outcome)
        return _Search(now.steps + 1, outcome, error, state, local, w)

    is_finite = jnp.isfinite(jnp.stack(start)).all(axis=(0, -2))[..., None]
    first = _Search(
        jnp.zeros((), jnp.int32),
        jnp.where(is_finite, int(Outcome.RUNNING), int(Outcome.NOT_FINITE)).astype(jnp.int32),
        jnp.full(is_finite.shape, jnp.inf, zeros.dtype),
        State(zeros, zeros, prior.zero(zeros)),
        start,
        _steadied(_first_curvatures(problem, zeros, start, _floor(start_unit)), start, zeros),
    )
    goes_on = lambda now: (now.steps < _MOST_STEPS) & any_over_vmap(now.outcome == Outcome.RUNNING)
    _, outcome, _, state, local, _ = jax.lax.while_loop(goes_on, iterate, first)

    size = _largest(jnp.maximum(jnp.abs(start.curvatures), jnp.abs(local.curvatures)))
    limits = Limits(_floor(_unit(prior, local.curvatures)), 100 * eps * size)
    w = limits.applied(local.curvatures)
    if prior.takes_negative:
        wrong = prior.is_saddle(w)[..., None, None] * int(Outcome.SADDLE)
    else:
        wrong = _largest(-w).astype(bool) * int(Outcome.NEGATIVE)
    couples = likelihood.couples(state.f, size + _largest(sizes(state.f, local)))
    outcome = jnp.where(outcome == Outcome.FOUND, wrong, outcome)
    return state, limits, jnp.maximum(outcome, couples * int(Outcome.COUPLED))[..., 0, 0]


@eqx.filter_custom_jvp
def _mode(problem: Problem, limits: Limits, state: State) -> State:
    """`state`, with derivatives of every order: those of a Newton step from it."""
    return state


@_mode.def_jvp
@full_precision
def _mode_jvp(primals: Any, tangents: Any) -> tuple[State, State]:
    (problem, limits, _), state = primals, _mode(*primals)
    w = limits.applied(problem.likelihood.curvatures(state.f))
    residuals = lambda p: (p.likelihood.slopes(state.f), p.prior.unmet(state))
    values, changes = eqx.filter_jvp(residuals, (problem,), (tangents[0],))
    filled = lambda x, change: (jnp.zeros_like(x) if change is None else change).astype(w.dtype)
    return state, problem.prior.system(w, True).step(*jax.tree.map(filled, values, changes))


class Mode(NamedTuple):
    log_prob: Float[Array, "*batch"]
    f: Column
    slopes: Column
    w: Column


@compiled
def _evaluate(
    problem: Problem, limits: Limits, state: State, outcome: Array, raised: Array
) -> Mode:
    """`raised` makes this wait for the check of the search, whose error is the one to report."""
    prior, likelihood = problem.prior, problem.likelihood.without_gaps(state.f)
    f, a, _ = _mode(Problem(prior, likelihood), limits, state)
    outcome = jnp.where(raised, outcome, 0)
    w = nan_if_failed(limits.applied(likelihood.curvatures(f)), outcome)
    value = total(prior.rows, likelihood.terms(f) - a * f / 2)[..., 0]
    found = Mode(value - prior.system(w, True).logdet() / 2, f, a, w)
    return prior.resolved(jax.tree.map(lambda x: nan_if_failed(x, outcome), found), constant(w))


def _message(outcome: Array) -> str:
    return _MESSAGES[Outcome(int(outcome))]


def find_mode(prior: Prior, likelihood: Likelihood) -> Mode:
    """The check lies between two programs, so that an eager failure raises at once."""
    problem = Problem(prior, likelihood)
    state, limits, outcome = _search(constant(problem))
    return _evaluate(problem, limits, state, outcome, raise_if(outcome != 0, _message, outcome))
