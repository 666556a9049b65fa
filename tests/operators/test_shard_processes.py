"""Two processes with two devices each, on loopback. This file is also the program that they run."""

import contextlib
import functools
import json
import os
import pathlib
import socket
import subprocess
import sys

import jax
import jaxlib._jax
import numpy as np
import pytest

import structops as so
from tests.operators.zoo import assert_close, rbf

X, Y = np.random.default_rng(0).normal(size=(2, 30))


def main(address, index):
    # JAX has no option for the address of its CPU collectives, and would use the host's name.
    gloo = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    build = lambda scale, x: so.shard(so.Kernel(so.kernels.RBF(scale), x), mesh)

    @jax.jit
    @jax.grad
    def gradient(scale, noise):
        op = build(scale, X).add_diagonal(noise)
        return Y @ so.solve(op, Y, solver=so.CG(rank=0))

    found = {
        "devices": [jax.local_device_count(), mesh.size],
        "product": build(0.7, X) @ Y,
        "gradient": gradient(0.7, 0.5),
        "logdets": so.logdet(build(0.7, X.reshape(5, 6, 1)).add_diagonal(0.5)),
    }
    try:
        gradient(0.7, -0.5).block_until_ready()
    except RuntimeError as error:
        found["error"] = str(error)
    print("found", json.dumps({name: np.asarray(value).tolist() for name, value in found.items()}))


@pytest.mark.full(optimized=False)
def test_two_processes_agree_with_numpy_and_both_raise():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1"}
    env |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {"env": env, "cwd": pathlib.Path(__file__).parents[2], "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        children = []
        for index in "01":
            command = [sys.executable, "-m", "tests.operators.test_shard_processes", address, index]
            children.append(stack.enter_context(subprocess.Popen(command, text=True, **options)))
            stack.callback(children[-1].kill)
        outputs = [child.communicate(timeout=240)[0] for child in children]

    first, second = (json.loads(out.split("found ", 1)[1].splitlines()[0]) for out in outputs)
    assert all("not positive definite" in found.pop("error") for found in (first, second))
    assert first == second and first["devices"] == [2, 4]
    assert_close(first["product"], rbf(X, X, 0.7) @ Y, 1e-10)
    loss = lambda scale: Y @ np.linalg.solve(rbf(X, X, scale) + np.eye(30) / 2, Y)
    assert_close(first["gradient"], (loss(0.7 + 1e-5) - loss(0.7 - 1e-5)) / 2e-5, 1e-6)
    members = [rbf(x, x, 0.7) + np.eye(6) / 2 for x in X.reshape(5, 6)]
    assert_close(first["logdets"], np.linalg.slogdet(members)[1], 1e-10)


if __name__ == "__main__":
    main(*sys.argv[1:])
