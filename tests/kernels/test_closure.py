import copy
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops._core.tracing.closure import hoist

VECTOR = jax.ShapeDtypeStruct((3,), jnp.float32)


def structure(fn):
    return jax.tree.structure(hoist(fn, VECTOR))


def with_jvp(slope):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda x, t: (f(*x), slope * t[0]))
    return f


def with_second_jvp(slope):
    f = jax.custom_jvp(lambda x: jnp.cos(x))
    f.defjvp(lambda x, t: (f(*x), with_jvp(slope)(*x) * t[0]))
    return f


def with_vjp(slope):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (slope * g,))
    return f


def with_array_in_loop(c):
    array = np.full(3, c, np.float32)
    step = jax.jit(lambda x: x * array)
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: step(x), x)


FAMILIES = {
    "literal": lambda c: lambda x: c * x,
    "numpy scalar": lambda c: lambda x: np.float32(c) * x,
    "parameter": lambda c: lambda x: x ** int(c),
    "jit": lambda c: jax.jit(lambda x: c * jax.nn.softplus(x)),
    "scan": lambda c: lambda x: jax.lax.scan(lambda s, t: (s * c + t, s), 0.0, x)[1],
    "cond": lambda c: lambda x: jax.lax.cond(x[0] > 0, lambda: x, lambda: c * x),
    "checkpoint": lambda c: jax.checkpoint(lambda x: c * jax.nn.relu(x)),
    "array in a loop": with_array_in_loop,
    "custom_jvp": with_jvp,
    "second custom_jvp": with_second_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_functions_compare_by_what_they_compute(family):
    assert structure(family(2.0)) == structure(family(2.0))
    assert hash(structure(family(2.0))) == hash(structure(family(2.0)))
    assert structure(family(2.0)) != structure(family(3.0))


def test_the_sign_of_zero_and_the_order_of_operands_count():
    assert structure(lambda x: x * 0.0) != structure(lambda x: x * -0.0)
    assert structure(lambda x: x - x**2) != structure(lambda x: x**2 - x)


def test_new_arrays_do_not_retrace():
    traces = []

    @jax.jit
    def apply(f):
        traces.append(None)
        return f(jnp.ones(3))

    def build(a):
        return hoist(lambda x: jax.jit(lambda t: t * a)(x) + 1, VECTOR)

    for c in (2.0, 3.0):
        np.testing.assert_array_equal(apply(build(jnp.full(3, c))), np.full(3, c + 1))
    assert len(traces) == 1


def test_tracers_become_leaves():
    def loss(scale, index):
        f = hoist(lambda x: scale * x[index], VECTOR)
        assert len(jax.tree.leaves(f)) == 2
        return jax.jit(lambda f: f(jnp.arange(3.0)))(f)

    gradient = jax.jit(jax.vmap(jax.grad(loss)))(jnp.ones(2), jnp.array([2, 1]))
    np.testing.assert_array_equal(gradient, [2.0, 1.0])


class Affine(eqx.Module):
    weight: jax.Array
    unused: jax.Array
    bias: jax.Array
    finish: object

    def __call__(self, x):
        return self.finish(self.bias + self.weight * x)


def affine(weight, unused, bias, first, second):
    return hoist(Affine(weight, unused, bias, lambda x: x * first + second), VECTOR)


def test_leaf_order_is_the_modules_then_first_use():
    arrays = [jnp.full(3, float(i)) for i in range(1, 6)]
    saved = affine(*arrays)
    np.testing.assert_array_equal(jax.tree.leaves(saved), arrays)
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    zero = jnp.zeros(3)
    loaded = eqx.tree_deserialise_leaves(file, affine(zero, zero, zero, zero + 0, np.zeros(3)))
    np.testing.assert_array_equal(loaded(jnp.ones(3)), np.full(3, (3 + 1) * 4 + 5))


def test_transposes(rng):
    a = rng.normal(size=(2, 3)).astype(np.float32)
    f = hoist(lambda x: a @ jnp.cumsum(x), VECTOR)
    (row,) = jax.linear_transpose(f, VECTOR)(jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(row, a[0] @ np.tri(3), rtol=1e-5)


def test_copies_and_pickles():
    f = hoist(jnp.sin, VECTOR)
    for again in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        assert jax.tree.structure(again) == jax.tree.structure(f)


def test_a_batch_of_leaves_is_refused():
    a = jnp.ones(3)
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), hoist(lambda x: a * x, VECTOR))
    with pytest.raises(ValueError, match="never itself a batch"):
        batch(a)
