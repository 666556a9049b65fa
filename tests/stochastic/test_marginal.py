"""Summing out, against the enumeration of every run and against the forward algorithm."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax
from scipy.special import logsumexp

from structops import stochastic as st
from structops.stochastic._trace import surrogate
from tests.stochastic.helpers import (
    KEY,
    THETA,
    Library,
    check,
    derivatives,
    differences,
    enumerated,
    jit,
    marginalised,
    runs,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
ALL, XS, THREE = st.Enumerate(), np.array([0.5, -1.0, 2.0]), np.array([1.0, 0.0, -1.0])
full = lambda *values: pytest.param(*values, marks=pytest.mark.full)


def loop(m, t):
    zs = [m.flip("z0", t[0], ALL)]
    for i in range(1, 4):
        zs.append(m.flip(f"z{i}", t[1] * zs[-1] + i / 4, ALL))
        m.add_cost((zs[-1] - t[0]) ** 2)
    return zs[0] * zs[-1] * t[1]


def chain(m, t):
    def step(z, x):
        z = m.pick("z", t[0] * z + t[1] * THREE, ALL)
        m.add_cost((z @ THREE - x * t[1]) ** 2)
        return z, None

    return m.scan("time", step, m.pick("start", t[1] * THREE, ALL), XS)[0] @ THREE * t[0]


def masked_chains_under_a_global_site(m, t):
    g = m.flip("g", t[0], ALL)

    def member(xs):
        def step(carry, x):
            z = m.flip("z", t[1] * carry[0] + g + carry[1], ALL)
            m.add_cost(z * carry[0] + (z - x * t[0]) ** 2)
            return (z, x), None

        m.scan("time", step, (0.5, 0.0), xs)

    data = np.array([[1.0, -0.5], [np.nan, np.nan], [0.2, 2.0]])
    m.plate("data", member, mask=np.array([True, False, True]))(data)


def two_chains_and_a_plate_in_the_step(m, t):
    def step(carry, xs):
        a = m.flip("a", t[0] * carry[0], ALL)
        b = m.flip("b", t[1] * carry[1] + a, ALL)
        one = lambda x: m.add_cost(m.flip("e", a + t[0] * x, ALL) * (b - x))
        m.plate("items", one, mask=xs == xs)(xs)
        return (a, b), None

    start = m.flip("start", t[1], ALL)
    a, b = m.scan("time", step, (start, start), np.array([[1.0, np.nan], [np.nan, -1.0]]))[0]
    return a * b + start * a


def nested_scans(m, t):
    def outer(z, x):
        def inner(z, _):
            z = m.flip("z", t[0] * z + x, ALL)
            m.add_cost(z * t[1])
            return z, None

        z = m.scan("inner", inner, z, length=2)[0]
        m.add_cost(z * x)
        return z, None

    end = m.scan("outer", outer, 1.0, XS[:2])[0]
    step = lambda z, _: (m.flip("y", z * t[1], ALL), None)
    return m.scan("after", step, end, length=2)[0] * t[0]


def a_start_of_another_size_and_no_steps(m, t):
    def step(z, x):
        z = m.flip("z", t[0] * z, ALL)
        m.add_cost(z * x)
        return z, None

    z = m.scan("time", step, m.pick("start", t[1] * THREE, ALL) @ XS, XS[:2])[0]
    return m.scan("never", lambda z, _: (m.flip("y", z, ALL), None), z, length=0)[0] * t[1]


def a_sampled_mask(m, t):
    keep = m.flip("keep", t[0] * XS[:2], ALL)
    one = lambda x: m.add_cost(m.flip("y", m.flip("z", t[1] * x, ALL) + t[0], ALL) + x)
    m.plate("data", one, mask=keep > 0)(XS[:2])


MODELS = [
    loop,
    chain,
    masked_chains_under_a_global_site,
    two_chains_and_a_plate_in_the_step,
    nested_scans,
    a_start_of_another_size_and_no_steps,
    a_sampled_mask,
]


@pytest.mark.parametrize("model", [MODELS[2], *map(full, MODELS[:2] + MODELS[3:])])
def test_marginal_to_second_order(model):
    ours = derivatives(st.marginal(lambda t: model(Library(), t)))
    np.testing.assert_allclose(ours, differences(lambda t: marginalised(model, t)), atol=2e-5)


@pytest.mark.parametrize("model", [MODELS[0], *map(full, MODELS[1:])])
def test_expectation_by_elimination(model, monkeypatch):
    monkeypatch.setattr(surrogate, "_MOST_TO_LIST", 1)
    loss, exact = st.expectation(lambda t: model(Library(), t)), lambda t: enumerated(model, t)
    ours = derivatives(lambda t: loss(t, key=KEY))
    np.testing.assert_allclose(ours, differences(exact), atol=2e-5)


@pytest.mark.full
def test_an_enumerated_chain_among_drawn_sites_with_masks_and_totals():
    def model(m, t):
        g = m.flip("g", t[0], st.Score(2))

        def member(xs):
            def step(z, x):
                z = m.flip("z", t[1] * z + g * x, ALL)
                m.add_cost(m.flip("e", z + t[0]) * x + z)
                return z, None

            return m.add_cost(m.scan("time", step, 1.0, xs)[0] * t[1])

        data = np.array([[1.0, -0.5], [np.nan, 0.0]])
        m.plate("data", member, mask=np.array([True, False]), total=3)(data)

    check(model, draws=4000)


@pytest.mark.full
def test_a_long_chain_in_a_python_loop():
    def model(t):
        z = 0.0
        for i in range(30):
            z = st.sample(f"z{i}", st.Bernoulli(probs=0.1 + t * z), ALL)
        return z

    value = jit(lambda t: st.expectation(model)(t, key=KEY))(0.5)
    np.testing.assert_allclose(value, 0.2 * (1 - 0.5**30), rtol=1e-5)


def test_aux_keeps_the_axes_of_ancestors_that_are_summed_out():
    def model():
        a = st.sample("a", st.Categorical(logits=np.zeros(20)), ALL)
        b = st.sample("b", st.Categorical(logits=a.astype(float) * np.arange(30.0)), ALL)
        return b, b

    assert jax.eval_shape(lambda: st.expectation(model, True)(key=KEY))[1].shape == (20, 30)


@pytest.mark.parametrize("model", [MODELS[2], *map(full, MODELS[:2] + MODELS[3:5])])
def test_most_likely_reaches_the_best_run(model):
    fn = lambda t: model(Library(), t)
    best = max(run.probability * np.exp(-run.cost) for run in runs(model, THETA))
    values = jax.tree.map(np.asarray, jit(st.most_likely(fn))(THETA))
    # Replay the values in NumPy, where each site's draws come in the order of its leading axes.
    queues = {
        k: list(v.reshape(-1, *v.shape[-1:] * (v.shape[-1:] == (3,)))) for k, v in values.items()
    }
    if model is masked_chains_under_a_global_site:
        assert values["z"].shape == (3, 2) and not values["z"][1].any()
        del queues["z"][2:4]
    if model is two_chains_and_a_plate_in_the_step:
        del queues["e"][1:3]

    def replay(run, t):
        flip, pick = run.flip, run.pick
        run.flip = lambda n, *a: (run.path.append(int(queues[n].pop(0))), flip(n, *a))[1]
        run.pick = lambda n, *a: (run.path.append(queues[n].pop(0).argmax()), pick(n, *a))[1]
        return model(run, t)

    run = next(runs(replay, THETA))
    np.testing.assert_allclose(run.probability * np.exp(-run.cost), best, rtol=1e-5)


@pytest.mark.full
def test_total_scales_each_members_result():
    def member(m, t, x):
        z = m.flip("z", t[0] * x, st.Score(4))
        m.plate("items", lambda y: m.add_cost((z - y * t[1]) ** 2))(x * XS)

    def model(t):
        one = lambda x: member(Library(), t, x)
        group = lambda xs: st.plate("data", one, mask=xs == xs, total=6)(xs)
        st.plate("groups", group, total=4)(np.array([[1.0, np.nan], [0.5, -1.0]]))

    alone = lambda t, x: marginalised(lambda m, t: member(m, t, x), t)
    exact = differences(lambda t: 12 * alone(t, 1.0) + 6 * alone(t, 0.5) + 6 * alone(t, -1.0))
    np.testing.assert_allclose(derivatives(st.marginal(model)), exact, rtol=2e-5)


@pytest.mark.full
def test_a_marginal_as_a_cost():
    inner = lambda m, t, g: (m.flip("z", t[0] + g) - t[1] * g) ** 2

    def model(m, t):
        def one(x):
            g = m.flip("g", t[1] * x, st.Score(2))
            if isinstance(m, Library):
                return m.add_cost(st.marginal(inner)(m, t, g))
            return m.add_cost(marginalised(lambda m, t: inner(m, t, g), t))

        m.plate("data", one, total=5)(XS[:2])

    check(model, draws=4000)


def hmm(start, moves, costs):
    def step(z, cost):
        z = st.sample("z", st.Categorical(probs=moves[z]))
        st.add_cost(cost[z])
        return z, None

    st.scan("time", step, st.sample("start", st.Categorical(probs=start)), costs)


def forward(start, moves, costs):
    with np.errstate(divide="ignore"):
        logs, moves = np.log(start), np.log(moves)
    for cost in costs:
        logs = logsumexp(logs[:, None] + moves, 0) - cost
    return -logsumexp(logs)


@pytest.mark.full
@pytest.mark.parametrize("leak", [0.0, 1e-30, 1e-10, 0.1])
def test_a_long_chain_whose_best_path_starts_out_unlikely(leak, rng):
    moves = np.triu(np.ones((3, 3))) + leak
    start, moves = np.full(3, 1 / 3), moves / moves.sum(1, keepdims=True)
    costs = rng.uniform(100, 103, (2000, 3))
    costs[:10, 0] += 50
    costs[10:, 1:] += 5
    value, (_, to_moves, to_costs) = VALUE_AND_GRADS(start, moves, costs)
    np.testing.assert_allclose(value, forward(start, moves, costs), rtol=1e-6)
    assert np.isfinite(to_moves).all()
    np.testing.assert_allclose(to_costs.sum(1), 1, atol=2e-4)
    change = np.zeros_like(costs)
    change[5, 0] = 1e-3
    slope = (forward(start, moves, costs + change) - forward(start, moves, costs - change)) / 2e-3
    np.testing.assert_allclose(to_costs[5, 0], slope, atol=2e-4)


VALUE_AND_GRADS = jit(jax.value_and_grad(st.marginal(hmm), (0, 1, 2)))


@pytest.mark.full
def test_a_probability_of_zero_keeps_its_derivative():
    costs, start = np.array([[0.0, 1.0], [2.0, 0.5], [1.0, np.inf]]), np.array([1.0, 0.0])
    moves = lambda t: jnp.array([[1 - t[0], t[0]], [t[1], 1 - t[1]]])

    def exact(t):
        total = 0
        for path in itertools.product([0, 1], repeat=3):
            chances = moves(t)[np.array([0, *path[:-1]]), np.array(path)]
            total += chances.prod() * np.exp(-costs[range(3), path].sum())
        return -jnp.log(total)

    ours = derivatives(lambda t: st.marginal(hmm)(start, moves(t), costs), [0.0, 0.3])
    np.testing.assert_allclose(ours, derivatives(exact, [0.0, 0.3]), atol=1e-5)


@pytest.mark.full
def test_states_that_the_last_step_rules_out_leave_the_gradient_finite():
    start, moves = np.full(3, 1 / 3), np.array([[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]])
    costs = np.tile([0.0, 0.0, 2.0], (2000, 1))
    costs[-1, :2] = np.inf
    value, (_, to_moves, to_costs) = VALUE_AND_GRADS(start, moves, costs)
    np.testing.assert_allclose(value, 4000 + np.log(3), rtol=1e-6)
    np.testing.assert_allclose(to_costs, np.tile([0, 0, 1], (2000, 1)), atol=1e-5)
    assert np.isfinite(to_moves).all()
    costs[-1, 2] = -np.inf
    assert VALUE_AND_GRADS(start, moves, costs)[0] == -np.inf


@pytest.mark.full
def test_a_long_enumerated_chain_keeps_its_gradient_in_float32():
    steps = 20_000

    def model(t):
        def step(z, _):
            z = st.sample("z", st.Bernoulli(probs=0.1 + t * z), ALL)
            st.add_cost(z + 1000)
            return z, None

        st.scan("time", step, 0.0, length=steps)

    mean = lambda t: np.sum(0.1 * (1 - t ** np.arange(1, steps + 1)) / (1 - t))
    value, slope = jit(jax.value_and_grad(lambda t: st.expectation(model)(t, key=KEY)))(0.7)
    np.testing.assert_allclose(value, 1000 * steps + mean(0.7), rtol=1e-5)
    np.testing.assert_allclose(slope, mean(0.7 + 1e-9j).imag / 1e-9, rtol=1e-3)


def test_an_impossible_outcome_may_cost_anything():
    def model(logits):
        q = st.Categorical(logits=logits)
        st.add_cost(jnp.log(q.probs[st.sample("z", q)]))

    value, slope = jit(jax.value_and_grad(st.marginal(model)))(np.array([0.0, -np.inf, 1.0]))
    np.testing.assert_allclose([value, *slope], [-np.log(2), 0, 0, 0], atol=1e-6)


def test_no_step_is_repeated_for_the_first_state_or_the_members():
    many = lambda start, moves, costs: st.plate("p", lambda c: hmm(start, moves, c))(costs)
    args = np.ones(16), np.ones((16, 16)), np.ones((8, 50, 16))
    text = str(jax.make_jaxpr(st.marginal(many))(*args))
    assert "16,16,16]" not in text and "8,50,16,16]" not in text


def flip(name="z", logits=0.0):
    return st.sample(name, st.Bernoulli(logits=logits))


def remembers():
    return st.scan("time", lambda total, _: (total + flip(), None), 0.0, length=3)[0]


def shares():
    g = flip("g")
    st.plate("data", lambda x: st.add_cost(g * x), total=10)(XS)


def grid():
    zs = [flip(f"z{i}") for i in range(12)]
    for a, b in itertools.combinations(zs, 2):
        st.add_cost(a * b)


@pytest.mark.parametrize("transform", [st.marginal, st.most_likely])
@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda: st.sample("x", st.Normal(0.0, 1.0)), TypeError, "'x'.*`Normal`"),
        (remembers, ValueError, "'z'.*steps of scan 'time'.*remember"),
        (lambda: st.plate("p", flip, size=2)().sum(), ValueError, "'z'.*members of plate 'p'"),
        (
            lambda: st.plate("p", lambda: st.add_cost(lax.psum(flip(), "p")), size=2)(),
            ValueError,
            "'z'",
        ),
        (shares, ValueError, r"'data'.*`total`.*\['g'\]"),
        (grid, ValueError, "`budget` of 1,000.*'z0'.*'z11'"),
        (lambda: flip(logits=np.zeros(10)).sum(), ValueError, "'z'.*`budget`"),
        (lambda: st.add_cost(flip(), credit=False), ValueError, "credit=False.*'z'"),
        (st.key, RuntimeError, "no key"),
    ],
)
def test_what_cannot_be_summed_out(transform, model, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(transform(model, budget=1000))


def test_most_likely_raises_if_nothing_can_happen():
    with pytest.raises(RuntimeError, match="no values"):
        jax.block_until_ready(jit(st.most_likely(lambda c: flip() + c))(np.inf))


def test_describe_a_chain():
    text = st.describe(st.marginal(hmm), np.ones(2), jnp.ones((2, 2)), np.ones((5, 2)))
    assert text.splitlines()[-1] == "  cost <- start, z, z[earlier time]"


@pytest.mark.full
def test_earthquakes_reach_the_published_likelihood(data_dir, x64):
    counts = np.loadtxt(data_dir / "earthquakes.csv", delimiter=",", skiprows=1)[:, 1]

    def loss(params):
        moves = jax.nn.softmax(jnp.zeros((3, 3)).at[np.nonzero(1 - np.eye(3))].set(params[3:]))
        start = jnp.linalg.solve((jnp.eye(3) - moves + 1).T, jnp.ones(3))
        costs = -jax.scipy.stats.poisson.logpmf(counts[:, None], jnp.exp(params[:3]))
        return st.marginal(hmm)(start, moves, costs)

    first = np.append(np.log([10, 20, 30]), np.full(6, -2.0))
    fit = scipy.optimize.minimize(jit(jax.value_and_grad(loss)), first, jac=True)
    assert round(fit.fun, 4) == 329.4603
    np.testing.assert_allclose(np.exp(fit.x[:3]), [13.146, 19.721, 29.714], atol=1e-3)
