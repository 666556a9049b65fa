"""An exponential that runs twice as fast as XLA's own in float32 on a CPU.

It is as accurate as its argument allows: the relative error is within `(2 + |x|)` roundings.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from structops._core.tiles import jvp_in

# The minimax polynomial for 2**f on [-1/2, 1/2] that is 1 at 0, highest power first.
_COEFFICIENTS = (
    1.53533622e-4,
    1.33988747e-3,
    9.61843736e-3,
    0.0555033247,
    0.240226479,
    0.693147203,
    1,
)

# Fewer entries than this are stored, or XLA would compile the polynomial for each reader.
_FEW = 2**16

_exp_p = Primitive("kernel_exp")


def exp(x: Array) -> Array:
    """`jnp.exp(x)`."""
    return _exp_p.bind(x, reused=False) if x.dtype == jnp.float32 else jnp.exp(x)


@jax.custom_jvp
def bell(x: Array, rate: Float[Array, ""], height: Float[Array, ""]) -> Array:
    """`height * exp(-rate * x / 2)`, for an `x` and a `rate` that are not negative.

    A product's time follows the instructions for each entry, and this spares it three of 22.
    """
    if x.dtype != jnp.float32:
        return _plain_bell(x, rate, height)
    return lax.platform_dependent(x, rate, height, cpu=_quick_bell, default=_plain_bell)


def _plain_bell(x: Array, rate: Array, height: Array) -> Array:
    return height * exp(-0.5 * (rate * x))


def _quick_bell(x: Array, rate: Array, height: Array) -> Array:
    value, whole = _split(x * (rate * (-0.5 * math.log2(math.e))), height)
    return in_one_piece(value * _power_of_two(whole))


def _bell_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    varied = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    change = jvp_in(_plain_bell, varied, primals, [tangents[i] for i in varied])
    return _plain_bell(*primals), change


bell.defjvp(_bell_jvp, symbolic_zeros=True)


def in_one_piece(x: Array) -> Array:
    """`x`, with all the arithmetic that leads to it fused into one loop.

    On a CPU, XLA hands a sum to a library, together with as much of the arithmetic before it as the
    library understands, and stores every operand of that arithmetic in memory. The library doesn't
    understand `reduce_precision`, which here rounds nothing, so only `x` is stored.
    """
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def _split(power: Array, height: Array | float = 1) -> tuple[Array, Array]:
    """`height * 2**power` as a factor near `height`, and a whole power of two."""
    # At this end the scale is 0. Unlike `maximum`, a choice is one instruction.
    power = lax.select(power < -127, lax.full_like(power, -127), power)
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = power - whole
    value, *rest = (height * coefficient for coefficient in np.array(_COEFFICIENTS, np.float32))
    for coefficient in rest:  # `lax` traces in a third of the time that operators take.
        value = lax.add(lax.mul(value, fraction), coefficient)
    return value, whole


def _by_polynomial(x: Array, reused: bool) -> Array:
    reused |= not any(map(jax.export.is_symbolic_dim, x.shape)) and x.size < _FEW
    power = x * math.log2(math.e)
    value, whole = _split(lax.select(power > 128, lax.full_like(power, 128), power))
    if reused:  # XLA repeats cheap arithmetic for each of its users, but never a division.
        return in_one_piece((value + value) / _power_of_two(1 - whole))
    return in_one_piece(value * _power_of_two(whole))


def _power_of_two(whole: Array) -> Array:
    # Adding 2**23 leaves the biased exponent in the lowest bits, whence a shift puts it in place.
    bits = lax.bitcast_convert_type(whole + (2.0**23 + 127), jnp.int32)
    return lax.bitcast_convert_type(bits << 23, jnp.float32)


def _by_xla(x: Array, reused: bool) -> Array:
    return lax.exp(x)


def _jvp(primals: Any, tangents: Any, reused: bool) -> tuple[Array, Array]:
    out = _exp_p.bind(*primals, reused=True)
    return out, tangents[0] * out


_exp_p.def_impl(_by_xla)
_exp_p.def_abstract_eval(lambda x, reused: x)
mlir.register_lowering(_exp_p, mlir.lower_fun(_by_xla, multiple_results=False))
mlir.register_lowering(_exp_p, mlir.lower_fun(_by_polynomial, multiple_results=False), "cpu")
ad.primitive_jvps[_exp_p] = _jvp
batching.defvectorized(_exp_p)
