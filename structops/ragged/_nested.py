"""Batches with two levels of raggedness, such as documents of sentences of tokens."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from structops._core.arrays import is_traced
from structops.ragged import _layout, _packing
from structops.ragged._checks import check, known, to_jax
from structops.ragged._ragged import Ragged, expect_ragged

Levels = int | tuple[int | None, int | None] | None


class Nested(eqx.Module):
    """A batch of samples, each a list of arrays that differ in length. Nothing is padded.

    Call the samples documents, their arrays sentences, and the elements of those tokens. Work on
    tokens through `inner`, and gather what that gives for each sentence with `group`.

    The constructor gives each document the next `lengths[i]` segments of `inner`. They may be
    traced, and `max_length` bounds them. Segments left over are spare, and must be empty.

    >>> import structops as so
    >>> docs = so.ragged.Nested.from_list([[[1, 2], [3]], [], [[4, 5, 6]]])
    >>> totals = docs.group(so.ragged.sum(docs.inner))
    >>> [doc.tolist() for doc in totals]
    [[3, 3], [], [15]]
    >>> so.ragged.Nested(docs.inner, [1, 2])
    Nested(int32[], lengths=[[2], [1, 3]], capacity=(3, 6), num_segments=2, max_length=(2, 3))
    """

    inner: Ragged
    """A segment for each sentence of each document in turn."""
    outer: Ragged
    """A segment for each document, which holds the length of each of its sentences."""

    def __init__(self, inner: Ragged, lengths: Any, *, max_length: int | None = None) -> None:
        inner = expect_ragged(inner, "inner")
        outer = Ragged.from_lengths(inner.lengths, lengths, max_length=max_length)
        self.inner, self.outer = _agreeing(inner, outer)

    @classmethod
    def _from_parts(cls, inner: Ragged, outer: Ragged) -> "Nested":
        self = object.__new__(cls)
        vars(self).update(inner=inner, outer=outer)
        return self

    @classmethod
    def from_list(
        cls,
        lists: Iterable[Iterable[Any]],
        *,
        capacity: Levels = None,
        num_segments: int | None = None,
        max_length: Levels = None,
        ragged_axes: int | None = None,
    ) -> "Nested":
        """One document for each list of arrays. A bound of `None` is tight.

        Args:
            lists: The documents. Any of them, and any of their sentences, may be empty.
            capacity: The room for `(sentences, tokens)` in all. One number bounds both.
            num_segments: The room for documents.
            max_length: The most `(sentences in a document, tokens in a sentence)`, or one number.
            ragged_axes: How many leading axes of a sentence vary, as for `Ragged.from_list`.

        >>> from structops.ragged import Nested
        >>> docs = Nested.from_list([[[1, 2], [3]], [[4]]], capacity=(4, 6), num_segments=3)
        >>> docs.inner.lengths.tolist(), docs.outer.lengths.tolist()
        ([2, 1, 1, 0], [2, 1, 0])
        """
        samples = []
        for i, sample in enumerate(as_list(lists, "`lists`")):
            samples.append(as_list(sample, f"Sample {i} of `lists`"))
        counts = list(map(len, samples))
        (sentences, tokens), longest = (
            levels(capacity, "capacity"),
            levels(max_length, "max_length"),
        )
        plan = _packing.Packing(
            np.array(counts, int)[:, None],
            (),
            _packing.bound(sentences, sum(counts), "capacity", "{} inner segments"),
            _packing.bound(num_segments, len(counts), "num_segments", "{} samples"),
            _packing.bound(longest[0], max(counts, default=0), "max_length", "{} inner segments"),
        )
        with naming_samples(counts):
            inner = Ragged.from_list(
                itertools.chain.from_iterable(samples),
                capacity=tokens,
                num_segments=plan.capacity,
                max_length=longest[1],
                ragged_axes=ragged_axes,
            )
        outer = Ragged._from_parts(values=known(inner.lengths), **_packing.write_layout(plan))
        return cls._from_parts(inner, jax.tree.map(to_jax, outer))

    @property
    def capacity(self) -> tuple[int, int]:
        """The room for sentences, and for tokens."""
        return self.outer.capacity, self.inner.capacity

    @property
    def num_segments(self) -> int:
        """The number of documents, spare ones included."""
        return self.outer.num_segments

    @property
    def max_length(self) -> tuple[int | None, int | None]:
        """Bounds on the sentences in a document, and on the tokens in a sentence."""
        return self.outer.max_length, self.inner.max_length

    @property
    def dtype(self) -> np.dtype:
        """The type of the tokens."""
        return self.inner.dtype

    def group(self, per_sentence: Any) -> Any:
        """A `Ragged` with a segment for each document, from a row for each segment of `inner`.

        A `Ragged` with a segment for each of those gives a `Nested`.

        >>> from structops.ragged import Nested
        >>> docs = Nested.from_list([[[1, 2], [3]], [[4, 5]]])
        >>> docs.group(docs.inner[:, 0])[0].tolist()
        [1, 3]
        >>> docs.group(docs.inner[:, 1:])[1][0].tolist()
        [5]
        """
        outer, whole = expect_ragged(self.outer, "docs"), isinstance(per_sentence, Ragged)
        rows = expect_ragged(per_sentence, "per_sentence").lengths if whole else per_sentence
        rows = to_jax(rows, "per_sentence")
        if rows.shape[:1] != (outer.capacity,):
            got = f"a Ragged of {len(rows)} segments" if whole else f"shape {rows.shape}"
            raise ValueError(
                f"`per_sentence` must have an entry for each of the {outer.capacity} segments of "
                f"`inner`, spare ones included, got {got}."
            )
        return self._from_parts(*_agreeing(per_sentence, outer)) if whole else outer._with(rows)

    def flatten(self) -> Ragged:
        """A `Ragged` with a segment for each document, which holds all its tokens.

        >>> from structops.ragged import Nested
        >>> Nested.from_list([[[1, 2], [3]], [[4]]]).flatten()[0].tolist()
        [1, 2, 3]
        """
        inner, outer = expect_ragged(self.inner, "docs"), self.outer
        most, longest = self.max_length
        flat = outer._replace(
            values=to_jax(inner.values),
            segment_ids=_layout.lookup(outer.segment_ids, inner.segment_ids, outer.num_segments),
            lengths=jnp.diff(_layout.lookup(inner.offsets, outer.offsets)),
            max_length=None if None in (most, longest) else min(most * longest, inner.capacity),  # type: ignore[operator]
        )
        return flat._unless(inner._failed | outer._failed)

    def map(self, fn: Callable[..., PyTree], *others: "Nested") -> PyTree:
        """Apply `fn` to each token, and to the same token of each of `others`, as `Ragged.map`.

        >>> from structops.ragged import Nested
        >>> Nested.from_list([[[1, 2], [3]]]).map(lambda x: 10 * x)[0][1].tolist()
        [30]
        """
        outer = self.outer
        for other in others:
            if not isinstance(other, Nested):
                raise TypeError(f"`others` must each be a Nested, got {type(other).__name__}.")
            outer = outer._matched(other.outer, "The arguments of `map`")
        results = self.inner.map(fn, *(other.inner for other in others))
        join = lambda r: self._from_parts(r._unless(outer._failed if others else False), outer)
        return jax.tree.map(join, results, is_leaf=lambda x: isinstance(x, Ragged))

    def to_padded(self, fill_value: ArrayLike = 0) -> Shaped[Array, "segments sentences ..."]:
        """One array of shape `(num_segments, *max_length, ...)`.

        >>> from structops.ragged import Nested
        >>> Nested.from_list([[[1, 2], [3]], [[4]]]).to_padded(-1).tolist()
        [[[1, 2], [3, -1]], [[4, -1], [-1, -1]]]
        """
        return self.group(self.inner.to_padded(fill_value)).to_padded(fill_value)

    def to_list(self) -> list[list[Array]]:
        """The real documents, each a list of its sentences. Outside `jit` only.

        >>> from structops.ragged import Nested
        >>> docs = Nested.from_list([[[1, 2], [3]], []], num_segments=5)
        >>> [[sentence.tolist() for sentence in doc] for doc in docs.to_list()]
        [[[1, 2], [3]], []]
        """
        return self._cut(self.inner.to_list())

    def _cut(self, per_sentence: Any) -> list[Any]:
        ends = np.asarray(self.outer.lengths)[: len(self)].cumsum().tolist()
        return [per_sentence[start:stop] for start, stop in itertools.pairwise([0, *ends])]

    def __len__(self) -> int:
        return len(self.outer)

    def __iter__(self) -> Iterator[Ragged]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """One document as a `Ragged`, or several as a `Nested`, with tight bounds. Outside `jit`.

        >>> from structops.ragged import Nested
        >>> docs = Nested.from_list([[[1, 2], [3]], [], [[4]]])
        >>> docs[0][1].tolist(), len(docs[1:])
        ([3], 2)
        """
        if isinstance(index, tuple | Ragged | Nested):
            raise TypeError(
                f"A Nested takes one index, of its samples, got a {type(index).__name__}. Write "
                "`docs[i][j]`, or index `docs.inner` and pass the result to `docs.group`."
            )
        places = self.outer._replace(values=np.arange(self.outer.capacity))[index]
        if not isinstance(places, Ragged):
            return self.inner[places]
        inner = self.inner[places.values]
        outer = places._replace(values=np.array(inner.lengths))
        on_host = isinstance(inner.values, np.ndarray)
        return self._from_parts(inner, outer if on_host else jax.tree.map(to_jax, outer))

    def __repr__(self) -> str:
        parts = (self.inner, self.outer)
        if not all(isinstance(part, Ragged) and part._is_whole for part in parts):
            return eqx.tree_pformat(self)
        sizes = "<traced>"
        if not is_traced(self.inner.lengths, self.outer.lengths, self.outer.segment_mask):
            each = list(map(_layout.short, self._cut(np.asarray(self.inner.lengths))))
            sizes = _layout.short(np.array(each))
        return (
            f"Nested({self.dtype}{list(self.inner.values.shape[1:])}, lengths={sizes}, capacity="
            f"{self.capacity}, num_segments={self.num_segments}, max_length={self.max_length})"
        )


def _agreeing(inner: Ragged, outer: Ragged) -> tuple[Ragged, Ragged]:
    """Both levels, with the segments of `inner` as the slots of `outer`."""
    real, lengths = known(outer.segment_ids) < outer.num_segments, known(inner.lengths)
    failed = inner._failed | outer._failed
    expected = "An inner segment that belongs to no sample must have the length 0"
    failed = check(real | (lengths == 0) | failed, expected, lengths, after=failed)
    inner = inner._replace(segment_mask=to_jax(real))._unless(failed)
    return inner, outer._replace(values=to_jax(lengths * real.astype(lengths.dtype)))._unless(
        failed
    )


def levels(bound: Any, name: str) -> tuple[Any, Any]:
    """A bound for the outer level and one for the inner, from a pair or from one for both."""
    if not isinstance(bound, tuple | list):
        return bound, bound
    if len(bound) != 2:
        raise ValueError(f"`{name}` must be a number or a pair (outer, inner), got {bound}.")
    return bound[0], bound[1]


def as_list(value: Any, name: str) -> list[Any]:
    """The items of a batch or of one of its samples."""
    # Iterating over a JAX array compiles once for each size.
    value = known(value) if isinstance(value, jax.Array) else value
    unordered = isinstance(value, str | bytes | Mapping | set | frozenset)
    if unordered or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a list of arrays, got {type(value).__name__}.")
    return list(np.asarray(value) if hasattr(value, "columns") else value)


@contextlib.contextmanager
def naming_samples(counts: Sequence[int]) -> Iterator[None]:
    """Reword an error that calls the inner segments samples, and numbers them across the batch."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        places = [(i, j) for i, count in enumerate(counts) for j in range(count)]
        names = {f"sample {k}": f"item {j} of sample {i}" for k, (i, j) in enumerate(places)}
        error.args = (re.sub(r"sample \d+", lambda m: names.get(m[0], m[0]), str(error)),)
        if hasattr(error, "_sample"):
            error._sample = places[error._sample][0]
        raise
