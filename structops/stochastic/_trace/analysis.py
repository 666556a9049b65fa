"""Which axes each value of a model has, and which draws each cost descends from."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.extend.core import Var

from structops.stochastic._trace.lineage import (
    CONSTANT,
    Lineage,
    Membership,
    Plates,
    Source,
    join,
    read,
    refuse_masked,
    settle,
    through,
)
from structops.stochastic._trace.program import (
    Atom,
    Axis,
    Body,
    Call,
    Cost,
    Gather,
    Kind,
    Noise,
    Plate,
    Report,
    Scan,
    Site,
    nodes_of,
    ordered,
)


class Credit(NamedTuple):
    """A set of one site's draws. Those of one value never overlap, so none is counted twice."""

    site: Site
    past: Axis | None
    across: frozenset[Axis]
    link: Axis | None = None


class Links(NamedTuple):
    """How a scan's carry holds listed outcomes. Each is along a new axis, for the step before."""

    previous: dict[Axis, Axis]
    """That axis, for the axis of each site that the carry depends on."""
    starts: dict[Axis, Axis]
    """For some of those new axes, the axis of `init` that it stands for in the first step."""


class BudgetError(ValueError):
    """More combinations of samples than the budget allows."""


class CouplingError(ValueError):
    """Weighted outcomes were combined in a way that their weights don't describe."""


Term = Site | Cost | Report


class _Context(NamedTuple):
    plates: Plates
    times: tuple[Axis, ...] = ()
    member: Lineage = CONSTANT
    """The plates and trajectories around, which every key varies over."""


@dataclasses.dataclass
class Analysis:
    budget: float
    eliminates: bool = False
    """Whether a listed site's value leaves the listed axes of its parents to its weight alone."""
    follows_scans: bool = False
    """Whether listed sites may reach the next step of a scan."""
    lineages: dict[Var, Lineage] = dataclasses.field(default_factory=dict)
    parents: dict[Term, Lineage] = dataclasses.field(default_factory=dict)
    """What each site, cost and report descends from, in the model's order, with its own axes."""
    times: dict[Term, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The scans around each. Inside a scan, time is no axis of a value."""
    plates: dict[Term, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The plates around each."""
    links: dict[Scan, Links] = dataclasses.field(default_factory=dict)
    ungathered: dict[Cost, Lineage] = dataclasses.field(default_factory=dict)
    """The lineage of one draw's log-weight, for each importance-weighted bound."""
    _made_in: dict[Axis, tuple[Axis, ...]] = dataclasses.field(default_factory=dict)
    """The scans in whose steps each listed axis takes new values."""
    _previous: dict[tuple[Axis, Axis], Axis] = dataclasses.field(default_factory=dict)

    def axes(self, atom: Atom) -> tuple[Axis, ...]:
        return ordered(read(self.lineages, [atom])[0].axes)

    def span(self, node: Term) -> frozenset[Axis]:
        """The axes of all that a site draws, or that a cost adds, in one run of the model."""
        own = node.own if isinstance(node, Site) else ()
        return self.parents[node].axes.union(self.times[node], own)

    def around(self, node: Term) -> tuple[Axis, ...]:
        """The plates and scans around `node`, outermost first."""
        return ordered([*self.plates[node], *self.times[node]])

    def shows_impossible(self, site: Site) -> bool:
        """Whether the model may compute on values of `site` that end up with no weight."""
        return site.has_zeros or (site.axis.listed and self.eliminates)

    def credits(self, node: Term | Lineage) -> list[Credit]:
        """The draws that `node` descends from, earliest site first."""
        across: dict[tuple[Site, Axis | None, Axis | None], set[Axis | None]] = {}
        lineage = node if isinstance(node, Lineage) else self.parents[node]
        for site, past, axis, link in lineage.sources:
            across.setdefault((site, past, link), set()).add(axis)
        position = {site: i for i, site in enumerate(self.parents)}
        credits = [
            Credit(site, past, self.span(site) & axes, link)
            for (site, past, link), axes in across.items()
        ]
        when = lambda axis: axis.order if axis else 0
        return sorted(credits, key=lambda c: (position[c.site], when(c.past), when(c.link)))

    def weighted_credits(self, node: Term) -> list[Credit]:
        """The credits whose weights multiply `node`, after a check that they can."""
        credits = [credit for credit in self.credits(node) if credit.site.has_weight]
        for credit in credits:
            self._check_credit(credit)
        return credits

    def _check_credit(self, credit: Credit) -> None:
        """Refuse to combine weighted outcomes, since their weights hold one at a time."""
        site, past, across, _ = credit
        if site.axis.kind is Kind.OUTCOMES and (past or across):
            axis = past or ordered(across)[0]
            parts = {Kind.PLATE: "members of plate", Kind.TIME: "steps of scan"}
            where = f"several {parts.get(axis.kind, 'samples of')} {axis.name!r}"
            raise _coupling_error(site, where)
        for axis in ordered(self.span(site)):
            if times := [t for t in self._made_in.get(axis, ()) if t is past or t in across]:
                raise CouplingError(
                    f"Site {site.name!r} ({site.label}) is drawn for each outcome of {axis.name!r} "
                    f"and affects later steps of scan {times.pop().name!r}, so the outcomes would "
                    "multiply at each step. Enumerate both sites, or neither."
                )

    def _place(self, node: Term, parents: Lineage, context: _Context) -> None:
        self.parents[node], self.times[node] = parents, context.times
        self.plates[node] = tuple(plate.axis for plate in context.plates.values())

    def _visit(self, body: Body, inputs: list[Lineage], context: _Context) -> list[Lineage]:
        self.lineages.update(zip(body.invars, inputs, strict=True))
        for step in body.steps:
            inputs = read(self.lineages, step.invars)
            if isinstance(step, Call):
                outputs = self._call(step, inputs, context)
            else:
                outputs = through(step, inputs, context.plates)
            for lineage in outputs:
                self.check_budget(lineage.axes)
            self.lineages.update(zip(step.outvars, outputs, strict=True))
        return read(self.lineages, body.outvars)

    def _call(self, call: Call, inputs: list[Lineage], context: _Context) -> list[Lineage]:
        match node := call.node:
            case Site(searched=True):
                drawn = self._visit(node.body, [*inputs, CONSTANT], context)
                parents = join([*inputs, *drawn, context.member])
                self._place(node, parents, context)
                return [parents] * len(call.outvars)
            case Site():
                return self._site(node, inputs, context, len(call.outvars))
            case Plate():
                return self._plate(node, inputs, context)
            case Scan():
                return self._scan(node, inputs, context)
            case Gather():
                refuse_masked("st.gather", node.axis, context.plates)
                return [lineage.mixed(node.axis) for lineage in inputs]
            case Noise():
                return [context.member]
            case Cost() | Report():
                if isinstance(node, Cost) and node.bound:
                    *inputs, self.ungathered[node] = inputs
                lineage = join([*inputs, context.member])
                # An axis can be summed out only if no other kind of weight varies over it.
                weighted = {s.site for s in lineage.sources if s.site.has_weight}
                spans = [self.span(site) for site in weighted if not site.axis.listed]
                lineage = lineage.along(*(axis for span in spans for axis in span if axis.listed))
                self.check_budget(lineage.axes)
                self._place(node, lineage, context)
                return []

    def _site(
        self, site: Site, inputs: list[Lineage], context: _Context, num_outputs: int
    ) -> list[Lineage]:
        key = CONSTANT if site.axis.listed else context.member
        drawn = self._visit(site.body, [*inputs, key], context)
        parents = join([*inputs, *drawn, context.member])
        if site.axis.kind is Kind.DRAWS:
            parents = parents.along(*site.own)
        elif any(source.site is site and source.past for source in parents.sources):
            raise _coupling_error(site, f"the next steps of scan {context.times[-1].name!r}")
        self._place(site, parents, context)
        axes = parents.axes.union(site.own)
        if site.axis.listed:
            self._made_in[site.axis] = context.times
            self.check_budget(axes)
        if site.axis.listed and self.eliminates:
            kept = {axis for axis in join([*inputs, *drawn]).axes if not axis.listed}
            axes = join(drawn[:num_outputs]).axes.union(kept, site.own)
        value = Lineage(axes, parents.sources | {Source(site)})
        return [value] * (num_outputs - site.has_control) + [parents] * site.has_control

    def _plate(self, plate: Plate, inputs: list[Lineage], context: _Context) -> list[Lineage]:
        axis, closed = plate.axis, inputs[: plate.num_closed]
        index = (inputs[-1] if plate.masked else CONSTANT).along(axis)
        mapped = [join([lineage, index]) for lineage in inputs[plate.num_closed :]]
        plates = {**context.plates, axis.name: Membership(axis, index, plate.masked)}
        inner = _Context(plates, context.times, join([context.member, index]))
        return [output.mixed(axis) for output in self._visit(plate.body, closed + mapped, inner)]

    def _scan(self, scan: Scan, inputs: list[Lineage], context: _Context) -> list[Lineage]:
        member = context.member.along(*[scan.trajectories] * (scan.trajectories.size > 1))
        if scan.beam is None:
            return self._steps(scan, inputs, context, member)
        # Which trajectories survive depends on all that any of the searched sites depends on.
        beam, outputs = scan.beam, list[Lineage]()
        self._place(beam, context.member, context)
        sites = [node for node in nodes_of(scan.body) if isinstance(node, Site) and node.searched]

        def search(member: list[Lineage]) -> list[Lineage]:
            outputs[:] = self._steps(scan, inputs, context, member[0])
            return [join(self.parents[site] for site in sites)]

        start = Lineage(member.axes | {beam.axis}, member.sources | {Source(beam)})
        (member,) = settle(search, [start])
        self._place(beam, Lineage(member.axes, member.sources - {Source(beam)}), context)
        return outputs

    def _steps(
        self, scan: Scan, inputs: list[Lineage], context: _Context, member: Lineage
    ) -> list[Lineage]:
        time, start, end = scan.time, scan.num_closed, scan.num_closed + scan.num_carry
        inner = _Context(context.plates, (*context.times, time), member)
        links = self.links[scan] = Links({}, {})
        remembered: set[Axis] = set()

        def is_linked(axis: Axis) -> bool:
            is_own = time in self._made_in.get(axis, ())
            return self.follows_scans and is_own and axis not in remembered

        def aged(source: Source) -> Source:
            if source.past is not None or time not in self.times[source.site]:
                return source
            if is_linked(source.site.axis):
                return source._replace(link=time)
            return source._replace(past=time, link=None)

        def step(carry: list[Lineage]) -> list[Lineage]:
            outputs = self._visit(scan.body, inputs[:start] + carry + inputs[end:], inner)
            carried = []
            for axes, sources in outputs[: scan.num_carry]:
                remembered.update(a for a, before in links.previous.items() if before in axes)
                for axis in filter(is_linked, axes.difference(links.previous.values())):
                    links.previous[axis] = self._axis_before(axis, inner.times)
                axes = frozenset(links.previous.get(axis, axis) for axis in axes)
                carried.append(Lineage(axes, frozenset(map(aged, sources))))
            return carried

        # A site that the carry keeps for longer than a step can't be linked, so try again without.
        while True:
            carry = self._settle_carry(step, inputs[start:end], links)
            if remembered.isdisjoint(links.previous):
                break
            links.previous.clear()
            links.starts.clear()
        own = {before: axis for axis, before in links.previous.items()}

        def last(lineage: Lineage) -> Lineage:
            linked = frozenset(source for source in lineage.sources if source.link)
            others = Lineage(lineage.axes, lineage.sources - linked).mixed(time)
            return Lineage(frozenset(own.get(a, a) for a in others.axes), others.sources | linked)

        ys = read(self.lineages, scan.body.outvars[scan.num_carry :])
        return [*map(last, carry), *(lineage.mixed(time) for lineage in ys)]

    def _settle_carry(self, step: Any, init: list[Lineage], links: Links) -> list[Lineage]:
        """The carry's lineages in every step.

        Where `init` holds a listed site, that site takes the place of the step before the first.
        Carrying its own axis along instead would multiply the work of every step by its size.
        """
        if not self.follows_scans:
            return settle(step, init)
        unlisted = [x._replace(axes=frozenset(a for a in x.axes if not a.listed)) for x in init]
        steady, carry = settle(step, unlisted), []
        for first, later in zip(init, steady, strict=True):
            places = ordered(later.axes.intersection(links.previous.values()))
            for axis in ordered(first.axes - later.axes):
                free = (p for p in places if links.starts.get(p, axis) is axis)
                if place := next((p for p in free if p.size == axis.size), None):
                    links.starts[place] = axis
                else:
                    later = later.along(axis)
            carry.append(later)
        return carry if carry == steady else settle(step, carry)

    def _axis_before(self, axis: Axis, times: tuple[Axis, ...]) -> Axis:
        """The axis for the outcomes of `axis` in the previous step of the last of these scans."""
        order = times[-1].order - 1 / (1 + axis.order)
        before = dataclasses.replace(axis, order=order)
        before = self._previous.setdefault((axis, times[-1]), before)
        self._made_in[before] = times
        return before

    def check_budget(self, axes: Iterable[Axis]) -> None:
        axes = [axis for axis in axes if axis.holds_samples]
        if len(axes) > 1 and (size := math.prod(axis.size for axis in axes)) > self.budget:
            sizes = " x ".join(f"{axis.size} ({axis.name!r})" for axis in ordered(axes))
            remedy = "Draw fewer, let the sites share one axis with `st.sample(..., axis=)`"
            if all(axis.listed for axis in axes):
                remedy = "Let each site depend on fewer others"
            raise BudgetError(
                f"One value depends on {size:,} combinations of samples, over the `budget` of "
                f"{self.budget:,}: {sizes}. {remedy}, add independent costs one by one, or raise "
                "`budget=`."
            )


def analyse(
    body: Body, budget: float = math.inf, *, eliminates: bool = False, follows_scans: bool = False
) -> Analysis:
    analysis = Analysis(budget, eliminates, follows_scans)
    analysis._visit(body, [CONSTANT] * len(body.invars), _Context({}))
    return analysis


def _coupling_error(site: Site, where: str) -> CouplingError:
    start = f"Site {site.name!r} ({site.label}) couples {where}"
    if site.axis.listed:
        return CouplingError(
            f"{start}, so its outcomes would multiply. Add each cost in the member or step where "
            "the site is sampled, let a carry remember no more than its own step's draws, and put "
            "a scan inside a plate, not around it. Or sample the coupled values at one site, or "
            "estimate them with independent draws, such as those of `st.Score`."
        )
    return CouplingError(
        f"{start}, and its estimator would be biased there: it weighs one set of outcomes at a "
        "time. Add the cost where the site is sampled, sample the coupled values at one site, or "
        "use an estimator of independent draws, such as `st.Score`."
    )
