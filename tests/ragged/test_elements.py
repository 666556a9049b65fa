"""Comparisons, indexing, `shift`, `empty=` and keys, against Python loops over the segments."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops import ragged
from structops.ragged import Ragged
from tests.ragged.helpers import assert_segments, random_batch

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.filterwarnings("error")]
BOUNDS = {"capacity": 20, "num_segments": 6, "max_length": 8}


def lists(r):
    return [x.tolist() for x in r]


def test_comparisons_and_logic():
    r = Ragged.from_list([[3, 0, 5, 0], [], [6]], capacity=7, num_segments=4)
    cases = [
        lambda x: x * (x != 5).astype(np.int32),
        lambda x: operator.eq(0, x),
        lambda x: operator.ne(np.int32(3), x),
        lambda x: operator.eq(jnp.array(3), x),
        lambda x: ~((x > 0) & (x < 6)) | (x % 2 == 1) ^ True,
        lambda x: (6 & x) + x // 2 + ~x,
        lambda x: (x == 0).astype(np.float32) / 2,
    ]
    for case, got in zip(cases, jax.jit(lambda r: [f(r) for f in cases])(r), strict=True):
        assert_segments(got, [case(np.asarray(x)) for x in r])
    assert lists(ragged.equal(r, r * (r != 5).astype(np.int32))) == [
        [True, True, False, True],
        [],
        [True],
    ]
    assert lists(r.positions) == [[0, 1, 2, 3], [], [0]]
    assert r.offsets.tolist() == [0, 4, 4, 5, 5] and r.slot_mask.tolist() == [1] * 5 + [0] * 2


def test_two_batches_compare_by_element_and_have_no_truth():
    r, s = Ragged.from_list([[1, 2], [3]]), Ragged.from_list([[1, 2], [4]])
    assert lists(r == s) == lists(jax.jit(operator.eq)(r, s)) == [[True, True], [False]]
    assert lists(r != s) == [[False, False], [True]]
    for ambiguous in (lambda: bool(r > 100), lambda: 1 < r < 3, lambda: s in [r]):
        with pytest.raises(ValueError, match=r"ambiguous.*eqx\.tree_equal"):
            ambiguous()
    with pytest.raises(TypeError, match="got a list"):
        operator.eq(r, [[1, 2], [3]])
    with pytest.raises(ValueError, match="same layout"):
        operator.eq(r, r[::-1])
    assert r and not r[:0] and operator.ne(r, None) and operator.ne(r, "r")


def test_equinox_and_jit_compare_without_a_warning():
    r = Ragged.from_list([[1.0, 2.0], [3.0]])
    run = jax.jit(lambda a, static: ragged.sum(eqx.combine(a, static)), static_argnums=1)
    for _ in range(2):
        assert run(*eqx.partition(r, eqx.is_array)).tolist() == [3, 3]
        assert eqx.filter_jit(ragged.sum)(r).tolist() == [3, 3]
    assert run._cache_size() == 1 and eqx.tree_equal(
        r, eqx.tree_at(lambda r: r.values, r, r.values)
    )


def test_matmul_ignores_spare_slots(rng):
    arrays, r = random_batch(rng, [2, 0, 3], (3,), **BOUNDS)
    w = rng.normal(size=(3, 2)).astype(np.float32)
    assert_segments(r @ w, [x @ w for x in arrays])
    assert_segments(r @ w[:, 0], [x @ w[:, 0] for x in arrays])
    gradient = jax.jit(jax.grad(lambda w: (r @ w).values.sum()))(w)
    np.testing.assert_allclose(gradient[:, 0], np.concatenate(arrays).sum(0), rtol=1e-5)


def test_slices_within_segments(rng):
    ends = [None, -9, -2, 0, 1, 3, 2**40]
    keys = [slice(1, None), slice(-1), slice(None, None, -1)]
    keys += [slice(*rng.choice(ends, 2), rng.choice([1, 2, -1, -3])) for _ in range(12)]
    run = jax.jit(lambda r: [r[:, key] for key in keys])
    for lengths in ([0, 8, 1, 4], [2, 3, 7, 0, 5]):
        arrays, r = random_batch(rng, lengths, (2,), **BOUNDS)
        for key, got in zip(keys, run(r), strict=True):
            assert_segments(got, [x[key] for x in arrays])
            assert got.max_length == max(len(range(n)[key]) for n in range(9))
    assert run._cache_size() == 1
    stops = np.array([1, -1, 9, 2, 0, 0])
    got = jax.jit(lambda r, start, stops: r[:, start:stops, 1])(r, 1, stops)
    assert_segments(got, [x[1:n, 1] for x, n in zip(arrays, stops, strict=False)])
    assert_segments(r[..., None, 0], [x[..., None, 0] for x in arrays])


def test_segments_and_single_positions(rng):
    arrays, r = random_batch(rng, [2, 1, 3, 4], **BOUNDS)
    for key in (slice(1, 3), slice(None, None, -2), slice(9, None), [3, 0, 3], np.arange(4) > 1):
        assert_segments(r[key], [arrays[i] for i in np.arange(4)[key]])
    assert_segments(r[2:, 1:], [x[1:] for x in arrays[2:]])
    assert r[2, -1] == arrays[2][-1]
    assert jax.jit(lambda r: r[:, -1])(r).tolist() == [x[-1] for x in arrays] + [0, 0]
    gradient = jax.jit(jax.grad(lambda v: r.with_values(v)[1:3].values.sum()))(r.values)
    assert gradient.tolist() == [0] * 2 + [1] * 4 + [0] * 14
    images = Ragged.from_list([np.ones((2, 3)), np.ones((1, 2)), np.ones((4, 1))])
    assert [x.shape for x in images[1:]] == [(1, 2), (4, 1)]


def test_selection_and_shift(rng):
    @jax.jit
    def run(r, steps):
        loss = lambda v: (ragged.shift((s := r.with_values(v))[s > 0], 1) ** 2).values.sum()
        return r[r > 0], r[~(r > 0)], ragged.shift(r, steps, -7), jax.grad(loss)(r.values)

    for lengths, steps in [([0, 8, 1, 4], 2), ([5, 3, 7], -1), ([0, 0], 0), ([3], 99)]:
        arrays, r = random_batch(rng, lengths, **BOUNDS)
        kept, others, moved, gradient = run(r, steps)
        assert_segments(kept, [x[x > 0] for x in arrays])
        assert_segments(others, [x[x <= 0] for x in arrays])
        old = lambda x, i: x[i] if 0 <= i < len(x) else -7
        assert_segments(moved, [[old(x, i - steps) for i in range(len(x))] for x in arrays])
        later = lambda x: np.cumsum(x > 0) < np.sum(x > 0)
        assert_segments(r.with_values(gradient), [2 * x * (x > 0) * later(x) for x in arrays])
    assert run._cache_size() == 1
    assert np.isnan(ragged.shift(Ragged.from_list([[1, 2]]), 1, np.nan)[0][0])
    assert ragged.shift(r > 0, 1).dtype == bool


def test_empty_replaces_the_result_of_every_reduction():
    r = Ragged.from_list([[1.0, 2.0], [], [3.0]], capacity=4, num_segments=4)
    names = ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "logsumexp"]
    functions = [getattr(ragged, name) for name in names]
    functions.append(lambda r, **empty: ragged.quantile(r, 0.5, **empty))
    functions.append(lambda r, **empty: ragged.top_k(r, 1, **empty)[0][:, 0])
    for plain, got in jax.jit(lambda r: [(f(r), f(r, empty=7)) for f in functions])(r):
        assert got.dtype == plain.dtype and got.tolist() == [plain[0], 7, plain[2], 7]
    r = Ragged.from_list([[1.0, 2.0], [3.0]], num_segments=3)
    loss = lambda w: jnp.mean((ragged.max(r, empty=0) * w) ** 2, where=r.segment_mask)
    assert jax.jit(jax.grad(loss))(1.0) == 13


@pytest.mark.full(optimized=False)
def test_keys_as_elements_and_in_a_carry():
    keys, data = jax.random.split(jax.random.key(0), 5), jax.random.key_data
    r = Ragged.from_list([keys[:3], [], keys[3:]], capacity=6, num_segments=4)
    np.testing.assert_array_equal(data(r[2]), data(keys[3:]))
    assert "key" in repr(r)

    @jax.jit
    def run(r):
        alike = [
            r,
            Ragged.from_padded(r.to_padded(), r.lengths),
            Ragged.from_groups(keys, [0, 0, 0, 1, 1], capacity=6)[0],
            ragged.concatenate([r]),
            ragged.take(r, r.positions),
            r[:, ::-1][:, ::-1][r.positions >= 0],
            ragged.shift(r, 0),
            ragged.scan(lambda c, key: (key, key), keys[0], r, reverse=True)[1],
        ]
        spread = ragged.broadcast(keys[:4], r).map(jax.random.fold_in, r.positions)
        step = lambda key, x: (jax.random.split(key)[0], jax.random.uniform(key))
        last, _ = ragged.scan(step, keys[0], r.positions)
        return [data(s.values[:5]) for s in alike], r.map(jax.random.uniform), spread, last

    alike, draws, spread, last = run(r)
    for got in alike:
        np.testing.assert_array_equal(got, data(keys))
    assert draws.values.tolist() == [*jax.vmap(jax.random.uniform)(keys).tolist(), 0]
    assert spread[2][1] == jax.random.fold_in(keys[2], 1)
    assert last[1] == keys[0] and last[2] == jax.random.split(jax.random.split(keys[0])[0])[0]


def test_scan_over_several_inputs(rng):
    (xs, x), (gs, g) = (random_batch(rng, [3, 0, 5], e, **BOUNDS) for e in [(2,), ()])
    step = lambda h, e: (h := e["gate"] * h + e["x"][0], h)
    run = jax.jit(
        lambda x, g: ragged.scan(step, jnp.zeros(2), {"x": (x,), "gate": g}, reverse=True)
    )
    for got, a, b in zip(run(x, g)[1], xs, gs, strict=True):
        h = np.zeros(2)
        for i in reversed(range(len(a))):
            np.testing.assert_allclose(got[i], h := b[i] * h + a[i], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r[:, 1], "within every real segment"),
        (lambda r: r[:, ::0], "zero"),
        (lambda r: r[:, 0.5:], "integers"),
        (lambda r: r[:, : np.ones(3, int)], "each of the 2 segments"),
        (lambda r: r[:, :, 0], "2 indices"),
        (lambda r: r[0, 2], "out of bounds"),
        (lambda r: r[[2]], "out of bounds"),
        (lambda r: r[r], "so.ragged.take"),
        (lambda r: r[r[::-1] > 0], "lengths differ"),
        (lambda r: jax.jit(lambda r: r[1:])(r), "outside `jit`"),
        (lambda r: r @ np.ones(3), "inner sizes"),
        (lambda r: r == np.ones(3), "broadcast against one element"),
        (lambda r: ragged.equal(r, None), "`s` must be"),
        (lambda r: ragged.shift(r, 1.5), "`steps` must hold integers"),
        (lambda r: ragged.shift(r.astype(np.uint8), 1, -100), "`fill` must fit"),
        (lambda r: ragged.max(r, empty=np.ones(2)), "`empty` must broadcast"),
        (lambda r: ragged.scan(lambda c, x: (c, x), 0, (r, r[::-1])), "lengths differ"),
        (lambda r: ragged.scan(lambda c, x: (c, x), 0, (r, r.values)), "must be a Ragged"),
        (lambda r: Ragged.from_list([np.ones((1, 2)), np.ones((2, 1))])[:, 1:], "one axis"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(Ragged.from_list([[1, 2], [3]]))


@pytest.mark.parametrize("number", [256, -251, np.int64(2**32 + 5)])
def test_a_number_that_the_type_cannot_hold_compares_exactly(number):
    values = np.uint8([0, 5, 255])
    r = Ragged.from_list([values], capacity=4)
    for op in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert op(r, number).values.tolist() == [*op(values.astype(np.int64), number), False]


def test_a_mask_must_be_the_only_index():
    r = Ragged.from_list([[1, 2], [3]])
    with pytest.raises(TypeError, match="only index"):
        r[:, r > 1]
