"""Sparse Cholesky and what leads up to it, against dense matrices and SciPy's sparse LU."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial

import structops as so
from structops.linalg._numerics.sparse.tree import elimination_tree
from structops.linalg._structures.sparse.rule import SPARSE_ROWS
from structops.operators._indexing.known import as_read, with_hints
from structops.operators._recognition.entries import entries_of
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")
small, full = pytest.mark.full(optimized=False), pytest.mark.full
N = SPARSE_ROWS + 1


def mesh(n, rng):
    corners = scipy.spatial.Delaunay(rng.random((n, 2))).simplices
    return corners.ravel(), np.roll(corners, 1, axis=1).ravel()


def cube(n, rng):
    side, i = round(n ** (1 / 3)), np.arange(n)
    return np.tile(i, 3), np.concatenate([np.minimum(i + side**k, n - 1) for k in range(3)])


def islands(n, rng):
    """A mesh, a path, many pairs, and nodes that are alone."""
    third = n // 3
    path, pairs = third + np.arange(third - 1), np.arange(2 * third, n - 9, 2)
    return tuple(
        np.concatenate([end, path + k, pairs + k]) for k, end in enumerate(mesh(third, rng))
    )


def hubs(n, rng):
    i, j = mesh(n, rng)
    return np.append(i, np.repeat([0, 5, n - 1], n)), np.append(j, np.tile(np.arange(n), 3))


def scattered(n, rng):
    return rng.integers(n, size=(2, 3 * n // 2))


GRAPHS = [mesh, cube, islands, hubs, scattered]


def laplacian(graph, n, rng):
    i, j = graph(n, rng)
    w = scipy.sparse.coo_array((rng.uniform(0.5, 2, len(i)) * (i != j), (i, j)), (n, n))
    return (scipy.sparse.diags_array((w + w.T).sum(1)) - w - w.T).tocsr()


def precision(n, rng):
    return so.psd(so.interop.from_scipy(laplacian(mesh, n, rng)))


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("n", [30, 200])
def test_the_tree_and_the_counts_are_those_of_elimination(graph, n, rng):
    edges = scipy.sparse.tril(laplacian(graph, n, rng) != 0, -1).tocoo()
    rank, parent, below = elimination_tree(edges.row.astype(int), edges.col.astype(int), n)
    filled = np.zeros((n, n), bool)
    filled[rank[edges.row], rank[edges.col]] = filled[rank[edges.col], rank[edges.row]] = True
    assert sorted(rank) == list(range(n))
    for j in range(n):
        rows = j + 1 + np.flatnonzero(filled[j + 1 :, j])
        filled[np.ix_(rows, rows)] = True
        assert (below[j], parent[j]) == (len(rows), min(rows, default=n))


def test_the_order_without_pymetis_has_as_little_fill(rng, monkeypatch):
    edges = scipy.sparse.tril(laplacian(mesh, 3000, rng) != 0, -1).tocoo()
    fill = lambda: elimination_tree(edges.row.astype(int), edges.col.astype(int), 3000).below.sum()
    usual = fill()
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert fill() < 1.3 * usual < 3000 * 30


def test_every_form_is_listed(rng, x64):
    some = lambda m, n: so.Sparse(
        rng.normal(size=99), *rng.integers([[m], [n]], size=(2, 99)), (m, n)
    )
    a, b, c, rows = some(70, 80), some(70, 80), some(80, 70), rng.integers(70, size=90)
    band = so.Banded([rng.normal(size=70), 2.0, 3.0], [0, 5, -1])
    forms = [
        (2 * a.T @ so.Diagonal(rng.normal(size=70)) @ band @ b + c @ a).add_diagonal(1.0),
        so.kron(rng.normal(size=(2, 3)), a),
        so.block([[a, so.Zero(70, 2)], [b, rng.normal(size=(70, 2))]]),
        so.block_diag(a, band, b, a),
        (so.Identity(70)[rows] @ a)[3:, ::-2],
    ]
    forms = [with_hints(op, as_read) for op in forms]
    listed = list(map(entries_of, forms))
    both = lambda ops: [
        (x.values(op, op.dtype), op.to_dense()) for x, op in zip(listed, ops, strict=True)
    ]
    for found, (values, dense) in zip(listed, jax.jit(both)(forms), strict=True):
        assert_close(
            scipy.sparse.coo_array((values, found[:2]), dense.shape).toarray(), dense, 1e-13
        )


LARGE = [pytest.param(g, 3000 if g is scattered else 8000, marks=full) for g in GRAPHS]


@pytest.mark.parametrize(("graph", "n"), [(mesh, N), *LARGE])
def test_values_and_the_gradient_in_each_entry(graph, n, rng, x64):
    q, y = (laplacian(graph, n, rng) + 0.1 * scipy.sparse.eye_array(n)).tocoo(), rng.normal(size=n)
    build = lambda values: so.psd(so.Sparse(values, q.row, q.col, q.shape))
    loss = jax.value_and_grad(lambda values: sum(so.inv_quad_logdet(build(values), y)))
    value, gradient = jax.jit(loss)(q.data)
    assert "logdet:\nsparse Cholesky" in so.explain(build(q.data))

    lu = scipy.sparse.linalg.splu(q.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    x, some = lu.solve(y), rng.integers(q.nnz, size=200)
    i, j = q.row[some], q.col[some]
    inverse = lu.solve(1.0 * (np.arange(n)[:, None] == j))[i, np.arange(len(j))]
    assert_close(value, y @ x + np.log(lu.U.diagonal()).sum(), 1e-12)
    assert_close(gradient[some], inverse - x[i] * x[j], 1e-11)


@pytest.fixture
def model(rng, x64):
    """The precision of a field that is seen at a few points, its dense form, and the design."""
    q, w = precision(N, rng), rng.random(100)
    a = so.Sparse(rng.normal(size=300), np.arange(300) // 3, mesh(N, rng)[0][:300], (100, N))
    build = lambda t: so.psd(t[0] * q + a.T @ so.Diagonal(t[1] * w) @ a).add_diagonal(t[2])
    terms = np.stack([np.asarray(q), (np.asarray(a).T * w) @ np.asarray(a), np.eye(N)])
    return build, terms, a


T = np.array([0.7, 0.4, 0.3])


@small
def test_second_derivatives_are_right_and_third_are_refused(model):
    build, terms, _ = model
    logdet, solved = (
        lambda t: so.logdet(build(t)),
        np.linalg.solve(np.tensordot(T, terms, 1), terms),
    )
    both = lambda t: (jax.hessian(logdet)(t), jax.jacrev(jax.grad(logdet))(t))
    for found in jax.jit(both)(T):
        assert_close(found, -np.einsum("aij,bji->ab", solved, solved), 1e-11)
    with pytest.raises(NotImplementedError, match="two derivatives"):
        jax.eval_shape(jax.jacfwd(jax.hessian(logdet)), T)


@small
def test_variances_and_their_gradients(model):
    build, terms, a = model
    sums = lambda t: jnp.stack(
        [so.inv(build(t)).diagonal()[7], so.factorize(build(t)).inv_quad(a.T)[7]]
    )
    (values, slopes) = jax.jit(lambda t: (sums(t), jax.jacrev(sums)(t)))(T)
    b = np.stack([np.eye(N)[7], np.asarray(a)[7]])
    x = np.linalg.solve(np.tensordot(T, terms, 1), b.T).T
    assert_close(values, np.sum(b * x, axis=1), 1e-12)
    assert_close(slopes, -np.einsum("ki,aij,kj->ka", x, terms, x), 1e-11)


@small
def test_each_member_of_a_batch_fails_alone(rng, x64):
    q = precision(N, rng)
    shifts = np.array([1.0, 0.0, -0.5, np.nan, 1e-3])

    def logdet(shifts):
        op = q.add_diagonal(shifts[:, None])
        assert "5 × sparse Cholesky" in so.explain(op)
        return so.logdet(op, throw=False)

    values, (slopes,) = jax.jit(lambda s: (logdet(s), jax.vjp(logdet, s)[1](np.ones(5))))(shifts)
    spectra = np.linalg.eigvalsh(np.asarray(q)) + shifts[[0, 4], None]
    assert_close(values[::4], np.log(spectra).sum(1), 1e-12)
    assert_close(slopes[::4], (1 / spectra).sum(1), 1e-10)
    assert np.isnan(values[1:4]).all() and np.isnan(slopes[1:4]).all()


def test_positions_that_are_arguments(rng, x64):
    q = so.interop.from_scipy(laplacian(mesh, 40, rng))
    solver = so.SparseCholesky(q)
    logdet = jax.jit(lambda q, shift, solver: so.logdet((2 * q).add_diagonal(shift), solver=solver))
    assert_close(
        logdet(q, 1.0, solver), np.linalg.slogdet(2 * np.asarray(q) + np.eye(40))[1], 1e-12
    )
    lopsided = eqx.tree_at(lambda q: q.values, q, q.values.at[1].set(0))
    moved = eqx.tree_at(lambda q: q.rows, q, q.rows[::-1])
    for op, shift, cause in [
        (q, -1.0, "not positive"),
        (lopsided, 1.0, "not symmetric"),
        (moved, 1.0, "positions"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            logdet(op, shift, solver).block_until_ready()
    with pytest.raises(ValueError, match="other sparse matrices"):
        logdet(precision(41, rng), 1.0, solver)
    with pytest.raises(TypeError, match="concrete positions"):
        jax.jit(so.SparseCholesky)(q)


def test_too_much_fill_is_known_in_advance(rng):
    q = so.psd(
        so.interop.from_scipy(laplacian(lambda n, _: rng.integers(n, size=(2, 6 * n)), 4000, rng))
    )
    assert so.explain(q.add_diagonal(1.0)).startswith("solve:\nCG")
    with pytest.raises(ValueError, match=r"has [\d,]+ entries.*above the limit of 977 KiB"):
        so.logdet(q, solver=so.SparseCholesky(q, max_bytes=1e6))


@pytest.mark.full(optimized=False)
def test_the_routes(rng):
    q, line = precision(N, rng), so.Banded([np.full(40, 2.0), -1.0, -1.0], [0, 1, -1])
    wide = lambda k: so.psd(so.Banded([np.full(2000, 5.0), -1.0, -1.0], [0, k, -k]))
    picked = so.Identity(N)[rng.integers(N, size=50)]
    sparse = [
        so.psd(2 * so.interop.from_scipy(laplacian(mesh, N, rng))),
        wide(50),
        so.psd(so.kron(line, line) + so.Diagonal(rng.random(1600))),
        so.psd(q + picked.T @ picked),
        so.kron(q, so.psd(line)),
        q + so.LowRank(np.ones((N, 1))),
    ]
    assert ["sparse Cholesky" in so.explain(op) for op in sparse] == [True] * len(sparse)
    for op in (wide(3), precision(N - 1, rng), so.interop.from_scipy(laplacian(mesh, N, rng))):
        assert "sparse Cholesky" not in so.explain(op)


def test_one_grouping_is_diagonal(rng, x64):
    levels, (x, w), y = rng.integers(30, size=300), rng.random((2, 300)), rng.normal(size=30)
    z = so.Sparse(x, np.arange(300), levels, (300, 30))
    op, d = z.T @ so.Diagonal(w) @ z + so.Identity(30), 1 + np.bincount(levels, w * x**2)
    assert "all lie on the diagonal" in so.explain(op)
    assert_close(so.inv_quad_logdet(op, y), (y @ (y / d), np.log(d).sum()), 1e-13)


@small
def test_a_factorisation_is_saved_and_checked(rng, x64, tmp_path):
    q, y = precision(N, rng).add_diagonal(1.0), rng.normal(size=N)
    kept = so.factorize(q)
    so.save(tmp_path / "f.npz", kept)
    for like in (kept, jax.eval_shape(so.factorize, q)):
        assert_close(so.load(tmp_path / "f.npz", like).solve(y), np.linalg.solve(q, y), 1e-12)
    with pytest.raises(RuntimeError, match="have changed since"):
        jax.tree.map(lambda x: 2 * x if eqx.is_inexact_array(x) else x, kept).solve(y)


@small
def test_a_singular_part_of_a_definite_sum(rng, x64):
    op, y = precision(N, rng) + so.LowRank(np.ones((N, 1))), rng.normal(size=N)
    assert_close(so.solve(op, y), np.linalg.solve(op, y), 1e-10)


@small
def test_a_symmetric_matrix_is_tried_and_may_be_indefinite(rng, x64):
    n = 2100
    q, y = precision(n, rng).add_diagonal(0.1), rng.normal(size=n)
    a = so.Sparse(np.ones(100), np.arange(100) // 2, rng.integers(n, size=100), (50, n))
    build = lambda w: q + a.T @ so.Diagonal(jnp.full(50, w)) @ a
    assert "solve and logdet:\nsparse Cholesky" in so.explain(build(1.0))

    def loss(w):
        parts, info = so.inv_quad_logdet(build(w), y, return_info=True)
        return sum(parts), info.fallback

    step, design = jax.jit(jax.value_and_grad(loss, has_aux=True)), np.asarray(a)
    for w in (1.0, -20.0):
        (value, fell_back), slope = step(w)
        dense = np.asarray(q) + w * design.T @ design
        x = np.linalg.solve(dense, np.column_stack([y, design.T]))
        assert fell_back == (w < 0)
        assert_close(value, y @ x[:, 0] + np.linalg.slogdet(dense)[1], 1e-10)
        assert_close(slope, np.trace(design @ x[:, 1:]) - np.sum((design @ x[:, 0]) ** 2), 1e-10)
