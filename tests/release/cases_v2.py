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


# Every route, with each thing that can be made of it.


def summed_series(v):
    t, s = np.arange(300, dtype=np.float32) / 4, v.number()
    op = so.Kernel(kernels.Matern32(), t) + so.Kernel(kernels.Matern12(), t)
    return op.add_diagonal(s), noisy(v1.matern32(v1.distances(t)) + np.exp(-v1.distances(t)), s)


def sloping_series(v):
    t, s = np.arange(300, dtype=np.float32) / 4, v.number()
    op = so.Kernel(kernels.Matern32() + kernels.Linear(1e-4), t).add_diagonal(s)
    return op, noisy(v1.matern32(v1.distances(t)) + 1e-4 * np.outer(t, t), s)


def two_sided(v):
    """Its two factors are separate arrays, so its root keeps eigenvectors."""
    u, s = np.sign(v.normal(260, 1)) / 8, v.number()
    return so.psd(so.LowRank(u, 2 * u)).add_diagonal(s), noisy(2 * u @ u.T, s)


def closed_over(v):
    op, matrix = v1.diagonal(v)
    return so.Function(so.factorize(op).solve, (3, 3)), np.linalg.inv(matrix)


def thin_and_blocks(v):
    u, (op, a) = np.sign(v.normal(72, 1)) / 4, v1.definite(v)
    return so.LowRank(u) + so.kron(so.Identity(24), op), u @ u.T + np.kron(np.eye(24), a)


def kernel_of(n):
    return lambda v: v1.kernel(v, n)


def twice(part):
    return of(lambda a: 2 * a, None, part)


def mapped(make, eager, part):
    """What `make` gives under `jax.vmap`, for the matrix and for twice the matrix."""
    scales = np.float32([1, 2])
    lazy = lambda op: jax.vmap(lambda s: make(s * op))(scales)
    return of(lazy, lambda a: eager(scales[:, None, None] * a), part)


PARTS = {
    "dense": v1.kernel,
    "woodbury": v1.thin,
    "woodbury-vector": lambda v: v1.thin(v, (66,)),
    "woodbury-blocks": thin_and_blocks,
    "linear": v1.linear,
    "kron": v1.kron,
    "shifted-kron": v1.plus_noise(v1.kron),
    "task-noise": v1.task_noise,
    "grid": v1.grid,
    "band": band,
    "effects": effects,
    "long-series": long_series,
    "trend": trend,
    "scaled-series": twice(long_series),
    "summed-series": summed_series,
    "vecchia": near,
    "ragged-blocks": v1.ragged_blocks,
    "ragged-series": ragged_series,
    "block-diag": v1.block_diag,
    "padded": of(so.block_diag, v1.blocks, *map(kernel_of, range(2, 9))),
    "mapped": v1.mapped,
    "stack": v1.mixed,
    "repeat": v1.repeat,
    "rule-operator": v1.exchangeable,
    "rule-module": v1.weights,
    "conditional": conditional,
}
MAKERS = {"factorize": factorize, "inv": inv, "sqrt": v1.sqrt, "cholesky": cholesky}
# Their roots are dense matrices of some hundred rows, whose leaves are those of any `so.Dense`.
LARGE = ["task-noise", "grid", "effects", "long-series", "trend", "scaled-series", "summed-series"]
SKIPPED = {f"{maker}-{name}" for maker in ("sqrt", "cholesky") for name in LARGE}
GMRES = so.GMRES(restart=3)
ROUTES = {
    f"{maker}-{name}": make(part)
    for name, part in PARTS.items()
    for maker, make in MAKERS.items()
    if f"{maker}-{name}" not in SKIPPED
} | {
    "factorize-lu": factorize(v1.dense),
    "factorize-sparse": factorize(v1.sparse),
    "factorize-gmres": factorize(v1.function, solver=GMRES),
    "factorize-cg-keyed-stack": v1.keyed(v1.mixed),
    "factorize-cg-neighbours-keyed": factorize(pairs, solver=so.CG(), key=jax.random.PRNGKey(3)),
    "factorize-vmap": mapped(so.factorize, lambda a: a, v1.thin),
    "inv-lu": inv(v1.dense),
    "inv-lu-transposed": v1.transposed(inv(v1.toeplitz)),
    "inv-gmres": inv(v1.function, solver=GMRES),
    "inv-cg": inv(v1.kernel, solver=v1.CG),
    "inv-cg-neighbours": inv(pairs, solver=so.CG()),
    "inv-vmap": mapped(so.inv, np.linalg.inv, v1.thin),
    "factorize-sloping-series": factorize(sloping_series),
    "inv-sloping-series": inv(sloping_series),
    "factorize-vecchia-noise": factorize(v1.plus_noise(near)),
    "factorize-inv-vecchia": factorize(inv(near)),
    "factorize-by-segment": factorize(v1.plus_noise(by_segment(so.inv, np.linalg.inv))),
    "closed-over": closed_over,
    "sqrt-two-sided": v1.sqrt(two_sided),
    "sqrt-vmap": mapped(so.sqrt, v1.symmetric_root, v1.linear),
    "sqrt-cg-series": v1.sqrt(long_series, solver=v1.CG),
    "sqrt-by-segment": by_segment(so.sqrt, v1.symmetric_root),
}


# Posteriors. Each case gives one, beside new points and the mean and the variance there.


def line(p):
    return 0.5 * jnp.sum(p)


def formula(a, b, slope=0.0, smooth=1.0):
    a, b = (np.float64(p).reshape(len(p), -1) for p in (a, b))
    return smooth * v1.matern32(v1.distances(a, b)) + slope * a @ b.T


def predicted(x, y, noise, new, **terms):
    mean = lambda p: 0.5 * p.reshape(len(p), -1).sum(1)
    cross = formula(x, new, **terms)
    weights = np.linalg.solve(noisy(formula(x, x, **terms), noise), cross)
    variance = np.diag(formula(new, new, **terms) - cross.T @ weights)
    return mean(new) + (y - mean(x)) @ weights, variance


def posterior(shape, k=kernels.Matern32, masked=False, graph=False, solver=None, **terms):
    def case(v):
        x, new = np.round(v.normal(*shape), 1), v.normal(3, *shape[1:])
        y, s = np.round(v.normal(len(x)), 1), v.number()
        seen = np.arange(len(x)) % 3 >= masked
        with jax.ensure_compile_time_eval():
            near = so.neighbors(np.arange(len(x) * 1.0), len(x) - 1) if graph else None
        gp = so.GaussianProcess(k(), x, s, line, seen if masked else None, near, solver)
        return gp.condition(y), (new, *predicted(x[seen], y[seen], s, new, **terms))

    return case


def posterior_batch(v):
    x, y, new, s = v.normal(2, 4, 2), v.normal(3, 2, 4), v.normal(3, 2), v.number()
    means, variances = zip(*(predicted(x[i], y[:, i], s, new) for i in range(2)), strict=True)
    expected = np.stack(means, 1), np.broadcast_to(variances, (3, 2, 3))
    return so.GaussianProcess(kernels.Matern32(), x, s, line).condition(y), (new, *expected)


def posterior_ragged(*lengths):
    def case(v):
        x, y = ([np.round(v.normal(n), 1) for n in lengths] for _ in range(2))
        new, s = [v.normal(2) for _ in lengths], v.number()
        expected = np.hstack([predicted(a, b, s, c) for a, b, c in zip(x, y, new, strict=True)])
        gp = so.GaussianProcess(kernels.Matern32(), so.Ragged.from_list(x), s, line)
        return gp.condition(so.Ragged.from_list(y)), (new, *expected)

    return case


with_line = lambda: kernels.Matern32() + kernels.Linear(0.1)
POSTERIORS = {
    "posterior-dense": posterior((5, 2)),
    "posterior-masked": posterior((5, 2), masked=True),
    "posterior-cg": posterior((5, 2), solver=v1.CG),
    "posterior-graph": posterior((5, 2), graph=True),
    "posterior-low-rank": posterior((70, 2), kernels.Linear, slope=1.0, smooth=0.0),
    "posterior-series": posterior((300,)),
    "posterior-series-masked": posterior((300,), masked=True),
    "posterior-trend": posterior((300,), with_line, slope=0.1),
    "posterior-batch": posterior_batch,
    "posterior-ragged": posterior_ragged(3, 2),
    "posterior-ragged-series": posterior_ragged(100, 200),
}


def vast(v, n=24_000):
    """Too large for a dense fallback, so its factor keeps a key. It is `s` plus 1 / 4,096."""
    s = v.number()
    op = so.LowRank(np.full((n, 1), 1 / 64, np.float32)).add_diagonal(s)
    return so.factorize(op, key=jax.random.PRNGKey(v.rng.randint(1000))), s


def constants(v):
    """Its last scale is another in each skeleton."""
    (a, x), (b, y), s = v1.dense(v), v1.toeplitz(v), v.number()
    op = so.block_diag(2 * a, 3 * a, -b / 4) + so.Identity(9) - so.LowRank(np.ones((9, 1), "f")) / s
    return op, v1.blocks(2 * x, 3 * x, -y / 4) + np.eye(9) - 1 / s


def mirrored(*parts):
    """`a.T @ a`, or `a.T @ w @ a`."""
    return of(lambda a, w=None: a.mT @ a if w is None else a.mT @ w @ a, None, *parts)


# Version 4 holds no leaf for a constant in memory, and one half of a product with a transpose.
FORMULAS = {
    "constants": constants,
    "gram": mirrored(v1.dense),
    "gram-batch": mirrored(v1.mapped),
    "gram-blocks": mirrored(v1.block_diag),
    "gram-low-rank": mirrored(v1.low_rank),
    "gram-middle": mirrored(of(lambda a, b: -a @ b, None, v1.function, v1.dense), v1.kernel),
    "gram-sparse": of(lambda a: a @ a.T, None, v1.sparse),
    "factorize-gram": factorize(v1.plus_noise(mirrored(v1.triangular))),
}


def enclosed(formula, *parts, inside=False):
    """A function that closes over the result of `formula`, or else applies it `inside`."""

    def lazy(*ops):
        op = formula(*ops)
        if inside:
            return so.Function(lambda v: formula(*ops) @ v, op.shape)
        return so.Function(lambda v: op @ v, op.shape)

    return of(lazy, formula, *parts)


def kron(a, b):
    return (so.kron if isinstance(a, so.Operator) else np.kron)(a, b)


def square_low_rank(v):
    u, w = v.normal(3, 2), v.normal(3, 2)
    return so.LowRank(u, w), u @ w.T


# Today these have other leaves than they had, or would have them in another order.
EARLIER = {
    "gram-toeplitz": mirrored(v1.toeplitz),
    "gram-scaled": of(lambda a: 2.5 * a.T @ a, None, v1.dense),
    "function-difference": enclosed(lambda a, b: -(a + b), v1.dense, v1.toeplitz),
    "function-gram": enclosed(lambda a: 2 * a.T @ a, v1.dense),
    "function-gram-low-rank": enclosed(lambda a: a.T @ a, square_low_rank),
    "function-makes-gram": enclosed(lambda a: a.T @ a, square_low_rank, inside=True),
    "function-kron": enclosed(kron, v1.dense, v1.dense),
    "function-kron-mixed": enclosed(kron, v1.toeplitz, v1.dense),
}
CASES = ROUTES | v1.CHANGING | NEW | POSTERIORS | FORMULAS | EARLIER | {"vast": vast}
DICTS = ["factorize-cg-keyed", "posterior-dense", "sqrt-shifted-kron"]  # From `to_arrays` too.
