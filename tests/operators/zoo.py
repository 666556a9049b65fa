"""Operators of every kind, each beside the same matrix built by NumPy and SciPy alone."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse

import structops as so


class Cumulative(so.Operator):
    """A user's operator that gives only what is required."""

    weights: jax.Array

    @property
    def matrix_shape(self):
        return (self.weights.shape[0], self.weights.shape[0])

    @property
    def dtype(self):
        return self.weights.dtype

    def _matmul(self, x):
        return jnp.cumsum(self.weights[:, None] * x, axis=0)


def dense(value):
    return value.to_dense() if isinstance(value, so.Operator) else value


def assert_close(found, expected, rtol):
    """Equal shapes, and an error within `rtol` of the largest expected entry."""
    found, expected = np.asarray(dense(found)), np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max(initial=0))


def rbf(x, y, lengthscale=1.0):
    x, y = (np.asarray(p, np.float64).reshape(len(p), -1) / lengthscale for p in (x, y))
    return np.exp(-((x[:, None] - y) ** 2).sum(-1) / 2)


class Zoo:
    """Each method returns `(build, matrix)`; `build()` makes the operator, eagerly or in a trace.

    Square leaves are well conditioned.
    """

    def __init__(self, rng, dtype=np.float64):
        self.rng, self.dtype = rng, dtype

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def positive(self, *shape):
        return self.rng.uniform(1, 2, size=shape).astype(self.dtype)

    def dense(self, m, n):
        a = self.normal(m, n) / 4 + 2 * np.eye(m, n, dtype=self.dtype)
        return lambda: so.Dense(a), a

    def psd(self, n):
        a = self.normal(n, n)
        a = a @ a.T / max(n, 1) + np.eye(n, dtype=self.dtype)
        return lambda: so.psd(a), a

    def diagonal(self, n):
        d = self.positive(n) * self.rng.choice([-1, 1], n).astype(self.dtype)
        return lambda: so.Diagonal(d), np.diag(d)

    def identity(self, n):
        return lambda: so.Identity(n, self.dtype), np.eye(n)

    def zero(self, m, n):
        return lambda: so.Zero(m, n, self.dtype), np.zeros((m, n))

    def low_rank(self, m, n):
        u, v = self.normal(m, 2), self.normal(n, 2)
        return lambda: so.LowRank(u, v), u @ v.T

    def gram(self, n):
        u = self.normal(n, 2)
        return lambda: so.LowRank(u), u @ u.T

    def triangular(self, n):
        (_, a), lower = self.dense(n, n), bool(self.rng.integers(2))
        return lambda: so.Triangular(a, lower), np.tril(a) if lower else np.triu(a)

    def toeplitz(self, m, n):
        column, row = self.normal(m) / 4, self.normal(n) / 4
        column[:1] += 4
        return lambda: so.Toeplitz(column, row), scipy.linalg.toeplitz(column, row)

    def symmetric_toeplitz(self, n):
        column = self.normal(n) / 4
        column[:1] += 4
        return lambda: so.Toeplitz(column), scipy.linalg.toeplitz(column)

    def sparse(self, m, n):
        """The diagonal, and some other entries, of which a few are repeated."""
        rows, columns = (
            np.concatenate([np.arange(min(m, n)), np.tile(self.rng.integers(size, size=m + n), 2)])
            for size in (m, n)
        )
        values = self.normal(len(rows)) / 8
        values[: min(m, n)] += 4
        matrix = scipy.sparse.coo_array((values.astype(float), (rows, columns)), (m, n)).toarray()
        return lambda: so.Sparse(values, rows, columns, (m, n)), matrix

    def banded(self, n, offsets=(1, 0, -2)):
        diagonals = [self.normal(n - abs(k)) / 4 + 4 * (k == 0) for k in offsets]
        matrix = scipy.sparse.diags_array(diagonals, offsets=offsets).toarray()
        return lambda: so.Banded(diagonals, offsets), matrix

    def function(self, m, n):
        _, a = self.dense(m, n)
        return lambda: so.Function(lambda v: jnp.asarray(a) @ v, (m, n)), a

    def jacobian(self, m, n):
        (_, a), x = self.dense(m, n), self.normal(n)
        return lambda: so.jacobian(lambda x: jnp.asarray(a) @ jnp.sinh(x), x), a * np.cosh(x)

    def hessian(self, n):
        (_, a), x = self.dense(n, n), self.normal(n) / 4
        f = lambda x: jnp.sum(jnp.exp(jnp.asarray(a) @ x))
        return lambda: so.hessian(f, x), a.T * np.exp(a @ x) @ a

    def gauss_newton(self, n):
        (_, a), x = self.dense(n, n), self.normal(n) / 4
        f, loss = lambda x: jnp.asarray(a) @ jnp.sinh(x), lambda y: jnp.sum(jnp.exp(y))
        j = a * np.cosh(x)
        return lambda: so.gauss_newton(f, loss, x), j.T * np.exp(a @ np.sinh(x)) @ j

    def kernel(self, n):
        x = 2 * self.normal(n, 2)
        return lambda: so.Kernel(so.kernels.RBF(0.7), x).add_diagonal(1), rbf(x, x, 0.7) + np.eye(n)

    def cross_kernel(self, m, n):
        x, y, w = self.normal(m, 2), self.normal(n, 2), self.normal(2)
        k = lambda a, b: jnp.sin(jnp.sum(w * a) + 2 * b[0])
        return lambda: so.Kernel(k, x, y), np.sin((x @ w)[:, None] + 2 * y[:, 0])

    def user(self, n):
        w = self.positive(n)
        return lambda: Cumulative(jnp.asarray(w)), np.tril(np.ones((n, n))) * w

    def leaf(self, m, n):
        anything = [self.dense, self.zero, self.low_rank, self.toeplitz, self.function]
        choices = [lambda f=f: f(m, n) for f in (*anything, self.cross_kernel)]
        if m == n:
            square = [self.psd, self.diagonal, self.identity, self.gram, self.triangular]
            square += [self.symmetric_toeplitz, self.kernel, self.user]
            choices += [lambda f=f: f(n) for f in square]
        return self.choose(choices)()

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def parts(self, size, count):
        """`count` sizes, which may be 0, that add up to `size`."""
        cuts = np.sort(self.rng.integers(0, size + 1, count - 1))
        return np.diff([0, *cuts, size]).tolist()

    def nested(self, batch, m, n, depth):
        """A random operator of shape `(*batch, m, n)`."""
        if batch:
            return self.batch(batch, m, n, depth)
        if not depth or not m or not n:
            return self.leaf(m, n) if m and n else self.dense(m, n)
        sub = lambda m, n, batch=(): self.nested(batch, m, n, depth - 1)
        divisor = lambda size: self.choose([d for d in range(1, size + 1) if size % d == 0])
        p, q, common = divisor(m), divisor(n), divisor(int(np.gcd(m, n)))
        rows, columns = self.parts(m, 3), self.parts(n, 3)
        if m == n and self.rng.integers(3):
            columns = rows
        d, blocks = self.positive(n), scipy.linalg.block_diag
        options = [
            lambda: lift(lambda a, b: a + b, None, sub(m, n), sub(m, n)),
            lambda: lift(lambda a, b: a - b, None, sub(m, n), sub(m, n)),
            lambda: lift(lambda a, b: a * b, None, sub(m, n), sub(m, n)),
            lambda: lift(lambda a, b: a @ b, None, sub(m, q), sub(q, n)),
            lambda: lift(lambda a: 1.5 * a.mT / 2, None, sub(n, m)),
            lambda: lift(lambda a: a[1:, ::-1], None, sub(m + 1, n)),
            lambda: lift(lambda a: a.sum(0), None, sub(m, n, (3,))),
            lambda: lift(so.kron, np.kron, sub(p, q), sub(m // p, n // q)),
            lambda: lift(so.block_diag, blocks, *map(sub, rows, columns)),
            lambda: lift(
                so.block_diag, lambda a: blocks(*a), sub(m // common, n // common, (common,))
            ),
            lambda: joined(0, [sub(r, n) for r in rows]),
            lambda: joined(1, [sub(m, c) for c in columns]),
        ]
        if m == n:
            options.append(
                lambda: lift(lambda a: a.add_diagonal(d), lambda a: a + np.diag(d), sub(m, n))
            )
        return self.choose(options)()

    def batch(self, batch, m, n, depth):
        size, *rest = batch
        sub = lambda *lead: self.nested((*lead, *rest), m, n, max(depth - 1, 0))
        scales = self.positive(size)

        def mixed():
            kinds = [sub(), sub()]
            members = [(self.choose(kinds), s) for s in scales.tolist()]
            members = [lift(lambda a, s=s: s * a, None, kind) for kind, s in members]
            return lift(lambda *a: so.stack(a), lambda *a: np.stack(a), *members)

        mapped = lambda a: jax.vmap(lambda s: s * a)(scales)
        options = [
            mixed,
            lambda: lift(mapped, lambda a: np.multiply.outer(scales, a), sub()),
            lambda: lift(lambda a: so.repeat(a, size), lambda a: np.stack([a] * size), sub()),
        ]
        if size > 1:
            options.append(lambda: joined(0, [sub(1), sub(size - 1)]))
        return self.choose(options)()


def lift(lazy, eager, *pairs):
    """Apply `lazy` to the operators, and `eager` (by default the same) to the matrices."""
    matrices = (np.asarray(matrix, np.float64) for _, matrix in pairs)
    return lambda: lazy(*(build() for build, _ in pairs)), (eager or lazy)(*matrices)


def joined(axis, pairs):
    return lift(lambda *a: so.concatenate(a, axis), lambda *a: np.concatenate(a, axis), *pairs)


def random_key(rng, shape):
    """A random NumPy index that is valid for `shape`."""
    key, paired = [], [(3,), (2, 1), (1,)]
    for size in shape:
        bound = lambda size=size: (
            None if rng.random() < 0.4 else int(rng.integers(-size - 1, size + 2))
        )
        kind = rng.choice(
            ["all", "slice", "step", "int", "array", "mask"], p=[0.2, 0.3, 0.15, 0.15, 0.15, 0.05]
        )
        if kind == "all" or not size:
            key.append(slice(None))
        elif kind in ("slice", "step"):
            key.append(
                slice(bound(), bound(), 1 if kind == "slice" else int(rng.choice([-2, -1, 2])))
            )
        elif kind == "int":
            key.append(int(rng.integers(-size, size)))
        elif kind == "mask" and size >= 3:
            key.append(rng.permutation(size) < 3)
        else:
            key.append(rng.integers(-size, size, paired[rng.choice(3, p=[0.6, 0.3, 0.1])]))
    if rng.random() < 0.3:
        start = rng.integers(len(key) + 1)
        key[start : start + rng.integers(3)] = [...]
    if rng.random() < 0.3:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)
