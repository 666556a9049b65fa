"""The derivatives of a user's kernel where a distance `r = √s` is 0.

Autodiff multiplies the pole `1 / 2r` by a zero there. Write the function as `G(r, u)`, where `u`
stands for that pole in a function that calls `jax.grad` itself. Expanded about `r = 0`, it is

    G + G_u / 2r + G_ur / 2 + G_r r + G_rr s / 2 + ...

The engine takes `u` and the slope of `r` to be 0, which leaves `G`. This module adds `G_ur / 2` to
values and `G_rr s / 2` to derivatives. `G_u` and `G_r` vanish unless the kernel has a kink. That
serves second derivatives. Higher ones are NaN inside the function, and refused of the operator.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array

from structops._core.tracing import nested
from structops._core.tracing.closure import Program
from structops._core.tracing.jaxprs import bind, equations_within
from structops.kernels._engine.unroll import has_roots, run_unrolled, safe_sqrt

_KINK = 1e-3  # A slope at 0 counts as a kink above this, in the units that the curvature sets.
_MAX_ELEMENTS = 16  # The largest array of roots whose curvature is restored.
_SECOND = 3  # The highest power of `1 / r` in a second derivative.


class Root(NamedTuple):
    """The square roots of the multiples of one variable, `square`.

    `roots` maps each to the square root of its multiple, and `poles` each `0.5 / root` to its root.
    The derivative of a pole holds `root ** -2`, or in later versions of JAX a quotient by the root.
    These are the `inverse_squares` and the `quotients`.
    """

    square: Any
    roots: dict[Any, float]
    poles: dict[Any, Any]
    inverse_squares: set[Any]
    quotients: set[Any]


@functools.lru_cache(maxsize=256)
def exposed(program: Program) -> Any:
    """The program's jaxpr, with each root out of its checkpoint, spelled `sqrt`, and taken once."""
    if not has_roots(program.jaxpr):
        return program.jaxpr
    done: dict[Any, Any] = {}

    def apply(eqn: Any, args: Sequence[Any]) -> list[Any]:
        name, fixed = eqn.primitive.name, [not isinstance(a, jax.Array) for a in args]
        if name in ("jit", *nested.CHECKPOINTS) and _matters(body := nested.bodies(eqn)[0]):
            return run(body, *args)
        if eqn.effects or list(jaxprs_in_params(eqn.params)):
            return bind(eqn, args)
        if name == "sub" and all(fixed) and eqn.outvars[0].aval.dtype.kind == "f":
            return [np.asarray(args[0] - args[1], eqn.outvars[0].aval.dtype)]
        if name == "pow" and fixed == [False, True] and float(args[1]) in (0.5, -0.5, -1.5):
            root = once("sqrt", args[:1], lambda: [lax.sqrt(args[0])])[0]
            if args[1] > 0:
                return [root]
            return [0.5 / root * 2 * (root**-2 if args[1] < -1 else 1)]
        # Equal text proves equal parameters only where those are plain values.
        plain = all(isinstance(v, int | tuple | np.dtype | None) for v in eqn.params.values())
        label = name if name == "sqrt" else (name, str(eqn.params))
        return once(label, args, lambda: bind(eqn, args)) if plain else bind(eqn, args)

    def once(label: Any, args: Sequence[Any], compute: Callable[[], list[Any]]) -> list[Any]:
        key = (
            label,
            *(id(a) if isinstance(a, jax.Array) else (repr(a), jax.typeof(a)) for a in args),
        )
        if key not in done:
            done[key] = args, compute()
        return done[key][1]

    def run(jaxpr: Any, *args: Any) -> list[Any]:
        return nested.run_changed(jaxpr, args, lambda _: False, apply=apply)

    def whole(*args: Any) -> list[Any]:
        results = run(program.jaxpr, *args)
        done.clear()  # It holds tracers, which must not outlive their trace.
        return results

    closed = jax.make_jaxpr(whole)(*(variable.aval for variable in program.jaxpr.invars))
    return program.jaxpr if closed.consts else closed.jaxpr


def _matters(body: Any) -> bool:
    """Whether it takes a root, or may divide by one."""
    eqns = equations_within(getattr(body, "jaxpr", body))
    return has_roots(body) or any(eqn.primitive.name == "div" for eqn in eqns)


def find_roots(eqns: Sequence[Any]) -> list[Root]:
    """The square roots among the equations that depend on both points."""
    multiples: dict[Any, tuple[Any, float]] = {}
    found: dict[Any, Root] = {}
    owner: dict[Any, Root] = {}
    for eqn in eqns:
        variables = [atom for atom in eqn.invars if not isinstance(atom, Literal)]
        if len(variables) != 1 or len(eqn.outvars) != 1:
            continue
        name, (operand,), (out,) = eqn.primitive.name, variables, eqn.outvars
        if not jnp.issubdtype(out.aval.dtype, jnp.floating):
            continue
        square, multiple = multiples.get(operand, (operand, 1.0))
        number = next((atom.val for atom in eqn.invars if atom is not operand), 0)
        if name == "sqrt":
            owner[out] = found.setdefault(square, Root(square, {}, {}, set(), set()))
            owner[out].roots[out] = math.sqrt(multiple)
        elif name == "div" and operand is eqn.invars[1]:
            if number == 0.5 and operand in owner:
                owner[operand].poles[out] = operand
        elif name in ("mul", "div") and number > 0:
            multiples[out] = square, multiple * float(number) ** (1 if name == "mul" else -1)
        elif name == "integer_pow" and eqn.params["y"] == -2 and operand in owner:
            owner[operand].inverse_squares.add(out)
    for root in found.values():
        root.quotients.update(_quotients(eqns, root) if root.poles else ())
    return list(found.values())


def _quotients(eqns: Sequence[Any], root: Root) -> Iterator[Any]:
    """The quotients in `pole * -(t / root)` and in its transpose, `-(pole * t) / root`."""
    makers = {eqn.outvars[0]: eqn for eqn in eqns if len(eqn.outvars) == 1}

    def operands(atom: Any, name: str) -> list[Any]:
        eqn = None if isinstance(atom, Literal) else makers.get(atom)
        return eqn.invars if eqn is not None and eqn.primitive.name == name else []

    def is_among(atom: Any, variables: dict[Any, Any]) -> bool:
        (atom,) = operands(atom, "broadcast_in_dim") or [atom]
        return not isinstance(atom, Literal) and atom in variables

    has_pole = lambda atom: any(is_among(a, root.poles) for a in operands(atom, "mul"))
    is_quotient = lambda atom: any(is_among(a, root.roots) for a in operands(atom, "div")[1:])
    for out in makers:
        if has_pole(out):
            negated = (a for factor in operands(out, "mul") for a in operands(factor, "neg"))
            yield from filter(is_quotient, negated)
        elif is_quotient(out) and any(map(has_pole, operands(operands(out, "div")[0], "neg"))):
            yield out


def run_with_limits(
    eqns: Sequence[Any], inputs: dict[Any, Any], result: Any, roots: Sequence[Root], curved: bool
) -> Array:
    """`run_unrolled`, but with the limit where roots are 0.

    Only a second derivative in the points needs the result to be `curved`.
    """
    if not roots or not (curved or any(root.poles for root in roots)):
        return run_unrolled(eqns, inputs, [result])[0]
    plain, *squares = run_unrolled(eqns, inputs, [result, *(root.square for root in roots)])
    if not jnp.issubdtype(jnp.result_type(plain), jnp.floating):
        return plain
    zero = [square == 0 for square in squares]
    # A pole that gives a number or an infinity, as a potential's does, is the user's own.
    undefined = jnp.isnan(lax.stop_gradient(plain)).any()

    def value(number: int, shift: Any, pole: Any) -> Array:
        """`G`, with `shift` added to the root of that number, and `pole` to its pole."""
        changed: dict[Any, Any] = {}
        for i, root in enumerate(roots):
            moves = (shift, pole) if i == number else None
            changed |= _changes(root, zero[i] & undefined, moves)
        return run_unrolled(eqns, inputs, [result], changed)[0]

    out = value(-1, 0, 0) if any(root.poles for root in roots) else plain
    for i, (root, square) in enumerate(zip(roots, squares, strict=True)):
        if not _is_restored(root, eqns):
            out = jnp.where((zero[i] & undefined).any(), jnp.nan, out) if root.poles else out
            continue
        for index in np.ndindex(square.shape):
            unit = np.zeros(square.shape, square.dtype)
            unit[index] = 1
            along = lambda r, u, i=i, unit=unit: value(i, r * unit, u * unit)
            origin = np.zeros((), square.dtype)
            if root.poles:
                out += jnp.where(zero[i][index] & undefined, _finite_part(along, origin), 0)
            if curved:
                out += _curvature_term(along, origin, square[index])
    return out


def _is_restored(root: Root, eqns: Sequence[Any]) -> bool:
    """Whether the expansion reaches the function's own derivatives, and can be computed."""
    has_vjp = any(e.primitive.name == "custom_vjp_call" for eqn in eqns for e in _within(eqn))
    is_small = root.square.aval.size <= _MAX_ELEMENTS
    return is_small and not has_vjp and (not root.poles or _pole_order(root, eqns) <= _SECOND)


def _pole_order(root: Root, eqns: Sequence[Any]) -> int:
    """The highest power of `1 / r` that the equations form."""
    powers = dict.fromkeys(root.roots, 1)
    orders: dict[Any, int] = {}
    of = lambda table, atom: 0 if isinstance(atom, Literal) else table.get(atom, 0)
    for eqn in eqns:
        name, exponent = eqn.primitive.name, eqn.params.get("y", 2)
        power, order = ([of(table, atom) for atom in eqn.invars] for table in (powers, orders))
        if name in ("mul", "dot_general"):
            found = sum(power), sum(order)
        elif name == "div":
            found = 0, order[0] + power[1]
        elif name in ("integer_pow", "square"):
            pair = power[0] * abs(exponent), order[0] * abs(exponent)
            found = pair if exponent > 0 else (0, pair[0])
        else:
            found = power[0] if name == "broadcast_in_dim" else 0, max(order, default=0)
        for out in eqn.outvars:
            powers[out], orders[out] = powers.get(out, found[0]), found[1]
    return max(orders.values(), default=0)


def derivatives_left(eqns: Sequence[Any], roots: Sequence[Root]) -> int | None:
    """How many derivatives in the points are right where a root is 0; `None` if none can be 0."""
    is_positive = lambda atom: isinstance(atom, Literal) and bool(np.all(atom.val > 0))
    floors = (eqn for eqn in eqns if eqn.primitive.name in ("add", "max"))
    positive = {eqn.outvars[0] for eqn in floors if any(map(is_positive, eqn.invars))}
    left = (
        2 if _is_restored(r, eqns) and not r.poles else 1 for r in roots if r.square not in positive
    )
    return min(left, default=None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def limited(left: int, arrays: list[Array], points: list[Array]) -> tuple[list[Array], list[Array]]:
    """A function's arrays and points, which allow only `left` derivatives in the points."""
    return arrays, points


@functools.partial(limited.defjvp, symbolic_zeros=True)
def _limited_jvp(left: int, primals: Any, tangents: Any) -> Any:
    moves = not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1])
    if moves and not left:
        raise NotImplementedError(
            "k takes a square root of a distance, and this derivative in the points is of too "
            "high an order to be right where points coincide. Call so.kernels.Matern32 or "
            "Matern52 inside k, which have every derivative that exists."
        )
    # A first derivative in the arrays alone restores no curvature for those that follow it.
    return limited(left - 1 if moves else min(left, 1), *primals), tangents


def _within(eqn: Any) -> list[Any]:
    return [eqn, *(e for inner in jaxprs_in_params(eqn.params) for e in equations_within(inner))]


def _changes(root: Root, removed: Array, moves: Any) -> dict[Any, Callable[..., Array]]:
    """How to compute the roots and poles from their equations' operands."""

    def of_root(scale: float, square: Array) -> Array:
        return safe_sqrt(square) if moves is None else safe_sqrt(square) + scale * moves[0]

    def inverse_square(r: Array) -> Array:
        return jnp.where(removed, 0, jnp.where(removed, 1, r) ** -2)

    def quotient(t: Array, r: Array) -> Array:
        gone = (r == 0) & removed.any()  # Under a user's `vmap`, `r` may have more axes.
        return t * jnp.where(gone, 0, 1 / jnp.where(gone, 1, r))

    def of_pole(scale: float, half: Any, r: Array) -> Array:
        pole = jnp.where(removed, 0, 0.5 / jnp.where(removed, 1, r))
        return pole if moves is None else pole + moves[1] / scale

    changes: dict[Any, Any] = {v: functools.partial(of_root, s) for v, s in root.roots.items()}
    changes |= {v: functools.partial(of_pole, root.roots[r]) for v, r in root.poles.items()}
    changes |= dict.fromkeys(root.quotients, quotient)
    return changes | dict.fromkeys(root.inverse_squares if root.poles else (), inverse_square)


def _slope(fn: Callable[[Any], Array]) -> Callable[[Any], Array]:
    return lambda t: jax.jvp(fn, (t,), (np.ones((), t.dtype),))[1]


def _finite_part(value: Callable[[Any, Any], Array], origin: np.ndarray) -> Array:
    """`G_ur / 2`; or NaN at a kink, where the derivative that the user took is infinite."""
    weight = lambda r: _slope(functools.partial(value, r))(origin)
    first, second = _slope(weight)(origin), _slope(_slope(weight))(origin)
    residue = weight(origin)
    kink = (residue != 0) & (jnp.abs(residue * second) >= _KINK * first**2)
    return jnp.where(kink, jnp.nan, first / 2)


def _curvature_term(value: Callable[[Any, Any], Array], origin: np.ndarray, square: Array) -> Any:
    try:
        curvature = _slope(_slope(lambda r: value(r, origin)))(origin)
    except (TypeError, ValueError, NotImplementedError):  # It has no second derivative anywhere.
        return 0
    counts = (square == 0) & jnp.isfinite(curvature)
    return _vanishing(jnp.where(counts, curvature / 2, 0), square.astype(curvature.dtype))


@jax.custom_jvp
def _vanishing(factor: Array, square: Array) -> Array:
    """`factor * square`, where one of them is 0. No derivative of `factor` can spoil its own."""
    return jnp.zeros_like(factor)


@_vanishing.defjvp
def _vanishing_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _vanishing(*primals), primals[0] * tangents[1]
