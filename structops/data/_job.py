"""Making one batch from its indices: the same code in a worker and in the loop's own process."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from structops.data._collating.arrays import as_numpy, is_numeric, narrow
from structops.data._collating.collate import collate as default_collate
from structops.data._collating.paths import describe, dotted
from structops.data._collating.resolution import Resolution
from structops.data._copies import Guard, Refills
from structops.data._errors import explain, left_out, stopped_early
from structops.data._schedule import Members, sample_rng
from structops.ragged._packing import Allocator


class Task(NamedTuple):
    """One batch to make. `x64` is JAX's setting in the loop."""

    epoch: int
    members: Members
    x64: bool


class Stage(enum.IntEnum):
    """What a job is doing. It keeps `[stage, index]` up to date, for a timeout to report."""

    STARTING = 0
    WAITING = 1
    LOADING = 2
    COLLATING = 3


class Batch(NamedTuple):
    """A batch's numeric leaves, and a function that puts the batch together around such leaves.

    `skipped` has a warning for each sample that was left out.
    """

    arrays: list[Any]
    rebuild: Callable[[list[Any]], Any]
    skipped: Sequence[str] = ()

    def to_jax(self) -> Any:
        return self.rebuild(jax.device_put(self.arrays))


@dataclasses.dataclass(frozen=True)
class Job:
    """All that it takes to make any batch of any epoch."""

    dataset: Any
    transform: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[..., Any]
    pass_out: bool
    seed: int
    skip: bool


class Runner:
    """Makes a job's batches in one process, and keeps what it learns of the job meanwhile."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._transforming, self._refills = Guard(), Refills()
        self._collating = Guard() if _may_edit(job.collate) else None
        self._fields: dict[int, Resolution] = collections.defaultdict(Resolution)
        stored = type(job.dataset) in (list, tuple, range, np.ndarray, np.memmap, type(None))
        self._may_refill = job.transform is not None or not stored

    def run(self, task: Task, out: Allocator, progress: MutableSequence[int]) -> Batch:
        """The batch, its arrays in NumPy and of the types that JAX will give them."""
        progress[0] = Stage.LOADING
        read = functools.partial(self._read, task, progress)
        samples: list[Any] = []
        if self._may_refill:
            samples, (indices, skipped) = self._refills.read(read, len(task.members.indices))
        else:
            indices, skipped = read(samples.append)
        progress[0] = Stage.COLLATING
        if not samples:
            return Batch([], lambda _: None, skipped)
        join = functools.partial(self._job.collate, **({"out": out} if self._job.pass_out else {}))
        try:
            tree = join(samples) if self._collating is None else self._collating.call(join, samples)
            return Batch(*_take_apart(tree, out, self._fields), skipped)
        except Exception as error:
            _raise(error, "collate", _collating(error, indices))

    def _read(
        self, task: Task, progress: MutableSequence[int], add: Callable[[Any], None]
    ) -> tuple[list[int], list[str]]:
        """Add the samples that load. Return their indices, and a warning for each of the others."""
        indices, repeats, given = task.members
        job, epoch = self._job, task.epoch
        loaded, skipped = [], []
        for place, index in enumerate(indices):
            progress[1] = index
            try:
                sample = job.dataset[index] if given is None else given[place]
                if job.transform is not None:
                    key = job.seed, epoch, index, repeats[place] if repeats else 0
                    transform = lambda x, key=key: job.transform(x, sample_rng(*key))
                    sample = self._transforming.call(transform, sample)
            except Exception as error:
                if not job.skip:
                    context = f"While loading the sample at index {index} (epoch {epoch})."
                    _raise(error, "the dataset or transform", context)
                skipped.append(left_out(index, epoch, error))
            else:
                add(sample)
                loaded.append(index)
        return loaded, skipped


def _may_edit(collate: Callable[..., Any]) -> bool:
    """Whether `collate` runs code of the user's, which may edit the samples."""
    if isinstance(collate, functools.partial):
        return bool(collate.keywords.get("handlers")) or _may_edit(collate.func)
    return not any(collate is known for known in (default_collate, list, tuple, np.stack))


def _raise(error: Exception, who: str, context: str) -> NoReturn:
    if isinstance(error, StopIteration):
        replacement = stopped_early(who, error)
        explain(replacement, context)
        raise replacement from error
    explain(error, context)
    raise error


def listed(indices: Sequence[int]) -> str:
    """The indices, or the first of very many, for a message."""
    return "[" + ", ".join(map(str, indices[:256])) + (", ...]" if len(indices) > 256 else "]")


def _collating(error: Exception, indices: Sequence[int]) -> str:
    position = getattr(error, "_sample", None)
    if isinstance(position, int) and position < len(indices):
        return f"Sample {position} of the batch has index {indices[position]} in the dataset."
    return f"While collating the samples at indices {listed(indices)}."


def _take_apart(
    tree: Any, out: Allocator, fields: dict[int, Resolution]
) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    leaves, structure = jax.tree.flatten(tree)
    arrays, positions = [], []
    for position, leaf in enumerate(leaves):
        array = as_numpy(leaf)
        if array is None or not is_numeric(array.dtype):
            continue
        try:
            arrays.append(narrow(array, out))
            if arrays[-1] is not array:
                # Strings come as many leaves, so a field is known by its place among the arrays.
                fields[len(arrays)].check(array, arrays[-1])
        except (OverflowError, ValueError) as error:
            path = dotted(jax.tree.leaves_with_path(tree)[position][0])
            raise type(error)(
                f"{describe(path)} {error}. JAX's 64-bit types are off: turn them on with "
                "jax.config.update('jax_enable_x64', True), or subtract an offset from the field "
                "or rescale it, in the dataset or in `transform`."
            ) from None
        positions.append(position)
        leaves[position] = None

    def rebuild(arrays: list[Any]) -> Any:
        filled = list(leaves)
        for position, array in zip(positions, arrays, strict=True):
            filled[position] = array
        return jax.tree.unflatten(structure, filled)

    return arrays, rebuild
