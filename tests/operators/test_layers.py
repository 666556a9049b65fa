"""An operator's leaves are the user's arrays, and what it claims holds however they are trained."""

import gc
import io
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import structops as so

pytestmark = pytest.mark.usefixtures("quick_compile")
slower = pytest.mark.full(optimized=False)
EYE, blocks = np.eye(3), scipy.linalg.block_diag


def floats(tree):
    return [a for a in jax.tree.leaves(tree) if a.size and jnp.issubdtype(a.dtype, jnp.floating)]


def on_host(fn, tree):
    """`tree`, with `fn` of each float array."""
    return jax.tree.map(lambda a: jnp.asarray(fn(np.asarray(a))) if floats(a) else a, tree)


def draw(rng, *shape):
    return jnp.asarray(rng.normal(size=shape).astype(np.float32))


# From a dense `a` and a Toeplitz `b`: the operator, its matrix, and how many leaves it has.
FORMULAS = {
    "difference": (lambda a, b: a - b, None, 2),
    "negation": (lambda a, b: -a, None, 1),
    "numbers": (lambda a, b: (2 * a - b / 0.5) / np.float32(3) - a.T / 4, None, 3),
    "residual": (lambda a, b: so.Identity(3) - a + so.Identity(3), lambda a, b: 2 * EYE - a, 1),
    "typed": (lambda a, b: so.Identity(3, jnp.float32) @ -so.Identity(3), lambda a, b: -EYE, 0),
    "blocks": (
        lambda a, b: so.Identity(6) - so.block_diag(a, b),
        lambda a, b: np.eye(6) - blocks(a, b),
        2,
    ),
    "kron": (
        lambda a, b: so.kron(a, -b) + so.kron(so.Identity(3), 2 * so.Identity(3)),
        lambda a, b: np.kron(a, -b) + 2 * np.eye(9),
        2,
    ),
    "slice": (lambda a, b: (-a * (2 * b))[1:].T, None, 1),
    "batch": (lambda a, b: -so.stack([a, a.T]) / 2, lambda a, b: -np.stack([a, a.T]) / 2, 1),
    "repeats": (
        lambda a, b: so.repeat(a, 3).sum(0) + so.stack([so.Identity(3)] * 2).sum(0),
        lambda a, b: 3 * a + 2 * EYE,
        1,
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_weight_decay_moves_no_constant(name, rng):
    (build, dense, count), a, column = FORMULAS[name], draw(rng, 3, 3), draw(rng, 3)
    op = build(so.Dense(a), so.Toeplitz(column))
    a, b = np.asarray(a), scipy.linalg.toeplitz(np.asarray(column))
    assert len(floats(op)) == count
    share = 0.5**0.5 if name == "slice" else 0.5  # That one's leaf is the product of both.
    expected = (dense or build)(share * a, share * b)
    assert_allclose(on_host(lambda a: a / 2, op).to_dense(), expected, atol=1e-5)


def test_a_float_scale_and_an_added_diagonal_are_trained():
    a = so.Dense(jnp.eye(2))
    assert len(floats((2.0 * a).add_diagonal(0.1))) == 3


def test_members_hold_a_leaf_only_for_a_constant_that_differs(rng):
    a, b = so.Dense(draw(rng, 3, 3)), so.Toeplitz(draw(rng, 3))
    batch = so.stack([2 * a - b, 3 * a - b])
    assert [leaf.shape for leaf in floats(batch)] == [(2, 3, 3), (2,), (2, 3)]
    expected = [c * np.trace(a.a) - 3 * b.column[0] for c in (2, 3)]
    assert_allclose(jax.vmap(lambda op: op.trace())(batch), expected, rtol=1e-5)


def test_another_constant_compiles_nothing(rng):
    calls = []

    class Counted(so.Operator):
        matrix_shape, dtype = (2, 2), np.dtype("float32")

        def _matmul(self, x):
            calls.append(1)
            return x

    y = draw(rng, 2)
    use = lambda op: [op @ y, so.solve(op, y), op.max()]
    use(2 * Counted())
    calls.clear()
    product, solved, largest = use(-4 * Counted())
    assert_allclose([*product, *solved, largest], [*(-4 * y), *(y / -4), 0], rtol=1e-6)
    assert not calls


def test_kron_of_any_number_of_factors(rng):
    a, b, c = (np.asarray(draw(rng, *shape)) for shape in [(2, 3), (2, 2, 2), (3, 1)])
    expected = np.stack([np.kron(np.kron(a, one), c) for one in b])
    assert_allclose(so.kron(a, b, c).to_dense(), expected, atol=1e-6)
    assert_allclose(so.kron(a).a, a)
    with pytest.raises(ValueError, match=r"others\[0\] must have at least 2 axes"):
        so.kron(a, a, a[0])


def function(a):
    return so.Function(lambda v: a @ v, a.shape)


KINDS = {
    "dense": lambda a: so.Dense(a[:, :3]),
    "batch": lambda a: so.Dense(a.reshape(2, 4, 2)),
    "triangle": so.Triangular,
    "toeplitz": lambda a: so.Toeplitz(a[0]),
    "low rank": lambda a: so.LowRank(a[:, :2], a[:3, 2:]),
    "sparse": lambda a: so.Sparse(a[0], [0, 1, 3, 3], [1, 0, 2, 1], (4, 3)),
    "band": lambda a: so.Banded([a[0], a[1, :3]], [0, 1]),
    "function": function,
    "kernel": lambda a: so.Kernel(so.kernels.RBF(), a[0], a[1, :3]),
    "kron": lambda a: so.kron(a[:2, :2], a[2:, 1:]),
    "blocks": lambda a: so.block_diag(a[:2, :3], a[2:, :1]),
    "product": lambda a: so.Diagonal(a[0]) @ so.Dense(a),
    "difference": lambda a: so.Dense(a) - so.Toeplitz(a[0]),
}


@pytest.mark.parametrize(
    "name", [n if n in ("dense", "blocks") else pytest.param(n, marks=slower) for n in KINDS]
)
def test_a_gram_matrix_holds_one_copy_and_stays_psd(name, rng):
    a, w = KINDS[name](draw(rng, 4, 4)), so.Kernel(so.kernels.RBF(), draw(rng, 4))
    matrix, ops = np.asarray(a), [so.gram(a), a @ a.T, a.T @ a]
    expected = [matrix @ matrix.mT, matrix @ matrix.mT, matrix.mT @ matrix]
    assert all(len(floats(op)) == len(floats(a)) for op in ops)
    if name not in ("low rank", "batch"):  # Those are multiplied out or copied, half by half.
        ops += [a.T @ w @ a, a.T @ (w @ a)]
        expected += [matrix.T @ np.asarray(w) @ matrix] * 2
    for op, wanted in zip(ops, expected, strict=True):
        assert op.is_psd and op[..., 1:, 1:].is_psd
        assert_allclose(op.to_dense(), wanted, atol=1e-5)
        moved = np.asarray(on_host(lambda x: x * rng.uniform(0.5, 2, x.shape).astype("f"), op))
        assert_allclose(moved, moved.mT, atol=1e-4)
        assert np.linalg.eigvalsh(moved).min() > -1e-4
    assert_allclose(ops[2][..., 1:, :2].to_dense(), expected[2][..., 1:, :2], atol=1e-5)


def test_only_a_true_transpose_makes_a_gram_matrix(rng):
    a, w = so.Dense(draw(rng, 3, 3)), so.Diagonal(draw(rng, 3))
    assert floats(a.T @ a)[0] is a.a
    assert (a.T @ w @ a).is_symmetric and not (a.T @ w @ a).is_psd
    assert (w.T @ w).is_psd and (w.T @ so.psd(a) @ w).is_psd
    edited = eqx.tree_at(lambda op: op.a, a.T, a.a)
    others = [a @ a, a.T @ a.T, edited @ a, a.T @ on_host(np.negative, a), a.T @ a @ a, w @ a @ w]
    assert not any(op.is_symmetric for op in others)
    assert jax.eval_shape(lambda a: a.T @ a, a).is_psd
    assert not jax.eval_shape(lambda b, a: b @ a, a.T, a).is_psd


def test_a_scale_on_the_first_half_is_kept_once(rng):
    a = so.Dense(draw(rng, 4, 3))
    matrix, op = np.asarray(a).T @ np.asarray(a), 2.0 * a.T @ a
    assert op.is_psd and (a.T / 4 @ a).is_psd and len(floats(op)) == 2
    assert len(set(map(id, jax.tree.leaves(op)))) == len(jax.tree.leaves(op))  # For donation.
    assert_allclose(op[1:, 1:] @ np.ones(2, "f"), 2 * matrix[1:, 1:].sum(1), rtol=1e-5)
    assert_allclose(on_host(lambda x: x / 2, op).to_dense(), matrix / 4, rtol=1e-5)


def test_a_product_with_a_transpose_is_not_presumed_psd_against_a_known_sign():
    a, d = so.Dense(jnp.eye(2)), np.array([1, -3], "f")
    ops = [-a.T @ a, -2.0 * (a.T @ a), (a.T @ a).add_diagonal(d), so.Diagonal(d) + a.T @ a]
    ops += [a.T @ a + -3 * so.Identity(2), jax.eval_shape(lambda: (a.T @ a).add_diagonal(-3.0))]
    assert all(op.is_symmetric and not op.is_psd for op in ops)
    assert (a.T @ a + so.Diagonal(abs(d))).is_psd and so.gram(a).add_diagonal(d).is_psd
    assert_allclose(so.solve(ops[2], d), [0.5, 1.5], rtol=1e-6)


def test_a_transpose_keeps_nothing_alive():
    a = so.Dense(jnp.ones((2, 2)))
    kept, alive = a.T, weakref.ref(a.a)
    del a
    gc.collect(1)
    assert alive() is None and kept.shape == (2, 2)


@slower
@pytest.mark.parametrize("shape", [(5, 5), (80, 3), (80,)])
def test_a_gram_matrix_trains_by_its_structure(shape, rng):
    a, y = draw(rng, *shape), draw(rng, shape[0])
    op = so.gram(a if a.ndim == 2 else so.Diagonal(a)) + so.Identity(len(a)) / 2
    assert {(5, 5): "Cholesky", (80, 3): "Woodbury", (80,): "diagonal"}[shape] in so.explain(op)

    def dense(a):
        matrix = (a @ a.T if a.ndim == 2 else jnp.diag(a**2)) + jnp.eye(len(a)) / 2
        return y @ jnp.linalg.solve(matrix, y) + jnp.linalg.slogdet(matrix)[1]

    gradient = jax.jit(jax.grad(lambda op: sum(so.inv_quad_logdet(op, y))))(op)
    assert_allclose(*floats(gradient), jax.jit(jax.grad(dense))(a), atol=2e-3)
    adamw = optax.adamw(0.1, weight_decay=1.0)
    trained = optax.apply_updates(op, adamw.update(gradient, adamw.init(op), op)[0])
    assert_allclose(sum(so.inv_quad_logdet(trained, y)), dense(*floats(trained)), rtol=1e-4)


@pytest.mark.parametrize("abstract", [False, True])
def test_constants_are_saved(abstract, rng):
    build = lambda a, c: so.stack([so.gram(a) / c - so.Dense(a).T @ so.Triangular(a)] * 2)
    a, file = draw(rng, 3, 3), io.BytesIO()
    so.save(file, op := build(a, 4))
    file.seek(0)
    loaded = so.load(file, eqx.filter_eval_shape(build, a, 3) if abstract else build(2 * a, 3))
    assert eqx.tree_equal(loaded, op)
