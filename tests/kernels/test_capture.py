"""A user's function is captured whole: its arrays, its derivatives, and its source."""

import functools
import io
import pickle
import types

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import structops as so
from tests.kernels.helpers import assert_close, naive

pytestmark = pytest.mark.usefixtures("small_tiles")

X = np.array([[0.0, 1.0], [0.5, 0.2], [0.0, 1.0]], np.float32)

PLACES = {
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda p: lax.cond(p.sum() > 9, lambda p: 2 * f(p), f, p),
    "scan": lambda f: lambda p: lax.scan(lambda c, t: (c + t, f(c + t)), p, jnp.zeros(2))[1][1],
    "while": lambda f: (
        lambda p: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(p)), (0, 0 * f(p)))[1]
    ),
    "deep": lambda f: jax.checkpoint(PLACES["scan"](PLACES["cond"](f))),
}


def jitted(place, c):
    w = jnp.array([c, 2 * c])
    scaled = PLACES[place](jax.jit(lambda p: p * w))
    return lambda a, b: jnp.exp(-jnp.sum(scaled(a - b) ** 2))


def scalar(kind, c):
    s = np.array(c)
    holder = types.SimpleNamespace(values={"s": s})
    direct = lambda a, b, s=s: s * jnp.exp(-jnp.sum((a - b) ** 2))
    return {
        "default": direct,
        "derived": lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / (2 * s**2)),
        "attribute": lambda a, b: direct(a, b, holder.values["s"]),
        "nested": jax.checkpoint(jax.jit(lambda a, b: direct(a, b))),
    }[kind]


BUILDERS = {place: functools.partial(jitted, place) for place in PLACES} | {
    kind: functools.partial(scalar, kind) for kind in ("default", "derived", "attribute", "nested")
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_file_brings_every_array(build):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, so.Kernel(build(0.7), X))
    file.seek(0)
    loaded = so.load(file, so.Kernel(build(1.0), X))
    assert loaded.k.program.late == 1
    assert_close(loaded.to_dense(), jax.jit(lambda: naive(build(0.7), X, X))(), 1e-6)


def test_gradients_reach_late_arrays():
    found = jax.jit(jax.grad(lambda op: op.sum()))(so.Kernel(jitted("deep", 0.7), X))
    squares = (X[:, None] - X) ** 2
    w = np.array([0.7, 1.4])
    expected = np.einsum("ij,ijd->d", np.exp(-squares @ w**2), -2 * w * squares)
    assert_close(found.k.arrays[-1], expected, 1e-5)


def test_late_arrays_group_blocks_as_in_version_1():
    blocks = so.block_diag(*(so.Kernel(scalar("default", c), X) for c in (1.0, 2.0, 1.0)))
    assert [len(group) for group in blocks.blocks.groups] == [2, 1]


def test_a_scalar_that_python_needs_stays_in_the_program():
    count, scale = np.array(2), np.array(0.5)
    op = so.Function(lambda v: scale * jnp.tile(v, int(count)), (4, 2))
    assert [float(leaf) for leaf in op._function.arrays] == [0.5]


def refusing(slope):
    f = jax.custom_jvp(lambda a, s: a * s)

    @functools.partial(f.defjvp, symbolic_zeros=True)
    def _(primals, tangents):
        if not isinstance(tangents[1], SymbolicZero):
            raise NotImplementedError
        return f(*primals), slope * tangents[0]

    return lambda a, b: f(a - b, 1.0)


def test_rules_with_symbolic_zeros_keep_their_own_gradients():
    for slope in (2.0, 3.0):
        total = lambda x, k=refusing(slope): so.Kernel(k, x, jnp.ones(1)).sum()  # noqa: B008
        np.testing.assert_allclose(jax.grad(total)(jnp.zeros(2)), slope)
    kinds = [jax.tree.structure(so.Kernel(refusing(2.0), X[0])) for _ in range(2)]
    assert kinds[0] == kinds[1]


def smooth(a, b):
    return jax.nn.softplus(so.kernels.Matern32(0.5)(a, b))


def test_pickles():
    w = jnp.array([1.0, 2.0])
    mapped = jax.vmap(lambda s: so.Kernel(lambda a, b: s * (a @ b), X))(w)
    for dumps, op in [
        (pickle.dumps, so.Kernel(smooth, X).T),
        (pickle.dumps, so.Function(jnp.cumsum, (3, 3))),
        (cloudpickle.dumps, jax.tree.map(lambda a: 2 * a, so.Kernel(lambda a, b: a @ (w * b), X))),
        (cloudpickle.dumps, so.Kernel(scalar("derived", 0.5), X)),
        (cloudpickle.dumps, mapped),
    ]:
        again = pickle.loads(dumps(op))
        assert eqx.tree_equal(again, op)
        assert_close(again.to_dense(), op.to_dense(), 0)


def test_a_function_that_has_changed_does_not_pickle():
    scale = 1.0
    op = so.Kernel(lambda a, b: scale * (a @ b), X)
    scale = 2.0
    with pytest.raises(TypeError, match="has changed"):
        cloudpickle.dumps(op)


@pytest.mark.full(optimized=False)
def test_no_traced_value_is_kept():
    with jax.checking_leaks():
        op = jax.jit(lambda s: so.Kernel(lambda a, b: s * jnp.sqrt(a @ b), X))(2.0)
    assert op.shape == (3, 3)


def matern(a, b, norm=jnp.linalg.norm, scale=1.0):
    r = 5**0.5 * norm((a - b) / scale)
    return (1 + r + r**2 / 3) * jnp.exp(-r)


def two_roots(a, b):
    s = lambda: jnp.sum((a - b) ** 2)
    return (1 + jnp.sqrt(5 * s()) + 5 * s() / 3) * jnp.exp(-(5**0.5) * jnp.sqrt(s()))


SPELLINGS = {
    "norm": matern,
    "power": functools.partial(matern, norm=lambda d: jnp.sum(d**2) ** 0.5),
    "checkpoint": functools.partial(matern, norm=jax.checkpoint(jnp.linalg.norm)),
    "two roots": two_roots,
}
SPELLED = [
    pytest.param(k, id=name, marks=() if name == "norm" else pytest.mark.full)
    for name, k in SPELLINGS.items()
]


def derivatives():
    """The slope in `a[0]`, and the mixed derivative in `a[0]` and `b[0]`, in closed form."""
    d = (X[:, None] - X).astype(float)
    r = 5**0.5 * np.linalg.norm(d, axis=-1)
    slope = -5 / 3 * (1 + r) * np.exp(-r) * d[..., 0]
    return slope, 5 / 3 * (1 + r - 5 * d[..., 0] ** 2) * np.exp(-r)


def moved(k, s, t):
    step = np.float32([[1, 0]])
    return so.Kernel(k, X + s * step, X + t * step).to_dense()


@pytest.mark.parametrize("k", SPELLINGS.values(), ids=SPELLINGS)
def test_derivatives_of_the_operator_where_points_coincide(k):
    first = jax.jacfwd(functools.partial(moved, k))
    found = jax.jit(lambda: (first(0.0, 0.0), jax.jacfwd(first, 1)(0.0, 0.0)))()
    assert_close(found, derivatives(), 1e-5)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize("k", SPELLED)
def test_derivatives_inside_the_function_where_points_coincide(k):
    first = lambda a, b: jax.grad(k)(a, b)[0]
    second = lambda a, b: jax.grad(first, 1)(a, b)[0]
    slope, mixed = derivatives()
    assert_close([so.Kernel(f, X, X).to_dense() for f in (first, second)], [slope, mixed], 1e-5)
    outer = jax.grad(lambda t: moved(first, 0.0, t).sum())
    assert_close(jax.jit(outer)(0.0), mixed.sum(), 1e-5)


@pytest.mark.full
def test_a_derivative_kernel_has_a_gradient_in_its_lengthscale():
    def variance(scale):
        k = functools.partial(matern, scale=scale)
        return so.Kernel(lambda a, b: jax.jacfwd(jax.grad(k), 1)(a, b)[0, 0], X).trace() / 3

    assert_close(jax.jit(jax.value_and_grad(variance))(2.0), (5 / 12, -5 / 12), 1e-5)


@pytest.mark.parametrize("place", ["cond", "scan"])
def test_a_root_inside_control_flow(place):
    k = functools.partial(matern, norm=PLACES[place](jnp.linalg.norm))
    first = jax.jacfwd(functools.partial(moved, k))
    slope, mixed = jax.jit(lambda: (first(0.0, 0.0), jax.jacfwd(first, 1)(0.0, 0.0)))()
    assert_close(slope, derivatives()[0], 1e-5)
    assert np.isnan(mixed[0, 2])


@pytest.mark.full(optimized=False)
def test_real_poles_and_kinks_stay():
    distance = lambda a, b: jnp.linalg.norm(a - b)
    entry = lambda k: so.Kernel(k, X).to_dense()[0, 2]
    assert entry(lambda a, b: 0.5 / distance(a, b)) == np.inf
    assert entry(lambda a, b: jnp.exp(-(0.5 / distance(a, b)))) == 0
    rough = jax.jacfwd(jax.grad(lambda a, b: jnp.exp(-distance(a, b))), 1)
    assert np.isnan(entry(lambda a, b: rough(a, b)[0, 0]))
    potential = jax.jacfwd(lambda a, b: -jnp.log(distance(a, b)))
    assert np.isnan(entry(lambda a, b: potential(a, b)[0]))
