"""The engine's values, on tiles small enough that every case has several."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from structops import kernels
from structops.kernels._engine.exp import bell
from structops.kernels._engine.products import dense, flip, matmul, pairs, result_dtype
from tests.kernels.helpers import assert_close, naive, prepared

pytestmark = pytest.mark.usefixtures("small_tiles")


def everything(k, x, y, v):
    return dense(k, x, y), matmul(k, x, y, v), matmul(k, y, y, v), pairs(k, x[:9], y[:9])


def check(k, x, y, rng, tolerance):
    """`k` and the engine agree, for `y` against `x` and against itself."""
    v = rng.normal(size=(len(y), 2)).astype(x.dtype)
    xy, yy = map(np.asarray, jax.jit(lambda: (naive(k, x, y), naive(k, y, y)))())
    expected = xy, xy @ v, yy @ v, np.diag(xy)[:9]
    actual = jax.jit(everything)(prepared(k, x, y), x, y, v)
    assert {a.dtype for a in actual} == {x.dtype}
    assert_close(actual, expected, tolerance)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(("d", "dtype"), [(3, np.float32), (5, np.float64)])
def test_built_in_kernels(d, dtype, x64, rng):
    scales = rng.uniform(1, 2, d).tolist()
    k = (
        kernels.RBF(1.3, 0.7) * kernels.Periodic(scales, 1.1, 2.5)
        + kernels.Matern12(scales)
        + 2 * kernels.Matern32(scales, 0.5) * kernels.Linear(0.1)
        + kernels.Matern52(1.7) * kernels.Polynomial(3, 0.5, 0.01)
        + kernels.RationalQuadratic(scales, 0.9, 1.5)
        + 0.25
    )
    x, y = (rng.normal(size=(n, d)).astype(dtype) for n in (50, 75))
    check(k, x, y, rng, 30 * np.finfo(dtype).eps)


class Network(eqx.Module):
    first: jax.Array
    second: jax.Array

    def __call__(self, point):
        return self.second @ jax.nn.relu(self.first @ point)


class Deep(eqx.Module):
    net: Network
    base: kernels.Matern32

    def __call__(self, a, b):
        return self.base(self.net(a), self.net(b))


METRIC = np.array([[2.0, 0.5, 0.0], [0.1, 1.0, 0.3], [0.0, 0.2, 1.5]], np.float32)
FUNCTIONS = {
    "lambda": lambda a, b: jnp.exp(-0.5 * jnp.sum((a - b) ** 2)),
    "norm": lambda a, b: jnp.exp(-jnp.linalg.norm(a - b)) + jnp.sum((a - b) ** 2) ** 0.5,
    "scaled": lambda a, b: (
        jnp.square((b - 2 * a) / METRIC[0, 0] * METRIC[1]).sum()
        + jnp.sum(((a[:1] - b[:1]) * METRIC[1]) ** 2)
        + jnp.sum((a[:2] - b[:1]) ** 2)
        + jnp.sum(((a - b) * a) ** 2)
    ),
    "shifted": lambda a, b: jnp.exp(-jnp.sum((a - 2 * b) ** 2)),
    "lopsided": lambda a, b: jnp.sum((a - b) ** 2) + jnp.sum(a - b),
    "metric": lambda a, b: 1 / (1 + (a - b) @ METRIC @ (a - b)) + a @ b,
    "moves": lambda a, b: jnp.prod(
        jnp.cos(
            jnp.concatenate([(a[:, None] * b[None]).T.sum(0)[::2], jnp.outer(a, b).ravel()[1:3]])
        )
    ),
    "where": lambda a, b: (
        jnp.mean(jnp.where(a > b, a, 2 * b))
        + jnp.all(a < b).astype(a.dtype)
        + (a == b).any().astype(a.dtype)
    ),
    "no rule": lambda a, b: jnp.sum(jax.nn.softplus(jnp.sort(a - 2 * b)) * a) + jnp.max(a * b),
    "loop": lambda a, b: jax.lax.fori_loop(0, 3, lambda i, s: s * a[i] + b[i], a[0]),
    "one point": lambda a, b: jnp.sin(b[1]),
    "no point": lambda a, b: 2.0,
    "mixed": kernels.RBF() * (lambda a, b: a[0] - b[1]) + (lambda a, b: a[2] > b[2]),
}


@pytest.mark.parametrize("k", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions(k, rng):
    x, y = (rng.normal(size=(n, 3)).astype(np.float32) for n in (50, 75))
    check(k, x, y, rng, 3e-6)


def test_a_network_runs_once_for_each_point(rng):
    net = Network(*(rng.normal(size=s).astype(np.float32) / 8 for s in [(256, 3), (2, 256)]))
    k = Deep(net, kernels.Matern32())
    x, y = (rng.normal(size=(n, 3)).astype(np.float32) for n in (50, 75))
    check(k, x, y, rng, 1e-5)
    program = jax.jit(matmul).lower(prepared(k, x), x, y, y).as_text()
    sizes = {size for pair in re.findall(r"<(\d+)x256x|<256x(\d+)x", program) for size in pair}
    assert {"50", "75"} <= sizes
    assert "32" not in sizes


@pytest.mark.parametrize("k", [kernels.Matern32(9.0), lambda a, b: a @ b + jnp.abs(a - b).sum()])
def test_many_features(k, rng):
    x, y = (rng.normal(size=(n, 70)).astype(np.float32) for n in (50, 75))
    check(k, x, y, rng, 3e-6)


def test_scalar_points(rng):
    k = kernels.Matern52(0.5) * kernels.Periodic() + kernels.Linear() + jnp.minimum
    x, y = (rng.normal(size=n).astype(np.float32) for n in (50, 75))
    check(k, x, y, rng, 3e-6)


def test_flip_of_a_distance(rng):
    x, y = (rng.normal(size=(n, 3)).astype(np.float32) for n in (50, 75))
    k = flip(prepared(lambda a, b: jnp.sum((a - 2 * b) ** 2), x))
    assert_close(dense(k, y, x), cdist(2 * y, x, "sqeuclidean"), 1e-6)


def test_flip_with_points_of_two_kinds(rng):
    table = rng.normal(size=(4, 3)).astype(np.float32)
    x, y = rng.integers(4, size=50, dtype=np.int32), rng.normal(size=(75, 3)).astype(np.float32)
    k = prepared(2.0 * kernels.Constant() * (lambda i, b: jnp.asarray(table)[i] @ b), x, y)
    assert_close(dense(flip(k), y, x), 2 * y @ table[x].T, 1e-6)
    assert eqx.tree_equal(flip(flip(k)), k)


@pytest.mark.parametrize(
    ("n", "m", "c"), [(1, 1, 1), (6, 10, 2), (0, 5, 2), (5, 0, 2), (70, 70, 0), (1, 1100, 1)]
)
def test_edge_sizes(n, m, c, rng):
    x, y, v = rng.normal(size=(n, 5)), rng.normal(size=(m, 5)), rng.normal(size=(m, c))
    k = kernels.RBF(2.0) + (lambda a, b: a[0] * b[0])
    expected = np.exp(-cdist(x, y, "sqeuclidean") / 8) + np.outer(x[:, 0], y[:, 0])
    both = jax.jit(lambda k: (dense(k, x, y), matmul(k, x, y, v)))(prepared(k, x))
    assert_close(both, (expected, expected @ v), 1e-5)


@pytest.mark.parametrize("d", [1, 8, 40])
@pytest.mark.parametrize("shuffle", [False, True])
def test_clusters_far_apart(d, shuffle, rng):
    x = rng.uniform(0, 4 / d**0.5, (200, d)) + np.repeat([0, 10_000], 100)[:, None]
    x = (rng.permutation(x) if shuffle else x).astype(np.float32)
    distance = cdist(x, x) / 0.9
    for k, expected in [
        (kernels.RBF(0.9), np.exp(-(distance**2) / 2)),
        (kernels.Matern12([0.9] * d), np.exp(-distance)),
    ]:
        np.testing.assert_allclose(matmul(k, x, x, jnp.eye(200)), expected, atol=1e-5, rtol=0)


def test_periodic_kernel_far_from_the_origin(rng):
    x = (10_000 + rng.uniform(0, 4, 50)).astype(np.float32)
    expected = np.exp(-2 * np.sin(np.pi * np.subtract.outer(x, x).astype(float) / 0.75) ** 2)
    np.testing.assert_allclose(dense(kernels.Periodic(period=0.75), x, x), expected, atol=2e-6)


@pytest.mark.parametrize("k", [kernels.RBF(), kernels.Matern32()])
def test_nan_reaches_its_own_entries_and_no_others(k, rng):
    x, y = (rng.normal(size=(n, 6)).astype(np.float32) for n in (50, 75))
    v = np.ones((75, 1), np.float32)
    for leaf in range(2):
        broken = eqx.tree_at(lambda k, i=leaf: jax.tree.leaves(k)[i], k, jnp.asarray(np.nan))
        assert np.isnan(matmul(broken, x, y, v)).all()
    x[49, 2] = np.nan
    np.testing.assert_array_equal(np.isnan(matmul(k, x, y, v))[:, 0], np.arange(50) == 49)
    y[74, 0] = np.nan
    assert np.isnan(matmul(k, x, y, v)).all()


def test_types(x64, rng):
    x = rng.normal(size=(5, 2)).astype(np.float32)
    scale = jnp.asarray(2.0)
    for k, points, expected in [
        (kernels.RBF(np.sqrt(2), 3), x, np.float32),
        (kernels.RBF(np.ones(2)), x, np.float64),
        (kernels.RBF(), x.astype(np.int32), np.float64),
        (kernels.RBF(), x.astype(jnp.bfloat16), jnp.bfloat16),
        (lambda a, b: scale * (a @ b), x, np.float32),
        (lambda a, b: a[0] == b[0], x, np.float32),
    ]:
        k = prepared(k, points)
        assert result_dtype(k, points, points) == expected
        assert jax.eval_shape(dense, k, points, points).dtype == expected
    v = rng.normal(size=(5, 1)) * (1 + 2j)
    product = matmul(kernels.Linear(), x, x, v)
    assert product.dtype == np.complex128
    assert_close(product, x @ (x.T @ v), 1e-6)


@pytest.mark.parametrize("size", [2**10, 2**16])
def test_bell_and_its_slopes_are_as_accurate_as_their_argument(size):
    powers, info = np.append(np.linspace(0, 100, size - 2), [1e6, np.nan]), np.finfo(np.float32)
    slopes = jax.jacfwd(bell, (1, 2))
    results = jax.jit(lambda *args: (bell(*args), *slopes(*args)))
    for rate, height in np.float32([(1, 1), (1e-20, 1e30), (1e20, -1e-20), (3, 0)]):
        x = np.float32(2 * powers / rate)
        unit = np.exp(-0.5 * np.float64(x) * rate)
        for found, factor in zip(results(x, rate, height), (height, None, 1), strict=True):
            if factor is None and rate != 1:  # This slope would leave the range of float32.
                continue
            factor = -0.5 * x if factor is None else factor
            allowed = (2 + powers) * info.eps * unit * abs(factor) + 2 * info.tiny * (
                1 + abs(factor)
            )
            assert (abs(found - factor * unit) <= allowed)[:-1].all()
            assert np.isnan(found[-1])
