"""A model's structure, as text."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from structops.stochastic._expectation import trace_model, unwrap
from structops.stochastic._trace.analysis import Analysis, Term, analyse
from structops.stochastic._trace.lineage import Credit
from structops.stochastic._trace.program import (
    UNNAMED,
    Body,
    Call,
    Cost,
    Kind,
    Plate,
    Report,
    Scan,
    Site,
    ordered,
)
from structops.stochastic._trace.tracing import Mode


def describe(model: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """The plates, scans, sites and costs of a model, and the sites that each descends from.

    `model` is a result of `expectation` or `marginal`, or a function for either. It is traced on
    these arguments, and nothing is drawn. `z[all data]` means the draws of `z` for every index of
    `data`, and `z[earlier walk]` those at the earlier steps of the scan `walk`.

    >>> import jax.numpy as jnp
    >>> from structops import stochastic as st
    >>> def model(logits):
    ...     def one(logit):
    ...         z = st.sample("z", st.Bernoulli(logits=logit), st.Score(n=4))
    ...         st.add_cost(z, name="own")
    ...         return z
    ...     return st.plate("data", one, total=100)(logits).sum() ** 2
    >>> print(st.describe(model, jnp.zeros(8)))
    plate data: 8 members, total 100
      site z: float32[], Bernoulli by Score, 4 samples
      cost own <- z
    cost (returned) <- z[all data]
    """
    fn, has_aux, mode = unwrap(model)
    if mode is Mode.ESTIMATE:
        kwargs.pop("key", None)
    run = lambda: fn(*args, **kwargs)
    traced, _, _ = trace_model(run, has_aux, jax.random.key(0), mode or Mode.ESTIMATE, 2**24, True)
    analysis = analyse(traced.body, eliminates=True, follows_scans=True)
    return "\n".join(_lines(traced.body, analysis))


def _lines(body: Body, analysis: Analysis) -> Iterator[str]:
    for node, _, outvars in (step for step in body.steps if isinstance(step, Call)):
        match node:
            case Plate() if node.axis.name.startswith(UNNAMED):
                pass
            case Plate():
                total = "" if node.total is None else f", total {node.total}"
                members, masked = f"{node.axis.size} members", ", masked" * node.masked
                if node.whole is not None:
                    members, masked = f"{node.axis.size} segments", ""
                elif node.axis.above:
                    members, masked = "a member for each element", ""
                yield f"plate {node.axis.name}: {members}{total}{masked}"
            case Scan():
                n = node.trajectories.size
                many = f", {n} trajectories" if n > 1 else ""
                many += " without replacement" if node.beam else ""
                steps = "a step for each element" if node.lanes else f"{node.time.size} steps"
                yield f"scan {node.time.name}: {steps}{many}"
            case Site():
                values = outvars[: len(outvars) - node.has_control]
                parts = [*(var.aval.str_short() for var in values), node.label]
                if node.axis.size > 1:
                    noun = "samples" if node.axis.kind is Kind.DRAWS else "outcomes"
                    shared = "" if node.axis.name == node.name else f" along {node.axis.name}"
                    parts.append(f"{node.axis.size} {noun}{shared}")
                yield f"site {node.name}: {', '.join(parts)}{_ancestors(node, analysis)}"
            case Report():
                yield f"report {node.name}{_ancestors(node, analysis)}"
            case Cost(credited=False):
                yield f"cost{f' {node.name}' if node.name else ''}, credited to no draw"
            case Cost(control_of=None):
                yield f"cost{f' {node.name}' if node.name else ''}{_ancestors(node, analysis)}"
        if isinstance(node, Plate | Scan):
            yield from (f"  {line}" for line in _lines(node.body, analysis))


def _ancestors(node: Term, analysis: Analysis) -> str:
    credits = analysis.credits(node)
    return f" <- {', '.join(map(_draws, credits))}" if credits else ""


def _draws(credit: Credit) -> str:
    past = credit.past or credit.link
    parts = [f"earlier {past.name}"] if past else []
    for axis in ordered(credit.across):
        parts.append(f"all {'samples of ' if axis.holds_samples else ''}{axis.name}")
    return credit.site.name + (f"[{', '.join(parts)}]" if parts else "")
