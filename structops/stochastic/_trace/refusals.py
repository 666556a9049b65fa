"""The models whose estimates would be biased, or too large, and what to do instead."""

import math
from collections.abc import Iterable, Mapping

from structops.stochastic._trace.lineage import Credit, Lineage, join
from structops.stochastic._trace.program import Axis, Kind, Locate, Site, ordered


class BudgetError(ValueError):
    """More combinations of samples than the budget allows."""


class CouplingError(ValueError):
    """Weighted outcomes were combined in a way that their weights don't describe."""


def check_budget(axes: Iterable[Axis], budget: float) -> None:
    axes = [axis for axis in axes if axis.holds_samples]
    if len(axes) > 1 and (size := math.prod(axis.size for axis in axes)) > budget:
        sizes = " x ".join(f"{axis.size} ({axis.name!r})" for axis in ordered(axes))
        remedy = "Draw fewer, let the sites share one axis with `st.sample(..., axis=)`"
        if all(axis.listed for axis in axes):
            remedy = "Let each site depend on fewer others"
        raise BudgetError(
            f"One value depends on {size:,} combinations of samples, over the `budget` of "
            f"{budget:,}: {sizes}. {remedy}, add independent costs one by one, or raise "
            "`budget=`."
        )


def check_credit(
    credit: Credit, span: frozenset[Axis], made_in: Mapping[Axis, tuple[Axis, ...]]
) -> None:
    """Refuse to combine weighted outcomes, since their weights hold one at a time."""
    site, past, across = credit[:3]
    if site.axis.kind is Kind.OUTCOMES and (past or across):
        axis = past or ordered(across)[0]
        parts = {Kind.PLATE: "members of plate", Kind.TIME: "steps of scan"}
        where = f"several {parts.get(axis.kind, 'samples of')} {axis.name!r}"
        raise coupling_error(site, where)
    for axis in ordered(span):
        if times := [t for t in made_in.get(axis, ()) if t is past or t in across]:
            raise CouplingError(
                f"Site {site.name!r} ({site.label}) is drawn for each outcome of {axis.name!r} "
                f"and affects later steps of scan {times.pop().name!r}, so the outcomes would "
                "multiply at each step. Enumerate both sites, or neither."
            )


def refuse_drawn_layout(node: Locate, inputs: list[Lineage]) -> None:
    layout = node.join(inputs).layout
    if names := sorted({s.site.name for s in join([layout.lengths, layout.segment_ids]).sources}):
        raise ValueError(
            f"The lengths of the segments of plate {node.axis.above[0].name!r} depend on the sites "
            f"{names}. Keep the lengths fixed, and leave elements out with the `mask` of an inner "
            "plate."
        )


def coupling_error(site: Site, where: str) -> CouplingError:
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
