"""Textbook algebra finds its fast route however it is written, and agrees with dense NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops import kernels

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")

RNG = np.random.default_rng(0)
X, Z = RNG.uniform(0, 3, (90, 2)), RNG.uniform(0, 3, (6, 2))
F, G, M = RNG.normal(size=(90, 5)), RNG.normal(size=(90, 5)), RNG.normal(size=(5, 5))
NOISE = RNG.uniform(0.5, 1.5, 90)


def definite(n, seed=0):
    a = np.random.default_rng([n, seed]).normal(size=(n, 2 * n))
    return a @ a.T / n


def inducing(t):
    k, x, z = kernels.RBF(t), jnp.asarray(X), jnp.asarray(Z)
    kxz = so.Kernel(k, x, z)
    return kxz @ so.inv(so.Kernel(k, z).add_diagonal(1e-6)) @ kxz.T


def tasks(t, noise=(1.0, 2.0, 0.5, 3.0, 1.5, 0.7)):
    k = so.Kernel(kernels.Matern32(t), jnp.linspace(0, 5, 50))
    return so.kron(k, so.psd(definite(6))) + so.kron(
        so.Identity(50), so.Diagonal(t * jnp.array(noise))
    )


def saddle(t, d=None):
    d = jnp.linspace(1, 2, 280) if d is None else d
    b = t * jnp.asarray(np.random.default_rng(1).normal(size=(280, 4)))
    return so.block([[so.Diagonal(t * d), b], [b.T, so.Zero(4, 4)]])


class Exchangeable(so.Operator):
    c: jax.Array
    matrix_shape, dtype = (90, 90), np.dtype(np.float64)

    def _matmul(self, x):
        return x + self.c * x.sum(0, keepdims=True)


@so.linalg.register(Exchangeable)
def _(op):
    return (op.c * so.LowRank(jnp.ones((90, 1)))).add_diagonal(1.0)


class Doubling(so.Operator):
    """`2 I`, whose rule solves as if it were `claimed * I`."""

    claimed: jax.Array
    matrix_shape, dtype = (90, 90), np.dtype(np.float64)

    def _matmul(self, x):
        return 2 * x


class Halving(eqx.Module):
    claimed: jax.Array

    def solve(self, b):
        return b / self.claimed

    def logdet(self):
        return 90 * jnp.log(self.claimed)


so.linalg.register(Doubling)(lambda op: Halving(op.claimed))

D, LONG = so.Dense, np.linspace(1, 2, 150)
WOODBURY, PAIR, SCHUR = "Woodbury", "joint diagonalisation", "Schur"
ROUTES = {
    "inducing": (WOODBURY, lambda t: so.psd(inducing(t)).add_diagonal(0.1 * t)),
    "inducing, undeclared": (WOODBURY, lambda t: inducing(t).add_diagonal(NOISE)),
    "brackets": (WOODBURY, lambda t: (D(F) @ (t * (D(M) @ D(G).T))).T.add_diagonal(30.0)),
    "thin link": (
        WOODBURY,
        lambda t: (so.Diagonal(NOISE) @ so.Kernel(kernels.Linear(t), X)).add_diagonal(1.0),
    ),
    "finite rank": (
        WOODBURY,
        lambda t: so.Kernel(
            kernels.Polynomial(3, t, 0.1) + t * kernels.Linear() * kernels.Linear(), X
        ).add_diagonal(0.5),
    ),
    "sum of kinds": (
        WOODBURY,
        lambda t: (
            so.Kernel(kernels.Constant(t), X)
            + so.LowRank(F)
            - 0.01 * D(G) @ D(G.T)
            + t * so.Identity(90)
        ),
    ),
    "elementwise": (
        WOODBURY,
        lambda t: (so.LowRank(t * F) * so.Kernel(kernels.Linear(), X)).add_diagonal(1.0),
    ),
    "summed batch": (
        WOODBURY,
        lambda t: so.Kernel(kernels.Linear(t), X.T[:, :, None]).sum(0).add_diagonal(1.0),
    ),
    "registered plus noise": ("registered", lambda t: (t * Exchangeable(t)).add_diagonal(NOISE)),
    "registered, transposed": ("registered", lambda t: Exchangeable(t).T.add_diagonal(t)),
    "custom plus low rank": ("Halving", lambda t: Doubling(jnp.array(2.0)) + so.LowRank(t * F)),
    "noise by task": (PAIR, tasks),
    "a task without noise": (PAIR, lambda t: tasks(t, (1.0, 0.0, 0.5, 3.0, 1.5, 0.7))),
    "noise by task, jitter": (PAIR, lambda t: (t * tasks(1.0)).add_diagonal(0.1 * t)),
    "two products": (
        PAIR,
        lambda t: (
            so.kron(t * (definite(20) - np.eye(20)), definite(15))
            + so.kron(definite(20, 1), t * definite(15, 1))
        ),
    ),
    "three factors": (
        PAIR,
        lambda t: (
            so.kron(so.kron(so.psd(t * definite(7)), so.psd(definite(8))), so.psd(definite(5)))
            + so.kron(so.Identity(56), so.psd(t * definite(5, 1)))
        ).add_diagonal(t),
    ),
    "saddle": (SCHUR, saddle),
    "diagonal blocks": (
        SCHUR,
        lambda t: so.block(
            [[so.Diagonal(t * LONG), so.Identity(150)], [so.Diagonal(LONG), so.Zero(150, 150)]]
        ),
    ),
    "last pivot, thin coupling": (
        SCHUR,
        lambda t: so.block(
            [
                [so.psd(definite(90)), so.LowRank(t * F, np.tile(G, (2, 1)) / 50)],
                [
                    np.tile(F, (2, 1)) @ F.T / 90,
                    so.LowRank(np.tile(G, (2, 1))) + t * so.Identity(180),
                ],
            ]
        ).add_diagonal(1.0),
    ),
    # The fast route fails on these, and the fallback must give the value and the gradient.
    "singular pivot": (SCHUR, lambda t: saddle(t, jnp.arange(280.0))),
    "tiny pivot": (SCHUR, lambda t: saddle(t, jnp.ones(280).at[0].set(1e-15))),
    "points without noise": (
        WOODBURY,
        lambda t: so.psd(inducing(t)).add_diagonal(t * jnp.asarray(NOISE).at[:3].set(0)),
    ),
    "asymmetric products": (
        PAIR,
        lambda t: (
            so.kron(t * np.triu(definite(20)), definite(15)) + so.kron(np.eye(20), definite(15, 1))
        ),
    ),
    "changed noise": (
        PAIR,
        lambda t: eqx.tree_at(
            lambda op: op.terms[1].d, tasks(t), replace_fn=lambda d: d.at[7].add(t)
        ),
    ),
}
QUICK = ["inducing", "finite rank", "registered plus noise", "noise by task", "singular pivot"]


def marked(names, quick=QUICK):
    return [pytest.param(n, marks=[] if n in quick else [pytest.mark.full]) for n in names]


def losses(build):
    y = np.cos(np.arange(len(jax.eval_shape(build, 1.0))))

    def ours(t):
        op = build(t)
        return sum(so.inv_quad_logdet(op, y)) + jnp.sin(y) @ so.solve(op, y)

    def dense(t):
        a = build(t).to_dense()
        return (y + jnp.sin(y)) @ jnp.linalg.solve(a, y) + jnp.linalg.slogdet(a)[1]

    return ours, dense


def assert_close(found, expected, tolerance=1e-8):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("name", ROUTES)
def test_route(name):
    method, build = ROUTES[name]
    assert method in so.explain(jax.eval_shape(build, 1.3))


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", marked(ROUTES))
def test_value_and_gradient(name):
    ours, dense = (jax.jit(jax.value_and_grad(f))(1.3) for f in losses(ROUTES[name][1]))
    assert_close(ours, dense)


@pytest.mark.parametrize(
    "name", marked(["inducing", "noise by task", "two products", "singular pivot"], [])
)
def test_second_derivative(name):
    ours, dense = (jax.jit(jax.grad(jax.grad(f)))(1.3) for f in losses(ROUTES[name][1]))
    assert_close(ours, dense)


@pytest.mark.full
def test_derivatives_in_each_entry_of_a_flattened_noise():
    op, direction = jax.jit(tasks)(1.3), np.sin(np.arange(300.0))
    with_noise = lambda d: eqx.tree_at(lambda op: op.terms[1].d, op, d)
    curvature = lambda f: jax.jit(lambda d: jax.jvp(jax.grad(f), (d,), (direction,)))(op.terms[1].d)
    found = curvature(lambda d: so.logdet(with_noise(d)))
    inverse = np.linalg.inv(op.to_dense())
    assert_close(found, (np.diag(inverse), -(inverse**2) @ direction))


@pytest.mark.full(optimized=False)
def test_only_the_members_that_fail_fall_back():
    pivots = jnp.stack([jnp.arange(280.0), jnp.linspace(1, 2, 280)])
    logdet = lambda d: so.logdet(saddle(1.0, d))
    expected = np.linalg.slogdet(jax.jit(jax.vmap(lambda d: saddle(1.0, d).to_dense()))(pivots))[1]
    assert_close(jax.jit(jax.vmap(logdet))(pivots), expected)
    many = jax.jit(jax.vmap(logdet)).lower(jax.ShapeDtypeStruct((500, 280), float)).compile()
    assert many.memory_analysis().temp_size_in_bytes < 50 * 284**2 * 8


@pytest.mark.parametrize("name", marked(["inducing", "noise by task", "singular pivot"], []))
def test_kept_factors(name):
    op = jax.jit(ROUTES[name][1])(1.3)
    a, b = np.asarray(op), np.cos(np.arange(len(op)))
    f, inverse = so.factorize(op), so.inv(op)
    expected = np.linalg.solve(a, b)
    assert_close(
        [f.solve(b), inverse @ b, f.logdet()], [expected, expected, np.linalg.slogdet(a)[1]]
    )


def test_a_singular_grid_raises():
    ones = np.ones((280, 2))
    with pytest.raises(RuntimeError, match="singular"):
        so.logdet(so.block([[so.Identity(280), ones], [ones.T, so.Zero(2, 2)]]))


@pytest.mark.parametrize("variance, fails", [(-1e-4, False), (-1.0, True)])
def test_a_negative_weight_fails_only_if_the_whole_is_indefinite(variance, fails):
    op = so.Kernel(kernels.Linear(variance), X).add_diagonal(1.0)
    value, info = so.logdet(op, throw=False, return_info=True)
    assert info.converged != fails
    assert fails or abs(value - np.linalg.slogdet(np.eye(90) + variance * X @ X.T)[1]) < 1e-10


def test_a_wrong_rule_fails():
    class Misdescribed(Doubling):
        pass

    so.linalg.register(Misdescribed)(lambda op: op.claimed * so.Identity(90))
    wrong = jnp.array(2.01)
    for op in (Doubling(wrong), Misdescribed(wrong), Misdescribed(wrong).add_diagonal(1.0)):
        assert not so.solve(op, NOISE, return_info=True, throw=False)[1].converged
        with pytest.raises(RuntimeError, match="rule that was registered"):
            so.logdet(op)


def test_hints_do_not_part_like_blocks():
    hinted = tasks(1.0)
    plain = hinted.terms[0] + so.Diagonal(hinted.terms[1].d)
    assert len(so.block_diag(hinted, plain, hinted).blocks.groups) == 1
    assert PAIR in so.explain(so.block_diag(hinted, hinted))


SYMMETRIC = {
    "inducing": lambda t: inducing(t).add_diagonal(0.1),
    "finite rank": ROUTES["finite rank"][1],
    "thin product": lambda t: (D(np.tile(F, (3, 1))) @ D(t * np.tile(F, (3, 1))).T).add_diagonal(t),
    "registered": lambda t: Exchangeable(t).add_diagonal(t),
    "blocks and factors": lambda t: so.block_diag(
        t * so.kron(-definite(3), -definite(4)), so.Diagonal(t * NOISE[:3])
    ),
}


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", marked(SYMMETRIC, ["blocks and factors"]))
def test_roots_and_eigenvalues(name):
    build = SYMMETRIC[name]

    def rebuilt(t):
        op = build(t)
        root, lower = so.sqrt(op).to_dense(), so.cholesky(op).to_dense()
        values, vectors = so.eigh(op)
        return (root @ root.T, lower @ lower.T), (root, lower, values, vectors)

    squares, slopes, (root, lower, values, vectors) = jax.jit(
        lambda t: jax.jvp(rebuilt, (t,), (1.0,), has_aux=True)
    )(1.3)
    a, slope = jax.jit(lambda t: jax.jvp(lambda t: build(t).to_dense(), (t,), (1.0,)))(1.3)
    assert_close(
        [*squares, *slopes, root.T, lower], [a, a, slope, slope, root, np.linalg.cholesky(a)], 1e-7
    )
    assert_close([values, (vectors * values[None]) @ vectors.T], [np.linalg.eigvalsh(a), a])


def test_cholesky_refuses_what_has_none():
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.cholesky([[1.0, 2.0], [2.0, 1.0]])
    with pytest.raises(MemoryError, match="max_bytes"):
        so.cholesky(so.Kernel(kernels.RBF(), X), max_bytes=1000)


@pytest.mark.full(optimized=False)
def test_explain_does_no_work_and_shows_a_lost_route():
    points = jax.ShapeDtypeStruct((10**6, 2), float)
    noisy = lambda k: jax.eval_shape(lambda x: so.Kernel(k, x).add_diagonal(0.1), points)
    assert "Woodbury, rank 6" in so.explain(noisy(kernels.Polynomial(2)))
    text = so.explain(noisy(kernels.RBF()))
    assert "CG" in text and "An exact logdet is refused" in text
    assert "15 probes" in so.explain(noisy(kernels.RBF()), key=jax.random.key(0))
    blocks = so.block_diag(so.psd(jnp.ones((7, 3, 3))))
    assert "7 × LU (3 rows)" in so.explain(blocks, so.LU())
    assert "once for 9 repeats" in so.explain(so.repeat(blocks, 9))


@pytest.mark.full
def test_sizes_that_cannot_be_formed(rng):
    x, z, y = (
        rng.uniform(0, 5, (20_000, 1)),
        np.linspace(0, 5, 30)[:, None],
        rng.normal(size=24_000),
    )
    gram = lambda a, b: np.exp(-((a - b.T) ** 2) / (2 * 0.2**2))
    kxz = so.Kernel(kernels.RBF(0.2), x, z)
    op = so.psd(kxz @ so.inv(so.Kernel(kernels.RBF(0.2), z)) @ kxz.T).add_diagonal(0.1)
    logdet = lambda a: np.linalg.slogdet(a)[1]
    inner = gram(z, z) + gram(z, x) @ gram(x, z) / 0.1
    assert_close(so.logdet(op), 20_000 * np.log(0.1) + logdet(inner) - logdet(gram(z, z)))

    b, noise = definite(24), rng.uniform(0.1, 1, 24)
    op = so.kron(so.Kernel(kernels.RBF(0.2), x[:1000]), so.psd(b))
    op += so.kron(so.Identity(1000), so.Diagonal(noise))
    values = np.linalg.eigvalsh(gram(x[:1000], x[:1000]))
    assert_close(so.logdet(op), sum(logdet(value * b + np.diag(noise)) for value in values))
    assert_close(op @ so.solve(op, y), y)


@pytest.mark.parametrize("per_point", [False, pytest.param(True, marks=pytest.mark.full)])
def test_woodbury_in_float32_on_unscaled_and_dependent_features(rng, per_point):
    n = 4000
    unscaled = np.c_[np.ones(n), rng.uniform(1990, 2020, n), rng.normal(5e4, 1e4, n)]
    fourier = np.cos(rng.uniform(0, 3, (n, 1)) * rng.normal(size=20) + rng.uniform(0, 6, 20)) / 3

    @jax.jit
    def likelihood(u, noise, y):
        noise = jnp.full(n, noise) if per_point else noise
        return so.inv_quad_logdet(so.LowRank(u).add_diagonal(noise), y)

    for u, noise in [(np.pad(unscaled, [(0, 0), (0, 17)]), 1), (fourier, 3e-3), (fourier, 1e-5)]:
        u, y = np.float32(u), np.float32(u.sum(1) + noise**0.5 * rng.normal(size=n))
        basis, sizes, _ = np.linalg.svd(np.float64(u), full_matrices=False)
        inside, values = basis.T @ y, sizes**2 + noise
        inv_quad = np.sum((y - basis @ inside) ** 2) / noise + np.sum(inside**2 / values)
        found = np.asarray(likelihood(u, np.float32(noise), y))
        assert abs(found[0] / inv_quad - 1) < 1e-3
        assert abs(found[1] - (n - 20) * np.log(noise) - np.log(values).sum()) < 0.05


def test_a_kronecker_product_of_low_rank_takes_the_cheaper_route():
    thin = lambda n, r: so.LowRank(jnp.ones((n, r)))
    routes = {
        "eigenvectors": lambda: so.kron(so.Identity(100_000), thin(4, 1)).add_diagonal(0.1),
        "Woodbury, rank 6": lambda: so.kron(thin(9000, 2), so.psd(jnp.eye(3))).add_diagonal(0.1),
        "Woodbury, rank 9": lambda: so.kron(thin(200, 3), thin(200, 3)).add_diagonal(
            jnp.ones(40_000)
        ),
    }
    for method, build in routes.items():
        assert method in so.explain(jax.eval_shape(build))


def test_a_rule_may_fail_on_its_term_alone():
    class Singular(Exchangeable):
        def _matmul(self, x):
            return jnp.broadcast_to(self.c * x.sum(0, keepdims=True), x.shape)

    so.linalg.register(Singular)(lambda op: so.factorize(op.c * so.LowRank(jnp.ones((90, 1)))))
    assert_close(so.logdet(Singular(jnp.array(2.0)).add_diagonal(1.0)), np.log(181))


@pytest.mark.full(optimized=False)
def test_a_fallback_keeps_weak_types():
    d = jnp.arange(280, dtype="f")
    inverse = so.inv(so.psd(definite(4).astype("f")).add_diagonal(1.0))
    op = so.block([[so.Diagonal(d), np.ones((280, 4), "f")], [np.ones((4, 280), "f"), inverse]])
    b = np.cos(np.arange(284.0))
    assert_close(so.solve(op, b), np.linalg.solve(np.asarray(op, float), b), 1e-4)


@pytest.mark.full
def test_inducing_points_whose_matrix_is_a_plain_array(rng):
    x, z = rng.uniform(0, 10, 600), rng.uniform(0, 10, 30)
    y = np.sin(x) + 0.1 * rng.normal(size=600)

    def parts(t):
        gram = lambda a, b: jnp.exp(-((a[:, None] - b).astype(t.dtype) ** 2) / (2 * t**2))
        return gram(x, z), gram(z, z) + 1e-5 * jnp.eye(30, dtype=t.dtype)

    def ours(t):
        kxz, kzz = parts(t)
        op = (so.Dense(kxz) @ so.inv(kzz) @ so.Dense(kxz).T).add_diagonal(0.01)
        return sum(so.inv_quad_logdet(op, y.astype(t.dtype)))

    def dense(t):
        kxz, kzz = parts(t)
        a = kxz @ jnp.linalg.solve(kzz, kxz.T) + 0.01 * np.eye(600)
        return y @ jnp.linalg.solve(a, y) + jnp.linalg.slogdet(a)[1]

    found, expected = jax.jit(jax.grad(ours)), jax.jit(jax.grad(dense))
    for t in (1.5, 2.0):
        assert abs(found(np.float32(t)) - expected(np.float64(t))) < 0.2
