"""A second process that has several CPU devices, so that the tests' own keeps its one."""

import concurrent.futures
import multiprocessing

import jax


def _start(devices):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)


def process_with(devices):
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _start, (devices,))
