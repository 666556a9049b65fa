"""The likelihood and its gradient by CG, with the default preconditioner and with low rank alone.

Run `python benchmarks/preconditioner.py [square] [bike] [protein]`; the tables need
`STRUCTOPS_DATA`. To leave the neighbours out, it raises the size at which they begin.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds
from _uci import load

import structops as so
from structops.linalg._structures.iterative import preconditioner

ROWS = 12_000
CASES = {  # Each has a lengthscale and a noise.
    "square": [(0.03, 0.01)],
    "bike": [(4.1, 0.05), (4.1, 0.003)],
    "protein": [(0.8, 0.1), (0.8, 0.003)],
}


def data(name):
    if name != "square":
        return [jnp.asarray(a[:ROWS]) for a in load(name)[:2]]
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(ROWS, 2))
    return jnp.asarray(x), jnp.asarray(np.sin(9 * x[:, 0]) + 0.1 * rng.normal(size=ROWS))


def measure(name, fewest_rows):
    preconditioner._FEW_ROWS = fewest_rows
    jax.clear_caches()

    def loss(parameters, x, y, key):
        op = so.Kernel(so.kernels.Matern32(parameters[0]), x).add_diagonal(parameters[1])
        values, info = so.inv_quad_logdet(op, y, key=key, return_info=True)
        return sum(values), info

    label = "low rank alone" if fewest_rows == ROWS else "default"
    args, found = (*data(name), jax.random.key(0)), []
    step, compiling = compiled(jax.value_and_grad(loss, has_aux=True), jnp.ones(2), *args)
    for case in CASES[name]:
        time, ((value, info), _) = seconds(step, jnp.array(case), *args, repeats=1, warmup=0)
        print(
            f"{name} {case}, {label}: {time:.2f} s, "
            f"{info.steps} steps, {value:.0f} ± {info.stderr:.0f}; compiled in {compiling:.1f} s",
            flush=True,
        )
        found.append((value, info.stderr))
    return np.array(found).T


if __name__ == "__main__":
    usual = preconditioner._FEW_ROWS
    for name in sys.argv[1:] or CASES:
        (values, errors), (others, their_errors) = measure(name, usual), measure(name, ROWS)
        assert (np.abs(values - others) < 4 * np.hypot(errors, their_errors)).all()
