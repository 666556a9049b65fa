"""Laplace's method: a logistic mixed model, counts on a long series, and counts on a map.

Run `python benchmarks/latent.py [verbagg] [series] [accuracy] [field]`. The first needs
`STRUCTOPS_DATA`, and an `Rscript` with glmmTMB on the path. The last two need GPBoost.
"""

import csv
import gzip
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from _timing import compiled, seconds

import structops as so

jax.config.update("jax_enable_x64", True)
NEIGHBORS = 20
GLMMTMB = """
d <- read.csv(commandArgs(TRUE)[1])
f <- response ~ 1 + anger + gender + btype + situ + (1 | person) + (1 | item)
times <- replicate(4, system.time(m <<- glmmTMB::glmmTMB(f, d, binomial, se = FALSE))[["elapsed"]])
cat(sprintf("%.6f", c(median(times[-1]), -2 * m$fit$objective)))
"""


def verbagg():
    path = pathlib.Path(os.environ["STRUCTOPS_DATA"]) / "verbagg.csv.gz"
    with gzip.open(path, "rt") as file:
        response, anger, *labels = np.array(list(csv.reader(file))[1:]).T
    *factors, person, item = (np.unique(a, return_inverse=True)[1] for a in labels)
    n, sign, anger = len(response), 2 * response.astype(float) - 1, anger.astype(float)
    dummies = [np.eye(a.max() + 1)[a, 1:] for a in factors]
    x = np.column_stack([np.ones(n), (anger - anger.mean()) / anger.std(), *dummies])
    people, items = (
        so.Sparse(np.ones(n), np.arange(n), a, (n, a.max() + 1)) for a in (person, item)
    )

    def deviance(t):
        a, b = jnp.exp(2 * t[:2])
        covariance = a * people @ people.T + b * items @ items.T
        terms = lambda f: jax.nn.log_sigmoid(sign * f)
        return -2 * so.laplace(terms, covariance=covariance, mean=x @ t[2:]).log_prob

    start = np.zeros(2 + x.shape[1])
    step, compiling = compiled(jax.value_and_grad(deviance), start)
    objective = lambda t: tuple(np.asarray(a) / 100 for a in step(t))
    fit = lambda: scipy.optimize.minimize(objective, start, jac=True, method="BFGS", tol=1e-4)
    ours, found = seconds(fit, repeats=3)
    output = subprocess.run(["Rscript", "-e", GLMMTMB, path], capture_output=True, check=True)
    theirs, expected = map(float, output.stdout.split())
    value = 100 * found.fun
    print(f"deviance {value:.4f}, glmmTMB's {-expected:.4f}; sds {np.exp(found.x[:2]).round(4)}")
    print(f"fit {ours:.2f} s in {found.nfev} steps, after {compiling:.1f} s of compiling")
    print(f"glmmTMB {theirs:.2f} s; ratio {theirs / ours:.1f}")
    assert abs(value + expected) < 1e-3


def poisson(y):
    return lambda f: y * f - jnp.exp(f)


def series():
    process = lambda t, x, noise: so.GaussianProcess(so.kernels.Matern32(*jnp.exp(t)), x, noise)
    steps = {
        "Gaussian": lambda t, x, y: process(t, x, 1.0).log_prob(y),
        "Poisson": lambda t, x, y: process(t, x, 0.0).laplace(poisson(y)).log_prob,
    }
    for n in (10**5, 10**6):
        rng, taken = np.random.default_rng(0), {}
        x = np.sort(rng.uniform(0, n / 10, n))
        y = rng.poisson(np.exp(0.5 + np.sin(x / 2) + np.sin(x / 7) / 2)).astype(float)
        given = jnp.log(jnp.array([3.0, 1.0])), jnp.asarray(x), jnp.asarray(y)
        for name, fn in steps.items():
            step, compiling = compiled(jax.value_and_grad(fn), *given)
            taken[name], _ = seconds(step, *given, repeats=3)
            print(f"n = {n:,}, {name}: {taken[name]:.3f} s, after {compiling:.1f} s of compiling")
        print(f"ratio {taken['Poisson'] / taken['Gaussian']:.1f}")


def on_a_map(n):
    """The points, their graph, and a draw of counts, in the graph's order."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(n, 2))
    graph = so.neighbors(x, NEIGHBORS)
    op = so.vecchia(so.Kernel(so.kernels.Matern32(0.1), x), graph)
    return x, graph, rng.poisson(np.exp(op.sample(jax.random.key(0)))).astype(float)


def ours(t, x, y, graph):
    gp = so.GaussianProcess(so.kernels.Matern32(t[1], t[0]), x, 0.0, graph=graph)
    return scipy.special.gammaln(y + 1).sum() - gp.laplace(poisson(y)).log_prob


def peer(x, ordering):
    import gpboost

    return gpboost.GPModel(
        gp_coords=x,
        cov_function="matern",
        cov_fct_shape=1.5,
        likelihood="poisson",
        gp_approx="vecchia",
        num_neighbors=NEIGHBORS,
        vecchia_ordering=ordering,
        matrix_inversion_method="cholesky",
    )


def accuracy():
    (x, graph, y), t = on_a_map(2000), np.array([1.0, 0.1])
    dense, near = (jax.jit(lambda t, g=g: ours(t, x, y, g))(t) for g in (None, graph))
    order = np.asarray(graph.order)
    same = peer(x[order], "none").neg_log_likelihood(t, y[order])
    own = peer(x, "random").neg_log_likelihood(t, y)
    print(f"dense {dense:.3f}; from that, ours is {near - dense:+.3f}")
    print(f"GPBoost is {same - dense:+.3f} in the same order, and {own - dense:+.3f} in its own")
    assert abs(near - same) < 1e-2


def field():
    (x, graph, y), t = on_a_map(10_000), np.array([1.0, 0.1])
    order, fn = np.asarray(graph.order), lambda t: ours(t, x, y, graph)
    theirs, expected = seconds(
        peer(x[order], "none").neg_log_likelihood, t, y[order], repeats=1, warmup=0
    )
    print(f"GPBoost, value: {theirs:.2f} s")
    for name, task in {"value": fn, "with its gradient": jax.value_and_grad(fn)}.items():
        step, compiling = compiled(task, t)
        taken, found = seconds(step, t, repeats=3)
        print(f"{name}: {taken:.2f} s, after {compiling:.1f} s; ratio {theirs / taken:.1f}")
        assert abs(jax.tree.leaves(found)[0] - expected) < 1e-2


if __name__ == "__main__":
    for task in sys.argv[1:] or ["verbagg", "series", "accuracy", "field"]:
        globals()[task]()
