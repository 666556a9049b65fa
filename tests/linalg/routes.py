"""For each route, a family of problems: seeded arrays, their operator, and their float64 matrix.

A family's shapes are fixed, so that one program serves all its problems. `cond` is roughly the
condition number, and `unscaled` asks for features or rows in very different units.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.spatial.distance import cdist

import structops as so
from structops.linalg._protocol.plan import CROSSOVER, DENSE_ROWS
from structops.linalg._protocol.positions import located
from structops.linalg._protocol.view import WOODBURY_SIZE
from structops.linalg._structures.toeplitz.rule import DENSE_SIZE
from tests.linalg.series import KERNELS, matrix


class Route(NamedTuple):
    draw: Callable[..., tuple[Any, ...]]  # (rng, cond, unscaled) -> arrays
    build: Callable[..., so.Operator]
    matrix: Callable[..., np.ndarray]
    method: str  # A word that `so.explain` must show.
    solver: Any = None
    symmetric: bool = True

    @property
    def minds_units(self):
        return any(word in self.method for word in ("CG", "GMRES", "Woodbury", "eigen", "joint"))


def quick_jit(fn):
    """`jax.jit` with XLA's older code generator, where it exists. It compiles in half the time."""
    return jax.jit(fn, compiler_options=_older_generator())


@functools.cache
def _older_generator():
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def units(rng, n, unscaled):
    return 10 ** rng.uniform(-3, 3, n) if unscaled else np.ones(n)


def rbf(x):
    return np.exp(-cdist(x, x, "sqeuclidean") / 2)


def spectrum(rng, n, cond):
    """Eigenvalues that fall evenly, or of which one is small, or all but a few."""
    kinds = np.geomspace(1, 1 / cond, n), np.arange(n) < n - 1, np.arange(n) < 3
    return np.maximum(kinds[rng.integers(3)], 1 / cond)


def definite(n, rng, cond, unscaled):
    q, d = np.linalg.qr(rng.normal(size=(n, n)))[0], units(rng, n, unscaled)
    a = d[:, None] * ((q * spectrum(rng, n, cond)) @ q.T) * d
    return ((a + a.T) / 2,)


def general(n, rng, cond, unscaled):
    p, q = np.linalg.qr(rng.normal(size=(2, n, n)))[0]
    return (units(rng, n, unscaled)[:, None] * (p * spectrum(rng, n, cond)) @ q,)


def points(n, rng, cond, unscaled):
    """Points in 8 dimensions. Unscaled ones lie in two tight clusters, far from the origin."""
    x = rng.normal(size=(n, 8)) * 10 ** rng.uniform(-1, 0.3) * 0.5 ** np.arange(8)
    if unscaled:
        x = 0.1 * rng.normal(size=(n, 8)) + 2.5 * rng.choice([-1, 1], (n, 1)) + 100
    return x, np.array(n / 3 / cond)


def features(n, varying, rng, cond, unscaled):
    """Ten features, of which some may be nearly or wholly dependent on the others."""
    u = rng.normal(size=(n, 10))
    if rng.integers(2):
        u[:, 7:] = u[:, :3] + u[:, 3:6] + rng.choice([0, 1e-3]) * u[:, 7:]
    if unscaled:
        u = (u + rng.choice([0, 100], 10)) * 10 ** rng.uniform(-2, 2, 10)
    noise = np.sum(u**2) / 3 / cond
    return u, noise * 10 ** rng.uniform(0, rng.choice([0, 1, 4]), n) if varying else np.array(noise)


def grid(sizes, by_task, rng, cond, unscaled):
    a, b = (rbf(rng.uniform(0, 10 ** rng.uniform(0, 1.5), (n, 1))) for n in sizes)
    d = units(rng, len(b), unscaled) ** 0.5
    b = d[:, None] * b * d
    noise = np.linalg.norm(a, 2) * np.linalg.norm(b, 2) / cond
    spread = 10 ** rng.uniform(0, 6 if unscaled else 1, len(b))
    return a, (b + b.T) / 2, noise * spread if by_task else np.array(noise)


def arrow(n, rng, cond, unscaled):
    """A diagonal block, bordered by 8 rows whose Schur complement has the condition number."""
    d, (s,) = units(rng, n - 8, unscaled), definite(8, rng, cond, False)
    border = rng.normal(size=(n - 8, 8)) * np.sqrt(d / n)[:, None]
    corner = s + border.T @ (border / d[:, None])
    return d, border, (corner + corner.T) / 2


def series(n, rng, cond, unscaled):
    column = np.exp(-((np.arange(n) / 10 ** rng.uniform(0, 1.5)) ** 2) / 2)
    column[0] += 2 * column.sum() / cond
    return (column * units(rng, 1, unscaled),)


def kernel(n, method, solver=None):
    return Route(
        functools.partial(points, n),
        lambda x, s: so.Kernel(so.kernels.RBF(), x).add_diagonal(s),
        lambda x, s: rbf(x) + s * np.eye(n),
        method,
        solver,
    )


def low_rank(n, varying, method):
    return Route(
        functools.partial(features, n, varying),
        lambda u, s: so.LowRank(u).add_diagonal(s),
        lambda u, s: u @ u.T + s * np.eye(n),
        method,
    )


def tasks(rows, method):
    return Route(
        functools.partial(grid, (rows, 8), True),
        lambda a, b, s: so.psd(so.kron(a, b) + so.kron(so.Identity(rows, s.dtype), so.Diagonal(s))),
        lambda a, b, s: np.kron(a, b) + np.diag(np.tile(s, rows)),
        method,
    )


def bordered(n, method):
    rows = lambda *blocks: so.concatenate(blocks, axis=1)
    return Route(
        functools.partial(arrow, n),
        lambda d, b, c: so.psd(so.concatenate([rows(so.Diagonal(d), b), rows(b.T, c)], axis=0)),
        lambda d, b, c: np.block([[np.diag(d), b], [b.T, c]]),
        method,
    )


def two_parts(rng, cond, unscaled):
    return definite(12, rng, cond**0.5, unscaled) + definite(8, rng, cond**0.5, False)


def updated(rng, cond, unscaled):
    u, noise = features(96, False, rng, cond, unscaled)
    return u, noise * definite(12, rng, 3 if cond < 300 else 100, False)[0]


def times(n, rng, cond, unscaled):
    """Regular or unsorted times, 1 to 300 a lengthscale. Unscaled ones are far off, and repeat."""
    density = 10 ** rng.uniform(0, 2.5)
    t = (rng.uniform(0, n, n) if rng.integers(2) else np.arange(n)) / density + 1000 * unscaled
    t[: 10 * unscaled] = t[-1]
    variance = units(rng, 1, unscaled)[0] * np.ones(())
    return t, variance, variance * 2 * density / cond


def state_space(name):
    n, kernel = DENSE_ROWS + 44, KERNELS[name][0]
    return Route(
        functools.partial(times, n),
        lambda t, v, s: (v * so.Kernel(kernel(1.0, 1.0), t)).add_diagonal(s),
        lambda t, v, s: v * matrix(name, (1, 1), t) + s * np.eye(n),
        "Kalman",
    )


def bands(rng, cond, unscaled):
    """A penalty on third differences, or the square of a random band, plus a diagonal."""
    n, weights = 150, [1, -3, 3, -1] if rng.integers(2) else rng.normal(size=(4, 150))
    root = sum(np.eye(n, k=k) * w for k, w in enumerate(weights))[:-3]
    a, d = root.T @ root, units(rng, n, unscaled)
    a = d[:, None] * (a + np.abs(a).sum(1).max() / cond * np.eye(n)) * d
    return tuple(np.diag(a, k) for k in range(4))


def unbanded(*diagonals):
    upper = sum(np.diag(d, k) for k, d in enumerate(diagonals))
    return upper + np.triu(upper, 1).T


LEVELS = np.random.default_rng(0).integers([40, 7], size=(200, 2)).T


def effects(rng, cond, unscaled):
    """A random intercept and a random slope, by two crossed groupings."""
    x = rng.normal(size=200) + 30 * unscaled
    variances = 10 ** rng.uniform(-2, 2, 2)
    return x, variances, np.array(variances @ [5, x @ x / 7] / cond)


def crossed(x, variances, noise):
    z = so.Sparse(np.ones(200, x.dtype), np.arange(200), LEVELS[0], (200, 40))
    w = so.Sparse(x, np.arange(200), LEVELS[1], (200, 7))
    return (variances[0] * z @ z.T + variances[1] * w @ w.T).add_diagonal(noise)


def crossed_matrix(x, variances, noise):
    first, second = LEVELS[:, None] == LEVELS[..., None]
    return variances[0] * first + variances[1] * np.outer(x, x) * second + noise * np.eye(200)


SUBJECTS = np.random.default_rng(0).integers(140, size=400)


def slopes(rng, cond, unscaled):
    """A correlated intercept and slope for each subject. Their covariance may be singular."""
    x, root = rng.normal(size=400) + 30 * unscaled, rng.normal(size=(2, 2))
    root[:, 1] *= rng.choice([0, 1e-2, 1])
    size = 6 * np.mean((root[0, 0] + x * root[1, 0]) ** 2 + (root[0, 1] + x * root[1, 1]) ** 2)
    return x, root, size / min(cond, 1e14) * rng.uniform(1, 2, 400)


def by_subject(x, root, noise):
    at = np.tile(np.arange(400), 2), np.append(2 * SUBJECTS, 2 * SUBJECTS + 1)
    z = so.Sparse(jnp.append(jnp.ones_like(x), x), *at, (400, 280))
    g = so.kron(so.Identity(140), root @ root.T)
    return located(so.psd(z @ g @ z.T).add_diagonal(noise))


def by_subject_matrix(x, root, noise):
    u = np.column_stack([np.ones(400), x]) @ root
    return u @ u.T * (SUBJECTS[:, None] == SUBJECTS) + np.diag(noise)


CELLS = np.indices((23, 23)).reshape(2, -1).T
DISTANCES = cdist(CELLS, CELLS, "cityblock")
NEAR = np.nonzero(DISTANCES <= 2)


def lattice(rng, cond, unscaled):
    """A lattice's Laplacian with weights that may differ widely, or its square, plus a diagonal."""
    w = np.triu(DISTANCES == 1) * 10 ** (rng.choice([0, 3]) * rng.uniform(-1, 1, DISTANCES.shape))
    a, d = np.diag((w + w.T).sum(1)) - w - w.T, units(rng, len(w), unscaled)
    a = a @ a if rng.integers(2) else a
    a = d[:, None] * (a + np.abs(a).sum(1).max() / cond * np.eye(len(a))) * d
    return ((a + a.T)[NEAR] / 2,)


LENGTHS, SERIES, BLOCKS = np.array([40, 0, 1, 9, 30]), np.array([200, 3, 97]), np.array([50, 2, 28])


def within(lengths):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return ids[:, None] == ids


def segments(x, s):
    return so.Kernel(so.kernels.RBF(), so.Ragged.from_lengths(x, LENGTHS)).add_diagonal(s)


def many_series(t, v, s):
    t = so.Ragged.from_lengths(t, SERIES)
    return so.Kernel(so.kernels.Matern52(1.0, v), t).add_diagonal(s)


def padded(x, s):
    blocks = jnp.split(x, np.cumsum(BLOCKS)[:-1])
    return so.block_diag(*(so.Kernel(so.kernels.RBF(), x).add_diagonal(s) for x in blocks))


@functools.cache
def graph():
    """With all earlier points as neighbours, Vecchia's approximation is the matrix itself."""
    with jax.ensure_compile_time_eval():
        return so.neighbors(np.arange(24.0), 23)


same = lambda a: a
ROUTES = {
    "cholesky": Route(functools.partial(definite, 100), so.psd, same, "Cholesky"),
    "lu": Route(functools.partial(definite, 100), so.Dense, same, "LU"),
    "lu, asymmetric": Route(functools.partial(general, 60), so.Dense, same, "LU", None, False),
    "cg": kernel(200, "CG", so.CG(max_steps=300)),
    "gmres": kernel(140, "GMRES", so.GMRES(max_steps=200)),
    "kernel, below": kernel(CROSSOVER, "Cholesky"),
    "kernel, above": kernel(CROSSOVER + 1, "CG"),
    "low rank, below": low_rank(WOODBURY_SIZE, False, "Cholesky"),
    "low rank, above": low_rank(WOODBURY_SIZE + 1, False, "Woodbury"),
    "low rank, varying noise": low_rank(300, True, "Woodbury"),
    "low rank and blocks": Route(
        updated,
        lambda u, a: so.LowRank(u) + so.kron(so.Identity(8), so.psd(a)),
        lambda u, a: u @ u.T + np.kron(np.eye(8), a),
        "Woodbury",
    ),
    "kronecker": Route(two_parts, lambda a, b: so.kron(so.psd(a), so.psd(b)), np.kron, "Kronecker"),
    "blocks": Route(
        two_parts, lambda a, b: so.block_diag(so.psd(a), b), scipy.linalg.block_diag, "block by"
    ),
    "kronecker and noise": Route(
        functools.partial(grid, (20, 12), False),
        lambda a, b, s: so.kron(so.psd(a), so.psd(b)).add_diagonal(s),
        lambda a, b, s: np.kron(a, b) + s * np.eye(240),
        "eigenvectors",
    ),
    "tasks, below": tasks(DENSE_ROWS // 8, "Cholesky"),
    "tasks, above": tasks(DENSE_ROWS // 8 + 1, "joint"),
    "grid, below": bordered(DENSE_ROWS, "Cholesky"),
    "grid, above": bordered(DENSE_ROWS + 1, "Schur"),
    "state space, rough": state_space("12"),
    "state space, smooth": state_space("52"),
    "band": Route(
        bands, lambda *d: so.psd(so.Banded(d + d[1:], [0, 1, 2, 3, -1, -2, -3])), unbanded, "band"
    ),
    "effects": Route(effects, crossed, crossed_matrix, "sparse Woodbury"),
    "slopes": Route(slopes, by_subject, by_subject_matrix, "sparse Woodbury, rank 280 ("),
    "sparse": Route(
        lattice,
        lambda values: located(so.psd(so.Sparse(values, *NEAR, DISTANCES.shape))),
        lambda values: scipy.sparse.coo_array((values, NEAR)).toarray(),
        "sparse Cholesky",
    ),
    "padded blocks": Route(
        functools.partial(points, 80),
        padded,
        lambda x, s: rbf(x) * within(BLOCKS) + s * np.eye(80),
        "padded",
    ),
    "ragged": Route(
        functools.partial(points, 80),
        segments,
        lambda x, s: rbf(x) * within(LENGTHS) + s * np.eye(80),
        "each segment",
    ),
    "ragged series": Route(
        functools.partial(times, 300),
        many_series,
        lambda t, v, s: v * matrix("52", (1, 1), t) * within(SERIES) + s * np.eye(300),
        "Kalman",
    ),
    "vecchia": Route(
        functools.partial(points, 24),
        lambda x, s: so.vecchia(kernel(24, "").build(x, s), graph()),
        kernel(24, "").matrix,
        "Vecchia",
    ),
    "toeplitz": Route(
        functools.partial(series, 150),
        lambda c: so.psd(so.Toeplitz(c)),
        scipy.linalg.toeplitz,
        "CG",
        so.CG(max_steps=300),
    ),
    "circulant": Route(
        functools.partial(series, DENSE_SIZE + 1),
        lambda c: so.psd(so.Toeplitz(c)),
        scipy.linalg.toeplitz,
        "CG on a circulant",
    ),
}
