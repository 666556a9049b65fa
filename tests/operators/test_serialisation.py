"""Leaf order is a stored format: a change to these lists needs a migration."""

import io
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import Zoo, assert_close

full = jnp.full
M, FENCE = (0,), (1, 0)  # Every operator starts with a marker; a stack or repeat adds a fence.
dense, diagonal = lambda: so.Dense(full((2, 2), 1.0)), lambda: so.Diagonal(full(2, 2.0))

# Each leaf is given by its shape if it is empty, else by the one value that fills it.
FORMAT = {
    "dense": (dense, [M, 1]),
    "diagonal": (diagonal, [M, 2]),
    "identity": (lambda: so.Identity(2), [M]),
    "zero": (lambda: so.Zero(2, 3), [M]),
    "psd": (lambda: so.psd(dense()), [M, 1]),
    "low_rank": (lambda: so.LowRank(full((2, 1), 1.0), full((2, 1), 2.0)), [M, 1, 2]),
    "toeplitz": (lambda: so.Toeplitz(full(2, 1.0), full(2, 2.0)), [M, 1, 2]),
    "triangular": (lambda: so.Triangular(full((2, 2), 1.0)), [M, 1]),
    "sparse": (lambda: so.Sparse([1.0], [2], [3], (4, 4)), [M, 1, 2, 3]),
    "banded": (lambda: so.Banded([full(2, 1.0), 2.0], [0, 1]), [M, 1]),
    "function": (lambda: so.Function(full((2, 2), 1.0).__matmul__, (2, 2)), [M, 1]),
    "kernel": (
        lambda: so.Kernel(so.kernels.RBF(1, 2), full(2, 3.0), full(2, 4.0)),
        [M, 1, 2, 3, 4],
    ),
    "scaled": (lambda: 3.0 * dense(), [M, M, 1, 3]),
    "multiple": (lambda: 3 * dense(), [M, M, 1]),
    "gram": (lambda: so.gram(dense()), [M, M, 1]),
    "gram_with_middle": (lambda: (a := dense()).T @ diagonal() @ a, [M, M, 1, M, 2]),
    "gram_with_weight": (lambda: 3.0 * (a := dense()).T @ a, [M, M, 1, M, M, 3]),
    "jacobian": (lambda: so.jacobian(full(2, 1.0).__mul__, full(2, 2.0)), [M, 1, 2]),
    "hessian": (lambda: so.hessian(full(2, 1.0).__matmul__, full(2, 2.0)), [M, 1, 2]),
    "gauss_newton": (
        lambda: so.gauss_newton(full(2, 1.0).__mul__, full(2, 3.0).__matmul__, full(2, 2.0)),
        [M, 1, 2, 3],
    ),
    "sum": (lambda: diagonal() + dense(), [M, M, 1, M, 2]),
    "add_diagonal": (lambda: dense().add_diagonal(3.0), [M, M, 1, M, M, 3]),
    "product": (lambda: diagonal() @ dense(), [M, M, 2, M, 1]),
    "hadamard": (
        lambda: so.Toeplitz(full(2, 1.0)) * so.LowRank(full((2, 1), 2.0)),
        [M, M, 1, M, 2],
    ),
    "indexed": (lambda: diagonal()[[1]], [M, M, 2, 1]),
    "kron": (lambda: so.kron(diagonal(), dense()), [M, M, 2, M, 1]),
    "block_diag": (lambda: so.block_diag(dense(), diagonal(), dense()), [M, (2, 0), 1, (1, 0), 2]),
    "concatenate": (lambda: so.concatenate([dense(), diagonal()], 0), [M, (1, 0), 1, (1, 0), 2]),
    "stack": (lambda: so.stack([dense(), diagonal()]), [M, FENCE, (1, 0), 1, (1, 0), 2]),
    "repeat": (lambda: so.repeat(dense(), 5), [M, FENCE, M, 1]),
    "batch_sum": (
        lambda: so.stack([3.0 * dense()] * 2).sum(0),
        [M, (2, 0), (2, 0), 1, 3],
    ),
}


@pytest.mark.parametrize("name", FORMAT)
def test_leaf_order(name):
    build, expected = FORMAT[name]
    leaves = map(np.asarray, jax.tree.leaves(build()))
    assert [leaf.flat[0] if leaf.size else leaf.shape for leaf in leaves] == expected


@pytest.mark.parametrize("seed", range(4))
def test_round_trip(seed):
    build, matrix = Zoo(np.random.default_rng(seed), np.float32).nested((2,), 4, 4, depth=2)
    op, file = jax.jit(build)(), io.BytesIO()
    eqx.tree_serialise_leaves(file, op)
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, jax.eval_shape(build))
    assert_close(jax.jit(lambda op: op.to_dense())(loaded), matrix, 1e-5)


def test_pickling_keeps_the_matrix_and_nothing_else():
    op = pickle.loads(pickle.dumps(so.psd(dense()).add_diagonal(1.0)))
    assert op.is_psd
    assert_close(op, [[2, 1], [1, 2]], 0)
    alive = weakref.ref(op)
    del op
    assert alive() is None
