"""What a kernel becomes on an accelerator or in an exported program, read from the program."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops._core.tracing.jaxprs import equations_within
from tests.kernels.helpers import assert_close, naive


def assert_full_precision(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert not [line for line in products if line.count("HIGHEST") != 2]


@jax.custom_jvp
def with_jvp(w, a):
    return w @ a


with_jvp.defjvp(lambda p, t: (with_jvp(*p), t[0] @ p[1] + p[0] @ t[1]))


@jax.custom_vjp
def with_vjp(w, a):
    return w @ a


with_vjp.defvjp(lambda w, a: (w @ a, (w, a)), lambda r, g: (jnp.outer(g, r[1]), g @ r[0]))

LAYERS = {
    "plain": jnp.matmul,
    "loop": lambda w, a: jax.lax.fori_loop(0, 2, lambda _, a: jax.jit(jnp.matmul)(w, a), a),
    "convolution": lambda w, a: jnp.convolve(a, w[0], "same"),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_users_products_take_full_precision(name):
    layer = LAYERS[name]

    def loss(w, x):
        k = lambda a, b: layer(w, a) @ layer(w, a * b)
        function = so.Function(functools.partial(layer, w), (70, 70))
        return jnp.sum((so.Kernel(k, x, x) @ x) ** 2) + jnp.sum((x @ function @ function.T) ** 2)

    assert_full_precision(jax.value_and_grad(loss, (0, 1)), np.ones((70, 70)), np.ones((9, 70)))


def test_ragged_products_take_full_precision():
    def loss(w):
        r = so.Ragged.from_lengths(w[0], [2, 1])
        return jnp.sum(so.ragged.convolve(r @ w[1], w).values ** 2)

    assert_full_precision(jax.grad(loss), np.ones((3, 3, 3), np.float32))


def noisy(x):
    return so.Kernel(so.kernels.RBF(x[0] + 1), x).add_diagonal(x[0, 0])


OPERATORS = {
    "cholesky": (noisy, {}),
    "cg": (noisy, {"solver": so.CG()}),
    "lu": (noisy, {"solver": so.LU()}),
    "low_rank": (lambda x: so.LowRank(x).add_diagonal(x[:, 0]), {}),
    "kronecker": (lambda x: so.kron(noisy(x[:8]), noisy(x[:5])).add_diagonal(x[0, 0]), {}),
    "series": (lambda x: so.Kernel(so.kernels.Matern32(), x[:, 0]).add_diagonal(x[0, 0]), {}),
}


@pytest.mark.full
@pytest.mark.parametrize("name", OPERATORS)
def test_derivative_rules_take_full_precision(name):
    make, options = OPERATORS[name]

    def loss(x):
        op = make(x)
        terms = so.inv_quad_logdet(op, x[:, 1], key=jax.random.key(0), **options)
        return sum(terms) + jnp.sum((op @ so.solve(op, x, **options)) ** 2)

    assert_full_precision(jax.value_and_grad(loss), np.ones((40, 6), np.float32))


@pytest.mark.full
@pytest.mark.parametrize("name", ["sqrt", "cholesky", "inv", "eigh"])
def test_matrix_functions_take_full_precision(name):
    def loss(x):
        out = getattr(so, name)(noisy(x))
        if name == "eigh":
            out = so.Dense(out[1]) if isinstance(out[1], jax.Array) else out[1]
        return jnp.sum((out @ x) ** 2)

    assert_full_precision(jax.value_and_grad(loss), np.ones((40, 6), np.float32))


def steps(jaxpr):
    """The most loop steps that run one after another."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = max(map(steps, jax.extend.core.jaxprs_in_params(eqn.params)), default=0)
        total += eqn.params["length"] * max(inner, 1) if eqn.primitive.name == "scan" else inner
    return total


@pytest.mark.parametrize("k", [so.kernels.RBF(), lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2))])
def test_an_accelerator_takes_few_steps(k):
    x = jax.ShapeDtypeStruct((65_536, 64), np.float32)
    program = jax.make_jaxpr(jax.value_and_grad(lambda x: jnp.sum(so.Kernel(k, x) @ x[:, 0])))(x)
    loops = [eqn for eqn in equations_within(program.jaxpr) if eqn.primitive.name == "tiled"]
    assert loops
    for eqn in loops:
        run = functools.partial(eqn.params["tiling"].run, False)
        jaxpr = jax.make_jaxpr(run)(*(atom.aval for atom in eqn.invars)).jaxpr
        assert steps(jaxpr) <= 10_000
        held = [math.prod(v.aval.shape) for e in equations_within(jaxpr) for v in e.outvars]
        assert max(held) <= 2**26


KERNELS = {
    "rbf": (so.kernels.RBF(2.0), 6),
    "series": (so.kernels.Matern32(), 1),
    "own": (lambda a, b: jnp.cos(a @ b), 2),
}


@pytest.mark.parametrize(
    "name", ["rbf", *(pytest.param(name, marks=pytest.mark.full) for name in ("series", "own"))]
)
def test_export_with_a_symbolic_number_of_points(name, rng, exact_products):
    k, d = KERNELS[name]
    x = rng.normal(size=(30, d)).astype(np.float32)

    def results(make, new):
        slope = jax.grad(lambda x: jnp.sum((make(k, new, x) @ x[:, 0]) ** 2))(x)
        return make(k, new, x) @ x, make(k, x, new) @ new, make(k, new, new) @ new[:, 0], slope

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {d}"), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(results, so.Kernel)))(spec)
    for n in (1, 130):
        new = rng.normal(size=(n, d)).astype(np.float32)
        assert_close(exported.call(new), jax.jit(functools.partial(results, naive))(new), 2e-5)


def test_export_of_entries_and_reductions(rng):
    k, x = so.kernels.RBF(), rng.normal(size=(7, 2)).astype(np.float32)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)

    def results(new):
        op = so.Kernel(k, new, x)
        return op.to_dense(), op.logsumexp(1), op.argmax(1), so.Kernel(k, new).diagonal()

    a = naive(k, x[2:], x)
    expected = a, jax.nn.logsumexp(a, 1), a.argmax(1), np.ones(5)
    assert_close(jax.export.export(jax.jit(results))(spec).call(x[2:]), expected, 1e-6)
    with pytest.raises(NotImplementedError, match="symbolic size n"):
        jax.export.export(jax.jit(lambda new: so.Kernel(k, x, new).logsumexp(1)))(spec)
    with pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(jax.jit(lambda new: so.logdet(so.Kernel(k, new), throw=False)))(spec)
