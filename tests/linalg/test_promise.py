"""Inputs that are easy to get silently wrong, or to refuse without need."""

import io
import itertools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

import structops as so
from structops._core.arrays import full_precision
from structops.linalg._protocol.plan import CROSSOVER
from structops.linalg._structures.iterative import factor
from structops.linalg._structures.iterative.dense_pass import dense_pass
from tests.linalg.routes import definite, quick_jit, rbf
from tests.linalg.series import matrix
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
N, KEY, norm = CROSSOVER + 1, jax.random.key(0), np.linalg.norm


def noisy(x, noise, lengthscale=1.0):
    return so.Kernel(so.kernels.RBF(lengthscale), x).add_diagonal(noise)


@pytest.mark.full
def test_the_default_falls_back_and_an_inverse_goes_direct(rng):
    x, b = rng.uniform(0, 4.5, (N, 2)).astype("f"), rng.normal(size=N).astype("f")
    op, a = noisy(x, 1e-4, 0.1), rbf(x / np.float64(0.1)) + 1e-4 * np.eye(N)
    inverse = np.linalg.inv(a)
    found, diagonal = quick_jit(lambda op, b: (so.solve(op, b), so.inv(op).diagonal()))(op, b)
    assert norm(found - inverse @ b) < 1e-2 * norm(inverse @ b)
    np.testing.assert_allclose(diagonal, np.diag(inverse), rtol=2e-2)


@pytest.mark.full(optimized=False)
def test_a_kept_iteration_takes_many_quadratic_forms_directly(rng):
    x, b = rng.uniform(0, 4.5, (N, 2)).astype("f"), rng.normal(size=(N, 200)).astype("f")
    solved = np.linalg.solve(rbf(x.astype(float)) + 0.1 * np.eye(N), b)

    def total(noise):
        values, info = so.factorize(noisy(x, noise)).inv_quad(b, return_info=True)
        return values.sum(), (values, info)

    slope, (values, info) = jax.jit(jax.grad(total, has_aux=True))(0.1)
    np.testing.assert_allclose(values, np.sum(b * solved, 0), rtol=1e-3)
    np.testing.assert_allclose(slope, -np.sum(solved**2), rtol=1e-3)
    assert info.converged and info.steps == 0 and 0 < info.residual < 1e-3


@pytest.mark.full
def test_a_smooth_kernel_with_tiny_noise_in_float64(rng, x64):
    x, b = rng.uniform(0, 5, (2500, 2)), rng.normal(size=2500)
    r = 5**0.5 * cdist(x, x)
    a = (1 + r + r**2 / 3) * np.exp(-r) + 1e-8 * np.eye(2500)
    found = quick_jit(so.solve)(so.Kernel(so.kernels.Matern52(), x).add_diagonal(1e-8), b)
    assert norm(a @ found - b) < 1e-4 * norm(b)


@pytest.mark.full
def test_two_tight_clusters_are_solved_as_well_as_by_cholesky(rng):
    solve = quick_jit(lambda x, b: so.solve(noisy(x, 1e-3), b, return_info=True))
    for centre in (7 / 8**0.5, 7 * np.eye(8)[0], 7):
        x = (0.1 * rng.normal(size=(N, 8)) + centre * rng.choice([-1, 1], (N, 1))).astype("f")
        a, b = rbf(x) + 1e-3 * np.eye(N), rng.normal(size=N).astype("f")
        found, info = solve(x, b)
        assert norm(a @ np.asarray(found) - b) / norm(b) < min(2 * info.residual, 1e-2)


@pytest.mark.full
def test_many_fourier_features_with_noise_as_a_vector(rng, unoptimised):
    x, y = rng.uniform(0, 5, (4000, 2)), rng.normal(size=4000).astype("f")
    u = (np.cos(x @ rng.normal(size=(2, 200)) + rng.uniform(0, 2 * np.pi, 200)) / 10).astype("f")
    basis, sizes, _ = np.linalg.svd(u.astype(float), full_matrices=False)
    expected = (y - basis @ (basis.T @ y * sizes**2 / (sizes**2 + 3e-3))) / 3e-3
    found = quick_jit(so.solve)(so.LowRank(u).add_diagonal(jnp.full(4000, 3e-3)), y)
    assert norm(found - expected) < 1e-3 * norm(expected)


def test_only_the_default_plans_a_dense_matrix(cpu_only):
    x = jax.ShapeDtypeStruct((N, 2), "f")

    def text(solver):
        return jax.jit(lambda x: so.solve(noisy(x, 0.1), x, solver=solver)).lower(x).as_text()

    assert f"<{N}x{N}x" in text(None)
    assert f"<{N}x{N}x" not in text(so.CG())


@pytest.mark.full
def test_the_error_bar_covers_the_truth_at_every_noise(rng):
    x = rng.uniform(0, 5, (N, 2)).astype("f")
    a = rbf(x)
    values = np.linalg.eigvalsh(a)

    @quick_jit
    def estimate(noise, key):
        both = lambda s: so.logdet(noisy(x, s), key=key, return_info=True)
        return jax.value_and_grad(both, has_aux=True)(noise)

    for noise in (1e-3, 1e-4, 3e-5):
        found = [estimate(noise, key) for key in jax.random.split(KEY, 10)]
        truth = np.log(values + noise).sum()
        assert sum(abs(v - truth) < 2 * info.stderr for (v, info), _ in found) >= 9
        # At the least noise, rounding takes SciPy's own float32 factor 1% from the true slope.
        lower = scipy.linalg.cholesky((a + noise * np.eye(N)).astype("f"), lower=True)
        scipys = norm(scipy.linalg.lapack.dtrtri(lower, lower=True)[0]) ** 2
        slope = np.sum(1 / (values + noise))
        allowed = max(1e-2, 1.5 * abs(scipys / slope - 1))
        assert_close(np.mean([g for _, g in found]), slope, allowed)


@pytest.mark.full
@pytest.mark.parametrize(
    ("features", "width", "noise"), [(2, 5, 0.01), (1, 30, 0.1)], ids=["skewed", "rounded"]
)
def test_the_error_bar_covers_with_a_nearly_exact_preconditioner(features, width, noise, rng):
    x = rng.uniform(0, width, (N, features)).astype("f")
    estimate = lambda x, key: so.logdet(noisy(x, noise), key=key, solver=so.CG(), return_info=True)
    keys = jax.random.split(KEY, 100)
    found, info = quick_jit(lambda x: jax.lax.map(lambda key: estimate(x, key), keys))(x)
    truth = np.linalg.slogdet(rbf(x) + noise * np.eye(N))[1]
    assert np.mean(abs(np.asarray(found) - truth) < 2 * info.stderr) >= 0.9


@pytest.mark.full
def test_cg_alone_covers_the_truth_until_it_refuses(rng):
    x = rng.uniform(0, 3, (400, 2)).astype("f")
    values, solver = np.linalg.eigvalsh(rbf(x)), so.CG(max_steps=200)
    options = {"solver": solver, "return_info": True, "throw": False}
    estimate = quick_jit(lambda noise, key: so.logdet(noisy(x, noise), key=key, **options))
    for noise in np.geomspace(1, 1e-7, 15, dtype="f"):
        found = [estimate(noise, key) for key in jax.random.split(KEY, 20)]
        truth = np.log(values + noise).sum()
        assert sum(abs(v - truth) > 2 * info.stderr for v, info in found) <= 2, noise
        assert noise < 1e-3 or all(info.converged for _, info in found)


@pytest.mark.full
def test_cg_with_neighbours_covers_the_truth(rng):
    x, y = rng.uniform(0, 4, (1100, 2)).astype("f"), rng.normal(size=1100).astype("f")
    options = {"solver": so.CG(max_steps=100), "return_info": True, "throw": False}

    @quick_jit
    def estimate(lengthscale, noise, key):
        op = so.Kernel(so.kernels.Matern52(lengthscale), x).add_diagonal(noise)
        return so.inv_quad_logdet(op, y, key=key, **options)

    covered, keys = [], iter(jax.random.split(KEY, 48))
    for lengthscale, noise in itertools.product((0.05, 0.15, 0.4), (1e-3, 1e-5)):
        r = 5**0.5 * cdist(x, x) / lengthscale
        lower = np.linalg.cholesky((1 + r + r**2 / 3) * np.exp(-r) + noise * np.eye(1100))
        form = norm(scipy.linalg.solve_triangular(lower, y, lower=True)) ** 2
        for key in itertools.islice(keys, 8):
            (inv_quad, value), info = estimate(lengthscale, noise, key)
            assert info.converged or (lengthscale, noise) == (0.4, 1e-5)  # That one may refuse.
            if info.converged:
                assert abs(inv_quad - form) < 1e-2 * form
                covered.append(abs(value - 2 * np.log(np.diag(lower)).sum()) < 2 * info.stderr)
    assert np.mean(covered) >= 0.9


def test_rounding_that_adds_up_on_a_regular_grid_has_an_error_bar():
    t = np.arange(250, dtype="f")
    graph = so.neighbors(t, 8)

    @quick_jit
    def logdets(a, lengthscale):
        kernel = so.Kernel(so.kernels.Matern32(lengthscale), t)
        ops = so.psd(a), so.vecchia(kernel, graph)
        found = [so.logdet(op, return_info=True) for op in ops]
        return *found, so.factorize(ops[1]).logdet(return_info=True)

    for lengthscale in (5.0, 30.0, 45.0, 50.0, 55.0, 60.0):
        a = matrix("32", (lengthscale, 1), t)
        systems = [[*row[row >= 0], i] for i, row in enumerate(np.asarray(graph.indices))]
        vecchia = sum(2 * np.log(np.linalg.cholesky(a[np.ix_(s, s)])[-1, -1]) for s in systems)
        truths = np.linalg.slogdet(a)[1], vecchia, vecchia
        for (value, info), truth in zip(logdets(a, lengthscale), truths, strict=True):
            assert abs(value - truth) < max(2 * info.stderr, 0.005 * 250)
            assert lengthscale > 5 or info.stderr == 0


@pytest.mark.full
def test_the_filter_has_an_error_bar_on_a_fine_grid(unoptimised):
    t = np.arange(300, dtype="f")
    run = quick_jit(lambda k: so.logdet(so.Kernel(k, t), return_info=True))
    for lengthscale in (5.0, 20.0, 30.0, 35.0, 38.0):
        value, info = run(so.kernels.Matern52(lengthscale))
        error = abs(value - np.linalg.slogdet(matrix("52", (lengthscale, 1), t))[1])
        assert error < max(2 * info.stderr, 0.001 * 300)
        assert (info.stderr == 0) == (lengthscale == 5)


def test_a_quadratic_form_takes_one_substitution_unless_in_doubt(rng, cpu_only):
    x, b = rng.uniform(0, 5, (50, 1)).astype("f"), rng.normal(size=(50, 7)).astype("f")
    forms = jax.jit(lambda f: f.inv_quad(b, throw=False))
    f = so.factorize(noisy(x, 0.1))
    assert_close(forms(f), np.sum(b * np.linalg.solve(rbf(x) + 0.1 * np.eye(50), b), 0), 1e-4)
    program = forms.lower(f).compile().as_text()
    assert program[program.index("ENTRY") :].count('custom_call_target="lapack_strsm') == 1


@pytest.mark.full
def test_a_nearly_singular_segment_has_an_error_bar(rng, unoptimised):
    x = rng.uniform(0, 2, (250, 2)).astype("f")
    a = rbf(x[:200]) + 5e-6 * np.eye(200)
    points, y = (so.Ragged.from_lengths(v, np.array([200, 50])) for v in (x, np.sin(x[:, 0])))
    noise = np.array([[5e-6], [0.1]], "f")
    both = quick_jit(lambda op, y: so.inv_quad_logdet(op, y, return_info=True))
    (_, values), info = both(noisy(points, noise), y)
    assert abs(values[0] - np.linalg.slogdet(a)[1]) < 2 * info.stderr[0]
    assert info.stderr[1] == 0


def test_the_dense_pass_is_exact_and_checked(rng):
    x, y = rng.uniform(0, 5, (40, 1)), rng.normal(size=(40, 2)).astype("f") * np.float32([1e20, 0])
    a, signs = rbf(x) + 0.1 * np.eye(40), rng.choice([-1, 1], (40, 3)).astype("f")
    run = jax.jit(full_precision(lambda a: dense_pass(so.Dense(a), y, signs)))
    (solved, partners, value), report = run(a.astype("f"))
    assert report.status == 0 and report.residual < 1e-5
    assert_close(solved[:, :2] / 1e20, np.linalg.solve(a, y) / 1e20, 1e-4)
    assert_close(np.linalg.cholesky(a).T @ np.asarray(partners[:, 2:]), signs, 1e-4)
    assert_close(value, np.linalg.slogdet(a)[1], 1e-5)
    for wrong in (rbf(x), a - np.eye(40), a * np.nan, np.eye(40) + np.eye(40, k=1) / 2):
        assert run(wrong.astype("f"))[1].status > 0


@pytest.mark.full
def test_a_tiny_schur_pivot_has_a_finite_gradient(unoptimised):
    eye, corner = so.Identity(280), so.Diagonal(jnp.full(280, 3.0))
    grid = lambda d: so.block([[so.Diagonal(d), eye], [eye, corner]])
    loss = lambda d: sum(so.inv_quad_logdet(grid(d), jnp.ones(560)))
    d = np.where(np.arange(280) == 3, 1e-20, 1).astype("f")
    assert_close(quick_jit(jax.grad(loss))(d), 3 / (3 * d - 1) - 4 / (3 * d - 1) ** 2, 1e-5)


@pytest.mark.full
def test_low_rank_with_tiny_noise(rng, unoptimised):
    u, noise = rng.normal(size=(600, 5)).astype("f"), rng.uniform(1e-7, 2e-7, 600).astype("f")
    y = (u @ rng.normal(size=5) + noise**0.5 * rng.normal(size=600)).astype("f")
    gram = u.astype(float) @ u.T.astype(float)
    found = quick_jit(so.solve)(so.LowRank(u).add_diagonal(noise), y)
    expected = np.linalg.solve(gram + np.diag(noise), y)
    assert norm(found - expected) < 1e-2 * norm(expected)

    def parts(noise):
        lower = so.cholesky(so.LowRank(u).add_diagonal(noise))
        return jnp.stack([2 * so.logdet(lower), jnp.sum(so.solve(lower, y) ** 2)])

    inverse = np.linalg.inv(gram + 1e-6 * np.eye(600))
    slopes = quick_jit(jax.jacrev(parts))(np.float32(1e-6))
    np.testing.assert_allclose(slopes, [np.trace(inverse), -(norm(inverse @ y) ** 2)], rtol=1e-2)


@pytest.mark.full(optimized=False)
def test_the_residual_comes_from_exact_distances(rng):
    x = (0.1 * rng.normal(size=(300, 8)) + 2.4 * rng.choice([-1, 1], (300, 1))).astype("f")
    a, b = rbf(x) + 1e-3 * np.eye(300), rng.normal(size=300).astype("f")
    found, info = so.solve(noisy(x, 1e-3), b, solver=so.CG(), return_info=True)
    assert norm(a @ np.asarray(found) - b) / norm(b) < min(2 * info.residual, 3e-3)


def test_a_failing_inverse_raises_every_time():
    inverse = so.inv(noisy(jnp.linspace(0, 9, 40), 1e-3), solver=so.CG(max_steps=2, rank=0))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="not converged"):
            jax.block_until_ready(inverse @ jnp.arange(40.0))


def test_a_large_grid_with_small_noise():
    x = np.linspace(0, 1, 300, dtype="f")
    k, values = so.Kernel(so.kernels.RBF(0.2), x), np.linalg.eigvalsh(rbf(x[:, None] / 0.2))
    op, y = so.kron(k, k).add_diagonal(3e-3), np.random.default_rng(0).normal(size=90_000)
    (_, value), info = so.inv_quad_logdet(op, y.astype("f"), return_info=True)
    assert abs(value - np.log(np.outer(values, values) + 3e-3).sum()) < min(info.stderr, 100)


def test_the_root_of_a_posterior_covariance(dtype, rng):
    x, new = rng.uniform(0, 5, (200, 1)), rng.uniform(0, 5, (60, 1))
    k, noise = rbf(np.vstack([x, new])).astype(dtype), 1e-2 if dtype == np.float32 else 1e-6
    cross, eye = k[:200, 200:], np.eye(200, dtype=dtype)
    posterior = k[200:, 200:] - cross.T @ scipy.linalg.solve(k[:200, :200] + noise * eye, cross)
    for jitter in (0, 1e3 * np.finfo(dtype).eps):
        a = posterior + jitter * eye[:60, :60]
        root = np.asarray(so.sqrt(a).to_dense(), float)
        assert np.abs(root @ root - a).max() < 100 * np.finfo(dtype).eps
    with pytest.raises(RuntimeError, match="not positive semi") as error:
        so.sqrt(posterior - noise / 10 * eye[:60, :60])
    assert ("float64" in str(error.value)) == (dtype == np.float32)


@pytest.mark.full
def test_a_product_of_toeplitz_matrices_can_be_factorised():
    def total(column):
        t = so.Toeplitz(column)
        return so.solve(so.psd(t @ t), jnp.ones(50), solver=so.Cholesky()).sum()

    column = np.exp(-np.arange(50.0))
    expected = norm(np.linalg.solve(scipy.linalg.toeplitz(column), np.ones(50))) ** 2
    assert_close(total(column), expected, 1e-5)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(np.stack([column, 2 * column]))
    assert_close(values, [expected, expected / 4], 1e-5)
    assert_close(slopes[0] @ column, -2 * expected, 1e-4)


@pytest.mark.parametrize(
    "call", [so.logdet, lambda op: so.logdet(op, key=KEY, solver=so.CG())], ids=["direct", "cg"]
)
def test_a_vmap_past_the_memory_limit_takes_turns(call):
    slope, x = jax.grad(lambda noise, x: call(noisy(x, noise))), jnp.zeros((1000, 2000, 2))
    with warnings.catch_warnings(action="error"):
        text = jax.jit(jax.vmap(slope, (None, 0))).lower(0.1, x).as_text()
    assert "<1000x2000x2000x" not in text and "<1000x2000x384x" not in text
    # Inside a `jit` it can't be seen in time, and the results are right at the cost of memory.
    with pytest.warns(UserWarning, match=r"1,000 .* GiB .*batch_size="):
        jax.eval_shape(jax.vmap(jax.jit(slope), (None, 0)), 0.1, x)


def test_members_that_take_turns_have_their_values_gradients_and_failures(rng):
    x, solver = rng.normal(size=(3, 40, 1)).astype("f"), so.Cholesky(max_bytes=2 * 40 * 40 * 4)
    logdet = lambda noise, x: so.logdet(noisy(x, noise), solver=solver)
    both = jax.jit(jax.vmap(jax.value_and_grad(logdet)))
    spectra = np.linalg.eigvalsh([rbf(points) for points in x]) + 0.5
    expected = np.log(spectra).sum(1), (1 / spectra).sum(1)
    assert_close(np.stack(both(np.full(3, 0.5, "f"), x)), np.stack(expected), 1e-5)
    with pytest.raises(RuntimeError, match="not positive definite"):
        jax.block_until_ready(both(np.float32([0.5, -1, 0.5]), x))


def test_many_columns_go_in_chunks(monkeypatch, rng):
    monkeypatch.setattr(factor, "MAX_BYTES", 8 * 31 * 4 * 3)
    x, b = rng.normal(size=(31, 1)).astype("f"), rng.normal(size=(31, 7)).astype("f")
    found = so.solve(noisy(x, 1.0), b, solver=so.CG(rank=0))
    assert_close(found, np.linalg.solve(rbf(x) + np.eye(31), b), 1e-4)


def test_a_tiny_divisor_has_a_finite_gradient():
    slope = jax.grad(lambda d: so.solve(so.Diagonal(d), jnp.ones(2))[0])(jnp.array([2.0, 1e-20]))
    assert slope.tolist() == [-0.25, 0]


def test_a_keyed_factorisation_can_be_saved():
    make = lambda key: so.factorize(noisy(jnp.arange(9.0), 0.1), key=key, solver=so.CG(rank=0))
    saved, file = make(KEY), io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    assert eqx.tree_deserialise_leaves(file, make(jax.random.key(1))).logdet() == saved.logdet()


@pytest.mark.full(optimized=False)
def test_lu_solves_a_definite_matrix_in_any_units_where_cholesky_does(rng):
    solve = jax.jit(lambda a, b: so.solve(a, b, return_info=True, throw=False))
    solved = 0
    for cond in np.geomspace(1e6, 3e7, 40):
        a = definite(100, rng, cond, True)[0].astype("f")
        b = a @ (rng.normal(size=100) / np.sqrt(np.diag(a))).astype("f")
        x, info = solve(a, b)
        if scipy.linalg.lapack.spotrf(a)[1] == 0:
            assert info.converged and norm(np.float64(a) @ x - b) < 1e-2 * norm(b)
            solved += 1
    assert solved > 20

    u = rng.normal(size=(100, 60)).astype("f")
    assert not solve(u @ u.T, b)[1].converged  # It is singular, and b is outside its range.
    assert not solve(-u @ u.T, u[:, 0])[1].converged


def test_lu_takes_no_residual_that_rounds_to_zero_by_chance(rng):
    u, b = rng.normal(size=(2, 2000, 2, 1)).astype("f")
    a = u * u.mT
    x, info = so.solve(a, b, return_info=True, throw=False)
    good, r = np.asarray(info.converged), np.float64(a) @ np.float64(x) - b
    residuals = [norm(r / s, axis=(1, 2)) / norm(b / s, axis=(1, 2)) for s in (1, abs(u))]
    assert np.all(np.minimum(*residuals)[good] < 0.1)


def test_the_derivative_of_a_singular_solve_is_held_to_its_residual(rng):
    u = rng.normal(size=(100, 60)).astype("f")
    a, inside, outside = u @ u.T, u[:, 1], rng.normal(size=100).astype("f")
    pullback = jax.jit(lambda v: jax.grad(lambda b: v @ so.solve(a, b))(u[:, 0]))
    assert norm(np.float64(a) @ pullback(inside) - inside) < 1e-2 * norm(inside)
    with pytest.raises(RuntimeError, match="singular"):
        jax.block_until_ready(pullback(outside))
    _, tangent = jax.jvp(lambda b: so.solve(a, b, throw=False), (inside,), (outside,))
    assert np.isnan(tangent).all()


@pytest.mark.parametrize("form", [so.Banded.to_dense, lambda band: band])
def test_the_derivative_of_a_doubtful_cholesky_solve_is_held_to_its_residual(form):
    diagonal = np.float32([1, *[2] * 18, 1 + 2**-22])  # The constant is a null vector, nearly.
    band = so.Banded([diagonal, -1.0, -1.0], [0, 1, -1])
    a, op = np.float64(band.to_dense()), so.psd(form(band) * 0.3)
    inside = np.float32(a @ np.cos(np.arange(20)))
    pullback = jax.jit(lambda v: jax.grad(lambda b: v @ so.solve(op, b, throw=False))(inside))
    assert norm(0.3 * a @ pullback(inside) - inside) < 1e-2 * norm(inside)
    assert np.isnan(pullback(np.ones(20, "f"))).all()


@pytest.mark.parametrize("join", [so.kron, lambda a, b: a @ b], ids=["kron", "product"])
def test_a_singular_factor_is_judged_by_the_residual_of_the_whole(join, rng):
    diagonal = np.float32([1, *[2] * 18, 1 + 2**-22])
    first = np.float32(0.3) * (np.diag(diagonal) - np.eye(20, k=1) - np.eye(20, k=-1)).astype("f")
    solve = jax.jit(lambda op, b: so.solve(op, b, return_info=True, throw=False))
    for cond in (1e6, 1.5):
        op = join(so.psd(first), so.Dense(definite(20, rng, cond, cond > 10)[0].astype("f")))
        a = np.float64(op.to_dense())
        inside = np.float32(first @ rng.normal(size=(20, len(a) // 20))).ravel()
        x, info = solve(op, inside)
        assert not info.converged or norm(a @ x - inside) < 0.1 * norm(inside)
    assert info.converged

    u = rng.normal(size=(20, 12)).astype("f")
    assert not solve(join(so.Dense(u @ u.T), so.Dense(np.eye(20, dtype="f"))), 0 * x)[1].converged


@pytest.mark.full(optimized=False)
def test_a_singular_base_that_a_solve_misses_leaves_the_fallback_its_derivatives(rng):
    u, v = rng.normal(size=(40, 38)).astype("f"), rng.normal(size=(80, 4)).astype("f")
    op = so.block_diag(u @ u.T, np.eye(40, dtype="f")) + so.LowRank(v)
    assert "Woodbury" in so.explain(op)
    b, tangent = np.repeat(np.float32([0, 1]), 40), rng.normal(size=80).astype("f")
    found = jax.jit(lambda op: jax.jvp(lambda b: so.solve(op, b), (b,), (tangent,))[1])(op)
    expected = np.linalg.solve(np.float64(op.to_dense()), tangent)
    assert norm(found - expected) < 1e-3 * norm(expected)
