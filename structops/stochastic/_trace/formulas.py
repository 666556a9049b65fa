"""Following a program's values as formulas, to find where they break as a random number moves.

Elementwise equations build up a formula. Its switches, such as comparisons, stay open until another
kind of equation reads it, and `pointwise.py` then judges each. A function with a custom derivative
and a value under `stop_gradient` have the derivative that their author chose, and never break.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from structops._core.jaxprs import equations_within
from structops.stochastic._trace.nested import (
    CALLS,
    NUMPYRO,
    author_of,
    is_models_own,
    is_numerical,
    scan_sizes,
)
from structops.stochastic._trace.pointwise import (
    FUNCTIONS,
    PIECES,
    STEPS,
    Break,
    Formula,
    Input,
    break_at,
    moves_ends,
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


class Root(NamedTuple):
    """An input of the program, which may be differentiated."""

    place: int
    via: str | None = None
    """The last site on the way from it whose estimator is ours to choose."""


class Fault(NamedTuple):
    """A break that is at a random place, and that moves with some inputs."""

    kind: Break
    roots: frozenset[Root]
    operation: str
    ranked: "Value | None" = None
    """The array whose order it comes from. Reading that same array in that order is continuous."""


class Facts(NamedTuple):
    """What a value passes on to all that is computed from it."""

    roots: frozenset[Root] = frozenset()
    faults: frozenset[Fault] = frozenset()
    random: bool = False
    """Whether it varies continuously with some noise."""
    confined: bool = False
    """Whether it comes from a draw with a bounded support, which a density may check it against."""
    squashed: bool = False
    """Whether it comes from a function like `exp`, which keeps it from crossing 0 or 1."""

    def joined(self, *others: "Facts") -> "Facts":
        roots, faults, *flags = zip(self, *others, strict=True)
        return Facts(_union(roots), _union(faults), *map(any, flags))

    def finite(self) -> "Facts":
        """After a function that is finite at infinity, an infinite jump is an ordinary one."""
        edges = {f._replace(kind=Break.JUMP) for f in self.faults if f.kind is Break.EDGE}
        return self._replace(faults=self.faults | edges, squashed=True)

    def broken(self, kind: Break, operation: str, ranked: "Value | None" = None) -> "Facts":
        if not (self.random and self.roots):
            return self
        return self._replace(faults=self.faults | {Fault(kind, self.roots, operation, ranked)})

    def stepped(self) -> "Facts":
        return Facts(faults=self.faults)


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return functools.reduce(lambda a, b: a if a is b or not b else a | b if a else b, sets)


@dataclasses.dataclass(eq=False)
class Value:
    """Any one element of an array: a function of `args`, or else an input of formulas."""

    facts: Facts = dataclasses.field(default_factory=Facts)
    kind: str = "real"
    name: str = ""
    args: tuple["Value", ...] = ()
    known: Any = None
    """The array itself, if it is no tracer."""
    is_scalar: bool = False
    open: dict["Value", bool] = dataclasses.field(default_factory=dict)
    """The switches that have not been judged, and whether each may still make it jump."""
    reach: frozenset["Value"] = frozenset()
    """The switches that were open in its arguments."""
    rows: list["Value"] | None = None
    """What it was stacked from. `jnp.select` finds its choice in a stack of conditions."""
    order: int = dataclasses.field(default_factory=itertools.count().__next__)

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((x.depth for x in self.args), default=0)
        own = frozenset([self.order] if self.known is None or np.ndim(self.known) else [])
        self.inputs: frozenset[int] = _union(x.inputs for x in self.args) if self.args else own

    @functools.cached_property
    def constant(self) -> float | None:
        """The value of every element, if they are known to be the same."""
        if self.known is None or not np.size(self.known):
            return None
        array = np.asarray(self.known)
        return float(array.flat[0]) if array.ndim == 0 or np.all(array == array.flat[0]) else None

    def settled(self) -> Facts:
        """The facts, with the faults of the open switches."""
        return self._settled

    @functools.cached_property
    def _settled(self) -> Facts:
        return self.facts.joined(*map(self._faults_of, self.open))

    def close(self, switch: "Value") -> None:
        self.facts = self.facts.joined(self._faults_of(switch))
        del self.open[switch]

    def _faults_of(self, switch: "Value") -> Facts:
        cause = _joined(switch.args)
        kinks = (f.roots for f in self.facts.faults if f.kind is Break.KINK and not f.ranked)
        if not self.open[switch] and any(roots >= cause.roots for roots in kinks):
            return Facts()
        kind = self.judge(switch, Break.KINK if switch.name == "div" else Break.BEND)
        kind = Break.NONE if switch.name == "div" and kind is not Break.JUMP else kind
        kind = kind if self.open[switch] else min(kind, Break.KINK)
        is_inner = any(x.constant not in (None, 0, 1, -1) for x in switch.args)
        is_beyond = cause.confined or (cause.squashed and not is_inner)
        if kind is Break.NONE or (kind is Break.EDGE and is_beyond):
            return Facts()
        return cause.broken(kind, switch.name).stepped()

    def judge(self, switch: "Value", enough: Break) -> Break:
        """The formula is tried with ever more of what relates its inputs to each other."""
        best, parts = Break.JUMP, [switch]
        if switch.name == "div":  # It jumps only if the divisor vanishes with the numerator.
            above, below = ({x, *x.args} for x in switch.args)
            parts += below - above
            parts += {switch.args[0]}.difference(below, *(x.args for x in below))
        for budget in (0, 2, 8, 40):
            formula, values = self.formula(lambda x: x in parts or switch in x.reach, budget)
            found = break_at(formula, values.index(switch))
            best = min(best, found or (best if budget else Break.NONE))
            if best <= (enough if budget < 8 else Break.KINK):
                break
        return best

    def formula(self, opens: Callable[["Value"], bool], budget: int) -> tuple[Formula, list[Any]]:
        """This value written out through all that `opens`, and `budget` more operations."""
        inner: set[Value] = set()
        outer, waiting = set[Value](), [self]
        while waiting:
            x = waiting.pop()
            if x.args and x not in inner and (opens(x) or not x.inputs):
                inner.add(x)
                waiting += x.args
            elif x not in inner:
                outer.add(x)
        shares = lambda x: any(y is not x and not x.inputs.isdisjoint(y.inputs) for y in outer)
        for _ in range(budget):
            if not (related := [x for x in outer if x.args and (shares(x) or not x.inputs)]):
                break
            inner.add(last := max(related, key=lambda x: x.order))
            outer.update(last.args)
            outer.difference_update(inner)
        values = sorted(inner | outer, key=lambda x: x.order)
        place = {x: i for i, x in enumerate(values)}

        def entry(x: Value) -> Any:
            if x in inner:
                return x.name, tuple(place[arg] for arg in x.args)
            varies = x.facts.random and x.kind in ("real", "positive")
            return Input(x.kind, varies) if x.constant is None else x.constant

        return tuple(map(entry, values)), values


def _joined(values: Iterable[Value]) -> Facts:
    return Facts().joined(*(x.facts for x in values))


def settled(values: Iterable[Value]) -> Facts:
    return Facts().joined(*(x.settled() for x in values))


def _kind(aval: Any) -> str:
    kinds = {"bool": jnp.bool_, "integer": jnp.integer}
    dtype = getattr(aval, "dtype", np.float32)
    return next((name for name, kind in kinds.items() if jnp.issubdtype(dtype, kind)), "real")


def fresh(facts: Facts, atom: Any) -> Value:
    """A value of the type of `atom`, of which no more is known than these facts."""
    kind = _kind(atom.aval)
    facts = facts if kind == "real" else facts._replace(roots=frozenset())
    return Value(facts, kind, is_scalar=not getattr(atom.aval, "shape", ()))


def given(place: int, array: Any, atom: Any) -> Value:
    """The input of a program."""
    is_real = jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    if isinstance(array, jax.core.Tracer):
        return fresh(Facts(frozenset([Root(place)] * is_real)), atom)
    is_number = jnp.issubdtype(atom.aval.dtype, jnp.floating) or _kind(atom.aval) != "real"
    return Value(kind=_kind(atom.aval), known=array if is_number else None)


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
        if not args or _kind(eqn.invars[0].aval) != "bool":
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
        kind, types = _kind(after), [getattr(aval, "dtype", float) for aval in before]
        if name != "stop_gradient" and any(jnp.issubdtype(t, jnp.complexfloating) for t in types):
            return None
        if name in _LAYOUTS and len(args) == 1:
            stays = name == "broadcast_in_dim" and before[0].ndim == after.ndim
            stays |= name == "reshape" and before[0].shape == after.shape
            key = name, str(eqn.params), before[0]
            return args[0] if stays else self._moved(args[0], key, _LONGEST_OPEN)
        if name == "convert_element_type":
            if kind == "real" or _kind(before[0]) in (kind, "bool"):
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
        facts = _joined(args)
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
        facts = cause = _joined(args)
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
                "select_n", [args[0], *options], _kind(var.aval)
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
