"""The arithmetic of each of 4 devices, beside that of one, by the program's cost analysis.

XLA counts a loop's body once. In a product the loop is the one over tiles, so the last column
multiplies each count by that loop's steps. In the logdet it is the one over LAPACK calls, which
have no count, so the last column is the ratio of its steps.

python benchmarks/sharding.py
"""

import re

import jax
import numpy as np
from _timing import compiled

import structops as so

DEVICES = 4


def measure(fn, *args):
    """The operations counted, the steps of the longest loop, and the result."""
    program, _ = compiled(fn, *args)
    found = re.findall(r'"known_trip_count":{"n":"(\d+)"', program.as_text())
    steps = max(map(int, found), default=1)
    return program.cost_analysis()["flops"], steps, program(*args)


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.make_mesh((DEVICES,), ("devices",))
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    k, x = so.kernels.RBF(), normal(16_384, 3)
    user = lambda a, b: 1 / (1 + ((a - b) ** 2).sum())
    product = lambda op, v: op @ v
    gradient = lambda op, v: jax.grad(lambda op: (v * (op @ v)).sum())(op).k.lengthscale
    logdet = lambda op, _: so.logdet(op)
    blocks = so.block_diag(so.Kernel(k, normal(255, 128, 3))).add_diagonal(0.1)
    cases = {
        "kernel + noise, n = 16,384": (product, so.Kernel(k, x).add_diagonal(0.1), 1),
        "kernel, n = 16,001, 16 columns": (product, so.Kernel(k, x[:16_001]), 16),
        "kernel, 16,384 × 10,000": (product, so.Kernel(k, x, x[:10_000]), 1),
        "a user's kernel, n = 16,384": (product, so.Kernel(user, x), 1),
        "gradient of a product, n = 16,384": (gradient, so.Kernel(k, x), 16),
        "batch of 255 dense 128 × 128": (product, so.Dense(normal(255, 128, 128)), 16),
        "255 kernel blocks of 128": (product, blocks, 1),
        "their logdet": (logdet, blocks, 1),
    }
    print("case | counted, 1 device | each of 4 | share | steps | share over all steps")
    for name, (fn, op, columns) in cases.items():
        v = normal(op.shape[-1], columns)
        one, steps, expected = measure(fn, op, v)
        each, own_steps, found = measure(fn, so.shard(op, mesh), v)
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
        share = own_steps / steps * (1 if fn is logdet else each / one)
        print(
            f"{name} | {one:.3g} | {each:.3g} | {each / one:.3f} | {steps}, {own_steps} | "
            f"{share:.3f}"
        )


if __name__ == "__main__":
    main()
