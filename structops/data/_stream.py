"""The batches of a stream: a dataset that can only be read from its start, in the loop's process.

As with indexed datasets, every process of a run reads all of it and takes every `count`-th batch.
"""

import collections
import inspect
import itertools
import sys
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from structops.data._copies import Snapshot
from structops.data._errors import explain, left_out, no_stopping
from structops.data._lengths import Budget
from structops.data._schedule import Batched, Members, Shard, split

# The most batches for each process that are held back, to be split if the stream ends unevenly.
_MOST_ROUNDS = 16


class _Item(NamedTuple):
    position: int
    sample: Any


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` is read by iterating, and not by index."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(dataset, torch_data.IterableDataset):
        return True
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(dataset, pandas.DataFrame):
        raise TypeError(
            "dataset must give a sample for each index, got a DataFrame, which gives a column. "
            'Pass its to_dict("records") or to_numpy().'
        )
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return False
    if isinstance(dataset, Iterable):
        return True
    raise TypeError(
        f"dataset must have __len__ and __getitem__, or be iterable, got {type(dataset).__name__}"
    )


class Streamed:
    """Batches of a stream's samples in their own order, packed if there is a `budget`."""

    def __init__(
        self,
        stream: Iterable[Any],
        batch_size: int,
        shard: Shard,
        drop_last: bool,
        budget: Budget | None,
        skip: bool,
    ) -> None:
        self._stream, self._batch_size, self._shard = stream, batch_size, shard
        self._drop_last, self._budget, self._skip = drop_last, budget, skip
        self._last_iterator: Iterator[Any] | None = None
        self._had_samples = False

    @property
    def steps(self) -> int:
        if self._budget is not None or not isinstance(self._stream, Sized):
            raise TypeError("this Loader has no length, as its stream has none or is packed")
        return self._batched(len(self._stream)).steps

    def _batched(self, size: int) -> Batched:
        return Batched(size, self._batch_size, False, 0, self._shard, self._drop_last)

    def batches(self, epoch: int) -> Iterator[Members]:
        items = self._read(epoch)
        groups = self._fill(items) if self._budget is None else self._pack(items, epoch)
        for group in self._share(groups):
            positions, samples = zip(*group, strict=True)
            yield Members(list(positions), samples=list(samples))

    def _read(self, epoch: int) -> Iterator[_Item]:
        iterator = iter(self._stream)
        reused, self._last_iterator = iterator is self._last_iterator, iterator
        used_up = RuntimeError(
            f"the dataset is a {type(self._stream).__name__} that can be read only once, and it "
            "has been read from before. Pass an object whose __iter__ starts afresh."
        )
        # A class may rewind itself in `__iter__`. A generator or a built-in iterator never does.
        if reused and not inspect.isfunction(getattr(type(iterator), "__iter__", None)):
            raise used_up
        if inspect.isgenerator(self._stream) and self._stream.gi_frame is None:
            raise used_up
        for position in itertools.count():
            try:
                # The stream may refill the same buffer for its next sample.
                sample = Snapshot(next(iterator)).restore()
            except StopIteration:
                if self._had_samples and not position:
                    raise used_up from None
                return
            except Exception as error:
                explain(error, f"While reading the stream at index {position} (epoch {epoch}).")
                raise
            self._had_samples = True
            yield _Item(position, sample)

    def _fill(self, items: Iterator[_Item]) -> Iterator[list[_Item]]:
        while group := list(itertools.islice(items, self._batch_size)):
            if len(group) == self._batch_size or not self._drop_last:
                yield group

    def _pack(self, items: Iterator[_Item], epoch: int) -> Iterator[list[_Item]]:
        assert self._budget is not None
        group: list[_Item] = []
        room = self._budget.capacity
        for item in items:
            try:
                with no_stopping("lengths"):
                    lengths = self._budget.lengths_of(item.sample)
            except Exception as error:
                if not self._skip:
                    explain(error, f"While measuring the sample at index {item.position}.")
                    raise
                warnings.warn(left_out(item.position, epoch, error), stacklevel=1)
                continue
            if len(group) == self._batch_size or np.any(lengths > room):
                yield group
                group, room = [], self._budget.capacity
            group.append(item)
            room = room - lengths
        if group:
            yield group

    def _share(self, groups: Iterator[list[_Item]]) -> Iterator[list[_Item]]:
        """This process's batches. A round of them goes once the rest can be shared without it."""
        process, count = self._shard
        held: collections.deque[list[_Item]] = collections.deque()
        for group in groups:
            held.append(group)
            while len(held) >= count:
                splits = sum(len(later) - 1 for later in itertools.islice(held, count, None))
                if splits < count - 1 and len(held) < _MOST_ROUNDS * count:
                    break
                yield [held.popleft() for _ in range(count)][process]
        rest = list(itertools.chain.from_iterable(held))
        if self._budget is None:
            last = self._batched(len(rest)).batches(0)
        else:
            remedy = "Raise capacity or batch_size, so that more samples share a batch."
            total = self._shard.round_up(len(held), len(rest), remedy)
            cuts = split([0, *itertools.accumulate(map(len, held))], total)
            last = self._shard.take(np.arange(len(rest)), cuts)
        for members in last:
            yield [rest[i] for i in members.indices]
