"""Every LAPACK call, made safe under `vmap`.

In jaxlib 0.10, independent batched LAPACK calls in one program can deadlock the CPU's thread
pool. So on the CPU a batch becomes a loop of single calls; other platforms keep their batched
routines. Nothing here has a derivative: inputs are constants, and callers supply closed forms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from structops._core.chunks import by_columns
from structops._core.meshes import cut_like, replicated

# From this many entries in the right-hand side, a triangular solve in OpenBLAS uses threads.
_THREADED = 1024


def _safe(routine: Callable[..., Any], *, solves: bool = False) -> Callable[..., Any]:
    """`routine` of arrays, looped under `vmap`. If it `solves`, its last argument has columns."""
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
        fill = lambda some: [some.get(i, arg) for i, arg in enumerate(args)]
        out = lax.platform_dependent(
            cpu=lambda: lax.map(lambda some: call(*fill(some)), mapped),
            default=lambda: jax.vmap(lambda some: routine(*fill(some)))(mapped),
        )
        return out, jax.tree.map(lambda _: True, out)

    return lambda *args: call(*lax.stop_gradient(args))


def _triangular(a: Array, b: Array, **options: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, **options)


def cholesky(a: Float[Array, "n n"], *, symmetric: bool = False) -> Float[Array, "n n"]:
    """The lower factor of `a`'s symmetric part; NaN if that is not positive definite.

    Where `a` is known to be `symmetric`, one triangle is read, in LAPACK's own order.
    """
    if symmetric:
        return _safe(lambda a: lax.linalg.cholesky(a.T, symmetrize_input=False))(a)
    return _safe(lambda a: lax.linalg.cholesky(a))(a)


def cholesky_triangle(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`cholesky` of a symmetric matrix, with junk above the diagonal, which no solve reads.

    LLVM unrolls the loop that clears a small triangle, and takes half a second over it.
    """
    return _safe(lambda a: lax.linalg.cholesky_p.bind(a.T))(a)


def solve_triangular(
    a: Float[Array, "n n"], b: Float[Array, "n k"], *, lower: bool = True, transposed: bool = False
) -> Float[Array, "n k"]:
    routine = lambda a, b: _triangular(a, b, lower=lower, transpose_a=transposed)
    return _safe(routine, solves=True)(a, b)


def cholesky_solve(factor: Float[Array, "n n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    def routine(factor: Array, b: Array) -> Array:
        return _triangular(factor, _triangular(factor, b, lower=True), lower=True, transpose_a=True)

    return _safe(routine, solves=True)(factor, b)


def lu(a: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Int[Array, " n"]]:
    """Both triangles in one array, and the order of rows: `a[order] = L @ U`."""
    return _safe(lambda a: tuple(lax.linalg.lu(a))[::2])(a)


def lu_solve(
    factors: Float[Array, "n n"], b: Float[Array, "n k"], transposed: bool
) -> Float[Array, "n k"]:
    """The solution for `L @ U` or its transpose. The order of rows is left to the caller."""

    def routine(factors: Array, b: Array) -> Array:
        solve = functools.partial(_triangular, factors, transpose_a=transposed)
        if not transposed:
            return solve(solve(b, lower=True, unit_diagonal=True), lower=False)
        return solve(solve(b, lower=False), lower=True, unit_diagonal=True)

    return _safe(routine, solves=True)(factors, b)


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
