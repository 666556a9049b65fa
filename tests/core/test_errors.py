import pathlib
import re
import subprocess
import sys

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


WITHOUT_A_CPU = """
import jax, jax.numpy as jnp, pytest
from jax._src import xla_bridge

def local_devices(process_index=None, backend=None, real=jax.local_devices):
    if backend == "cpu":
        raise RuntimeError("Unknown backend cpu")
    return real(process_index, backend)

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)
jax.local_devices = xla_bridge.local_devices = local_devices
with pytest.raises(RuntimeError, match="failed to find a local CPU device"):
    jax.jit(lambda: jax.debug.callback(print))()
    jax.effects_barrier()

import structops as so
from structops._core.errors import raise_if

def square(x):
    raise_if(x > 5, "{} is too large".format, x)
    return x * x

slopes = jax.jit(jax.vmap(jax.grad(square)))
for place in (None, jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))):
    for _ in range(2):
        assert slopes(jax.device_put(jnp.float32([1, 2]), place)).tolist() == [2, 4]
        with pytest.raises(RuntimeError, match="7.0 is too large"):
            slopes(jax.device_put(jnp.float32([1, 7]), place)).block_until_ready()

def times(scale):
    step = lambda state: (state[0] + 1, square(state[1]))
    loop = lambda: jax.lax.while_loop(lambda state: state[0] < 1, step, (0, scale))[1]
    op = so.Function(lambda v: loop() * v, (2, 2))
    return so.unchecked(lambda: op @ jnp.ones(2))()

assert "callback" in slopes.lower(jnp.ones(2)).as_text()
assert "callback" not in jax.jit(times).lower(1.0).as_text()
"""


@pytest.mark.full(optimized=False)
def test_the_message_survives_without_a_cpu_device():
    """As under `JAX_PLATFORMS=cuda`. The CPU stands in for the GPU, and can't be found by name."""
    root = pathlib.Path(so.__file__).parents[1]
    command = [sys.executable, "-c", WITHOUT_A_CPU]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "atexit" not in done.stderr


def test_only_one_module_calls_back_to_raise():
    root = pathlib.Path(so.__file__).parent
    pattern = re.compile(r"(error_if|emit_python_callback|debug\.callback|io_callback)\(")
    assert [p.name for p in root.rglob("*.py") if pattern.search(p.read_text())] == ["errors.py"]
