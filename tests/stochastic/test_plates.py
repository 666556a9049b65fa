import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from structops import stochastic as st
from structops.ragged import Ragged
from tests.stochastic.helpers import (
    KEY,
    assert_unbiased,
    check,
    estimates,
    jit,
    traced,
    value_and_grad,
)

XS = np.array([0.5, -1.0, 2.0])


def test_total_scales_costs_and_not_outputs():
    def model(t):
        def one(_):
            st.add_cost(st.sample("z", st.Bernoulli(logits=t), st.Enumerate()))
            return 1.0

        return st.plate("data", one, total=100)(np.zeros(40)).sum() - 40

    np.testing.assert_allclose(value_and_grad(model, 0.0), (50, 25), rtol=1e-6)


def pair(estimator):
    def model(p):
        one = lambda: st.sample("z", st.Bernoulli(probs=p), estimator)
        return st.plate("pair", one, size=2)().sum() ** 2

    return model


def test_a_cost_that_couples_members_by_their_outputs():
    assert_unbiased(estimates(st.expectation(pair(st.Score(3))), 0.8), [2.88, 5.2, 4.0])


@pytest.mark.parametrize("estimator", [st.Enumerate(), st.UnorderedSet(1), st.ARM(), st.REBAR()])
def test_weighted_outcomes_refuse_coupling(estimator):
    with pytest.raises(ValueError, match=r"'z'.*members of plate 'pair'.*st\.Score"):
        traced(pair(estimator), 0.8)


def test_a_cost_that_couples_members_by_a_collective():
    def model(m, t):
        def one(x):
            z = m.flip("z", t[0] * x, st.Score(2))
            y = m.flip("y", jax.jit(lambda z: lax.psum(z, "data"))(z) * t[1], st.Enumerate())
            m.add_cost(y * (z + lax.axis_index("data").astype(z.dtype)))

        m.plate("data", one)(XS)

    def oracle(m, t):
        z = m.flip("z", t[0] * XS)
        return m.flip("y", z.sum() * t[1] + 0 * XS) @ (z + np.arange(3))

    check(model, oracle)


@pytest.mark.full(optimized=False)
def test_nested_plates_with_sites_and_costs_at_every_level():
    def model(m, t):
        g = m.flip("g", t[0], st.Enumerate())

        def group(xs):
            h = m.flip("h", g + t[1], st.Score(2))

            def item(x):
                z = m.flip("z", h * x + t[0], st.Score(baseline=h))
                m.add_cost(z * x * t[1] + g)
                return z

            inner = m.plate("items", item, total=3)(xs).sum()
            m.add_cost(inner**2 * h)
            return inner

        return (m.plate("groups", group, total=5)(np.array([[1, -1], [0.5, 2]])).sum() - g) ** 2

    check(model)


def test_a_members_variance_does_not_grow_with_the_batch():
    def variance(size):
        @st.expectation
        def loss(logits):
            one = lambda logit: st.add_cost(1 + st.sample("z", st.Bernoulli(logits=logit)))
            st.plate("data", one)(logits)

        return estimates(loss, np.zeros(size), draws=200, order=1)[:, 1].var()

    # Keys derive from the member's index, so member 0 even has the same draws.
    assert variance(64) == variance(1) > 0


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("by_index", [False, True])
def test_masked_members_may_hold_anything(junk, by_index):
    def model(t, xs, mask):
        def one(x):
            st.add_cost(((xs[lax.axis_index("data")] if by_index else x) - t) ** 2)

        st.plate("data", one, mask=mask)(xs)

    loss = jax.value_and_grad(st.expectation(model), (0, 1))
    run = jit(lambda mask: loss(0.0, jnp.array([1, 2, junk]), mask, key=KEY))
    value, (slope, to_data) = run(np.array([True, True, False]))
    assert (value, slope, to_data.tolist()) == (5, -6, [2, 4, 0])
    value, (slope, to_data) = run(np.zeros(3, bool))
    assert (value, slope, to_data.tolist()) == (0, 0, [0, 0, 0])


@pytest.mark.full(optimized=False)
def test_nested_masks_with_an_empty_group_totals_and_coupling():
    xs = np.array([[1.0, 0.5], [np.nan, np.nan], [np.nan, 2.0], [np.nan, 1.0]])

    def model(m, t):
        def group(row):
            h = m.flip("h", t[1], st.Score(2))

            def item(x):
                z = m.flip("z", t[0] * x + h, st.Score(baseline=x))
                m.add_cost(z * x**0.5 * t[1])
                return z * x

            return m.plate("items", item, mask=row == row, total=3)(row).sum() + h

        return m.plate("groups", group, mask=np.arange(4) < 3, total=6)(xs).sum() ** 2

    check(model)


@pytest.mark.full(optimized=False)
def test_a_mask_that_is_itself_sampled():
    def model(m, t):
        keep = m.flip("keep", t[0] * XS, st.Score(2))
        one = lambda x: m.add_cost(m.flip("z", t[1] * x, st.Enumerate()) + x)
        m.plate("data", one, mask=keep > 0, total=4)(XS)

    check(model)


@pytest.mark.full(optimized=False)
def test_a_plate_over_a_ragged_ignores_its_spare_slots():
    def model(t, x, y):
        def one(x, y):
            z = st.sample("z", st.Bernoulli(logits=t * x), st.Score(2))
            st.add_cost(z * jnp.log(y) * t)
            return 2 * x

        return None, st.plate("data", one, total=6)(x, y)

    run = jax.value_and_grad(st.expectation(model, has_aux=True), has_aux=True)
    run = jit(lambda r, run=run: run(0.7, r, r, key=KEY))
    tight = Ragged.from_list([[1.0, 2.0], [], [3.0]])
    spare = Ragged.from_lengths(np.array([1, 2, 3, np.nan, -1]), [2, 0, 1])
    ((value, doubled), slope), ((expected, _), expected_slope) = run(spare), run(tight)
    np.testing.assert_allclose([value, slope], [expected, expected_slope], rtol=1e-6)
    assert value > 0 and doubled.values.tolist() == [2, 4, 6, 0, 0]
    assert doubled.lengths.tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="same layout"):
        traced(model, 0.7, tight, Ragged.from_list([[1.0], [2.0], [3.0]]), has_aux=True)


def test_in_axes_keywords_constants_and_an_empty_plate():
    def model(xs):
        def one(column, shift, *, scale):
            st.add_cost(1.0)
            return {"y": column.sum() * scale + shift, "label": "same"}

        st.plate("none", lambda x: st.add_cost(st.sample("z", st.Normal(x, 1.0))), total=5)(
            xs[:0, 0]
        )
        out = st.plate("data", one, in_axes=(1, None))(xs, 10.0, scale=XS)
        assert out["label"] == "same"
        return None, out["y"]

    value, y = jit(lambda xs: st.expectation(model, True)(xs, key=KEY))(np.ones((2, 3)))
    assert value == 3 and y.tolist() == (2 * XS + 10).tolist()


def test_aux_has_an_axis_for_each_ancestor_with_several_samples_and_no_gradient():
    def model(t):
        a = st.sample("a", st.Normal(t, 1.0), st.Reparam(2))
        b = st.sample("b", st.Bernoulli(probs=jnp.full(4, 0.5)), st.Enumerate())
        c = st.sample("c", st.Normal(a, 1.0))
        one = lambda x: st.sample("d", st.Bernoulli(logits=x + a), st.Enumerate()) * jnp.ones(5)
        return None, {"b": b, "c": c, "ba": b * a, "d": st.plate("data", one)(XS), "t": t + 1}

    aux = lambda t: st.expectation(model, has_aux=True)(t, key=KEY)[1]
    values, tangents = jit(lambda t: jax.jvp(aux, (t,), (1.0,)))(0.0)
    shapes = {"b": (16, 4), "c": (2,), "ba": (2, 16, 4), "d": (2, 2, 3, 5), "t": ()}
    assert {name: x.shape for name, x in values.items()} == shapes
    assert len(np.unique(values["b"], axis=0)) == 16
    assert not any(np.any(x) for x in jax.tree.leaves(tangents))


@pytest.mark.full(optimized=False)
def test_draws_differ_by_every_index_and_ignore_unrelated_sites():
    def model(extra):
        if extra:
            st.sample("extra", st.Normal(0.0, 1.0), st.Reparam(3))
        a = st.sample("a", st.Normal(0.0, 1.0), st.Reparam(2))

        def step(carry, _):
            noise = [jax.random.normal(st.key()) for _ in range(2)]
            return carry, (st.sample("x", st.Normal(0 * a, 1.0), st.Reparam(5)), jnp.stack(noise))

        one = lambda: st.scan("time", step, 0.0, length=4, n=2)[1]
        return None, st.plate("data", one, size=3)()

    run = lambda extra: jit(lambda key: st.expectation(model, True)(extra, key=key)[1])(KEY)
    (x, noise), (again, _) = run(False), run(True)
    assert (x.shape, noise.shape) == ((2, 2, 5, 3, 4), (2, 3, 4, 2))
    assert len(np.unique(np.append(x, noise))) == x.size + noise.size
    np.testing.assert_array_equal(x, again)


def test_independent_sites_cost_a_sum():
    def model(t):
        zs = [st.sample(str(i), st.Bernoulli(logits=t), st.Score(7)) for i in range(24)]
        for cost in jax.jit(lambda zs: [z**2 for z in zs])(zs):
            st.add_cost(cost)

    jaxpr = jax.make_jaxpr(st.expectation(model))(0.0, key=KEY)
    avals = [var.aval for eqn in jaxpr.eqns for var in eqn.outvars]
    assert all(aval.size <= 24 * 7 and aval.shape.count(7) <= 1 for aval in avals)


def test_what_members_share_is_not_copied_for_each():
    def model(w):
        def one(x):
            shared = jnp.outer(w, w) * x.shape[0]
            st.add_cost(st.sample("z", st.Normal(x, 1.0), st.Reparam(2)) @ shared @ (x + 1))

        st.plate("data", one)(np.ones((50, 40)))

    jaxpr = jax.make_jaxpr(jax.grad(st.expectation(model)))(np.ones(40), key=KEY)
    assert max(var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars) <= 50 * 2 * 40


@pytest.mark.full(optimized=False)
def test_sites_that_share_an_axis_with_another_between_them():
    def model(m, t):
        a = m.flip("a", t[0], st.Score(3), axis="particles")
        b = m.flip("b", a + t[1], st.Score(2))
        c = m.flip("c", t[0] * b, axis="particles")
        d = m.flip("d", t[1], st.Score(3), axis="a")
        return (a + b * t[0] + c - d) ** 2

    check(model)


def test_a_cost_of_all_of_a_sites_samples():
    def model(m, t):
        def one(x):
            z = m.flip("z", t[0] * x, st.Score(3))
            w = 1 + z + m.flip("y", z + t[1])
            m.add_cost(w**2 / st.gather("z", w).sum())

        m.plate("data", one)(XS[:1])

    def oracle(m, t):
        z = m.flip("z", t[0] * XS[0] * np.ones(3))
        w = 1 + z + m.flip("y", z + t[1])
        return (w**2 / w.sum()).mean()

    check(model, oracle)
