import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import structops as so
from structops._core import errors

pytestmark = pytest.mark.usefixtures("quick_compile")

GOOD, BAD = np.float32([2.0, 4.0]), np.float32([2.0, 0.0])
full = lambda *values: pytest.param(*values, marks=pytest.mark.full)


def total(d):
    """`sum(1 / d)`, with a check in the value and another in the derivative."""
    return so.solve(so.Diagonal(d), jnp.ones(2), solver=so.LU()).sum()


def callbacks(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("xla_ffi_python_")


def exported(fn, *args):
    program = jax.export.export(jax.jit(fn))(*args)
    assert not program.unordered_effects  # With one, it could not be serialised.
    return program.call


@jax.custom_jvp
def with_jvp(d):
    return (1 / d).sum()


with_jvp.defjvp(lambda p, t: (total(*p), -so.solve(so.Diagonal(p[0]), 1 / p[0]) @ t[0]))
with_vjp = jax.custom_vjp(lambda d: (1 / d).sum())
with_vjp.defvjp(lambda d: (total(d), d), lambda d, g: (-so.solve(so.Diagonal(d), g / d),))
jitted = jax.jit(total)


NESTINGS = {
    "plain": total,
    "jit": jitted,
    "scan": lambda d: jax.lax.scan(lambda c, x: (c + jitted(x), None), 0.0, d[None])[0],
    "cond": lambda d: jax.lax.cond(d[0] > 0, jitted, jnp.sum, d),
    "checkpoint": jax.checkpoint(jitted),
    "vmap": lambda d: jax.vmap(jitted)(d[None])[0],
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "kept": lambda d: so.factorize(so.Diagonal(d)).solve(jnp.ones(2)).sum(),
    "inverse": lambda d: (so.inv(so.Toeplitz(d[:1] * d[1] / d.sum())) @ jnp.ones(1))[0],
}
QUICK = ("scan", "custom_jvp")


@pytest.mark.parametrize("name", [name if name in QUICK else full(name) for name in NESTINGS])
def test_no_callback_at_any_depth_and_the_checked_program_keeps_its_own(name):
    fn = NESTINGS[name]
    checked = lambda: jax.value_and_grad(lambda d: fn(d))
    before = callbacks(checked(), GOOD)
    assert before
    outside = jax.value_and_grad(jax.jit(so.unchecked(fn)))
    for program in (outside, jax.value_and_grad(so.unchecked(fn)), so.unchecked(checked())):
        assert not callbacks(program, GOOD)
    assert callbacks(checked(), GOOD) == before

    call = exported(outside, GOOD)
    value, slope = call(GOOD)
    np.testing.assert_allclose([value, *slope], [0.75, *(-1 / GOOD**2)], rtol=1e-5)
    value, slope = call(BAD)
    assert np.isnan(value) and not np.isfinite(slope).all()


def test_a_while_loop_and_a_first_trace_that_is_unchecked():
    step = jax.jit(lambda s: (s[0] + 1, s[1] / total(s[1])))
    loop = jax.jit(lambda d: jax.lax.while_loop(lambda s: s[0] < 1, step, (0, d))[1])
    assert np.isnan(so.unchecked(loop)(BAD)).all()
    with pytest.raises(RuntimeError, match="singular"):
        loop(BAD).block_until_ready()
    assert np.isnan(so.unchecked(loop)(BAD)).all()


def test_without_jit_values_stay_concrete_and_the_mode_ends_with_the_call():
    assert so.unchecked(lambda d: float(total(d)))(GOOD) == 0.75
    kept = so.unchecked(so.factorize)(so.Diagonal(BAD))
    assert np.isnan(so.unchecked(kept.logdet)())
    with pytest.raises(IndexError):
        so.unchecked(lambda: so.Identity(2)[2])()
    with pytest.raises(RuntimeError, match="singular"):
        kept.logdet()
    with pytest.raises(TypeError, match="fn must be a function"):
        so.unchecked(GOOD)


def test_a_function_that_an_operator_stored_earlier_loses_only_our_callbacks():
    seen = []

    def stored(talks):
        def product(v):
            if talks:
                jax.debug.callback(lambda: seen.append(1))
            return so.solve(so.Diagonal(GOOD), v, solver=so.LU())

        scanned = lambda v: jax.lax.scan(lambda c, _: (product(c), None), v, length=1)[0]
        return so.Function(scanned, (2, 2))

    op, loss = stored(False), lambda op, v: (op @ v).sum()
    slope = jax.grad(jax.jit(so.unchecked(loss)), 1)
    np.testing.assert_allclose(exported(lambda v: slope(op, v), GOOD)(GOOD), 1 / GOOD)
    assert callbacks(jax.grad(loss, 1), op, GOOD)
    assert callbacks(so.unchecked(loss), stored(True), GOOD) == 1
    assert np.isnan(jax.jit(so.unchecked(loss))(stored(True), np.float32([1, np.inf])))
    jax.effects_barrier()
    assert seen == [1]


@pytest.mark.full
def test_a_check_in_a_kernel_function_which_is_traced_at_lowering():
    k = lambda a, b: total(jnp.stack([a, b]))
    call = exported(so.unchecked(lambda x: so.Kernel(k, x) @ jnp.ones(2)), GOOD)
    np.testing.assert_allclose(call(GOOD), [1.75, 1.25])
    assert np.isnan(call(BAD)).all()


def toeplitz(w, bad):
    return so.psd(so.Toeplitz(w * jnp.float32([2, 1 + 3 * bad, 0])))


def kernel(w, bad):
    return so.Kernel(so.kernels.Matern32(w), jnp.arange(3.0)).add_diagonal(
        0.1 - jnp.float32(2 * bad)
    )


ONES = np.ones(3, np.float32)
FAILURES = {
    "entry": lambda w, bad: so.Dense(w * jnp.eye(2))[2 * bad, 0],
    "sparse": lambda w, bad: so.Sparse(w * ONES[:2], [0, 1 + bad], [0, 1], (2, 2)) @ ONES[:2] * w,
    "rows of an identity": lambda w, bad: w * so.Identity(3)[jnp.array([1, 3 * bad])].to_dense(),
    "rows of a kernel": lambda w, bad: kernel(w, 0)[jnp.array([1, -4 * bad])] @ ONES,
    "member": lambda w, bad: so.Dense(w * jnp.ones((2, 3, 3)))[2 * bad] @ ONES,
    "member of a repeat": lambda w, bad: so.repeat(so.Identity(3), 2)[2 * bad] @ (w * ONES),
    "solve": lambda w, bad: so.solve(toeplitz(w, bad), ONES),
    "cg": lambda w, bad: so.solve(toeplitz(w, bad), ONES, solver=so.CG()),
    "likelihood": lambda w, bad: jnp.stack(so.inv_quad_logdet(kernel(w, bad), ONES)),
    "inv": lambda w, bad: so.inv(so.Diagonal(w * ONES * jnp.float32(1 - bad))).diagonal(),
    "lazy inv": lambda w, bad: so.inv(toeplitz(w, bad)) @ ONES,
    "sqrt": lambda w, bad: so.sqrt(toeplitz(w, bad)) @ ONES,
    "sqrt of a diagonal": lambda w, bad: (
        so.sqrt(so.Diagonal(w * ONES - jnp.float32(2 * bad))) @ ONES
    ),
    "cholesky": lambda w, bad: so.cholesky(kernel(w, bad)) @ ONES,
    "eigh": lambda w, bad: so.eigh(jnp.array([[w, jnp.float32(1 + bad)], [1.0, 3.0]]))[0],
}
CHEAP = ("entry", "rows of an identity", "member of a repeat")


@pytest.mark.parametrize("name", [name if name in CHEAP else full(name) for name in FAILURES])
def test_a_failure_spoils_its_own_member_of_a_vmap_and_its_derivative(name):
    def both(w, bad):
        return jax.jvp(lambda w: FAILURES[name](w, bad), (w,), (1.0,))

    call = exported(jax.vmap(so.unchecked(both), (None, 0)), 1.0, np.array([0, 1]))
    for found, expected in zip(call(1.0, np.array([0, 1])), jax.jit(both)(1.0, 0), strict=True):
        np.testing.assert_allclose(found[0], expected, rtol=1e-4, atol=1e-6)
        assert np.isfinite(found[0]).all() and np.isnan(found[1]).any()


band = lambda w: so.psd(so.Banded([-w * ONES, 0.1, 0.1], [0, 1, -1]))
REVERSED = {
    "solve": lambda w: so.solve(kernel(w, 1), ONES),
    "band": lambda w: so.solve(band(w), ONES),
    "logdet of a band": lambda w: so.logdet(band(w)),
    "cholesky of a band": lambda w: so.cholesky(band(w)) @ ONES,
    "root of a diagonal": lambda w: so.sqrt(so.Diagonal(-w * ONES)) @ ONES,
    "cholesky of a diagonal": lambda w: so.cholesky(so.Diagonal(-w * ONES)) @ ONES,
    "logdet of zeros": lambda w: so.logdet(so.Diagonal((w - 1) * ONES)),
    "prior sample": lambda w: so.GaussianProcess(
        so.kernels.Linear(w), ONES, -jax.lax.stop_gradient(w), mean=w
    ).sample(jax.random.key(0)),
}


@pytest.mark.parametrize("name", [name if name == "solve" else full(name) for name in REVERSED])
def test_a_failure_spoils_the_gradient(name):
    assert np.isnan(jax.jit(jax.grad(so.unchecked(lambda w: REVERSED[name](w).sum())))(1.0))


@pytest.mark.full
def test_export_of_a_symbolic_number_of_points_or_a_refusal():
    x, k = jnp.arange(3.0), so.kernels.RBF()
    points = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m"), np.float32)
    with pytest.raises(NotImplementedError, match="fixed size for solve"):
        exported(so.unchecked(lambda new: so.solve(so.Kernel(k, new), new)), points)
    op = so.Kernel(k, x).add_diagonal(0.1)
    one = lambda point: so.solve(op, point * x)
    call = exported(so.unchecked(lambda new: jax.lax.map(one, new)), points)
    np.testing.assert_allclose(call(GOOD) @ op, np.outer(GOOD, x), atol=1e-4)


@pytest.mark.parametrize("solver", [None, full(so.CG())])
def test_export_of_a_symbolic_number_of_right_hand_sides(solver):
    x = np.arange(3, dtype="f")
    solve = lambda b: so.solve(so.Kernel(so.kernels.RBF(), x).add_diagonal(1.0), b, solver=solver)
    call = exported(
        so.unchecked(solve), jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, m"), np.float32)
    )
    a = np.exp(-((x[:, None] - x) ** 2) / 2) + np.eye(3, dtype="f")
    np.testing.assert_allclose(call(a[:, :2]), np.eye(3, 2), atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda v: so.logdet(v[:, None, None]),
        lambda v: so.Diagonal(v)[0],
        lambda v: so.Banded([v], [0]),
        lambda v: so.Sparse(v, v.astype(int), v.astype(int), (2, 2)),
        lambda v: so.Ragged.from_lengths(v, [1]),
        lambda v: so.GaussianProcess(so.kernels.RBF(), v, 0.1),
        so.stochastic.marginal(lambda v: so.stochastic.plate("data", jnp.sin)(v).sum()),
    ],
)
def test_other_symbolic_sizes_are_refused_by_name(fn):
    with pytest.raises(NotImplementedError, match="must have a fixed size"):
        exported(fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape("m"), np.float32))


def test_a_callback_that_returns_leaves_a_spoiled_result(monkeypatch):
    monkeypatch.setattr(errors, "_raise_on_host", lambda *args: None)
    found = jax.jit(lambda i: so.Dense(jnp.ones((13, 2)))[i].sum())(jnp.array([0, 13]))
    assert np.isnan(found)


CAUGHT = """
import jax, jax.numpy as jnp, structops as so
solve = jax.jit(lambda d: so.solve(so.Diagonal(d), jnp.ones(2)))
try:
    solve(jnp.zeros(2)).block_until_ready()
except RuntimeError as error:
    print("singular" in str(error))
"""
OWN = """
def fail():
    raise KeyError("mine")
try:
    jax.jit(lambda x: (jax.debug.callback(fail), x)[1])(1.0).block_until_ready()
except RuntimeError:
    pass
"""


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.full(optimized=False)
def test_a_caught_failure_prints_nothing():
    result = run(CAUGHT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


@pytest.mark.full
def test_other_callbacks_are_reported_as_jax_reports_them():
    stderr = run(CAUGHT + OWN).stderr
    assert "KeyError: 'mine'" in stderr and "singular" not in stderr
