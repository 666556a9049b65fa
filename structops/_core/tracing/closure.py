"""Turn any function into a pytree whose leaves are all the arrays that it uses."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jaxtyping import Array

from structops._core.arrays import full_precision, is_traced
from structops._core.narrowing import check_narrowing, to_numpy
from structops._core.tiles import Bound, plain_type, sealed
from structops._core.tracing import nested
from structops._core.tracing.captured import Absent, picklable, with_captured
from structops._core.tracing.jaxprs import equations_within, evaluate, jaxpr_key


class Source(NamedTuple):
    """All that tracing a function again takes. Its own arrays and traced ones are `Absent`."""

    fn: Any
    types: list[Any]
    x64: bool

    def trace(self) -> "Program":
        return self.hoisted().program

    def hoisted(self, change: Callable[[Any], Any] = lambda fn: fn) -> "Hoisted":
        """`change(fn)`, traced with zeros for what is absent."""

        def fill(array: Any) -> Any:
            if not isinstance(array, Absent):
                return array
            kind = array.type
            zero = np.zeros((), kind.dtype).item() if kind.weak_type else jnp.zeros((), kind.dtype)
            return jnp.full(kind.shape, zero)

        with jax.enable_x64(self.x64):
            return hoist(change(with_captured(self.fn, fill)), *self.types)


class Program:
    """A traced function of `(*arrays, *args)`, which compares by what it computes.

    The last `late` arrays were no leaves in version 1 of the stored format, where their values
    decided how blocks are grouped. So they still count, in `origin`, when programs compare.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        trees: tuple[Any, Any],
        name: str,
        source: Source | None,
        late: int = 0,
        origin: Hashable = None,
    ) -> None:
        self.jaxpr: Any = closed.jaxpr
        self.in_tree, self.out_tree = trees
        self.name, self.late, self.source = name, late, source
        self._key = jaxpr_key(self.jaxpr), trees, origin
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def follows_source(self) -> bool:
        """Whether its function still traces to it, as it may not once a variable has changed."""
        again = None if self.source is None else self.source.trace()
        return again is not None and (again == self or str(again.jaxpr) == str(self.jaxpr))

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr does not pickle, so the function does, if it still traces to this program."""
        source: Any = self.source
        if not self.follows_source():
            why = "holds traced values" if source is None else "has changed since it was traced"
            raise TypeError(
                f"An operator on the function {self.name}, which {why}, cannot be pickled. Save "
                "it with so.save, and build it again to load it."
            )
        return Source.trace, (source._replace(fn=picklable(source.fn)),)

    @functools.cached_property
    def has_vjp_rule(self) -> bool:
        """Whether it calls a `custom_vjp` function, which has no forward mode."""
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in equations_within(self.jaxpr))

    def apply(self, function: Callable[..., Any], *args: Any) -> list[Array]:
        """`function(self, *args)`, for a function that runs the program's equations."""
        # JAX traces a backward rule late, where only the primitive can give it full precision.
        always = self.has_vjp_rule and not self.jaxpr.effects
        return sealed(Bound(function, self), *args, always=always)

    def conform(self, values: Sequence[Any], mapped: int = 0) -> list[Array]:
        """`values` in the types that were traced. The last `mapped` have an extra leading axis."""
        avals = [variable.aval for variable in self.jaxpr.invars]
        expected, given = [aval.shape for aval in avals], [jnp.shape(value) for value in values]
        given[len(given) - mapped :] = [shape[1:] for shape in given[len(given) - mapped :]]
        if expected != given:
            raise ValueError(
                f"{self.name} was traced with arrays and arguments of shapes {expected}, but got "
                f"{given}. A function is never itself a batch: use jax.vmap."
            )
        values = [jnp.asarray(value) for value in values]
        return [
            value if value.dtype == aval.dtype else value.astype(aval.dtype)
            for value, aval in zip(values, avals, strict=True)
        ]


class Hoisted(eqx.Module):
    """A function, as its arrays and a program that takes them."""

    arrays: tuple[Array, ...]
    program: Program = eqx.field(static=True)
    _is_traced_function: ClassVar[bool] = True

    def __call__(self, *args: Any) -> Any:
        values = self.program.conform([*self.arrays, *jax.tree.leaves(args)])
        return jax.tree.unflatten(self.program.out_tree, self.program.apply(_run, *values))

    @property
    def arguments(self) -> list[Any]:
        """The types of the arguments that it takes."""
        types = _types(self.program.jaxpr.invars[len(self.arrays) :])
        return jax.tree.unflatten(self.program.in_tree, types)

    @property
    def result(self) -> Any:
        """The type of what it returns, as `jax.eval_shape` would give it, without a trace."""
        return jax.tree.unflatten(self.program.out_tree, _types(self.program.jaxpr.outvars))


def hoist(fn: Callable[..., Any], *args: Any) -> Hoisted:
    """`fn`, for arguments of the given types, as a pytree in which every leaf is an array.

    The leaves are the arrays of `fn` as a pytree, in its own order, and then those that it closes
    over, in order of first use. Last come those that a jaxpr keeps to itself: the arrays of jitted
    functions inside control flow, and NumPy's 0-d arrays. Python numbers stay in the program.
    Its matrix products take full precision, unless they name their own.
    """
    types = jax.tree.map(plain_type, list(args))
    if isinstance(fn, Hoisted) and fn.arguments == types:
        return fn
    return _hoist(fn, types)


@full_precision
def _hoist(fn: Callable[..., Any], types: list[Any]) -> Hoisted:
    name = getattr(fn, "__name__", type(fn).__name__)
    dynamic, static = eqx.partition(fn, eqx.is_array)
    own, treedef = jax.tree.flatten(dynamic)
    for i, array in enumerate(own):
        if isinstance(array, np.ndarray):
            own[i] = array if array.dtype.isnative else to_numpy(array)
            check_narrowing(array, f"An array of {name}")
    flat, in_tree = jax.tree.flatten(types)

    def trace(static: Any) -> tuple[Any, Any]:
        def call(own: list[Array], args: list[Any]) -> Any:
            return eqx.combine(jax.tree.unflatten(treedef, own), static)(*args)

        traced, result = jax.make_jaxpr(call, return_shape=True)(own, types)
        # Inlining brings out the arrays that jitted functions inside `fn` close over.
        inline = lambda own, args: evaluate(traced.jaxpr, *traced.consts, *own, *args)
        closed = jax.make_jaxpr(inline)(own, flat)

        def explicit(own: list[Array], consts: list[Array], args: list[Array]) -> list[Any]:
            return evaluate(closed.jaxpr, *consts, *own, *args)

        arrays = [[jnp.asarray(array) for array in part] for part in (own, closed.consts)]
        return jax.make_jaxpr(explicit)(*arrays, flat), (arrays, closed.consts, result)

    opened, ((mine, closed_over), consts, result) = trace(static)
    with_captured(static, functools.partial(_check_captured, consts, name))
    early, trees = (*mine, *closed_over), (in_tree, jax.tree.structure(result))
    source = _source(eqx.combine(jax.tree.map(Absent, dynamic), static), consts, types)
    found = [const for const in nested.constants(opened) if not isinstance(const, Literal)]
    found += _scalar_arrays(opened, static, lambda other: trace(other)[0])
    if not found:
        return Hoisted(early, Program(opened, trees, name, source))
    hidden = {id(const): const for const in found}
    late = [_as_leaf(const) for const in hidden.values()]

    def holds_some(eqn: Any) -> bool:
        return any(id(c) in hidden for body in nested.bodies(eqn) for c in nested.constants(body))

    def whole(early: Sequence[Array], late: list[Array], args: list[Array]) -> list[Any]:
        values = dict(zip(hidden, late, strict=True))
        return nested.run_changed(opened, [*early, *args], holds_some, values=values)

    lifted = jax.make_jaxpr(whole)(early, late, flat)
    program = Program(lifted, trees, name, source, len(late), jaxpr_key(opened))
    return Hoisted((*early, *late), program)


def _check_captured(consts: Sequence[Any], name: str, array: Any) -> Any:
    """Refuse a NumPy array that a function closes over, if JAX has taken it and damaged it."""
    alike = [c for c in consts if np.shape(c) == np.shape(array) and not is_traced(c)]
    if isinstance(array, np.ndarray) and alike:
        try:
            check_narrowing(array, f"An array that {name} closes over")
        except ValueError:
            with np.errstate(all="ignore"):
                if any(np.array_equal(c, array.astype(c.dtype), equal_nan=True) for c in alike):
                    raise
    return array


def _as_leaf(const: Any) -> Array:
    if not isinstance(const, Literal):
        return jnp.asarray(const)
    value = np.asarray(const.val, const.aval.dtype)  # type: ignore[attr-defined]
    return jnp.asarray(value.item() if getattr(const.aval, "weak_type", False) else value)


def _source(fn: Any, consts: Sequence[Any], types: list[Any]) -> Source | None:
    """A program may outlive a trace, so it keeps no function that still holds a traced value."""
    traced = {id(const) for const in consts if is_traced(const)}

    def forget(array: Any) -> Any:
        traced.discard(id(array))
        return Absent(array) if is_traced(array) else array

    fn = with_captured(fn, forget)
    return None if traced else Source(fn, types, jnp.result_type(float) == np.float64)


def _scalar_arrays(opened: Any, fn: Any, trace: Callable[[Any], Any]) -> list[Any]:
    """The literals of `opened`, the trace of `fn`, that come from NumPy's 0-d arrays.

    A jaxpr shows no difference between those and any other number. So a copy of `fn` is traced with
    other values in such arrays, and the literals that change are theirs.
    """
    outline = lambda closed: [
        (eqn.primitive, _types(eqn.outvars)) for eqn in equations_within(closed.jaxpr)
    ]
    for kinds in ("fiub", "f"):  # An integer may be a size, or decide a branch in Python.
        other = with_captured(fn, lambda array, kinds=kinds: _moved(array, kinds))  # type: ignore[misc]
        if other is fn:
            break
        try:
            moved = trace(other)
            if outline(moved) == outline(opened):
                pairs = zip(nested.constants(opened), nested.constants(moved), strict=True)
                return [a for a, b in pairs if isinstance(a, Literal) and _differ(a.val, b.val)]
        except Exception:  # The function refuses other values, so they are part of its program.
            continue
    return []


def _moved(array: Any, kinds: str) -> Any:
    if not isinstance(array, np.ndarray) or array.ndim or array.dtype.kind not in kinds:
        return array
    if array.dtype.kind == "f":
        return np.array(array * 0.873 if array and np.isfinite(array) else 0.377, array.dtype)
    return np.array(array - 1 if array > 0 else array + 1, array.dtype)


def _differ(a: Any, b: Any) -> bool:
    return np.asarray(a).tobytes() != np.asarray(b).tobytes()


def _run(program: Program, *args: Array) -> list[Array]:
    return [jnp.asarray(out) for out in evaluate(program.jaxpr, *args)]


def _types(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [plain_type(atom.aval) for atom in atoms]
