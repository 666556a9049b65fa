"""What a traced model is made of.

A model runs once, for one member of each plate and one draw of each site, and leaves a `Body`:
JAX equations with nodes among them. `analysis.py` finds the axes that each value varies over, and
`evaluation.py` runs each equation under a `vmap` for each of those axes and no others.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

Atom = Var | Literal
RETURNED = "(returned)"
"""The name of the cost that a model returns."""
UNNAMED = "(elements "
"""How the name of a plate starts, if it does the arithmetic on a segment."""


class Kind(enum.Enum):
    PLATE = enum.auto()
    TIME = enum.auto()  # the steps of a scan
    DRAWS = enum.auto()  # independent draws, which are averaged
    OUTCOMES = enum.auto()  # values that an estimator chose together, each with its weight


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    name: str
    size: int
    kind: Kind
    order: float
    listed: bool = False
    """Whether it runs over every outcome of a site, so that it can be summed out."""
    mesh_axes: Any = None
    """The Explicit axes of a mesh along which a plate's members are divided."""
    above: tuple["Axis", ...] = ()
    """If it holds the elements of segments, the axes that it takes the place of in a value.

    The first is the segments'. A scan whose lanes start segments at different steps has a second,
    of two phases: a later step of a segment, and its first. What the carry alone decides is then
    computed twice, and not for each lane.
    """

    @property
    def place(self) -> float:
        """Its rank in memory. Elements come where their segments would, as a segment sum wants."""
        return self.above[0].order + 1e-3 * (1 - 1 / self.order) if self.above else self.order

    @property
    def holds_samples(self) -> bool:
        return self.kind in (Kind.DRAWS, Kind.OUTCOMES)


def ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The distinct axes in their order in memory, which `Axis.place` gives."""
    return tuple(sorted(set(axes), key=lambda axis: axis.place))


def innermost(axes: frozenset[Axis]) -> frozenset[Axis]:
    """These axes, without those that the axis of some elements takes the place of."""
    return axes.difference(*(axis.above for axis in axes if axis.above))


class Call(NamedTuple):
    """A node where it stands among the equations."""

    node: "Node"
    invars: list[Atom]
    outvars: list[Var]


class Body(NamedTuple):
    """A traced function. The values that it closed over come first among its inputs."""

    invars: list[Var]
    steps: list[JaxprEqn | Call]
    outvars: list[Atom]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """`body` maps its closure and a key to the values, then any weight, then any control.

    If the axis is listed, `body` gives the values and then the parts of a `Listing`. If the site is
    `searched` by a beam, it maps its closure and a choice for each variable to the values, and then
    the log-probabilities of all choices.
    """

    name: str
    label: str
    salt: int
    axis: Axis
    body: Body
    join: Callable[[Sequence[Any]], Any]
    """Makes the sample from its arrays."""
    has_weight: bool = False
    has_control: bool = False
    has_zeros: bool = False
    """Whether the model may see a value whose probability is 0."""
    is_continuous: bool = False
    """Whether it may draw from a continuum, for the model or for a control variate."""
    is_confined: bool = False
    """Whether its distribution declares a support that is not the whole line."""
    may_score: bool = False
    """Whether it has `Reparam` only by default, so that `Score` may take its place."""
    searched: bool = False
    num_real: int | None = None
    """The number of leading outcomes that are real samples, if the others are relaxed ones."""

    @property
    def own(self) -> tuple[Axis, ...]:
        """The axis of its samples, unless there is no need for one."""
        return (self.axis,) if self.axis.size > 1 or self.axis.listed else ()


@dataclasses.dataclass(frozen=True, eq=False)
class Cost:
    """A cost that the model added.

    With `control_of`, it is instead a term of mean zero that reduces the variance of that site.
    With `bound`, it is an importance-weighted bound over that axis. Its inputs are then the cost
    followed by each draw's baseline, in one vector, and the log-weight before it was gathered.
    """

    name: str | None
    control_of: Site | None = None
    credited: bool = True
    bound: Axis | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """Arrays whose expectations are wanted, and which add nothing to the total."""

    name: str
    join: Callable[[Sequence[Any]], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    salt: int


@dataclasses.dataclass(frozen=True, eq=False)
class Gather:
    axis: Axis


@dataclasses.dataclass(frozen=True, eq=False)
class Locate:
    """The inputs are the arrays of the `Places` of the plate or scan that follows."""

    axis: Axis
    join: Callable[[Sequence[Any]], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Plate:
    """The inputs are the closure, the mapped arrays and, if `masked`, the mask.

    If it `defers_scale`, the last of the closure is what multiplies each member's result once its
    sites are summed out. Otherwise the costs inside are already scaled.
    """

    axis: Axis
    body: Body
    num_closed: int
    masked: bool
    total: Any
    defers_scale: bool
    whole: tuple[bool, ...] | None = None
    """Over segments, which outputs have a row for each slot of the batch, and are not stacked."""


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """The inputs are the closure, the carry and the arrays to step through."""

    time: Axis
    trajectories: Axis
    body: Body
    num_closed: int
    num_carry: int
    beam: Site | None
    """Without replacement, one site that stands for whole trajectories, which are its outcomes."""
    lanes: Axis | None = None
    """Along segments, the second axis of the outputs and of the arrays, which end with the mask."""


Node = Site | Cost | Report | Noise | Gather | Locate | Plate | Scan


def nodes_of(body: Body) -> list[Node]:
    return [step.node for step in body.steps if isinstance(step, Call)]


def nodes_within(body: Body) -> Iterator[Node]:
    """The nodes of `body`, and of the plates and scans in it, in the model's order."""
    for node in nodes_of(body):
        yield node
        if isinstance(node, Plate | Scan):
            yield from nodes_within(node.body)
