import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from structops import ragged
from structops.ragged import Ragged
from tests.ragged.helpers import assert_derivatives, assert_segments, random_batch


def dense(q, k, v, causal):
    if not len(k):
        return np.zeros((len(q), q.shape[1], v.shape[2]))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(len(q), len(k), dtype=bool), scores, -np.inf)
    return np.einsum("hqk,khe->qhe", scipy.special.softmax(scores, -1), v)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("causal", [False, True])
def test_against_a_loop(causal, rng):
    run = jax.jit(lambda q, k, v: ragged.attention(q, k, v, causal))
    bounds = {"num_segments": 7, "max_length": 300}
    for lengths in [
        [[0, 3, 1, 260, 17, 2], [2, 0, 70, 250, 17, 1]],
        *rng.integers(0, 90, (4, 2, 5)),
    ]:
        qs, q = random_batch(rng, lengths[0], (4, 3), capacity=450, **bounds)
        ks, k = random_batch(rng, lengths[1], (2, 3), capacity=460, **bounds)
        vs, v = random_batch(rng, lengths[1], (2, 5), capacity=460, **bounds)
        assert_segments(run(q, k, v), [dense(*x, causal) for x in zip(qs, ks, vs, strict=True)])
    assert run._cache_size() == 1


@pytest.mark.full(optimized=False)
def test_derivatives_of_two_orders_under_vmap(rng, x64):
    arrays, r = random_batch(rng, [3, 0, 9, 1], (2,), np.float64, capacity=15)

    def ours(w):
        q, k, v = (r * part for part in w.reshape(3, 2))
        return jnp.sin(ragged.attention(q, k, v, True, scale=w[0]).values).sum()

    def loop(w):
        total = 0
        for x in arrays:
            q, k, v = x * w.reshape(3, 1, 2)
            weights = np.tril(np.exp(w[0] * q @ k.T))
            total += np.sin(weights @ v / weights.sum(1, keepdims=True)).sum()
        return total

    w, direction = rng.normal(size=(2, 6))
    hessian, gradient = jax.jit(jax.jacfwd(lambda w: (jax.grad(ours)(w),) * 2, has_aux=True))(w)
    assert_derivatives(loop, w, direction, gradient, hessian @ direction)


@pytest.mark.full(optimized=False)
def test_a_nan_stays_in_its_segment_under_vmap_over_layouts():
    values = np.array([[np.nan], [1.0], [1.0]])

    def last(values, lengths):
        r = Ragged.from_lengths(values, lengths, max_length=2)
        return ragged.attention(r, r, r).values[2, 0]

    run = jax.jit(jax.vmap(jax.value_and_grad(last), (None, 0)))
    results, gradients = run(values, np.array([[1, 2], [2, 1]]))
    assert results.tolist() == [1, 1]
    assert gradients[0, 1:, 0].tolist() == [0.5, 0.5] and gradients[1, 2, 0] == 1


@pytest.mark.full(optimized=False)
def test_memory_does_not_follow_the_longest_segment():
    r = Ragged.from_lengths(np.ones((20_010, 4), np.float32), [20_000, 10])
    loss = lambda x: ragged.attention(*[r.with_values(x)] * 3).values.sum()
    compiled = jax.jit(jax.grad(loss)).lower(r.values).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * r.values.nbytes


def test_bad_arguments():
    r = Ragged.from_lengths(np.ones((3, 2)), [1, 2])
    with pytest.raises(ValueError, match="lengths differ"):
        ragged.attention(r, r, Ragged.from_lengths(r.values, [2, 1]))
    with pytest.raises(ValueError, match="same `num_segments`"):
        ragged.attention(Ragged.from_lengths(r.values, [3]), r, r)
    with pytest.raises(ValueError, match=r"got \(5,\), \(2,\)"):
        ragged.attention(r.with_values(np.ones((3, 5))), r, r)
    with pytest.raises(ValueError, match="pass `max_length`"):
        jax.jit(lambda n: ragged.attention(Ragged.from_lengths(r.values, n), r, r))(r.lengths)
