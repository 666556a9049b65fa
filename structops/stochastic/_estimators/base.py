"""What an estimator is."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from structops.stochastic._checks import as_real


class Draw(NamedTuple):
    """One draw, which a site repeats independently as often as its estimator's `n` says.

    For every cost f, `ratio * f(value)` must have the derivatives of E[f] in expectation. Such
    draws may share an axis, run through a scan, and be coupled across a plate. Without a `control`,
    they serve as each other's baselines.

    >>> import jax
    >>> from structops import stochastic as st
    >>> draw = st.Score().draw(st.Bernoulli(probs=1.0), jax.random.key(0))
    >>> float(draw.value), float(draw.ratio), draw.control
    (1.0, 1.0, None)
    """

    value: PyTree[Array]
    """What `sample` returns."""
    ratio: Float[Array, ""] | None = None
    """p(value) divided by the fixed density that drew it, or `None` for a pathwise draw."""
    control: Float[Array, ""] | None = None
    """A term to add to the costs. It and all its derivatives must have mean zero."""


class Outcomes(NamedTuple):
    """Values that were chosen together, along a leading axis, and a weight for each.

    For every cost f, `sum(weights[i] * f(values[i]))` must have the derivatives of E[f] in
    expectation. A baseline is linear in the costs, so it goes into the weights.

    >>> import jax
    >>> from structops import stochastic as st
    >>> outcomes = st.Enumerate().draw(st.Bernoulli(probs=0.25), jax.random.key(0))
    >>> outcomes.values.tolist(), outcomes.weights.tolist()
    ([0.0, 1.0], [0.75, 0.25])
    """

    values: PyTree[Array]
    """The values that `sample` returns."""
    weights: Float[Array, "outcomes"]
    """Their weights, as differentiable functions of the distribution's parameters."""


class Estimator(eqx.Module):
    """How a site is sampled and weighed. A subclass gives `draw`, and optionally a field `n`.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> class Mirrored(st.Estimator):
    ...     def draw(self, distribution, key):
    ...         x = distribution.sample(key)
    ...         return st.Outcomes(jnp.stack([x, 2 * distribution.loc - x]), jnp.full(2, 0.5))
    >>> mean = st.expectation(lambda: st.sample("x", st.Normal(3.0, 1.0), Mirrored()))
    >>> round(float(mean(key=jax.random.key(0))), 5)
    3.0
    """

    _relaxes: ClassVar[bool] = False
    """Whether it is unbiased only for what is continuous between a finite distribution's values."""

    @abc.abstractmethod
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw | Outcomes:
        """Sample for one plate member, and for one sample of each earlier site."""

    @property
    def _num_real(self) -> int | None:
        """The number of leading outcomes that are real samples, if the others are relaxed ones."""
        return None

    def _shows_impossible(self, distribution: Any) -> bool:
        """Whether the model may see a value whose probability is 0."""
        return False


def log_density(distribution: Any, value: Any) -> Float[Array, ""]:
    """The joint log-probability of all of `value`."""
    return as_real(distribution.log_prob(value), "log_prob").sum()


def unit_ratio(log_prob: Array) -> Array:
    """1, with the derivatives of p / stop_gradient(p): the "magic box" of DiCE."""
    return jnp.exp(log_prob - jax.lax.stop_gradient(log_prob))


def unsuitable(estimator: Estimator, distribution: Any, needs: str, remedy: str) -> TypeError:
    return TypeError(
        f"The estimator `{type(estimator).__name__}` needs {needs}, got "
        f"`{type(distribution).__name__}`. {remedy}"
    )
