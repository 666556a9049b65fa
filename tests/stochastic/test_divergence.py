"""`st.kl` and entropies, against SciPy and dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import structops as so
from structops import stochastic as st
from structops._core.tracing.jaxprs import equations_within
from tests.stochastic.helpers import THETA, derivatives, differences, jit

pytestmark = pytest.mark.usefixtures("quick_compile")
full = lambda *values: pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.full
def test_elementwise_distributions_to_second_order():
    a, b = np.array([[1.0, -2.0, 0.5], [0.3, 0.0, 4.0]]), np.array([0.2, 1.0, -1.0])
    closed = np.array([0, -np.inf, 0])

    def ours(t):
        pairs = [
            (st.Bernoulli(t[0] * a + closed), st.Bernoulli(probs=jax.nn.sigmoid(t[1] * b))),
            (st.Categorical(t[0] * a + closed), st.Categorical(t[1] * b + closed)),
            (st.Normal(t[0] * a, jnp.exp(t[1])), st.Normal(b, jnp.exp(t[0] * b))),
        ]
        return sum((st.kl(q, p) + 2 * q.entropy()).sum() for q, p in pairs)

    def exact(t):
        coin = lambda x: np.stack([special.expit(x), special.expit(-x)])
        die = lambda x: special.softmax(x + closed, -1)
        pairs = [(coin(t[0] * a + closed), coin(t[1] * b[None])), (die(t[0] * a), die(t[1] * b))]
        total = sum((special.rel_entr(q, p) + 2 * special.entr(q)).sum() for q, p in pairs)
        q, p = stats.norm(t[0] * a, np.exp(t[1])), stats.norm(b, np.exp(t[0] * b))
        return total + np.sum(q.entropy() - p.logpdf(q.mean()) + q.var() / p.var() / 2)

    np.testing.assert_allclose(derivatives(ours), differences(exact), rtol=1e-4)


def test_choices_that_never_happen():
    def run():
        sure, rare = st.Categorical(probs=[1.0, 0.0]), st.Categorical(logits=[0.0, -500.0])
        always, closed = st.Bernoulli(logits=np.inf), st.Categorical(logits=[0.0, -np.inf])
        pairs = [(closed, closed), (sure, rare), (rare, sure), (always, st.Bernoulli(probs=0.5))]
        return [*(st.kl(q, p) for q, p in pairs), closed.entropy(), always.entropy()]

    np.testing.assert_allclose(jit(run)(), [0, 0, np.inf, np.log(2), 0, 0], atol=1e-7)


def dense_kl(gap, q, p):
    terms = np.trace(np.linalg.solve(p, q)) + gap @ np.linalg.solve(p, gap) - len(gap)
    return (terms + np.linalg.slogdet(p)[1] - np.linalg.slogdet(q)[1]) / 2


def covariance(kind, n, t):
    x = np.linspace(0, 1, n)
    pair = so.psd(jnp.array([[2.0, 0.5], [0.5, 1.0]]) + t**2 * jnp.eye(2))
    return {
        "diagonal": lambda: so.Diagonal(1 + x * t**2),
        "low rank": lambda: so.LowRank(np.c_[x, 1 - x * x] * t).add_diagonal(0.5 + x),
        "blocks": lambda: so.block_diag(so.repeat(pair, n // 2)),
        "kronecker": lambda: 3 * so.kron(pair, so.Diagonal(1 + x[::2])),
        "kernel": lambda: so.Kernel(so.kernels.RBF(jnp.exp(t)), x).add_diagonal(0.5),
    }[kind]()


PAIRS = [
    ("low rank", "low rank"),
    ("kronecker", "kronecker"),
    ("blocks", "blocks"),
    ("low rank", "diagonal"),
    ("diagonal", "kronecker"),
]


@pytest.mark.parametrize(("q", "p"), [full(*pair) for pair in [*PAIRS[:3], ("kernel", "blocks")]])
def test_operator_covariances_with_gradients(q, p, x64):
    gap = np.sin(np.arange(70))
    pair = lambda t: (covariance(q, 70, t[0]), covariance(p, 70, t[1]))
    dense = jit(lambda t: [op.to_dense() for op in pair(t)])
    ours = lambda t: st.kl(*map(st.MultivariateNormal, (gap, 0.0), pair(t)))
    exact = differences(lambda t: dense_kl(gap, *map(np.asarray, dense(t))))
    np.testing.assert_allclose(np.append(*jit(jax.value_and_grad(ours))(THETA)), exact[:3], 1e-4)


@pytest.mark.parametrize(("q", "p"), [PAIRS[0], *(full(*pair) for pair in PAIRS[1:])])
def test_structure_takes_no_solve_for_each_column(q, p):
    n = 200_000
    ours = lambda t: st.kl(*(st.MultivariateNormal(0.0, covariance(k, n, t)) for k in (q, p)))
    eqns = equations_within(jax.make_jaxpr(ours)(0.5))
    sizes = [(eqn.params.get("length", 0), v.aval.size) for eqn in eqns for v in eqn.outvars]
    steps, entries = np.max(sizes, 0)
    assert entries <= 16 * n and (steps < 100 or q == "blocks")


def test_batches_broadcast_and_a_normal_stands_for_a_vector(rng):
    roots, mean, scale = rng.normal(size=(2, 3, 5)), rng.normal(size=(4, 1, 3)), np.arange(1, 4.0)
    matrices = roots @ roots.mT

    def run():
        wide, plain = st.MultivariateNormal(mean, matrices), st.Normal(1.0, scale)
        return st.kl(wide, plain), st.kl(plain, wide), wide.entropy(), wide.variance

    forward, backward, entropy, variance = map(np.asarray, jit(run)())
    for i, j in np.ndindex(4, 2):
        gap, pair = mean[i, 0] - 1, (matrices[j], np.diag(scale**2))
        exact = dense_kl(gap, *pair), dense_kl(gap, *pair[::-1])
        np.testing.assert_allclose([forward[i, j], backward[i, j]], exact, 1e-4)
        np.testing.assert_allclose(
            entropy[i, j], stats.multivariate_normal(cov=pair[0]).entropy(), 1e-5
        )
        np.testing.assert_allclose(variance[i, j], np.diag(pair[0]), 1e-6)


@pytest.mark.full
def test_ragged_covariances(rng):
    xs = [rng.normal(size=n) for n in (3, 0, 2)]
    x = so.Ragged.from_list(xs, capacity=6)

    def run(key):
        kernel = lambda length, noise: so.Kernel(so.kernels.RBF(length), x).add_diagonal(noise)
        q, p = (
            st.MultivariateNormal(x, kernel(1.0, 0.1)),
            st.MultivariateNormal(1, kernel(2.0, 0.5)),
        )
        return st.kl(q, p), q.entropy(), q.variance.values, q.sample(key, (40, 100)).values

    kl, entropy, variance, draws = map(np.asarray, jit(run)(jax.random.key(0)))
    rbf = lambda x, noise: np.exp(-((x[:, None] - x) ** 2) / 2) + noise * np.eye(len(x))
    exact = [dense_kl(x - 1, rbf(x, 0.1), rbf(x / 2, 0.5)) for x in xs]
    np.testing.assert_allclose(kl, exact, 1e-4)
    exact = [np.linalg.slogdet(2 * np.pi * np.e * rbf(x, 0.1))[1] / 2 for x in xs]
    np.testing.assert_allclose(entropy, exact, 1e-4)
    np.testing.assert_allclose(variance[:5], 1.1, 1e-6)
    np.testing.assert_allclose(np.cov(draws[:3].reshape(3, -1)), rbf(xs[0], 0.1), atol=0.08)
    np.testing.assert_allclose(draws.mean((1, 2)), x.values, atol=0.07)


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        (lambda: (st.Bernoulli(0.0), st.Normal(0.0, 1.0)), TypeError, "`Bernoulli` and `Normal`"),
        (lambda: (st.Categorical([0.0]), st.Categorical([0.0, 1.0])), ValueError, "1 and 2"),
        (lambda: (st.Bernoulli(np.ones(2)), st.Bernoulli(np.ones(3))), ValueError, "broadcast"),
        (lambda: [st.MultivariateNormal(0.0, np.eye(n)) for n in (1, 2)], ValueError, "1 and 2"),
    ],
)
def test_mismatches(pair, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: st.kl(*pair()))
