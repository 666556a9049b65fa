"""A symmetric pattern with its analysis, and what is computed from values on it, with derivatives.

The `values` are the diagonal, and then one number for each edge. Their `panels` are constants. The
derivatives are those of the formulas, each by one or two more sweeps.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from structops._core.arrays import full_precision
from structops._core.indices import picked
from structops.linalg._numerics import lapack
from structops.linalg._numerics.sparse import sweeps
from structops.linalg._numerics.sparse.fronts import Layout, Schedule, fronts_of
from structops.linalg._numerics.sparse.sweeps import Panels
from structops.linalg._numerics.sparse.tree import Indices, Tree, breadth, elimination_tree

Values = Float[Array, " n+edges"]


class Graph:
    """The edges are `rows * n + columns` in rising order, with `rows > columns`.

    Each stage of the analysis is made when it is first asked for.
    """

    def __init__(self, n: int, edges: Indices) -> None:
        self.n, self.edges = n, edges
        self.key = n, hashlib.sha256(edges).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def ends(self) -> tuple[Indices, Indices]:
        return np.divmod(self.edges, self.n)

    @functools.cached_property
    def breadth(self) -> int:
        return breadth(*self.ends, self.n)

    @functools.cached_property
    def tree(self) -> Tree:
        return elimination_tree(*self.ends, self.n)

    @property
    def fill(self) -> int:
        """How many entries the factor has, without padding."""
        return self.n + int(self.tree.below.sum())

    @property
    def flops(self) -> float:
        return float(np.sum((1.0 + self.tree.below) ** 2))

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(fronts_of(self.tree))

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self.layout.schedule(self.tree.rank, *self.ends)

    def find(self, rows: Indices, columns: Indices) -> Indices | None:
        """Which of the values is at each of these positions, if all are in the pattern."""
        keys = np.maximum(rows, columns) * self.n + np.minimum(rows, columns)
        places = np.searchsorted(self.edges, keys)
        if not np.all((rows == columns) | (np.append(self.edges, -1)[places] == keys)):
            return None
        return np.where(rows == columns, rows, self.n + places)

    def counted(self, values: Values, edge: float = 2.0) -> Values:
        """`values`, with each edge counted on both sides of the diagonal."""
        return jnp.concatenate([values[: self.n], edge * values[self.n :]])


@functools.lru_cache(maxsize=4)
def shared(graph: Graph) -> Graph:
    """An equal graph that may have been analysed already."""
    return graph


def _swept(sweep: Callable[..., Any], *, solves: bool = False) -> Callable[..., Any]:
    """`sweep` of constants, traced once for a graph. On a CPU, a batch's members take turns."""

    @functools.partial(jax.jit, static_argnums=0)
    @full_precision
    def compiled(graph: Graph, *arrays: Array) -> Any:
        return sweep(graph.schedule, *arrays)

    return lambda graph, *arrays: lapack._safe(functools.partial(compiled, graph), solves=solves)(
        *arrays
    )


factorise, solve = _swept(sweeps.factorise), _swept(sweeps.solve, solves=True)
_selected = _swept(sweeps.selected)


@jax.custom_jvp
def _refused(values: Values) -> Float[Array, ""]:
    return jnp.ones((), values.dtype)


@_refused.defjvp
def _refused_jvp(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "Sparse Cholesky has two derivatives of a logdet, and one of a sample or of the inverse's "
        "diagonal. For more, pass solver=so.Cholesky(), or use op.to_dense()."
    )


def _linear(
    forward: Callable[..., Array],
    transposed: Callable[..., Array],
    at: Array,
    tangent: Array,
    out: Array,
) -> Array:
    """A derivative at the values `at`, with the shape of `out`. It has none of its own in them."""
    size = max(at.size, out.size)  # JAX can be told the transpose only of a square map.
    padded = lambda x: jnp.pad(x.ravel(), (0, size - x.size))
    both = lambda _, x: padded(forward(x[: at.size]))
    back = lambda _, x: padded(transposed(x[: out.size].reshape(out.shape)))
    found = jax.lax.custom_linear_solve(lambda x: x * _refused(at), padded(tangent), both, back)
    return found[: out.size].reshape(out.shape)


def pivot_logs(graph: Graph, panels: Panels) -> Float[Array, ""]:
    return -2 * jnp.sum(jnp.log(sweeps.inverse_pivots(graph.schedule, panels)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def logdet(graph: Graph, values: Values, panels: Panels, good: Bool[Array, ""]) -> Float[Array, ""]:
    """Like those that follow, it is zero unless the panels are `good`."""
    return jnp.where(good, pivot_logs(graph, panels), 0)


@logdet.defjvp
@full_precision
def _logdet_jvp(graph: Graph, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return logdet(graph, *primals), jnp.sum(graph.counted(inverse(graph, *primals)) * tangents[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse(graph: Graph, values: Values, panels: Panels, good: Bool[Array, ""]) -> Values:
    """The entries of the inverse on the pattern."""
    return _selected(graph, panels, good)


@_swept
def _inverse_change(plan: Schedule, values: Values, tangent: Values) -> Values:
    both = lambda values: sweeps.selected(plan, sweeps.factorise(plan, values), True)
    return jax.jvp(both, (values,), (tangent,))[1]


@inverse.defjvp
@full_precision
def _inverse_jvp(graph: Graph, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """With the edges counted twice it is the Hessian of the logdet, and so is symmetric."""
    values, _, good = primals
    fixed = jax.lax.stop_gradient(values)
    change = lambda t: jnp.where(good, _inverse_change(graph, fixed, t), 0 * t)
    back = lambda t: graph.counted(change(graph.counted(t, 0.5)))
    return inverse(graph, *primals), _linear(change, back, values, tangents[0], values)


def _draws(plan: Schedule, panels: Panels, z: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return picked(sweeps.backward(plan, panels, sweeps.to_slots(plan, z)), plan.slots)


_drawn = _swept(_draws, solves=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def draws(graph: Graph, values: Values, panels: Panels, good: Array, z: Array) -> Array:
    """`L⁻ᵀ z`, in the order of the rows, for a constant `z`."""
    return jnp.where(good, _drawn(graph, panels, z), 0)


@_swept
def _draws_change(plan: Schedule, values: Values, z: Array, tangent: Values) -> Array:
    return jax.jvp(lambda v: _draws(plan, sweeps.factorise(plan, v), z), (values,), (tangent,))[1]


@_swept
def _draws_pullback(plan: Schedule, panels: Panels, z: Array, x: Array, cotangent: Array) -> Values:
    z, x, u = (sweeps.to_slots(plan, a) for a in (z, x, cotangent))
    return -sweeps.selected(plan, panels, True, z, sweeps.forward(plan, panels, u), x) / 2


@draws.defjvp
@full_precision
def _draws_jvp(graph: Graph, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x = draws(graph, *primals)
    values, panels, good, z, fixed = jax.lax.stop_gradient((*primals, x))
    change = lambda t: jnp.where(good, _draws_change(graph, values, z, t), 0)
    pulled = lambda t: graph.counted(_draws_pullback(graph, panels, z, fixed, t))
    back = lambda t: jnp.where(good, pulled(t), 0 * t.sum())
    return x, _linear(change, back, primals[0], tangents[0], x)
