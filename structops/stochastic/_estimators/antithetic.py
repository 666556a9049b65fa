"""Estimators that compare mirrored draws of Bernoulli variables."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from structops._core.arrays import as_size, usual_promotion
from structops.stochastic._distributions.foreign import table_of
from structops.stochastic._estimators.base import Estimator, Outcomes, unit_ratio, unsuitable


class ARM(Estimator):
    """Augment-REINFORCE-merge, on `n` mirrored pairs of Bernoulli samples.

    The gradient for the logits is (f(b) - f(b')) (u - 1/2), where b and b' are the samples that
    the uniform noise u and 1 - u give. Higher derivatives come from the score function, so every
    order is unbiased. See Yin and Zhou (2019), "ARM: augment-REINFORCE-merge gradient for
    stochastic binary networks".

    >>> import jax
    >>> from structops import stochastic as st
    >>> st.ARM().draw(st.Bernoulli(logits=0.0), jax.random.key(0)).values.sum().tolist()
    1.0
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int = 1) -> None:
        self.n = as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        return _mirrored(self, self.n, distribution, key, lambda u, b, other, logits: 2 * u - 1)


class DisARM(Estimator):
    """`ARM` with its uniform noise integrated out, which never has more variance.

    The gradient for the logits is (f(b) - f(b')) (b - b') sigmoid(|logits|) / 2. Higher derivatives
    come from the score function, so every order is unbiased. See Dong, Mnih and Tucker (2020),
    "DisARM: an antithetic gradient estimator for binary latent variables".

    >>> import jax
    >>> from structops import stochastic as st
    >>> mean = st.expectation(lambda t: st.sample("z", st.Bernoulli(logits=t), st.DisARM()))
    >>> float(jax.grad(mean)(0.0, key=jax.random.key(0)))
    0.25
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int = 1) -> None:
        self.n = as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        slope = lambda u, b, other, logits: (b - other) * jax.nn.sigmoid(abs(logits))
        return _mirrored(self, self.n, distribution, key, slope)


def _mirrored(
    estimator: Estimator, n: int, distribution: Any, key: PRNGKeyArray, slope: Callable[..., Array]
) -> Outcomes:
    """`n` pairs, whose weights have the first derivative `slope` with respect to the logits."""
    table = table_of(estimator, distribution, key)
    factors, k = table.probs.shape
    if k != 2:
        raise unsuitable(estimator, distribution, "Bernoulli variables", "Use `st.UnorderedSet`.")
    logits = table.log_probs[:, 1] - table.log_probs[:, 0]
    fixed, p = jax.lax.stop_gradient((logits, table.probs[:, 1]))
    u = jax.random.uniform(key, (n, factors), p.dtype)
    choices = jnp.concatenate([u >= 1 - p, u < p]).astype(jnp.int32)
    u, b = jnp.concatenate([u, 1 - u]), choices.astype(p.dtype)
    ratios = unit_ratio(table.log_probs[jnp.arange(factors), choices].sum(-1))
    # Both this slope and the score b - p are unbiased, so their difference has mean zero against
    # any cost. Adding it changes the first derivative and leaves every order unbiased.
    difference = slope(u, b, jnp.roll(b, n, axis=0), fixed) - (b - p)
    finite = jnp.where(jnp.isfinite(fixed), logits, 0)
    weights = ratios + (difference * (finite - jax.lax.stop_gradient(finite))).sum(-1)
    return Outcomes(jax.vmap(table.value)(choices), weights / (2 * n))
