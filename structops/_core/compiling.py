"""How hard the compiler tries. On a CPU, a small program takes longer to compile than to run."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import get_opaque_trace_state

# Calls on arrays of n rows count n² each. Past the budget, the usual compilation has paid.
_BUDGET = 2**22
_FEWEST_CALLS, _MOST_CALLS = 8, 256

with jax.ensure_compile_time_eval():
    _OUTSIDE = get_opaque_trace_state()


@functools.cache
def with_effort(fn: Callable[..., Any], effort: int | None) -> Callable[..., Any]:
    """`eqx.filter_jit(fn)`, for a caller that no transformation traces.

    An `effort` of 0 compiles in a quarter of the usual time and runs a few times slower. One of 1
    compiles in half, and runs about as fast. Only JAX 0.10 has the code generator that gains most.
    """
    if effort is None or jax.default_backend() != "cpu":
        return eqx.filter_jit(fn)
    options: dict[str, Any] = {
        "xla_backend_optimization_level": effort,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_llvm_disable_expensive_passes": True,
    }
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    elif not effort:
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    return eqx.filter_jit(fn, compiler_options=options)  # type: ignore[call-overload]


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`eqx.filter_jit(fn)`, where the first eager calls on small arrays compile with least effort.

    Calls are counted and not timed, so that a script gives the same bits on every run.
    """
    usual, calls = eqx.filter_jit(fn), collections.Counter[Any]()

    def call(*args: Any) -> Any:
        if get_opaque_trace_state() != _OUTSIDE:
            return usual(*args)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(args) if eqx.is_array(leaf))
        allowed = min(_BUDGET // max([1, *map(_rows, shapes)]) ** 2, _MOST_CALLS)
        if allowed < _FEWEST_CALLS or calls[shapes] >= allowed:
            return usual(*args)
        calls[shapes] += 1
        return with_effort(fn, 0)(*args)

    return call


def _rows(shape: tuple[int, ...]) -> int:
    return max([math.prod(shape[:-1]), *shape[-1:]])
