"""CG and GMRES as optimisers use them: a guess, a preconditioner, and a truncated run."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg

import structops as so
from tests.operators.zoo import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile", "exact_products")
slow = pytest.mark.full(optimized=False)
SOLVERS = [so.CG, pytest.param(so.GMRES, marks=slow)]


def scaling(d):
    return so.psd(so.Function(lambda v: d * v, (len(d), len(d))))


def with_spectrum(values, rng):
    q = np.linalg.qr(rng.normal(size=(len(values),) * 2))[0]
    return q * values @ q.T


@pytest.mark.parametrize("kind", SOLVERS)
def test_a_guess_saves_steps_and_cannot_spoil_the_answer(kind, rng):
    d, b = np.linspace(1, 30, 60, dtype="f"), rng.normal(size=60).astype("f")
    solve = lambda b, guess: so.solve(scaling(d), b, guess=guess, solver=kind(), return_info=True)
    steps = []
    for guess in (0 * b, 1.001 * b / d, b / d, np.nan * b, 1e30 * b, 100 * b):
        x, info = solve(b, guess)
        assert_close(x, b / d, 1e-4)
        steps.append(info.steps)
    assert steps[0] == steps[3] == steps[4] > steps[1] > steps[2] == 0
    assert not solve(0 * b, b)[0].any()


@slow
def test_a_guess_reaches_the_parts_that_iterate(rng):
    d, b = jnp.linspace(1, 3, 520), rng.normal(size=522).astype("f")
    hessian = so.psd(so.hessian(lambda x: d @ x**2 / 2, d))
    op = so.block_diag(so.Diagonal(d) @ hessian, so.Identity(2))
    exact = b / np.append(d**2, [1, 1]).astype("f")
    solve = lambda guess: so.solve(op, b, guess=guess, return_info=True)
    (x, cold), (same, warm) = solve(0 * b), solve(exact)
    assert_close(np.stack([x, same]), [exact, exact], 1e-4)
    assert cold.steps > warm.steps == 0


@slow
def test_a_guess_and_a_preconditioner_have_no_derivative(x64, rng):
    a, b = with_spectrum(np.linspace(1, 9, 12), rng) + np.tri(12) / 4, rng.normal(size=12)

    def total(b, guess, p):
        solver = so.GMRES(max_steps=4, preconditioner=p)  # Enough only for the right transpose.
        return so.solve(a, b, guess=guess, solver=solver).sum()

    found = jax.jit(jax.grad(total, (0, 1, 2)))(b, b, a)
    assert_close(found[0], np.linalg.solve(a.T, np.ones(12)), 1e-10)
    assert not found[1].any()
    assert not found[2].any()


@pytest.mark.parametrize("kind", SOLVERS)
def test_a_truncated_run_gives_the_last_iterate(kind, rng):
    d, (b, guess) = np.geomspace(1, 1e3, 50, dtype="f"), rng.normal(size=(2, 50)).astype("f")
    op, solver = scaling(d).add_diagonal(0.5), kind(max_steps=5, truncate=True)
    solve = lambda b, guess: so.solve(op, b, guess=guess, solver=solver, return_info=True)
    x, info = solve(b, guess)
    peer, limits = scipy.sparse.linalg.cg, {"maxiter": 5}
    if kind is so.GMRES:
        peer, limits = scipy.sparse.linalg.gmres, {"maxiter": 1, "restart": 5}
    assert_close(x, peer(np.diag(d + 0.5).astype(float), b, guess, **limits)[0], 1e-4)
    assert (info.converged, info.steps) == (False, 5)
    assert_close(info.residual, np.linalg.norm((d + 0.5) * x - b) / np.linalg.norm(b), 1e-3)
    assert solve(np.eye(50, dtype="f")[3], 0 * b)[1].converged
    with pytest.raises(RuntimeError, match="non-finite"):
        solve(np.nan * b, guess)


@slow
def test_a_truncated_run_stops_at_negative_curvature(rng):
    a, solver = with_spectrum(np.linspace(-1, 9, 20), rng).astype("f"), so.CG(truncate=True)
    b = np.column_stack([rng.normal(size=20), np.linalg.eigh(a)[1][:, 0]]).astype("f")
    op = so.hessian(lambda x: x @ a @ x / 2, jnp.zeros(20))
    x, info = so.solve(op, b, solver=solver, return_info=True)
    assert not info.converged
    assert np.all(np.sum(x * b, axis=0) > np.maximum(np.sum(x * (a @ x), axis=0) / 2, 0))
    with pytest.raises(RuntimeError, match="not positive definite"):
        so.logdet(op, key=jax.random.key(0), solver=solver)
    slope = jax.grad(lambda b: so.solve(op, b, solver=solver).sum())(b)
    assert np.isfinite(slope).all()


@slow
def test_kronecker_blocks_precondition_a_solve_and_a_logdet(x64, rng):
    factors = [with_spectrum(np.geomspace(0.01, 10, n), rng) for n in (4, 5, 3, 2)]
    near = scipy.linalg.block_diag(np.kron(*factors[:2]), np.kron(*factors[2:])) + np.eye(26) / 100
    a, b = near + with_spectrum(rng.uniform(0, 1e-3, 26), rng), rng.normal(size=26)

    @jax.jit
    def run(factors):
        blocks = [so.kron(*map(so.psd, pair)) for pair in (factors[:2], factors[2:])]
        solver = so.CG(preconditioner=so.block_diag(blocks).add_diagonal(0.01))
        f = so.factorize(so.psd(a), key=jax.random.key(0), solver=solver)
        return f.solve(b, return_info=True), f.logdet(return_info=True)

    (x, info), (logdet, estimate) = run(factors)
    assert_close(x, np.linalg.solve(a, b), 1e-9)
    assert info.steps < 10
    assert abs(logdet - np.linalg.slogdet(a)[1]) < 4 * estimate.stderr < 0.2


@slow
def test_each_member_has_its_own_preconditioner(rng):
    d, b = rng.uniform(0.01, 1, (3, 30)).astype("f"), np.ones(30, "f")
    batch, solver = jax.vmap(scaling)(d), so.CG(preconditioner=so.Diagonal(1e6 * d))
    x, info = so.solve(batch, b, solver=solver, return_info=True)
    assert_close(x, 1 / d, 1e-5)
    assert info.steps.tolist() == [1, 1, 1]
    assert_close(so.inv(batch, solver=solver) @ b, 1 / d, 1e-5)
    with pytest.raises(ValueError, match=r"broadcasts to op's, \(\), but got \(3,\)"):
        so.solve(batch[0], b, solver=solver)


@slow
def test_a_file_keeps_the_preconditioner(rng):
    d, file = rng.uniform(0.01, 1, 30).astype("f"), io.BytesIO()
    make = lambda d: so.factorize(scaling(d), solver=so.CG(preconditioner=so.Diagonal(d)))
    so.save(file, make(d))
    found = so.load(io.BytesIO(file.getvalue()), make(0 * d + 1))
    x, info = found.solve(d, return_info=True)
    assert_close(x, np.ones(30), 1e-5)
    assert info.steps == 1


@slow
@pytest.mark.parametrize("truncate", [False, True])
def test_a_bad_preconditioner_is_named(truncate):
    for d in ([1.0, 0.0, 1.0], [1.0, np.nan, 1.0], [-1.0, -1.0, -1.0]):
        solver = so.CG(preconditioner=so.Dense(np.diag(d).astype("f")), truncate=truncate)
        with pytest.raises(RuntimeError, match="The preconditioner is"):
            so.solve(so.Diagonal(jnp.arange(1.0, 4.0)), jnp.ones(3), solver=solver)


def test_bad_options():
    op, b = so.Identity(3), jnp.ones(3)
    solve = lambda **options: so.solve(op, b, **options)
    for call, error, message in [
        (lambda: so.CG(preconditioner=jnp.sin), TypeError, "preconditioner must be an operator"),
        (lambda: so.CG(preconditioner=op, rank=3), ValueError, "rank must be None"),
        (lambda: so.GMRES(truncate=10), TypeError, "truncate must be True or False"),
        (lambda: solve(solver=so.CG(preconditioner=op[:2])), ValueError, r"\(3, 3\).*\(2, 3\)"),
        (lambda: solve(guess=b[:2]), ValueError, r"guess must have.*\(3,\).*\(2,\)"),
        (lambda: so.solve(op, {"a": b}, guess={"a": b[:2]}), ValueError, "guess must have the"),
        (
            lambda: so.GaussianProcess(so.kernels.RBF(), b, 0.1, solver=so.CG(truncate=True)),
            ValueError,
            "must not truncate for a Gaussian process",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@slow
def test_the_preconditioner_is_built_only_if_cg_is_slow(x64, rng):
    n, columns = 600, []
    b = rng.normal(size=n)

    class Counted(so.Operator):
        d: jax.Array
        matrix_shape = property(lambda self: (n, n))
        dtype = property(lambda self: self.d.dtype)

        def _matmul(self, x):
            jax.debug.callback(lambda: columns.append(x.shape[1]))
            return self.d[:, None] * x

    def run(d):
        columns.clear()
        op = so.psd(Counted(jnp.asarray(d))).add_diagonal(1e-6)
        x, info = so.solve(op, b, solver=so.CG(1e-8), return_info=True)
        jax.effects_barrier()
        assert np.linalg.norm((d + 1e-6) * x - b) < 1e-8 * np.linalg.norm(b)
        return info.steps

    assert run(np.linspace(1, 100, n)) + 1 == sum(columns) > 64
    run(np.append(np.geomspace(1e-5, 100, 100), np.zeros(n - 100)))
    assert max(columns) == 128
    assert len(columns) < 100


def test_an_fft_gets_no_preconditioner_at_first():
    op = so.psd(so.Toeplitz(0.5 ** jnp.arange(30_000.0))).add_diagonal(0.1)
    assert "only if it is slow" in so.explain(op, so.CG())


@slow
def test_a_users_operator_may_hold_a_solve(x64, rng):
    a, b = with_spectrum(np.linspace(1, 3, 4), rng), rng.normal(size=4)

    class Solving(so.Operator):
        a: jax.Array
        matrix_shape = property(lambda self: (4, 4))
        dtype = property(lambda self: self.a.dtype)

        def _matmul(self, x):
            return so.solve(self.a, x)

    slope = jax.jit(jax.grad(lambda a: so.solve(2 * Solving(a), b, solver=so.GMRES()).sum()))(a)
    assert_close(slope, np.outer(np.ones(4), b) / 2, 1e-9)
