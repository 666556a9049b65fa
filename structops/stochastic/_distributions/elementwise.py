"""Distributions whose derivatives stay right at the edges of their parameters."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from structops._core.arrays import is_traced, usual_promotion
from structops._core.errors import guarded
from structops.stochastic._checks import as_real, as_shape, in_range

# Inverting the CDF takes one random number where Gumbel noise takes one a choice, but over many
# choices its sums would round the small probabilities.
_MOST_CHOICES_TO_INVERT = 64
# Sums of probabilities may round to just over 1.
_SLACK = 1e-6


class Table(NamedTuple):
    """A finite distribution, as independent factors that each make one of k choices."""

    log_probs: Float[Array, "factors k"]
    probs: Float[Array, "factors k"]
    inert: Bool[Array, "factors k"]
    """Where a probability is 0 and so are all its derivatives."""
    value: Callable[[Int[Array, "factors"]], Array]
    """The sample that has these choices."""
    has_zeros: bool = False
    """Whether a probability may be 0 without being inert."""

    @classmethod
    def from_logs(cls, log_probs: Array, value: Callable[[Array], Array]) -> "Table":
        return cls(log_probs, jnp.exp(log_probs), jnp.isneginf(log_probs), value)

    @classmethod
    def from_probs(cls, probs: Array, value: Callable[[Array], Array]) -> "Table":
        return cls(_log(probs), probs, jnp.zeros(probs.shape, bool), value, True)

    def possible_value(self, choices: Int[Array, "factors"]) -> Array:
        """The sample with these choices, where the likeliest choice replaces each inert one.

        An inert choice never happens, so its cost might not be finite.
        """
        inert = self.inert[jnp.arange(len(choices)), choices]
        return self.value(jnp.where(inert, self.log_probs.argmax(-1), choices))


def _log(probs: Array) -> Array:
    """The logarithm, whose derivatives at 0 are 0 instead of infinite."""
    return jnp.where(probs <= 0, -jnp.inf, jnp.log(jnp.where(probs <= 0, 1, probs)))


def _times_log(x: Array, log_prob: Array) -> Array:
    """`x * log_prob`, where 0 * log 0 is 0."""
    return x * jnp.where((x <= 0) & jnp.isneginf(log_prob), 0, log_prob)


def expected(log_probs: Float[Array, "*batch k"], values: Array) -> Float[Array, "*batch"]:
    """The mean of `values` along the last axis. An impossible choice may have any value."""
    values = jnp.where(jnp.isneginf(log_probs), 0, values)
    # A probability may round to 0, and an infinite value would then give NaN.
    is_infinite = jnp.isposinf(values)
    terms = jnp.exp(log_probs) * jnp.where(is_infinite, 0, values)
    return jnp.where(is_infinite, jnp.inf, terms).sum(-1)


def _invert_cdf(key: PRNGKeyArray, probs: Float[Array, "... k"], shape: tuple[int, ...]) -> Array:
    """Draw a choice by inverting the CDF. A choice of probability 0 is never drawn."""
    k = probs.shape[-1]
    lower = jnp.matmul(probs, np.triu(np.ones((k, k), probs.dtype), 1), precision="highest")
    u = jax.random.uniform(key, (*shape, 1), probs.dtype)
    return jnp.where((lower <= u) & (probs > 0), jnp.arange(k, dtype=jnp.int32), 0).max(-1)


def _one_of(name: str, logits: ArrayLike | None, probs: ArrayLike | None) -> None:
    if (logits is None) == (probs is None):
        got = "neither" if logits is None else "both"
        raise ValueError(f"`{name}` takes exactly one of `logits` and `probs`, got {got}.")


class Bernoulli(eqx.Module):
    """Independent zeros and ones, as floats, with the shape of `logits` or of `probs`.

    >>> from structops import stochastic as st
    >>> round(float(st.Bernoulli(logits=0.0).log_prob(1.0)), 4)
    -0.6931
    """

    _parameter: Float[Array, "*batch"]
    _is_logit: bool = eqx.field(static=True)
    has_rsample: ClassVar[bool] = False

    def __init__(self, logits: ArrayLike | None = None, probs: ArrayLike | None = None) -> None:
        _one_of("Bernoulli", logits, probs)
        self._is_logit = probs is None
        if probs is None:
            self._parameter = as_real(logits, "logits")
        else:
            is_bad = lambda p: (p < -_SLACK) | (p > 1 + _SLACK)
            self._parameter = in_range(probs, "probs", is_bad, "between 0 and 1")

    @property
    def logits(self) -> Float[Array, "*batch"]:
        """The log-odds of a one."""
        x = self._parameter
        return x if self._is_logit else _log(x) - _log(1 - x)

    @property
    def probs(self) -> Float[Array, "*batch"]:
        """The probability of a one."""
        return jax.nn.sigmoid(self._parameter) if self._is_logit else self._parameter

    @usual_promotion()
    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Draws of each variable, along leading axes of `shape`. A NaN parameter draws NaN."""
        probs = self.probs
        u = jax.random.uniform(key, (*as_shape(shape), *probs.shape), probs.dtype)
        return jnp.where(jnp.isnan(probs), jnp.nan, (u < probs).astype(probs.dtype))

    def entropy(self) -> Float[Array, "*batch"]:
        """The entropy of each variable, in nats."""
        return expected(self._logs, -self._logs)

    @usual_promotion()
    def log_prob(self, value: ArrayLike) -> Float[Array, "*batch"]:
        """The log-probability of each entry, which is linear from 0 to 1 and -inf beyond."""
        value = as_real(value, "value")
        outside = (value < -_SLACK) | (value > 1 + _SLACK)
        value, (of_zero, of_one) = jnp.where(outside, 0, value), self._log_probs()
        inside = _times_log(value, of_one) + _times_log(1 - value, of_zero)
        return jnp.where(outside, -jnp.inf, inside)

    def _log_probs(self) -> tuple[Array, Array]:
        x = self._parameter
        if self._is_logit:
            return jax.nn.log_sigmoid(-x), jax.nn.log_sigmoid(x)
        return _log(1 - x), _log(x)

    @property
    def _logs(self) -> Float[Array, "*batch 2"]:
        return jnp.stack(self._log_probs(), -1)

    def _table(self) -> Table:
        x = self._parameter
        value = lambda choices: choices.reshape(x.shape).astype(x.dtype)
        if self._is_logit:
            return Table.from_logs(self._logs.reshape(-1, 2), value)
        return Table.from_probs(jnp.stack([1 - x, x], -1).reshape(-1, 2), value)

    def _relaxed(self, points: Float[Array, "factors 2"]) -> Float[Array, "*batch"]:
        return points[:, 1].reshape(self._parameter.shape)


class Categorical(eqx.Module):
    """Independent choices among the k entries of the last axis of `logits` or of `probs`.

    Either is normalised. A sample is an integer array, or with `one_hot` a float array with a last
    axis of k, which the estimators that relax a sample need.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> logits, key = jnp.array([-jnp.inf, 0.0, -jnp.inf]), jax.random.key(0)
    >>> int(st.Categorical(logits=logits).sample(key))
    1
    >>> st.Categorical(logits=logits, one_hot=True).sample(key).tolist()
    [0.0, 1.0, 0.0]
    """

    _parameter: Float[Array, "*batch k"]
    _is_logit: bool = eqx.field(static=True)
    _one_hot: bool = eqx.field(static=True)
    has_rsample: ClassVar[bool] = False

    def __init__(
        self,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        *,
        one_hot: bool = False,
    ) -> None:
        _one_of("Categorical", logits, probs)
        self._is_logit, self._one_hot = probs is None, one_hot
        name = "logits" if probs is None else "probs"
        x = as_real(logits if probs is None else probs, name)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"`{name}` must have a last axis of choices, got shape {x.shape}.")
        if probs is not None:
            is_bad = lambda p: (p < -_SLACK).any(-1) | (p.sum(-1) == 0)
            x = in_range(probs, name, is_bad, "at least 0, with a positive sum")
        self._parameter = x

    @property
    def logits(self) -> Float[Array, "*batch k"]:
        """The normalised log-probability of each choice."""
        return jax.nn.log_softmax(self._parameter) if self._is_logit else _log(self.probs)

    @property
    def probs(self) -> Float[Array, "*batch k"]:
        """The probability of each choice."""
        x = self._parameter
        return jax.nn.softmax(x) if self._is_logit else x / x.sum(-1, keepdims=True)

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Array:
        """Draws of each variable, along leading axes of `shape`.

        If a variable's probabilities are NaN, its one-hot draws are NaN. An integer can't show
        that, so drawing one raises.
        """
        draws = self._unchecked_sample(key, as_shape(shape))
        if self._one_hot:
            return draws
        message = (
            "`Categorical` can't draw from probabilities that are NaN. Its `logits` or `probs` "
            "must hold no NaN or +inf, and must leave some choice possible."
        )
        return guarded(draws, jnp.isnan(self.probs), message)

    @usual_promotion()
    def _unchecked_sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        *batch, k = self._parameter.shape
        probs, shape = self.probs, (*shape, *batch)
        if k > _MOST_CHOICES_TO_INVERT:
            choices = jax.random.categorical(key, self.logits, shape=shape).astype(jnp.int32)
        else:
            choices = _invert_cdf(key, probs, shape)
        if not self._one_hot:
            return choices
        return jnp.where(jnp.isnan(probs), jnp.nan, jax.nn.one_hot(choices, k, dtype=probs.dtype))

    def entropy(self) -> Float[Array, "*batch"]:
        """The entropy of each variable, in nats."""
        return expected(self.logits, -self.logits)

    @usual_promotion()
    def log_prob(self, value: ArrayLike) -> Float[Array, "*batch"]:
        """The log-probability of each choice, which is -inf out of range.

        It is linear between one-hot values, and -inf unless their entries are probabilities.
        """
        logits, k = self.logits, self._parameter.shape[-1]
        if not (self._one_hot or isinstance(value, jax.Array) or is_traced(value)):
            value = np.asarray(value)  # JAX would wrap a large integer around, into the range.
            value = np.where(value < k, value, k) if value.dtype == np.uint64 else value
            value = value.clip(-1, k) if value.dtype == np.int64 else value
        value = jnp.asarray(value)
        if self._one_hot:
            if value.shape[-1:] != (k,):
                raise ValueError(
                    f"A one-hot `value` must end in an axis of {k}, got {value.shape}."
                )
            is_float = jnp.issubdtype(value.dtype, jnp.floating)
            slack = max(1e-3, 2 * float(jnp.finfo(value.dtype).eps) if is_float else 0)
            value = as_real(value, "value")
            outside = (value < -_SLACK).any(-1) | (abs(value.sum(-1) - 1) > slack)
            inside = _times_log(jnp.where(outside[..., None], 0, value), logits).sum(-1)
            return jnp.where(outside, -jnp.inf, inside)
        if not jnp.issubdtype(value.dtype, jnp.integer):
            raise TypeError(
                f"`value` must hold integers, got {value.dtype}. For one-hot values, use "
                "`Categorical(..., one_hot=True)`."
            )
        shape = jnp.broadcast_shapes(value.shape, logits.shape[:-1])
        index = jnp.broadcast_to(value, shape).astype(jnp.int32)
        logits = jnp.expand_dims(logits, range(len(shape) + 1 - logits.ndim))
        chosen = jnp.take_along_axis(logits, index[..., None], -1, mode="clip")[..., 0]
        return jnp.where((index >= 0) & (index < k) & (index == value), chosen, -jnp.inf)

    def _value(self, choices: Int[Array, "..."]) -> Array:
        *batch, k = self._parameter.shape
        choices = choices.reshape(batch).astype(jnp.int32)
        return jax.nn.one_hot(choices, k, dtype=self._parameter.dtype) if self._one_hot else choices

    def _table(self) -> Table:
        k = self._parameter.shape[-1]
        if self._is_logit:
            return Table.from_logs(self.logits.reshape(-1, k), self._value)
        return Table.from_probs(self.probs.reshape(-1, k), self._value)

    def _relaxed(self, points: Float[Array, "factors k"]) -> Float[Array, "*batch k"]:
        return points.reshape(self._parameter.shape)


class Normal(eqx.Module):
    """Independent normal variables, with the broadcast shape of `loc` and `scale`.

    >>> from structops import stochastic as st
    >>> round(float(st.Normal(0.0, 1.0).log_prob(0.0)), 4)
    -0.9189
    """

    loc: Float[Array, "*#batch"]
    """The means."""
    scale: Float[Array, "*#batch"]
    """The standard deviations."""
    has_rsample: ClassVar[bool] = True

    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        self.loc = as_real(loc, "loc")
        self.scale = in_range(scale, "scale", lambda x: x < 0, "at least 0")
        try:
            jnp.broadcast_shapes(self.loc.shape, self.scale.shape)
        except ValueError:
            raise ValueError(
                f"`loc` and `scale` must broadcast, got {self.loc.shape} and {self.scale.shape}."
            ) from None

    @property
    def _shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.loc.shape, self.scale.shape)

    @usual_promotion()
    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Draws along leading axes of `shape`, differentiable in `loc` and `scale`."""
        shape = (*as_shape(shape), *self._shape)
        noise = jax.random.normal(key, shape, jnp.result_type(self.loc, self.scale))
        return self.loc + self.scale * noise

    def entropy(self) -> Float[Array, "*batch"]:
        """The entropy of each variable, in nats."""
        return jnp.broadcast_to(
            jnp.log(self.scale) + math.log(2 * math.pi * math.e) / 2, self._shape
        )

    @usual_promotion()
    def log_prob(self, value: ArrayLike) -> Float[Array, "*batch"]:
        """The log-density of each entry. With a `scale` of 0, it is -inf except at `loc`."""
        residual, is_point = as_real(value, "value") - self.loc, self.scale == 0
        scale = jnp.where(is_point, 1, self.scale)
        density = -0.5 * ((residual / scale) ** 2 + math.log(2 * math.pi)) - jnp.log(scale)
        at_point = jnp.where(residual == 0, jnp.inf, jax.lax.stop_gradient(density) - jnp.inf)
        return jnp.where(is_point, at_point, density)
