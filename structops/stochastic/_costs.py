"""What a model calls to add a cost or a bound, and to report a value."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from structops._core.arrays import usual_promotion
from structops.stochastic._checks import as_real, as_scalar
from structops.stochastic._trace.program import Cost, Kind, Report, Site
from structops.stochastic._trace.tracing import Layout, Mode, Scope, current_scope


def add_cost(cost: ArrayLike, name: str | None = None, *, credit: bool = True) -> None:
    """Add a scalar to the total whose expectation is estimated.

    A cost is credited only to the draws that it descends from, so add independent terms one by
    one: that keeps down both variance and work. `name` labels the cost in `describe` and among the
    reports.

    With `credit=False` the cost is differentiated directly, as written, and the probabilities of
    the draws count as constants. That suits a critic's error, which should not train the policy.
    Derivatives still pass through a reparameterised sample, unless `lax.stop_gradient` stops them.

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss():
    ...     st.add_cost(4 * st.sample("z", st.Bernoulli(probs=0.25), st.Enumerate()))
    ...     st.add_cost(2.0, name="fee")
    >>> float(loss(key=jax.random.key(0)))
    3.0
    """
    scope = current_scope("add_cost")
    _check_name(name, optional=True)
    if not isinstance(credit, bool):
        raise TypeError(f"`credit` must be True or False, got {credit!r}.")
    hint = " Sum it, or add one cost for each member of a `st.plate`."
    scope.emit(Cost(name, credited=credit), [_scaled(scope, as_scalar(cost, "cost", hint))], [])


def record_cost(
    scope: Scope, cost: Array, name: str | None = None, control_of: Site | None = None
) -> None:
    scope.emit(Cost(name, control_of), [_scaled(scope, cost)], [])


@usual_promotion()
def _scaled(scope: Scope, cost: Array) -> Array:
    if scope.scale is not None:
        cost = cost * scope.scale
    return cost if scope.live is None else jnp.where(scope.live, cost, 0)


def _check_name(name: object, optional: bool = False) -> None:
    if not (isinstance(name, str) or (optional and name is None)):
        raise TypeError(f"`name` must be a string, got {name!r}.")


def report(name: str, value: PyTree[ArrayLike]) -> None:
    """Ask for the expectation of `value`, which `st.expectation(fn, reports=True)` returns.

    The samples are weighed as they are for a cost. The result has one leading axis for each plate
    and scan around, outermost first. It is zero for a masked member, `total` doesn't scale it, and
    it carries no gradient.

    >>> import jax
    >>> from structops import stochastic as st
    >>> def model():
    ...     st.report("mean", st.sample("z", st.Bernoulli(logits=3.0), st.Enumerate()))
    >>> _, reports = st.expectation(model, reports=True)(key=jax.random.key(0))
    >>> round(float(reports["mean"]), 3)
    0.953
    """
    scope = current_scope("report")
    _check_name(name)
    layout = Layout(lambda _: True)
    arrays = [jax.lax.stop_gradient(as_real(x, "value")) for x in layout.split(value)]
    scope.emit(Report(name, layout.join), arrays, [])


@usual_promotion()
def importance_bound(axis: str, log_weight: ArrayLike, *, name: str | None = None) -> None:
    """Add `-log(mean(exp(log_weight)))`, over the draws of a site, shared axis or scan, as a cost.

    With `log_weight = log p(x, z) - log q(z)`, that is the negative importance-weighted bound. A
    `Score` site gets a baseline for each draw: the bound with that draw's weight replaced by the
    geometric mean of the others. See Mnih and Rezende (2016), "Variational inference for Monte
    Carlo objectives" (VIMCO). `name` labels the cost, as in `add_cost`.

    >>> import jax
    >>> from structops import stochastic as st
    >>> @st.expectation
    ... def loss(logit):
    ...     q, p = st.Bernoulli(logits=logit), st.Bernoulli(probs=0.5)
    ...     z = st.sample("z", q, st.Score(n=8))
    ...     st.importance_bound("z", p.log_prob(z) - 2.0 - q.log_prob(z))
    >>> round(float(loss(0.0, key=jax.random.key(0))), 4)
    2.0
    """
    scope = current_scope("importance_bound")
    _check_name(name, optional=True)
    draws = scope.names.sample_axis(axis, "axis")
    if scope.mode is Mode.SUM or draws.kind is not Kind.DRAWS:
        raise ValueError(
            f"`axis` must hold independent draws, such as those of `st.Score` or `st.Reparam`, but "
            f"{axis!r} holds weighted outcomes. For the exact likelihood, use `st.marginal`."
        )
    log_weight = as_scalar(log_weight, "log_weight", " Sum it over the site's variables.")
    if draws.size == 1:
        return record_cost(scope, -log_weight, name)
    (logs,) = scope.gather(draws, [log_weight])
    cost = math.log(draws.size) - jax.nn.logsumexp(logs)
    terms = jnp.append(cost, _vimco_baselines(jax.lax.stop_gradient(logs)))
    scope.emit(Cost(name, bound=draws), [_scaled(scope, terms), log_weight], [])


def _vimco_baselines(logs: Float[Array, "n"]) -> Float[Array, "n"]:
    """The cost without each draw. Subtracting its share from a total would cancel."""
    n = len(logs)
    before = lambda x, empty: jnp.pad(x[:-1], (1, 0), constant_values=empty)
    sums, totals = [], []
    for way in (1, -1):
        sums.append(before(jnp.cumsum(logs[::way]), 0)[::way])
        totals.append(before(jax.lax.cumlogsumexp(logs[::way]), -jnp.inf)[::way])
    total = jnp.logaddexp(jnp.logaddexp(*totals), sum(sums) / (n - 1))
    return jnp.where(jnp.isfinite(total), math.log(n) - total, 0)
