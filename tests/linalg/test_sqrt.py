"""`so.sqrt`, against NumPy's eigendecomposition and its finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from structops.linalg._numerics.rational import inverse_root_rule
from tests.linalg.spectra import NAMES, families, run, slope, value_and_slopes, with_spectrum
from tests.operators.zoo import assert_close, rbf

pytestmark = pytest.mark.usefixtures("quick_compile")


def exact_root(a):
    values, vectors = np.linalg.eigh(np.asarray(a, np.float64))
    return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ vectors.mT


@pytest.mark.parametrize(("lowest", "rtol"), [(1e-5, 1e-2), (3e-8, 1e-5), (5e-17, 1e-12)])
def test_the_rational_rule_meets_its_tolerance(lowest, rtol):
    shifts, weights = inverse_root_rule(lowest, rtol)
    x = np.geomspace(lowest, 1, 5000)
    np.testing.assert_allclose((weights / (x[:, None] + shifts)).sum(1), x**-0.5, rtol=rtol)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    ("name", "solver"), [*((name, None) for name in NAMES), ("kernel", so.CG(rank=2))]
)
def test_root_and_derivatives_at_repeated_eigenvalues(name, solver, x64, rng):
    build, matrix = families(np.float64)[name]
    expected = lambda t: exact_root(matrix(t))
    weights = rng.normal(size=expected(1).shape)
    root = lambda t: so.sqrt(build(t), solver=solver).to_dense()
    value, forward, gradient = value_and_slopes(root, weights)
    assert_close(value, expected(1), 1e-9 if solver else 1e-13)
    assert_close(forward, slope(expected), 1e-8)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-7)


@pytest.mark.full(optimized=False)
def test_float32_stays_float32(x64):
    cases = families(np.float32)
    roots = run(lambda t: {name: so.sqrt(cases[name][0](t)) for name in NAMES}, np.float32(1))
    assert all(root.is_psd and root.dtype == np.float32 for root in roots.values())
    for name, found in run(
        lambda roots: {n: r.to_dense() for n, r in roots.items()}, roots
    ).items():
        assert_close(found, exact_root(cases[name][1](1)), 1e-5)


@pytest.mark.parametrize("name", ["dense", "shifted kronecker", "downdate"])
@pytest.mark.full(optimized=False)
def test_second_derivative(name, x64, rng):
    build, matrix = families(np.float64)[name]
    x, y = rng.normal(size=(2, len(matrix(1))))
    found = run(jax.jacfwd(jax.grad(lambda t: y @ (so.sqrt(build(t)) @ (t * x)))), 1.0)
    assert_close(found, slope(lambda t: y @ exact_root(matrix(t)) @ x * t, order=2), 1e-6)


@pytest.mark.full(optimized=False)
def test_singular_matrices(dtype, rng):
    x = np.linspace(0, 1, 200, dtype=dtype)
    u = rng.normal(size=(12, 2)).astype(dtype)
    twice = np.concatenate([u, u, 0 * u], axis=1)

    def roots():
        ops = so.Kernel(so.kernels.RBF(), x), so.LowRank(twice), so.LowRank(0 * u), 0 * u @ u.T
        return [so.sqrt(op).to_dense() for op in (*ops, so.Diagonal([1.0, 0.0, -1e-20]))]

    zeros = np.zeros((12, 12))
    matrices = [rbf(x, x), twice @ twice.T, zeros, zeros, np.diag([1.0, 0, 0])]
    for root, matrix in zip(map(np.float64, run(roots)), matrices, strict=True):
        assert_close(root @ root, matrix, 300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("make", [so.LowRank, lambda u: u @ u.T], ids=["low rank", "dense"])
def test_derivative_of_a_singular_root_that_keeps_its_rank(make, x64, rng):
    (u, du), weights = rng.normal(size=(2, 8, 2)), rng.normal(size=(8, 8))

    def expected(t):
        left, values, _ = np.linalg.svd(u + t * du, full_matrices=False)
        return (left * values) @ left.T

    _, forward, gradient = value_and_slopes(lambda t: so.sqrt(make(u + t * du)).to_dense(), weights)
    assert_close(forward, slope(expected), 1e-6)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-6)


@pytest.mark.parametrize("noise", ["constant", "varied", "none"])
def test_matrix_free_kernel_in_float32(noise, rng):
    x, z = rng.uniform(size=(600, 2)).astype(np.float32), rng.normal(size=(600, 2))
    z[:, 1] *= 1e-20
    added = {"constant": 0.01, "varied": np.geomspace(0.01, 1, 600), "none": 0.0}[noise]
    op = so.Kernel(so.kernels.RBF(0.3), x)
    op = op if noise == "none" else op.add_diagonal(added)
    found = run(lambda op: so.sqrt(op, solver=so.CG()) @ z, op)
    root = exact_root(rbf(x, x, 0.3) + added * np.eye(600))
    error = np.linalg.norm(found - root @ z, axis=0) / np.linalg.norm(z, axis=0)
    assert error.max() < (2e-3 if noise == "none" else 2e-5) * np.linalg.norm(root, 2)


def test_a_ragged_kernel_has_a_root_for_each_segment(x64, rng):
    xs = [rng.normal(size=n) for n in (3, 0, 1, 4)]
    x, weights = so.Ragged.from_list(xs, capacity=9), rng.normal(size=(9, 9))
    build = lambda t, noise: so.block_diag(so.Kernel(so.kernels.RBF(t), x).add_diagonal(noise))
    blocks = lambda t: [rbf(a, a, t) + 0.1 * np.eye(len(a)) for a in xs if len(a)]
    expected = lambda t: scipy.linalg.block_diag(*map(exact_root, blocks(t)), 0)
    value, forward, gradient = value_and_slopes(
        lambda t: so.sqrt(build(t, 0.1)).to_dense(), weights
    )
    assert_close(value, expected(1), 1e-13)
    assert_close(forward, slope(expected), 1e-8)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-7)
    with pytest.raises(RuntimeError, match="not positive semidefinite"):
        so.sqrt(build(1.0, -0.9))


@pytest.mark.full(optimized=False)
def test_large_operators_take_linear_memory():
    n = 100_000

    def loss(t, x):
        small = so.Kernel(so.kernels.RBF(t), x[:100])
        ops = [
            so.Kernel(so.kernels.RBF(t), x).add_diagonal(0.1),
            so.kron(small, so.Kernel(so.kernels.RBF(), x[:1000])).add_diagonal(0.1),
            so.block_diag(so.repeat(small, 1000)),
            (t * so.LowRank(x[:, None])).add_diagonal(0.1),
        ]
        return sum(x @ (so.sqrt(op) @ x) for op in ops)

    lowered = jax.jit(jax.grad(loss)).lower(1.0, jax.ShapeDtypeStruct((n,), jnp.float32))
    assert f"{n}x{n}x" not in lowered.as_text()


@pytest.mark.full(optimized=False)
def test_check_operator_on_a_shifted_kronecker(x64):
    a, d = with_spectrum([1, 1, 3.0]), np.array([0.5, 2])
    root = so.sqrt(so.kron(a, so.Diagonal(d)).add_diagonal(1.0))
    so.testing.check_operator(root, exact_root(np.kron(a, np.diag(d)) + np.eye(6)))


@pytest.mark.full(optimized=False)
def test_check_operator_on_a_singular_matrix_free_root(x64):
    a = np.pad(with_spectrum([1, 2.0]), (0, 1))
    so.testing.check_operator(so.sqrt(a, solver=so.CG(rank=0)), exact_root(a), rtol=1e-6)


@pytest.mark.parametrize("solver", [None, so.CG()], ids=["dense", "matrix-free"])
def test_failures_raise_under_jit_and_grad(solver):
    gradient = jax.jit(jax.grad(lambda a: (so.sqrt(a, solver=solver) @ jnp.arange(3.0)).sum()))
    good = with_spectrum([1.0, 2, 3])
    assert np.isfinite(gradient(good)).all()
    for a, message in [
        (with_spectrum([-0.01, 2, 3]), "not positive semidefinite"),
        (np.triu(good), "not symmetric"),
        (good * np.nan, "non-finite"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            jax.block_until_ready(gradient(a))


@pytest.mark.full(optimized=False)
def test_a_product_that_does_not_converge_raises():
    op = so.Toeplitz(jnp.zeros(50).at[:2].set(jnp.array([2.0, -1.0])))
    product = lambda op: so.sqrt(op, solver=so.CG(max_steps=2)) @ jnp.ones(50)
    with pytest.raises(RuntimeError, match="square root has not converged"):
        jax.block_until_ready(run(product, op))


def test_failed_members_are_nan_without_throw():
    def roots():
        u, eye = jnp.ones((4, 1)), so.Identity(2)
        batch = so.stack(
            [
                4 * so.Identity(4),
                so.block_diag(eye, so.Diagonal([1.0, -1.0])),
                so.kron(eye, -jnp.eye(2)),
                so.kron(eye, jnp.eye(2)).add_diagonal(-2.0),
                so.LowRank(u).add_diagonal(-0.1),
                so.Identity(4) - so.LowRank(u),
            ]
        )
        root, info = so.sqrt(batch, return_info=True, throw=False)
        return root @ jnp.ones(4), info.converged

    product, converged = run(roots)
    assert converged.tolist() == [True] + [False] * 5
    assert (product[0] == 2).all() and np.isnan(product[1:]).all()


def test_bad_arguments_and_no_rows():
    with pytest.raises(ValueError, match=r"square for sqrt.*\(2, 3\)"):
        so.sqrt(np.ones((2, 3)))
    with pytest.raises(TypeError, match=r"solver must be so\.CG"):
        so.sqrt(np.eye(2), solver=so.LU())
    with pytest.raises(TypeError, match="float32 or float64"):
        so.sqrt(jnp.eye(2, dtype=jnp.bfloat16))
    assert so.sqrt(np.zeros((3, 0, 0))).shape == (3, 0, 0)


@pytest.mark.parametrize(
    "kind",
    [
        "dense",
        "diagonal",
        *(
            pytest.param(kind, marks=pytest.mark.full(optimized=False))
            for kind in ("shifted", "low rank", "kronecker", "matrix-free")
        ),
    ],
)
def test_a_change_of_rank_has_no_derivative(kind, x64):
    a, x = with_spectrum([0, 1, 2, 3.0]), np.arange(1.0, 5)
    build = {
        "diagonal": lambda t: so.Diagonal(np.arange(4.0) + t),
        "shifted": lambda t: so.Dense(a).add_diagonal(t),
        "low rank": lambda t: so.LowRank(a[:, :2]).add_diagonal(t),
        "kronecker": lambda t: so.kron(np.ones((2, 2)), np.eye(2)).add_diagonal(t),
    }.get(kind, lambda t: a + t * np.eye(4))
    solver = so.CG(rank=0) if kind == "matrix-free" else None
    form = lambda t: x @ (so.sqrt(build(t), solver=solver) @ x)
    forward, gradient = run(lambda t: (jax.jacfwd(form)(t), jax.grad(form)(t)), 0.0)
    assert np.isnan(forward)
    assert np.isnan(gradient) if kind in ("shifted", "low rank", "kronecker") else gradient > 1e5
