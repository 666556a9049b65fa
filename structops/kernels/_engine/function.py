"""A user's function of two points, cut in two so that a tile of it is fast.

`features` does the work that needs at most one point, such as running a network, once for each
point. `tile` does the rest for each pair, as one elementwise expression where it can.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal
from jaxtyping import Array, Float

from structops._core.tiles import jvp_in, plain_type
from structops._core.tracing.closure import Program
from structops._core.tracing.jaxprs import read, run_equations
from structops.kernels._engine.distance import squared_distances
from structops.kernels._engine.exp import in_one_piece
from structops.kernels._engine.roots import (
    Root,
    derivatives_left,
    exposed,
    find_roots,
    limited,
    run_with_limits,
)

_NEITHER, _X, _Y, _BOTH = range(4)  # The points that a variable depends on, as two bits.
_MAX_FORWARD = 6


class _Difference(NamedTuple):
    """The vector `±(x - y)`, after the equations in `scalings` have multiplied or divided it."""

    x: Any
    y: Any
    scalings: tuple[Any, ...] = ()


class _Cut(NamedTuple):
    """A function's equations and variables, sorted by the points that they depend on.

    `equations` and `needed` are indexed by `_NEITHER`, `_X` and `_Y`, and `equations` by `_BOTH`
    too.
    """

    equations: list[list[Any]]
    needed: list[list[Any]]  # The variables that a tile needs.
    distances: dict[Any, _Difference]  # The variables that are the squared norm of a difference.
    inputs: list[list[Any]]  # The function's arrays, and the leaves of `x` and of `y`.
    result: Any
    roots: list[Root]


@functools.lru_cache(maxsize=256)
def _cut(program: Program) -> _Cut:
    jaxpr = exposed(program)
    start = len(jaxpr.invars) - program.in_tree.num_leaves
    middle = start + program.in_tree.children()[0].num_leaves
    inputs = [jaxpr.invars[:start], jaxpr.invars[start:middle], jaxpr.invars[middle:]]
    depends = {v: side for side, variables in enumerate(inputs) for v in variables}
    equations: list[list[Any]] = [[], [], [], []]
    for eqn in jaxpr.eqns:
        side = functools.reduce(int.__or__, map(depends.__getitem__, _variables(eqn.invars)), 0)
        depends.update(dict.fromkeys(eqn.outvars, side))
        equations[side].append(eqn)
    used = dict.fromkeys(v for eqn in equations[_BOTH] for v in _variables(eqn.invars))
    used |= dict.fromkeys(_variables(jaxpr.outvars))
    needed = [[v for v in used if depends[v] == side] for side in (_NEITHER, _X, _Y)]
    distances = _find_distances(equations[_BOTH], depends)
    wanted, kept = set(_variables(jaxpr.outvars)), []
    for eqn in reversed(equations[_BOTH]):
        if any(out in wanted and out not in distances for out in eqn.outvars):
            wanted.update(_variables(eqn.invars))
            kept.append(eqn)
    kept.reverse()
    equations[_BOTH] = kept
    return _Cut(equations, needed, distances, inputs, jaxpr.outvars[0], find_roots(kept))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _find_distances(eqns: Sequence[Any], depends: dict[Any, int]) -> dict[Any, _Difference]:
    """Find each variable that equals `sum((x - y) ** 2)`, with or without a scale.

    Nearly every kernel has one, and the built-in kernels' routine differentiates it faster.
    """
    differences: dict[Any, _Difference] = {}
    squares: dict[Any, _Difference] = {}
    distances = {}
    for eqn in eqns:
        if len(eqn.outvars) != 1 or isinstance(eqn.invars[0], Literal):
            continue
        name, operands, (out,) = eqn.primitive.name, _variables(eqn.invars), eqn.outvars
        first, sides = operands[0], [depends[v] for v in operands]
        if name == "sub" and set(sides) == {_X, _Y}:
            alike = all(plain_type(v.aval) == plain_type(out.aval) for v in operands)
            if alike and out.aval.ndim == 1 and jnp.issubdtype(out.aval.dtype, jnp.floating):
                differences[out] = _Difference(*sorted(operands, key=depends.__getitem__))
        elif first in differences and plain_type(first.aval) == plain_type(out.aval):
            difference = differences[first]
            if name in ("mul", "div") and not any(sides[1:]):
                differences[out] = difference._replace(scalings=(*difference.scalings, eqn))
            elif (
                name == "square"
                or (name == "integer_pow" and eqn.params["y"] == 2)
                or (name == "mul" and operands[1] is first)
            ):
                squares[out] = difference
        elif first in squares and name == "reduce_sum" and eqn.params["axes"] == (0,):
            distances[out] = squares[first]
    return distances


def is_radial(program: Program) -> bool:
    """Whether the function sees its two points only through distances between them."""
    equations, needed, distances, inputs, *_ = _cut(program)
    used = {v for eqn in equations[_BOTH] for v in _variables(eqn.invars)}
    if not distances or any(len(variables) != 1 for variables in inputs[_X:]):
        return False
    return needed[_X:] == inputs[_X:] and used.isdisjoint(inputs[_X] + inputs[_Y])


def counts(program: Program) -> list[int]:
    """The numbers of arrays from `features` that are shared, belong to `x`, and belong to `y`."""
    return [len(variables) for variables in _cut(program).needed]


def with_limit(program: Program, args: list[Array], fields: int) -> list[Array]:
    """The function's arrays and points, which refuse a derivative that a root would spoil."""
    cut = _cut(program)
    left = derivatives_left(cut.equations[_BOTH], cut.roots)
    if left is None:
        return args
    arrays, points = limited(left, args[:-fields], args[-fields:])
    return [*arrays, *points]


def features(program: Program, *args: Array) -> list[Array]:
    """What `tile` takes, from the function's arrays and all points. The points' axis is last."""
    equations, needed, _, inputs, *_ = _cut(program)
    given = iter(args)
    arrays, x, y = ({v: next(given) for v in variables} for variables in inputs)
    shared = run_equations(equations[_NEITHER], arrays)

    def of_point(side: int, point: list[Array]) -> list[Array]:
        values = run_equations(
            equations[side], shared | dict(zip(inputs[side], point, strict=True))
        )
        return [values[v] for v in needed[side]]

    return [
        *(jnp.asarray(shared[v]) for v in needed[_NEITHER]),
        *jax.vmap(functools.partial(of_point, _X), out_axes=-1)([*x.values()]),
        *jax.vmap(functools.partial(of_point, _Y), out_axes=-1)([*y.values()]),
    ]


def _tile(
    program: Program,
    flipped: bool,
    dtype: np.dtype,
    shared: Sequence[Array],
    rows: Sequence[Array],
    columns: Sequence[Array],
) -> Float[Array, "*block #r #c"]:
    return _entries(program, flipped, dtype, False, shared, rows, columns)


def _entries(
    program: Program,
    flipped: bool,
    dtype: np.dtype,
    curved: bool,
    shared: Any,
    rows: Any,
    columns: Any,
) -> Array:
    """`rows` and `columns` are the features of `x` and `y`, or the reverse if `flipped`."""
    equations, needed, distances, _, result, roots = _cut(program)
    order = slice(None, None, -1 if flipped else 1)
    variables = [v for side in (needed[_NEITHER], *needed[_X:][order]) for v in side]
    block = result.aval.shape[order]
    arrays = dict(zip(variables, [*shared, *rows, *columns], strict=True))

    def distance(difference: _Difference) -> Array:
        a, b = (arrays[difference.x], arrays[difference.y])[order]
        scale = jnp.ones((), a.dtype)
        for eqn in difference.scalings:
            factor = read(arrays, eqn.invars[1])
            scale = scale * factor if eqn.primitive.name == "mul" else scale / factor
        return squared_distances(a, b, scale, exact=True, smooth=False)

    def entry(row: Any, column: Any, pair: Any) -> list[Array]:
        values = dict(zip([*variables, *distances], [*shared, *row, *column, *pair], strict=True))
        value = jnp.asarray(run_with_limits(equations[_BOTH], values, result, roots, curved), dtype)
        return [value[index[order]] for index in np.ndindex(block)] if block else [value]

    # A function may ignore one of its points.
    of_row = jax.vmap(entry, (None, -1, 0), axis_size=None if columns else 1)
    of_all = jax.vmap(of_row, (-1, None, 0), axis_size=None if rows else 1)
    tiles = of_all(rows, columns, [distance(difference) for difference in distances.values()])
    return jnp.stack(tiles).reshape(block + tiles[0].shape) if block else tiles[0]


tile = jax.custom_jvp(_tile, nondiff_argnums=(0, 1, 2))


@functools.partial(tile.defjvp, symbolic_zeros=True)
def _tile_jvp(program: Program, flipped: bool, dtype: np.dtype, primals: Any, tangents: Any) -> Any:
    """Differentiate in each scalar hyperparameter by itself, in forward mode.

    Its gradient is then one sum over the tile, and not one for each feature that it scales.
    """
    leaves, tree = jax.tree.flatten(primals)
    tangents = jax.tree.leaves(tangents)

    def flat(*leaves: Array, curved: bool = False) -> Array:
        return _entries(program, flipped, dtype, curved, *jax.tree.unflatten(tree, leaves))

    varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    scalars = [i for i in varied if leaves[i].ndim == 0]
    if len(scalars) > _MAX_FORWARD or program.has_vjp_rule:
        scalars = []
    slope = lambda i: in_one_piece(jvp_in(flat, [i], leaves, [jnp.ones_like(leaves[i])]))
    terms = [slope(i) * tangents[i].astype(dtype) for i in scalars]
    if rest := [i for i in varied if i not in scalars]:
        moved = functools.partial(flat, curved=rest[-1] >= len(primals[0]))  # If the points move.
        terms.append(jvp_in(moved, rest, leaves, [tangents[i] for i in rest]))
    return tile(program, flipped, dtype, *primals), functools.reduce(jnp.add, terms)
