"""Running a model's Python once, to record it."""

import contextvars
import dataclasses
import enum
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, get_opaque_trace_state
from jaxtyping import Array, ArrayLike, Bool, Float

from structops._core.arrays import is_traced
from structops._core.tracing.closure import Program
from structops.stochastic._trace.logits import with_smooth_logits
from structops.stochastic._trace.masking import with_indices_outside
from structops.stochastic._trace.named import mesh_of
from structops.stochastic._trace.program import Axis, Body, Call, Gather, Kind, Node

# Holds a node's place in a jaxpr. It is never evaluated or transformed, so it needs no other rule.
_node_p = Primitive("stochastic_node")
_node_p.multiple_results = True
_node_p.def_abstract_eval(lambda *_, index, types: types)


class Mode(enum.Enum):
    """What a model is traced for."""

    ESTIMATE = enum.auto()  # each site as its estimator says
    SUM = enum.auto()  # every outcome of each site
    SIMULATE = enum.auto()  # one draw of each site


@dataclasses.dataclass
class Names:
    """The names, axes and key streams of one model."""

    owners: dict[str, str] = dataclasses.field(default_factory=dict)
    sample_axes: dict[str, Axis] = dataclasses.field(default_factory=dict)
    salts: set[int] = dataclasses.field(default_factory=set)
    num_axes: int = 0
    scored: frozenset[str] = frozenset()
    """The sites whose default estimator is `Score`, since a cost jumps as their draws move."""

    def claim(self, name: str, owner: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"The `name` of a {owner} must be a string, got {name!r}.")
        if name in self.owners:
            raise ValueError(
                f"The name {name!r} is used twice: for a {self.owners[name]} and then for a "
                f"{owner}. Give each its own name, or repeat a site with `st.plate` or `st.scan`."
            )
        self.owners[name] = owner

    def new_axis(self, name: str, size: int, kind: Kind, **options: Any) -> Axis:
        self.num_axes += 1
        return Axis(name, size, kind, self.num_axes, **options)

    def sample_axis(self, name: str, argument: str) -> Axis:
        if name not in self.sample_axes:
            raise ValueError(
                f"`{argument}` must be an earlier site, shared axis or scan, one of "
                f"{list(self.sample_axes)}, got {name!r}. For a plate, use `lax.all_gather`."
            )
        return self.sample_axes[name]

    def salt(self, name: str) -> int:
        """A number to fold into the key, fixed by `name` and unlike any other in the model."""
        digest = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
        salts = ((digest + i) % 2**32 for i in itertools.count())
        salt = next(salt for salt in salts if salt not in self.salts)
        self.salts.add(salt)
        return salt

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets whatever is named between now and its call."""
        owners, sample_axes, salts = dict(self.owners), dict(self.sample_axes), set(self.salts)

        def restore() -> None:
            self.owners, self.sample_axes, self.salts = dict(owners), dict(sample_axes), set(salts)

        return restore


@dataclasses.dataclass
class Scope:
    """The model, plate or scan whose Python is running."""

    names: Names
    key_type: Any
    mode: Mode
    budget: float
    scale: Float[ArrayLike, ""] | None = None
    """What the plates around multiply costs by."""
    live: Bool[Array, ""] | None = None
    """False in a member that any plate around has masked."""
    masked: tuple[Axis, ...] = ()
    """The plates around that have a mask."""
    elements: Axis | None = None
    """The plate or the lanes around that hold the elements of segments."""
    is_divided: bool = False
    """Whether a plate around is divided among devices."""
    beam: Axis | None = None
    """The trajectories of the scan around that samples without replacement."""
    in_beam_step: bool = False
    """Whether this is the step of that scan itself, and no plate or scan within it."""
    nodes: list[Node] = dataclasses.field(default_factory=list)
    trace_state: Any = None

    def child(self) -> "Scope":
        return dataclasses.replace(self, in_beam_step=False, nodes=[], trace_state=None)

    def live_inside(self, mask: Bool[Array, ""], axis: Axis) -> Bool[Array, ""] | None:
        """`live` in a member with this mask. The mask of an element includes its segment's."""
        if self.mode is Mode.SUM:  # Elimination leaves out what is masked.
            return None
        return mask if self.live is None or self.masked == axis.above[:1] else self.live & mask

    def emit(self, node: Node, inputs: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        """Record `node`, and return stand-ins for its outputs, which have these types."""
        self.nodes.append(node)
        return _node_p.bind(*inputs, index=len(self.nodes) - 1, types=tuple(types))

    def gather(self, axis: Axis, arrays: Sequence[Array]) -> list[Array]:
        """Each array at every index of a sample axis, along a new leading one."""
        if axis.size == 1:
            return [x[None] for x in arrays]
        return self.emit(Gather(axis), arrays, [type_of(x, (axis.size, *x.shape)) for x in arrays])


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current_scope(caller: str) -> Scope:
    scope = _scope.get()
    if scope is None:
        raise RuntimeError(
            f"`st.{caller}` was called outside a model. Call it from a function that is wrapped "
            "in `st.expectation` or `st.marginal`. To run it just once, as when initialising a "
            "network, use `st.simulate`."
        )
    if scope.trace_state != get_opaque_trace_state():
        raise RuntimeError(
            f"`st.{caller}` was called inside a raw JAX transform within the model. Use `st.plate` "
            "instead of `vmap` or `lax.map`, and `st.scan` instead of `lax.scan`, `fori_loop` or "
            "`while_loop`. Instead of `cond` or `switch`, sample for every branch and choose with "
            "`jnp.where`. Put `jit`, `grad` and `checkpoint` outside `st.expectation`, or around "
            "functions that neither sample nor add costs."
        )
    return scope


class Traced(NamedTuple):
    body: Body
    closed: list[Any]
    """The values of the body's first inputs."""

    @property
    def types(self) -> list[Any]:
        return [atom.aval for atom in self.body.outvars]


def trace(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    scope: Scope | None = None,
    plate: Axis | None = None,
) -> Traced:
    """Record a function of flat arrays, or of their types. It may sample if it has a scope."""

    def run(*arrays: Array) -> Sequence[Any]:
        if scope is None:
            return fn(*arrays)
        scope.trace_state = get_opaque_trace_state()
        token = _scope.set(scope)
        try:
            return fn(*arrays)
        finally:
            _scope.reset(token)
            scope.live = None  # It may belong to the trace that ends here.

    axis_env = None if plate is None else [(plate.name, plate.size)]
    closed = jax.make_jaxpr(run, axis_env=axis_env)(*inputs)
    closed = with_smooth_logits(closed, axis_env) if scope else closed
    if (around := scope or _scope.get()) and around.masked:
        closed = with_indices_outside(closed, around.masked, scope is not None)
    jaxpr, nodes = closed.jaxpr, [] if scope is None else scope.nodes
    steps = [
        Call(nodes[eqn.params["index"]], list(eqn.invars), list(eqn.outvars))
        if eqn.primitive is _node_p
        else eqn
        for eqn in jaxpr.eqns
    ]
    # A cost has no outputs, so a JAX that pruned equations while tracing would lose it.
    if sum(isinstance(step, Call) for step in steps) != len(nodes):
        raise RuntimeError(f"JAX {jax.__version__} dropped part of the model while tracing it.")
    body = Body([*jaxpr.constvars, *jaxpr.invars], steps, list(jaxpr.outvars))
    return Traced(body, list(closed.consts))


def compiled_once(control_flow: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call `lax.scan` or `lax.cond`, which without `jit` would compile for each new closure."""
    call = lambda: control_flow(*args, **options)
    with jax.disable_jit(False):  # Or else `lax.scan` would refuse a length of zero.
        if is_traced(jax.lax.iota("int32", 1)):
            return call()
        closed, like = jax.make_jaxpr(call, return_shape=True)()
        # In later versions of JAX a jaxpr holds its constants, so these become arguments.
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(closed.consts)
        outputs = _execute(Program(opened, (None, None), "model", None), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(like), outputs)


@functools.partial(jax.jit, static_argnums=0)
def _execute(program: Program, consts: list[Array]) -> list[Array]:
    return jax.core.eval_jaxpr(program.jaxpr, [], *consts)


class Layout:
    """A pytree without its arrays, to carry its structure out of a traced function."""

    def __init__(self, is_array: Callable[[Any], bool]) -> None:
        self._is_array = is_array

    def split(self, tree: Any) -> list[Any]:
        leaves, self._structure = jax.tree.flatten(tree)
        self._others = [None if self._is_array(leaf) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if self._is_array(leaf)]

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else x for x in self._others]
        return jax.tree.unflatten(self._structure, leaves)


def type_of(x: Any, shape: tuple[int, ...] | None = None, mesh_axes: Any = None) -> Any:
    """The abstract value of `x`, with another shape if one is given.

    It is whole on each device, unless its first axis is divided along `mesh_axes`.
    """
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    shape = aval.shape if shape is None else shape
    sharding = jax.NamedSharding(mesh_of(aval.sharding), jax.P(*[mesh_axes][: len(shape)]))
    return jax.core.ShapedArray(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
