"""Summing out listed sites one at a time: variable elimination over plates and scans.

A plate's own sites are summed out for all its members at once, and the members' results are then
multiplied. A scan is summed out from its last step to its first, as in the backward algorithm of a
hidden Markov model. Other sites go in the order that keeps each factor smallest.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from structops._core.arrays import usual_promotion
from structops._core.errors import any_over_vmap
from structops.stochastic._trace.analysis import Analysis
from structops.stochastic._trace.lineage import Credit
from structops.stochastic._trace.named import Named, Stepped, axes_of, map_named, select
from structops.stochastic._trace.program import (
    Axis,
    Body,
    Cost,
    Kind,
    Locate,
    Plate,
    Report,
    Scan,
    Site,
    innermost,
    nodes_of,
    nodes_within,
)
from structops.stochastic._trace.refusals import BudgetError, check_budget
from structops.stochastic._trace.segments.places import Places
from structops.stochastic._trace.summing import factors as algebra
from structops.stochastic._trace.summing.chains import sum_chain
from structops.stochastic._trace.summing.factors import Factor, SumOut
from structops.stochastic._trace.tracing import compiled_once

Tables = Mapping[Any, Any]
"""The factors of some sites and costs, and the records of the plates' masks and scales."""
_RECORDS = ("live", "scale", "places")


def tables_of(sites: Iterable[Site], records: Mapping[Any, Any]) -> dict[Any, Any]:
    """The probabilities of these sites, and what the plates recorded."""
    tables: dict[Any, Any] = {
        site: [Factor(records[site, "logs"], records.get((site, "zeros")), site.axis)]
        for site in sites
    }
    is_plate = lambda key: isinstance(key, tuple) and isinstance(key[0], Axis)
    return tables | {key: value for key, value in records.items() if is_plate(key)}


@usual_promotion()
def log_sum(
    body: Body, analysis: Analysis, tables: Tables, samples: Iterable[Axis] = ()
) -> Float[Array, ""]:
    """The logarithm of the sum, over all outcomes of the sites, of the product of the factors.

    The logarithms for each index of the axes `samples` are added up.
    """
    keys = list(tables)

    def by(sum_out: SumOut, values: list[Any]) -> Float[Array, ""]:
        total = Elimination(analysis, sum_out).total(body, dict(zip(keys, values, strict=True)))
        assert all(axis.holds_samples and not axis.listed for axis in total.axes)
        return total.spread(samples).array.sum()

    def quickly(values: list[Any]) -> Float[Array, ""]:
        is_factor = lambda x: isinstance(x, Factor)
        plain = lambda x: Factor(x.logs, None, x.site) if is_factor(x) else x
        return by(algebra.sum_by_product, jax.tree.map(plain, values, is_leaf=is_factor))

    carefully, values = functools.partial(by, algebra.sum_of_logs), list(tables.values())
    own = [f for key in keys if isinstance(key, Site) for f in tables[key]]
    if not any(len([axis for axis in f.axes if axis.listed]) > 1 for f in own) or not any(
        links.previous for links in analysis.links.values()
    ):
        return carefully(values)
    # A branch's operands keep their layout, so they go in with time first, as its scans read them.
    # Without the barrier, XLA would move that transposition into the branch, and copy there.
    values_by_time = jax.lax.optimization_barrier(map_named(_time_first, values))
    moved = dict(zip(keys, values_by_time, strict=True))
    is_mild = [(factor.as_logs().array >= algebra.LEAST_LOG_FOR_PRODUCT).all() for factor in own]
    costs = [f for key in keys if isinstance(key, Cost) for f in moved[key]]
    is_mild += [jnp.isfinite(jnp.sum(factor.logs.array)) for factor in costs]
    is_extreme = any_over_vmap(~jnp.stack(is_mild))
    if not isinstance(is_extreme, jax.core.Tracer):
        return (carefully if is_extreme else quickly)(values)
    undone = functools.partial(map_named, functools.partial(_time_first, undo=True))
    branches = (lambda x: carefully(undone(x))), lambda x: quickly(undone(x))
    return _either(values_by_time, is_extreme, branches)


@eqx.filter_custom_jvp
def _either(values: list[Any], first: Bool[Array, ""], branches: Any) -> Float[Array, ""]:
    """`lax.cond`, where the branch that finds the value also finds its gradient.

    JAX's own rule branches a second time, and copies or fills all that the first branch kept.
    """
    return compiled_once(jax.lax.cond, first, *branches, values)


@_either.def_jvp
@usual_promotion()
def _either_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (values, first, branches), change = primals, tangents[0]
    moves = jax.tree.map(lambda _, t: t is not None, values, change)
    varied, fixed = eqx.partition(values, moves)
    with_gradient = lambda branch: jax.value_and_grad(lambda *x: branch(eqx.combine(*x)))
    # Without the checkpoint, a second derivative would fill the careful branch's residuals.
    both = jax.checkpoint(with_gradient(branches[0])), with_gradient(branches[1])
    value, slopes = compiled_once(jax.lax.cond, first, *both, varied, fixed)
    terms = jax.tree.map(lambda slope, t: jnp.sum(slope * t, dtype=value.dtype), slopes, change)
    return value, sum(jax.tree.leaves(terms), jnp.zeros_like(value))


def _time_first(x: Named, undo: bool = False) -> Named:
    times = [i for i, axis in enumerate(x.axes) if axis.kind is Kind.TIME]
    places = (range(len(times)), times) if undo else (times, range(len(times)))
    return Named(jnp.moveaxis(x.array, *places), x.axes)


@dataclasses.dataclass(frozen=True)
class Elimination:
    analysis: Analysis
    sum_out: SumOut
    in_scan: bool = False

    @usual_promotion()
    def total(self, body: Body, tables: Tables) -> Named:
        factors = self._run(body, tables, [])
        return algebra.product(factors).as_logs() if factors else Named(jnp.zeros(()))

    def _run(self, body: Body, tables: Tables, factors: Sequence[Factor]) -> list[Factor]:
        """What is left of these factors and of those in `body` when its sites are summed out."""
        factors, nodes = list(factors), nodes_of(body)
        for node in nodes:
            factors += (
                self._plate(node, tables) if isinstance(node, Plate) else tables.get(node, [])
            )
        axes: list[Axis] = []
        for node in reversed(nodes):
            if isinstance(node, Site) and node in tables:
                axes.append(node.axis)
            elif isinstance(node, Scan):
                factors, axes = self._scan(node, tables, self._sum(axes, factors)), []
        return self._sum(axes, factors)

    def _sum(self, axes: list[Axis], factors: list[Factor]) -> list[Factor]:
        pool = dict(enumerate(factors))
        scopes = {i: set(factor.axes) for i, factor in pool.items()}
        users = {axis: {i for i in pool if axis in scopes[i]} for axis in axes}
        joint = lambda axis: set().union(*(scopes[i] for i in users[axis]))
        size = lambda axis: math.prod(a.size for a in joint(axis) if a is not axis)
        sizes = {axis: size(axis) for axis in axes}
        while sizes:
            axis = min(sizes, key=sizes.__getitem__)
            check_budget(joint(axis), self.analysis.budget)
            used = users.pop(axis)
            result, new = self.sum_out(axis, [pool.pop(i) for i in sorted(used)]), len(scopes)
            listed = [other for other in result.axes if other.listed]
            if listed and not self.in_scan:
                result, pool[-new] = algebra.normalised(result, listed)
            pool[new], scopes[new] = result, set(result.axes)
            del sizes[axis]
            for other in scopes[new].intersection(users):
                users[other] = users[other] - used | {new}
                sizes[other] = size(other)
        return list(pool.values())

    def _plate(self, plate: Plate, tables: Tables) -> list[Factor]:
        axis, results = plate.axis, []
        live, scale, places = (tables.get((axis, what)) for what in _RECORDS)
        for factor in self._run(plate.body, tables, []):
            logs, zeros = factor.logs, factor.zeros
            if live is not None and places is None:
                logs, zeros = logs.where(live, 0), zeros and zeros.where(live, 1)
            factor = _multiply_along(Factor(logs, zeros), axis, places)
            if scale is not None:
                factor = Factor(logs := factor.as_logs().times(scale))
                if shared := [other.name for other in logs.axes if other.listed]:
                    raise ValueError(
                        f"Plate {axis.name!r} has a `total`, but its members share the sites "
                        f"{shared}, which are summed out. Scaling a part of the data there would "
                        "bias the result. Pass all the members, or sample those sites in an "
                        "`st.expectation` around."
                    )
            results.append(factor)
        return results

    def _scan(self, scan: Scan, tables: Tables, factors: list[Factor]) -> list[Factor]:
        """The factors after the scan's sites are summed out. Some may read its last carry."""
        time, nodes = scan.time, list(nodes_within(scan.body))
        places: Places | None = tables.get((scan.lanes, "places"))
        plates = [node.axis for node in nodes if isinstance(node, Plate | Locate)]
        keys = [*nodes, *((axis, what) for axis in plates for what in _RECORDS)]
        inside = {key: tables[key] for key in keys if key in tables}
        own = [factor for node in nodes for factor in inside.get(node, [])]
        previous = self.analysis.links[scan].previous
        scans = [node for node in nodes if isinstance(node, Scan)]
        first = {a for s in scans for a in self._starts(s, tables).values()}
        read = {axis for factor in own for axis in factor.axes} | first
        after = {axis for factor in factors for axis in factor.axes}
        previous = {a: p for a, p in previous.items() if a in after or p in read}
        last, others = _split(factors, previous)
        if not previous:
            steps = self._run(scan.body, tables, [])
            return factors + [_multiply_along(factor, time, places) for factor in steps]

        moves = [factor for factor in own if factor.site is not None]
        is_quick = self.sum_out is algebra.sum_by_product and not (last or plates or scans)
        terms, apart = _split([factor for factor in own if factor.site is None], previous)
        readers = _split(own, previous.values())[0]
        if (
            is_quick
            and terms
            and len(moves) == len(previous) == len(readers) == 1
            and readers[0].site in previous
        ):
            ((now, before),) = previous.items()
            start, scales = sum_chain(moves[0].logs, terms, now, before, time, places)
            apart.append(scales)
        else:
            start, apart = self._backwards(scan, inside, places, previous, last, first)
        for before in previous.values():
            start = _at_start(start, before, self._starts(scan, tables).get(before))
        return [*others, start, *(_multiply_along(factor, time, places) for factor in apart)]

    def _backwards(
        self,
        scan: Scan,
        inside: Tables,
        places: Places | None,
        previous: Mapping[Axis, Axis],
        last: list[Factor],
        first: set[Axis],
    ) -> tuple[Factor, list[Factor]]:
        """The message at the start, and the steps' other factors.

        A message is the sum over all later steps, for each value of the carry.
        """
        time, nodes = scan.time, list(nodes_within(scan.body))
        own = [factor for node in nodes for factor in inside.get(node, [])]
        plates = [node.axis for node in nodes if isinstance(node, Plate | Locate)]
        scans = [node for node in nodes if isinstance(node, Scan)]
        local = {time, *plates, *(node.axis for node in nodes if isinstance(node, Site))}
        local.update(a for s in scans for a in (s.time, *self.analysis.links[s].previous.values()))
        local.update(phases for axis in plates for phases in axis.above[1:])
        masks = [x for key, x in inside.items() if isinstance(key, tuple)]
        axes = innermost(frozenset(axes_of([own, last, masks, places and places.live])) - local)
        axes = axes.union(first - local, previous.values())
        check_budget(axes, self.analysis.budget)
        dtype = jnp.result_type(*(factor.logs.array for factor in [*own, *last]))
        has_zeros = any(factor.zeros is not None for factor in [*own, *last])
        inner, now = dataclasses.replace(self, in_scan=True), {p: a for a, p in previous.items()}

        def message(factors: Sequence[Factor], axes: Iterable[Axis] = axes) -> Factor:
            whole = algebra.product(factors or [Factor(Named(jnp.zeros((), dtype)))])
            full = lambda x: Named(jnp.asarray(x.array, dtype), x.axes).spread(axes).placed()
            return Factor(full(whole.logs), full(whole.zeros or Named(1)) if has_zeros else None)

        def step(later: Factor, rows: list[Any]) -> tuple[Factor, Any]:
            values, again, here = stepped.at(rows)
            if here is not None:
                later = map_named(functools.partial(select, here.lanes.last), again, later)
            tables = dict(zip(inside, values, strict=True))
            factors = inner._run(scan.body, tables, [_renamed(later, now)])
            carried, apart = _split(factors, now)
            carried = carried if here is None else map_named(here.lift, carried)
            result, shift = algebra.normalised(message(carried), list(now))
            return result, ([shift, *apart], here and result)

        end = message([_renamed(factor, previous) for factor in last], ())
        stepped = Stepped(
            ([*inside.values()], places and map_named(places.lift, end), places), time
        )
        # In log space a step has a number for each pair of states, too many to keep for all steps.
        is_quick = self.sum_out is algebra.sum_by_product
        again = step if is_quick else jax.checkpoint(step, prevent_cse=False)
        start, outputs = compiled_once(
            jax.lax.scan,
            again,
            message([] if places else [end]),
            stepped.xs,
            time.size,
            reverse=True,
        )
        apart, messages = map_named(lambda x: x.bind(time, 0), outputs)
        if places is not None:
            start = map_named(places.at_starts, start, messages, end)
        return start, apart

    def _starts(self, scan: Scan, tables: Tables) -> dict[Axis, Axis]:
        """The axes of `init` that stand for earlier draws of the sites in `tables`."""
        previous, starts = self.analysis.links[scan]
        used = {previous.get(node.axis) for node in tables if isinstance(node, Site)}
        return {before: axis for before, axis in starts.items() if before in used}


def _split(factors: Sequence[Factor], axes: Iterable[Axis]) -> tuple[list[Factor], list[Factor]]:
    """The factors that vary over any of `axes`, and the others."""
    varies = lambda factor: not set(axes).isdisjoint(factor.axes)
    return [f for f in factors if varies(f)], [f for f in factors if not varies(f)]


def _renamed(factor: Factor, names: Mapping[Axis, Axis]) -> Factor:
    return Factor(factor.logs.rename(names), factor.zeros and factor.zeros.rename(names))


def _multiply_along(factor: Factor, axis: Axis, places: Places | None) -> Factor:
    if places is not None:
        return Factor(places.sum(factor.logs), factor.zeros and places.product(factor.zeros))
    zeros = factor.zeros and factor.zeros.spread([axis]).product([axis])
    return Factor(factor.logs.spread([axis]).reduce(jnp.sum, [axis]), zeros)


def _at_start(message: Factor, before: Axis, start: Axis | None) -> Factor:
    """In the first step, `before` stands for the axis `start`, or else its entries are alike."""
    index = Named(0) if start is None else Named(jnp.arange(start.size), (start,))
    return map_named(lambda x: x.take(before, index), message)


def marginal_weights(
    body: Body,
    analysis: Analysis,
    records: Mapping[Any, Any],
    terms: Mapping[Cost | Report, list[Credit]],
) -> dict[Cost | Report, Named]:
    """The joint probability of the listed axes of each term that has other listed ancestors too.

    It is the derivative of `log_sum` in a factor of ones that stands where the term does. So one
    pass serves all the terms that have the same other samples.
    """
    ancestors: dict[Cost | Report, list[Site]] = {}
    groups: dict[frozenset[Axis], list[Cost | Report]] = {}
    for term, credits in terms.items():
        span, listed = analysis.span(term), [c for c in credits if c.site.axis.listed]
        if any(credit.link or credit.site.axis not in span for credit in listed):
            ancestors[term] = [credit.site for credit in listed]
            samples = frozenset(axis for axis in span if axis.holds_samples and not axis.listed)
            groups.setdefault(samples, []).append(term)

    def weights(samples: frozenset[Axis], group: list[Cost | Report]) -> dict[Any, Named]:
        sites = dict.fromkeys(site for term in group for site in ancestors[term])
        dtype = jnp.result_type(*(records[site, "logs"].array for site in sites))

        def total(probes: list[Named]) -> Float[Array, ""]:
            tables = tables_of(sites, records)
            tables |= {term: [Factor(x)] for term, x in zip(group, probes, strict=True)}
            return log_sum(body, analysis, tables, samples)

        probes = [Named(jnp.zeros((), dtype)).spread(analysis.span(term)) for term in group]
        return dict(zip(group, jax.grad(total)(probes), strict=True))

    found: dict[Cost | Report, Named] = {}
    for samples, group in groups.items():
        try:
            found |= weights(samples, group)
        except BudgetError:  # Together, the terms may tie sites that each alone leaves apart.
            for term in group:
                found |= weights(samples, [term])
    for term, x in found.items():
        masks = [records[p, "live"] for p in analysis.plates[term] if (p, "live") in records]
        if not any(axis.listed for mask in masks for axis in mask.axes):
            found[term] = _summing_to_one(x)
    return found


def _summing_to_one(weights: Named) -> Named:
    """Probabilities over their sum, which is 1 but for rounding, or 0 for a masked member.

    The sum's derivative takes each cost's mean out of the backward pass. The means of all later
    steps would otherwise add up there, and in a long chain their rounding would hide the gradient.
    """
    total = weights.reduce(jnp.sum, [axis for axis in weights.axes if axis.listed])
    divisor = total.aligned(weights.axes)
    return Named(weights.array / jnp.where(divisor == 0, 1, divisor), weights.axes)
