"""Running a traced model for every member, step and sample at once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import Array, Int, PRNGKeyArray

from structops._core.arrays import usual_promotion
from structops.stochastic._trace import search
from structops.stochastic._trace.analysis import Analysis
from structops.stochastic._trace.infinities import CONTAIN, exposed
from structops.stochastic._trace.loops import run_scan
from structops.stochastic._trace.masking import fill_masked, shield
from structops.stochastic._trace.named import Axes, Named, Task, call_each, call_mapped, select
from structops.stochastic._trace.nested import bind_in_context
from structops.stochastic._trace.program import (
    Axis,
    Body,
    Call,
    Cost,
    Gather,
    Kind,
    Locate,
    Noise,
    Plate,
    Report,
    Scan,
    Site,
    innermost,
    nodes_of,
    ordered,
)
from structops.stochastic._trace.segments.places import Places, keys_at
from structops.stochastic._trace.segments.rows import run_on_elements
from structops.stochastic._trace.stages import (
    Stages,
    fold_keys,
    likeness,
    read_by,
    run_equations,
    stages_of,
)


@dataclasses.dataclass
class Evaluation:
    analysis: Analysis
    key: PRNGKeyArray
    given: Mapping[str, list[Array]] | None = None
    """Values that take the place of some sites' draws. If set, all sites' values are recorded."""
    steps: dict[Axis, Int[Array, ""]] = dataclasses.field(default_factory=dict)
    """The current step of each scan around."""
    plates: Axes = ()
    """The plates around, which an equation with effects may name."""
    indices: dict[str, Named] = dataclasses.field(default_factory=dict)
    """For each masked plate around, the member that each member stands for."""
    beam: search.Beam | None = None
    """The state of the search, inside a scan without replacement."""
    places: Places | None = None
    """Inside a plate over the elements of segments, their places; in a scan, this step's."""
    records: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """The weight of each site, the value of each cost and the arrays of each report.

    Anything else has a pair for its key: the site, cost or plate's axis, and what the record is.
    The weights of a beam are kept by the cost and the beam's axis.
    """

    _constants: set[Var] = dataclasses.field(default_factory=set)
    _noises: dict[Site, tuple[Stages, list[Named]]] = dataclasses.field(default_factory=dict)
    _unweighed: dict[Site, Task] = dataclasses.field(default_factory=dict)

    @usual_promotion()
    def run(self, body: Body, inputs: Sequence[Named]) -> list[Named]:
        self._noises, self._unweighed = self._draw_noises(body), {}
        values = _placed(body.invars, inputs)
        read = lambda atom: Named(atom.val) if isinstance(atom, Literal) else values[atom]
        groups = list(self._grouped(body))
        last_use = {var: i for i, (steps, _) in enumerate(groups) for var in read_by(steps)}
        last_use |= {atom: len(groups) for atom in body.outvars if isinstance(atom, Var)}
        for i, (steps, axes) in enumerate(groups):
            made = [var for step in steps for var in step.outvars]
            if isinstance(steps[0], Call) and getattr(steps[0].node, "searched", False):
                parents, outputs = self._search(
                    steps[0].node, [self.lifted(read(atom)) for atom in steps[0].invars]
                )
                live = [var for var in values if last_use.get(var, i) > i]
                values.update({var: search.follow(values[var], parents) for var in live})
            elif isinstance(steps[0], Call):
                outputs = self._call(steps[0], [read(atom) for atom in steps[0].invars])
            elif (index := self._masked_index(steps[0])) is not None:
                outputs = [index]
            else:
                needed = [var for var in read_by(steps) if var in values]
                made = [var for var in made if last_use.get(var, i) > i]
                results = [self.analysis.axes(var) for var in made]
                group = Body(needed, steps, made)
                arguments = group, [*map(read, needed)], axes, results, self._bind
                if self.places and self.places.axis in axes:
                    outputs = run_on_elements(*arguments, self.places)
                else:
                    outputs = _run(*arguments)
            values.update(_placed(made, outputs))
        self.records.update({site: x for site, (x,) in call_each(self._unweighed).items()})
        return [read(atom) for atom in body.outvars]

    def among(self, places: Places) -> "Evaluation":
        """This evaluation, for the elements at these places."""
        indices = {**self.indices, places.axis.above[0].name: places.ids}
        return dataclasses.replace(self, places=places, indices=indices)

    def lifted(self, x: Named) -> Named:
        return x if self.places is None else self.places.lift(x)

    def _bind(self, eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        is_constant = [isinstance(x, Literal) or x in self._constants for x in eqn.invars]
        if is_constant and all(is_constant):
            self._constants.update(eqn.outvars)
        sources = self.analysis.lineages[eqn.outvars[0]].sources if eqn.outvars else ()
        if any(self.analysis.shows_impossible(source.site) for source in sources):
            return CONTAIN.bind(eqn, args, self._constants)
        return bind_in_context(eqn, args)

    def _draw_noises(self, body: Body) -> dict[Site, tuple[Stages, list[Named]]]:
        def draw(noise: Body, axes: Axes, salt: Array) -> list[Named]:
            return _run(noise, [self._keys(salt, axes)], axes)

        stages, tasks = {}, {}
        for site in nodes_of(body):
            if isinstance(site, Site) and not (site.axis.listed or site.searched):
                stages[site], axes = stages_of(site), ordered(self.analysis.parents[site].axes)
                noise = stages[site].noise
                types: list[Any] = [atom.aval for atom in noise.outvars]
                size = math.prod(axis.size for axis in axes) * sum(x.size for x in types)
                fn = functools.partial(draw, noise, axes)
                tasks[site] = Task((likeness(noise), axes), fn, np.uint32(site.salt), size)
        return {site: (stages[site], noise) for site, noise in call_each(tasks).items()}

    def _grouped(self, body: Body) -> Iterator[tuple[list[Any], Axes]]:
        """Group the steps of `body`, and give the axes that each group must be mapped over.

        A node is a group by itself. Adjacent equations share a group as long as the axes of one of
        them include those of all the others. A check needs that: between groups its flag would be
        mapped, and both sides of its branch would run.
        """
        group: list[JaxprEqn | Call] = []
        axes: set[Axis] = set()
        for step in body.steps:
            own = self._axes_to_map(step)
            if group and (own is None or not (own <= axes or axes <= own)):
                yield group, ordered(axes)
                group, axes = [], set()
            if own is None:
                yield [step], ()
            else:
                group.append(step)
                axes |= own
        if group:
            yield group, ordered(axes)

    def _axes_to_map(self, step: JaxprEqn | Call) -> set[Axis] | None:
        """The axes that an equation must be mapped over, or `None` if the step maps itself."""
        if isinstance(step, Call) or self._masked_index(step) is not None:
            return None
        axes = {axis for atom in [*step.invars, *step.outvars] for axis in self.analysis.axes(atom)}
        return set(innermost(frozenset(axes).union(self.plates if step.effects else ())))

    def _masked_index(self, eqn: JaxprEqn) -> Named | None:
        is_index = eqn.primitive.name == "axis_index"
        return self.indices.get(eqn.params["axis_name"]) if is_index else None

    def _call(self, call: Call, inputs: list[Named]) -> list[Named]:
        if call.node not in self.analysis.phased:
            inputs = [*map(self.lifted, inputs)]
        match node := call.node:
            case Site():
                outputs = (self._list if node.axis.listed else self._site)(node, inputs, call)
                return outputs if self.given is None else self._keep(node, outputs)
            case Plate():
                return self._plate(node, inputs)
            case Scan():
                return run_scan(self, node, inputs)
            case Locate():
                self.records[node.axis, "places"] = places = node.join(inputs).bound()
                self.records[node.axis, "live"] = places.live
                return []
            case Gather():
                return [x.release(node.axis) for x in inputs]
            case Noise():
                return [self._keys(np.uint32(node.salt), self.analysis.axes(call.outvars[0]))]
            case Cost() | Report():
                arrays = [x.spread(self.analysis.parents[node].axes) for x in inputs[:1]]
                self.records[node] = inputs if isinstance(node, Report) else arrays[0]
                if self.beam is not None:
                    self.records[node, self.beam.axis] = search.weights(self.beam)
                return []

    def _keys(self, salt: Any, axes: Axes) -> Named:
        if self.places is not None:
            steps = {time: Named(step) for time, step in self.steps.items()}
            return keys_at(self.key, salt, steps, axes, self.places)
        sizes = tuple(axis.size for axis in axes)
        return Named(fold_keys(self.key, (salt, *self.steps.values()), sizes), axes)

    def _site(self, site: Site, inputs: list[Named], call: Call) -> list[Named]:
        axes = ordered(self.analysis.parents[site].axes)
        (_, values, weight), noise = self._noises.pop(site)
        outputs = _run(values, [*inputs, *noise], axes)
        if weight is not None:
            known = [
                *zip(values.invars, inputs, strict=False),
                *zip(values.outvars, outputs, strict=True),
            ]
            arguments = [next(x for atom, x in known if atom is var) for var in weight.invars]
            fn = functools.partial(_run, weight, axes=axes)
            self._unweighed[site] = Task((likeness(weight), axes), fn, arguments)
            return outputs
        if site.axis.kind is Kind.OUTCOMES and site.axis.size > 1:
            outputs = [x.bind(site.axis) for x in outputs]
        if site.has_weight:
            self.records[site] = outputs.pop(-1 - site.has_control)
        return outputs

    def _list(self, site: Site, inputs: list[Named], call: Call) -> list[Named]:
        """Every outcome of a site. The work is not repeated for members that share its inputs."""
        results = [self.analysis.axes(atom) for atom in site.body.outvars]
        axes = ordered(axis for axes in [*results, *(x.axes for x in inputs)] for axis in axes)
        outputs = _run(site.body, [*inputs, Named(self.key)], axes, results)
        *values, logs, zeros, weights = (x.bind(site.axis) for x in outputs)
        self.records[site], self.records[site, "logs"] = weights, logs
        if site.has_zeros:
            self.records[site, "zeros"] = zeros
        # An outcome that never happens might not have a finite cost, so another stands in for it.
        axes = self.analysis.axes(call.outvars[0]) if values else logs.axes
        possible = Named(~jnp.isneginf(logs.array), logs.axes)
        possible = possible.reduce(jnp.any, set(logs.axes) - set(axes)).release(site.axis)
        first = possible.array.argmax(-1, keepdims=True)
        index = Named(jnp.where(possible.array, np.arange(site.axis.size), first), possible.axes)
        return [x.take(site.axis, index.bind(site.axis)).spread(axes) for x in values]

    def _search(self, site: Any, inputs: list[Named]) -> tuple[search.Parents, list[Named]]:
        """Extend the beam. This gives each trajectory's place before, and the site's values."""
        assert self.beam is not None
        axes = self.beam.log_p.axes
        any_choices = Named(np.zeros(site.body.invars[-1].aval.shape, np.int32))
        log_probs = _run(site.body, [*inputs, any_choices], axes)[-1]
        keys = self._keys(
            np.uint32(site.salt), tuple(axis for axis in axes if axis is not site.axis)
        )
        self.beam, parents, choices = search.extend(self.beam, log_probs, keys)
        inputs = [search.follow(x, parents) for x in inputs]
        return parents, _run(site.body, [*inputs, choices], axes)[:-1]

    def _keep(self, site: Site, values: list[Named]) -> list[Named]:
        """Record a site's values, after replacing them by any that are given."""
        if self.given and site.name in self.given:
            around = self.analysis.around(site)
            name = Named if self.places is None else self.places.from_flat
            values = [name(array, around) for array in self.given[site.name]]
            for axis in (axis for axis in around if not axis.above):
                if axis in self.steps:
                    values = [x.take(axis, Named(self.steps[axis])) for x in values]
                elif axis.name in self.indices:
                    values = [x.take(axis, self.indices[axis.name]) for x in values]
        self.records[site, "values"] = [*map(self.lifted, values)]
        return values

    def _plate(self, plate: Plate, inputs: list[Named]) -> list[Named]:
        axis, closed = plate.axis, inputs[: plate.num_closed]
        mapped = [x.bind(axis) for x in inputs[plate.num_closed :]]
        if axis.above:
            places, segments = self.records[axis, "places"], axis.above[0]
            # A segment without live elements has values that the inner plate must not compute on.
            fill = lambda x: fill_masked(x, places.filled, segments) if segments in x.axes else x
            inner, closed = self.among(places), [*map(fill, closed)]
        else:
            inner = dataclasses.replace(self, plates=(*self.plates, axis))
        if plate.masked:
            mask = mapped.pop()
            index = Named(jnp.arange(axis.size, dtype=jnp.int32), (axis,))
            read = mask
            if axis.above and places.is_plain:  # The first slot is live if any is.
                mapped = [select(mask, x, jax.lax.stop_gradient(x.first([axis]))) for x in mapped]
                read = mask.first([axis])
            index, *mapped = (fill_masked(x, read, axis) for x in [index, *mapped])
            closed, mapped = [shield(x, read) for x in closed], [*mapped, mask]
            inner.indices = {**inner.indices, axis.name: places.positions if axis.above else index}
            self.records[axis, "live"] = mask
        if plate.defers_scale:
            self.records[axis, "scale"] = closed[-1]
        outputs = inner.run(plate.body, closed + mapped)
        whole = plate.whole or [False] * len(outputs)
        return [x if kept else x.release(axis) for x, kept in zip(outputs, whole, strict=True)]

    def checked(self, loss: Array, is_valid: Callable[[Array], Array], inputs: Any) -> Array:
        """`loss`, with the derivatives of NaN that it lost on the way if it isn't valid."""
        sites = [node for node in self.analysis.parents if isinstance(node, Site)]
        is_contained = any(map(self.analysis.shows_impossible, sites))
        return exposed(loss, ~is_valid(loss), inputs) if is_contained else loss

    @usual_promotion()
    def masked(self, node: Site | Report, values: list[Named]) -> list[Named]:
        """Values that were recorded at `node`, along all the plates around, and 0 if masked."""
        for plate in self.analysis.plates[node]:
            if (plate, "live") in self.records:
                values = [x.where(self.records[plate, "live"], 0) for x in values]
        return [x.spread(self.analysis.around(node)) for x in values]


def _placed(variables: Sequence[Var], values: Sequence[Named]) -> dict[Var, Named]:
    """Each variable's value, divided among devices as the model saw it when it was traced."""
    return {var: x.placed(var.aval) for var, x in zip(variables, values, strict=True)}


def _run(
    body: Body,
    inputs: Sequence[Named],
    axes: Axes,
    results: Sequence[Axes] = (),
    bind: Callable[..., Any] = bind_in_context,
) -> list[Named]:
    """Run plain equations for each index of `axes`. By default each result varies over them all."""
    fn = lambda *args: run_equations(body, bind, *args)
    return call_mapped(fn, inputs, axes, results or [axes] * len(body.outvars))
