"""What a call asks for, as it reaches each matrix inside the operator; and what a rule offers."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from structops._core.arrays import size_excess, stored_bytes
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.positions import SparseCholesky
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.solvers import (
    Cholesky,
    Direct,
    Solver,
    has_batch,
    per_preconditioner,
)
from structops.linalg._protocol.view import View
from structops.operators._base import Operator, at_least, symmetry
from structops.operators._batching.mapping import vmap
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import Repeat, as_repeat
from structops.operators._batching.stack import Stack, as_stack
from structops.operators._composites.sum import split_diagonal
from structops.operators._sharding.devices import map_members

# Above this size CG is quicker than Cholesky on a lazy kernel: see benchmarks/crossover.py.
CROSSOVER = 2048
# Up to this size a dense factorisation is quicker than a method that needs a fallback.
DENSE_ROWS = 256
# A block or a Kronecker factor of this size is worth forming, to spare iterations on the whole.
LARGEST_PART = 4096

Made = tuple[Operator, Report]


class Spectrum(NamedTuple):
    """`vectors @ diag(values) @ vectors.T`, with the values in any order."""

    values: Float[Array, " n"]
    vectors: Operator
    report: Report


@dataclasses.dataclass(frozen=True)
class Plan(abc.ABC):
    """A call's arguments, and what is known of the place of one matrix within the whole."""

    dtype: np.dtype
    throw: bool  # Whether the later products of an inverse or a root raise.
    solver: Solver | None = None
    key: PRNGKeyArray | None = None
    max_bytes: float | None = None  # The largest dense matrix to form, if not the default.
    max_rows: float = math.inf  # The largest matrix to form for its eigenvectors.
    columns: int = 0  # How many right-hand sides there are, if known.
    logdet: bool = False  # Whether a log-determinant may be asked for.
    kept: bool = False  # Whether the factor is kept for later solves.
    definite: bool = True  # Whether all that this matrix is part of is presumed PSD.
    all_vectors: bool = True  # Whether eigenvectors are asked for beyond a leading subspace.
    chained: bool = False  # Whether it is a factor of a product, whose others magnify its errors.
    batch: tuple[int, ...] = ()  # The shape of the batch of like matrices that this is one of.
    sparse: SparseCholesky | None = None  # It leaves every rule free, so it is not the `solver`.

    @classmethod
    def of(cls, dtype: np.dtype, throw: bool, solver: Solver | None = None, **options: Any) -> Self:
        """The plan for a whole call."""
        if dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"op must be float32 or float64 to be factorised, but got {dtype}.")
        if isinstance(solver, Direct):
            options["max_bytes"] = solver.max_bytes
        if isinstance(solver, SparseCholesky):
            options["sparse"], solver = solver, None
        return cls(dtype, throw, solver, **options)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def part(self, index: int | jax.Array) -> Self:
        """The plan for one of several parts, whose random probes must be independent."""
        return self if self.key is None else self.replace(key=jax.random.fold_in(self.key, index))

    def needs_positive(self, op: Operator) -> bool:
        """Whether a sign that the method does not mind must be checked all the same."""
        if self.solver is None:
            return self.sparse is not None or (self.definite and op.is_psd)
        return isinstance(self.solver, Cholesky)

    def excess(self, op: Operator, shape: tuple[int, ...] | None = None) -> str | None:
        """Why `op`, or an array of `shape` for it, is too large to form, if it is."""
        stored = math.prod(self.batch) * stored_bytes(op)
        return size_excess(self.batch + (shape or op.shape), self.dtype, self.max_bytes, stored)

    def for_parts(self) -> Self:
        """The plan for the eigenvectors of a block or a Kronecker factor."""
        return self.replace(max_rows=max(self.max_rows, LARGEST_PART))

    def forms_root(self, op: Operator) -> bool:
        """Whether the dense root is the better one."""
        # Without a diagonal term `op` may be singular, which only the dense root is good at.
        n, limit = len(op), 2 * CROSSOVER if split_diagonal(op)[1] is None else CROSSOVER
        return not self.excess(op) and (n <= limit or stored_bytes(op) >= 4 * n * n)

    def ask(self, task: str, view: View, rules: Iterable["Rule"], subject: Any = None) -> Any:
        """The answer of the first of these `rules` that has one."""
        for rule in rules:
            entry = getattr(rule, task)
            if entry is not None and rule.applies(view):
                found = entry(view if subject is None else subject, self)
                if found is not None:
                    return found
        return None

    def each_member(self, fn: Callable[[Operator, Self], Any], op: Operator) -> Any:
        """`fn` of every matrix in a batch, with a plan that knows how many are stored."""
        if has_batch(self.solver):
            return per_preconditioner(lambda m, s: fn(m, self.replace(solver=s)), op, self.solver)
        if not op.batch_shape:
            return fn(op, self)
        plan = self if as_repeat(op) is not None else self.replace(batch=(*self.batch, len(op)))
        return vmap(lambda member: plan.each_member(fn, member))(op)

    def factor_batch(self, op: Operator) -> Operator:
        """A batch of factors, laid out as `op` is, so that a repeat is factorised once."""
        if has_batch(self.solver):
            return self.each_member(lambda member, plan: plan.factor(member), op)
        if not op.batch_shape:
            return self.factor(op)
        repeated, mixed = as_repeat(op), as_stack(op)
        if repeated is not None:
            return Repeat(self.factor_batch(repeated.op), repeated.count)
        if mixed is not None:
            return Stack(self.factor_members(mixed.members))
        plan = self.replace(batch=(*self.batch, len(op)))
        one = lambda pair, key: plan.replace(key=key).part(pair[1]).factor_batch(pair[0])
        return map_members(one, (op, jnp.arange(len(op))), plan.key, works=True)

    def factor_segments(self, blocks: Operator) -> Any:
        """The factor of square ragged blocks that solves for each segment, and reports on each."""
        return cast(Any, self.structured_factor(blocks)).segments

    def factor_members(self, members: Members) -> Members:
        groups = [self.part(i).factor_batch(group) for i, group in enumerate(members.groups)]
        return members.with_groups(groups)

    def mapped_spectrum(self, op: Operator, inner: Operator, fn: Callable[..., Array]) -> Spectrum:
        """The spectrum of `op`, whose eigenvalues are `fn` of those of `inner`."""
        found = self.spectrum(at_least(inner, symmetry(op)))
        return found._replace(values=fn(found.values).astype(self.dtype))

    # How a rule gets what it needs of one square part. The planner knows every rule, and answers.

    @abc.abstractmethod
    def factor(self, op: Operator) -> Factor:
        """By its structure, or else by a general method."""

    @abc.abstractmethod
    def structured_factor(self, op: Operator) -> Factor | None: ...

    @abc.abstractmethod
    def general_solver(self, op: Operator) -> Solver:
        """The caller's solver, or else the best one for `op`'s size and symmetry."""

    @abc.abstractmethod
    def fallback(self, op: Operator, *, whole: bool = False, iterate: bool = False) -> Any:
        """The `Fallback` for a method on `op`, or `None` if it can have none.

        It backs the solves alone, unless the method can fail as a `whole`. It is dense if that
        fits, and otherwise is CG or GMRES if it may `iterate`.
        """

    @abc.abstractmethod
    def inverse(self, op: Operator) -> Made: ...

    @abc.abstractmethod
    def root(self, op: Operator) -> Made:
        """The symmetric square root."""

    @abc.abstractmethod
    def cholesky(self, op: Operator) -> Made:
        """The lower-triangular square root."""

    @abc.abstractmethod
    def structured_cholesky(self, op: Operator) -> Made | None: ...

    @abc.abstractmethod
    def spectrum(self, op: Operator) -> Spectrum:
        """All eigenpairs, or a `TooLargeError` if that would form too much."""

    @abc.abstractmethod
    def equal(self, op: Operator) -> tuple[Operator, Array] | None:
        """`op` with each term replaced by its equal, if any has one, and the checks' status."""


class Rule(NamedTuple):
    """A structure's offer. An entry takes a view and a plan, and gives `None` if it is no help.

    The view may have a scale and a diagonal term, which an entry must take into account or decline.
    An entry of `factor` is also asked when the caller chose Cholesky or LU, and should then help
    only by splitting the matrix into independent parts.

    Attributes:
        applies: Whether a view has this structure. The first rule that applies and helps is taken.
        factor: For solves and log-determinants.
        inverse: An inverse of the same structure. Without one, the inverse holds the factor.
        root: The symmetric square root.
        cholesky: The lower-triangular square root.
        spectrum: All eigenvalues and eigenvectors.
        equal: Takes one term instead of a view. Gives the same matrix in other structures, and the
            status of a check that it is the same.
    """

    applies: Callable[[View], bool]
    factor: Callable[[View, Plan], Factor | None] | None = None
    inverse: Callable[[View, Plan], Made | None] | None = None
    root: Callable[[View, Plan], Made | None] | None = None
    cholesky: Callable[[View, Plan], Made | None] | None = None
    spectrum: Callable[[View, Plan], Spectrum | None] | None = None
    equal: Callable[[Any, Plan], tuple[Operator, Array] | None] | None = None


def of_type(kind: Any) -> Callable[[View], bool]:
    """The test of a rule that goes by the type of the core."""
    return lambda view: view.is_a(kind)


REGISTERED: dict[type, Rule] = {}  # The rules for users' own operators.
