"""`vmap` over 256 low-rank likelihoods of 128 rows, beside Woodbury's identity written by hand."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds

import structops as so


def ours(u, noise, y):
    return sum(so.inv_quad_logdet(so.LowRank(u).add_diagonal(noise), y))


def by_hand(u, noise, y):
    lower = jnp.linalg.cholesky(jnp.eye(u.shape[1]) + u.T @ u / noise)
    half = jax.scipy.linalg.solve_triangular(lower, u.T @ y / noise, lower=True)
    logdet = len(y) * jnp.log(noise) + 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))
    return y @ y / noise - half @ half + logdet


def step(likelihood):
    return jax.value_and_grad(lambda *args: jax.vmap(likelihood)(*args).sum(), (0, 1))


def problem(rank):
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(size=(256, 128, rank)),
        rng.uniform(0.5, 1, 256),
        rng.normal(size=(256, 128)),
    )
    return jax.device_put([a.astype(np.float32) for a in arrays])


if __name__ == "__main__":
    for rank in (4, 8, 16):
        args = problem(rank)
        programs, compiling = zip(*(compiled(step(f), *args) for f in (ours, by_hand)), strict=True)
        for a, b in zip(*(jax.tree.leaves(p(*args)) for p in programs), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())
        rounds = [[seconds(p, *args, repeats=9)[0] for p in programs] for _ in range(7)]
        new, hand = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"rank {rank}: {1e3 * new:.2f} ms (compiled in {compiling[0]:.1f} s), by hand "
            f"{1e3 * hand:.2f} ms ({compiling[1]:.1f} s): {new / hand:.2f}x its time"
        )
