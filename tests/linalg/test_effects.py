"""A diagonal plus `Z @ G @ Z.T` for a sparse `Z`, against dense matrices and a published fit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import structops as so
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
full = pytest.mark.full
N = 90


def indicator(levels, count, values=None):
    values = np.ones(len(levels)) if values is None else values
    return so.Sparse(values, np.arange(len(levels)), levels, (len(levels), count))


def designs(rng):
    """Two groupings, and a matrix with rows of any length, repeats among them."""
    a, b = (indicator(rng.integers(q, size=N), q, rng.normal(size=N)) for q in (50, 7))
    return a, b, so.Sparse(rng.normal(size=80), *rng.integers([[N], [20]], size=(2, 80)), (N, 20))


def side_by_side(*parts):
    return so.interop.from_scipy(scipy.sparse.csr_array(np.hstack([np.asarray(z) for z in parts])))


def crossed(rng):
    a, b, c = designs(rng)
    return lambda t: (t[0] * b @ b.T + t[1] * (a @ a.T) + c @ c.T).add_diagonal(t[2])


def one_grouping(rng):
    a, noise = designs(rng)[0], rng.uniform(0.1, 2, N)
    return lambda t: so.psd(t[0] * (a @ a.T)).add_diagonal(t[2] * noise)


def stacked(rng):
    a, b, _ = designs(rng)
    z, noise = side_by_side(b, a), rng.uniform(0.1, 2, N)
    g = lambda t: so.block_diag(t[0] * so.Identity(7), t[1] * so.Identity(50))
    return lambda t: (z @ g(t) @ z.T).add_diagonal(t[2] * noise)


def correlated_and_dense(rng):
    (a, b, _), g, x = designs(rng), rng.normal(size=(7, 7)) / 9, rng.normal(size=(N, 2))
    rest = lambda t: t[1] * a @ a.T + so.LowRank(t[0] * x)
    return lambda t: (b @ so.Dense(t[0] * g + np.eye(7)) @ b.T + rest(t)).add_diagonal(t[2])


def joined_and_indexed(rng):
    (a, b, c), rows = designs(rng), rng.integers(N, size=80)
    z = so.concatenate([b, 2 * a], 1)
    return lambda t: ((t[0] * z @ z.T)[5:85, 5:85] + c[rows] @ c[rows].T).add_diagonal(t[2])


def likelihood(op, y):
    return sum(so.inv_quad_logdet(op, y)) + y[::-1] @ so.solve(op, y)


def dense_likelihood(op, y):
    a = op.to_dense()
    return (y + y[::-1]) @ jnp.linalg.solve(a, y) + jnp.linalg.slogdet(a)[1]


@pytest.fixture
def no_fallback(monkeypatch):
    """Otherwise a dense factorisation would hide any failure."""
    monkeypatch.setattr("structops.linalg._plan.Planner.fallback", lambda *_, **__: None)
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "model",
    [crossed, stacked]
    + [
        pytest.param(m, marks=full)
        for m in (one_grouping, correlated_and_dense, joined_and_indexed)
    ],
)
def test_values_and_gradients(model, rng, x64, no_fallback):
    build, t = model(rng), jnp.array([0.7, 0.4, 0.3])
    y, routes = rng.normal(size=len(build(t))), []

    def loss(t, fn):
        if fn is likelihood:
            routes.append(so.explain(build(t)))
        return fn(build(t), y)

    both = lambda t: [jax.value_and_grad(loss)(t, fn) for fn in (likelihood, dense_likelihood)]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-10), *jax.jit(both)(t))
    assert "sparse Woodbury" in routes[0] and " by a diagonal" in routes[0]


@full
def test_gradients_in_the_entries_after_training_has_moved_the_sides_apart(rng, x64, no_fallback):
    move = lambda x: x * rng.uniform(0.9, 1.1, x.shape) if eqx.is_inexact_array(x) else x
    op, y = jax.tree.map(move, crossed(rng)(jnp.array([0.2, 0.3, 1.0]))), rng.normal(size=N)
    both = lambda op: [eqx.filter_value_and_grad(f)(op, y) for f in (likelihood, dense_likelihood)]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-10), *map(jax.tree.leaves, jax.jit(both)(op)))


@full
def test_second_derivatives_at_a_variance_of_zero(rng, x64, no_fallback):
    build, y, t = crossed(rng), rng.normal(size=N), jnp.array([0.0, 0.0, 0.3])
    lazy = jax.hessian(lambda t: so.logdet(build(t)))
    plain = jax.hessian(lambda t: dense_likelihood(build(t), 0 * y))
    assert_close(jax.jit(lazy)(t), jax.jit(plain)(t), 1e-10)


@pytest.mark.full(optimized=False)
def test_a_presumption_is_checked(rng, x64, no_fallback):
    build = crossed(rng)
    t = jnp.array([[-1e-3, 1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, -1], [1, 1, 0], [1, np.nan, 1]])
    logdet = lambda t: so.logdet(so.psd(build(t)), throw=False)
    found = jax.jit(jax.vmap(logdet))(t)
    assert_close(found[0], np.linalg.slogdet(np.asarray(build(t[0])))[1], 1e-12)
    assert np.isnan(found[1:]).all()


def by_capacitance(z, variances, noise, y):
    z = z @ scipy.sparse.diags_array(np.sqrt(variances))
    c, t = np.eye(z.shape[1]) + (z.T @ z).toarray() / noise, z.T @ y / noise
    return y @ y / noise - t @ np.linalg.solve(c, t), np.linalg.slogdet(c)[1] + len(y) * np.log(
        noise
    )


@full
@pytest.mark.parametrize("one_a_row", [True, False])
def test_traced_positions(one_a_row, rng, x64):
    """Both have as many entries as rows, so the guess is the same, and wrong for the second."""
    n, q = 30_000, 300
    rows = rng.permutation(n) if one_a_row else rng.integers(n, size=n)
    columns, values, y = rng.integers(q, size=n), *rng.normal(size=(2, n))

    @jax.jit
    def found(*arrays):
        z = so.Sparse(*arrays, (n, q))
        return so.inv_quad_logdet((z @ z.T).add_diagonal(0.5), y)

    z = scipy.sparse.coo_array((values, (rows, columns)), (n, q))
    assert_close(found(values, rows, columns), by_capacitance(z, np.ones(q), 0.5, y), 1e-12)


def test_a_pattern_that_has_changed_is_noticed(rng, x64):
    def moved(n):
        z = indicator(rng.integers(9, size=n), 9)
        where = lambda op: (op.factors[0].rows, op.factors[1].columns)
        return eqx.tree_at(where, z @ z.T, (z.rows // 2,) * 2).add_diagonal(1.0)

    op = moved(N)
    assert_close(so.logdet(op), np.linalg.slogdet(np.asarray(op))[1], 1e-12)
    with pytest.raises(RuntimeError, match="traced or have changed"):
        so.logdet(moved(30_000))


@full
@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-6])
def test_float32_is_accurate_or_raises(noise, rng):
    n, counts = 40_000, (900, 60)
    levels = [rng.integers(q, size=n) for q in counts]
    effects = sum(rng.normal(size=q)[i] for q, i in zip(counts, levels, strict=True))
    y = (10 + effects + noise**0.5 * rng.normal(size=n)).astype(np.float32)
    a, b = map(indicator, levels, counts)
    found = so.inv_quad_logdet((a @ a.T + b @ b.T).add_diagonal(noise), y, throw=False)
    z = scipy.sparse.hstack(
        [scipy.sparse.coo_array((np.ones(n), (np.arange(n), i))) for i in levels]
    )
    if noise > 1e-3 or np.isfinite(found).any():
        np.testing.assert_allclose(
            found, by_capacitance(z, np.ones(960), noise, y * np.float64(1)), 1e-3
        )


@full
def test_levels_of_many_rows_keep_float32_accurate(rng):
    n, counts = 300_000, (400, 6)
    levels = [rng.integers(q, size=n) for q in counts]
    effects = sum(rng.normal(size=q)[i] for q, i in zip(counts, levels, strict=True))
    a, b = map(indicator, levels, counts)
    z = scipy.sparse.hstack(
        [scipy.sparse.coo_array((np.ones(n), (np.arange(n), i))) for i in levels]
    )
    loss = lambda t, noise, y: sum(
        so.inv_quad_logdet((a @ a.T + t * b @ b.T).add_diagonal(noise), y)
    )
    step = jax.jit(jax.value_and_grad(loss))
    for noise in (0.7, 0.1):
        y = (effects + noise**0.5 * rng.normal(size=n)).astype(np.float32)
        low, middle, high = (
            sum(by_capacitance(z, np.repeat([1, t], counts), noise, y.astype(float)))
            for t in (0.99, 1, 1.01)
        )
        value, slope = step(1.0, np.full(n, noise, np.float32), y)
        assert abs(value - middle) < 2 and abs(slope - (high - low) / 0.02) < 0.2


@full
def test_insteval_has_the_published_deviance(data_dir, x64):
    table = np.loadtxt(data_dir / "insteval.csv.gz", int, delimiter=",", skiprows=1)
    student, lecturer, cell = (
        np.unique(c, return_inverse=True)[1] for c in (*table.T[:2], table[:, 2] + 2 * table[:, 3])
    )
    a, b, x, y = indicator(student, 2972), indicator(lecturer, 1128), np.eye(28)[cell], table[:, 4]

    @jax.jit
    def deviance(sd):
        f = so.factorize((sd[0] ** 2 * a @ a.T + sd[1] ** 2 * b @ b.T).add_diagonal(sd[2] ** 2))
        solved = f.solve(x)
        residual = y - x @ jnp.linalg.solve(x.T @ solved, solved.T @ y)
        return f.inv_quad(residual) + f.logdet() + len(y) * np.log(2 * np.pi)

    # The published standard deviations are rounded to four places.
    assert abs(deviance(jnp.array([0.3247, 0.5084, 1.1767])) - 237585.5534) < 1e-3


def slopes_within_schools(rng, n=700, pupils=150):
    """Correlated slopes for pupils, who are nested in schools, and a crossed grouping."""
    pupil, x, noise = rng.integers(pupils, size=n), rng.normal(size=n), rng.uniform(0.5, 2, n)
    at = np.tile(np.arange(n), 2), np.append(2 * pupil, 2 * pupil + 1)
    z = so.Sparse(np.append(np.ones(n), x), *at, (n, 2 * pupils))
    others = so.concatenate(
        [indicator(pupil // 10, 15), indicator(rng.integers(15, size=n), 15)], 1
    )
    g = lambda t: so.kron(so.Identity(pupils), jnp.array([[t[0], t[1]], [t[1], t[2]]]))
    return lambda t: (z @ g(t) @ z.T + t[3] * others @ others.T).add_diagonal(t[4] * noise)


@pytest.mark.full(optimized=False)
def test_a_sparse_capacitance(rng, x64, no_fallback):
    build, y = slopes_within_schools(rng), rng.normal(size=700)
    terms = jax.jit(jax.vmap(lambda t: build(t).to_dense()))(jnp.eye(5))

    @jax.jit
    @jax.value_and_grad
    def loss(t):
        assert "sparse Cholesky" in so.explain(build(t))
        return sum(so.inv_quad_logdet(build(t), y, throw=False))

    # The second has a correlation of one and a variance of zero, and the third has no effects.
    for t in np.array([[1, 0.3, 0.5, 0.2, 0.4], [1, 2, 4, 0, 0.4], [0, 0, 0, 0, 1]]):
        a = np.tensordot(t, terms, 1)
        (value, gradient), x, inverse = loss(t), np.linalg.solve(a, y), np.linalg.inv(a)
        assert_close(value, y @ x + np.linalg.slogdet(a)[1], 1e-12)
        assert_close(gradient, np.tensordot(terms, inverse - np.outer(x, x), 2), 1e-7)
    assert np.isnan(loss(np.array([1, 2, 1, 0.2, 0.4]))[0])


@pytest.mark.full(optimized=False)
def test_a_sparse_capacitance_has_second_derivatives_or_refuses(rng, x64, no_fallback):
    build, t = slopes_within_schools(rng), np.array([1, 0.3, 0.5, 0.2, 0.4])
    terms = jax.jit(jax.vmap(lambda t: build(t).to_dense()))(jnp.eye(5))
    inverse = np.linalg.inv(np.tensordot(t, terms, 1))
    both = jax.jit(
        lambda t: (jax.hessian(lambda t: so.logdet(build(t)))(t), so.inv(build(t)).diagonal())
    )
    hessian, diagonal = both(t)
    assert_close(hessian, -np.einsum("aij,bji->ab", inverse @ terms, inverse @ terms), 1e-10)
    assert_close(diagonal, np.diag(inverse), 1e-12)
    with pytest.raises(RuntimeError, match="no second derivative"):
        jax.block_until_ready(both(t * [1, 1, 1, 0, 1]))
