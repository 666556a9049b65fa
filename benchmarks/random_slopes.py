"""The likelihood of random intercepts and slopes, with its gradient, in float64.

Each subject has ten rows, and each row its own noise. The peer is the same likelihood as a batch of
10 × 10 matrices in plain JAX, which needs subjects of one size and allows no other grouping.

Run: python benchmarks/random_slopes.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds

import structops as so

SUBJECTS, EACH = 20_000, 10


def main():
    jax.config.update("jax_enable_x64", True)
    n, rng = SUBJECTS * EACH, np.random.default_rng(0)
    (x, y), noise = rng.normal(size=(2, n)), rng.uniform(0.5, 2, n)
    features, rows = np.column_stack([np.ones(n), x]), np.arange(2 * n) // 2
    columns = 2 * (rows // EACH) + np.arange(2 * n) % 2
    z = so.Sparse(features.ravel(), rows, columns, (n, 2 * SUBJECTS))

    def by_structops(root, features, noise, y):
        g = so.kron(so.Identity(SUBJECTS), root @ root.T)
        return sum(so.inv_quad_logdet((z @ g @ z.T).add_diagonal(noise), y))

    def by_blocks(root, features, noise, y):
        u, y = (features @ root).reshape(SUBJECTS, EACH, 2), y.reshape(SUBJECTS, EACH, 1)
        lower = jnp.linalg.cholesky(u @ u.mT + noise.reshape(y.shape) * jnp.eye(EACH))
        white = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
        return jnp.sum(white**2) + 2 * jnp.log(jnp.diagonal(lower, 0, 1, 2)).sum()

    args, results = jax.device_put((np.array([[1, 0], [0.3, 0.5]]), features, noise, y)), []
    for loss in (by_structops, by_blocks):
        step, compiling = compiled(jax.value_and_grad(loss), *args)
        taken, result = seconds(step, *args)
        results.append(np.append(*result))
        print(f"{loss.__name__}: {taken * 1e3:.0f} ms, and {compiling:.1f} s to compile")
    np.testing.assert_allclose(*results, rtol=1e-9)


if __name__ == "__main__":
    main()
