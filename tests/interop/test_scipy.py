import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import scipy.sparse.linalg as spla

import structops as so
from tests.operators.zoo import Zoo, assert_close, dense


def test_cg_and_eigsh(rng, dtype):
    build, matrix = Zoo(rng, dtype).kernel(60)
    a, b = so.interop.to_scipy(build()), rng.normal(size=60).astype(dtype)
    rtol = 1e-4 if dtype == np.float32 else 1e-9
    assert a.dtype == dtype and a.T is a and a.H is a
    x, status = spla.cg(a, b, rtol=rtol / 100)
    assert status == 0
    assert_close(x, np.linalg.solve(matrix, b), rtol)
    assert_close(spla.eigsh(a, 3, v0=b)[0], np.linalg.eigvalsh(matrix)[-3:], rtol)


def test_products_of_every_kind(rng):
    build, matrix = Zoo(rng, np.float32).toeplitz(5, 3)
    a, x, y = so.interop.to_scipy(build()), rng.normal(size=(3, 2)), rng.normal(size=(5, 2))
    for v in (x, x[:, 0], x[:, :1], np.arange(3), x[:, 0] + 1j * x[:, 1]):
        assert_close(a @ v, matrix @ v, 1e-5)
    assert_close(a.T @ y, matrix.T @ y, 1e-5)
    assert_close(a.rmatvec(y[:, 0]), matrix.T @ y[:, 0], 1e-5)
    assert_close(spla.lsqr(a, y[:, 0])[0], np.linalg.lstsq(matrix, y[:, 0])[0], 1e-3)
    assert (a @ x).flags.writeable


def test_round_trip_keeps_the_operator():
    op = so.LowRank(jnp.ones((3, 1)))
    assert so.interop.from_scipy(so.interop.to_scipy(op)) is op


def on_host(a):
    return spla.LinearOperator(a.shape, lambda v: a @ v, lambda v: a.T @ v, dtype=a.dtype)


@pytest.mark.parametrize("kind", [scipy.sparse.csc_matrix, on_host])
def test_from_scipy_behaves_like_its_matrix(kind, rng, x64):
    matrix = Zoo(rng).dense(3, 5)[1]
    matrix[np.abs(matrix) < 0.2] = 0
    op = so.interop.from_scipy(kind(matrix))
    assert op.dtype == np.float64 and not op.is_symmetric
    results = lambda a: (dense(a), a @ matrix.T, matrix.T @ a, a.diagonal(), a[1:, 2])
    for found, expected in zip(jax.jit(results)(op), results(matrix), strict=True):
        assert_close(found, expected, 1e-12)


@pytest.mark.parametrize("kind", [scipy.sparse.coo_array, on_host])
def test_transforms_in_the_right_hand_side(kind, rng):
    matrix, b = Zoo(rng).dense(6, 6)[1], rng.normal(size=(4, 6))
    op, inverse = so.interop.from_scipy(kind(matrix)), np.linalg.inv(matrix)
    for fn, m in [(op.matvec, matrix), (lambda v: so.solve(op.T, v, solver=so.GMRES()), inverse.T)]:
        gradient = jax.vmap(jax.grad(lambda v, fn=fn: jnp.sum(fn(v) ** 2) / 2))
        assert_close(jax.jit(gradient)(b), b @ m.T @ m, 1e-4)


def test_only_a_transpose_needs_rmatvec(rng):
    matrix, b = Zoo(rng).psd(6)[1], rng.normal(size=6)
    op = so.interop.from_scipy(spla.LinearOperator((6, 6), lambda v: matrix @ v))
    assert_close(so.solve(op, b), np.linalg.solve(matrix, b), 1e-5)
    with pytest.raises(NotImplementedError, match="needs its rmatvec"):
        b @ op
    gradient = jax.grad(lambda v: b @ so.solve(so.psd(op), v, solver=so.CG()))(b)
    assert_close(gradient, np.linalg.solve(matrix, b), 1e-4)


def doubles_small_vectors(v):
    if v.max() > 5:
        raise KeyError(f"no entry for {v.max()}")
    return 2 * v


def test_an_error_in_a_compiled_product_keeps_its_text(caplog):
    op = so.interop.from_scipy(spla.LinearOperator((2, 2), doubles_small_vectors, dtype=float))
    product, unchecked = (jax.jit(jax.vmap(f)) for f in (op.matvec, so.unchecked(op.matvec)))
    for bad in (7.0, 8.0):
        assert_close(product(np.eye(2)), 2 * np.eye(2), 0)
        with pytest.raises(RuntimeError, match=f"KeyError: 'no entry for {bad}'"):
            product(np.diag([1, bad])).block_until_ready()
    assert np.isnan(unchecked(np.diag([1, 7.0]))[1]).all()
    assert not caplog.records  # JAX logs an exception that leaves a pure callback.


def test_an_error_in_a_solve_or_a_backward_pass_names_its_cause():
    op = so.interop.from_scipy(spla.LinearOperator((2, 2), doubles_small_vectors, dtype=float))
    with pytest.raises(RuntimeError, match="needs its rmatvec"):
        jax.jit(jax.grad(lambda v: jnp.sum(op @ v)))(jnp.ones(2)).block_until_ready()
    op = so.interop.from_scipy(spla.LinearOperator((2, 2), lambda v: 1 // 0, dtype=float))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        so.solve(so.psd(op), jnp.ones(2), solver=so.CG(rank=0)).block_until_ready()


def test_a_product_of_the_wrong_shape_is_refused():
    a = spla.LinearOperator((2, 2), lambda v: v, matmat=lambda x: x[:1], dtype=float)
    product = lambda x: so.interop.from_scipy(a) @ x
    for fn, error in [(product, ValueError), (jax.jit(product), RuntimeError)]:
        with pytest.raises(error, match=r"must return shape \(2, 3\) .* returned \(1, 3\)"):
            fn(jnp.ones((2, 3))).block_until_ready()


def test_a_large_sparse_matrix_stays_sparse():
    n = 200_000
    a = scipy.sparse.diags_array([-1, 4, -1], offsets=[-1, 0, 1], shape=(n, n), dtype=int)
    op, b = so.interop.from_scipy(a), np.sin(np.arange(n))
    assert op.is_symmetric and not op.is_psd
    assert np.linalg.norm(a @ np.asarray(so.solve(so.psd(op), b)) - b) < 1e-5 * np.linalg.norm(b)
    assert_close(op.diagonal(), a.diagonal(), 0)


def test_repeated_entries_add_and_leaves_keep_their_order():
    a = scipy.sparse.coo_array(([1.0, 2.0, 5.0], ([0, 0, 1], [2, 2, 0])), shape=(2, 3))
    leaves = jax.tree.leaves(so.interop.from_scipy(a))
    assert [leaf.tolist() for leaf in leaves] == [[], [3, 5], [0, 1], [2, 0]]
    assert a.nnz == 3
    assert_close(so.interop.from_scipy(scipy.sparse.csr_array((2, 3))) @ np.ones(3), [0, 0], 0)


def test_bad_input():
    with pytest.raises(ValueError, match=r"one matrix .* \(4, 2, 2\)"):
        so.interop.to_scipy(so.repeat(so.Identity(2), 4))
    with pytest.raises(TypeError, match="must be real"):
        so.interop.from_scipy(scipy.sparse.eye_array(2, dtype=complex))
    with pytest.raises(TypeError, match="but got str"):
        so.interop.from_scipy("a")
    with pytest.raises(ValueError, match="two axes"):
        so.interop.from_scipy(scipy.sparse.coo_array(np.ones(3)))


def test_a_matvec_that_is_written_for_vectors(rng):
    dct, idct = (functools.partial(f, norm="ortho") for f in (scipy.fft.dct, scipy.fft.idct))
    a = scipy.sparse.linalg.LinearOperator((4, 4), dct, idct, dtype=float)
    matrix, x = dct(np.eye(4), axis=0), rng.normal(size=(4, 2))
    for given, expected in [(a, matrix), (2 * a.T + a, 2 * matrix.T + matrix)]:
        op = so.interop.from_scipy(given)
        np.testing.assert_allclose(op @ x, expected @ x, atol=1e-5)
        np.testing.assert_allclose(x[:, 0] @ op, x[:, 0] @ expected, atol=1e-5)
