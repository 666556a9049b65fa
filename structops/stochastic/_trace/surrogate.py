"""One scalar whose value and derivatives estimate those of the expected total cost.

The construction follows Foerster and others (2018), "DiCE: the infinitely differentiable Monte
Carlo estimator". Each cost is multiplied by the weight of every draw that it descends from, and
the products are summed.

An independent draw's weight is its likelihood ratio r, whose expectation is 1 for all parameters.
So `stop_gradient(r) - r`, times anything that doesn't descend from that draw, has mean zero in
every derivative. That lets the costs of the other draws on an axis serve as a draw's baseline.
Those costs keep their own derivatives, which makes them baselines for the higher orders too.

Enumerated ancestors that a cost doesn't read itself are summed out. The cost is then weighed by the
marginal probability of those that it does read.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from structops._core.arrays import usual_promotion
from structops.stochastic._trace.analysis import Analysis, analyse
from structops.stochastic._trace.evaluation import Evaluation
from structops.stochastic._trace.lineage import Credit
from structops.stochastic._trace.named import FEWEST_TO_STACK, Axes, Named, Task, call_each
from structops.stochastic._trace.program import (
    RETURNED,
    Axis,
    Body,
    Cost,
    Kind,
    Report,
    Site,
    ordered,
)
from structops.stochastic._trace.refusals import CouplingError, check_budget
from structops.stochastic._trace.segments.places import as_result, places_among
from structops.stochastic._trace.summing.elimination import marginal_weights

# Up to this many combinations of enumerated sites, listing them all is as quick as summing them out
# in turn. It also keeps a cost from ever seeing a combination that can't happen.
_MOST_TO_LIST = 256

_Groups = dict[tuple[Axis | None, int], tuple[Credit, ...]]


def plan(body: Body, budget: int, reports: bool) -> tuple[Analysis, Analysis]:
    """The analysis to run a model by, and the one that gives the axes of its aux."""
    try:
        direct = analyse(body)
        _weighted_terms(direct, reports)
    except CouplingError:
        analysis = analyse(body, budget, eliminates=True, follows_scans=True)
        _weighted_terms(analysis, reports)
        return analysis, analysis
    for site in direct.parents:
        if isinstance(site, Site) and site.axis.listed:
            axes = [axis for axis in direct.span(site) if axis.listed]
            if len(axes) > 1 and math.prod(a.size for a in axes) > min(_MOST_TO_LIST, budget):
                return analyse(body, budget, eliminates=True), direct
    direct.budget = budget
    for lineage in [*direct.lineages.values(), *direct.parents.values()]:
        check_budget(lineage.axes, budget)
    return direct, direct


def _weighted_terms(analysis: Analysis, reports: bool) -> dict[Cost | Report, list[Credit]]:
    """Each cost and, if wanted, each report, with the weighted draws that it descends from.

    A site's control variate is left out if no ordinary cost is credited to that site.
    """
    terms: dict[Cost | Report, list[Credit]] = {}
    controls = []
    for node in analysis.parents:
        if isinstance(node, Cost) and node.control_of:
            controls.append(node)
        elif isinstance(node, Cost) or (reports and isinstance(node, Report)):
            terms[node] = analysis.weighted_credits(node)
    needed = {c.site for node, credits in terms.items() if _is_credited(node) for c in credits}
    return terms | {c: analysis.weighted_credits(c) for c in controls if c.control_of in needed}


def _is_credited(node: Cost | Report) -> bool:
    return isinstance(node, Cost) and node.credited


class Surrogate:
    """The costs and reports of a model that has run, each with its weights."""

    @usual_promotion()
    def __init__(self, body: Body, evaluation: Evaluation, reports: bool) -> None:
        self._evaluation = evaluation
        self._analysis, self._records = evaluation.analysis, evaluation.records
        self._terms = _weighted_terms(self._analysis, reports)
        self._marginals = marginal_weights(body, self._analysis, self._records, self._terms)
        self._products: dict[tuple[Credit, ...], Named] = {}
        # The axes of draws along which some cost gathers each site that has a control variate.
        self._gathered: dict[Site, set[Axis]] = {}
        for node, credits in self._terms.items():
            if isinstance(node, Cost) and node.credited and not node.control_of:
                for site, _, across, *_ in credits:
                    if site.has_control:
                        self._gathered.setdefault(site, set()).update(_draws(across))
        self._costs = self._totals([node for node in self._terms if isinstance(node, Cost)])

    @usual_promotion()
    def loss(self) -> Float[Array, ""]:
        terms = list(self._costs.values())
        loss = functools.reduce(jnp.add, terms) if terms else jnp.zeros(())
        # A site whose probabilities are NaN may draw an integer, which can't show that itself.
        weighed = {c.site for cost in self._costs for c in self._terms[cost]}
        for site in self._analysis.parents:
            if isinstance(site, Site) and site.has_weight and site not in weighed:
                loss += jnp.where(jnp.isnan(self._records[site].array).any(), jnp.nan, 0.0)
        return loss

    @usual_promotion()
    def reports(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for cost, total in self._costs.items():
            if cost.name not in (None, RETURNED):
                found[str(cost.name)] = found.get(str(cost.name), 0) + total
        for node, credits in self._terms.items():
            if not isinstance(node, Report):
                continue
            if node.name in found:
                raise ValueError(
                    f"The name {node.name!r} is used twice among the reports and the named costs. "
                    "Give each report its own, or repeat one with `st.plate` or `st.scan`."
                )
            weights, span = self._weights({node: credits})[node], self._analysis.span(node)
            values = self._evaluation.masked(node, self._records[node])
            means = [_mean(x.spread(span), weights) for x in values]
            found[node.name] = node.join([as_result(x, self._records) for x in means])
        return jax.lax.stop_gradient(found)

    def _totals(self, costs: list[Cost]) -> dict[Cost, Float[Array, ""]]:
        values = {cost: self._records[cost] for cost in costs}
        credits: dict[Cost | Report, list[Credit]] = {cost: self._terms[cost] for cost in costs}
        for cost in costs:
            if cost.bound:
                values[cost], credits[cost] = self._with_vimco(cost, cost.bound)
        weights, tasks = self._weights(credits), {}
        for cost, (array, axes) in values.items():
            # A gathered cost is not averaged over its draws, so neither is their control variate.
            gathered = self._gathered.get(cost.control_of, ()) if cost.control_of else ()
            draws = math.prod(axis.size for axis in _draws(axes) if axis not in gathered)
            fn = functools.partial(_weighted_sum, draws=draws, axes=tuple(range(len(axes))))
            factors = [weight.aligned(axes) for weight in weights[cost]]
            tasks[cost] = Task(draws if factors else cost, fn, (array, factors))
        return call_each(tasks)

    def _weights(self, terms: Mapping[Cost | Report, list[Credit]]) -> dict[Any, list[Named]]:
        """The factors that multiply each term."""
        parts = {node: self._parts(node, credits) for node, credits in terms.items()}
        groups = dict.fromkeys(item for _, groups in parts.values() for item in groups.items())
        factors, tasks = {}, {}
        for item in sorted(groups, key=lambda item: -len(item[1])):
            factors[item], (axis, strength) = self._product(item[1]), item[0]
            if axis is not None:
                fn = functools.partial(_leave_one_out, axis=axis, strength=strength)
                tasks[item] = Task(item[0], fn, factors[item])
        factors |= call_each(tasks)
        weights = {}
        for node, (ready, groups_of) in parts.items():
            found = [*ready, *(factors[item] for item in groups_of.items())]
            weights[node] = found if _is_credited(node) else jax.lax.stop_gradient(found)
        return weights

    def _parts(self, node: Cost | Report, credits: list[Credit]) -> tuple[list[Named], _Groups]:
        """The weights that are known, and the other credits by their baseline."""
        weights = [self._marginals[node]] if node in self._marginals else []
        groups: dict[tuple[Axis | None, int], list[Credit]] = {}
        for credit in credits:
            site = credit.site
            if site.axis.listed and node in self._marginals:
                continue
            if (node, site.axis) in self._records:  # The beam as it stood when the cost was added.
                weights.append(self._records[node, site.axis])
            elif site.num_real and not _is_credited(node):
                is_real = Named(jnp.arange(site.axis.size) < site.num_real, (site.axis,))
                weights.append(self._records[site].where(is_real, 0))
            else:
                groups.setdefault(self._baseline(node, credit), []).append(credit)
        if places := places_among(self._analysis.span(node), self._records):
            weights = [*map(places.lift, weights)]
        return weights, {baseline: tuple(group) for baseline, group in groups.items()}

    def _product(self, credits: tuple[Credit, ...]) -> Named:
        """Costs along a chain share most of their ancestors, so products are kept by prefix."""
        products = self._products
        known = next((n for n in range(len(credits), 0, -1) if credits[:n] in products), 0)
        weights = [_weight(credit, self._records) for credit in credits[known:]]
        running = _running_products([products[credits[:known]], *weights] if known else weights)
        products.update((credits[:n], x) for n, x in enumerate(running, known or 1))
        return products[credits]

    def _baseline(self, node: Cost | Report, credit: Credit) -> tuple[Axis | None, int]:
        """The axis along which the cost's other copies are a baseline, and how often they count.

        That is the innermost axis along which it has copies that these draws don't affect.
        """
        site = credit.site
        if site.axis.kind is Kind.OUTCOMES or not _is_credited(node):
            return None, 1
        if not site.has_control:
            axes = _draws(self._analysis.span(site) - credit.across)
            return (axes[-1] if axes else None), 1
        # Where another cost is gathered, the site's control counts in full for each of n draws, and
        # this cost only 1 / n. The other draws' costs give back the control's excess.
        axes = ordered(self._gathered.get(site, set()) - credit.across)
        if not axes or getattr(node, "control_of", None):
            return None, 1
        return axes[-1], 1 - math.prod(axis.size for axis in axes)

    def _with_vimco(self, cost: Cost, axis: Axis) -> tuple[Named, list[Credit]]:
        """A bound, weighed by the draws along its axis, and the credits that remain to weigh it."""
        terms, credits = self._records[cost], self._terms[cost]
        apart = self._analysis.credits(self._analysis.ungathered[cost])
        # A log-weight that itself reads the other draws is no baseline for them.
        shared = {credit.site for credit in apart if axis in credit.across}
        own = [c for c in credits if axis in c.across and not c.site.has_control]
        own = [credit for credit in own if credit.site not in shared]
        if not own:
            return Named(terms.array[..., 0], terms.axes), credits
        ratios = self._product(tuple(c._replace(across=c.across - {axis}) for c in own))
        value = _vimco(terms.array, ratios.release(axis).aligned(terms.axes))
        return Named(value, terms.axes), [credit for credit in credits if credit not in own]


def _draws(axes: Any) -> Axes:
    return ordered(axis for axis in axes if axis.kind is Kind.DRAWS)


def _mean(value: Named, weights: list[Named]) -> Named:
    """The weighted mean over the sample axes, which keeps the plates and scans."""
    axes, event = value.axes, range(-len(value.shape), 0)
    arrays = [jnp.expand_dims(weight.aligned(axes), event) for weight in weights]
    samples = tuple(i for i, axis in enumerate(axes) if axis.holds_samples)
    mean = _weighted_sum((value.array, arrays), math.prod(a.size for a in _draws(axes)), samples)
    return Named(mean, tuple(axis for axis in axes if not axis.holds_samples))


@jax.jit
def _vimco(terms: Float[Array, "... n+1"], ratios: Float[Array, "... n"]) -> Float[Array, "..."]:
    """The cost times all the ratios, less each draw's baseline times a term of mean zero.

    Those terms add up to the change in the product, so a constant cancels in every derivative.
    """
    earlier = _before(ratios, ratios.ndim - 1)
    change = earlier * (ratios - jax.lax.stop_gradient(ratios))
    return terms[..., 0] * earlier[..., -1] * ratios[..., -1] - (terms[..., 1:] * change).sum(-1)


def _weight(credit: Credit, records: Mapping[Any, Any]) -> Named:
    """The joint weight of a set of draws."""
    weights, across, first = records[credit.site], credit.across, None
    if places := places_among(weights.axes, records):
        if not across.isdisjoint([places.axis, places.time]):
            weights = places.product(weights)
        elif places.lanes and credit.past is places.time:
            first = places.lanes.first
    array, axes = weights.product(across)
    if credit.past is not None:
        array = _before(array, axes.index(credit.past), first and first.aligned(axes))
    weights = Named(array, axes)
    return records[credit.elements, "places"].lift(weights) if credit.elements else weights


def _running_products(weights: list[Named]) -> list[Named]:
    """The product of each prefix. XLA would copy a written-out chain into each of its users."""
    products: list[Named] = []
    spans = itertools.accumulate((x.axes for x in weights), lambda a, b: ordered([*a, *b]))
    for axes, pairs in itertools.groupby(zip(spans, weights, strict=True), lambda pair: pair[0]):
        first, *others = (weight for _, weight in pairs)
        run = [products[-1].times(first) if products else first, *others]
        if len(run) < FEWEST_TO_STACK:
            products += itertools.accumulate(run, Named.times)
        else:
            stack = jnp.stack([weight.spread(axes).array for weight in run])
            products += [Named(x, axes) for x in jnp.unstack(_before(stack, 0) * stack)]
    return products


@functools.partial(jax.jit, static_argnums=1)
def _before(ratios: Array, axis: int, first: Array | None = None) -> Array:
    """The product of the earlier entries along `axis`, back to the last where `first` is true."""

    def step(product: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array]:
        product = product if now[1] is None else jnp.where(now[1], 1, product)
        return product * now[0], product

    xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), (ratios, first))
    return jnp.moveaxis(jax.lax.scan(step, jnp.ones_like(xs[0].sum(0)), xs)[1], 0, axis)


def _leave_one_out(product: Named, axis: Axis, strength: int) -> Named:
    """The weight of each draw's cost, which also serves in the baselines of the other draws."""
    return Named(_less_others(product.array, product.axes.index(axis), strength), product.axes)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _less_others(ratios: Array, axis: int, strength: int) -> Array:
    fixed = jax.lax.stop_gradient(ratios)
    change = ratios - fixed
    others = (change.sum(axis, keepdims=True) - change) / (ratios.shape[axis] - 1)
    return ratios - strength * fixed * others


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weighted_sum(term: tuple[Array, list[Array]], draws: int, axes: tuple[int, ...]) -> Array:
    cost, weights = term
    if weights:
        weight = functools.reduce(jnp.multiply, weights)
        # An outcome that never happens may cost anything, such as its own -log p.
        cost = weight * jnp.where((weight == 0) & ~jnp.isfinite(cost), 0, cost)
    # Unlike `jnp.sum`, this keeps a weak type, so a constant cost doesn't widen the others.
    return jax.lax.reduce_sum(cost, axes) / draws
