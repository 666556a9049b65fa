"""Sharding on four CPU devices, which a second process has, so that this one keeps its one."""

import contextlib
import functools
import inspect
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax.sharding import AxisType, Mesh, NamedSharding

import structops as so
from tests.devices import process_with
from tests.operators.zoo import Zoo, assert_close, dense, rbf

SEEDS = range(*map(int, os.environ.get("STRUCTOPS_SEEDS", "0:2").split(":")))
MESHES = {
    "explicit": lambda: jax.make_mesh((4,), ("x",), (AxisType.Explicit,)),
    "auto": lambda: Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y")),
    "mixed": lambda: jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto, AxisType.Explicit)),
    "three": lambda: Mesh(jax.devices()[:3], "x"),
}


@pytest.fixture(scope="module")
def worker():
    with process_with(devices=4) as pool:
        yield pool


def _run(name, arguments):
    try:
        globals()[name].__wrapped__(**arguments)
    except pytest.fail.Exception as error:  # It can't be pickled.
        raise AssertionError(str(error)) from error


def on_four_devices(test):
    @functools.wraps(test)
    def submit(worker, **arguments):
        worker.submit(_run, test.__name__, arguments).result()

    names = ["worker", *inspect.signature(test).parameters]
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    submit.__signature__ = inspect.Signature(keywords)
    return submit


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def compare(found, expected, rtol=1e-9):
    jax.tree.map(lambda a, b: assert_close(a, b, rtol), found, expected)


def gaussian_terms(x, y, scale, noise):
    """The quadratic form and the log-determinant, in NumPy."""
    matrix = rbf(x, x, scale) + noise * np.eye(len(x))
    return y @ np.linalg.solve(matrix, y) + np.linalg.slogdet(matrix)[1]


def slope(fn, at):
    return (fn(at + 1e-5) - fn(at - 1e-5)) / 2e-5


@pytest.mark.parametrize("name", ["mixed", "three"])
@on_four_devices
def test_rows_of_a_kernel(name):
    mesh, x, y, v = MESHES[name](), normal(13, 2), normal(7, 2), normal(13, 3)
    user = lambda a, b: jnp.sin(a[0] + 2 * b[1])
    matrix = np.sin(x[:, :1] + 2 * y[:, 1])
    op = so.shard(so.Kernel(user, x, y), mesh)
    product = op @ v[:7]
    assert product.sharding.is_fully_replicated and len(product.devices()) == mesh.size
    compare(product, matrix @ v[:7])

    def results(a):
        parts = a, a.T @ v, v.T @ a, a[2:, ::2] @ v[:4], a[3], a[:1] @ v[:7], a[:0] @ v[:7]
        return list(map(dense, parts))

    compare(jax.jit(results)(op), results(matrix))


@pytest.mark.full
@on_four_devices
def test_points_with_fields_and_a_kernel_that_returns_a_matrix():
    t, task, table, v = normal(7), np.arange(7) % 2, normal(2, 5, 5), normal(35, 2)
    k = lambda a, b: jnp.cos(a["t"] - b["t"]) * jnp.asarray(table)[a["task"]]
    matrix = np.einsum("ij,iab->iajb", np.cos(t[:, None] - t), table[task]).reshape(35, 35)
    x = {"t": t, "task": task}
    op = so.shard(so.Kernel(k, x, x), MESHES["three"]())
    found = jax.jit(lambda a: (a.to_dense(), a @ v, a.T @ v, a.max(1)))(op)
    compare(found, (matrix, matrix @ v, matrix.T @ v, matrix.max(1)))


@on_four_devices
def test_a_symmetric_kernel_in_many_tiles():
    x, v = normal(2303, 2), normal(2303)
    loss = lambda op: v @ (op @ v)
    build = lambda scale: so.shard(so.Kernel(so.kernels.RBF(scale), x), MESHES["explicit"]())
    compare(build(0.5) @ v, rbf(x, x, 0.5) @ v)
    expected = slope(lambda scale: loss(rbf(x, x, scale)), 0.5)
    compare(jax.grad(lambda scale: loss(build(scale)))(0.5), expected, 1e-7)


@pytest.mark.full(optimized=False)
@on_four_devices
def test_cg_its_logdet_and_their_gradient():
    mesh, x, y = MESHES["explicit"](), normal(41, 2), normal(41)

    @functools.partial(jax.jit, static_argnums=1)
    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(scale, spread):
        op = so.Kernel(so.kernels.RBF(scale), x)
        op = 2 * (so.shard(op, mesh) if spread else op).add_diagonal(0.25)
        options = {"key": jax.random.key(0), "solver": so.CG(rtol=1e-11), "return_info": True}
        (inv_quad, logdet), info = so.inv_quad_logdet(op, y, **options)
        return inv_quad + logdet, (inv_quad, info.stderr)

    (_, (inv_quad, _)), _ = found = loss(0.7, True)
    compare(inv_quad, y @ np.linalg.solve(2 * rbf(x, x, 0.7) + np.eye(41) / 2, y))
    compare(found, loss(0.7, False))


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    ("name", "count", "entered"),
    [("auto", 5, False), ("explicit", 8, True)],
)
@on_four_devices
def test_members_of_a_batch_and_a_block_diagonal(name, count, entered):
    mesh, x, y = MESHES[name](), normal(count, 6, 2), normal(count, 6)

    def loss(scale):
        batch = so.shard(so.Kernel(so.kernels.RBF(scale), x), mesh).add_diagonal(0.5)
        blocks = so.block_diag(batch)
        others = so.solve(batch, y[0]), batch[1:].T @ y[0], blocks @ y.ravel()
        return sum(so.inv_quad_logdet(blocks, y.ravel())), others

    with jax.set_mesh(mesh) if entered else contextlib.nullcontext():
        (value, others), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(0.7)
    exact = lambda scale: sum(gaussian_terms(*pair, scale, 0.5) for pair in zip(x, y, strict=True))
    compare((value, gradient), (exact(0.7), slope(exact, 0.7)), 1e-7)
    m = np.stack([rbf(p, p, 0.7) + np.eye(6) / 2 for p in x])
    blocks = scipy.linalg.block_diag(*m)
    compare(others, (np.linalg.solve(m, y[0]), m[1:] @ y[0], blocks @ y.ravel()))


@on_four_devices
def test_a_factorisation_stays_spread():
    a = normal(8, 3, 3) + 3 * np.eye(3)
    f = so.factorize(so.shard(a, MESHES["explicit"]()))
    assert f._factor.factors.addressable_shards[0].data.shape == (2, 3, 3)
    compare(f.logdet(), np.linalg.slogdet(a)[1])


@pytest.mark.full(optimized=False)
@on_four_devices
def test_arrays_that_are_cut_along_explicit_axes():
    mesh, x, v = MESHES["explicit"](), normal(12, 2), normal(12)
    cut = lambda a: jax.device_put(a, NamedSharding(mesh, jax.P("x")))
    matrix, blocks = rbf(x, x) + np.eye(12), normal(4, 3, 12)
    op = so.shard(so.Kernel(so.kernels.RBF(), x), mesh).add_diagonal(1.0)
    compare(so.solve(op, cut(v), solver=so.CG(rank=2)), np.linalg.solve(matrix, v))
    with jax.set_mesh(mesh):
        op = so.shard(so.Kernel(so.kernels.RBF(), cut(x)), mesh).add_diagonal(1.0)
        compare(op @ cut(v) - cut(v), matrix @ v - v)
        joined = so.shard(so.concatenate(list(blocks)), mesh)
        compare(joined @ cut(v), blocks.reshape(12, 12) @ v)


@on_four_devices
def test_inside_vmap_and_a_users_shard_map():
    mesh, x, v = MESHES["auto"](), normal(9, 2), normal(9)
    product = lambda scale: so.shard(so.Kernel(so.kernels.RBF(scale), x), mesh) @ v
    scales = np.array([0.5, 1.0, 2.0, 3.0])
    expected = np.stack([rbf(x, x, scale) @ v for scale in scales])
    compare(jax.vmap(product)(scales), expected)
    mapped = jax.shard_map(jax.vmap(product), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    compare(jax.jit(mapped)(scales), expected)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("seed", SEEDS)
@on_four_devices
def test_any_operator_keeps_its_answers(seed):
    zoo = Zoo(np.random.default_rng(seed))
    while True:
        build, matrix = zoo.nested([(), (2, 3), (5,), ()][seed % 4], 6, 6, depth=2)
        if np.all(np.linalg.cond(matrix) < 1e3):
            break
    mesh, b = zoo.choose(list(MESHES.values()))(), zoo.normal(6, 2)

    def results():
        op = so.shard(build(), mesh)
        return op.to_dense(), op @ b, b.T @ op, op[..., 1:, 0], so.solve(op, b, solver=so.LU())

    expected = matrix, matrix @ b, b.T @ matrix, matrix[..., 1:, 0], np.linalg.solve(matrix, b)
    compare(jax.jit(results)(), expected)


@on_four_devices
def test_reductions_of_a_kernel():
    x, bias = normal(41, 2), normal(41)
    op, matrix = so.Kernel(so.kernels.RBF(), x), rbf(x, x)
    sharded = 2 * so.shard(op, MESHES["explicit"]())
    reduce = lambda op: (op.logsumexp(1, bias=bias), op.argmin(0), op.top_k(2)[0])
    logs = scipy.special.logsumexp(2 * matrix + bias, 1)
    compare(reduce(sharded), (logs, matrix.argmin(0), 2 * np.sort(matrix)[:, :-3:-1]))
    assert (
        cost(lambda op: op.logsumexp(1), sharded)[0] < cost(lambda op: op.logsumexp(1), op)[0] / 2
    )


@on_four_devices
def test_ragged_kernels_keep_their_answers():
    parts = [normal(n, 2) for n in (3, 5)]
    op = so.Kernel(so.kernels.RBF(), so.Ragged.from_list(parts)).add_diagonal(1.0)
    expected = [np.linalg.slogdet(rbf(x, x) + np.eye(len(x)))[1] for x in parts]
    compare(so.logdet(so.shard(op, MESHES["explicit"]())), np.array(expected))


@on_four_devices
def test_failures_raise():
    mesh, x = MESHES["explicit"](), normal(9, 2)
    loss = lambda s: so.logdet(so.shard(so.Kernel(so.kernels.RBF(s), x), mesh).add_diagonal(-0.5))
    with pytest.raises(RuntimeError, match="not positive definite"):
        jax.jit(jax.grad(loss))(1.0).block_until_ready()
    kernel = so.shard(so.Kernel(so.kernels.RBF(), x), mesh)
    rows = jax.jit(lambda index: kernel[index] @ x)
    compare(rows(np.array([1, -1])), rbf(x, x)[[1, -1]] @ x)
    with pytest.raises(RuntimeError, match="out of range"):
        rows(np.array([1, 9])).block_until_ready()
    batch = so.shard(so.Diagonal(np.arange(4.0, -1, -1)[:, None]), mesh)
    with pytest.raises(RuntimeError, match="singular"):
        so.logdet(batch)
    assert np.isnan(so.logdet(batch, throw=False)).tolist() == [False] * 4 + [True]
    step = lambda _, scale: so.vmap(so.logdet)(scale * batch).sum()
    with pytest.raises(RuntimeError, match="singular"):
        jax.lax.fori_loop(0, 2, step, 1.0).block_until_ready()


@on_four_devices
def test_a_bad_ragged_layout_raises_on_every_device():
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    place = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
    total = jax.jit(lambda values, lengths: so.ragged.sum(so.Ragged.from_lengths(values, lengths)))
    values = place(np.ones(8), "d")
    assert total(values, place(np.array([3, 5]))).tolist() == [3, 5]
    with pytest.raises(RuntimeError, match="capacity"):
        total(values, place(np.array([4, 5]))).block_until_ready()


@pytest.mark.full(optimized=False)
@on_four_devices
def test_a_failure_in_one_devices_backward_pass_raises():
    mesh, x = MESHES["explicit"](), normal(4, 9, 2)

    def loss(b):  # Only the last member has a backward solve that is not trivial.
        batch = so.shard(so.Kernel(so.kernels.RBF(), x), mesh).add_diagonal(0.01)
        return so.solve(batch, b, solver=so.CG(max_steps=1, rank=0))[-1].sum()

    step = lambda _, b: b - jax.grad(loss)(b)  # The next step waits for every device.
    with pytest.raises(RuntimeError, match="not converged"):
        jax.lax.fori_loop(0, 2, step, np.zeros(9)).block_until_ready()


def cost(fn, *args):
    """A device's arithmetic, with each loop's body counted once, and the steps of the loops."""
    program = jax.jit(fn).lower(*args).compile()
    steps = re.findall(r'"known_trip_count":{"n":"(\d+)"', program.as_text())
    return program.cost_analysis()["flops"], sorted(map(int, steps))


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("kind", ["symmetric", "rectangular", "batch", "blocks"])
@on_four_devices
def test_each_device_does_a_quarter(kind):
    k, x = so.kernels.RBF(), normal(4095, 3)
    op = {
        "symmetric": lambda: (2 * so.Kernel(k, x)).add_diagonal(0.1),
        "rectangular": lambda: so.Kernel(k, x, x[:3000]).T,
        "batch": lambda: so.Dense(normal(2, 31, 64, 64)),
        "blocks": lambda: so.block_diag(so.Kernel(k, x.reshape(63, 65, 3))).add_diagonal(0.1),
    }[kind]()
    v, product = normal(op.shape[-1], 2), lambda op, v: op @ v
    (one, steps), (each, sharded_steps) = (
        cost(product, a, v) for a in (op, so.shard(op, MESHES["explicit"]()))
    )
    assert sharded_steps == steps
    assert abs(4 * each / one - 1) < 0.15


@on_four_devices
def test_each_device_factorises_a_quarter_of_the_members():
    op = so.block_diag(so.psd(normal(27, 200, 200)))  # Smaller ones would share their steps.
    assert set(cost(so.logdet, op)[1]) == {27}
    assert set(cost(so.logdet, so.shard(op, MESHES["auto"]()))[1]) == {7}


def test_the_type_and_the_leaves_stay():
    op = so.Kernel(so.kernels.RBF(), normal(5, 2)).add_diagonal(1.0)
    sharded = so.shard(op, jax.make_mesh((1,), ("x",)))
    assert type(sharded) is type(op) and sharded.is_psd
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (op, sharded)), strict=True))


def test_bad_input():
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh"):
        so.shard(so.Identity(2), jax.devices())
    with pytest.raises(ValueError, match="one or more axes"):
        so.shard(so.Identity(2), Mesh(np.array(jax.devices()[0]), ()))
