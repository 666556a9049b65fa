"""The methods that a solve would use, as text."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from structops._core.arrays import (
    TooLargeError,
    format_bytes,
    full_precision,
    result_dtype,
    stored_bytes,
)
from structops.linalg._api.entry import as_square
from structops.linalg._api.methods import describe
from structops.linalg._plan import Planner
from structops.linalg._protocol.factor import Factor
from structops.linalg._protocol.positions import located
from structops.linalg._protocol.solvers import Solver, check_options
from structops.linalg._safeguards.guarded import Guarded
from structops.linalg._structures.dense.factor import CholeskyFactor, LUFactor
from structops.linalg._structures.iterative.cg import CGFactor
from structops.linalg._structures.ragged.joined import JoinedFactor
from structops.operators._base import Operator
from structops.operators._batching.repeat import BatchAxis, Repeat
from structops.operators._batching.stack import Stack
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._sharding.devices import on_devices
from structops.operators._structure import is_operator


class _Text(str):
    """A string that a notebook shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def explain(
    op: Operator | Float[ArrayLike, "*batch n n"],
    solver: Solver | None = None,
    key: PRNGKeyArray | None = None,
    *,
    call: Callable[..., Any] | None = None,
    k: int | None = None,
    which: str = "largest",
) -> str:
    """The tree of methods that `so.solve` would use, with the rough cost of each. Nothing is run.

    Each line gives the operations for one right-hand side and the memory, with those of the lines
    beneath it. Where `so.logdet` would take another route, a second tree shows that.

    Args:
        op: A square operator, or a batch.
        solver: As in `solve`, or in `sqrt`.
        key: As in `logdet`. Only whether there is one matters.
        call: `so.eigh`, `so.svd`, `so.lstsq`, `so.sqrt`, `so.matrix_function` or `so.expm`, to see
            its methods in place of a solve's.
        k: As in `eigh` and `svd`.
        which: As in `eigh`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> so.explain(so.LowRank(jnp.ones((100_000, 20))).add_diagonal(0.1))
        solve and logdet:
        Woodbury, rank 20 (100,000 rows): about 1.1e+08 flops, 15.3 MiB
        ├─ diagonal (100,000 rows): about 1e+05 flops, 4 B
        └─ LU (20 rows): about 5.3e+03 flops, 4.93 KiB
    """
    if call is not None or k is not None or which != "largest":
        return _Text(describe(call, op, solver, k, which))
    op = op._square("explain") if isinstance(op, RaggedKernel) else as_square(op, "explain")
    check_options(key, solver)

    def tree(logdet: bool) -> str:
        try:
            nodes = _routes(op, solver, key if logdet else None, 1, logdet)
        except TooLargeError as error:
            return str(error)
        refusals = [refusal for node in nodes for refusal in node.refusals]
        if logdet and refusals:
            return refusals[0]
        return "\n".join(line for node in nodes for line in _lines(node))

    solve, logdet = tree(False), tree(True)
    both = (
        f"solve and logdet:\n{solve}" if solve == logdet else f"solve:\n{solve}\nlogdet:\n{logdet}"
    )
    return _Text(both)


def working_bytes(op: Operator, solver: Any, key: Any, columns: int, logdet: bool) -> float:
    """Roughly the memory that a call on `op` takes."""
    return sum(node.bytes for node in _routes(op, solver, key, columns, logdet))


def _routes(op: Operator, solver: Any, key: Any, columns: int, logdet: bool) -> list["_Node"]:
    def prepare(op: Operator, key: Any) -> Operator:
        plan = Planner.of(result_dtype(op), False, solver, key=key, columns=columns, logdet=logdet)
        return plan.factor_batch(op)

    # As in a call, an array that a product holds twice stays one array.
    leaves, tree = jax.tree.flatten(located((op, solver))[0])
    whole = lambda once: jax.tree.unflatten(tree, [once[id(leaf)] for leaf in leaves])
    run = full_precision(lambda once, key: on_devices(prepare, whole(once), key))
    return list(_nodes(eqx.filter_eval_shape(run, {id(leaf): leaf for leaf in leaves}, key)))


class _Node(NamedTuple):
    label: str
    flops: float
    bytes: float
    children: list["_Node"]
    refusals: list[str]  # Why there is no log-determinant, if there is none.


def _nodes(factor: Operator, above: int = 0, note: str = "") -> Iterator[_Node]:
    """A node for each kind of member. The line above has shown the first `above` batch axes."""
    if isinstance(factor, Repeat):
        yield from _nodes(factor.op, above, f"{note}, once for {factor.count:,} repeats")
    elif isinstance(factor, Stack):
        for group in factor.members.groups:
            yield from _nodes(group, above, note)
    elif isinstance(factor, JoinedFactor):
        yield from _nodes(factor.segments, above, note)
    elif isinstance(factor, Factor):
        yield _node(factor, above, note)


def _node(factor: Any, above: int, note: str) -> _Node:
    batch, method = factor._mapped_shape, factor.method()
    is_part = lambda x: x is not factor and is_operator(x)
    parts: list[_Node] = []
    kept = 0
    for leaf in jax.tree.leaves(factor, is_leaf=is_part):
        if isinstance(leaf, Factor | BatchAxis):
            parts += _nodes(leaf, len(batch))
        elif not is_operator(leaf) or isinstance(factor, CholeskyFactor | LUFactor):
            kept += stored_bytes(leaf)
    count, total = math.prod(batch[above:]), math.prod(batch)
    label = f"{method.name} ({factor.size:,} rows){note}{_fallback(factor)}"
    estimates = isinstance(factor, CGFactor) and factor.key is not None
    refusal = "" if estimates else getattr(factor, "refusal", "")
    return _Node(
        label if count == 1 else f"{count:,} × {label}",
        total * method.flops + sum(part.flops for part in parts),
        total * method.working_bytes + kept + sum(part.bytes for part in parts),
        parts,
        [*filter(None, [refusal]), *(r for part in parts for r in part.refusals)],
    )


def _fallback(factor: Factor) -> str:
    if not isinstance(factor, Guarded) or factor.fallback is None:
        return ""
    if factor.fallback.whole or factor.iterates:
        return f"; if that fails, {factor.fallback.name}"
    return "; a solve in doubt may fall back"


def _lines(node: _Node) -> Iterator[str]:
    yield f"{node.label}: about {node.flops:.2g} flops, {format_bytes(node.bytes)}"
    for i, child in enumerate(node.children):
        first, later = ("└─ ", "   ") if i == len(node.children) - 1 else ("├─ ", "│  ")
        for j, line in enumerate(_lines(child)):
            yield (later if j else first) + line
