"""Low rank wherever it arises: in thin products, in kernels, and in what is made of those."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structops.kernels._choice import one_of
from structops.kernels._features import feature_count, features, split_finite
from structops.operators._base import Operator, symmetry, transpose, with_symmetry
from structops.operators._batching.members import pick
from structops.operators._composites.batch_sum import BatchSum
from structops.operators._composites.hadamard import Hadamard
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product, unbracketed
from structops.operators._composites.scaled import Scaled, unscaled
from structops.operators._composites.sum import Sum
from structops.operators._indexing.indexed import Indexed
from structops.operators._indexing.selection import select
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.kernel import Kernel
from structops.operators._matrices.low_rank import LowRank
from structops.operators._recognition.sparse import is_effect, is_sparse
from structops.operators._structure import Structure


class Outer(NamedTuple):
    """The matrix `u @ diag(scales) @ v.T`. `v` is `None` where it is known to be `u`."""

    u: Float[Array, "m r"]
    scales: Float[Array, "*r"]
    v: Float[Array, "n r"] | None

    @property
    def right(self) -> Float[Array, "n r"]:
        return self.u if self.v is None else self.v

    @property
    def each_scale(self) -> Float[Array, " r"]:
        return jnp.broadcast_to(self.scales, self.u.shape[1])

    @property
    def is_unscaled(self) -> bool:
        """Whether the scales are known to be 1 before the program runs."""
        return isinstance(self.scales, np.ndarray) and bool(np.all(self.scales == 1))


class Thin(NamedTuple):
    """A matrix `op` of at most this `rank`. `outer(dtype)` computes its factors."""

    op: Operator
    rank: int
    outer: Callable[[np.dtype], Outer]

    @property
    def is_stored(self) -> bool:
        """Whether `op` was written as a multiple of a `LowRank`."""
        return isinstance(unscaled(self.op), LowRank)


class Divisible(Structure):
    """A square matrix that is best shared between the two thin factors of a product."""

    @abc.abstractmethod
    def _halves(self, dtype: np.dtype) -> list[Operator]:
        """Two matrices whose product this is, or else itself alone."""

    @property
    @abc.abstractmethod
    def _has_mirrored_halves(self) -> bool:
        """Whether the second half is the transpose of the first."""


def side_by_side(parts: Sequence[Outer]) -> Outer:
    """The sum of `parts`."""
    if len(parts) == 1:
        return parts[0]
    return _joined(parts, jnp.hstack, jnp.hstack)


def _joined(parts: Sequence[Outer], join: Callable[..., Array], join_scales: Any) -> Outer:
    v = None if all(part.v is None for part in parts) else join([part.right for part in parts])
    return Outer(join([p.u for p in parts]), join_scales([p.each_scale for p in parts]), v)


def split_thin(op: Operator) -> tuple[Operator | None, Thin | None]:
    """A square matrix as the sum of a rest and a part of low rank. Either may be `None`."""
    thin = as_thin(op)
    if thin is not None and 2 * thin.rank <= len(op):
        return None, thin
    kernel = unscaled(op)
    if not isinstance(kernel, Kernel) or kernel._block:
        return op, None
    halves = split_finite(kernel.k, one_of(kernel.x), len(op) // 2)
    if any(half is None for half in halves):
        return op, None
    rest, finite = (kernel._like(half, kernel.x, kernel.y) for half in halves)
    if isinstance(op, Scaled):
        rest, finite = Scaled(rest, op.scale), Scaled(finite, op.scale)
    return with_symmetry(rest, symmetry(op)), as_thin(with_symmetry(finite, symmetry(op)))


def as_thin(op: Any) -> Thin | None:
    """`op` by its factors, if its description bounds its rank."""
    if isinstance(op, LowRank):
        return Thin(op, op.u.shape[1], functools.partial(_stored, op))
    if isinstance(op, Kernel):
        rank = feature_count(op.k, one_of(op.x))
        return Thin(op, int(rank), functools.partial(_kernel, op)) if rank < math.inf else None
    if isinstance(op, Product):
        return _product(op)
    if isinstance(op, Scaled):
        scaled = lambda a: a._replace(scales=a.scales * op.scale.astype(a.u.dtype))
        return _made_of(op, [op.op], sum, scaled)
    if isinstance(op, Indexed):
        rows, columns = op._selections
        part = lambda a: Outer(select(a.u, rows), a.scales, select(a.right, columns))
        return _made_of(op, [op.op], sum, part)
    if isinstance(op, Sum):
        return _made_of(op, op.terms, sum, lambda *parts: side_by_side(parts))
    kron = functools.partial(functools.reduce, jnp.kron)
    if isinstance(op, Hadamard):
        by_row = lambda *parts: _joined(parts, jax.vmap(kron), kron)
        return _made_of(op, [op.left, op.right], math.prod, by_row)
    if isinstance(op, Kronecker):
        factors = [_narrowest(factor) for factor in op.factors]
        outer = lambda dtype: _joined([f.outer(dtype) for f in factors], kron, kron)
        return Thin(op, math.prod(factor.rank for factor in factors), outer)
    if isinstance(op, BatchSum):
        return _batch_sum(op)
    return None


def _made_of(op: Operator, parts: Sequence[Operator], rank: Any, combine: Any) -> Thin | None:
    thin: list[Any] = [as_thin(part) for part in parts]
    if any(part is None for part in thin):
        return None
    outer = lambda dtype: combine(*(part.outer(dtype) for part in thin))
    return Thin(op, rank(part.rank for part in thin), outer)


def _stored(op: LowRank, dtype: np.dtype) -> Outer:
    v = None if op.v is None else op.v.astype(dtype)
    return Outer(op.u.astype(dtype), np.ones((), dtype), v)  # type: ignore[arg-type]


def _kernel(op: Kernel, dtype: np.dtype) -> Outer:
    of = lambda points: features(op.k, points, dtype)
    return Outer(*of(op.x), None if op.y is None else of(op.y)[0])


def _narrowest(op: Operator) -> Thin:
    """Any matrix by its factors. If it has no thin ones, they are itself and an identity."""
    (m, n), thin = op.matrix_shape, as_thin(op)
    if thin is not None and thin.rank < min(m, n):
        return thin

    def outer(dtype: np.dtype) -> Outer:
        a, one, eye = (
            op._dense().astype(dtype),
            jnp.ones((), dtype),
            jnp.eye(min(m, n), dtype=dtype),
        )
        return Outer(a, one, eye) if n <= m else Outer(eye, one, a.T)

    return Thin(op, min(m, n), outer)


def _batch_sum(op: BatchSum) -> Thin | None:
    member = as_thin(pick(op.batch, 0)) if len(op.batch) else None
    if member is None:
        return None

    def outer(dtype: np.dtype) -> Outer:
        def of(one: Operator) -> Outer:
            found = _narrowest(one).outer(dtype)
            return found._replace(scales=found.each_scale)

        u, scales, v = jax.vmap(of)(op.batch)
        abreast = lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1)
        return Outer(abreast(u), scales.ravel(), None if v is None else abreast(v))

    return Thin(op, len(op.batch) * min(member.rank, *op.matrix_shape), outer)


def _product(op: Product) -> Thin | None:
    """The chain of factors is cut where it is narrowest, and each half is multiplied out."""
    scales, chain = unbracketed(op)
    links = [_narrowest(link) for link in chain]
    rank = min(link.rank for link in links)
    if min((link.rank for link in links if not is_sparse(link.op)), default=math.inf) > rank:
        return None  # The thin factor would be a sparse matrix, formed.
    if is_effect(op) and chain[0].matrix_shape[1] == rank:
        return None

    def outer(dtype: np.dtype) -> Outer:
        scale = functools.reduce(jnp.multiply, scales, jnp.ones((), dtype)).astype(dtype)
        halves = [half for link in links for half in _halves(link, rank, dtype)]
        widths = [half.matrix_shape[1] for half in halves[:-1]]
        if rank not in widths:  # Only a rectangular product can be narrowest at one end.
            found = _narrowest(Dense(Product(chain)._dense())).outer(dtype)
            return found._replace(scales=scale)
        cuts = [i + 1 for i, width in enumerate(widths) if width == rank]
        cut = min(cuts, key=lambda i: abs(2 * i - len(halves)))
        u = _multiplied_out(halves[:cut], dtype)
        mirror = [transpose(half) for half in reversed(halves[cut:])]
        if _is_mirrored(chain) and 2 * cut == len(halves):
            return Outer(u, scale, None)
        return Outer(u, scale, _multiplied_out(mirror, dtype))

    return Thin(op, rank, outer)


def _halves(link: Thin, rank: int, dtype: np.dtype) -> list[Operator]:
    """One link of a chain, as two if the cut of width `rank` may run through it."""
    op: Any = link.op
    if link.rank > rank:
        return [op]
    if rank < min(op.matrix_shape):
        found = link.outer(dtype)
        return [Dense(found.u * found.each_scale), Dense(found.right.T)]
    return op._halves(dtype) if isinstance(op, Divisible) else [op]


def _is_mirrored(chain: Sequence[Operator]) -> bool:
    """Whether the chain is `A @ A.T` or `A @ inv(PSD) @ A.T`, with the very same arrays in `A`."""
    half = len(chain) // 2
    middle = chain[half]
    if len(chain) % 2 and not (isinstance(middle, Divisible) and middle._has_mirrored_halves):
        return False
    left, left_tree = jax.tree.flatten([transpose(link) for link in chain[:half]])
    right, right_tree = jax.tree.flatten([*chain[: -half - 1 : -1]])
    if left_tree != right_tree:  # type: ignore[operator]
        return False
    return all(a is b or a.size == b.size == 0 for a, b in zip(left, right, strict=True))


def _multiplied_out(chain: Sequence[Operator], dtype: np.dtype) -> Float[Array, "m r"]:
    """The product of a chain whose last link is thin."""
    out = chain[-1]._dense().astype(dtype)
    for link in reversed(chain[:-1]):
        # A kernel that is no wider than the result is quicker and more accurate when formed.
        formed = isinstance(link, Kernel) and link.matrix_shape[1] <= 2 * out.shape[1]
        out = link._dense().astype(dtype) @ out if formed else link._matmul(out)
    return out
