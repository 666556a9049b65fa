"""Estimators that draw from the distribution itself, or from a proposal."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import as_size, promoted, usual_promotion
from structops._core.errors import guarded
from structops.stochastic._checks import as_real, as_scalar
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical, Normal
from structops.stochastic._distributions.foreign import (
    adopt,
    fixed_sample,
    has_probs,
    pathwise_sample,
)
from structops.stochastic._distributions.multivariate_normal import MultivariateNormal
from structops.stochastic._distributions.support import (
    is_confined,
    is_outside,
    on_fixed_support,
    reaches_beyond,
)
from structops.stochastic._estimators.base import Draw, Estimator, log_density, unit_ratio

_MISSED = "`proposal` gives probability 0 to an outcome that the distribution can draw."


class Reparam(Estimator):
    """Differentiate through `n` samples: the reparameterisation, or pathwise, estimator.

    It is unbiased. The derivative of a cost that jumps as the sample moves is refused, and so is
    the second derivative of one with a kink. See Kingma and Welling (2014), "Auto-encoding
    variational Bayes".

    >>> import jax
    >>> from structops import stochastic as st
    >>> mean = st.expectation(lambda m: st.sample("x", st.Normal(m, 1.0), st.Reparam(n=2)))
    >>> float(jax.grad(mean)(0.0, key=jax.random.key(0)))
    1.0
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int = 1) -> None:
        self.n = as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        return Draw(pathwise_sample(self, distribution, key))


class MovingAverage(eqx.Module):
    """An exponential average of past costs, to give `Score` as its baseline.

    The caller holds it, and updates it after each step, so it never contains the current cost. It
    starts at 0, and the first update replaces that.

    >>> from structops import stochastic as st
    >>> average = st.MovingAverage(decay=0.5).update(6.0).update(3.0)
    >>> float(average.value)
    4.0
    >>> estimator = st.Score(baseline=average.value)
    """

    value: Float[Array, "*shape"]
    """The average so far."""
    _mass: Float[Array, ""]
    _decay: float = eqx.field(static=True)

    def __init__(self, decay: float = 0.99, shape: tuple[int, ...] = ()) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"`decay` must be at least 0 and below 1, got {decay}.")
        self.value, self._mass = jnp.zeros(shape, jnp.float32), jnp.zeros((), jnp.float32)
        self._decay = float(decay)

    def update(self, cost: ArrayLike) -> "MovingAverage":
        """A new average that includes `cost`."""
        cost = jax.lax.stop_gradient(as_real(cost, "cost")).astype(self.value.dtype)
        if cost.shape != self.value.shape:
            raise ValueError(f"`cost` must have shape {self.value.shape}, got {cost.shape}.")
        mass = self._decay * self._mass + 1
        value = self.value + (cost - self.value) / mass
        return eqx.tree_at(lambda average: (average.value, average._mass), self, (value, mass))


class Score(Estimator):
    """The score-function estimator (REINFORCE), for any cost, unbiased to every order.

    With `n > 1`, the baseline of each sample is the mean cost of the others. A given `baseline`
    takes its place: a scalar guess at the sum of the costs that descend from the site, for one
    plate member and before `total` scales them. It may depend on data and on earlier samples. A
    derivative in a parameter that moves the distribution's support is refused.

    See Williams (1992), "Simple statistical gradient-following algorithms for connectionist
    reinforcement learning". The baseline from the other samples is in Kool, van Hoof and Welling
    (2019), "Buy 4 REINFORCE samples, get a baseline for free!".

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logit):
    ...     return st.sample("z", st.Bernoulli(logits=logit), st.Score(baseline=0.5))
    >>> float(jax.grad(loss)(0.0, key=jax.random.key(0)))
    0.25
    """

    n: int = eqx.field(static=True)
    _baseline: Float[Array, ""] | None

    def __init__(self, n: int = 1, baseline: ArrayLike | MovingAverage | None = None) -> None:
        self.n = as_size(n, "`n`", 1)
        baseline = baseline.value if isinstance(baseline, MovingAverage) else baseline
        hint = " For one baseline a member, pass them through the plate."
        self._baseline = None if baseline is None else as_scalar(baseline, "baseline", hint)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        value = on_fixed_support(distribution, key, fixed_sample(distribution, key))
        ratio = unit_ratio(log_density(distribution, value))
        return Draw(value, ratio, None if self._baseline is None else (1 - ratio) * self._baseline)


class Importance(Estimator):
    """Draw `n` times from `proposal`, and weigh by p / q. This is unbiased to every order.

    The proposal must be able to draw whatever the distribution can. That is checked by their
    probabilities or declared supports, and by a draw from the distribution. The proposal gets no
    gradient, since the expectation doesn't depend on it. See Owen (2013), "Monte Carlo theory,
    methods and examples".

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def tail():
    ...     rare = st.Importance(st.Normal(4.0, 1.0), n=100_000)
    ...     return st.sample("x", st.Normal(0.0, 1.0), rare) > 4
    >>> f"{tail(key=jax.random.key(0)):.0e}"
    '3e-05'
    """

    _proposal: Any
    n: int = eqx.field(static=True)

    def __init__(self, proposal: Any, n: int = 1) -> None:
        self._proposal, self.n = adopt(proposal, "proposal"), as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        like = jax.eval_shape(lambda: distribution.sample(key))
        value = fixed_sample(self._proposal, key)
        shapes = [[jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (like, value)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`proposal` must draw samples of the distribution's shape, {shapes[0]}, got "
                f"{shapes[1]}."
            )
        finite = isinstance(distribution, Bernoulli | Categorical)
        if finite and type(self._proposal) is type(distribution):
            return self._draw_finite(distribution, key)
        value = jax.tree.map(lambda x, y: x.astype(promoted(x, y.dtype)), value, like)
        value = on_fixed_support(distribution, key, value)
        proposal = self._proposal
        log_q = jax.lax.stop_gradient(log_density(proposal, value))
        if not (is_confined(distribution) or is_confined(proposal)):
            return Draw(value, jnp.exp(log_density(distribution, value) - log_q))
        own = fixed_sample(distribution, jax.random.fold_in(key, 1))
        missed = reaches_beyond(distribution, proposal)
        own = jax.tree.map(lambda x, y: x.astype(y.dtype), own, value)
        missed |= is_outside(proposal, own) | jnp.isneginf(log_density(proposal, own))
        log_q = guarded(log_q, missed, _MISSED)
        # Outside its support, another library's `log_prob` may be any number.
        outside = is_outside(distribution, value)
        inside = jax.tree.map(lambda x, y: jnp.where(outside, x, y), own, value)
        return Draw(value, jnp.exp(log_density(distribution, inside) - log_q) * ~outside)

    def _shows_impossible(self, distribution: Any) -> bool:
        is_own = isinstance(distribution, Bernoulli | Categorical | Normal | MultivariateNormal)
        return has_probs(distribution) or not is_own

    def _draw_finite(self, distribution: Bernoulli | Categorical, key: PRNGKeyArray) -> Draw:
        """Divide probabilities instead of subtracting logs, which keeps derivatives at p = 0."""
        target, q = distribution._table(), jax.lax.stop_gradient(self._proposal)._table()
        if target.probs.shape != q.probs.shape:
            raise ValueError(
                f"`proposal` must have the distribution's {target.probs.shape[1]} choices, got "
                f"{q.probs.shape[1]}."
            )
        missed = jnp.any(jnp.isneginf(q.log_probs) & (target.probs > 0))
        choices = jax.random.categorical(key, q.log_probs)
        rows, q_probs = jnp.arange(len(choices)), guarded(q.probs, missed, _MISSED)
        ratio = jnp.prod(target.probs[rows, choices] / q_probs[rows, choices])
        return Draw(target.possible_value(choices), ratio)
