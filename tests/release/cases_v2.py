"""What version 2 saved: the cases whose leaves may differ from version 1's, and new ones.

As in `cases.py`, the files were made from these functions, so a case must never change.
"""

import jax
import jax.numpy as jnp
import numpy as np

import structops as so
from structops import kernels
from tests.release import cases as v1

of, factorize, inv, noisy = v1.of, v1.factorize, v1.inv, v1.noisy


def cosine(v):
    x, period, s = v.normal(4, 2), v.positive(2), v.number()
    gaps = np.float64(x[:, None] - x)
    return so.Kernel(kernels.Cosine(period, s), x), s * np.cos(2 * np.pi * (gaps / period).sum(-1))


def oscillator(v):
    t, period, quality, s = v.normal(4), v.number(), v.number(), v.number()
    z, c = 2 * np.pi * v1.distances(t) / period, 0.5 / quality
    w = np.sqrt(1 - c**2)
    matrix = s * np.exp(-c * z) * (np.cos(w * z) + c * np.sin(w * z) / w)
    return so.Kernel(kernels.Oscillator(period, quality, s), t), matrix


def fields(v):
    t, task, between = v.normal(4), np.int32(v.rng.randint(2, size=4)), v.definite(2)
    k = lambda a, b: kernels.RBF()(a["t"], b["t"]) * jnp.asarray(between)[a["task"], b["task"]]
    return so.Kernel(k, {"task": task, "t": t}), v1.rbf(t) * between[task][:, task]


def outputs(v):
    t, between = v.normal(3), v.definite(2)
    return so.Kernel(lambda a, b: kernels.RBF()(a, b) * between, t), np.kron(v1.rbf(t), between)


def entries(v):
    values, (rows, columns) = v.normal(5), v.rng.randint([3, 4], size=(5, 2)).T
    matrix = np.zeros((3, 4))
    np.add.at(matrix, (rows, columns), values)
    return so.Sparse(values, rows, columns, (3, 4)), matrix


def band(v, n=70):
    own, beside = v.positive(n), v.normal(n - 2) / 8
    matrix = np.diag(own) + np.diag(beside, 2) + np.diag(beside, -2)
    return so.psd(so.Banded([own, beside, beside], [0, 2, -2])), matrix


def effects(v, n=300):
    a, b, rows = v.number(), v.number(), np.arange(n)
    z, w = (so.Sparse(np.ones(n, np.float32), rows, rows % m, (n, m)) for m in (30, 7))
    same = lambda m: rows[:, None] % m == rows % m
    return (a * z @ z.T + b * w @ w.T).add_diagonal(4.0), noisy(a * same(30) + b * same(7), 4)


def near(v):
    """With all earlier points as neighbours, the approximation is the matrix itself."""
    op, matrix = v1.kernel(v, 6)
    with jax.ensure_compile_time_eval():
        graph = so.neighbors(np.arange(6.0), 5)
    return so.vecchia(op, graph), matrix


def long_series(v, order=np.array):
    t, s = np.float32(order(v.rng.permutation(300))) / 4, v.number()
    matrix = noisy(v1.matern32(v1.distances(t)), s)
    return so.Kernel(kernels.Matern32(), t).add_diagonal(s), matrix


def trend(v):
    t, s = np.arange(300, dtype=np.float32) / 4, v.number()
    op = so.Kernel(kernels.Matern32() + kernels.Constant(0.1), t).add_diagonal(s)
    return op, noisy(v1.matern32(v1.distances(t)) + 0.1, s)


def ragged_series(v):
    parts, s = [np.float32(v.rng.permutation(n)) / 4 for n in (100, 200)], v.number()
    op = so.Kernel(kernels.Matern32(), so.Ragged.from_list(parts)).add_diagonal(s)
    return so.block_diag(op), noisy(v1.blocks(*(v1.matern32(v1.distances(t)) for t in parts)), s)


def pairs(v):
    """Enough rows for neighbours in the preconditioner, so far apart that the factor compresses."""
    x, s = np.float32(np.divmod(np.arange(1056), 2)).T * np.float32([20, 1]), v.number() / 100
    return so.Kernel(kernels.RBF(), x).add_diagonal(s), noisy(v1.rbf(x), s)


def masked(v):
    x, s, seen = v.normal(4, 2), v.number(), np.array([True, False, True, True])
    matrix = np.where(np.outer(seen, seen), noisy(v1.rbf(x), s), np.eye(4))
    return so.GaussianProcess(kernels.RBF(), x, s, mask=seen).covariance, matrix


def conditional(v):
    x, new, s = v.normal(4, 2), v.normal(3, 2), v.number()
    op = so.GaussianProcess(kernels.RBF(), x, s).condition(v.normal(4)).covariance(new)
    return op, v1.rbf(new) - v1.rbf(new, x) @ np.linalg.solve(noisy(v1.rbf(x), s), v1.rbf(x, new))


def conditional_series(v):
    t, new, s = np.arange(300, dtype=np.float32) / 4, v.normal(3), v.number()
    gp = so.GaussianProcess(kernels.Matern32() + kernels.Linear(1e-3), t, s)
    k = lambda a, b: v1.matern32(v1.distances(a, b)) + 1e-3 * np.outer(a, b)
    matrix = k(new, new) - k(new, t) @ np.linalg.solve(noisy(k(t, t), s), k(t, new))
    return gp.condition(v.normal(300)).covariance(new), matrix


def by_segment(function, eager):
    return of(lambda op: so.block_diag(function(op)), eager, v1.ragged_kernel)


def cholesky(part, **options):
    return of(lambda op: so.cholesky(op, **options), np.linalg.cholesky, part)


filtered = cholesky(lambda v: long_series(v, np.sort), max_bytes=2**16)

NEW = {
    "cosine": cosine,
    "oscillator": oscillator,
    "fields": fields,
    "outputs": outputs,
    "entries": entries,
    "band": band,
    "vecchia": near,
    "masked": masked,
    "conditional": conditional,
    "conditional-series": conditional_series,
    "cholesky-ragged": by_segment(so.cholesky, np.linalg.cholesky),
    "cholesky-dense": cholesky(v1.kernel),
    "cholesky-band": cholesky(band),
    "cholesky-low-rank": cholesky(v1.thin),
    "cholesky-grid": cholesky(v1.grid),
    "cholesky-series": filtered,
    "factorize-band": factorize(band),
    "factorize-effects": factorize(effects),
    "factorize-vecchia": factorize(near),
    "factorize-long-series": factorize(long_series),
    "factorize-trend": factorize(trend),
    "factorize-ragged-series": factorize(ragged_series),
    "factorize-cg-neighbours": factorize(pairs, solver=so.CG()),
    "factorize-cholesky-band": factorize(cholesky(band)),
    "factorize-cholesky-low-rank": factorize(cholesky(v1.thin)),
    "factorize-cholesky-grid": factorize(cholesky(v1.grid)),
    "factorize-cholesky-series": factorize(filtered),
    "inv-ragged": by_segment(so.inv, np.linalg.inv),
    "inv-band": inv(band),
    "inv-effects": inv(effects),
    "inv-vecchia": inv(near),
    "inv-long-series": inv(long_series),
}
CASES = v1.CHANGING | NEW
