"""A mixture and a hidden Markov model over segments, beside padding and code by hand.

Run it as `python benchmarks/plates_ragged.py [mixture] [chains] [equal] [memory]`.
"""

import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from _timing import compiled, seconds
from jax.flatten_util import ravel_pytree
from plates_summing import CHAINS, STATES, STEPS, forward, hmm

import structops as so
from structops import stochastic as st

KINDS = 8


def documents(count=1000, longest=4000):
    rng = np.random.default_rng(0)
    lengths = rng.permutation([*rng.poisson(20, count), longest])
    return so.Ragged.from_list([2 * rng.normal(size=n).astype(np.float32) for n in lengths])


def parameters(*shape):
    logits = np.random.default_rng(1).normal(size=shape)
    return jnp.float32(logits), jnp.linspace(-3, 3, shape[0])


def emit(means, z, y):
    st.add_cost(-st.Normal(means[z], 1.0).log_prob(y))


@st.marginal
def mixture(params, docs):
    def doc(words):
        z = st.sample("z", st.Categorical(logits=params[0]))
        st.plate("words", functools.partial(emit, params[1], z))(words)

    st.plate("docs", doc, over="segments")(docs)


@st.marginal
def padded_mixture(params, rows, masks):
    def doc(words, mask):
        z = st.sample("z", st.Categorical(logits=params[0]))
        st.plate("words", functools.partial(emit, params[1], z), mask=mask)(words)

    st.plate("docs", doc)(rows, masks)


def mixture_by_hand(params, docs):
    logs = jax.scipy.stats.norm.logpdf(docs.values[:, None], params[1])
    sums = jax.ops.segment_sum(logs, docs.segment_ids, docs.num_segments, indices_are_sorted=True)
    return -jax.nn.logsumexp(sums + jax.nn.log_softmax(params[0]), 1).sum()


@st.marginal
def chains(params, docs):
    def step(z, y):
        z = st.sample("z", st.Categorical(logits=params[0][z]))
        emit(params[1], z, y)
        return z, None

    st.plate("docs", lambda ys: st.scan("time", step, 0, ys)[1], over="segments")(docs)


@st.marginal
def padded_chains(params, rows, masks):
    def step(z, now):
        z = st.sample("z", st.Categorical(logits=params[0][z]))
        st.add_cost(jnp.where(now[1], -st.Normal(params[1][z], 1.0).log_prob(now[0]), 0))
        return z, None

    st.plate("docs", lambda *x: st.scan("time", step, 0, x)[1])(rows, masks)


def padded(docs):
    return docs.to_padded(), np.arange(docs.max_length) < docs.lengths[:, None]


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes / 1e6


def compare(title, params, forms):
    """The first of `forms` is structops'. Each is a loss and its data."""
    print(title)
    runs, times = {}, {name: [] for name in forms}
    for name, (loss, *data) in forms.items():
        data = jax.device_put(data)
        program, compiling = compiled(jax.value_and_grad(loss), params, *data)
        run = functools.partial(program, params, *data)
        taken, result = seconds(run, repeats=1)
        repeats = int(np.clip(0.1 / taken, 1, 100))
        runs[name] = run, repeats, ravel_pytree(result)[0], compiling, scratch(program)
    for _ in range(7):  # in turns, so that a change in the machine's speed affects all alike
        for name, (run, repeats, *_) in runs.items():
            # The warm-up keeps out what the form before leaves, such as memory to free.
            times[name].append(seconds(run, repeats=repeats, warmup=1)[0])
    ours = next(iter(forms))
    for name, (_, _, result, compiling, megabytes) in runs.items():
        np.testing.assert_allclose(result, runs[ours][2], rtol=5e-3, atol=1.0)
        taken = statistics.median(times[name])
        print(
            f"  {name:18} {taken * 1e3:8.2f} ms   structops is "
            f"{taken / statistics.median(times[ours]):6.2f}x as fast   {megabytes:7.1f} MB   "
            f"compiles in {compiling:.2f} s"
        )


if __name__ == "__main__":
    parts, docs = sys.argv[1:] or ["mixture", "chains", "equal", "memory"], documents()
    if "mixture" in parts:
        forms = {"over segments": (mixture, docs), "by hand": (mixture_by_hand, docs)}
        compare("mixture", parameters(KINDS), forms | {"padded": (padded_mixture, *padded(docs))})
    if "chains" in parts:
        forms = {"over segments": (chains, docs), "padded": (padded_chains, *padded(docs))}
        compare("hidden Markov model", parameters(KINDS, KINDS), forms)
    if "equal" in parts:
        ys = 2 * np.random.default_rng(0).normal(size=(CHAINS, STEPS)).astype(np.float32)
        forms = {
            "over segments": (chains, so.Ragged.from_list(ys)),
            "scaled, by hand": (functools.partial(forward, scaled=True), ys),
            "a plate of rows": (hmm, ys),
        }
        compare("equal lengths", parameters(STATES, STATES), forms)
    if "memory" in parts:
        for docs in (documents(), documents(4000, 16_000)):
            program, _ = compiled(jax.value_and_grad(chains), parameters(KINDS, KINDS), docs)
            print(f"{docs.capacity:,} elements: {scratch(program):.1f} MB")
