"""A loop whose count is traced, and which reverse mode can still differentiate."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from structops._core.errors import any_over_vmap

_State = TypeVar("_State")

_LEVELS = 32, 16, 16
MOST_STEPS = math.prod(_LEVELS)


def repeated(
    step: Callable[[Array, _State], _State],
    state: _State,
    count: Int[Array, ""],
    differentiable: bool,
    levels: tuple[int, ...] = _LEVELS,
) -> _State:
    """`jax.lax.fori_loop(0, count, step, state)`, for a `count` up to the product of `levels`.

    If `differentiable`, it is a scan for each level, which skips the stretches past `count`.
    Reverse mode then keeps `sum(levels)` states, and runs the steps again once for each level.
    """
    if not differentiable:
        return jax.lax.fori_loop(jnp.zeros_like(count), count, step, state)

    def run(levels: tuple[int, ...], start: Array, state: Any) -> Any:
        if not levels:
            pick = functools.partial(jnp.where, start < count)
            return jax.tree.map(pick, step(start, state), state)

        def stretch(state: Any, at: Array) -> tuple[Any, None]:
            inner = functools.partial(run, levels[1:], at)
            return jax.lax.cond(any_over_vmap(at < count), inner, lambda same: same, state), None

        starts = start + math.prod(levels[1:]) * jnp.arange(levels[0], dtype=count.dtype)
        return jax.lax.scan(jax.checkpoint(stretch, prevent_cse=False), state, starts)[0]

    return run(levels, jnp.zeros((), count.dtype), state)
