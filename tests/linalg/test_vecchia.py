"""Nearest neighbours and Vecchia's approximation, against their definitions in dense NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import structops as so

pytestmark = pytest.mark.usefixtures("quick_compile")


def matern(x, lengthscale=0.4, noise=0.1):
    r = 3**0.5 * cdist(x, x) / lengthscale
    return (1 + r) * np.exp(-r) + noise * np.eye(len(x))


def kernel(x, lengthscale=0.4, noise=0.1):
    return so.Kernel(so.kernels.Matern32(lengthscale), x).add_diagonal(noise)


def by_definition(a, graph):
    n = len(a)
    b, d = np.eye(n), np.zeros(n)
    for i, near in enumerate(np.asarray(graph.indices)):
        near = near[near >= 0]
        b[i, near] = -np.linalg.solve(a[np.ix_(near, near)], a[near, i])
        d[i] = b[i] @ a[i]
    return np.linalg.inv(b.T @ (b / d[:, None]))


def close(found, expected, rtol):
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max())


@pytest.mark.parametrize(
    ("n", "d", "m", "kind"),
    [
        (1500, 2, 7, "plain"),
        (900, 1, 3, "plain"),
        (700, 30, 5, "far"),
        (1200, 2, 6, "repeats"),
        (800, 3, 4, "same"),
        (6, 2, 9, "plain"),
        (1, 2, 3, "plain"),
    ],
)
def test_neighbors_are_the_nearest_earlier_points(rng, n, d, m, kind):
    x = rng.normal(size=(n, d))
    x = {"plain": x, "far": x + 1e5 * np.sign(x[:, :1]), "repeats": x.round(), "same": 0 * x}[kind]
    graph = so.neighbors(x[:, 0] if d == 1 else x, m)
    order, indices = np.asarray(graph.order), np.asarray(graph.indices)
    assert sorted(order) == list(range(n))
    place = np.argsort(order)
    distances = np.where(place[None] < place[:, None], cdist(x, x), np.inf)
    distances = np.pad(distances, ((0, 0), (0, m)), constant_values=np.inf)
    found = np.take_along_axis(distances, indices, axis=1)
    np.testing.assert_allclose(found, np.sort(distances, axis=1)[:, :m], rtol=1e-12)
    assert np.array_equal(indices < 0, np.isinf(found))
    assert all(len(set(row[row >= 0])) == sum(row >= 0) for row in indices)


def test_the_order_follows_the_key(rng):
    x = rng.normal(size=(30, 2))
    orders = [
        so.neighbors(x, 2, key).order for key in (None, None, *map(jax.random.key, (1, 1, 2)))
    ]
    assert [np.array_equal(a, b) for a, b in itertools.pairwise(orders)] == [1, 0, 1, 0]


def test_bad_arguments(rng):
    x = rng.normal(size=(8, 2))
    graph, op = so.neighbors(x, 2), kernel(x)
    for call, error, message in [
        (lambda: jax.jit(so.neighbors)(x), TypeError, "outside jit"),
        (lambda: so.neighbors([0.0, np.nan]), ValueError, "x must be finite"),
        (lambda: so.neighbors({"t": x}), TypeError, "x must be an array"),
        (lambda: so.neighbors(x * 1j), TypeError, "x must be an array of real"),
        (lambda: so.neighbors(x, -1), ValueError, "m must be at least"),
        (lambda: so.neighbors(x, 2.5), TypeError, "m must be"),
        (lambda: so.neighbors(x, 2, 7), TypeError, "key must be"),
        (lambda: so.vecchia(op, graph.indices), TypeError, "graph must come"),
        (lambda: so.vecchia(kernel(x[:5]), graph), ValueError, "has 8 points"),
        (lambda: so.vecchia(np.eye(8), graph), ValueError, "so.psd"),
        (lambda: so.vecchia(so.vecchia(op, graph), graph), ValueError, "cheap entries"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("n", "m"), [(300, 20), (12, 30), (5, 0)])
@pytest.mark.full(optimized=False)
def test_matches_the_definition(rng, dtype, n, m):
    x, y = rng.uniform(size=(n, 2)).astype(dtype), rng.normal(size=n).astype(dtype)
    x[1] = x[0]
    graph = so.neighbors(x, m)

    @jax.jit
    def results(x):
        op = so.vecchia(kernel(x), graph)
        inverse = so.inv(op)
        return op.to_dense(), so.solve(op, y), *so.inv_quad_logdet(op, y), inverse.diagonal()

    a = matern(x) if m >= n else by_definition(matern(x), graph)
    inverse = np.linalg.inv(a)
    expected = a, inverse @ y, y @ inverse @ y, np.linalg.slogdet(a)[1], np.diag(inverse)
    for found, wanted in zip(results(x), expected, strict=True):
        assert found.dtype == dtype
        close(found, wanted, 1000 * np.finfo(dtype).eps)


@pytest.mark.full
@pytest.mark.parametrize("inverted", [False, True])
def test_is_a_full_operator(rng, x64, inverted):
    x = rng.uniform(size=(9, 2))
    graph = so.neighbors(x, 3)
    op, a = so.vecchia(kernel(x), graph), by_definition(matern(x), graph)
    so.testing.check_operator(*((so.inv(op), np.linalg.inv(a)) if inverted else (op, a)))


@pytest.mark.full(optimized=False)
def test_first_and_second_derivatives(rng, x64):
    x, y = rng.uniform(size=(15, 2)), rng.normal(size=15)
    graph = so.neighbors(x, 4)

    def loss(p):
        op = so.vecchia(kernel(x, *p), graph)
        return sum(so.inv_quad_logdet(op, y, throw=False)) + y @ (op @ y)

    def expected(p):
        a = by_definition(matern(x, *p), graph)
        return y @ np.linalg.solve(a, y) + np.linalg.slogdet(a)[1] + y @ a @ y

    slope = lambda f, h: lambda p: np.array([f(p + e) - f(p - e) for e in h * np.eye(2)]) / (2 * h)
    p = np.array([0.4, 0.1])
    twice = lambda p: (jax.grad(loss)(p),) * 2
    hessian, gradient = jax.jit(jax.jacrev(twice, has_aux=True))(p)
    close(gradient, slope(expected, 1e-6)(p), 1e-7)
    close(hessian, slope(slope(expected, 1e-5), 1e-5)(p), 1e-5)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.full(optimized=False)
def test_gradients_in_points_noise_and_targets(rng, x64, columns):
    """More than two columns take the stored weights, and fewer their own derivative."""
    args = rng.uniform(size=(12, 2)), rng.uniform(0.1, 0.2, 12), rng.normal(size=(12, columns))
    graph, moves = so.neighbors(args[0], 3), [rng.normal(size=a.shape) for a in args]

    def loss(x, noise, y):
        inv_quad, logdet = so.inv_quad_logdet(so.vecchia(2 * kernel(x, 0.4, noise), graph), y)
        return inv_quad.sum() + logdet

    def expected(step):
        x, noise, y = (a + step * move for a, move in zip(args, moves, strict=True))
        a = by_definition(2 * matern(x, 0.4, noise), graph)
        return np.sum(y * np.linalg.solve(a, y)) + np.linalg.slogdet(a)[1]

    found = sum(map(np.vdot, jax.jit(jax.grad(loss, (0, 1, 2)))(*args), moves))
    close(found, (expected(1e-6) - expected(-1e-6)) / 2e-6, 1e-7)


@pytest.mark.full(optimized=False)
def test_batches_of_operators_and_of_graphs(rng):
    x = rng.uniform(size=(2, 10, 2)).astype("f")
    graphs, one = so.neighbors(x, 3), so.neighbors(x[0], 3)
    mixed = so.stack([kernel(x[0]), so.psd(matern(x[1]).astype("f"))])
    own = [by_definition(matern(points), so.neighbors(points, 3)) for points in x]
    shared = [by_definition(matern(points), one) for points in x]
    found = jax.jit(
        lambda: [so.logdet(so.vecchia(*a)) for a in [(kernel(x), graphs), (mixed, one)]]
    )
    close(np.array(found()), np.linalg.slogdet([own, shared])[1], 1e-5)


def test_samples_have_the_covariance(rng):
    x = rng.uniform(size=(2, 6, 2)).astype("f")
    graph = so.neighbors(x[0], 2)
    draws = jax.jit(lambda: so.vecchia(kernel(x), graph).sample(jax.random.key(0), (40_000,)))()
    for i in range(2):
        close(np.cov(draws[:, i].T), by_definition(matern(x[i]), graph), 0.03)


@pytest.mark.full(optimized=False)
def test_singular_indefinite_and_non_finite(rng):
    """Repeated points without noise give a matrix that has products, but no solves."""
    x = np.repeat(rng.uniform(size=(4, 2)), 2, axis=0)
    graph, a = so.neighbors(x, 7), matern(x, noise=0).astype("f")
    near = lambda a: so.vecchia(so.psd(a), graph)
    close(near(a).to_dense(), a, 1e-5)
    for bad, message in [
        (a, "not positive"),
        (a - 0.1 * np.eye(8), "not pos"),
        (a * np.nan, "fini"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            so.logdet(near(bad))
    with pytest.raises(RuntimeError, match="no samples"):
        near(-a).sample(jax.random.key(0)).block_until_ready()
    with pytest.raises(RuntimeError, match="no such approximation"):
        near(a - 0.1 * np.eye(8)).to_dense().block_until_ready()


@pytest.mark.full(optimized=False)
def test_products_of_an_indefinite_matrix_fail_but_a_solve_may_report():
    x, ones = np.linspace(0, 1, 8)[:, None], jnp.ones(8)
    op = so.vecchia(so.psd(matern(x, noise=-0.1).astype("f")), so.neighbors(x, 3))
    for task in lambda op: op @ ones, lambda op: op.diagonal():
        with pytest.raises(RuntimeError, match="no such approximation"):
            task(op)
        assert np.isnan(jax.jit(so.unchecked(task))(op)).all()
    assert not so.solve(op, ones, throw=False, return_info=True)[1].converged


def test_a_scale_keeps_the_structure_and_a_diagonal_takes_the_general_methods(rng):
    x, y = rng.uniform(size=(40, 2)).astype("f"), jnp.ones(40)
    graph = so.neighbors(x, 4)
    op, a = so.vecchia(kernel(x), graph), by_definition(matern(x), graph)
    assert "Vecchia's sparse factor" in str(so.explain(2 * op))
    found = so.solve((2 * op).add_diagonal(0.5), y)
    close(found, np.linalg.solve(2 * a + 0.5 * np.eye(40), y), 1e-4)


def test_a_kernel_that_returns_a_matrix_takes_the_graph_of_its_points(rng):
    x, y = rng.uniform(size=(12, 2)).astype("f"), rng.normal(size=24).astype("f")
    tasks, graph = np.array([[1, 0.8], [0.8, 2]], "f"), so.neighbors(x, 3)
    k = lambda a, b: so.kernels.Matern32(0.4)(a, b) * tasks
    a, expected = np.kron(matern(x, noise=0), tasks) + 0.1 * np.eye(24), 0
    for i, near in enumerate(np.asarray(graph.indices)):
        rows = (2 * np.append(near[near >= 0], i)[:, None] + [0, 1]).ravel()
        for sign, part in [(1, rows), (-1, rows[:-2])]:
            block = a[np.ix_(part, part)]
            value = y[part] @ np.linalg.solve(block, y[part]) + np.linalg.slogdet(block)[1]
            expected -= sign * (value + len(part) * np.log(2 * np.pi)) / 2

    @jax.jit
    def results(y):
        gp = so.GaussianProcess(k, x, 0.1, graph=graph)
        return gp.log_prob(y), so.solve(gp.covariance, gp.covariance @ y)

    found, back = results(y)
    close(found, expected, 1e-5)
    close(back, y, 1e-4)
    with pytest.raises(ValueError, match="each 2 rows"):
        so.vecchia(so.Kernel(k, x[:5]), graph)
