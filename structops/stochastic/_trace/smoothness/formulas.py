"""Following a program's values as formulas, to find where they break as a random number moves.

Elementwise equations build up a formula. Its switches, such as comparisons, stay open until another
kind of equation reads it, and `pointwise.py` then judges each. A function with a custom derivative
and a value under `stop_gradient` have the derivative that their author chose, and never break.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from structops._core.tracing.jaxprs import equations_within
from structops.stochastic._trace.nested import (
    CALLS,
    NUMPYRO,
    author_of,
    is_models_own,
    is_numerical,
    scan_sizes,
)
from structops.stochastic._trace.smoothness.pointwise import (
    FUNCTIONS,
    PIECES,
    STEPS,
    Break,
    moves_ends,
)
from structops.stochastic._trace.smoothness.values import (
    Facts,
    Fault,
    Root,
    Value,
    facts_of,
    fresh,
    given,
    kind_of,
    settled,
)

_CONTINUOUS = {"max", "min", "abs", "clamp"}
_LAYOUTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}
_IDENTITIES = {"copy", "copy_p", "name", "real", "sharding_constraint", "reshard", "pvary"}
_EXTREMES = {"reduce_max", "reduce_min", "cummax", "cummin", "reduce_window_max"}
_EXTREMES |= {"reduce_window_min", "scatter-max", "scatter-min"}
_SQUASHES = {"exp", "logistic", "tanh", "logaddexp", "max", "clamp"}
_RANKINGS = {"argmax", "argmin", "sort", "top_k", "approx_top_k"}
_RANGES = ("_GreaterThan", "_LessThan", "_Interval", "_OpenInterval")
_LONGEST_OPEN = 24
"""A switch is judged once this many operations have followed it."""


class Walk:
    """Makes the values of equations. The same operation on the same values gives the same one."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self.shifts: set[Fault] = set()
        """The kinks of maxima that only keep an `exp` from overflowing, and so cancel."""

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        try:
            if key in self._made:
                return self._made[key]
        except TypeError:
            return make()
        return self._made.setdefault(key, make())

    def number(self, x: Any) -> Value:
        if np.ndim(x) or np.iscomplexobj(x):
            return Value(known=None if np.iscomplexobj(x) else x)
        kind = "positive" if x > 0 else "real"
        return self._once(float(x), lambda: Value(kind=kind, known=float(x), is_scalar=True))

    def run(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a jaxpr, open or closed."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        closed = [given(0, x, var) for x, var in zip(consts, jaxpr.constvars, strict=True)]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        return self.steps(variables, jaxpr.eqns, jaxpr.outvars, [*closed, *inputs])

    def steps(self, invars: Any, steps: Any, outvars: Any, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(invars, inputs, strict=True))
        read = lambda atom: self.number(atom.val) if isinstance(atom, Literal) else values[atom]
        for step in steps:
            outputs = self.step(step, [*map(read, step.invars)])
            values.update(zip(step.outvars, outputs, strict=True))
        return [*map(read, outvars)]

    def step(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name == "custom_jvp_call":
            own = params["call_jaxpr"].jaxpr.debug_info.func_name
            if own in ("relu", "relu6") and len(args) == 1:
                return self.run(params["call_jaxpr"], args)
            name = own if own == "logaddexp" and len(args) == 2 else name
        if params.get("name") == "signbit":
            return [self.apply("lt", [*args, self.number(0)], "bool", True)]
        if name == "argmax" and args[0].rows and params["axes"] == (0,):
            return [self.apply("first_largest", args[0].rows, "integer")]
        if _interpolates(eqn):
            return [fresh(settled(args).broken(Break.KINK, "interp"), eqn.outvars[0])]
        if is_models_own(eqn):
            return self._control_flow(eqn, args)
        key = eqn.primitive, *params.items(), *args, *(atom.aval for atom in eqn.invars)
        value = self._elementwise(eqn, name, args) if len(eqn.outvars) == 1 else None
        outputs = [value] if value else self._once(key, lambda: self._opaque(eqn, args))
        if rows := self._rows(eqn, args):
            outputs[0].rows = rows
        return outputs

    def _rows(self, eqn: Any, args: list[Value]) -> list[Value] | None:
        """The rows of the result, if `eqn` stacks conditions or counts along such a stack."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cumsum" and args[0].rows and not (params["axis"] or params["reverse"]):
            return [*itertools.accumulate(args[0].rows, lambda *x: self.apply("add", x, "integer"))]
        if not args or kind_of(eqn.invars[0].aval) != "bool":
            return None
        if name == "broadcast_in_dim" and params["shape"] == (1, *eqn.invars[0].aval.shape):
            return None if args[0].is_scalar else args
        if name == "concatenate" and not params["dimension"]:
            sizes = [atom.aval.shape[0] for atom in eqn.invars]
            parts = [[x] if x.is_scalar else x.rows or [] for x in args]
            return [*itertools.chain(*parts)] if [*map(len, parts)] == sizes else None
        return args if name == "stack" and not params["axis"] else None

    def _elementwise(self, eqn: Any, name: str, args: list[Value]) -> Value | None:
        before, after = [atom.aval for atom in eqn.invars], eqn.outvars[0].aval
        kind, types = kind_of(after), [getattr(aval, "dtype", float) for aval in before]
        if name != "stop_gradient" and any(jnp.issubdtype(t, jnp.complexfloating) for t in types):
            return None
        if name in _LAYOUTS and len(args) == 1:
            stays = name == "broadcast_in_dim" and before[0].ndim == after.ndim
            stays |= name == "reshape" and before[0].shape == after.shape
            key = name, str(eqn.params), before[0]
            return args[0] if stays else self._moved(args[0], key, _LONGEST_OPEN)
        if name == "convert_element_type":
            if kind == "real" or kind_of(before[0]) in (kind, "bool"):
                return args[0]
            name, args = ("ne", [*args, self.number(0)]) if kind == "bool" else ("trunc", args)
        if name in _IDENTITIES and len(args) == 1 and before[0].dtype == after.dtype:
            return args[0]
        if name == "stop_gradient":  # The product keeps the formula, and drops the rest.
            facts = args[0].facts._replace(roots=frozenset(), faults=frozenset())
            parts = args[0], self.number(1)
            return Value(facts, args[0].kind, "mul", parts, is_scalar=args[0].is_scalar)
        if name == "integer_pow":
            name, args = "pow", [*args, self.number(eqn.params["y"])]
        is_bitwise = kind == "integer" and name in ("and", "or", "xor", "not", "div")
        if name not in FUNCTIONS or is_bitwise:
            return None
        facts = facts_of(args)
        switches = name in PIECES or name in ("eq", "ne")
        switches &= name != "div" or args[1].name in ("abs", "sqrt") or _is_kink_of(*args)
        matters = (facts.random and facts.roots) or any(x.open for x in args)
        switches = bool(switches and matters) and not is_numerical(eqn)
        path, function = author_of(eqn) if switches else ("", "")
        if path.endswith(NUMPYRO + "constraints.py"):
            # Only a free number can fail NumPyro's check of a support, and only that of a range.
            switches = function.startswith(_RANGES) and not (facts.confined or facts.squashed)
        return self.apply(name, args, kind, switches)

    def apply(self, name: str, args: Sequence[Value], kind: str, switches: bool = False) -> Value:
        key = name, kind, switches, *args
        return self._once(key, lambda: self._applied(name, tuple(args), kind, switches))

    def _applied(self, name: str, args: tuple[Value, ...], kind: str, switches: bool) -> Value:
        facts = cause = facts_of(args)
        is_test = name in ("eq", "ne")
        if is_test and args[0] is args[1]:  # A test for NaN.
            return self.number(name == "eq")
        is_tie = is_test and switches and all(x.facts.random for x in args)
        if is_tie and any(fault.operation in _EXTREMES for fault in facts.faults):
            facts = facts.broken(Break.JUMP, name)
        if name == "exp" and args[0].name == "sub":
            self.shifts.update(
                f for f in facts.faults if f.ranked is args[0].args[0] and f.operation in _EXTREMES
            )
        facts = facts.finite() if name in _SQUASHES else facts
        facts = facts.stepped() if name in STEPS or kind == "bool" else facts
        kind = "positive" if kind == "real" and _is_positive(name, args) else kind
        value = Value(facts, kind, name, args, is_scalar=all(x.is_scalar for x in args))
        for switch, may_jump in (item for x in args for item in x.open.items()):
            value.open[switch] = may_jump or value.open.get(switch) or (is_test and switches)
        value.reach = frozenset(value.open)
        for switch, may_jump in list(value.open.items()):
            if value.depth - switch.depth > _LONGEST_OPEN:
                value.close(switch)
            elif may_jump and name in ("select_n", "mul"):
                if (found := value.judge(switch, Break.KINK)) is Break.EDGE:
                    value.close(switch)
                elif found is not Break.JUMP:
                    value.open[switch] = False
        if switches and not is_test and cause.random and cause.roots:
            value.open[value] = name not in _CONTINUOUS
        return value

    def _moved(self, x: Value, layout: Hashable, depth: int) -> Value:
        """`x` with its elements in other places. A formula that may jump moves input by input."""

        def make() -> Value:
            if depth and x.args and any(x.open.values()):
                args = [self._moved(arg, layout, depth - 1) for arg in x.args]
                return self.apply(x.name, args, x.kind, x in x.open or x.name in ("eq", "ne"))
            return Value(x.settled(), x.kind, known=x.known)

        return x if x.is_scalar else self._once((layout, x), make)

    def _opaque(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        is_positive = bool(args) and args[0].kind == "positive" and not args[0].open
        facts = settled(args)
        facts = facts.finite() if name.startswith("custom_") else facts
        facts = facts._replace(squashed=False) if name == "dot_general" else facts
        outputs = [fresh(facts, var) for var in eqn.outvars]
        noise = Value(facts, "uniform", is_scalar=bool(outputs) and outputs[0].is_scalar)
        if name == "bitcast_convert_type" and facts.random and args[0].kind == "integer":
            return [self.apply("add", [noise, self.number(1)], "real")]
        if name == "random_gamma":  # It has the ends of an exponential variable.
            gamma = self.apply("abs", [self.apply("log", [noise], "real")], "real")
            return [self.apply("log", [gamma], "real") if eqn.params["log_space"] else gamma]
        if name in ("gather", "dynamic_slice"):
            kept = {f._replace(kind=Break.KINK) if f.ranked is args[0] else f for f in facts.faults}
            outputs[0].facts = outputs[0].facts._replace(faults=frozenset(kept))
        elif name in ("reduce_sum", "cumsum") and is_positive:
            outputs[0].kind, outputs[0].facts = "positive", facts._replace(squashed=True)
        elif (name in _EXTREMES or name in _RANKINGS) and not is_numerical(eqn):
            jumps = args[0].settled().broken(Break.JUMP, name, args[0]).stepped()
            for i, x in enumerate(outputs):
                if x.kind != "real":
                    x.facts = facts.stepped().joined(jumps)
                else:
                    x.facts = facts.joined(jumps) if i else facts.broken(Break.KINK, name, args[0])
        elif facts.random and facts.roots and not name.startswith("custom_"):
            for x in outputs:  # Integers can't follow a real number without jumping.
                if x.kind != "real" and not is_numerical(eqn):
                    x.facts = facts.broken(Break.JUMP, name).stepped()
        return outputs

    def _control_flow(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in CALLS:
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), args)
        if name == "cond":
            cases = [self.run(branch, args[1:]) for branch in params["branches"]]
            pick = lambda var, *options: self.apply(
                "select_n", [args[0], *options], kind_of(var.aval)
            )
            return [*map(pick, eqn.outvars, *cases)]
        if name == "scan":
            step = functools.partial(self.run, params["jaxpr"])
            return self.loop(step, args, *scan_sizes(params), eqn.outvars)
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def turn(inputs: list[Value]) -> list[Value]:
            goes_on = settled(self.run(params["cond_jaxpr"], inputs[:first] + inputs[second:]))
            outputs = self.run(params["body_jaxpr"], inputs[first:])
            return [Value(x.settled().joined(goes_on.stepped())) for x in outputs]

        return self.loop(turn, args, second, len(args) - second, eqn.outvars)

    def loop(
        self, step: Callable[..., list[Value]], args: list[Value], first: int, n: int, outvars: Any
    ) -> list[Value]:
        """The outputs of a loop that closes over `first` of `args`, and carries the next `n`."""

        def lasting(x: Value) -> Facts:
            faults = frozenset(
                fault._replace(ranked=None) for fault in x.settled().faults - self.shifts
            )
            return x.facts._replace(faults=faults)

        carry, rows = [*map(lasting, args[first : first + n])], [*map(row_of, args[first + n :])]
        while True:
            outputs = [*map(lasting, step([*args[:first], *map(fresh, carry, outvars), *rows]))]
            if (grown := [*map(Facts.joined, carry, outputs)]) == carry:
                return [*map(fresh, carry + outputs[n:], outvars)]
            carry = grown


def _interpolates(eqn: JaxprEqn) -> bool:
    """Whether it is one of JAX's linear interpolations, whose lookups hide that they join up."""
    if eqn.params.get("name") not in ("_interp", "_map_coordinates"):
        return False
    return not any(e.primitive.name == "round" for e in equations_within(eqn.params["jaxpr"]))


def row_of(x: Value) -> Value:
    """Any one row of an array."""
    return Value(x.settled(), x.kind, known=x.known)


def _is_kink_of(a: Value, b: Value) -> bool:
    return a.name in ("abs", "max", "min") and b in a.args


def _is_positive(name: str, args: Sequence[Value]) -> bool:
    """Whether the result is above 0 for almost all arguments."""
    if name in ("exp", "logistic", "abs", "square", "sqrt", "rsqrt", "cosh"):
        return True
    if name in ("pow", "logaddexp") and isinstance(last := args[1].known, float):
        return last % 2 == 0 if name == "pow" else last >= 0
    if name == "mul" and args[0] is args[1]:
        return True
    return name in ("add", "mul", "div", "max", "min") and all(x.kind == "positive" for x in args)


def moving_support(sampler: Any) -> list[Any]:
    """The constants of a traced function of a key that move the set of values that it draws."""
    jaxpr, roots = sampler.jaxpr, set[Root]()
    inputs = [*map(given, itertools.count(), sampler.consts, jaxpr.constvars)]
    variables, key = [*jaxpr.constvars, *jaxpr.invars], Value(Facts(random=True))
    for x in Walk().steps(variables, jaxpr.eqns, jaxpr.outvars, [*inputs, key]):
        if not x.facts.random:
            roots |= x.facts.roots
        elif x.facts.roots:
            formula, values = x.formula(lambda _: True, 0)
            moved = [values[i].facts for i in moves_ends(formula)]
            roots.update(*(facts.roots for facts in moved if not facts.random))
    return [sampler.consts[root.place] for root in sorted(roots)]
