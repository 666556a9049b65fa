"""Each point's nearest neighbours among those before it, found exactly on the host."""

import numpy as np
from jaxtyping import Float, Int

_TREE_FEATURES = 10  # With more features than this, a k-d tree visits most of its points.
_FIRST = 512  # So few points need no tree.
_GROWTH = 1.3  # Each tree holds this many times the points of the one before.
_ENTRIES = 2**21  # The most distances held at once.

_Points = Float[np.ndarray, "n d"]


def earlier_neighbors(x: _Points, m: int) -> Int[np.ndarray, "n m"]:
    """For each row of `x`, the `m` nearest rows above it."""
    n, d = x.shape
    found = np.full((n, m), -1, np.int32)
    start = min(n, max(_FIRST, 4 * m)) if 0 < d <= _TREE_FEATURES else n
    _by_all_pairs(x[:start], found)
    while start < n:
        stop = min(n, int(start * _GROWTH))
        _by_tree(x[:stop], start, found)
        start = stop
    return found


def _by_all_pairs(x: _Points, found: Int[np.ndarray, "_ m"]) -> None:
    """A matrix product, which may cancel, picks candidates. Differences then rank them."""
    (n, d), m = x.shape, found.shape[1]
    centred = x - np.median(x, axis=0)
    halves = np.sum(centred**2, axis=1) / 2
    step = max(_ENTRIES // max(n, 2 * m * d), 1)
    for start in range(0, n, step):
        stop = min(start + step, n)
        rows, count = np.arange(start, stop)[:, None], min(2 * m, stop)
        rough = halves[:stop] - centred[start:stop] @ centred[:stop].T
        rough[:, start:][rows <= rows.T] = np.inf
        near = np.argpartition(rough, count - 1, axis=1)[:, :count]
        exact = np.where(near < rows, np.sum((x[near] - x[rows]) ** 2, axis=2), np.inf)
        near = np.take_along_axis(near, np.argsort(exact, axis=1, kind="stable")[:, :m], axis=1)
        found[start:stop, : near.shape[1]] = np.where(near < rows, near, -1)


def _by_tree(x: _Points, start: int, found: Int[np.ndarray, "_ m"]) -> None:
    """Fill the rows from `start` on. Those that meet too few earlier points ask for more."""
    from scipy.spatial import KDTree  # Importing it takes a fifth of a second.

    m = found.shape[1]
    tree = KDTree(x, balanced_tree=False)
    left = tree.indices[tree.indices >= start]  # In the tree's order, queries share the cache.
    count = int(m * _GROWTH) + 4
    while len(left):
        count, short = min(count, len(x)), []
        for rows in np.array_split(left, -(-len(left) * count // _ENTRIES)):
            near = tree.query(x[rows], count, workers=-1)[1]
            earlier = near < rows[:, None]
            seen = np.cumsum(earlier, axis=1, dtype=np.int32)
            enough = seen[:, -1] >= m
            found[rows[enough]] = near[earlier & (seen <= m) & enough[:, None]].reshape(-1, m)
            short.append(rows[~enough])
        left, count = np.concatenate(short), 2 * count
