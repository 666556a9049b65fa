"""What a ragged batch stores, and what follows from its layout alone."""

from typing import Any, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from structops._core.arrays import is_traced
from structops._core.folds import rough_sum, running_sum
from structops._core.narrowing import check_narrowing
from structops.ragged import _layout
from structops.ragged._checks import cast, check, operation, spoil

_Tree = TypeVar("_Tree")


class Slots(eqx.Module):
    """The fields of a `Ragged`. Their order is a stored format."""

    values: Shaped[Array, "capacity *element"]
    """The elements of every segment in turn, then the spare slots."""
    segment_ids: Int[Array, "capacity"]
    """The segment of each slot, sorted; `num_segments` for a spare slot."""
    lengths: Int[Array, "segments"]
    """The number of elements in each segment."""
    segment_mask: Bool[Array, "segments"]
    """True for real segments, empty or not; false for the spare ones, which come last."""
    shapes: Int[Array, "segments axes"] | None
    """Each sample's size along its ragged axes if it has several, and otherwise `None`."""
    max_length: int | None = eqx.field(static=True)
    """A bound on `lengths`; `None` if they were traced and no bound was given."""

    def _set(self, **parts: Any) -> None:
        for name, part in parts.items():
            object.__setattr__(self, name, part)

    @classmethod
    def _from_parts(cls, **parts: Any) -> Self:
        """A `Ragged` of exactly these fields, which are neither checked nor converted."""
        self = object.__new__(cls)
        self._set(**{name: parts[name] for name in cls.__dataclass_fields__})
        return self

    def _replace(self, **parts: Any) -> Self:
        return self._from_parts(**(vars(self) | parts))

    @property
    def capacity(self) -> int:
        """The number of slots, spare ones included."""
        return self.segment_ids.shape[-1]

    @property
    def num_segments(self) -> int:
        """The number of segments, spare ones included."""
        return self.lengths.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The type of `values`."""
        return self.values.dtype

    @property
    def slot_mask(self) -> Bool[Array, "capacity"]:
        """True for the slots that hold an element; false for the spare ones.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[1], [2]], capacity=3).slot_mask.tolist()
        [True, True, False]
        """
        return jnp.asarray(self.segment_ids) < self.num_segments

    @property
    @operation
    def offsets(self) -> Int[Array, "segments+1"]:
        """Segment `i` is `values[offsets[i] : offsets[i + 1]]`.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[1, 2], [], [3]]).offsets.tolist()
        [0, 2, 2, 3]
        """
        return jnp.cumulative_sum(self.lengths, axis=-1, dtype=jnp.int32, include_initial=True)

    @property
    @operation
    def positions(self) -> Self:
        """Each element's index in its own segment, as a `Ragged`.

        >>> from structops.ragged import Ragged
        >>> Ragged.from_list([[7, 8], [9]]).positions.values.tolist()
        [0, 1, 0]
        """
        return self._replace(values=self._spoil(self._positions))

    @property
    def _starts(self) -> Int[Array, "segments"]:
        return running_sum(self.lengths) - self.lengths

    @property
    def _positions(self) -> Int[Array, "capacity"]:
        """Each slot's index in its own segment; 0 in spare slots."""
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        return jnp.where(self.slot_mask, slots - _layout.lookup(self._starts, self.segment_ids), 0)

    @property
    def _mirrored(self) -> Int[Array, "capacity"]:
        """The slots with each segment reversed; `capacity` for spare ones."""
        last = _layout.lookup(self._starts + self.lengths - 1, self.segment_ids, self.capacity)
        return last - self._positions

    def _filled(self, fill: ArrayLike = 0) -> Shaped[Array, "capacity *element"]:
        """`values`, with `fill` in the spare slots."""
        self._expect_fit()
        values = jnp.asarray(self.values)
        mask = _layout.rows(self.slot_mask, values)
        return jnp.where(mask, values, cast(fill, values.dtype))

    def _with(self, values: Array) -> Self:
        """These values in this layout, with zeros in the spare slots."""
        return self._replace(values=self._spoil(self._replace(values=values)._filled()))

    @property
    def _failed(self) -> Any:
        """Whether this layout is `_layout.stand_in`'s; `False` itself if it is known not to be.

        A layout whose parts disagree raises if it is known, and otherwise counts as failed.
        """
        self._expect_types()
        ids, n = self.segment_ids, self.num_segments
        if is_traced(ids) or not getattr(ids, "is_fully_addressable", True):
            # The stand-in's spare slots count here. So an edited layout is spoiled at no more cost.
            return rough_sum((ids != n).astype(jnp.int32)) != self.lengths.sum(dtype=jnp.int32)
        if ids.ndim > 1 or is_traced(self.lengths):
            return bool(np.any(np.asarray(ids)[..., -1:] > n))
        return _layout.is_stand_in(np.asarray(ids), np.asarray(self.lengths))

    @property
    def _is_whole(self) -> bool:
        """Whether this is one batch of arrays, and no skeleton, stack or edited copy."""
        parts = (self.values, self.segment_ids, self.lengths, self.segment_mask)
        if not all(map(eqx.is_array, parts)) or self.lengths.ndim != 1:
            return False
        return [part.dtype.kind for part in parts[1:]] == ["i", "i", "b"]

    def _expect_fit(self) -> None:
        """Refuse NumPy's values, as `collate` gives them, if JAX's type for them loses them."""
        if isinstance(self.values, np.ndarray) and isinstance(self.lengths, np.ndarray):
            real = self.values[: self.lengths.sum()]
            check_narrowing(real, "`values`", points=real.dtype.kind == "f")

    def _expect_types(self) -> None:
        """Refuse a layout that arithmetic on every leaf has given other types."""
        for name, kinds in (("segment_ids", "iu"), ("lengths", "iu"), ("segment_mask", "b")):
            dtype = getattr(getattr(self, name), "dtype", None)
            if dtype is not None and dtype.kind not in kinds:
                raise _layout.edited(f"`{name}` has the type {dtype}")

    def _spoil(self, result: _Tree, failed: Any = False) -> _Tree:
        """`result`, spoiled if this batch is, or if another check `failed`."""
        return spoil(result, self._failed | failed)

    def _unless(self, failed: Any) -> Self:
        """`self`, or if a check `failed`, a spoiled batch with the same bounds."""
        if failed is False:
            return self
        room = self.max_length != 0
        ids, lengths = _layout.stand_in(failed, self.segment_ids, self.lengths, room)
        shapes = self.shapes
        return self._replace(
            values=spoil(self.values, failed),
            segment_ids=ids,
            lengths=lengths,
            segment_mask=self.segment_mask | failed,
            shapes=None if shapes is None else jnp.where(failed, lengths[:, None], shapes),
        )

    def _matched(self, other: "Slots", what: str = "Both operands") -> Self:
        """`self`, after a check that `other` has the same layout: now, or when the program runs."""
        r = self if self.max_length is not None else self._replace(max_length=other.max_length)
        return r._unless(self._mismatch(other, what))

    def _mismatch(self, other: "Slots", what: str) -> Any:
        """Check that `other` has the same layout, and return whether that failed, for `spoil`."""
        same = _layout.compare(self, other, what)
        if self.segment_ids is other.segment_ids and same is True:
            return False
        expected = f"{what} must have the same layout, but their lengths differ"
        return check(same, expected) | other._failed

    def __len__(self) -> int:
        if is_traced(self.lengths, self.segment_mask):
            raise TypeError(
                "`to_list`, `len`, indexing by segment and iteration of a Ragged work outside "
                "`jit` only, as its lengths are traced here. Use `map`, `to_padded` or the "
                "functions in `structops.ragged`."
            )
        self._expect_types()
        return int(np.count_nonzero(np.asarray(self.segment_mask)))

    def _expect_one_axis(self, what: str) -> None:
        if self.shapes is not None:
            raise ValueError(f"{what} must be ragged in one axis, got {self.shapes.shape[1]}.")
