"""The dense fronts of the multifrontal method, and the order in which a program takes them.

A front eliminates a few `pivots`, and hands what that does to its `border` on to its parent. See
Liu (1992), "The multifrontal method for sparse matrix solution".

Fronts are padded to a few shapes, and a step takes a fixed number of one shape. A round has all the
steps at one depth of the tree. So a program grows with the shapes, and not with the tree.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from structops.linalg._numerics.sparse.tree import Indices, Tree, places_in, sum_before, sum_upwards

_STEP_ENTRIES = 2**17  # The fronts of one step should stay in the cache.
# A further shape must be compiled, so it has to save this share of the time, and this many ns.
_SHARE, _LEAST_GAIN = 0.05, 8e6


class Fronts(NamedTuple):
    """Each node's front, and for each front its sizes and its parent."""

    owner: Indices
    pivots: Indices
    border: Indices
    parent: Indices


class Shape(NamedTuple):
    """The steps of one shape. Padding points at some valid place, and adds only zeros there."""

    pivots: int
    rounds: Int[np.ndarray, " rounds+1"]  # The step at which each round starts.
    starts: Int[np.ndarray, "steps 3"]  # Of the panels, the slots and the borders' blocks.
    real: Int[np.ndarray, "steps width"]  # How many pivots are not padding.
    # For each row of the border: its slot, its row in the parent, and that column's start and stride.
    border: Int[np.ndarray, "steps 4 width border"]


class Schedule(NamedTuple):
    """A slot is the place of a pivot in a vector, padding included."""

    shapes: tuple[Shape, ...]
    slots: Indices  # That of each node.
    places: Indices  # Where the factor has each diagonal entry, and then each edge.
    slot_count: int
    stored: int  # The length of the factor: the panels, and then room for the borders' blocks.


def _time(pivots: Any, border: Any) -> Any:
    """Roughly the nanoseconds that a front takes, with its part of the inverse."""
    p, b = 1.0 * pivots, 1.0 * border
    moving = 7 * b**2 + 14 * p * (p + b)
    return 200 + moving + p * b * (0.1 * b + 0.15 * p) + 0.4 * p * np.minimum(p, _most(p + b)) ** 2


def _most(size: Any) -> Any:
    """The most pivots that a front of this size should take."""
    return 2 ** np.clip(np.round(np.log2(5.0 * size**2) / 3), 5, 8).astype(int)


def _by_value(values: Indices) -> list[Indices]:
    """The places of the zeros, of the ones, and so on."""
    return np.split(np.argsort(values, kind="stable"), np.cumsum(np.bincount(values))[:-1])


def _joined(fronts: Fronts, joins: np.ndarray) -> Fronts:
    """`fronts`, after each one that `joins` has become part of its parent."""
    top = np.where(joins, fronts.parent, np.arange(len(joins)))
    while joins[top].any():
        top = top[top]
    new = (np.cumsum(~joins) - 1)[top]
    parent = np.append(new, np.sum(~joins))[fronts.parent[~joins]]
    pivots = np.bincount(new, fronts.pivots).astype(int)
    return Fronts(new[fronts.owner], pivots, fronts.border[~joins], parent)


def _depths(parent: Indices) -> Indices:
    return sum_upwards(parent, np.ones_like(parent)) - 1


def fronts_of(tree: Tree) -> Fronts:
    """A child joins its parent where that saves time, and a front with many pivots is cut up."""
    n = len(tree.parent)
    alike = np.flatnonzero(tree.below == np.append(tree.below, n)[tree.parent] + 1)
    heir = np.full(n + 1, -1)
    heir[tree.parent[alike]] = alike
    nodes = Fronts(np.arange(n), np.ones(n, int), tree.below, tree.parent)
    fronts = _joined(nodes, heir[tree.parent] == np.arange(n))

    pivots, border, parent = fronts.pivots.copy(), fronts.border, fronts.parent
    joins = np.zeros(len(parent), bool)
    for level in _by_value(_depths(parent))[:0:-1]:
        child = level[np.lexsort((-border[level], parent[level]))]
        above, own = parent[child], pivots[child]
        p, b = pivots[above] + sum_before(above, own), border[above]
        joins[child] = _time(p + own, b) < _time(p, b) + _time(own, border[child])
        np.add.at(pivots, above, own * joins[child])
    return _cut(_joined(fronts, joins), tree.parent)


def _cut(fronts: Fronts, above: Indices) -> Fronts:
    """Each front as a chain of pieces. `above` has the parent of each node."""
    owner, pivots, border, _ = fronts
    most, order = _most(pivots + border), np.argsort(owner, kind="stable")
    counts, place = -(-pivots // most), places_in(owner)
    ends = np.cumsum(counts)
    pieces = (ends - counts)[owner] + place * counts[owner] // pivots[owner]
    own, whole = np.bincount(pieces), np.repeat(np.arange(len(counts)), counts)
    parent = np.arange(ends[-1]) + 1
    parent[ends - 1] = np.append(pieces, ends[-1])[above[order[np.cumsum(pivots) - 1]]]
    return Fronts(pieces, own, (pivots + border)[whole] - sum_before(whole, own) - own, parent)


def _shapes(fronts: Fronts) -> tuple[Int[np.ndarray, "shapes 2"], Indices]:
    """A few shapes, and each front's. The two that cost least to merge do so, while that pays."""
    sizes = np.stack([fronts.pivots, fronts.border], axis=1)
    bins = np.ceil(3 * np.log2(np.maximum(sizes, 0.5))).astype(int)
    _, kinds, counts = np.unique(bins @ [256, 1], return_inverse=True, return_counts=True)
    shapes = np.zeros((len(counts), 2), int)
    np.maximum.at(shapes, kinds, sizes)
    while len(shapes) > 1:
        both, times = np.maximum(shapes[:, None], shapes), counts * _time(*shapes.T)
        loss = (counts[:, None] + counts) * _time(*both.T) - times[:, None] - times
        loss[np.tril_indices(len(loss))] = np.inf
        i, j = np.unravel_index(np.argmin(loss), loss.shape)
        if loss[i, j] > max(_SHARE * times.sum(), _LEAST_GAIN):
            break
        shapes[i], counts[i] = both[i, j], counts[i] + counts[j]
        kinds = np.where(kinds == j, i, kinds - (kinds > j))
        shapes, counts = np.delete(shapes, j, 0), np.delete(counts, j)
    return shapes, kinds


def _width(pivots: int, border: int, counts: Indices) -> int:
    """How many fronts a step takes, where the rounds have these `counts`."""
    most = max(min(_STEP_ENTRIES // (pivots + border) ** 2, counts.max()), 1)
    widths = np.unique(np.geomspace(1, most, 24).round().astype(int))
    steps = (-(-counts[:, None] // widths)).sum(0)
    return int(widths[np.argmin(steps * (widths * _time(pivots, border) + 3e4 + 500 * pivots))])


class Layout:
    """Where everything goes, and so how much memory it takes. It holds no long table."""

    def __init__(self, fronts: Fronts) -> None:
        self.fronts, depths = fronts, _depths(fronts.parent)
        self.rounds = depths.max() - depths
        self.shapes, self.kinds = _shapes(fronts)
        count, (p, b) = len(self.shapes), self.shapes.T
        self.groups = self.rounds * count + self.kinds
        counts = np.bincount(self.groups, minlength=(depths.max() + 1) * count).reshape(-1, count)
        self.widths = np.array(list(map(_width, p, b, counts.T)))
        self.steps = -(-counts // self.widths)

        # What a front takes of the panels, the slots and the blocks; where each group starts.
        self.each = np.stack([p * (p + b), p, b**2], axis=-1)
        taken = (self.steps * self.widths)[..., None] * self.each
        self.starts = np.cumsum(taken.reshape(-1, 3), axis=0).reshape(taken.shape) - taken
        # A round needs only its own blocks and the next's, so they take a room's two ends in turn.
        panels, self.slot_count = taken[..., :2].sum((0, 1)).tolist()
        live = taken[..., 2].sum(1)
        room = int(np.max(live + np.append(live[1:], 0)))
        ends = panels + np.arange(len(live)) % 2 * (room - live)
        self.starts[..., 2] += ends[:, None] - self.starts[:, :1, 2]
        self.stored = panels + room
        self.largest = int(np.max((p + b) ** 2 * self.widths))

    def schedule(self, rank: Indices, rows: Indices, columns: Indices) -> Schedule:
        """For the graph with these edges, whose nodes the tree has renumbered by `rank`."""
        (owner, pivots, _, parent), total = self.fronts, self.slot_count
        within = places_in(self.groups)
        starts = self.starts.reshape(-1, 3)[self.groups] + within[:, None] * self.each[self.kinds]
        first, (p, b) = starts[:, 1], self.shapes[self.kinds].T
        slots, owner = (first[owner] + places_in(owner))[rank], owner[rank]
        is_earlier = slots[rows] < slots[columns]
        earlier, later = np.where(is_earlier, (rows, columns), (columns, rows))
        earlier, later = (np.append(np.arange(len(rank)), x) for x in (earlier, later))

        # A border has the rows of the front's own entries, and those of its children's borders.
        homes, found, passed = owner[earlier], [], np.zeros(0, int)
        own = homes * total + slots[later]
        for entries in _by_value(self.rounds[homes]):
            keys = np.sort(np.append(own[entries], passed))
            front, slot = np.divmod(keys, total)
            kept = (np.diff(keys, prepend=-1) > 0) & (slot >= first[front] + p[front])
            found.append(keys[kept])
            passed = parent[front[kept]] * total + slot[kept]
        keys = np.sort(np.concatenate(found))
        begins = np.searchsorted(keys, np.arange(len(parent)) * total)

        def row_in(front: Indices, slot: Indices) -> Indices:
            outside = np.searchsorted(keys, front * total + slot) - begins[front] + p[front]
            return np.where(slot < first[front] + p[front], slot - first[front], outside)

        places = starts[homes, 0] + row_in(homes, slots[later]) * p[homes]
        places += slots[earlier] - first[homes]
        front, slot = np.divmod(keys, total)
        above, position = parent[front], np.arange(len(keys)) - begins[front]
        row = row_in(above, slot)
        in_panel, block = row < p[above], starts[above, 2] - p[above] * (b[above] + 1)
        column = row + np.where(in_panel, starts[above, 0], block)
        border = np.stack([slot, row, column, np.where(in_panel, p[above], b[above])], axis=1)

        shapes, rounds = [], np.cumsum(np.pad(self.steps, [(1, 0), (0, 0)]), axis=0)
        step, lane = np.divmod(within, self.widths[self.kinds])
        step += rounds[self.rounds, self.kinds]
        for kind, ((size, reach), width) in enumerate(zip(self.shapes, self.widths, strict=True)):
            count, mine = rounds[-1, kind], self.kinds == kind
            real, table = np.zeros((count, width), int), np.zeros((count, 4, width, reach), int)
            real[step[mine], lane[mine]] = pivots[mine]
            at = np.flatnonzero(mine[front])
            table[step[front[at]], :, lane[front[at]], position[at]] = border[at]
            table[:, 1] = np.maximum.accumulate(table[:, 1], axis=-1)
            leaders = np.flatnonzero(mine & (lane == 0))
            tables = rounds[:, kind], starts[leaders[np.argsort(step[leaders])]], real, table
            shapes.append(Shape(int(size), *(x.astype(np.int32) for x in tables)))
        narrow = slots.astype(np.int32), places.astype(np.int32)
        return Schedule(tuple(shapes), *narrow, total, self.stored)
