"""Random nestings and random indices, against NumPy."""

import os

import jax
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import Zoo, dense, random_key

pytestmark = pytest.mark.usefixtures("quick_compile")

# Set STRUCTOPS_SEEDS=start:stop for a longer search.
SEEDS = range(*map(int, os.environ.get("STRUCTOPS_SEEDS", "0:16").split(":")))
BATCHES = [(), (), (3,), (2, 3)]


def run(fn):
    return jax.jit(fn)()


def compare(found, expected, scale):
    for name, want in expected.items():
        assert found[name].shape == want.shape, name
        np.testing.assert_allclose(found[name], want, rtol=0, atol=1e-10 * scale, err_msg=name)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nesting_and_indices(seed, x64):
    rng = np.random.default_rng(seed)
    zoo = Zoo(rng)
    batch = BATCHES[seed % 4]
    m, n = zoo.choose([(6, 6), (4, 4), (4, 6), (6, 3)])
    build, matrix = zoo.nested(batch, m, n, depth=2)
    keys = [random_key(rng, matrix.shape) for _ in range(4)]
    right, left = zoo.normal(n, 2), zoo.normal(m)
    axis = int(rng.integers(matrix.ndim))

    def results(a):
        out = {"matrix": a, "right": a @ right, "left": left @ a, "sum": a.sum(axis)}
        out["diagonal"] = a.diagonal() if isinstance(a, so.Operator) else np.linalg.diagonal(a)
        for key in keys:
            part = out[f"{key}"] = a[key]
            if part.ndim:
                out[f"{key} @"] = part @ np.arange(part.shape[-1], dtype=float)
        return {name: dense(value) for name, value in out.items()}

    compare(run(lambda: results(build())), results(matrix), max(np.abs(matrix).max(), 1))


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_nesting_solves(seed, x64):
    zoo = Zoo(np.random.default_rng(seed))
    while True:
        build, matrix = zoo.nested(BATCHES[seed % 4], 6, 6, depth=2)
        if np.all(np.linalg.cond(matrix) < 1e3):
            break
    op, b = jax.eval_shape(build), zoo.normal(6, 2)
    # Adding a diagonal of either sign presumes PSD; where that is false, the remedy is LU.
    solver = so.LU() if op.is_psd and np.linalg.eigvalsh(matrix).min() < 0 else None

    def results():
        f = so.factorize(build(), solver=solver)
        return {"x": f.solve(b), "logdet": f.logdet(), "inv_quad": f.inv_quad(b)}

    x = np.linalg.solve(matrix, b)
    expected = {"x": x, "logdet": np.linalg.slogdet(matrix)[1], "inv_quad": (b * x).sum(-2)}
    compare(run(results), expected, max(np.abs(x).max(), 1))
