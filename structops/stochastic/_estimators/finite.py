"""Estimators that visit distinct outcomes of a finite distribution.

An outcome is a joint one: a choice for every variable at the site. Only `Enumerate` lists them all;
the others find theirs by a beam search over the variables, so the support may be of any size.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from structops._core.arrays import as_size, usual_promotion
from structops.stochastic._distributions.elementwise import Table
from structops.stochastic._distributions.foreign import has_probs, table_of
from structops.stochastic._estimators.base import Estimator, Outcomes
from structops.stochastic._estimators.beams import (
    Found,
    beam_search,
    threshold_log_weights,
    unordered_weights,
    weigh,
)


class _Distinct(Estimator):
    """An estimator that lists every outcome if it may take so many."""

    def _shows_impossible(self, distribution: Any) -> bool:
        return has_probs(distribution)


class Enumerate(_Distinct):
    """Sum over every joint outcome, exactly. More outcomes than `budget` raise.

    Enumerated sites are summed out one at a time, so the work for a chain of them is linear in its
    length, in a Python loop or in a scan.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> def model():
    ...     z = st.sample("z", st.Bernoulli(logits=jnp.zeros(4)), st.Enumerate())
    ...     return z.sum(), z
    >>> mean, z = st.expectation(model, has_aux=True)(key=jax.random.key(0))
    >>> round(float(mean), 5), z.shape
    (2.0, (16, 4))
    """

    _budget: int = eqx.field(static=True)

    def __init__(self, budget: int = 2**16) -> None:
        self._budget = as_size(budget, "`budget`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        return _every_outcome(self._table(distribution, key))

    def _table(self, distribution: Any, key: PRNGKeyArray) -> Table:
        table = table_of(self, distribution, key)
        factors, k = table.probs.shape
        if (size := k**factors) > self._budget:
            shown = f"{size:,}" if size < 10**15 else f"{k}**{factors}"
            raise ValueError(
                f"`Enumerate` would sum over {shown} joint outcomes, more than its `budget` of "
                f"{self._budget:,}. Raise that, put independent variables in a `st.plate`, or use "
                "`st.UnorderedSet` or `st.SumAndSample`."
            )
        return table


class WithoutReplacement(_Distinct):
    """`n` distinct outcomes, each weighed by its probability divided by its chance of being drawn.

    It is unbiased to every order, and exact once `n` covers the support. The weights don't sum to
    1, so `UnorderedSet` has less variance. With `n >= 4` the other outcomes form a baseline; with
    fewer, that baseline's variance would be infinite. See Kool, van Hoof and Welling (2019), "Buy 4
    REINFORCE samples, get a baseline for free!".

    >>> import jax
    >>> from structops import stochastic as st
    >>> q = st.Categorical(probs=[0.5, 0.25, 0.25])
    >>> mean = st.expectation(lambda: st.sample("z", q, st.WithoutReplacement(3)))
    >>> float(mean(key=jax.random.key(0)))
    0.75
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int) -> None:
        self.n = as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        table = table_of(self, distribution, key)
        if _covers(self.n, table):
            return _every_outcome(table)
        if self.n == 1:  # A plain draw, since the weight p / q would have infinite variance.
            return UnorderedSet(1).draw(distribution, key)
        choices, log_p, perturbed, _ = _beam_search(table.log_probs, self.n + 1, key)
        # The outcomes that were kept are those whose perturbed log-probability beat the next one.
        log_weights = threshold_log_weights(log_p[:-1], perturbed[-1])[None]
        ratios = _ratios(table, choices[:-1])
        weights = weigh(ratios, log_p[:-1], log_weights, jnp.zeros(1), self.n >= 4)
        return Outcomes(jax.vmap(table.value)(choices[:-1]), weights)


class UnorderedSet(_Distinct):
    """`n` distinct outcomes, weighed by the chance that each was the first of the set to be drawn.

    It is unbiased to every order, and exact once `n` covers the support. The weights sum to 1, and
    with `n > 1` the other outcomes form a baseline. See Kool, van Hoof and Welling (2020),
    "Estimating gradients for discrete random variables by sampling without replacement".

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> outcomes = st.UnorderedSet(4).draw(st.Bernoulli(logits=jnp.zeros(30)), jax.random.key(0))
    >>> outcomes.values.shape, round(float(outcomes.weights.sum()), 4)
    ((4, 30), 1.0)
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int) -> None:
        self.n = as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        table = table_of(self, distribution, key)
        if _covers(self.n, table):
            return _every_outcome(table)
        choices, log_p, _, log_rest = _beam_search(table.log_probs, self.n, key)
        weights = unordered_weights(log_p, log_rest, _ratios(table, choices))
        return Outcomes(jax.vmap(table.value)(choices), weights)


class SumAndSample(_Distinct):
    """Sum over the `summed` likeliest outcomes, and draw `n` times from the others.

    It is unbiased to every order, and has little variance where the summed outcomes hold most of
    the probability. Their costs and those of the other draws form a baseline. See Liu and others
    (2019), "Rao-Blackwellized stochastic gradients for discrete distributions".

    >>> import jax
    >>> from structops import stochastic as st
    >>> q = st.Categorical(probs=[0.1, 0.7, 0.1, 0.1])
    >>> outcomes = st.SumAndSample(1).draw(q, jax.random.key(0))
    >>> int(outcomes.values[0]), [round(w, 4) for w in outcomes.weights.tolist()]
    (1, [0.7, 0.3])
    """

    _summed: int = eqx.field(static=True)
    n: int = eqx.field(static=True)

    def __init__(self, summed: int, n: int = 1) -> None:
        self._summed, self.n = as_size(summed, "`summed`", 1), as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        table, k, n = table_of(self, distribution, key), self._summed, self.n
        if _covers(k + 1, table):
            return _every_outcome(table)
        top, top_log_p, _, log_rest = _beam_search(table.log_probs, k, None)

        def draw_other(key: PRNGKeyArray) -> tuple[Array, Array]:
            # Draw k + 1 outcomes without replacement, and keep the first that isn't summed.
            choices, log_p, *_ = _beam_search(table.log_probs, k + 1, key)
            is_summed = (choices[:, None] == top).all(-1).any(-1) | jnp.isneginf(log_p)
            first = jnp.argmin(is_summed)
            return choices[first], jnp.where(is_summed[first], -jnp.inf, log_p[first])

        drawn, log_p = jax.vmap(draw_other)(jax.random.split(key, n))
        top_p = jnp.exp(top_log_p)
        rest = jnp.where(jnp.isneginf(log_p), 0, jnp.exp(log_rest))
        choices, fixed = jnp.concatenate([top, drawn]), jnp.concatenate([top_p, rest / n])
        weights = fixed * _ratios(table, choices)
        # For each draw, this has mean zero in every derivative, so it may multiply any cost but
        # that draw's own.
        change = weights - jax.lax.stop_gradient(weights)
        change = change[:k].sum() + n * change[k:]
        if n == 1:
            baseline = jnp.append(change * jax.nn.softmax(top_log_p), 0)
        else:
            others = (change.sum() - change) / (n - 1)
            baseline = fixed * jnp.concatenate([jnp.full(k, change.mean()), others])
        return Outcomes(jax.vmap(table.value)(choices), weights - baseline)


def _covers(n: int, table: Table) -> bool:
    factors, k = table.probs.shape
    return n >= k**factors


class Listing(NamedTuple):
    """The probability of each joint outcome, as `zeros * exp(logs)` and as one number.

    A logarithm would lose the derivative of a probability that is 0. So such a factor is left out
    of `logs` and goes into `zeros`, which is otherwise 1.
    """

    logs: Float[Array, "outcomes"]
    zeros: Float[Array, "outcomes"]
    weights: Float[Array, "outcomes"]


def list_outcomes(table: Table) -> tuple[Array, Listing]:
    """The value and the probability of every joint outcome."""
    logs, zeros = table.log_probs, jnp.ones_like(table.probs)
    if table.has_zeros:
        is_zero = table.probs <= 0
        fixed = jax.lax.stop_gradient(table.probs)
        logs, zeros = jnp.where(is_zero, 0, logs), jnp.where(is_zero, table.probs - fixed, 1)
    listing = Listing(_joint(jnp.add, logs), _joint(jnp.multiply, zeros), _weights(table))
    return jax.vmap(table.value)(_every_choice(table)), listing


def _every_outcome(table: Table) -> Outcomes:
    return Outcomes(jax.vmap(table.possible_value)(_every_choice(table)), _weights(table))


def _every_choice(table: Table) -> Int[Array, "outcomes factors"]:
    factors, k = table.probs.shape
    places = k ** np.arange(factors - 1, -1, -1)
    return jnp.asarray(np.arange(k**factors)[:, None] // places % k, jnp.int32)


def _weights(table: Table) -> Float[Array, "outcomes"]:
    return _joint(jnp.multiply, table.probs)


def _joint(combine: Any, rows: Float[Array, "factors k"]) -> Float[Array, "outcomes"]:
    """For each joint outcome, the sum or the product of its choices' entries."""
    if not len(rows) or rows.shape[1] == 1:
        return combine.reduce(rows.ravel())[None]
    return functools.reduce(lambda joint, row: combine(joint[:, None], row).ravel(), list(rows))


@functools.partial(jax.jit, static_argnums=1)
def _beam_search(log_probs: Float[Array, "factors k"], n: int, key: PRNGKeyArray | None) -> Found:
    """The `n` outcomes with the highest scores."""
    (factors, k), dtype = log_probs.shape, log_probs.dtype
    log_p = score = jnp.full(n, -jnp.inf, dtype).at[0].set(0)
    noise = None
    if key is not None:
        root, noise = jnp.split(jax.random.gumbel(key, (1 + factors * n * k,), dtype), [1])
        score, noise = score + root, noise.reshape(factors, n, k)
    return beam_search(log_probs[None], log_p, score, noise)[1]


def _ratios(table: Table, choices: Int[Array, "n factors"]) -> Float[Array, "n"]:
    """1 for each outcome, with the derivatives of p / stop_gradient(p)."""
    chosen = table.log_probs[jnp.arange(choices.shape[1]), choices]
    return jnp.exp((chosen - jax.lax.stop_gradient(chosen)).sum(-1))
