"""What descends from what, through JAX's own transforms. Nothing here is compiled."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from structops import stochastic as st
from tests.stochastic.helpers import check, traced


@jax.custom_jvp
def reads_b_in_its_derivative(a, b):
    return a


reads_b_in_its_derivative.defjvp(lambda x, t: (x[0], t[0] * x[1]))


@jax.jit
def through_a_reference(a, b):
    cell = jax.new_ref(a)
    cell[...] += b
    return cell[...]


def shift(carry, _):
    return (carry[1], carry[2], carry[2]), carry[0]


FUNCTIONS = {
    "jit": (lambda a, b: jax.jit(lambda a, b: (a + 1, b + 1))(a, b)[0], "a"),
    "closure": (lambda a, b: jax.jit(lambda a: (a, a * b))(a)[1], "a, b"),
    "checkpoint": (lambda a, b: jax.checkpoint(lambda a, b: (a + 1, b + 1))(a, b)[1], "b"),
    "branch": (lambda a, b: lax.cond(a > 0, lambda: 1.0, lambda: 2.0), "a"),
    "cond": (lambda a, b: lax.cond(True, lambda: (a + 1, b), lambda: (a, 2 * b))[0], "a"),
    "scan": (lambda a, b: lax.scan(shift, (0.0, a, b), length=5)[1].sum(), "a, b"),
    "scan apart": (lambda a, b: lax.scan(shift, (a, a, b), length=5)[0][2], "b"),
    "while": (
        lambda a, b: lax.while_loop(lambda c: c[0] < a, lambda c: (c[0] + 1, c[1] * b), (0, 1.0))[
            0
        ],
        "a",
    ),
    "custom_jvp": (reads_b_in_its_derivative, "a, b"),
    "stop_gradient": (lambda a, b: lax.stop_gradient(a), "a"),
    "index": (lambda a, b: jnp.arange(2.0)[b.astype(int)], "b"),
    "callback": (lambda a, b: jax.pure_callback(np.sin, a, a, vmap_method="sequential"), "a"),
    "reference": (through_a_reference, "a, b"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ancestors(name):
    fn, ancestors = FUNCTIONS[name]

    def model():
        a = st.sample("a", st.Bernoulli(logits=0.0), st.Score(2))
        cost = fn(a, st.sample("b", st.Bernoulli(logits=0.0), st.Score(3)))
        return cost, cost

    assert st.describe(st.expectation(model, has_aux=True)).endswith(f"(returned) <- {ancestors}")
    if name != "reference":
        shape = tuple({"a": 2, "b": 3}[site] for site in ancestors.split(", "))
        assert traced(model, has_aux=True)[1].shape == shape


def test_values_through_raw_control_flow():
    def model(m, t):
        a, b = m.flip("a", t[0], st.Score(2)), m.flip("b", t[1], st.Enumerate())
        x, y = lax.scan(lambda c, _: ((c[0] * t[0], c[1] + b), None), (a, 0.0), length=2)[0]
        m.add_cost(x)
        m.add_cost(jax.nn.relu(y - 1))
        return lax.cond(a > 0, lambda: y * t[1], lambda: t[0])

    def oracle(m, t):
        a, b = m.flip("a", t[0]), m.flip("b", t[1])
        return a * t[0] ** 2 + b + (2 * b * t[1] if a else t[0])

    check(model, oracle)


summed = jax.custom_jvp(lambda z: lax.psum(z, "inner"))
summed.defjvp(lambda x, t: (summed(*x), summed(*t)))

COLLECTIVES = {
    "pmean": lambda z: lax.pmean(z, "inner"),
    "pmax": lambda z: lax.pmax(z, "inner"),
    "all_gather": lambda z: lax.all_gather(z, "inner")[0],
    "ppermute": lambda z: lax.ppermute(z, "inner", [(0, 1), (1, 0)]),
    "in a scan": lambda z: lax.scan(lambda c, _: (lax.psum(c, "inner"), None), z, length=2)[0],
    "in a custom_jvp": summed,
    "in a vmap": lambda z: jax.vmap(lambda w: lax.psum(w * z, "inner"))(jnp.ones(2)).sum(),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_couples_its_own_plate_only(name):
    def model():
        one = lambda: st.add_cost(COLLECTIVES[name](st.sample("z", st.Bernoulli(logits=0.0))))
        st.plate("outer", st.plate("inner", one, size=2), size=3)()

    assert st.describe(model).endswith("cost <- z[all inner]")
    assert traced(model).shape == ()


def test_describe_a_method_with_a_scan():
    class Agent(eqx.Module):
        weight: jax.Array

        @st.expectation
        def loss(self, steps):
            def step(state, _):
                q = st.Categorical(logits=self.weight * state)
                action = st.sample("action", q, st.Score(baseline=1.0))
                st.add_cost(state, name="rent")
                return state + action.astype(float), None

            end, _ = st.scan("time", step, 0.0, length=steps, n=4)
            return st.gather("time", end).max()

    assert st.describe(Agent(jnp.ones(3)).loss, 5).splitlines() == [
        "scan time: 5 steps, 4 trajectories",
        "  site action: int32[], Categorical by Score <- action[earlier time]",
        "  cost rent <- action[earlier time]",
        "cost (returned) <- action[all time, all samples of time]",
    ]
