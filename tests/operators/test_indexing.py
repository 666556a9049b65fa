import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import Zoo, assert_close, dense, random_key

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")
I = np.array([2, 0, -1])  # noqa: E741
MASK = np.array([[True, False, True], [False, True, True]])

LAZY = [
    np.s_[1],
    np.s_[:, -1],
    np.s_[None],
    np.s_[:, None, ::-2],
    np.s_[MASK],
    np.s_[[1, 0, 1], I],
    np.s_[:, I[:2, None] * [1, 0]],
    np.s_[..., I, :],
    np.s_[..., 1:, I],
    np.s_[0, 1, :, I],
    np.s_[:, :0],
    np.s_[:, []],
]
EAGER = [
    np.s_[..., 0],
    np.s_[..., None],
    np.s_[..., I, I],
    np.s_[..., I[:, None], I],
    np.s_[1, I, :, I],
    np.s_[0, :, I, :],
    np.s_[:, :, 0, ..., I],
    np.s_[..., np.arange(20).reshape(4, 5) % 3 == 0],
    np.s_[1, 2, -1, 4],
]


@pytest.fixture
def batch(rng, x64):
    """A (2, 3, 4, 5) batch with a mapped axis, a repeat and a mixed stack in it."""
    zoo = Zoo(rng)
    (a, x), (b, y), (c, z) = zoo.toeplitz(4, 5), zoo.low_rank(4, 5), zoo.dense(4, 5)
    scales = np.array([1.0, 2.0])
    row = so.concatenate([so.repeat(a(), 2), b()[None]])
    op = jax.vmap(lambda s: s * row + c())(scales)
    return op, np.multiply.outer(scales, np.stack([x, x, y])) + z


def check(op, matrix, keys):
    found = jax.jit(lambda op: [dense(op[key]) for key in keys])(op)
    for key, part in zip(keys, found, strict=True):
        assert part.shape == matrix[key].shape, key
        np.testing.assert_allclose(part, matrix[key], atol=1e-12, err_msg=str(key))


@pytest.mark.full(optimized=False)
def test_listed_keys(batch):
    check(*batch, LAZY + EAGER)
    kinds = jax.eval_shape(lambda op: [op[key] for key in LAZY + EAGER], batch[0])
    assert [isinstance(k, so.Operator) for k in kinds] == [True] * len(LAZY) + [False] * len(EAGER)


@pytest.mark.full(optimized=False)
def test_random_keys(rng):
    matrix = rng.normal(size=(3, 4, 4, 5))
    check(so.Dense(matrix), matrix, [random_key(rng, matrix.shape) for _ in range(60)])


def test_traced_indices(rng):
    build, matrix = Zoo(rng).nested((), 6, 6, depth=1)
    keys = lambda i: [i, (slice(None), i), (i, i[::-1]), i[0], (i[0], i[2])]
    found = jax.jit(lambda op, i: [dense(op[key]) for key in keys(i)])(build(), I)
    for key, part in zip(keys(I), found, strict=True):
        assert_close(part, matrix[key], 1e-12)


def test_indexing_is_lazy():
    x = jnp.linspace(0, 1, 1_000_000)
    op = so.Kernel(so.kernels.RBF(0.1, 3.0), x)
    for part in (op[10:, ::2], op.T, op[I], op[5:-5, 5:-5]):
        assert type(part) is so.Kernel
        assert (part.k.lengthscale, part.k.variance) == (0.1, 3.0)
    assert op[5:-5, 5:-5].is_psd
    assert not op[5:, :-5].is_psd
    assert_close(op.diagonal(), np.full(len(x), 3.0), 1e-14)
    shifted = op.add_diagonal(2.0)
    assert_close(shifted[[0, -1], [0, 0]], [5, 3 * np.exp(-50)], 1e-14)
    assert_close(shifted[:1, :2], [[5, 3]], 1e-9)


def test_iteration_ends():
    assert_close(np.stack(list(so.Diagonal([1.0, 2.0]))), np.diag([1.0, 2.0]), 0)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "Index 3 is out of range for axis 0 of size 3"),
        (np.s_[:, -5], "Index -5 is out of range for axis 1 of size 4"),
        (np.s_[jnp.array([0, 3])], "out of range"),
        (np.s_[0, 0, 0], "takes 2 indices, but got 3"),
        (np.s_[..., ...], "one ellipsis"),
        (np.array([True, False]), r"shape \(3,\), but got \(2,\)"),
        (np.s_[[0, 1], [0, 1, 2]], "broadcast"),
        (1.0, "must be an integer"),
    ],
)
def test_bad_indices(key, message):
    with pytest.raises(IndexError, match=message):
        so.Zero(3, 4)[key]


def test_bad_traced_indices():
    op = so.Dense(jnp.ones((3, 4)))
    with pytest.raises(TypeError, match="mask must be concrete"):
        jax.jit(lambda mask: op[mask])(jnp.ones(3, bool))
    with pytest.raises(TypeError, match="concrete bounds"):
        jax.jit(lambda i: op[i:])(1)
    with pytest.raises(RuntimeError, match="out of range for axis 0 of size 3"):
        jax.jit(lambda op, i: op[i])(op, 3).block_until_ready()


def test_positions_beyond_32_bits():
    def corner():
        d = so.Diagonal(jnp.arange(1.0, 100_001.0))
        return so.kron(d, d)[-1, -1]

    assert corner() == 1e10
    with jax.enable_x64(False), pytest.raises(ValueError, match="64-bit"):
        corner()


def test_a_weakly_typed_part_keeps_the_type_of_the_whole():
    a, eye = np.ones((2, 2), "f"), so.Identity(2)
    parts = [so.block_diag(a, 2 * eye)[2:, 2:], so.stack([a, eye])[1]]
    assert [part.dtype for part in parts] == [np.float32] * 2
    assert type(parts[1]) is so.Identity
