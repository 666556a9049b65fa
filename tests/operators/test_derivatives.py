"""Jacobians, Hessians and Gauss-Newton matrices, and pytrees as right-hand sides."""

import collections
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import structops as so
from structops.operators._matrices import derivative
from tests.operators.zoo import Zoo, assert_close, lift

pytestmark = pytest.mark.usefixtures("quick_compile", "exact_products")
slow = pytest.mark.full(optimized=False)
KINDS = ["jacobian", "hessian", "gauss_newton"]


def problem(dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    draw = lambda *shape: jnp.asarray(rng.normal(size=shape).astype(dtype))
    return {"w": draw(3, 2), "v": [draw(2), draw()]}, draw(5, 3)


def model(p, data):
    return {"out": jnp.tanh(data @ p["w"]) @ p["v"][0] + p["v"][1], "size": jnp.sum(p["w"] ** 2)}


def loss(y):
    return jax.nn.logsumexp(y["out"]) + y["size"] ** 2 / 100


def build(kind, p, data):
    f = lambda p: model(p, data)
    if kind == "jacobian":
        return so.jacobian(f, p)
    return so.hessian(lambda p: loss(f(p)), p) if kind == "hessian" else so.gauss_newton(f, loss, p)


def dense(kind, p, data):
    (x, unravel), (y, outputs) = ravel_pytree(p), ravel_pytree(model(p, data))
    if kind == "hessian":
        return jax.hessian(lambda x: loss(model(unravel(x), data)))(x)
    j = jax.jacfwd(lambda x: ravel_pytree(model(unravel(x), data))[0])(x)
    return j if kind == "jacobian" else j.T @ jax.hessian(lambda y: loss(outputs(y)))(y) @ j


oracle = jax.jit(dense, static_argnums=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_matrix_and_its_leaves(kind):
    p, data = problem()
    op = build(kind, p, data)
    assert_close(op.to_dense(), oracle(kind, p, data), 1e-5)
    assert (op.is_symmetric, op.is_psd) == (kind != "jacobian", kind == "gauss_newton")
    assert sorted(a.size for a in jax.tree.leaves(op) if a.size) == [1, 2, 6, 15]
    assert jax.tree.structure(op) == jax.tree.structure(build(kind, *problem(seed=1)))


@slow
@pytest.mark.parametrize(
    ("kind", "solver"), [("hessian", so.GMRES()), ("gauss_newton", so.CG())], ids=KINDS[1:]
)
def test_derivatives_reach_the_point_and_the_closure(kind, solver, x64):
    p, data = problem(np.float64)

    def lazy(p, data, damping):
        op = build(kind, p, data).add_diagonal(damping)
        return jnp.sum(ravel_pytree(so.solve(op, p, solver=solver))[0] ** 3) + so.logdet(op)

    def plain(p, data, damping):
        a = dense(kind, p, data) + damping * jnp.eye(9)
        return jnp.sum(jnp.linalg.solve(a, ravel_pytree(p)[0]) ** 3) + jnp.linalg.slogdet(a)[1]

    found, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(p, data, 3.0) for f in (lazy, plain))
    assert_close(ravel_pytree(found)[0], ravel_pytree(expected)[0], 1e-9)


@slow
def test_batches_and_blocks_of_curvatures():
    (p, data), (_, other) = problem(), problem(seed=1)
    batch = jax.vmap(lambda d: build("gauss_newton", p, d))(jnp.stack([data, other]))
    matrices = np.stack([oracle("gauss_newton", p, d) for d in (data, other)]) + np.eye(9)
    b, batch = ravel_pytree(p)[0], batch.add_diagonal(1.0)
    x = so.solve(batch, p, solver=so.CG())
    assert x["w"].shape == (2, 3, 2)
    expected = np.linalg.solve(matrices, b)
    assert_close(jax.vmap(lambda x: ravel_pytree(x)[0])(x), expected, 1e-4)
    assert so.solve(batch, p, guess=x, solver=so.CG(1e-3), return_info=True)[1].steps.max() == 0
    assert_close(so.solve(so.block_diag(batch), (p, p), solver=so.CG())[1]["w"], x["w"][1], 1e-4)
    assert_close(so.eigh(batch)[0], np.linalg.eigvalsh(matrices), 1e-5)


@slow
def test_curvatures_nest_as_other_operators_do(rng):
    zoo = Zoo(rng, np.float32)
    grid = lift(so.kron, np.kron, zoo.hessian(2), zoo.gauss_newton(3))
    make, matrix = lift(lambda a, j: (j @ a @ j.T)[1:], None, grid, zoo.jacobian(4, 6))
    assert_close(jax.jit(lambda: make().to_dense())(), matrix, 1e-5)


@slow
def test_an_equinox_module_keeps_its_other_leaves():
    class Net(eqx.Module):
        mlp: eqx.nn.MLP
        order: jax.Array
        key: jax.Array
        gain: float

    key, (_, data) = jax.random.key(0), problem()
    net = Net(eqx.nn.MLP(3, 1, 2, 1, jax.nn.softplus, key=key), jnp.array([2, 0, 1]), key, 0.5)
    f = lambda net: (net.gain * jax.vmap(net.mlp)(data[:, net.order]), net.order, "label")
    cost = lambda y: jnp.sum(y[0] ** 2) * y[1][0].astype(float) * len(y[2])
    floats, rest = eqx.partition(net, eqx.is_inexact_array)
    x, unravel = ravel_pytree(floats)
    j = np.asarray(jax.jit(jax.jacfwd(lambda x: f(eqx.combine(unravel(x), rest))[0][:, 0]))(x))

    step = eqx.filter_jit(lambda net: so.solve(so.gauss_newton(f, cost, net).add_diagonal(1), net))
    found = step(net)
    assert (found.gain, found.order.tolist()) == (0.5, [2, 0, 1])
    expected = np.linalg.solve(20 * j.T @ j + np.eye(len(x)), x)
    assert_close(ravel_pytree(eqx.filter(found, eqx.is_inexact_array))[0], expected, 1e-4)


@slow
def test_a_function_with_only_a_reverse_rule_or_only_a_forward_one():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda slope, g: (slope * g,))
    x = jnp.array([0.3, 0.7])
    assert_close(so.jacobian(sine, x).to_dense(), np.diag(np.cos(x)), 1e-6)
    squares = lambda y: jnp.sum(y**2) / 2
    assert_close(so.gauss_newton(sine, squares, x).to_dense(), np.diag(np.cos(x) ** 2), 1e-6)
    assert_close(so.hessian(lambda x: squares(sine(x)), x).to_dense(), np.diag(np.cos(2 * x)), 1e-6)
    step = lambda s: (s[0] + 1, s[1] ** 2)
    loop = lambda x: jax.lax.while_loop(lambda s: s[0] < 2, step, (0, x))[1]
    assert_close(so.jacobian(loop, x) @ jnp.ones(2), 4 * np.asarray(x) ** 3, 1e-6)


@pytest.mark.parametrize("solver", [so.CG(), pytest.param(so.GMRES(), marks=slow)])
def test_a_solve_runs_the_function_once(solver):
    calls, x = [], jnp.linspace(1, 2, 40)

    def f(x):
        jax.debug.callback(lambda: calls.append(1))
        return x**2

    op = so.gauss_newton(f, lambda y: jnp.sum(y**2) / 2, x).add_diagonal(1.0)
    found, info = so.solve(op, x, solver=solver, return_info=True)
    jax.effects_barrier()
    assert_close(found, x / (4 * x**2 + 1), 1e-4)
    assert (len(calls), info.steps > 5) == (1, True)


@slow
def test_eigenvalues_do_not_run_the_function_at_each_step():
    calls, x = [], jnp.geomspace(1e-9, 1, 3000)

    def f(x):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sum(x**3) / 6

    (values, _), info = so.eigh(so.hessian(f, x), k=2, return_info=True)
    jax.effects_barrier()
    assert_close(values, x[-2:], 1e-4)
    assert len(calls) <= 2 < info.steps


@slow
def test_many_columns_go_in_chunks(monkeypatch, cpu_only):
    f = lambda x: jnp.sum(jnp.sin(jnp.outer(x, jnp.linspace(0, 1, 2000))))
    x, v = jnp.linspace(0, 1, 10), np.random.default_rng(0).normal(size=(10, 301)).astype("f")
    monkeypatch.setattr(derivative, "_CHUNK_ENTRIES", 2**18)
    total = lambda x: jnp.sum((so.hessian(f, x) @ v) ** 2)
    program = jax.jit(jax.value_and_grad(total)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * 2000 * 301 * 4 / 4
    expected = jax.jit(jax.value_and_grad(lambda x: jnp.sum((jax.hessian(f)(x) @ v) ** 2)))(x)
    assert_close(ravel_pytree(program(x))[0], ravel_pytree(expected)[0], 1e-4)


def test_a_single_solve_does_not_form_a_large_hessian():
    op = so.hessian(lambda x: jnp.sum(x**4), jnp.ones(1000))
    assert so.explain(op).startswith("solve:\nGMRES")
    assert so.explain(so.psd(op).add_diagonal(1.0)).startswith("solve:\nCG")


def cubes(x):
    return jnp.sum(x["a"] ** 3)


@slow
def test_saving_and_pickling():
    file, (p, data) = io.BytesIO(), problem()
    so.save(file, build("gauss_newton", p, data))
    load = lambda like: so.load(io.BytesIO(file.getvalue()), like)
    found = load(build("gauss_newton", *problem(seed=1)))
    assert_close(found.to_dense(), oracle("gauss_newton", p, data), 1e-5)
    with pytest.raises(ValueError, match="another model"):
        load(so.gauss_newton(lambda p: model(p, data), lambda y: 2 * loss(y), p))
    again = pickle.loads(pickle.dumps(so.hessian(cubes, {"a": jnp.ones(2)})))
    assert_close(again.diagonal(), [6, 6], 1e-6)


def test_bad_functions_and_points():
    x = jnp.ones(3)
    for call, error, message in [
        (lambda: so.hessian(jnp.sin, x), ValueError, r"f must return a scalar.*\(3,\)"),
        (lambda: so.hessian(lambda x: (x.sum(), 1), x), ValueError, "f must return a scalar"),
        (lambda: so.gauss_newton(jnp.sin, jnp.sin, x), ValueError, "loss must return a scalar"),
        (lambda: so.jacobian(jnp.argmax, x), TypeError, "f must return float arrays.*int32"),
        (lambda: so.jacobian(x, jnp.sin), ValueError, "x must hold float arrays"),
        (lambda: so.jacobian(x, x), TypeError, "f must be a function"),
        (lambda: so.jacobian(jnp.sin, {"a": 1.0}), ValueError, "x must hold float arrays"),
        (lambda: so.jacobian(jnp.sin, {"z": np.ones(2, "F")}), TypeError, r"x\['z'\] must be real"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_pytrees_as_right_hand_sides():
    op, one = so.Diagonal(jnp.arange(1.0, 5.0)), np.ones(2, "f")
    Pair = collections.namedtuple("Pair", "a b")
    for tree in (
        {"b": one, "a": one.astype(">f4")},
        [one, one],
        [(one[None], one)],
        Pair(one, one),
    ):
        for found in (op @ tree, so.solve(so.Diagonal(1 / op.d), tree)):
            assert jax.tree.structure(found) == jax.tree.structure(tree)
            assert_close(ravel_pytree(found)[0], op.d, 1e-6)
    tree = {"a": one, "b": one, "count": np.int32(3), "name": "x"}
    assert (tree @ op)["count"] == 3
    assert_close(so.Dense(np.ones((3, 4), "f")) @ tree, [4, 4, 4], 1e-6)
    assert (op @ ([one] * 4)).shape == (4, 2)
    mixed = op @ {"a": one, "b": one.astype(np.float16)}
    assert [leaf.dtype for leaf in mixed.values()] == [np.float32, np.float16]
    for call in (lambda: op @ {"a": np.ones(7, "f")}, lambda: so.solve(op, [one, np.ones(5, "f")])):
        with pytest.raises(ValueError, match=r"must hold 4 floats.* holds 7"):
            call()
