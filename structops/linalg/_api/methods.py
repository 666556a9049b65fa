"""What `so.explain` says of the calls that are not solves."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from structops._core.arrays import TooLargeError, full_precision, result_dtype
from structops.linalg._api.eigh import as_count, direct_spectrum, eigh, is_smallest
from structops.linalg._api.functions import sqrt
from structops.linalg._api.matrix_function import expm, matrix_function
from structops.linalg._api.svd import as_rectangle, direct_triplets, lstsq, svd
from structops.linalg._plan import Planner
from structops.linalg._protocol.factor import product_flops
from structops.linalg._protocol.positions import located
from structops.linalg._structures.functions.lazy import (
    Exponential,
    SeriesFunction,
    SpectralFunction,
)
from structops.linalg._structures.iterative.eigenpairs import block_width
from structops.linalg._structures.iterative.lowest import shifted_factor
from structops.linalg._structures.iterative.root import IterativeRoot
from structops.linalg._structures.roots import SpectralRoot
from structops.linalg._structures.singular.least_squares import Method
from structops.operators._algebra import check_square
from structops.operators._base import Operator
from structops.operators._batching.repeat import BatchAxis
from structops.operators._composites.block_diagonal import BlockDiagonal
from structops.operators._composites.kronecker import Kronecker
from structops.operators._composites.product import Product
from structops.operators._composites.scaled import is_diagonal, unscaled
from structops.operators._matrices.dense import Dense
from structops.operators._matrices.diagonal import Diagonal
from structops.operators._ragged.kernel import RaggedKernel
from structops.operators._structure import is_operator
from structops.ragged._segments import longest

_CALLS = eigh, svd, lstsq, sqrt, matrix_function, expm
_NAMES: dict[Any, str] = {
    BlockDiagonal: "block by block",
    Kronecker: "factor by factor",
    SpectralFunction: "by structured eigenvectors",
    SpectralRoot: "by structured eigenvectors",
    SeriesFunction: "Chebyshev series",
    Exponential: "Taylor steps",
    IterativeRoot: "CG on a few shifts",
}


def describe(call: Any, op: Any, solver: Any, k: int | None, which: str) -> str:
    """The methods of `call` on the first member of `op`, a line for each part."""
    for name, value, usual, takers in [
        ("solver", solver, None, (sqrt,)),
        ("k", k, None, (eigh, svd)),
        ("which", which, "largest", (eigh,)),
    ]:
        if value != usual and not any(call is taker for taker in takers):
            raise ValueError(
                f"{name} is for call={' or '.join(f'so.{f.__name__}' for f in takers)}, but got "
                f"{name}={value!r} with call={getattr(call, '__name__', call)}."
            )
    if not any(call is known for known in _CALLS):
        names = ", ".join(f"so.{known.__name__}" for known in _CALLS)
        raise ValueError(f"call must be None or one of {names}, but got {call!r}.")
    if isinstance(op, RaggedKernel) and call not in (svd, lstsq):
        rows = op._square(call.__name__).rows
        each = f"{rows.num_segments:,} × dense (up to {longest(rows):,} rows)"
        return f"{call.__name__}:\n{each}: at most {10 * longest(rows) ** 3:.2g} flops each"
    op, lines = as_rectangle(op, "explain"), [f"{call.__name__}:"]
    if call not in (svd, lstsq):
        check_square(op, call.__name__)
    k, smallest = as_count(k, op), is_smallest(which)

    def note(op: Any) -> None:
        lines.extend(_method(call, op[(0,) * len(op.batch_shape)], solver, k, smallest))

    try:
        eqx.filter_eval_shape(full_precision(note), located(op))
    except TooLargeError as error:
        lines.append(str(error))
    return "\n".join(lines)


def _method(call: Any, op: Operator, solver: Any, k: int | None, smallest: bool) -> Iterator[str]:
    plan = Planner.of(result_dtype(op), False)
    if call is lstsq:
        method = Method.of(op, plan, None, None, None)
        found, name = method.triplets and method.triplets.u, "LSQR" + _backed(method)
    elif call is svd or call is eigh:
        width = block_width(op, k or 1)
        name = "Lanczos" if width == 1 else f"Lanczos on blocks of {width}"
        direct: Any = direct_triplets(op, plan, k) if call is svd else None
        direct = direct_spectrum(op, plan, k, smallest) if call is eigh else direct
        found = direct and (direct.u if call is svd else direct.vectors)
        if direct is None and call is eigh and smallest:
            factor = shifted_factor(op, jnp.zeros((), plan.dtype), plan)
            if factor is not None:
                yield f"Lanczos on a shifted inverse ({len(op):,} rows), by {factor.method().name}"
                return
    elif call is sqrt:
        found = sqrt(op, solver=solver)
    else:
        found = call(*([jnp.exp] if call is matrix_function else []), op)
    yield from [_iteration(name, op)] if found is None else _parts(found, "")


def _backed(method: Any) -> str:
    return ", or densely if that fails" if getattr(method, "falls_back", False) else ""


def _iteration(name: str, op: Operator) -> str:
    m, n = op.matrix_shape
    return f"{name} ({m:,} × {n:,}): about {product_flops(op):.2g} flops a product"


def _parts(found: Any, indent: str) -> Iterator[str]:
    """A result, or a matrix of vectors, has the structure that its method followed."""
    found = unscaled(found)
    if isinstance(found, Product) and isinstance(found.factors[-1], Diagonal | Dense):  # A turn.
        found = found.factors[0]
    (m, n), name = found.matrix_shape, _NAMES.get(type(found))
    if isinstance(found, BatchAxis | BlockDiagonal | Kronecker):
        yield from [f"{indent}{name} ({m:,} rows)"] if name else []
        parts = jax.tree.leaves(found, is_leaf=lambda x: x is not found and is_operator(x))
        for part in filter(is_operator, parts):
            yield from _parts(part, indent + "   " * bool(name))
    elif isinstance(found, SpectralFunction | SpectralRoot):
        yield f"{indent}{name} ({m:,} rows)"
        yield from _parts(found.vectors, indent + "   ")
    elif name:
        yield indent + _iteration(name + _backed(found), found.op)
    elif isinstance(found, Dense):
        yield f"{indent}dense ({m:,} × {n:,}): about {10 * m * n * min(m, n):.2g} flops"
    else:
        yield f"{indent}{'diagonal' if is_diagonal(found) else 'by its structure'} ({m:,} rows)"
