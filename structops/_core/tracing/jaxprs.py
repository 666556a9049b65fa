"""Running and walking a jaxpr, and a key that two share only if they compute the same thing."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from structops._core.unchecked import is_unchecked, unchecked, without_checks

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_MAX_RULE_DEPTH = 6
_MAX_PATTERNS = 64
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Apply one equation to new arguments. It is unchecked if it or its caller was."""
    call = eqn.primitive.bind
    if is_unchecked(eqn):
        call = unchecked(call)
    elif is_unchecked():
        if (stripped := without_checks(eqn)) is None:
            return []
        eqn = stripped
    out = call(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def read(values: dict[Any, Any], atom: Any) -> Any:
    """The value of a literal, or of one of the variables in `values`."""
    return atom.val if isinstance(atom, Literal) else values[atom]


def run_equations(
    eqns: Sequence[Any], values: dict[Any, Any], apply: Callable[..., Sequence[Any]] | None = None
) -> dict[Any, Any]:
    """`values`, with those of the variables that `eqns` define.

    `apply(eqn, args)` gives the results of one equation. By default, jitted functions are inlined
    and all other equations run as they are.
    """
    values = dict(values)
    for eqn in eqns:
        outs = (apply or _inlined)(eqn, [read(values, atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, outs, strict=True))
    return values


def evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    """The results of a jaxpr, with jitted functions inlined. Its constants come first in `args`."""
    inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))
    values = run_equations(jaxpr.eqns, inputs)
    return [read(values, atom) for atom in jaxpr.outvars]


def _inlined(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    if eqn.primitive.name != "jit":
        return bind(eqn, args)
    return evaluate(eqn.params["jaxpr"].jaxpr, *eqn.params["jaxpr"].consts, *args)


def live_equations(jaxpr: Any) -> list[Any]:
    """The equations that a jaxpr's results depend on."""
    needed, eqns = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
            eqns.append(eqn)
    return eqns[::-1]


def without_side_work(fn: Callable[[], Any]) -> Any:
    """`fn()`, without running what its result does not depend on, even if that has effects."""
    closed, shapes, static = eqx.filter_make_jaxpr(fn)()
    jaxpr: Any = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    values = run_equations(live_equations(jaxpr), values, bind)
    outs = [jnp.asarray(read(values, atom)) for atom in jaxpr.outvars]
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outs), static)


def equations_within(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, and of all those nested in it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations_within(inner)


def jaxpr_key(jaxpr: Any, enclosing: tuple[Hashable, ...] = ()) -> Hashable:
    """The key of a jaxpr, open or closed. `enclosing` names the custom rules that it is inside."""
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    numbers: dict[Any, int] = {}

    def define(variables: Sequence[Any]) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(_type_key(variable.aval) for variable in variables)

    def use(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (_type_key(a.aval), _array_key(a.val)) if isinstance(a, Literal) else numbers[a]
            for a in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    body = tuple(
        (eqn.primitive, _params_key(eqn, enclosing), use(eqn.invars), define(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return tuple(map(_array_key, consts)), inputs, body, use(jaxpr.outvars)


class _Identity:
    """Equal only to a wrapper of the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _type_key(aval: Any) -> Hashable:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)


def _array_key(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return _Identity(value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _array_key(jax.random.key_data(value))
    value = np.asarray(value)
    return value.shape, value.dtype, value.tobytes()


def _value_key(value: Any, enclosing: tuple[Hashable, ...]) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return jaxpr_key(value, enclosing)
    if isinstance(value, tuple | list):
        return tuple(_value_key(item, enclosing) for item in value)
    if isinstance(value, float | complex | np.ndarray | np.generic | jax.Array):
        return _array_key(value)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


def _params_key(eqn: JaxprEqn, enclosing: tuple[Hashable, ...]) -> Any:
    if eqn.primitive.name not in _CUSTOM_RULES:
        return tuple((name, _value_key(v, enclosing)) for name, v in sorted(eqn.params.items()))
    # A custom rule is a Python function, made afresh on each trace: compare what it computes.
    primal = jaxpr_key(eqn.params["call_jaxpr"], enclosing)
    rule = eqn.params.get("jvp_jaxpr_fun") or eqn.params["bwd"]
    name = primal, rule.debug_info.func_src_info
    if name in enclosing:  # Most rules call the function that they differentiate.
        return enclosing.index(name)
    if len(enclosing) == _MAX_RULE_DEPTH:
        return _Identity(eqn)
    patterns = _patterns(eqn, rule.debug_info.func_src_info)
    if patterns is None:
        return _Identity(eqn)

    def derivative_key(varied: Sequence[int]) -> Hashable:
        try:
            derivative = _trace_rule(eqn, varied)
        except Exception as error:  # Such a rule raises again if that derivative is asked for.
            return type(error).__qualname__
        return jaxpr_key(derivative, (*enclosing, name))

    return primal, *map(derivative_key, patterns)


def _patterns(eqn: Any, source: str) -> list[Sequence[int]] | None:
    """The sets of arguments that may move, as far as a rule can tell them apart.

    With symbolic zeros, a rule may do something else for each set. The result is `None` if they
    are too many. This package's own rules are known to agree for all.
    """
    arguments = range(eqn.params["num_consts"], len(eqn.invars))
    inexact = [i for i in arguments if jnp.issubdtype(eqn.invars[i].aval.dtype, jnp.inexact)]
    if not eqn.params["symbolic_zeros"] or _PACKAGE in source:
        return [inexact]
    if 2 ** len(inexact) > _MAX_PATTERNS:
        return None
    sizes = range(1, len(inexact) + 1)
    return [varied for size in sizes for varied in itertools.combinations(inexact, size)]


def _trace_rule(eqn: JaxprEqn, varied: Sequence[int]) -> ClosedJaxpr:
    """The derivative of a `custom_jvp` or `custom_vjp` call in the arguments numbered `varied`."""
    avals: list[Any] = [atom.aval for atom in eqn.invars]
    results: list[Any] = [atom.aval for atom in eqn.outvars]

    def derivative(args: list[Any], tangents: list[Any], cotangents: list[Any]) -> Any:
        def call(*values: Any) -> list[Any]:
            given = dict(zip(varied, values, strict=True))
            outs = bind(eqn, [given.get(i, arg) for i, arg in enumerate(args)])
            return [out for out in outs if jnp.issubdtype(out.dtype, jnp.inexact)]

        primals = [args[i] for i in varied]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, primals, tangents)
        outs, pull_back = jax.vjp(call, *primals)
        return outs, pull_back(cotangents)

    inexact = [aval for aval in results if jnp.issubdtype(aval.dtype, jnp.inexact)]
    return jax.make_jaxpr(derivative)(avals, [avals[i] for i in varied], inexact)
