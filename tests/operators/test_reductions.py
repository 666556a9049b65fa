"""Reductions, against NumPy and SciPy on the dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.cluster.vq
import scipy.linalg
import scipy.spatial
import scipy.special

import structops as so
from tests.linalg.spectra import run
from tests.operators.zoo import Zoo, assert_close, rbf

pytestmark = pytest.mark.usefixtures("quick_compile")


def squared(a, b):
    return jnp.sum((a - b) ** 2)


def reductions(a, axes, bias, k):
    """The same reductions of an operator or of an array. `bias` is for the last axis."""
    out = {}
    for axis in axes:
        names = ["max", "min"] + ([] if isinstance(axis, tuple) else ["argmax", "argmin"])
        out |= {f"{name} {axis}": getattr(a, name)(axis) for name in names}
    if isinstance(a, so.Operator):
        out |= {f"logsumexp {axis}": a.logsumexp(axis) for axis in axes}
        out["biased"], (out["values"], out["columns"]) = a.logsumexp(-1, bias), a.top_k(k)
        return out
    with np.errstate(invalid="ignore"):
        out |= {f"logsumexp {axis}": scipy.special.logsumexp(a, axis) for axis in axes}
        out["biased"] = scipy.special.logsumexp(a + bias[..., None, :], -1)
    out["columns"] = np.lexsort((-a, ~np.isnan(a)), axis=-1)[..., :k]
    out["values"] = np.take_along_axis(a, out["columns"], -1)
    return out


def check(build, matrix, axes, bias, k=3):
    found = run(lambda: reductions(build(), axes, bias, k))
    for name, want in reductions(matrix, axes, bias, k).items():
        assert found[name].shape == want.shape and found[name].dtype == want.dtype, name
        np.testing.assert_allclose(found[name], want, rtol=1e-12, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(3))
def test_random_nestings(seed, x64):
    zoo = Zoo(np.random.default_rng(seed))
    check(*zoo.nested((), 4, 6, depth=2), [seed - 1], zoo.normal(6))


@pytest.mark.full(optimized=False)
def test_every_kind_of_axis_on_a_mixed_repeated_batch(x64, rng):
    a, d = rng.integers(-2, 3, (2, 4, 4)) * 1.0, np.array([-1.0, 0, 2, 0])
    build = lambda: so.repeat(so.stack([a[0], so.Diagonal(d), a[1]]), 2)
    matrix = np.stack([[a[0], np.diag(d), a[1]]] * 2)
    check(build, matrix, [1, 2, None, (1, 3)], rng.normal(size=(5, 1, 3, 4)))
    expected = scipy.special.logsumexp(matrix + d[:3, None, None], 1)
    assert_close(run(lambda: build().logsumexp(1, d[:3])), expected, 1e-12)


@pytest.mark.full(optimized=False)
def test_ties_nan_and_infinities_beside_the_zeros_of_blocks(x64):
    inf, nan = np.inf, np.nan
    wide = np.array([[-1, -inf, -inf], [0, -0.0, 2], [1, nan, -nan], [inf, 1, inf]])
    d = np.array([0, -1, nan, 3.0])
    build = lambda: so.block_diag(wide, so.Zero(1, 0), so.Diagonal(d), so.Zero(1, 1), wide)
    matrix = scipy.linalg.block_diag(wide, np.zeros((1, 0)), np.diag(d), [[0]], wide)
    check(build, matrix, [0, 1], np.array([0, -inf, 0, 1, 800, 2, -inf, 0, 0, 1, 0]), k=11)


@pytest.mark.full(optimized=False)
def test_scaled_and_summed_kernels_and_their_gradients(x64, rng):
    x, y, s, t, bias = (rng.normal(size=size) for size in [(5, 2), (7, 2), 5, 7, 5])

    def lazy(c):
        first = so.Kernel(so.kernels.RBF(c), x, y)
        return (-first / c + so.Kernel(lambda a, b: jnp.sin(a - 2 * b), c * s, t)).T

    check(lambda: lazy(2.0), (np.sin(2 * s[:, None] - 2 * t) - rbf(x, y, 2) / 2).T, [0], bias)

    def gradients():
        ours = lambda c, b: lazy(c).logsumexp(1, b).sum() + lazy(c).min(0).sum()
        dense = lambda c, b: jax.nn.logsumexp(lazy(c).to_dense() + b[None], 1).sum()
        theirs = lambda c, b: dense(c, b) + lazy(c).to_dense().min(0).sum()
        return [jnp.hstack(jax.grad(f, (0, 1))(2.0, bias)) for f in (ours, theirs)]

    assert_close(*run(gradients), 1e-12)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("kind", ["chunks", "blocks"])
def test_gradients_with_masked_columns(kind, x64, rng):
    n = 1100 if kind == "chunks" else 6
    v, bias = rng.normal(size=(2, n))
    bias[1] = -np.inf

    def build(v):
        if kind == "chunks":
            return so.Diagonal(v) @ so.Toeplitz(v, v**2) @ so.Diagonal(jnp.cos(v))
        return so.block_diag(so.Diagonal(v[:2]), so.kron(so.Identity(2), v[2:].reshape(2, 2)))

    def ours(v, bias):
        return build(v).logsumexp(1, bias) @ v + build(v).max(1) @ v

    def theirs(v, bias):
        a = (
            build(v).to_dense()
            if kind == "blocks"
            else v[:, None] * so.Toeplitz(v, v**2).to_dense() * jnp.cos(v)[None]
        )
        return jax.nn.logsumexp(a + bias[None], 1) @ v + a.max(1) @ v

    both = lambda *args: [jax.value_and_grad(f, (0, 1))(*args) for f in (ours, theirs)]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-11), *run(both, v, bias))


@pytest.mark.full(optimized=False)
def test_huge_diagonals_and_blocks_take_linear_time():
    n = 50_000

    def results(d):
        op = so.block_diag(so.Diagonal(d), so.block_diag(so.repeat(-jnp.ones((2, 2)), n // 2)))
        return op.logsumexp(0), op.argmin(1)

    d = np.linspace(1, 2, n, dtype=np.float32)
    logs, columns = run(results, d)
    assert_close(logs[:n], np.log(np.exp(d) + 2 * n - 1), 1e-6)
    assert columns[:3].tolist() == [1, 0, 0] and columns[-1] == 2 * n - 2


def test_gradients_take_linear_memory():
    n = 50_000

    def loss(x):
        ops = so.Kernel(so.kernels.RBF(), x) / 0.1, so.LowRank(x)
        return sum(op.logsumexp(1).sum() + op.max(0).sum() for op in ops)

    lowered = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((n, 2), jnp.float32))
    memory = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    assert memory.temp_size_in_bytes < 4 * n * n / 50


def test_sinkhorn_k_means_and_nearest_neighbours(rng):
    x, y = (
        rng.uniform(size=(40, 2)).astype(np.float32),
        rng.uniform(size=(30, 2)).astype(np.float32),
    )
    distances = scipy.spatial.distance.cdist(x, y, "sqeuclidean")

    def algorithms(x, y):
        cost = so.Kernel(squared, x, y)

        def sinkhorn(_, duals):
            f = -np.log(40) - (-cost / 0.05).logsumexp(1, bias=duals[1])
            return f, -np.log(30) - (-cost / 0.05).logsumexp(0, bias=f)

        def lloyd(_, centres):
            members = jax.nn.one_hot(so.Kernel(squared, x, centres).argmin(1), 3)
            return jnp.matmul(members.T, x, precision="highest") / members.sum(0)[:, None]

        duals = jax.lax.fori_loop(0, 200, sinkhorn, (jnp.zeros(40), jnp.zeros(30)))
        return duals, jax.lax.fori_loop(0, 10, lloyd, x[:3]), (-cost).top_k(4)[1]

    (f, g), centres, neighbours = run(algorithms, x, y)
    plan = np.exp(f[:, None] + g[None] - distances / 0.05)
    assert_close(plan.sum(1), np.full(40, 1 / 40), 1e-4)
    assert_close(plan.sum(0), np.full(30, 1 / 30), 1e-4)
    assert_close(centres, scipy.cluster.vq.kmeans2(x, x[:3], 10, minit="matrix")[0], 1e-5)
    np.testing.assert_array_equal(neighbours, scipy.spatial.KDTree(y).query(x, 4)[1])


def test_types_empty_axes_and_bad_arguments():
    ones = so.Dense(jnp.zeros((1, 1024), jnp.bfloat16)).logsumexp(1)
    assert ones.dtype == jnp.bfloat16 and abs(float(ones[0]) - np.log(1024)) < 0.02
    empty, op = so.Zero(2, 0), so.Dense(np.ones((2, 3)))
    assert empty.logsumexp(1).tolist() == [-np.inf] * 2 and empty.max(0).shape == (0,)
    for call, error, message in [
        (lambda: empty.argmin(1), ValueError, "axis 1 of shape .* is empty"),
        (lambda: op.max(2), ValueError, "out of bounds"),
        (lambda: op.max((1, -1)), ValueError, "each axis once"),
        (lambda: op.argmax((0, 1)), TypeError, "axis must be an integer"),
        (lambda: op.top_k(4), ValueError, "at most the 3 columns"),
        (lambda: op.top_k(-1), ValueError, "k must be at least 0"),
        (lambda: op.logsumexp(0, np.ones(3)), ValueError, r"bias must .* got shape \(3,\)"),
        (lambda: op.logsumexp(None, 1.0), ValueError, "one integer"),
        (lambda: so.Identity(10**5).argmax(), ValueError, "does not fit in int32"),
        (lambda: so.Identity(10**5)[None].max(0), MemoryError, "37.3 GiB"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.full(optimized=False)
def test_a_ragged_kernel_reduces_each_member(x64, rng):
    xs, ys = ([rng.normal(size=n) for n in sizes] for sizes in ([2, 0, 3, 1], [3, 2, 1, 0]))
    x, y = so.Ragged.from_list(xs, capacity=8), so.Ragged.from_list(ys, capacity=7)

    def results(x, y):
        op = so.Kernel(squared, x, y)
        loss = lambda s: so.ragged.sum(so.Kernel(squared, s * x, y).max(2))[0]
        return op.logsumexp(2, y), op.argmin(1), op.top_k(2)[1], jax.grad(loss)(1.0)

    *found, gradient = run(results, x, y)
    for logs, nearest, best, a, b in zip(*(r.to_list() for r in found), xs, ys, strict=True):
        cost = (a[:, None] - b) ** 2
        np.testing.assert_allclose(logs, np.logaddexp.reduce(cost + b, 1))
        np.testing.assert_array_equal(nearest, cost.argmin(0) if len(a) else [-1] * len(b))
        order = np.pad(np.argsort(-cost, 1), ((0, 0), (0, 2)), constant_values=-1)
        np.testing.assert_array_equal(best, order[:, :2])
    farthest = ys[0][np.abs(xs[0][:, None] - ys[0]).argmax(1)]
    assert_close(gradient, 2 * (xs[0] - farthest) @ xs[0], 1e-12)
    with pytest.raises(ValueError, match="matrix axes"):
        so.Kernel(squared, x, y).max(0)
