"""An order of elimination, its tree, and the fill, from the edges of a graph alone.

See Liu (1990), "The role of elimination trees in sparse factorization", and for the counts Gilbert,
Ng and Peyton (1994). In a tree of n nodes, a root's `parent` is n.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

Indices = Int[np.ndarray, " _"]

_SMALL = 32  # A component with no more nodes needs no dissection.


class Tree(NamedTuple):
    """The nodes are renumbered by `rank`, so that each subtree is a run that ends at its root."""

    rank: Indices
    parent: Indices
    below: Indices  # How many entries each column of the factor has beneath the diagonal.


def _graph(rows: Indices, columns: Indices, n: int, weights: Any = None) -> Any:
    from scipy.sparse import csr_array

    ends = rows.astype(np.int32), columns.astype(np.int32)
    return csr_array((np.ones(len(rows)) if weights is None else weights, ends), (n, n))


def components(rows: Indices, columns: Indices, n: int) -> Indices:
    """A label for each node, which it shares with those that it is connected to."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(_graph(rows, columns, n), directed=False)[1]


def _without_hubs(rows: Indices, columns: Indices, n: int) -> tuple[Any, Indices, np.ndarray]:
    """The graph without the edges of its dense rows, all the degrees, and which rows are dense."""
    degrees = np.bincount(rows, minlength=n) + np.bincount(columns, minlength=n)
    is_hub = degrees > max(10 * n**0.5, 5 * degrees.mean())
    kept = ~(is_hub[rows] | is_hub[columns])
    half = _graph(rows[kept], columns[kept], n)
    return (half + half.T).tocsr(), degrees, is_hub


def breadth(rows: Indices, columns: Indices, n: int) -> int:
    """The most nodes at one distance from a busy one: a quick guess at the largest separator."""
    from scipy.sparse.csgraph import dijkstra

    graph = _without_hubs(rows, columns, n)[0]
    degrees = np.diff(graph.indptr)
    distances = dijkstra(graph, indices=np.argmax(degrees), unweighted=True)
    counted = np.isfinite(distances) & (degrees > 2)  # The others are eliminated without fill.
    return int(np.bincount(distances[counted].astype(int), minlength=1).max())


def _ranks(rows: Indices, columns: Indices, n: int) -> Indices:
    """Small components first, then the rest by METIS's nested dissection, and dense rows last."""
    import pymetis
    from scipy.sparse.csgraph import connected_components

    graph, degrees, is_hub = _without_hubs(rows, columns, n)
    labels = connected_components(graph, directed=False)[1]
    large = np.flatnonzero(np.bincount(labels)[labels] > _SMALL)
    key = degrees + 2 * n * is_hub
    if len(large):
        graph = graph if len(large) == n else graph[large][:, large]
        arrays = (a.astype(pymetis.zero_copy_dtype()) for a in (graph.indptr, graph.indices))
        found = pymetis.nested_dissection(pymetis.CSRAdjacency(*arrays))
        key[large] = n + np.asarray(found[1])
    return inverted(np.argsort(key, kind="stable"))


def inverted(order: Indices) -> Indices:
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return ranks


def _parents(later: Indices, earlier: Indices, n: int) -> Indices:
    """An edge makes its `later` end the parent of the root that its `earlier` end has by then.

    Time is halved again and again. In each stretch, the edges of the first half join trees, and the
    edges of the second half move to the roots of those.
    """
    from scipy.sparse.csgraph import minimum_spanning_tree

    forest = minimum_spanning_tree(_graph(later, earlier, n, later.astype(float))).tocoo()
    later, earlier = np.maximum(forest.row, forest.col), np.minimum(forest.row, forest.col)
    for bit in reversed(range(n.bit_length())):
        # A root from before the stretch is another node than it was in its own stretch.
        own = earlier + n * (earlier >> bit + 1 != later >> bit + 1)
        first = later >> bit & 1 == 0
        labels = components(later[first], own[first], 2 * n)
        roots = np.zeros(2 * n, later.dtype)
        np.maximum.at(roots, labels[later[first]], later[first])
        earlier = np.where(first, earlier, np.maximum(earlier, roots[labels[own]]))
    parent = np.full(n, n)
    parent[earlier] = later
    return parent


def sum_upwards(parent: Indices, values: Indices) -> Indices:
    """The sum over each node and its ancestors, by jumps that double."""
    n, jump, values = len(parent), np.append(parent, len(parent)), np.append(values, 0)
    while (jump < n).any():
        values, jump = values + values[jump], jump[jump]
    return values[:n]


def _sizes(parent: Indices) -> Indices:
    """How many nodes each subtree has."""
    n, jump, sizes = len(parent), np.append(parent, len(parent)), np.ones(len(parent) + 1)
    while (jump < n).any():
        sizes, jump = sizes + np.bincount(jump, sizes), jump[jump]
    return sizes[:n].astype(int)


def sum_before(groups: Indices, values: Indices) -> Indices:
    """The sum of the earlier values in each one's group, where a group is a run."""
    before = np.cumsum(values) - values
    starts = np.where(np.diff(groups, prepend=-1) != 0, np.arange(len(groups)), 0)
    return before - before[np.maximum.accumulate(starts)]


def places_in(groups: Indices) -> Indices:
    """How many earlier items are in each one's group."""
    order = np.argsort(groups, kind="stable")
    return sum_before(groups[order], np.ones_like(groups))[inverted(order)]


def _counts(later: Indices, earlier: Indices, parent: Indices, sizes: Indices) -> Indices:
    """A row of the factor is the union of the paths from the row's entries up to its diagonal.

    So each entry starts a path, and one ends where two that follow each other meet.
    """
    n = len(parent)
    later, earlier = np.divmod(np.sort(later * n + earlier), n)
    follows = np.diff(later, prepend=-1) == 0
    start, stop = np.roll(earlier, 1)[follows], earlier[follows]
    # Two nodes meet at the last parent of any node from the first up to the second.
    meet, bits, last = np.empty_like(start), np.frexp(stop - start)[1] - 1, parent
    for bit in range(bits.max(initial=-1) + 1):
        chosen = np.flatnonzero(bits == bit)
        meet[chosen] = np.maximum(last[start[chosen]], last[stop[chosen] - 2**bit])
        last = np.maximum(last[: -(2**bit)], last[2**bit :])
    ends = np.concatenate([meet, later[~follows]])
    sums = np.cumsum(np.bincount(earlier, minlength=n) - np.bincount(ends, minlength=n))
    return sums - np.append(0, sums)[np.arange(n) + 1 - sizes]


def elimination_tree(rows: Indices, columns: Indices, n: int) -> Tree:
    """The tree for a graph that has each of its edges once."""
    ends = lambda rank: (f(rank[rows], rank[columns]) for f in (np.maximum, np.minimum))
    rank = _ranks(rows, columns, n)
    parent = _parents(*ends(rank), n)  # type: ignore[call-arg]
    sizes, siblings = _sizes(parent), np.argsort(parent, kind="stable")
    before = sum_before(parent[siblings], sizes[siblings])[inverted(siblings)]
    place = sum_upwards(parent, before) + sizes - 1
    order, rank = inverted(place), place[rank]
    parent = np.append(place, n)[parent[order]]
    return Tree(rank, parent, _counts(*ends(rank), parent, sizes[order]))  # type: ignore[call-arg]
