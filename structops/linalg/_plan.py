"""What a call asks for, as it reaches each matrix inside the operator."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from structops._core.arrays import size_excess, stored_bytes
from structops.linalg._solvers import Cholesky, Direct, Solver
from structops.operators._base import Operator

# Above this size CG is quicker than Cholesky on a lazy kernel: see benchmarks/crossover.py.
CROSSOVER = 2048


@dataclasses.dataclass(frozen=True)
class Plan:
    """A call's arguments, and what is known of the place of one matrix within the whole."""

    dtype: np.dtype
    throw: bool
    solver: Solver | None = None
    key: PRNGKeyArray | None = None
    max_bytes: float | None = None  # The largest dense matrix to form, if not the default.
    max_rows: float = math.inf  # The largest matrix to form for its eigenvectors.
    columns: int = 0  # How many right-hand sides there are, if known.
    logdet: bool = False  # Whether a log-determinant may be asked for.
    kept: bool = False  # Whether the factor is kept for later solves.
    definite: bool = True  # Whether all that this matrix is part of is presumed PSD.
    chained: bool = False  # Whether it is a factor of a product, whose others magnify its errors.
    batch: tuple[int, ...] = ()  # The shape of the batch of like matrices that this is one of.

    @staticmethod
    def of(dtype: np.dtype, throw: bool, solver: Solver | None = None, **options: Any) -> "Plan":
        """The plan for a whole call."""
        if dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"op must be float32 or float64 to be factorised, but got {dtype}.")
        if isinstance(solver, Direct):
            options["max_bytes"] = solver.max_bytes
        return Plan(dtype, throw, solver, **options)

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def part(self, index: int | jax.Array) -> "Plan":
        """The plan for one of several parts, whose random probes must be independent."""
        return self if self.key is None else self.replace(key=jax.random.fold_in(self.key, index))

    def needs_positive(self, op: Operator) -> bool:
        """Whether a sign that the method does not mind must be checked all the same."""
        if self.solver is None:
            return self.definite and op.is_psd
        return isinstance(self.solver, Cholesky)

    def excess(self, op: Operator, shape: tuple[int, ...] | None = None) -> str | None:
        """Why `op`, or an array of `shape` for it, is too large to form, if it is."""
        stored = math.prod(self.batch) * stored_bytes(op)
        return size_excess(self.batch + (shape or op.shape), self.dtype, self.max_bytes, stored)
