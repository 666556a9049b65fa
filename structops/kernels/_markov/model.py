"""A kernel as a state that moves from each time to the next.

A kernel is multiplied out into terms, each a weight times a product of elementary kernels. A term
has a block of the state, whose covariance is the weight times the identity, and whose first entry
is observed. Over a gap the state is multiplied by `A`, so `k(gap) = Hᵀ A W H`, where `W` is the
diagonal of weights and `H` marks the observed entries.

A term of several tasks has such a block for each, and a point observes that of its own task. The
weight is then their matrix of covariances, so `W` is no longer diagonal, but it commutes with `A`.

`A - I` is kept instead of `A`, since it keeps its digits when times are close. It is a sum of
constant matrices, each times a coefficient that depends on the gap.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from structops._core.folds import kept
from structops.kernels._markov.lanes import Blocks, Small, identity
from structops.kernels._markov.protocol import Kind, eliminated
from structops.kernels._markov.terms import Term, state_size, time_of

# The work for each point grows as the cube of the state's size.
LARGEST_STATE = 32

_TASKS = "Coregion"


def is_markov(k: Any, points: Any, batch_axes: int = 0) -> bool:
    """Whether `k` on `points` is a state-space model of a useful size."""
    return state_size(k) <= LARGEST_STATE and time_of(k, points, batch_axes) is not None


class Piece(NamedTuple):
    """The Kronecker product of `pattern` and a coefficient of this `order`, from row `start` on."""

    pattern: Float[np.ndarray, "size size"]
    start: int
    order: int


class Block(NamedTuple):
    """The entries of the state that a term has: `size` of them for each of `tasks`, if any."""

    start: int
    size: int
    tasks: int | None

    @property
    def stop(self) -> int:
        return self.start + self.size * (self.tasks or 1)


class _Form(NamedTuple):
    pieces: list[Piece]  # One for each coefficient.
    blocks: list[Block]  # One for each term.


@functools.cache
def _form(kinds: tuple[tuple[Kind, ...], ...]) -> _Form:
    one: Any = np.eye(1)
    form = _Form([], [])
    for term in kinds:
        start, order = form.blocks[-1].stop if form.blocks else 0, math.prod(k.order for k in term)
        for matrices in itertools.product(*(kind.basis for kind in term)):
            form.pieces.append(Piece(functools.reduce(np.kron, matrices, one), start, order))
        tasks = term[0].size if term and term[0].name == _TASKS else None
        form.blocks.append(Block(start, math.prod(k.size for k in term) // (tasks or 1), tasks))
    return form


def kinds_of(term: Term) -> tuple[Kind, ...]:
    own = tuple(k._kind for k in term.factors)
    if not term.weight.ndim:
        return own
    return Kind.of(_TASKS, [np.eye(len(term.weight))], decays=False), *own


class Model(eqx.Module):
    """The moves into each of some points. In every array, the last axis runs over points."""

    coefficients: tuple[Float[Array, "*steps lanes"], ...]  # A matrix has two more axes between.
    weights: tuple[Float[Array, "*tasks"], ...]
    kinds: tuple[tuple[Kind, ...], ...] = eqx.field(static=True)
    tasks: tuple[Int[Array, "*steps lanes"] | None, ...] = ()  # For each term.
    doubts: tuple[Bool[Array, ""], ...] = ()

    @staticmethod
    def of(parts: Sequence[tuple[Sequence[Term], Array]], fresh: Bool[Array, "..."]) -> "Model":
        """The sum of `parts`, each some terms and their gaps. A `fresh` point forgets the past.

        The terms' tasks have the shape of the gaps.
        """
        coefficients, terms = [], [term for part, _ in parts for term in part]
        for part, gap in parts:
            for term in part:
                each = [k._moves(gap) for k in term.factors] or [[jnp.zeros_like(gap)]]
                first, *others = functools.reduce(functools.partial(_of_product, gap.ndim), each)
                where = fresh if first.ndim == gap.ndim else fresh[..., None, None, :]
                coefficients += [jnp.where(where, -_one(first, gap.ndim), first)]
                coefficients += [jnp.where(where, 0, other) for other in others]
        weights, tasks = zip(*((term.weight, term.tasks) for term in terms), strict=True)
        doubts = [doubt for term in terms for doubt in term.doubts]
        doubts += [(eliminated(weight)[1] < 0).any() for weight in weights if weight.ndim]
        return Model(
            tuple(coefficients), weights, tuple(map(kinds_of, terms)), tasks, tuple(doubts)
        )

    @property
    def points(self) -> Any:
        """The arrays that have an entry for each point."""
        return self.coefficients, self.tasks

    def at(self, points: Any) -> "Model":
        """The model of some of its `points`."""
        return Model(tuple(points[0]), self.weights, self.kinds, points[1], self.doubts)

    @property
    def form(self) -> _Form:
        return _form(self.kinds)

    @property
    def size(self) -> int:
        return self.form.blocks[-1].stop

    @property
    def dtype(self) -> np.dtype:
        return self.coefficients[0].dtype

    @property
    def is_improper(self) -> Bool[Array, ""]:
        """Whether some term may be no covariance."""
        negative = (weight < 0 for weight in self.weights if not weight.ndim)
        return functools.reduce(jnp.logical_or, (*negative, *self.doubts))

    def _placed(self, block: Any, start: int) -> Any:
        edges = start, self.size - start - len(block)
        return (np if isinstance(block, np.ndarray) else jnp).pad(block, [edges, edges, (0, 0)])

    @property
    def change(self) -> Float[Array, "d d lanes"]:
        """`A - I`, at one step."""
        return self._change(self.size)

    @property
    def blocks(self) -> Blocks:
        """The same by the smallest blocks that hold it, whose products take less work."""
        d, blocks = self.size, self.form.blocks
        ends = {end for block in blocks for end in range(block.stop, block.start, -block.size)}
        cuts = (size for size in range(1, d + 1) if ends >= {*range(size, d + size, size)})
        return Blocks(self._change(next(cuts)))

    def _change(self, size: int) -> Float[Array, "d size lanes"]:
        def on_diagonal(block: Any, start: int) -> Any:
            whole, xp = self._placed(block, start), np if isinstance(block, np.ndarray) else jnp
            return xp.concatenate(
                [whole[i : i + size, i : i + size] for i in range(0, len(whole), size)]
            )

        def term(piece: Piece, c: Array) -> Small:
            pattern = piece.pattern[..., None].astype(c.dtype)
            if piece.order == 1:
                return on_diagonal(pattern, piece.start) * c[None, None]
            return on_diagonal(_kron(pattern, c), piece.start)

        return kept(functools.reduce(jnp.add, map(term, self.form.pieces, self.coefficients)))

    def _seen(self) -> list[tuple[int, Bool[Array, "*steps 1 1 lanes"] | None]]:
        """Each entry of the state that may be observed; and where it is, unless that is always."""
        return [
            (row, None if tasks is None else tasks[..., None, None, :] == task)
            for block, tasks in zip(self.form.blocks, self.tasks, strict=True)
            for task, row in enumerate(range(block.start, block.stop, block.size))
        ]

    @property
    def observed(self) -> Any:
        """`H` at one step. Without tasks it is a NumPy array, so that its zeros are known."""
        rows = np.arange(self.size)[:, None, None]
        marks = (rows == row if at is None else (rows == row) & at for row, at in self._seen())
        marked, one = functools.reduce(lambda a, b: a | b, marks), self.dtype.type(1)
        return marked * one if isinstance(marked, np.ndarray) else kept(jnp.where(marked, one, 0))

    def observe(self, state: Float[Array, "d k lanes"]) -> Float[Array, "1 k lanes"]:
        """`Hᵀ state`, at one step."""
        rows = ((state[row : row + 1], at) for row, at in self._seen())
        each = (a if at is None else jnp.where(at, a, 0) for a, at in rows)
        return self.once(functools.reduce(jnp.add, each))

    def once(self, a: Any) -> Any:
        """`a`, `kept` if there are tasks: a choice is too slow for each entry of a product."""
        return a if all(tasks is None for tasks in self.tasks) else kept(a)

    @property
    def prior(self) -> Float[Array, "d d 1"]:
        """`W`."""
        return self.spread(self.weights)

    def spread(self, weights: Sequence[Array]) -> Float[Array, "d d 1"]:
        """The matrix that `W` would be with these weights."""

        def term(block: Block, weight: Array) -> Small:
            eye = np.eye(block.size, dtype=weight.dtype)[..., None]
            if block.tasks is None:
                return self._placed(eye, block.start) * weight
            return self._placed(_kron(weight[..., None], eye), block.start)

        return functools.reduce(jnp.add, map(term, self.form.blocks, weights))

    @property
    def magnitude(self) -> Float[Array, "..."]:
        """The sum of the sizes of the terms' variances: a scalar, or `(*steps, 1, 1, lanes)`."""
        sizes = (
            weight
            if tasks is None
            else weight.diagonal().take(tasks, mode="clip")[..., None, None, :]
            for weight, tasks in zip(self.weights, self.tasks, strict=True)
        )
        return functools.reduce(jnp.add, map(jnp.abs, sizes))


def _one(coefficient: Array, rank: int) -> Any:
    """The identity, like a coefficient of points along `rank` axes."""
    if coefficient.ndim == rank:
        return 1
    eye = identity(coefficient.shape[-2], coefficient.dtype)
    return jax.lax.broadcast_to_rank(eye, coefficient.ndim)


def _kron(a: Any, b: Any) -> Array:
    """The Kronecker product of two matrices in each lane. A scalar is a matrix of one entry."""
    product = a[..., :, None, :, None, :] * b[..., None, :, None, :, :]
    size = a.shape[-2] * b.shape[-2]
    return product.reshape(*product.shape[:-5], size, size, product.shape[-1])


def _of_product(rank: int, a: list[Array], b: list[Array]) -> list[Array]:
    """The coefficients for the Kronecker product of two moves."""
    times: Any = lambda x, y: x * y
    if max(a[0].ndim, b[0].ndim) > rank:
        a, b = ([c[..., None, None, :] if c.ndim == rank else c for c in own] for own in (a, b))
        times = _kron
    one, other = _one(a[0], rank), _one(b[0], rank)
    products = [times(x, y) for x in (one + a[0], *a[1:]) for y in (other + b[0], *b[1:])]
    return [times(a[0], other) + times(one, b[0]) + times(a[0], b[0]), *products[1:]]
