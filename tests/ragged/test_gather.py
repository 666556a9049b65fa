import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from structops import ragged
from structops.ragged import Ragged
from tests.ragged.helpers import assert_segments, random_batch

pytestmark = pytest.mark.usefixtures("quick_compile")

ORACLES = {
    "sum": (np.sum, 0, np.ones_like),
    "mean": (np.mean, 0, lambda x: np.ones_like(x) / len(x)),
    "max": (np.max, -np.inf, lambda x: x == x.max(0)),
    "min": (np.min, np.inf, lambda x: x == x.min(0)),
    "logsumexp": (scipy.special.logsumexp, -np.inf, lambda x: scipy.special.softmax(x, 0)),
}


def graphs(rng, nodes, edges, element=()):
    """Indices with nonsense in their spare slots."""
    arrays = [rng.integers(0, max(n, 1), (m, *element)) for n, m in zip(nodes, edges, strict=True)]
    r = Ragged.from_list(arrays, capacity=25, num_segments=5, max_length=12)
    values = np.array(r.values)
    values[sum(edges) :] = -5
    return arrays, r.with_values(values)


@pytest.mark.full(optimized=False)
def test_against_loops(rng):
    @jax.jit
    def run(x, sent, indices):
        def one(name):
            loss = lambda v: ragged.scatter(sent.with_values(v), indices, x, name, 9).values.sum()
            results = (ragged.scatter(sent, indices, x, name, empty) for empty in (None, 9))
            return *results, sent.with_values(jax.grad(loss)(sent.values))

        return ragged.take(x, indices), {name: one(name) for name in ORACLES}

    for nodes, edges in [([3, 0, 5, 2], [9, 0, 12, 0]), ([1, 6], [2, 4]), ([0], [0])]:
        xs, x = random_batch(rng, nodes, (2,), capacity=12, num_segments=5, max_length=6)
        ms, sent = random_batch(rng, edges, (2,), capacity=25, num_segments=5, max_length=12)
        ids, indices = graphs(rng, nodes, edges)
        taken, results = run(x, sent, indices)
        assert_segments(taken, [a[i] for a, i in zip(xs, ids, strict=True)])
        for name, (reduce, default, slope) in ORACLES.items():
            for got, empty in zip(results[name], (default, 9), strict=False):
                expected = [np.full((n, 2), empty, float) for n in nodes]
                slopes = [np.zeros_like(m) for m in ms]
                for out, gradient, m, i in zip(expected, slopes, ms, ids, strict=True):
                    for node in set(i):
                        out[node], gradient[i == node] = (
                            reduce(m[i == node], 0),
                            slope(m[i == node]),
                        )
                assert_segments(got, expected)
            assert_segments(results[name][2], slopes)
    assert run._cache_size() == 1


def test_scatter_is_the_transpose_of_take_for_arrays_of_positions(rng):
    xs, x = random_batch(rng, [3, 4], (3,), capacity=9, num_segments=5)
    ids, pairs = graphs(rng, [3, 4], [5, 6], (2,))
    taken, pull = jax.vjp(jax.jit(lambda v: ragged.take(x.with_values(v), pairs).values), x.values)
    assert_segments(pairs.with_values(taken), [a[i] for a, i in zip(xs, ids, strict=True)])
    scattered = jax.jit(ragged.scatter)(pairs.with_values(taken), pairs, x)
    np.testing.assert_allclose(scattered.values, pull(taken)[0], rtol=1e-6)


@pytest.mark.parametrize("index", [np.int8(-1), np.int32(2), np.uint32(2**32 - 1)])
def test_an_index_outside_its_own_segment_raises(index):
    r = Ragged.from_list([[1.0, 2.0], [3.0, 4.0, 5.0]])
    indices = Ragged.from_lengths(np.array([index, 0], index.dtype), [1, 1])
    taking = lambda w, i: ragged.take(w * r, i).values.sum()
    scattering = lambda w, i: ragged.scatter(i.with_values(w * jnp.ones(2)), i, r).values.sum()
    for loss in (taking, scattering):
        with pytest.raises(ValueError, match=f"segment's length.*got {index}"):
            loss(1.0, indices)
        with pytest.raises(RuntimeError, match="segment's length"):
            jax.block_until_ready(jax.jit(jax.grad(loss))(1.0, indices))


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 10**6), (jnp.bfloat16, 4000)])
def test_a_hub_is_summed_accurately(dtype, n):
    indices = Ragged.from_lengths(np.zeros(n, np.int32), [n])
    values, like = indices.with_values(np.full(n, 0.1, dtype)), Ragged.from_list([[0]])
    mean = jax.jit(ragged.scatter, static_argnums=3)(values, indices, like, "mean")
    assert mean.dtype == dtype
    np.testing.assert_allclose(float(mean.values[0]), float(dtype(0.1)), rtol=2e-4)


@pytest.mark.full
def test_a_network_s_gradient_needs_little_more_memory_than_by_hand(rng):
    sizes = rng.integers(10, 60, 64)
    nodes = Ragged.from_list([np.zeros((n, 64), np.float32) for n in sizes])
    ends = [Ragged.from_list([rng.integers(0, n, 4 * n) for n in sizes]) for _ in range(2)]
    weights = [tuple(np.zeros((2, 64, 64), np.float32))] * 3

    def ours(weights, nodes, senders, receivers):
        for own, message in weights:
            sent = ragged.take(nodes @ message, senders)
            nodes = (nodes @ own + ragged.scatter(sent, receivers, nodes)).map(jnp.tanh)
        return jnp.sum(nodes.values**2)

    def by_hand(weights, x, senders, receivers):
        for own, message in weights:
            x = jnp.tanh(x @ own + jax.ops.segment_sum((x @ message)[senders], receivers, len(x)))
        return jnp.sum(x**2)

    def scratch(loss, *args):
        program = jax.jit(jax.value_and_grad(loss)).lower(weights, *args).compile()
        return program.memory_analysis().temp_size_in_bytes

    flat = [r.values + nodes.offsets[r.segment_ids] for r in ends]
    assert scratch(ours, nodes, *ends) < 1.25 * scratch(by_hand, nodes.values, *flat)


def test_bad_arguments():
    r, i = Ragged.from_list([[1.0, 2.0], [3.0]]), Ragged.from_list([[0, 1], [0]])
    for call, message in [
        (lambda: ragged.take(r, r), "must hold integers"),
        (lambda: ragged.take(r, i[:1]), "same `num_segments`"),
        (lambda: ragged.take(r, i.values), "`indices` must be a Ragged"),
        (lambda: ragged.scatter(r[::-1], i, r), "lengths differ"),
        (lambda: ragged.scatter(r, i, r, "median"), "`reduce` must be"),
        (lambda: ragged.scatter(r, i[..., None], r), "must start with"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
