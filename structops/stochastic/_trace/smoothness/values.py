"""A value of a program as a formula, with what is known of where it breaks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from structops.stochastic._trace.smoothness.pointwise import (
    Break,
    Formula,
    Input,
    break_at,
)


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
        cause = facts_of(switch.args)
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


def facts_of(values: Iterable[Value]) -> Facts:
    return Facts().joined(*(x.facts for x in values))


def settled(values: Iterable[Value]) -> Facts:
    return Facts().joined(*(x.settled() for x in values))


def kind_of(aval: Any) -> str:
    kinds = {"bool": jnp.bool_, "integer": jnp.integer}
    dtype = getattr(aval, "dtype", np.float32)
    return next((name for name, kind in kinds.items() if jnp.issubdtype(dtype, kind)), "real")


def fresh(facts: Facts, atom: Any) -> Value:
    """A value of the type of `atom`, of which no more is known than these facts."""
    kind = kind_of(atom.aval)
    facts = facts if kind == "real" else facts._replace(roots=frozenset())
    return Value(facts, kind, is_scalar=not getattr(atom.aval, "shape", ()))


def given(place: int, array: Any, atom: Any) -> Value:
    """The input of a program."""
    is_real = jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    if isinstance(array, jax.core.Tracer):
        return fresh(Facts(frozenset([Root(place)] * is_real)), atom)
    is_number = jnp.issubdtype(atom.aval.dtype, jnp.floating) or kind_of(atom.aval) != "real"
    return Value(kind=kind_of(atom.aval), known=array if is_number else None)
