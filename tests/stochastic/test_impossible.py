"""Values that can't happen and members that don't count, whose costs need not be finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from structops import stochastic as st
from tests.stochastic.helpers import KEY, assert_unbiased, estimates, jit, value_and_grad

COSTS = np.array([1.0, np.inf], np.float32)


def test_log_prob_outside_the_support():
    one_hot = st.Categorical(logits=[0.0, 1.0], one_hot=True)

    def outside():
        return [
            st.Bernoulli(logits=-2.0).log_prob(np.array([-1.0, 2.0, np.inf, -np.inf])),
            st.Bernoulli(probs=0.0).log_prob(np.array([-1, 1, 2])),
            st.Categorical(logits=[0.0, 1.0]).log_prob(np.array([-1, 2, 2**32, -(2**32)])),
            st.Categorical(logits=[0.0, 1.0]).log_prob(np.array([2**32], np.uint64)),
            one_hot.log_prob(np.array([[0, 0], [1, 1], [2, -1], [-1, 0], [np.inf, 0]])),
            st.Normal(0.0, 1.0).log_prob(np.array([np.inf, -np.inf])),
            st.Normal(0.0, 0.0).log_prob(np.array([1.0])),
        ]

    assert [x.tolist() for x in jit(outside)() if not np.all(np.isneginf(x))] == []
    inside = lambda: [one_hot.log_prob(np.array([0.25, 0.75])), st.Bernoulli(1.0).log_prob(0.75)]
    np.testing.assert_allclose(jit(inside)(), 0.75 - np.log1p(np.e), rtol=1e-6)
    assert np.isnan(jit(lambda x: st.Bernoulli(1.0).log_prob(x))(np.nan))


def with_jvp(fn):
    call = jax.custom_jvp(fn)
    call.defjvp(lambda x, t: (fn(*x), fn(*t)))
    return call


def with_vjp(fn):
    call = jax.custom_vjp(fn)
    call.defvjp(lambda x: (fn(x), None), lambda _, t: (fn(t),))
    return call


def in_a_site(fn):
    class Point:
        has_rsample = True

        def __init__(self, t):
            self.sample, self.log_prob = lambda key: fn(t), lambda x: 0.0

    return lambda t: st.sample("x", Point(t))


NESTINGS = {
    "jit": jax.jit,
    "checkpoint": lambda fn: jax.checkpoint(jax.jit(fn)),
    "cond": lambda fn: lambda t: lax.cond(t > 0, fn, jnp.sin, t),
    "scan": lambda fn: lambda t: lax.scan(lambda c, _: (fn(c), None), t, length=1)[0],
    "while": lambda fn: lambda t: t * lax.while_loop(lambda c: c == 0, lambda c: fn(c + 1), 0.0),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "plate": lambda fn: lambda t: st.plate("inner", lambda: jax.jit(fn)(t), size=1)()[0],
    "st.scan": lambda fn: lambda t: st.scan("s", lambda c, _: (jax.jit(fn)(c), ()), t, length=1)[0],
    "site": in_a_site,
}


@pytest.mark.parametrize("name", NESTINGS)
def test_a_masked_member_reads_a_live_ones_data_in_nested_programs(name):
    xs = np.array([np.nan, 0.5, 1.5], np.float32)

    def model(t):
        read = NESTINGS[name](lambda t: t * jnp.asarray(xs)[lax.axis_index("data")])
        st.plate("data", lambda: st.add_cost(read(t)), mask=xs == xs)()

    assert value_and_grad(model, 3.0) == (6, 2)


@pytest.mark.parametrize(
    "cost",
    [
        lambda w, c: w * c,
        jax.jit(lambda w, c: jnp.sqrt(w * c) ** 2),
        lambda w, c: lax.cond(w > 0, lambda: w / (1 / c), lambda: w),
        lambda w, c: jnp.full(2, w / 2) @ jnp.full(2, c),
        lambda w, c: jnp.log(jnp.exp(w) / c),
    ],
)
def test_an_outcome_with_a_probability_of_zero_may_cost_anything(cost):
    def model(w):
        z = st.sample("z", st.Categorical(probs=[1.0, 0.0]), st.Enumerate())
        return cost(w, jnp.asarray(COSTS)[z])

    np.testing.assert_allclose(value_and_grad(model, 2.0), [2, 1], rtol=1e-6)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    "estimator",
    [
        st.UnorderedSet(2),
        st.SumAndSample(1),
        st.WithoutReplacement(2),
        st.ARM(),
        st.Score(2),
        st.Importance(st.Bernoulli(probs=0.5), 2),
    ],
)
def test_every_estimator_leaves_an_impossible_cost_out(estimator):
    def model(w):
        z = st.sample("z", st.Bernoulli(probs=0.0), estimator)
        return w**2 * jnp.asarray(COSTS)[z.astype(int)]

    assert_unbiased(estimates(st.expectation(model), 2.0), [4, 4, 2])


@pytest.mark.full(optimized=False)
def test_numpyros_probability_of_zero():
    d = pytest.importorskip("numpyro.distributions")

    def model(w):
        for i, q in enumerate([d.Bernoulli(0.0).expand([2]), d.Categorical(np.array([1.0, 0]))]):
            st.add_cost(w * jnp.asarray(COSTS)[st.sample(str(i), q, st.Enumerate())].sum())

    assert value_and_grad(model, 2.0) == (6, 3)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("by", ["probs", "logits"])
@pytest.mark.parametrize("summed", [False, True])
def test_a_state_that_a_chain_cannot_reach_may_cost_anything(by, summed):
    moves = np.array([[1.0, 0.0], [0.5, 0.5]], np.float32)
    table = moves if by == "probs" else jnp.log(moves)

    def model(w):
        def step(z, _):
            z = st.sample("z", st.Categorical(**{by: jnp.asarray(table)[z]}), st.Enumerate())
            st.add_cost(w * jnp.asarray(COSTS)[z])
            return z, None

        st.scan("time", step, 0, length=3)

    loss = st.marginal(model) if summed else lambda w: st.expectation(model)(w, key=KEY)
    np.testing.assert_allclose(jit(jax.value_and_grad(loss))(2.0), [6, 3], rtol=1e-6)


def test_an_impossible_marginal_may_be_one_of_several():
    @st.marginal
    def hypothesis(w, costs):
        st.add_cost(w * costs[st.sample("z", st.Categorical(probs=[1.0, 0.0]))])

    both = lambda w: -jnp.logaddexp(*(-hypothesis(w, jnp.asarray(c)) for c in (COSTS, COSTS[::-1])))
    np.testing.assert_allclose(jit(jax.value_and_grad(both))(2.0), [2, 1], rtol=1e-6)


def test_an_infinite_cost_that_can_happen_spoils_the_gradient():
    def model(w):
        return w * jnp.asarray(COSTS)[st.sample("z", st.Categorical(probs=[1, 1]), st.Enumerate())]

    value, slope = value_and_grad(model, 2.0)
    assert value == np.inf and not np.isfinite(slope)
