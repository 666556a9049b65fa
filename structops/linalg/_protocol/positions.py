"""How the positions of sparse entries reach a solver."""

import collections
from typing import Any

import equinox as eqx
import jax

from structops._core.indices import LONG, unfolded
from structops.linalg._protocol.solvers import Cholesky, as_positive
from structops.operators._indexing.known import (
    Hint,
    as_read,
    is_worth_knowing,
    parts_with_positions,
    with_hints,
)
from structops.operators._matrices.dense import as_operator
from structops.operators._structure import is_operator


class SparseCholesky(Cholesky):
    """Sparse Cholesky, for a positive definite matrix whose positions are arguments of `jit`.

    Where the positions are concrete, a large PSD matrix gets this method without being asked. It is
    `P A Pᵀ = L Lᵀ`, with `P` from nested dissection (George 1973) and `L` by the multifrontal
    method (Duff and Reid 1983). The pattern is analysed once, when a program first needs it.

    Args:
        op: An operator made of the same sparse matrices as the one to be solved, with concrete
            positions. The values, scales and diagonal terms may differ. Matrices of one shape and
            one count of entries must come in the same order. The program checks the positions.
        max_bytes: The largest factor to make, with its workspace; 2 GiB by default.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> q = so.Sparse([2.0, 2.0, -1.0, -1.0], [0, 1, 0, 1], [0, 1, 1, 0], (2, 2))
        >>> solver = so.SparseCholesky(q)
        >>> print(jnp.exp(jax.jit(lambda q: so.logdet(2 * q, solver=solver))(q)).round(3))
        12.0
    """

    hints: tuple[tuple[Any, Hint], ...] = eqx.field(static=True, default=(), repr=False)

    def __init__(self, op: Any, *, max_bytes: float | None = None) -> None:
        self.max_bytes = as_positive(max_bytes, "max_bytes")
        parts = parts_with_positions(as_operator(op, "op"))
        self.hints = tuple((_kind(part), as_read(part)) for part in parts)  # type: ignore[misc]
        if any(hint is None for _, hint in self.hints):
            raise TypeError(
                "op must have concrete positions, but got traced ones. Make so.SparseCholesky(op) "
                "outside jit, and close over it or pass it in."
            )

    def hinted(self, op: Any) -> Any:
        """`op`, with a hint on each part. Traced positions are taken to be those that it holds."""
        turned = [((kind[1], kind[0]), hint[::-1]) for kind, hint in self.hints]
        seen: collections.Counter[Any] = collections.Counter()

        def find(part: Any) -> Hint:
            kind = _kind(part)
            seen[kind] += 1
            if (own := as_read(part)) is not None:
                return own
            like = [hint for k, hint in self.hints if k == kind]
            like = like or [hint for k, hint in turned if k == kind]
            if not like:
                raise ValueError(
                    f"so.SparseCholesky was made from other sparse matrices: op has {part!r}, with "
                    "traced positions, and none of them has its shape and count of entries."
                )
            return like[(seen[kind] - 1) % len(like)]

        return with_hints(op, find)


def _kind(op: Any) -> tuple[Any, ...]:
    """For each axis, its size and how many positions there are along it."""
    counts = (None if array is None else array.shape[-1] for array in op._positions)
    return tuple(zip(op.matrix_shape, counts, strict=True))


def located(args: Any) -> Any:
    """The arguments of a call, with hints on the operators whose positions can be known."""
    is_solver = lambda part: isinstance(part, SparseCholesky)
    parts, tree = jax.tree.flatten(args, is_leaf=lambda x: is_operator(x) or is_solver(x))
    if not parts_with_positions(parts):
        return args
    if (solver := next(filter(is_solver, parts), None)) is not None:
        return jax.tree.unflatten(tree, map(solver.hinted, parts))
    return jax.tree.unflatten(
        tree, [with_hints(x, as_read) if is_worth_knowing(x) else x for x in parts]
    )


def not_folded(args: Any) -> Any:
    """The arguments of a compiled call. Sparse data is often closed over, and so is constant."""
    if not parts_with_positions(args):
        return args
    is_long = lambda x: isinstance(x, jax.Array) and isinstance(x.size, int) and x.size > LONG
    return jax.tree.map(lambda x: unfolded(x) if is_long(x) else x, args)
