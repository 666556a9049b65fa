import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile", "exact_products")
slow = pytest.mark.full(optimized=False)
N = 120


def hidden(a):
    return so.Function(lambda v: a @ v, a.shape)


def with_spectrum(values, rng):
    q = np.linalg.qr(rng.normal(size=(N, N)))[0]
    return (q * values @ q.T).astype("f")


def over_keys(fn, count=400):
    keys = lambda: jax.random.split(jax.random.key(0), count)
    return jax.jit(lambda a: jax.lax.map(lambda key: fn(a, key), keys()))


@pytest.mark.parametrize("name", ["sum", "sparse", "blocks", "wide"])
def test_structure_is_exact_with_a_key(name, rng):
    a = rng.normal(size=(40, 40)).astype("f")
    op = {
        "sum": lambda: so.Dense(a) @ so.Dense(a) + so.LowRank(a[:, :2]),
        "sparse": lambda: so.Sparse(a[0], np.arange(40), np.arange(40) // 2 * 2, (40, 40)),
        "blocks": lambda: so.block_diag(so.repeat(so.kron(hidden(a[:3, :3]), a), 2)),
        "wide": lambda: hidden(a[:30]),
    }[name]()
    found, info = so.diagonal(op, jax.random.key(0), return_info=True)
    assert_close(found, np.diagonal(op.to_dense()), 1e-5)
    assert not info.stderr.any()


def test_a_huge_kronecker_product_has_a_trace():
    part = so.Diagonal(jnp.full(100_000, 1e-5))
    assert_close(so.trace(2 * so.kron(so.kron(part, part), part)), 2, 1e-4)


@slow
def test_the_trace_is_unbiased_and_its_error_bar_is_honest(rng):
    estimate = over_keys(lambda a, key: so.trace(hidden(a), key, return_info=True))
    i = np.arange(1.0, N + 1)
    spectra = {"power": i**-2, "geometric": 0.7**i, "signs": (-1) ** i / i**1.5, "flat": 1 + i / N}
    spectra |= {"step": np.where(i < 11, 1, 1e-3), "tiny": 1e-25 / i**2, "huge": 1e25 / i**2}
    spectra["wide step"] = np.where(i < 21, 1, 1e-3)  # The samples' spread alone covers 68% here.
    matrices = {name: with_spectrum(values, rng) for name, values in spectra.items()}
    matrices["skew"] = matrices["power"] @ rng.normal(size=(N, N)).astype("f")
    for name, a in matrices.items():
        (values, info), a = estimate(a), a.astype(float)
        errors, stderr = np.asarray(values, float) - np.trace(a), np.asarray(info.stderr, float)
        spread = np.sqrt(np.mean(errors**2))
        assert abs(errors.mean()) < 4 * spread / 20, name
        assert np.mean(np.abs(errors) < 2 * stderr) > 0.92, name
        assert np.sqrt(np.mean(stderr**2)) < 2 * spread, name
        off = (a + a.T) / 2 - np.diag(np.diag(a))
        hutchinson = np.sqrt(2 * np.sum(off**2) / 32)
        assert spread < hutchinson * (1.6 if name in ("flat", "wide step") else 0.5), name

    for rank in (0, 5, 15):
        a = with_spectrum(i <= rank, rng)
        values, info = estimate(a)
        assert np.all(np.abs(values - np.trace(a.astype(float))) <= 4 * info.stderr)
        assert np.median(info.stderr) < 1e-4


@slow
def test_the_diagonal_is_unbiased_and_its_error_bars_are_honest(rng):
    a = rng.normal(size=(N, N + 5)).astype("f")
    values, info = over_keys(lambda a, key: so.diagonal(hidden(a), key, return_info=True))(a)
    errors = np.asarray(values) - np.diag(a)
    assert np.all(np.abs(errors.mean(0)) < 4.5 * errors.std(0) / 20)
    assert 0.94 < np.mean(np.abs(errors) < 2 * np.asarray(info.stderr)) < 0.98


@slow
@pytest.mark.parametrize("probes", [4, 32])
def test_gradients_are_unbiased(probes, rng):
    a, change = with_spectrum(0.5 ** np.arange(N), rng), with_spectrum(1 / np.arange(1, N + 1), rng)

    def slopes(a, key):
        op = lambda p: hidden(p[0] * a + p[1] * change).add_diagonal(p[2])
        both = lambda p: so.trace(op(p), key, probes) + so.diagonal(op(p), key, probes)[0]
        return jax.grad(both)(jnp.array([1.0, 0.0, 0.1]))

    found = np.asarray(over_keys(slopes)(a), float)
    expected = [np.trace(a) + a[0, 0], np.trace(change) + change[0, 0], N + 1]
    assert np.all(np.abs(found.mean(0) - expected) <= 4 * found.std(0) / 20)


@slow
def test_batches_failures_and_ragged_kernels(rng):
    a, key = with_spectrum(1 / np.arange(1, N + 1), rng), jax.random.key(0)
    batch = jax.vmap(hidden)(jnp.stack([a, a, a * np.nan]))
    values, info = so.trace(batch, key, return_info=True, throw=False)
    assert values[0] != values[1]
    assert info.converged.tolist() == [True, True, False]
    assert np.all(np.abs(values[:2] - np.trace(a)) < 4 * info.stderr[:2])
    with pytest.raises(RuntimeError, match="non-finite"):
        so.trace(batch[2])
    with pytest.raises(ValueError, match="probes must be at least 2"):
        so.trace(batch, key, 1)
    with pytest.raises(TypeError, match="key must be one key"):
        so.diagonal(batch, 0)
    points = so.Ragged.from_list([np.ones(2, "f"), np.ones(3, "f")])
    assert_close(so.trace(so.Kernel(so.kernels.RBF(), points), key), [2, 3], 1e-6)
