import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import structops as so
from tests.operators.zoo import Cumulative, Zoo, assert_close, rbf


@pytest.mark.full(optimized=False)
def test_arrays_on_either_side(rng, x64):
    build, a = Zoo(rng).toeplitz(3, 4)
    op, b = build(), rng.normal(size=(3, 4))
    for xp in (np, jnp):
        left, other = xp.asarray(b.T), xp.asarray(b)
        assert_close(left @ op, b.T @ a, 1e-14)
        assert_close(other - op, b - a, 1e-14)
        assert_close(other * op + other, b * a + b, 1e-14)
        assert_close(xp.float64(2) * op / 4, a / 2, 1e-14)
    assert_close(op * b[0] * b[:, :1], a * b[0] * b[:, :1], 1e-14)
    assert_close(op @ [1, 2, 3, 4], a @ [1, 2, 3, 4], 1e-14)
    assert_close(op.sum(), a.sum(), 1e-14)


@pytest.mark.full(optimized=False)
def test_python_numbers_and_identities_keep_float32(x64):
    x = np.arange(3, dtype=np.float32)
    kernel = so.Kernel(2.0 * so.kernels.RBF(0.5), x)
    ops = [
        (2.0 * kernel / 3 + so.Identity(3) - so.Zero(3, 3)).add_diagonal(0.1),
        so.block_diag(kernel[:2, :2], 2 * so.Identity(1)).add_diagonal(np.arange(3)),
        so.stack([kernel, 2 * so.Identity(3), 3 * so.Identity(3)]).sum(0),
        so.kron(so.Identity(1), kernel) @ so.Identity(3),
        so.Function(lambda v: v / (1 + x), (3, 3)),
    ]
    for op in ops:
        results = jax.eval_shape(
            lambda op: (op @ x, op.to_dense(), op[0], so.inv_quad_logdet(op, x)), op
        )
        assert {op.dtype, *(r.dtype for r in jax.tree.leaves(results))} == {np.dtype("f")}
    for op in (2 * so.Identity(3), so.Function(jnp.cumsum, (3, 3))):
        assert (op @ x).dtype == so.solve(op, x).dtype == np.float32
        assert op.dtype == np.float64


def test_what_is_known_of_symmetry():
    x = jnp.ones((4, 2))
    k, u, d, a = (
        so.Kernel(so.kernels.RBF(), x),
        so.LowRank(x),
        so.Diagonal(x[:, 0]),
        so.Dense(x @ x.T),
    )
    psd = [k, u, so.Identity(2), so.psd(a), k + u, k * u, so.kron(k, u), so.block_diag(k, u)]
    psd += [
        so.stack([k, u]),
        so.repeat(k, 2),
        (k + u)[1:, 1:],
        2 * k,
        k.add_diagonal(1.0),
        k + d,
        k.T,
    ]
    symmetric = [
        d,
        so.Toeplitz(x[0]),
        -k,
        k - u,
        d.add_diagonal(1.0),
        (-k)[1:, 1:],
        (k - d)[1:, 1:],
    ]
    symmetric += [(k - so.Identity(4)).T, so.stack([k, d]), so.kron(k, d)]
    general = [a, so.Kernel(so.kernels.RBF(), x, x), k + a, k @ u, k[1:, :-1], so.LowRank(x, x)]
    flags = lambda ops: [(op.is_symmetric, op.is_psd) for op in ops]
    assert flags(psd) == [(True, True)] * len(psd)
    assert flags(symmetric) == [(True, False)] * len(symmetric)
    assert flags(general) == [(False, False)] * len(general)


def test_psd_overrules_a_subclass():
    class Unsure(Cumulative):
        is_psd = False

    assert so.psd(Unsure(jnp.ones(1))).is_psd


def test_building_again_does_not_retrace():
    traces = []

    @jax.jit
    def product(op):
        traces.append(1)
        return op @ jnp.ones(3)

    x = np.arange(3.0)
    for scale in (1.0, 2.0):
        w = jnp.full(3, scale)
        kernel = so.Kernel(lambda a, b, w=w: jnp.exp(-((a - b) ** 2) / (2 * w[0] ** 2)), x)
        op = (scale * kernel + so.Function(lambda v, w=w: w * v, (3, 3))).add_diagonal(scale)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(op))
        assert_close(product(op), scale * (rbf(x, x, scale).sum(1) + 2), 1e-6)
    assert len(traces) == 1


def test_an_operator_trains_with_optax():
    op = so.LowRank(jnp.ones((3, 1))) + 2.0 * so.Identity(3)
    gradient = jax.grad(lambda op: op.trace())(op)
    updates, _ = optax.sgd(0.25).update(gradient, optax.sgd(0.25).init(op))
    assert_close(eqx.apply_updates(op, updates), 0.25 + 1.25 * np.eye(3), 1e-6)


def test_an_elementwise_product_is_formed_in_chunks(rng):
    x, t = rng.normal(size=(3000, 2)).astype("f"), np.exp(-np.arange(3000, dtype="f") / 100)
    op, v = so.Kernel(so.kernels.RBF(), x) * so.Toeplitz(t), rng.normal(size=3000).astype("f")
    program = jax.jit(lambda op: op @ v).lower(op).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3000**2 * 4 / 2
    rows = np.arange(0, 3000, 333)
    expected = (rbf(x[rows], x) * t[abs(rows[:, None] - np.arange(3000))]) @ v
    assert_close(program(op)[rows], expected, 1e-5)


def test_to_dense_refuses_what_is_too_large():
    with pytest.raises(ValueError, match=r"3\.64 TiB.*limit of 2 GiB.*max_bytes"):
        so.Identity(1_000_000).to_dense()
    with pytest.raises(ValueError, match="max_bytes"):
        so.repeat(so.Identity(100), 1_000_000).to_dense()
    with pytest.raises(ValueError, match="36 bytes"):
        so.Identity(3).to_dense(max_bytes=35)
    assert_close(so.Identity(3).to_dense(max_bytes=36), np.eye(3), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a + 1.0, TypeError, "add_diagonal"),
        (lambda a: 1.0 - a, TypeError, "add_diagonal"),
        (lambda a: a + a.T, ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda a: a @ a, ValueError, r"3 rows.*\(2, 3\)"),
        (lambda a: a @ np.ones(2), ValueError, r"3 rows.*\(2,\)"),
        (lambda a: a.matvec(np.ones((3, 2))), ValueError, r"x must have shape \(..., 3\)"),
        (lambda a: a / a, TypeError, "so.solve"),
        (lambda a: a.add_diagonal(1.0), ValueError, "square"),
        (lambda a: a[:, :2].add_diagonal(np.ones(3)), ValueError, r"value.*\(3,\)"),
        (lambda a: so.psd(a), ValueError, "square"),
        (lambda a: so.Dense(np.ones(3)), ValueError, r"a must have at least 2 axes.*\(3,\)"),
        (lambda a: so.Dense(np.eye(2) * 1j), TypeError, "a must be real"),
        (lambda a: so.Diagonal("abc"), TypeError, "d must be an array"),
        (lambda a: so.Identity(2.0), TypeError, "n must be a concrete integer"),
        (lambda a: so.Triangular(np.ones((2, 3))), ValueError, "square"),
        (lambda a: so.LowRank(np.ones((3, 2)), np.ones((3, 1))), ValueError, r"v.*\(3, 1\)"),
        (lambda a: so.Function(jnp.diff, (3, 3)), ValueError, r"matvec must map.*\(2,\)"),
        (lambda a: so.Kernel(jnp.dot, np.ones((3, 2)), np.ones((3, 1))), ValueError, "y must"),
        (lambda a: so.Kernel(jnp.subtract, np.ones((3, 2))), ValueError, "scalar"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(so.Dense(np.ones((2, 3))))


def test_a_product_of_the_wrong_shape_is_named():
    class Slip(Cumulative):
        def _matmul(self, x):
            return self.weights * x

    with pytest.raises(ValueError, match=r"Slip must map shape \(3, 1\) to \(3, 1\).*\(3, 3\)"):
        Slip(jnp.ones(3)) @ jnp.ones(3)
