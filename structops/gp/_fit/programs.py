"""How a fit's two programs are compiled, which for a few thousand points is most of its time."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from structops._core.unchecked import unchecked

_QUICK = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}


@functools.cache
def program(fn: Callable[..., Any], effort: int | None) -> Any:
    """`fn` under `jit`, with NaN for a failure.

    An `effort` of 0 compiles in a third of the usual time and runs a few times slower. One of 1
    compiles in two thirds, and runs about as fast.
    """
    options: dict[str, Any] | None = None
    if effort is not None and jax.default_backend() == "cpu":
        options = _QUICK | {"xla_backend_optimization_level": effort}
        options |= {} if effort else {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
        options = {name: value for name, value in options.items() if _is_known(name, value)}
    return eqx.filter_jit(unchecked(fn), compiler_options=options)  # type: ignore[call-overload]


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA's options come and go, and only a compilation tells which it has."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def has_own(k: Any) -> bool:
    """Whether `k` runs a user's code."""
    is_own = lambda x: callable(x) and not type(x).__module__.startswith("structops.")
    return any(map(is_own, jax.tree.leaves(k, is_leaf=is_own)))


def on_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
