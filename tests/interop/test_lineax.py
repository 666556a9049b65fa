import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import Zoo, assert_close


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        ("kernel", lx.Cholesky),
        ("diagonal", lx.Diagonal),
        ("triangular", lx.Triangular),
        ("symmetric_toeplitz", lx.LU),
    ],
)
def test_lineax_follows_the_structure(kind, solver, rng, x64):
    build, matrix = getattr(Zoo(rng), kind)(6)
    a, b = so.interop.to_lineax(build()), rng.normal(size=6)
    assert isinstance(lx.AutoLinearSolver(well_posed=True).select_solver(a), solver)
    assert_close(lx.linear_solve(a, b).value, np.linalg.solve(matrix, b), 1e-10)
    formed = lx.materialise(a.T)
    assert_close(formed.as_matrix(), matrix.T, 1e-10)
    assert lx.is_symmetric(formed) == lx.is_symmetric(a) == (kind != "triangular")
    assert so.interop.from_lineax(a).is_psd == (kind == "kernel")


def test_gradients_through_lineax_cg_under_vmap(rng, x64):
    x, b = rng.normal(size=(2, 20))
    build = lambda scale: so.Kernel(so.kernels.RBF(scale), x).add_diagonal(0.5)
    solver = lx.CG(rtol=1e-12, atol=1e-12)
    loss = lambda scale: b @ lx.linear_solve(so.interop.to_lineax(build(scale)), b, solver).value

    def exact(scale):
        matrix = jnp.exp(-(((x[:, None] - x) / scale) ** 2) / 2) + 0.5 * np.eye(20)
        return b @ jnp.linalg.solve(matrix, b)

    scales = jnp.array([0.5, 2.0])
    expected = jax.jit(lambda: jax.lax.map(jax.grad(exact), scales))()
    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(scales), expected, 1e-9)


def test_least_squares_and_three_diagonals(rng, x64):
    build, matrix = Zoo(rng).toeplitz(6, 4)
    b = rng.normal(size=6)
    x = lx.linear_solve(so.interop.to_lineax(build()), b, lx.QR()).value
    assert_close(x, np.linalg.lstsq(matrix, b)[0], 1e-10)
    bands = lx.tridiagonal(so.interop.to_lineax(build()[:4]))
    for band, offset in zip(bands, (0, -1, 1), strict=True):
        assert_close(band, np.diagonal(matrix[:4], offset), 0)


def examples(m):
    """Operators of lineax, from a positive definite 4 by 4 matrix, and what each should become."""
    vector = jax.ShapeDtypeStruct((4,), m.dtype)
    tree = {"a": jax.ShapeDtypeStruct((), m.dtype), "b": jax.ShapeDtypeStruct((3, 1), m.dtype)}
    on_tree = lambda t: (m[:2, 1:] @ t["b"], m[2:, 0] * t["a"] + t["b"][:2, 0])
    psd = lx.MatrixLinearOperator(m, lx.positive_semidefinite_tag)
    lazy = lx.FunctionLinearOperator(lambda v: m @ v, vector)
    return [
        (psd, so.Dense, 2),
        (-psd, so.Function, 1),
        (lx.MatrixLinearOperator(jnp.triu(m), lx.upper_triangular_tag), so.Triangular, 0),
        (lx.DiagonalLinearOperator(m[0]), so.Diagonal, 1),
        (lx.IdentityLinearOperator(tree), so.Identity, 2),
        (lx.TaggedLinearOperator(lazy, lx.symmetric_tag), so.Function, 1),
        (lx.FunctionLinearOperator(on_tree, tree), so.Function, 0),
        (lx.JacobianLinearOperator(lambda v, _: m @ jnp.sin(v), m[0]), so.Function, 0),
        (lx.TridiagonalLinearOperator(m[0] + 4, m[1, :3], m[2, :3]) @ psd, so.Function, 0),
    ]


@pytest.mark.parametrize("index", range(9))
def test_from_lineax(index, rng, x64):
    m, b = jnp.asarray(Zoo(rng).psd(4)[1]), rng.normal(size=(3, 4))

    def converted(m):
        a, kind, level = examples(m)[index]
        op = so.interop.from_lineax(a)
        assert type(op) is kind and (op.is_symmetric, op.is_psd) == (level > 0, level > 1)
        return op

    def results(a, solve):
        gradient = jax.vmap(jax.grad(lambda v: jnp.sum(solve(a, v) ** 2)))(b)
        return jnp.stack([(a @ b.T).T, b @ a, gradient])

    found = jax.jit(lambda m: results(converted(m), so.solve))(m)
    expected = jax.jit(lambda m: results(examples(m)[index][0].as_matrix(), jnp.linalg.solve))(m)
    assert_close(found, expected, 1e-10)


def test_gradients_reach_what_a_lineax_function_closes_over():
    def loss(d):
        a = lx.FunctionLinearOperator(lambda v: jnp.cumsum(d * v), d)
        return so.logdet(so.interop.from_lineax(a))

    assert_close(jax.jit(jax.grad(loss))(jnp.array([2.0, 4.0])), [0.5, 0.25], 1e-6)


def test_bad_input():
    with pytest.raises(TypeError, match="AbstractLinearOperator, but got ndarray"):
        so.interop.from_lineax(np.eye(2))
    with pytest.raises(TypeError, match="must be real"):
        so.interop.from_lineax(lx.MatrixLinearOperator(jnp.eye(2, dtype=complex)))
    with pytest.raises(ValueError, match="one matrix"):
        so.interop.to_lineax(np.ones((2, 2, 2)))


@pytest.mark.parametrize("sizes", [(3, 2, 3), (2, 3, 2)])
def test_a_product_of_rectangular_identities(sizes):
    out, middle, into = (jax.ShapeDtypeStruct((n,), np.float32) for n in sizes)
    a = lx.IdentityLinearOperator(middle, out) @ lx.IdentityLinearOperator(into, middle)
    op = so.interop.from_lineax(2 * a)
    np.testing.assert_array_equal(op.to_dense(), 2 * np.eye(*sizes[:2]) @ np.eye(*sizes[1:]))
    assert op.is_symmetric


@pytest.mark.full(optimized=False)
def test_a_presumption_that_is_known_to_be_wrong_is_no_tag(quick_compile):
    x, b = np.arange(3.0), np.ones(3, np.float32)
    kernel, eye = so.Kernel(so.kernels.RBF(), x), so.Identity(3)
    is_tagged = lambda op: lx.is_positive_semidefinite(so.interop.to_lineax(op))
    for op in (
        -1.0 * kernel,
        kernel.add_diagonal(-2.0),
        so.block_diag(kernel, kernel / -2),
        so.Kernel(-1.0 * so.kernels.RBF(), x),
        -1.0 * so.psd(2 * eye - kernel),
    ):
        assert op.is_psd and not is_tagged(op)
    assert is_tagged(2.0 * kernel.add_diagonal(0.1)) and is_tagged(so.psd(2 * eye - kernel))
    found = lx.linear_solve(so.interop.to_lineax(-1.0 * kernel), b).value
    assert_close(found, np.linalg.solve(-np.exp(-((x[:, None] - x) ** 2) / 2), b), 1e-5)
