"""Running a model once, with one draw at each site."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from structops.ragged import Ragged
from structops.stochastic._expectation import as_key, unwrap
from structops.stochastic._trace.analysis import Analysis, analyse
from structops.stochastic._trace.evaluation import Evaluation
from structops.stochastic._trace.named import Named
from structops.stochastic._trace.program import Site
from structops.stochastic._trace.segments.places import as_result
from structops.stochastic._trace.tracing import Layout, Mode, Names, Scope, trace, type_of


def simulate(
    fn: Callable[..., Any], given: Mapping[str, PyTree] | None = None
) -> Callable[..., tuple[PyTree, dict[str, PyTree]]]:
    """Turn a model into a function that draws once at each site, whatever its estimator.

    The result takes `fn`'s arguments and `key=`, and returns what `fn` does and a dict of each
    site's values. Those have one leading axis for each plate and scan around the site, outermost
    first, and are zero for a masked member. Among a segment's elements they are a `Ragged`. `given`
    fixes some sites at values of that same form, and leaves the sites before them as they are.
    Costs are ignored.

    >>> import jax, jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> def walk():
    ...     step = lambda x, _: (x + st.sample("move", st.Normal(0.0, 1.0)), None)
    ...     return st.scan("time", step, 0.0, length=3)[0]
    >>> st.simulate(walk)(key=jax.random.key(0))[1]["move"].shape
    (3,)
    >>> float(st.simulate(walk, given={"move": jnp.ones(3)})(key=jax.random.key(0))[0])
    3.0
    """
    model, _, _ = unwrap(fn)
    if not isinstance(given, Mapping | None):
        raise TypeError(f"`given` must be a dict of values by site, got {type(given).__name__}.")

    def run(*args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        key = as_key(key, "`st.simulate`")
        scope, result = Scope(Names(), type_of(key), Mode.SIMULATE, 1), Layout(eqx.is_array)
        traced = trace(lambda: result.split(model(*args, **kwargs)), [], scope)
        analysis = analyse(traced.body)
        sites = {node.name: node for node in analysis.parents if isinstance(node, Site)}
        if unknown := [name for name in given or {} if name not in sites]:
            raise ValueError(f"`given` must name sites, among {list(sites)}, got {unknown}.")
        fixed = {name: _as_values(x, sites[name], analysis) for name, x in (given or {}).items()}
        evaluation = Evaluation(analysis, key, fixed)
        outputs = evaluation.run(traced.body, [Named(x) for x in traced.closed])
        values = {}
        for name, site in sites.items():
            arrays = evaluation.masked(site, evaluation.records[site, "values"])
            values[name] = site.join([as_result(x, evaluation.records) for x in arrays])
            if name in fixed and given:
                values[name] = jax.tree.map(_matched, values[name], given[name], is_leaf=_is_ragged)
        return result.join([jnp.asarray(x.array) for x in outputs]), values

    return run


def _is_ragged(x: Any) -> bool:
    return isinstance(x, Ragged)


def _matched(found: Any, given: Any) -> Any:
    if not (_is_ragged(found) and _is_ragged(given)):
        return found
    return found._unless(found._mismatch(given, "`given` and the segments of its site"))


def _as_values(given: PyTree, site: Site, analysis: Analysis) -> list[Array]:
    """The arrays of `given`, after a check that the site could have drawn them."""
    types: list[Any] = [atom.aval for atom in site.body.outvars]
    around, what = analysis.around(site), f"`given[{site.name!r}]`"
    structure: Any = jax.tree.structure(site.join(types))
    names, sizes = [axis.name for axis in around], [axis.size for axis in around]
    elements = next((axis for axis in around if axis.above), None)
    try:
        leaves = structure.flatten_up_to(given)
        leaves = leaves if elements else [jnp.asarray(leaf) for leaf in leaves]
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be arrays in the form {structure}, got {given!r}.") from error
    if elements:
        if not all(map(_is_ragged, leaves)):
            raise TypeError(
                f"{what} must be a Ragged, with a value for each element of {elements.name!r}, got "
                f"{type(given).__name__}."
            )
        others = [axis for axis in around if axis.name != elements.name]
        names, sizes = [axis.name for axis in others], [axis.size for axis in others]
        place = sum(axis.order < elements.above[0].order for axis in others)
        names.insert(place, "slots")
        sizes.insert(place, leaves[0].capacity if leaves else 0)
        leaves = [jnp.asarray(leaf.values) for leaf in leaves]
    for leaf, like in zip(leaves, types, strict=True):
        if leaf.shape != (shape := (*sizes, *like.shape)):
            raise ValueError(
                f"{what} must have shape {shape}, with a leading axis for each of {names}, got "
                f"{leaf.shape}."
            )
        if jnp.issubdtype(leaf.dtype, jnp.inexact) > jnp.issubdtype(like.dtype, jnp.inexact):
            raise TypeError(f"{what} must have the site's type, {like.dtype}, got {leaf.dtype}.")
    return [leaf.astype(like.dtype) for leaf, like in zip(leaves, types, strict=True)]
