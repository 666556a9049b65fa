"""Operators of many parts are built without a program for each part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import structops as so

pytestmark = pytest.mark.usefixtures("quick_compile")
N, OFFSETS = 23, [2, *range(-22, 0, 2), 0, 1, *range(3, 12), 23]


@pytest.mark.parametrize("call", [lambda f: f, jax.jit])
def test_a_wide_band(call, rng):
    build = call(lambda diagonals: so.Banded(diagonals, OFFSETS))
    dense = lambda ds: sum(np.diag(d[: N - abs(k)], k) for d, k in zip(ds, OFFSETS, strict=True))
    given = [rng.normal(size=(2, N - abs(k) + (k < 0))).astype("f") for k in OFFSETS]
    given[3], given[4] = 2.5, given[4][0]
    spread = [np.broadcast_to(d, (2, np.shape(d)[-1] if np.ndim(d) else N)) for d in given]
    assert_allclose(build(given), [dense([d[i] for d in spread]) for i in range(2)])
    table = rng.normal(size=(20, N)).astype("f")
    found = call(lambda table: so.Banded(table, range(20)))(jnp.asarray(table))
    assert_allclose(found, scipy.sparse.diags_array(table, offsets=range(20)).toarray())


def test_a_wide_band_keeps_a_weak_type_and_its_checks():
    assert so.Banded([1.0] * 20, range(19, -1, -1)).bands.weak_type
    with pytest.raises(ValueError, match=r"diagonals\[19\] must have 11 entries"):
        so.Banded([np.ones(30)] * 19 + [np.ones(2)], range(20))


def test_new_shapes_compile_nothing(rng, caplog):
    def build(first):
        blocks = [rng.normal(size=(n, n)).astype("f") for n in [*range(first, first + 9)] * 2]
        return so.block_diag(blocks), blocks

    build(1)
    with jax.log_compiles():
        op, blocks = build(10)
    assert "Compiling" not in caplog.text
    expected = scipy.linalg.block_diag(*blocks)
    blocks[0][:] = 0  # The operator has its own copy.
    assert_allclose(op, expected)


@pytest.mark.parametrize("call", [lambda f: f, jax.jit])
def test_a_shuffle_is_a_transposition_only_while_it_is_one(call, rng):
    a, x = (rng.normal(size=shape).astype("f") for shape in [(72, 72), (72, 2)])
    order, toeplitz = np.arange(72).reshape(8, 9).T.ravel(), so.Toeplitz(a[0], a[1])
    op, matrix = toeplitz[order][:, order], np.asarray(toeplitz)
    other = rng.integers(72, size=72)
    changed = jax.tree.map(lambda a: jnp.asarray(other, a.dtype) if a.dtype == "i" else a, op)
    use = call(lambda op: (op @ x, x.T @ op))
    for each, index in ((op, order), (changed, other)):
        dense, (right, left) = matrix[index][:, index], use(each)
        assert_allclose(right, dense @ x, atol=1e-4)
        assert_allclose(left, x.T @ dense, atol=1e-4)
    assert "scatter" not in str(jax.make_jaxpr(lambda: x.T @ so.Identity(72)[order])())
    assert len(jax.vmap(lambda op: op.shape[0])(so.stack([op, toeplitz[other][:, other]]))) == 2
