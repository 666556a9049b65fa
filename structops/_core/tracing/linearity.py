"""Whether a function is linear: by its program where that shows it, and otherwise by its values."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array, Bool

from structops._core.arrays import full_precision, is_traced
from structops._core.errors import check
from structops._core.tracing import nested
from structops._core.tracing.closure import Hoisted, Program
from structops._core.tracing.jaxprs import bind
from structops._core.unchecked import unchecked

_SCALE = 256  # A power of two, so that even an iteration inside the function rounds alike.
_SCALING, _ADDING = 1e-3, 3e-2  # The share of a result by which these two laws may fail.


class _Kind(enum.IntFlag):
    """What a value may be made of, as a function of the vector."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    OTHER = 3


# These are linear in all their operands but the integers and booleans, which choose among entries.
_LINEAR = frozenset(
    """add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum
    dynamic_slice dynamic_update_slice fft gather imag neg optimization_barrier pad real reduce_sum
    reduce_window_sum reshape reshard rev scatter scatter-add scatter_add select_n slice split
    sharding_constraint squeeze stack sub tile transpose unstack""".split()  # noqa: SIM905
)
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")


def check_linear(function: Hoisted, name: str) -> Bool[Array, ""] | bool:
    """Raise unless `function`, of one vector, is linear. Whether that check failed.

    If only values can tell and its arrays are traced, the error is raised when the program runs.
    """
    if _is_proven(function.program):
        return False
    message = (
        f"{name} must be linear, but f(0) is not 0, or f(a * u + v) is not a * f(u) + f(v). Leave "
        "out any constant term, or take the Jacobian, as in jax.linearize(f, x)[1]."
    )
    function = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, function)
    if is_traced(function):
        return check(_is_refuted(function), message)
    with jax.ensure_compile_time_eval():
        if _is_refuted(function):
            raise ValueError(message)
    return False


@jax.jit
@unchecked
@full_precision
def _is_refuted(function: Hoisted) -> Bool[Array, ""]:
    """A result that is NaN, or that overflows, refutes nothing."""
    (vector,), program = function.arguments, function.program
    quiet = lambda v: program.apply(_run_quietly, *program.conform([*function.arrays, v]))[0]
    u, v = jax.random.normal(jax.random.key(0), (2, *vector.shape), vector.dtype)
    of_u, of_v, of_sum, scaled = jax.vmap(quiet)(jnp.stack([u, v, u + v, -_SCALE * u]))
    at_zero = quiet(0 * u)  # Alone, so that the terms of `f(w + v) - f(w)` round alike.
    size = lambda a: jnp.max(jnp.abs(a), initial=0)
    exceeds = lambda error, limit: jnp.isfinite(size(error)) & (size(error) > limit)
    return (
        exceeds(at_zero, 0)
        | exceeds(scaled / _SCALE + of_u, _SCALING * size(of_u))
        | exceeds(of_sum - of_u - of_v, _ADDING * (size(of_u) + size(of_v)))
    )


def _run_quietly(program: Program, *args: Array) -> list[Array]:
    """The function without its prints and callbacks, which are meant for real products."""
    apply = lambda eqn, operands: bind(eqn, operands) if eqn.outvars else []
    return nested.run_changed(program.jaxpr, args, lambda eqn: bool(eqn.effects), apply=apply)


@functools.lru_cache(maxsize=256)
def _is_proven(program: Program) -> bool:
    arrays = [_Kind.CONSTANT] * (len(program.jaxpr.invars) - 1)
    return _Kind.CONSTANT not in _follow(program.jaxpr, [*arrays, _Kind.LINEAR])[0]


def _follow(jaxpr: Any, kinds: Sequence[_Kind]) -> list[_Kind]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, kinds, strict=True))

    def read(atom: Any) -> _Kind:
        if isinstance(atom, Literal):
            return _Kind.CONSTANT if np.any(np.asarray(atom.val)) else _Kind.ZERO
        return known.get(atom, _Kind.CONSTANT)

    for eqn in jaxpr.eqns:
        outs = _results(eqn, list(map(read, eqn.invars)))
        outs = [outs] * len(eqn.outvars) if isinstance(outs, _Kind) else outs
        for variable, kind in zip(eqn.outvars, outs, strict=True):
            is_rounded = _Kind.LINEAR in kind and not _is_inexact(variable)
            known[variable] = _Kind.OTHER if is_rounded else kind
    return list(map(read, jaxpr.outvars))


def _is_inexact(atom: Any) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _results(eqn: Any, kinds: list[_Kind]) -> _Kind | list[_Kind]:
    name, params = eqn.primitive.name, eqn.params
    varies = lambda some: any(_Kind.LINEAR in kind for kind in some)
    join = lambda some: functools.reduce(_Kind.__or__, some, _Kind.ZERO)

    def linear_in(chosen: Sequence[bool]) -> _Kind:
        pairs = list(zip(kinds, chosen, strict=True))
        return (
            _Kind.OTHER if varies(k for k, c in pairs if not c) else join(k for k, c in pairs if c)
        )

    if name in _LINEAR:
        inexact = list(map(_is_inexact, eqn.invars))
        return linear_in(inexact) if any(inexact) else join(kinds)
    if name in _BILINEAR:
        return linear_in([False, True] if kinds[0] == _Kind.CONSTANT else [True, False])
    if name in ("div", "triangular_solve"):
        return linear_in([name == "div", name != "div"])
    if name == "custom_linear_solve":
        return linear_in([i >= sum(params["const_lengths"]) for i in range(len(kinds))])
    if not varies(kinds):
        return _Kind.CONSTANT
    if name == "tiled":  # A triangle's weights are one vector, by column and by row.
        weights, cover = (getattr(params["tiling"], field, ()) for field in ("weights", "cover"))
        if (cover, sum(weights)) in (("grid", 1), ("triangle", 2)):
            return linear_in(weights)
    if name == "cond" and not varies(kinds[:1]):
        return [
            join(outs)
            for outs in zip(*(_follow(b, kinds[1:]) for b in params["branches"]), strict=True)
        ]
    if name == "scan":
        body = params["jaxpr"]
        count = lambda atoms, avals: sum(
            a.aval.ndim == b.ndim for a, b in zip(atoms, avals, strict=True)
        )
        stop = count(eqn.invars, body.in_avals)
        start = stop - count(eqn.outvars, body.out_avals)
        while True:
            outs = _follow(body, kinds)
            carry = [a | b for a, b in zip(kinds[start:stop], outs, strict=False)]
            if carry == kinds[start:stop]:
                return [*carry, *outs[len(carry) :]]
            kinds[start:stop] = carry
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _follow(params["call_jaxpr"], kinds)
    if name not in ("cond", "while") and nested.bodies(eqn):
        return _follow(nested.bodies(eqn)[0], kinds)
    return _Kind.OTHER
