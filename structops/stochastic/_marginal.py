"""Summing out, maximising over, or drawing every site of a model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from structops._core.arrays import as_size, usual_promotion
from structops._core.errors import guarded
from structops.stochastic._expectation import as_key, trace_model, unwrap
from structops.stochastic._trace.analysis import Analysis, analyse
from structops.stochastic._trace.evaluation import Evaluation
from structops.stochastic._trace.named import Named, call_named
from structops.stochastic._trace.program import Cost, Kind, Site, ordered
from structops.stochastic._trace.segments.places import as_result, keys_at, places_among
from structops.stochastic._trace.summing.elimination import Elimination, log_sum, tables_of
from structops.stochastic._trace.summing.factors import Factor, best_of, draw_of
from structops.stochastic._trace.tracing import Mode, Traced


def marginal(fn: Callable[..., Any], *, budget: int = 2**24) -> Callable[..., Float[Array, ""]]:
    """Turn a model with finite sites into `-log E[exp(-total cost)]`, computed exactly.

    With costs that are negative log-likelihoods, that is the negative log marginal likelihood. The
    result takes `fn`'s arguments and no key, and may be a cost inside `expectation`. Every site is
    enumerated, whatever estimator it names, and summed out in log space. The work is linear in the
    members of a plate and in the steps of a scan, whose carry may remember no more than its own
    step's draws. `budget` bounds the joint outcomes of any one factor.

    A plate's `total` multiplies each member's result after its own sites are summed out.

    >>> import jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> @st.marginal
    ... def mixture(means, xs):
    ...     def one(x):
    ...         z = st.sample("z", st.Categorical(probs=[0.5, 0.5]))
    ...         st.add_cost(-st.Normal(means[z], 1.0).log_prob(x))
    ...     st.plate("data", one)(xs)
    >>> round(float(mixture(jnp.array([-1.0, 1.0]), jnp.zeros(2))), 4)
    2.8379
    """
    budget = as_size(budget, "`budget`", 1)
    model, has_aux, _ = unwrap(fn)

    @functools.wraps(model, updated=())
    def negative_log(*args: Any, **kwargs: Any) -> Float[Array, ""]:
        traced, evaluation, tables = _factors(lambda: model(*args, **kwargs), has_aux, budget, None)
        loss = -log_sum(traced.body, evaluation.analysis, tables)
        return evaluation.checked(loss, lambda x: x > -jnp.inf, traced.closed)

    vars(negative_log).update(_model=(model, has_aux, Mode.SUM))
    return negative_log


def most_likely(fn: Callable[..., Any], *, budget: int = 2**24) -> Callable[..., dict[str, PyTree]]:
    """Turn a model with finite sites into the values that maximise `p(z) exp(-total cost)`.

    The result takes `fn`'s arguments, and gives a dict by site. A site's values have one leading
    axis for each plate and scan around it, outermost first, and are zero for a masked member. Those
    of a site among a segment's elements are a `Ragged`. For a hidden Markov model this is the
    Viterbi path. The limits are those of `marginal`, whose result may be given as `fn`.

    >>> import jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> def chain(ys):
    ...     def step(state, y):
    ...         state = st.sample("state", st.Bernoulli(probs=0.1 + 0.8 * state))
    ...         st.add_cost((y - state) ** 2 * 2)
    ...         return state, None
    ...     st.scan("time", step, 0.0, ys)
    >>> st.most_likely(chain)(jnp.array([0.0, 1.0, 1.0, 0.0, 1.0, 1.0]))["state"].tolist()
    [0.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """
    budget = as_size(budget, "`budget`", 1)
    model, has_aux, _ = unwrap(fn)

    def decode(*args: Any, **kwargs: Any) -> dict[str, PyTree]:
        return _chosen("most_likely", lambda: model(*args, **kwargs), has_aux, budget, None)

    return decode


def sample_posterior(
    fn: Callable[..., Any], *, budget: int = 2**24
) -> Callable[..., dict[str, PyTree]]:
    """Turn a model with finite sites into an exact joint draw from `p(z) exp(-total cost)`.

    The result takes `fn`'s arguments and `key=`, and gives a dict by site, as `most_likely` does.
    The sites are summed out as by `marginal`, and then drawn in the opposite order, each given
    those before. For more draws, `vmap` over keys. For a hidden Markov model this is the method of
    Chib (1996), "Calculating posterior distributions and modal estimates in Markov mixture models".

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> def coin():
    ...     st.add_cost(-jnp.log(3.0) * st.sample("z", st.Bernoulli(probs=0.5)))
    >>> keys = jax.random.split(jax.random.key(0), 20_000)
    >>> draws = jax.jit(jax.vmap(lambda key: st.sample_posterior(coin)(key=key)))(keys)
    >>> round(float(draws["z"].mean()), 2)
    0.75
    """
    budget = as_size(budget, "`budget`", 1)
    model, has_aux, _ = unwrap(fn)

    def draw(*args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> dict[str, PyTree]:
        key = as_key(key, "`st.sample_posterior`")
        return _chosen("sample_posterior", lambda: model(*args, **kwargs), has_aux, budget, key)

    return draw


@usual_promotion()
def _noise(site: Site, analysis: Analysis, records: Any, key: PRNGKeyArray) -> Factor:
    around = analysis.around(site)
    steps = {t: Named(jnp.arange(t.size), (t,)) for t in around if t.kind is Kind.TIME}
    plates, places = ordered(analysis.plates[site]), places_among(around, records)
    keys = keys_at(key, np.uint32(site.salt), steps, plates, places).spread(around)
    dtype = records[site, "logs"].array.dtype
    noise = call_named(lambda key: jax.random.gumbel(key, (site.axis.size,), dtype), keys)
    return Factor(noise.bind(site.axis), is_noise=True)


def _chosen(
    caller: str, model: Callable[[], Any], has_aux: bool, budget: int, key: PRNGKeyArray | None
) -> dict[str, PyTree]:
    """The best values of the sites, or with a key, a draw of them."""
    traced, evaluation, tables = _factors(model, has_aux, budget, {})
    analysis, records = evaluation.analysis, evaluation.records
    sites = [node for node in tables if isinstance(node, Site)]
    values = [evaluation.masked(site, records[site, "values"]) for site in sites]
    for node, table in tables.items():
        if isinstance(table, list):
            table = [Factor(factor.as_logs(), None, factor.site) for factor in table]
        elif node[1] == "scale":  # A member's values don't depend on its scale.
            table = Named(jnp.ones_like(table.array), table.axes)
        if key is not None and isinstance(node, Site):
            table.append(_noise(node, analysis, records, key))
        tables[node] = jax.lax.stop_gradient(table)
    elimination = Elimination(analysis, best_of if key is None else draw_of)

    def total(probes: list[Named]) -> Float[Array, ""]:
        marked = {s: [*tables[s], Factor(x)] for s, x in zip(sites, probes, strict=True)}
        return elimination.total(traced.body, tables | marked).array

    # The derivative in a term added at a site is 1 at the chosen outcome, and else 0.
    zero = Named(jnp.zeros((), jnp.float32))
    probes = [zero.spread(a for x in arrays for a in x.axes) for arrays in values]
    score, marks = jax.value_and_grad(total)(probes)
    found = [[_marked(x, mark) for x in arrays] for arrays, mark in zip(values, marks, strict=True)]
    message = f"`st.{caller}` found no values with a positive probability and a finite cost."
    found = guarded(jax.lax.stop_gradient(found), ~jnp.isfinite(score), message)
    return {
        site.name: site.join([as_result(x, records) for x in arrays])
        for site, arrays in zip(sites, found, strict=True)
    }


def _marked(value: Named, mark: Named) -> Named:
    """The value at the one outcome where `mark` is 1, or zero if there is none."""
    for axis in ordered(axis for axis in mark.axes if axis.listed):
        others = [other for other in mark.axes if other.listed and other is not axis]
        value = value.take(axis, mark.reduce(jnp.max, others).reduce(_argmax, [axis]))
    return value


def _argmax(array: Array, axis: tuple[int]) -> Array:
    return array.argmax(axis[0])


def _factors(
    model: Callable[[], Any], has_aux: bool, budget: int, given: dict[str, Any] | None
) -> tuple[Traced, Evaluation, dict[Any, Any]]:
    """Run a model for all outcomes, and give each site's probabilities and each cost as factors."""
    key = jax.random.key(0)  # Only its type is read.
    traced, _, _ = trace_model(model, has_aux, key, Mode.SUM, budget)
    analysis = analyse(traced.body, budget, eliminates=True, follows_scans=True)
    sites = [node for node in analysis.parents if isinstance(node, Site)]
    costs = [node for node in analysis.parents if isinstance(node, Cost)]
    for node in sites + costs:
        credits = analysis.weighted_credits(node)
        if credits and isinstance(node, Cost) and not node.credited:
            raise ValueError(
                f"A cost with `credit=False` descends from site {credits[0].site.name!r}, which is "
                "summed out together with its costs. Add it in an `st.expectation` instead."
            )
    evaluation = Evaluation(analysis, key, given)
    evaluation.run(traced.body, [Named(x) for x in traced.closed])
    tables = tables_of(sites, evaluation.records)
    for cost in costs:
        array, axes = evaluation.records[cost]
        tables[cost] = [Factor(Named(-array, axes))]
    return traced, evaluation, tables
