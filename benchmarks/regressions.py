"""The benchmarks' programs under this checkout and under a release, timed in turns.

Usage: python benchmarks/regressions.py RELEASE [words]

`RELEASE` is a checkout of a release. With `words`, only the programs whose names hold one of
them run. Each version has a process of its own, and the tables need `STRUCTOPS_DATA`.
"""

import functools
import json
import os
import pathlib
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds
from _uci import load

import structops as so
from structops import stochastic as st

N, ROUNDS = 16_384, 21
RBF, MATERN = so.kernels.RBF, so.kernels.Matern32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def definite(*shape):
    a = normal(*shape, shape[-1])
    return a @ a.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)


def by_hand(lengthscale):
    return lambda a, b: jnp.exp(-0.5 * jnp.sum(((a - b) / lengthscale) ** 2))


def product(kernel, d, columns, gradient=False):
    times = lambda lengthscale, x, v: so.Kernel(kernel(lengthscale), x) @ v
    both = jax.value_and_grad(lambda scale, x, v: jnp.sum(v * times(scale, x, v)), (0, 1))
    return both if gradient else times, 2.0, normal(N, d), normal(N, columns, seed=1)


def reduction(reduce):
    distances = lambda x, y: so.Kernel(lambda a, b: -jnp.sum((a - b) ** 2), x, y)
    return lambda x, y: reduce(distances(x, y)), normal(N, 3), normal(N, 3, seed=1)


def likelihood(make, parameters, y, *data, **options):
    loss = lambda p, y, *data: jnp.sum(sum(so.inv_quad_logdet(make(p, *data), y, **options)))
    return jax.value_and_grad(loss), parameters, y, *data


def noisy(parameters, x, kernel=MATERN):
    return so.Kernel(kernel(*parameters[:2]), x).add_diagonal(parameters[2])


def table(name, lengthscale, noise):
    if name == "square":
        x = np.random.default_rng(0).uniform(size=(12_000, 2)).astype(np.float32)
        y = np.sin(9 * x[:, 0]) + 0.1 * normal(len(x))
    else:
        x, y = (a[:12_000] for a in load(name)[:2])
    return likelihood(noisy, [lengthscale, 1.0, noise], y, x, key=jax.random.key(0))


def crossover(n, solver, solves):
    args = [3.0, 1.0, 0.05], normal(n, seed=1), normal(n, 8)
    if solves:
        return lambda p, y, x: so.solve(noisy(p, x), y, solver=solver), *args
    return likelihood(noisy, *args, solver=solver, key=jax.random.key(0))


def process(n, d, predicts, neighbors=None):
    x = np.random.default_rng(0).uniform(0, n ** (1 / d) / 10, (n, d)).astype(np.float32)
    x = np.sort(x[:, 0]) if d == 1 else x
    graph = so.neighbors(x, neighbors) if neighbors else None
    y = np.sin(x.reshape(n, d).sum(1)) + 0.2 * normal(n)
    model = lambda p, x, graph: so.GaussianProcess(MATERN(p[0]), x, p[1], graph=graph)

    def predict(p, x, y, graph):
        posterior = model(p, x, graph).condition(y)
        return posterior.mean(x[::4] + 0.01), posterior.variance(x[::4] + 0.01)

    loss = lambda p, x, y, graph: model(p, x, graph).log_prob(y)
    return predict if predicts else jax.value_and_grad(loss), [1.0, 0.05], x, y, graph


def ragged(name):
    from ragged_segments import batch

    if name == "GPs":
        make = functools.partial(noisy, kernel=RBF)
        return likelihood(make, [1.0, 1.0, 0.1], batch(1000, (), 1), batch(1000, ()))
    if name == "softmax":
        return lambda r: so.ragged.softmax(r).values, batch(1000, (64,))
    q, k, v = (batch(1000, (4, 16), seed) for seed in range(3))
    loss = lambda qkv, q: jnp.sum(so.ragged.attention(*map(q.with_values, qkv)).values ** 2)
    return jax.value_and_grad(loss), (q.values, k.values, v.values), q


def plates(estimator):
    from plates import autoencoder, problem

    loss = autoencoder(lambda _: estimator)
    step = jax.value_and_grad(lambda nets, xs, key: loss(nets, xs, key=key))
    return step, *problem(), jax.random.key(1)


def programs():
    """Each program's name, and a function that makes it and its arguments."""
    of, kernels = functools.partial, {"RBF": RBF, "lambda": by_hand}
    for name, k in kernels.items():
        yield f"product, {name}, d = 3", of(product, k, 3, 1)
        yield f"product, {name}, d = 16", of(product, k, 16, 11)
        yield f"product and gradient, {name}", of(product, k, 8, 11, True)
    yield "reduction, logsumexp", of(reduction, lambda op: op.logsumexp(1))
    yield "reduction, argmax", of(reduction, lambda op: op.argmax(1))
    yield "reduction, top_k", of(reduction, lambda op: op.top_k(10))
    for case in [("bike", 17**0.5, 0.05), ("bike", 17**0.5, 0.003), ("square", 0.03, 0.01)]:
        yield f"table, {case[0]}, noise {case[2]}", of(table, *case)
    for noise in (0.1, 0.003):
        yield f"table, protein, noise {noise}", of(table, "protein", 0.8, noise)
    for n in (1024, 2048, 4096):
        for solver in (so.Cholesky(), so.CG()):
            for what in ("solve", "likelihood"):
                name = f"crossover, {n}, {type(solver).__name__}, {what}"
                yield name, of(crossover, n, solver, what == "solve")
    for name, make, arrays, n in [
        ("blocks", lambda a: so.block_diag(so.psd(a)), definite(800, 24), 19_200),
        ("repeats", lambda a: so.block_diag(so.repeat(so.psd(a), 300)), definite(200), 60_000),
        (
            "Kronecker",
            lambda p: so.kron(so.psd(p[0]), so.psd(p[1])).add_diagonal(p[2]),
            [definite(120), definite(150), 0.1],
            18_000,
        ),
        (
            "low rank",
            lambda p: so.LowRank(p[0]).add_diagonal(p[1]),
            [normal(40_000, 40) / 6, 0.1],
            40_000,
        ),
    ]:
        yield f"structure, {name}", of(likelihood, make, arrays, normal(n, seed=1))
    sizes = {"dense": (1000, 2), "series": (200_000, 1), "neighbours": (20_000, 2)}
    for name, (n, d) in sizes.items():
        for what in ("likelihood", "prediction"):
            count = 20 if name == "neighbours" else None
            yield f"process, {name}, {what}", of(process, n, d, what == "prediction", count)
    for name in ("GPs", "softmax", "attention"):
        yield f"ragged, {name}", of(ragged, name)
    for name, estimator in {
        "Score": st.Score(4),
        "UnorderedSet": st.UnorderedSet(4),
        "SumAndSample": st.SumAndSample(1, 3),
        "REBAR": st.REBAR(),
        "GumbelSoftmax": st.GumbelSoftmax(n=4),
    }.items():
        yield f"plates, {name}", of(plates, estimator)


def serve():
    """Compile the program that a line names, or for an empty line, time the last one."""
    makers = dict(programs())
    for line in sys.stdin:
        if line.strip():
            fn, *args = makers[line.strip()]()
            args = jax.device_put(args)
            program, compiling = compiled(fn, *args)
            once, result = seconds(program, *args, repeats=1, warmup=0)
            reply = [compiling, float(np.linalg.norm(np.ravel(jax.tree.leaves(result)[0])))]
        else:
            time.sleep(0.15)  # The other process's BLAS threads spin for a while after a call.
            repeats = int(np.clip(0.15 / once, 1, 25))
            reply = seconds(program, *args, repeats=repeats, warmup=int(repeats > 2))[0]
        print(json.dumps(reply), flush=True)


def ask(process, line=""):
    print(line, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(release, words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    folders = pathlib.Path(__file__).resolve().parents[1], pathlib.Path(release).resolve()
    command = [sys.executable, __file__, "--serve"]
    ours, theirs = (
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)
        for path in map(str, folders)
    )
    print("| program | ms | the release | ratio of times | compiling, s | the release |")
    print("|---|---|---|---|---|---|")
    for name, _ in programs():
        if words and not any(word in name for word in words):
            continue
        (compiling, answer), (their_compiling, expected) = ask(ours, name), ask(theirs, name)
        np.testing.assert_allclose(answer, expected, rtol=2e-2 if "table" in name else 5e-3)
        times = [[ask(ours), ask(theirs)]]
        while len(times) < ROUNDS and np.sum(times) < 20:
            way = (-1) ** len(times)  # They take turns to go first.
            times.append([ask(process) for process in (ours, theirs)[::way]][::way])
        (new, old), ratios = 1e3 * np.median(times, axis=0), np.divide(*np.transpose(times))
        print(
            f"| {name} | {new:.1f} | {old:.1f} | {np.median(ratios):.2f} ({ratios.min():.2f}–"
            f"{ratios.max():.2f}) | {compiling:.1f} | {their_compiling:.1f} |",
            flush=True,
        )
    for process in (ours, theirs):
        process.communicate()


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    elif sys.argv[1:] and pathlib.Path(sys.argv[1], "structops").is_dir():
        compare(sys.argv[1], sys.argv[2:])
    else:
        sys.exit(__doc__)
