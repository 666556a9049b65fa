"""The engine under JAX's transformations, against the same transformation of the dense matrix."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from structops import kernels
from structops.kernels._engine.products import dense, matmul, pairs
from tests.kernels.helpers import assert_close, naive, prepared

pytestmark = pytest.mark.usefixtures("small_tiles")


def lazy(k, x, y, v):
    return matmul(prepared(k, x, y), x, y, v)


def plain(k, x, y, v):
    return naive(k, x, y) @ v


def points(rng, n, d):
    """Points of which several coincide, within a tile and across tiles."""
    x = rng.normal(size=(n, d))
    x[[1, n - 1]] = x[0]
    return x


def matern32_by_hand(scale):
    def k(a, b):
        r = 3**0.5 * jnp.linalg.norm((a - b) / scale)
        return (1 + r) * jnp.exp(-r)

    return k


@pytest.mark.parametrize(
    ("make", "reference", "d", "square", "spread"),
    [
        (kernels.Matern32, None, 6, True, 1),
        (kernels.Matern52, None, 6, False, 100),
        (kernels.Matern12, None, 5, True, 1),
        (lambda s: kernels.RBF(s[0], s[1]) + kernels.Polynomial(2, s[1]), None, 2, False, 1),
        (lambda s: kernels.Periodic(s, 1.0, s / 4) * kernels.RBF(3.0), None, 1, True, 1),
        (lambda s: kernels.RationalQuadratic(s[0], alpha=s[1]), None, 2, True, 1),
        (matern32_by_hand, kernels.Matern32, 2, True, 1),
    ],
)
def test_gradients(make, reference, d, square, spread, x64, rng):
    x, y = points(rng, 50, d), points(rng, 50 if square else 75, d)
    x[::2] += spread - 1
    y[::2] += spread - 1
    scale, v, u = rng.uniform(1, 2, d), rng.normal(size=(len(y), 2)), rng.normal(size=(50, 2))

    def gradient(product, make):
        loss = lambda s, x, y, v: jnp.sum(u * product(make(s), x, x if square else y, v))
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(scale, x, y, v)

    assert_close(gradient(lazy, make), gradient(plain, reference or make), 1e-10)


def test_period_gradient_at_whole_periods():
    x = np.float32(0.3) * np.arange(20, dtype=np.float32)
    loss = lambda f: lambda p: f(kernels.Periodic(period=p), x, x + 0.1).sum()
    assert_close(jax.grad(loss(dense))(0.3), jax.jit(jax.grad(loss(naive)))(0.3), 1e-4)


@pytest.mark.parametrize(("kind", "d"), [(kernels.Matern32, 5), (kernels.Matern52, 1)])
@pytest.mark.full(optimized=False)
def test_hessian_where_points_coincide(kind, d, x64, rng):
    x, v = points(rng, 45, d), rng.normal(size=(45, 1))

    def hessian(product):
        def loss(p):
            moved = jnp.asarray(x).at[0, 0].add(p[1])
            return jnp.sum(product(kind(p[0]), moved, moved, v) ** 2)

        return jax.jit(jax.hessian(loss))(jnp.array([1.5, 0.0]))

    assert_close(hessian(lazy), hessian(plain), 1e-7)


def test_hessian_in_the_lengthscale_of_a_function_with_a_root(x64, rng):
    x, v = points(rng, 45, 2), rng.normal(size=(45, 1))
    by_power = lambda s: lambda a, b: jnp.exp(-(jnp.sum(((a - b) / s) ** 2) ** 0.5))
    ours = lambda s: lazy(kernels.Constant() * matern32_by_hand(s) + by_power(s), x, x, v).sum()
    theirs = lambda s: plain(kernels.Matern32(s) + kernels.Matern12(s), x, x, v).sum()
    assert_close(*(jax.jit(jax.hessian(f))(1.5) for f in (ours, theirs)), 1e-10)


def test_derivatives_of_dense_and_pairs(x64, rng):
    x, scale = points(rng, 45, 5), rng.uniform(1, 2, 5)

    def derivatives(matrix, diagonal):
        def loss(s, x):
            k = kernels.Matern52(s, s[0])
            return jnp.sum(jnp.sin(matrix(k, x, x))) + jnp.sum(diagonal(k, x, x[::-1]))

        return jax.grad(loss, (0, 1))(scale, x), jax.jvp(loss, (scale, x), (scale, x**2))

    expected = jax.jit(lambda: derivatives(naive, lambda *a: jnp.diag(naive(*a))))()
    assert_close(jax.jit(lambda: derivatives(dense, pairs))(), expected, 1e-10)


def test_a_function_with_a_custom_vjp(rng, exact_products):
    x, v = rng.normal(size=(45, 2)), rng.normal(size=(45, 1))
    odd = jax.custom_vjp(lambda t: jnp.sin(t))
    odd.defvjp(lambda t: (odd(t), t), lambda t, g: (g * t,))
    loss = lambda product: lambda s: product(lambda a, b: odd(s * a @ b), x, x, v).sum()
    assert_close(*(jax.jit(jax.grad(loss(f)))(1.5) for f in (lazy, plain)), 1e-5)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, None), (None, None, 2), (0, 1, 2)])
def test_vmap(in_axes, rng, exact_products):
    full = np.array([0.05, 1.0, 2.0]), rng.normal(size=(45, 3, 6)), rng.normal(size=(45, 2, 3))
    args = [
        a if mapped is not None else a.take(1, i)
        for i, (a, mapped) in enumerate(zip(full, in_axes, strict=True))
    ]

    def batch(product):
        k = lambda s: kernels.RBF(s) + (lambda a, b: s * a[0] * b[0])
        return jax.jit(jax.vmap(lambda s, x, v: product(k(s), x, x, v), in_axes))(*args)

    assert_close(batch(lazy), batch(plain), 1e-5)


def test_linear_transpose(rng):
    x, y, u = rng.normal(size=(50, 2)), rng.normal(size=(75, 2)), jnp.ones((50, 1))
    k = lambda a, b: jnp.sin(a[0] - 2 * b[1])
    (back,) = jax.linear_transpose(lambda v: lazy(k, x, y, v), jnp.ones((75, 1)))(u)
    assert_close(back, np.sin(x[:, :1] - 2 * y[:, 1]).T @ u, 1e-5)


def test_inside_an_implicit_solve(x64, rng):
    x, b = points(rng, 45, 2), rng.normal(size=(45, 1))

    def iterative(s):
        apply = lambda v: lazy(kernels.Matern32(s), x, x, v) + v
        return jax.scipy.sparse.linalg.cg(apply, b, tol=1e-12)[0].sum()

    direct = lambda s: jnp.linalg.solve(naive(kernels.Matern32(s), x, x) + np.eye(45), b).sum()
    assert_close(*(jax.jit(jax.value_and_grad(f))(1.5) for f in (iterative, direct)), 1e-9)


def test_without_jit(rng):
    x = rng.normal(size=(5, 2))
    loss = lambda product: lambda s: product(kernels.RBF(s), x, x, x).sum()
    with jax.disable_jit():
        gradient = jax.grad(loss(lazy))(1.5)
    assert_close(gradient, jax.jit(jax.grad(loss(plain)))(1.5), 1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_export(platform, cpu_only):
    def loss(s, x):
        k = kernels.Matern32(s) + (lambda a, b: jnp.exp(-s * a @ b))
        return lazy(k, x, x, x).sum()

    x = jax.ShapeDtypeStruct((20_480, 12), jnp.float32)
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss, (0, 1))), platforms=[platform])
    module = exported(1.0, x).mlir_module()
    assert "4096x4096xf32" in module
    assert "20480x20480" not in module
    products = [line for line in module.splitlines() if "dot_general" in line and "=" in line]
    assert products
    assert all("HIGHEST" in line for line in products if "stablehlo.dot_general" in line)


SHARDED = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
from structops import kernels
from structops.kernels._engine import products as _engine
from structops.kernels._engine import loop as _tiling
from tests.kernels.helpers import assert_close, naive, prepared

_tiling.CPU_AREA = 32**2
mesh = jax.sharding.Mesh(jax.devices(), "i")
x = np.random.default_rng(0).normal(size=(70, 2)).astype(np.float32)
make = lambda s: kernels.RBF(s) + (lambda a, b: jax.nn.relu(s * jax.nn.relu(a[0]) - b[1] + 1))

def local(k, rows, x):
    own = _engine.pairs(k, rows, rows) + k(rows[0], x[0]) * 0
    return _engine.matmul(k, rows, x, x) + own[:, None]

def reference(s, x):
    matrix = naive(make(s), x, x)
    return jnp.sum((matrix @ x + jnp.diag(matrix)[:, None]) ** 2)

expected = jax.jit(jax.value_and_grad(reference, (0, 1)))(1.5, x)
for check in (True, False):
    specs = dict(in_specs=(jax.P(), jax.P("i"), jax.P()), out_specs=jax.P("i"))
    sharded = jax.shard_map(local, mesh=mesh, check_vma=check, **specs)
    loss = lambda s, x: jnp.sum(sharded(prepared(make(s), x), x, x) ** 2)
    assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(1.5, x), expected, 1e-4)

explicit = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
spread = jax.device_put(x, jax.NamedSharding(explicit, jax.P("i")))
gradient = jax.jit(jax.grad(lambda x: _engine.matmul(kernels.Linear(), x, x, x).sum()))
assert_close(gradient(spread), jax.grad(lambda x: (x @ x.T @ x).sum())(x), 1e-5)
"""


@pytest.mark.full(optimized=False)
def test_on_several_devices(request):
    subprocess.run([sys.executable, "-c", SHARDED], check=True, cwd=request.config.rootpath)
