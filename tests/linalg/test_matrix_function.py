"""`so.matrix_function` and `so.expm`, against NumPy's eigenvectors and SciPy's exponential."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import structops as so
from tests.linalg.spectra import families, run, slope, value_and_slopes, with_spectrum
from tests.operators.zoo import assert_close, rbf

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.full(optimized=False)

N = 48


@pytest.fixture
def lazy(monkeypatch):
    for name in ("DENSE_ROWS", "CROSSOVER"):
        monkeypatch.setattr(f"structops.linalg._structures.functions.choice.{name}", 8)


def exact(f, a):
    values, vectors = np.linalg.eigh(np.float64(a))
    return (vectors * f(values)[..., None, :]) @ vectors.mT


@pytest.mark.parametrize(
    "name", ["dense", *(pytest.param(name, marks=slow) for name in ("blocks", "downdate"))]
)
def test_structures_and_derivatives_at_repeated_eigenvalues(name, x64, rng):
    build, matrix = families(np.float64)[name]
    expected = lambda t: exact(lambda w: np.log(t + w), matrix(t))
    weights = rng.normal(size=expected(1).shape)
    ours = lambda t: so.matrix_function(lambda w: jnp.log(t + w), build(t)).to_dense()
    value, forward, gradient = value_and_slopes(ours, weights)
    assert_close(value, expected(1), 1e-13)
    assert_close(forward, slope(expected), 1e-8)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-7)


@slow
def test_expm_by_structure(x64, rng):
    a, b, u, v = (rng.normal(size=shape) for shape in [(3, 3), (2, 2), (8, 2), (8, 2)])
    ops = [
        so.Dense(np.stack([30 * a, 0 * a, [[1, 1e8, 0], [0, -1, 0], [0, 0, 0]]])),
        (so.kron(a, so.Identity(2)) - so.kron(2 * so.Identity(3), b)).add_diagonal(0.5),
        so.LowRank(u, v).add_diagonal(-1.0),
    ]
    found = run(lambda ops: [(so.expm(op), op.to_dense()) for op in ops], ops)
    assert [type(op).__name__ for op, _ in found] == ["Dense", "Kronecker", "Sum"]
    for op, matrix in found:
        shape = -1, *matrix.shape[-2:]
        for one, member in zip(np.asarray(op).reshape(shape), matrix.reshape(shape), strict=True):
            assert_close(one, scipy.linalg.expm(member), 1e-12)


@slow
def test_series_meet_the_tolerance_or_fall_back(dtype, lazy, rng):
    bulk, x = np.linspace(0, 1, N), rng.normal(size=(N, 2)).astype(dtype)
    cases = [(0, 4 * bulk), (0, 60 * bulk), (0, 0 * bulk), (0, 2 + 0 * bulk), (0, 1e-7 * bulk)]
    cases += [(1, np.geomspace(1e-2, 1, N)), (1, 1e12 * (1 + bulk)), (2, bulk - 0.5), (3, bulk)]
    cases += [(4, np.r_[0.43217, bulk[1:]])]

    def functions(np):
        window = lambda w: np.where(abs(w - 0.43217) < 3e-6, np.ones_like(w), 0)
        return [lambda w: np.exp(-w), np.log, np.sign, lambda w: np.cos(40 * w), window]

    @jax.jit
    def product(which, a):
        f = lambda w: jax.lax.switch(which, functions(jnp), w)
        return so.matrix_function(f, a) @ x

    for which, values in cases:
        a = with_spectrum(values).astype(dtype)
        matrix = exact(functions(np)[which], a)
        error = np.linalg.norm(np.float64(product(which, a)) - matrix @ x) / np.linalg.norm(x)
        assert error <= (1e-5 if dtype == np.float32 else 1e-10) * np.linalg.norm(matrix, 2)


@slow
@pytest.mark.parametrize("kind", ["series", "eigenvectors", "taylor"])
def test_derivatives_of_lazy_products(kind, x64, lazy, rng):
    a, b = with_spectrum(np.repeat([-3, 0, 1.0], N // 3)), with_spectrum([1, 1, 2.0, 3])
    change, (x, weights) = rng.normal(size=(N, N)) / N**0.5, rng.normal(size=(2, N))

    def matrix(t, size, np=np, kron=np.kron):
        if kind == "eigenvectors":
            return size * t * kron(a[:12, :12], b + (t - 1) * (change + change.T)[:4, :4])
        return size * a + (t - 1) * (change if kind == "taylor" else change + change.T)

    def product(t, size):
        op = matrix(t, size, jnp, so.kron)
        if kind == "taylor":
            return so.expm(t * op, max_bytes=10) @ (t * x)
        return so.matrix_function(lambda w: jnp.exp(t * w), op, max_bytes=2000) @ (t * x)

    @jax.jit
    def slopes(size):
        return jax.value_and_grad(lambda t: product(t, size) @ weights)(1.0)

    for size in (2.0, 0.0):
        expected = lambda t, size=size: scipy.linalg.expm(t * matrix(t, size)) @ x @ weights * t
        assert_close(np.array(slopes(size)), [expected(1), slope(expected)], 1e-8)


@slow
def test_lazy_functions_are_operators(lazy, rng):
    a, x = with_spectrum(np.linspace(1, 2, N)).astype("f"), rng.normal(size=N).astype("f")
    build = lambda a, power: so.matrix_function(lambda w: w**power, a, max_bytes=10)
    op, file = build(a, jnp.float32(0.5)), io.BytesIO()
    assert op.is_symmetric and "Chebyshev" in so.explain(a, call=so.matrix_function)
    so.save(file, op)
    file.seek(0)
    loaded = so.load(file, build(9 * a, jnp.float32(3)))
    assert_close(loaded @ x, exact(np.sqrt, a) @ x, 1e-5)
    with pytest.raises(RuntimeError, match="no polynomial"):
        jax.block_until_ready(so.matrix_function(jnp.round, a, max_bytes=10) @ x)


@slow
def test_the_heat_kernel_of_a_sparse_graph(rng):
    a = scipy.sparse.random_array((400, 400), density=0.01, rng=rng)
    laplacian, x = scipy.sparse.csgraph.laplacian(a + a.T).astype("f"), rng.normal(size=400)
    op, times = so.Identity(400) @ laplacian, np.float32([0, 1, 30])
    found = run(jax.vmap(lambda t: so.expm(-t * op, max_bytes=10) @ np.float32(x)), times)
    dense = np.float64(laplacian.toarray())
    for t, product in zip(times, np.float64(found), strict=True):
        allowed = max(1e-5, np.finfo("f").eps * t * np.linalg.norm(dense, 2))
        error = np.linalg.norm(product - scipy.linalg.expm(-t * dense) @ x)
        assert error <= allowed * np.linalg.norm(x)


@slow
def test_the_gradient_in_a_long_time(rng):
    w = rng.uniform(0.5, 1.5, 299)
    a = scipy.sparse.csgraph.laplacian(scipy.sparse.diags_array([w, w], offsets=[1, -1]))
    op, x = so.Identity(300) @ a.astype("f"), rng.normal(size=300).astype("f")
    gradient = jax.jit(jax.grad(lambda t: x @ (so.expm(-t * op, max_bytes=10) @ x)))
    for t in (0.0, 300.0, 1000.0):
        assert_close(
            gradient(t), x @ exact(lambda w, t=t: -w * np.exp(-t * w), a.toarray()) @ x, 1e-2
        )


@slow
def test_a_ragged_kernel_has_a_function_for_each_segment(x64, rng):
    xs = [rng.normal(size=n) for n in (3, 0, 1, 4)]
    x, weights = so.Ragged.from_list(xs, capacity=9), rng.normal(size=(2, 9, 9))

    def ours(t):
        op = so.Kernel(so.kernels.RBF(t), x).add_diagonal(0.1)
        both = so.matrix_function(lambda w: jnp.log(t * w), op), so.expm(-op)
        return jnp.stack([so.block_diag(one).to_dense() for one in both])

    def expected(t):
        blocks = [rbf(a, a, t) + 0.1 * np.eye(len(a)) for a in xs if len(a)]
        functions = lambda w: np.log(t * w), lambda w: np.exp(-w)
        each = lambda f: scipy.linalg.block_diag(*(exact(f, a) for a in blocks), 0)
        return np.stack([each(f) for f in functions])

    value, gradient = run(jax.value_and_grad(lambda t: jnp.sum(ours(t) * weights)), 1.0)
    assert_close(value, np.sum(expected(1) * weights), 1e-13)
    assert_close(gradient, np.sum(slope(expected) * weights), 1e-7)
    assert "4 × dense" in so.explain(so.Kernel(so.kernels.RBF(), x), call=so.expm)


def test_expm_keeps_slow_rates_or_is_refused():
    stiff = np.array([[-1e6, 1e6, 0], [0, -1e-2, 1e-2], [0, 0, 0]])
    lost = 1e7 * np.array([[-1, 1, 0], [1, -2, 1], [0, 1, -1]])
    found = run(lambda a: so.expm(a, throw=False).to_dense(), np.float32([stiff, lost]))
    assert_close(found[0], scipy.linalg.expm(stiff), 1e-6)
    assert np.isnan(found[1]).all()


def test_failures():
    for call, error, message in [
        (lambda: so.matrix_function(np.eye(2), jnp.exp), TypeError, "f must be a function"),
        (lambda: so.matrix_function(lambda w: (w, w), np.eye(2)), ValueError, "one real number"),
        (lambda: so.expm(np.ones((2, 3))), ValueError, "square for expm"),
        (lambda: so.matrix_function(jnp.log, -np.eye(2)), RuntimeError, "does not exist"),
        (lambda: so.matrix_function(jnp.log, np.tri(2)), RuntimeError, "not symmetric"),
    ]:
        with pytest.raises(error, match=message):
            call()
    found = so.expm(so.Diagonal([[0.0], [1e3]]), throw=False).to_dense()
    np.testing.assert_array_equal(found.ravel(), [1, np.nan])
