"""Whether a user's function may wrap its integer points around, or turns them into floats.

The function is run on ranges instead of numbers. An array whose range is unknown is not followed,
so that a finding always comes from the points themselves.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from structops._core.arrays import is_traced
from structops._core.tracing import nested
from structops._core.tracing.closure import Hoisted

Range = tuple[int, int]

_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather max min
    reduce_max reduce_min reshape rev slice split squeeze stop_gradient transpose""".split()  # noqa: SIM905
)


def find_wrap(k: Hoisted, ranges: Sequence[Range | None]) -> str | None:
    """What may wrap around in `k`, whose arguments have these ranges."""
    for eqn, reach in _findings(k, ranges):
        if (out := eqn.outvars[0].aval.dtype).kind in "iu":
            return (
                f"k computes in {out} on integer points, and its `{eqn.primitive.name}` may reach "
                f"{reach[0] if reach[0] < np.iinfo(out).min else reach[1]}, which wraps around. "
                "Convert the points with x.astype(float), or convert them inside k."
            )
    return None


def makes_floats(k: Hoisted, ranges: Sequence[Range | None], index: int) -> bool:
    """Whether `k` turns its argument at `index` into floats before it takes any difference."""
    is_float = lambda eqn: eqn.outvars[0].aval.dtype.kind not in "iu"
    return any(is_float(eqn) and reach == ranges[index] for eqn, reach in _findings(k, ranges))


def _findings(k: Hoisted, ranges: Sequence[Range | None]) -> list[Any]:
    findings: list[Any] = []
    if any(ranges):
        _follow(k.program.jaxpr, [*[None] * len(k.arrays), *ranges], findings)
    return findings


def value_range(points: Any) -> Range | None:
    """The range of integer points, by their values if those are known."""
    if is_traced(points) or points.dtype.kind not in "iu" or not points.size:
        return type_range(points)
    return int(np.min(np.asarray(points))), int(np.max(np.asarray(points)))


def type_range(points: Any) -> Range | None:
    """Points may fill a narrow type. Of a wide one, only its sign is known."""
    if points.dtype.kind not in "iu":
        return None
    info = np.iinfo(points.dtype)
    if info.bits < 32:
        return info.min, info.max - 1  # So that one may be added, as to a count.
    return (0, 1) if points.dtype.kind == "u" else None


def _follow(jaxpr: Any, ranges: Sequence[Range | None], findings: list[Any]) -> list[Any]:
    """The ranges of the results. `findings` gains each equation whose type cannot hold its own."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, ranges, strict=True))
    # JAX adds the size to a negative index, and selects the sum only where the index is negative.
    selected = {id(e.invars[-1]) for e in jaxpr.eqns if e.primitive.name == "select_n"}

    def read(atom: Any) -> Range | None:
        if not isinstance(atom, Literal):
            return known.get(atom)
        return (int(atom.val),) * 2 if np.dtype(atom.aval.dtype).kind in "iu" else None  # type: ignore[attr-defined]

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, list(map(read, eqn.invars))
        inner = [eqn.params["call_jaxpr"]] if "call_jaxpr" in eqn.params else nested.bodies(eqn)
        if inner:
            body = getattr(inner[-1], "jaxpr", inner[-1])
            outs = [_follow(b, args[len(args) - len(body.invars) :], findings) for b in inner[-1:]]
            if name == "cond":
                outs += [_follow(branch, args[1:], findings) for branch in inner[:-1]]
            known.update(zip(eqn.outvars, map(_hull, zip(*outs, strict=True)), strict=True))
            continue
        reach = _reach(eqn, args)
        if reach is None or all(isinstance(atom, Literal) for atom in eqn.invars):
            continue
        dtype = eqn.outvars[0].aval.dtype
        if jnp.issubdtype(dtype, jnp.floating):
            if name == "convert_element_type":
                findings.append((eqn, reach))
        elif jnp.issubdtype(dtype, jnp.integer):
            if np.iinfo(dtype).min <= reach[0] and reach[1] <= np.iinfo(dtype).max:
                known.update(dict.fromkeys(eqn.outvars, reach))
            elif not (name == "add" and id(eqn.outvars[0]) in selected):
                findings.append((eqn, reach))
    return list(map(read, jaxpr.outvars))


def _hull(ranges: Sequence[Any]) -> Range | None:
    if not ranges or None in ranges:
        return None
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _reach(eqn: Any, args: list[Any]) -> Range | None:
    """The range of the result of `eqn` in exact arithmetic, if that is known."""
    name = eqn.primitive.name
    if name in _MOVES:
        return _hull(args[:1] if name in ("gather", "dynamic_slice") else args)
    if name == "select_n":
        return _hull(args[1:])
    if not args or None in args:
        return None
    (low, high), (other_low, other_high) = args[0], args[-1]
    products = [a * b for a, b in itertools.product(args[0], args[-1])]
    nearest, furthest = max(low, -high, 0), max(-low, high)
    terms = lambda axes: math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
    match name:
        case "div" | "rem" | "and" | "shift_right_logical" | "shift_right_arithmetic":
            return 0 if min(low, other_low) >= 0 else -furthest, furthest
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "neg":
            return -high, -low
        case "abs":
            return nearest, furthest
        case "mul":
            return min(products), max(products)
        case "square" | "integer_pow" if (power := eqn.params.get("y", 2)) >= 0:
            return (low**power, high**power) if power % 2 else (nearest**power, furthest**power)
        case "reduce_sum":
            return low * terms(eqn.params["axes"]), high * terms(eqn.params["axes"])
        case "dot_general":
            count = terms(eqn.params["dimension_numbers"][0][0])
            return min(products) * count, max(products) * count
    return None
