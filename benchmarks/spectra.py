"""Least squares, singular values, the low end of a spectrum and the heat kernel, beside SciPy.

Both sides get one sparse matrix in float64. Our compiled function takes it as an argument, or
closes over it, and then knows its positions.
"""

import sys

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg as sla
from _timing import compiled, seconds

import structops as so

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def compare(name, ours, args, theirs, error):
    args = jax.device_put(args)
    executable, compiling = compiled(ours, *args)
    rounds = [(seconds(executable, *args, repeats=1), seconds(theirs, repeats=1)) for _ in range(3)]
    (time, found), (peer, expected) = (
        min(side, key=lambda r: r[0]) for side in zip(*rounds, strict=True)
    )
    print(
        f"{name}: {time * 1e3:.0f} ms, SciPy {peer * 1e3:.0f} ms, ratio {time / peer:.2f}; "
        f"errors {error(found):.0e} and {error(expected):.0e}; compiling {compiling:.1f} s"
    )


def both_ways(name, ours, a, args, theirs, error):
    op = as_operator(a)
    compare(f"{name}, an argument", ours, (op, *args), theirs, error)
    scaled = lambda scale, *args: ours(scale * op, *args)
    compare(f"{name}, closed over", scaled, (1.0, *args), theirs, error)


def as_operator(a):
    return so.Identity(a.shape[0]) @ a


def relative(expected):
    return lambda found: np.linalg.norm(found - expected) / np.linalg.norm(expected)


def design():
    """100,000 × 10,000, with ten normal entries a row."""
    normal = rng.standard_normal
    shape = 100_000, 10_000
    return scipy.sparse.random_array(shape, density=1e-3, rng=rng, data_sampler=normal).tocsr()


def laplacian(side):
    """Of a square grid with random weights, so that it is no Kronecker sum."""
    step = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    eye = scipy.sparse.eye_array(side)
    edges = scipy.sparse.vstack([scipy.sparse.kron(step, eye), scipy.sparse.kron(eye, step)])
    return (edges.T @ (edges * rng.uniform(0.5, 1.5, (edges.shape[0], 1)))).tocsr()


def least_squares():
    a, b = design(), rng.normal(size=100_000)
    exact = sla.lsmr(a, b, atol=1e-16, btol=1e-16)[0]
    error = relative(exact)
    reached = error(so.lstsq(a, b))
    # SciPy takes the fewest steps that bring it as near.
    lsmr = lambda steps: sla.lsmr(a, b, atol=0, btol=0, conlim=0, maxiter=steps)[0]
    low, high = 0, 128
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(lsmr(middle)) <= reached else (middle, high)
    both_ways("lstsq", so.lstsq, a, (b,), lambda: lsmr(high), error)


def singular_values():
    a = design()
    svds = lambda tol: np.sort(sla.svds(a, 5, tol=tol, rng=0)[1])[::-1]
    ours = lambda op: so.svd(op, 5)[1]
    # SciPy squares its `tol`, so this is our residual of 1e-10.
    both_ways("svd, k=5", ours, a, (), lambda: svds(1e-5), relative(svds(0)))


def heat_kernel():
    a, x = laplacian(200), rng.normal(size=40_000)
    for t in (1.0, 10.0, 100.0):
        theirs = lambda t=t: sla.expm_multiply(-t * a, x)
        ours = lambda op, t, x: so.expm(-t * op) @ x
        compare(f"expm, t={t:g}", ours, (as_operator(a), t, x), theirs, relative(theirs()))


def low_end():
    a = laplacian(200)
    op, theirs = as_operator(a), lambda: np.sort(sla.eigsh(a.tocsc(), 5, sigma=-1e-6, rng=0)[0])
    ours = lambda scale: so.eigh(scale * op, 5, which="smallest")[0]
    compare("eigh, the 5 smallest", ours, (1.0,), theirs, relative(theirs()))


if __name__ == "__main__":
    for case in (least_squares, singular_values, heat_kernel, low_end):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            case()
