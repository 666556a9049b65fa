"""Answers under default settings that rounding or a user's word could silently spoil."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.csgraph
from numpy.testing import assert_allclose

import structops as so
from tests.linalg.routes import ROUTES, quick_jit

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_noise_as_a_vector_is_as_good_as_a_scalar_on_dependent_unscaled_features(rng):
    @quick_jit
    def form(x, noise, y):
        op = so.Kernel(so.kernels.Linear(), x).add_diagonal(noise)
        return so.inv_quad_logdet(op, y, throw=False)[0]

    for trial in range(12):
        year = rng.uniform(1950, 2020, 300)
        x, noise = np.float32([np.ones(300), year, year]).T, np.full(300, 1e-3, "f")
        noise[: trial % 3] /= 100
        signal = x @ rng.normal(size=3) if trial > 5 else year / 100
        y = np.float32(signal + noise**0.5 * rng.normal(size=300))
        roots = np.sqrt(np.float64(noise))
        u, s, _ = np.linalg.svd(x / roots[:, None], full_matrices=False)
        z = u.T @ (y / roots)
        found, expected = (
            form(x, noise, y),
            np.sum((y / roots - u @ z) ** 2) + z**2 @ (1 / (1 + s**2)),
        )
        assert abs(found / expected - 1) < 1e-2 or (trial > 5 and np.isnan(found))


@pytest.mark.full
def test_small_eigenvalues_are_right_on_their_own_scale_or_refused():
    ring, leaves = np.arange(500), np.arange(500, 1200)
    edges = np.r_[ring, 0 * leaves], np.r_[np.roll(ring, 1), leaves]
    a = scipy.sparse.coo_array((np.ones(1200), edges), (1200, 1200))
    laplacian = scipy.sparse.csgraph.laplacian(a + a.T).tocoo()
    expected = np.linalg.eigvalsh(laplacian.toarray())[:4]
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype == np.float64):
            op = so.Sparse(-laplacian.data.astype(dtype), *laplacian.coords, laplacian.shape)
            (values, _), info = so.eigh(op, 4, return_info=True, throw=False)
            if info.converged:
                assert_allclose(-values[::-1], expected, 0.01, 1e-6)


def lopsided(a, b):
    return jnp.exp(-jnp.abs(a - b)) * (1 + 0.2 * jnp.tanh(a - b))


def test_an_asymmetric_kernel_is_refused():
    x = np.linspace(0, 9, 30, dtype="f")
    op = so.Kernel(lopsided, x).add_diagonal(0.5)
    with pytest.raises(RuntimeError, match="not symmetric"):
        so.vecchia(op, so.neighbors(x, 4))
    with pytest.raises(RuntimeError, match="not symmetric"):
        so.logdet(op, key=jax.random.key(0), solver=so.CG(rank=0))


def exponential(a):
    values, vectors = so.eigh(a)
    return (vectors * jnp.exp(values)[None]) @ vectors.T


@pytest.mark.full(optimized=False)
def test_a_derivative_that_repeated_eigenvalues_would_spoil_is_nan(x64):
    tied, apart, change = 2 * np.eye(2), np.diag([1.0, 2.0]), 1 - np.eye(2)
    logdet = lambda a: jnp.log(so.eigh(a)[0]).sum()

    @jax.jit
    def slopes(a):
        along = lambda fn: lambda t: fn(a + t * change)
        entry = along(lambda a: exponential(a)[0, 1])
        first = jax.jacfwd(entry)(0.0), jax.grad(entry)(0.0)
        second = jax.hessian(along(logdet))(0.0), jax.grad(jax.grad(along(logdet)))(0.0)
        return jnp.stack([*first, *second]), jax.grad(logdet)(a)

    found, gradient = slopes(tied)
    assert np.isnan(found).all()
    assert_allclose(gradient, np.eye(2) / 2)
    slope = scipy.linalg.expm_frechet(apart, change)[1][0, 1]
    assert_allclose(slopes(apart)[0], [slope, slope, -1, -1])


@pytest.mark.full(optimized=False)
def test_the_least_eigenvalues_of_a_kernel_leave_its_likelihood_a_gradient(rng):
    x, y = rng.uniform(0, 5, 200).astype("f"), rng.normal(size=200).astype("f")
    build = lambda scale: so.Kernel(so.kernels.RBF(scale), x).add_diagonal(0.5)

    def by_eigenvalues(scale):
        values, vectors = so.eigh(build(scale))
        return jnp.sum((y @ vectors) ** 2 / values + jnp.log(values))

    expected = jax.grad(lambda scale: sum(so.inv_quad_logdet(build(scale), y)))(1.0)
    assert_allclose(jax.grad(by_eigenvalues)(1.0), expected, 1e-2)


@pytest.mark.parametrize(
    "name",
    [
        "cholesky",
        *(
            pytest.param(name, marks=pytest.mark.full(optimized=False))
            for name in ("lu", "low rank, above", "kronecker and noise", "tasks, above", "band")
        ),
    ],
)
def test_an_edited_factor_is_refused(name, rng):
    arrays = [np.float32(a) for a in ROUTES[name].draw(rng, 10, False)]
    op = ROUTES[name].build(*arrays)
    f, b = so.factorize(op), np.ones(len(op), "f")
    doubled = jax.tree.map(lambda a: 2 * a if jnp.issubdtype(a.dtype, jnp.floating) else a, f)
    assert np.isfinite(f.solve(b)).all()
    with pytest.raises(RuntimeError, match="have changed since it was made"):
        doubled.solve(b)


@pytest.mark.full(optimized=False)
def test_times_that_move_inside_an_inverse_give_the_new_matrix_or_are_refused(rng):
    t, b = np.linspace(0, 30, 300, dtype="f"), rng.normal(size=300).astype("f")
    inverse = so.inv(so.Kernel(so.kernels.Matern12(), t).add_diagonal(0.1))
    is_times = lambda a: a.shape == t.shape and a.dtype == t.dtype
    moved = lambda move: jax.tree.map(lambda a: move(a) if is_times(a) else a, inverse)
    a = np.exp(-2 * np.abs(t[:, None] - np.float64(t))) + 0.1 * np.eye(300)
    assert_allclose(moved(lambda t: 2 * t) @ b, np.linalg.solve(a, b), atol=1e-3)
    with pytest.raises(RuntimeError, match="have changed since it was made"):
        jax.block_until_ready(moved(lambda t: t + jnp.sin(9 * t)) @ b)


@pytest.mark.full(optimized=False)
def test_an_operator_whose_product_solves_can_be_solved_with():
    x, new, b = jnp.linspace(0, 10, 20), jnp.array([1.0, 4.0, 7.0]), jnp.arange(3.0)
    posterior = lambda s: so.GaussianProcess(so.kernels.RBF(s), x, 0.1).condition(jnp.sin(x))
    matrix = lambda s: jnp.eye(3) + s * jnp.tri(3)
    for build, solver in (
        (lambda s: posterior(s).covariance(new).add_diagonal(0.1), so.CG()),
        (lambda s: so.Function(lambda v: so.solve(so.Dense(matrix(s)), v), (3, 3)), so.GMRES()),
    ):
        slope = lambda solve, build=build: jax.value_and_grad(lambda s: solve(build(s)).sum())(1.0)
        expected = slope(lambda op: jnp.linalg.solve(op.to_dense(), b))
        assert_allclose(slope(lambda op: so.inv(op) @ b), expected, rtol=2e-3)
        assert_allclose(slope(functools.partial(so.solve, b=b, solver=solver)), expected, rtol=2e-3)


@pytest.mark.full(optimized=False)
def test_the_inverse_diagonal_of_unsymmetric_segments_plus_low_rank():
    x = so.Ragged.from_list([np.linspace(0, 9, n, dtype="f") for n in (30, 50)])
    roots = so.cholesky(so.Kernel(so.kernels.RBF(), x).add_diagonal(1.0))
    op = so.block_diag(roots) + so.LowRank(jnp.ones((80, 1)))
    expected = np.linalg.inv(np.asarray(op.to_dense(), float)).diagonal()
    assert_allclose(so.inv(op).diagonal(), expected, atol=1e-5)
