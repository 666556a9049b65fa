"""Making one batch from its indices: the same code in a worker and in the loop's own process."""

import dataclasses
import enum
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from structops.data._collating.arrays import as_numpy, is_numeric, narrow
from structops.data._collating.paths import describe, dotted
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

    def run(self, task: Task, out: Allocator, progress: MutableSequence[int]) -> Batch:
        """The batch, its arrays in NumPy and of the types that JAX will give them."""
        progress[0] = Stage.LOADING
        samples, indices, skipped = self._read(task, progress)
        progress[0] = Stage.COLLATING
        if not samples:
            return Batch([], lambda _: None, skipped)
        try:
            tree = self.collate(samples, **({"out": out} if self.pass_out else {}))
            return Batch(*_take_apart(tree, out), skipped)
        except Exception as error:
            _raise(error, "collate", _collating(error, indices))

    def _read(
        self, task: Task, progress: MutableSequence[int]
    ) -> tuple[list[Any], list[int], list[str]]:
        """The samples that load, their indices, and a warning for each of the others."""
        indices, repeats, given = task.members
        dataset, transform, epoch = self.dataset, self.transform, task.epoch
        samples, loaded, skipped = [], [], []
        for place, index in enumerate(indices):
            progress[1] = index
            try:
                sample = dataset[index] if given is None else given[place]
                if transform is not None:
                    rng = sample_rng(self.seed, epoch, index, repeats[place] if repeats else 0)
                    sample = transform(sample, rng)
            except Exception as error:
                if not self.skip:
                    context = f"While loading the sample at index {index} (epoch {epoch})."
                    _raise(error, "the dataset or transform", context)
                skipped.append(left_out(index, epoch, error))
            else:
                samples.append(sample)
                loaded.append(index)
        return samples, loaded, skipped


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


def _take_apart(tree: Any, out: Allocator) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    leaves, structure = jax.tree.flatten(tree)
    arrays, positions = [], []
    for position, leaf in enumerate(leaves):
        array = as_numpy(leaf)
        if array is None or not is_numeric(array.dtype):
            continue
        try:
            arrays.append(narrow(array, out))
        except OverflowError as error:
            path = dotted(jax.tree.leaves_with_path(tree)[position][0])
            raise OverflowError(
                f"{describe(path)} {error}. JAX's 64-bit types are off: turn them on with "
                "jax.config.update('jax_enable_x64', True), or store the field in another way."
            ) from None
        positions.append(position)
        leaves[position] = None

    def rebuild(arrays: list[Any]) -> Any:
        filled = list(leaves)
        for position, array in zip(positions, arrays, strict=True):
            filled[position] = array
        return jax.tree.unflatten(structure, filled)

    return arrays, rebuild
