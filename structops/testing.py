"""A check that an operator, built in or a user's own, behaves like the array it stands for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from structops._core.arrays import full_precision, usual_promotion
from structops.linalg import inv_quad_logdet, solve
from structops.operators import Operator, stack

__all__ = ["check_operator"]

_Task = Callable[[Any], dict[str, Any]]


def check_operator(
    op: Operator,
    expected: Float[ArrayLike, "*batch m n"] | None = None,
    *,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Raise an `AssertionError`, naming what failed, unless `op` behaves like its matrix.

    It checks the leaves, the claims of symmetry, products, the transpose, the diagonal and
    indexing: eagerly, and under `jit`, `vmap`, `grad` and `jvp`. If `op` is square and well
    conditioned it checks solves and the log-determinant too, and so any registered rule.
    The matrix is formed, so use a small one.

    Args:
        op: The operator, or a batch.
        expected: The matrix that it should be. The default, `op.to_dense()`, checks only that it
            agrees with itself.
        rtol: The error allowed, relative to a result's largest entry; by default 1e-4 in float32
            and 1e-10 in float64. Solves are allowed that times the condition number over ten.
        seed: The seed of the random vectors and indices.

    Example:
        >>> import scipy.linalg, structops as so
        >>> so.testing.check_operator(so.Toeplitz([3.0, 1.0]), scipy.linalg.toeplitz([3.0, 1.0]))
    """
    if not isinstance(op, Operator):
        raise TypeError(f"op must be a so.Operator, but got {type(op).__name__}.")
    for path, leaf in jax.tree.leaves_with_path(op):
        _require(eqx.is_array(leaf), f"op{jax.tree_util.keystr(path)} is not an array: {leaf!r}")
    dtype = np.dtype(op.dtype)
    if rtol is None:
        rtol = 1e-10 if dtype == np.float64 else max(1e-4, 10 * float(jnp.finfo(dtype).eps))
    with _stage("in to_dense"):
        matrix = np.asarray(op.to_dense() if expected is None else expected, np.float64)
    _require(
        op.shape == matrix.shape, f"op.shape is {op.shape}, but its matrix's is {matrix.shape}"
    )
    _check_symmetry(op, matrix, rtol)

    rng = np.random.default_rng(seed)
    products = _products(op.shape, dtype, rng)
    with _stage("eagerly"):
        x = rng.normal(size=(op.shape[-1], 2)).astype(dtype)
        _compare({"op @ x": op @ x}, {"op @ x": matrix @ x}, rtol, dtype)
    with _stage("under jit"):
        _compare(jax.jit(products)(op), products(matrix), rtol, dtype)
    with _stage("under vmap"):
        twice = jax.jit(lambda op: jax.vmap(lambda one: one @ x)(stack([op, op])))(op)
        _compare({"op @ x": twice}, {"op @ x": np.stack([matrix @ x] * 2)}, rtol, dtype)
    _check_derivatives(op, lambda a: {"op @ x": a @ x, "x @ op.T": x.T @ a.mT}, rtol, rng)

    if matrix.size and matrix.shape[-1] == matrix.shape[-2]:
        spectrum = np.linalg.svd(matrix, compute_uv=False)
        smallest, largest = spectrum[..., -1], spectrum[..., 0]
        if np.all(smallest > 10 * rtol * largest):
            loose = rtol * max(1, float(np.max(largest / smallest)) / 10)
            with _stage("under jit"):
                _compare(jax.jit(_solves(x))(op), _solves(x)(matrix), loose, dtype)
            _check_derivatives(op, _solves(x), loose, rng)


def _check_symmetry(op: Operator, matrix: np.ndarray, rtol: float) -> None:
    _require(op.is_symmetric or not op.is_psd, "op.is_psd is true, but op.is_symmetric is not")
    if not op.is_symmetric or not matrix.size:
        return
    slack = rtol * np.abs(matrix).max()
    symmetric = matrix.shape == matrix.mT.shape and np.abs(matrix - matrix.mT).max() <= slack
    _require(symmetric, "op.is_symmetric is true, but the matrix is not symmetric")
    least = np.linalg.eigvalsh(matrix).min()
    _require(
        not op.is_psd or least >= -slack, f"op.is_psd is true, but {least:.3g} is an eigenvalue"
    )


def _products(shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> _Task:
    """What must give the same on an operator and on its NumPy array."""
    *batch, m, n = shape
    right, left, vectors = (rng.normal(size=s).astype(dtype) for s in ((n, 3), m, (*batch, n)))
    keys: dict[str, Any] = {"1:, :-1": np.s_[1:, :-1], "::-2, :": np.s_[::-2, :]}
    if m and n:
        i, j = rng.integers(-m, m, 4), rng.integers(-n, n, 4)
        keys |= {"-1, :": np.s_[-1, :], ":, j": np.s_[:, j], "i, j": (i, j)}

    def task(a: Any) -> dict[str, Any]:
        lazy = isinstance(a, Operator)
        results = {
            "op.to_dense()": a,
            "op @ matrix": a @ right,
            "vector @ op": left @ a,
            "op.T": a.mT,
            "op.matvec(x)": a.matvec(vectors) if lazy else np.matvec(a, vectors),
            "op.diagonal()": a.diagonal() if lazy else np.linalg.diagonal(a),
            **{f"op[..., {name}]": a[..., *key] for name, key in keys.items()},
        }
        return {k: v.to_dense() if isinstance(v, Operator) else v for k, v in results.items()}

    return task


def _solves(b: np.ndarray) -> _Task:
    def task(a: Any) -> dict[str, Any]:
        if isinstance(a, Operator):
            x, (inv_quad, logdet) = solve(a, b), inv_quad_logdet(a, b)
        else:
            xp = a.__array_namespace__()
            # One matrix at a time, since JAX's batched factorisations can hang.
            flat = a.reshape(-1, *a.shape[-2:])
            x = xp.stack([xp.linalg.solve(one, b) for one in flat]).reshape(*a.shape[:-1], -1)
            logdet = xp.stack([xp.linalg.slogdet(one)[1] for one in flat]).reshape(a.shape[:-2])
            inv_quad = (b * x).sum(-2)
        return {"solve": x, "inv_quad": inv_quad, "logdet": logdet}

    return task


def _check_derivatives(op: Operator, task: _Task, rtol: float, rng: np.random.Generator) -> None:
    """Compare the derivatives of `task(op)` in its leaves with those of `task(op.to_dense())`."""
    leaves, rest = eqx.partition(op, eqx.is_inexact_array)
    noise = lambda tree: jax.tree.map(lambda a: np.asarray(rng.normal(size=a.shape), a.dtype), tree)
    lazy = lambda leaves: task(eqx.combine(leaves, rest))
    dense = lambda leaves: full_precision(task)(eqx.combine(leaves, rest).to_dense())
    with _stage("under jvp and grad"):
        tangent, cotangent = noise(leaves), noise(jax.eval_shape(lazy, leaves))
        name = f"the gradient of {' and '.join(cotangent)}"

        def derivatives(fn: _Task, leaves: Any) -> dict[str, Any]:
            gradient = jax.tree.leaves(jax.vjp(fn, leaves)[1](cotangent))
            forward = jax.jvp(fn, (leaves,), (tangent,))[1]
            with usual_promotion():  # The leaves may have several types.
                return {name: jnp.concatenate([g.ravel() for g in gradient]), **forward}

        both = jax.jit(lambda leaves: (derivatives(lazy, leaves), derivatives(dense, leaves)))
        found, expected = both(leaves)
        # Forward mode refuses a change along which there is no derivative, as of a singular root.
        refused = lambda key: key != name and np.isnan([found[key], expected[key]]).all()
        _compare(found, {k: v for k, v in expected.items() if not refused(k)}, 10 * rtol, None)


def _compare(found: Any, expected: Any, rtol: float, dtype: np.dtype | None) -> None:
    for name, want in expected.items():
        got = found[name]
        _require(got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}")
        _require(dtype is None or got.dtype == dtype, f"{name} has dtype {got.dtype}, not {dtype}")
        error = np.abs(np.asarray(got, np.float64) - np.asarray(want)).max(initial=0)
        # A log-determinant can be near 0 by cancellation, so its error counts as it is.
        # Some entries may all be zeros, so theirs counts against the whole matrix.
        scale = expected["op.to_dense()"] if name.startswith("op[") else want
        allowed = rtol * np.abs(np.asarray(scale)).max(initial=name == "logdet")
        _require(error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")


def _require(holds: Any, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


@contextlib.contextmanager
def _stage(where: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{error} ({where})") from None
    except Exception as error:
        raise AssertionError(f"op raised {type(error).__name__} {where}: {error}") from error
