"""How a fit's two programs are compiled, which for a few thousand points is most of its time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from structops._core.compiling import with_effort
from structops._core.unchecked import unchecked


@functools.cache
def program(fn: Callable[..., Any], effort: int | None) -> Any:
    """`fn` under `jit`, with NaN for a failure."""
    return with_effort(unchecked(fn), effort)


def has_own(k: Any) -> bool:
    """Whether `k` runs a user's code."""
    is_own = lambda x: callable(x) and not type(x).__module__.startswith("structops.")
    return any(map(is_own, jax.tree.leaves(k, is_leaf=is_own)))


def on_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
