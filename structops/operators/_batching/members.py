"""A sequence of operators, stored in groups of like ones.

Operators are alike if they have one tree structure, and leaves of the same shapes and types. A
group is a batch, so one `vmap` serves it, and a program grows with the kinds, not the members.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from structops.operators._base import Operator
from structops.operators._batching.joining import stacked
from structops.operators._batching.repeat import Repeat, as_repeat
from structops.operators._composites.scaled import numbers_in, with_leaves
from structops.operators._matrices.diagonal import without_hints

Places = Int[np.ndarray, " k"]


class Members(eqx.Module):
    """Operators in order. Each group's first batch axis is either mapped or a repeat.

    `runs` lists `(group, count)` in the sequence's order. Groups are numbered as they first
    appear, and a group's members keep their order.
    """

    groups: tuple[Operator, ...]
    runs: tuple[tuple[int, int], ...] = eqx.field(static=True)

    @staticmethod
    def of(ops: Sequence[Operator]) -> "Members":
        kinds = _by_kind(dict(enumerate(ops)), 0)
        groups = [jax.tree.map(stacked, *like.values()) for like in kinds]
        return Members.assemble(groups, [np.array(list(like)) for like in kinds])

    @staticmethod
    def single(group: Operator) -> "Members":
        return Members((group,), ((0, len(group)),))

    @staticmethod
    def assemble(groups: Sequence[Operator], places: Sequence[Places]) -> "Members":
        """The sequence that has `groups[g]` at the ascending `places[g]`. Like groups merge."""
        order = sorted((g for g, p in enumerate(places) if len(p)), key=lambda g: places[g][0])
        kinds = _by_kind({g: groups[g] for g in order}, 1)
        if not kinds:
            return Members.single(groups[0])
        labels = np.empty(sum(map(len, places)), int)
        merged = []
        for label, like in enumerate(kinds):
            where = [places[g] for g in like]
            labels[np.concatenate(where)] = label
            join = lambda *leaves, where=where: interleave(leaves, where)
            merged.append(jax.tree.map(join, *like.values()))
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        counts = np.diff(starts, append=len(labels))
        return Members(
            tuple(merged), tuple(zip(labels[starts].tolist(), counts.tolist(), strict=True))
        )

    @staticmethod
    def join(parts: Sequence["Members"]) -> "Members":
        """One sequence after another."""
        starts = itertools.accumulate((part.count for part in parts), initial=0)
        places = [
            p + start for part, start in zip(parts, starts, strict=False) for p in part.places()
        ]
        return Members.assemble([group for part in parts for group in part.groups], places)

    @property
    def count(self) -> int:
        return sum(count for _, count in self.runs)

    def with_groups(self, groups: Sequence[Operator]) -> "Members":
        return Members(tuple(groups), self.runs)

    def labels(self) -> Int[np.ndarray, " count"]:
        """Each member's group."""
        return np.repeat(*np.array(self.runs).T)

    def places(self) -> list[Places]:
        """Where each group's members stand in the sequence."""
        labels = self.labels()
        return [np.flatnonzero(labels == g) for g in range(len(self.groups))]

    def ranks(self) -> Int[np.ndarray, " count"]:
        """Each member's position within its group."""
        ranks = np.empty(self.count, int)
        for places in self.places():
            ranks[places] = np.arange(len(places))
        return ranks

    def member(self, index: int) -> Operator:
        return pick(self.groups[self.labels()[index]], int(self.ranks()[index]))

    def select(self, index: Places) -> "Members":
        labels, ranks = self.labels()[index], self.ranks()[index]
        places = [np.flatnonzero(labels == g) for g in range(len(self.groups))]
        groups = [subset(group, ranks[p]) for group, p in zip(self.groups, places, strict=True)]
        return Members.assemble(groups, places)

    # The members laid end to end along matrix axis `axis`.

    def widths(self, axis: int) -> list[int]:
        return [group.matrix_shape[axis] for group in self.groups]

    def extent(self, axis: int, shapes: Sequence[tuple[int, int]] | None = None) -> int:
        """The sum of the members' widths. The groups' `shapes` spare asking each one again."""
        widths = self.widths(axis) if shapes is None else [shape[axis] for shape in shapes]
        return sum(widths[g] * count for g, count in self.runs)

    def offsets(self, axis: int) -> Int[np.ndarray, " count+1"]:
        """Where each member starts, and the last one ends."""
        return np.concatenate([[0], np.cumsum(np.array(self.widths(axis))[self.labels()])])

    def slots(self, axis: int) -> list[Int[np.ndarray, "count width"]]:
        offsets = self.offsets(axis)
        pairs = zip(self.places(), self.widths(axis), strict=True)
        return [offsets[places, None] + np.arange(width) for places, width in pairs]

    def split(self, x: Array, axis: int) -> list[Array]:
        """The rows of `x` that belong to each group, as `(members, width, ...)`."""
        if len(self.runs) > len(self.groups):
            return [x[slots] for slots in self.slots(axis)]
        shapes = [(count, w) for (_, count), w in zip(self.runs, self.widths(axis), strict=True)]
        parts = jax.lax.split(x, [count * width for count, width in shapes])
        return [p.reshape(shape + x.shape[1:]) for p, shape in zip(parts, shapes, strict=True)]

    def merge(self, parts: Sequence[Array], axis: int) -> Array:
        """The inverse of `split`."""
        flat = [part.reshape(part.shape[0] * part.shape[1], *part.shape[2:]) for part in parts]
        if len(self.runs) == len(self.groups):
            return jnp.concatenate(flat)
        return interleave(flat, [slots.ravel() for slots in self.slots(axis)])

    def locate(self, index: Any, axis: int) -> list[tuple[Array, Array, Array]]:
        """For each group: which of `index` fall in it, in which member, and how far into that."""
        widths = np.array(self.widths(axis))
        labels, counts = np.array(self.runs).T
        extents = widths[labels] * counts
        starts = np.cumsum(extents) - extents
        first_ranks = self.ranks()[np.cumsum(counts) - counts]
        run = jnp.searchsorted(starts, index, side="right") - 1
        label, start, first = (jnp.asarray(a)[run] for a in (labels, starts, first_ranks))
        found = []
        for g, width in enumerate(widths.tolist()):
            inside = label == g
            rank, within = jnp.divmod(jnp.where(inside, index - start, 0), max(width, 1))
            found.append((inside, jnp.where(inside, first + rank, 0), within))
        return found


def pick(group: Operator, index: Any) -> Operator:
    """One member of a group. `index` may be traced."""
    repeated = as_repeat(group)
    if repeated is not None:
        return repeated.op
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], group)


def subset(group: Operator, index: Places) -> Operator:
    """Some members of a group, as a group."""
    repeated = as_repeat(group)
    if repeated is not None:
        return Repeat(repeated.op, len(index))
    if np.array_equal(index, np.arange(len(group))):
        return group
    return jax.tree.map(lambda leaf: leaf[index], group)


def interleave(parts: Sequence[Array], places: Sequence[Places]) -> Array:
    """The rows of all `parts`, in the order of their `places`."""
    if len(parts) == 1:
        return parts[0]
    joined, order = jnp.concatenate(parts), np.concatenate(places)
    return joined if np.all(np.diff(order) > 0) else joined[np.argsort(order)]


def _by_kind(ops: dict[int, Operator], batch_rank: int) -> list[dict[int, Operator]]:
    """`ops` in sets of like ones, in order of first appearance. A repeat is like no other.

    Grouping is part of the stored format, so operators that differ only in hints lose them, and
    constants in which they differ become leaves.
    """
    kinds: dict[Hashable, list[int]] = {}
    for i, op in ops.items():
        alone = batch_rank and as_repeat(op) is not None
        kinds.setdefault(i if alone else _kind(op, batch_rank), []).append(i)
    sets: dict[Hashable, list[list[int]]] = {}
    for kind, like in kinds.items():
        is_alone = isinstance(kind, int) or len(kinds) == 1
        plain = kind if is_alone else _kind(with_leaves(without_hints(ops[like[0]])), batch_rank)
        sets.setdefault(plain, []).append(like)
    rank = {i: place for place, i in enumerate(ops)}

    def joined(parts: list[list[int]]) -> dict[int, Operator]:
        if len(parts) == 1:
            return {i: ops[i] for i in parts[0]}
        numbers = zip(*(numbers_in(ops[like[0]]) for like in parts), strict=True)
        differ = {place for place, values in enumerate(numbers) if len(set(values)) > 1}
        order = sorted(itertools.chain(*parts), key=rank.__getitem__)
        is_hinted = len({_kind(with_leaves(ops[like[0]]), batch_rank) for like in parts}) > 1
        plain = without_hints if is_hinted else lambda op: op
        return {i: with_leaves(plain(ops[i]), differ) for i in order}

    return list(map(joined, sets.values()))


def _kind(op: Operator, batch_rank: int) -> Hashable:
    leaves, structure = jax.tree.flatten(op)
    for leaf in leaves:
        if not eqx.is_array(leaf):
            raise TypeError(
                f"Every leaf of an operator must be an array, but {type(op).__name__} holds "
                f"{leaf!r}. Convert it, or mark its field with eqx.field(static=True)."
            )
    return structure, tuple((leaf.shape[batch_rank:], leaf.dtype) for leaf in leaves)
