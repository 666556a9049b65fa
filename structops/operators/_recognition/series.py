"""Kernels on times that are state-space models."""

from typing import Any

import numpy as np

from structops.kernels._markov.model import LARGEST_STATE, is_markov
from structops.kernels._markov.terms import state_size, time_of
from structops.operators._base import Operator
from structops.operators._composites.scaled import unscaled
from structops.operators._composites.sum import split_diagonal
from structops.operators._matrices.kernel import Kernel
from structops.operators._ragged.blocks import RaggedBlocks
from structops.operators._recognition.low_rank import Thin, split_thin
from structops.ragged._segments import longest

# Cholesky is quicker than the Kalman filter up to this many points, and on a series with fewer
# than this many for each entry of the state.
_FEW_POINTS, _POINTS_A_STATE = 256, 24


def kernels_of(op: Operator) -> list[Any]:
    """The terms of `op` but its diagonal, without their scales."""
    if isinstance(op, RaggedBlocks):
        return list(op.kernels)
    return list(map(unscaled, split_diagonal(op)[0]))


def total_state(op: Operator) -> float:
    """The size of the state of `op`; infinity unless it is made of state-space kernels."""
    kernels = kernels_of(op)
    if not all(
        type(k) is Kernel and k._mesh is None and is_markov(k.k, k.x, len(k._mapped_shape))
        for k in kernels
    ):
        return np.inf
    size = sum(state_size(kernel.k) for kernel in kernels)
    return size if 0 < size <= LARGEST_STATE else np.inf


def has_one_time(op: Operator) -> bool:
    """Whether the kernels in `op` are known to have the same times."""
    first, *others = (time_of(k.k, k.x, len(k._mapped_shape)) for k in kernels_of(op))
    return all(first and own and own[0] is first[0] and own[1] == first[1] for own in others)


def is_long_series(op: Operator) -> bool:
    """Whether the filter applies to one matrix or to ragged blocks, and beats Cholesky there."""
    if not op.is_psd or len(op) <= _FEW_POINTS:
        return False
    length = longest(op.rows) if isinstance(op, RaggedBlocks) else len(op)
    return length > _POINTS_A_STATE * total_state(op) and all(k.y is None for k in kernels_of(op))


def split_linear(op: Operator) -> tuple[Operator | None, Thin | None] | None:
    """A kernel as a state-space part and a part of low rank, if its products take linear time."""
    rest, thin = split_thin(op)
    if rest is not None and total_state(op) < np.inf:
        return op, None
    return (rest, thin) if rest is None or total_state(rest) < np.inf else None
