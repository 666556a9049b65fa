"""Where a model's costs jump or have a kink at a random place, and what to do about it.

The derivative of an expectation then has a term for the probability that crosses that place, which
no derivative of the program holds: the first derivative for a jump, the second for a kink, and the
third where only the curvature jumps. `Score` has the term for the parameters of a site. For any
other input, the derivative is refused.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from structops.stochastic._checks import differentiable_to
from structops.stochastic._trace.program import (
    Body,
    Call,
    Cost,
    Noise,
    Plate,
    Scan,
    Site,
    nodes_within,
)
from structops.stochastic._trace.smoothness.formulas import Walk, row_of
from structops.stochastic._trace.smoothness.pointwise import Break
from structops.stochastic._trace.smoothness.values import (
    Facts,
    Fault,
    Root,
    Value,
    fresh,
    given,
    settled,
)
from structops.stochastic._trace.tracing import Traced

_JUMP = (
    "A cost jumps (at `{}`) at a place that depends on both a continuous draw and what is being "
    "differentiated, so this derivative would be biased. If the draw is made by `st.Reparam` or "
    "`st.REBAR`, use `st.Score`. If a parameter moves the jump itself, as `t` does in `z > t`, "
    "sample `z - t` at the site instead, or smooth the jump. To leave the jump out of the "
    "derivative, put its argument in `lax.stop_gradient`."
)
_SUPPORT = (
    "The support of a site moves with what is being differentiated, or a step in its density does, "
    "so an estimator that weighs draws by their density would be biased. Use `st.Reparam` with a "
    "cost that has no jump, or draw from a fixed support and transform the draw."
)
_KINK = (
    "A cost has a kink (at `{}`) at a place that depends on both a continuous draw and what is "
    "being differentiated, so a derivative of this order would be biased. Use a smooth function, "
    "such as `softplus` for `relu`. If only a site's parameters move the kink, give it `st.Score`."
)


class _ModelWalk(Walk):
    def __init__(self, all_move: bool) -> None:
        super().__init__()
        self._all_move = all_move
        self.faults: set[Fault] = set()

    def body(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        return self.steps(*body, inputs)

    def step(self, eqn: Any, args: list[Value]) -> list[Value]:
        if not isinstance(eqn, Call):
            return super().step(eqn, args)
        match node := eqn.node:
            case Site():
                return [*map(fresh, self._site(node, args), eqn.outvars)]
            case Noise():
                return [Value(Facts(random=True))]
            case Plate():
                rows = map(row_of, args[node.num_closed :])
                args = self.body(node.body, [*args[: node.num_closed], *rows])
            case Scan():
                step = lambda inputs: self.body(node.body, inputs)
                return self.loop(step, args, node.num_closed, node.num_carry, eqn.outvars)
            case Cost(credited=True):
                # Training a control variate takes a second derivative, which need not be unbiased.
                least = Break.JUMP if node.control_of else Break.BEND
                self.faults.update(f for f in settled(args).faults if f.kind >= least)
        return [fresh(x.settled(), var) for x, var in zip(args, eqn.outvars, strict=False)]

    def _site(self, site: Site, args: list[Value]) -> Any:
        """The facts of each output. A break in a site's parameters is one in what it draws."""
        inherited = Facts(faults=settled(args).faults)
        if not site.is_continuous:
            return itertools.repeat(inherited)
        outputs = [x.settled() for x in self.body(site.body, [*args, Value(Facts(random=True))])]
        if site.has_weight:
            own = outputs.pop(-1 - site.has_control).faults - inherited.faults
            renamed = frozenset(fault._replace(operation="log_prob") for fault in own)
            inherited = inherited.joined(Facts(faults=renamed))
        found = []
        for facts, atom in zip(outputs, site.body.outvars, strict=False):
            if site.may_score:
                places = [root.place for root in facts.roots] + [-1] * self._all_move
                facts = facts._replace(roots=frozenset(Root(i, site.name) for i in places))
            if fresh(facts, atom).kind != "real":
                facts = facts.stepped()
            found.append(
                inherited.joined(facts)._replace(confined=site.is_confined, squashed=False)
            )
        if site.has_control:
            found[-1] = outputs[-1]
        return found


def faults_of(traced: Traced, all_move: bool = False) -> set[Fault]:
    """The breaks in a model's costs. With `all_move`, every site counts as differentiated."""
    inputs = [*map(given, itertools.count(), traced.closed, traced.body.invars)]
    is_random = lambda node: isinstance(node, Noise) or getattr(node, "is_continuous", False)
    walk = _ModelWalk(all_move)
    moves = all_move or any(x.facts.roots for x in inputs)
    if moves and any(map(is_random, nodes_within(traced.body))):
        walk.body(traced.body, inputs)
    return walk.faults - walk.shifts


def sites_to_score(faults: set[Fault]) -> set[str]:
    return {r.via for f in faults if f.kind is Break.JUMP for r in f.roots if r.via is not None}


def guard_inputs(arrays: Sequence[Any], faults: set[Fault]) -> list[Any]:
    """The inputs of a model, which refuse the derivatives that would be biased."""
    arrays = list(arrays)
    for order, kind in enumerate([Break.JUMP, Break.KINK, Break.BEND]):
        found = [fault for fault in faults if fault.kind is kind]
        if places := sorted({root.place for fault in found for root in fault.roots}):
            where = "`, `".join(sorted({fault.operation for fault in found}))
            text = (_KINK if order else _SUPPORT if "log_prob" in where else _JUMP).format(where)
            guarded = differentiable_to(order, text, [arrays[i] for i in places])
            for i, x in zip(places, guarded, strict=True):
                arrays[i] = x
    return arrays
