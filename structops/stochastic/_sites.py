"""What a model calls to draw a sample or a key, and to gather a site's samples."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from structops._core.arrays import as_size, usual_promotion
from structops.stochastic._checks import as_real, as_scalar
from structops.stochastic._costs import record_cost
from structops.stochastic._distributions.foreign import adopt, is_finite, table_of
from structops.stochastic._distributions.support import is_confined
from structops.stochastic._estimators.base import Draw, Estimator, Outcomes
from structops.stochastic._estimators.finite import Enumerate, list_outcomes
from structops.stochastic._estimators.monte_carlo import Reparam, Score
from structops.stochastic._trace.program import Axis, Kind, Noise, Site
from structops.stochastic._trace.tracing import (
    Layout,
    Mode,
    Names,
    Scope,
    current_scope,
    trace,
    type_of,
)


@usual_promotion()
def sample(
    name: str, distribution: Any, estimator: Estimator | None = None, *, axis: str | None = None
) -> PyTree[Array]:
    """One draw from `distribution`, as an ordinary array.

    The rest of the model runs once for each sample that the estimator takes at this site.

    `distribution` is any object with `sample(key)` and `log_prob(value)`. The default estimator is
    `Reparam()` if it has a true `has_rsample` and no cost jumps as the draw moves, and `Score()`
    otherwise.

    A cost that depends on two sites is evaluated for every pair of their samples. Sites that name
    the same `axis` are instead drawn once for each index of it. That is a new name, or the name of
    an earlier site or scan.

    >>> import jax
    >>> from structops import stochastic as st
    >>> def model():
    ...     a = st.sample("a", st.Normal(0.0, 1.0), st.Reparam(n=4))
    ...     b = st.sample("b", st.Normal(0.0, 1.0), st.Reparam(n=3))
    ...     c = st.sample("c", st.Normal(0.0, 1.0), axis="a")
    ...     return None, (a + b, a + c)
    >>> _, (crossed, paired) = st.expectation(model, has_aux=True)(key=jax.random.key(0))
    >>> crossed.shape, paired.shape
    ((4, 3), (4,))
    """
    scope = current_scope("sample")
    scope.names.claim(name, "site")
    distribution = adopt(distribution, "distribution")
    may_score = False
    if estimator is None:
        is_pathwise = getattr(distribution, "has_rsample", False) and name not in scope.names.scored
        estimator = Reparam() if is_pathwise else Score()
        may_score = is_pathwise and scope.beam is None
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"The `estimator` of site {name!r} must be an instance of `st.Estimator`, such as "
            f"`st.Score(n=4)`, got {estimator!r}."
        )
    if scope.mode is Mode.SIMULATE:
        return _drawn(scope, name, distribution, _Plain(), axis)
    if scope.mode is Mode.SUM:
        if not is_finite(distribution):
            raise TypeError(
                f"Site {name!r} can't be summed out: it needs a Bernoulli, a Categorical, or a "
                f"distribution with `enumerate_support`, got `{type(distribution).__name__}`. "
                "Sample it in an `st.expectation` around, and pass its value in."
            )
        return _listed(scope, name, distribution, None, axis)
    if scope.beam is not None and is_finite(distribution):
        return _searched(scope, scope.beam, name, distribution, estimator)
    if type(estimator) is Enumerate and axis is None:
        return _listed(scope, name, distribution, estimator, None)
    return _drawn(scope, name, distribution, estimator, axis, may_score)


class _Plain(Estimator):
    """One draw, with no weight."""

    def draw(self, distribution: Any, key: PRNGKeyArray) -> Draw:
        return Draw(distribution.sample(key))


def _listed(
    scope: Scope, name: str, distribution: Any, estimator: Enumerate | None, shared: str | None
) -> PyTree[Array]:
    """A site with an axis for all its outcomes, which may be summed out."""
    layout, has_zeros = Layout(eqx.is_array_like), []

    def outcomes(key: PRNGKeyArray) -> list[Any]:
        if estimator is not None:
            table = estimator._table(distribution, key)
        else:
            table = table_of(Enumerate(), distribution, key)
            factors, k = table.probs.shape
            if k**factors > scope.budget:
                raise ValueError(
                    f"Site {name!r} has {k}**{factors} joint outcomes, over the `budget` of "
                    f"{scope.budget:,}. Put independent variables in a `st.plate`."
                )
        values, listing = list_outcomes(table)
        if scope.live is not None:
            listing = listing._replace(weights=jnp.where(scope.live, listing.weights, 0))
        has_zeros.append(table.has_zeros)
        return [*layout.split(values), *listing]

    traced = trace(outcomes, [scope.key_type])
    size = traced.types[-1].shape[0]
    if size == 1 and estimator is not None:
        return _drawn(scope, name, distribution, estimator, None)
    axis = scope.names.sample_axes[name] = scope.names.new_axis(
        name, size, Kind.OUTCOMES, listed=True
    )
    if shared is not None:
        scope.names.sample_axes.setdefault(shared, axis)
    label = type(distribution).__name__ + (" by Enumerate" if estimator else ", summed out")
    salt = scope.names.salt(name)
    site = Site(name, label, salt, axis, traced.body, layout.join, True, has_zeros=has_zeros[0])
    types = [type_of(x, x.shape[1:]) for x in traced.types[:-3]]
    return layout.join(scope.emit(site, traced.closed, types))


def _searched(
    scope: Scope, beam: Axis, name: str, distribution: Any, estimator: Estimator
) -> PyTree[Array]:
    """A finite site whose values a scan's beam search chooses."""
    if not scope.in_beam_step:
        raise ValueError(
            f"Site {name!r} is in a plate or scan within scan {beam.name!r}, which samples without "
            "replacement. Sample all its variables at one site of the step itself, or put the "
            "plate around the scan."
        )
    layout = Layout(eqx.is_array_like)
    table = table_of(estimator, distribution, jax.random.key(0))
    log_probs = table.log_probs
    if scope.live is not None:
        # A masked member must choose no impossible outcome either, whose cost may not be finite.
        spare = jnp.where(jnp.isnan(log_probs), -math.log(log_probs.shape[-1]), log_probs)
        log_probs = jnp.where(scope.live, log_probs, jax.lax.stop_gradient(spare))
    choices = jax.ShapeDtypeStruct(log_probs.shape[:1], jnp.int32)
    traced = trace(lambda choices: [*layout.split(table.value(choices)), log_probs], [choices])
    label = f"{type(distribution).__name__} by beam search"
    site = Site(name, label, scope.names.salt(name), beam, traced.body, layout.join, searched=True)
    scope.names.sample_axes[name] = beam
    return layout.join(scope.emit(site, traced.closed, [*map(type_of, traced.types[:-1])]))


def _drawn(
    scope: Scope,
    name: str,
    distribution: Any,
    estimator: Estimator,
    axis: str | None,
    may_score: bool = False,
) -> PyTree[Array]:
    """A site whose estimator chooses its samples."""
    layout = Layout(eqx.is_array_like)
    found: dict[str, Any] = {"num_real": estimator._num_real, "may_score": may_score}
    found["has_zeros"] = estimator._shows_impossible(distribution)
    found["is_continuous"] = estimator._relaxes or not is_finite(distribution)
    found["is_confined"] = is_confined(distribution)

    def draw(key: PRNGKeyArray) -> list[Any]:
        result = estimator.draw(distribution, key)
        if isinstance(result, Draw):
            values, control = layout.split(result.value), result.control
            weight = None if result.ratio is None else as_scalar(result.ratio, "Draw.ratio")
            control = None if control is None else as_scalar(control, "Draw.control")
            found.update(kind=Kind.DRAWS, size=as_size(getattr(estimator, "n", 1), "`n`", 1))
        elif isinstance(result, Outcomes):
            values, weight, control = layout.split(result.values), _weights(result), None
            found.update(kind=Kind.OUTCOMES, size=len(weight))
            if len(weight) == 1:
                values, weight = [x[0] for x in values], weight[0]
        else:
            raise TypeError(
                f"`{type(estimator).__name__}.draw` must return a `st.Draw` or `st.Outcomes`, got "
                f"{type(result).__name__}."
            )
        if weight is not None and scope.live is not None:
            weight = jnp.where(scope.live, weight, int(isinstance(result, Draw)))
        found.update(has_weight=weight is not None, has_control=control is not None)
        return values + [x for x in (weight, control) if x is not None]

    traced = trace(draw, [scope.key_type])
    own = _sample_axis(scope.names, name, axis, found.pop("size"), found.pop("kind"))
    label = f"{type(distribution).__name__} by {type(estimator).__name__}"
    site = Site(name, label, scope.names.salt(name), own, traced.body, layout.join, **found)
    if scope.beam is not None and (site.has_weight or site.has_control or own.size > 1):
        raise ValueError(
            f"Site {name!r} ({label}) is in scan {scope.beam.name!r}, which samples without "
            "replacement, so it must be finite or take one draw by `st.Reparam`."
        )
    types = [type_of(x) for x in traced.types]
    if site.has_weight:
        del types[-1 - site.has_control]
    if own.kind is Kind.OUTCOMES and own.size > 1:
        types = [type_of(x, x.shape[1:]) for x in types]
    outputs = list(scope.emit(site, traced.closed, types))
    if site.has_control:
        record_cost(scope, outputs.pop(), control_of=site)
    return layout.join(outputs)


def _weights(outcomes: Outcomes) -> Array:
    weights = as_real(outcomes.weights, "Outcomes.weights")
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(outcomes.values)]
    if weights.ndim != 1 or not weights.size or any(s[:1] != weights.shape for s in shapes):
        raise ValueError(
            "`Outcomes` must have one weight for each leading index of its values, and at least "
            f"one, got weights of shape {weights.shape} and values of shapes {shapes}."
        )
    return weights


def _sample_axis(names: Names, site: str, shared: str | None, size: int, kind: Kind) -> Axis:
    if shared is None or shared == site:
        axis = names.new_axis(site, size, kind)
    elif shared in names.sample_axes:
        axis = names.sample_axes[shared]
    else:
        names.claim(shared, "sample axis")
        axis = names.sample_axes[shared] = names.new_axis(shared, size, kind)
    if shared is not None and Kind.OUTCOMES in (kind, axis.kind):
        raise ValueError(
            f"Site {site!r} cannot share the axis {shared!r}: only estimators of independent draws "
            "can, such as `st.Score` and `st.Reparam`."
        )
    if size not in (1, axis.size):
        raise ValueError(
            f"Site {site!r} shares the axis {shared!r} of {axis.size} samples, so its estimator's "
            f"`n` must be {axis.size} or be left out, got {size}."
        )
    names.sample_axes[site] = axis
    return axis


def key() -> PRNGKeyArray:
    """A fresh key, for noise whose distribution has no parameters to learn, such as dropout's.

    It differs with each call, plate member, scan step and trajectory. The samples of one site
    share it, so their costs differ only by the samples.

    >>> import jax
    >>> from structops import stochastic as st
    >>> model = lambda: (None, st.plate("data", lambda: jax.random.normal(st.key()), size=3)())
    >>> _, noise = st.expectation(model, has_aux=True)(key=jax.random.key(0))
    >>> len(set(noise.tolist()))
    3
    """
    scope = current_scope("key")
    if scope.mode is Mode.SUM:
        raise RuntimeError(
            "`st.key` was called in a model that is summed out exactly, which has no key. Pass a "
            "key to the model as an argument."
        )
    return scope.emit(Noise(scope.names.salt("")), [], [scope.key_type])[0]


def gather(name: str, value: PyTree[ArrayLike]) -> PyTree[Array]:
    """`value` at every sample of a site, a shared axis or a scan, along a new leading axis.

    A cost made from the result is a function of all the samples together, and its derivatives stay
    unbiased. It has no leave-one-out baseline along that axis, and the draws must be independent.
    For an importance-weighted bound, `importance_bound` has less variance.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def importance_weighted_bound(loc):
    ...     q = st.Normal(loc, 1.0)
    ...     z = st.sample("z", q, st.Reparam(n=8))
    ...     log_weights = st.gather("z", st.Normal(0.0, 1.0).log_prob(z) - q.log_prob(z))
    ...     return jax.nn.logsumexp(log_weights) - jnp.log(8)
    >>> abs(float(importance_weighted_bound(0.0, key=jax.random.key(0)))) < 1e-6
    True
    """
    scope = current_scope("gather")
    axis = scope.names.sample_axis(name, "name")
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, value))
    return jax.tree.unflatten(structure, scope.gather(axis, leaves))
