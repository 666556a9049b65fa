"""A block-diagonal matrix, block by block. Arithmetic puts a scale or a diagonal in the blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.plan import CROSSOVER, Made, Plan, Rule, Spectrum, of_type
from structops.linalg._protocol.report import Report
from structops.linalg._protocol.solvers import Direct
from structops.linalg._protocol.view import View
from structops.linalg._structures.blocks.factor import BlockFactor, PaddedFactor
from structops.linalg._structures.blocks.padded import padded_blocks
from structops.linalg._structures.diagonal import singular
from structops.operators._base import Operator, at_least, symmetry
from structops.operators._batching.members import Members
from structops.operators._batching.repeat import as_repeat
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._sharding.devices import mesh_of

# A group's own code takes a second to compile, and this much padding a millisecond to run.
_SPARE_ENTRIES = 2**14
_FEWEST_GROUPS = 3

# Past this size a block grows at most eightfold, since the test of singularity tightens with size.
_ALWAYS_SHARED = 64


def _factor(view: View, plan: Plan) -> Factor | None:
    op = view.core
    if not view.is_bare:
        return None
    if not op.has_square_blocks:
        return singular(op, plan)
    if symmetry(op) > symmetry(*op.blocks.groups):
        op = op.map_blocks(functools.partial(at_least, level=symmetry(op)))
    # A factor that is kept follows the operator's groups, so that its leaves can be mapped alike.
    shared = [] if plan.kept or mesh_of(op) is not None else _sharing(op.blocks.groups, plan)
    if shared:
        return _padded(op.blocks, shared, plan)
    return BlockFactor(len(op), plan.factor_members(op.blocks))


def _sharing(groups: Sequence[Operator], plan: Plan) -> list[list[int]]:
    """The numbers of the groups that are worth padding, in sets that each take one size."""
    rows = [group.matrix_shape[0] for group in groups]
    sets: list[list[int]] = []
    for g in sorted(range(len(groups)), key=lambda g: (symmetry(groups[g]), -rows[g])):
        if not rows[g] or not len(groups[g]) or as_repeat(groups[g]) is not None:
            continue
        first = sets[-1][0] if sets else g
        fits = (
            symmetry(groups[g]) == symmetry(groups[first])
            and len(groups[g]) * (rows[first] ** 2 - rows[g] ** 2) <= _SPARE_ENTRIES
            and rows[first] <= max(_ALWAYS_SHARED, 8 * rows[g])
        )
        if first == g or not fits:
            sets.append([])
        sets[-1].append(g)
    is_many = lambda like: len(like) >= _FEWEST_GROUPS
    dense = ([g for g in like if _is_formed(groups[g], plan)] for like in filter(is_many, sets))
    return list(filter(is_many, dense))


def _is_formed(group: Operator, plan: Plan) -> bool:
    """Whether the members of `group` would be formed and factorised as dense matrices."""
    plan, found = plan.replace(batch=(*plan.batch, len(group))), []

    def ask(op: Operator) -> None:
        own = plan.replace(definite=plan.definite and op.is_psd)
        direct = isinstance(own.general_solver(op), Direct) and not own.excess(op)
        small = len(op) <= CROSSOVER
        found.append(direct and small and own.structured_factor(op) is None)

    jax.eval_shape(jax.vmap(ask), group)
    return found[0]


def _padded(blocks: Members, shared: list[list[int]], plan: Plan) -> Factor:
    padded = {g for like in shared for g in like}
    batches = [(group, [g]) for g, group in enumerate(blocks.groups) if g not in padded]
    for like in shared:
        batch, order = padded_blocks([blocks.groups[g] for g in like], plan.dtype)
        batches.append((batch, [like[i] for i in order]))

    own, slots, end = blocks.slots(0), np.empty(blocks.extent(0), int), 0
    for batch, order in batches:
        width = batch.matrix_shape[0]
        for g in order:
            count, n = own[g].shape
            slots[own[g]] = end + width * np.arange(count)[:, None] + np.arange(n)
            end += count * width
    groups = tuple(batch for batch, _ in batches)
    members = Members(groups, tuple(enumerate(map(len, groups))))
    inner = BlockFactor(end, plan.factor_members(members))
    return PaddedFactor(len(slots), inner, jnp.asarray(slots))


def _each(task: str, view: View, plan: Plan) -> list[Any] | None:
    """The results of the plan's method `task` for each group of blocks."""
    op = view.core
    if not (view.is_bare and op.has_square_blocks):
        return None
    one = lambda block, plan: getattr(plan, task)(at_least(block, symmetry(op)))
    return [plan.each_member(one, group) for group in op.blocks.groups]


def _by_blocks(task: str, view: View, plan: Plan) -> Made | None:
    if (found := _each(task, view, plan)) is None:
        return None
    groups, reports = zip(*found, strict=True)
    return BlockDiagonal(view.core.blocks.with_groups(groups)), Report.together(reports)


def _spectrum(view: View, plan: Plan) -> Spectrum | None:
    if (found := _each("spectrum", view, plan.for_parts())) is None:
        return None
    blocks, (values, groups, reports) = view.core.blocks, zip(*found, strict=True)
    vectors = BlockDiagonal(blocks.with_groups(groups))
    return Spectrum(blocks.merge(values, 0), vectors, Report.together(reports))


RULE = Rule(
    of_type(BlockDiagonal),
    _factor,
    functools.partial(_by_blocks, "inverse"),
    functools.partial(_by_blocks, "root"),
    functools.partial(_by_blocks, "cholesky"),
    _spectrum,
)
