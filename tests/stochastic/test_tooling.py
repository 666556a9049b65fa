"""Models under JAX's strict promotion, on an explicit mesh, and in long Python loops."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops import stochastic as st
from structops._core.tracing.jaxprs import equations_within
from structops.stochastic._trace import named, surrogate
from tests.stochastic.helpers import KEY, check, estimates, jit

ESTIMATORS = [
    st.Score(2),
    st.Score(baseline=1.0),
    st.Enumerate(),
    st.UnorderedSet(2),
    st.WithoutReplacement(4),
    st.SumAndSample(2, 2),
    st.DisARM(),
    st.REBAR(),
    st.RELAX(jnp.sum),
    st.GumbelSoftmax(),
]


def every_estimator(w, xs):
    def one(x):
        for i, estimator in enumerate(ESTIMATORS):
            st.add_cost(st.sample(f"z{i}", st.Bernoulli(logits=w * x), estimator).sum())

    st.plate("data", one, total=10)(xs)


def regression(w, xs):
    shift = st.sample("shift", st.Normal(w[0], 1.0), st.Reparam(2))

    def one(x):
        q = st.Categorical(logits=w * x)
        z = st.sample("z", q, st.Score(3))
        st.importance_bound("z", st.Normal(w[z], 1.0).log_prob(x).sum() - q.log_prob(z))
        st.add_cost(st.kl(q, st.Categorical(probs=np.ones(3))) + q.entropy(), name="kl")
        st.report("z", z)
        return st.sample("y", st.Bernoulli(logits=x[0] + shift)) + jax.random.normal(st.key())

    return st.plate("data", one, mask=xs[:, 0] > -0.5, total=10)(xs).sum() ** 2


def chains(w, xs, **options):
    def step(z, x):
        z = st.sample("z", st.Categorical(probs=jax.nn.softmax(w * w[z])), st.Enumerate())
        st.add_cost((w[z] - x) ** 2)
        return z, None

    def one(row):
        st.scan("time", step, 0, row, **options)

    st.plate("data", one, mask=xs[:, 0] > -0.5, total=10)(xs)


def with_slope(fn):
    return jax.value_and_grad(fn, has_aux=True)


PROGRAMS = {
    "regression": with_slope(lambda *a: st.expectation(regression, reports=True)(*a, key=KEY)),
    "marginal": jax.value_and_grad(st.marginal(chains)),
    "estimators": jax.grad(lambda *a: st.expectation(every_estimator)(*a, key=KEY)),
    "enumerate": jax.grad(lambda *a: st.expectation(chains)(*a, key=KEY)),
    "beam": jax.grad(lambda *a: st.expectation(chains)(*a, n=2, replace=False, key=KEY)),
    "most_likely": st.most_likely(chains),
    "simulate": lambda *a: st.simulate(chains)(*a, key=KEY),
}
ARGS = np.float32([0.3, -0.6, 1.0]), np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3)[::-1]


@pytest.mark.full
@pytest.mark.parametrize("name", PROGRAMS)
def test_strict_promotion(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(PROGRAMS[name], *ARGS)
    assert {x.dtype.itemsize for x in jax.tree.leaves(shapes)} == {4}


def test_strict_promotion_holds_for_the_model_and_not_for_distributions():
    def methods(x):
        normal = st.MultivariateNormal(x[0], so.Identity(3))
        for d in st.Bernoulli(x[0]), st.Categorical(x[0], one_hot=True), st.Normal(x, x[0]), normal:
            yield d.log_prob(d.sample(KEY, (2, 4))), d.entropy(), st.kl(d, d)

    model = st.expectation(lambda x: st.plate("data", lambda row: (row * x).sum())(x).sum())
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert len(jax.eval_shape(lambda x: list(methods(x)), ARGS[1])) == 4
        with pytest.raises(ValueError, match="rank_promotion"):
            model(ARGS[1], key=KEY)


def compare_on_a_mesh(compiled):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    for name, program in PROGRAMS.items():
        with jax.set_mesh(mesh):
            args = jax.device_put(ARGS, (jax.P(), jax.P("rows")))
            if name not in compiled:
                jax.jit(program).lower(*args)
                continue
            divided = jit(program)(*args)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), divided, jit(program)(*ARGS)
        )
        assert name != "regression" or divided[0][1]["z"].sharding.spec == jax.P("rows")


@pytest.mark.full
def test_data_that_is_divided_by_row_on_an_explicit_mesh():
    script = (
        "import jax; jax.config.update('jax_num_cpu_devices', 2)\n"
        "from tests.stochastic.test_tooling import compare_on_a_mesh\n"
        "compare_on_a_mesh(['regression', 'marginal'])"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=pathlib.Path(__file__).parents[2]
    )


def loop(m, t, length=6):
    z = m.flip("first", t[1], st.Score(2))
    for i in range(length):
        z = m.flip(f"z{i}", t[0] * z + i / 4, st.Score(2 if i == 4 else 1))
        m.add_cost((z - t[1]) ** 2 * i)


@pytest.mark.full
def test_like_sites_that_run_as_one_are_unbiased():
    check(loop, draws=5000)


def python_loop(length):
    @st.expectation
    def loss(t):
        z = 0.0
        for i in range(length):
            z = st.sample(f"z{i}", st.Bernoulli(logits=t[0] * z + i / 4), st.Score(1 if i else 3))
            st.add_cost((z - t[1]) ** 2)

    return loss


@pytest.mark.full
def test_like_sites_draw_and_weigh_together_as_they_do_apart(monkeypatch):
    together = estimates(python_loop(6), draws=8, order=1)
    for module in named, surrogate:
        monkeypatch.setattr(module, "FEWEST_TO_STACK", 100)
    np.testing.assert_allclose(together, estimates(python_loop(6), draws=8, order=1), 1e-5, 1e-5)


def test_more_sites_add_no_generator_and_no_reduction():
    def count(length):
        jaxpr = jax.make_jaxpr(python_loop(length))(np.ones(2), key=KEY)
        names = [eqn.primitive.name for eqn in equations_within(jaxpr)]
        return [names.count(name) for name in ("random_bits", "random_fold_in", "reduce_sum")]

    assert count(6) == count(12)


@pytest.mark.full
def test_a_second_call_without_jit_compiles_nothing(caplog):
    def model(t):
        step = lambda z, x: (st.sample("z", st.Bernoulli(logits=t * z + x), st.Enumerate()), None)
        return st.scan("time", step, 0.0, np.ones(3))[0]

    def slopes(t):
        return jax.grad(st.marginal(model))(t), jax.grad(st.expectation(model))(t, key=KEY)

    first = slopes(jnp.float32(0.5))
    with jax.log_compiles():
        second = slopes(jnp.float32(1.5))
    assert first != second and not [text for text in caplog.messages if "Compiling" in text]
