"""Every LAPACK call, made safe under `vmap`.

In jaxlib 0.10, independent batched LAPACK calls in one program can deadlock the CPU's thread
pool. So on the CPU a batch becomes a loop of calls that are too small for that pool; other
platforms keep their batched routines. Nothing here has a derivative: inputs are constants, and
callers supply closed forms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from structops._core.chunks import by_columns, in_chunks
from structops._core.meshes import cut_like, replicated

# From this many entries in the right-hand side, a triangular solve in OpenBLAS uses threads.
_THREADED = 1024
# jaxlib hands a batch to the pool from this much work, which it counts as n² for each column.
_POOLED = 200_000
_FEWEST = 8  # Smaller groups gain nothing.


def _safe(
    routine: Callable[..., Any], *, solves: bool = False, groups: bool = False
) -> Callable[..., Any]:
    """`routine` of arrays, looped under `vmap`. If it `solves`, its last argument has columns.

    If it takes `groups`, each step of the loop has as many members as stay out of the pool.
    """
    call = jax.custom_batching.custom_vmap(routine)

    @call.def_vmap
    def any_batch(size: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        out, axes = batch(size, batched, *replicated(args))
        return cut_like(out, args), axes

    def batch(size: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        if solves and not any(batched[:-1]):  # One matrix: the batch is just more columns.
            _, n, k = args[-1].shape
            out = call(*args[:-1], args[-1].swapaxes(0, 1).reshape(n, size * k))
            return out.reshape(n, size, k).swapaxes(0, 1), True
        mapped = {i: arg for i, arg in enumerate(args) if batched[i]}
        fill = lambda some: [
            dict(zip(mapped, some, strict=True)).get(i, a) for i, a in enumerate(args)
        ]
        together = jax.vmap(routine, [0 if each else None for each in batched])

        def in_turn() -> Any:
            if (most := _group(size, *args[-1].shape[-2:]) if groups else 1) == 1:
                return lax.map(lambda some: call(*fill(some)), [*mapped.values()])
            group = _safe(together)
            if most == size:
                return group(*args)
            return in_chunks(lambda *some: group(*fill(some)), [*mapped.values()], most, "edge")

        out = lax.platform_dependent(cpu=in_turn, default=lambda: together(*args))
        return out, jax.tree.map(lambda _: True, out)

    return lambda *args: call(*lax.stop_gradient(args))


def _group(size: int, rows: int, columns: int) -> int:
    """How many of `size` members one call takes."""
    if any(map(jax.export.is_symbolic_dim, (size, rows, columns))):
        return 1
    most = min((_POOLED - 1) // max(rows**2 * columns, 1), size)
    return most if most >= _FEWEST else 1


def _triangular(a: Array, b: Array, **options: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, **options)


def cholesky(a: Float[Array, "n n"], *, symmetric: bool = False) -> Float[Array, "n n"]:
    """The lower factor of `a`'s symmetric part; NaN if that is not positive definite.

    Where `a` is known to be `symmetric`, one triangle is read, in LAPACK's own order.
    """
    if symmetric:
        return _safe(lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False), groups=True)(a)
    return _safe(lambda a: lax.linalg.cholesky(a), groups=True)(a)


def cholesky_triangle(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`cholesky` of a symmetric matrix, with junk above the diagonal, which no solve reads.

    LLVM unrolls the loop that clears a small triangle, and takes half a second over it.
    """
    return _safe(lambda a: lax.linalg.cholesky_p.bind(a.T), groups=True)(a)


def solve_triangular(
    a: Float[Array, "n n"], b: Float[Array, "n k"], *, lower: bool = True, transposed: bool = False
) -> Float[Array, "n k"]:
    routine = lambda a, b: _triangular(a, b, lower=lower, transpose_a=transposed)
    return _safe(routine, solves=True, groups=True)(a, b)


def cholesky_solve(factor: Float[Array, "n n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    def routine(factor: Array, b: Array) -> Array:
        return _triangular(factor, _triangular(factor, b, lower=True), lower=True, transpose_a=True)

    return _safe(routine, solves=True, groups=True)(factor, b)


def lu(a: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Int[Array, " n"]]:
    """Both triangles in one array, and the order of rows: `a[order] = L @ U`."""
    factors, swaps = _safe(lambda a: tuple(lax.linalg.lu(a))[:2], groups=True)(a)
    usual = lambda swaps: lax.linalg.lu_pivots_to_permutation(swaps, len(swaps))
    return factors, lax.platform_dependent(swaps, cpu=_order, default=usual)


def _order(swaps: Int[Array, " n"]) -> Int[Array, " n"]:
    """Each row, followed back through LAPACK's swaps. JAX's loop scatters, which is much slower."""

    def undo(rows: Array, swap: tuple[Array, Array]) -> tuple[Array, None]:
        i, j = swap
        return jnp.where(rows == i, j, jnp.where(rows == j, i, rows)), None

    index = jnp.zeros_like(swaps) + lax.iota(swaps.dtype, len(swaps))
    return lax.scan(undo, index, (index, swaps), reverse=True)[0]


def lu_solve(
    factors: Float[Array, "n n"], b: Float[Array, "n k"], transposed: bool
) -> Float[Array, "n k"]:
    """The solution for `L @ U` or its transpose. The order of rows is left to the caller."""

    def routine(factors: Array, b: Array) -> Array:
        solve = functools.partial(_triangular, factors, transpose_a=transposed)
        if not transposed:
            return solve(solve(b, lower=True, unit_diagonal=True), lower=False)
        return solve(solve(b, lower=False), lower=True, unit_diagonal=True)

    return _safe(routine, solves=True, groups=True)(factors, b)


def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The ascending eigenvalues of `a`'s symmetric part, and its eigenvectors as columns."""
    return _safe(lambda a: tuple(jnp.linalg.eigh(a)))(a)


def svd(a: Float[Array, "n r"]) -> tuple[Array, Array, Array]:
    """The thin `u`, `s` and `vh` with `a = (u * s) @ vh`."""
    return _safe(lambda a: tuple(jnp.linalg.svd(a, full_matrices=False)))(a)


def graded_svd(a: Float[Array, "n n"]) -> tuple[Array, Array, Array]:
    """`svd` of rows that descend in size, each with its own rounding. It is slower."""
    routine = functools.partial(lax.linalg.svd, full_matrices=False)
    by_qr = functools.partial(routine, algorithm=lax.linalg.SvdAlgorithm.QR)
    return _safe(lambda a: tuple(lax.platform_dependent(a, cpu=by_qr, default=routine)))(a)


def orthonormalize(a: Float[Array, "n r"]) -> Float[Array, "n r"]:
    """The orthonormal factor of the thin QR decomposition, whatever the rank of `a`."""
    return _safe(lambda a: jnp.linalg.qr(a)[0])(a)


def goes_in_parts(b: Float[Array, "n k"]) -> bool:
    return len(b) <= 64 and b.size >= _THREADED


def on_one_thread(solve: Any, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`solve(b)`, a few columns at a time if the matrix is small, so OpenBLAS uses one thread.

    Its threads wait by spinning. On a busy machine that makes each small segment take milliseconds.
    """
    return by_columns(solve, b, (_THREADED - 1) // len(b)) if goes_in_parts(b) else solve(b)
