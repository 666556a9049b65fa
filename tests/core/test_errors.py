import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import structops as so
from structops import stochastic as st
from structops._core.errors import any_over_vmap


@pytest.mark.parametrize("largest, slope", [(1.0, 3.0), (9.0, 2.0)])
def test_any_over_vmap_keeps_a_cond_a_branch(largest, slope):
    def f(x):
        return jax.lax.cond(any_over_vmap(x > 5), lambda: 2 * x, lambda: 3 * x)

    x = jnp.ones((2, 3)).at[1, 2].set(largest)
    nested = jax.vmap(jax.vmap(f))
    assert "cond[" in str(jax.make_jaxpr(nested)(x))
    assert (nested(x) == slope * x).all()
    assert (jax.jit(jax.grad(lambda x: nested(x).sum()))(x) == slope).all()
    assert (jax.vmap(jax.vmap(jax.grad(f)))(x) == slope).all()
    assert not any_over_vmap(jnp.zeros(0, bool))


def negative_length(w, bad):
    lengths = jnp.array([1, 2]) - 2 * bad
    return w + 0 * so.Ragged.from_lengths(jnp.ones(3), lengths).values.sum()


def negative_scale(w, bad):
    def member(scale):
        st.add_cost(w + st.sample("z", st.Normal(0.0, scale)))

    model = st.expectation(lambda: st.plate("p", member)(jnp.float32([1, 1 - 2 * bad])))
    return model(key=jax.random.key(0)) / 2


CHECKS = {
    "must not be negative": negative_length,
    "`scale` must be at least 0": negative_scale,
    "out of range": lambda w, bad: w + so.Dense(jnp.eye(2))[2 * bad, 0],
    "singular": lambda w, bad: w + so.logdet(so.Diagonal(jnp.ones(2) - jnp.float32(bad))),
}


@pytest.mark.parametrize("message", CHECKS)
def test_each_check_raises_on_every_call_under_vmap_when_no_gradient_needs_it(message):
    slopes = jax.jit(jax.vmap(jax.grad(CHECKS[message]), (None, 0)))
    for _ in range(2):
        assert slopes(1.0, jnp.array([0, 0, 0])).tolist() == [1, 1, 1]
        with pytest.raises(RuntimeError, match=message):
            slopes(1.0, jnp.array([0, 1, 0])).block_until_ready()


def test_a_bad_length_never_drives_a_loop():
    @jax.jit
    def attend(lengths):
        r = so.Ragged.from_lengths(jnp.ones((4, 1)), lengths, max_length=4)
        return so.ragged.attention(r, r, r).values

    with pytest.raises(RuntimeError, match="capacity"):
        attend(jnp.array([2**30, 1])).block_until_ready()


def test_a_check_inside_a_function_that_is_hoisted_and_transposed():
    @jax.jit
    def column_sums(lengths):
        totals = lambda v: so.ragged.sum(so.Ragged.from_lengths(v, lengths))
        return jnp.ones(2) @ so.Function(totals, (2, 3))

    assert column_sums(jnp.array([1, 1])).tolist() == [1, 1, 0]
    with pytest.raises(RuntimeError, match="capacity"):
        column_sums(jnp.array([2, 2])).block_until_ready()


def test_only_one_module_calls_back_to_raise():
    root = pathlib.Path(so.__file__).parent
    pattern = re.compile(r"(error_if|debug\.callback|io_callback)\(")
    assert [p.name for p in root.rglob("*.py") if pattern.search(p.read_text())] == ["errors.py"]
