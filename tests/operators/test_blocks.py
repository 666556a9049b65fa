import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import structops as so
from tests.operators.zoo import Zoo, assert_close, lift

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")
blocks = scipy.linalg.block_diag


@pytest.mark.parametrize("key", [np.s_[4:, :4], np.s_[:4, :4], np.s_[2:6, 2:6], np.s_[:2, :6]])
def test_block_diagonal_slices(key, rng):
    a = rng.normal(size=(2, 4, 4))
    for op in (so.block_diag(*a), so.block_diag(list(a)), so.block_diag(so.Dense(a))):
        assert_close(op[key], blocks(*a)[key], 0)


def test_every_span_of_unequal_blocks(rng):
    zoo = Zoo(rng)
    pairs = [zoo.dense(2, 1), zoo.diagonal(2), zoo.dense(2, 1), zoo.dense(0, 1), zoo.dense(1, 2)]
    build, matrix = lift(so.block_diag, blocks, *pairs)
    spans = [slice(*rng.integers(0, 8, 2).tolist()) for _ in range(12)] + [slice(None), slice(1, 7)]
    keys = [(i, j) for i in spans for j in spans if 0 not in matrix[i, j].shape][::3]
    found = jax.jit(lambda op: [op[key].to_dense() for key in keys])(build())
    for key, part in zip(keys, found, strict=True):
        assert_close(part, matrix[key], 0)


def test_an_aligned_slice_is_the_block(rng):
    kernel = so.Kernel(so.kernels.RBF(), rng.normal(size=(3, 2)))
    op = so.block_diag(so.Diagonal([1.0, 2.0]), kernel, so.Identity(4))
    assert type(op[2:5, 2:5]) is so.Kernel
    assert op[2:5, 2:5].is_psd
    assert type(op[:2, :2]) is so.Diagonal
    assert type(op[:2, 2:]) is so.Zero


def test_columns_side_by_side(rng):
    a, b = rng.normal(size=(4, 3)), rng.normal(size=(4, 5))
    op, matrix = so.concatenate([a, so.Dense(b)], axis=1), np.hstack([a, b])
    for columns in (slice(1, -2), -1, rng.random(8) < 0.5):
        assert_close(op[:, columns], matrix[:, columns], 0)


def test_rows_one_above_another(rng):
    a, b = rng.normal(size=(4, 3)), rng.normal(size=(2, 3))
    for row in (1, 4, -1):
        assert_close(so.concatenate([a, b], axis=-2)[row], np.vstack([a, b])[row], 0)


def test_a_grid_of_blocks(rng):
    zoo = Zoo(rng)
    grid = [[zoo.diagonal(2), zoo.low_rank(2, 3)], [zoo.zero(3, 1), zoo.toeplitz(3, 4)]]
    op = so.block([[build() for build, _ in row] for row in grid])
    assert_close(op, np.block([[matrix for _, matrix in row] for row in grid]), 1e-14)


def test_batched_blocks_broadcast(rng):
    a, d = rng.normal(size=(3, 4, 3)), rng.normal(size=(2, 1, 2))
    expected = [[blocks(one, np.diag(row[0])) for one in a] for row in d]
    assert_close(so.block_diag(a, so.Diagonal(d)), expected, 0)
    assert_close(so.block_diag(so.Diagonal(d)), [np.diag(row[0]) for row in d], 0)


def test_program_size_follows_the_kinds_of_block():
    def size(count):
        kinds = [so.Diagonal(jnp.ones(2)), so.psd(jnp.eye(3))]
        op = so.block_diag([kinds[i % 2] for i in range(count)])
        program = jax.jit(lambda op, y: so.inv_quad_logdet(op, y)).lower(op, jnp.ones(len(op)))
        return program.as_text().count("\n")

    # A reduction along more than 32 entries takes a few more lines than a short one.
    assert size(400) <= size(100) < 1.1 * size(4)


def test_a_diagonal_goes_into_the_blocks(rng):
    zoo = Zoo(rng)
    build, matrix = lift(so.block_diag, blocks, zoo.gram(3), zoo.diagonal(2), zoo.gram(3))
    d = zoo.positive(8)
    for shifted in (build().add_diagonal(d), so.Diagonal(d) + build()):
        assert type(shifted) is type(build())
        assert_close(shifted, matrix + np.diag(d), 1e-14)


def test_like_structures_combine(rng):
    zoo = Zoo(rng)
    makers = [
        lambda: lift(so.block_diag, blocks, zoo.dense(2, 2), zoo.diagonal(3)),
        lambda: lift(so.kron, np.kron, zoo.dense(2, 2), zoo.diagonal(3)),
        lambda: zoo.toeplitz(4, 4),
    ]
    for make in makers:
        (a, x), (b, y) = make(), make()
        assert type(a() * b()) is type(a())
        assert_close(a() * b(), x * y, 1e-14)
        assert_close(a() @ b(), x @ y, 1e-14)
        assert_close(a() - b(), x - y, 1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: so.concatenate([a, a, b], 1), r"ops\[2\].*\(4, 3\).*\(2, 5\)"),
        (lambda a, b: so.concatenate([a, b], 0), r"ops\[1\].*columns.*\(4, 3\).*\(2, 5\)"),
        (lambda a, b: so.concatenate([a[None], b[None]], 0), r"ops\[1\].*\(1, 4, 3\).*\(1, 2, 5\)"),
        (lambda a, b: so.concatenate([a, a], 2), "axis 2"),
        (lambda a, b: so.stack([a, b]), r"ops\[1\].*\(4, 3\).*\(2, 5\)"),
        (lambda a, b: so.block([[a], [a, b]]), r"blocks\[1\]\[1\].*\(4, 3\).*\(2, 5\)"),
        (lambda a, b: so.block([[a], [b]]), r"blocks\[1\].*\(4, 3\).*\(2, 5\)"),
        (lambda a, b: so.block_diag(a, np.ones(3)), r"blocks\[1\].*2 axes.*\(3,\)"),
        (lambda a, b: so.block_diag(so.repeat(a, 2), so.repeat(b, 3)), r"\(2,\).*\(3,\)"),
        (lambda a, b: so.block_diag([]), "at least one"),
        (lambda a, b: so.repeat(a, -1), "n must be at least 0"),
    ],
)
def test_blocks_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call(so.Zero(4, 3), so.Zero(2, 5))


def test_a_grid_with_zeros_off_its_diagonal_is_block_diagonal():
    eye, zero = so.Identity(30_000), so.Zero(30_000, 30_000)
    op = so.block([[2 * eye, zero], [zero, eye]])
    assert op.is_psd
    assert_close(so.logdet(op), 30_000 * np.log(2), 1e-14)


def test_noise_by_task_is_a_diagonal(rng):
    (build, a), noise = Zoo(rng).psd(3), np.array([1.0, 2.0, 3.0])
    op = so.kron(build(), build()) + 2 * so.kron(so.Diagonal(noise), so.Identity(3))
    assert op.is_psd
    assert_close(op, np.kron(a, a) + np.diag(np.repeat(2 * noise, 3)), 1e-14)
