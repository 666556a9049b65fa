import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
X, KEY = np.linspace(0, 10, 80, dtype="f"), jax.random.key(0)


def kernel(noise):
    return so.Kernel(so.kernels.Matern32(), X).add_diagonal(noise)


def test_a_general_matrix_gets_a_general_method(dtype, rng):
    a, b = rng.normal(size=(5, 5)).astype(dtype), rng.normal(size=5).astype(dtype)
    assert_close(so.solve(a, b), np.linalg.solve(a, b), 500 * np.finfo(dtype).eps)
    assert_close(so.logdet(a), np.linalg.slogdet(a)[1], 500 * np.finfo(dtype).eps)


def test_units_are_not_singularity(rng):
    a, scale = rng.normal(size=(6, 6)), np.geomspace(1e-8, 1e8, 6)
    a = scale[:, None] * (a @ a.T + np.eye(6)) * scale
    for op in (so.Dense(a), so.psd(a)):
        np.testing.assert_allclose(so.solve(op, scale), np.linalg.solve(a, scale), rtol=1e-4)


@pytest.mark.parametrize("solver", [None, so.CG(rank=4)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_failures_raise_also_after_good_calls(transform, solver):
    f = transform(lambda noise: so.logdet(kernel(noise), key=KEY, solver=solver))
    for _ in range(2):
        assert np.isfinite(f(1.0))
    with pytest.raises(RuntimeError, match=r"not positive definite.*solver=so\.LU\(\)"):
        f(-0.5).block_until_ready()
    with pytest.raises(RuntimeError, match="non-finite"):
        f(np.nan).block_until_ready()


def test_one_bad_member_raises_under_vmap():
    f = jax.jit(jax.vmap(jax.grad(lambda noise: so.solve(kernel(noise), X).sum())))
    assert np.isfinite(f(jnp.array([1.0, 2.0]))).all()
    with pytest.raises(RuntimeError, match="not positive definite"):
        f(jnp.array([1.0, -0.5])).block_until_ready()


def test_factorize_itself_raises():
    with pytest.raises(RuntimeError, match="not positive definite"):
        jax.block_until_ready(jax.jit(lambda noise: so.factorize(kernel(noise)))(-0.5))


def test_a_gradient_that_does_not_converge_raises():
    # The right-hand side is an eigenvector, so only the gradient's solve is hard.
    def loss(d):
        op = so.psd(so.Function(lambda v: d * v, (50, 50)))
        return so.solve(op, jnp.eye(50)[0], solver=so.CG(max_steps=3)).sum()

    d = jnp.geomspace(1, 1e3, 50)
    assert_close(loss(d), 1, 1e-6)
    with pytest.raises(RuntimeError, match="not converged"):
        jax.jit(jax.grad(loss))(d).block_until_ready()


@pytest.mark.parametrize(
    ("build", "solver", "message"),
    [
        (lambda: np.arange(1.0, 10).reshape(3, 3), None, "singular to working precision"),
        (
            lambda: so.psd(so.LowRank(np.vander(X[:60:12] - 2, 5)[:, :4]).to_dense()),
            None,
            "singular to",
        ),
        (lambda: so.Diagonal([1.0, 0.0]), None, "singular"),
        (lambda: so.Triangular([[1.0, 0.0], [1.0, 0.0]]), None, "singular"),
        (lambda: so.LowRank(np.ones((100_000, 2))), None, "singular"),
        (lambda: so.block_diag(np.ones((2, 1)), np.ones((1, 2))), None, "singular"),
        (lambda: so.block_diag(so.Identity(2), [[np.inf]]), None, "non-finite"),
        (lambda: -2.0 * so.kron(so.Identity(2), so.psd(np.eye(2))), None, "not positive definite"),
        (lambda: so.LowRank(X[:, None]).add_diagonal(-1.0), None, "not positive definite"),
        (lambda: so.kron(kernel(1.0), so.Identity(2)).add_diagonal(-2.0), None, "not positive"),
        (lambda: np.tri(3), so.Cholesky(), "not symmetric"),
        (lambda: np.tri(3), so.CG(), "not symmetric"),
        (lambda: so.Diagonal([1e-30, 1e-37]) / 1e3, None, "singular|overflow"),
        (lambda: kernel(1e-3), so.CG(max_steps=3, rank=0), "not converged.*after 3 steps"),
        (lambda: kernel(1e-3), so.CG(1e-10), "not converged.*rtol"),
        (lambda: kernel(1e-3), so.GMRES(max_steps=3), "not converged"),
        (lambda: np.diag([1.0, 0.0]), so.GMRES(), "not converged"),
    ],
)
def test_causes(build, solver, message):
    op = build()
    with pytest.raises(RuntimeError, match=message):
        so.solve(op, np.ones(len(op)), solver=solver)


def test_a_non_finite_right_hand_side():
    with pytest.raises(RuntimeError, match="non-finite"):
        so.solve(so.Identity(2), np.array([1.0, np.inf]))


def test_lu_is_the_remedy_for_a_false_presumption():
    expected = np.linalg.solve(np.asarray(kernel(-30.0), float), X)
    assert_close(so.solve(kernel(-30.0), X, solver=so.LU()), expected, 1e-5)
    assert_close(so.solve(-kernel(1.0), X), -so.solve(kernel(1.0), X), 1e-6)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("solver", [None, so.CG(rank=4)])
def test_without_throw_failed_members_are_nan(solver):
    def run(noise):
        batch = jax.vmap(kernel)(noise)
        return so.inv_quad_logdet(batch, X, key=KEY, solver=solver, throw=False, return_info=True)

    noise = jnp.array([1.0, -0.5, jnp.nan])
    results, info = run(noise)
    assert info.converged.tolist() == [True, False, False]
    assert np.isnan(results).tolist() == [[False, True, True]] * 2
    gradient = jax.grad(lambda noise: sum(run(noise)[0]).sum())
    assert "callback" not in str(jax.make_jaxpr(gradient)(noise))
    assert np.isnan(so.factorize(kernel(-0.5), throw=False).solve(X)).all()


def test_what_is_too_large_is_refused_before_any_work():
    op = so.Kernel(so.kernels.RBF(), jnp.zeros(100_000)).add_diagonal(1.0)
    for call in (so.logdet, lambda op: so.factorize(op).logdet()):
        with pytest.raises(ValueError, match=r"37\.3 GiB.*key="):
            jax.eval_shape(call, op)
    with pytest.raises(ValueError, match=r"37\.3 GiB.*max_bytes"):
        so.solve(op, op.diagonal(), solver=so.Cholesky())
    assert jax.eval_shape(lambda: so.logdet(op, solver=so.Cholesky(max_bytes=1e11))).shape == ()
    with pytest.raises(ValueError, match=r"\(1000000, 80, 80\)"):
        jax.eval_shape(lambda noise: so.logdet(jax.vmap(kernel)(noise)), jnp.ones(1_000_000))
    with pytest.raises(ValueError, match="key="):
        so.logdet(kernel(1.0), solver=so.CG())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.solve(np.ones((2, 3)), np.ones(2)), ValueError, r"square.*\(2, 3\)"),
        (lambda: so.solve(np.eye(2), np.ones(3)), ValueError, r"b must have shape \(2,\).*\(3,\)"),
        (lambda: so.solve(np.eye(2), np.ones((5, 2))), ValueError, r"b\[..., None\]"),
        (lambda: so.solve(np.ones((3, 2, 2)), np.ones((4, 2, 1))), ValueError, "broadcast"),
        (lambda: so.solve(np.eye(2), np.ones(2), solver=so.CG), TypeError, "solver must be"),
        (lambda: so.logdet(np.eye(2), key=0), TypeError, "key must be"),
        (lambda: so.logdet(jnp.eye(2, dtype=jnp.bfloat16)), TypeError, "float32 or float64"),
        (lambda: so.CG(rtol=0), ValueError, "rtol"),
        (lambda: so.CG(probes=1), ValueError, "probes must be at least 2"),
        (lambda: so.GMRES(max_steps=0), ValueError, "max_steps"),
        (lambda: so.linalg.register(int), TypeError, "subclass of so.Operator"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
