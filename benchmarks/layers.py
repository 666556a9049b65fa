"""A training step of structured layers, against the same step written with `einsum`.

Run: python benchmarks/layers.py [blocks] [batch]. A layer has blocks² inputs and outputs.
"""

import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds

import structops as so

P, BATCH = map(int, sys.argv[1:] or (32, 256))
N = P * P
SHUFFLE = np.arange(N).reshape(P, P).T.ravel()


def by_blocks(w, x):
    return jnp.einsum("pij,bpj->bpi", w, x.reshape(-1, P, P))


def monarch(w, x):
    return by_blocks(w[1], by_blocks(w[0], x).mT).mT


def kronecker(w, x):
    return jnp.einsum("ik,jl,bkl->bij", *w, x.reshape(-1, P, P))


shuffle = so.Identity(N)[SHUFFLE]
# The shape of each weight, the operator, and the layer by hand.
LAYERS = {
    "block-diagonal": ([(P, P, P)], lambda w: so.block_diag(*w), lambda w, x: by_blocks(*w, x)),
    "Kronecker": ([(P, P)] * 2, lambda w: so.kron(*w), kronecker),
    "Monarch": (
        [(P, P, P)] * 2,
        lambda w: shuffle @ so.block_diag(w[1]) @ shuffle.T @ so.block_diag(w[0]),
        monarch,
    ),
    "Monarch, by rows": (
        [(P, P, P)] * 2,
        lambda w: so.block_diag(w[1])[SHUFFLE] @ so.block_diag(w[0])[SHUFFLE],
        monarch,
    ),
}


def kept(op):
    """`op` as it is in a model that is passed to `jit`, where its indices are not constants."""
    return jax.tree.map(
        lambda a: a if a.dtype == jnp.float32 else jax.lax.optimization_barrier(a), op
    )


def step_of(layer):
    """One step of gradient descent on two such layers."""

    def loss(weights, x, y):
        hidden = jax.nn.relu(layer(weights[0], x).reshape(x.shape))
        return jnp.mean((layer(weights[1], hidden).reshape(x.shape) - y) ** 2)

    def step(weights, x, y):
        return jax.tree.map(lambda w, g: w - 100 * g, weights, jax.grad(loss)(weights, x, y))

    return step


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    x, y = normal(BATCH, N), normal(BATCH, N)
    print(f"{N:,} inputs, a batch of {BATCH:,}; times in ms")
    for name, (shapes, build, by_hand) in LAYERS.items():
        args = [[normal(*shape) / P**0.5 for shape in shapes] for _ in range(2)], x, y
        ways = {
            "by hand": by_hand,
            "x @ op.T": lambda w, x, build=build: x @ build(w).T,
            "op.matvec(x)": lambda w, x, build=build: build(w).matvec(x),
            "x @ kept.T": lambda w, x, build=build: x @ kept(build(w)).T,
        }
        steps = {way: compiled(step_of(layer), *args) for way, layer in ways.items()}
        rounds = [[seconds(step, *args) for step, _ in steps.values()] for _ in range(5)]
        times = [statistics.median(t for t, _ in way) for way in zip(*rounds, strict=True)]
        for (way, (_, setup)), time, (_, found) in zip(
            steps.items(), times, rounds[0], strict=True
        ):
            np.testing.assert_allclose(*(np.array(w) for w in (found, rounds[0][0][1])), atol=1e-4)
            ratio = f"{time / times[0]:.2f}×"
            print(f"{name:18}{way:14}{1e3 * time:7.2f}  {ratio}, compiled in {setup:.2f} s")
