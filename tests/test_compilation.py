"""No call without `jit` compiles twice for the same shapes."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops import kernels, ragged

pytestmark = pytest.mark.usefixtures("quick_compile")

N = 6
# Special methods that Python and Equinox call on a class's behalf, and no program does.
MACHINERY = {"__new__", "__init__", "__init_subclass__", "__check_init__", "__reduce__"}

EXEMPT = {
    "data": "a namespace: the loader computes on the host",
    "gp": "a namespace of `GaussianProcess` and the types of its results",
    "interop": "a namespace: its adapters call the functions that are covered here",
    "stochastic": "a namespace: it traces the caller's function on every call",
    "testing": "a namespace of checks for tests",
    "plot": "it draws on the host what `to_dense` and indexing give",
    "load": "it reads a file on the host",
    "save": "it writes a file on the host",
    **dict.fromkeys(["kernels", "ragged"], "a namespace whose names are covered one by one"),
    "linalg": "a namespace of the functions that are covered here, and of their results' types",
    "Operator": "abstract: its methods are covered one by one",
    "ragged.Ragged": "the same as `Ragged`",
}


class Inputs:
    """Arguments whose shapes are always the same, and whose values depend on the seed."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, self.scale = seed, 1.0 + seed / 4
        self.x, self.y = rng.normal(size=(N, 2)).astype("f"), rng.normal(size=N).astype("f")
        self.a = self.x @ self.x.T + np.eye(N, dtype="f")
        self.lengths = np.roll([1, 2, 3], seed)
        self.index = rng.permutation(N)[:3]

    def series(self, values):
        return so.Ragged.from_lengths(values, self.lengths, max_length=3)

    @functools.cached_property
    def r(self):
        return self.series(self.y)

    @functools.cached_property
    def op(self):
        return so.Kernel(kernels.RBF(self.scale), self.x).add_diagonal(self.scale)

    @functools.cached_property
    def inverse(self):
        """Its products are solves, which JAX traces anew unless they are inside `jit`."""
        return so.inv(self.op)

    @functools.cached_property
    def sparse(self):
        return so.Sparse(self.a.ravel(), *np.indices((N, N)).reshape(2, -1), (N, N))

    @functools.cached_property
    def gps(self):
        return so.Kernel(kernels.RBF(self.scale), self.series(self.x)).add_diagonal(self.scale)


def step(total, value):
    return total + value, total


def used(op):
    return op @ np.ones(op.shape[-1], "f")


def factorised(op, y):
    f = so.factorize(op)
    return f.solve(y), f.logdet(), f.inv_quad(y)


def kernel_call(name):
    def call(s):
        matrix, x = jnp.reshape(s.scale, (1, 1)), s.y * 0 if name == "Coregion" else s.y
        arguments = {
            "Matern": [s.scale],
            "Coregion": [matrix],
            "StateSpace": [lambda gap: jnp.exp(-gap * matrix), matrix, matrix[0]],
        }
        kind = getattr(kernels, name)
        k = kind(*arguments[name]) if name in arguments else kind(variance=s.scale)
        return k(x[0], x[1]), used(so.Kernel(k, x))

    return call


def on_ragged(name, *args):
    return lambda s: getattr(ragged, name)(s.r, *args)


def method(name, *args):
    return lambda s: getattr(s.inverse, name)(*args)


REDUCTIONS = ["argmax", "argmin", "logsumexp", "max", "mean", "min", "prod", "std", "sum", "var"]
TRANSFORMS = ["cumsum", "log_softmax", "softmax", "sort"]
ONE_DEVICE = lambda: jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))

CALLS = {
    "Banded": lambda s: used(so.Banded([s.y, s.y[1:]], [0, 1])),
    "Dense": lambda s: used(so.Dense(s.a)),
    "Diagonal": lambda s: used(so.Diagonal(s.y)),
    "Function": lambda s: used(so.Function(lambda v: jnp.cumsum(v * s.y), (N, N))),
    "GaussianProcess": lambda s: so.GaussianProcess(kernels.RBF(), s.x, noise=0.1).log_prob(s.y),
    "Identity": lambda s: used(so.Identity(N)),
    # A function closes over an array here. A Python or NumPy number would be part of its program.
    "Kernel": lambda s: used(so.Kernel(lambda a, b: jnp.exp(-((a - b) ** 2)) * s.y @ s.y, s.y)),
    "LowRank": lambda s: used(so.LowRank(s.x)),
    "Sparse": lambda s: used(so.Sparse(s.y[:3], s.index, s.index[::-1], (N, N))),
    "Toeplitz": lambda s: used(so.Toeplitz(s.y)),
    "Triangular": lambda s: used(so.Triangular(s.a)),
    "Zero": lambda s: used(so.Zero(N, N)),
    "Ragged": lambda s: (s.r.to_padded(), (s.r * s.r).map(jnp.sin), s.r.with_values(s.x)),
    "block": lambda s: used(so.block([[s.op, s.a], [s.a, s.inverse]])),
    "block_diag": lambda s: used(so.block_diag(s.op, s.inverse, s.a)),
    "concatenate": lambda s: used(so.concatenate([s.op, s.a], axis=0)),
    "gauss_newton": lambda s: used(so.gauss_newton(lambda v: s.a @ v, jax.nn.logsumexp, s.y)),
    "hessian": lambda s: so.hessian(lambda p: jnp.sum(p["y"] ** 3), {"y": s.y}) @ {"y": s.y},
    "jacobian": lambda s: used(so.jacobian(lambda v: jax.nn.relu(s.a @ v), s.y)),
    "gram": lambda s: used(so.gram(s.inverse)),
    "kron": lambda s: used(so.kron(s.inverse, s.a)),
    "psd": lambda s: used(so.psd(s.a)),
    "repeat": lambda s: used(so.repeat(s.inverse, 2)),
    "shard": lambda s: used(so.shard(s.op, ONE_DEVICE())),
    "stack": lambda s: used(so.stack([s.inverse, so.Dense(s.a)])),
    "vmap": lambda s: so.vmap(lambda op: op @ s.y)(so.stack([s.inverse, s.inverse])),
    "solve": lambda s: so.solve(s.op, s.y),
    "logdet": lambda s: so.logdet(s.op),
    "inv_quad_logdet": lambda s: so.inv_quad_logdet(s.op, s.y),
    "factorize": lambda s: factorised(s.op, s.y),
    "inv": lambda s: s.inverse @ s.y,
    "sqrt": lambda s: used(so.sqrt(s.op)),
    "cholesky": lambda s: used(so.cholesky(s.op)),
    "eigh": lambda s: so.eigh(s.op),
    "trace": lambda s: so.trace(s.inverse, jax.random.key(s.seed), 2),
    "diagonal": lambda s: so.diagonal(s.inverse, jax.random.key(s.seed), 2),
    "svd": lambda s: so.svd(s.op),
    "lstsq": lambda s: so.lstsq(s.op, s.y, s.scale),
    "matrix_function": lambda s: used(so.matrix_function(jnp.log, s.op)),
    "expm": lambda s: used(so.expm(s.op)),
    "explain": lambda s: so.explain(s.op),
    "neighbors": lambda s: so.neighbors(s.x, 2, jax.random.key(s.seed)),
    "unchecked": lambda s: so.unchecked(so.solve)(s.op, s.y),
    "vecchia": lambda s: used(so.vecchia(s.op, so.neighbors(s.x, 2))),
    "Cholesky": lambda s: so.solve(s.a, s.y, solver=so.Cholesky()),
    "LU": lambda s: so.solve(s.a, s.y, solver=so.LU()),
    "CG": lambda s: used(so.inv(so.psd(s.a), solver=so.CG())),
    "SparseCholesky": lambda s: so.logdet(s.sparse, solver=so.SparseCholesky(s.sparse)),
    "laplace": lambda s: so.laplace(lambda f: s.y * f - jnp.exp(f), covariance=s.op).log_prob,
    "GMRES": lambda s: so.solve(s.a, s.y, solver=so.GMRES()),
    **{f"kernels.{name}": kernel_call(name) for name in kernels.__all__},
    **{f"ragged.{name}": on_ragged(name) for name in REDUCTIONS + TRANSFORMS},
    "ragged.Nested": lambda s: ragged.Nested.from_list([[s.y[:2], s.y[2:]]]).group(s.y[:2]),
    "ragged.attention": lambda s: ragged.attention(*[s.series(s.x[:, None])] * 3),
    "ragged.broadcast": lambda s: ragged.broadcast(s.y[:3], s.r),
    "ragged.concatenate": lambda s: ragged.concatenate([s.r, s.r]),
    "ragged.convolve": lambda s: ragged.convolve(s.r, s.y[:3]),
    "ragged.equal": lambda s: ragged.equal(s.r, s.r),
    "ragged.quantile": on_ragged("quantile", 0.5),
    "ragged.scan": lambda s: ragged.scan(step, np.float32(s.scale), s.r),
    "ragged.scatter": lambda s: ragged.scatter(s.r, s.series(np.zeros(N, int)), s.r),
    "ragged.shift": on_ragged("shift", 1),
    "ragged.take": lambda s: ragged.take(s.r, s.series(np.zeros(N, int))),
    "ragged.top_k": on_ragged("top_k", 1),
    **{f"Operator.{name}": method(name) for name in ["to_dense", "diagonal", "trace", "__array__"]},
    **{
        f"Operator.{name}": method(name, 1)
        for name in ["sum", "logsumexp", "max", "min", "argmax", "argmin", "top_k"]
    },
    "Operator.T": lambda s: used(s.inverse.T),
    "Operator.mT": lambda s: used(s.inverse.mT),
    "Operator.add_diagonal": lambda s: used(s.inverse.add_diagonal(s.scale)),
    "Operator.matvec": lambda s: s.inverse.matvec(s.y),
    "Operator.__matmul__": lambda s: (s.inverse @ s.x, used(s.inverse @ s.op)),
    "Operator.__rmatmul__": lambda s: s.y @ s.inverse,
    "Operator.__getitem__": lambda s: (
        s.inverse[s.seed, 1 + s.seed],
        s.inverse[s.seed],
        s.inverse[s.index, s.index[::-1]],
        used(s.inverse[s.index][:, 1:4]),
    ),
    "Operator.__iter__": lambda s: list(s.inverse),
    "Operator.__add__": lambda s: used(s.inverse + s.op),
    "Operator.__radd__": lambda s: used(s.a + s.inverse),
    "Operator.__sub__": lambda s: used(s.inverse - s.op),
    "Operator.__rsub__": lambda s: used(s.a - s.inverse),
    "Operator.__neg__": lambda s: used(-s.inverse),
    "Operator.__mul__": lambda s: used(s.inverse * s.op),
    "Operator.__rmul__": lambda s: used(s.scale * s.inverse),
    "Operator.__truediv__": lambda s: used(s.inverse / s.scale),
    **{
        f"Operator.{name}": lambda s, name=name: getattr(s.inverse, name)
        for name in ["shape", "batch_shape", "ndim", "is_psd", "is_symmetric"]
    },
    "Operator.__len__": lambda s: len(s.inverse),
    "Operator.__repr__": lambda s: (repr(s.inverse), s.inverse._repr_html_()),
}

# Other routes through the same names.
ROUTES = {
    "a gradient": lambda s: jax.grad(lambda y: y @ (s.inverse @ y))(s.y),
    "a ragged kernel": lambda s: (s.gps @ s.r, s.gps.diagonal(), s.gps.sum(1), s.gps.max(2)),
    "ragged solves": lambda s: (so.inv_quad_logdet(s.gps, s.r), factorised(s.gps, s.r)),
    "a ragged inverse": lambda s: (so.inv(s.gps) @ s.r, so.block_diag(s.gps).to_dense()),
    "an iterative root": lambda s: used(so.sqrt(so.psd(s.a), solver=so.CG())),
    "a preconditioner": lambda s: so.solve(s.a, s.y, guess=s.y, solver=so.CG(preconditioner=s.a)),
    "a long diagonal": lambda s: so.Function(jnp.cumsum, (2000, 2000)).diagonal(),
    "the rows of a sharded kernel": lambda s: so.shard(s.op, ONE_DEVICE()).to_dense(),
}

QUICK = {"inv", "ragged.scan", "Operator.diagonal", "Operator.__getitem__", "Function"}


def public_names():
    own = lambda value: getattr(getattr(value, "fget", value), "__module__", "")

    methods = {
        name
        for name in dir(so.Operator)
        if own(inspect.getattr_static(so.Operator, name)).startswith("structops")
        and (not name.startswith("_") or name.endswith("__"))
        and name not in MACHINERY
    }
    return {
        *so.__all__,
        *(f"kernels.{name}" for name in kernels.__all__),
        *(f"ragged.{name}" for name in ragged.__all__),
        *(f"Operator.{name}" for name in methods),
    }


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_compilation_is_counted():
    with compilations() as found:
        jax.jit(lambda x: x + 1)(np.ones(1))
    assert len(found) == 1


def test_every_public_name_is_covered_or_exempt():
    assert not CALLS.keys() & EXEMPT.keys()
    assert CALLS.keys() | EXEMPT.keys() == public_names()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
        for name in CALLS | ROUTES
    ],
)
def test_a_second_call_compiles_nothing(name):
    call = (CALLS | ROUTES)[name]
    jax.config.update("jax_disable_most_optimizations", True)  # The fixture restores it.
    call(Inputs(0))
    with compilations() as found:
        call(Inputs(1))
    assert not found
