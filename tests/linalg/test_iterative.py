import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops.linalg._protocol.plan import CROSSOVER
from tests.operators.zoo import assert_close, rbf


def problem(n, dtype, rng, noise=0.01):
    x = rng.uniform(size=(n, 2)).astype(dtype)
    op = so.Kernel(so.kernels.RBF(0.3), x).add_diagonal(noise)
    return op, rbf(x, x, 0.3) + noise * np.eye(n)


@pytest.mark.full(optimized=False)
def test_accuracy_does_not_jump_at_the_crossover(dtype, rng):
    op, matrix = problem(CROSSOVER + 1, dtype, rng)
    b = rng.normal(size=len(op)).astype(dtype)
    for n, iterative in ((CROSSOVER, False), (CROSSOVER + 1, True)):
        x, info = so.solve(op[:n, :n], b[:n], return_info=True)
        expected = np.linalg.solve(matrix[:n, :n], b[:n])
        assert x.dtype == dtype
        assert (info.steps > 0) == iterative
        rtol = (1e-3, 1e-11)[dtype == np.float64]
        assert np.linalg.norm(np.asarray(x) - expected) < rtol * np.linalg.norm(expected)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("rank", [None, 8])
def test_the_standard_error_covers_the_truth(rank, dtype, rng):
    op, matrix = problem(300, dtype, rng)
    estimate = lambda key: so.logdet(op, key=key, solver=so.CG(rank=rank), return_info=True)
    values, info = jax.lax.map(estimate, jax.random.split(jax.random.key(0), 200))
    errors = np.abs(np.asarray(values) - np.linalg.slogdet(matrix)[1])
    assert 0.9 <= np.mean(errors < 2 * np.asarray(info.stderr)) <= 0.99


@pytest.mark.parametrize("rank", [0, None])
def test_a_krylov_space_that_ends_early(rank, x64, quick_compile, rng):
    u, key = rng.normal(size=(40, 1)), jax.random.key(1)

    def logdet(p):
        op = so.psd(so.Function(lambda v: p[0] * v + p[1] * u @ (u.T @ v), (40, 40)))
        return so.logdet(op, key=key, solver=so.CG(rank=rank, probes=2000), return_info=True)

    step, size = jax.jit(jax.value_and_grad(logdet, has_aux=True)), float((u**2).sum())
    (value, info), gradient = step(jnp.array([0.5, 0.0]))
    assert_close(value, 40 * np.log(0.5), 1e-13)
    assert_close(gradient[0], 80, 1e-13)
    (value, info), gradient = step(jnp.array([2.0, 1.0]))
    assert abs(value - 39 * np.log(2) - np.log(2 + size)) < 4 * info.stderr < 0.5
    np.testing.assert_allclose(gradient, [19.5 + 1 / (2 + size), size / (2 + size)], rtol=0.12)


def test_lanczos_quadrature_is_exact_on_a_diagonal(x64, quick_compile):
    # Every sign vector gives the same quadratic form, so all that is left is the quadrature.
    d = np.geomspace(1e-3, 1e3, 30)
    op = so.psd(so.Function(lambda v: 3 * d * v, (30, 30)))
    assert_close(
        so.logdet(op, key=jax.random.key(0), solver=so.CG(1e-9)), np.log(3 * d).sum(), 1e-9
    )


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("solver", [so.CG(1e-4, rank=4), so.GMRES(1e-4), so.Cholesky(), so.LU()])
def test_each_column_meets_its_own_tolerance(solver, quick_compile, rng):
    op, matrix = problem(60, np.float32, rng, noise=1.0)
    b = (rng.normal(size=(60, 5)) * [0, 1e-30, 1, 1e30, 1e-3]).astype("f")
    x, info = so.solve(op, b, solver=solver, return_info=True)
    residuals = np.linalg.norm(matrix @ np.asarray(x, float) - b, axis=0)
    assert np.all(residuals <= 1e-4 * np.linalg.norm(b.astype(float), axis=0))
    assert 0 < info.residual <= 1e-4
    assert not so.solve(op, 0 * b, solver=solver).any()


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("solver", [so.CG(rank=4), so.GMRES(restart=10), so.Cholesky(), so.LU()])
def test_derivatives_are_implicit(solver, x64, quick_compile, rng):
    x, y, w = rng.normal(size=(30, 2)), rng.normal(size=30), rng.normal(size=30)
    skew = np.triu(np.ones((30, 30)), 1) * 0.05 * isinstance(solver, so.GMRES | so.LU)

    def build(p):
        op = so.Kernel(lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / p[0]), x).add_diagonal(p[1])
        return op + skew if skew.any() else op

    def lazy(p):
        f = so.factorize(build(p), solver=solver)
        return w @ f.solve(p[2] * y) + f.inv_quad(y + p[2])

    def dense(p):
        inverse = jnp.linalg.inv(build(p).to_dense())
        return w @ inverse @ (p[2] * y) + (y + p[2]) @ inverse @ (y + p[2])

    def derivatives(f, p):
        scaled_gradient = lambda p, s: jax.grad(lambda p: s * f(p))(p) / s
        along = lambda s: jax.jvp(lambda p: scaled_gradient(p, s), (p,), (p[::-1],))
        return jax.lax.map(along, jnp.array([1e-30, 1.0, 1e30]))

    p = jnp.array([0.8, 1.5, 0.3])
    found, expected = (jax.jit(derivatives, static_argnums=0)(f, p) for f in (lazy, dense))
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-9)


@pytest.mark.full(optimized=False)
def test_the_stochastic_gradient_and_hessian_are_unbiased(x64, quick_compile, rng):
    x, y = rng.uniform(size=(40, 2)), rng.normal(size=40)

    def loss(p, **options):
        op = so.Kernel(so.kernels.Matern32(p[0]), x).add_diagonal(p[1])
        return sum(so.inv_quad_logdet(op, y, **options))

    def derivatives(**options):
        gradient = lambda p: jax.value_and_grad(loss)(p, **options)
        (value, first), (_, second) = jax.jvp(gradient, (jnp.array([0.3, 0.1]),), (jnp.ones(2),))
        return jnp.hstack([value, first, second])

    keys = jax.random.split(jax.random.key(0), 300)
    draws = jax.jit(jax.vmap(lambda key: derivatives(key=key, solver=so.CG(rank=5))))(keys)
    scores = (draws.mean(0) - jax.jit(derivatives)()) / (draws.std(0) / np.sqrt(len(keys)))
    assert np.abs(scores).max() < 4


@pytest.mark.full(optimized=False)
def test_each_member_has_its_own_probes_and_error(quick_compile, rng):
    op, _ = problem(40, np.float32, rng)
    values, info = so.logdet(
        so.stack([op, op]), key=jax.random.key(0), solver=so.CG(rank=2), return_info=True
    )
    assert values[0] != values[1]
    assert info.stderr.shape == info.steps.shape == info.converged.shape == (2,)


@pytest.mark.full(optimized=False)
def test_a_large_gaussian_process(rng):
    """Default settings above the crossover: the likelihood, then predictions from one factor."""
    n = CROSSOVER + 52
    x, new = rng.uniform(size=(n, 2)).astype("f"), rng.uniform(size=(5, 2)).astype("f")
    y = (np.sin(6 * x[:, 0]) + 0.1 * rng.normal(size=n)).astype("f")
    k, matrix, cross = so.kernels.RBF(0.3), rbf(x, x, 0.3) + 0.01 * np.eye(n), rbf(x, new, 0.3)
    solved = np.linalg.solve(matrix, np.column_stack([y, cross]))

    @jax.jit
    def fit(x, key):
        op = so.Kernel(k, x).add_diagonal(0.01)
        f = so.factorize(op, key=key)
        mean, variance = so.Kernel(k, new, x) @ f.solve(y), 1 - f.inv_quad(so.Kernel(k, x, new))
        return so.inv_quad_logdet(op, y, key=key, return_info=True), mean, variance

    ((inv_quad, logdet), info), mean, variance = fit(x, jax.random.key(0))
    assert info.steps > 0
    assert_close(inv_quad, y @ solved[:, 0], 1e-4)
    assert abs(logdet - np.linalg.slogdet(matrix)[1]) < 4 * info.stderr < 0.5
    assert_close(mean, cross.T @ solved[:, 0], 1e-3)
    np.testing.assert_allclose(variance, 1 - (cross * solved[:, 1:]).sum(0), atol=1e-5)


@pytest.mark.full(optimized=False)
def test_a_training_step_takes_linear_memory():
    def loss(lengthscale, x, y, key):
        op = so.Kernel(so.kernels.Matern52(lengthscale), x).add_diagonal(0.1)
        return sum(so.inv_quad_logdet(op, y, key=key))

    n = 100_000
    shapes = jax.ShapeDtypeStruct((n, 3), "f"), jax.ShapeDtypeStruct((n,), "f")
    step = jax.jit(jax.grad(loss)).lower(1.0, *shapes, jax.random.key(0)).compile()
    assert step.memory_analysis().temp_size_in_bytes < 16_000 * n


def test_variances_form_nothing_between_test_points():
    k, x = so.kernels.RBF(), jnp.linspace(0, 1, 20)

    def variances(new):
        f = so.factorize(so.Kernel(k, x).add_diagonal(0.1))
        return so.Kernel(k, new).diagonal() - f.inv_quad(so.Kernel(k, x, new))

    assert "1500x1500" not in jax.jit(variances).lower(jnp.zeros(1500)).as_text()


@pytest.mark.full(optimized=False)
def test_a_huge_general_operator_goes_to_gmres(rng):
    n = 100_000
    b = rng.normal(size=n).astype("f")
    x = np.asarray(so.solve(so.Function(lambda v: 3 * v - jnp.roll(v, 1), (n, n)), b))
    assert np.linalg.norm(3 * x - np.roll(x, 1) - b) < 1e-5 * np.linalg.norm(b)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_training_step_lowers_for_accelerators(platform):
    def loss(lengthscale, x, key):
        op = so.Kernel(so.kernels.RBF(lengthscale), x).add_diagonal(0.1)
        return sum(so.inv_quad_logdet(op, x[:, 0], key=key, throw=False))

    points = jax.ShapeDtypeStruct((5000, 3), "f")
    step = jax.export.export(jax.jit(jax.grad(loss)), platforms=[platform])
    assert step(1.0, points, jax.random.key(0)).platforms == (platform,)
