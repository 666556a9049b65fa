"""A computation on an operator as one compiled program, even where the caller has no `jit`.

Run a step at a time, a nested operator would compile a program for each of its steps, and would
compile its loops and its solves again on every call.
"""

from collections.abc import Callable
from typing import Any

import jax

from structops._core import compiling
from structops.operators._base import batch_marker
from structops.operators._composites.scaled import with_leaves
from structops.operators._sharding.devices import mesh_of


def jitted(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `jit`, where one program serves `2 * op` and `3 * op`."""
    program = compiling.jit(fn)
    return lambda *args: program(*with_leaves(args))


def as_one_program(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under `jit`, with every argument static but its arrays.

    Within a program that is being traced, `fn` runs as it is, and so constants stay concrete.
    """
    program = jitted(fn)

    def call(*args: Any) -> Any:
        is_eager = not isinstance(batch_marker(), jax.core.Tracer)
        return (program if is_eager and _can_compile(args) else fn)(*args)

    return call


def _can_compile(args: Any) -> bool:
    """An error on the host would change its type inside a program."""
    on_host = lambda part: getattr(part, "_runs_on_host", False)
    return mesh_of(args) is None and not any(map(on_host, jax.tree.leaves(args, is_leaf=on_host)))
