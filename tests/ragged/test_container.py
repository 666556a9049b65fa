import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops.ragged import Ragged


def lists(r):
    return [x.tolist() for x in r.to_list()]


def test_layout_with_spare_slots_and_segments():
    r = Ragged.from_list([[], [4, 5], []], capacity=4, num_segments=5, max_length=3)
    assert r.dtype == np.int32
    assert r.segment_ids.tolist() == [1, 1, 5, 5]
    assert r.lengths.tolist() == [0, 2, 0, 0, 0]
    assert r.segment_mask.tolist() == [True, True, True, False, False]
    assert lists(r) == [[], [4, 5], []]
    assert r.to_padded(-1).tolist() == [[-1] * 3, [4, 5, -1]] + [[-1] * 3] * 3
    assert (len(r), r[-2].tolist()) == (3, [4, 5])
    with pytest.raises(IndexError, match="3 real segments"):
        r[3]


def test_leaf_order_is_a_stored_format():
    r = Ragged.from_list([np.ones((1, 2)), np.ones((2, 1))])
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(r)]
    assert paths == [".values", ".segment_ids", ".lengths", ".segment_mask", ".shapes"]
    assert eqx.tree_equal(pickle.loads(pickle.dumps(r)), r)


def test_constructors_agree(rng):
    lengths = np.array([2, 0, 3, 1])
    ids = np.repeat(np.arange(4), lengths)
    values = rng.normal(size=(6, 2)).astype(np.float32)
    r = Ragged.from_list(np.split(values, lengths.cumsum()[:-1]))
    traced = jax.jit(
        lambda v, n, i, p: [
            Ragged(v, i, 4, max_length=3),
            Ragged.from_lengths(v, n, max_length=3),
            Ragged.from_padded(p, n, capacity=6),
            Ragged.from_list([v[:2], [], v[2:5], v[5:]]),
        ]
    )(values, lengths, ids, r.to_padded(np.nan))
    eager = [
        Ragged(values, ids),
        Ragged.from_lengths(values, lengths),
        Ragged.from_padded(r.to_padded(np.nan), lengths),
    ]
    assert all(eqx.tree_equal(other, r) for other in traced + eager)


def test_groups_keep_the_order_of_their_rows():
    r, names = Ragged.from_groups([1, 2, 3, 4], ["b", "a", "b", "a"], capacity=6, num_segments=3)
    assert (lists(r), names.tolist()) == ([[2, 4], [1, 3]], ["a", "b"])
    assert (r.capacity, r.num_segments) == (6, 3)


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 2), (0, 4, 2), (3, 1, 2)], [(1, 2, 3), (2, 2, 1)], [(0, 3), (0, 3)]]
)
def test_round_trip_of_samples_ragged_in_several_axes(shapes, rng):
    arrays = [rng.integers(1, 99, shape) for shape in shapes]
    r = Ragged.from_list(arrays, capacity=20)
    assert [x.shape for x in r] == shapes
    assert lists(r) == [x.tolist() for x in arrays]
    expected = np.zeros((len(shapes), *np.max(shapes, axis=0)))
    for padded, x in zip(expected, arrays, strict=True):
        padded[tuple(map(slice, x.shape))] = x
    np.testing.assert_array_equal(r.to_padded(), expected)
    sizes = r.lengths if r.shapes is None else r.shapes
    assert lists(jax.jit(Ragged.from_padded)(r.to_padded(), sizes)) == lists(r)


def test_no_samples():
    r = Ragged.from_list([], capacity=3, num_segments=2, max_length=1)
    assert (r.to_list(), r.to_padded().tolist()) == ([], [[0], [0]])
    assert Ragged.from_list([]).map(jnp.exp).to_padded().shape == (0, 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Ragged.from_list([[1, 2], [3]], capacity=2), "`capacity` is 2, too small for 3"),
        (lambda: Ragged.from_list([[1, 2], [3]], num_segments=1), "`num_segments` is 1"),
        (lambda: Ragged.from_list([[1, 2], [3]], max_length=1), "`max_length` is 1"),
        (lambda: Ragged.from_list([[1], [[1]]]), r"sample 1 has shape \(1, 1\)"),
        (lambda: Ragged.from_list([[[1]], [[1, 2]]], ragged_axes=1), r"shape \(1, 2\)"),
        (lambda: Ragged.from_list([1.0]), "scalar"),
        (lambda: Ragged.from_list([[2**40 + 5]]), "does not fit int32"),
        (lambda: Ragged.from_list([["a"]]), "numbers"),
        (lambda: Ragged.from_groups([1, 2], [0]), "`labels` must have shape"),
        (lambda: Ragged.from_lengths([1, 2], [1.0]), "integers"),
        (lambda: Ragged.from_list([[1]]) + Ragged.from_list([[1]], capacity=2), "capacity"),
        (lambda: Ragged.from_list([[1], [2]]) + np.ones(2), "broadcast"),
        (lambda: Ragged.from_list([[1]]).with_values([1, 2]), "1 rows"),
        (lambda: jax.jit(Ragged.to_list)(Ragged.from_list([[1]])), "outside `jit`"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("build", "ints", "message"),
    [
        (lambda v, i: Ragged(v, i, 2), [1, 0, 1], "must be sorted"),
        (lambda v, i: Ragged(v, i, 2), [0, 1, 3], "must lie between"),
        (Ragged.from_lengths, [2, -1], "negative"),
        (Ragged.from_lengths, [2, 2], "capacity"),
        (Ragged.from_lengths, [2**31 - 1, 2**31 - 1, 3], "capacity"),
        (lambda v, n: Ragged.from_lengths(v, n, max_length=1), [2, 1], "max_length"),
        (lambda v, n: Ragged.from_padded(v[None], n), [4], "padded width"),
        (lambda v, n: Ragged.from_lengths(v, n) + Ragged(v, [0, 1, 1]), [2, 1], "lengths differ"),
    ],
)
def test_bad_layouts_raise_under_jit_and_grad_too(build, ints, message):
    loss = lambda v, ints: (2 * build(v, ints)).values.sum()
    with pytest.raises(ValueError, match=message):
        loss(np.ones(3), np.array(ints))
    with pytest.raises(RuntimeError, match=message):
        jax.block_until_ready(jax.jit(jax.grad(loss))(np.ones(3), np.array(ints)))


def test_arithmetic_works_on_elements():
    r = Ragged.from_list([[[1.0, 2.0]], [[3.0, 4.0]]], capacity=3)
    s = Ragged.from_list([[2.0], [4.0]], capacity=3)
    assert lists(r / s) == [[[0.5, 1]], [[0.75, 1]]]
    assert lists(np.array([1.0, 10.0]) * r - 1) == [[[0, 19]], [[2, 39]]]
    assert lists(abs(1 - s**2) + 8 / -s) == [[-1], [13]]
    assert lists(s > 3) == [[False], [True]]


@pytest.mark.parametrize("lengths", [[2, 1], [0, 0]])
def test_spare_slots_affect_no_value_or_gradient(lengths):
    @jax.jit
    @jax.value_and_grad
    def loss(args, lengths):
        values, w = args
        r = Ragged.from_lengths(values, lengths)
        return (r.map(lambda x: w * jnp.log(x - 1)) + w * r / r).values.sum()

    real = np.array([2.0, 3.0, 5.0])[: sum(lengths)]
    for junk in [0, 1, 1e30, np.inf, np.nan]:
        values = np.append(real, [junk] * (5 - len(real)))
        value, (by_values, by_w) = loss((values, 2.0), np.array(lengths))
        np.testing.assert_allclose([value / 2, by_w], np.sum(np.log(real - 1) + 1), rtol=1e-6)
        np.testing.assert_allclose(by_values, np.pad(2 / (real - 1), (0, 5 - len(real))), 1e-6)


def test_repr_is_short():
    r = Ragged.from_lengths(np.ones((5000, 3)), np.arange(100))
    assert repr(r) == (
        "Ragged(float32[3], lengths=[0, 1, 2, 3, ..., 99], capacity=5000, num_segments=100, "
        "max_length=99)"
    )
    assert "values" in repr(eqx.filter(r, eqx.is_inexact_array))
    jax.eval_shape(lambda r: None if "<traced>" in repr(r) else 1 / 0, r)


@pytest.mark.full(optimized=False)
def test_packing_starts_no_backend():
    script = """
import pickle, jax, numpy as np
from structops.ragged import Ragged
r = Ragged._pack([np.ones((2, 3)), np.ones((1, 1))], np.float32, capacity=9)
r = jax.tree.map(np.copy, pickle.loads(pickle.dumps(r)))
assert r[0].shape == (2, 3) and "shapes" in repr(r)
jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)
