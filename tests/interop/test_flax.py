"""Kernels and operators inside Flax's NNX modules, and modules inside kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.kernels.helpers import assert_close, naive

# NNX imports JAX's private modules, and so a new JAX can be ahead of it.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


class Deep(nnx.Module):
    def __init__(self):
        self.net = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        self.base = nnx.Param(2.0) * so.kernels.RBF(nnx.Param(jnp.ones(3))) + so.kernels.Linear()
        self.noise = so.Diagonal(jnp.ones(6))

    def __call__(self, a, b):
        return self.base(self.net(a), self.net(b))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__], ids=["module", "closure"])
def test_a_deep_kernel_has_gradients(wrap):
    loss = lambda m: jnp.sum(((so.Kernel(wrap(m), X) + m.noise) @ X) ** 2)
    plain = lambda m: jnp.sum(((naive(m, X, X) + jnp.eye(6)) @ X) ** 2)
    found, expected = (nnx.jit(nnx.grad(fn))(Deep()) for fn in (loss, plain))
    assert len(jax.tree.leaves(found)) == 4
    assert_close(found, expected, 1e-4)


def test_a_kernel_of_parameters_trains():
    optax = pytest.importorskip("optax")

    class Model(nnx.Module):
        def __init__(self):
            self.k = jax.tree.map(nnx.Param, so.kernels.RBF())

    @nnx.jit
    def step(model, optimiser):
        optimiser.update(model, nnx.grad(lambda m: so.Kernel(m.k, X).sum())(model))

    model = Model()
    step(model, nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param))
    slope = jax.grad(lambda k: naive(k, X, X).sum())(so.kernels.RBF())
    assert_close(model.k, jax.tree.map(lambda g: 1 - 0.01 * g, slope), 1e-5)
    assert type(so.Kernel(model.k, X).k.lengthscale) is type(jnp.ones(()))


def test_an_operator_on_a_module_is_a_snapshot():
    model = Deep()
    model.op = so.Kernel(model, X)
    before = naive(model, X, X)
    model.net.kernel[...] = jnp.zeros((2, 3))
    assert_close(nnx.merge(*nnx.split(model)).op.to_dense(), before, 1e-5)
