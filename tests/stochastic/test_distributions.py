import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_softmax

from structops import stochastic as st
from structops._core import errors
from structops._core.arrays import usual_promotion
from tests.stochastic.helpers import (
    KEY,
    assert_unbiased,
    derivatives,
    differences,
    estimates,
    jit,
    traced,
    value_and_grad,
)


def test_log_probs_broadcast(rng):
    logits, values = rng.normal(size=(2, 3)), rng.integers(2, size=(4, 2, 3))
    choices = np.array([[0, 2], [1, 3], [-1, 0]])

    def ours():
        return (
            st.Bernoulli(logits=logits).log_prob(values),
            st.Bernoulli(probs=expit(logits)).log_prob(values),
            st.Normal(logits, 2).log_prob(values),
            st.Categorical(logits=logits).log_prob(choices),
            st.Categorical(probs=np.exp(logits)).log_prob(choices),
            st.Categorical(logits=logits, one_hot=True).log_prob(np.eye(3)[choices[0]]),
        )

    coin = stats.bernoulli(expit(logits)).logpmf(values)
    die = np.c_[log_softmax(logits, -1), [-np.inf] * 2][np.arange(2), choices]
    expected = coin, coin, stats.norm(logits, 2).logpdf(values), die, die, die[0]
    for got, want in zip(jit(ours)(), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("k", [5, 100])
def test_categorical_frequencies(k, rng):
    p = rng.uniform(0.5, 2, k) * (np.arange(k) % 4 != 0)
    p[-1] = 0
    draw = jit(lambda probs: st.Categorical(probs=probs).sample(KEY))
    counts = np.bincount(draw(np.broadcast_to(p, (20_000, k))), minlength=k)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], 20_000 * p[p > 0] / p.sum()).pvalue > 1e-3


def test_entropy_with_an_impossible_outcome():
    def model(logits):
        q = st.Categorical(logits=logits)
        st.add_cost(-q.log_prob(st.sample("z", q, st.Enumerate())) / 2)
        st.add_cost(-jnp.log(q.probs[st.sample("again", q, st.Enumerate())]) / 2)

    value, gradient = value_and_grad(model, np.array([0, 1, -np.inf]))
    np.testing.assert_allclose([value, *gradient], [0.5822, 0.1966, -0.1966, 0], atol=1e-4)


def test_derivatives_for_probabilities_of_zero_and_one():
    def model(p):
        z = st.sample("z", st.Bernoulli(probs=p[:2]), st.Enumerate())
        st.add_cost((z[0] + 2 * z[1]) ** 2)
        q = st.Categorical(probs=jnp.array([p[2], 0.5 - p[2], 0.5]))
        st.add_cost(jnp.array([7, 1, 2])[st.sample("c", q, st.Enumerate())])

    value, gradient = value_and_grad(model, np.array([0.0, 1.0, 0.0]))
    np.testing.assert_allclose([value, *gradient], [5.5, 5, 4, 6], rtol=1e-6)


def test_importance_finds_the_derivative_at_a_probability_of_zero():
    estimator = st.Importance(st.Bernoulli(probs=0.5), 2)
    loss = st.expectation(lambda p: 1 + 3 * st.sample("z", st.Bernoulli(probs=p), estimator))
    assert_unbiased(estimates(loss, 0.0, order=1), [1, 3])


def test_types_are_kept(dtype):
    estimators = [st.Score(2, 1.0), st.UnorderedSet(2), st.WithoutReplacement(4), st.DisARM()]
    estimators += [st.SumAndSample(2), st.REBAR(), st.GumbelSoftmax(), st.Enumerate()]

    def model(t):
        def one(x):
            for i, estimator in enumerate(estimators):
                st.add_cost(st.sample(str(i), st.Bernoulli(logits=t), estimator).sum())
            st.add_cost(st.sample("x", st.Normal(x, 1.0)) > 0)

        st.plate("data", one, mask=t > 0, total=5)(t)

    assert traced(model, np.ones(3, dtype)).dtype == dtype


class Exponential:
    """Neither a pytree nor declared to be reparameterisable."""

    def __init__(self, rate):
        self.rate = rate

    def sample(self, key):
        return jax.random.exponential(key) / self.rate

    def log_prob(self, x):
        return jnp.log(self.rate) - self.rate * x


@pytest.mark.parametrize("estimator", [None, st.Reparam()])
def test_any_object_is_a_distribution(estimator):
    loss = st.expectation(lambda rate: st.sample("x", Exponential(rate), estimator))
    assert_unbiased(estimates(loss, 2.0), [0.5, -0.25, 0.25])


def test_reparam_refuses_an_object_whose_samples_have_no_derivative():
    class Coin(Exponential):
        def sample(self, key):
            return (jax.random.uniform(key) < self.rate).astype(float)

    loss = st.expectation(lambda p: st.sample("z", Coin(p), st.Reparam()))
    with pytest.raises(TypeError, match=r"`Reparam`.*`Coin`"):
        jax.grad(loss)(0.5, key=KEY)


@pytest.mark.full(optimized=False)
def test_numpyro_with_logits_of_zero_and_joint_supports():
    dist = pytest.importorskip("numpyro.distributions")

    @st.expectation
    def loss(t):
        st.add_cost(st.sample("a", dist.Bernoulli(logits=t[0])))
        pair = dist.Bernoulli(logits=t[0]).expand([2]).to_event(1)
        st.add_cost(st.sample("b", pair, st.Enumerate()).prod())
        st.add_cost(st.sample("c", dist.Binomial(3, logits=t), st.UnorderedSet(2)).prod() / 9)
        st.add_cost(st.sample("d", dist.Normal(t[0], jnp.exp(t[1]))) ** 2)
        st.add_cost(st.sample("e", dist.Poisson(jnp.exp(t[1])), st.Score(2)))

    def exact(t):
        p = expit(t)
        return p[0] + p[0] ** 2 + p.prod() + t[0] ** 2 + np.exp(2 * t[1]) + np.exp(t[1])

    theta = np.array([0.0, -0.5])
    assert_unbiased(estimates(loss, theta), differences(exact, theta))
    count = lambda: st.sample("n", dist.Poisson(1.0)).astype(float)
    text = st.describe(lambda: st.sample("x", dist.Gamma(1.0)) * count())
    assert "Gamma by Reparam" in text and "Poisson by Score" in text


@pytest.mark.full(optimized=False)
def test_a_cost_may_call_numpyros_log_prob_at_a_logit_of_zero():
    dist = pytest.importorskip("numpyro.distributions")

    @st.expectation
    def loss(t):
        st.add_cost(dist.Bernoulli(logits=t[0]).log_prob(1.0))
        one = jax.jit(lambda: dist.Binomial(3, logits=t[1]).log_prob(1.0))
        st.add_cost(st.plate("data", one, size=1)()[0])

    with usual_promotion():
        ours = derivatives(lambda t: loss(t, key=KEY), np.zeros(2))
    np.testing.assert_allclose(ours, [np.log(3 / 16), 0.5, -0.5, -0.25, 0, 0, -0.75], atol=1e-5)


def test_samples_of_a_shape_are_independent_draws():
    p = np.array([[0.2, 0.8], [0.6, 0.4]])
    wide = np.pad(p, ((0, 0), (0, 98)))
    kinds = [st.Bernoulli(probs=p[:, 1]), st.Categorical(probs=p), st.Categorical(probs=wide)]
    kinds += [st.Normal(p[:, 1], 0.5), st.Categorical(probs=p, one_hot=True)]
    *scalars, one_hot = jit(lambda key: [d.sample(key, (50, 40)) for d in kinds])(KEY)
    for draws in map(np.asarray, [*scalars, one_hot[..., 1]]):
        assert draws.shape == (50, 40, 2)
        assert_unbiased(draws.reshape(-1, 2), p[:, 1])
    assert jax.eval_shape(lambda: kinds[0].sample(KEY, 3)).shape == (3, 2)
    with pytest.raises(ValueError, match="`shape`"):
        kinds[0].sample(KEY, (-1,))


@pytest.mark.parametrize("estimator", [st.Score(), st.Enumerate(), st.UnorderedSet(2)])
def test_a_nan_logit_spoils_the_loss(estimator):
    model = lambda logits: st.sample("z", st.Categorical(logits=logits), estimator)
    assert np.isnan(jit(lambda x: st.expectation(model)(x, key=KEY))(np.array([0, np.nan, 1])))


def test_a_nan_logit_draws_nan_or_raises():
    logits = np.array([0, np.nan, 1])
    draw = lambda x: [d.sample(KEY) for d in (st.Bernoulli(x), st.Categorical(x, one_hot=True))]
    assert np.isnan(jit(draw)(logits)).tolist() == [[False, True, False], [True] * 3]
    with pytest.raises(RuntimeError, match="`logits`"):
        jit(lambda x: st.Categorical(x).sample(KEY))(logits).block_until_ready()


@pytest.mark.parametrize(
    "site",
    [
        lambda x: (st.Bernoulli(probs=x), st.Score()),
        lambda x: (st.Bernoulli(probs=x), st.Enumerate()),
        lambda x: (st.Categorical(probs=jnp.stack([x, 2.0])), st.Score()),
        lambda x: (st.Normal(0.0, x), st.Reparam()),
        lambda x: (st.Bernoulli(0.0), st.GumbelSoftmax(x)),
        lambda x: (st.Bernoulli(0.0), st.Importance(st.Bernoulli(probs=x + 1))),
    ],
)
def test_a_failed_check_spoils_the_result_where_a_callback_cannot_raise(site, monkeypatch):
    monkeypatch.setattr(errors, "raise_if", lambda failed, *_, **__: errors.any_over_vmap(failed))
    loss = st.expectation(lambda x: st.sample("z", *site(x)))
    assert np.isnan(jit(lambda x: loss(x, key=KEY))(-1.0))


@pytest.mark.full
def test_numpyros_wrappers_are_weighed_by_what_they_draw():
    dist = pytest.importorskip("numpyro.distributions")

    @st.expectation
    def loss(t):
        coins, either = dist.Bernoulli(logits=t[0] * jnp.ones(2)), dist.Categorical(logits=t)
        st.add_cost(st.sample("a", dist.MixtureSameFamily(either, coins), st.Score(2)))
        parts = [dist.Bernoulli(logits=t[0]), dist.Bernoulli(logits=t[0])]
        st.add_cost(st.sample("b", dist.MixtureGeneral(either, parts), st.Score(2)))
        masked = coins.mask(np.array([True, False])).to_event(1)
        st.add_cost(st.sample("c", masked, st.Score(2)).sum())
        st.add_cost(st.sample("d", masked, st.Enumerate()).sum())
        censored = dist.RightCensoredDistribution(dist.Normal(t[1], 1.0), True)
        st.add_cost(st.sample("e", censored, st.Score(2)))

    theta = np.array([0.0, -0.5])
    assert_unbiased(estimates(loss, theta), differences(lambda t: 6 * expit(t[0]) + t[1], theta))
    with pytest.raises(TypeError, match=r"st\.add_cost"):
        traced(lambda: st.sample("u", dist.Unit(1.0)))


@pytest.mark.parametrize("name", ["Gamma", pytest.param("Beta", marks=pytest.mark.full)])
def test_a_second_derivative_in_a_concentration_names_score(name):
    make = getattr(pytest.importorskip("numpyro.distributions"), name)
    loss = st.expectation(lambda a, b, estimator=None: st.sample("x", make(a, b), estimator))
    shape = lambda fn, *args: jax.eval_shape(lambda: fn(2.0, 3.0, *args, key=KEY)).shape
    for second in jax.hessian(loss), jax.grad(jax.grad(loss)):
        with pytest.raises(TypeError, match=r"st\.Score"):
            shape(second)
    assert shape(jax.grad(loss)) == shape(jax.hessian(loss), st.Score()) == ()
    assert name == "Beta" or shape(jax.hessian(loss, 1)) == ()
