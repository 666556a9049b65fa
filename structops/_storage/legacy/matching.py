"""Find which arrays of a file of bare leaves belong to which parts of a skeleton.

Such a file is only a list of arrays. The given leaves read them in one way, but the derived ones
between them, which are skipped, differ among releases. So each part gives all its readings, by
where they end, and the file loads if just one reading of the whole ends where the file does.
"""

import contextlib
import operator
import os
import tokenize
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from structops._core.tracing.closure import Hoisted
from structops._storage import forms, frames, parts
from structops._storage.internals import Inverse, Root
from structops._storage.leaves import describe, fits, is_stored
from structops._storage.legacy.factors import Factors
from structops._storage.parts import Path
from structops._storage.remake import Notes
from structops._storage.restore import restore
from structops.linalg import Factorization
from structops.operators import Dense, Operator, psd
from structops.operators._batching.members import Members
from structops.operators._batching.stack import Stack, batch_of
from structops.operators._composites.scaled import unscaled


class Reading(NamedTuple):
    """One way to read a part."""

    given: tuple[tuple[Path, int], ...] = ()  # The array of each leaf.
    skipped: tuple[tuple[Path, int], ...] = ()  # The derived arrays of each owner.
    dense: tuple[tuple[Path, Any], ...] = ()  # Skeletons that stand in for lazy roots.
    rivals: tuple[bool, ...] = ()  # Not empty if another reading gives the leaves other arrays.

    def then(self, other: "Reading") -> "Reading":
        return Reading(*map(operator.add, self, other))


Readings = dict[int, Reading]  # By the index of the first array that is left unread.


def read_leaves(file: IO[bytes], like: Any) -> Any:
    """`like` with the values that `eqx.tree_serialise_leaves` wrote."""
    arrays = _arrays(file)
    if (reading := _as_today(arrays, like)) is None:
        like = frames.with_frames(like, frames.without_origins)
        reading = _as_today(arrays, like)
    if reading is None:
        like, reading = _with_earlier_forms(arrays, like)
    dense = dict(reading.dense)
    like = parts.rebuilt(like, dense.get) if dense else like
    owners = {path: part for path, part in parts.walk(like) if parts.given_fields(part)}
    skipped: dict[Path, list[np.ndarray]] = {path: [] for path in owners}
    for path, at in reading.skipped:
        skipped[path].append(arrays[at])
    notes = {path: Notes.among(skipped[path], owner) for path, owner in owners.items()}
    return restore(like, {path: arrays[at] for path, at in reading.given}, notes)


def _arrays(file: IO[bytes]) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    while file.read(1):
        file.seek(-1, os.SEEK_CUR)
        try:
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(
                "file is damaged or cut short, or is not from eqx.tree_serialise_leaves or "
                f"so.save: what follows its first {len(arrays)} arrays is not a whole array."
            ) from error
    return arrays


def _as_today(arrays: Sequence[np.ndarray], like: Any) -> Reading | None:
    """The reading of a file that has an array for every leaf of `like`, derived or not."""
    leaves = {path: leaf for path, leaf in jax.tree.leaves_with_path(like) if is_stored(leaf)}
    if len(leaves) != len(arrays) or not all(map(fits, arrays, leaves.values())):
        return None
    known = dict(parts.walk(like))
    owner = lambda path: next(path[:i] for i in range(len(path), -1, -1) if path[:i] in known)
    return Reading(
        tuple((path, at) for at, path in enumerate(leaves) if path in known),
        tuple((owner(path), at) for at, path in enumerate(leaves) if path not in known),
    )


def _with_earlier_forms(arrays: Sequence[np.ndarray], like: Any) -> tuple[Any, Reading]:
    read = lambda like: (like, _as_today(arrays, like) or _as_earlier(arrays, like))
    like = forms.with_both_halves(forms.with_scales(like))
    shared, apart = (forms.with_earlier_functions(like, shares) for shares in (True, False))
    if len(jax.tree.leaves(shared)) < len(jax.tree.leaves(apart)):
        with contextlib.suppress(ValueError):
            return read(apart)
    return read(shared)


def _as_earlier(arrays: Sequence[np.ndarray], like: Any) -> Reading:
    readers = [Reader(arrays, version) for version in (2, 1)]
    readings: Readings = {}
    for reader in readers:
        for end, reading in reader.read(like, 0, ()).items():
            _add(readings, end, reading)
    if len(arrays) not in readings:
        raise ValueError(_mismatch(arrays, readings, *max(r.furthest for r in readers)))
    if readings[len(arrays)].rivals:
        raise ValueError(
            "file is ambiguous: it is from an earlier release, and its arrays fit like in more "
            "than one way. Load it under that release, and save each part in a file of its own."
        )
    return readings[len(arrays)]


def _mismatch(arrays: Sequence[np.ndarray], readings: Readings, at: int, wanted: str) -> str:
    if readings and max(readings) >= at:
        return (
            f"file has arrays left over: like takes {max(readings)}, but file holds {len(arrays)}. "
            "It does not fit like, or is cut short inside a factor. Build like as the saved pytree "
            "was built."
        )
    if at == len(arrays):
        return f"file is cut short, or like has more leaves: after {at} arrays it lacks {wanted}."
    return (
        f"file does not fit like, or is cut short: array {at} must be {wanted}, but is "
        f"{describe(arrays[at])}. Build like as the saved pytree was built, with the same shapes "
        "and types."
    )


def _add(readings: Readings, end: int, new: Reading) -> None:
    old = readings.setdefault(end, new)
    if new.rivals or old.given != new.given:
        readings[end] = old._replace(rivals=(True,))


class Reader:
    """Reads parts of a skeleton from `arrays`, as one version of the format wrote them."""

    def __init__(self, arrays: Sequence[np.ndarray], version: int) -> None:
        self.arrays, self.version = arrays, version
        self.furthest = (-1, "")  # The last array that did not fit, and what was wanted there.
        self._factors = Factors(arrays, version, self._copy)
        self._copies: dict[tuple[int, int], tuple[Any, set[int]]] = {}

    def read(self, part: Any, at: int, path: Path) -> Readings:
        """Every reading of `part` that starts at the array `at`."""
        if parts.is_leaf(part):
            return self._leaf(part, at, path)
        found = parts.children(part)[0]
        if isinstance(part, Hoisted) and self.version == 1:
            # A function's late leaves come last, and were part of its program.
            early = part.arrays[: len(part.arrays) - getattr(part.program, "late", 0)]
            found = [(found[0][0], early, True)]
        readings = {at: Reading()}
        has_factor = isinstance(part, Factorization | Inverse | Root)
        for key, child, is_given in found:
            before, readings = readings, readings if has_factor and not is_given else {}
            for start, reading in before.items():
                if is_given:
                    for end, rest in self.read(child, start, (*path, key)).items():
                        _add(readings, end, reading.then(rest))
                elif not has_factor:
                    self._skip(readings, reading, start, self._copy(child, start), path)
        if has_factor:
            before, readings = readings, {}
            for start, reading in before.items():
                self._skip(readings, reading, start, self._factors.ends(part, start), path)
        for older in _with_dense_roots(part) if self.version == 1 else ():
            for end, reading in self.read(older, at, path).items():
                _add(readings, end, reading.then(Reading(dense=((path, older),))))
        return readings

    def _leaf(self, leaf: Any, at: int, path: Path) -> Readings:
        if not is_stored(leaf):
            return {at: Reading()}
        if at < len(self.arrays) and fits(self.arrays[at], leaf):
            return {at + 1: Reading(given=((path, at),))}
        if at > self.furthest[0]:
            self.furthest = at, f"{describe(leaf)} for {parts.label(path)}"
        return {}

    def _skip(self, into: Readings, reading: Reading, at: int, ends: set[int], path: Path) -> None:
        for end in ends:
            _add(into, end, reading.then(Reading(skipped=tuple((path, i) for i in range(at, end)))))
        if not ends and at > self.furthest[0]:
            self.furthest = at, f"the start of a whole factor for {parts.label(path)}"

    def _copy(self, part: Any, at: int) -> set[int]:
        """Where a copy of `part` among derived arrays may end."""
        if (id(part), at) not in self._copies:
            furthest, ends = self.furthest, set(self.read(part, at, ()))
            # Holding `part` keeps its id from being reused.
            self.furthest, self._copies[id(part), at] = furthest, (part, ends)
        return self._copies[id(part), at][1]


def _with_dense_roots(part: Any) -> Iterator[Any]:
    """Skeletons for `part` as version 1 saved it, if that formed a root which is now lazy."""
    # Without `throw`, a dense root took the scale into its entries.
    if isinstance(part, Operator) and isinstance(unscaled(part), Root):
        yield _dense_like(part)
    elif isinstance(part, Members) and (regrouped := _regrouped(part)) is not None:
        yield regrouped
    elif isinstance(part, Stack) and (regrouped := _regrouped(part.members)) is not None:
        yield batch_of(regrouped)


def _dense_like(op: Operator) -> Operator:
    return jax.eval_shape(lambda: psd(Dense(jnp.zeros(op.shape, op.dtype))))


def _regrouped(members: Members) -> Members | None:
    """Dense roots of one size shared a group, which roots of different structures do not."""
    groups = members.groups
    if not any(isinstance(g, Root) for g in groups) or any(
        len(g._mapped_shape) > 1 for g in groups
    ):
        return None
    dense = [_dense_like(group) if isinstance(group, Root) else group for group in groups]
    merged = eqx.filter_eval_shape(lambda groups: Members.assemble(groups, members.places()), dense)
    return merged if len(merged.groups) < len(groups) else None
