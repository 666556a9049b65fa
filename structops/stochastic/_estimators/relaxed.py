"""Estimators that differentiate through a continuous stand-in for a sample or for the cost."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import as_size, usual_promotion
from structops.stochastic._checks import as_scalar, positive_scalar
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical
from structops.stochastic._distributions.foreign import pathwise_sample
from structops.stochastic._distributions.support import on_fixed_support
from structops.stochastic._estimators.base import (
    Draw,
    Estimator,
    Outcomes,
    log_density,
    unit_ratio,
    unsuitable,
)


class GumbelSoftmax(Estimator):
    """Differentiate through a softmax of perturbed logits. This estimator is biased.

    A lower `temperature` gives less bias. The model sees points between the discrete values. With
    `straight_through` it sees the discrete values themselves, with the derivatives of those points;
    only then is the value unbiased. See Jang, Gu and Poole (2017), "Categorical reparameterization
    with Gumbel-softmax", and Maddison, Mnih and Teh (2017), "The concrete distribution".

    >>> import jax
    >>> from structops import stochastic as st
    >>> q = st.Categorical(logits=[0.0, 1.0, 2.0], one_hot=True)
    >>> draw = st.GumbelSoftmax(0.5, straight_through=True).draw(q, jax.random.key(0))
    >>> sorted(draw.value.tolist())
    [0.0, 0.0, 1.0]
    """

    _temperature: Float[Array, ""]
    n: int = eqx.field(static=True)
    _straight_through: bool = eqx.field(static=True)

    def __init__(
        self, temperature: ArrayLike = 1.0, n: int = 1, *, straight_through: bool = False
    ) -> None:
        self._temperature = positive_scalar(temperature, "temperature")
        self.n = as_size(n, "`n`", 1)
        self._straight_through = straight_through

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        _require_relaxable(self, distribution)
        hard, _, soft, _ = _relax(distribution, self._temperature, key)
        return Draw(hard + (soft - jax.lax.stop_gradient(soft)) if self._straight_through else soft)


class REBAR(Estimator):
    """The score function, with `scale` times the cost of a relaxed sample as a control variate.

    The model runs on three values for each of `n` draws: the discrete one, then two relaxed ones.
    So a cost that jumps between the discrete values has its derivative refused, and one with a kink
    its second. `value_and_grads` trains `temperature` and `scale`. See Tucker and others (2017),
    "REBAR: low-variance, unbiased gradient estimates for discrete latent variable models".

    >>> import jax
    >>> from structops import stochastic as st
    >>> st.REBAR().draw(st.Bernoulli(logits=0.0), jax.random.key(0)).weights.tolist()
    [1.0, 1.0, -1.0]
    """

    _temperature: Float[Array, ""]
    _scale: Float[Array, ""]
    n: int = eqx.field(static=True)
    _relaxes: ClassVar[bool] = True

    def __init__(self, temperature: ArrayLike = 0.5, scale: ArrayLike = 1.0, n: int = 1) -> None:
        self._temperature = positive_scalar(temperature, "temperature")
        self._scale, self.n = as_scalar(scale, "scale"), as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Outcomes:
        _require_relaxable(self, distribution)
        relax = lambda key: _relax(distribution, self._temperature, key)
        hard, ratio, soft, conditional = jax.vmap(relax)(jax.random.split(key, self.n))
        scale = self._scale.astype(ratio.dtype)
        weights = jnp.concatenate([ratio, jnp.full(self.n, scale), -scale * ratio])
        return Outcomes(jnp.concatenate([hard, soft, conditional]), weights / self.n)

    @property
    def _num_real(self) -> int:
        return self.n


class RELAX(Estimator):
    """The score function for discrete variables, with a learned control variate.

    `control` is a smooth function from a relaxed sample to a scalar, such as a small network, and
    may close over data. It works best when it approximates the costs that descend from the site,
    and `value_and_grads` trains it. The model sees only discrete values, and every order is
    unbiased for any cost. See Grathwohl and others (2018), "Backpropagation through the void".

    >>> import jax
    >>> from structops import stochastic as st
    >>> draw = st.RELAX(lambda z: z**2).draw(st.Bernoulli(probs=1.0), jax.random.key(0))
    >>> float(draw.value), float(draw.control)
    (1.0, 0.0)
    """

    _relaxes: ClassVar[bool] = True
    _control: Callable[[Array], Array]
    _temperature: Float[Array, ""]
    n: int = eqx.field(static=True)

    def __init__(
        self, control: Callable[[Array], Array], temperature: ArrayLike = 0.5, n: int = 1
    ) -> None:
        self._control, self.n = _function(control), as_size(n, "`n`", 1)
        self._temperature = positive_scalar(temperature, "temperature")

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        _require_relaxable(self, distribution)
        hard, ratio, soft, conditional = _relax(distribution, self._temperature, key)
        return Draw(hard, ratio, _control_term(self._control, ratio, soft, conditional))


class LAX(Estimator):
    """The score function for continuous variables, with a learned control variate.

    `control` is a smooth function from a sample to a scalar; `value_and_grads` trains it. The cost
    may be discontinuous, and every order is unbiased. See Grathwohl and others (2018),
    "Backpropagation through the void".

    >>> import jax
    >>> from structops import stochastic as st
    >>> mean = st.expectation(lambda m: st.sample("x", st.Normal(m, 1.0), st.LAX(lambda x: x)))
    >>> round(float(jax.grad(mean)(0.0, key=jax.random.key(0))), 5)  # the control is perfect
    1.0
    """

    _control: Callable[[Any], Array]
    n: int = eqx.field(static=True)

    def __init__(self, control: Callable[[Any], Array], n: int = 1) -> None:
        self._control, self.n = _function(control), as_size(n, "`n`", 1)

    @usual_promotion()
    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        moving = pathwise_sample(self, distribution, key)
        value = on_fixed_support(distribution, key, moving)
        ratio = unit_ratio(log_density(distribution, value))
        return Draw(value, ratio, _control_term(self._control, ratio, moving, value))


def _function(control: Any) -> Any:
    if not callable(control):
        raise TypeError(f"`control` must be a function of a sample, got {control!r}.")
    return control


def _control_term(control: Callable[[Any], Array], ratio: Array, moving: Any, given: Any) -> Array:
    """The pathwise estimate of E[control] minus its score-function estimate."""
    at = lambda x: as_scalar(control(x), "control(sample)")
    return at(moving) - ratio * at(given)


def _require_relaxable(estimator: Estimator, distribution: Any) -> None:
    is_one_hot = isinstance(distribution, Categorical) and distribution._one_hot
    if not (isinstance(distribution, Bernoulli) or is_one_hot):
        needs = "a `st.Bernoulli` or a `st.Categorical(..., one_hot=True)`"
        raise unsuitable(estimator, distribution, needs, "No other values can be relaxed.")


class _Relaxation(NamedTuple):
    hard: Array
    ratio: Float[Array, ""]
    soft: Array
    """Moves with the parameters while the noise is fixed."""
    conditional: Array
    """Equal to `soft`, but moves as a draw that is conditioned on `hard` does."""


def _relax(
    distribution: Bernoulli | Categorical, temperature: Array, key: PRNGKeyArray
) -> _Relaxation:
    table = distribution._table()
    log_p = jnp.where(jnp.isneginf(table.log_probs), -1e30, table.log_probs)
    change = log_p - jax.lax.stop_gradient(log_p)
    perturbed = log_p + jax.random.gumbel(key, log_p.shape, log_p.dtype)
    fixed = jax.lax.stop_gradient(perturbed)
    choices = fixed.argmax(-1)
    # Given the maximum, each other variable is exp(-z) = exp(-maximum) + exponential / p. Reusing
    # the exponential of the free draw makes the two equal, so their noise cancels.
    share = -jnp.expm1(fixed - fixed.max(-1, keepdims=True))
    conditional = fixed - jnp.log1p(share * jnp.expm1(-change))

    def soften(z: Array) -> Array:
        possible = ~jnp.isneginf(table.log_probs)
        scaled = jnp.where(possible, z, 0) / temperature.astype(z.dtype)
        return distribution._relaxed(jax.nn.softmax(jnp.where(possible, scaled, -jnp.inf)))

    ratio = jnp.exp(change[jnp.arange(len(choices)), choices].sum())
    return _Relaxation(table.value(choices), ratio, soften(perturbed), soften(conditional))
