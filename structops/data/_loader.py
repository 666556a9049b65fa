"""The Loader: epochs of batches, as JAX arrays."""

import collections
import itertools
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np
from jaxtyping import PyTree

from structops.data._checks import accepts, as_integer
from structops.data._collating.collate import collate as default_collate
from structops.data._job import Batch, Job, Task, listed
from structops.data._lengths import Budget
from structops.data._sampler import Sampled
from structops.data._schedule import Batched, Indices, Members, Packed, Shard
from structops.data._stream import Streamed, is_stream
from structops.data._transport.workers import InProcess, Workers


class Loader:
    """Batches of a dataset as JAX arrays, made ahead of time by worker processes.

    What an epoch holds depends on the seed and the epoch's number, never on `workers`. Large leaves
    are collated straight into shared memory, which JAX adopts on the CPU without a copy. A batch
    never changes while anything refers to it.

    Workers start with the first epoch, and end with `close`, the `with` block, the Loader itself
    or the process. Each epoch sees the dataset as it is when that epoch begins.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. Any other iterable, or PyTorch's
            `IterableDataset`, is a stream: the loop's process reads it, and workers transform and
            collate.
        batch_size: The number of samples in a batch; when packing, the most.
        collate: Joins a list of samples. If it takes `out`, it gets the allocator of shared
            memory; the results of any other are copied.
        transform: `transform(sample, rng)` gives the sample to use. It gets a copy, which it may
            edit. The NumPy generator `rng` is made from the seed, the epoch and the sample's index.
        shuffle: Whether each epoch has a new random order.
        seed: The seed for shuffling and for `transform`; the same in all processes of a run.
        workers: The number of worker processes. With 0, each batch is made when it is asked for.
        drop_last: Whether to drop the samples that don't fill a batch for every process.
        prefetch: How many batches each worker makes ahead.
        capacity: Pack samples into batches whose `lengths` add up to this at most. `collate` gets
            the bounds `capacity`, `num_segments` and `max_length`, so all batches have one shape.
        lengths: For packing, each sample's length, or a function from a sample to its length. It
            and `capacity` may be dicts by field. For a nested field, both may give pairs
            `(inner segments, elements)`.
        shard: `(index, count)`: load only this process's share of each epoch. All shares have the
            same number of batches, and together hold each sample once.
        sampler: `sampler(rng)` gives an epoch's indices, in order. It may repeat some, and
            `transform` draws afresh for each repeat.
        timeout: The most seconds to wait for a worker's batch, once the worker has started. Then a
            `TimeoutError` names the sample that it was loading.
        on_error: With `"skip"`, a sample whose loading or `transform` raises is left out of its
            batch, with a warning.

    >>> import numpy as np
    >>> from structops.data import Loader
    >>> with Loader(np.arange(5), batch_size=2) as loader:
    ...     [batch.tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        collate: Callable[..., Any] = default_collate,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        workers: int = 0,
        drop_last: bool = False,
        prefetch: int = 2,
        capacity: int | tuple[int, int] | Mapping[Any, Any] | None = None,
        lengths: Any = None,
        shard: tuple[int, int] = (0, 1),
        sampler: Callable[[np.random.Generator], Any] | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        stream = is_stream(dataset)
        if not callable(collate):
            raise TypeError(f"collate must be a function of a list of samples, got {collate!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of (sample, rng), got {transform!r}")
        batch_size, seed = as_integer(batch_size, "batch_size", 1), as_integer(seed, "seed", 0)
        self._workers = as_integer(workers, "workers", 0)
        self._ahead = max(1, as_integer(prefetch, "prefetch", 1) * self._workers)
        self._timeout = _timeout(timeout, self._workers)
        self._share = share = _shard(shard)
        _check_order(stream, shuffle, sampler)
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}")
        skip, packed = on_error == "skip", capacity is not None or lengths is not None
        if packed and drop_last:
            raise ValueError("drop_last must be False with capacity: packed batches have one shape")
        budget = Budget(lengths, capacity, stream) if packed else None
        self._measure = lambda: None if stream else len(dataset)

        def plan(size: int | None) -> tuple[Batched | Packed | Sampled | Streamed, Job]:
            def job(source: Any, longest: Any) -> Job:
                bound = budget.bind(collate, batch_size, longest) if budget else collate
                return Job(source, transform, bound, accepts(bound, "out"), seed, skip)

            if size is None:
                streamed = Streamed(dataset, batch_size, share, drop_last, budget, skip)
                return streamed, job(None, budget and budget.capacity)
            table = budget.measure(dataset, size, skip) if budget else np.zeros(0, int)

            def divide(order: Indices | None) -> Batched | Packed:
                if budget:
                    chosen = table if order is None else table[order]
                    return Packed(chosen, budget.capacity, batch_size, shuffle, seed, share)
                count = size if order is None else len(order)
                return Batched(count, batch_size, shuffle, seed, share, drop_last)

            schedule = divide(None) if sampler is None else Sampled(sampler, size, seed, divide)
            return schedule, job(dataset, table.max(axis=0, initial=0))

        self._plan, self._size = plan, self._measure()
        self._schedule, self._job = plan(self._size)
        self._epochs = itertools.count()
        self._maker: InProcess | Workers | None = None
        self._stop: Callable[[], object] = lambda: None
        self._closed = False

    def __len__(self) -> int:
        """The number of batches that this process gets in an epoch.

        If a sampler's epochs differ in length, it is that of the latest one.
        """
        self._follow_length()
        return self._schedule.steps

    def _follow_length(self) -> None:
        if (size := self._measure()) != self._size:
            (self._schedule, self._job), self._size = self._plan(size), size

    def __iter__(self) -> Iterator[PyTree]:
        """The next epoch: 0 the first time, then 1, and so on."""
        return self.epoch(next(self._epochs))

    def epoch(self, index: int, *, start: int = 0) -> Iterator[PyTree]:
        """The batches of epoch `index`, from batch `start` on, without loading those before.

        It leaves the count that `iter(loader)` keeps alone.

        >>> from structops.data import Loader
        >>> loader = Loader(range(9), 9, shuffle=True)
        >>> next(loader.epoch(3)).tolist() == next(loader.epoch(3)).tolist()
        True
        >>> [batch.tolist() for batch in Loader(range(5), 2).epoch(0, start=1)]
        [[2, 3], [4]]
        """
        self._check_open()
        index, start = as_integer(index, "the epoch's index", 0), as_integer(start, "start", 0)
        self._follow_length()
        batches = self._schedule.batches(index)
        if not isinstance(self._schedule, Streamed):
            _check_start(start, len(self))
        return self._batches(index, _from(start, batches))

    def _batches(self, epoch: int, batches: Iterator[Members]) -> Iterator[Any]:
        x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        maker = None
        waiting: collections.deque[tuple[Members, Callable[[], Batch]]] = collections.deque()
        # A fault that is met while reading ahead waits for its turn, as it would without workers.
        faults: list[Exception] = []

        def request() -> None:
            nonlocal maker
            room = 0 if faults else self._ahead - len(waiting)
            try:
                for members in itertools.islice(batches, room):
                    maker = maker or self._start(epoch)
                    waiting.append((members, maker.submit(Task(epoch, members, x64))))
            except Exception as error:
                self._check_open()
                if maker is not None and not maker.usable:
                    raise
                faults.append(error)

        def take() -> list[Any]:
            """The next batch, or none if all its samples were skipped."""
            self._check_open()
            members, wait = waiting.popleft()
            # Workers chose the types earlier, under the 64-bit setting that the epoch began with.
            # That setting must hold here too.
            with jax.enable_x64(x64):
                try:
                    batch = wait()
                except Exception:
                    self._check_open()
                    raise
                if self._workers:
                    request()
                for message in batch.skipped:
                    warnings.warn(message, stacklevel=3)
                if len(batch.skipped) < len(members.indices):
                    return [batch.to_jax()]
            if self._share.processes > 1:
                raise RuntimeError(
                    f"every sample of a batch was skipped (indices {listed(members.indices)}, "
                    f"epoch {epoch}), which would leave this shard a step behind the others. "
                    "Leave those samples out with a sampler, or raise batch_size."
                )
            return []

        while True:
            if not waiting:
                request()
            if not waiting:
                break
            # No variable here holds a batch, so that the loop alone decides how long it is leased.
            if taken := take():
                yield taken.pop()
        if faults:
            raise faults.pop()

    def _start(self, epoch: int) -> InProcess | Workers:
        """Who makes this epoch's batches, from the dataset as it is now."""
        self._check_open()
        job, count, salt = self._job, self._workers, (self._job.seed, self._share.process, epoch)
        if self._maker is not None and self._maker.usable:
            self._maker.update(job, salt)
        else:
            self._stop()
            self._maker = Workers(job, salt, count, self._timeout) if count else InProcess(job)
            self._stop = weakref.finalize(self, self._maker.stop)
            if self._closed:  # by another thread, while the workers started
                self._stop()
        return self._maker

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this Loader is closed; make a new one")

    def close(self) -> None:
        """End the workers and free their memory. Batches that were drawn stay valid.

        A loop that is running, in any thread, gets a `RuntimeError`.

        >>> from structops.data import Loader
        >>> loader = Loader([1.0, 2.0], 2)
        >>> (batch,) = loader
        >>> loader.close()
        >>> batch.tolist()
        [1.0, 2.0]
        """
        self._closed = True
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers. One is made if the job is a method of the Loader's owner."""
        return vars(self) | {"_maker": None, "_stop": type(None)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_start(start: int, steps: int) -> None:
    if start > steps:
        raise ValueError(f"start must be at most the epoch's {steps} batches, got {start}")


def _from(start: int, batches: Iterator[Members]) -> Iterator[Members]:
    _check_start(start, sum(1 for _ in itertools.islice(batches, start)))
    yield from batches


def _check_order(stream: bool, shuffle: bool, sampler: Any) -> None:
    if sampler is not None and not callable(sampler):
        raise TypeError(
            "sampler must be a function from a NumPy generator to an epoch's indices, such as "
            f"`lambda rng: indices`, got a {type(sampler).__name__}"
        )
    if stream and (shuffle or sampler is not None):
        raise ValueError(
            f"{'shuffle' if shuffle else 'sampler'} needs a dataset with __len__ and __getitem__, "
            "got a stream, which is read in its own order"
        )
    if shuffle and sampler is not None:
        raise ValueError("shuffle must be False with a sampler, which decides the order itself")


def _timeout(timeout: Any, workers: int) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}")
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"timeout must be positive, or None for no limit, got {timeout}")
    if not workers:
        raise ValueError(
            "timeout needs workers of 1 or more, got 0: the loop's own process can't be interrupted"
        )
    return float(timeout)


def _shard(shard: Any) -> Shard:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (index, count), got {shard!r}")
    index = as_integer(shard[0], "shard's index", 0)
    count = as_integer(shard[1], "shard's count", 1)
    if index >= count:
        raise ValueError(f"shard must be (index, count) with index < count, got {shard!r}")
    return Shard(index, count)
