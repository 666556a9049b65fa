"""`so.inv`, against NumPy's inverse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.linalg.spectra import families, run, slope, value_and_slopes, with_spectrum
from tests.operators.zoo import Zoo, assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    ("name", "solver"),
    [("blocks", None), ("kronecker", None), ("batch", None), ("kernel", so.CG(rank=0))],
)
def test_inverse_and_derivatives(name, solver, x64, rng):
    build, matrix = families(np.float64)[name]
    expected = lambda t: np.linalg.inv(matrix(t))
    weights = rng.normal(size=expected(1).shape)
    inverse = lambda t: so.inv(build(t), solver=solver).to_dense()
    value, forward, gradient = value_and_slopes(inverse, weights)
    assert_close(value, expected(1), 1e-11)
    assert_close(forward, slope(expected), 1e-8)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-7)


@pytest.mark.full(optimized=False)
def test_check_operator(rng):
    build, matrix = Zoo(rng, np.float32).toeplitz(4, 4)
    so.testing.check_operator(so.inv(build()), np.linalg.inv(matrix))


@pytest.mark.full(optimized=False)
def test_an_inverse_inside_an_iterative_solve(x64, rng):
    a, b = rng.normal(size=(4, 4)) / 4 + np.eye(4), rng.normal(size=4)
    loss = lambda t: b @ so.solve(so.inv(t * a).add_diagonal(1.0), b, solver=so.GMRES(restart=4))
    expected = lambda t: b @ np.linalg.solve(np.linalg.inv(t * a) + np.eye(4), b)
    assert_close(run(jax.grad(loss), 1.0), slope(expected), 1e-8)


@pytest.mark.full(optimized=False)
def test_large_structures_stay_cheap_and_psd(x64, rng):
    n = 100_000
    u, b = rng.normal(size=(n, 1)), rng.normal(size=n)

    def results(u, b):
        op = so.LowRank(u).add_diagonal(2.0)
        inverse = so.inv(op)
        assert inverse.is_psd and so.inv(inverse).is_psd and type(so.inv(inverse)) is type(op)
        blocks = so.inv(so.block_diag(so.repeat(so.Toeplitz([2.0, 1.0]), n)))
        assert blocks.is_symmetric and not blocks.is_psd
        root = so.sqrt(inverse)
        products = inverse @ b, root @ (root @ b)
        return products, so.solve(inverse, b), so.logdet(inverse), blocks.trace()

    products, solution, logdet, trace = run(results, u, b)
    u = u[:, 0]
    assert_close(np.array(products), [(b - u * (u @ b) / (2 + u @ u)) / 2] * 2, 1e-10)
    assert_close(solution, 2 * b + u * (u @ b), 1e-12)
    assert_close(logdet, -(n - 1) * np.log(2) - np.log(2 + u @ u), 1e-12)
    assert_close(trace, n * 4 / 3, 1e-12)


@pytest.mark.full(optimized=False)
def test_failures_raise_under_jit_and_grad():
    gradient = jax.jit(jax.grad(lambda a: (so.inv(so.psd(a)) @ jnp.ones(2)).sum()))
    for a, message in [(np.ones((2, 2)), "not positive definite"), (np.eye(2) * np.nan, "finite")]:
        with pytest.raises(RuntimeError, match=message):
            jax.block_until_ready(gradient(a))
    inverse = lambda a: so.inv(so.psd(a), solver=so.CG(max_steps=1, rank=0))
    with pytest.raises(RuntimeError, match="not converged"):
        loss = lambda a: (inverse(a) @ jnp.ones(3)).sum()
        jax.block_until_ready(run(jax.grad(loss), with_spectrum([1.0, 10, 100])))


@pytest.mark.full(optimized=False)
def test_failed_members_are_nan_without_throw():
    def results():
        singular = [so.Diagonal([1.0, 0.0]), jnp.ones((2, 2)), so.Zero(2, 2)]
        batch = so.stack([2 * so.Identity(2), *singular])
        inverse, info = so.inv(batch, return_info=True, throw=False)
        return inverse @ jnp.ones(2), info.converged

    product, converged = run(results)
    assert converged.tolist() == [True, False, False, False]
    assert (product[0] == 0.5).all() and np.isnan(product[1:]).all()


def test_bad_arguments():
    with pytest.raises(ValueError, match="square for inv"):
        so.inv(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"37\.3 GiB"):
        so.inv(so.Toeplitz(np.ones(100_000)), solver=so.LU())
