"""The values that another library's distribution can draw. Those of our own never move."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from structops._core.arrays import is_traced
from structops.stochastic._checks import differentiable_to
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical, Normal
from structops.stochastic._distributions.multivariate_normal import MultivariateNormal
from structops.stochastic._trace.smoothness.formulas import moving_support


def _declared(distribution: Any) -> Any:
    """The constraint on each variable, where a distribution has one as NumPyro's do."""
    try:
        support: Any = getattr(distribution, "support", None)
    except NotImplementedError:
        return None
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return (
        support if hasattr(support, "event_dim") and "ependent" not in repr(type(support)) else None
    )


def is_confined(distribution: Any) -> bool:
    """Whether its draws may be kept to a range."""
    if isinstance(distribution, Normal | MultivariateNormal):
        return False
    return type(_declared(distribution)).__name__ != "_Real"


def is_outside(distribution: Any, value: Any) -> Bool[Array, ""]:
    """Whether `value` is outside the support that the distribution declares."""
    support = _declared(distribution)
    if support is None or not is_confined(distribution):
        return jnp.zeros((), bool)
    return ~jnp.all(support(value))


def reaches_beyond(distribution: Any, other: Any) -> Bool[Array, ""]:
    """Whether the declared bounds of `distribution` are wider than those of `other`."""
    ours, theirs, beyond = _declared(distribution), _declared(other), jnp.zeros((), bool)
    if isinstance(distribution, Normal | MultivariateNormal) or not is_confined(distribution):
        ours = None
    elif not (hasattr(ours, "lower_bound") or hasattr(ours, "upper_bound")):
        return beyond
    for name, sign in ("lower_bound", -1), ("upper_bound", 1):
        bound, limit = (sign * getattr(x, name, sign * jnp.inf) for x in (ours, theirs))
        beyond |= jnp.any(bound > limit)
    return beyond


def on_fixed_support(distribution: Any, key: PRNGKeyArray, value: PyTree[Array]) -> PyTree[Array]:
    """`value` with no derivative, and a refusal of any in what moves the distribution's support.

    A density's derivatives know nothing of the probability that a moving end takes in.
    """
    value = jax.lax.stop_gradient(value)
    if isinstance(distribution, Bernoulli | Categorical | Normal | MultivariateNormal):
        return value
    moving = moving_support(jax.make_jaxpr(lambda key: distribution.sample(key))(key))
    moving += filter(is_traced, jax.tree.leaves(_declared(distribution)))
    if not moving:
        return value
    message = (
        f"The support of `{type(distribution).__name__}` moves with what is being differentiated, "
        "so `st.Score`, `st.LAX` and `st.Importance` would be biased. Use `st.Reparam` with a cost "
        "that has no jump, or draw from a distribution with a fixed support and transform the draw."
    )
    leaves, structure = jax.tree.flatten(value)
    return jax.tree.unflatten(
        structure, differentiable_to(0, message, leaves + moving)[: len(leaves)]
    )
