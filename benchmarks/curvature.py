"""The curvature of an MLP with 26,122 parameters on scikit-learn's digits, beside its peers.

Run `python benchmarks/curvature.py [solve] [function] [eigenvalues] [trace]`. The eigenvalues need
`cola-ml` and `matfree`. Each peer gets a product that is linearised once, as ours is.
"""

import itertools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import compiled, seconds
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits

import structops as so

WIDTHS = 64, 128, 128, 10
digits = load_digits()
IMAGES, LABELS = jnp.asarray(digits.data[:1024] / 16, jnp.float32), digits.target[:1024]


def logits(params, images):
    for layer in params[:-1]:
        images = jnp.tanh(images @ layer["w"] + layer["b"])
    return images @ params[-1]["w"] + params[-1]["b"]


def loss(z):
    return optax.softmax_cross_entropy_with_integer_labels(z, LABELS).mean()


def gradient(params, images):
    return jax.grad(lambda p: loss(logits(p, images)))(params)


def trained(steps=30):
    rng, adam = np.random.default_rng(0), optax.adam(3e-3)
    params = [
        {"w": rng.normal(0, m**-0.5, (m, n)).astype("f"), "b": np.zeros(n, "f")}
        for m, n in itertools.pairwise(WIDTHS)
    ]

    def step(_, state):
        updates, moments = adam.update(gradient(state[0], IMAGES), state[1])
        return optax.apply_updates(state[0], updates), moments

    return jax.jit(lambda p: jax.lax.fori_loop(0, steps, step, (p, adam.init(p)))[0])(params)


def ours(kind, params, images):
    if kind == "Hessian":
        return so.hessian(lambda p: loss(logits(p, images)), params)
    return so.gauss_newton(lambda p: logits(p, images), loss, params)


def by_hand(kind, params, images):
    """The product with a pytree."""
    if kind == "Hessian":
        return jax.linearize(lambda p: gradient(p, images), params)[1]
    z, forward = jax.linearize(lambda p: logits(p, images), params)
    backward, middle = jax.linear_transpose(forward, params), jax.linearize(jax.grad(loss), z)[1]
    return lambda v: backward(middle(forward(v)))[0]


def on_vectors(kind, params, images):
    (flat, unravel), product = ravel_pytree(params), by_hand(kind, params, images)
    return len(flat), lambda v: ravel_pytree(product(unravel(v)))[0]


def race(fns, *args, rounds=5):
    """The median time, the result and the time to compile of each. They take turns."""
    programs = [compiled(fn, *args) for fn in fns]
    runs = [
        [seconds(p, *args, repeats=1, warmup=0) for p, _ in programs] for _ in range(rounds + 1)
    ]
    times = [statistics.median(run[i][0] for run in runs[1:]) for i in range(len(fns))]
    return times, [result for _, result in runs[0]], [compiling for _, compiling in programs]


def solve(params):
    def damped(params, images, damping):
        product = by_hand("Gauss-Newton", params, images)
        return lambda v: jax.tree.map(lambda a, b: a + damping * b, product(v), v)

    def default(params, images, b, damping):
        return so.solve(ours("Gauss-Newton", params, images).add_diagonal(damping), b)

    def peer(params, images, b, damping):
        # Ours stops its recurrence here too, and then checks that the true residual is under 1e-5.
        return jax.scipy.sparse.linalg.cg(damped(params, images, damping), b, tol=9e-6)[0]

    @jax.jit
    def residual(x, params, images, b, damping):
        product, b = (ravel_pytree(v)[0] for v in (damped(params, images, damping)(x), b))
        return jnp.linalg.norm(product - b) / jnp.linalg.norm(b)

    b = jax.jit(gradient)(params, IMAGES)
    for damping in (1e-1, 1e-2, 1e-3):
        args = params, IMAGES, b, damping
        (own, other), found, compiling = race([default, peer], *args)
        left = [residual(x, *args) for x in found]
        print(
            f"damping {damping:g}: {own * 1e3:.0f} ms, {own / other:.2f} times JAX's CG; residuals "
            f"{left[0]:.1e} and {left[1]:.1e}; "
            f"{compiling[0]:.1f} and {compiling[1]:.1f} s to compile"
        )


def function(params):
    def run(solver):
        def fn(params, images, b):
            n, product = on_vectors("Gauss-Newton", params, images)
            return so.solve(
                so.psd(so.Function(product, (n, n))).add_diagonal(0.1), b, solver=solver
            )

        return fn

    b = ravel_pytree(jax.jit(gradient)(params, IMAGES))[0]
    times, found, _ = race([run(None), run(so.CG(rank=0))], params, IMAGES, b)
    np.testing.assert_allclose(*found, atol=1e-4 * np.abs(found[0]).max())
    print(f"a PSD Function: {times[0] / times[1]:.2f} times CG(rank=0)")


def eigenvalues(params):
    import cola
    from matfree import decomp, eig

    def with_matfree(kind, steps, params, images):
        n, product = on_vectors(kind, params, images)
        start = jax.random.normal(jax.random.key(0), (n,))
        values, vectors = eig.eigh_partial(decomp.tridiag_sym(steps))(product, start)
        return values[-5:], vectors[-5:].T

    def with_cola(kind, steps, params, images):
        n, product = on_vectors(kind, params, images)
        op = cola.ops.LinearOperator(jnp.float32, (n, n), matmat=jax.vmap(product, 1, 1))
        start = jax.random.normal(jax.random.key(0), (n,))
        method = cola.Lanczos(start_vector=start, max_iters=steps)
        values, vectors = cola.eig(cola.SelfAdjoint(op), 5, "LM", method)
        return values, vectors.to_dense()

    def residual(kind, found):
        values, vectors = found
        gaps = ours(kind, params, IMAGES) @ vectors - vectors * values
        return jnp.linalg.norm(gaps, axis=0).max() / values.max()

    for kind in ("Gauss-Newton", "Hessian"):
        default = lambda *args, kind=kind: so.eigh(ours(kind, *args), k=5)
        found, info = so.eigh(ours(kind, params, IMAGES), k=5, return_info=True)
        steps = int(info.steps)  # All three use Lanczos's method, and the peers must be told this.
        peers = [jax.tree_util.Partial(fn, kind, steps) for fn in (with_matfree, with_cola)]
        times, results, _ = race([default, *(lambda *a, f=f: f(*a) for f in peers)], params, IMAGES)
        for values, _ in results:
            np.testing.assert_allclose(values, found[0], rtol=1e-3)
        left = ", ".join(f"{residual(kind, result):.1e}" for result in results)
        print(
            f"{kind}, top five: {times[0] * 1e3:.0f} ms, {times[0] / times[1]:.2f} times matfree "
            f"and {times[0] / times[2]:.2f} times CoLA; {steps} steps; "
            f"residuals {left}"
        )


def trace(params, keys=40):
    for kind in ("Gauss-Newton", "Hessian"):
        op = ours(kind, params, IMAGES)

        @jax.jit
        def both(op, key):
            signs = jax.random.rademacher(jax.random.fold_in(key, 1), (len(op), 32), float)
            value, info = so.trace(op, key, return_info=True)
            return value, info.stderr, jnp.sum(signs * (op @ signs), axis=0)

        runs = [both(op, jax.random.key(seed)) for seed in range(keys)]
        values, stderr, samples = (np.array(part) for part in zip(*runs, strict=True))
        # Both are unbiased, so the spread is the error.
        own, other = values.std(ddof=1), samples.std(ddof=1) / 32**0.5
        assert abs(values.mean() - samples.mean()) < 4 * np.hypot(own, other) / keys**0.5
        print(
            f"{kind}, trace {values.mean():.3g} from 32 products: an error of {own:.2g}, "
            f"{own / other:.2f} times Hutchinson's; the median stderr is {np.median(stderr):.2g}"
        )


if __name__ == "__main__":
    parts = {fn.__name__: fn for fn in (solve, function, eigenvalues, trace)}
    params = trained()
    for name in sys.argv[1:] or parts:
        parts[name](params)
