import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from tests.ragged.helpers import assert_segments, random_batch
from tests.ragged.test_kernel import K, noisy, small

pytestmark = pytest.mark.usefixtures("quick_compile")

FUNCTIONS = [
    (so.inv, np.linalg.inv),
    (so.sqrt, scipy.linalg.sqrtm),
    (so.cholesky, np.linalg.cholesky),
]
each_function = pytest.mark.parametrize(
    ("ours", "dense"), FUNCTIONS, ids=["inv", "sqrt", "cholesky"]
)


@pytest.mark.full(optimized=False)
@each_function
def test_a_function_of_each_segment(ours, dense, rng, x64):
    (xs, x), (ys, y) = small(rng, dtype=float), small(rng, element=(), dtype=float)
    members = [dense(noisy(a)) if len(a) else np.zeros((0, 0)) for a in xs]

    @jax.jit
    def run(x, y):
        f, info = ours(so.Kernel(K, x).add_diagonal(0.1), return_info=True)
        others = (2 * f).add_diagonal(1.0).T @ y, so.solve(f, y), f.diagonal()
        return f, info, (f @ y, *others), so.logdet(f), so.block_diag(f).to_dense()

    f, info, results, logdet, whole = run(x, y)
    oracles = np.matmul, lambda a, b: 2 * a.T @ b + b, np.linalg.solve, lambda a, b: np.diag(a)
    for got, oracle in zip(results, oracles, strict=True):
        assert_segments(got, list(map(oracle, members, ys)), 1e-10)
    assert info.converged.tolist() == [True] * 5 and f[1].shape == (0, 0)
    np.testing.assert_allclose(logdet[:4], [np.linalg.slogdet(a)[1] for a in members])
    np.testing.assert_allclose(whole, scipy.linalg.block_diag(*members, np.zeros((3, 3))), 0, 1e-10)
    np.testing.assert_allclose(f[2].to_dense(), members[2], atol=1e-10)
    with pytest.raises(TypeError, match="function of one"):
        so.Kernel(K, x) + f


def by_eigh(op, y):
    values, vectors = so.eigh(op)
    return vectors @ (values * values * (vectors.T @ y))


@pytest.mark.full
@pytest.mark.parametrize(
    ("ours", "dense"),
    [*((lambda op, y, f=f: f(op) @ y, g) for f, g in FUNCTIONS), (by_eigh, lambda a: a @ a)],
)
def test_gradients_over_several_tile_sizes(ours, dense, rng, x64):
    bounds = {"capacity": 30, "num_segments": 4, "max_length": 22}
    (xs, x), (ys, y) = (random_batch(rng, (3, 21, 0), e, float, **bounds) for e in [(2,), ()])
    loss = lambda s, x: (y * ours(so.Kernel(K, x * s).add_diagonal(0.1), y)).values.sum()
    oracle = lambda s: sum(b @ dense(noisy(a * s)) @ b for a, b in zip(xs[:2], ys, strict=False))
    got = jax.jit(jax.value_and_grad(loss))(1.0, x)
    np.testing.assert_allclose(got, [oracle(1), (oracle(1 + 1e-6) - oracle(1 - 1e-6)) / 2e-6], 1e-6)


def test_eigh_of_each_segment(rng):
    xs, x = small(rng)
    values, vectors = jax.jit(lambda x: so.eigh(-so.Kernel(K, x).add_diagonal(0.1)))(x)
    assert_segments(values, [np.linalg.eigvalsh(-noisy(a)) for a in xs])
    v = vectors[2].to_dense()
    np.testing.assert_allclose((v * values[2][None]) @ v.T, -noisy(xs[2]), atol=1e-5)
    with pytest.raises(ValueError, match="k must be None"):
        so.eigh(so.Kernel(K, x), k=1)


@pytest.mark.parametrize("ours", [so.inv, so.sqrt, so.cholesky, so.eigh])
def test_failures_stay_in_their_segment(ours):
    x = so.Ragged.from_list([[0.0, 1.0], [np.nan, 2.0], [], [5.0]])

    def quiet(x):
        f, info = ours(so.Kernel(K, x), return_info=True, throw=False)
        return (f[1] if ours is so.eigh else f) @ x.with_values(jnp.ones(5)), info

    product, info = jax.jit(quiet)(x)
    assert info.converged.tolist() == [True, False, True, True]
    assert np.isnan(product.values).tolist() == [False, False, True, True, False]
    with pytest.raises(RuntimeError, match="non-finite"):
        ours(so.Kernel(K, x))


@pytest.mark.full(optimized=False)
def test_the_matrix_over_all_slots(rng, x64):
    (xs, x), d = small(rng, dtype=float), rng.uniform(1, 2, 12)
    build = lambda x, d: (2 * so.block_diag(so.Kernel(K, x).add_diagonal(0.1))).add_diagonal(d)
    a = 2 * scipy.linalg.block_diag(*map(noisy, xs), np.zeros((3, 3))) + np.diag(d)

    @jax.jit
    def run(op):
        lower = so.cholesky(op)
        return lower.to_dense(), so.solve(lower.T, d), so.logdet(lower), *so.eigh(op)

    lower, solved, logdet, values, vectors = run(build(x, d))
    np.testing.assert_allclose(lower, np.linalg.cholesky(a), atol=1e-12)
    np.testing.assert_allclose(lower.T @ solved, d)
    np.testing.assert_allclose(2 * logdet, np.linalg.slogdet(a)[1])
    np.testing.assert_allclose(values, np.linalg.eigvalsh(a))
    np.testing.assert_allclose((vectors * values[None]) @ vectors.T, a, atol=1e-12)
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.cholesky(build(x, 0.0))

    large = build(so.Ragged.from_lengths(np.zeros(200_000), [10] * 20_000), 1.0)
    for f in (so.cholesky, so.eigh):
        assert max(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(f, large))) < 3e6
