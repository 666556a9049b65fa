"""What estimators need from a distribution, also where another library made it."""

import copy
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from structops._core.errors import guarded
from structops.stochastic._checks import as_real, differentiable_to
from structops.stochastic._distributions.elementwise import Bernoulli, Categorical, Normal, Table
from structops.stochastic._distributions.multivariate_normal import MultivariateNormal
from structops.stochastic._estimators.base import Estimator, unsuitable
from structops.stochastic._trace.lineage import CONSTANT, Lineage, read, through
from structops.stochastic._trace.logits import off_zero
from structops.stochastic._trace.nested import Rewrite, bind_in_context
from structops.stochastic._trace.program import Axis, Kind


def adopt(distribution: Any, name: str) -> Any:
    """Check that `distribution` is one, and mend what is known to bias its gradients."""
    has_methods = all(callable(getattr(distribution, m, None)) for m in ("sample", "log_prob"))
    if isinstance(distribution, type) or not has_methods:
        raise TypeError(
            f"`{name}` must be an object with `sample(key)` and `log_prob(value)`, got "
            f"{distribution!r}."
        )
    return _mended(distribution)


def _mended(part: Any) -> Any:
    """NumPyro's distributions, at any depth, with the density of their sampler as `log_prob`."""
    if type(part) in (list, tuple):
        return type(part)(map(_mended, part))
    kinds = {c.__name__ for c in type(part).__mro__ if c.__module__.startswith("numpyro.")}
    if "Distribution" not in kinds:
        return part
    if "Unit" in kinds:
        raise TypeError("NumPyro's `Unit` draws nothing. Add its factor with `st.add_cost`.")
    # These score observations by a mask or a CDF, but draw from the distribution inside.
    if any(kind == "MaskedDistribution" or "Censored" in kind for kind in kinds):
        return _mended(part.base_dist.expand(part.batch_shape))
    part = copy.copy(part)
    fields = vars(part)
    for name, value in fields.items():
        if name.endswith("logits") and value is not None:
            fields[name] = off_zero(as_real(value, name))
        elif name == "log_density" and "Delta" in kinds:
            fields[name] = jnp.zeros_like(value)
        else:
            fields[name] = _mended(value)
    return part


def fixed_sample(distribution: Any, key: PRNGKeyArray) -> Any:
    """A sample with no derivative, for an estimator whose weight shows a NaN parameter anyway."""
    if type(distribution) in (Bernoulli, Categorical, Normal):
        fixed = jax.lax.stop_gradient(distribution)
        return getattr(fixed, "_unchecked_sample", fixed.sample)(key)
    # Stopping only the result would still differentiate the sampler, which JAX may fail to do.
    traced, like = jax.make_jaxpr(lambda: distribution.sample(key), return_shape=True)()
    arrays = jax.core.eval_jaxpr(traced.jaxpr, jax.lax.stop_gradient(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def pathwise_sample(estimator: Estimator, distribution: Any, key: PRNGKeyArray) -> Any:
    """A sample that is differentiable in the distribution's parameters."""
    sample = getattr(distribution, "rsample", distribution.sample)
    declared = getattr(distribution, "has_rsample", None)
    if not (_seems_pathwise(sample, key) if declared is None else declared):
        needs = "a distribution whose samples are differentiable in its parameters"
        raise unsuitable(estimator, distribution, needs, "Use `st.Score`.")
    if isinstance(distribution, Normal | MultivariateNormal):
        return sample(key)
    return _with_guarded_gammas(sample, key)


def _with_guarded_gammas(sample: Any, key: PRNGKeyArray) -> Any:
    """JAX differentiates a gamma variable once in its concentration, and fails obscurely after."""
    traced, like, static = eqx.filter_make_jaxpr(lambda: sample(key))()
    message = (
        "A sample that is made from gamma variables, as those of Gamma, Beta, Dirichlet and "
        "Student's t are, has no second derivative in its concentration. For higher derivatives, "
        "give that site the estimator `st.Score()`."
    )
    guard = lambda eqn, x, _: bind_in_context(eqn, [x[0], *differentiable_to(1, message, [x[1]])])
    is_gamma = lambda eqn: eqn.primitive.name == "random_gamma"
    arrays = Rewrite(is_gamma, guard, lambda eqn: eqn.primitive.name == "jit").run(traced, None)
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(like), arrays), static)


def _seems_pathwise(sample: Any, key: PRNGKeyArray) -> bool:
    """Whether the samples are floats that depend differentiably on the traced parameters.

    If no parameter is traced, it is enough that they are floats.
    """
    traced = jax.make_jaxpr(lambda: sample(key))()
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.inexact)
    if not all(map(is_float, traced.out_avals)):
        return False
    where = [i for i, x in enumerate(traced.consts) if isinstance(x, jax.core.Tracer)]
    parameters = {i: traced.consts[i] for i in where if is_float(traced.consts[i])}

    def resample(parameters: dict[int, Array]) -> list[Array]:
        consts = [parameters.get(i, x) for i, x in enumerate(traced.consts)]
        return jax.core.eval_jaxpr(traced.jaxpr, consts)

    jaxpr = jax.make_jaxpr(lambda t: jax.jvp(resample, (parameters,), (t,))[1])(parameters).jaxpr
    tangent = Lineage(frozenset([Axis("tangent", 1, Kind.DRAWS, 0)]))
    lineages = dict.fromkeys(jaxpr.invars, tangent)
    for eqn in jaxpr.eqns:
        lineages.update(zip(eqn.outvars, through(eqn, read(lineages, eqn.invars), {}), strict=True))
    return not parameters or CONSTANT not in read(lineages, jaxpr.outvars)


def _without_events(distribution: Any) -> Any:
    while hasattr(distribution, "reinterpreted_batch_ndims"):
        distribution = distribution.base_dist
    return distribution


def is_finite(distribution: Any) -> bool:
    base = _without_events(distribution)
    is_listed = getattr(base, "has_enumerate_support", hasattr(base, "enumerate_support"))
    return isinstance(base, Bernoulli | Categorical) or bool(is_listed)


def has_probs(distribution: Any) -> bool:
    """Whether it is finite and was given probabilities, which may be 0 and have derivatives."""
    if isinstance(distribution, Bernoulli | Categorical):
        return not distribution._is_logit
    return _with_probs(_without_events(distribution)) is not None


def _with_probs(base: Any) -> Any:
    """Our class for a distribution of NumPyro's whose `log_prob` rounds a probability of 0 up."""
    if not type(base).__module__.startswith("numpyro."):
        return None
    if type(base).__name__ == "ExpandedDistribution":
        return _with_probs(base.base_dist)
    return {"BernoulliProbs": Bernoulli, "CategoricalProbs": Categorical}.get(type(base).__name__)


def table_of(estimator: Estimator, distribution: Any, key: PRNGKeyArray) -> Table:
    """The factors of a finite distribution."""
    if isinstance(distribution, Bernoulli | Categorical):
        return distribution._table()
    base = _without_events(distribution)
    if not is_finite(base):
        needs = "a finite distribution: a Bernoulli, a Categorical, or one with `enumerate_support`"
        raise unsuitable(estimator, distribution, needs, "Use `st.Score` or `st.Reparam`.")
    # The support lists the choices of one factor, and its size may rest on concrete parameters.
    with jax.ensure_compile_time_eval():
        support = jnp.asarray(base.enumerate_support())
    like = jax.eval_shape(base.sample, key)
    support = jax.vmap(lambda x: jnp.broadcast_to(x, like.shape).astype(like.dtype))(support)
    if own := _with_probs(base):
        probs = getattr(base, "base_dist", base).probs
        shape = (*like.shape, *jnp.shape(probs)[-1:]) if own is Categorical else like.shape
        table = own(probs=jnp.broadcast_to(probs, shape))._table()
        return table._replace(value=lambda choices: choices.reshape(like.shape).astype(like.dtype))
    log_probs = as_real(jax.vmap(base.log_prob)(support), "log_prob")
    k, *batch = log_probs.shape
    factors = math.prod(batch)
    support = support.reshape(k, factors, *like.shape[len(batch) :])
    value = lambda choices: support[choices, jnp.arange(factors)].reshape(like.shape)
    log_probs = log_probs.reshape(k, factors).T
    total = jax.lax.stop_gradient(jnp.exp(log_probs).sum(-1))
    message = (
        f"The probabilities over `{type(base).__name__}.enumerate_support()` must sum to 1 for "
        "each entry of `log_prob`."
    )
    return Table.from_logs(guarded(log_probs, abs(total - 1) > 1e-2, message), value)
