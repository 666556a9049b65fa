"""Mending NumPyro's log-probabilities at a logit of exactly 0.

They are written with `abs(logits)` and `clip(logits, 0)`, whose kinks cancel. At 0 itself JAX takes
the two slopes from different sides, so the gradient is wrong there.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from structops.stochastic._trace.nested import (
    NUMPYRO,
    Rewrite,
    author_of,
    bind_in_context,
    is_models_own,
)


def off_zero(logits: Array) -> Array:
    return jnp.where(logits == 0, logits + 1e-30, logits)


def _is_kink(eqn: JaxprEqn) -> bool:
    is_clip = eqn.params.get("name") == "clip" and [
        getattr(x, "val", None) for x in eqn.invars[1:]
    ] == [0]
    if not (is_clip or eqn.primitive.name == "abs"):
        return False
    path, function = author_of(eqn)
    is_density = NUMPYRO + "discrete" in path and function.endswith(".log_prob")
    return is_density or (NUMPYRO in path and function == "binary_cross_entropy_with_logits")


_MEND = Rewrite(
    _is_kink, lambda eqn, x, _: bind_in_context(eqn, [off_zero(x[0]), *x[1:]]), is_models_own
)


def with_smooth_logits(closed: Any, axis_env: Any) -> Any:
    """A traced model, in which both kinks are taken from one side."""
    if "numpyro" not in sys.modules or not any(map(_MEND.applies, closed.jaxpr.eqns)):
        return closed
    run = functools.partial(_MEND.run, closed, None)
    return jax.make_jaxpr(run, axis_env=axis_env)(*closed.in_avals)
