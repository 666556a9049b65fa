"""Draws from the posterior, and its mode, against enumeration."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import structops as so
from structops import stochastic as st
from tests.stochastic.helpers import KEY, THETA, Library, jit
from tests.stochastic.segment_models import Segments, batch, chain, chain_mixture, mixture, runs

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.full(optimized=False)
DOCS, DRAWS, T = [[0.5, -1.0], [], [1.5]], 20_000, THETA.astype(np.float32)
EQUAL = [[0.5, -1.0], [1.5, 0.0]]


class Dense(Library):
    def docs(self, fn):
        return st.plate("docs", fn)(jnp.array(EQUAL))


def posterior(model, docs):
    """The probability of each joint outcome, with the sites in the order of their names."""
    weights = {}
    for run in runs(model, THETA, docs):
        outcome = tuple(int(x) for _, values in sorted(run.values.items()) for x in values)
        weights[outcome] = run.probability * np.exp(-run.cost)
    return {outcome: weight / sum(weights.values()) for outcome, weight in weights.items()}


def outcomes(values, docs):
    """The same for values with a leading axis of draws."""
    parts = []
    for _, x in sorted(values.items()):
        real = sum(map(len, docs)) if isinstance(x, so.Ragged) else len(docs)
        x = np.asarray(getattr(x, "values", x), int)
        if x.ndim > 1:
            assert not x[:, real:].any()
            x = x[:, :real]
        parts.append(x.reshape(len(x), -1))
    return [*map(tuple, np.hstack(parts).tolist())]


@pytest.mark.parametrize(
    ("model", "calls", "docs"),
    [
        (mixture, Segments(batch(DOCS)), DOCS),
        pytest.param(chain, Segments(batch(DOCS)), DOCS, marks=slow),
        pytest.param(chain_mixture, Segments(batch(DOCS, packed=True)), DOCS, marks=slow),
        pytest.param(chain_mixture, Dense(), EQUAL, marks=slow),
    ],
)
def test_draws_are_joint_and_exact(model, calls, docs):
    draw = st.sample_posterior(lambda t: model(calls, t))
    values = jit(jax.vmap(lambda key: draw(T, key=key)))(jax.random.split(KEY, DRAWS))
    counts, exact = collections.Counter(outcomes(values, docs)), posterior(model, docs)
    common = [outcome for outcome, p in exact.items() if p * DRAWS > 10]
    seen, means = [counts[x] for x in common], [exact[x] * DRAWS for x in common]
    if len(common) < len(exact):
        seen, means = [*seen, DRAWS - sum(seen)], [*means, DRAWS - sum(means)]
    assert scipy.stats.chisquare(seen, means).pvalue > 1e-3


@pytest.mark.parametrize("model", [pytest.param(mixture, marks=slow), chain_mixture])
def test_most_likely_over_segments(model):
    best = jit(st.most_likely(lambda t, r: model(Segments(r), t)))(T, batch(DOCS, packed=True))
    exact = posterior(model, DOCS)
    assert outcomes(jax.tree.map(lambda x: x[None], best), DOCS) == [max(exact, key=exact.get)]


@slow
def test_impossible_states_are_never_drawn():
    moves = jnp.array([[0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [0.0, 0.0, 1.0]])

    def step(z, cost):
        z = st.sample("z", st.Categorical(probs=moves[z]))
        st.add_cost(jnp.where(z == 2, 0.0, cost))
        return z, None

    def doc(costs):
        st.scan("time", step, jnp.int32(0), costs)

    draw = st.sample_posterior(st.marginal(lambda r: Segments(r).docs(doc)))
    many = jit(lambda r: jax.vmap(lambda key: draw(r, key=key))(jax.random.split(KEY, 50)))
    z = np.asarray(many(batch([[0.0, np.inf], [0.0, 0.0, np.inf]], packed=True))["z"].values)
    assert set(map(tuple, z[:, :5].tolist())) == {(1, 2, *x, 2) for x in [(0, 1), (1, 1), (1, 2)]}
    with pytest.raises(RuntimeError, match="sample_posterior` found no values"):
        jax.block_until_ready(many(batch([[np.inf]], packed=True)))


def test_it_needs_a_key():
    with pytest.raises(TypeError, match="sample_posterior` needs `key=`"):
        st.sample_posterior(lambda: None)()
