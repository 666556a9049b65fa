"""What an operator claims stays true, or it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import structops as so

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize(
    "fn",
    [
        lambda v: 2 * v + 1,
        lambda v: v + 1e-9,
        lambda v: v.at[0].set(1.0),
        lambda v: v + 1e-4 * v**2,
        lambda v: v**3 / (v @ v),
        lambda v: jax.lax.scan(lambda c, x: (c + x, c), 1.0, v)[1],
        jax.nn.relu,
        jnp.tanh,
    ],
)
def test_a_function_must_be_linear(fn):
    with pytest.raises(ValueError, match="matvec must be linear"):
        so.Function(fn, (4, 4))


def test_only_a_doubtful_function_is_checked_as_the_program_runs():
    w = np.arange(4, dtype=np.float32)
    shifted = jax.jit(lambda b: so.Function(lambda v: v + b, (4, 4)) @ w)
    assert_allclose(shifted(0 * w), w)
    with pytest.raises(RuntimeError, match="matvec must be linear"):
        shifted(w).block_until_ready()

    def build(w):
        curvature = lambda v: jax.jvp(jax.grad(jax.nn.logsumexp), (w,), (v,))[1]
        decay = lambda v: jax.lax.scan(lambda c, x: (w[1] * c + x, c), jnp.zeros(()), v)[1]
        kernel = so.Kernel(so.kernels.RBF(), w)
        return so.Function(lambda v: kernel @ curvature(decay(jnp.pad(v, (0, 1)))), (4, 3))

    assert not jax.make_jaxpr(build)(w).effects
    kernel = lambda x: so.Kernel(so.kernels.RBF(), x)  # Which runs over one triangle.
    large = lambda x: so.Function(lambda v: kernel(x) @ v, (3000, 3000))
    assert not jax.make_jaxpr(large)(jnp.arange(3000.0)).effects
    with pytest.raises(ValueError, match="matvec must be linear"):
        so.Function(lambda v: kernel(w).logsumexp(axis=-1, bias=v), (4, 4))


def test_nesting_stops_at_a_stated_depth():
    op = a = so.Dense(np.array([[0.5, 0.1], [0.0, 0.3]], np.float32))
    matrix = np.asarray(a.a)
    for _ in range(49):
        op, matrix = (op @ a).add_diagonal(1.0), matrix @ np.asarray(a.a) + np.eye(2)
    assert_allclose(op @ np.ones(2), matrix.sum(1), rtol=1e-4)
    with pytest.raises(ValueError, match="may nest 100 deep"):
        (op @ a).add_diagonal(1.0)


@pytest.mark.parametrize(
    "whole", [False, pytest.param(True, marks=pytest.mark.full(optimized=False))]
)
def test_the_factors_of_a_psd_product_stay_tied(whole, rng):
    lower, y = np.tril(rng.normal(size=(4, 4))) + 3 * np.eye(4), rng.normal(size=(2, 4))
    build = lambda f: so.psd(f @ f.T + so.Identity(4)) if whole else so.psd(f @ f.T)
    loss = lambda op: y[0] @ so.solve(op, y[1]) + jnp.sum((op @ y[0] - y[1]) ** 2)
    op, adam = build(so.Triangular(lower)), optax.adam(0.05)

    @jax.jit
    def step(op, state):
        updates, state = adam.update(jax.grad(loss)(op), state)
        return optax.apply_updates(op, updates), state

    trained, state = op, adam.init(op)
    for _ in range(30):
        trained, state = step(trained, state)
    matrix = np.asarray(trained.to_dense())
    assert_allclose(matrix, matrix.T, atol=1e-5)
    assert abs(matrix - op.to_dense()).max() > 1

    def dense(a):
        a = jnp.tril(a) @ jnp.tril(a).T + int(whole) * jnp.eye(4)
        return y[0] @ jnp.linalg.solve(a, y[1]) + jnp.sum((a @ y[0] - y[1]) ** 2)

    found = jax.jit(jax.grad(lambda a: loss(build(so.Triangular(a)))))(lower)
    assert_allclose(found, jax.jit(jax.grad(dense))(lower), rtol=1e-3, atol=1e-3)
