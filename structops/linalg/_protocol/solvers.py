"""The methods that a caller can choose, and their settings."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from structops._core.arrays import as_size
from structops.operators._base import Operator
from structops.operators._batching.mapping import broadcast_map
from structops.operators._matrices.dense import as_operator


def as_positive(value: Any, name: str, below: float | None = None) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number or None, but got {value!r}.")
    if not float(value) > 0 or (below is not None and float(value) >= below):
        bound = "positive" if below is None else f"between 0 and {below}"
        raise ValueError(f"{name} must be {bound}, but got {value}.")
    return float(value)


class Direct(eqx.Module):
    """A method that forms the matrix."""

    max_bytes: float | None = eqx.field(static=True, default=None)

    def __init__(self, *, max_bytes: float | None = None) -> None:
        self.max_bytes = as_positive(max_bytes, "max_bytes")


class Cholesky(Direct):
    """The exact method for a symmetric positive definite matrix.

    Args:
        max_bytes: The largest dense matrix, or batch of them, to form; 2 GiB by default. The
            factorisation takes about twice that memory, and its gradient three times.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.solve(4 * jnp.eye(2), jnp.ones(2), solver=so.Cholesky()))
        [0.25 0.25]
    """


class LU(Direct):
    """The exact method for any square matrix, by equilibration and partial pivoting.

    Args:
        max_bytes: As for `Cholesky`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> print(so.solve(so.Identity(2).add_diagonal(-3.0), jnp.ones(2), solver=so.LU()))
        [-0.5 -0.5]
    """


class Iteration(eqx.Module):
    """A method that needs only products. Its leaves are those of its preconditioner."""

    rtol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    preconditioner: Operator | None
    truncate: bool = eqx.field(static=True)

    def __init__(self, rtol: Any, max_steps: Any, preconditioner: Any, truncate: Any) -> None:
        self.rtol = as_positive(rtol, "rtol", below=1)
        self.max_steps = as_size(max_steps, "max_steps", 1)
        if not isinstance(truncate, bool):
            raise TypeError(f"truncate must be True or False, but got {truncate!r}.")
        if callable(preconditioner) and not isinstance(preconditioner, Operator):
            raise TypeError(
                "preconditioner must be an operator near op that is cheap to solve with, but got "
                "a function. For one that applies the inverse, pass "
                "so.inv(so.Function(function, shape), solver=so.GMRES())."
            )
        given = preconditioner is not None
        self.preconditioner = as_operator(preconditioner, "preconditioner") if given else None
        self.truncate = truncate

    def settings(self, **changes: Any) -> Self:
        """This solver without its preconditioner, and so fit for a static field."""
        changes.setdefault("preconditioner", None)
        return dataclasses.replace(self, **changes)


class CG(Iteration):
    """Preconditioned conjugate gradients, for a symmetric positive definite matrix.

    It needs only products, and runs on all columns at once. With a `key` it also estimates the
    log-determinant, by Lanczos quadrature on random probes.

    Args:
        rtol: Every column must reach `|b - op @ x| <= rtol * |b|`, on the recomputed residual.
            By default a solve aims at 1e-5 in float32 and 1e-12 in float64, and a
            log-determinant's pass at 5e-3 and 1e-6. A default also accepts the level at which
            rounding stops all progress, if that is under 1e-2 in float32 and 1e-4 in float64.
        max_steps: The most iterations before the solve fails.
        probes: How many random vectors estimate the log-determinant and its gradient.
        rank: The preconditioner's rank; 0 leaves only its diagonal. By default it grows with the
            matrix, up to 1,024. Nearest neighbours join in where a rank leaves much unexplained.
            Where it would be built from products, a solve first runs without it, and builds it
            only if that proves slow.
        preconditioner: A positive definite operator near `op` that is cheap to solve with, to use
            instead. It changes the speed, not the answer, and has no derivative.
        truncate: Whether a solve that runs out of steps, or meets a direction of negative
            curvature, gives its last iterate, with `info.converged` false, and no error.

    Example:
        >>> import jax, jax.numpy as jnp, structops as so
        >>> op = so.Kernel(so.kernels.Matern32(), jnp.linspace(0, 20, 300)).add_diagonal(0.1)
        >>> value, info = so.logdet(op, key=jax.random.key(0), solver=so.CG(), return_info=True)
        >>> bool(abs(value - so.logdet(op)) < 4 * info.stderr)
        True
    """

    probes: int = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)

    def __init__(
        self,
        rtol: float | None = None,
        max_steps: int = 1000,
        *,
        probes: int = 15,
        rank: int | None = None,
        preconditioner: Any = None,
        truncate: bool = False,
    ) -> None:
        super().__init__(rtol, max_steps, preconditioner, truncate)
        if preconditioner is not None and rank is not None:
            raise ValueError(
                f"rank must be None where a preconditioner is given, but got {rank}. It is the "
                "rank of the one that CG builds itself."
            )
        self.probes = as_size(probes, "probes", 2)
        self.rank = None if rank is None else as_size(rank, "rank")


class GMRES(Iteration):
    """Restarted GMRES, for any square matrix. It needs only products, and has no logdet.

    Args:
        rtol: As for a solve by `CG`.
        max_steps: The most iterations, over all restarts, before the solve fails.
        restart: The iterations between restarts. Each keeps one vector for every column.
        preconditioner: As for `CG`, but it need only be invertible.
        truncate: Whether a solve that runs out of steps gives its last iterate, as for `CG`.

    Example:
        >>> import jax.numpy as jnp, structops as so
        >>> op = so.Function(lambda v: 2 * v + jnp.roll(v, 1), (1000, 1000))
        >>> print(so.solve(op, jnp.full(1000, 3.0), solver=so.GMRES())[:3].round(3))
        [1. 1. 1.]
    """

    restart: int = eqx.field(static=True)

    def __init__(
        self,
        rtol: float | None = None,
        max_steps: int = 1000,
        *,
        restart: int = 100,
        preconditioner: Any = None,
        truncate: bool = False,
    ) -> None:
        super().__init__(rtol, max_steps, preconditioner, truncate)
        self.restart = as_size(restart, "restart", 1)


Solver = Cholesky | LU | CG | GMRES


def has_batch(solver: Solver | None) -> bool:
    """Whether `solver` has a batch of preconditioners."""
    given = getattr(solver, "preconditioner", None)
    return given is not None and bool(given.batch_shape)


def per_preconditioner(fn: Callable[[Operator, Any], Any], op: Operator, solver: Any) -> Any:
    """`fn(member, solver)` for each member of `op`, with a solver that has its preconditioner."""
    own, batch = solver.preconditioner.batch_shape, op.batch_shape
    pairs = zip(own[::-1], batch[::-1], strict=False)
    if len(own) > len(batch) or any(size not in (1, other) for size, other in pairs):
        raise ValueError(
            f"preconditioner must have a batch shape that broadcasts to op's, {batch}, but got "
            f"{own}."
        )
    one = lambda member, given: fn(member, solver.settings(preconditioner=given))
    return broadcast_map(one, op, solver.preconditioner)


def check_options(key: Any, solver: Any, model: str | None = None) -> None:
    """A `model` keeps its solver for matrices of its own making, and for exact results."""
    is_tuned = isinstance(solver, Iteration) and (
        solver.truncate or solver.preconditioner is not None
    )
    if model and is_tuned:
        raise ValueError(
            f"solver must have no preconditioner and must not truncate for {model}. Use those in "
            "so.solve, so.factorize or so.inv_quad_logdet."
        )
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            "solver must be so.Cholesky(), so.LU(), so.CG(), so.GMRES(), so.SparseCholesky(op) or "
            f"None, but got {solver!r}."
        )
    if key is not None:
        dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
        typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
        if not (shape == () if typed else dtype == jnp.uint32 and len(key.shape) == 1):
            raise TypeError(f"key must be one key from jax.random.key, but got {key!r}.")


def check_direct(solver: Solver | None) -> None:
    if not isinstance(solver, Direct | None):
        raise ValueError(
            f"solver must be so.Cholesky(), so.LU() or None for a ragged kernel, but got "
            f"{solver!r}. An iterative solver takes op[i], or so.block_diag(op)."
        )
