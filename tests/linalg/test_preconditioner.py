"""The neighbours in CG's preconditioner: they save steps, and change no answer's meaning."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial

import structops as so
from structops.linalg._structures.iterative.preconditioner import preconditioner_for

N, RANK = 1100, 256  # Just large enough for neighbours, and the default rank at that size.


def points(n=N, d=2):
    x = np.random.default_rng(0).uniform(size=(n, d)).astype("f")
    x[-20:] = x[:20]
    return x


def kernel(x, lengthscale, noise, variance=1.0):
    return so.Kernel(so.kernels.Matern32(lengthscale, variance), x).add_diagonal(noise)


def dense(x, lengthscale, noise):
    r = scipy.spatial.distance.cdist(x, x) * 3**0.5 / lengthscale
    return (1 + r) * np.exp(-r) + noise * np.eye(len(x))


@pytest.mark.full
def test_each_member_chooses_and_its_three_uses_agree(x64):
    """Neighbours with one block of pivots, neighbours with all of them, and pivots alone."""
    x, cases = points().astype(float), np.array([[0.04, 0.01], [0.3, 1e-4], [0.3, 0.5]])

    def parts(case):
        p = preconditioner_for(kernel(x, *case), None, x.dtype, neighbors=True)
        root = p.color(jnp.eye(N))
        return root, p.solve(root), p.logdet, p.has_neighbors, p.w.any(axis=1).sum()

    roots, solved, logdets, chosen, ranks = jax.jit(jax.vmap(parts))(cases)
    assert chosen.tolist() == [True, True, False]
    assert ranks[0] <= RANK // 2 < min(ranks[1:])
    for case, root, s, logdet in zip(
        cases, np.array(roots), np.array(solved), logdets, strict=True
    ):
        np.testing.assert_allclose(root.T @ s, np.eye(N), atol=1e-8)
        np.testing.assert_allclose(logdet, 2 * np.linalg.slogdet(root)[1], rtol=1e-10)
        spectrum = np.linalg.eigvalsh(s.T @ dense(x, *case) @ s)
        assert spectrum[-1] / spectrum[0] < 10


@pytest.mark.full(optimized=False)
def test_a_short_lengthscale_takes_few_steps_in_any_units_and_bad_input_fails(rng):
    x, y = points(), rng.normal(size=N).astype("f")
    a = dense(x, 0.05, 0.01)

    @jax.jit
    def run(x, noise, variance):
        op, options = kernel(x, 0.05, noise * variance, variance), {"throw": False}
        options |= {"key": jax.random.key(0), "solver": so.CG(), "return_info": True}
        return so.inv_quad_logdet(op, y, **options)

    for variance in (1.0, 1e-12, 1e12):
        (inv_quad, logdet), info = run(x, 0.01, variance)
        assert info.steps <= 8
        np.testing.assert_allclose(inv_quad * variance, y @ np.linalg.solve(a, y), rtol=1e-3)
        expected = np.linalg.slogdet(a)[1] + N * np.log(variance)
        assert abs(logdet - expected) < 4 * info.stderr < 10
    for bad in (run(jnp.asarray(x).at[7].set(jnp.nan), 0.01, 1.0), run(x, -0.01, 1.0)):
        assert np.isnan(bad[0]).all() and not bad[1].converged


@pytest.mark.full
def test_the_error_bar_covers_and_the_gradient_is_unbiased():
    keys = jax.random.split(jax.random.key(0), 40)

    @jax.jit
    def estimates(x, lengthscale, noise):
        def logdet(noise, key):
            op = kernel(x, lengthscale, noise)
            return so.logdet(op, key=key, solver=so.CG(), return_info=True)

        return jax.vmap(jax.value_and_grad(logdet, has_aux=True), (None, 0))(noise, keys)

    for features, lengthscale, noise in [(2, 0.05, 0.01), (2, 0.3, 3e-4), (4, 0.5, 0.003)]:
        x = points(d=4) * (np.arange(4) < features)
        a = dense(x, lengthscale, noise)
        (values, info), slopes = estimates(x, lengthscale, noise)
        scores = (values - np.linalg.slogdet(a)[1]) / info.stderr
        assert np.mean(np.abs(scores) < 2) >= 0.85 and np.sqrt(np.mean(scores**2)) > 0.5
        assert abs(slopes.mean() - np.trace(np.linalg.inv(a))) < 4 * slopes.std() / len(keys) ** 0.5


@pytest.mark.full
def test_a_stored_matrix_with_its_noise_inside_takes_fewer_steps(rng):
    x, y = points(), rng.normal(size=N).astype("f")

    def run(a, rank):
        options = {"key": jax.random.key(0), "solver": so.CG(rank=rank), "return_info": True}
        return so.inv_quad_logdet(so.psd(a.astype("f")), y, **options)

    for a in (dense(x, 0.05, 0.01), dense(x, 1.0, 0.01), np.cov(rng.normal(size=(N, 2 * N)))):
        ((inv_quad, logdet), info), (_, plain) = run(a, None), run(a, RANK)
        assert info.steps <= plain.steps, (info, plain)
        np.testing.assert_allclose(inv_quad, y @ np.linalg.solve(a, y), rtol=1e-3)
        assert abs(logdet - np.linalg.slogdet(a)[1]) < 4 * info.stderr


@pytest.mark.full
def test_a_file_without_neighbours_loads(rng):
    """A rank that is given has the leaves of version 1."""
    x, y, file = points(), rng.normal(size=N).astype("f"), io.BytesIO()
    eqx.tree_serialise_leaves(file, so.factorize(kernel(x, 0.05, 0.1), solver=so.CG(rank=RANK)))
    like = jax.eval_shape(lambda: so.factorize(kernel(x + 1, 1.0, 1.0), solver=so.CG()))
    found = so.load(io.BytesIO(file.getvalue()), like).solve(y)
    np.testing.assert_allclose(found, np.linalg.solve(dense(x, 0.05, 0.1), y), atol=2e-3)


def test_an_operator_with_quick_products_is_not_searched():
    op = so.kron(*[so.psd(jnp.eye(40) + 1)] * 2).add_diagonal(jnp.ones(1600))
    made = jax.eval_shape(lambda: preconditioner_for(op, None, op.dtype, neighbors=True))
    assert made.innovations is None
