"""Timing beside KeOps, shared by the kernel benchmarks."""

import time

import jax
import numpy as np
import pykeops
import torch
from _timing import compiled, seconds
from pykeops.torch import LazyTensor

ON_GPU = jax.default_backend() == "gpu"
N = 131_072 if ON_GPU else 16_384
pykeops.set_verbose(False)


def squared_distances(x, y=None):
    return LazyTensor(x[:, None]).sqdist(LazyTensor((x if y is None else y)[None]))


def header():
    print(f"n = {N}, float32, {jax.devices()[0].device_kind}")
    print("| work | kernel | structops | compile | KeOps | ratio | cores used by each |")
    print("|---|---|---|---|---|---|---|")


def timed(fn, *args, **options):
    """The seconds that `fn` takes, the cores that it keeps busy, and its result."""
    wall, cpu = time.perf_counter(), time.process_time()
    elapsed, result = seconds(fn, *args, **options)
    return elapsed, (time.process_time() - cpu) / (time.perf_counter() - wall), result


def race(name, variants, keops, *args):
    """Print a row for each of our `variants` against `keops`, and check that they agree."""

    def peer(*tensors):
        result = keops(*tensors)
        if ON_GPU:
            torch.cuda.synchronize()
        return result

    tensor = lambda arg: torch.tensor(arg, device="cuda" if ON_GPU else "cpu")
    peer(*(tensor(arg[:64] if arg.ndim else arg) for arg in args))  # This compiles it.
    theirs, their_cores, expected = timed(peer, *map(tensor, args), repeats=1, warmup=0)
    if theirs < 2:
        theirs, their_cores, _ = timed(peer, *map(tensor, args), repeats=5, warmup=0)
    args = jax.device_put(args)
    for kernel, fn in variants.items():
        program, compile_time = compiled(fn, *args)
        ours, cores, actual = timed(program, *args, repeats=5)
        for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            e = e.cpu().numpy().reshape(a.shape)
            np.testing.assert_allclose(a, e, rtol=0, atol=1e-3 * np.abs(e).max())
        print(
            f"| {name} | {kernel} | {ours:.3f} s | {compile_time:.1f} s | {theirs:.3f} s "
            f"| {theirs / ours:.2f}× | {cores:.1f}, {their_cores:.1f} |"
        )
