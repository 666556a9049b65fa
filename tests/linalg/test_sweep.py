"""Every route against float64: a result meets its tolerance or its error bar, or is an error.

A well-conditioned problem must be answered, and by the route that `so.explain` names. The
tolerances are those of docs/solvers.md. `STRUCTOPS_SEEDS=3:4` draws other problems, and also
runs in float64 the routes that only repeat another's method.
"""

import itertools
import os
import re

import jax
import numpy as np
import pytest
import scipy.linalg

import structops as so
from structops.operators._ragged.kernel import RaggedKernel
from tests.linalg.routes import ROUTES, quick_jit

SEED = int(os.environ.get("STRUCTOPS_SEEDS", "0:").split(":")[0])
QUICK = ["cholesky", "lu", "cg", "low rank, varying noise", "kronecker and noise"]
REPEATS = ("below", "kernel, above", "and blocks", "rough", "series", "toeplitz")
EASY = 1e-3  # A problem is well conditioned where `cond * eps` is at most this.
norm = np.linalg.norm


def problems(route, dtype, count):
    """Arrays of `dtype`, their matrix, and a right-hand side that is white or like the data."""
    rng = np.random.default_rng(SEED)
    conds = np.geomspace(1e2, 100 / np.finfo(dtype).eps, count)
    for cond, unscaled, smooth in zip(
        conds, itertools.cycle([False, True]), itertools.cycle([False, False, True])
    ):
        arrays = [np.asarray(a, dtype) for a in route.draw(rng, cond, unscaled)]
        a = route.matrix(*(x.astype(float) for x in arrays))
        b = rng.normal(size=len(a))
        b = a @ (b / np.sqrt(np.abs(np.diag(a)))) if smooth else b
        yield f"cond {cond:.0e}, {unscaled=}, {smooth=}", arrays, a, (b / norm(b)).astype(dtype)


def cholesky_residual(a, b):
    """The relative residual of SciPy's Cholesky, in the type of `b`, by the worse triangle.

    Where the matrix is singular to rounding, luck decides which of the two breaks down. The same
    goes for JAX's routine, which in JAX 0.10 is SciPy's own but later rounds in another order.
    """
    if np.isnan(jax.lax.linalg.cholesky(a.astype(b.dtype), symmetrize_input=False)).any():
        return np.inf
    try:
        factors = [scipy.linalg.cho_factor(a.astype(b.dtype), lower) for lower in (False, True)]
    except np.linalg.LinAlgError:
        return np.inf
    return max(norm(a @ scipy.linalg.cho_solve(factor, b) - b) for factor in factors)


def faults(route, a, b, solved, both):
    """What is wrong with these outcomes, or `None` to mark an easy problem. `b` has unit length."""
    (x, info), n, eps = solved, len(a), float(np.finfo(b.dtype).eps)
    limit = 1e-2 if b.dtype == np.float32 else 1e-4
    # The reference is that of the equilibrated matrix, which float64 holds best.
    rows = np.sqrt(np.diag(a)) if route.symmetric else np.abs(a).max(axis=1)
    columns = rows if route.symmetric else np.ones(n)
    scaled = a / rows[:, None] / columns
    factors, size = scipy.linalg.lu_factor(scaled), norm(scaled, 1)
    cond = 1 / max(scipy.linalg.lapack.dgecon(factors[0], size)[0], 1e-300)
    truth, blur = scipy.linalg.lu_solve(factors, b / rows) / columns, cond * 2e-16

    # An iteration has only so many steps, and some methods depend on the units.
    spread = np.linalg.cond(scaled) if n <= 400 and EASY < cond * eps < n * EASY else cond
    spread *= (rows.max() / rows.min()) ** (2 * route.minds_units)
    if spread <= (EASY / eps if route.solver is None else 1e4):
        yield None
        for call, outcome in (("solve", solved), ("inv_quad_logdet", both)):
            if outcome is not None and (not outcome[1].converged or outcome[1].fallback):
                yield f"an easy {call} {'fell back' if outcome[1].fallback else 'was refused'}"
        # In the rows' own units, a small entry counts as much as a large one.
        error = norm((x - truth) * columns) / norm(truth * columns)
        if not error <= (limit if route.minds_units else 30 * eps * cond):
            yield f"an easy solve is {error:.1e} off in its own units"

    if not info.converged:
        if not np.isnan(x).all():
            yield "a failed solve is not NaN"
        if route.symmetric and route.solver is None and (r := cholesky_residual(a, b)) <= 0.01:
            yield f"refused, but Cholesky's residual is {r:.1e}"
    else:
        r = a @ x - b
        backward = min(
            norm(r / rows) / (size * norm(x * columns)), norm(r) / (norm(a, 1) * norm(x))
        )
        error = norm(x - truth) / norm(truth)
        stable = route.solver is None and backward <= 30 * eps
        if not (stable or min(norm(r), error - blur) <= 2 * limit):
            yield f"residual {norm(r):.1e}, error {error:.1e}, backward {backward / eps:.0f} eps"
        if info.steps and norm(r) > 2 * info.residual + eps * (30 + 4 * norm(a[0]) * norm(x)):
            yield f"residual {norm(r):.1e} is reported as {info.residual:.1e}"

    if both is None or not both[1].converged:
        return
    (inv_quad, logdet), info = both
    dual = scipy.linalg.lu_solve(factors, b / columns, trans=1)
    rounding = 30 * eps * size * norm(truth * columns) * norm(dual)
    if not abs(inv_quad - b @ truth) <= limit * abs(b @ truth) + rounding:
        yield f"inv_quad {inv_quad:.4e} for {b @ truth:.4e}"
    exact = np.log(np.abs(np.diag(factors[0]) * rows * columns)).sum()
    slight = n * min(0.01, 30 * eps * cond) + 30 * eps * abs(exact) + n * blur
    if not abs(logdet - exact) <= 5 * info.stderr + slight:
        yield f"logdet {logdet:.3f} ± {info.stderr:.3f} for {exact:.3f}"


def ragged_likelihood(op, b):
    """The sums over segments."""
    y = so.Ragged.from_lengths(b, op._one.rows.lengths)
    parts, info = so.inv_quad_logdet(op, y, return_info=True, throw=False)
    whole = so.linalg.Info(info.converged.all(), 0, 0, info.stderr.sum(), info.fallback.any())
    return [part.sum() for part in parts], whole


def sweep(name, dtype, count):
    route, found, accepted, easy = ROUTES[name], [], 0, 0
    options = {"solver": route.solver, "return_info": True, "throw": False}

    @quick_jit
    def run(arrays, b, key):
        op = route.build(*arrays)
        if isinstance(op, RaggedKernel):
            return so.solve(so.block_diag(op), b, **options), ragged_likelihood(op, b)
        solved = so.solve(op, b, **options)
        return solved, None if name == "gmres" else so.inv_quad_logdet(op, b, key=key, **options)

    for i, (label, arrays, a, b) in enumerate(problems(route, dtype, count)):
        if not i:
            text = so.explain(jax.eval_shape(route.build, *arrays), route.solver)
            assert route.method in re.sub("; if that fails.*", "", text)
        outcomes = jax.tree.map(np.asarray, run(arrays, b, jax.random.key(i)))
        accepted += outcomes[0][1].converged
        marks = list(faults(route, a, b, *outcomes))
        easy += None in marks
        found += [f"{label}: {fault}" for fault in marks if fault]
    assert not found, "\n".join(found)
    assert accepted >= count / 4 and easy


@pytest.mark.parametrize("name", QUICK)
def test_some_routes(name, quick_compile):
    sweep(name, np.float32, 24)


@pytest.mark.full
@pytest.mark.parametrize("name", ROUTES)
def test_every_route(name, dtype, quick_compile):
    if dtype == np.float64 and name.endswith(REPEATS) and "STRUCTOPS_SEEDS" not in os.environ:
        pytest.skip("another test has this method in float64; set STRUCTOPS_SEEDS to run it")
    large, iterates = name.startswith("kernel"), ROUTES[name].solver is not None
    # For the rest, compiling is most of the time.
    jax.config.update("jax_disable_most_optimizations", not (large or iterates))
    few = 6 if (name, dtype) == ("kernel, above", np.float32) else 3
    sweep(name, dtype, few if large else 20 if iterates or name == "circulant" else 60)
