"""The rules: exact answers and derivatives, also at sizes that only structure allows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from structops.linalg._numerics import lapack
from structops.testing import check_operator
from tests.operators.zoo import Cumulative, Zoo, assert_close, lift, rbf

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")
blocks = scipy.linalg.block_diag


def plus(pair, d):
    return lift(lambda a: a.add_diagonal(d), lambda a: a + d * np.eye(len(a)), pair)


RULES = {
    "woodbury": lambda z: plus(z.gram(70), 0.5),
    "woodbury_general": lambda z: lift(
        lambda a, b, c: a + 0.1 * b - 0.01 * c, None, z.diagonal(70), z.low_rank(70, 70), z.gram(70)
    ),
    "woodbury_on_blocks": lambda z: plus(
        lift(
            lambda a, b: so.block_diag(so.repeat(a, 35)) + b,
            lambda a, b: blocks(*[a] * 35) + b,
            z.psd(2),
            z.gram(70),
        ),
        0.5,
    ),
    "shifted_kronecker": lambda z: plus(
        lift(
            lambda a, b, c: 2 * so.kron(a, so.kron(b, c)),
            lambda a, b, c: 2 * np.kron(a, np.kron(b, c)),
            z.gram(3),
            z.identity(2),
            z.psd(2),
        ),
        0.5,
    ),
}


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", RULES)
def test_rules_agree_with_the_dense_matrix(name, rng):
    build, matrix = RULES[name](Zoo(rng))
    op, b = build(), rng.normal(size=(len(matrix), 2))
    tangent = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), op)

    def lazy(op):
        return so.solve(op, b), *so.inv_quad_logdet(op, b)

    def dense(op):
        a = op.to_dense()
        a = (a + a.T) / 2 if op.is_symmetric else a
        x = jnp.linalg.solve(a, b)
        return x, (b * x).sum(0), jnp.linalg.slogdet(a)[1]

    both = jax.jit(lambda op: [jax.jvp(f, (op,), (tangent,)) for f in (lazy, dense)])
    (found, slopes), (_, expected_slopes) = both(op)
    x = np.linalg.solve(matrix, b)
    for value, want in zip(found, (x, (b * x).sum(0), np.linalg.slogdet(matrix)[1]), strict=True):
        assert_close(value, want, 1e-10)
    # The oracle sees only the symmetric part of a tangent, as the two scalars do.
    for slope, want in list(zip(slopes, expected_slopes, strict=True))[op.is_symmetric :]:
        assert_close(slope, want, 1e-9)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("lengthscale", [1e-3, 1.0], ids=["repeated eigenvalues", "distinct"])
def test_shifted_kronecker_hessian(lengthscale, rng):
    x, w, y = np.arange(3.0), rng.normal(size=(4, 4)), rng.normal(size=12)

    def build(p):
        left = so.Kernel(so.kernels.RBF(lengthscale * p[0]), x)
        right = so.psd(jnp.eye(4) + (p[1] - 1) * (w + w.T))
        return (p[2] * so.kron(left, right)).add_diagonal(p[3])

    def dense(p):
        a = build(p).to_dense()
        return y @ jnp.linalg.solve(a, y) + jnp.linalg.slogdet(a)[1]

    lazy = lambda p: sum(so.inv_quad_logdet(build(p), y))
    p = jnp.array([1.0, 1.0, 2.0, 0.3])
    found, expected = jax.jit(
        lambda p: [(jax.grad(f)(p), jax.hessian(f)(p)) for f in (lazy, dense)]
    )(p)
    assert_close(found[0], expected[0], 1e-10)
    assert_close(found[1], expected[1], 1e-10)
    with pytest.raises(NotImplementedError, match="up to the second"):
        jax.eval_shape(jax.jacfwd(jax.hessian(lazy)), p)


def test_scaled_identity():
    assert_close(so.logdet(2 * so.Identity(5)), 5 * np.log(2), 1e-15)


@pytest.mark.full(optimized=False)
def test_sizes_that_could_never_be_formed(rng):
    (small, a), d, u = (
        Zoo(rng).psd(3),
        rng.uniform(1, 2, (2, 300_000)),
        rng.normal(size=(300_000, 2)),
    )
    one, spectrum = np.linalg.slogdet(a)[1], np.linalg.eigvalsh(a)
    capacitance = np.linalg.slogdet(np.eye(2) + u.T @ (u / d[0, :, None]))[1]
    million = so.block_diag(so.repeat(small(), 1_000_000))
    cases = [
        (million, 1e6 * one),
        (-million.add_diagonal(1.0)[3:, 3:], 999_999 * np.log(spectrum + 1).sum()),
        (so.stack([so.Diagonal(d[0]), so.Diagonal(d[1])]), np.log(d).sum(1)),
        (so.LowRank(u).add_diagonal(d[0]), np.log(d[0]).sum() + capacitance),
        (so.kron(million, small()), 6e6 * one),
        (
            so.block_diag(so.kron(so.Diagonal(d[0]), small()), million).add_diagonal(2.0),
            np.log(np.outer(d[0], spectrum) + 2).sum() + 1e6 * np.log(spectrum + 2).sum(),
        ),
    ]
    for op, expected in cases:
        assert_close(so.logdet(op), expected, 1e-12)


def test_many_right_hand_sides_share_a_factorisation(rng):
    (build, a), b = Zoo(rng).dense(4, 4), rng.normal(size=(3, 1, 4, 2))
    batch = so.repeat(build(), 5)
    inv_quad, logdet = so.inv_quad_logdet(batch, b)
    assert_close(inv_quad, np.broadcast_to((b * np.linalg.solve(a, b)).sum(-2), (3, 5, 2)), 1e-12)
    assert_close(logdet, np.full(5, np.linalg.slogdet(a)[1]), 1e-12)
    assert so.factorize(batch).solve(b).shape == (3, 5, 4, 2)


def test_woodbury_with_one_tiny_diagonal_entry(rng):
    u, d, b = rng.normal(size=(100, 3)), np.ones(100), rng.normal(size=100)
    for d[0] in (1e-9, 1e-17, 0):
        expected = np.linalg.solve(u @ u.T + np.diag(d), b)
        assert_close(so.solve(so.LowRank(u).add_diagonal(d), b), expected, 1e-11)
    d[:4] = 0
    with pytest.raises(RuntimeError, match="singular"):
        so.solve(so.LowRank(u).add_diagonal(d), b)


def test_empty_matrices_and_batches():
    inv_quad, logdet = so.inv_quad_logdet(so.Dense(np.zeros((0, 0))), np.zeros(0))
    assert (inv_quad, logdet) == (0, 0)
    assert so.solve(np.zeros((0, 3, 3)), np.ones(3)).shape == (0, 3)
    assert so.solve(np.eye(3), np.ones((3, 0))).shape == (3, 0)


@pytest.mark.full(optimized=False)
@pytest.mark.timeout(120, method="thread")  # A deadlock in XLA can't be interrupted by a signal.
def test_batched_factorisations_do_not_hang(rng):
    points = [rng.normal(size=(64, n, 2)).astype("f") for n in (48, 64, 96, 128)]

    def loss(noise, *xs):
        kernels = [so.Kernel(so.kernels.RBF(), x).add_diagonal(noise) for x in xs]
        op = so.block_diag(*kernels[:3], kernels[3].to_dense())
        return sum(so.inv_quad_logdet(op, jnp.ones(len(op), "f")))

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(loss)))(np.ones(64, "f"), *points)
    a = blocks(*(rbf(x[-1], x[-1]) for x in points)) + np.eye(336)
    inverse = np.linalg.inv(a)
    assert_close(values[-1], inverse.sum() + np.linalg.slogdet(a)[1], 1e-4)
    assert_close(gradients[-1], inverse.trace() - (inverse.sum(0) ** 2).sum(), 1e-4)


class Differences(eqx.Module):
    weights: jax.Array

    def solve(self, b):
        return jnp.diff(b, axis=0, prepend=0) / self.weights[:, None]

    def logdet(self):
        return jnp.log(self.weights).sum()


@pytest.mark.full(optimized=False)
def test_a_registered_rule_serves_any_nesting(rng):
    class Ruled(Cumulative):
        pass

    w = rng.uniform(1, 2, 100_000)
    op = so.block_diag(2 * Ruled(w), so.kron(Ruled(w).T, so.Identity(2)))
    with pytest.raises(ValueError, match="refused"):
        so.logdet(op)
    small = Ruled(jnp.asarray(w[:4]))
    so.solve(small, np.ones(4))

    calls = []
    so.linalg.register(Ruled)(lambda op: calls.append(1) or Differences(op.weights))
    so.solve(small, np.ones(4))
    assert calls, "a program compiled earlier hid the rule"
    assert_close(so.logdet(op), np.log(2 * w).sum() + 2 * np.log(w).sum(), 1e-12)
    check_operator(small.T, (np.tri(4) * w[:4]).T)


@pytest.mark.parametrize("wrap", [lambda op, **options: op, so.factorize])
def test_a_rule_may_delegate(wrap):
    class Ruled(Cumulative):
        pass

    @so.linalg.register(Ruled)
    def _(op, **options):
        return wrap(so.Triangular(jnp.ones((3, 3))) @ so.Diagonal(op.weights), **options)

    assert_close(so.solve(Ruled(jnp.array([1.0, 2.0, 4.0])), np.arange(3.0)), [0, 0.5, 0.25], 1e-14)


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-9])
def test_woodbury_does_not_cancel_on_its_own_columns(noise, rng):
    u = rng.normal(size=(2000, 10)).astype("f")
    op, y, wide = so.LowRank(u).add_diagonal(noise), u @ u[0], u.astype(float)
    basis, values, _ = np.linalg.svd(wide, full_matrices=False)
    expected = ((basis.T @ y) ** 2 / (values**2 + noise)).sum()
    inv_quad, x = so.inv_quad_logdet(op, y, throw=False)[0], so.solve(op, y, throw=False)
    for found in (inv_quad, y @ np.asarray(x, float)):
        assert abs(float(found) / expected - 1) < 1e-3 if noise >= 1e-4 else np.isnan(found)


def test_woodbury_on_a_batch_of_good_and_nearly_dependent_features(rng):
    u, y = rng.normal(size=(3, 40, 3)).astype("f"), rng.normal(size=(3, 40)).astype("f")
    u[1, :, 1] = u[1, :, 0] + 1e-3 * u[1, :, 1]
    u[1] *= 8
    loss = lambda u, d, y: sum(so.inv_quad_logdet(so.LowRank(u).add_diagonal(d), y))
    d = np.full_like(y, 0.5)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1, 2))))(u, d, y)
    for i, wide in enumerate(np.float64(u)):
        inverse = np.linalg.inv(wide @ wide.T + np.diag(d[i]))
        x = inverse @ y[i]
        slope = inverse - np.outer(x, x)
        assert_close(values[i], y[i] @ x - np.linalg.slogdet(inverse)[1], 2e-4)
        for found, expected in zip(slopes, (2 * slope @ wide, np.diag(slope), 2 * x), strict=True):
            assert_close(found[i], expected, 2e-3)


@pytest.mark.parametrize("n", [1, 2, 17])
def test_the_order_of_pivoted_rows_is_scipy_s(n, rng):
    matrices = rng.normal(size=(6, n, n))
    orders = jax.jit(jax.vmap(lapack._order))(
        np.array([scipy.linalg.lu_factor(a)[1] for a in matrices])
    )
    for a, order in zip(matrices, np.asarray(orders), strict=True):
        np.testing.assert_array_equal(order, np.argsort(scipy.linalg.lu(a, p_indices=True)[0]))


@pytest.mark.full(optimized=False)
def test_an_operator_that_is_not_psd_presumes_nothing_of_its_parts(rng):
    zoo = Zoo(rng)
    general, eye = zoo.dense(3, 3), zoo.identity(3)
    mixed = lift(so.block_diag, blocks, general, eye, zoo.kernel(3))
    cases = [
        lift(lambda a: -2.0 * a, None, mixed),
        plus(mixed, -7.0),
        lift(lambda a, b: a + 7 * b, None, mixed, zoo.diagonal(9)),
        lift(lambda a, b: (-2 * a) @ b, None, eye, general),
        lift(lambda a, b: so.kron(-2 * a, b), lambda a, b: np.kron(-2 * a, b), eye, general),
        lift(lambda a, b: a + b, None, zoo.zero(9, 9), zoo.diagonal(9)),
    ]
    values = jax.jit(lambda: [so.logdet(build()) for build, _ in cases])()
    assert_close(values, [np.linalg.slogdet(matrix)[1] for _, matrix in cases], 1e-12)


def test_a_float32_factor_does_not_claim_float64():
    assert so.factorize(np.eye(2, dtype="f")).solve(np.ones(2)).dtype == np.float32
