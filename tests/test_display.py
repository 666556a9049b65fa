import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from matplotlib.figure import Figure

import structops as so
from tests.operators.zoo import Cumulative


def test_repr_is_the_tree_of_structure():
    kernel = so.Kernel(so.kernels.RBF(), jnp.zeros(1000)).add_diagonal(0.1)
    op = so.kron(kernel, so.block_diag(so.Diagonal(jnp.ones((5, 2)))))
    assert repr(op).splitlines() == [
        "Kronecker (10000, 10000) symmetric, float32: 3.96 KiB stored, 381 MiB dense",
        "├─ Sum (1000, 1000) psd",
        "│  ├─ Kernel[RBF(lengthscale=1, variance=1)] (1000, 1000) psd",
        "│  └─ Scaled[0.1] (1000, 1000) psd",
        "│     └─ Identity (1000, 1000) psd",
        "└─ BlockDiagonal (10, 10) symmetric",
        "   └─ 5 × Diagonal (2, 2) symmetric",
    ]


def test_repr_names_the_kernels_of_a_combination():
    k = so.kernels.RBF() + so.kernels.Periodic()
    assert repr(so.Kernel(k, jnp.zeros(3))).startswith(f"Kernel[{k}] (3, 3) psd")


def test_repr_counts_like_members():
    repeats = so.block_diag(so.repeat(np.ones((2, 3)), 1000))
    build = lambda c: so.block_diag(c * so.Identity(4), repeats, 2 * c * so.Identity(4))
    assert repr(build(1.0)).splitlines()[1:] == [
        "├─ 2 × Scaled[1, 2] (4, 4) psd",
        "│  └─ Identity (4, 4) psd",
        "└─ BlockDiagonal (2000, 3000)",
        "   └─ 1,000 × Dense (2, 3), stored once",
    ]
    assert repr(jax.vmap(build)(jnp.ones(7))).splitlines()[1:] == [
        "├─ 2 × Scaled[float32[7, 2]] (7, 4, 4) psd",
        "│  └─ Identity (7, 4, 4) psd",
        "└─ BlockDiagonal (7, 2000, 3000)",
        "   └─ 1,000 × Dense (7, 2, 3), stored once",
    ]


def test_repr_is_short_and_never_fails():
    op = so.block_diag([so.Zero(n, n) for n in range(1, 30)])
    assert repr(op).splitlines()[-1] == "└─ … 23 more"
    assert "Zero" in repr(jax.tree.map(lambda _: 0, op))
    assert "Dense" in repr(eqx.filter(so.Dense(jnp.eye(2)), False))
    seen = []
    jax.eval_shape(lambda a: seen.append(repr(so.Dense(a))), jnp.eye(2))
    assert seen == ["Dense (2, 2), float32: 16 B stored, 16 B dense"]


def test_a_kernel_shows_its_values():
    k = (so.kernels.RBF([0.3, 2.0]) + 0.5) * so.kernels.Polynomial(3, 1e-6) + jnp.dot
    assert str(k) == (
        "(RBF(lengthscale=[0.3, 2], variance=1) + Constant(variance=0.5))"
        " * Polynomial(degree=3, offset=1e-06, variance=1) + dot"
    )
    seen = []
    jax.eval_shape(lambda s: seen.append(repr(so.kernels.RBF(s))), jnp.ones(2))
    assert seen[0].startswith("RBF(lengthscale=float32[2], variance=")
    assert repr(jax.tree.map(lambda _: True, so.kernels.RBF())).count("True") == 2


def test_what_is_small_shows_its_numbers(quick_compile):
    op = so.Identity(2) - so.Dense([[1.0, 0.25], [0.0, 11.0]])
    assert repr(op).splitlines()[-2:] == ["[[    0, -0.25],", " [    0,   -10]]"]
    assert "Multiple[-1] (2, 2)" in repr(op)
    assert repr(so.Diagonal([[1.5], [2.5]])).split("\n", 1)[1] == "[[[1.5]],\n\n [[2.5]]]"
    assert "\n" not in repr(so.Diagonal(np.ones(11)))
    program = jax.make_jaxpr(lambda: "0.25" in repr(op) or 1 / 0)()
    assert not program.eqns
    ragged = so.Ragged.from_list([[1.5, 2.0], [], [3.0]], capacity=6, num_segments=5)
    assert repr(ragged).splitlines()[1:] == ["[1.5, 2]", "[]", "[3]"]


def test_a_factorisation_and_a_report_show_their_values(quick_compile):
    op = so.Diagonal([1.0, 4.0])
    found, info = so.factorize(op, return_info=True)
    assert repr(found) == f"Factorization of {op!r}"
    assert repr(info) == "Info(converged=True, steps=0, residual=0, stderr=0, fallback=False)"


def test_a_posterior_takes_a_few_lines():
    gp = so.GaussianProcess(so.kernels.RBF(0.3), np.linspace(0, 1, 20), 0.01, mean=jnp.sin)
    lines = ["k=RBF(lengthscale=0.3, variance=1)", "x=float32[20]", "noise=0.01", "mean=sin"]
    assert repr(gp) == "GaussianProcess(\n" + "".join(f"  {line},\n" for line in lines) + ")"
    text = repr(jax.eval_shape(gp.condition, np.ones(20, np.float32)))
    assert text.startswith("Posterior(") and "y=float32[20]" in text and text.count("\n") == 6


@pytest.mark.parametrize(
    ("call", "member"),
    [
        (lambda f, d: f(d[1]), "2"),
        (lambda f, d: jax.jit(f)(d), r"\(1, 2\)"),
        (lambda f, d: jax.vmap(f)(d), r"\(1, 2\)"),
        (lambda f, d: jax.jit(jax.vmap(jax.vmap(jax.grad(f)), 1))(d), r"\(2, 1\)"),
    ],
)
def test_an_error_names_the_member_that_failed(call, member, quick_compile):
    d = np.ones((2, 4, 3), np.float32)
    d[1, 2:, 1] = 0
    with pytest.raises(RuntimeError, match=f"singular.* for member {member} of"):
        jax.block_until_ready(call(lambda d: so.logdet(so.Diagonal(d)).sum(), d))


def test_any_check_names_its_member_and_one_matrix_has_none(quick_compile):
    with pytest.raises(RuntimeError, match="for member 1 of"):
        jax.vmap(lambda i: so.Identity(3)[i])(jnp.array([[0, 1], [2, 3], [1, 1]]))
    with pytest.raises(RuntimeError) as error:
        so.logdet(so.Diagonal([0.0]))
    assert "member" not in str(error.value)


def test_html_is_escaped():
    page = (2 * type("<script>", (Cumulative,), {})(jnp.ones(2)))._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def outlines(ax):
    return {(p.get_y() + 0.5, p.get_x() + 0.5, p.get_height(), p.get_width()) for p in ax.patches}


def test_plot_shows_the_matrix_and_its_blocks():
    inner = so.concatenate([np.ones((1, 2)), np.full((1, 1), -2.0)], axis=1)
    ax = so.plot(so.block_diag(so.Identity(2), inner), ax=Figure().subplots())
    expected = scipy.linalg.block_diag(np.eye(2), [[1, 1, -2]])
    np.testing.assert_array_equal(ax.images[0].get_array(), expected)
    assert outlines(ax) == {(0, 0, 2, 2), (2, 2, 1, 3), (2, 2, 1, 2), (2, 4, 1, 1)}


def test_plot_subsamples_a_huge_operator():
    ax = so.plot(so.Identity(10**6), ax=Figure().subplots(), max_size=100)
    np.testing.assert_array_equal(ax.images[0].get_array(), np.eye(100))


def test_plot_of_a_batch():
    axes = so.plot(so.Diagonal([[1.0], [2.0]]), ax=Figure().subplots(1, 2))
    assert [ax.images[0].get_array().item() for ax in axes] == [1, 2]
    with pytest.raises(ValueError, match="ax must hold 2 axes"):
        so.plot(so.Diagonal([[1.0], [2.0]]), ax=Figure().subplots())


def test_plot_of_a_ragged_batch():
    r = so.Ragged.from_list([np.array([1.0, 2.0]), np.zeros(0), np.array([3.0])], capacity=9)
    picture = so.plot(r, ax=Figure().subplots()).images[0].get_array().filled(-1)
    np.testing.assert_array_equal(picture, [[1, 2], [-1, -1], [3, -1]])
    kernel = so.plot(so.Kernel(so.kernels.Linear(), r), ax=Figure().subplots())
    np.testing.assert_allclose(
        kernel.images[0].get_array()[:3, :3], [[1, 2, 0], [2, 4, 0], [0, 0, 9]]
    )


def test_plot_names_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="needs matplotlib"):
        so.plot(so.Identity(2))
