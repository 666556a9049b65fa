"""Data sharded by row on Explicit axes, in a second process that has two CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops import ragged
from structops.gp._draws import by_cholesky
from structops.kernels._engine import loop, products
from tests.devices import process_with

_rng = np.random.default_rng(0)
_roots = _rng.normal(size=(4, 3, 3))
DATA = {
    "a": _roots @ _roots.mT + np.eye(3),
    "b": _rng.normal(size=(4, 3)),
    "m": np.eye(8) + 0.5,
    "x": _rng.normal(size=(8, 2)),
    "xs": _rng.normal(size=(4, 3, 2)),
    "t": np.sort(_rng.uniform(0, 50, 600)),
    "y": _rng.normal(size=8),
    "lengths": np.array([1, 4, 0, 2]),
}


def rbf(w, x):
    return so.Kernel(so.kernels.RBF(w), x)


def own(w, x):
    k = lambda p, q: jnp.exp(-jnp.sum(jnp.ones(2) * jax.nn.relu(w) * (p - q) ** 2))
    return so.Kernel(k, x)


def likelihood(op, y, **options):
    return sum(so.inv_quad_logdet(op.add_diagonal(0.1), y, **options))


def segments(values, lengths=DATA["lengths"]):
    return so.Ragged.from_lengths(values, lengths, max_length=4)


def reductions(w, y, lengths):
    r = segments(w * y, lengths)
    return [f(r) for f in (ragged.mean, ragged.sum, ragged.var, ragged.prod, ragged.argmax)]


def transforms(w, y, lengths):
    r = segments(y, lengths) * w
    found = ragged.softmax(r), ragged.cumsum(r), ragged.sort(r), r.map(jnp.sin)
    carry = ragged.scan(lambda c, v: (w * c + v, None), 0.0, r)[0]
    return [s.values for s in found], carry, r.to_padded()[0], ragged.max(r, empty=0)


def layout(w, y, lengths):
    r = segments(w * y, lengths)
    return r[:, : lengths - 1].values, r.positions.values.astype(float), r.offsets.astype(float)


def structures(w, m, x, y):
    ops = (
        so.Dense(w * m) + so.Diagonal(y),
        so.LowRank(w * x).add_diagonal(y),
        so.Toeplitz(w * y),
        so.kron(w * x, so.Identity(1)) @ so.Dense(x).T,
        so.block_diag(so.Diagonal(w * y), so.Dense(m))[4:12, 4:12],
        so.Function(lambda v: w * jnp.cumsum(v), (8, 8)),
    )
    return [(op @ y, y @ op, op.diagonal()) for op in ops]


def series(w, t):
    op = so.Kernel(so.kernels.Matern32(w), t)
    return likelihood(op, jnp.sin(t)), op @ jnp.cos(t)


def process(w, x, y):
    gp = so.GaussianProcess(so.kernels.RBF(w), x, 0.1 + y**2, mask=y > -1)
    posterior = gp.condition(y)
    return gp.log_prob(y), posterior.mean(x / 2), posterior.variance(x / 2)


def processes(w, xs, b):
    gp = so.GaussianProcess(so.kernels.RBF(w), xs, 0.1, mean=lambda point: w * point[0])
    return gp.log_prob(b), so.GaussianProcess(so.kernels.RBF(w), xs, 0.1).log_prob(b)


CG = {"solver": so.CG(rtol=1e-10)}
CASES = {
    "vmap of solve": lambda w, a, b: jax.vmap(so.solve)(w * a, b),
    "batched logdet": lambda w, a: so.logdet(so.psd(w * a)),
    "likelihood": lambda w, x, y: likelihood(rbf(w, x), y),
    "mean": lambda w, y: ragged.mean(segments(w * y)),
    "vmap over a batch": lambda w, a, b: jax.vmap(so.solve)(so.Dense(w * a), b),
    "batched solve": lambda w, a, b: so.solve(so.Dense(a).add_diagonal(w), b[..., None]),
    "batched products": lambda w, a, b: (
        (so.Dense(a) * w).matvec(b) + (so.Dense(a)[1] @ b.sum(0))[None]
    ),
    "kept": lambda w, a, b: so.factorize(w * a).solve(b[..., None]) + so.sqrt(a) @ b[..., None],
    "kernel": lambda w, x, y: (rbf(w, x) @ y, rbf(w, x).to_dense(), rbf(w, x).logsumexp(1, y)),
    "cg": lambda w, x, y: likelihood(rbf(w, x), y, key=jax.random.key(0), **CG),
    "state space": series,
    "own kernel": lambda w, x, y: (likelihood(own(w, x), y), own(w, x) @ y),
    "batch of kernels": lambda w, xs, b: so.solve(rbf(w, xs).add_diagonal(0.1), b[..., None]),
    "vmap of kernels": lambda w, xs, b: jax.vmap(
        lambda x, y: (likelihood(rbf(w, x), y), rbf(w, x) @ y)
    )(xs, b),
    "vmap of own kernels": lambda w, xs, b: jax.vmap(lambda x, y: likelihood(own(w, x), y))(xs, b),
    "process": process,
    "processes": processes,
    "structures": structures,
    "reductions": reductions,
    "transforms": transforms,
    "layout": layout,
    "band": lambda w, y: so.logdet(so.psd(so.Banded([3 + w * y**2, -1.0, -1.0], [0, 1, -1]))),
    "ragged kernel": lambda w, x, y: (
        likelihood(rbf(w, segments(x)), segments(y)),
        (rbf(w, segments(x)) @ segments(y)).values,
    ),
}
QUICK = ("vmap of solve", "batched logdet", "mean")


@pytest.fixture(scope="module")
def worker():
    with process_with(devices=2) as pool:
        yield pool


def _mesh():
    return jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))


def _compare(name, compiles):
    fn = CASES[name]
    args = [DATA[name] for name in fn.__code__.co_varnames[1 : fn.__code__.co_argcount]]

    def total(*args):
        found = fn(*args)
        return sum(jnp.sum(leaf**2, dtype=float) for leaf in jax.tree.leaves(found)), found

    call = jax.jit(jax.value_and_grad(total, has_aux=True)) if compiles else fn
    expected = call(1.3, *map(jnp.asarray, args))
    with jax.set_mesh(_mesh()):
        found = call(1.3, *jax.device_put(args, jax.P("rows")))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-7, 1e-10), found, expected)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in CASES]
)
def test_values_and_gradients_are_those_on_one_device(worker, name):
    worker.submit(_compare, name, True).result()


@pytest.mark.full
@pytest.mark.parametrize("name", [*QUICK, "likelihood", "batched solve", "kernel"])
def test_without_jit(worker, name):
    worker.submit(_compare, name, False).result()


def _layout_and_failure():
    with jax.set_mesh(_mesh()):
        a, m, y = jax.device_put([DATA["a"], DATA["m"], DATA["y"]], jax.P("rows"))
        assert jax.typeof(so.logdet(a)).sharding.spec == jax.P("rows")
        assert jax.typeof(so.Dense(m) @ y).sharding.spec == jax.P(None)
        text = jax.jit(lambda a: so.Dense(a) @ a).lower(a).compile().as_text()
        assert "all-gather" not in text
        singular = jax.device_put(DATA["a"] * [[[1]], [[1]], [[1]], [[0]]], jax.P("rows"))
        with pytest.raises(RuntimeError, match="singular"):
            jax.jit(jax.vmap(so.logdet))(singular).block_until_ready()
        found = np.asarray(jax.jit(so.unchecked(so.logdet))(singular))
        assert np.isnan(found).tolist() == [False, False, False, True]


@pytest.mark.full
def test_a_batch_stays_divided_and_a_failure_on_one_device_raises(worker):
    worker.submit(_layout_and_failure).result()


def _skipping_product(w, x, y, index):
    return jnp.sum((rbf(w, x) @ y) ** 2)


def _taking(w, x, y, index):
    return jnp.sum(ragged.take(segments(w * y[:8]), segments(index, [2, 1, 0, 1])).values ** 3)


def _drawing(w, x, y, index):
    return jnp.sum(by_cholesky(rbf(w, x[:8]), y[:8, None]) ** 2)


def _members_on_devices(loss, how):
    """Each device has points and indices of its own, and shares the parameter and the values."""
    rng, mesh = np.random.default_rng(0), _mesh()
    x, y = rng.uniform(0, 40, (2, 100)), rng.normal(size=100)
    index = np.array([[0, 0, 3, 1], [0, 0, 2, 0]])
    mapped = jax.vmap(lambda w, x, index: loss(w, x, y, index), (None, 0, 0))
    step = lambda fn: jax.jit(jax.value_and_grad(lambda *args: fn(*args).sum()))
    expected, rows = step(mapped)(0.3, x, index), jax.P("rows")
    if how == "shard_map":
        mapped = jax.shard_map(mapped, in_specs=(jax.P(), rows, rows), out_specs=rows)
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch, jax.set_mesh(mesh):
        patch.setattr(products, "_MIN_SORTED", 0)
        patch.setattr(products, "_MIN_TRIANGLE", 0)
        patch.setattr(loop, "CPU_AREA", 32**2)
        found = step(mapped)(0.3, *jax.device_put((x, index), rows))
    jax.clear_caches()
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.full(optimized=False)
@pytest.mark.parametrize(
    ("loss", "how"),
    [
        (_skipping_product, "vmap"),
        *((f, "shard_map") for f in (_skipping_product, _taking, _drawing)),
    ],
)
def test_members_that_share_a_parameter(worker, loss, how):
    worker.submit(_members_on_devices, loss, how).result()
