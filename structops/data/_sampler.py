"""The batches of an epoch whose indices a user's sampler draws."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from structops.data._errors import no_stopping
from structops.data._schedule import Batched, Indices, Members, Packed, epoch_rng


class Sampled:
    """Batches of the indices that `sampler(rng)` returns, in that order.

    `divide(indices)` gives the schedule that cuts them up, as if they were a dataset of their own.
    Epochs may differ in length, so `steps` is that of the latest one.
    """

    def __init__(
        self,
        sampler: Callable[[np.random.Generator], Any],
        size: int,
        seed: int,
        divide: Callable[[Indices], Batched | Packed],
    ) -> None:
        self._sampler, self._size, self._seed, self._divide = sampler, size, seed, divide
        self._steps: int | None = None
        self._had_samples = False
        # Epoch 0, if `steps` had to draw it. It is kept, as the sampler may have a state.
        self._early: dict[int, tuple[Indices, Batched | Packed]] = {}

    @property
    def steps(self) -> int:
        if self._steps is None:
            self._early[0] = self._draw(0)
            self._steps = self._early[0][1].steps
        return self._steps

    def batches(self, epoch: int) -> Iterator[Members]:
        order, schedule = self._early.pop(epoch) if epoch in self._early else self._draw(epoch)
        self._steps, repeats = schedule.steps, _repeats(order)
        return (
            Members(order[places].tolist(), repeats[places].tolist())
            for places, _, _ in schedule.batches(epoch)
        )

    def _draw(self, epoch: int) -> tuple[Indices, Batched | Packed]:
        with no_stopping("the sampler"):
            drawn = self._sampler(epoch_rng(self._seed, epoch))
        listed = (
            list(drawn) if isinstance(drawn, Iterable) and not hasattr(drawn, "shape") else drawn
        )
        order = np.asarray(listed)
        if order.ndim != 1 or (order.size and order.dtype.kind not in "iu"):
            raise TypeError(
                "sampler must return a flat sequence of integers, got a "
                f"{type(drawn).__name__} of {order.dtype}{list(order.shape)} in epoch {epoch}"
            )
        if self._had_samples and not order.size and isinstance(drawn, Iterator):
            raise RuntimeError(
                f"sampler returned a {type(drawn).__name__} that is used up, in epoch {epoch}. "
                "Make a new one in each call, or return a list."
            )
        self._had_samples |= bool(order.size)
        outside = order[(order < 0) | (order >= self._size)]
        if outside.size:
            raise ValueError(
                f"sampler must return indices of the dataset's {self._size} samples, got "
                f"{outside[0]} in epoch {epoch}"
            )
        order = order.astype(np.int64)
        return order, self._divide(order)


def _repeats(order: Indices) -> Indices:
    """How often each index has occurred before."""
    by_index = np.argsort(order, kind="stable")
    ranked, repeats = order[by_index], np.empty_like(order)
    repeats[by_index] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return repeats
