"""Windows, decoding, score functions and dropout, against dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops import ragged
from structops.ragged import Ragged
from tests.ragged.helpers import assert_segments, random_batch

pytestmark = pytest.mark.usefixtures("quick_compile")


def dense(q, k, v, causal=False, window=None, score=lambda s, head, i, j: s):
    i = np.arange(len(q))[:, None] + (len(k) - len(q) if causal == "end" else 0)
    j = np.arange(len(k))
    seen = (abs(i - j) < (window or np.inf)) & ((j <= i) | (not causal))
    s = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    weights = np.exp(score(s, np.arange(len(s))[:, None, None], i, np.where(seen, j, i))) * seen
    total = weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khe->qhe", weights / np.where(total == 0, 1, total), v)


def batches(rng, queries, keys, tallest=300, dtype=np.float32):
    bounds = {"capacity": 700, "num_segments": 7, "dtype": dtype}
    qs, q = random_batch(rng, queries, (2, 3), max_length=tallest, **bounds)
    (ks, k), (vs, v) = (random_batch(rng, keys, (2, 3), max_length=300, **bounds) for _ in "kv")
    return list(zip(qs, ks, vs, strict=True)), (q, k, v)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    ("causal", "window", "tallest"),
    [(False, 40, 300), (True, 1, 300), ("end", 130, 300), ("end", None, 300), ("end", 33, 2)],
)
def test_windows_and_decoding(causal, window, tallest, rng):
    score = lambda s, head, i, j: s + 0.01 * (head + 1) * i * (j % 3)
    run = jax.jit(lambda *qkv: ragged.attention(*qkv, causal, window=window, score=score))
    for queries, keys in [
        ([0, 3, 1, 260, 300, 2], [2, 0, 290, 257, 17, 1]),
        *rng.integers(0, 140, (4, 2, 5)),
    ]:
        samples, qkv = batches(rng, np.minimum(queries, tallest), keys, tallest)
        assert_segments(run(*qkv), [dense(*x, causal, window, score) for x in samples], 2e-5)
    assert run._cache_size() == 1


def test_a_score_has_gradients_and_sees_only_allowed_pairs(rng, x64):
    samples, qkv = batches(rng, [5, 0, 40, 3], [9, 2, 37, 0], dtype=np.float64)

    def loss(w, attend, xp):
        def score(s, head, i, j):
            return xp.where(j % 4 == 0, -xp.inf, w[2] * s - w[head] * xp.log(1.0 + i - j))

        return attend(causal="end", window=20, score=score)

    ours = lambda **options: jnp.sin(ragged.attention(*qkv, **options).values).sum()
    loop = lambda **options: sum(np.sin(dense(*x, **options)).sum() for x in samples)
    w = rng.normal(size=3)
    value, gradient = jax.jit(jax.value_and_grad(lambda w: loss(w, ours, jnp)))(w)
    steps = [loss(w + 1e-30j * e, loop, np) for e in np.eye(3)]
    np.testing.assert_allclose(value, steps[0].real)
    np.testing.assert_allclose(gradient, np.imag(steps) / 1e-30)


def test_tiles_outside_the_band_are_not_visited():
    r, visits = Ragged.from_lengths(np.ones((1024, 1), np.float32), [1024]), []

    def score(s, head, i, j):
        jax.debug.callback(lambda: visits.append(None))
        return s

    attend = lambda r: ragged.attention(r, r, r, True, window=128, score=score)
    jax.block_until_ready(jax.jit(attend)(r))
    assert len(visits) == 2 * 15  # Two passes, over 15 of the 64 tiles.


@pytest.mark.full(optimized=False)
def test_dropout_drops_independent_weights_and_its_gradient_drops_the_same():
    n, rate = 150, 0.3
    r = Ragged.from_lengths(np.zeros((2 * n, 2, 1), np.float32), [n, n])
    v = np.tile(np.eye(n, dtype=np.float32)[:, None], (2, 2, 1))

    @jax.jit
    @jax.vmap
    def run(key):
        attend = lambda v: ragged.attention(r, r, r.with_values(v), dropout=rate, key=key).values
        weights, pull = jax.vjp(attend, v)
        return weights, pull(v)[0]

    # Axes: key, segment, query or key position, head, the other position.
    weights, back = (
        np.asarray(x).reshape(2, 2, n, 2, n) for x in run(jax.random.split(jax.random.key(0)))
    )
    np.testing.assert_allclose(back.swapaxes(2, 4), weights, rtol=1e-6)
    np.testing.assert_allclose(weights[weights > 0], 1 / n / (1 - rate), rtol=1e-6)
    z = ((weights == 0) - rate) / np.sqrt(rate * (1 - rate))
    square = z * np.roll(z, 1, 2) * np.roll(z, 1, 4) * np.roll(z, (1, 1), (2, 4))
    for product in (z, square, *(z * np.roll(z, 1, axis) for axis in range(5))):
        assert abs(product.mean()) < 4 * np.sqrt(2 / z.size)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": "start"}, "`causal` must be"),
        ({"window": 0}, "`window` must be at least 1"),
        ({"dropout": 0.1}, "`key` must be"),
        ({"dropout": 1.0}, r"in \[0, 1\), got 1"),
        ({"score": lambda s, head, i, j: i > j}, "one float"),
        ({"score": 1.0}, "must be a function"),
    ],
)
def test_bad_arguments(options, message):
    r = Ragged.from_lengths(np.ones((3, 2)), [1, 2])
    with pytest.raises((TypeError, ValueError), match=message):
        ragged.attention(r, r, r, **options)
