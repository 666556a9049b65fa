"""Costs that jump or have a kink, and supports that move."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn
from scipy import stats

import structops as so
from structops import stochastic as st
from structops._core.arrays import usual_promotion
from tests.stochastic.helpers import KEY, assert_unbiased, differences, estimates

W = np.array([[1.0, -2.0, 0.5], [0.3, 1.0, 1.0], [0.0, 1.0, -1.0]], np.float32)
real = lambda x: x.astype(float)
count = lambda z: lax.while_loop(lambda x: x[0] < 5, lambda x: (x[0] + 1, x[1] + 1), (z, 0.0))[1]

JUMPS = {
    "comparison": lambda z: real(z > 0),
    "sign": jnp.sign,
    "floor": jnp.floor,
    "ceil": jnp.ceil,
    "round": jnp.round,
    "integer": lambda z: real(z.astype(int)),
    "remainder": lambda z: z % 2,
    "floor division": lambda z: z // 2,
    "heaviside": lambda z: jnp.heaviside(z, 0.5),
    "quotient": lambda z: z / abs(z),
    "scaled quotient": lambda z: 0.5 * z / jnp.sqrt(z * z),
    "inverse quotient": lambda z: abs(z) / z,
    "relu's quotient": lambda z: nn.relu(z) / z,
    "angle": lambda z: jnp.arctan2(z[0], z[1]),
    "copysign": lambda z: jnp.copysign(1.0, z),
    "signbit": lambda z: real(jnp.signbit(z)),
    "argmax": lambda z: real(z.argmax()),
    "argsort": lambda z: z.argsort().astype(float) * W[0],
    "top k": lambda z: jnp.asarray(W[0])[lax.top_k(z, 2)[1]],
    "one-hot maximum": lambda z: real(z == z.max()) * W[0],
    "lookup": lambda z: jnp.asarray(W[0])[jnp.searchsorted(W[1, :2], z)],
    "histogram": lambda z: real(jnp.histogram(z, np.arange(3.0))[0]),
    "threshold": lambda z: jnp.where(z > 1, z, 0),
    "small jump": lambda z: jnp.where(z > 0, z + 1e-3, 0),
    "window": lambda z: jnp.where((z - 3) ** 2 < 1e-6, z, 0),
    "other's sign": lambda z: jnp.where(z[0] > 0, z[1], 0),
    "pairs": lambda z: real(z[:, None] > z[None]),
    "dead unit": lambda z: real(nn.relu(z) == 0),
    "live unit": lambda z: real(nn.relu(W @ z) > 0),
    "nonzero": lambda z: real(jnp.maximum(z, 0).astype(bool)),
    "any": lambda z: real(jnp.any(z > 0)),
    "cond": lambda z: lax.cond(z[0] > 0, lambda: z + 1, lambda: z),
    "switch": lambda z: lax.switch(z[0].astype(int), [lambda: z, lambda: -z]),
    "jit": jax.jit(jax.checkpoint(lambda z: real(z > 0))),
    "scan": lambda z: lax.scan(lambda c, x: (jnp.sign(c) + x, c), 0.0, z)[1],
    "while": lambda z: count(z[0]),
    "masked softmax": lambda z: nn.softmax(jnp.where(z > 0, W[0], -jnp.inf))[0],
    "nucleus": lambda z: nn.softmax(jnp.where(nn.softmax(z) > 0.1, z, -jnp.inf))[0],
    "nearest": lambda z: jax.scipy.ndimage.map_coordinates(W[0], [z], 0),
    "gate": lambda z: nn.softmax(jnp.where(W @ nn.relu(z) > 0, z, -jnp.inf))[0],
    "box": lambda z: jax.scipy.stats.uniform.pdf(z),
    "likelihood of zero": lambda z: nn.logsumexp(jax.scipy.stats.expon.logpdf(z)),
    "ragged": lambda z: real(so.ragged.argmax(so.Ragged.from_lengths(z, np.array([3])))),
}
KINKS = {
    "relu": nn.relu,
    "relu6": nn.relu6,
    "maximum": lambda z: jnp.maximum(z, 0),
    "where": lambda z: jnp.where(z > 0, z, 0),
    "where, reversed": lambda z: jnp.where(z <= 0, jnp.zeros_like(z), z),
    "where, with an array": lambda z: jnp.where(z > 0, z, np.zeros(3)),
    "product": lambda z: z * real(z > 0),
    "heaviside": lambda z: z * jnp.heaviside(z, 0.0),
    "cond": lambda z: lax.cond(z[0] > 0, lambda: z[0], lambda: 0.0),
    "piecewise": lambda z: jnp.piecewise(z, [z < 0], [0.0, lambda x: x]),
    "select": lambda z: jnp.select([z < -1, z < 1], [-jnp.ones(3), z], 1.0),
    "twice computed": lambda z: jnp.where(W @ z > 0, W @ z, 0),
    "sliced mask": lambda z: real(z > 0)[1] * z[1],
    "shifted": lambda z: jnp.where(z > 0.1, 3 * z - 0.3, 0),
    "abs": abs,
    "sign times": lambda z: jnp.sign(z) * z,
    "soft threshold": lambda z: jnp.sign(z) * jnp.maximum(abs(z) - 0.5, 0),
    "greater of two": lambda z: (m := real(z[0] > z[1])) * z[0] + (1 - m) * z[1],
    "max": jnp.max,
    "at the argmax": lambda z: z[z.argmax()],
    "sort": lambda z: jnp.sort(z) * W[0],
    "median": jnp.median,
    "clip": lambda z: jnp.clip(z, -1, 1),
    "clipped log": lambda z: jnp.log(jnp.clip(z, 1e-30)),
    "clipped norm": lambda z: jnp.where((n := jnp.linalg.norm(z)) > 2, 2 * z / n, z),
    "leaky relu": nn.leaky_relu,
    "selu": nn.selu,
    "hard tanh": nn.hard_tanh,
    "hard swish": nn.hard_swish,
    "interp": lambda z: jnp.interp(z, np.arange(3.0), W[0]),
    "linear": lambda z: jax.scipy.ndimage.map_coordinates(W[0], [z], 1),
    "network": lambda z: nn.leaky_relu(W @ nn.relu(W @ z + 1)),
    "laplace": jax.scipy.stats.laplace.logpdf,
}
SMOOTH = {
    "softplus": nn.softplus,
    "softplus by hand": lambda z: jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-abs(z))),
    "softplus, cut off": lambda z: jnp.where(z > 20, z, jnp.log1p(jnp.exp(z))),
    "elu": nn.elu,
    "celu": nn.celu,
    "gelu": lambda z: nn.gelu(z, approximate=False) + nn.gelu(z) + nn.mish(z),
    "huber": optax.huber_loss,
    "huber by where": lambda z: jnp.where(abs(z) < 0.3, z**2 / 2, 0.3 * (abs(z) - 0.15)),
    "huber by masks": lambda z: real(abs(z) < 1) * z**2 / 2 + real(abs(z) >= 1) * (abs(z) - 0.5),
    "logsumexp": nn.logsumexp,
    "softmax": lambda z: nn.softmax(z) * nn.log_softmax(z),
    "cross-entropy": lambda z: optax.sigmoid_binary_cross_entropy(z, W[0] > 0),
    "logsumexp by hand": lambda z: z.max() + jnp.log(jnp.exp(z - z.max()).sum()),
    "modulus": lambda z: abs(jnp.fft.fft(z)) + optax.safe_norm(z, 1e-6),
    "standardize": nn.standardize,
    "safe norm": lambda z: jnp.where((n := jnp.sqrt(jnp.sum(z**2))) > 0, z / n, 0),
    "sinc": lambda z: jnp.sinc(z) + jnp.nan_to_num(z) + jnp.hypot(z, 1.0),
    "normal cdf": lambda z: jax.scipy.stats.norm.cdf(z) + jax.scipy.stats.norm.logcdf(z),
    "gamma": lambda z: nn.logsumexp(jax.scipy.stats.gamma.logpdf(jnp.exp(z), 2.0)),
    "normal": lambda z: st.Normal(z, jnp.exp(z)).log_prob(1.0),
    "bernoulli": lambda z: st.Bernoulli(probs=nn.sigmoid(z)).log_prob(nn.sigmoid(z)),
    "categorical": lambda z: st.Categorical(z, one_hot=True).log_prob(nn.softmax(z)),
    "kl": lambda z: st.kl(st.Categorical(z), st.Categorical(W[0])),
    "covariance": lambda z: st.MultivariateNormal(0.0, jnp.diag(jnp.exp(z))).log_prob(W[0]),
    "linear algebra": lambda z: jnp.linalg.slogdet(jnp.diag(z) + W)[1],
    "dropout": lambda z: z * real(jax.random.bernoulli(st.key(), 0.5, (3,))),
    "straight through": lambda z: z + lax.stop_gradient(jnp.round(z) - z),
}


def model_of(cost, estimator=None):
    return lambda m: jnp.sum(cost(st.sample("z", st.Normal(m, jnp.ones(3)), estimator)))


def derive(model, order=1):
    """Trace a derivative, which is where it is refused."""
    fn = lambda m: st.expectation(model)(m, key=KEY)
    for _ in range(order):
        fn = jax.grad(fn)
    return jax.eval_shape(fn, 0.3)


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_gets_score(name):
    assert "by Score" in st.describe(model_of(JUMPS[name]), 0.3)


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_keeps_reparam(name):
    assert "by Reparam" in st.describe(model_of(KINKS[name]), 0.3)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", KINKS)
def test_a_kink_has_one_derivative(name):
    derive(model_of(KINKS[name]))
    with pytest.raises(TypeError, match="kink"):
        derive(model_of(KINKS[name]), 2)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_cost_has_two_derivatives(name):
    assert derive(model_of(SMOOTH[name], st.Reparam()), 2).shape == ()


def test_slope_and_curvature_of_a_step():
    loss = st.expectation(lambda m: real(st.sample("z", st.Normal(m, 1.0)) > 0))
    bell = stats.norm.pdf(0.3)
    assert_unbiased(estimates(loss, 0.3), [stats.norm.cdf(0.3), bell, -0.3 * bell])


@pytest.mark.full(optimized=False)
def test_jumps_through_sites_plates_and_scans():
    def model(t):
        a = st.sample("a", st.Normal(t[0], 1.0))
        st.add_cost(st.sample("coin", st.Bernoulli(probs=0.2 + 0.6 * real(a > 0)), st.Enumerate()))
        b = st.sample("b", st.Normal(t[1], 0.6))
        st.add_cost(real(st.sample("c", st.Normal(b, 0.8)) > 0))
        one = lambda: st.sample("d", st.MultivariateNormal(t, np.eye(2))).argmax()
        st.add_cost(real(st.plate("data", one, size=2)().sum()))

        def step(x, _):
            st.add_cost(real(x > 0))
            return x + st.sample("move", st.Normal(t[0], 1.0)), None

        st.scan("time", step, 0.0, length=3)

    def exact(t):
        cdf = stats.norm.cdf
        walk = cdf(t[0]) + cdf(2**0.5 * t[0])
        return 0.2 + 0.6 * cdf(t[0]) + cdf(t[1]) + 2 * cdf((t[1] - t[0]) / 2**0.5) + walk

    assert_unbiased(estimates(st.expectation(model), order=1), differences(exact))
    text = st.describe(model, np.zeros(2))
    assert "b: float32[], Normal by Reparam" in text and text.count("Normal by Score") == 4


def bell(m=0.0, estimator=None):
    return st.sample("z", st.Normal(m, 1.0), estimator)


@pytest.mark.parametrize(
    "model",
    [
        lambda t: bell(t, st.Reparam(4)) > 0,
        lambda t: bell() > t,
        lambda t: bell(t, st.Score()) > t,
        lambda t: jax.random.bernoulli(st.key(), t),
        lambda t: st.Bernoulli(t).sample(st.key()),
        lambda t: st.Categorical(t * W[0]).sample(st.key()),
        lambda t: st.sample("z", st.Bernoulli(t), st.REBAR()) > 0.5,
        lambda t: st.sample("z", st.Bernoulli(t), st.RELAX(jnp.round)),
        lambda t: bell(t, st.LAX(jnp.sign)),
    ],
)
def test_a_derivative_that_would_miss_a_jump_is_refused(model):
    assert derive(model, 0).shape == ()
    with pytest.raises(TypeError, match="jumps"):
        derive(model)


@pytest.mark.parametrize(
    "model",
    [
        lambda t: t * real(bell() > 0),
        lambda t: bell(t, st.Reparam()) * real(t > 0),
        lambda t: real(st.sample("z", st.Bernoulli(t)) > t),
        lambda t: t * real(lax.stop_gradient(bell(t, st.Reparam())) > 0),
        lambda t: st.report("sign", bell(t, st.Reparam()) > 0),
        lambda t: st.add_cost(t * real(bell(t, st.Reparam()) > 0), credit=False),
        lambda t: st.sample("z", st.Bernoulli(t), st.RELAX(nn.relu)) > 0.5,
        lambda t: nn.relu(bell(t, st.Score())),
    ],
)
def test_a_break_that_biases_nothing_is_not_refused(model):
    assert derive(model, 2).shape == ()


def test_only_what_moves_a_break_is_refused():
    loss = st.expectation(
        lambda w, t: w**2 * (real(bell() > t) + abs(st.sample("y", st.Normal(t, 1))))
    )
    assert jax.eval_shape(jax.hessian(lambda w, t: loss(w, t, key=KEY)), 1.0, 0.0).shape == ()
    with pytest.raises(TypeError, match=r"kink \(at `abs`\)"):
        derive(lambda t: abs(bell(t)), 2)


def test_a_jump_in_curvature_refuses_the_third_derivative():
    with pytest.raises(TypeError, match="kink"):
        derive(model_of(nn.elu), 3)
    assert derive(model_of(nn.softplus), 3).shape == ()


class Made:
    """A distribution that declares no support, and whose `log_prob` doesn't check one."""

    def __init__(self, sample, log_prob):
        self.sample, self.log_prob = sample, log_prob


@pytest.mark.parametrize(
    "make",
    [
        lambda t: Made(lambda key: t * jax.random.uniform(key), lambda x: -jnp.log(t)),
        lambda t: Made(lambda key: t + jax.random.exponential(key), lambda x: t - x),
        lambda t: Made(lambda key: t + abs(jax.random.normal(key)), lambda x: -((x - t) ** 2) / 2),
        lambda t: Made(lambda key: t * real(jax.random.bernoulli(key)), lambda x: 0.0),
    ],
)
def test_an_undeclared_support_that_moves_is_refused(make):
    with pytest.raises(TypeError, match="support of `Made` moves"):
        derive(lambda t: st.sample("x", make(t)))


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("estimator", [st.Score(), st.LAX(jnp.sin), st.Importance(st.Normal(0, 2))])
def test_numpyros_supports_that_move_are_refused(estimator):
    d = pytest.importorskip("numpyro.distributions")
    shifted = lambda base, t: d.TransformedDistribution(base, d.transforms.AffineTransform(t, 1.0))
    for make in [
        lambda t: d.Uniform(0, t),
        lambda t: d.Pareto(t, 2.0),
        lambda t: d.TruncatedNormal(low=t),
        lambda t: d.Delta(t),
        lambda t: shifted(d.Exponential(1.0), t),
        lambda t: shifted(d.Gamma(1.0), t),
        lambda t: d.Uniform(0, jnp.exp(bell(t, st.Reparam()))),
    ]:
        with pytest.raises(TypeError, match=r"support of .* moves"):
            derive(lambda t, make=make: st.sample("x", make(t), estimator))


@pytest.mark.full(optimized=False)
def test_numpyros_fixed_supports_and_densities_pass():
    d = pytest.importorskip("numpyro.distributions")
    two = [d.Normal, d.LogNormal, d.Gamma, d.Beta, d.Cauchy, d.Gumbel, d.Laplace, d.Weibull]
    two += [d.InverseGamma, d.Kumaraswamy, d.Logistic, lambda a, b: d.StudentT(a, b, b)]
    two += [lambda a, b: d.TruncatedNormal(a, b, low=0.0), lambda a, b: d.Pareto(1.0, b)]
    two += [lambda a, b: d.HalfNormal(b), lambda a, b: d.Exponential(b)]
    for make in [*two, lambda a, b: d.Dirichlet(jnp.stack([a, b]))]:

        def model(t, make=make):
            q = make(t, 2 * t)
            st.add_cost(st.sample("x", q, st.Score()).sum())
            st.importance_bound("y", q.log_prob(st.sample("y", q, st.Reparam(2))))

        assert derive(model).shape == ()


@pytest.mark.full(optimized=False)
def test_numpyros_densities_of_transformed_draws_keep_reparam():
    d = pytest.importorskip("numpyro.distributions")

    @usual_promotion()
    def weight(z):
        log_p = d.Dirichlet(np.ones(3)).log_prob(nn.softmax(z))
        log_p += d.Beta(2.0, 3.0).log_prob(nn.sigmoid(z)) + d.HalfCauchy().log_prob(nn.softplus(z))
        log_p += d.Bernoulli(nn.sigmoid(z)).log_prob(1.0) + d.Poisson(jnp.exp(z)).log_prob(2.0)
        return nn.logsumexp(log_p + d.Normal(z, jnp.exp(z)).log_prob(1.0))

    assert "by Reparam" in st.describe(model_of(weight), 0.3)
    cut_off = lambda z: nn.logsumexp(d.Exponential(validate_args=True).log_prob(z))
    assert "by Score" in st.describe(model_of(cut_off), 0.3)


@pytest.mark.full(optimized=False)
def test_a_support_that_moves_by_default_and_a_proposal_that_is_wider():
    d = pytest.importorskip("numpyro.distributions")

    @st.expectation
    def loss(t):
        st.add_cost(st.sample("x", d.Uniform(0, t)))
        wide = st.Importance(st.Normal(1.0, 2.0), 4)
        st.add_cost(jnp.sqrt(t * st.sample("y", d.Exponential(t, validate_args=False), wide)))

    assert_unbiased(estimates(loss, 2.0, order=1), [1 + np.pi**0.5 / 2, 0.5])


@pytest.mark.full(optimized=False)
def test_a_proposal_that_misses_part_of_the_support_is_refused():
    d = pytest.importorskip("numpyro.distributions")
    for target, proposal in [
        (st.Normal(9.0, 1.0), d.Exponential(1.0)),
        (d.Exponential(1.0), d.Uniform(0, 50)),
        (d.Poisson(1.0), d.Binomial(20, 0.1)),
    ]:
        loss = st.expectation(lambda p, q: st.sample("x", p, st.Importance(q)))
        with pytest.raises(RuntimeError, match="`proposal`"):
            loss(target, proposal, key=KEY)
